"""Where a column changes from one row to the next."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxdata.core.batches import Batch
from jaxdata.core.one_pass import one_pass
from jaxdata.core.request import Request
from jaxdata.core.source import Source
from jaxdata.core.view import Route, Select, View
from jaxdata.indices import Indices, ranges
from jaxdata.views.concat import Concat
from jaxdata.views.kept import Home
from jaxdata.views.substitute import Substituting
from jaxdata.views.unnest.source import Unnested

# A pass reads a few thousand rows at a time, which is too few of one small column.
_ROWS_AS_ONE = 256
_ROWS_CHECKED = 32


def borders_of(source: Source, within: str) -> Indices:
    """The first row of each run of equal values, and then the number of rows."""
    narrow = Select(source, [within])
    if (known := _borders_of_ids(narrow)) is not None:
        return known
    _check_column(narrow, within)
    home = Home.of(narrow, "episodes", [])
    if not (found := home and home.read()):
        found = {"borders": np.concatenate([[0], *_changes(narrow, within), [source.size]])}
        if home:
            home.write(found)
    return np.asarray(found["borders"], np.int64)


def _borders_of_ids(narrow: Source) -> Indices | None:
    """Those of an `id_column`, which need no pass. In a concat, each part's ids start anew."""
    if isinstance(narrow, Select | Substituting):
        return _borders_of_ids(narrow.child)
    if isinstance(narrow, Unnested) and not narrow.columns:
        return np.unique(narrow.starts)
    if not isinstance(narrow, Concat):
        return None
    parts = []
    for child, start in zip(narrow.children, narrow.starts, strict=False):
        if child.size:
            if (borders := _borders_of_ids(child)) is None:
                return None
            parts.append(borders[:-1] + start)
    return np.concatenate([*parts, [narrow.size]])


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
