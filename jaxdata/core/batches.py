"""Batches: pytrees of numpy arrays, one array a column, with rows along the first axis."""

import copy
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, TypeAlias

import jax
import numpy as np

from jaxdata.indices import Array, Indices, starts_of
from jaxdata.runtime.buffers import empty

Batch: TypeAlias = Any
TEXT_OR_OBJECT_KINDS = "OSUT"  # as in dtype.kind
IMMUTABLE = frozenset([str, bytes, int, float, bool, complex, type(None)]) | (
    set(np.sctypeDict.values()) - {np.void}
)
_flatten: Any = jax.tree_util.tree_flatten


class Uneven(np.ndarray[Any, np.dtype[np.object_]]):
    """An object column that would have been stacked, had its rows been of one shape.

    Whether that happens depends on which rows are read together, so a loader refuses it. A column
    that is ragged by declaration is a plain object array.
    """


def objects(values: Iterable[Any]) -> Array:
    """A column with one Python object a row."""
    return np.fromiter(values, object)


def cut(values: Any, lengths: Indices) -> Array:
    """A ragged column, from the values of its rows laid end to end."""
    return objects([values[a:b] for a, b in pairwise(starts_of(lengths).tolist())])


def joined(rows: Sequence[Array]) -> Array:
    """Flat arrays of one dtype, end to end. numpy would drop and retake the GIL for each."""
    if rows[0].dtype.kind in "biuf" and all(row.flags.c_contiguous for row in rows):
        return np.frombuffer(b"".join(rows), rows[0].dtype)  # type: ignore[arg-type]
    return np.concatenate(rows)


def take_rows(column: Array, indices: Indices) -> Array:
    """`column[indices]` for indices that are known to be in range, aligned unless it is small."""
    if type(column) is np.ndarray and column.nbytes * len(indices) < len(column) << 13:
        return column.take(indices, 0, None, "clip")  # Aligning costs more than copying it would.
    rows = empty((len(indices), *column.shape[1:]), column.dtype)
    column.take(indices, 0, rows, "clip")  # "raise" would buffer the output
    return rows


def unshared(value: Any) -> Any:
    """A copy of a value and of all that it holds, so that changing it leaves the dataset alone."""
    kind = type(value)
    if kind in IMMUTABLE:
        return value
    if kind is dict:
        return {k: item if type(item) in IMMUTABLE else unshared(item) for k, item in value.items()}
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return value.copy()
    if kind is list:
        is_flat = IMMUTABLE.issuperset(map(type, value))
        return value.copy() if is_flat else list(map(unshared, value))
    if kind is tuple:
        return tuple(map(unshared, value))
    if isinstance(value, jax.Array):
        return value
    if isinstance(value, loaded_class("torch", "Tensor")):  # deepcopy takes ten times as long
        return value.detach().clone()
    try:
        return copy.deepcopy(value)
    except TypeError:  # It holds a lock or an open file.
        return value


def fetched(value: Any) -> Any:
    """A JAX array as a numpy one, in a way that JAX's transfer guard allows. Other values pass."""
    return jax.device_get(value) if isinstance(value, jax.Array) else value


def owned(column: Any) -> Array:
    """A copy of a column that shares no memory with it. Text comes out as Python objects."""
    if not isinstance(column, np.ndarray):
        column = np.asanyarray(fetched(column))
    dtype = column.dtype
    if dtype.kind in "SUT":
        return np.asarray(column, object)
    if dtype.kind == "O":
        rows: Array = objects(map(unshared, column.flat)).reshape(column.shape).view(type(column))
        return rows
    rows = empty(column.shape, dtype if dtype.isnative else dtype.newbyteorder("="))
    rows[...] = column
    return rows


def spread_rows(batch: Batch, rows: Any) -> Batch:
    """These rows of a batch. Those that come twice share no memory."""

    def spread(column: Array) -> Array:
        return owned(column[rows]) if column.dtype.hasobject else take_rows(column, rows)

    return jax.tree.map(spread, batch)


def loaded_class(module: str, name: str) -> Any:
    """Another library's class. It has no instances before its import, so `()` then stands in."""
    return getattr(sys.modules.get(module), name, ())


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


def column_paths(structure: Any) -> list[tuple[Any, ...]]:
    """The paths of the columns of a pytree structure, in the order of its leaves."""
    numbered = structure.unflatten(range(structure.num_leaves))
    return [path for path, _ in jax.tree.leaves_with_path(numbered)]


def column_names(structure: Any) -> list[str]:
    return list(map(column_name, column_paths(structure)))


def adopt(
    batch: Batch,
    rows: int,
    origin: str,
    stack: Callable[[list[Any]], Batch] | None = None,
    given: Sequence[Any] = (),
) -> Batch:
    """Copies a batch that a user's code returned, and checks that it has `rows` rows.

    Args:
        stack: Gives the columns for a list of arrays or containers, or `None` if it is a pytree.
        given: Columns that the code was handed. Numbers that it passes on need no copy.
    """
    copies = _adopted(batch, stack, set(map(id, given)))
    for number, column in enumerate(_flatten(copies)[0]):
        if column.shape[:1] != (rows,):
            name = column_names(jax.tree.structure(copies))[number]
            raise ValueError(
                f"{origin} returned column {name!r} with shape {column.shape}, where {rows} rows "
                "were due. Every column needs one row for each example. For batches with other "
                "axes, such as graphs, use the loader's collate=."
            )
    return copies


def adopted(tree: Any) -> Batch:
    """Copies a pytree of arrays with any axes, which a user's code returned."""
    return _adopted(tree, None, set())


def _adopted(node: Any, stack: Callable[[list[Any]], Batch] | None, spare: set[int]) -> Batch:
    leaves, structure = _flatten(node, list.__instancecheck__)
    for number, leaf in enumerate(leaves):
        if type(leaf) is np.ndarray:
            if id(leaf) in spare and not leaf.dtype.hasobject:
                spare.remove(id(leaf))  # Two columns must not share it.
            else:
                leaves[number] = owned(leaf)
        elif isinstance(leaf, Mapping):
            leaves[number] = _adopted(dict(leaf), stack, spare)
        elif not isinstance(leaf, list) or is_plain_list(leaf):
            leaves[number] = owned(from_list(leaf))
        elif stack and (stacked := stack(leaf)) is not None:
            leaves[number] = stacked
        else:
            leaves[number] = [_adopted(item, stack, spare) for item in leaf]
    return structure.unflatten(leaves)


def from_list(rows: Any) -> Any:
    """A list as a column, where numpy would not make the right one. Other values pass."""
    if not isinstance(rows, list):
        return rows
    if any(isinstance(row, list) and row and isinstance(row[0], dict) for row in rows):
        return objects(rows)
    if len({np.shape(row) for row in rows}) > 1:
        return objects(map(np.asarray, rows)).view(Uneven)
    # numpy's own string types drop trailing zero bytes.
    return objects(rows) if rows and isinstance(rows[0], str | bytes) else rows


def plain(batch: Batch) -> Batch:
    """A batch as users get it, in which no column is marked `Uneven`."""
    structure: Any
    columns, structure = jax.tree.flatten(batch)
    return structure.unflatten(map(np.asarray, columns))


def examples(batch: Batch) -> Iterator[Any]:
    """The rows of a batch, each as a pytree."""
    structure: Any
    columns, structure = jax.tree.flatten(batch)
    return map(structure.unflatten, zip(*columns, strict=True))


def nested(paths: Iterable[Sequence[str]], leaves: Iterable[Any]) -> dict[str, Any]:
    """Dicts within dicts, with each leaf at its path."""
    tree: dict[str, Any] = {}
    for (*outer, last), leaf in zip(paths, leaves, strict=True):
        node = tree
        for name in outer:
            node = node.setdefault(name, {})
        node[last] = leaf
    return tree


def blank(spec: Any, rows: int) -> Batch:
    """A batch of rows like `spec`, whose values are yet to be written."""
    return jax.tree.map(lambda leaf: np.empty((rows, *leaf.shape), leaf.dtype), spec)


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
