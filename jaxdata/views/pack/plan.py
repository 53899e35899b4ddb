"""Which examples share each packed row."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from jaxdata.indices import Indices, ranges, starts_of

# Each group wastes half a row on average, and a shorter group keeps reads closer together.
ROWS_A_GROUP = 512


class Plan(NamedTuple):
    """Rows of *pieces*. A piece is an example or, if that is overlong, a part of one.

    Attributes:
        row_starts: Each row's first piece, and then the number of pieces.
        examples: Each piece's example.
        skips: Where in its example each piece starts.
        sizes: How long each piece is.
    """

    row_starts: Indices
    examples: Indices
    skips: Indices
    sizes: Indices

    @classmethod
    def join(cls, plans: Sequence[Self], examples: Sequence[Indices]) -> Self:
        """The rows of all the plans, whose examples have other numbers now."""
        return cls(
            starts_of(np.concatenate([np.diff(plan.row_starts) for plan in plans])),
            np.concatenate(examples),
            np.concatenate([plan.skips for plan in plans]),
            np.concatenate([plan.sizes for plan in plans]),
        )


def make_plan(lengths: Indices, length: int) -> tuple[Plan, Indices]:
    """Packs examples of `lengths`, split where they exceed `length`.

    Rows are filled in groups. It also returns each group's first row, and then the row count.
    """
    from jaxdata.views.pack.kernels import best_fit

    parts = -(-lengths // length)
    examples = np.repeat(np.arange(len(lengths)), parts)
    if not len(examples):
        return Plan(np.zeros(1, np.int64), examples, examples, examples), np.zeros(1, np.int64)
    skips = ranges(np.zeros_like(parts), parts) * length
    sizes = np.minimum(lengths[examples] - skips, length)

    before = starts_of(sizes)
    groups = max(int(before[-1]) // (length * ROWS_A_GROUP), 1)
    group_starts = np.append(
        before.searchsorted(np.arange(groups) * (before[-1] // groups)), len(sizes)
    )
    rows = np.empty_like(sizes)
    best_fit(sizes, group_starts, length, rows)

    order = np.argsort(rows, kind="stable")
    plan = Plan(starts_of(np.bincount(rows)), examples[order], skips[order], sizes[order])
    return plan, plan.row_starts.searchsorted(group_starts)
