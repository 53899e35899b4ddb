"""The records of TFRecord files, by index."""

import logging
import threading
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from jaxdata.core.blame import BadRow, Location
from jaxdata.core.blocks import Blocks
from jaxdata.core.request import Request
from jaxdata.errors import DataError
from jaxdata.formats.records import RecordFiles, Records
from jaxdata.formats.tfrecord.framing import HEAD_BYTES, INDEXER, compression_in, problem_of
from jaxdata.indices import Array, Indices, place_of, starts_of
from jaxdata.rendering import counted
from jaxdata.storage.file import File
from jaxdata.storage.index import MISPLACED, Index
from jaxdata.storage.range_reader import RangeReader

_log = logging.getLogger("jaxdata")


class TFRecordFiles(RecordFiles):
    """With `counts`, a file is indexed when it is first read. Without, all are indexed at once.

    Attributes:
        paths: Each file's name, empty files included.
        compressions: Each file's "gzip", "zlib" or `None`.
    """

    def __init__(
        self, files: Sequence[File], counts: Sequence[int] | None, check_crc: bool, lenient: bool
    ) -> None:
        self.files = list(files)
        self.paths = [file.path for file in files]
        self.check_crc = check_crc
        indexes = {}
        if counts is None:
            indexes = dict(enumerate(INDEXER.indexes(files)))
            counts = [_count(files[number], index, lenient) for number, index in indexes.items()]
            self.compressions = [index["compression"] for index in indexes.values()]
        else:
            heads = [file.read_later(0, HEAD_BYTES) for file in files]
            self.compressions = list(map(compression_in, files, (head() for head in heads)))
        self._counts = np.array(counts, np.int64)
        self._file_starts = starts_of(self._counts)
        self.size = int(self._file_starts[-1])
        # No read would ever look at these, and find that their count is wrong.
        for number in np.flatnonzero(self._counts == 0).tolist():
            if number not in indexes and files[number].size:
                indexes[number] = INDEXER.index(files[number])
        self._sizes = self._inflated_sizes(indexes)
        self._contents = RangeReader(files, self.compressions, self._sizes)
        self.lookahead = self._contents.lookahead(self.size)
        self._indexes: dict[int, Index] = {}
        self._start_tables()
        for number, index in indexes.items():
            self._admit(number, index)

    def _inflated_sizes(self, indexes: dict[int, Index]) -> list[int]:
        """Scaled from the largest compressed file's, even where all are known, since the order
        depends on their sum and must be the same with `counts`.
        """
        sizes = [file.size for file in self.files]
        compressed = [n for n, kind in enumerate(self.compressions) if kind and self._counts[n]]
        if not compressed:
            return sizes
        model = max(compressed, key=sizes.__getitem__)
        if model not in indexes:
            indexes[model] = INDEXER.index(self.files[model])
        inflated, stored = int(indexes[model]["offsets"][-1]), sizes[model]
        for number in compressed:
            by_count = inflated * int(self._counts[number]) // int(self._counts[model])
            sizes[number] = max(by_count, inflated * sizes[number] // stored)
        return sizes

    def _start_tables(self) -> None:
        self._lock = threading.Lock()
        # For kernels: how many frames of each file are known, and the address of their offsets.
        self._known, self._tables = np.zeros((2, len(self.files)), np.int64)
        for number in self._indexes:
            self._show_kernels(number)

    def _show_kernels(self, number: int) -> None:
        offsets = self._indexes[number]["offsets"]
        self._tables[number] = offsets.ctypes.data
        self._known[number] = len(offsets) - 1

    def __getstate__(self) -> dict[str, Any]:
        with self._lock:
            state = vars(self) | {"_indexes": dict(self._indexes)}
        return {k: v for k, v in state.items() if k not in ("_lock", "_known", "_tables", "blocks")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start_tables()

    def _admit(self, number: int, index: Index) -> None:
        found, count, path = len(index["offsets"]) - 1, self._counts[number], self.paths[number]
        if found > count or (found < count and not index["problem"]):
            problem = f"The file holds {found:,} records, but its count was given as {count:,}."
            raise DataError(problem, file=path)
        if index["problem"]:
            _log.warning("Nothing can be read past a break. %s", _break_in(path, index))
        self._contents.align(number, index["offsets"])
        self._indexes[number] = index
        self._show_kernels(number)

    def _index(self, numbers: Indices) -> None:
        with self._lock:
            new = [number for number in np.unique(numbers).tolist() if number not in self._indexes]
            files = [self.files[number] for number in new]
            for number, index in zip(new, INDEXER.indexes(files), strict=True):
                self._admit(number, index)

    def _frames(self, indices: Indices) -> tuple[Array, int]:
        """Each row's file number, offset and length, and how many rows have no known frame."""
        from jaxdata.formats.tfrecord import kernels

        frames = np.empty((3, len(indices)), np.int64)
        tables = self._file_starts, self._known, self._tables
        return frames, kernels.frames_of(np.array(indices, np.int64), *tables, frames)

    def prefetch(self, request: Request) -> None:
        frames, missing = self._frames(request.indices)
        self._contents.prefetch(*(frames[:, frames[2] > 0] if missing else frames))

    def records(self, request: Request) -> Records:
        from jaxdata.formats.tfrecord import kernels

        frames, missing = self._frames(request.indices)
        if missing:
            self._index(frames[0, frames[2] == 0])
            frames, missing = self._frames(request.indices)
        if missing:
            row = int(np.argmin(frames[2]))
            index = self._indexes[frames[0, row]]
            problem = f"The file breaks at record {len(index['offsets']) - 1}. {index['problem']}"
            raise BadRow(row, problem)
        data, starts, ends = self._contents.read(
            frames[0], frames[1], frames[2], request.report, request.streaming
        )
        payloads = np.empty((2, len(request)), np.int64)
        row, status = kernels.unframe(data, starts, ends, self.check_crc, payloads)
        if status == kernels.OTHER_LENGTH:  # no fault of the record's, so never substituted
            raise DataError(MISPLACED, file=self.paths[frames[0, row]], offset=int(frames[1, row]))
        if row >= 0:
            raise BadRow(row, problem_of(status))
        return Records(data, payloads[0], payloads[1])

    def locate(self, index: int) -> Location:
        number, record = place_of(self._file_starts, index)
        return Location(self.paths[number], record)

    def byte_offset(self, index: int) -> int | None:
        number, record = place_of(self._file_starts, index)
        if number not in self._indexes:
            return None
        return int(self._indexes[number]["offsets"][min(record, self._known[number])])

    @cached_property
    def blocks(self) -> Blocks:
        compressed = np.array(self.compressions, bool) & (self._counts > 0)
        # Called one byte long, a compressed file stays in one block.
        blocks = Blocks.of_files(self._counts, np.where(compressed, 1, self._sizes))
        return replace(blocks, nbytes=sum(self._sizes), sequential=bool(compressed.any()))

    def key(self) -> tuple[Any, ...]:
        return "tfrecord-1", self.check_crc, self._counts

    def row_key(self) -> Any:
        return {"counts": self._counts, "sizes": np.array([file.size for file in self.files])}

    def describe(self) -> str:
        return f"tfrecord of {counted(len(self.files), 'file')}"


def _break_in(path: str, index: Index, advice: str = "") -> DataError:
    offsets = index["offsets"]
    problem = index["problem"] + advice
    return DataError(problem, file=path, record=len(offsets) - 1, offset=int(offsets[-1]))


def _count(file: File, index: Index, lenient: bool) -> int:
    """A file's rows. What follows a break cannot be counted, so it makes one bad row."""
    if index["problem"] and not lenient:
        advice = ' Replace the file, or pass on_error="substitute" to use the records before.'
        raise _break_in(file.path, index, advice)
    return len(index["offsets"]) - 1 + bool(index["problem"])
