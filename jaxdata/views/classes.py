"""A column of class names: as numbers, and shared out fairly among the parts of a split."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import Any

import jax
import numpy as np

from jaxdata.core.batches import Batch, column_name
from jaxdata.core.blame import BadRow
from jaxdata.core.one_pass import check_fixed, one_pass
from jaxdata.core.request import Request
from jaxdata.core.selection import is_selected
from jaxdata.core.source import Source
from jaxdata.core.view import Select, View
from jaxdata.indices import Array, Indices
from jaxdata.rendering import first_few
from jaxdata.runtime.lazy import cached_property


def encoded(source: Source, column: str, classes: Iterable[Any] | None) -> Source:
    if classes is None:
        classes, _ = _classes_of(source, column, "encode")
    elif isinstance(classes, set | frozenset):  # whose order differs from process to process
        classes = sorted(classes)
    names = tuple(map(_name, classes))
    # A dict's numbers would be ignored.
    if isinstance(classes, str | Mapping) or len(set(names)) < len(names):
        raise ValueError(f"classes must be a list of distinct names, not {classes!r}.")
    return Encoded(source, column, names)


def stratified(source: Source, column: str, order: Indices, sizes: list[int]) -> list[Indices]:
    """Parts of these sizes, each with each class in proportion. `order` shuffles the rows.

    The rows are lined up class by class, and dealt to the parts at even intervals.
    """
    _, labels = _classes_of(source, column, "stratify")
    turns = np.concatenate([(np.arange(size) + 0.5) / max(size, 1) for size in sizes])
    owners = np.arange(len(sizes)).repeat(sizes)[turns.argsort(kind="stable")]
    # Starting anywhere lets the seed decide which part gets a class of one row.
    owners = np.roll(owners, int(order[:1].sum()))
    lined_up = order[labels[order].argsort(kind="stable")]
    return [lined_up[owners == part] for part in range(len(sizes))]


def _classes_of(source: Source, column: str, call: str) -> tuple[list[Any], Indices]:
    """A column's distinct values, sorted, and each row's place among them. It reads the column."""
    if not source.size:
        return [], np.zeros(0, np.int64)
    path = _path_of(source, column)
    narrow = Select(source, [column])
    check_fixed(narrow, call)
    seen: dict[Any, int] = {}
    found = []
    for request, batch in one_pass(narrow, f"Reading {column}", call):
        values = dict(jax.tree.leaves_with_path(batch))[path].tolist()
        for row in (row for row, value in enumerate(values) if not _is_class(value)):
            raise narrow.error_at(request, row, _no_class(values[row]), column)
        found.append(np.array([seen.setdefault(value, len(seen)) for value in values], np.int64))
    classes = sorted(
        seen, key=lambda value: (0, value) if isinstance(value, Real) else (1, _name(value))
    )
    return classes, np.argsort([seen[value] for value in classes])[np.concatenate(found)]


def _path_of(source: Source, column: str) -> tuple[Any, ...]:
    if not isinstance(source.spec, Mapping):
        raise TypeError(
            'This needs examples that are dicts. Make some with jd.zip({"label": ...}).'
        )
    if not isinstance(column, str):
        raise TypeError(f'Name a column, such as "label", in place of a {type(column).__name__}.')
    leaves = {column_name(p): (p, leaf) for p, leaf in jax.tree.leaves_with_path(source.spec)}
    if column not in leaves:
        raise KeyError(f"There is no column {column!r}. The columns are {list(leaves)}.")
    path, leaf = leaves[column]
    if leaf.shape:
        raise TypeError(f"Column {column!r} is {leaf.dtype}{list(leaf.shape)}, not a class a row.")
    return tuple(path)


def _is_class(value: Any) -> bool:
    return isinstance(value, str | bytes | Real | np.bool_) and value == value  # NaN is missing


def _no_class(value: Any) -> str:
    return f"Expected the name or the number of a class, not {value!r}. Fill or filter such rows."


def _name(value: Any) -> str:
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)


class Encoded(View):
    """The child, with each value of one column replaced by its place in `classes`."""

    def __init__(self, child: Source, column: str, classes: tuple[str, ...]) -> None:
        super().__init__([child])
        self.column, self.classes = column, classes
        self.path = _path_of(child, column) if child.size else ()
        self._labels = {name: label for label, name in enumerate(classes)}

    def key(self) -> tuple[Any, ...]:
        return "encode-1", self.column, self.classes

    def combine(self, batches: list[Batch], request: Request) -> Batch:
        return self._replaced(batches[0], self._encode)

    def _encode(self, column: Array) -> Array:
        values = column.tolist()
        labels = np.array([self._labels.get(_name(value), -1) for value in values], np.int32)
        for row in np.flatnonzero(labels < 0)[:1]:
            unknown = f"{values[row]!r} is not in classes, which are {first_few([*self._labels])}."
            raise BadRow(row, unknown, self.column)
        return labels

    def _replaced(self, tree: Any, change: Any) -> Any:
        return jax.tree.map_with_path(
            lambda at, leaf: change(leaf) if at == self.path else leaf, tree
        )

    @cached_property
    def spec(self) -> Any:
        return self._replaced(self.child.spec, lambda _: jax.ShapeDtypeStruct((), np.int32))

    def select_columns(self, columns: Sequence[str]) -> Source:
        child = self.child.select_columns(columns)
        is_needed = is_selected([column_name([step]) for step in self.path], columns)
        return self.with_children([child]) if is_needed else child

    def describe(self) -> str:
        return f"{self.child.describe()}.encode"
