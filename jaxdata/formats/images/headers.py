"""What the codecs do not tell cheaply: a JPEG's or PNG's layout, and which way is up."""

import re
import struct
import zlib
from contextlib import suppress
from typing import NamedTuple

RESTART_INTERVAL = 0xFFDD
_START_OF_IMAGE = b"\xff\xd8"
_PROGRESSIVE_FRAME = 0xFFC2
_FRAMES = (0xFFC0, 0xFFC1, _PROGRESSIVE_FRAME)
_WITHOUT_LENGTH = range(0xFFD0, 0xFFDA)
_START_OF_SCAN = 0xFFDA
_APP1 = 0xFFE1
_EXIF = b"Exif\0\0"
_XMP = b"http://ns.adobe.com/xap/1.0/\0"
_ORIENTATION_TAG = 0x0112
_XMP_ORIENTATION = re.compile(rb'tiff:Orientation(?:="|>)([0-9])')
# Any padding, and then a segment's marker and length.
_SEGMENT = re.compile(rb"[^\xff]*\xff+([\xc0-\xcf\xda-\xfe])(..)", re.DOTALL)
# The application segments, but for JFIF's and Adobe's, which say how colours are stored.
_JPEG_METADATA = bytes([*range(0xE1, 0xEE), 0xEF])

_PNG_START = b"\x89PNG\r\n\x1a\n\0\0\0\x0dIHDR"
# By colour type. That of a palette is not among them.
_PNG_CHANNELS = {0: 1, 2: 3, 4: 2, 6: 4}
_PALETTE_TYPE = 3
# Colour types and bits.
_INDEXED = {(0, 1), *((_PALETTE_TYPE, bits) for bits in (1, 2, 4, 8))}
_TEXT_CHUNKS = (b"tEXt", b"zTXt", b"iTXt")
_PNG_HEX_EXIF, _PNG_XMP = b"Raw profile type exif", b"XML:com.adobe.xmp"
_MOST_TEXT_BYTES = 1 << 20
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
    segments, frames, exif, xmp = [], [], b"", b""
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
            elif marker == _APP1 and data.startswith(_EXIF, start):
                exif += data[start + len(_EXIF) : end]
            elif marker == _APP1 and data.startswith(_XMP, start):
                xmp = data[start:end]
        [(frame, frame_start)] = frames
        bits, height, width, components = struct.unpack_from(">BHHB", data, frame_start)
        one_scan = frame != _PROGRESSIVE_FRAME and data[start] == components
    except (struct.error, ValueError, IndexError):
        return None
    if bits != 8 or components not in (1, 3) or not height or not width:
        return None
    orientation = orientation_in(exif, xmp) if exif or xmp else 1
    return JpegHeader(height, width, orientation, one_scan, frame_start + 1, segments)


def bare_jpeg(data: bytes) -> tuple[bytes, int]:
    """A JPEG without the metadata on which Pillow may fail, and its orientation."""
    kept, at, exif, xmp = [_START_OF_IMAGE], 2, b"", b""
    while (found := _SEGMENT.match(data, at)) and found[1] != b"\xda":
        end = found.start(2) + max(int.from_bytes(found[2]), 2)
        content = data[found.end() : end]
        is_cut_jfif = found[1] == b"\xe0" and len(content) < 14
        if not (found[1] in _JPEG_METADATA or is_cut_jfif):
            kept.append(data[at:end])
        elif content.startswith(_EXIF):
            exif += content[len(_EXIF) :]
        elif content.startswith(_XMP):
            xmp = content
        at = end
    return b"".join([*kept, data[at:]]), orientation_in(exif, xmp)


class PngHeader(NamedTuple):
    """A PNG's size as stored, and its pixels as a zlib stream."""

    height: int
    width: int
    # 0 unless it is plain: of 8 or 16 bits, with no palette, interlacing or transparent colour.
    channels: int
    bits: int
    orientation: int
    deflated: bytes
    # The start and end of each chunk that does not shape the pixels.
    metadata: list[tuple[int, int]]
    # Whether it has no interlacing, and a pixel is an index into a palette or a lone bit.
    is_indexed: bool

    def bare(self, data: bytes) -> bytes:
        """The file without its metadata, on which Pillow may fail."""
        cuts = [0, *(place for span in self.metadata for place in span), len(data)]
        return b"".join(data[start:end] for start, end in zip(cuts[::2], cuts[1::2], strict=True))


def png_header(data: bytes) -> PngHeader | None:
    """The header of a PNG, or None for anything else.

    Raises a ValueError on any PNG whose pixels are damaged, since Pillow would not always notice.
    """
    if not data.startswith(_PNG_START) or len(data) < len(_PNG_START) + 13:
        return None
    from zlib_ng import zlib_ng

    width, height, bits, kind, methods = struct.unpack_from(">IIBB3s", data, len(_PNG_START))
    is_usual = bool(methods == b"\0\0\0" and height and width)
    is_plain = bits in (8, 16)
    pieces, metadata, texts = [], [], {}
    at, name, lacks_palette = 8, b"", kind == _PALETTE_TYPE
    while at + 8 <= len(data) and name != b"IEND":
        length, name = struct.unpack_from(">I4s", data, at)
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
        elif name == b"PLTE":
            lacks_palette &= bool(pieces)
        elif name == b"tRNS":
            is_plain = False
        elif name != b"IEND" and not name[:1].islower():
            is_usual = False
        elif name != b"IEND":
            metadata.append((start - 8, at))
            if name == b"eXIf":
                texts[b"exif"] = data[start : at - 4]
            elif name in _TEXT_CHUNKS:
                texts |= _png_text(name, data[start : at - 4])
    if lacks_palette:
        raise ValueError("The image cannot be decoded: it has no palette, so it is damaged.")
    orientation = orientation_in(texts.get(b"exif"), texts.get(_PNG_XMP)) if texts else 1
    channels = _PNG_CHANNELS.get(kind, 0) if is_usual and is_plain else 0
    is_indexed = is_usual and (kind, bits) in _INDEXED
    deflated = b"".join(pieces)
    return PngHeader(height, width, channels, bits, orientation, deflated, metadata, is_indexed)


def _png_text(chunk: bytes, content: bytes) -> dict[bytes, bytes]:
    """The EXIF or XMP in a text chunk, if it holds any that can be read."""
    keyword, _, text = content.partition(b"\0")
    if keyword in (b"exif", _PNG_HEX_EXIF, _PNG_XMP):
        with suppress(zlib.error, ValueError, IndexError):
            is_deflated = chunk == b"zTXt" or (chunk == b"iTXt" and text[0])
            text = text[2:].split(b"\0", 2)[2] if chunk == b"iTXt" else text[is_deflated:]
            if is_deflated:
                text = zlib.decompressobj().decompress(text, _MOST_TEXT_BYTES)
            if keyword == _PNG_HEX_EXIF:  # ImageMagick's, after three lines of its own
                return {b"exif": bytes.fromhex(text.split(b"\n", 3)[3].decode())}
            return {keyword: text}
    return {}


def orientation_in(exif: bytes | None, xmp: bytes | None) -> int:
    """The orientation, from 1 to 8. As in viewers, missing or damaged data means upright."""
    value = _exif_orientation(exif) if exif else None
    if value is None and xmp and (found := _XMP_ORIENTATION.search(xmp)):
        value = int(found[1])
    return value if value and value <= 8 else 1


def _exif_orientation(exif: bytes) -> int | None:
    tiff = exif.removeprefix(_EXIF).removeprefix(_EXIF)  # Some writers repeat it.
    order = "<" if tiff.startswith(b"II") else ">"
    with suppress(struct.error):
        [directory] = struct.unpack_from(order + "I", tiff, 4)
        [entries] = struct.unpack_from(order + "H", tiff, directory)
        for at in range(directory + 2, directory + 2 + 12 * entries, 12):
            # The value has 16 bits as a rule, but some writers give it 32.
            tag, first, second = struct.unpack_from(order + "H6xHH", tiff, at)
            if tag == _ORIENTATION_TAG:
                return int(first or second)
    return None
