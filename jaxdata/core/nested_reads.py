"""Users' code that reads datasets while it makes rows, as a wrapper's `get_batch` does.

Such a read has only indices. It gets its seed and epochs from the request that the code is serving,
and hands its bad-row marks back. That needs the row which each index is for. A read whose indices
do not show it is *blind*. If that proves to matter, the code is run again for one row at a time.

A read on another thread cannot find its request. If it draws, it is a *stray*, and is refused.
"""

import functools
import threading
from collections import deque
from collections.abc import Callable
from contextvars import ContextVar
from itertools import count
from typing import Any, TypeVar

import numpy as np

from jaxdata.core import blame
from jaxdata.core.batches import Batch
from jaxdata.core.collate import scatter
from jaxdata.core.request import ALL, Request
from jaxdata.hashing import scramble
from jaxdata.indices import Array, Indices
from jaxdata.runtime.report import Report

Result = TypeVar("Result")

_STRAYS_KEPT = 1 << 12


class Serving:
    """The request that users' code is at work on, and the reads that it has made for it."""

    def __init__(self, request: Request, *, is_traced: bool = False) -> None:
        self.request = request
        # Whether every read must be noted, so that none may take a shortcut.
        self.is_traced = is_traced
        self.reads: list[tuple[Any, Request]] = []
        self.drew_blindly = False
        self._drawing_reads = 0

    def run(self, work: Callable[[Request], Result]) -> Result:
        token = serving.set(self)
        try:
            return work(self.request)
        except Exception as error:
            if self.blind_reads():
                blame.forget(error)
            raise
        finally:
            serving.reset(token)

    def blind_reads(self) -> list[Request]:
        return [request for _, request in self.reads if request.outer is None]

    def request_for(self, source: Any, indices: Indices) -> Request:
        """The request for a read that the code makes."""
        outer, places = self.request, np.arange(len(indices))
        salt: Callable[[], Array]
        if len(outer) == 1:
            inner = outer.inner(indices, 0 * places)
            salt = functools.cache(lambda: self._salt(outer.draw_indices, places))
        elif np.array_equal(indices, outer.indices):
            inner = outer.inner(indices)
            inner.streaming = outer.streaming
            salt = functools.cache(lambda: self._salt(outer.draw_indices, 0 * places))
        else:
            inner = Request.direct(indices, outer.kept_by)
            salt = functools.partial(self._blind_salt, indices)
        # Outside a loader, a wrapper gives the same as when its get_batch is called directly.
        if outer.from_loader or outer.is_salted:
            inner.salt = salt
        self.reads.append((source, inner))
        return inner

    def _salt(self, served: Indices, ranks: Indices) -> Array:
        # Other reads are not counted, since one that fills a table happens for the first row only.
        self._drawing_reads += 1
        # Alone, a row might not have made the reads before this one.
        self.drew_blindly |= self._drawing_reads > 1 and len(self.request) > 1
        return scramble(scramble(self._drawing_reads, served), ranks)

    def _blind_salt(self, indices: Indices) -> Array:
        self.drew_blindly = True
        return indices


serving: ContextVar[Serving | None] = ContextVar("serving", default=None)


def may_be_nested() -> bool:
    """Whether a read that is made now serves a request, or could be a stray."""
    return serving.get() is not None or threading.current_thread() is not threading.main_thread()


class _Strays:
    """The latest reads of random datasets that served no request. They may be anybody's."""

    def __init__(self) -> None:
        self.latest = 0
        self._numbers = count(1)
        self._reads = deque[tuple[int, int]](maxlen=_STRAYS_KEPT)

    def note(self, source: Any, indices: Indices) -> None:
        # A notebook or a training loop may look at a dataset while a loader reads ahead.
        if threading.current_thread() is not threading.main_thread() and source.random_steps:
            number = next(self._numbers)
            self._reads.append((number, hash((id(source), indices.tobytes()))))
            self.latest = number

    def since(self, latest: int) -> set[int]:
        return {read for number, read in self._reads.copy() if number > latest}


strays = _Strays()


def serve(
    owner: Any, work: Callable[[Request], Result], request: Request, *, retry: bool = True
) -> list[Result]:
    """`work` on all of `request`, or on each of its rows. The source `owner` remembers which.

    Without `retry`, there is no result if the rows would have to go one at a time.
    """
    if len(request) == 1 or not owner._draws_blindly:
        state, marks = Serving(request), len(request.report.substituted)
        latest = strays.latest
        result = state.run(work)
        if strays.latest != latest and retry and (request.from_loader or request.kept_by):
            _refuse_own_strays(owner, work, request, strays.since(latest))
        if not state.reads:
            return [result]
        blind = state.blind_reads()
        state.reads.clear()
        if not (state.drew_blindly or any(each.report.substituted for each in blind)):
            for each in blind:
                request.report.add(each.report, share_of_time=0)
            return [result]
        owner._draws_blindly |= state.drew_blindly
        del request.report.substituted[marks:]
    rows = (request.take(slice(row, row + 1)) for row in range(len(request) * retry))
    return [serve(owner, work, row)[0] for row in rows]


def _refuse_own_strays(
    owner: Any, work: Callable[[Request], Any], request: Request, suspects: set[int]
) -> None:
    """Strays are the code's own if the same ones come each time that it runs."""
    if owner._makes_no_strays:
        return
    for _ in range(2):
        latest = strays.latest
        Serving(request.take(ALL, Report())).run(work)
        suspects &= strays.since(latest)
        if not suspects:
            owner._makes_no_strays = True
            return
    raise ValueError(
        f"{owner.describe()} reads a dataset with a random step on a thread of its own, where each "
        "epoch would get the same draws. Read it on the thread that called, as the loader has "
        "threads already, or put the random step after this dataset."
    )


def joined(batches: list[Batch], request: Request) -> Batch:
    """One batch, from those that `serve` gave."""
    if len(batches) == 1:
        return batches[0]
    return scatter([(np.array([row]), batch) for row, batch in enumerate(batches)], request)
