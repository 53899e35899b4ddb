"""Sharded files whose rows are found by a scan, since they have no table of contents."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, NoReturn

import numpy as np

from jaxdata.core.blame import BadRow
from jaxdata.core.request import Request
from jaxdata.errors import DataError
from jaxdata.formats.sharded import ShardedFiles
from jaxdata.indices import Array, Indices, place_of
from jaxdata.runtime.locks import Lock
from jaxdata.storage.file import File
from jaxdata.storage.index import MISPLACED, Index, Indexer
from jaxdata.storage.range_reader import Records

_log = logging.getLogger("jaxdata")


class IndexedFiles(ShardedFiles):
    """Files that are not among `indexes` are indexed when they are first read.

    An index has the "offsets" at which rows start and the last one ends, and a "problem" if the
    file breaks there. Rows past a break are bad.
    """

    indexer: ClassVar[Indexer]

    def __init__(
        self,
        files: Sequence[File],
        counts: Iterable[int],
        compressions: Sequence[str | None],
        sizes: Sequence[int],
        indexes: Mapping[int, Index],
    ) -> None:
        super().__init__(files, counts, compressions, sizes)
        self._lock = Lock()
        self._offsets: dict[int, Indices] = {}
        self._problems: dict[int, str] = {}
        self._start_tables()
        for number, index in indexes.items():
            self._admit(number, index)
        # No read would ever look at these, and find that their count is wrong.
        self._index([n for n in np.flatnonzero(self.counts == 0).tolist() if files[n].size])

    def _start_tables(self) -> None:
        # For the kernel: how many rows of each file are known, and the address of their offsets.
        self._known, self._addresses = np.zeros((2, len(self.files)), np.int64)
        for number, offsets in self._offsets.items():
            self._addresses[number], self._known[number] = offsets.ctypes.data, len(offsets) - 1

    def __getstate__(self) -> dict[str, Any]:
        with self._lock:
            copies = {"_offsets": dict(self._offsets), "_problems": dict(self._problems)}
        state = vars(self) | copies
        return {k: v for k, v in state.items() if k not in ("_known", "_addresses", "blocks")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start_tables()

    def _admit(self, number: int, index: Index) -> None:
        offsets, count, file = index["offsets"], self.counts[number], self.files[number]
        found = len(offsets) - 1
        if found > count or (found < count and not index["problem"]):
            problem = f"The file holds {found:,} records, but its count was given as {count:,}."
            raise DataError(problem, file=file.path)
        if error := break_in(file, index):
            _log.warning("Nothing can be read past a break. %s", error)
            self._problems[number] = f"The file breaks at record {found}. {error.problem}"
        self.reader.align(number, offsets)
        self._offsets[number] = offsets
        self._addresses[number], self._known[number] = offsets.ctypes.data, found

    def _index(self, numbers: Sequence[int]) -> None:
        with self._lock:
            new = [number for number in numbers if number not in self._offsets]
            indexes = self.indexer.indexes([self.files[number] for number in new])
            for number, index in zip(new, indexes, strict=True):
                self._admit(number, index)

    def _look_up(self, indices: Indices) -> tuple[Array, int]:
        """`_ranges` as one array, and the count of unknown rows, whose length it gives as 0."""
        from jaxdata.formats.indexed_kernels import ranges_of

        ranges = np.empty((3, len(indices)), np.int64)
        tables = self.file_starts, self._known, self._addresses
        return ranges, ranges_of(np.array(indices, np.int64), *tables, ranges)

    def _ranges(self, indices: Indices) -> Sequence[Indices]:
        """Of those rows that are known, so that looking ahead never waits for a scan."""
        ranges, unknown = self._look_up(indices)
        return list(ranges[:, ranges[2] > 0] if unknown else ranges)

    def records(self, request: Request) -> Records:
        ranges, unknown = self._look_up(request.indices)
        if unknown:
            self._index(np.unique(ranges[0, ranges[2] == 0]).tolist())
            ranges, unknown = self._look_up(request.indices)
        if unknown:
            row = np.argmin(ranges[2])
            raise BadRow(row, self._problems[ranges[0, row]])
        return self._read_ranges((ranges[0], ranges[1], ranges[2]), request)

    def byte_offset(self, index: int) -> int | None:
        number, record = place_of(self.file_starts, index)
        offsets = self._offsets.get(number)
        return None if offsets is None else int(offsets[min(record, len(offsets) - 1)])

    def _raise_misplaced(self, index: int) -> NoReturn:
        """The index is at fault. The error names no record, so nothing is substituted."""
        raise DataError(MISPLACED, file=self.locate(index).file, offset=self.byte_offset(index))


def break_in(file: File, index: Index) -> DataError | None:
    """Where and why a file's scan stopped early, if it did."""
    offsets, problem = index["offsets"], index["problem"]
    if not problem:
        return None
    return DataError(problem, file=file.path, record=len(offsets) - 1, offset=int(offsets[-1]))


def rows_in(file: File, index: Index, lenient: bool) -> int:
    """A file's count. What follows a break cannot be counted, so it makes one bad row."""
    if not lenient and (error := break_in(file, index)):
        error.problem += ' Get a fresh copy, or pass on_error="substitute" to use the rest.'
        raise error
    return len(index["offsets"]) - 1 + bool(index["problem"])
