"""Stacks examples into a batch, and joins batches."""

from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from operator import attrgetter, itemgetter
from typing import Any

import jax
import numpy as np

from jaxdata.core.batches import (
    TEXT_OR_OBJECT_KINDS,
    Batch,
    Uneven,
    column_names,
    is_plain_list,
    objects,
    unshared,
)
from jaxdata.core.request import Request
from jaxdata.indices import Array, Indices
from jaxdata.runtime.buffers import empty

_PYTHON_DTYPES = {bool: np.bool_, int: np.int64, float: np.float64, complex: np.complex128}
# Too few to set the garbage collector off, which many live containers would.
ROWS_AT_ONCE = 256
_SCALARS = (np.number, np.bool_, str, bytes)


def collate(
    rows: Iterable[Any],
    request: Request,
    is_ragged: Callable[[int, Sequence[Any]], bool] | None = None,
) -> Batch:
    """Stacks pytrees leaf by leaf, but for columns for which `is_ragged(number, values)`."""
    rest = iter(rows)
    some = list(islice(rest, ROWS_AT_ONCE))
    structure: Any = jax.tree.structure(some[0], is_leaf=is_plain_list)
    if not structure.num_leaves:
        raise ValueError(
            f"Example {request.indices[0]} is {some[0]!r}, which holds no value. "
            "A map must return the example; to drop examples, use filter."
        )
    leaves: list[list[Any]] = [[] for _ in range(structure.num_leaves)]
    while some:
        found = _by_key(structure, some) or _by_tree(structure, some, request, len(leaves[0]))
        for values, more in zip(leaves, found, strict=True):
            values += more
        some = list(islice(rest, ROWS_AT_ONCE))
    columns = []
    for number, values in enumerate(leaves):
        try:
            keep = is_ragged is not None and is_ragged(number, values)
            columns.append(objects(values) if keep else _stack(values, request))
        except (OverflowError, TypeError, ValueError) as error:
            name = column_names(structure)[number]
            raise ValueError(f"Column {name!r} cannot be stacked: {error}") from error
    return structure.unflatten(columns)


def _by_key(structure: Any, rows: list[Any]) -> list[Sequence[Any]] | None:
    """The values of each column, three times as quickly, if the rows are alike and not nested."""
    kind, keys = structure.node_data() or (None, None)
    width = structure.num_leaves
    is_flat = kind in (dict, tuple) and structure.num_nodes == width + 1
    if not (is_flat and set(map(type, rows)) == {kind} and set(map(len, rows)) == {width}):
        return None
    try:
        return [list(map(itemgetter(key), rows)) for key in keys or range(width)]
    except KeyError:
        return None


def _by_tree(structure: Any, rows: list[Any], request: Request, done: int) -> list[Sequence[Any]]:
    leaves: list[Any] = []
    for number, row in enumerate(rows, done):
        try:
            leaves += structure.flatten_up_to(row)
        except ValueError as error:
            raise ValueError(
                f"Example {request.indices[number]} is not laid out like example "
                f"{request.indices[0]}: {error} Give every example the same keys."
            ) from None
    return [leaves[first :: structure.num_leaves] for first in range(structure.num_leaves)]


def _stack(values: Sequence[Any], request: Request) -> Array:
    types = set(map(type, values))
    if all(issubclass(kind, str | bytes) for kind in types):
        return objects(values)
    if len(types) == 1 and (kind := type(values[0])) in _PYTHON_DTYPES:
        return np.array(values, _PYTHON_DTYPES[kind])
    if len(types) == 1 and isinstance(values[0], np.number | np.bool_):
        return np.array(values)
    if type(None) in types:
        index = next(i for i, value in zip(request.indices, values, strict=True) if value is None)
        raise ValueError(f"it is None in example {index}. Give it a value there.")

    if any(issubclass(kind, jax.Array) for kind in types):
        values = jax.device_get(list(values))
    arrays = values if types == {np.ndarray} else list(map(np.asarray, values))
    dtypes = set(map(attrgetter("dtype"), arrays))
    if any(dtype.kind in TEXT_OR_OBJECT_KINDS for dtype in dtypes):
        return objects(map(unshared, values))
    if len(set(map(attrgetter("shape"), arrays))) > 1:
        return objects(map(np.array, arrays)).view(Uneven)
    if len(dtypes) > 1:
        request.report.batchwise = True
    column = empty((len(arrays), *arrays[0].shape), np.result_type(*dtypes))
    if arrays[0].ndim:
        np.concatenate(arrays, out=column.reshape(len(arrays) * len(arrays[0]), *column.shape[2:]))
    else:
        column[:] = arrays
    return column


def as_stacked(example: Any) -> Any:
    """`example` as it would come out of a batch, or `None` unless all its leaves are simple."""
    structure: Any
    leaves, structure = jax.tree.flatten(example, is_leaf=list.__instancecheck__)
    for number, leaf in enumerate(leaves):
        kind = type(leaf)
        if kind is np.ndarray and leaf.ndim and leaf.dtype.kind in "biufc" and leaf.dtype.isnative:
            leaves[number] = leaf.copy()
        elif kind in _PYTHON_DTYPES and abs(leaf) < 1 << 63:
            leaves[number] = _PYTHON_DTYPES[kind](leaf)
        elif not isinstance(leaf, _SCALARS):
            return None
    return structure.unflatten(leaves) if leaves else None


def scatter(parts: Sequence[tuple[Indices, Batch]], request: Request) -> Batch:
    """Joins batches, each given with the rows of the result that it fills."""
    places, batches = zip(*parts, strict=True)
    size = sum(map(len, places))

    def join(*pieces: Array) -> Array:
        if len({(piece.shape[1:], piece.dtype == object) for piece in pieces}) > 1:
            column: Array = np.empty(size, object).view(Uneven)
            pieces = tuple(map(objects, pieces))
        else:
            dtypes = {piece.dtype for piece in pieces}
            request.report.batchwise |= len(dtypes) > 1
            column = empty((size, *pieces[0].shape[1:]), np.result_type(*dtypes))
            if any(isinstance(piece, Uneven) for piece in pieces):
                column = column.view(Uneven)
        for rows, piece in zip(places, pieces, strict=True):
            column[rows] = piece
        return column

    return jax.tree.map(join, *batches)
