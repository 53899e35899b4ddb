"""Which source each row of a mix comes from, by arithmetic alone.

The sources are the leaves of a Huffman tree over their weights. Each fork deals the rows that reach
it to its two sides as evenly as whole numbers allow. So any row is found without those before it,
and after any number of rows under one set of weights, each source is within two rows of its share.
"""

import heapq
import math
import sys
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from jaxdata.errors import whole_number
from jaxdata.indices import Indices, group_rows, runs_at

_Shares: TypeAlias = Sequence[float] | Mapping[str, float]
Weights: TypeAlias = _Shares | Mapping[int, _Shares]
# A source, the rows that it fills, and for each of them how many rows it has given before.
Group: TypeAlias = tuple[int, Indices, Indices]

# The product of two such numbers fits an int64.
_LARGEST_DENOMINATOR = 1 << 31


class _Fork(NamedTuple):
    """Sends `taken` of every `period` rows to the left. A leaf is the number of a source."""

    taken: int
    period: int
    left: "_Fork | int"
    right: "_Fork | int"

    def deal(self, positions: Any) -> tuple[Any, Any]:
        """How many rows have gone left before each position, and whether that one goes left."""
        periods = positions // self.period
        credit = (positions - periods * self.period) * self.taken + self.period // 2
        lefts = credit // self.period
        return periods * self.taken + lefts, credit + self.taken >= (lefts + 1) * self.period


class WeightSchedule:
    """Weights that may change at given rows. Each stretch of constant weights is a phase.

    Args:
        labels: Each source's number, or each one's name. Where it stands then changes nothing.
    """

    def __init__(self, weights: Weights, labels: Sequence[int] | Sequence[str]) -> None:
        is_schedule = isinstance(weights, Mapping) and not any(isinstance(k, str) for k in weights)
        phases: Any = weights if is_schedule else {0: weights}
        self.labels, sources = labels, len(labels)
        first_rows = sorted(whole_number("A row in a schedule of weights", row) for row in phases)
        if first_rows[:1] != [0]:
            raise ValueError(
                "A schedule of weights must start at row 0, as in {0: [1, 1], 5000: [1, 3]}. "
                f"This one has the rows {first_rows}."
            )
        self.sources = sources
        self.first_rows: list[int] = []
        self.trees: list[_Fork | int] = []
        self.drawn_before: list[Indices] = []
        self.largest_shares = np.zeros(sources)
        for row in first_rows:
            name = f"weights[{row}]" if phases is weights else "weights"
            shares = _shares(name, _listed(name, phases[row], labels), labels)
            self.largest_shares = np.maximum(self.largest_shares, np.array(shares, float))
            tree = _tree(shares, labels)
            if self.trees[-1:] != [tree]:
                self.drawn_before.append(self.drawn(row))
                self.first_rows.append(row)
                self.trees.append(tree)

    def drawn(self, rows: int) -> Indices:
        """How many of the first `rows` rows come from each source."""
        if not rows:
            return np.zeros(self.sources, np.int64)
        phase = len(self.until(rows)) - 1
        counts = self.drawn_before[phase].copy()
        for source, count in _counts(self.trees[phase], rows - self.first_rows[phase]):
            counts[source] += count
        return counts

    def until(self, rows: int) -> list[Any]:
        """The phases that begin among the first `rows` rows."""
        return [phase for phase in zip(self.first_rows, self.trees, strict=True) if phase[0] < rows]

    def described(self, rows: int) -> list[Any]:
        """The same, with the sources' labels."""

        def labelled(node: _Fork | int) -> Any:
            return (
                self.labels[node]
                if isinstance(node, int)
                else (*node[:2], *map(labelled, node[2:]))
            )

        return [(row, labelled(tree)) for row, tree in self.until(rows)]

    def position_of(self, source: int, count: int) -> int:
        """The row at which a source that has given `count` rows gives one more, or else -1."""
        if count < 0:
            return -1
        phase = bisect_right([drawn[source] for drawn in self.drawn_before], count) - 1
        offset = _ascend(self.trees[phase], source, count - int(self.drawn_before[phase][source]))
        return -1 if offset is None else min(self.first_rows[phase] + offset, sys.maxsize)

    def scattered(self, positions: Indices) -> Iterator[Group]:
        """Where the rows at any positions come from."""
        for phase, within in group_rows(runs_at(np.array(self.first_rows), positions)):
            offsets = positions[within] - self.first_rows[phase]
            for source, rows, earlier in _descend(self.trees[phase], within, offsets):
                yield source, rows, earlier + self.drawn_before[phase][source]

    def consecutive(self, start: int, stop: int) -> Iterator[Group]:
        """The same for a range of positions, in a fifth of the time."""
        for phase in range(bisect_right(self.first_rows, start) - 1, len(self.until(stop))):
            first, *after = self.first_rows[phase : phase + 2]
            low, high = max(start, first), min([stop, *after])
            within = np.arange(low - start, high - start)
            for source, rows, earlier in _descend_range(self.trees[phase], within, low - first):
                yield (
                    source,
                    rows,
                    np.arange(len(rows)) + earlier + self.drawn_before[phase][source],
                )


def _listed(name: str, weights: Any, labels: Sequence[Any]) -> Any:
    if not isinstance(labels[0], str):
        if isinstance(weights, Mapping):
            raise TypeError(f"{name} has names, so give the datasets as a dict by the same names.")
        return weights
    if not isinstance(weights, Mapping) or weights.keys() != {*labels}:
        raise ValueError(
            f"{name} must be a dict with a number for each of {list(labels)}, not {weights!r}. "
            "0 leaves a dataset out."
        )
    return [weights[label] for label in labels]


def _shares(name: str, weights: Any, labels: Sequence[Any]) -> list[Fraction]:
    sources = len(labels)
    try:
        numbers = [float(weight) for weight in weights]
    except (TypeError, ValueError):
        raise TypeError(f"{name} must be a list of numbers, not {weights!r}.") from None
    if len(numbers) != sources:
        raise ValueError(f"{name} has {len(numbers)} numbers for {sources} datasets: {numbers}.")
    for label, weight in zip(labels, numbers, strict=True):
        if not 0 <= weight < math.inf:
            raise ValueError(
                f"{name} gives dataset {label!r} the weight {weight:g}. "
                "A weight must be finite and not negative; 0 leaves a dataset out."
            )
    if not any(numbers):
        raise ValueError(f"{name} are all zero. At least one dataset needs a positive weight.")
    total = sum(map(Fraction, numbers))
    # Rounding makes 0.1 a tenth again, so that [0.1, 0.9] and [1, 9] are one mix.
    return [(Fraction(w) / total).limit_denominator(_LARGEST_DENOMINATOR) for w in numbers]


def _tree(shares: Sequence[Fraction], labels: Sequence[Any]) -> _Fork | int:
    heap: list[tuple[Fraction, Any, _Fork | int]]
    heap = sorted((share, labels[source], source) for source, share in enumerate(shares) if share)
    while len(heap) > 1:
        pair = heapq.heappop(heap), heapq.heappop(heap)
        (share, first, left), (other, _, right) = sorted(pair, key=lambda side: side[1])
        ratio = (share / (share + other)).limit_denominator(_LARGEST_DENOMINATOR)
        heapq.heappush(heap, (share + other, first, _Fork(*ratio.as_integer_ratio(), left, right)))
    return heap[0][2]


def _counts(node: _Fork | int, rows: int) -> Iterator[tuple[int, int]]:
    if isinstance(node, int):
        yield node, rows
    else:
        lefts, _ = node.deal(rows)
        yield from _counts(node.left, lefts)
        yield from _counts(node.right, rows - lefts)


def _ascend(node: _Fork | int, source: int, count: int) -> int | None:
    """Undoes `_descend` for one row of one source."""
    if isinstance(node, int):
        return count if node == source else None
    taken, period = node.taken, node.period
    if taken and (left := _ascend(node.left, source, count)) is not None:
        return (left * period + period - period // 2 - 1) // taken
    right = _ascend(node.right, source, count) if taken < period else None
    return None if right is None else (right * period + period // 2) // (period - taken)


def _descend(node: _Fork | int, rows: Indices, positions: Indices) -> Iterator[Group]:
    if not len(rows):
        return
    if isinstance(node, int):
        yield node, rows, positions
        return
    lefts, goes_left = node.deal(positions)
    left, right = goes_left.nonzero(), (~goes_left).nonzero()
    yield from _descend(node.left, rows[left], lefts[left])
    yield from _descend(node.right, rows[right], (positions - lefts)[right])


def _descend_range(
    node: _Fork | int, rows: Indices, start: int
) -> Iterator[tuple[int, Indices, int]]:
    """`_descend` for positions from `start` on. It solves `deal` for the rows of each side."""
    if not len(rows):
        return
    if isinstance(node, int):
        yield node, rows, start
        return
    taken, period = node.taken, node.period
    before, credit = divmod(start * taken + period // 2, period)
    left = np.arange(period - credit - 1, len(rows) * taken, period) // taken
    right = np.arange(credit, len(rows) * (period - taken), period) // (period - taken)
    yield from _descend_range(node.left, rows[left], before)
    yield from _descend_range(node.right, rows[right], start - before)
