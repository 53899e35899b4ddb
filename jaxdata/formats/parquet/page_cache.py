"""Long text or bytes of a large table, held as inflated pages. Importing this loads numba.

pyarrow's decoder holds three to five times the page that it has come to, and a shuffle has hundreds
of row groups open. Here an open group holds that page alone, and nothing else is needed to go on.
"""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from enum import IntEnum, auto
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from jaxdata.core.batches import objects
from jaxdata.core.request import Request
from jaxdata.core.row_cache import STALE_PART, RowCache
from jaxdata.formats.arrow.columns import ArrowColumn
from jaxdata.formats.arrow.spans import gathered
from jaxdata.formats.parquet import page_kernels as kernels
from jaxdata.formats.parquet.footers import INFLATED, OFFSET, STORED
from jaxdata.formats.parquet.page_kernels import FIRST_UNTAKEN, LAST_TAKEN, LAST_USED, TAKEN
from jaxdata.formats.parquet.pages import Header, PageDecoder, UnusualPage, Values
from jaxdata.formats.parquet.reader import PageReader, lead_bytes
from jaxdata.indices import Array, Indices, group_rows, runs_at, starts_of
from jaxdata.runtime import budget

# Each page that comes or goes costs a copy of the table.
_MOST_KEPT_PAGES = 1 << 15
# The clock counts rows, but no more than a round of the open groups for one read.
_MOST_TICKS_A_READ = 256
_STALE_TICKS = 64 * _MOST_TICKS_A_READ
_LEAST_TRIMMED_BYTES = 64 << 10

Convert: TypeAlias = Callable[[Indices], list[Array]]


class _Loss(IntEnum):
    """What making room costs a page, the least first.

    Every read needs every open group, so each gives a half before any gives all.
    """

    NOTHING = auto()
    STALE_PAGE = auto()
    HALF = auto()
    PAGE = auto()


class _Page(NamedTuple):
    first: int
    values: Values
    marks: Indices
    # Its group's dictionary, if it uses that, since the next page may use it too.
    dictionary: Values | None = None

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + self.marks.nbytes

    @property
    def is_spent(self) -> bool:
        return bool(self.marks[FIRST_UNTAKEN] == len(self.values.spans))

    def entry(self) -> Indices:
        spans = self.values.spans
        return np.array([[self.first, len(spans), spans.ctypes.data, self.marks.ctypes.data]])

    def due(self) -> Indices:
        """The rows that it has, and that nobody has taken."""
        return np.flatnonzero((self.values.spans[:, 0] != 0) & (self.marks[TAKEN:] == 0))

    @property
    def is_mostly_taken(self) -> bool:
        """Whether trimming it loses no row that is due."""
        return 2 * len(self.due()) <= int(np.count_nonzero(self.values.spans[:, 0]))

    def trimmed(self) -> "_Page":
        """The page with at most half of the rows that it has: those that are due soonest."""
        spans, due = self.values.spans, self.due()
        nearest = np.abs(due - self.marks[LAST_TAKEN]).argsort()
        rows = due[nearest[: np.count_nonzero(spans[:, 0]) // 2]]
        kept = np.zeros_like(spans)
        kept[rows] = spans[rows]
        return _Page(self.first, Values(kept, gathered(kept)[0]), self.marks)


def _converted(spans: Indices, convert: Convert) -> tuple[list[Array], Indices]:
    absent = np.flatnonzero(spans[:, 0] == 0)
    spans[absent, 1] = -1
    return convert(spans), absent


class PageCache(budget.Holder):
    """The pages of the one column that `reader` reads.

    Args:
        owner: The cache of the rows that are left to pyarrow. It stands for this one in the budget.
    """

    owner: RowCache

    def __init__(self, column: ArrowColumn, reader: PageReader, owner: RowCache) -> None:
        self.column, self.reader, self.groups = column, reader, reader.groups
        self._group_starts = starts_of(self.groups.rows)
        self._decoders: dict[int, PageDecoder | None] = {}
        # By group: the first row and the offset of each page, as far as they are known.
        self._places: dict[int, tuple[array[int], array[int]]] = {}
        self._unusual: set[int] = set()
        # The table of `kernels.look_up`, and its pages. A change replaces both, so a read needs no
        # lock, and keeps alive the memory that its spans point into.
        self._held: tuple[Indices, Array] = np.empty((0, 4), np.int64), objects([])
        self._clock = self._rows_loaded = self._rows_taken = self._page_rows = 0
        self._rereading = False
        super().__init__(owner=owner)

    def __reduce__(self) -> Any:
        return PageCache, (self.column, self.reader, self.owner)

    def take(self, request: Request, convert: Convert) -> tuple[list[Array], Indices]:
        """What `convert` makes of the rows' spans, and the places of those left out as nulls."""
        self.owner.use()
        self._rereading = request.rereading
        self._clock += min(len(request), _MOST_TICKS_A_READ)
        spans, held = np.zeros((len(request), 2), np.int64), self._held
        self._look_up(held, request.indices, spans)
        columns, absent = _converted(spans, convert)
        del held  # Pages may have to make room.
        if len(absent):
            with request.report.stage("decode"):
                copies = [*self._load_rows(request, spans, absent)]
            loaded, still_absent = _converted(spans[absent], convert)
            del copies
            for column, rest in zip(columns, loaded, strict=True):
                column[absent] = rest
            absent = absent[still_absent]
            # A shuffle's first read decodes a page of each open group, whatever the budget.
            rows = max(len(self._held[0]), budget.Decoders.MOST) * self._page_rows
            self.owner.warn_of_waste(self._rows_loaded, self._rows_taken, rows, self._page_rows)
        self._rows_taken += len(request)
        return columns, absent

    def _look_up(self, held: tuple[Indices, Array], indices: Indices, spans: Indices) -> None:
        """Fills in the spans that these pages have."""
        spent = np.empty(len(indices), np.int64)
        count = kernels.look_up(held[0], indices, spans, self._clock, spent)
        if count and not self._keeps_all:
            for first in spent[:count].tolist():
                self._replace(first, None)

    def _copy_out(self, held: tuple[Indices, Array], indices: Indices, spans: Indices) -> Array:
        """`_look_up`, after which the spans point into the memory that it returns."""
        self._look_up(held, indices, spans)
        return gathered(spans)[0]

    @property
    def _keeps_all(self) -> bool:
        return (self._rereading or self.owner.fits) and len(self._held[0]) < _MOST_KEPT_PAGES

    def _load_rows(self, request: Request, spans: Indices, absent: Indices) -> Iterator[Array]:
        """Fills in the absent spans, and yields the memory that they point into."""
        self.prefetch(request.indices[absent])
        owners = runs_at(self._group_starts, request.indices[absent])
        places = {group: absent[rows] for group, rows in group_rows(owners)}
        for group, turn in self.owner.turns(places):
            with turn:
                # Another thread may have loaded them in the meantime.
                due = places[group]
                found = spans[due]
                yield self._copy_out(self._held, request.indices[due], found)
                spans[due] = found
                yield from self._load_group(group, request, spans, due[found[:, 0] == 0])

    def _load_group(
        self, group: int, request: Request, spans: Indices, due: Indices
    ) -> Iterator[Array]:
        decoder = self._decoder(int(self.groups.file_numbers[group]))
        while decoder and len(due):
            indices = request.indices[due]
            try:
                first, header = self._find(group, int(indices.min()), request)
            except UnusualPage:
                return
            is_here = indices < first + header.rows
            here, due = due[is_here], due[~is_here]
            if first in self._unusual:
                continue
            try:
                page = self._decode(decoder, group, first, header, request)
            except UnusualPage:
                self._unusual.add(first)
                continue
            found = spans[here]
            yield self._copy_out((page.entry(), objects([page])), indices[is_here], found)
            spans[here] = found
            self._keep(group, page)

    def _keep(self, group: int, page: _Page) -> None:
        if not self._keeps_all:
            # Streams come to the ends of their pages together, and would all hold two.
            for other in self._pages_of(group):
                if other.first < page.first and other.is_mostly_taken:
                    self._replace(other.first, None if other.is_spent else other.trimmed())
        self._replace(page.first, page if self._keeps_all or not page.is_spent else None)
        budget.enforce()

    def _pages_of(self, group: int) -> list[_Page]:
        table, pages = self._held
        return list(pages[slice(*table[:, 0].searchsorted(self._group_starts[group : group + 2]))])

    def _decoder(self, number: int) -> PageDecoder | None:
        if number not in self._decoders:
            footer, is_file = self.reader.footer(number), self.column.kind == "file"
            self._decoders[number] = PageDecoder.of(footer, self.column.path[0], is_file)
        return self._decoders[number]

    def _places_of(self, group: int) -> tuple["array[int]", "array[int]"]:
        start = array("q", [self._group_starts[group]])
        return self._places.setdefault(
            group, (start, array("q", [self.groups.chunks[group, 0, OFFSET]]))
        )

    def _header(self, group: int, offset: int, request: Request) -> Header:
        end = int(self.groups.chunks[group, 0, OFFSET] + self.groups.chunks[group, 0, STORED])
        return Header.at(offset, end, partial(self.reader.read, group, request, peek=True))

    def _find(self, group: int, row: int, request: Request) -> tuple[int, Header]:
        """The first row and the header of the page that has a row."""
        firsts, offsets = self._places_of(group)
        while True:
            number = bisect_right(firsts, row) - 1
            header = self._header(group, offsets[number], request)
            stop = firsts[number] + header.rows
            if stop > self._group_starts[group + 1]:
                raise UnusualPage
            if number == len(firsts) - 1:
                offsets[len(firsts) :] = array("q", [header.end])
                firsts.append(stop)
            if row < stop:
                return firsts[number], header

    def _decode(
        self, decoder: PageDecoder, group: int, first: int, header: Header, request: Request
    ) -> _Page:
        others = self._pages_of(group)
        offset, most_bytes = self.groups.chunks[group, 0, [OFFSET, INFLATED]].tolist()
        used: list[Values] = []

        def values_of(header: Header) -> Values:
            content = self.reader.read(group, request, header.offset, header.end - header.offset)
            return decoder.decode(header, content, most_bytes, dictionary)

        def dictionary() -> Values:
            used.extend(page.dictionary for page in others if page.dictionary)
            if not used:
                if (start := self._header(group, offset, request)).rows:
                    raise UnusualPage
                used.append(values_of(start))
            return used[0]

        values = values_of(header)
        self._rows_loaded += header.rows
        self._page_rows = max(self._page_rows, header.rows)
        # Rows that were taken before the page was trimmed stay taken.
        known = (page.marks for page in others if page.first == first and not page.is_spent)
        marks = next(known, np.zeros(TAKEN + header.rows, np.int64))
        return _Page(first, values, marks, used[0] if used else None)

    def _replace(self, first: int, page: _Page | None) -> None:
        """Puts a page, or none, in the place of any that starts at this row."""
        entry, added = (page.entry(), [page]) if page else (np.empty((0, 4), np.int64), [])
        with budget.lock:
            table, pages = self._held
            start, stop = table[:, 0].searchsorted([first, first + 1]).tolist()
            self._held = (
                np.concatenate([table[:start], entry, table[stop:]]),
                np.concatenate([pages[:start], objects(added), pages[stop:]]),
            )
            self.charge(sum(p.nbytes for p in added) - sum(p.nbytes for p in pages[start:stop]))

    def prefetch(self, indices: Indices) -> None:
        """Starts to fetch the pages of those rows that are not here, and does not wait."""
        if not self.reader.lookahead:
            return
        spans, held = np.zeros((len(indices), 2), np.int64), self._held
        kernels.look_up(held[0], np.array(indices), spans, 0, np.empty(0, np.int64))
        if not len(absent := indices[spans[:, 0] == 0]):
            return
        wanted = [
            (group, *self._bytes_of(group, int(absent[rows].min()), int(absent[rows].max())))
            for group, rows in group_rows(runs_at(self._group_starts, absent))
        ]
        self.reader.prefetch(*np.array(wanted).T)

    def _bytes_of(self, group: int, low: int, high: int) -> tuple[int, int]:
        """About where the pages of the rows from `low` to `high` start and end."""
        firsts, offsets = self._places_of(group)
        known = len(firsts)  # Another thread may be adding to them.
        # A dictionary has the first row of the page after it.
        start = offsets[bisect_left(firsts, firsts[bisect_right(firsts, low, hi=known) - 1])]
        if (after := bisect_right(firsts, high, hi=known)) < known:
            return start, offsets[after]
        # The rows that are left are taken to share the bytes evenly, in pages like the last.
        chunk, first, offset = self.groups.chunks[group, 0], firsts[known - 1], offsets[known - 1]
        left, page = int(chunk[OFFSET] + chunk[STORED]) - offset, int(lead_bytes(chunk))
        if first > firsts[0]:
            page = max(offset - offsets[known - 2], page // 2)
        before = left * (high - first) // (int(self._group_starts[group + 1]) - first)
        return start, offset + min((before // page + 1) * page, left)

    def tidy(self) -> None:
        if self._rereading:
            return self.shrink(self.held // STALE_PART)
        for page in self._held[1]:
            if page.is_spent:
                self._replace(page.first, None)
        return None

    def shrink(self, nbytes: int) -> None:
        goal = self.held - nbytes
        while self.held > max(goal, 0):
            costs = sorted(map(self._with_cost, self._held[1]), key=itemgetter(0))
            for (loss, _), page in costs:
                if self.held > goal and (loss < _Loss.PAGE or loss == costs[0][0][0]):
                    trims = goal > 0 and loss in (_Loss.NOTHING, _Loss.HALF)
                    self._replace(page.first, page.trimmed() if trims else None)

    def _with_cost(self, page: _Page) -> tuple[tuple[_Loss, int], _Page]:
        if self._rereading:
            return (_Loss.STALE_PAGE, page.marks.item(LAST_USED)), page
        is_large = page.values.data.nbytes >= _LEAST_TRIMMED_BYTES
        if is_large and page.is_mostly_taken:
            loss = _Loss.NOTHING
        elif page.marks[LAST_USED] < self._clock - _STALE_TICKS:
            loss = _Loss.STALE_PAGE
        else:
            loss = _Loss.HALF if is_large else _Loss.PAGE
        return (loss, -page.nbytes), page

    def after_fork(self) -> None:
        self.held = sum(page.nbytes for page in self._held[1])
