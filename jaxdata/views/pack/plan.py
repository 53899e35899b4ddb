"""The segments of every row: all in memory, or for many examples worked out as they are read."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np

from jaxdata.core.request import Request
from jaxdata.core.row_cache import RowCache
from jaxdata.errors import DataError
from jaxdata.indices import Array, Indices, ranges, starts_of
from jaxdata.views.pack.rules import Cut, Rule

# Gives the lengths of the examples at some indices. Tracks have a column each.
Lengths: TypeAlias = Callable[[Indices], Indices]


class Segments(NamedTuple):
    """Those of some rows: how many each row has, and then as in `Cut`."""

    counts: Indices
    examples: Indices
    skips: Indices
    sizes: Indices
    # Of the whole examples.
    lengths: Indices


class Plan(ABC):
    """Says which segments each row has.

    Attributes:
        group_rows: Each group's first row, and then the row count.
        group_examples: The example of each group's first segment.
    """

    group_rows: Indices
    group_examples: Indices

    @abstractmethod
    def segments(self, indices: Indices) -> Segments: ...

    @abstractmethod
    def whole(self) -> "WholePlan": ...

    @abstractmethod
    def row_key(self) -> list[Any]: ...


class WholePlan(Plan):
    """`lengths` has that of each segment's example."""

    def __init__(self, cut: Cut, group_rows: Indices, lengths: Indices) -> None:
        self.cut, self.group_rows, self._lengths = cut, group_rows, lengths
        self.group_examples = cut.examples[cut.row_starts[group_rows[:-1]]]

    @classmethod
    def of(cls, rule: Rule, lengths: Indices) -> Self:
        kept = rule.kept(lengths)
        cut, group_rows = rule.cut(kept, rule.borders(int(rule.tokens(kept).sum())))
        return cls(cut, group_rows, lengths.take(cut.examples, 0))

    @classmethod
    def join(cls, plans: Sequence[Self], examples: Sequence[Indices]) -> Self:
        """The rows of all the plans, whose examples have other numbers now."""
        counts, _, skips, sizes, lengths = map(
            np.concatenate,
            zip(*((np.diff(p.cut[0]), *p.cut[1:], p._lengths) for p in plans), strict=True),
        )
        cut = Cut(starts_of(counts), np.concatenate(examples), skips, sizes)
        return cls(cut, starts_of(np.concatenate([np.diff(p.group_rows) for p in plans])), lengths)

    def segments(self, indices: Indices) -> Segments:
        starts = self.cut.row_starts[indices]
        counts = self.cut.row_starts[indices + 1] - starts
        chosen = ranges(starts, counts)
        return Segments(counts, *(each.take(chosen, 0) for each in (*self.cut[1:], self._lengths)))

    def whole(self) -> Self:
        return self

    def row_key(self) -> list[Any]:
        return [*self.cut]


class Outline(NamedTuple):
    """What lets a group be planned without those before it. Each has a last entry for the end.

    Attributes:
        rows, segments: Each group's first.
        examples: The example of its first segment.
        tokens: How many tokens lie before that example.
    """

    rows: Indices
    segments: Indices
    examples: Indices
    tokens: Indices


class LazyPlan(Plan):
    """Keeps the groups that are being read, within the memory budget."""

    def __init__(self, rule: Rule, lengths: Lengths, outline: Outline) -> None:
        self._rule, self._lengths, self._outline = rule, lengths, outline
        self.group_rows, self.group_examples = outline.rows, outline.examples[:-1]
        self._borders = rule.borders(int(outline.tokens[-1]))
        groups = np.arange(len(self.group_examples))
        self._rows = RowCache(outline.rows, groups, 16 * int(outline.rows[-1]))
        self._segments = RowCache(outline.segments, groups, 32 * int(outline.segments[-1]))

    def segments(self, indices: Indices) -> Segments:
        groups = self._rows.pieces_of(indices)
        planned = self._planned(
            np.union1d(self._rows.missing(groups), self._segments.missing(groups))
        )

        def load(table: int, first: int, stop: int) -> Iterator[tuple[int, list[Array]]]:
            for group in range(first, stop):
                yield group, (planned.get(group) or self._planned(np.array([group]))[group])[table]

        starts, counts = self._rows.take(Request.direct(indices), partial(load, 0))
        chosen = Request.direct(ranges(starts, counts))
        return Segments(counts, *self._segments.take(chosen, partial(load, 1)))

    def _planned(self, groups: Indices) -> dict[int, tuple[list[Array], list[Array]]]:
        """The columns of some groups' rows and segments. Their lengths are fetched together."""
        if not len(groups):
            return {}
        outline, planned = self._outline, {}
        firsts = outline.examples[groups]
        counts = np.minimum(outline.examples[groups + 1] + 1, outline.examples[-1]) - firsts
        each_groups = np.split(self._lengths(ranges(firsts, counts)), counts.cumsum()[:-1])
        for group, first, lengths in zip(groups.tolist(), firsts, each_groups, strict=True):
            borders = self._borders[group : group + 2] - outline.tokens[group]
            cut, _ = self._rule.cut(self._rule.kept(lengths), borders)
            found = len(cut.row_starts) - 1, len(cut.sizes)
            if found != tuple(each[group + 1] - each[group] for each in outline[:2]):
                raise DataError("The examples no longer have the lengths that were planned with.")
            rows = [cut.row_starts[:-1] + outline.segments[group], np.diff(cut.row_starts)]
            planned[group] = rows, [cut.examples + first, *cut[2:], lengths.take(cut.examples, 0)]
        return planned

    def whole(self) -> WholePlan:
        return WholePlan.of(self._rule, self._lengths(np.arange(self._outline.examples[-1])))

    def row_key(self) -> list[Any]:
        return [*self._outline]
