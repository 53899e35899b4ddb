"""Rows that are computed once and kept, in memory or in a folder."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO, Self

import jax
import numpy as np

from jaxdata.core.batches import Batch, column_names
from jaxdata.core.one_pass import check_fixed
from jaxdata.core.request import Request
from jaxdata.core.source import Rowwise, Source
from jaxdata.hashing import digest
from jaxdata.indices import Array, Indices, starts_of
from jaxdata.views.cache import files as cache_files
from jaxdata.views.cache import inputs as cache_inputs
from jaxdata.views.cache.columns import (
    Column,
    ColumnWriter,
    RaggedColumn,
)
from jaxdata.views.cache.files import Kept
from jaxdata.views.cache.fingerprint import rows_fingerprint, sample_of, source_fingerprint
from jaxdata.views.cache.stores import FolderStore, JoinedStore, Store, in_memory, write_rows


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
        return Cached(source, numbers, in_memory(source, structure))

    def build(streams: Sequence[BinaryIO]) -> Kept:
        if rows_fingerprint(sample_of(source)) != rows:
            raise ValueError(
                "The same rows came out differently when they were read twice, so a cache of them "
                "could never be recognised again. Take the randomness or the clock out of the "
                "functions before cache."
            )
        writers = list(map(ColumnWriter, column_names(structure), streams))
        substituted = write_rows(source, structure, writers)
        cache_inputs.leave_out_changed(folder, inputs, outside.inputs())
        layouts, shapes = zip(*(writer.finish() for writer in writers), strict=True)
        return Kept(source.size, layouts, shapes, substituted)

    rows = rows_fingerprint(sample)
    fingerprint, outside = source_fingerprint(source)
    inputs = outside.inputs()
    key = digest([cache_files.VERSION, fingerprint, rows])
    folder = cache_inputs.folder_for(Path(path).expanduser().absolute(), key, inputs)
    try:
        cache_files.ensure(folder, structure.num_leaves, build)
    except OSError as error:
        error.add_note(f"The cache in {folder} was not built.")
        raise
    return Cached(source, numbers, FolderStore(folder))


class Cached(Rowwise):
    """Keeps its parent's blocks and identity, so a cache changes neither an order nor a state."""

    def __init__(self, parent: Source, numbers: Any, store: Store) -> None:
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

    def prefetch(self, request: Request) -> None:
        pass

    def identity(self, consumed: int) -> Any:
        return self.parent.identity(self.size)

    def lengths(self) -> Indices | None:
        first, *others = (column.lengths() for column in self._columns())
        agree = all(first is not None and np.all(other == first) for other in others)
        return first if agree else None

    def select_columns(self, columns: Sequence[str]) -> Source:
        return Cached(self.parent, {name: self.numbers[name] for name in columns}, self._store)

    def joined(self, others: Sequence[Self]) -> Source | None:
        stores = [member._store for member in (self, *others)]
        layouts = [[getattr(each, "layout", None) for each in store.columns] for store in stores]
        alike = all(other.numbers == self.numbers for other in others)
        if not alike or None in layouts[0] or layouts.count(layouts[0]) < len(stores):
            return None
        sizes = [member.size for member in (self, *others)]
        whole = Cached(self.parent, self.numbers, JoinedStore(stores, starts_of(sizes)[:-1]))
        whole.size = sum(sizes)
        return whole

    def describe(self) -> str:
        return f"{self.parent.describe()}.cache"
