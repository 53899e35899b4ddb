"""Which parts of which examples make up each row, from the examples' lengths alone.

The examples' tokens lie end to end. *Borders* cut those into *groups* of about 512 rows, each of
which can be planned by itself.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import lru_cache, reduce
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from jaxdata.hashing import derive, scramble
from jaxdata.indices import Array, Indices, ranges, runs_at, starts_of

Overlong: TypeAlias = Literal["error", "split", "truncate", "drop"]
Tail: TypeAlias = Literal["drop", "pad"]

# Each group wastes half a row on average, and a shorter group keeps reads closer together.
ROWS_A_GROUP = 512
_NOISE_WORDS = 1 << 13


class Cut(NamedTuple):
    """Rows of *segments*. A segment is an example, or a part of one.

    Attributes:
        row_starts: Each row's first segment, and then the number of segments.
        examples: Each segment's example.
        skips: Where in its example each segment starts.
        sizes: How long each segment is. Rows of tracks have a column here for each track.
    """

    row_starts: Indices
    examples: Indices
    skips: Indices
    sizes: Indices


@dataclass(frozen=True)
class Rule(ABC):
    length: int

    @abstractmethod
    def key(self) -> list[Any]: ...

    def kept(self, lengths: Indices) -> Indices:
        """How much of each example is used."""
        return lengths

    def tokens(self, kept: Indices) -> Indices:
        """What each example counts for among the borders."""
        return kept

    def are_overlong(self, lengths: Indices) -> Array:
        return lengths > self.length

    @abstractmethod
    def borders(self, tokens: int) -> Indices:
        """The token at which each group starts, and then where the last one ends."""

    @abstractmethod
    def cut(self, kept: Indices, borders: Indices) -> tuple[Cut, Indices]:
        """The rows of some groups, and each group's first row and then the row count.

        The examples reach at least from the first border to the last, and tokens count from the
        first example's start.
        """


@dataclass(frozen=True)
class Packing(Rule):
    overlong: Overlong

    def key(self) -> list[Any]:
        return ["packing-1", self.length, self.overlong]

    def kept(self, lengths: Indices) -> Indices:
        if self.overlong == "split":
            return lengths
        return np.where(lengths > self.length, self.length * (self.overlong != "drop"), lengths)

    def borders(self, tokens: int) -> Indices:
        groups = max(tokens // (self.length * ROWS_A_GROUP), 1)
        return np.append(np.arange(groups) * (tokens // groups), tokens)

    def cut(self, kept: Indices, borders: Indices) -> tuple[Cut, Indices]:
        from jaxdata.views.pack.kernels import best_fit

        examples, skips, sizes = _split(kept, self.length)
        group_starts = starts_of(sizes).searchsorted(borders)
        first, stop = group_starts[[0, -1]]
        best_fit(
            sizes[first:stop],
            group_starts - first,
            self.length,
            rows := np.empty(stop - first, np.int64),
        )
        order = np.argsort(rows, kind="stable") + first
        cut = Cut(starts_of(np.bincount(rows)), examples[order], skips[order], sizes[order])
        return cut, cut.row_starts.searchsorted(group_starts - first)


def _split(kept: Indices, length: int) -> tuple[Indices, Indices, Indices]:
    """The examples, skips and sizes of the segments, none of which is empty or too long."""
    parts = -(-kept // length)
    examples = np.repeat(np.arange(len(kept)), parts)
    skips = ranges(np.zeros_like(parts), parts) * length
    return examples, skips, np.minimum(kept[examples] - skips, length)


@dataclass(frozen=True)
class TrackPacking(Rule):
    """A row has a *track* for each of `lengths`, and an example has a length in each track.

    Its tokens are shares of a row: an example counts for the most that it takes of any track, or
    of the row's segments. `length` is the longest track's.
    """

    lengths: tuple[int, ...]
    overlong: Overlong
    max_segments: int | None
    seed: int | None

    def key(self) -> list[Any]:
        return ["track_packing-1", self.lengths, self.overlong, self.max_segments, self.seed]

    @property
    def _most(self) -> int:
        return min(self.max_segments or sum(self.lengths), sum(self.lengths))

    @property
    def _row_tokens(self) -> int:
        """Where only `max_segments` binds, whole rows then lie between the borders."""
        return -(-self.length // self._most) * self._most

    def are_overlong(self, lengths: Indices) -> Array:
        # numpy is slow along a short last axis.
        return reduce(np.logical_or, map(np.greater, lengths.T, self.lengths))

    def kept(self, lengths: Indices) -> Indices:
        if self.overlong == "split" or not (overlong := self.are_overlong(lengths)).any():
            return lengths
        kept = lengths.copy()
        kept[overlong] = 0 if self.overlong == "drop" else lengths[overlong].clip(0, self.lengths)
        return kept

    def tokens(self, kept: Indices) -> Indices:
        if self.overlong == "split":  # which only one track can be
            parts, rests = np.divmod(kept, self.length)
            whole: Indices = parts[:, 0] * self._row_tokens
            return whole + self._shares(rests)
        return self._shares(kept)

    def _shares(self, sizes: Indices) -> Indices:
        tracks = zip(sizes.T, self.lengths, strict=True)
        shares = reduce(np.maximum, (each * self._row_tokens // length for each, length in tracks))
        counted: Indices = np.maximum(shares, np.sign(shares) * (self._row_tokens // self._most))
        return counted

    def borders(self, tokens: int) -> Indices:
        step = self._row_tokens * ROWS_A_GROUP
        return np.append(np.arange(max(tokens // step, 1)) * step, tokens)

    def cut(self, kept: Indices, borders: Indices) -> tuple[Cut, Indices]:
        from jaxdata.views.pack.fitting import fit

        if self.overlong == "split":
            examples, skips, sizes = _split(kept[:, 0], self.length)
            shares = self._shares(sizes := sizes[:, None])
        else:
            examples = np.flatnonzero(shares := self._shares(kept))
            skips, sizes, shares = np.zeros_like(examples), kept.take(examples, 0), shares[examples]
        group_starts = starts_of(shares).searchsorted(borders)
        first, stop = group_starts[[0, -1]]
        order, counts = np.empty((2, stop), np.int64)
        lengths = np.array(self.lengths)
        rows = fit(sizes, lengths, self._most, _noise(self.seed), group_starts, order, counts)
        order = order[first:]
        cut = Cut(starts_of(counts[:rows]), examples[order], skips[order], sizes.take(order, 0))
        return cut, cut.row_starts.searchsorted(group_starts - first)


@lru_cache(16)
def _noise(seed: int | None) -> Indices:
    if seed is None:
        return np.zeros(1, np.int64)
    return (scramble(derive("pack", seed), np.arange(_NOISE_WORDS)) >> 1).view(np.int64)


@dataclass(frozen=True)
class Windowing(Rule):
    """Each row has one token more than `length`, which is also the first of the next row."""

    tail: Tail

    def key(self) -> list[Any]:
        return ["windowing-1", self.length, self.tail]

    def rows(self, tokens: int) -> int:
        rows = (
            -(-(tokens - 1) // self.length) if self.tail == "pad" else (tokens - 1) // self.length
        )
        if rows < 1:
            needed = 2 if self.tail == "pad" else self.length + 1
            raise ValueError(
                f"A row of length={self.length} needs {needed} tokens, and the data holds {tokens}."
            )
        return rows

    def borders(self, tokens: int) -> Indices:
        rows = self.rows(tokens)
        return np.append(np.arange(0, end := rows * self.length, ROWS_A_GROUP * self.length), end)

    def cut(self, kept: Indices, borders: Indices) -> tuple[Cut, Indices]:
        filled = np.flatnonzero(kept)
        starts, firsts = starts_of(kept[filled]), np.arange(borders[0], borders[-1], self.length)
        ends = np.minimum(firsts + self.length + 1, starts[-1])
        counts = runs_at(starts, ends - 1) - (examples := runs_at(starts, firsts)) + 1
        examples = ranges(examples, counts)
        skips = np.maximum(firsts.repeat(counts) - starts[examples], 0)
        sizes = np.minimum(ends.repeat(counts), starts[examples + 1]) - starts[examples] - skips
        cut = Cut(starts_of(counts), filled[examples], skips, sizes)
        return cut, (borders - borders[0]) // self.length
