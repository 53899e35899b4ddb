"""Lets lists be joined that come from a table and from code, or whose dicts differ in keys."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxdata.core.batches import Batch, column_name, objects
from jaxdata.core.blame import BadRow
from jaxdata.core.lists import depth_of, has_lists, list_key, with_lists
from jaxdata.core.request import Request
from jaxdata.core.source import Source
from jaxdata.core.view import View
from jaxdata.indices import Array
from jaxdata.runtime.lazy import cached_property
from jaxdata.views.lengths import columns_of, dense, sequence_columns, with_names
from jaxdata.views.maps import for_examples
from jaxdata.views.ragged import blanks_of


def with_alike_lists(children: Sequence[Source]) -> Sequence[Source]:
    """The children, in which a ragged list of dicts is one column unless it is alike in all."""
    children = _with_alike_sequences(children)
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


def _with_alike_sequences(children: Sequence[Source]) -> Sequence[Source]:
    """A column that one child declares ragged is so where users' code makes it, with its dtype."""
    specs = [columns_of(child.spec) if child.size else {} for child in children]
    stacked = [
        [name for name, leaf in spec.items() if leaf.shape and leaf.dtype.kind in "biuf"]
        if child.may_draw
        else []
        for child, spec in zip(children, specs, strict=True)
    ]
    wanted, dtypes = set[str]().union(*stacked), dict[str, np.dtype[Any]]()
    for child, spec in zip(children, specs, strict=True):
        if any(spec[name].dtype == object for name in wanted & spec.keys() - dtypes.keys()):
            dtypes = _ragged_dtypes(child) | dtypes
    changes = [{name: dtypes[name] for name in names if name in dtypes} for names in stacked]
    return [_Ragged(c, own) if own else c for c, own in zip(children, changes, strict=True)]


def _ragged_dtypes(source: Source) -> dict[str, np.dtype[Any]]:
    """The dtype of the values in each column that is declared ragged."""
    named = with_names(source)
    spec = columns_of(named.spec)
    names = [name for name in sequence_columns(named) if spec[name].dtype == object]
    dtypes = {name: blank.dtype for name, blank in blanks_of(named, names).items()}
    if named is not source:  # A bare array goes by another name.
        return {column_name(()): dtype for dtype in dtypes.values()}
    return dtypes | {name: np.dtype(object) for name, is_text in _marks(source.spec) if is_text}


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


class _OnlyInBatches(_Listed):
    """Changes how examples are collated, and not the examples."""

    @property
    def uncollated(self) -> Source | None:
        return None if (twin := for_examples(self.child)) is self.child else twin

    def example(self, index: int) -> Any:
        return super().example(index) if self.uncollated is None else self.child.example(index)


class _Ragged(_OnlyInBatches):
    def __init__(self, child: Source, dtypes: Mapping[str, np.dtype[Any]]) -> None:
        super().__init__(child, sorted(dtypes))
        self.dtypes = dtypes
        self.get(Request.direct(np.zeros(1, np.int64)))  # to refuse another kind of number now

    def key(self) -> tuple[Any, ...]:
        return "ragged-1", [(name, self.dtypes[name].name) for name in self.names]

    def combine(self, batches: list[Batch], request: Request) -> Batch:
        def ragged(path: Any, column: Array) -> Array:
            if (dtype := self.dtypes.get(name := column_name(path))) is None:
                return column
            return objects(_as_row(row, values, dtype, name) for row, values in enumerate(column))

        return jax.tree.map_with_path(ragged, batches[0])

    @cached_property
    def spec(self) -> Any:
        def ragged(path: Any, leaf: Any) -> Any:
            return jax.ShapeDtypeStruct((), object) if column_name(path) in self.dtypes else leaf

        return jax.tree.map_with_path(ragged, self.child.spec)


def _as_row(row: int, values: Any, dtype: np.dtype[Any], name: str) -> Array:
    """Floats may be rounded, as Python has only float64. Other numbers must stay as they are."""
    given = np.array(values, object) if dtype.hasobject and type(values) is list else dense(values)
    kinds = "O" if dtype.hasobject else "biuf" if dtype.kind == "f" else "biu"
    if given.ndim and (given.dtype.kind in kinds or not given.size):
        cast: Array = given.astype(dtype)
        if dtype.kind in "fO" or np.array_equal(cast, given):
            return cast
    problem = (
        f"It holds {given.tolist()!r:.80}, where another dataset has lists of "
        f"{'text' if dtype.hasobject else dtype}. Make them agree with select or map."
    )
    raise BadRow(row, problem, name)


class _Marked(_OnlyInBatches):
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

    @cached_property
    def spec(self) -> Any:
        return self._rekeyed(self.child.spec)
