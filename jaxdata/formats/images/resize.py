"""Cuts a box out of pixels and resizes it: with Pillow's BILINEAR filter, or to the nearest.

OpenCV has no such filter and Pillow's is several times slower than decoding can afford. The
arithmetic is in integers, so every CPU gives the same pixels.
"""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from jaxdata.indices import Array
from jaxdata.runtime.jit import inlined, kernel, uncounted

# Weights add up to 256, so that a weighted sum of bytes fits in 16 bits.
_WEIGHT_BITS = 8
_HALF = 1 << (_WEIGHT_BITS - 1)
_HALF_IN_EACH_CHANNEL = _HALF * 0x0001_0001_0001_0001


@kernel
def _taps(start: float, length: float, count: int, limit: int, antialias: bool) -> Any:
    """For each output along an axis, its first input and the weights of the inputs from there.

    There are 3 weights or an even number. They are 0 for inputs from `limit` on.
    """
    step = length / count
    radius = max(step, 1.0) if antialias else 1.0
    firsts = np.empty(count, np.int64)
    weights = np.zeros((count, 3 if 1 < radius <= 1.5 else 2 * int(np.ceil(radius))), np.uint16)
    sums = np.empty(weights.shape[1])
    for output in range(count):
        centre = start + (output + 0.5) * step - 0.5
        first = firsts[output] = min(max(int(np.floor(centre - radius)) + 1, 0), limit - 1)
        used = min(len(sums), limit - first)
        total = 0.0
        for tap in range(used):
            total += max(radius - abs(first + tap - centre), 1e-9)
            sums[tap] = total
        # Rounding the running sum, not each weight, keeps flat areas exactly flat.
        factor, given = (1 << _WEIGHT_BITS) / total, 0
        for tap in range(used):
            due = int(sums[tap] * factor + 0.5)
            weights[output, tap] = due - given
            given = due
    return firsts, weights


@uncounted
@kernel
def _blend_rows(rows: Array, first: int, weights: Array, start: int, line: Array) -> None:
    """Sets `line` to the weighted mean of the rows from `first` on, from value `start` on."""
    last = len(rows) - 1
    for tap in range(0, len(weights), 2):
        upper, lower = (
            rows[min(first + tap, last), start:],
            rows[min(first + tap + 1, last), start:],
        )
        a, b = weights[tap], np.uint16(weights[tap + 1] if tap + 1 < len(weights) else 0)
        keep = np.uint16(0xFFFF if tap else 0)
        half = np.uint16(0 if tap else _HALF)
        shift = np.uint16(_WEIGHT_BITS if tap + 2 >= len(weights) else 0) & 15
        for at in range(len(line)):
            line[at] = np.uint16((line[at] & keep) + half + a * upper[at] + b * lower[at]) >> shift


@uncounted
@kernel
def _blend_columns(source: Any, firsts: Array, weights: Array, sums: Array) -> None:
    """Sets `sums` to weighted sums of the pixels in `source`. A pixel is one 64-bit word."""
    one, two, three = np.uint64(1), np.uint64(2), np.uint64(3)
    half = np.uint64(_HALF_IN_EACH_CHANNEL)
    if weights.shape[1] == 2:
        for x in range(len(sums)):
            at = firsts[x]
            sums[x] = half + weights[x, 0] * source[at] + weights[x, 1] * source[at + one]
    elif weights.shape[1] == 3:
        for x in range(len(sums)):
            at = firsts[x]
            near = weights[x, 0] * source[at] + weights[x, 1] * source[at + one]
            sums[x] = half + near + weights[x, 2] * source[at + two]
    elif weights.shape[1] == 4:
        for x in range(len(sums)):
            at = firsts[x]
            near = weights[x, 0] * source[at] + weights[x, 1] * source[at + one]
            far = weights[x, 2] * source[at + two] + weights[x, 3] * source[at + three]
            sums[x] = half + near + far
    elif weights.shape[1] == 6:
        for x in range(len(sums)):
            at, total = firsts[x], half
            for tap in range(6):
                total += weights[x, tap] * source[at + np.uint64(tap)]
            sums[x] = total
    else:
        for x in range(len(sums)):
            at, total = firsts[x], half
            for tap in range(0, weights.shape[1], 2):
                total += weights[x, tap] * source[at] + weights[x, tap + 1] * source[at + one]
                at += two
            sums[x] = total


@uncounted
@kernel
def _blend(rows: Array, start: int, down: Any, across: Any, sums: Array, out_rows: Array) -> None:
    """Makes each row of the result, apart from `resize` so that no references are counted."""
    firsts, weights, line = down
    for y in range(len(out_rows)):
        _blend_rows(rows, firsts[y], weights[y], start, line)
        _blend_columns(*across)
        out_row = out_rows[y]
        for at in range(len(out_row)):
            out_row[at] = sums[at] >> _WEIGHT_BITS


@kernel
def _as_words(values: Array, count: int) -> Any:
    """RGB in 16-bit values as overlapping 64-bit words, so that one product weighs a pixel."""
    return as_strided(values[: len(values) // 4 * 4].view(np.uint64), (count,), (6,))


@kernel
def resize(
    pixels: Array,
    top: float,
    left: float,
    height: float,
    width: float,
    antialias: bool,
    out: Array,
    mirrored: bool = False,
) -> None:
    """Fills `out` from a box of `pixels`. The filter also sees pixels just outside the box."""
    out_height, out_width, _ = out.shape
    row_firsts, row_weights = _taps(top, height, out_height, pixels.shape[0], antialias)
    firsts, weights = _taps(left, width, out_width, pixels.shape[1], antialias)
    start, stop = firsts[0], firsts[-1] + weights.shape[1]
    if mirrored:
        firsts, weights = firsts[::-1].copy(), weights[::-1].copy()
    firsts, weights = (firsts - start).astype(np.uint64), weights.astype(np.uint64)

    line = np.zeros(3 * (stop - start) + 4, np.uint16)
    sums = np.empty(3 * out_width + 4, np.uint16)
    inside = line[: 3 * (min(stop, pixels.shape[1]) - start)]
    line_words, sum_words = _as_words(line, stop - start), _as_words(sums, out_width)
    rows, out_rows = pixels.reshape(len(pixels), -1), out.reshape(out_height, -1)
    down, across = (row_firsts, row_weights, inside), (line_words, firsts, weights, sum_words)
    _blend(rows, 3 * start, down, across, sums, out_rows)


@inlined
def _nearest(start: float, length: float, count: int, limit: int, output: int) -> int:
    """A box that was drawn on a reduced image may overhang by part of one of its pixels."""
    return min(max(int(start + (output + 0.5) * (length / count)), 0), limit - 1)


@kernel
def pick(pixels: Array, box: Any, place: Any, mirrored: bool, out: Array) -> None:
    """Fills a `place` in `out` from a `box` of `pixels`. Each has a pixel's bytes last."""
    top, left, height, width = box
    above, before, rows, columns = place
    size = pixels.shape[2]
    offsets = np.empty(columns * size, np.uint32)
    for x in range(columns):
        column = _nearest(left, width, columns, pixels.shape[1], columns - 1 - x if mirrored else x)
        for byte in range(size):
            offsets[x * size + byte] = column * size + byte
    lines, out_lines = pixels.reshape(len(pixels), -1), out.reshape(len(out), -1)
    for y in range(rows):
        line = lines[_nearest(top, height, rows, len(pixels), y)]
        out_line = out_lines[above + y, before * size :]
        for at in range(len(offsets)):
            out_line[at] = line[offsets[at]]
