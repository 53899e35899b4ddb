"""Columns as sequences: how long they are, and their values end to end."""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jaxdata.core.batches import Batch
from jaxdata.core.request import Request
from jaxdata.core.source import Source
from jaxdata.core.view import View
from jaxdata.indices import Array, Indices
from jaxdata.views.lengths import compact, knows_lengths, measured, sequence_lengths
from jaxdata.views.pack.plan import Lengths
from jaxdata.views.ragged import end_to_end
from jaxdata.workers.base import Workers

_ROWS_A_READ = 4096


def example_lengths(
    source: Source,
    declared: ArrayLike | None,
    call: str,
    workers: Workers | None,
    shares: bool = False,
) -> tuple[Lengths, bool]:
    """What tells the examples' lengths, and whether it is the source itself."""
    knows = bool(source.size) and knows_lengths(source)
    if declared is None and knows:
        return partial(_stored_lengths, source), True
    if declared is None:
        found = measured(_Measured([source]), workers, call, shares) if source.size else np.zeros(0)
        return partial(listed_lengths, found), False
    given = np.asarray(declared)
    if given.shape != (source.size,) or given.dtype.kind not in "iu" or given.min(initial=0) < 0:
        raise ValueError(
            f"lengths must be {source.size:,} integers, one for each example and none negative. "
            f"It is {given.dtype}{list(given.shape)}."
        )
    known = _stored_lengths(source, np.arange(source.size)) if knows else given
    for wrong in np.flatnonzero(known != given)[:1]:
        raise ValueError(
            f"Example {wrong} is {known[wrong]} long, but lengths says {given[wrong]}. "
            "This dataset knows its lengths, so leave them out."
        )
    return partial(listed_lengths, compact(given)), knows


def listed_lengths(lengths: Array, indices: Indices) -> Indices:
    return lengths.take(indices, 0).astype(np.int64)


def _stored_lengths(source: Source, indices: Indices) -> Indices:
    if (known := source.lengths(indices)) is not None:
        return known
    # Columns of a cache differ in length somewhere, and reading them says where.
    runs = map(Request.direct, np.array_split(indices, -(-len(indices) // _ROWS_A_READ)))
    return np.concatenate([_Measured([source]).get(request) for request in runs])


class _Measured(View):
    def key(self) -> tuple[Any, ...]:
        return ("measured-1",)

    def combine(self, batches: list[Batch], request: Request) -> Batch:
        return sequence_lengths(self.child, request, batches[0])


def flatten(column: Array, skips: Indices, counts: Indices, lengths: Indices, like: Array) -> Array:
    """`row[skip : skip + count]` of each row, joined into an array with the dtype of `like`."""
    rows = column.tolist() if column.dtype == object else list(column)
    for row in np.flatnonzero(counts != lengths).tolist():
        rows[row] = rows[row][skips[row] : skips[row] + counts[row]]
    return end_to_end(rows, like)


def misplanned(found: int, planned: int, call: str) -> str:
    return (
        f"This example is {found} long, but it was packed as {planned} long. "
        f"Check lengths=, and that the functions before {call} always give the same result."
    )
