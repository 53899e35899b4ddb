"""Where a cache keeps its columns, and the one pass that fills them."""

import io
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxdata.core.batches import TEXT_OR_OBJECT_KINDS, column_names
from jaxdata.core.one_pass import one_pass
from jaxdata.core.source import Source
from jaxdata.indices import Array, Indices
from jaxdata.storage.file import File, LocalFile
from jaxdata.views.cache import files
from jaxdata.views.cache.columns import CachedColumn, ColumnWriter, ObjectColumn, open_column


def _write_rows(source: Source, structure: Any, writers: Sequence[Any]) -> Indices:
    """Hands every row to the writers, and returns those that stand in for bad records."""
    substituted = []
    with closing(one_pass(source, "Caching", "cache")) as runs:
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


class Store:
    """The columns of a cache, in the order of the pytree's leaves."""

    def __init__(self, columns: Sequence[CachedColumn], substituted: Indices) -> None:
        self.columns = columns
        self.substituted = substituted

    def identity(self) -> tuple[Any, Sequence[File]]:
        """The values and the files by which a cache that is made from this one knows it."""
        return ([column.contents() for column in self.columns], self.substituted), ()


def in_memory(source: Source, structure: Any) -> Store:
    writers = [_MemoryWriter(name, source.size) for name in column_names(structure)]
    substituted = _write_rows(source, structure, writers)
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
                objects.write(self.column().read(np.arange(self._written)))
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


def in_folder(source: Source, structure: Any, folder: Path) -> None:
    folder.mkdir()
    with ExitStack() as stack:
        paths = [folder / f"{number}.values" for number in range(structure.num_leaves)]
        streams = [stack.enter_context(path.open("xb")) for path in paths]
        writers = list(map(ColumnWriter, column_names(structure), streams))
        substituted = _write_rows(source, structure, writers)
        sizes = [stream.tell() for stream in streams]
    layouts, shapes = zip(*(writer.finish() for writer in writers), strict=True)
    files.write_index(folder, files.Kept(source.size, layouts, shapes, substituted), sizes)


class FolderStore(Store):
    def __init__(self, folder: Path) -> None:
        kept, contents = files.load(folder)
        parts = zip(kept.layouts, contents, kept.shapes, strict=True)
        columns = [open_column(layout, kept.rows, data, shapes) for layout, data, shapes in parts]
        super().__init__(columns, kept.substituted)
        self.rows = kept.rows
        self._folder = folder
        names = ["index", *(f"{number}.values" for number in range(len(columns)))]
        self._files = [LocalFile.at(folder / name) for name in names]

    def identity(self) -> tuple[Any, Sequence[File]]:
        return None, self._files

    def __reduce__(self) -> tuple[Any, ...]:
        return FolderStore, (self._folder,)


class JoinedStore(Store):
    """The rows of stores whose columns are all ragged, one store after another."""

    def __init__(self, stores: Sequence[Any], first_rows: Indices) -> None:
        columns = zip(*(store.columns for store in stores), strict=True)
        substituted = [store.substituted + at for store, at in zip(stores, first_rows, strict=True)]
        super().__init__([one.joined(rest) for one, *rest in columns], np.concatenate(substituted))
        self._parts = stores, first_rows

    def __reduce__(self) -> tuple[Any, ...]:
        return JoinedStore, self._parts
