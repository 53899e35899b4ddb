"""The stream shuffle: a few hundred long reads side by side, each of which only goes forwards.

Each epoch lays the *pieces* (files, or runs of blocks) on a *tape* in a random order, and cuts that
into equally long *streams*. A stream reads the head of the piece in which it ends, then its whole
pieces, and last the tail of the piece in which it starts. So it begins at the start of a piece, and
the head that goes with its tail has been read by then. A *lane* takes turns among its streams, and
shuffles each *window* of what they give. Position p is at depth p // lanes in lane p % lanes.
"""

from functools import lru_cache, partial

import numpy as np

from jaxdata.hashing import derive, permutation
from jaxdata.indices import Indices, runs_at, starts_of
from jaxdata.order.orders import Order

_TAPES_KEPT = 2


class StreamOrder(Order):
    """`cuts` are the pieces' first places and then the size, and `rows` the index at each place."""

    streaming = True

    def __init__(
        self,
        cuts: Indices,
        rows: Indices | None,
        seed: int,
        buffer_size: int,
        lanes: int,
        streams: int,
    ) -> None:
        self._rows = rows
        self._lanes = np.uint64(lanes)
        self._window = np.uint64(-(-min(buffer_size, int(cuts[-1])) // lanes))
        self._tape_of = lru_cache(_TAPES_KEPT)(partial(_tape, cuts, seed, lanes, streams // lanes))

    def in_epoch(self, epoch: int, positions: Indices) -> Indices:
        from jaxdata.order.stream_kernels import places_at

        places = np.array(positions, np.int64)
        places_at(places, self._lanes, self._window, *self._tape_of(epoch), places)
        return places if self._rows is None else self._rows[places]


def _tape(
    cuts: Indices, seed: int, lanes: int, streams_a_lane: int, epoch: int
) -> tuple[np.uint64, Indices, Indices, Indices]:
    """A key for windows, the streams, and where pieces start on the tape and in the data."""
    laid = permutation(derive("stream pieces", seed, epoch), len(cuts) - 1)
    tape = starts_of(np.diff(cuts)[laid])
    lane_lengths = (cuts[-1] - np.arange(lanes) + lanes - 1) // lanes
    turns = lane_lengths[:, None] - np.arange(streams_a_lane) + streams_a_lane - 1
    borders = starts_of((turns // streams_a_lane).ravel())
    starts, ends = borders[:-1], borders[1:]
    whole = np.minimum(tape[tape.searchsorted(starts)], ends)
    head = np.maximum(tape[runs_at(tape, ends)], whole)
    columns = starts, whole, head, ends, runs_at(tape, starts), runs_at(tape, ends - 1)
    return np.uint64(derive("stream windows", seed, epoch)), np.stack(columns, 1), tape, cuts[laid]
