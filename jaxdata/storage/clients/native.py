"""Range reads through obstore, whose threads need no GIL.

fsspec's clients still find the credentials, and have the last word on every failure.
"""

import os
import sys
from collections.abc import Mapping
from functools import lru_cache
from importlib.util import find_spec
from typing import Any, Literal, NamedTuple

_CLIENT_OPTIONS = {"allow_http": True, "timeout": "1h", "pool_idle_timeout": "10s"}
# A signed URL needs a store of its own, which holds a few connections.
_MOST_STORES = 64

usable = find_spec("obstore") is not None


def _after_fork() -> None:
    global usable
    usable &= "obstore" not in sys.modules  # The child would wait for its threads for ever.


os.register_at_fork(after_in_child=_after_fork)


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
    given = tuple((name, value) for name, value in route.settings.items() if value is not None)
    store = _store(route.kind, given, tuple(route.headers.items()))
    reply = await store.get_async(route.key, options={"range": (start, end), **route.options})
    if reply.meta["size"] != size or route.etag not in ("", reply.meta["e_tag"]):
        raise ValueError("the reply is of another version")
    return memoryview(await reply.bytes_async())


@lru_cache(_MOST_STORES)
def _store(kind: str, settings: Any, headers: Any) -> Any:
    from obstore import store

    options = _CLIENT_OPTIONS | {"default_headers": dict(headers)}
    return getattr(store, kind)(
        **dict(settings), client_options=options, retry_config={"max_retries": 0}
    )
