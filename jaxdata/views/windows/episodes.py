"""Where episodes start: where a column changes, or with the rows that `unnest` took apart."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxdata.core.batches import Batch
from jaxdata.core.one_pass import one_pass
from jaxdata.core.request import Request
from jaxdata.core.source import Source, tree_of
from jaxdata.core.view import Route, Select, View
from jaxdata.indices import Indices, ranges, runs_at
from jaxdata.views.concat import Concat
from jaxdata.views.kept import Home
from jaxdata.views.subset import Subset
from jaxdata.views.substitute import Substituting
from jaxdata.views.unnest.source import Unnested

# A pass reads a few thousand rows at a time, which is too few of one small column.
_ROWS_AS_ONE = 256
_ROWS_CHECKED = 32


def borders_of(source: Source, within: str | None) -> Indices:
    """The first row of each episode, and then the number of rows."""
    if within is None:
        return _borders_of_steps(source)
    narrow = Select(source, [within])
    if _is_id_column(narrow):
        return _borders_of_steps(narrow)
    _check_column(narrow, within)
    home = Home.of(narrow, "episodes", [])
    if not (found := home and home.read()):
        found = {"borders": np.concatenate([[0], *_changes(narrow, within), [source.size]])}
        if home:
            home.write(found)
    return np.asarray(found["borders"], np.int64)


def _is_id_column(narrow: Source) -> bool:
    """Whether it needs no pass. In a concat, each part's ids start anew."""
    if isinstance(narrow, Select | Substituting | Concat):
        return all(_is_id_column(child) for child in narrow.children if child.size)
    return isinstance(narrow, Unnested) and not narrow.columns


def _borders_of_steps(source: Source) -> Indices:
    """Rows that did not come from `unnest` are one episode."""
    inner: list[Indices] = []
    if isinstance(source, Unnested):
        inner = [source.starts]
    elif isinstance(source, View) and any(isinstance(node, Unnested) for node in tree_of(source)):
        beneath = [_borders_of_steps(child) for child in source.children]
        if isinstance(source, Concat):
            inner = [each + start for each, start in zip(beneath, source.starts, strict=False)]
        elif isinstance(source, Subset):
            inner = [_picked(beneath[0], source.rows)]
        elif source.is_rowwise or isinstance(source, Substituting):
            inner = beneath
    return np.unique(np.concatenate([[0, source.size], *inner]))


def _picked(borders: Indices, rows: range | Indices) -> Indices:
    """The places at which some rows go on to another episode."""
    if isinstance(rows, range) and rows.step == 1:
        return (borders - rows.start).clip(0, len(rows))
    return np.flatnonzero(np.diff(runs_at(borders, np.asarray(rows)))) + 1


def _check_column(narrow: Source, within: str) -> None:
    first, *others = jax.tree.leaves(narrow.spec)
    held = ""
    if others or first.shape:
        held = "several columns" if others else f"{first.dtype}{list(first.shape)}"
    elif first.dtype == object and isinstance(_first_values(narrow, 0)[0], np.ndarray | list):
        held = "ragged"
    if held:
        raise TypeError(
            "within must name a column of one value a row, such as an episode's number, but "
            f"{within!r} is {held}."
        )
    if narrow.may_draw and _first_values(narrow, 0) != _first_values(narrow, 1):
        raise ValueError(
            f"within={within!r} names a column that changes from epoch to epoch, or holds NaN. "
            "Put the random step that makes it after windows."
        )


def _first_values(narrow: Source, epoch: int) -> list[Any]:
    rows = np.arange(min(narrow.size, _ROWS_CHECKED))
    return list(jax.tree.leaves(narrow.get(Request(rows, np.full_like(rows, epoch))))[0])


def _changes(narrow: Source, within: str) -> Iterator[Indices]:
    stretches, last = _Stretches(narrow), None
    for request, values in one_pass(stretches, f"Reading {within}"):
        start = request.indices.item(0) * stretches.length
        if start and values[0] != last:
            yield np.array([start])
        yield np.flatnonzero(values[1:] != values[:-1]) + (start + 1)
        last = values[-1]


class _Stretches(View):
    """For one pass: consecutive rows give a longer stretch of the child's one column, flat."""

    def __init__(self, child: Source) -> None:
        self.length = 1 if child.may_draw else _ROWS_AS_ONE
        super().__init__([child], -(-child.size // self.length))

    def key(self) -> tuple[Any, ...]:
        return ("stretches-1",)

    def route(self, indices: Indices) -> list[Route]:
        firsts = indices * self.length
        counts = np.minimum(self.child.size - firsts, self.length)
        return [Route(ranges(firsts, counts), np.arange(len(indices)).repeat(counts))]

    def rows_before(self, places: Indices) -> Indices:
        return -(-places // self.length)

    def read(self, request: Request) -> Batch:
        [(child, part)] = self.parts(request)
        if not child.may_draw:  # As for a cache, no row is asked for again, so none need be kept.
            part.streaming, part.kept_by = True, "cache"
        return jax.tree.leaves(child.get(part))[0]
