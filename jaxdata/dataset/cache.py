"""Rows that are computed once and kept, in memory or in a folder."""

import io
import os
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, BinaryIO, Self

import jax
import numpy as np

from jaxdata.dataset import cache_files
from jaxdata.dataset.batches import Batch, column_names
from jaxdata.dataset.cache_columns import (
    Column,
    ColumnWriter,
    ObjectColumn,
    RaggedColumn,
    open_column,
)
from jaxdata.dataset.cache_files import Kept
from jaxdata.dataset.fingerprint import rows_fingerprint, sample_of, source_fingerprint
from jaxdata.dataset.one_pass import check_fixed, one_pass
from jaxdata.dataset.request import Request
from jaxdata.dataset.source import Rowwise, Source
from jaxdata.hashing import digest
from jaxdata.indices import Array, Indices, starts_of


def cached(source: Source, path: str | os.PathLike[str] | None) -> Source:
    """Computes all of `source` now, unless the folder `path` holds the result already."""
    check_fixed(source, "cache")
    if not isinstance(path, str | os.PathLike | None):
        raise TypeError(
            f"cache takes a folder, or nothing to keep the rows in memory, not {path!r}."
        )
    if path is not None and "://" in os.fspath(path):
        raise ValueError(f"cache needs a folder on a local or mounted disk, not the URL {path!r}.")
    if not source.size:
        return source
    sample = sample_of(source)
    structure: Any = jax.tree.structure(sample)
    numbers = structure.unflatten(range(structure.num_leaves))
    if path is None:
        return Cached(source, numbers, _in_memory(source, sample))

    def build(streams: Sequence[BinaryIO]) -> Kept:
        if rows_fingerprint(sample_of(source)) != rows:
            raise ValueError(
                "The same rows came out differently when they were read twice, so a cache of them "
                "could never be recognised again. Take the randomness or the clock out of the "
                "functions before cache."
            )
        writers = list(map(ColumnWriter, column_names(structure), streams))
        substituted = _write(source, structure, writers)
        layouts, shapes = zip(*(writer.finish() for writer in writers), strict=True)
        return Kept(source.size, layouts, shapes, substituted)

    rows = rows_fingerprint(sample)
    key = digest([cache_files.VERSION, source_fingerprint(source), rows])
    folder = Path(path).expanduser().absolute() / key
    cache_files.ensure(folder, structure.num_leaves, build)
    return Cached(source, numbers, _FolderStore(folder))


def _write(
    source: Source, structure: Any, writers: Sequence[ColumnWriter | ObjectColumn]
) -> Indices:
    """Hands every row to the writers, and returns those that stand in for bad records."""
    substituted = []
    with closing(one_pass(source, "Caching", lambda *run: run)) as runs:
        for request, batch in runs:
            if jax.tree.structure(batch) != structure:
                raise ValueError(
                    f"Example {request.indices[0]} is not laid out like example 0. "
                    "Give every example the same keys."
                )
            for writer, column in zip(writers, jax.tree.leaves(batch), strict=True):
                writer.write(column)
            substituted += request.indices[request.report.substituted].tolist()
    return np.array(substituted, np.int64)


class _Store:
    """The columns of a cache, in the order of the pytree's leaves."""

    def __init__(self, columns: Sequence[Column], substituted: Indices) -> None:
        self.columns = columns
        self.substituted = substituted


def _in_memory(source: Source, sample: Batch) -> _Store:
    def holds_arrays(column: Array) -> bool:
        rows = column if column.dtype == object else [column]
        return all(isinstance(row, np.ndarray) and row.dtype.kind not in "OSUT" for row in rows)

    def finished(writer: ColumnWriter | ObjectColumn, stream: io.BytesIO) -> Column:
        if isinstance(writer, ObjectColumn):
            return writer
        layout, shapes = writer.finish()
        return open_column(layout, source.size, np.frombuffer(stream.getbuffer(), np.uint8), shapes)

    columns, structure = jax.tree.flatten(sample)
    streams = [io.BytesIO() for _ in columns]
    writers = [
        ColumnWriter(name, stream)
        if holds_arrays(column)
        else ObjectColumn((source.size, *column.shape[1:]))
        for name, column, stream in zip(column_names(structure), columns, streams, strict=True)
    ]
    substituted = _write(source, structure, writers)
    return _Store(list(map(finished, writers, streams)), substituted)


class _FolderStore(_Store):
    def __init__(self, folder: Path) -> None:
        kept, contents = cache_files.load(folder)
        parts = zip(kept.layouts, contents, kept.shapes, strict=True)
        columns = [open_column(layout, kept.rows, data, shapes) for layout, data, shapes in parts]
        super().__init__(columns, kept.substituted)
        self._folder = folder

    def __reduce__(self) -> tuple[Any, ...]:
        return _FolderStore, (self._folder,)


class _JoinedStore(_Store):
    """The rows of stores whose columns are all ragged, one store after another."""

    def __init__(self, stores: Sequence[Any], first_rows: Indices) -> None:
        columns = zip(*(store.columns for store in stores), strict=True)
        substituted = [store.substituted + at for store, at in zip(stores, first_rows, strict=True)]
        super().__init__([one.joined(rest) for one, *rest in columns], np.concatenate(substituted))
        self._parts = stores, first_rows

    def __reduce__(self) -> tuple[Any, ...]:
        return _JoinedStore, self._parts


class Cached(Rowwise):
    """Keeps its parent's blocks and identity, so a cache changes neither an order nor a state."""

    def __init__(self, parent: Source, numbers: Any, store: _Store) -> None:
        super().__init__(parent)
        self.lookahead = 0
        self.orders_itself = False
        # A pytree like an example, with the number of each column in the store.
        self.numbers = numbers
        self._store = store

    def _columns(self) -> list[Column]:
        return [self._store.columns[number] for number in jax.tree.leaves(self.numbers)]

    def _mark_substituted(self, request: Request) -> None:
        if len(substituted := self._store.substituted):
            request.mark_substituted(np.flatnonzero(np.isin(request.indices, substituted)))

    def read(self, request: Request) -> Batch:
        self._mark_substituted(request)
        return jax.tree.map(lambda n: self._store.columns[n].read(request.indices), self.numbers)

    def read_flat(self, request: Request, skips: Indices, counts: Indices) -> list[Array] | None:
        columns = self._columns()
        flat = [
            each for each in columns if isinstance(each, RaggedColumn) and each.layout.rank == 1
        ]
        if flat != columns:
            return None
        self._mark_substituted(request)
        return [column.read_flat(request.indices, skips, counts) for column in flat]

    def expect(self, request: Request) -> None:
        pass

    def identity(self, consumed: int) -> Any:
        return self.parent.identity(self.size)

    def lengths(self) -> Indices | None:
        first, *others = (column.lengths() for column in self._columns())
        agree = all(first is not None and np.all(other == first) for other in others)
        return first if agree else None

    def narrowed(self, columns: Sequence[str]) -> Source:
        return Cached(self.parent, {name: self.numbers[name] for name in columns}, self._store)

    def joined(self, others: Sequence[Self]) -> Source | None:
        stores = [member._store for member in (self, *others)]
        layouts = [[getattr(each, "layout", None) for each in store.columns] for store in stores]
        alike = all(other.numbers == self.numbers for other in others)
        if not alike or None in layouts[0] or layouts.count(layouts[0]) < len(stores):
            return None
        sizes = [member.size for member in (self, *others)]
        whole = Cached(self.parent, self.numbers, _JoinedStore(stores, starts_of(sizes)[:-1]))
        whole.size = sum(sizes)
        return whole

    def describe(self) -> str:
        return f"{self.parent.describe()}.cache"
