"""Tells a listener which files and environment variables some code touches, as it runs.

Python announces `open` and listings to audit hooks. It announces no `stat` and no read of the
environment, so those functions are wrapped for as long as anyone listens.
"""

import os
import re
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial, wraps
from types import FrameType
from typing import Any, Literal, TypeAlias
from urllib.parse import unquote

from jaxdata.runtime.locks import Lock
from jaxdata.views.cache.bytecode import PACKAGE, is_library

# "named" is a path that was only handled, and that compiled code may go on to open.
# A "link" leads to other paths. The one without a name is the working directory.
_PathEvent: TypeAlias = Literal["read", "updated", "written", "sought", "named", "folder", "link"]
Event: TypeAlias = _PathEvent | Literal["variable", "variables", "set"]
Listener: TypeAlias = Callable[[Event, str], None]

# What these read is code, a compiler's cache, or the settings of a client or a terminal.
_BYSTANDERS = (
    *("importlib._", "importlib.metadata", "_frozen_importlib", "zipimport", "linecache"),
    *("inspect", "logging", "warnings", "tqdm", "numba", "jax.", "ssl", "netrc", "urllib"),
    *("requests", "aiohttp", "botocore", "aiobotocore", "google.auth", "gcsfs", "s3fs"),
    *("jaxdata.runtime", "jaxdata.progress", "jaxdata.views.cache", "jaxdata.storage.cache_folder"),
    *("jaxdata.storage.atomic", "jaxdata.storage.folder", "jaxdata.storage.index"),
    *("jaxdata.formats.images", "jaxdata.formats.array_record"),
)
_AUDITED: dict[str, tuple[Event, int]] = {
    "os.listdir": ("folder", 0),
    "os.scandir": ("folder", 0),
    "os.mkdir": ("written", 0),
    "os.remove": ("written", 0),
    "os.rename": ("written", 1),
    "os.putenv": ("set", 0),
    "os.unsetenv": ("set", 0),
    "sqlite3.connect": ("updated", 0),
    "subprocess.Popen": ("named", 1),
}

_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)
_listening: list[Listener] = []
_originals: list[tuple[Any, str, Any]] = []
_lock = Lock()


@contextmanager
def watching(listener: Listener) -> Iterator[None]:
    """Listens to this thread, and to the threads that it starts or hands work to."""
    _add_audit_hook()
    token = _listener.set(listener)
    _listening.append(listener)
    try:
        with _lock:
            for owner, name, wrap in _WRAPPED[len(_originals) :]:
                _originals.append((owner, name, original := getattr(owner, name)))
                setattr(owner, name, _wrapper(wrap, original))
        yield
    finally:
        _listening.remove(listener)
        _listener.reset(token)
        with _lock:
            while _originals and not _listening:
                setattr(*_originals.pop())


@cache
def _wrapper(wrap: Callable[[Any], Any], original: Any) -> Any:
    """Other threads call it too, so pickle and shutil must take it for the original."""
    wrapper = wraps(original)(wrap(original))
    wrapper.__module__ = wrapper.__module__.replace("posix", "os")
    for able in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks):
        if original in able:
            able.add(wrapper)
    return wrapper


def _run_with(listener: Listener | None, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    token = _listener.set(listener)
    try:
        return function(*args, **kwargs)
    finally:
        _listener.reset(token)


def _tell(event: Event, subject: Any) -> None:
    listener = _listener.get()
    is_name = isinstance(subject, str | bytes | os.PathLike)
    if listener and listener in _listening and is_name and not _is_bystander(sys._getframe(2)):
        _run_with(None, lambda: listener(event, os.fsdecode(subject)))


def _is_bystander(frame: FrameType | None) -> bool:
    """Whether one of the `_BYSTANDERS` acts, and not a function or a library that it called."""
    while frame and is_library(frame.f_code):
        if frame.f_globals is not globals():
            if str(frame.f_globals.get("__name__")).startswith(_BYSTANDERS):
                return True
            if frame.f_code.co_filename.startswith(PACKAGE):
                return False
        frame = frame.f_back
    return False


@cache
def _add_audit_hook() -> None:
    """A hook can never be removed, so it is added when it is first needed."""

    def hook(name: str, args: tuple[Any, ...]) -> None:
        if not _listening:
            return
        if name == "open":
            is_new = args[2] & (os.O_WRONLY | os.O_TRUNC | os.O_EXCL)
            _tell("written" if is_new else "updated" if args[2] & os.O_RDWR else "read", args[0])
        elif name in _AUDITED:
            event, position = _AUDITED[name]
            if event == "written" and args[-1] != -1:  # a name within another folder
                return
            subject = args[position] or "."
            if name == "sqlite3.connect" and str(subject).startswith("file:"):
                subject = unquote(re.sub(r"^file:(//[^/]*)?|\?.*", "", str(subject)))
            for each in subject if isinstance(subject, list) else [subject]:
                _tell(event, each)

    sys.addaudithook(hook)


def _telling(event: Event, original: Any) -> Any:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if _listener.get():
            _tell(event, args[0] if args else kwargs.get("path", ""))
        return original(*args, **kwargs)

    return wrapper


def _starting(original: Any) -> Any:
    def start(thread: Any) -> None:
        if listener := _listener.get():
            thread.run = partial(_run_with, listener, thread.run)
        original(thread)

    return start


def _submitting(original: Any) -> Any:
    def submit(pool: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return original(pool, partial(_run_with, _listener.get(), function), *args, **kwargs)

    return submit


_WRAPPED: list[tuple[Any, str, Callable[[Any], Any]]] = [
    *((os, name, partial(_telling, "sought")) for name in ("stat", "lstat", "access")),
    *((os, name, partial(_telling, "link")) for name in ("readlink", "getcwd")),
    # pyarrow and h5py pass a path through this before their compiled code opens it.
    (os, "fspath", partial(_telling, "named")),
    # Python 3.13 can go on calling a `__getitem__` that has been replaced.
    *((each, "encodekey", partial(_telling, "variable")) for each in (os.environ, os.environb)),
    (os.environ, "decodekey", partial(_telling, "variables")),
    (threading.Thread, "start", _starting),
    (ThreadPoolExecutor, "submit", _submitting),
]
