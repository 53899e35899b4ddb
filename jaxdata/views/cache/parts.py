"""Reads a cache's parts, on a disk or in a bucket."""

import math
import zlib
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from jaxdata.core.batches import cut, objects
from jaxdata.core.ranges import RowRanges
from jaxdata.core.request import Request
from jaxdata.core.row_cache import RowCache
from jaxdata.hashing import digest
from jaxdata.indices import Array, Indices, ranges, runs_at, starts_of
from jaxdata.runtime.buffers import empty
from jaxdata.runtime.report import Report
from jaxdata.storage.file import File
from jaxdata.storage.folder import Folder
from jaxdata.storage.index_file import decode
from jaxdata.storage.range_reader import Records
from jaxdata.storage.scanned_reader import ScannedReader
from jaxdata.views.cache.catalog import Catalog
from jaxdata.views.cache.columns import CachedColumn, ColumnType, damaged, texts_of
from jaxdata.views.cache.part import PAGE_BYTES, checksum
from jaxdata.views.cache.stores import Store

# The rows of a table that are loaded at one time.
_TABLE_ROWS = 16 << 10


class PartStore(Store):
    def __init__(self, folder: Folder, catalog: Catalog) -> None:
        self.folder, self.catalog = folder, catalog
        self.starts = starts_of(catalog.rows)
        try:
            self.files = folder.known_files(catalog.names, catalog.sizes.tolist())
        except FileNotFoundError as error:
            raise damaged(error.filename) from None
        for file, size in zip(self.files, catalog.sizes.tolist(), strict=True):
            if file.size != size:
                raise damaged(file.path)
        self.anchor = self.files[0]
        extents = catalog.extents()
        self._bytes = _CheckedBytes(self.files, extents[:, -1], catalog.seals)
        self.lookahead = self._bytes.reader.lookahead(int(self.starts[-1]))
        columns = [
            (_RaggedColumn if layout.shape is None else _EvenColumn)(
                self._bytes, catalog, number, extents
            )
            for number, layout in enumerate(catalog.layouts)
        ]
        super().__init__(columns, catalog.substituted)

    def identity(self) -> tuple[Any, Sequence[File]]:
        return digest([self.catalog.seals, self.catalog.sizes]), ()

    def __reduce__(self) -> tuple[Any, ...]:
        return PartStore, (self.folder, self.catalog)


class _CheckedBytes:
    """Ranges of the parts. Each page is held against its checksum before its first use."""

    def __init__(self, files: Sequence[File], bodies: Indices, seals: Indices) -> None:
        self.files, self._bodies, self._seals = files, bodies, seals
        self.reader = ScannedReader(files, [None] * len(files), [file.size for file in files])
        self.ranges = RowRanges(self.reader)
        self._first_pages = starts_of(-(-bodies // PAGE_BYTES))
        self._is_checked = np.zeros(self._first_pages[-1], bool)
        self._all_are_checked = False
        self._checksums: dict[int, Array] = {}

    def read(self, found: Sequence[Indices], request: Request) -> Records:
        # A row that is fetched alone comes without the rest of its page.
        if not (self._all_are_checked or self.ranges.are_scattered(request, *found)):
            self._check(*found)
        return self.ranges.read(found, request)

    def _check(self, numbers: Indices, offsets: Indices, lengths: Indices) -> None:
        firsts = offsets // PAGE_BYTES
        counts = ((offsets + lengths - 1) // PAGE_BYTES - firsts + 1) * (lengths > 0)
        pages = ranges(firsts + self._first_pages[numbers], counts)
        if (checked := self._is_checked[pages]).all():
            return
        pages = np.unique(pages[~checked])
        numbers = runs_at(self._first_pages, pages)
        offsets = (pages - self._first_pages[numbers]) * PAGE_BYTES
        lengths = np.minimum(self._bodies[numbers] - offsets, PAGE_BYTES)
        self.reader.prefetch(numbers, offsets, lengths, reads=0)
        self._read_checksums({*numbers.tolist()} - self._checksums.keys())
        for number, offset, length in np.stack([numbers, offsets, lengths], 1).tolist():
            file = self.files[number]
            page = (
                self.reader.peek(number, offset, 0) if file.distant else file.read(offset, length)
            )
            if checksum(page[:length]) != self._checksums[number][offset // PAGE_BYTES]:
                raise damaged(file.path)
        self._is_checked[pages] = True
        self._all_are_checked = len(self._checksums) == len(self.files) and bool(
            self._is_checked.all()
        )

    def _read_checksums(self, numbers: set[int]) -> None:
        starts = {number: self._bodies.item(number) for number in numbers}
        coming = {n: self.files[n].read_later(at, self.files[n].size) for n, at in starts.items()}
        for number, wait in coming.items():
            if zlib.crc32(footer := wait()[:-8]) != self._seals[number]:
                raise damaged(self.files[number].path)
            self._checksums[number] = decode(footer)[1]["checksums"]


class _Column(CachedColumn):
    layout: ColumnType

    def __init__(
        self, content: _CheckedBytes, catalog: Catalog, number: int, extents: Indices
    ) -> None:
        self.layout = catalog.layouts[number]
        self._bytes, self._starts = content, starts_of(catalog.rows)
        self._values_at, self._tables_at = extents[:, 2 * number : 2 * number + 2].T
        self._dtype, self._stored = np.dtype(self.layout.dtype), self.layout.stored_dtype

    def _ranges(self, indices: Indices, firsts: Indices, counts: Indices) -> list[Indices]:
        """The bytes of `counts` values, from value `firsts` of each row's part on."""
        numbers, width = runs_at(self._starts, indices), self._stored.itemsize
        return [numbers, self._values_at[numbers] + firsts * width, counts * width]

    def _values(self, request: Request, firsts: Indices, counts: Indices) -> Array:
        found = self._bytes.read(self._ranges(request.indices, firsts, counts), request)
        if self._stored == self._dtype:
            return found.data.view(self._dtype)
        values = empty((len(found.data) // self._stored.itemsize,), self._dtype)
        values[:] = found.data.view(self._stored)
        return values


class _EvenColumn(_Column):
    def _places(self, indices: Indices) -> tuple[Indices, Indices]:
        within = indices - self._starts[runs_at(self._starts, indices)]
        count = math.prod(self.layout.shape or ())
        return within * count, np.full(len(indices), count)

    def read(self, request: Request) -> Array:
        values = self._values(request, *self._places(request.indices))
        return values.reshape(len(request), *self.layout.shape or ())

    def prefetch(self, request: Request) -> None:
        found = self._ranges(request.indices, *self._places(request.indices))
        self._bytes.ranges.prefetch(found, request)

    def lengths(self, indices: Indices) -> Indices | None:
        return np.full(len(indices), self.layout.shape[0]) if self.layout.shape else None


class _RaggedColumn(_Column):
    """Its tables are loaded as they are needed, and only while the budget has room for them."""

    def __init__(
        self, content: _CheckedBytes, catalog: Catalog, number: int, extents: Indices
    ) -> None:
        super().__init__(content, catalog, number, extents)
        self._counts, self._shapes = catalog.counts[:, number], catalog.shapes[number]
        self._is_tabled = catalog.tabled[:, number] > 0
        self._table = RowCache.of_table(catalog.rows, _TABLE_ROWS, 8 * (1 + self.layout.rank))

    def _places(self, indices: Indices) -> list[Array]:
        """Each row's first value in its part, and its shape."""
        if self._bytes.files[0].distant:
            for piece in self._table.missing(self._table.pieces_of(indices)).tolist():
                if found := self._table_ranges(piece):
                    self._bytes.reader.prefetch(*found, reads=0)
        return self._table.look_up(indices, self._load)

    def _rows_of(self, piece: int) -> tuple[int, int, int]:
        """A piece's part, its first row there, and its count of rows."""
        first, stop = self._table.starts[piece : piece + 2].tolist()
        number = int(runs_at(self._starts, np.array(first)))
        return number, first - self._starts.item(number), stop - first

    def _table_ranges(self, piece: int) -> tuple[Indices, Indices, Indices] | None:
        number, first, count = self._rows_of(piece)
        if not self._is_tabled[number]:
            return None
        rank, rows = self.layout.rank, self._starts[number + 1] - self._starts[number]
        offsets = np.array([first, rows + 1 + first * rank][: 1 + (rank > 1)])
        lengths = np.array([count + 1, count * rank][: 1 + (rank > 1)])
        return np.full(len(offsets), number), self._tables_at[number] + 8 * offsets, 8 * lengths

    def _load(self, first: int, stop: int) -> Iterator[tuple[int, list[Array]]]:
        for piece in range(first, stop):
            number, row, count = self._rows_of(piece)
            if not (found := self._table_ranges(piece)):
                shapes = np.tile(self._shapes[number], (count, 1))
                yield piece, [np.arange(row, row + count) * self._shapes[number].prod(), shapes]
                continue
            request = Request(found[0], found[0], report=Report(), streaming=True)
            table = self._bytes.read(found, request).data.view("<i8")
            starts, sizes = table[: count + 1], np.diff(table[: count + 1])
            rank = self.layout.rank
            shapes = sizes[:, None] if rank == 1 else table[count + 1 :].reshape(count, rank)
            is_inside = 0 <= starts.min() <= starts.max() <= self._counts[number]
            adds_up = np.array_equal(shapes.prod(axis=1, dtype=float), sizes)
            if not (is_inside and adds_up and shapes.min(initial=0) >= 0):
                raise damaged(self._bytes.files[number].path)
            yield piece, [starts[:-1], shapes]

    def read(self, request: Request) -> Array:
        firsts, shapes = self._places(request.indices)
        counts = shapes.prod(axis=1)
        if self.layout.kind == "array":
            rows = cut(self._values(request, firsts, counts), counts)
            is_flat = self.layout.rank == 1
            return rows if is_flat else objects(map(np.reshape, rows, shapes.tolist()))
        found = self._ranges(request.indices, firsts, counts)
        contents = self._bytes.read(found, request).as_bytes()
        if self.layout.kind == "bytes":
            return objects(contents)
        return texts_of(contents, partial(self._path_of, found[0]))

    def _path_of(self, numbers: Indices, row: int) -> str:
        return self._bytes.files[numbers.item(row)].path

    def read_flat(self, request: Request, skips: Indices, counts: Indices) -> Array:
        return self._values(request, self._places(request.indices)[0] + skips, counts)

    def prefetch(self, request: Request) -> None:
        firsts, shapes = self._places(request.indices)
        found = self._ranges(request.indices, firsts, shapes.prod(axis=1))
        self._bytes.ranges.prefetch(found, request)

    def lengths(self, indices: Indices) -> Indices | None:
        has_lengths = self.layout.kind == "array" and self.layout.rank
        return self._places(indices)[1][:, 0] if has_lengths else None
