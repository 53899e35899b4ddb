"""Byte ranges of files that a scan is still going through, and whose sizes may be estimates."""

from bisect import bisect_right
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxdata.indices import Indices
from jaxdata.runtime import budget
from jaxdata.runtime.report import Report
from jaxdata.storage import chunks, cursors
from jaxdata.storage.file import File
from jaxdata.storage.range_reader import RangeReader

_MOST_PEEKED_BYTES = 16 << 20


class ScannedReader(RangeReader):
    """Of a compressed file, only bytes that `align` or `peek_inflated` has vouched for are read."""

    def __init__(
        self, files: Sequence[File], compressions: Sequence[str | None], sizes: Sequence[int]
    ) -> None:
        super().__init__(files, compressions, sizes)
        # For compressed files: whether a scan is still on its way to the end.
        self._open_ended: dict[int, bool] = {}

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_open_ended": self._open_ended.copy(), "_borders": {}}

    def align(self, number: int, offsets: Indices, again: bool = False) -> None:
        """A compressed file ends with its rows. A plain one keeps its chunks, unless `again`."""
        if not self.compressions[number]:
            super().align(number, offsets)
        with budget.lock:
            if self.compressions[number] and self._open_ended.get(number, True):
                self._resize(number, int(offsets[-1]))
                self._table.forget(number)
                self._open_ended[number] = False
            elif again and not (self.compressions[number] or self.fits):
                self._table.forget(number)

    def set_compression(self, number: int, compression: str | None) -> None:
        """Corrects a guess, before any row of the file is read."""
        with budget.lock:
            self.compressions[number] = compression
            self._all_on_disk &= not compression
            self._resize(number, self.files[number].size)
            self._open_ended.pop(number, None)
            self._cursors.forget_start(number)
            self._table.forget(number)

    def _resize(self, number: int, size: int) -> None:
        self._nbytes += size - self.sizes[number]
        self.sizes[number] = size

    @property
    def fits(self) -> bool:
        """Whether bytes that are fetched or inflated can all be kept."""
        return not self._all_on_disk and self._use(0)

    def prefetch_roughly(self, spans: Sequence[tuple[int, int, int]]) -> None:
        """Starts to fetch what a scan will want: in each file, from a start to about an end."""
        ranges = []
        for number, start, end in spans:
            file = self.files[number]
            if not (compression := self.compressions[number]):
                ranges.append((number, start, max(min(end, file.size) - start, 0)))
            elif number not in self._open_ended:
                self._cursors.prepare(number, file, compression, 0)
        if ranges:
            numbers, offsets, lengths = np.array(ranges).T
            self.prefetch(numbers, offsets, lengths, reads=0)

    def peek(self, number: int, offset: int, goal: int) -> memoryview:
        """Some bytes of a remote file from `offset` on, which stay for a read to use.

        If they are not there, more are fetched with them, towards `goal`.
        """
        table = self._table
        with budget.lock:
            chunk = self._chunk_at(number, offset)
            if table.holds(chunk):
                return table.view(chunk, offset)
            table.chunks["pins"][chunk] += 1
        try:
            self._use(0)
            end = min(goal, offset + min(_MOST_PEEKED_BYTES, budget.limit() // 16))
            end = min(max(end, offset + 1), self.sizes[number])
            with budget.lock:
                first, last = (self._chunk_at(number, at) for at in (offset, end - 1))
            self._fetches.start(table.described(np.arange(first, last + 1)))
            self._bring(np.array([chunk]), Report(), True)
            with budget.lock:
                return table.view(chunk, offset)
        finally:
            with budget.lock:
                table.chunks["pins"][chunk] -= 1
                budget.enforce()

    def peek_inflated(self, number: int, offset: int, keep: bool) -> bytes | memoryview:
        """The chunk at `offset` of a compressed file, whose earlier chunks have been peeked at."""
        table, file, compression = self._table, self.files[number], str(self.compressions[number])
        with self._cursors.lock_of(number):
            with budget.lock:
                size = None if self._open_ended.setdefault(number, True) else self.sizes[number]
                if size is not None and offset >= size:
                    return b""
                if size is None and offset >= table.files["extent"][number]:
                    self._resize(number, max(self.sizes[number], offset))
                    table.extend(self._chunked(number))
                chunk = self._chunk_at(number, offset)
                if table.holds(chunk):
                    return table.view(chunk, offset)
            work = number, file, compression, offset, size
            *_, (_, content) = self._cursors.inflate(*work, streaming=True, hurry=not keep)
            with budget.lock:
                if size is None and len(content) < cursors.CHUNK_BYTES:
                    self._resize(number, offset + len(content))
                    table.cut(number, self.sizes[number])
                    self._open_ended[number] = False
                elif self.sizes[number] < offset + len(content):
                    self._resize(number, offset + len(content))
                if keep and content:
                    table.store(chunk, content)
                    budget.enforce()
        return content

    def _chunk_at(self, number: int, offset: int) -> int:
        table = self._table
        if table.files["first"][number] < 0:
            table.lay_out([self._chunked(number)])
        first, count = table.files["first"].item(number), table.files["count"].item(number)
        return bisect_right(table.chunks["end"], offset, first, first + count)

    def _chunked(self, number: int) -> chunks.ChunkedFile:
        if self._open_ended.get(number):
            borders = np.arange(2 * self.sizes[number] // cursors.CHUNK_BYTES + 2)
            file = self.files[number]
            return chunks.ChunkedFile(number, file, borders * cursors.CHUNK_BYTES, False)
        return super()._chunked(number)

    def _size_at(self, number: int, start: int, end: int) -> int:
        # The file may have been laid out anew since the chunk was pinned.
        if end - start < cursors.CHUNK_BYTES:
            return end
        return max(self.sizes[number], end + self._open_ended.get(number, False))
