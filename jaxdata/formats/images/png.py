"""Decodes plain PNGs and masks. Pillow's set-up holds the GIL for longer than a small one takes."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray
from zlib_ng import zlib_ng

from jaxdata.formats.images.headers import PngHeader, png_header
from jaxdata.indices import Array
from jaxdata.runtime.intrinsics import byte_at, copy, put, word_at
from jaxdata.runtime.jit import inlined, kernel, uncounted
from jaxdata.runtime.turns import Turns

_NONE, _SUB, _UP, _AVERAGE, _PAETH = range(5)
_WORD, _EACH_BYTE = 8, 0x0101_0101_0101_0101


def decode_plain_png(header: PngHeader) -> Array | None:
    """The values as they are stored, or None if the PNG is of another kind or anything is wrong."""
    if not (header.channels or header.is_indexed) or (lines := _inflated(header)) is None:
        return None
    # Filters work on bytes, so each 16-bit channel counts as two, and narrow pixels share one.
    step = max(header.channels * header.bits // 8, 1)
    shape = 1, header.height, _line_bytes(header) // step, step
    if _fill([lines], [0], pixels := np.empty(shape, np.uint8)):
        return None
    if header.bits < 8:
        return _unpacked(pixels[0], header.bits)[:, : header.width]
    values: Array = pixels[0] if header.bits == 8 else pixels[0].view(">u2").astype(np.uint16)
    return values


def _unpacked(packed: Array, bits: int) -> Array:
    """A byte for each value of 1, 2 or 4 bits."""
    shifts = np.arange(8 - bits, -1, -bits, dtype=np.uint8)
    table = np.arange(256, dtype=np.uint8)[:, None] >> shifts & (1 << bits) - 1
    values: Array = table.view(f"u{len(shifts)}").take(packed).view(np.uint8)
    return values.reshape(len(packed), -1, 1)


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


def _line_bytes(header: PngHeader) -> int:
    return -(-header.width * max(header.channels, 1) * header.bits // 8)


def _inflated(header: PngHeader) -> bytes | None:
    size, inflater = header.height * (_line_bytes(header) + 1), zlib_ng.decompressobj()
    try:
        lines: bytes = inflater.decompress(header.deflated, size + 1)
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
@inlined
def _add_guesses(
    kind: int, line: Array, out: Array, start: int, step: int, has_above: bool
) -> None:
    """Writes a line from `start` on, each of whose bytes was predicted from its neighbours."""
    length, x = len(line), 0
    while x < length:
        place = start + x
        # Masks are mostly flat, and there a whole word repeats what is above it or before it.
        if _WORD <= x <= length - _WORD and not word_at(line, x):
            before = word_at(out, place - _WORD)
            if kind == _PAETH and has_above and before == word_at(out, place - _WORD - length):
                put(out, place, word_at(out, place - length))
                x += _WORD
                continue
            if kind == _SUB and before == (before & np.uint64(255)) * np.uint64(_EACH_BYTE):
                put(out, place, before)
                x += _WORD
                continue
        for at in range(x, min(x + _WORD, length)):
            place = start + at
            guess = left = byte_at(out, place - step) if at >= step else 0
            above = byte_at(out, place - length) if has_above else 0
            if kind == _PAETH:
                corner = byte_at(out, place - length - step) if has_above and at >= step else 0
                guess = _paeth(left, above, corner)
            elif kind == _AVERAGE:
                guess = (left + above) >> 1
            put(out, place, np.uint8(guess + byte_at(line, at)))
        x += _WORD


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
            line = lines[at + 1 : at + 1 + length]
            if kind == _NONE or (kind == _UP and not y):
                copy(out, start, line, 0, length)
            elif kind == _UP:
                above, here = out[start - length : start], out[start : start + length]
                for x in range(length):
                    here[x] = above[x] + line[x]
            else:
                _add_guesses(kind, line, out, start, channels, y > 0)
            at += length + 1
        if not sound:
            rows[failures] = row
            failures += 1
    return failures
