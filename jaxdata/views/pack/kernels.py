"""The loops behind `pack`."""

import numpy as np

from jaxdata.indices import Array, Indices
from jaxdata.runtime.jit import kernel


@kernel
def best_fit(sizes: Indices, group_starts: Indices, length: int, rows: Indices) -> None:
    """Gives each segment a row, longest segment first, each to the fullest row that has room.

    Only segments of one group share rows. Rows are numbered in the order of their first segments.
    """
    largest_group = np.max(group_starts[1:] - group_starts[:-1])
    # The group's rows, by rising room.
    rooms = np.empty(largest_group, np.int64)
    names = np.empty(largest_group, np.int64)
    numbers = np.empty(largest_group, np.int64)
    total = 0
    for group in range(len(group_starts) - 1):
        start, stop = group_starts[group], group_starts[group + 1]
        count = 0
        for offset in np.argsort(-sizes[start:stop], kind="mergesort"):
            size = sizes[start + offset]
            place = np.searchsorted(rooms[:count], size)
            if place == count:
                rooms[count], names[count] = length, count
                count += 1
            room, name = rooms[place] - size, names[place]
            while place and rooms[place - 1] > room:
                rooms[place], names[place] = rooms[place - 1], names[place - 1]
                place -= 1
            rooms[place], names[place] = room, name
            rows[start + offset] = name
        numbers[:count] = -1
        for segment in range(start, stop):
            if numbers[rows[segment]] < 0:
                numbers[rows[segment]] = total
                total += 1
            rows[segment] = numbers[rows[segment]]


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
