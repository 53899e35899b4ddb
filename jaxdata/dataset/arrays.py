"""Datasets of arrays, in memory or on disk."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import jax
import numpy as np

from jaxdata.dataset.base import Dataset, SourceDataset
from jaxdata.dataset.batches import (
    Array,
    Batch,
    Indices,
    column_name,
    empty,
    is_plain_list,
    objects,
    owned,
)
from jaxdata.dataset.request import Request
from jaxdata.dataset.source import Source


def from_arrays(tree: Any, *, classes: Sequence[str] | None = None) -> Dataset:
    """A dataset whose row i is row i of each array in a pytree, or of one array.

    The arrays are not copied, so they must not change afterwards. Memmaps, HDF5 datasets and zarr
    arrays stay on disk.
    """
    return SourceDataset(Arrays(tree, classes))


class Arrays(Source):
    def __init__(self, tree: Any, classes: Sequence[str] | None = None) -> None:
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

    def read(self, request: Request) -> Batch:
        return jax.tree.map(lambda column: _gather(column, request.indices), self.tree)

    @cached_property
    def spec(self) -> Any:
        def row_spec(column: Any) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(column.shape[1:], owned(np.empty(0, column.dtype)).dtype)

        return jax.tree.map(row_spec, self.tree)

    def identity(self, consumed: int) -> Any:
        return [list(column.shape) for column in jax.tree.leaves(self.tree)]

    def narrowed(self, columns: Sequence[str]) -> Source:
        return Arrays({name: self.tree[name] for name in columns}, self.classes)

    def describe(self) -> str:
        return "from_arrays"


def _as_column(path: Sequence[Any], leaf: Any) -> Any:
    if isinstance(leaf, list):
        if len({np.shape(row) for row in leaf}) > 1:
            return objects(map(np.asarray, leaf))
        return objects(leaf) if leaf and isinstance(leaf[0], str | bytes) else np.asarray(leaf)
    if not getattr(leaf, "shape", ()) or not hasattr(leaf, "dtype"):
        raise TypeError(
            f"Column {column_name(path)!r} is a {type(leaf).__name__}, not an array with rows. "
            "For a list of examples or a dataset of another library, use jd.from_source."
        )
    on_disk = isinstance(leaf, np.memmap) or hasattr(leaf, "chunks")
    return leaf if on_disk else np.asarray(leaf)


def _gather(column: Any, indices: Indices) -> Array:
    if not isinstance(column, np.ndarray):
        # HDF5 takes only indices that rise.
        distinct, inverse = np.unique(indices, return_inverse=True)
        column, indices = np.asarray(column[distinct]), inverse
    # take() would first copy the whole of an array that is strided or misaligned.
    direct = column.flags.c_contiguous and column.flags.aligned and column.dtype.isnative
    if not direct or column.dtype.kind in "OSUT":
        return owned(column[indices])
    rows = empty((len(indices), *column.shape[1:]), column.dtype)
    np.take(column, indices, axis=0, out=rows, mode="clip")  # "raise" would buffer the output
    return rows
