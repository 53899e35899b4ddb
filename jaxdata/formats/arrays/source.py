"""Datasets of arrays, in memory or on disk."""

import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import jax
import numpy as np

from jaxdata.core.batches import (
    Batch,
    column_name,
    fetched,
    loaded_class,
    objects,
    owned,
    spec_of,
    take_rows,
    unshared,
)
from jaxdata.core.blocks import Blocks
from jaxdata.core.lists import has_lists
from jaxdata.core.request import Request
from jaxdata.core.source import Source
from jaxdata.formats.arrays.lists import column_test, is_list_of_arrays, refuse_examples
from jaxdata.formats.arrays.objects import from_cells, from_series, unwrapped
from jaxdata.formats.arrays.on_disk import Chunked, Hdf5, Mapped, gather_rows, is_plain, on_disk
from jaxdata.formats.arrays.ragged import RaggedRows, RaggedTables
from jaxdata.formats.content_sample import digest_of_values, sampled_indices
from jaxdata.indices import Array, Indices
from jaxdata.runtime.lazy import cached_property
from jaxdata.storage.file import LocalFile
from jaxdata.storage.urls import shown
from jaxdata.views.dataset import Dataset, SourceDataset
from jaxdata.views.windows.frames import ReadsRuns

# Joining copies the arrays.
_MOST_JOINED_BYTES = 256 << 20
_MOST_SHOWN_COLUMNS = 10
# Each of them costs the decoding of a chunk.
_CHUNKED_ROWS_SAMPLED = 3
_OPENERS = {
    (".csv", ".tsv"): "jd.csv({})",
    (".jsonl", ".ndjson", ".json"): "jd.jsonl({})",
    (".txt",): "jd.text({})",
    (".parquet",): "jd.parquet({})",
    (".tfrecord",): "jd.tfrecord({})",
    (".array_record",): "jd.array_record({})",
    (".tar",): "jd.webdataset({})",
    (".zip",): "jd.image_folder({})",
    (".npy",): 'jd.from_arrays(np.load({}, mmap_mode="r"))',
    (".npz",): "jd.from_arrays(np.load({}))",
    (".h5", ".hdf5"): "jd.from_arrays(h5py.File({}))",
    (".zarr",): 'jd.from_arrays(zarr.open({}, mode="r"))',
    (".nc",): "jd.from_arrays(xarray.open_dataset({}))",
}


def from_arrays(tree: Any, *, classes: Sequence[str] | None = None) -> Dataset:
    """A dataset whose row i is row i of each array in a pytree, or of one array.

    The arrays are not copied, so they must not change afterwards. Memmaps, HDF5 datasets, and zarr
    and xarray arrays stay on disk. Groups of those, an opened .npz file, a DataFrame and a
    structured array count as dicts. A list of rows of different lengths is a ragged column.

    Args:
        tree: An array, or a dict, tuple or other pytree of equally long arrays or lists.
        classes: The names of the labels, which become `.classes`.

    Examples:
        >>> data = jd.from_arrays({"x": np.ones((3, 4)), "tokens": [[1, 2], [3], [4, 5, 6]]})
        >>> len(data), data[2]["tokens"].tolist()
        (3, [4, 5, 6])
    """
    refuse_path(tree)
    refuse_examples(tree)
    return SourceDataset(Arrays(tree, classes))


def refuse_path(data: Any) -> None:
    """Raises for the name of a file where its data is due, and says what opens it."""
    if isinstance(data, str | os.PathLike):
        name = shown(os.fspath(data))[:200]
        calls = [call for ends, call in _OPENERS.items() if any(e in name.lower() for e in ends)]
        advice = (
            f"as in {calls[0].format(repr(name))}"
            if calls
            else "such as jd.parquet or jd.image_folder. `jaxdata inspect PATH` names the format"
        )
        raise TypeError(f"{name!r} is a name, and this opens no file. Use a reader, {advice}.")


class Arrays(ReadsRuns):
    def __init__(
        self, tree: Any, classes: Sequence[str] | None = None, name: str = "from_arrays"
    ) -> None:
        self.name = name
        given = jax.tree.map_with_path(_as_column, tree, is_leaf=column_test(tree))
        # Saved states know the columns by these, and a Series of arrays has one axis.
        self._shapes = jax.tree.map(lambda column: np.array(column.shape), given)
        self.tree = jax.tree.map_with_path(_as_numbers, given)
        lengths = {
            column_name(path): column.shape[0]
            for path, column in jax.tree.leaves_with_path(self.tree)
        }
        if not lengths:
            raise ValueError(f"from_arrays needs at least one array, and got {tree!r}.")
        if len(set(lengths.values())) > 1:
            raise ValueError(
                f"The arrays must be equally long, but their lengths are {_a_few_of(lengths)}. "
                "Pass only those of one split, as in {name: arrays[name] for name in names}."
            )
        self.size = next(iter(lengths.values()))
        self._tables = RaggedTables()
        self.classes = None if classes is None else tuple(classes)

    @cached_property
    def files(self) -> list[LocalFile]:  # type: ignore[override]
        return [c.file for c in self._flat[0] if isinstance(c, Mapped | Chunked) and c.file]

    @cached_property
    def _flat(self) -> tuple[list[Any], Any]:
        return jax.tree.flatten(self.tree)

    @cached_property
    def _all_plain(self) -> bool:
        is_aligned = (is_plain(column) and column.flags.aligned for column in self._flat[0])
        return all(is_aligned) and not has_lists(self.tree)

    def read(self, request: Request) -> Batch:
        columns, structure = self._flat
        if self._all_plain:
            return structure.unflatten([take_rows(column, request.indices) for column in columns])
        return structure.unflatten([_fields(_gather(column, request)) for column in columns])

    def read_runs(self, firsts: Indices, count: int) -> Batch | None:
        columns, structure = self._flat
        arrays = [each.array() if isinstance(each, Mapped) else each for each in columns]
        if not all(map(is_plain, arrays)):
            return None
        from jaxdata.formats.arrays.kernels import take_runs

        runs = [take_runs(array, firsts, count) for array in arrays]
        for file in self.files:
            file.check(is_open=True)  # for a write during the read
        return structure.unflatten(runs)

    @property
    def _ragged(self) -> list[RaggedRows]:
        """Those of all columns, or none."""
        return self._tables.of(self._flat[0])

    def lengths(self, indices: Indices) -> Indices | None:
        found = [rows.lengths[indices] for rows in self._ragged]
        agree = found and all(np.array_equal(found[0], other) for other in found[1:])
        return found[0] if agree else None

    def read_flat(self, request: Request, skips: Indices, counts: Indices) -> Batch | None:
        ragged, indices = self._ragged, request.indices
        if not (ragged and all(rows.holds(indices, skips, counts) for rows in ragged)):
            return None
        return self._flat[1].unflatten([rows.flat(indices, skips, counts) for rows in ragged])

    def example(self, index: int) -> Any:
        columns, structure = self._flat
        if self._all_plain:
            rows = [
                column[index].copy() if column.ndim > 1 else column[index] for column in columns
            ]
        elif self._all_mapped:
            rows = [column.row(index) for column in columns]
        elif self._all_plain_or_objects:
            rows = [unshared(column[index]) for column in columns]
        else:
            return super().example(index)
        return structure.unflatten(rows)

    def run(self, first: int, count: int) -> Batch | None:
        columns, structure = self._flat
        if not self._all_plain:
            return None
        return structure.unflatten([column[first : first + count].copy() for column in columns])

    @cached_property
    def _all_plain_or_objects(self) -> bool:
        def is_quick(column: Any) -> bool:
            is_array = type(column) is np.ndarray
            return is_array and (is_plain(column) or (column.dtype, column.ndim) == (object, 1))

        return all(map(is_quick, self._flat[0])) and not has_lists(self.tree)

    @cached_property
    def _all_mapped(self) -> bool:
        are_mapped = (isinstance(each, Mapped) and is_plain(each.array()) for each in self._flat[0])
        return all(are_mapped) and not has_lists(self.tree)

    @cached_property
    def spec(self) -> Any:
        def no_rows(column: Any) -> Batch:
            return _fields(owned(np.empty((0, *column.shape[1:]), column.dtype)))

        return spec_of(jax.tree.map(no_rows, self.tree))

    @cached_property
    def blocks(self) -> Blocks:
        return self._blocks_of(self._chunked)

    @property
    def blocks_in_format_1(self) -> Blocks:
        """The stored chunks of xarray's own arrays did not count."""
        return self._blocks_of(
            [each if each.array.chunks else Chunked(each.array, None, 1) for each in self._chunked]
        )

    @property
    def _chunked(self) -> list[Chunked]:
        return [column for column in jax.tree.leaves(self.tree) if isinstance(column, Chunked)]

    def _blocks_of(self, chunked: list[Chunked]) -> Blocks:
        if not chunked:
            return Blocks.even(self.size)
        widest = max(chunked, key=lambda column: column.row_bytes)
        return widest.cache.blocks(sum(column.cache.nbytes for column in chunked))

    def key(self) -> tuple[Any, ...]:
        return "arrays-1", jax.tree.map(_key_of, self.tree)

    def content_sample(self) -> str | None:
        stored = [column for column in self._flat[0] if isinstance(column, Mapped | Chunked)]
        return digest_of_values(list(map(_sample_of, stored))) if stored else None

    def row_key(self) -> Any:
        return [shape.tolist() for shape in jax.tree.leaves(self._shapes)]

    def select_columns(self, columns: Sequence[str]) -> Source:
        if not isinstance(self.tree, Mapping):  # a structured array, whose fields lie together
            return self
        narrow = self.copied()
        narrow.tree, narrow._shapes = (
            {name: node for name, node in tree.items() if name in columns}
            for tree in (self.tree, self._shapes)
        )
        return narrow

    def merged(self, others: Sequence[Self]) -> Source | None:
        trees = [each.tree for each in (self, *others)]
        columns = jax.tree.leaves(trees)
        if (
            any(other.spec != self.spec for other in others)
            or not all(isinstance(column, np.ndarray) for column in columns)
            # numpy would make text of bytes, and may refuse to join records.
            or any(column.dtype.kind == "S" or column.dtype.names for column in columns)
            or sum(column.nbytes for column in columns) > _MOST_JOINED_BYTES
        ):
            return None
        return Arrays(jax.tree.map(lambda *parts: np.concatenate(parts), *trees))

    def describe(self) -> str:
        return self.name


def _a_few_of(lengths: dict[str, int]) -> dict[str, int]:
    """All, or if they are many, a column of each of some lengths."""
    if len(lengths) <= _MOST_SHOWN_COLUMNS:
        return lengths
    names = {length: name for name, length in lengths.items()}
    return {name: length for length, name in list(names.items())[:_MOST_SHOWN_COLUMNS]}


def _as_column(path: Sequence[Any], leaf: Any) -> Any:
    if isinstance(leaf, (Mapped, Chunked, loaded_class("pandas", "Series"))):
        return leaf
    # numpy would make floats of integers that have gaps.
    if isinstance(leaf, loaded_class("pandas.api.extensions", "ExtensionArray")):
        return sys.modules["pandas"].Series(leaf)
    if (members := _members(leaf)) is not None:
        return {k: _as_column((*path, jax.tree_util.DictKey(k)), v) for k, v in members}
    if isinstance(leaf, list):
        if is_list_of_arrays(leaf):
            leaf = [np.asarray(fetched(row)) for row in leaf]
        if len({np.shape(row) for row in leaf}) > 1:
            return from_cells(column_name(path), objects(leaf))
        has_text = any(isinstance(row, str | bytes) for row in leaf)
        return objects(leaf) if has_text else np.asarray(leaf)
    if not getattr(leaf, "shape", ()) or not hasattr(leaf, "dtype"):
        advice = "For a list of examples or a dataset of another library, use jd.from_source."
        if getattr(leaf, "shape", None) == ():
            advice = "It is one value. Leave it out, as in {name: arrays[name] for name in names}."
        raise TypeError(
            f"Column {column_name(path)!r} is a {type(leaf).__name__}, not an array with rows. "
            + advice
        )
    if isinstance(leaf, loaded_class("torch", "Tensor")):
        torch = sys.modules["torch"]
        if leaf.dtype == torch.bfloat16:  # PyTorch does not know that numpy can hold it
            return leaf.view(torch.int16).numpy(force=True).view(jax.numpy.bfloat16)
        return leaf.numpy(force=True)
    if isinstance(leaf, np.ma.MaskedArray) and leaf.mask.any():
        raise ValueError(
            f"Column {column_name(path)!r} has masked values, and a batch has no mask for them. "
            "Pass array.filled(value), and array.mask as another column if you need it."
        )
    column = on_disk(leaf) or np.asarray(fetched(leaf))
    if not column.shape:
        raise TypeError(
            f"Column {column_name(path)!r} is a {type(leaf).__name__}, which numpy cannot read. "
            "Make it dense, as toarray() does for a sparse matrix."
        )
    return column


def _members(node: Any) -> Iterable[tuple[Any, Any]] | None:
    """The names and the columns in another library's container."""
    if isinstance(node, loaded_class("pandas", "DataFrame")):
        if len({isinstance(name, str) for name in node.columns}) > 1:
            node = node.rename(columns=str)  # JAX sorts the names, and cannot compare 0 with "y".
        if twice := node.columns[node.columns.duplicated()].unique().tolist():
            raise ValueError(
                f"The DataFrame has more than one column of each name in {twice}. Rename them, or "
                "keep the first of each with frame.loc[:, ~frame.columns.duplicated()]."
            )
        return list(node.items())
    if isinstance(node, loaded_class("pyarrow", "Table")):
        raise TypeError("Pass an Arrow table as table.to_pandas(), or as datasets.Dataset(table).")
    if isinstance(node, loaded_class("xarray", "Dataset")):
        firsts = {name: array.dims[0] for name, array in node.items() if array.dims}
        if len(set(firsts.values())) > 1:
            raise ValueError(
                f"Rows lie along a variable's first dimension, but those are {firsts}. Pick "
                'variables with data[names], and their rows with .transpose("time", ...).'
            )
    if isinstance(node, loaded_class("zarr", "Group")):
        return [*node.arrays(), *node.groups()]
    return node.items() if isinstance(node, Mapping) else None


def _as_numbers(path: Sequence[Any], column: Any) -> Batch:
    if isinstance(column, loaded_class("pandas", "Series")):
        return from_series(column_name(path), column)
    is_wrapped = isinstance(column, np.ndarray) and column.dtype == object
    return unwrapped(column_name(path), column) if is_wrapped else column


def _fields(rows: Array) -> Batch:
    """Records as a dict of columns, since no device holds records."""
    names = rows.dtype.names
    return {name: _fields(owned(rows[name])) for name in names} if names else rows


def _key_of(column: Array | Mapped | Chunked) -> object:
    """Where a column lies in its file, or else the array itself."""
    if isinstance(column, Mapped):
        return "mapped", column.offset, column.shape, column.strides, column.dtype
    if isinstance(column, Chunked) and isinstance(column.array, Hdf5):
        return "hdf5", column.array.name, column.shape, column.dtype
    return column.array if isinstance(column, Chunked) else column


def _sample_of(column: Mapped | Chunked) -> object:
    if isinstance(column, Mapped):
        return column.take(sampled_indices(column.shape[0]))
    indices = sampled_indices(column.shape[0], _CHUNKED_ROWS_SAMPLED).tolist()
    return [owned(column.array[index : index + 1]) for index in indices]


def _gather(column: Any, request: Request) -> Array:
    if isinstance(column, np.ndarray):
        return gather_rows(column, request.indices)
    rows: Array = column.take(request if isinstance(column, Chunked) else request.indices)
    return rows
