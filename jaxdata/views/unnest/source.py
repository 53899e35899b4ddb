"""The view whose rows are steps."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxdata.core.batches import Batch, column_name
from jaxdata.core.lists import depth_of, has_lists, list_key
from jaxdata.core.one_pass import check_fixed
from jaxdata.core.pieces import Pieces
from jaxdata.core.request import Request
from jaxdata.core.selection import Selection, selected_names
from jaxdata.core.source import Source
from jaxdata.core.view import Route, Select, View
from jaxdata.indices import Indices, place_of, runs_at, starts_of
from jaxdata.runtime.lazy import cached_property
from jaxdata.views.lengths import columns_of, lengths_of
from jaxdata.views.subset import Subset
from jaxdata.views.substitute import Substituting, has_stand_ins
from jaxdata.views.unnest.deferred import DecodedSteps, Path, deferred
from jaxdata.views.unnest.store import StepColumn, StepStore

_keeps_store = ContextVar("keeps_store", default=False)


def unnested(source: Source, column: str, id_column: str | None) -> Source:
    if not (isinstance(column, str) and isinstance(id_column, str | None)):
        raise TypeError(
            'unnest takes names, as in unnest("steps", id_column="episode"), '
            f"not {column!r} and {id_column!r}."
        )
    if not source.size:
        return source
    if not isinstance(source.spec, Mapping):
        raise TypeError(
            'unnest needs examples that are dicts. Make some with jd.zip({"steps": ...}).'
        )
    if id_column in source.spec:
        raise ValueError(f"There is a column {id_column!r} already. Choose another id_column.")
    check_fixed(source, "unnest")
    [path] = Selection([column], source.spec).paths
    sequences = _sequences_in(source.spec, path)
    _check_not_padded(source.spec, sequences)
    episodes, decoders = deferred(source, list(sequences.values()))
    starts = starts_of(lengths_of(episodes, list(sequences), call="unnest").max(axis=0))
    if not starts[-1]:
        return Subset(source, range(0))

    first = int(runs_at(starts, starts[:1])[0])
    length = starts.item(first + 1)

    def described(at: tuple[Any, ...], leaf: Any) -> StepColumn:
        return StepColumn.like(name := column_name(at), leaf, name in sequences, length)

    sample = episodes.get(Request.direct([first], "unnest"))
    columns = _without_list(jax.tree.map_with_path(described, sample), path)
    steps: Source = Unnested(episodes, starts, columns, id_column)
    steps = DecodedSteps(steps, decoders) if decoders else steps
    # The stand-in for an episode has another length, so each step is replaced by itself.
    return Substituting(steps) if has_stand_ins(source) else steps


def _sequences_in(spec: Any, path: Path) -> dict[str, Path]:
    """The columns at `path` or below it, but for those of one number a row, as a length is."""
    found = {}
    for at, leaf in jax.tree.leaves_with_path(spec):
        keys = tuple(column_name([key]) for key in at)
        if keys[: len(path)] != path:
            continue
        if not all(isinstance(key, jax.tree_util.DictKey) for key in at):
            raise TypeError(
                f"Column {'/'.join(path)!r} holds Python lists or tuples of arrays or dicts, as "
                f"{column_name(at)!r} shows. Make it a dict of arrays, each with a row a step."
            )
        if leaf.shape or leaf.dtype == object:
            found[column_name(at)] = keys
    if not found:
        raise TypeError(
            f"Column {'/'.join(path)!r} holds single numbers, and unnest needs sequences. "
            f"The columns are {list(columns_of(spec))}."
        )
    return found


def _check_not_padded(spec: Any, sequences: Iterable[str]) -> None:
    columns = columns_of(spec)
    for name in sequences:
        length = columns.get(f"{name}_length")
        if columns[name].shape and length is not None and not length.shape:
            raise ValueError(
                f"Column {name!r} is padded, as '{name}_length' shows, and its padding would count "
                "as steps. Unnest it without max_len= or pad. To keep the padding, leave "
                f"'{name}_length' out with select."
            )


def _without_list(node: Any, path: Path) -> Any:
    """A table's keys say where examples have lists, and a step lies in one list fewer."""
    if type(node) is not dict:
        return node
    if depth := depth_of(node):
        depth = 0 if path else depth - 1
        return {list_key(str(key), depth): value for key, value in node.items()}
    inside = path[:1] or node
    return {k: _without_list(v, path[1:]) if k in inside else v for k, v in node.items()}


@contextmanager
def sharing_episodes() -> Iterator[None]:
    """Selections that are made in here are read side by side, so they keep one store."""
    token = _keeps_store.set(True)
    try:
        yield
    finally:
        _keeps_store.reset(token)


class Unnested(View):
    """The steps of the child's episodes.

    Args:
        starts: Each episode's first step, and then the number of steps.
        columns: A pytree like a row, without `id_column`.
    """

    keeps_order = True
    may_draw = False

    def __init__(
        self, child: Source, starts: Indices, columns: dict[str, Any], id_column: str | None
    ) -> None:
        super().__init__([child], starts[-1])
        self.starts, self.columns, self.id_column = starts, columns, id_column
        self.store = StepStore(child, starts, jax.tree.leaves(columns))

    def key(self) -> tuple[Any, ...]:
        columns = [(each.name, each.is_sequence) for each in jax.tree.leaves(self.columns)]
        return "unnest-1", columns, self.id_column, self.starts

    def row_key(self) -> Any:
        return self.starts

    def route(self, indices: Indices) -> list[Route]:
        return [Route(runs_at(self.starts, indices))]

    def rows_before(self, places: Indices) -> Indices:
        return self.starts[places]

    @cached_property
    def _flat(self) -> tuple[list[int], Any]:
        """The number of each column in the store, and their structure."""
        leaves, structure = jax.tree.flatten(self.columns)
        return list(map(self.store.columns.index, leaves)), structure

    def read(self, request: Request) -> Batch:
        numbers, structure = self._flat
        batch = structure.unflatten(self.store.take(request, numbers) if numbers else [])
        if self.id_column is not None:
            batch[self.id_column] = runs_at(self.starts, request.indices)
        return batch

    def example(self, index: int) -> Any:
        numbers, structure = self._flat
        if not (self._is_numeric and (step := self.store.step(index, numbers))):
            return super().example(index)
        example = structure.unflatten(step)
        if self.id_column is None:
            return example
        example[self.id_column] = np.int64(place_of(self.starts, index)[0])
        return dict(sorted(example.items())) if type(example) is dict else example

    @cached_property
    def _is_numeric(self) -> bool:
        """Whether a step is just a row of each column in the store."""
        are_objects = (c.is_kept_once or c.dtype.hasobject for c in jax.tree.leaves(self.columns))
        return not (any(are_objects) or has_lists(self.columns))

    def prefetch(self, request: Request) -> None:
        if self.columns:
            self.store.prefetch(request)

    @cached_property
    def lookahead(self) -> int:  # type: ignore[override]
        return -(-self.child.lookahead * self.size // self.child.size) if self.columns else 0

    @cached_property
    def spec(self) -> Any:
        spec = jax.tree.map(lambda c: jax.ShapeDtypeStruct(c.shape, c.dtype), self.columns)
        ids = jax.ShapeDtypeStruct((), np.int64)
        return spec if self.id_column is None else spec | {self.id_column: ids}

    @cached_property
    def pieces(self) -> Pieces:
        """Steps are cheap at random only while all are kept, even if their episodes are at hand."""
        beneath = self.pieces_beneath()
        kept = self.store.cache.nbytes
        blocks = replace(beneath.blocks, nbytes=max(beneath.blocks.nbytes, kept))
        span = max(beneath.span_bytes, kept // self.child.size)
        episode_bytes = blocks.nbytes // self.child.size
        return replace(beneath, blocks=blocks, span_bytes=span, episode_bytes=episode_bytes)

    def select_columns(self, columns: Sequence[str]) -> Source:
        twin, names = self.copied(), selected_names(self.columns, columns)
        twin.id_column = self.id_column if self.id_column in columns else None
        twin.columns = Selection(names, self.columns).pick(self.columns)
        if names and twin.columns != self.columns and not _keeps_store.get():
            return Unnested(Select(self.child, names), self.starts, twin.columns, twin.id_column)
        return twin

    def describe(self) -> str:
        return f"{self.child.describe()}.unnest"
