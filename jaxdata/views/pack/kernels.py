"""The loops behind `pack`."""

import numpy as np

from jaxdata.indices import Array, Indices
from jaxdata.runtime.jit import kernel


@kernel
def best_fit(sizes: Indices, run_starts: Indices, length: int, rows: Indices) -> None:
    """Gives each piece a row, longest piece first, each to the fullest row that has room.

    Only pieces of one run share rows. Rows are numbered in the order of their first pieces.
    """
    longest_run = np.max(run_starts[1:] - run_starts[:-1])
    # The run's rows, by rising room.
    rooms = np.empty(longest_run, np.int64)
    names = np.empty(longest_run, np.int64)
    numbers = np.empty(longest_run, np.int64)
    total = 0
    for run in range(len(run_starts) - 1):
        start, stop = run_starts[run], run_starts[run + 1]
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
        for piece in range(start, stop):
            if numbers[rows[piece]] < 0:
                numbers[rows[piece]] = total
                total += 1
            rows[piece] = numbers[rows[piece]]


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
def number_segments(pieces: Indices, sizes: Indices, segment_ids: Array, positions: Array) -> None:
    """Numbers the `pieces[row]` pieces of each row from 1, and the places in each from 0."""
    piece = 0
    for row in range(len(pieces)):
        start = 0
        for segment in range(1, pieces[row] + 1):
            stop = start + sizes[piece]
            segment_ids[row, start:stop] = segment
            places = positions[row, start:stop]
            for place in range(len(places)):
                places[place] = place
            start = stop
            piece += 1
        segment_ids[row, start:] = 0
        positions[row, start:] = 0
