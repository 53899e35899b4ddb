"""The arithmetic of the stream shuffle, which saved states depend on."""

from typing import Any

import numpy as np

from jaxdata.indices import Array
from jaxdata.runtime.jit import inlined, kernel, uncounted

# The columns of the table of streams. Its head lies from HEAD to END, and its tail before WHOLE.
START, WHOLE, HEAD, END, FIRST_PIECE, LAST_PIECE = range(6)
_GOLDEN, _MIXER = np.uint64(0x9E3779B97F4A7C15), np.uint64(0xBF58476D1CE4E5B9)
_ONE, _ROUND_BITS, _HALF = np.uint64(1), np.uint64(16), np.uint64(32)


@uncounted
@inlined
def _shuffled(place: Any, length: Any, bits: Any, key: Any) -> Any:
    """A bijection of `range(length)`, where `length` has at most `bits` bits."""
    key = (key ^ key >> _HALF) * _MIXER
    key = (key ^ key >> _HALF) * _GOLDEN
    mask, shift = (_ONE << bits) - _ONE, (bits + _ONE) >> _ONE
    while True:
        word = key
        for _ in range(4):
            place = (place * (_MIXER + (word >> _HALF << _ONE)) + (word >> _ROUND_BITS)) & mask
            place ^= place >> shift
            word = word >> _ROUND_BITS | word << (_HALF + _ROUND_BITS)
        if place < length:
            return place


@uncounted
@kernel
def places_at(
    positions: Array,
    lanes: Any,
    window: Any,
    key: Any,
    streams: Array,
    tape: Array,
    firsts: Array,
    out: Array,
) -> None:
    """Fills `out`. Piece i lies on the tape from `tape[i]` on, and in the data from `firsts[i]`."""
    size, streams_a_lane = np.uint64(tape[-1]), np.uint64(len(streams)) // lanes
    shortest, longer = size // lanes, size % lanes
    window_bits = np.uint64(0)
    while _ONE << window_bits < window:
        window_bits += _ONE
    for row in range(len(positions)):
        depth = np.uint64(positions[row]) // lanes
        lane = np.uint64(positions[row]) - depth * lanes
        start = depth // window * window
        length, bits = min(window, shortest + np.uint64(lane < longer) - start), window_bits
        while _ONE << bits >= length + length:
            bits -= _ONE
        depth = start + _shuffled(
            depth - start, length, bits, key + (start * lanes + lane) * _GOLDEN
        )
        turn = depth if streams_a_lane == _ONE else depth // streams_a_lane
        stream = lane * streams_a_lane + depth - turn * streams_a_lane
        at = streams[stream, HEAD] + np.int64(turn)
        if at >= streams[stream, END]:
            at += streams[stream, WHOLE] - streams[stream, END]
            if at >= streams[stream, HEAD]:
                at += streams[stream, START] - streams[stream, HEAD]
        low, high = streams[stream, FIRST_PIECE], streams[stream, LAST_PIECE]
        while low < high:
            middle = (low + high + 1) >> 1
            low, high = (middle, high) if tape[middle] <= at else (low, middle - 1)
        out[row] = firsts[low] + at - tape[low]
