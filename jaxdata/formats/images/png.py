"""Decodes plain PNGs. On a small one, Pillow's set-up holds the GIL for longer than this takes."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray
from zlib_ng import zlib_ng

from jaxdata.formats.images.headers import PngHeader, png_header
from jaxdata.indices import Array
from jaxdata.runtime.intrinsics import byte_at, put
from jaxdata.runtime.jit import inlined, kernel, uncounted
from jaxdata.runtime.turns import Turns

_SUB, _UP, _AVERAGE, _PAETH = range(1, 5)


def decode_plain_png(header: PngHeader) -> Array | None:
    """The values as they are stored, or None if the PNG is not plain or anything is wrong."""
    if not header.channels or (lines := _inflated(header)) is None:
        return None
    # Filters work on bytes, so each 16-bit channel counts as two.
    shape = 1, header.height, header.width, header.channels * header.bits // 8
    if _fill([lines], [0], pixels := np.empty(shape, np.uint8)):
        return None
    values: Array = pixels[0] if header.bits == 8 else pixels[0].view(">u2").astype(np.uint16)
    return values


def decode_plain_pngs(images: Sequence[bytes], out: NDArray[np.uint8], turns: Turns) -> list[int]:
    """Fills the rows of `out` whose images are sound, plain PNGs of its shape. Lists the others."""
    if out.dtype != np.uint8:
        return list(range(len(images)))
    found: dict[int, bytes] = {}
    wanted = (*out.shape[1:], 8, 1)  # of 8 bits, and upright
    with turns.over(len(images)):
        for row, image in enumerate(images):
            with suppress(ValueError):
                header = png_header(image)
                if header and header[:5] == wanted and (lines := _inflated(header)):
                    found[row] = lines
    failed = _fill(list(found.values()), list(found), out)
    return sorted([*failed, *(row for row in range(len(images)) if row not in found)])


def _inflated(header: PngHeader) -> bytes | None:
    height, width, channels, bits, _, deflated, _ = header
    size, inflater = height * (width * channels * bits // 8 + 1), zlib_ng.decompressobj()
    try:
        lines: bytes = inflater.decompress(deflated, size + 1)
    except zlib_ng.error:  # type: ignore[misc]
        return None
    return lines if inflater.eof and len(lines) == size else None


def _fill(lines: list[bytes], rows: list[int], out: NDArray[np.uint8]) -> list[int]:
    """Fills these rows of `out`, and lists those with a line that names no known filter."""
    places = np.array(rows, np.int64)
    joined = np.frombuffer(b"".join(lines), np.uint8)
    return rows and places[: _unfilter(joined, places, *out.shape[1:], out.reshape(-1))].tolist()


@inlined
def _paeth(left: Any, above: Any, corner: Any) -> Any:
    # Masks, since the choices are as good as random, and branches would be mispredicted.
    to_left, to_above = abs(above - corner), abs(left - corner)
    to_corner = abs(left + above - 2 * corner)
    nearer = above ^ (above ^ corner) & (to_corner - to_above) >> 63
    return left ^ (left ^ nearer) & (min(to_above, to_corner) - to_left) >> 63


@uncounted
@kernel
def _unfilter(lines: Array, rows: Array, height: int, width: int, channels: int, out: Array) -> int:
    """Adds each line's predictions back. Moves the rows that fail to the front, and counts them."""
    length, at, failures = width * channels, 0, 0
    for number in range(len(rows)):
        row, sound = rows[number], True
        for y in range(height):
            kind, start = byte_at(lines, at), (row * height + y) * length
            sound &= kind <= _PAETH
            for x in range(length):
                place = start + x
                left = byte_at(out, place - channels) if x >= channels else 0
                above = byte_at(out, place - length) if y else 0
                if kind == _PAETH:
                    corner = byte_at(out, place - length - channels) if y and x >= channels else 0
                    guess = _paeth(left, above, corner)
                elif kind == _AVERAGE:
                    guess = (left + above) >> 1
                else:
                    guess = left if kind == _SUB else above if kind == _UP else 0
                put(out, place, np.uint8(guess + byte_at(lines, at + 1 + x)))
            at += length + 1
        if not sound:
            rows[failures] = row
            failures += 1
    return failures
