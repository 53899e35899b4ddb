"""What the codecs do not tell cheaply: a JPEG's layout, and the orientation in EXIF data."""

import struct
from typing import NamedTuple

_START_OF_IMAGE = b"\xff\xd8"
_SEQUENTIAL_FRAMES = (0xFFC0, 0xFFC1)
_PROGRESSIVE_FRAME = 0xFFC2
_START_OF_SCAN = 0xFFDA
_RESTART_INTERVAL = 0xFFDD
_WITHOUT_LENGTH = range(0xFFD0, 0xFFDA)
_APP1 = 0xFFE1
_EXIF = b"Exif\0\0"
_ORIENTATION_TAG = 0x0112


class JpegHeader(NamedTuple):
    """A JPEG's size as stored, and how it is laid out."""

    height: int
    width: int
    orientation: int
    # Where the height is written, if the rows come top to bottom in one unbroken scan.
    height_offset: int | None


def jpeg_header(data: bytes) -> JpegHeader | None:
    """The header of an ordinary gray or colour JPEG, or None for anything else."""
    if not data.startswith(_START_OF_IMAGE):
        return None
    at, frame_at, orientation, restarts = 2, None, None, False
    try:
        while True:
            marker, length = struct.unpack_from(">HH", data, at)
            if marker == _START_OF_SCAN:
                break
            if not 0xFFC0 <= marker < 0xFFFF or marker in _WITHOUT_LENGTH:
                return None
            if marker in _SEQUENTIAL_FRAMES or marker == _PROGRESSIVE_FRAME:
                frame_at = at
            elif marker == _RESTART_INTERVAL:
                restarts = True
            elif marker == _APP1 and orientation is None and data.startswith(_EXIF, at + 4):
                orientation = exif_orientation(data[at + 4 : at + 2 + length])
            at += 2 + length
        if frame_at is None:
            return None
        frame, bits, height, width, components = struct.unpack_from(">H2xBHHB", data, frame_at)
        [scan_components] = struct.unpack_from("B", data, at + 4)
    except struct.error:
        return None
    if bits != 8 or components not in (1, 3) or not height or not width:
        return None
    one_scan = frame in _SEQUENTIAL_FRAMES and scan_components == components and not restarts
    return JpegHeader(height, width, orientation or 1, frame_at + 5 if one_scan else None)


def exif_orientation(exif: bytes) -> int:
    """The orientation, from 1 to 8. As in viewers, missing or damaged data means upright."""
    tiff = exif.removeprefix(_EXIF)
    order = "<" if tiff.startswith(b"II") else ">"
    try:
        [directory] = struct.unpack_from(order + "I", tiff, 4)
        [entries] = struct.unpack_from(order + "H", tiff, directory)
        for at in range(directory + 2, directory + 2 + 12 * entries, 12):
            tag, value = struct.unpack_from(order + "H6xH", tiff, at)
            if tag == _ORIENTATION_TAG and 1 <= value <= 8:
                return int(value)
    except struct.error:
        pass
    return 1
