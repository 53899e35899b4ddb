"""The columns that `select` names, which may lie inside others, as "steps/action" does."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax

from jaxdata.core.batches import column_name


class Selection(list[str]):
    """The top-level names, as `select_columns` takes them. `is_selected` looks further in."""

    def __init__(self, names: Sequence[str], spec: Any) -> None:
        if not isinstance(spec, Mapping):
            raise TypeError("select needs examples that are dicts. Use map to pick from others.")
        self.paths = [_path_of(name, spec) for name in names]
        if () in self.paths:
            missing = names[self.paths.index(())]
            leaves = [column_name(path) for path, _ in jax.tree.leaves_with_path(spec)]
            raise KeyError(f"There is no column {missing!r}. The columns are {leaves}.")
        super().__init__(dict.fromkeys(path[0] for path in self.paths))

    def pick(self, tree: Any) -> Any:
        """The selected part of a batch, a spec or an example."""
        return _picked(tree, self.paths)


def is_selected(path: Sequence[str], columns: Sequence[str]) -> bool:
    """Whether `select_columns(columns)` must keep the column at `path`, or a part of it."""
    if not isinstance(columns, Selection):
        return path[0] in columns
    return any(tuple(path[: len(each)]) == each[: len(path)] for each in columns.paths)


def selected_names(spec: Any, columns: Sequence[str]) -> list[str]:
    """The full names of those of a spec's columns that are among `columns`."""
    leaves = jax.tree.leaves_with_path(spec, is_leaf=lambda node: not isinstance(node, Mapping))
    paths = [[str(step.key) for step in path] for path, _ in leaves]
    return ["/".join(path) for path in paths if is_selected(path, columns)]


def _path_of(name: str, node: Any) -> tuple[str, ...]:
    """The keys that lead to a column, or none. A key may itself hold a slash."""
    if not isinstance(node, Mapping):
        return ()
    if name in node:
        return (name,)
    for key in node:
        if name.startswith(f"{key}/") and (rest := _path_of(name[len(f"{key}/") :], node[key])):
            return key, *rest
    return ()


def _picked(node: Any, paths: Sequence[tuple[str, ...]]) -> Any:
    if () in paths:
        return node
    if isinstance(node, list):
        return [_picked(item, paths) for item in node]
    inner: dict[str, list[tuple[str, ...]]] = {}
    for path in paths:
        inner.setdefault(path[0], []).append(path[1:])
    own_keys = {key: key for key in node}  # which say more than their text does
    return {own_keys[key]: _picked(node[key], rest) for key, rest in sorted(inner.items())}
