"""Locks, and other state of threads, that a forked child can use.

A child has only the thread that forked. It would wait for ever for what the others held.
"""

import os
import threading
import weakref
from collections.abc import Callable
from operator import attrgetter
from typing import Any, Protocol


class _Forkable(Protocol):
    def after_fork(self) -> None: ...


_forkable: weakref.WeakSet[_Forkable] = weakref.WeakSet()


def watch_forks(owner: _Forkable) -> None:
    """Calls `owner.after_fork()` in each child, for as long as it lives. It must take no lock."""
    _forkable.add(owner)


def _after_fork() -> None:
    for owner in list(_forkable):
        owner.after_fork()


os.register_at_fork(after_in_child=_after_fork)


def _forwarded(name: str) -> Any:
    # Not a method: Ctrl-C can strike in any Python code, and would leave the lock held.
    return property(attrgetter(f"_lock.{name}"))


class Lock:
    """A `threading.Lock` that is free in a forked child, and that pickles as a new one."""

    __enter__ = _forwarded("__enter__")
    __exit__ = _forwarded("__exit__")
    acquire: Callable[..., bool] = _forwarded("acquire")
    release: Callable[[], None] = _forwarded("release")
    locked: Callable[[], bool] = _forwarded("locked")

    def __init__(self) -> None:
        self.after_fork()
        watch_forks(self)

    def after_fork(self) -> None:
        self._lock: object = threading.Lock()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()


class RLock(Lock):
    """The same for a `threading.RLock`."""

    def after_fork(self) -> None:
        self._lock = threading.RLock()
