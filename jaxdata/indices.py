"""Arithmetic on arrays of indices, and on runs of them that lie end to end."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Indices: TypeAlias = NDArray[np.int64]

# Orders, and so saved states, depend on it.
BLOCK_BYTES = 256 << 10


def block_rows(rows: int, nbytes: int) -> int:
    """How many of a file's rows make a block. Orders and storage must cut a file alike."""
    return max(-(-int(rows) * BLOCK_BYTES // max(int(nbytes), 1)), 1)


def starts_of(lengths: Sequence[int] | Indices) -> Indices:
    """Where each of consecutive runs starts, and then where the last one ends."""
    starts = np.zeros(len(lengths) + 1, np.int64)
    np.add.accumulate(lengths, dtype=np.int64, out=starts[1:])
    return starts


def runs_at(starts: Indices, indices: Indices) -> Indices:
    """The number of the run that holds each index."""
    return starts.searchsorted(indices, "right") - 1


def place_of(starts: Indices, index: int) -> tuple[int, int]:
    """The number of the run that holds an index, and how far into it that lies."""
    index = int(index)
    number = bisect_right(starts.data, index) - 1  # numpy's own search is slow to start
    return number, index - starts.item(number)


def ranges(starts: Indices, lengths: Indices) -> Indices:
    """`range(start, start + length)` for each pair, joined."""
    offsets = starts_of(lengths)
    joined: Indices = np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1])
    return joined


def stable_order(values: Indices) -> Indices:
    """The order that sorts values of which none is negative, and keeps equal ones as they are."""
    # numpy sorts integers of up to 16 bits in linear time.
    return values.astype(np.min_scalar_type(values.max())).argsort(kind="stable")


def group_rows(owners: Indices) -> Iterator[tuple[int, Indices]]:
    """Each distinct value of `owners`, none of which is negative, with the rows that have it."""
    rows = stable_order(owners)
    ordered = owners[rows]
    borders = [0, *(np.flatnonzero(ordered[1:] != ordered[:-1]) + 1).tolist(), len(rows)]
    for start, end in pairwise(borders):
        yield ordered.item(start), rows[start:end]
