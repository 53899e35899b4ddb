"""Rows that are computed once and kept, in memory or in a folder."""

import io
import os
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, BinaryIO

import jax
import numpy as np

from jaxdata.dataset import cache_files
from jaxdata.dataset.batches import Array, Batch, Indices, column_names
from jaxdata.dataset.cache_columns import Column, ColumnWriter
from jaxdata.dataset.cache_files import Kept
from jaxdata.dataset.fingerprint import rows_fingerprint, sample_of, source_fingerprint
from jaxdata.dataset.one_pass import check_fixed, one_pass
from jaxdata.dataset.request import Request
from jaxdata.dataset.source import Rowwise, Source
from jaxdata.hashing import digest


def cached(source: Source, path: str | os.PathLike[str] | None) -> Source:
    """Computes all of `source` now, unless the folder `path` holds the result already."""
    check_fixed(source, "cache")
    if path is not None and "://" in os.fspath(path):
        raise ValueError(f"cache needs a folder on a local or mounted disk, not the URL {path!r}.")
    if not source.size:
        return source
    sample = sample_of(source)
    structure: Any = jax.tree.structure(sample)
    numbers = structure.unflatten(range(structure.num_leaves))
    if path is None:
        streams = [io.BytesIO() for _ in range(structure.num_leaves)]
        kept = _write(source, structure, streams)
        contents = [np.frombuffer(stream.getbuffer(), np.uint8) for stream in streams]
        return Cached(source, numbers, _Store(kept, contents))

    def build(streams: Sequence[BinaryIO]) -> Kept:
        if rows_fingerprint(sample_of(source)) != rows:
            raise ValueError(
                "The same rows came out differently when they were read twice, so a cache of them "
                "could never be recognised again. Take the randomness or the clock out of the "
                "functions before cache."
            )
        return _write(source, structure, streams)

    rows = rows_fingerprint(sample)
    key = digest([cache_files.VERSION, source_fingerprint(source), rows])
    folder = Path(path).expanduser().absolute() / key
    cache_files.ensure(folder, structure.num_leaves, build)
    return Cached(source, numbers, _FolderStore(folder))


def _write(source: Source, structure: Any, streams: Sequence[BinaryIO]) -> Kept:
    writers = list(map(ColumnWriter, column_names(structure), streams))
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
    layouts, shapes = zip(*(writer.finish() for writer in writers), strict=True)
    return Kept(source.size, layouts, shapes, np.array(substituted, np.int64))


class _Store:
    """The columns of a cache, in the order of the pytree's leaves."""

    def __init__(self, kept: Kept, contents: Sequence[Array]) -> None:
        self.substituted = kept.substituted
        parts = zip(kept.layouts, contents, kept.shapes, strict=True)
        self.columns = [Column(layout, kept.rows, data, shapes) for layout, data, shapes in parts]


class _FolderStore(_Store):
    def __init__(self, folder: Path) -> None:
        super().__init__(*cache_files.load(folder))
        self._folder = folder

    def __reduce__(self) -> tuple[Any, ...]:
        return _FolderStore, (self._folder,)


class Cached(Rowwise):
    """Keeps its parent's blocks and identity, so a cache changes neither an order nor a state."""

    def __init__(self, parent: Source, numbers: Any, store: _Store) -> None:
        super().__init__(parent)
        self.lookahead = 0
        self.orders_itself = False
        # A pytree like an example, with the number of each column in the store.
        self.numbers = numbers
        self._store = store

    def read(self, request: Request) -> Batch:
        store = self._store
        if len(store.substituted):
            request.mark_substituted(np.flatnonzero(np.isin(request.indices, store.substituted)))
        return jax.tree.map(
            lambda number: store.columns[number].read(request.indices), self.numbers
        )

    def expect(self, request: Request) -> None:
        pass

    def identity(self, consumed: int) -> Any:
        return self.parent.identity(self.size)

    def lengths(self) -> Indices | None:
        return self._store.columns[jax.tree.leaves(self.numbers)[0]].lengths()

    def narrowed(self, columns: Sequence[str]) -> Source:
        return Cached(self.parent, {name: self.numbers[name] for name in columns}, self._store)

    def describe(self) -> str:
        return f"{self.parent.describe()}.cache"
