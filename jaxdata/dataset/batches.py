"""Batches: pytrees of numpy arrays, one array a column, with rows along the first axis."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np
from numpy.typing import NDArray

from jaxdata.dataset.buffers import empty as empty

Array: TypeAlias = NDArray[Any]
Indices: TypeAlias = NDArray[np.int64]
Batch: TypeAlias = Any


class Uneven(np.ndarray[Any, np.dtype[np.object_]]):
    """An object column that would have been stacked, had its rows been of one shape.

    Whether that happens depends on which rows are read together, so a loader refuses it. A column
    that is ragged by declaration is a plain object array.
    """


def objects(values: Iterable[Any]) -> Array:
    """A column with one Python object a row."""
    return np.fromiter(values, object)


def unshared(value: Any) -> Any:
    """A copy of an array, so that writing to it leaves the dataset alone. Other values pass."""
    return value.copy() if isinstance(value, np.ndarray) else value


def owned(column: Any) -> Array:
    """A copy of a column that shares no memory with it. Text comes out as Python objects."""
    column = np.asanyarray(column)
    if column.dtype.kind in "SUT":
        return np.asarray(column, object)
    if column.dtype == object and column.ndim == 1:
        rows: Array = objects(map(unshared, column)).view(type(column))
        return rows
    copy = empty(column.shape, column.dtype.newbyteorder("="))
    copy[...] = column
    return copy


def is_plain_list(node: Any) -> bool:
    """Whether `node` is a list of numbers or strings, which counts as one array, not a pytree."""
    while isinstance(node, list):
        if not node or isinstance(node[0], int | float | complex | str | bytes | np.generic):
            return True
        node = node[0]
    return False


def column_name(path: Sequence[Any]) -> str:
    """The name of the column at a pytree path, as errors show it."""
    return jax.tree_util.keystr(tuple(path), simple=True, separator="/") or "(the array)"


def column_names(structure: Any) -> list[str]:
    """The names of the columns of a pytree structure, in the order of its leaves."""
    numbered = structure.unflatten(range(structure.num_leaves))
    return [column_name(path) for path, _ in jax.tree.leaves_with_path(numbered)]


def adopt(batch: Batch, rows: int, origin: str) -> Batch:
    """Copies a batch that a user's code returned, and checks that it has `rows` rows."""

    def adopt_column(path: Sequence[Any], column: Any) -> Array:
        if is_plain_list(column) and len({np.shape(row) for row in column}) > 1:
            column = objects(map(np.asarray, column)).view(Uneven)
        elif is_plain_list(column) and column and isinstance(column[0], str | bytes):
            column = objects(column)  # numpy's own string types drop trailing zero bytes
        copy = owned(column)
        if copy.shape[:1] != (rows,):
            raise ValueError(
                f"{origin} returned column {column_name(path)!r} with shape {copy.shape}, where "
                f"{rows} rows were due. Every column needs one row for each example."
            )
        return copy

    return jax.tree.map_with_path(adopt_column, batch, is_leaf=is_plain_list)


def examples(batch: Batch) -> list[Any]:
    """The rows of a batch, each as a pytree."""
    structure: Any
    columns, structure = jax.tree.flatten(batch)
    return [structure.unflatten(row) for row in zip(*columns, strict=True)]


def spec_of(batch: Batch) -> Any:
    """The shapes and dtypes of one row of a batch."""
    return jax.tree.map(lambda column: jax.ShapeDtypeStruct(column.shape[1:], column.dtype), batch)


def host_bytes(batch: Batch) -> int:
    """About how much memory a batch takes. Objects are judged by a few of them."""
    total = 0
    for column in jax.tree.leaves(batch):
        total += column.nbytes
        if column.dtype == object and column.size:
            sample = column.ravel()[:: column.size // 8 + 1]
            total += sum(map(sys.getsizeof, sample)) * column.size // len(sample)
    return total
