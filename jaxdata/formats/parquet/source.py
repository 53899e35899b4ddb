"""The rows of Parquet files. Importing this loads pyarrow."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from jaxdata.core.batches import Batch
from jaxdata.core.blocks import RANDOM_ACCESS_BYTES, Blocks
from jaxdata.core.request import Request
from jaxdata.core.row_cache import RowCache
from jaxdata.core.selection import is_selected
from jaxdata.core.source import Source
from jaxdata.formats.arrow.columns import ArrowColumn
from jaxdata.formats.arrow.rows import ArrowRows, chosen_columns, piece_rows
from jaxdata.formats.arrow.settings import NULL_ADVICE, filled, shaped
from jaxdata.formats.parquet.cursors import Cursor, Parked, Undecodable
from jaxdata.formats.parquet.footers import INFLATED, OFFSET, STORED, VALUES, RowGroups
from jaxdata.formats.parquet.reader import PageReader, lead_bytes
from jaxdata.formats.parquet.sizes import Size, first_rows, sizes_of
from jaxdata.formats.parquet.tables import table_files
from jaxdata.formats.sharded import ShardedFiles
from jaxdata.indices import Array, Indices, ranges, starts_of
from jaxdata.runtime.lazy import cached_property
from jaxdata.storage.file import StorageOptions
from jaxdata.storage.files import Files

if TYPE_CHECKING:
    from jaxdata.formats.parquet.page_cache import PageCache

# Threads ask for pieces a little out of order. A cursor further behind is another lane's.
_REACH = 16
# A cursor would take more memory than the rest of a group this small, so it is one piece.
_PIECES_IN_A_SMALL_GROUP = 3
# Shorter values take more room as spans than in the file, and are often codes of a dictionary.
_LONG_VALUE_BYTES = 64
# A smaller table is not worth loading the kernels for.
_LEAST_PAGED_BYTES = 16 << 20


def open_rows(
    files: Files,
    options: StorageOptions,
    names: Sequence[str] | None,
    fill: Any,
    shapes: Mapping[str, Sequence[int] | None],
) -> ShardedFiles:
    groups = RowGroups.of(*table_files(files, options), names)
    columns = chosen_columns(groups.schema, groups.schema.names)
    columns = shaped(filled(columns, fill), shapes, partial(_common_shape, groups))
    return _rows(columns, sizes_of(columns, groups), groups)


def _common_shape(groups: RowGroups, place: int, column: ArrowColumn) -> tuple[int, ...] | None:
    """The shape of the first rows, if it explains the count of values in every row group."""
    values = groups.chunks[:, place, VALUES]
    if not len(values) or np.any(values != groups.rows * (values[0] // groups.rows[0])):
        return None
    first = first_rows(column, groups)
    shape = None if first is None else column.common_shape(first)
    return shape if shape and math.prod(shape) * groups.rows[0] == values[0] else None


def _rows(columns: Sequence[ArrowColumn], sizes: Sequence[Size], groups: RowGroups) -> "_Rows":
    long = [
        place
        for place, column in enumerate(columns)
        if column.is_binary and len(column.path) == 1 and not column.sizes
        if groups.chunks[:, place, INFLATED].sum() >= _LONG_VALUE_BYTES * groups.rows.sum()
    ]
    if long and sum(size.nbytes for size in sizes) > _LEAST_PAGED_BYTES:
        return _RowsInParts(columns, sizes, groups, long)
    return _Rows(columns, sizes, groups)


class _Rows(ArrowRows, ShardedFiles):
    """Cuts row groups into pieces, which cursors decode in order and the cache keeps."""

    null_advice = NULL_ADVICE

    def __init__(
        self,
        columns: Sequence[ArrowColumn],
        sizes: Sequence[Size],
        groups: RowGroups,
        sibling: PageReader | None = None,
    ) -> None:
        ArrowRows.__init__(self, groups.schema, columns)
        self.column_sizes, self.groups = sizes, groups
        self.group_starts = starts_of(groups.rows)
        first_groups = groups.file_numbers.searchsorted(np.arange(len(groups.files) + 1))
        ShardedFiles.__init__(self, groups.files, np.diff(self.group_starts[first_groups]))

        nbytes = sum(size.nbytes for size in sizes)
        self.stored_per_row = int(groups.chunks[..., STORED].sum()) / max(self.size, 1)
        self.piece_rows = piece_rows(len(columns), self.size, nbytes)
        usual_group = self.size // max(len(groups.rows), 1) + 1
        if usual_group <= _PIECES_IN_A_SMALL_GROUP * self.piece_rows:
            self.piece_rows = 2 * usual_group
        counts = -(-groups.rows // self.piece_rows)
        self.first_pieces = starts_of(counts)
        owners = np.arange(len(counts)).repeat(counts)
        starts = self.group_starts[owners] + ranges(0 * counts, counts) * self.piece_rows
        self.cache = RowCache(np.append(starts, self.size), owners, nbytes)
        self.parked = Parked(self.cache)
        # For each damaged group, its first piece that cannot be decoded, and why.
        self._broken: dict[int, tuple[int, str]] = {}
        self.pages = PageReader(groups, self.cache, sibling)
        self.lookahead = self.pages.lookahead

    def converted(self, request: Request) -> list[Array]:
        request.report.bytes_used += int(len(request) * self.stored_per_row)
        if self.lookahead:  # so that the row groups are fetched side by side
            _Rows.prefetch(self, request)
        return self.cache.take(request, partial(self._load, request))

    def _load(self, request: Request, first: int, stop: int) -> Iterator[tuple[int, list[Array]]]:
        group = int(self.cache.runs[first])
        start, end = self.first_pieces[group : group + 2].tolist()
        near = start if self.cache.keeps_all(request) else max(start, first - _REACH)
        at, cursor = self.parked.take_nearest(range(near, first + 1)) or (start, None)
        if cursor is None and not self.cache.keeps_all(request):
            # Its cursor may have been dropped. Pieces that were read already would push out others.
            near = max(start, first - 1)
        broken_at, problem = self._broken.get(group, (end, ""))
        pieces = range(first if first >= broken_at else at, stop)
        if self.lookahead and len(pieces) > 1:
            self._fetch(np.array(pieces))
        for piece in pieces:
            rows = int(self.cache.starts[piece + 1] - self.cache.starts[piece])
            with request.report.stage("decode"):
                if piece < broken_at:
                    cursor = cursor or Cursor(self.pages, group, self.names, self.piece_rows)
                    try:
                        batch = cursor.advance(rows, request)
                    except Undecodable as error:
                        damage = f"Row group {self.groups.numbers[group]} is damaged: {error}"
                        broken_at, problem = self._broken[group] = piece, damage
                if piece < near:
                    continue
                columns = (
                    self.convert(batch) if piece < broken_at else self.unreadable(rows, problem)
                )
            yield piece, columns
        if cursor and stop < broken_at:
            self.parked.park(stop, cursor, cursor.nbytes)

    def prefetch(self, request: Request) -> None:
        if self.lookahead:
            self._fetch(self.cache.missing(self.cache.pieces_of(request.indices)))

    def _fetch(self, pieces: Indices) -> None:
        """pyarrow does not say where pages lie, so pieces are taken to share the bytes evenly."""
        owners = self.cache.runs[pieces]
        before = (pieces - self.first_pieces[owners])[:, None]
        count = (self.first_pieces[owners + 1] - self.first_pieces[owners])[:, None]
        chunks = self.groups.chunks[owners]
        offsets, sizes, leads = chunks[..., OFFSET], chunks[..., STORED], lead_bytes(chunks)
        starts = offsets + np.minimum(sizes * (before - 1) // count + leads, sizes) * (before > 0)
        ends = offsets + np.minimum(sizes * before // count + leads, sizes)
        self.pages.prefetch(owners.repeat(sizes.shape[1]), starts.ravel(), ends.ravel())

    @cached_property
    def blocks(self) -> Blocks:
        return Blocks(self.group_starts, self.file_starts, self.cache.nbytes, sequential=True)

    @property
    def blocks_in_format_1(self) -> Blocks:
        return replace(self.blocks, nbytes=sum(size.in_format_1 for size in self.column_sizes))

    def key(self) -> tuple[Any, ...]:
        key = "parquet-1", [column.settings() for column in self.columns]
        # Renaming a folder changes these, and no file.
        values = [v.to_pylist() for name, v in self.groups.partitions.items() if name in self.names]
        return (*key, values) if values else key

    def key_for_one_file(self) -> tuple[Any, ...]:
        return self.key()[:2]  # A file's partitions are in its path.

    def row_key(self) -> Any:
        return {"files": self.file_starts, "row groups": self.group_starts}

    def select_columns(self, columns: Sequence[str]) -> Source:
        places = [n for n, column in enumerate(self.columns) if is_selected(column.path, columns)]
        return _rows(*self._part(places))

    def _part(self, places: list[int]) -> tuple[list[ArrowColumn], list[Size], RowGroups]:
        """What makes a source of these columns."""
        groups = replace(self.groups, chunks=self.groups.chunks[:, places])
        columns, sizes = [self.columns[n] for n in places], [self.column_sizes[n] for n in places]
        return columns, sizes, groups

    def describe(self) -> str:
        return f"parquet of {len(self.files):,} files"


class _LongValues(_Rows):
    """One column of long text or bytes, read page by page. Cursors get the pages that are odd."""

    @cached_property
    def _page_cache(self) -> "PageCache":
        from jaxdata.formats.parquet.page_cache import PageCache

        return PageCache(self.columns[0], self.pages, self.cache)

    def converted(self, request: Request) -> list[Array]:
        columns, absent = self._page_cache.take(request, partial(self._at_spans, request))
        request.report.bytes_used += int((len(request) - len(absent)) * self.stored_per_row)
        if len(absent):
            for column, rest in zip(columns, super().converted(request.take(absent)), strict=True):
                column[absent] = rest
        return columns

    def _at_spans(self, request: Request, spans: Indices) -> list[Array]:
        from jaxdata.formats.arrow.spans import as_arrow, texts_at

        [column] = self.columns
        with request.report.stage("decode"):
            if column.kind == "text" and (texts := texts_at(spans, column.fill)) is not None:
                return [texts, np.zeros(len(texts), np.int64)]
            values = as_arrow(spans, column.kind == "text")
            if column.kind == "file":
                values = pa.StructArray.from_arrays([values], ["bytes"])
            return self.convert(pa.record_batch([values], self.names))

    def prefetch(self, request: Request) -> None:
        self._page_cache.prefetch(request.indices)


class _RowsInParts(_Rows):
    """Reads each column of long values by itself, and the others together.

    A table that is shuffled whole is better off keeping Python's objects. Neither the budget nor
    the hosts have a say in the choice, since that decides which rows damage spoils.
    """

    def __init__(
        self,
        columns: Sequence[ArrowColumn],
        sizes: Sequence[Size],
        groups: RowGroups,
        long: list[int],
    ) -> None:
        super().__init__(columns, sizes, groups)
        first = _LongValues(*self._part(long[:1]))
        self.parts: list[_Rows] = [first]
        self.parts += [_LongValues(*self._part([place]), first.pages) for place in long[1:]]
        if others := [place for place in range(len(columns)) if place not in long]:
            self.parts.append(_Rows(*self._part(others), first.pages))

    def _goes_by_pages(self, request: Request) -> bool:
        return request.streams > 0 or self.cache.nbytes > RANDOM_ACCESS_BYTES

    def read(self, request: Request) -> Batch:
        if not self._goes_by_pages(request):
            return super().read(request)
        return {name: each for part in self.parts for name, each in part.read(request).items()}

    def prefetch(self, request: Request) -> None:
        if not self._goes_by_pages(request):
            return super().prefetch(request)
        for part in self.parts:
            part.prefetch(request)
        return None
