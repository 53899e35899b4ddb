"""Examples as users' functions get them. Between two functions, they are not collated."""

from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxdata.core.batches import IMMUTABLE, Batch, Uneven, column_paths, examples, objects, unshared
from jaxdata.core.lists import depth_of, with_lists
from jaxdata.indices import Array

_ARRAY = np.ndarray
_SEQUENCES = (np.ndarray, list)


class Unstacked:
    """A batch whose rows have become examples, and what a map needs to collate them alike again.

    Attributes:
        ragged: The ids of the rows of its ragged columns.
        lists: For the path of each list of dicts, and for the id of each such list, its columns.
        with_nulls: The paths of the columns that have a `None`, as text may.
    """

    def __init__(self, batch: Batch) -> None:
        self._columns = with_lists(batch)  # which also keeps the ids from being used again
        self.ragged: set[int] = set()
        self.lists: dict[Any, Batch] = {}
        self.with_nulls: set[Any] = set()
        structure: Any
        columns, structure = jax.tree.flatten(self._columns)
        for number, column in enumerate(columns):
            kinds = set(map(type, column)) if column.dtype == object else ()
            if type(None) in kinds:
                self.with_nulls.add(column_paths(structure)[number])
            if any(issubclass(kind, _SEQUENCES) for kind in kinds) and type(column) is not Uneven:
                self.ragged.update(id(value) for value in column if isinstance(value, _SEQUENCES))
        if self._columns is not batch:
            self._find_lists((), batch, self._columns)

    def _find_lists(self, path: tuple[Any, ...], node: Any, shown: Any) -> None:
        if type(shown) is dict:
            for key in shown:
                self._find_lists((*path, jax.tree_util.DictKey(key)), node[key], shown[key])
        elif depth_of(node):
            self.lists |= dict.fromkeys([path, *map(id, shown)], node)

    def __iter__(self) -> Iterator[Any]:
        return examples(self._columns)


class Loose(NamedTuple):
    """Examples that are not collated. It is a batch all the same, so any view can route it.

    Attributes:
        examples: One object a row.
        origins: For each row, the `Unstacked` that it was made from, or `None`.
    """

    examples: Array
    origins: Array

    @classmethod
    def of(cls, rows: Iterable[Any], origin: Unstacked | None = None) -> "Loose":
        column = objects(rows)
        return cls(column, objects([origin]).repeat(len(column)))


def examples_in(batch: Batch) -> Iterator[Any]:
    """The rows of any batch, as users get them."""
    return iter(batch.examples) if type(batch) is Loose else examples(with_lists(batch))


def detached(rows: Iterable[Any], own: Container[int] = ()) -> Iterator[Any]:
    """Copies that the next function may change, but for the values whose ids are in `own`."""
    for row in rows:
        # Flat dicts and tuples of arrays take no further call, which would double the cost.
        copy: Any
        if (kind := type(row)) is dict:
            copy, items = row.copy(), row.items()
        elif _is_tuple(kind):
            copy, items = list(row), enumerate(row)
        else:
            yield _detached(row, own)
            continue
        for key, value in items:
            if type(value) is _ARRAY and not (own or value.dtype.hasobject):
                copy[key] = value.copy()
            elif type(value) not in IMMUTABLE:
                copy[key] = _detached(value, own)
        yield copy if kind is dict else tuple.__new__(kind, copy)


def _is_tuple(kind: type) -> bool:
    """Whether it is a tuple that holds nothing but its items, as a named tuple is."""
    return kind is tuple or (kind.__base__ is tuple and hasattr(kind, "_fields"))


def _detached(value: Any, own: Container[int]) -> Any:
    kind = type(value)
    if kind in IMMUTABLE or id(value) in own:
        return value
    if kind is list or kind is _ARRAY:
        return unshared(value)
    if kind is dict or _is_tuple(kind):
        return next(detached([value], own))
    if not jax.tree_util.all_leaves([value]):
        return jax.tree.map(lambda v: _detached(v, own), value, is_leaf=list.__instancecheck__)
    return _detached(dict(value), own) if isinstance(value, Mapping) else unshared(value)
