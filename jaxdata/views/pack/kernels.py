"""The loops behind `pack`."""

from itertools import pairwise

import numpy as np

from jaxdata.indices import Array, Indices
from jaxdata.runtime.jit import kernel, uncounted


def best_fit(sizes: Indices, group_starts: Indices, length: int, rows: Indices) -> None:
    """Gives each segment a row, longest segment first, each to the fullest row that has room.

    Only segments of one group share rows. Rows are numbered in the order of their first segments.
    """
    # Numba's own sort would take a second to compile. A narrow type gets numpy's radix sort.
    longest, total = sizes.max(initial=0), 0
    shortfalls = (longest - sizes).astype(np.min_scalar_type(longest))
    tables = np.empty((3, np.diff(group_starts).max()), np.int64)
    for start, stop in pairwise(group_starts.tolist()):
        order = shortfalls[start:stop].argsort(kind="stable")
        total = _fit_group(sizes[start:stop], order, length, total, *tables, rows[start:stop])


@uncounted
@kernel
def _fit_group(
    sizes: Indices,
    order: Indices,
    length: int,
    total: int,
    rooms: Indices,
    names: Indices,
    numbers: Indices,
    rows: Indices,
) -> int:
    """Numbers its rows from `total` on, and returns the new total. `rooms` is kept rising."""
    count = 0
    for segment in order:
        size, place, high = sizes[segment], 0, count
        while place < high:
            middle = (place + high) >> 1
            if rooms[middle] < size:
                place = middle + 1
            else:
                high = middle
        if place == count:
            rooms[count], names[count] = length, count
            count += 1
        room, name = rooms[place] - size, names[place]
        at, one = np.uint64(place), np.uint64(1)  # unsigned, so that no sign is checked
        while at and rooms[at - one] > room:
            rooms[at], names[at] = rooms[at - one], names[at - one]
            at -= one
        rooms[at], names[at] = room, name
        rows[segment] = name
    for name in range(count):
        numbers[name] = -1
    for segment in range(len(sizes)):
        if numbers[rows[segment]] < 0:
            numbers[rows[segment]] = total
            total += 1
        rows[segment] = numbers[rows[segment]]
    return total


@kernel
def lay_out(flat: Array, fills: Indices, pad: Array, out: Array) -> None:
    """Fills each row of `out` with the next `fills[row]` values of `flat`, and then with `pad`."""
    start = 0
    for row in range(len(fills)):
        values, target = flat[start : start + fills[row]], out[row]
        for place in range(len(values)):
            target[place] = values[place]
        target[len(values) :] = pad[0]
        start += fills[row]


@kernel
def number_segments(counts: Indices, sizes: Indices, segment_ids: Array, positions: Array) -> None:
    """Numbers the `counts[row]` segments of each row from 1, and the places in each from 0."""
    segment = 0
    for row in range(len(counts)):
        start = 0
        for number in range(1, counts[row] + 1):
            stop = start + sizes[segment]
            segment_ids[row, start:stop] = number
            places = positions[row, start:stop]
            for place in range(len(places)):
                places[place] = place
            start = stop
            segment += 1
        segment_ids[row, start:] = 0
        positions[row, start:] = 0
