"""Decoded rows in memory, for data that can only be decoded many rows at a time."""

import logging
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from jaxdata.core.batches import take_rows
from jaxdata.core.blocks import BLOCK_BYTES, RANDOM_ACCESS_BYTES, Blocks
from jaxdata.core.request import Request
from jaxdata.indices import Array, Indices, runs_at
from jaxdata.runtime.buffers import empty

_FEWEST_SLOTS = 2
_LOCKS = 64

_log = logging.getLogger("jaxdata")

# Decodes the pieces from `first` up to `stop`, and maybe others. It yields a piece's number with
# the columns of that piece, or of several from there on.
Load: TypeAlias = Callable[[int, int], Iterable[tuple[int, Sequence[Array]]]]


class RowCache:
    """Keeps pieces, which are consecutive rows, side by side in one array a column.

    So a read costs one `take` a column, however many pieces it touches. Data that fits lies in its
    own order. Other data shares slots of one piece each, and the longest unused piece gives way.

    Args:
        starts: Each piece's first row, and then the row count.
        runs: A rising number for each piece. One thread at a time loads pieces of the same run.
        nbytes: The size of all rows.
    """

    def __init__(self, starts: Indices, runs: Indices, nbytes: int) -> None:
        self.starts, self.runs, self.nbytes = starts, runs, nbytes
        self.holds_all = nbytes <= RANDOM_ACCESS_BYTES
        self._slot_rows = int(np.diff(starts).max(initial=1))
        slots = len(runs)
        if not self.holds_all:
            fitting = RANDOM_ACCESS_BYTES * int(starts[-1]) // (nbytes * self._slot_rows)
            slots = min(max(fitting, _FEWEST_SLOTS), slots)
        self._slot_of = np.full(len(runs), -1)
        self._piece_in = np.full(slots, -1)
        self._last_used = np.zeros(slots, np.int64)
        self._untaken = np.zeros(slots, np.int64)
        self._clock = self._rows_loaded = self._rows_taken = 0
        self._complete = self._warned = False
        self._columns: list[Array] = []
        self._lock = threading.Lock()
        self._run_locks = [threading.Lock() for _ in range(_LOCKS)]

    def __reduce__(self) -> Any:
        return RowCache, (self.starts, self.runs, self.nbytes)

    def blocks(self, nbytes: int) -> Blocks:
        """The pieces as the blocks of a dataset of this size."""
        # A shuffle keeps fewer sequential blocks open at once, which leaves room for large ones.
        large = nbytes > len(self.runs) * BLOCK_BYTES
        return Blocks(self.starts, self.starts[[0, -1]], nbytes, sequential=large)

    def pieces_of(self, indices: Indices) -> Indices:
        return runs_at(self.starts, indices)

    def missing(self, pieces: Indices) -> Indices:
        """Those of the pieces that are not here, in rising order."""
        return np.unique(pieces[self._slot_of[pieces] < 0])

    def take(self, request: Request, load: Load) -> list[Array]:
        """The requested rows of each column. Objects in them are shared with the cache."""
        indices = request.indices
        if not self._complete:
            pieces = self.pieces_of(indices)
            if not self.holds_all:
                return self._take_from_slots(request, pieces, load)
            self._load(self.missing(pieces), load)
        return [take_rows(column, indices) for column in self._columns]

    def _take_from_slots(self, request: Request, pieces: Indices, load: Load) -> list[Array]:
        within = request.indices - self.starts[pieces]
        # A round loads few enough pieces that other threads are unlikely to push them out again.
        most = len(self._piece_in) // 8 + 1
        waiting = np.arange(len(pieces))
        taken: list[Array] = []
        while len(waiting):
            with self._lock:
                self._touch(self._slot_of[pieces[waiting]])
            self._load(self.missing(pieces[waiting])[:most], load)
            with self._lock:
                slots = self._slot_of[pieces[waiting]]
                here = slots >= 0
                places = slots[here] * self._slot_rows + within[waiting[here]]
                found = [take_rows(column, places) for column in self._columns]
                self._rows_taken += len(places)
                if request.streaming:
                    # A piece that is used up gives way first, which keeps little memory in use.
                    self._untaken -= np.bincount(slots[here], minlength=len(self._untaken))
                    self._last_used[slots[here & (self._untaken[slots] <= 0)]] = -1
            if len(places) == len(pieces):
                taken = found
            else:
                taken = taken or [empty((len(pieces), *c.shape[1:]), c.dtype) for c in found]
                for column, rows in zip(taken, found, strict=True):
                    column[waiting[here]] = rows
            waiting = waiting[~here]
        self._warn_of_waste()
        return taken

    def _touch(self, slots: Any) -> None:
        self._clock += 1
        self._last_used[slots[slots >= 0]] = self._clock

    def _load(self, pieces: Indices, load: Load) -> None:
        if not len(pieces):
            return
        runs = np.split(pieces, np.flatnonzero(np.diff(self.runs[pieces])) + 1)
        # Runs that another thread is busy with come last, so that threads share the work.
        busy = [run for run in runs if not self._load_run(run, load, wait=False)]
        for run in busy:
            self._load_run(run, load, wait=True)

    def _load_run(self, pieces: Indices, load: Load, wait: bool) -> bool:
        lock = self._run_locks[self.runs[pieces[0]] % _LOCKS]
        if not lock.acquire(blocking=wait):
            return False
        try:
            for first, stop in _spans(self.missing(pieces).tolist()):
                for piece, columns in load(first, stop):
                    self._put(piece, columns)
        finally:
            lock.release()
        return True

    def _put(self, first: int, columns: Sequence[Array]) -> None:
        start, count = self.starts[first], len(columns[0])
        stop = int(self.starts.searchsorted(start + count))
        with self._lock:
            if not self._columns:
                rows = self.starts[-1] if self.holds_all else len(self._piece_in) * self._slot_rows
                self._columns = [np.empty((rows, *c.shape[1:]), c.dtype) for c in columns]
            self._rows_loaded += count
            for piece in range(first, stop):
                if self._slot_of[piece] >= 0:
                    continue
                begin, end = self.starts[piece : piece + 2].tolist()
                slot = piece if self.holds_all else self._free_slot()
                at = begin if self.holds_all else slot * self._slot_rows
                for kept, column in zip(self._columns, columns, strict=True):
                    kept[at : at + end - begin] = column[begin - start : end - start]
                self._piece_in[slot], self._slot_of[piece] = piece, slot
                self._untaken[slot] = end - begin
            self._complete = self.holds_all and bool(self._slot_of.min() >= 0)

    def _free_slot(self) -> int:
        slot = int(self._last_used.argmin())
        if self._piece_in[slot] >= 0:
            self._slot_of[self._piece_in[slot]] = -1
            self._piece_in[slot] = -1
        self._touch(np.array([slot]))
        return slot

    def _warn_of_waste(self) -> None:
        held = len(self._piece_in) * self._slot_rows
        if not self._warned and self._rows_loaded > 2 * held + 10 * self._rows_taken:
            self._warned = True
            _log.warning(
                "%d rows were decoded to deliver %d: this data is decoded %d rows at a time, and "
                "the order jumps between more of those pieces than memory holds. Use a "
                "ShardShuffle, with a smaller parallelism or buffer_size if it is one already.",
                self._rows_loaded,
                self._rows_taken,
                self._slot_rows,
            )


def _spans(numbers: list[int]) -> list[list[int]]:
    """The first and the stop of each stretch of consecutive numbers."""
    spans: list[list[int]] = []
    for number in numbers:
        if spans and spans[-1][1] == number:
            spans[-1][1] += 1
        else:
            spans.append([number, number + 1])
    return spans
