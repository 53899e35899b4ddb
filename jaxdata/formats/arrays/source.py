"""Datasets of arrays, in memory or on disk."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any, Self

import jax
import numpy as np

from jaxdata.core.batches import (
    Batch,
    column_name,
    fetched,
    is_plain_list,
    loaded_class,
    objects,
    owned,
)
from jaxdata.core.blocks import Blocks
from jaxdata.core.lists import has_lists
from jaxdata.core.request import Request
from jaxdata.core.source import Source
from jaxdata.formats.arrays.on_disk import Chunked, Hdf5, Mapped, gather_rows, is_plain, on_disk
from jaxdata.formats.content_sample import digest_of_values, sampled_indices
from jaxdata.indices import Array
from jaxdata.runtime.lazy import cached_property
from jaxdata.views.dataset import Dataset, SourceDataset

# Joining copies the arrays.
_MOST_JOINED_BYTES = 256 << 20
_MOST_LISTED_COLUMNS = 4
# Each of them costs the decoding of a chunk.
_CHUNKED_ROWS_SAMPLED = 3


def from_arrays(tree: Any, *, classes: Sequence[str] | None = None) -> Dataset:
    """A dataset whose row i is row i of each array in a pytree, or of one array.

    The arrays are not copied, so they must not change afterwards. Memmaps, HDF5 datasets and zarr
    arrays stay on disk. An HDF5 file or group, an opened .npz file and a DataFrame count as dicts.
    """
    listed = isinstance(tree, list) and not is_plain_list(tree)
    if listed and (len(tree) > _MOST_LISTED_COLUMNS or isinstance(tree[0], dict | tuple)):
        raise TypeError(
            f"This list of {len(tree)} looks like examples, which go to jd.from_source. "
            "If they are columns, pass them as a tuple."
        )
    return SourceDataset(Arrays(tree, classes))


class Arrays(Source):
    def __init__(
        self, tree: Any, classes: Sequence[str] | None = None, name: str = "from_arrays"
    ) -> None:
        self.name = name
        self.tree = jax.tree.map_with_path(_as_column, tree, is_leaf=is_plain_list)
        lengths = {
            column_name(path): column.shape[0]
            for path, column in jax.tree.leaves_with_path(self.tree)
        }
        if not lengths:
            raise ValueError(f"from_arrays needs at least one array, and got {tree!r}.")
        if len(set(lengths.values())) > 1:
            raise ValueError(
                f"The arrays must be equally long, but their lengths are {lengths}. "
                "Check that they come from the same split."
            )
        self.size = next(iter(lengths.values()))
        self.classes = None if classes is None else tuple(classes)
        self.files = [
            c.file for c in jax.tree.leaves(self.tree) if isinstance(c, Mapped | Chunked) and c.file
        ]

    @cached_property
    def _flat(self) -> tuple[list[Any], Any]:
        return jax.tree.flatten(self.tree)

    @cached_property
    def _all_plain(self) -> bool:
        return all(map(is_plain, self._flat[0])) and not has_lists(self.tree)

    def read(self, request: Request) -> Batch:
        columns, structure = self._flat
        return structure.unflatten([_gather(column, request) for column in columns])

    def example(self, index: int) -> Any:
        if not self._all_plain:
            return super().example(index)
        columns, structure = self._flat
        return structure.unflatten([c[index].copy() if c.ndim > 1 else c[index] for c in columns])

    @cached_property
    def spec(self) -> Any:
        def row_spec(column: Any) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(column.shape[1:], owned(np.empty(0, column.dtype)).dtype)

        return jax.tree.map(row_spec, self.tree)

    @cached_property
    def blocks(self) -> Blocks:
        chunked = [column for column in jax.tree.leaves(self.tree) if isinstance(column, Chunked)]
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
        return [list(column.shape) for column in jax.tree.leaves(self.tree)]

    def select_columns(self, columns: Sequence[str]) -> Source:
        chosen = {name: column for name, column in self.tree.items() if name in columns}
        return Arrays(chosen, self.classes, self.name)

    def merged(self, others: Sequence[Self]) -> Source | None:
        trees = [each.tree for each in (self, *others)]
        columns = jax.tree.leaves(trees)
        if (
            any(other.spec != self.spec for other in others)
            or not all(isinstance(column, np.ndarray) for column in columns)
            or any(column.dtype.kind == "S" for column in columns)  # numpy would make text of it
            or sum(column.nbytes for column in columns) > _MOST_JOINED_BYTES
        ):
            return None
        return Arrays(jax.tree.map(lambda *parts: np.concatenate(parts), *trees))

    def describe(self) -> str:
        return self.name


def _as_column(path: Sequence[Any], leaf: Any) -> Any:
    if isinstance(leaf, Mapped | Chunked):
        return leaf
    if isinstance(leaf, (Mapping, loaded_class("pandas", "DataFrame"))):
        return {name: _as_column((*path, jax.tree_util.DictKey(name)), leaf[name]) for name in leaf}
    if isinstance(leaf, list):
        if len({np.shape(row) for row in leaf}) > 1:
            return objects(map(np.asarray, leaf))
        has_text = any(isinstance(row, str | bytes) for row in leaf)
        return objects(leaf) if has_text else np.asarray(leaf)
    if not getattr(leaf, "shape", ()) or not hasattr(leaf, "dtype"):
        raise TypeError(
            f"Column {column_name(path)!r} is a {type(leaf).__name__}, not an array with rows. "
            "For a list of examples or a dataset of another library, use jd.from_source."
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
