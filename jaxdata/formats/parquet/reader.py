"""The footers and the pages of Parquet files, which in buckets are fetched before they are read."""

import time
from bisect import bisect_right
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from jaxdata.core.request import Request
from jaxdata.formats.parquet.footers import (
    INFLATED,
    OFFSET,
    STORED,
    RowGroups,
    read_footer,
)
from jaxdata.indices import Indices
from jaxdata.runtime import budget
from jaxdata.storage import manifest

# Writers aim at pages of 1 MiB, and a dictionary of that size may come before the first.
_LEAD_BYTES = 9 << 18
# Each open row group holds about one reply for each large column.
_FETCH_BYTES = 2 << 20
_LOOKAHEAD_BYTES = 64 << 20
_MOST_LOOKAHEAD_ROWS = 1 << 19
# A decoder may overtake a thread that looks ahead, which must not fetch again what was just read.
_OVERTAKING_SECONDS = 2.0
_MOST_GROUPS_REMEMBERED = 4096
# What a parsed footer takes for each column chunk, beyond its size in the file.
_PARSED_CHUNK_BYTES = 800


def lead_bytes(chunks: Indices) -> Indices:
    """For each column chunk, about how far beyond a row its decoder reads."""
    ratios = np.minimum(chunks[..., STORED] / np.maximum(chunks[..., INFLATED], 1), 1)
    return (_LEAD_BYTES * np.maximum(ratios, 0.25)).astype(np.int64)


@dataclass
class _Range:
    """Bytes of a row group that one request brings."""

    start: int
    end: int
    unread: int = 0
    read_at: float = -np.inf


class PageReader:
    """Reads the chosen columns of some row groups.

    Args:
        owner: The cache of the rows. Without it nothing is kept or fetched ahead.
        sibling: A reader of other columns of the same files, whose footers this one shares.
    """

    lookahead = 0

    def __init__(
        self,
        groups: RowGroups,
        owner: budget.Holder | None = None,
        sibling: "PageReader | None" = None,
    ) -> None:
        self.groups, self.owner = groups, owner
        if owner is None:
            return
        # By file number: a parsed footer, or a function that waits for its bytes.
        self._footers: budget.Decoders[int, Any] = (
            sibling._footers if sibling else budget.Decoders(owner)
        )
        # By group and offset, the function that waits for a range.
        self._replies = budget.Shelf[tuple[int, int], Callable[[], bytes]](
            budget.Kind.DECODERS, owner
        )
        self._ranges: dict[int, list[_Range]] = {}
        if any(file.distant for file in groups.files):
            rows, stored = int(groups.rows.sum()), int(groups.chunks[..., STORED].sum())
            self.lookahead = min(
                rows * _LOOKAHEAD_BYTES // (stored + 1) + 1, rows, _MOST_LOOKAHEAD_ROWS
            )

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_ranges": {}}

    def footer(self, number: int) -> Any:
        file = self.groups.files[number]
        if self.owner is None:
            return read_footer(file)
        footer = self._footers.values.get(number)
        if callable(footer):
            # Those whose footers are on their way are sampled together.
            manifest.confirm([self.groups.files[n] for n in list(self._footers.values)])
            reply, footer = footer, None
            with suppress(OSError):  # as for a range
                footer = read_footer(file, reply())
        footer = footer or read_footer(file)
        chunks = footer.num_row_groups * footer.num_columns
        self._footers.park(number, footer, footer.serialized_size + chunks * _PARSED_CHUNK_BYTES)
        return footer

    def read(
        self, group: int, request: Request, offset: int, size: int, peek: bool = False
    ) -> bytes:
        """Bytes of a group's file. Their rows get cached, so they stay only after a `peek`."""
        file, end = self.groups.file_of(group), offset + size
        with request.report.stage("read"):
            ranges = self._covering(group, offset, end) if self.lookahead and file.distant else []
            if not ranges or sum(min(r.end, end) - max(r.start, offset) for r in ranges) != size:
                request.report.bytes_read += 0 if peek else size
                return file.read(offset, size)
            parts = []
            for each, reply in [(each, self._fetch(group, each)) for each in ranges]:
                try:
                    content = reply()
                except OSError:  # It may have failed long ago, for a reason that has passed.
                    self._replies.pop((group, each.start))
                    content = self._fetch(group, each)()
                parts.append(memoryview(content)[max(offset - each.start, 0) : end - each.start])
                if not peek:
                    request.report.bytes_read += len(parts[-1])
                    each.unread -= len(parts[-1])
                    if each.unread <= 0:
                        each.read_at = time.monotonic()
                        self._replies.pop((group, each.start))
            return b"".join(parts)

    def prefetch(self, groups: Indices, starts: Indices, ends: Indices) -> None:
        """Starts to fetch these bytes of these groups, and the footers. It never waits."""
        began = time.monotonic()
        for group, start, end in np.stack([groups, starts, ends], 1)[ends > starts].tolist():
            number, file = int(self.groups.file_numbers[group]), self.groups.file_of(group)
            # Rows that are scattered over large data would need more than the budget holds.
            if not file.distant or self._replies.held > budget.limit() // 2:
                continue
            if number not in self._footers.values:
                size = min(int(self.groups.footer_sizes[number]), file.size)
                self._footers.park(number, file.read_later(file.size - size, size), size)
            for each in self._covering(group, start, end):
                with budget.lock:
                    if each.read_at < began - _OVERTAKING_SECONDS:
                        self._fetch(group, each)

    def _fetch(self, group: int, wanted: _Range) -> Callable[[], bytes]:
        with budget.lock:
            if not (reply := self._replies.values.get((group, wanted.start))):
                wanted.unread = wanted.end - wanted.start
                reply = self.groups.file_of(group).read_later(wanted.start, wanted.unread)
                self._replies.put((group, wanted.start), reply, wanted.unread)
            return reply

    def _covering(self, group: int, start: int, end: int) -> list[_Range]:
        with budget.lock:
            ranges = self._ranges.pop(group, None) or _ranges_of(self.groups.chunks[group])
            self._ranges[group] = ranges
            if len(self._ranges) > _MOST_GROUPS_REMEMBERED:
                del self._ranges[next(iter(self._ranges))]
        first = bisect_right(ranges, start, key=lambda each: each.end)
        return ranges[first : bisect_right(ranges, end - 1, key=lambda each: each.start)]


def _ranges_of(chunks: Indices) -> list[_Range]:
    """Cuts large chunks and joins small ones. Other columns stay in the bucket."""
    ranges: list[_Range] = []
    joinable = False
    notes = np.stack([chunks[:, OFFSET], chunks[:, STORED], lead_bytes(chunks)], 1)
    for offset, size, lead in sorted(notes[notes[:, 1] > 0].tolist()):
        end = offset + size
        if size > 2 * lead:  # A first batch waits for its first pages, and no more.
            cuts = np.linspace(offset + lead, end, (size - lead) // _FETCH_BYTES + 2, dtype=int)
            ranges += [_Range(*pair) for pair in pairwise([offset, *cuts.tolist()])]
        elif joinable and ranges[-1].end == offset and end - ranges[-1].start <= _FETCH_BYTES:
            ranges[-1].end = end
        else:
            ranges.append(_Range(offset, end))
        joinable = size <= 2 * lead
    return ranges
