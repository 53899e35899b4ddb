"""Stacks examples into a batch, and joins batches."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxdata.dataset.batches import (
    Array,
    Batch,
    Indices,
    Uneven,
    column_names,
    empty,
    is_plain_list,
    objects,
    unshared,
)
from jaxdata.dataset.request import Request

_PYTHON_DTYPES = {bool: np.bool_, int: np.int64, float: np.float64, complex: np.complex128}


def collate(
    rows: Sequence[Any],
    request: Request,
    is_ragged: Callable[[int, Sequence[Any]], bool] | None = None,
) -> Batch:
    """Stacks pytrees leaf by leaf, but for columns for which `is_ragged(number, values)`."""
    structure: Any = jax.tree.structure(rows[0], is_leaf=is_plain_list)
    if not structure.num_leaves:
        raise ValueError(
            f"Example {request.indices[0]} is {rows[0]!r}, which holds no value. "
            "A map must return the example; to drop examples, use filter."
        )
    leaves = []
    for index, row in zip(request.indices.tolist(), rows, strict=True):
        try:
            leaves.append(structure.flatten_up_to(row))
        except ValueError as error:
            raise ValueError(
                f"Example {index} is not laid out like example {request.indices[0]}: {error} "
                "Give every example the same keys."
            ) from None
    columns = []
    for number, values in enumerate(zip(*leaves, strict=True)):
        try:
            keep = is_ragged is not None and is_ragged(number, values)
            columns.append(objects(values) if keep else _stack(values, request))
        except (OverflowError, TypeError, ValueError) as error:
            name = column_names(structure)[number]
            raise ValueError(f"Column {name!r} cannot be stacked: {error}") from error
    return structure.unflatten(columns)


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

    arrays = [np.asarray(value) for value in values]
    dtypes = {array.dtype for array in arrays}
    if any(dtype.kind in "OSUT" for dtype in dtypes):
        return objects(map(unshared, values))
    if len({array.shape for array in arrays}) > 1:
        return objects(map(np.array, arrays)).view(Uneven)
    if len(dtypes) > 1:
        request.report.batchwise = True
    column = empty((len(arrays), *arrays[0].shape), np.result_type(*dtypes))
    if arrays[0].ndim:
        np.concatenate(arrays, out=column.reshape(len(arrays) * len(arrays[0]), *column.shape[2:]))
    else:
        column[:] = arrays
    return column


def scatter(parts: Sequence[tuple[Indices, Batch]], request: Request) -> Batch:
    """Joins batches, each given with the rows of the result that it fills."""
    if len(parts) == 1:
        return parts[0][1]
    places, batches = zip(*parts, strict=True)

    def join(*pieces: Array) -> Array:
        if len({(piece.shape[1:], piece.dtype == object) for piece in pieces}) > 1:
            column: Array = np.empty(len(request), object).view(Uneven)
            pieces = tuple(map(objects, pieces))
        else:
            dtypes = {piece.dtype for piece in pieces}
            request.report.batchwise |= len(dtypes) > 1
            column = empty((len(request), *pieces[0].shape[1:]), np.result_type(*dtypes))
            if any(isinstance(piece, Uneven) for piece in pieces):
                column = column.view(Uneven)
        for rows, piece in zip(places, pieces, strict=True):
            column[rows] = piece
        return column

    return jax.tree.map(join, *batches)
