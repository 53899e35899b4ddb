"""The base of views whose rows are segments of examples, laid end to end."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxdata.core.batches import Batch, column_name
from jaxdata.core.blame import BadRow
from jaxdata.core.blocks import Blocks
from jaxdata.core.one_pass import check_fixed
from jaxdata.core.pieces import Pieces
from jaxdata.core.request import Request
from jaxdata.core.source import Source
from jaxdata.core.view import Route, View
from jaxdata.indices import Array, Indices
from jaxdata.runtime import budget
from jaxdata.runtime.lazy import cached_property
from jaxdata.views.lengths import as_dict, sequence_lengths
from jaxdata.views.pack.plan import Plan, Segments
from jaxdata.views.pack.planning import Census, make_plan
from jaxdata.views.pack.rules import ROWS_A_GROUP, Rule
from jaxdata.views.pack.sequences import example_lengths, flatten, misplanned
from jaxdata.views.ragged import blank_of
from jaxdata.workers.base import Workers

_log = logging.getLogger("jaxdata")


class Planned(View):
    """Its rows are as `plan` says."""

    keeps_order = True
    # The name of the function that makes it.
    call: str
    plan: Plan
    census: Census
    # Lengths from anywhere but the format are checked against the examples as those are read.
    _lengths_are_sure: bool
    _has_warned = False

    def route(self, indices: Indices) -> list[Route]:
        return [_route(self.plan.segments(indices))]

    def rows_before(self, places: Indices) -> Indices:
        """A block of the child's goes with the first group that starts in it or after it."""
        return self.plan.group_rows[self.plan.group_examples.searchsorted(places)]

    @cached_property
    def _group_bytes(self) -> int:
        return self.child.pieces.blocks.nbytes * ROWS_A_GROUP // self.size

    @cached_property
    def pieces(self) -> Pieces:
        beneath = self.child.pieces
        if beneath.rows is not None:  # Each group has examples from all over.
            return Pieces.of(Blocks.even(self.size))
        # A group has the bytes of all its blocks, and not just of the one that it starts in.
        blocks = replace(beneath.blocks.renumbered(self.rows_before), nbytes=beneath.blocks.nbytes)
        return replace(beneath, blocks=blocks, span_bytes=self._group_bytes)

    @cached_property
    def lookahead(self) -> int:  # type: ignore[override]
        """The first rows of a group bring all of it, so a short lead is enough."""
        return -(-self.child.lookahead * self.size // (4 * max(self.child.size, self.size)))

    def _inner(self, request: Request, segments: Segments) -> Request:
        inner = request.inner(*_route(segments)[:2])
        inner.kept_by = self.call
        # A stream needs all of its group until it has done with it.
        fits = request.streams * self._group_bytes <= budget.limit() // 2
        inner.streaming = request.streaming and fits
        if request.streaming and not (fits or self._has_warned) and self.child.lookahead:
            self._warn_of_budget(request.streams)
        return inner

    def _warn_of_budget(self, streams: int) -> None:
        self._has_warned = True
        if self.child.pieces.blocks.nbytes > budget.limit():
            _log.warning(
                "%s: the shuffle has %d runs of rows open at once, which memory does not hold, so "
                "reading from a bucket will be slow. Raise JAXDATA_READ_CACHE_MIB from %d to %d.",
                *(self.call, streams, budget.limit() >> 20),
                (2 * streams * self._group_bytes >> 20) + 1,
            )

    def prefetch(self, request: Request) -> None:
        inner = self._inner(request, segments := self.plan.segments(request.indices))
        if self._lengths_are_sure and not inner.streaming:
            # Only a part of an overlong example will be read.
            is_whole = (segments.lengths == segments.sizes).reshape(len(inner), -1)
            inner = inner.take(np.flatnonzero(is_whole.all(axis=1)))
        if len(inner):
            self.child.prefetch(inner)

    def describe(self) -> str:
        return f"{self.call} of {self.child.describe()}"


class Joining(Planned):
    """Plans its rows now, with one length for all columns. `check` may refuse the examples.

    Attributes:
        blanks: For each column, an array of no values that has its dtype and its further axes.
    """

    def __init__(
        self,
        child: Source,
        rule: Rule,
        check: Callable[[Census], None],
        declared: ArrayLike | None = None,
        workers: Workers | None = None,
        shares_plan: bool = False,
    ) -> None:
        check_fixed(child, self.call)
        lengths, is_sure = example_lengths(child, declared, self.call, workers, shares_plan)
        self.length, self._lengths_are_sure = rule.length, is_sure
        is_own, planners = is_sure or declared is None, workers if is_sure else None
        self.plan, self.census = make_plan(
            child, lengths, rule, check, planners, is_own, shares_plan
        )
        super().__init__([child], self.plan.group_rows[-1])
        first = Request.direct(self.plan.group_examples[:1], self.call)
        batch = as_dict(child.get(first))
        sequence_lengths(child, first, batch)
        self.blanks = jax.tree.map(lambda column: blank_of(column[0]), batch)

    def row_key(self) -> Any:
        return [self.length, *self.plan.row_key()]

    def joined(self, outer: Request) -> tuple[Batch, Segments, Indices]:
        """Each column's values in these rows, end to end, their segments, and each row's fill."""
        request = self._inner(outer, segments := self.plan.segments(outer.indices))
        child, (counts, _, skips, sizes, planned) = self.child, segments
        fills = np.add.reduceat(sizes, np.cumsum(counts) - counts)
        flats = child.read_flat(request, skips, sizes) if self._lengths_are_sure else None
        if flats is not None:
            return as_dict(flats), segments, fills
        found = sequence_lengths(child, request, batch := as_dict(child.get(request)))
        for row in np.flatnonzero(found != planned)[:1]:
            raise child.error_at(request, row, misplanned(found[row], planned[row], self.call))

        def flat(path: Sequence[Any], column: Any, blank: Array) -> Array:
            try:
                return flatten(column, skips, sizes, planned, blank)
            except BadRow as bad:
                raise child.error_at(request, bad.row, bad.problem, column_name(path)) from None

        return jax.tree.map_with_path(flat, batch, self.blanks), segments, fills


def _route(segments: Segments) -> Route:
    return Route(segments.examples, np.repeat(np.arange(len(segments.counts)), segments.counts))
