"""A table's lists of dicts, as a chat's messages: columns in a batch, and lists in an example."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from jaxdata.core.batches import Batch, objects
from jaxdata.indices import Array


class ListKey(str):
    """A column's name, which also says where an example has lists.

    A batch stays a plain dict, and its keys survive whatever views and pytree maps do to it.

    Attributes:
        depth: How many lists lie around the dict that has this key.
        holds_objects: Whether its own value is a list of text or other objects.
    """

    depth = 0
    holds_objects = False


def list_key(name: str, depth: int, holds_objects: bool = False) -> str:
    if not (depth or holds_objects):
        return name
    key = ListKey(name)
    key.depth, key.holds_objects = depth, holds_objects
    return key


def depth_of(node: Any) -> int:
    """How many lists an example has around this part of a batch, if it is a dict."""
    keys = node if type(node) is dict else ()
    return next((key.depth for key in keys if type(key) is ListKey), 0)


def has_lists(node: Any) -> bool:
    return type(node) is dict and (ListKey in map(type, node) or any(map(has_lists, node.values())))


def with_lists(batch: Batch) -> Batch:
    """The batch with one column of Python lists in place of the columns of each list."""
    if not has_lists(batch):
        return batch
    if depth_of(batch):
        with suppress(TypeError, ValueError):  # A map_batch has made something else of them.
            return objects(_rows(batch, 1))
    return {
        key: objects(_listed(node)) if _holds_objects(key, node) else with_lists(node)
        for key, node in batch.items()
    }


def _holds_objects(key: Any, node: Any) -> bool:
    return type(key) is ListKey and key.holds_objects and _is_objects(node)


def _is_objects(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype == object


def _listed(values: Any) -> list[Any]:
    items: list[Any] = values.tolist()
    if np.ndarray in map(type, items):
        return [_listed(item) if _is_objects(item) else item for item in items]
    return items


def _rows(node: Any, levels: int) -> Any:
    """Dicts, inside the `levels` of lists that lie around `node` and those that it adds."""
    if type(node) is not dict:
        return node
    levels += depth_of(node)
    members = [_listed(v) if _holds_objects(k, v) else _rows(v, levels) for k, v in node.items()]
    return _zipped(list(map(str, node)), members, levels)


def _zipped(keys: Sequence[str], members: Sequence[Any], levels: int) -> list[Any]:
    if levels > 1:
        return [_zipped(keys, values, levels - 1) for values in zip(*members, strict=True)]
    # Chat templates and `json` take no numpy scalars. `restored` gives them their dtype back.
    members = [each.tolist() if _is_scalars(each) else each for each in members]
    return [dict(zip(keys, values, strict=False)) for values in zip(*members, strict=True)]


def _is_scalars(values: Any) -> bool:
    return type(values) is np.ndarray and values.ndim == 1 and values.dtype.kind in "biuf"


def innermost(values: Sequence[Any]) -> Iterator[Any]:
    """What lies inside any number of lists."""
    for value in values:
        if isinstance(value, list):
            yield from innermost(value)
        else:
            yield value


def member(value: Any, key: str) -> Any:
    """These lists, with one member of each dict in the dict's place."""
    if isinstance(value, list):
        return [item.get(key) if type(item) is dict else member(item, key) for item in value]
    return value.get(key) if isinstance(value, Mapping) else None


def row_dtypes(column: Array) -> list[np.dtype[Any]]:
    """The dtype of a ragged column's rows, then that of the rows inside those, and so on."""
    dtypes, rows = [], column.tolist()
    while rows and isinstance(rows[0], np.ndarray):
        dtypes.append(rows[0].dtype)
        rows = [item for row in rows if _is_objects(row) for item in row.tolist()]
    return dtypes


def restored(values: list[Any], dtype: np.dtype[Any]) -> Array | None:
    """Even lists of Python's numbers in the dtype that their table has, if it holds them."""
    if dtype.kind not in "iuf":
        return None
    if set(map(type, innermost(values))) <= {float if dtype.kind == "f" else int, dtype.type}:
        with suppress(ArithmeticError, ValueError), np.errstate(over="raise"):
            return np.array(values, dtype)
    return None


def as_ragged(value: Any, dtypes: Sequence[np.dtype[Any]], restores: bool = False) -> Any:
    """Lists as a row of a ragged column with these `row_dtypes`, which empty lists always get."""
    if not isinstance(value, list):
        return value
    if value and isinstance(value[0], int | float | np.number | np.bool_):
        row = restored(value, dtypes[0]) if restores else None
        return np.array(value) if row is None else row
    if list in map(type, value):
        return objects(as_ragged(item, dtypes[1:] or dtypes, restores) for item in value)
    return objects(value) if value else np.empty(0, dtypes[0])
