"""Decodes one image: ordinary JPEGs and PNGs by fast paths, and everything else with Pillow."""

import functools
import io
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from jaxdata.errors import import_extra
from jaxdata.formats.images.headers import (
    RESTART_INTERVAL,
    JpegHeader,
    PngHeader,
    bare_jpeg,
    jpeg_header,
    orientation_in,
    png_header,
)
from jaxdata.formats.images.orientation import (
    MIRRORED,
    TRANSPOSED,
    UPSIDE_DOWN,
    as_stored,
    as_upright,
    turned_size,
)
from jaxdata.formats.images.tiff import bits_a_sample, load_upright, scientific_tiff, tiff_dtype
from jaxdata.indices import Array
from jaxdata.runtime.lazy import cached_property

Pixels: TypeAlias = NDArray[np.uint8]
# Top, left, bottom and right.
Window: TypeAlias = tuple[int, int, int, int]
# What pixels come as. The last two are RGB: where that loses something, "checked" raises and
# "photos" logs a warning.
Mode: TypeAlias = Literal["RGB", "L", "RGBA", "stored", "checked", "photos"]

CHANNELS = {"RGB": 3, "L": 1, "RGBA": 4, "checked": 3, "photos": 3}
MOST_PIXELS = 1 << 27
# A block of 64 samples takes at least a bit, and no sampling halves the count of blocks.
_MOST_JPEG_PIXELS_A_BYTE = 1024
# Pillow knows more, among them some that run an outside program.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "PPM", "TIFF", "JPEG2000", "AVIF")
_PILLOW_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_JPEG_COLORSPACES = {1: "GRAY", 3: "RGB", 4: "RGBA"}
# A row's colours are interpolated from no further below it than this.
_CHROMA_REACH = 4
_KEEP_OR_CONVERT = 'Pass mode="stored" to decode_images to keep that, or mode="RGB" to convert.'

_codec = functools.cache(functools.partial(import_extra, extra="images"))


class Lossy(ValueError):
    """An image holds more than the pixels that were asked for."""


class Unsupported(ValueError):
    """An image is whole, but of a kind that Pillow does not read."""


def decode_whole(encoded: bytes, mode: Mode) -> Array:
    return open_image(encoded, mode).whole(mode)


def as_floats(values: Array) -> Array:
    """TFDS keeps the four bytes of each float as the channels of a PNG."""
    return values.view("<f4") if values.dtype == np.uint8 and values.shape[2] == 4 else values


def open_image(encoded: Any, mode: Mode = "RGB") -> "EncodedImage":
    """Reads the header of an image held in a bytes-like object, which is to be decoded so."""
    data = bytes(encoded)
    if jpeg := jpeg_header(data):
        return _Jpeg(data, jpeg)
    image = _Png(data, png) if (png := png_header(data)) else _PillowImage(data)
    if mode in ("checked", "photos") and (lost := image.lost_in_rgb()):
        if mode == "checked":
            raise Lossy(f"The image has {lost}, which 8-bit RGB would lose. {_KEEP_OR_CONVERT}")
        _warn_once(lost)
    return image


@functools.cache
def _warn_once(lost: str) -> None:
    message = "Among the JPEGs are images with %s, which they lose as 8-bit RGB. %s"
    logging.getLogger("jaxdata").warning(message, lost, _KEEP_OR_CONVERT)


class EncodedImage(ABC):
    """An image whose header has been read. `height` and `width` are its upright size."""

    # Whether its values have more than 8 bits.
    is_deep = False

    def __init__(self, height: int, width: int, orientation: int) -> None:
        if height * width > MOST_PIXELS:
            raise ValueError(
                f"The image claims {height} x {width} pixels, and the limit is {MOST_PIXELS:,}."
            )
        self.height, self.width = turned_size(height, width, orientation)
        # The first is the turn that is still to be made, once a codec has given the pixels.
        self.orientation = self.file_orientation = orientation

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
        if self.orientation in UPSIDE_DOWN:
            top, bottom = height - bottom, height - top
        if self.orientation in MIRRORED:
            left, right = width - right, width - left
        if self.orientation in TRANSPOSED:
            top, left, bottom, right = left, top, right, bottom
        stored = self._stored(channels, reduction, (top, left, bottom, right))
        pixels = np.empty((height, width, channels), np.uint8)
        part = np.s_[top:bottom, left:right]
        # numpy moves whole pixels several times faster than it moves their channels.
        target = as_stored(pixels.view(f"V{channels}"), self.orientation)
        target[part] = stored.view(f"V{channels}")[part]
        return pixels

    def decoder(self, channels: int, reduction: int, window: Window) -> Callable[[], Pixels]:
        """`decode` for later, with as little Python left in it as can be."""
        return functools.partial(self.decode, channels, reduction, window)

    def has_indices(self) -> bool:
        """Whether its values are places in a palette of colours, as those of a mask may be."""
        return False

    def values(self) -> Array:
        """The upright values, with the channels and the depth that they are stored in."""
        return as_upright(self._values(), self.orientation)

    def whole(self, mode: Mode) -> Array:
        return self.values() if mode == "stored" else self.decode(CHANNELS[mode])

    def shape(self, reduction: int) -> tuple[int, int]:
        """The upright height and width once reduced."""
        return -(-self.height // reduction), -(-self.width // reduction)

    def corner(self, reduction: int) -> tuple[float, float]:
        """Where the top left corner is once reduced. Mirroring puts the part pixel there."""
        top = -self.height % reduction if self.orientation in UPSIDE_DOWN else 0
        left = -self.width % reduction if self.orientation in MIRRORED else 0
        return top / reduction, left / reduction

    @abstractmethod
    def _stored(self, channels: int, reduction: int, window: Window) -> Pixels: ...

    @abstractmethod
    def _values(self) -> Array: ...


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

    def _values(self) -> Array:
        height, width = self.header[:2]
        return self._stored(self.data[self.header.height_offset + 4], 1, (0, 0, height, width))

    def _stored(self, channels: int, reduction: int, window: Window) -> Pixels:
        if reduction >= 4 and channels == 3 and self.header.one_scan:
            from jaxdata.formats.images.coarse import decode_coarsely

            if (pixels := decode_coarsely(self.data, self.header, reduction, window)) is not None:
                return pixels
        return self._libjpeg(channels, reduction, window)()

    def decoder(self, channels: int, reduction: int, window: Window) -> Callable[[], Pixels]:
        is_plain = self.orientation == 1 and reduction < 4
        return (self._libjpeg if is_plain else super().decoder)(channels, reduction, window)

    def _libjpeg(self, channels: int, reduction: int, window: Window) -> Callable[[], Pixels]:
        height, width, _, one_scan, height_offset, segments = self.header
        unbroken = one_scan and all(marker != RESTART_INTERVAL for marker, _, _ in segments)
        data: Any = self.data
        if unbroken and (needed := (window[2] + _CHROMA_REACH) * reduction) < height:
            # Told that the image is shorter, the decoder spares the rest of the entropy decoding.
            # numpy copies without the GIL.
            data, height = np.frombuffer(data, np.uint8).copy().data, needed
            data[height_offset : height_offset + 2] = height.to_bytes(2, "big")
        rows, columns, _ = shape = -(-height // reduction), -(-width // reduction), channels
        decode_jpeg, colorspace = _codec("simplejpeg").decode_jpeg, _JPEG_COLORSPACES[channels]

        def decode() -> Pixels:
            pixels = np.empty(shape, np.uint8)
            try:
                got = decode_jpeg(
                    data, colorspace, min_height=rows, min_width=columns, buffer=pixels
                )
                if got.shape == shape:
                    return pixels
            except ValueError as error:
                # Bytes left over are noticed only once every row is written.
                if unbroken and str(error).endswith("bytes before marker 0xd9"):
                    return pixels
            # Many real files have harmless flaws. Pillow tells those from ones that lose pixels.
            return _PillowImage(self.data)._stored(channels, reduction, window)

        return decode


class _Png(EncodedImage):
    def __init__(self, data: bytes, header: PngHeader) -> None:
        super().__init__(header.height, header.width, header.orientation)
        self.data = data
        self.header = header
        self.is_deep = header.bits == 16

    @cached_property
    def _pillow(self) -> "_PillowImage":
        return _PillowImage(self.header.bare(self.data))

    def has_indices(self) -> bool:
        return not self.header.channels and self._pillow.has_indices()

    def lost_in_rgb(self) -> str | None:
        is_kept = self.header.channels in (1, 3) and not self.is_deep
        return None if is_kept else self._pillow.lost_in_rgb()

    def _values(self) -> Array:
        from jaxdata.formats.images.png import decode_plain_png

        values = decode_plain_png(self.header)
        return self._pillow._values() if values is None else values

    def _stored(self, channels: int, reduction: int, window: Window) -> Pixels:
        stored = self.header.channels
        fits = stored == channels or (stored, channels) == (1, 3)
        if reduction > 1 or self.is_deep or not fits:
            return self._pillow._stored(channels, reduction, window)
        pixels = self._values()
        return pixels if stored == channels else pixels.repeat(channels, 2)


class _PillowImage(EncodedImage):
    def __init__(self, data: bytes) -> None:
        bare, orientation = bare_jpeg(data) if data.startswith(b"\xff\xd8\xff") else (data, 1)
        turn = None
        with _explained(data):
            self.image = image = _codec("PIL.Image").open(io.BytesIO(bare), formats=_FORMATS)
            self.is_deep = image.mode[0] in "IF" or _has_deep_colours(image)
            if image.format not in ("JPEG", "TIFF"):
                orientation = orientation_in(image.info.get("exif"), image.info.get("xmp"))
            elif image.format == "TIFF" and image.height * image.width <= MOST_PIXELS:
                turn = load_upright(image)  # Only then is its size sure.
        self.data = data
        super().__init__(image.height, image.width, orientation)
        self.file_orientation = turn or orientation

    def has_indices(self) -> bool:
        # A GIF has a palette whatever it shows, and one of grays is only a way to store gray.
        if self.image.mode != "P" or self.image.format == "GIF":
            return False
        with _explained(self.data):
            colours = self.image.getpalette()
            return not colours[::3] == colours[1::3] == colours[2::3]

    def lost_in_rgb(self) -> str | None:
        if self.is_deep or self.has_indices():
            return "more than 8 bits a value" if self.is_deep else "palette indices"
        with _explained(self.data):
            has_alpha = self.image.has_transparency_data
            is_opaque = not has_alpha or self.image.convert("RGBA").getextrema()[3][0] == 255
        return None if is_opaque else "transparency"

    def _values(self) -> Array:
        image = self.image
        if self.is_deep and image.mode[0] not in "IF":
            raise ValueError(
                f"Pillow gives only 8 bits of this {image.format}'s colours. Decode it in a map, "
                "or save it as a PNG with no interlacing or transparent colour."
            )
        with _explained(self.data):
            values = np.atleast_3d(image)
        # Pillow has no modes for these two, and gives their bits with the other sign.
        if image.format == "TIFF" and (dtype := tiff_dtype(image.tag_v2)) in ("int8", "uint32"):
            return values.view(dtype)
        if image.mode == "1" or (image.mode, image.format) == ("I", "PPM"):
            return values.astype(np.uint8 if image.mode == "1" else np.uint16)
        return values

    def _stored(self, channels: int, reduction: int, window: Window) -> Pixels:
        image, mode = self.image, _PILLOW_MODES[channels]
        if image.mode == "F":
            raise Lossy('The image holds floats, which have no set range. Use mode="stored".')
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


def _has_deep_colours(image: Any) -> bool:
    """Whether Pillow will cut the values of a newly opened image to 8 bits, as far as it tells."""
    if image.format == "TIFF":
        return bits_a_sample(image.tag_v2) > 8
    if image.format == "PPM":  # The last of these is the largest value.
        return isinstance(most := image.tile[0][3][-1], int) and most > 255
    return image.format == "PNG" and ";16" in str(image.tile)


@contextmanager
def _explained(data: bytes) -> Iterator[None]:
    """Turns the many kinds of error that Pillow raises on bad bytes into a ValueError."""
    try:
        yield
    except MemoryError:
        raise
    except _codec("PIL").UnidentifiedImageError:
        if kind := scientific_tiff(data):
            raise Unsupported(
                f"This TIFF has {kind} a pixel, which Pillow does not read. Decode it in a map, "
                "as with tifffile.imread(io.BytesIO(encoded))."
            ) from None
        raise ValueError(
            f"These {len(data)} bytes, which begin {data[:16]!r}, are not an image, or its header "
            f"is damaged. The formats read are {', '.join(_FORMATS)}."
        ) from None
    except _codec("PIL.Image").DecompressionBombError as error:
        raise ValueError(f"The image is past the limit of {MOST_PIXELS:,} pixels.") from error
    except Exception as error:
        raise ValueError(f"The image cannot be decoded: {error}") from error
