"""Reads in the background, with a queue in which look-ahead leaves room for what is needed now."""

import os
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import TypeAlias

from jaxdata.runtime import budget

Buffer: TypeAlias = bytes | memoryview

# Fewer than there are connections.
_MOST_RUNNING = 80

# Both change under `budget.lock`, which the fetches' callbacks need anyway.
_waiting: OrderedDict["Fetch", None] = OrderedDict()
_running: set["Fetch"] = set()
os.register_at_fork(after_in_child=_waiting.clear)
os.register_at_fork(after_in_child=_running.clear)


class Fetch(Future[Buffer]):
    """The result of `start()`, which is called at once, or with `ahead` when its turn comes."""

    def __init__(self, start: Callable[[], Future[Buffer]], ahead: bool) -> None:
        super().__init__()
        self._start = start
        self._request: Future[Buffer] | None = None
        with budget.lock:
            if ahead and len(_running) >= _MOST_RUNNING:
                _waiting[self] = None
            else:
                self.hurry()

    def hurry(self) -> None:
        """Starts it now, if it is still in the queue."""
        with budget.lock:
            if not (self._request or self.done()):
                request = self._start()
                request.add_done_callback(self._end)
                self._request = None if self.done() else request
                if self._request:
                    _running.add(self)
            _waiting.pop(self, None)

    def result(self, timeout: float | None = None) -> Buffer:
        if self in _waiting:
            self.hurry()
        return super().result(timeout)

    def cancel(self) -> bool:
        cancelled, request = super().cancel(), self._request
        if request:
            request.cancel()
        return cancelled

    def _end(self, request: Future[Buffer]) -> None:
        with suppress(InvalidStateError):  # It was cancelled meanwhile.
            if request.cancelled():
                super().cancel()
            elif error := request.exception():
                self.set_exception(error)
            else:
                self.set_result(request.result())
        with budget.lock:
            # The request refers to this, and a cycle would keep the bytes until a collection.
            self._request = None
            if self in _running:  # If not, this is inside `hurry`.
                _running.remove(self)
                while _waiting and len(_running) < _MOST_RUNNING:
                    next(iter(_waiting)).hurry()
