"""Decodes a camera's JPEG at 1/4 or 1/8 of its size.

At those scales libjpeg-turbo spends nearly all its time on coefficients that barely matter. This
takes the four lowest of each block, and steps over the others several at a time. Whatever is not
the usual layout is left to libjpeg-turbo. That choice never depends on which pixels are needed.
"""

import math
import struct
import threading
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxdata.formats.images import coarse_kernels as kernels
from jaxdata.formats.images.headers import RESTART_INTERVAL, JpegHeader

_HUFFMAN_TABLES = 0xFFC4
_QUANTIZATION_TABLES = 0xFFDB
_ADOBE = 0xFFEE
# A byte each: the horizontal and vertical sampling of the luma, and then of any chroma.
_SAMPLINGS = (b"\x11", b"\x11\x11\x11", b"\x21\x11\x11", b"\x12\x11\x11", b"\x22\x11\x11")

_buffers = threading.local()


class _Scan(NamedTuple):
    # For each component: the steps of its lowest coefficients, and its DC and AC Huffman tables.
    steps: list[bytes]
    codes: list[tuple[bytes, bytes]]
    across: int
    down: int
    restart_interval: int


def decode_coarsely(
    data: bytes, header: JpegHeader, reduction: int, window: tuple[int, int, int, int]
) -> NDArray[np.uint8] | None:
    """The RGB pixels of a JPEG of one scan, or None if anything in it is unusual.

    Only those in the `window`, which is (top, left, bottom, right) once reduced, are set.
    """
    try:
        scan = _scan(data, header)
    except (LookupError, ValueError, struct.error):
        return None
    columns, lines = -(-header.width // (8 * scan.across)), -(-header.height // (8 * scan.down))
    interval = scan.restart_interval or columns * lines
    starts = np.zeros(-(-columns * lines // interval), np.int64)
    stream = _reused("stream", len(data) + kernels.SLACK)
    length = kernels.unstuff(np.frombuffer(data, np.uint8), header.segments[-1][2], stream, starts)
    if length < 0:
        return None

    distinct = list(dict.fromkeys(scan.codes))
    tables = kernels.empty_tables(len(distinct))
    for number, (dc, ac) in enumerate(distinct):
        codes = np.frombuffer(dc, np.uint8), np.frombuffer(ac, np.uint8)
        if not kernels.fill_tables(*codes, *(table[number] for table in tables)):
            return None

    # For each block of a unit: its component, its tables, its place, and the unit's size there.
    blocks = [
        (0, 0, y, x, scan.down, scan.across) for y in range(scan.down) for x in range(scan.across)
    ]
    blocks += [(c, distinct.index(scan.codes[c]), 0, 0, 1, 1) for c in range(1, len(scan.codes))]
    top, left, bottom, right = window
    tall, wide = 8 * scan.down // reduction, 8 * scan.across // reduction
    units = top // tall, left // wide, -(-bottom // tall), -(-right // wide)
    planes = _reused("planes", 3, 2 * scan.down * units[2], 2 * scan.across * columns)
    planes[len(scan.codes) :] = 128  # gray has no chroma
    steps = np.array([list(row) for row in scan.steps], np.int64)
    layout = np.array(blocks, np.int64), steps, columns, units
    stream, scratch = stream[: length + kernels.SLACK], np.empty(9, np.int64)
    kernels.decode_scan(stream, starts, interval, *tables, *layout, planes, scratch)

    pixels = np.empty((bottom, -(-header.width // reduction), 3), np.uint8)
    kernels.to_rgb(planes, scan.down - 1, scan.across - 1, reduction == 8, top, pixels)
    return pixels


def _reused(name: str, *shape: int) -> NDArray[np.uint8]:
    """This thread's buffer of that name. Fresh megabytes cost a sixth of the decoding in faults."""
    size = math.prod(shape)
    if len(getattr(_buffers, name, ())) < size:
        setattr(_buffers, name, np.empty(size, np.uint8))
    buffer: NDArray[np.uint8] = getattr(_buffers, name)
    return buffer[:size].reshape(shape)


def _scan(data: bytes, header: JpegHeader) -> _Scan:
    """Reads the tables. Raises on a header that is damaged or not of the usual kind."""
    huffman, quantization, interval = {}, {}, 0
    for marker, start, end in header.segments:
        if marker == _HUFFMAN_TABLES:
            while start < end:
                size = 16 + sum(data[start + 1 : start + 17])
                huffman[data[start]] = _exactly(size, data[start + 1 : end][:size])
                start += 1 + size
        elif marker == _QUANTIZATION_TABLES:
            for at in range(start, end, 65):
                if data[at] > 3:
                    raise ValueError("16-bit steps")
                quantization[data[at]] = _exactly(64, data[at + 1 : end][:64])[: kernels.LOWEST]
        elif marker == RESTART_INTERVAL:
            [interval] = struct.unpack(">H", data[start:end])
        elif marker == _ADOBE and data[start + 11 : end] == b"\0":
            raise ValueError("stored as RGB")

    _, start, end = header.segments[-1]
    count = data[start]
    selectors = _exactly(2 * count, data[start + 1 : end].removesuffix(b"\0\x3f\0"))
    frame = data[header.height_offset + 5 : header.height_offset + 5 + 3 * count]
    names, sampling = frame[::3], frame[1::3]
    if sampling not in _SAMPLINGS or names != selectors[::2] or names == b"RGB":
        raise ValueError("unusual components")
    steps = [quantization[number] for number in frame[2::3]]
    codes = [(huffman[pair >> 4], huffman[0x10 | pair & 15]) for pair in selectors[1::2]]
    return _Scan(steps, codes, sampling[0] >> 4, sampling[0] & 15, interval)


def _exactly(size: int, content: bytes) -> bytes:
    if len(content) != size:
        raise ValueError("a segment of the wrong length")
    return content
