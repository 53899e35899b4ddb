"""What a TIFF's tags say, which explains the kinds that Pillow misreads or refuses."""

import io
from contextlib import suppress
from typing import Any

import numpy as np

from jaxdata.errors import import_extra

_WIDTH_TAG, _HEIGHT_TAG, _BITS_A_SAMPLE_TAG, _COMPRESSION_TAG = 256, 257, 258, 259
_ORIENTATION_TAG, _SAMPLES_A_PIXEL_TAG, _SAMPLE_FORMAT_TAG = 274, 277, 339
_SAMPLE_FORMATS = {1: "uint", 2: "int", 3: "float"}
# Those of the offsets and the lengths of a TIFF's strips, and of its tiles.
_PIECE_TAGS = ((273, 279), (324, 325))
# They point to further metadata, which Pillow would parse.
_METADATA_TAGS = (34665, 34853, 40965)


def load_upright(image: Any) -> int:
    """Loads a TIFF that Pillow has opened, which turns it. Returns the orientation that it had."""
    exif = image.getexif()
    for tag in _METADATA_TAGS:
        exif.pop(tag, None)
    orientation = exif.get(_ORIENTATION_TAG)
    image.load()
    return int(orientation) if orientation in range(2, 9) else 1


def bits_a_sample(tags: Any) -> int:
    return int(np.max(tags.get(_BITS_A_SAMPLE_TAG, 1)))


def tiff_dtype(tags: Any) -> str:
    kind = np.max(tags.get(_SAMPLE_FORMAT_TAG, 1))
    return f"{_SAMPLE_FORMATS.get(kind, 'uint')}{bits_a_sample(tags)}"


def scientific_tiff(data: bytes) -> str | None:
    """What a TIFF holds, if its kind is why Pillow refuses it, and all its pixels are there."""
    with suppress(Exception):  # Any other bytes fail in one of many ways.
        tags = import_extra("PIL.TiffImagePlugin", "images").ImageFileDirectory_v2(data[:8])
        (file := io.BytesIO(data)).seek(tags.next)
        tags.load(file)
        [(starts, sizes)] = [(tags[a], tags[b]) for a, b in _PIECE_TAGS if b in tags]
        bands, dtype = tags.get(_SAMPLES_A_PIXEL_TAG, 1), np.dtype(tiff_dtype(tags))
        raw_size = tags[_WIDTH_TAG] * tags[_HEIGHT_TAG] * bands * dtype.itemsize
        is_enough = tags.get(_COMPRESSION_TAG, 1) != 1 or sum(sizes) >= raw_size
        is_unread = bands > (1 if dtype.itemsize > 1 else 3) or dtype.itemsize > 4 or dtype == "f2"
        if is_unread and is_enough and np.add(starts, sizes).max() <= len(data):
            return f"{bands} x {dtype}"
    return None
