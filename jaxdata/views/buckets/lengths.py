"""The lengths of buckets: chosen to waste the least, or given, and which examples go where."""

from collections.abc import Callable, Iterator

import numpy as np

from jaxdata.indices import Array, Indices

_ROWS_AT_ONCE = 1 << 18
_MOST_BINS = 1 << 18
_MOST_CANDIDATES = 1024


def best_borders(lengths: Array, count: int) -> Indices:
    """Up to `count` rising lengths that need the least padding for examples of these lengths."""
    longest = max(int(lengths.max()), 1)
    width = -(-longest // _MOST_BINS)
    bins = -(-longest // width) + 1
    histogram = np.zeros(bins, np.int64)
    for rows in _runs(len(lengths)):
        histogram += np.bincount(-(-lengths[rows].astype(np.int64) // width), minlength=bins)
    histogram[:2] = 0, histogram[:2].sum()  # No array is padded to nothing.
    up_to, ends = histogram.cumsum(), np.flatnonzero(histogram)
    if len(ends) > _MOST_CANDIDATES:
        # Crowded lengths and far-flung ones both matter.
        shares = np.append(np.arange(_MOST_CANDIDATES) / _MOST_CANDIDATES, np.arange(count) / count)
        spaced = ends[ends.searchsorted(np.linspace(1, ends[-1], _MOST_CANDIDATES // 2))]
        ends = np.union1d(up_to.searchsorted(shares * len(lengths), "right"), spaced)
    return np.minimum(_cheapest(ends, up_to[ends], count) * width, longest)


def _cheapest(ends: Indices, up_to: Indices, count: int) -> Indices:
    """The choice among `ends`, the last one included, whose buckets have the fewest places."""
    before = np.append(0, up_to[:-1])
    # The places in a bucket that has the examples of ends i to j.
    places = np.where(np.tri(len(ends), dtype=bool).T, (up_to - before[:, None]) * ends, np.inf)
    least, firsts = places[0], []
    for _ in range(min(count, len(ends)) - 1):
        totals = np.append(0, least[:-1])[:, None] + places
        firsts.append(totals.argmin(axis=0))
        least = totals.min(axis=0)
    chosen = [len(ends) - 1]
    for first in reversed(firsts):
        if first[chosen[-1]]:
            chosen.append(first[chosen[-1]] - 1)
    return ends[chosen[::-1]]


def sorted_into(lengths: Array, borders: Array) -> Array:
    """Each example's first bucket that fits all its columns, or else the number of buckets.

    Both arrays have a line for each column.
    """
    found = np.zeros(lengths.shape[1], np.min_scalar_type(borders.shape[1]))
    for rows in _runs(len(found)):
        for own, rising in zip(lengths[:, rows], borders, strict=True):
            found[rows] = np.maximum(found[rows], _places(own, rising))
    return found


def _places(lengths: Array, rising: Indices) -> Array:
    if (longest := int(lengths.max())) > len(lengths):
        return rising.searchsorted(lengths)
    return rising.searchsorted(np.arange(longest + 1)).take(lengths)  # several times as quick


def longest_in(buckets: Array, lengths: Array, count: int) -> Indices:
    """For each column, the longest example of each bucket, or 1."""
    longest = np.ones((len(lengths), count), lengths.dtype)
    for rows in _runs(len(buckets)):
        for most, own in zip(longest, lengths[:, rows], strict=True):
            np.maximum.at(most, buckets[rows].astype(np.intp), own)
    return longest.astype(np.int64)


def counts_in(buckets_at: Callable[[Indices], Array], size: int, count: int) -> list[int]:
    """How many of `size` examples each of `count` buckets has."""
    runs = (np.arange(*rows.indices(size)) for rows in _runs(size))
    found = [np.bincount(buckets_at(indices), minlength=count) for indices in runs]
    return list(map(int, np.sum(found, axis=0)))


def _runs(size: int) -> Iterator[slice]:
    """numpy would widen all values to 64 bits at once."""
    return (slice(start, start + _ROWS_AT_ONCE) for start in range(0, size, _ROWS_AT_ONCE))
