"""A decoded frame as upright RGB, cropped and resized. Importing this loads numba.

The colours are converted here, in integers. FFmpeg's converter would do the whole frame, and its
results differ from one kind of processor to another.
"""

import functools
import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxdata.formats.images.crops import Box, Crop
from jaxdata.formats.media import BadMedia
from jaxdata.indices import Array
from jaxdata.runtime.jit import inlined, kernel

_FORMAT = re.compile(r"(?:yuv[aj]?(?P<chroma>4[42][420])p|(?P<rgb>gbrp)|gray)(?:(?P<bits>\d+)le)?")
# How many times the chroma is halved, down and across.
_HALVINGS = {"420": (1, 1), "422": (0, 1), "440": (1, 0)}
# Red's and blue's shares of the luma, by FFmpeg's number for the matrix. All others are BT.601.
_SHARES = {1: (0.2126, 0.0722), 4: (0.3, 0.11), 7: (0.212, 0.087)}
_SHARES[9] = _SHARES[10] = (0.2627, 0.0593)
_FULL_RANGE = 2
_BITS = 16


class Painter:
    """Cuts the same box out of each frame of a clip."""

    def __init__(self, crop: Crop, draws: Sequence[float], mirrored: bool) -> None:
        self._crop, self._draws, self._mirrored = crop, draws, mirrored
        self._kind: tuple[Any, ...] = ()

    def paint(self, frame: Any, aspect: float, out: Array) -> None:
        """`aspect` is a stored pixel's width over its height."""
        kind = frame.height, frame.width, frame.format.name, frame.colorspace, frame.color_range
        if kind != self._kind:  # A stream may change them.
            self._kind, self._colours = kind, _colours(*kind[2:])
            self._plan(frame, aspect)
        dtype, *colours = self._colours
        planes = [
            np.ndarray((p.height, p.line_size // dtype.itemsize), dtype, p) for p in frame.planes
        ]
        # A grey picture has one plane, which stands in for the chroma with weights of 0.
        _convert(*(planes * 3)[:3], *colours, *self._corner, self._pixels)
        pixels = self._pixels.view()  # which becomes read-only
        if self._upright is None:
            self._crop.resize(pixels, self._box, out, self._mirrored)
        else:
            self._crop.resize(pixels, self._box, self._stored)
            out[...] = self._upright[:, ::-1] if self._mirrored else self._upright

    def _plan(self, frame: Any, aspect: float) -> None:
        """Draws the box on the picture as it is shown, and finds it in the stored one."""
        swaps, *flips = _orientation(frame)
        shown = (frame.height, max(round(frame.width * aspect), 1))
        # For each stored axis, the one that it is shown as.
        places = (1, 0) if swaps else (0, 1)
        box = self._crop.box(shown[places[0]], shown[places[1]], self._draws)
        shape, axes = [self._crop.shape[place] for place in places], []
        for axis, side in enumerate((frame.height, frame.width)):
            zoom = side / shown[axis]
            start, length = box[places[axis]] * zoom, box[2 + places[axis]] * zoom
            start = side - start - length if flips[axis] else start
            reach = length / shape[axis] + 2  # of the filter
            first = max(int(start - reach), 0) & ~1
            count = min(math.ceil(start + length + reach), side) - first
            axes.append((first, count, start - first, length))
        self._corner, counts, starts, lengths = zip(*axes, strict=True)
        self._pixels, self._box = np.empty((*counts, 3), np.uint8), Box(*starts, *lengths)
        self._stored, self._upright = np.empty((*shape, 3), np.uint8), None
        if swaps or any(flips):
            self._upright = np.flip(self._stored, tuple(np.flatnonzero(flips))).swapaxes(0, swaps)


def _orientation(frame: Any) -> tuple[int, bool, bool]:
    """Whether the stored axes change places, and whether each runs backwards."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return 0, False, False
    # A stored (x, y) is shown at (ax + cy, bx + dy).
    a, b, _, c, d = np.frombuffer(matrix, np.int32)[:5].tolist()
    return (1, c < 0, b < 0) if abs(b) > abs(a) else (0, d < 0, a < 0)


@functools.cache
def _colours(name: str, space: int, levels: int) -> tuple[np.dtype[Any], int, int, Array]:
    """The planes' dtype, the chroma's halvings, and for each of RGB three weights and an offset."""
    if not (found := _FORMAT.fullmatch(name)):
        raise BadMedia(f"The video's pixel format, {name}, is not supported.")
    bits = int(found["bits"] or 8)
    unit, top = 1 << (bits - 8), (1 << bits) - 1
    is_full = levels == _FULL_RANGE or "j" in name or not found["chroma"]
    red, blue = _SHARES.get(space, (0.299, 0.114))
    green = 1 - red - blue
    u, v = 2 * (1 - blue), 2 * (1 - red)
    weights = np.array([[1, 0, v], [1, -u * blue / green, -v * red / green], [1, u, 0]])
    weights *= 255 / (np.array([top] * 3) if is_full else np.array([219, 224, 224]) * unit)
    zeros = np.array([0 if is_full else 16, 128, 128]) * unit
    if found["rgb"]:
        weights, zeros = np.eye(3)[[2, 0, 1]] * 255 / top, 0 * zeros
    elif not found["chroma"]:
        weights[:, 1:] = 0
    whole = np.rint(weights * (1 << _BITS)).astype(np.int64)
    matrix = np.column_stack([whole, (1 << _BITS - 1) - whole @ zeros]).astype(np.int32)
    return np.dtype("u2" if bits > 8 else "u1"), *_HALVINGS.get(found["chroma"], (0, 0)), matrix


@kernel
def _convert(
    luma: Array, blue: Array, red: Array, down: int, across: int, matrix: Array,
    first_row: int, first_column: int, pixels: Array,
) -> None:  # fmt: skip
    """Fills `pixels` from the planes, starting at an even row and column."""
    count = pixels.shape[1]
    rows = pixels.reshape(len(pixels), -1)
    # What the chroma adds to each value of a row. Most rows share it with the one above.
    tints = np.empty((3, count + 1), np.int32)
    for y in range(len(rows)):
        if y == 0 or (first_row + y) & down == 0:
            row, start = (first_row + y) >> down, first_column >> across
            for channel in range(3):
                _tint(blue[row, start:], red[row, start:], matrix[channel], across, tints[channel])
        _add_luma(luma[first_row + y, first_column:], matrix, tints, rows[y])


@inlined
def _tint(blue: Array, red: Array, weights: Array, across: int, tints: Array) -> None:
    b, r, offset = weights[1], weights[2], weights[3]
    if across:
        for x in range(len(tints) // 2):
            tints[2 * x] = tints[2 * x + 1] = b * blue[x] + r * red[x] + offset
    else:
        for x in range(len(tints) - 1):
            tints[x] = b * blue[x] + r * red[x] + offset


@inlined
def _add_luma(luma: Array, matrix: Array, tints: Array, row: Array) -> None:
    r, g, b = matrix[0, 0], matrix[1, 0], matrix[2, 0]
    reds, greens, blues = tints[0], tints[1], tints[2]
    for x in range(len(row) // 3):
        row[3 * x] = _byte(r * luma[x] + reds[x])
        row[3 * x + 1] = _byte(g * luma[x] + greens[x])
        row[3 * x + 2] = _byte(b * luma[x] + blues[x])


@inlined
def _byte(value: int) -> int:
    """The casts keep the arithmetic in 32 bits, of which twice as many fit in a vector."""
    return min(max(np.int32(np.int32(value) >> _BITS), np.int32(0)), np.int32(255))  # type: ignore
