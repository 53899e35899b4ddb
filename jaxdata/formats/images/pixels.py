"""Decodes one image: ordinary JPEGs and PNGs by fast paths, and everything else with Pillow."""

import functools
import io
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from jaxdata.errors import import_extra
from jaxdata.formats.images.headers import (
    RESTART_INTERVAL,
    JpegHeader,
    PngHeader,
    exif_orientation,
    jpeg_header,
    png_header,
)

Pixels: TypeAlias = NDArray[np.uint8]
# Top, left, bottom and right.
Window: TypeAlias = tuple[int, int, int, int]

MOST_PIXELS = 1 << 27
# A block of 64 samples takes at least a bit, and no sampling halves the count of blocks.
_MOST_JPEG_PIXELS_A_BYTE = 1024
# Pillow knows more, among them some that run an outside program.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "PPM", "TIFF", "JPEG2000", "AVIF")
_PILLOW_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_JPEG_COLORSPACES = {1: "GRAY", 3: "RGB", 4: "RGBA"}
# A row's colours are interpolated from no further below it than this.
_CHROMA_REACH = 4
# What each EXIF orientation needs, in this order.
_TRANSPOSED, _MIRRORED, _UPSIDE_DOWN = (5, 6, 7, 8), (2, 3, 6, 7), (3, 4, 7, 8)

_codec = functools.cache(functools.partial(import_extra, extra="images"))


def decode_rgb(encoded: Any) -> Pixels:
    """The upright RGB pixels of an encoded image. Raises a ValueError that says what is wrong."""
    return open_image(encoded).decode()


def decode_into(encoded: Any, out: Pixels) -> None:
    """Fills `out`, of shape (height, width, channels), with gray, RGB or RGBA pixels.

    Raises a ValueError that says what is wrong, also when the image has another size.
    """
    height, width, channels = out.shape
    image = open_image(encoded)
    if (image.height, image.width) != (height, width):
        raise ValueError(
            f"The image is {image.height} high and {image.width} wide, not {height} and {width}. "
            "Keep images of varying size as bytes, and pass the dataset to jd.decode_images."
        )
    out[...] = image.decode(channels)


def open_image(encoded: Any) -> "EncodedImage":
    """Reads the header of an image held in a bytes-like object."""
    data = bytes(encoded)
    if jpeg := jpeg_header(data):
        return _Jpeg(data, jpeg)
    if png := png_header(data):
        return _Png(data, png)
    return _PillowImage(data)


class EncodedImage(ABC):
    """An image whose header has been read. `height` and `width` are its upright size."""

    def __init__(self, height: int, width: int, orientation: int) -> None:
        if height * width > MOST_PIXELS:
            raise ValueError(
                f"The image claims {height} x {width} pixels, and the limit is {MOST_PIXELS:,}."
            )
        self.height, self.width = (width, height) if orientation in _TRANSPOSED else (height, width)
        self.orientation = orientation

    def decode(self, channels: int = 3, reduction: int = 1, window: Window | None = None) -> Pixels:
        """The upright pixels, contiguous and perhaps read-only.

        Args:
            channels: 1 for gray, 3 for RGB or 4 for RGBA.
            reduction: 1, 2, 4 or 8. Each side is divided by it, and rounded up.
            window: The part of the result that must be right. Rows below it may be missing.
        """
        height, width = self.shape(reduction)
        top, left, bottom, right = window or (0, 0, height, width)
        top, left, bottom, right = max(top, 0), max(left, 0), min(bottom, height), min(right, width)
        if self.orientation == 1:
            return self._stored(channels, reduction, (top, left, bottom, right))
        if self.orientation in _UPSIDE_DOWN:
            top, bottom = height - bottom, height - top
        if self.orientation in _MIRRORED:
            left, right = width - right, width - left
        if self.orientation in _TRANSPOSED:
            top, left, bottom, right = left, top, right, bottom
        stored = self._stored(channels, reduction, (top, left, bottom, right))
        pixels = np.empty((height, width, channels), np.uint8)
        part = np.s_[top:bottom, left:right]
        # numpy moves whole pixels several times faster than it moves their channels.
        self._as_stored(pixels.view(f"V{channels}"))[part] = stored.view(f"V{channels}")[part]
        return pixels

    def _as_stored(self, upright: Any) -> Any:
        """A view of an upright image, turned as the file has it."""
        view = upright[::-1] if self.orientation in _UPSIDE_DOWN else upright
        view = view[:, ::-1] if self.orientation in _MIRRORED else view
        return view.swapaxes(0, 1) if self.orientation in _TRANSPOSED else view

    def shape(self, reduction: int) -> tuple[int, int]:
        """The upright height and width once reduced."""
        return -(-self.height // reduction), -(-self.width // reduction)

    def corner(self, reduction: int) -> tuple[float, float]:
        """Where the top left corner is once reduced. Mirroring puts the part pixel there."""
        top = -self.height % reduction if self.orientation in _UPSIDE_DOWN else 0
        left = -self.width % reduction if self.orientation in _MIRRORED else 0
        return top / reduction, left / reduction

    @abstractmethod
    def _stored(self, channels: int, reduction: int, window: Window) -> Pixels: ...


class _Jpeg(EncodedImage):
    def __init__(self, data: bytes, header: JpegHeader) -> None:
        super().__init__(header.height, header.width, header.orientation)
        # Decoders make up the rows that are missing, which takes seconds at the largest sizes.
        if header.height * header.width > _MOST_JPEG_PIXELS_A_BYTE * len(data):
            raise ValueError(
                f"The image is damaged: its {len(data):,} bytes are too few for "
                f"{header.height} x {header.width} pixels."
            )
        self.data = data
        self.header = header

    def _stored(self, channels: int, reduction: int, window: Window) -> Pixels:
        if reduction >= 4 and channels == 3 and self.header.one_scan:
            from jaxdata.formats.images.coarse import decode_coarsely

            if (pixels := decode_coarsely(self.data, self.header, reduction, window)) is not None:
                return pixels
        height, width, _, one_scan, height_offset, segments = self.header
        unbroken = one_scan and all(marker != RESTART_INTERVAL for marker, _, _ in segments)
        data: bytes | bytearray = self.data
        if unbroken and (needed := (window[2] + _CHROMA_REACH) * reduction) < height:
            # Told that the image is shorter, the decoder spares the rest of the entropy decoding.
            data, height = bytearray(data), needed
            data[height_offset : height_offset + 2] = height.to_bytes(2, "big")
        pixels = np.empty((-(-height // reduction), -(-width // reduction), channels), np.uint8)
        try:
            decoded = _codec("simplejpeg").decode_jpeg(
                data,
                _JPEG_COLORSPACES[channels],
                min_height=len(pixels),
                min_width=pixels.shape[1],
                buffer=pixels,
            )
            if decoded.shape == pixels.shape:
                return pixels
        except ValueError as error:
            # Bytes left over are noticed only once every row is written.
            if unbroken and str(error).endswith("bytes before marker 0xd9"):
                return pixels
        # Many real files have harmless flaws. Pillow tells those from the ones that lose pixels.
        return _PillowImage(self.data)._stored(channels, reduction, window)


class _Png(EncodedImage):
    def __init__(self, data: bytes, header: PngHeader) -> None:
        super().__init__(header.height, header.width, 1)
        self.data = data
        self.header = header

    def _stored(self, channels: int, reduction: int, window: Window) -> Pixels:
        from jaxdata.formats.images.png import decode_plain_png

        stored = self.header.channels
        plain = reduction == 1 and (stored == channels or (stored, channels) == (1, 3))
        if not plain or (pixels := decode_plain_png(self.header)) is None:
            return _PillowImage(self.data)._stored(channels, reduction, window)
        return pixels if stored == channels else pixels.repeat(channels, 2)


class _PillowImage(EncodedImage):
    def __init__(self, data: bytes) -> None:
        pillow = _codec("PIL.Image")
        with _explained(data):
            self.image = pillow.open(io.BytesIO(data), formats=_FORMATS)
        self.data = data
        orientation = exif_orientation(self.image.info.get("exif", b""))
        super().__init__(self.image.height, self.image.width, orientation)

    def _stored(self, channels: int, reduction: int, window: Window) -> Pixels:
        image, mode = self.image, _PILLOW_MODES[channels]
        if image.mode == "F":
            raise ValueError("The image holds floats, which have no set range. Decode it in a map.")
        with _explained(self.data):
            # Only a JPEG heeds this, and may then decode at a smaller scale.
            if image.draft(None, (image.width // reduction, image.height // reduction)):
                reduction = 1
            if image.mode.startswith("I"):  # 16-bit gray, which convert would clip
                high_bytes = np.clip(np.asarray(image) >> 8, 0, 255).astype(np.uint8)
                image = _codec("PIL.Image").fromarray(high_bytes)
            if image.mode == "P" and "transparency" in image.info:
                image = image.convert("RGBA")
            if image.mode != mode:
                image = image.convert(mode)
            if reduction > 1:
                image = image.reduce(reduction)
            pixels = np.frombuffer(image.tobytes(), np.uint8)
        return pixels.reshape(image.height, image.width, channels)


@contextmanager
def _explained(data: bytes) -> Iterator[None]:
    """Turns the many kinds of error that Pillow raises on bad bytes into a ValueError."""
    try:
        yield
    except MemoryError:
        raise
    except _codec("PIL").UnidentifiedImageError:
        raise ValueError(
            f"These {len(data)} bytes, which begin {data[:16]!r}, are not an image, or its header "
            f"is damaged. The formats read are {', '.join(_FORMATS)}."
        ) from None
    except _codec("PIL.Image").DecompressionBombError as error:
        raise ValueError(f"The image is past the limit of {MOST_PIXELS:,} pixels.") from error
    except Exception as error:
        raise ValueError(f"The image cannot be decoded: {error}") from error
