"""Serves a request's byte ranges through blocks, or one by one where blocks would be wasted."""

from collections.abc import Iterable, Sequence

from jaxdata.core.request import Request
from jaxdata.indices import Indices
from jaxdata.runtime.lazy import cached_property
from jaxdata.storage.range_reader import RangeReader, Records
from jaxdata.storage.scattered import ScatteredReader


class RowRanges:
    """Ranges are three arrays: each one's file number, offset and length."""

    def __init__(self, reader: RangeReader) -> None:
        self._reader = reader

    @cached_property
    def _scattered(self) -> ScatteredReader:
        return ScatteredReader(self._reader.files)

    def are_scattered(self, request: Request, *ranges: Indices) -> bool:
        uses_blocks = request.streaming or request.rereading
        return request.from_loader and not uses_blocks and self._reader.is_far(*ranges)

    def read(self, ranges: Iterable[Indices], request: Request) -> Records:
        numbers, offsets, lengths = ranges
        if self.are_scattered(request, numbers, offsets, lengths):
            return self._scattered.read(numbers, offsets, lengths, request.report)
        return self._reader.read(numbers, offsets, lengths, request.report, request.streaming)

    def prefetch(self, ranges: Sequence[Indices], request: Request) -> None:
        if self.are_scattered(request, *ranges):
            request.report.scattered_rows += self._scattered.prefetch(*ranges)
        else:
            self._reader.prefetch(ranges[0], ranges[1], ranges[2])
