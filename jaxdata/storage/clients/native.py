"""Range reads through obstore, whose threads need no GIL.

fsspec's clients still find the credentials, and have the last word on every failure.
"""

import asyncio
import atexit
import os
import sys
import time
import weakref
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from importlib.util import find_spec
from typing import Any, Literal, NamedTuple

_CLIENT_OPTIONS = {"allow_http": True, "timeout": "1h", "pool_idle_timeout": "10s"}
# A signed URL needs a store of its own, which holds a few connections.
_MOST_STORES = 64
_LONGEST_EXIT_SECONDS = 2.0

usable = find_spec("obstore") is not None
# Each lives until obstore's threads are through with it.
_futures: set[weakref.ref[asyncio.Future[Any]]] = set()


def _after_fork() -> None:
    global usable
    usable &= "obstore" not in sys.modules  # The child would wait for its threads for ever.
    _futures.clear()


os.register_at_fork(after_in_child=_after_fork)


@atexit.register
def _wind_down() -> None:
    """A thread of obstore's that delivers a result while Python shuts down aborts the process."""
    global usable
    usable, deadline = False, time.monotonic() + _LONGEST_EXIT_SECONDS
    while _futures and time.monotonic() < deadline:
        for reference in _futures.copy():
            _cancel(reference())
        time.sleep(0.005)
        sys.modules["obstore"].Bytes(b"")  # Any call drops the references that its threads left.


def _cancel(future: asyncio.Future[Any] | None) -> None:
    if future and not future.done():
        future.get_loop().call_soon_threadsafe(future.cancel)


class Route(NamedTuple):
    """A store's class and arguments, a key in it, and the options of the request.

    A reply that lacks a given `etag` is refused.
    """

    kind: Literal["S3Store", "GCSStore", "AzureStore", "HTTPStore"]
    settings: Mapping[str, Any]
    key: str
    options: Mapping[str, str]
    headers: Mapping[str, str] = {}
    etag: str = ""


async def read(route: Route, size: int, start: int, end: int) -> memoryview:
    """A range of a file of `size` bytes."""
    from obstore import get_async

    given = tuple((name, value) for name, value in route.settings.items() if value is not None)
    store = _store(route.kind, given, tuple(route.headers.items()))
    options: Any = {"range": (start, end), **route.options}
    reply = await _result_of(partial(get_async, store, route.key, options=options))
    if reply.meta["size"] != size or route.etag not in ("", reply.meta["e_tag"]):
        raise ValueError("the reply is of another version")
    return memoryview(await _result_of(reply.bytes_async))


async def _result_of(start: Callable[[], Any]) -> Any:
    """Awaits the future that `start()` gives, which no frame here may keep alive."""

    def watched(future: asyncio.Future[Any]) -> asyncio.Future[Any]:
        _futures.add(weakref.ref(future, _futures.discard))
        return future

    try:
        if usable:
            return await watched(start())
    except asyncio.CancelledError:
        if usable:
            raise
    raise ConnectionError("Python is shutting down")


@lru_cache(_MOST_STORES)
def _store(kind: str, settings: Any, headers: Any) -> Any:
    from obstore import store

    options = _CLIENT_OPTIONS | {"default_headers": dict(headers)}
    return getattr(store, kind)(
        **dict(settings), client_options=options, retry_config={"max_retries": 0}
    )
