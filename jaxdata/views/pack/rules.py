"""Which parts of which examples make up each row, from the examples' lengths alone.

The examples' tokens lie end to end. *Borders* cut those into *groups* of about 512 rows, each of
which can be planned by itself.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from jaxdata.indices import Indices, ranges, runs_at, starts_of

Overlong: TypeAlias = Literal["error", "split", "truncate", "drop"]
Tail: TypeAlias = Literal["drop", "pad"]

# Each group wastes half a row on average, and a shorter group keeps reads closer together.
ROWS_A_GROUP = 512


class Cut(NamedTuple):
    """Rows of *segments*. A segment is an example, or a part of one.

    Attributes:
        row_starts: Each row's first segment, and then the number of segments.
        examples: Each segment's example.
        skips: Where in its example each segment starts.
        sizes: How long each segment is.
    """

    row_starts: Indices
    examples: Indices
    skips: Indices
    sizes: Indices


@dataclass(frozen=True)
class Rule(ABC):
    length: int

    @abstractmethod
    def key(self) -> list[str | int]: ...

    def kept(self, lengths: Indices) -> Indices:
        """How much of each example is used."""
        return lengths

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

    def key(self) -> list[str | int]:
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

        parts = -(-kept // self.length)
        examples = np.repeat(np.arange(len(kept)), parts)
        skips = ranges(np.zeros_like(parts), parts) * self.length
        sizes = np.minimum(kept[examples] - skips, self.length)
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


@dataclass(frozen=True)
class Windowing(Rule):
    """Each row has one token more than `length`, which is also the first of the next row."""

    tail: Tail

    def key(self) -> list[str | int]:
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
