"""Stacks examples into a batch, and joins batches."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain, islice
from operator import attrgetter, itemgetter
from typing import Any

import jax
import numpy as np

from jaxdata.core.batches import (
    IMMUTABLE,
    TEXT_OR_OBJECT_KINDS,
    Batch,
    Uneven,
    column_names,
    column_paths,
    is_plain_list,
    objects,
    unshared,
)
from jaxdata.core.lists import (
    as_ragged,
    depth_of,
    innermost,
    list_key,
    member,
    restored,
    row_dtypes,
)
from jaxdata.core.request import Request
from jaxdata.indices import Array, Indices
from jaxdata.runtime.buffers import empty

_PYTHON_DTYPES = {bool: np.bool_, int: np.int64, float: np.float64, complex: np.complex128}
# Too few to set the garbage collector off, which many live containers would.
ROWS_AT_ONCE = 256
_NO_MAPPINGS = IMMUTABLE | {np.ndarray, list}


def _is_column(node: Any) -> bool:
    """Whether it is one value, as a list of numbers, text or dicts is, though JAX sees a pytree."""
    if node is None:
        return True
    return isinstance(node, list) and (
        is_plain_list(node) or isinstance(next(innermost(node), None), Mapping)
    )


def collate(
    rows: Iterable[Any],
    request: Request,
    special: Callable[[tuple[Any, ...], list[Any]], Batch] | None = None,
    is_leaf: Callable[[Any], bool] = _is_column,
) -> Batch:
    """Stacks pytrees leaf by leaf, but for columns for which `special(path, values)` gives one."""
    rest = iter(rows)
    some = list(islice(rest, ROWS_AT_ONCE))
    structure: Any
    firsts, structure = jax.tree.flatten(some[0], is_leaf=is_leaf)
    if any(type(leaf) not in _NO_MAPPINGS and isinstance(leaf, Mapping) for leaf in firsts):
        return collate(map(with_dicts, chain(some, rest)), request, special, is_leaf)
    first = some[0]
    if first is None or not firsts:
        raise no_value(request.indices[0], first)
    leaves: list[list[Any]] = [[] for _ in firsts]
    while some:
        found = _by_key(structure, some) or _by_tree(structure, some, request, len(leaves[0]))
        for values, more in zip(leaves, found, strict=True):
            values += more
        some = list(islice(rest, ROWS_AT_ONCE))
    columns, paths = [], column_paths(structure) if special else []
    for number, values in enumerate(leaves):
        try:
            column = special(paths[number], values) if special else None
            columns.append(_stack(values, request) if column is None else column)
        except (OverflowError, TypeError, ValueError) as error:
            name = column_names(structure)[number]
            raise ValueError(f"Column {name!r} cannot be stacked: {error}") from error
    if all(column is None for column in columns):
        raise no_value(request.indices[0], first)
    return structure.unflatten(columns)


def no_value(index: int, example: Any) -> ValueError:
    return ValueError(
        f"Example {index} is {example!r}, which holds no value. "
        "A map must return the example; to drop examples, use filter."
    )


def with_dicts(node: Any) -> Any:
    """A pytree with a dict for each mapping that JAX does not know, such as a tokenizer's."""

    def convert(leaf: Any) -> Any:
        return with_dicts(dict(leaf)) if isinstance(leaf, Mapping) else leaf

    return jax.tree.map(convert, node, is_leaf=is_plain_list)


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
        except ValueError:
            try:
                leaves += structure.flatten_up_to(with_dicts(row))
            except ValueError as error:
                raise ValueError(
                    f"Example {request.indices[number]} is not laid out like example "
                    f"{request.indices[0]}: {error} Give every example the same keys, and lists "
                    "of arrays the same length."
                ) from None
    return [leaves[first :: structure.num_leaves] for first in range(structure.num_leaves)]


def _stack(values: Sequence[Any], request: Request) -> Batch:
    types = set(map(type, values))
    if all(issubclass(kind, str | bytes) for kind in types):
        return objects(values)
    if len(types) == 1 and (kind := type(values[0])) in _PYTHON_DTYPES:
        return np.array(values, _PYTHON_DTYPES[kind])
    if len(types) == 1 and isinstance(values[0], np.number | np.bool_):
        return np.array(values)
    if types == {type(None)}:
        return None
    if types == {np.datetime64, type(None)}:
        request.report.batchwise = True
        return np.array(values, "datetime64")
    if type(None) in types:
        index = next(i for i, value in zip(request.indices, values, strict=True) if value is None)
        raise ValueError(f"it is None in example {index}. Give it a value there.")
    if list in types and isinstance(first := next(innermost(values), None), Mapping):
        if _is_text_record(first):
            return _as_objects(values, request)
        if len(set(map(len, values))) > 1:
            raise ValueError(
                "it holds lists of dicts of numbers, which need the same length in every example. "
                "Turn each into a dict of arrays, and pad those."
            )
        return collate(values, request, is_leaf=lambda n: n is not values[0] and _is_column(n))

    if any(issubclass(kind, jax.Array) for kind in types):
        values = jax.device_get(list(values))
    arrays = values if types == {np.ndarray} else list(map(np.asarray, values))
    dtypes = set(map(attrgetter("dtype"), arrays))
    if any(dtype.kind in TEXT_OR_OBJECT_KINDS for dtype in dtypes):
        return _as_objects(values, request)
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


def _as_objects(values: Sequence[Any], request: Request) -> Array:
    # Read by themselves, empty lists would be stacked as numbers.
    request.report.batchwise |= any(type(value) is list and not value for value in values)
    return objects(map(unshared, values))


def _is_text_record(item: Any) -> bool:
    """Whether a dict is like a chat's message. Arrays, and numbers alone, belong on devices."""
    leaves = jax.tree.leaves(dict(item))
    has_text = not leaves or any(isinstance(leaf, str | bytes) for leaf in leaves)
    return has_text and not any(getattr(leaf, "ndim", 0) for leaf in leaves)


def collate_lists(rows: list[Any], like: dict[str, Any], request: Request) -> Batch:
    """Lists of dicts as a dict of columns, each ragged or not as it is in the batch `like`."""
    items = [item for item in innermost(rows) if item is not None]
    keys = dict.fromkeys(chain.from_iterable(items))
    request.report.batchwise |= len(keys) * len(items) != sum(map(len, items))
    own_keys, columns = {key: key for key in like}, {}
    for key in keys or like:
        values, model = member(rows, key), like.get(key)
        name = own_keys.get(key) or list_key(key, depth_of(like))
        if isinstance(model, dict) and holds_dicts(values):
            columns[name] = collate_lists(values, model, request)
            continue
        is_own = isinstance(model, np.ndarray)
        model = jax.tree.leaves(like if model is None else model)[0]
        if model.dtype == object:
            dtypes = row_dtypes(model)[: None if is_own else 1] or [model.dtype]
            columns[name] = objects(as_ragged(row, dtypes, is_own) for row in values)
        elif is_own and (numbers := restored(values, model.dtype)) is not None:
            columns[name] = numbers
        else:
            # Other rows may still fit the table's dtype.
            request.report.batchwise |= is_own and model.dtype.kind in "iuf"
            columns[name] = _stack(values, request)
    return columns


def holds_dicts(values: Sequence[Any]) -> bool:
    """Whether the first item in these lists, if there is any, is a dict."""
    return isinstance(next((item for item in innermost(values) if item is not None), {}), Mapping)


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
