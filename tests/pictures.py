"""Real photographs, and Pillow as the judge of what an image file holds."""

import functools
import io
import struct
import zlib

import numpy as np
from PIL import Image, ImageOps
from sklearn.datasets import load_sample_images


@functools.cache
def _photos():
    return [Image.fromarray(pixels) for pixels in load_sample_images().images]


def photo(height=75, width=101, number=0):
    return _photos()[number % 2].resize((width, height), Image.Resampling.BICUBIC)


def encode(image, format="JPEG", **options):
    stream = io.BytesIO()
    image.save(stream, format, **options)
    return stream.getvalue()


def opened(data):
    return ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB")


def difference(ours, theirs):
    assert ours.shape == np.shape(theirs)
    return np.abs(ours.astype(int) - np.asarray(theirs))


def exif(orientation, endian="<"):
    tags = Image.Exif()
    tags.endian = endian
    tags[0x010F], tags[0x0112] = "A camera", orientation
    return tags


def png_chunk(body):
    return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))


def png_file(width, height, bits, colour_type, lines):
    header, deflated = (
        struct.pack(">IIBB3x", width, height, bits, colour_type),
        zlib.compress(lines),
    )
    bodies = b"IHDR" + header, b"IDAT" + deflated[:9], b"IDAT" + deflated[9:], b"IEND"
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(png_chunk, bodies))


def tiff_file(values):
    """An uncompressed TIFF of any (height, width, bands) array, as Pillow cannot write most."""
    height, width, bands = values.shape
    tags = {256: width, 257: height, 258: 8 * values.itemsize, 259: 1, 262: 1 + (bands == 3)}
    tags |= {273: 134, 277: bands, 278: height, 279: values.nbytes}
    tags[339] = " uif".index(values.dtype.kind)
    entries = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    return b"II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4) + values.tobytes()
