"""Columns that stay on disk: memmaps, HDF5 datasets, and zarr and other chunked arrays."""

import math
import mmap
import os
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxdata.core.batches import TEXT_OR_OBJECT_KINDS, owned, take_rows
from jaxdata.core.request import Request
from jaxdata.core.row_cache import RowCache
from jaxdata.errors import DataError
from jaxdata.indices import BLOCK_BYTES, Array, Indices
from jaxdata.runtime.buffers import empty
from jaxdata.storage.file import LocalFile

_BYTES_PER_LOAD = 16 << 20
_SAMPLED_ROWS = 16


def is_plain(column: Any) -> bool:
    """Whether a column holds native numbers in one stretch of memory."""
    dtype = column.dtype
    is_array = isinstance(column, np.ndarray) and column.flags.c_contiguous
    return (
        is_array and dtype.isnative and dtype.kind not in TEXT_OR_OBJECT_KINDS and not dtype.names
    )


def gather_rows(column: Array, indices: Indices) -> Array:
    """A copy of these rows. `take` alone would first copy all of a misaligned or strided array."""
    if not is_plain(column):
        return owned(column[indices])
    if column.flags.aligned:
        return take_rows(column, indices)
    rows = empty((len(indices), *column.shape[1:]), column.dtype)
    _bytes_of(column).take(indices, axis=0, out=_bytes_of(rows), mode="clip")
    return rows


def _bytes_of(column: Array) -> Array:
    return column.reshape(len(column), -1).view(np.uint8)


class Mapped:
    """An array in a memory-mapped file. It pickles as the place where it lies."""

    def __init__(
        self, file: LocalFile, offset: int, like: Any, mapped: Array | None = None
    ) -> None:
        self.file = file
        self.offset = offset
        self.shape: tuple[int, ...] = like.shape
        self.dtype: np.dtype[Any] = like.dtype
        self.strides = None if mapped is None else mapped.strides
        self._mapped = mapped

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_mapped": None}

    def array(self) -> Array:
        """The array, from a file that is still intact."""
        self.file.check(is_open=self._mapped is not None)
        if self._mapped is None:
            whole = np.memmap(self.file.path, mode="r")
            self._mapped = np.ndarray(self.shape, self.dtype, whole, self.offset, self.strides)
        return self._mapped

    def take(self, indices: Indices) -> Array:
        rows = gather_rows(self.array(), indices)
        self.file.check(is_open=True)  # again, for a write during the read
        return rows

    def row(self, index: int) -> Any:
        row = self.array()[index].copy()
        self.file.check(is_open=True)
        return row


class Chunked:
    """An array that its library decodes a chunk at a time."""

    def __init__(self, array: Any, file: LocalFile | None = None, chunk_rows: int = 0) -> None:
        self.array, self.file = array, file
        self.shape: tuple[int, ...] = tuple(array.shape)
        self.dtype = np.dtype(array.dtype)
        size = self.shape[0]
        self.row_bytes = max(math.prod(self.shape[1:]) * self.dtype.itemsize, 1)
        if self.dtype.hasobject and size:
            sample = owned(array[:_SAMPLED_ROWS])
            self.row_bytes += sum(np.asarray(value).nbytes for value in sample.flat) // len(sample)
        chunk_rows = chunk_rows or _chunk_rows(array)
        rows = chunk_rows * max(BLOCK_BYTES // (chunk_rows * self.row_bytes), 1)
        starts = np.append(np.arange(0, size, rows), size)
        runs = np.arange(len(starts) - 1) // max(_BYTES_PER_LOAD // (rows * self.row_bytes), 1)
        self.cache = RowCache(starts, runs, size * self.row_bytes)

    def take(self, request: Request) -> Array:
        def load(first: int, stop: int) -> Iterator[tuple[int, list[Array]]]:
            start, end = self.cache.starts[[first, stop]].tolist()
            rows = np.asarray(self.array[start:end])
            request.report.bytes_read += len(rows) * self.row_bytes
            yield (
                first,
                [rows if rows.dtype.kind in "biufc" and rows.dtype.isnative else owned(rows)],
            )

        [rows] = self.cache.take(request, load)
        request.report.bytes_used += len(rows) * self.row_bytes
        return owned(rows) if rows.dtype == object else rows


def _chunk_rows(array: Any) -> int:
    if array.chunks:
        return max(int(np.max(array.chunks[0])), 1)
    # Without dask, xarray has no chunks of its own, and notes those of the store by dimension.
    stored = getattr(array, "encoding", {}).get("preferred_chunks")
    return max(int(np.max(stored.get(array.dims[0], 1))), 1) if stored else 1


class Hdf5:
    """An h5py dataset that outlives its `File`, and that pickles as its names."""

    def __init__(self, dataset: Any, file: LocalFile) -> None:
        self.file = file
        self.name = dataset.name
        self.shape, self.dtype, self.chunks = dataset.shape, dataset.dtype, dataset.chunks
        self._dataset = dataset

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_dataset": None}

    def __getitem__(self, rows: slice) -> Any:
        import h5py

        self.file.check(is_open=bool(self._dataset))
        if not self._dataset:
            self._dataset = h5py.File(self.file.path, "r")[self.name]
        try:
            found = self._dataset[rows]
        except OSError as error:
            raise DataError(
                f"Rows {rows.start or 0} to {rows.stop - 1} cannot be read: {error}",
                file=self.file.path,
                column=self.name,
            ) from error
        self.file.check(is_open=True)  # HDF5 reads zeros past the end of a file
        return found


def on_disk(array: Any) -> Mapped | Chunked | None:
    """The column for an array that should stay on disk."""
    if isinstance(array, np.ndarray):
        return _from_memmap(array)
    h5py = sys.modules.get("h5py")
    if h5py and isinstance(array, h5py.Dataset) and array.file.driver in ("sec2", "windows"):
        return _from_hdf5(array, h5py)
    return Chunked(array) if hasattr(array, "chunks") else None


def _from_memmap(array: Array) -> Mapped | None:
    root: Any = array
    while isinstance(root.base, np.ndarray):
        root = root.base
    is_mapped = isinstance(root, np.memmap) and isinstance(root.base, mmap.mmap)
    # A copy-on-write map may differ from its file, and a temporary file may have no name.
    if not (is_mapped and array.size and root.mode != "c" and os.path.isfile(root.filename or "")):
        return None
    offset = root.offset + array.ctypes.data - root.ctypes.data
    file = LocalFile.held(root.filename, root.mode != "r")
    if file.size < root.offset + root.nbytes:
        raise DataError("The file has shrunk since it was mapped. Open it again.", file=file.path)
    return Mapped(file, offset, array, np.asarray(array))


def _from_hdf5(dataset: Any, h5py: Any) -> Mapped | Chunked:
    writable = dataset.file.mode != "r"
    if writable:
        dataset.file.flush()
    file = LocalFile.held(dataset.file.filename, writable)
    # A dataset that is one stretch of plain numbers is read without HDF5 and its global lock.
    is_plain = dataset.dtype.kind in "biufc" and (
        dataset.id.get_type() == h5py.h5t.py_create(dataset.dtype, logical=True)
    )
    offset = dataset.id.get_offset()
    if is_plain and offset is not None and 0 < dataset.nbytes == dataset.id.get_storage_size():
        column = Mapped(file, offset, dataset)
        column.array()
        return column
    return Chunked(Hdf5(dataset, file), file)
