"""Lets chats be joined whose messages differ in their keys, or come from a table and from code."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax

from jaxdata.core.batches import Batch, column_name
from jaxdata.core.lists import depth_of, has_lists, list_key, with_lists
from jaxdata.core.request import Request
from jaxdata.core.source import Source
from jaxdata.core.view import View
from jaxdata.runtime.lazy import cached_property
from jaxdata.views.maps import for_examples


def with_alike_lists(children: Sequence[Source]) -> Sequence[Source]:
    """The children, in which a ragged list of dicts is one column unless it is alike in all."""
    specs: list[Any] = [child.spec if child.size else {} for child in children]
    if not any(map(has_lists, specs)):
        return children
    nodes = [
        {column_name(path): node for path, node in jax.tree.leaves_with_path(spec, _is_list)}
        for spec in specs
    ]

    def differs(name: str, node: Any) -> bool:
        is_ragged = all(leaf.dtype == object for leaf in jax.tree.leaves(node))
        return _is_list(node) and is_ragged and any(o.get(name, node) != node for o in nodes)

    unlike = [[name for name, node in own.items() if differs(name, node)] for own in nodes]
    listed = [_Listed(c, names) if names else c for c, names in zip(children, unlike, strict=True)]
    return _with_alike_keys(listed)


def _with_alike_keys(children: Sequence[Source]) -> Sequence[Source]:
    """A joined batch has the keys of any one child, so all must say which columns hold lists."""
    marks = [dict(_marks(child.spec)) if child.size else {} for child in children]
    lists = {name for own in marks for name, holds_objects in own.items() if holds_objects}
    lacking = [[name for name in own if name in lists and not own[name]] for own in marks]
    return [_Marked(c, names) if names else c for c, names in zip(children, lacking, strict=True)]


def _marks(spec: Any) -> Iterator[tuple[str, bool]]:
    for path, _ in jax.tree.leaves_with_path(spec):
        if path and isinstance(path[-1], jax.tree_util.DictKey):
            yield column_name(path), getattr(path[-1].key, "holds_objects", False)


def _is_list(node: Any) -> bool:
    return depth_of(node) > 0


class _Listed(View):
    def __init__(self, child: Source, names: Sequence[str]) -> None:
        super().__init__([child])
        self.names = names

    def key(self) -> tuple[Any, ...]:
        return "listed-1", self.names

    def _replaced(self, tree: Any, change: Any) -> Any:
        def replace(path: Any, node: Any) -> Any:
            return change(node) if column_name(path) in self.names else node

        return jax.tree.map_with_path(replace, tree, is_leaf=_is_list)

    def combine(self, batches: list[Batch], request: Request) -> Batch:
        return self._replaced(batches[0], with_lists)

    @cached_property
    def spec(self) -> Any:
        return self._replaced(self.child.spec, lambda node: jax.tree.leaves(node)[0])

    def needed_columns(self, columns: Sequence[str]) -> Sequence[str]:
        return list(columns)


class _Marked(_Listed):
    def key(self) -> tuple[Any, ...]:
        return "marked-1", self.names

    def _rekeyed(self, node: Any, prefix: str = "") -> Any:
        if type(node) is not dict:
            return node
        rekeyed = {}
        for key, value in node.items():
            name = f"{prefix}{key}"
            marked = list_key(key, getattr(key, "depth", 0), True) if name in self.names else key
            rekeyed[marked] = self._rekeyed(value, f"{name}/")
        return rekeyed

    def combine(self, batches: list[Batch], request: Request) -> Batch:
        return self._rekeyed(batches[0])

    @property
    def uncollated(self) -> Source | None:
        return None if (twin := for_examples(self.child)) is self.child else twin

    def example(self, index: int) -> Any:
        return super().example(index) if self.uncollated is None else self.child.example(index)

    @cached_property
    def spec(self) -> Any:
        return self._rekeyed(self.child.spec)
