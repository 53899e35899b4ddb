"""Decodes a plain PNG. On a small one, Pillow's set-up holds the GIL for longer than this takes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from zlib_ng import zlib_ng

from jaxdata.compiled.jit import inlined, kernel, uncounted
from jaxdata.formats.images.headers import PngHeader


def decode_plain_png(header: PngHeader) -> NDArray[np.uint8] | None:
    """The pixels as they are stored, or None if anything is wrong with them."""
    height, width, channels, deflated = header
    size, inflater = height * (width * channels + 1), zlib_ng.decompressobj()
    try:
        lines = inflater.decompress(deflated, size + 1)
    except zlib_ng.error:  # type: ignore[misc]
        return None
    pixels = np.empty((height, width, channels), np.uint8)
    return pixels if inflater.eof and len(lines) == size and _unfilter(lines, pixels) else None


@inlined
def _paeth(left: Any, above: Any, corner: Any) -> Any:
    to_left, to_above = abs(above - corner), abs(left - corner)
    to_corner = abs(left + above - 2 * corner)
    nearer = above if to_above <= to_corner else corner
    return left if to_left <= min(to_above, to_corner) else nearer


@uncounted
@kernel
def _unfilter(lines: bytes, out: Any) -> bool:
    """Adds each line's predictions back. Returns whether every line names a known filter."""
    left: Any
    corner: Any
    height, width, channels = out.shape
    for y in range(height):
        start = y * (width * channels + 1)
        kind = lines[start]
        if kind > 4:
            return False
        for channel in range(channels):
            left = corner = 0
            for x in range(width):
                above = np.int64(out[y - 1, x, channel]) if y else 0
                if kind == 4:
                    left = _paeth(left, above, corner)
                elif kind == 3:
                    left = (left + above) >> 1
                elif kind != 1:
                    left = above if kind else 0
                left = (left + lines[np.uint64(start + 1 + x * channels + channel)]) & 255
                out[y, x, channel], corner = left, above
    return True
