"""Where a cache keeps its columns, and the store in memory."""

import io
from collections.abc import Sequence
from contextlib import closing
from typing import Any

import numpy as np

from jaxdata.core.batches import TEXT_OR_OBJECT_KINDS, column_names
from jaxdata.core.one_pass import one_pass
from jaxdata.core.request import Request
from jaxdata.core.source import Source
from jaxdata.indices import Array, Indices
from jaxdata.storage.file import File
from jaxdata.views.cache.columns import (
    CachedColumn,
    ColumnWriter,
    ObjectColumn,
    open_column,
    write_rows,
)
from jaxdata.workers.base import Workers


class Store:
    """The columns of a cache, in the order of the pytree's leaves."""

    lookahead = 0
    anchor: File | None = None

    def __init__(self, columns: Sequence[CachedColumn], substituted: Indices) -> None:
        self.columns = columns
        self.substituted = substituted

    def identity(self) -> tuple[Any, Sequence[File]]:
        """The values and the files by which a cache that is made from this one knows it."""
        return ([column.contents() for column in self.columns], self.substituted), ()


def in_memory(source: Source, structure: Any, workers: Workers | None) -> Store:
    writers = [_MemoryWriter(name, source.size) for name in column_names(structure)]
    with closing(one_pass(source, "Caching", "cache", workers=workers)) as runs:
        _, substituted = write_rows(runs, structure, writers)
    return Store([writer.column() for writer in writers], substituted)


class _MemoryWriter:
    """Keeps a column's numbers end to end, until a row comes that holds anything else."""

    def __init__(self, name: str, size: int) -> None:
        self._size = size
        self._stream = io.BytesIO()
        self._writer: ColumnWriter | ObjectColumn = ColumnWriter(name, self._stream)
        self._written = 0

    def write(self, column: Array) -> None:
        rows = column if column.dtype == object else [column]
        if isinstance(self._writer, ColumnWriter) and not all(map(_holds_numbers, rows)):
            objects = ObjectColumn((self._size, *column.shape[1:]))
            if self._written:
                objects.write(self.column().read(Request.direct(np.arange(self._written))))
            self._writer, self._stream = objects, io.BytesIO()
        self._writer.write(column)
        self._written += len(column)

    def column(self) -> CachedColumn:
        if isinstance(self._writer, ObjectColumn):
            return self._writer
        layout, shapes = self._writer.finish()
        content = np.frombuffer(self._stream.getbuffer(), np.uint8)
        return open_column(layout, self._written, content, shapes)


def _holds_numbers(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind not in TEXT_OR_OBJECT_KINDS


class JoinedStore(Store):
    """The rows of stores whose columns are all ragged, one store after another."""

    def __init__(self, stores: Sequence[Any], first_rows: Indices) -> None:
        columns = zip(*(store.columns for store in stores), strict=True)
        substituted = [store.substituted + at for store, at in zip(stores, first_rows, strict=True)]
        super().__init__([one.joined(rest) for one, *rest in columns], np.concatenate(substituted))
        self._parts = stores, first_rows

    def __reduce__(self) -> tuple[Any, ...]:
        return JoinedStore, self._parts
