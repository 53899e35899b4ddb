"""Rows that lie far apart in remote files, fetched without the blocks around them."""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise

import numpy as np

from jaxdata.indices import Indices, starts_of
from jaxdata.runtime import budget
from jaxdata.runtime.buffers import empty
from jaxdata.runtime.report import Report
from jaxdata.storage.file import File
from jaxdata.storage.range_reader import Records

_REQUEST_BYTES = 4 << 20
# Two rows share a request if the gap between them is at most this share of the second.
_GAP = 1 / 4

Range = tuple[int, int, int]
# What waits for the reply that holds a range, and where in that it starts.
Reply = tuple[Callable[[], bytes], int]


class ScatteredReader:
    """Has `RangeReader`'s calls, for plain files. It keeps each row until that has been read."""

    def __init__(self, files: Sequence[File]) -> None:
        self._files = files
        self._coming = budget.Shelf[Range, Reply](budget.Kind.DECODERS)

    def prefetch(self, numbers: Indices, offsets: Indices, lengths: Indices) -> int:
        """Starts to fetch these ranges, and returns how many are new."""
        self._coming.use(0)
        new = set(_listed(numbers, offsets, lengths)) - self._coming.values.keys()
        for each, reply in self._start(new):
            self._coming.put(each, reply, each[2])
        return len(new)

    def read(self, numbers: Indices, offsets: Indices, lengths: Indices, report: Report) -> Records:
        self._coming.use()
        ranges = _listed(numbers, offsets, lengths)
        replies = {each: reply for each in set(ranges) if (reply := self._coming.pop(each))}
        replies.update(self._start(set(ranges) - replies.keys()))
        bounds = starts_of(lengths)
        data = empty((bounds[-1],), np.uint8)
        for each, (start, end) in zip(ranges, pairwise(bounds.tolist()), strict=True):
            wait, at = replies[each]
            data.data[start:end] = memoryview(wait())[at : at + end - start]
        report.bytes_read += sum(length for _, _, length in replies)
        report.bytes_used += len(data)
        return Records(data, bounds[:-1], bounds[1:])

    def _start(self, ranges: set[Range]) -> Iterator[tuple[Range, Reply]]:
        for run, end in _runs(sorted(ranges)):
            number, first, _ = run[0]
            wait = self._files[number].read_later(first, end - first)
            yield from ((each, (wait, each[1] - first)) for each in run)


def _listed(numbers: Indices, offsets: Indices, lengths: Indices) -> list[Range]:
    return list(zip(numbers.tolist(), offsets.tolist(), lengths.tolist(), strict=True))


def _runs(ranges: list[Range]) -> Iterator[tuple[list[Range], int]]:
    """Groups sorted ranges into requests. Each comes with the offset at which it ends."""
    run: list[Range] = []
    end = 0
    for number, offset, length in ranges:
        is_near = run and number == run[0][0] and offset - end <= length * _GAP
        if run and not (is_near and offset + length - run[0][1] <= _REQUEST_BYTES):
            yield run, end
            run, end = [], 0
        run.append((number, offset, length))
        end = max(end, offset + length)
    if run:
        yield run, end
