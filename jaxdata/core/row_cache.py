"""Decoded rows in memory, for data that can only be decoded many rows at a time."""

import logging
import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, nullcontext, suppress
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np

from jaxdata.core.batches import objects, take_rows
from jaxdata.core.blocks import Blocks
from jaxdata.core.request import Request
from jaxdata.indices import BLOCK_BYTES, Array, Indices, place_of, ranges, runs_at, starts_of
from jaxdata.runtime import budget
from jaxdata.runtime.buffers import empty, release, reserve
from jaxdata.runtime.locks import Lock

_MOST_LOCKS = 64
_LEAST_PIECES_PASSED = 2
# What the allocator adds to an object, on average.
_ALLOCATOR_BYTES = 8
# In place of the time of a piece's last use, once a streaming order has had all its rows.
_SPENT = -1
# Under rereading, the oldest of this many parts of a cache goes before what was fetched ahead.
STALE_PART = 8

_log = logging.getLogger("jaxdata")

# Decodes the pieces from `first` up to `stop`, and maybe others. It yields a piece's number with
# the columns of that piece, or of several from there on.
Load: TypeAlias = Callable[[int, int], Iterable[tuple[int, Sequence[Array]]]]


class Owner(list[Any]):
    """The buffers that a piece's rows point into. A column that has it in each row keeps them."""

    def column(self, rows: int) -> Array:
        return objects([self]).repeat(rows)


class RowCache(budget.Holder):
    """Keeps pieces, which are consecutive rows, side by side in one array a column.

    So a read costs one `take` a column, however many pieces it touches. Data that fits lies in its
    own order. Other data lies in slots of one piece each, which are added as they are needed.

    Args:
        starts: Each piece's first row, and then the row count.
        runs: A rising number for each piece. One thread at a time loads pieces of the same run.
        nbytes: An estimate of the size of all rows. Memory goes by the size of those loaded.
    """

    def __init__(self, starts: Indices, runs: Indices, nbytes: int) -> None:
        self.starts, self.runs, self.nbytes = starts, runs, nbytes
        self._slot_rows = int(np.diff(starts).max(initial=1))
        # By piece: its first row in the columns or -1, its bytes, and its rows not yet taken.
        self._places = np.full(len(runs), -1)
        self._sizes, self._untaken = np.zeros((2, len(runs)), np.int64)
        self._loaded_at, self._last_used = np.zeros((2, len(runs)), np.int64)
        self._columns: list[Array] = []
        self._pieces: set[int] = set()
        self._spent: set[int] = set()
        self._free_slots: list[int] = []
        # The columns, if they are in the data's order. A new list whenever a piece leaves.
        self._ordered: list[Array] | None = None
        self._clock = self._rows_loaded = self._bytes_loaded = self._rows_taken = 0
        self._warned = self._rereading = False
        self._run_locks = [Lock() for _ in range(min(runs.max(initial=0) + 1, _MOST_LOCKS))]
        super().__init__(nbytes)

    @classmethod
    def of_table(cls, counts: Indices, piece_rows: int, row_bytes: int) -> "RowCache":
        """For files with these `counts` of rows, each cut into pieces that load by themselves."""
        pieces, firsts = -(-counts // piece_rows), starts_of(counts)
        starts = firsts[:-1].repeat(pieces) + ranges(0 * pieces, pieces) * piece_rows
        nbytes = int(firsts[-1]) * row_bytes
        return cls(np.append(starts, firsts[-1]), np.arange(len(starts)), nbytes)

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
        return np.unique(pieces[self._places[pieces] < 0])

    def pays(self, request: Request) -> bool:
        """Whether to read through the cache, for a source that can also read single rows."""
        uses_blocks = request.streaming or request.rereading
        if uses_blocks or self.fits or len(self._pieces) == len(self.runs):
            return True
        self.use()
        return False

    def keeps_all(self, request: Request) -> bool:
        """Whether a load should yield every piece that it decodes on its way."""
        return self.fits_alone and not request.streaming

    def take(self, request: Request, load: Load, only: Sequence[int] = ()) -> list[Array]:
        """The requested rows of each column, or of `only` these. Objects in them are shared."""
        self.use()
        self._rereading = request.rereading
        indices, columns = request.indices, self._ordered
        # A stream counts off the rows of new pieces, to tell when each is spent.
        counting = request.streaming and self._rows_taken < self._rows_loaded
        if (
            columns
            and not counting
            and (
                len(self._pieces) == len(self.runs)
                or (self.fits and self._places[self.pieces_of(indices)].min(initial=0) >= 0)
            )
        ):
            # Without the lock, so that threads copy at the same time.
            taken = _rows_of(columns, only, indices)
            if self._ordered is columns:
                self._rows_taken += len(indices)
                return taken
        taken = self._take_slowly(request, load, only)
        if request.streaming and request.kept_by == "cache":  # which never asks again
            with budget.lock:
                self.tidy()
        return taken

    def row(self, index: int, only: Sequence[int]) -> list[Any] | None:
        """One row of `only` these columns of numbers, if it is at hand."""
        columns = self._ordered
        if not columns or self._places.item(place_of(self.starts, index)[0]) < 0:
            return None
        self.use()
        row = [columns[number][index].copy() for number in only]
        return row if self._ordered is columns else None

    def look_up(self, indices: Indices, load: Load) -> list[Array]:
        """`take` for a table that loads a piece at a time. A long stretch passes the cache by."""
        first, count = indices.item(0), len(indices)
        if count < _LEAST_PIECES_PASSED * self._slot_rows or not (np.diff(indices) == 1).all():
            return self.take(Request.direct(indices), load)
        low, high = self.pieces_of(indices[[0, -1]]).tolist()
        by_column = zip(*(columns for _, columns in load(low, high + 1)), strict=True)
        return [np.concatenate(each)[first - self.starts[low] :][:count] for each in by_column]

    def _take_slowly(self, request: Request, load: Load, only: Sequence[int]) -> list[Array]:
        pieces = self.pieces_of(request.indices)
        within = request.indices - self.starts[pieces]
        waiting = np.arange(len(pieces))
        taken: list[Array] = []

        def collect() -> None:
            nonlocal waiting, taken
            here = self._places[pieces[waiting]] >= 0
            rows = waiting[here]
            found = self._take_here(pieces[rows], within[rows], request.streaming, only)
            if not found:
                return
            waiting = waiting[~here]
            if len(rows) == len(pieces):
                taken = found
            else:
                taken = taken or [empty((len(pieces), *c.shape[1:]), c.dtype) for c in found]
                for column, values in zip(taken, found, strict=True):
                    column[rows] = values

        # Rows are first copied without the lock, so that threads do it at the same time. If pieces
        # went meanwhile, the next round holds it from their arrival on, so a read always ends.
        guard: Any = nullcontext()
        while True:
            with budget.lock:
                self._clock += 1
                self._last_used[pieces[waiting]] = self._clock
            with closing(self._loaded(self.missing(pieces[waiting]), load)) as loaded:
                for first, columns in loaded:
                    sizes = self._measure(first, columns)
                    with guard:
                        self._put(first, columns, sizes)
                        if guard is budget.lock or budget.is_exceeded():
                            collect()
                            budget.enforce()
            with guard:
                collect()
            if not len(waiting):
                held = (len(self._pieces) + 2) * self._slot_rows
                self.warn_of_waste(self._rows_loaded, self._rows_taken, held, self._slot_rows)
                return taken
            guard = budget.lock

    def _take_here(
        self, pieces: Indices, within: Indices, streaming: bool, only: Sequence[int]
    ) -> list[Array]:
        """These rows of each column, or no columns if a piece goes before they are copied."""
        with budget.lock:
            columns, clock, places = self._columns, self._clock, self._places[pieces]
        if not len(places) or places.min() < 0:
            return []
        places += within
        found = _rows_of(columns, only, places)
        distinct, counts = np.unique(pieces, return_counts=True)
        with budget.lock:
            stayed = (self._places[distinct] >= 0) & (self._loaded_at[distinct] <= clock)
            if columns is not self._columns or not stayed.all():
                return []
            self._rows_taken += len(places)
            if streaming:
                self._untaken[distinct] -= counts
                spent = distinct[self._untaken[distinct] <= 0]
                self._spent.update(spent.tolist())
                self._last_used[spent] = _SPENT
        return found

    def _loaded(
        self, pieces: Indices, load: Load
    ) -> Generator[tuple[int, Sequence[Array]], None, None]:
        if not len(pieces):
            return
        split = np.split(pieces, np.flatnonzero(np.diff(self.runs[pieces])) + 1)
        runs = {self.runs.item(run[0]): run for run in split}
        for run, turn in self.turns(runs):
            with turn:
                for first, stop in _spans(self.missing(runs[run]).tolist()):
                    yield from load(first, stop)

    def turns(self, runs: Iterable[int]) -> Iterator[tuple[int, Lock]]:
        """Each run with its lock. Those that are busy come last, so that threads share the work."""
        turns = [(run, False) for run in runs]
        for run, wait in turns:
            lock = self._run_locks[run % _MOST_LOCKS]
            if lock.locked() and not wait:
                turns.append((run, True))
            else:
                yield run, lock

    def _measure(self, first: int, columns: Sequence[Array]) -> list[int]:
        """The bytes of each piece in these columns, less those of the references to objects."""
        stop = int(self.starts.searchsorted(self.starts[first] + len(columns[0])))
        borders = (self.starts[first : stop + 1] - self.starts[first]).tolist()
        return [
            sum(_content_bytes(column[begin:end]) for column in columns)
            for begin, end in pairwise(borders)
        ]

    def _put(self, first: int, columns: Sequence[Array], sizes: list[int]) -> None:
        start, rows = self.starts[first], int(self.starts[-1])
        with budget.lock:
            self._rows_loaded += len(columns[0])
            self._bytes_loaded += sum(sizes) + _reference_bytes(columns)
            self.wanted = self._bytes_loaded * rows // self._rows_loaded
            if self._ordered is None and self.fits:
                self._move(columns, None)
        for piece, size in enumerate(sizes, first):
            if self._places[piece] >= 0:
                continue
            begin, end = self.starts[piece : piece + 2].tolist()
            values = [column[begin - start : end - start] for column in columns]
            kept, place = self._write(begin, values)
            with budget.lock:
                if kept is not self._columns:  # They have been replaced meanwhile.
                    _, place = self._write(begin, values)
                self._clock += 1
                self._sizes[piece], self._untaken[piece] = size, end - begin
                self._loaded_at[piece] = self._last_used[piece] = self._clock
                self._places[piece] = place
                self._pieces.add(piece)
                self.charge(size)

    def _write(self, begin: int, values: list[Array]) -> tuple[list[Array], int]:
        """Copies the piece that starts at row `begin` to a free place. Returns where that is."""
        with budget.lock:
            if not self.fits:  # This keeps little memory in use.
                self._drop_a_spent_piece(reused=not self._ordered)
            if not (self._ordered or self._free_slots):
                self._move(values, min(2 * len(self._pieces) + 1, len(self.runs)))
            columns, place = self._columns, begin if self._ordered else self._free_slots.pop()
        for kept, column in zip(columns, values, strict=True):
            kept[place : place + len(column)] = column
        return columns, place

    def _move(self, like: Sequence[Array], slots: int | None) -> None:
        """Moves the pieces to new columns, of so many slots, or else in the data's order."""
        rows = int(self.starts[-1]) if slots is None else slots * self._slot_rows
        columns = [reserve((rows, *column.shape[1:]), column.dtype) for column in like]
        # Until the end the cache counts as empty, which is what Ctrl-C then leaves.
        old, places, pieces = self._columns, self._places.copy(), self._pieces
        self._clear()
        free = list(reversed(range(0, rows, self._slot_rows)))
        for piece in pieces:
            begin, end = self.starts[piece : piece + 2].tolist()
            source, places[piece] = places[piece], begin if slots is None else free.pop()
            for column, kept in zip(columns, old, strict=True):
                column[places[piece] :][: end - begin] = kept[source : source + end - begin]
                release(kept, source, source + end - begin)
        self.charge(_reference_bytes(columns) + int(self._sizes[places >= 0].sum()))
        self._columns, self._places, self._pieces = columns, places, pieces
        self._ordered, self._free_slots = (columns, []) if slots is None else (None, free)

    def _clear(self) -> None:
        self._ordered = None
        self._places[:] = -1
        self._columns, self._pieces, self._free_slots = [], set(), []
        self.charge(-self.held)

    def _drop(self, piece: int, reused: bool = False) -> None:
        self._pieces.discard(piece)
        place, self._places[piece] = int(self._places[piece]), -1
        if self._ordered:
            self._ordered = list(self._columns)
        else:
            self._free_slots.append(place)
        self.charge(-int(self._sizes[piece]))
        rows = int(self.starts[piece + 1] - self.starts[piece])
        for column in self._columns:
            if column.dtype.hasobject or not reused:
                release(column, place, place + (rows if self._ordered else self._slot_rows))

    def _drop_a_spent_piece(self, reused: bool) -> None:
        while self._spent:
            piece = self._spent.pop()
            if self._last_used[piece] == _SPENT and piece in self._pieces:
                return self._drop(piece, reused)
        return None

    def tidy(self) -> None:
        if self._rereading and not self.fits:
            self.shrink(self.held // STALE_PART)
        while self._spent:
            self._drop_a_spent_piece(reused=False)

    def shrink(self, nbytes: int) -> None:
        goal = self.held - nbytes
        pieces = np.flatnonzero(self._places >= 0)
        if self._sizes[pieces].sum() <= nbytes:
            return self._clear()
        for piece in pieces[self._last_used[pieces].argsort()].tolist():
            if self.held > goal:
                self._drop(piece)
        return None

    def after_fork(self) -> None:
        if not self._ordered:  # which is whole at every moment
            self._clear()

    def warn_of_waste(self, loaded: int, taken: int, held: int, at_a_time: int) -> None:
        """Logs once if far more rows were loaded than were taken or are held."""
        if not self._warned and loaded > 2 * held + 10 * taken:
            self._warned = True
            _log.warning(
                "%d rows were decoded to deliver %d: this data is decoded %d rows at a time, and "
                "the order jumps between more of those pieces than memory holds. Use a "
                "StreamShuffle, or if it is one already a ShardShuffle with little parallelism, or "
                "raise JAXDATA_READ_CACHE_MIB from %d. This data takes about %d MiB.",
                *(loaded, taken, at_a_time),
                *(budget.limit() >> 20, self.wanted >> 20),
            )


def _rows_of(columns: list[Array], only: Sequence[int], places: Indices) -> list[Array]:
    return [
        take_rows(each, places) for each in (map(columns.__getitem__, only) if only else columns)
    ]


def _reference_bytes(columns: Sequence[Array]) -> int:
    return sum(column.nbytes for column in columns if column.dtype.hasobject)


def _content_bytes(column: Array) -> int:
    """The size of a column's numbers, or of the objects that it refers to."""
    if column.dtype != object:
        return column.nbytes
    if column.size and type(owner := column.item(0)) is Owner:
        return sum(map(len, owner))
    values = column.ravel().tolist()
    extra = len(values) * _ALLOCATOR_BYTES
    with suppress(TypeError, IndexError):  # Text and bytes need no Python for each row.
        if isinstance(values[0], str):
            return extra + sum(map(str.__sizeof__, values))
        if isinstance(values[0], bytes):
            return extra + sum(map(len, values)) + len(values) * sys.getsizeof(b"")
    return extra + sum(map(_object_bytes, values))


def _object_bytes(value: object) -> int:
    size = 0 if value is None else sys.getsizeof(value)
    if isinstance(value, np.ndarray):
        size += 0 if value.flags.owndata else value.nbytes
        size += _content_bytes(value) if value.dtype == object else 0
    return size


def _spans(numbers: list[int]) -> list[list[int]]:
    """The first and the stop of each stretch of consecutive numbers."""
    spans: list[list[int]] = []
    for number in numbers:
        if spans and spans[-1][1] == number:
            spans[-1][1] += 1
        else:
            spans.append([number, number + 1])
    return spans
