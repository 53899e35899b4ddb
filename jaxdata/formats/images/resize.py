"""Cuts a box out of pixels and resizes it: with Pillow's BILINEAR filter, or to the nearest.

OpenCV has no such filter and Pillow's is several times slower than decoding can afford. The
arithmetic is in integers, so every CPU gives the same pixels.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from jaxdata.indices import Array
from jaxdata.runtime.intrinsics import intrinsic
from jaxdata.runtime.jit import called, inlined, kernel, uncounted

# Weights add up to 256, so that a weighted sum of bytes fits in 16 bits.
_WEIGHT_BITS = 8
_HALF = 1 << (_WEIGHT_BITS - 1)
# The 16-bit values in a vector, which every CPU has: two RGB pixels, and two to spare.
_LANES = 8


@called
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
@called
def _blend_rows(rows: Array, first: int, weights: Array, start: int, line: Array) -> None:
    """Sets `line` to the weighted mean of the rows from `first` on, from value `start` on."""
    last = len(rows) - 1
    if 2 < len(weights) <= 4:  # The usual case takes one pass.
        p, q = rows[first, start:], rows[min(first + 1, last), start:]
        r, s = rows[min(first + 2, last), start:], rows[min(first + 3, last), start:]
        a, b, c = weights[0], weights[1], weights[2]
        d = np.uint16(weights[3] if len(weights) == 4 else 0)
        for at in range(len(line)):
            total = _HALF + a * p[at] + b * q[at] + c * r[at] + d * s[at]
            line[at] = np.uint16(total) >> _WEIGHT_BITS
        return
    for tap in range(0, len(weights), 2):
        upper, lower = (
            rows[min(first + tap, last), start:],
            rows[min(first + tap + 1, last), start:],
        )
        a, b = weights[tap], weights[tap + 1]
        keep = np.uint16(0xFFFF if tap else 0)
        half = np.uint16(0 if tap else _HALF)
        shift = np.uint16(_WEIGHT_BITS if tap + 2 >= len(weights) else 0) & 15
        for at in range(len(line)):
            line[at] = np.uint16((line[at] & keep) + half + a * upper[at] + b * lower[at]) >> shift


@intrinsic
def _weigh(typing: Any, line: Any, at: Any, weights: Any, pairs: Any, sums: Any, x: Any) -> Any:
    """Sets pixel `x` of `sums` to the weighted sum of some `pairs` of pixels from value `at` on."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        line, at, weights, pairs, sums, x = (
            context.make_array(kind)(context, builder, value).data
            if isinstance(kind, types.Array)
            else value
            for kind, value in zip(signature.args, args, strict=True)
        )
        vector = ir.VectorType(ir.IntType(16), _LANES)

        def place(values: Any, number: Any, stride: int, kind: Any = vector) -> Any:
            address = builder.gep(values, [builder.mul(number, number.type(stride))])
            return builder.bitcast(address, kind.as_pointer())

        def lanes(values: Any, first: int) -> Any:
            numbers = ir.VectorType(ir.IntType(32), 4)(list(range(first, first + 4)))
            return builder.shuffle_vector(values, values, numbers)

        total = cgutils.alloca_once_value(builder, vector(None))
        with cgutils.for_range(builder, pairs) as loop:
            pixels = place(builder.gep(line, [at]), loop.index, 6)
            factors = place(weights, builder.add(builder.mul(x, pairs), loop.index), _LANES)
            product = builder.mul(builder.load(pixels, align=2), builder.load(factors, align=2))
            builder.store(builder.add(builder.load(total), product), total)
        pixel = builder.add(lanes(both := builder.load(total), 0), lanes(both, 3))
        builder.store(pixel, place(sums, x, 3, pixel.type), align=2)

    return types.void(line, types.int64, weights, types.int64, sums, types.int64), generate


@uncounted
@inlined
def _weigh_all(line: Array, starts: Array, weights: Array, pairs: int, sums: Array) -> None:
    for x in range(len(starts)):
        _weigh(line, starts[x], weights, pairs, sums, x)


@uncounted
@called
def _blend_columns(line: Array, starts: Array, weights: Array, sums: Array) -> None:
    """Sets `sums` to weighted sums of the pixels in `line`. A constant count unrolls the loop."""
    pairs = weights.shape[1] // _LANES
    if pairs == 1:
        _weigh_all(line, starts, weights, 1, sums)
    elif pairs == 2:
        _weigh_all(line, starts, weights, 2, sums)
    elif pairs == 3:
        _weigh_all(line, starts, weights, 3, sums)
    else:
        _weigh_all(line, starts, weights, pairs, sums)


@uncounted
@called
def _blend(rows: Array, start: int, down: Any, across: Any, sums: Array, out_rows: Array) -> None:
    """Makes each row of the result, apart from `resize` so that no references are counted."""
    firsts, weights, line = down
    for y in range(len(out_rows)):
        _blend_rows(rows, firsts[y], weights[y], start, line)
        _blend_columns(*across)
        out_row = out_rows[y]
        for at in range(len(out_row)):
            out_row[at] = np.uint16(sums[at] + _HALF) >> _WEIGHT_BITS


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
    pairs = (weights.shape[1] + 1) // 2
    start, stop = firsts[0], firsts[-1] + 2 * pairs
    starts = np.empty(out_width, np.int64)
    vectors = np.zeros((out_width, pairs * _LANES), np.uint16)
    for x in range(out_width):
        column = out_width - 1 - x if mirrored else x
        starts[x] = 3 * (firsts[column] - start)
        for tap in range(weights.shape[1]):
            for channel in range(3):
                vectors[x, tap // 2 * _LANES + tap % 2 * 3 + channel] = weights[column, tap]

    line = np.zeros(3 * (stop - start) + _LANES, np.uint16)
    sums = np.empty(3 * out_width + _LANES, np.uint16)
    inside = line[: 3 * (min(stop, pixels.shape[1]) - start)]
    rows, out_rows = pixels.reshape(len(pixels), -1), out.reshape(out_height, -1)
    down, across = (row_firsts, row_weights, inside), (line, starts, vectors, sums)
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
