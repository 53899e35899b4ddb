"""What the codecs do not tell cheaply: a JPEG's or PNG's layout, and EXIF's orientation."""

import re
import struct
from typing import NamedTuple

RESTART_INTERVAL = 0xFFDD
_START_OF_IMAGE = b"\xff\xd8"
_PROGRESSIVE_FRAME = 0xFFC2
_FRAMES = (0xFFC0, 0xFFC1, _PROGRESSIVE_FRAME)
_WITHOUT_LENGTH = range(0xFFD0, 0xFFDA)
_START_OF_SCAN = 0xFFDA
_APP1 = 0xFFE1
_EXIF = b"Exif\0\0"
_ORIENTATION_TAG = 0x0112

_PNG_START = b"\x89PNG\r\n\x1a\n\0\0\0\x0dIHDR"
# The end of the header, for 8-bit gray, RGB and RGBA that is not interlaced.
_PNG_CHANNELS = {b"\x08\0\0\0\0": 1, b"\x08\x02\0\0\0": 3, b"\x08\x06\0\0\0": 4}
_IGNORED_CHUNKS = (b"pHYs", b"gAMA", b"sRGB", b"cHRM", b"iCCP", b"tIME", b"bKGD")
_IMAGE_START = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|BM....\0\0\0\0|P[1-6]\s+[\d#]|II\*\0|MM\0\*"
    rb"|\0\0\0\x0cjP  |....ftypavi",
    re.DOTALL,
)


def is_encoded_image(value: object) -> bool:
    return isinstance(value, bytes) and bool(_IMAGE_START.match(value))


class JpegHeader(NamedTuple):
    """A JPEG's size as stored, and how it is laid out."""

    height: int
    width: int
    orientation: int
    # Whether the rows come top to bottom in one scan.
    one_scan: bool
    # Where the height is written.
    height_offset: int
    # Each segment's marker, and the start and end of its content. The last starts the first scan.
    segments: list[tuple[int, int, int]]


def jpeg_header(data: bytes) -> JpegHeader | None:
    """The header of an ordinary gray or colour JPEG, or None for anything else."""
    if not data.startswith(_START_OF_IMAGE):
        return None
    segments, frames, orientation = [], [], None
    marker, start, end = 0, 0, 2
    try:
        while marker != _START_OF_SCAN:
            marker, length = struct.unpack_from(">HH", data, end)
            if not 0xFFC0 <= marker < 0xFFFF or marker in _WITHOUT_LENGTH:
                return None
            start, end = end + 4, end + 2 + length
            segments.append((marker, start, end))
            if marker in _FRAMES:
                frames.append((marker, start))
            elif marker == _APP1 and orientation is None and data.startswith(_EXIF, start):
                orientation = exif_orientation(data[start:end])
        [(frame, frame_start)] = frames
        bits, height, width, components = struct.unpack_from(">BHHB", data, frame_start)
        one_scan = frame != _PROGRESSIVE_FRAME and data[start] == components
    except (struct.error, ValueError, IndexError):
        return None
    if bits != 8 or components not in (1, 3) or not height or not width:
        return None
    return JpegHeader(height, width, orientation or 1, one_scan, frame_start + 1, segments)


class PngHeader(NamedTuple):
    """A PNG's size, and its pixels as a zlib stream."""

    height: int
    width: int
    channels: int
    deflated: bytes


def png_header(data: bytes) -> PngHeader | None:
    """The header of a PNG that holds 8-bit pixels and nothing that changes them, or None.

    Raises a ValueError on any PNG whose pixels are damaged, since Pillow would not always notice.
    """
    if not data.startswith(_PNG_START):
        return None
    from zlib_ng import zlib_ng

    pieces: list[bytes] = []
    at, is_plain = 8, data[24:29] in _PNG_CHANNELS
    while at + 8 <= len(data):
        length, name = struct.unpack_from(">I4s", data, at)
        if name == b"IEND":
            width, height = struct.unpack_from(">II", data, len(_PNG_START))
            if is_plain and height and width:
                return PngHeader(height, width, _PNG_CHANNELS[data[24:29]], b"".join(pieces))
            break
        start, at = at + 8, at + length + 12
        if name in (b"IHDR", b"IDAT"):
            content = data[start : at - 4]
            if zlib_ng.crc32(name + content).to_bytes(4) != data[at - 4 : at]:
                raise ValueError(
                    f"The image cannot be decoded: its {name.decode()} chunk does not match its "
                    "checksum, so it is damaged or cut short."
                )
            if name == b"IDAT":
                pieces.append(content)
        elif name not in _IGNORED_CHUNKS:
            is_plain = False
    return None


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
