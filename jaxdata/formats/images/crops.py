"""The ways to crop: which part of an image is kept, and how little of it need be decoded."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from jaxdata.formats.images.cache import PixelCache
from jaxdata.formats.images.pixels import CHANNELS, Mode, Pixels, Window, open_image
from jaxdata.hashing import scramble
from jaxdata.indices import Array

_ATTEMPTS = 10
# A reduced image keeps this many times the pixels, each way, that a fixed crop needs. Below that,
# the result drifts visibly from resizing the whole image.
_MARGIN = 2

Fill = Callable[[], Pixels]


class Box(NamedTuple):
    """A rectangle, in pixels from the image's top left corner."""

    top: float
    left: float
    height: float
    width: float


@dataclass(frozen=True)
class Crop(ABC):
    """Cuts a box out of each image, and resizes it to `shape`."""

    shape: tuple[int, int]
    antialias: bool
    mode: Mode
    draws_per_image: ClassVar[int] = 0

    @property
    def keeps_an_image_of_its_shape(self) -> bool:
        return False

    def draws(self, keys: Array) -> list[list[float]]:
        """For each key, the uniform numbers that `filler` takes."""
        words = scramble(keys[:, None], np.arange(self.draws_per_image))
        uniform: list[list[float]] = ((words >> 11) * 2.0**-53).tolist()
        return uniform

    @abstractmethod
    def filler(
        self, out: Pixels, encoded: bytes, draws: Sequence[float], cache: PixelCache | None
    ) -> Fill:
        """Plans the crop of one image. The result decodes it, and writes it to `out`."""

    @abstractmethod
    def box(self, height: int, width: int, draws: Sequence[float]) -> Box:
        """The part of an image of this size that is kept."""

    def nearest(self, values: Array, draws: Sequence[float]) -> Array:
        """The crop of an image, in which each pixel is one of its own, so no value is made up."""
        box = self.box(values.shape[0], values.shape[1], draws)
        rows, columns = (
            (start + (np.arange(count) + 0.5) * (length / count)).astype(np.int64)
            for start, length, count in zip(box[:2], box[2:], self.shape, strict=True)
        )
        return values.take(rows, 0).take(columns, 1)

    @property
    @abstractmethod
    def cache_settings(self) -> str:
        """All that decides the pixels which the cache holds."""

    def _reach(self, box: Box) -> Window:
        """The pixels that the filter sees."""
        top, left, height, width = box
        down, across = height / self.shape[0] + 2, width / self.shape[1] + 2
        bottom, right = top + height + down, left + width + across
        return int(top - down), int(left - across), int(bottom), int(right)

    def _resizer(self, decode: Callable[[], Pixels], box: Box, out: Pixels) -> Fill:
        resize, settings = _resize_kernel(), (*map(float, box), self.antialias)

        def resized(pixels: Pixels, three: Pixels) -> Pixels:
            pixels.setflags(write=False)  # or numba would compile once for each kind
            resize(pixels, *settings, three)
            return three

        def by_threes() -> Pixels:
            """The kernel weighs three channels at once."""
            pixels, three = decode(), np.empty((*self.shape, 3), np.uint8)
            for channels in ([0, 0, 0],) if out.shape[2] == 1 else ([0, 1, 2], [3, 3, 3]):
                out[..., channels] = resized(pixels.take(channels, 2), three)
            return out

        return (lambda: resized(decode(), out)) if out.shape[2] == 3 else by_threes


@dataclass(frozen=True)
class FixedCrop(Crop):
    """A centre crop, or with no `fraction` the whole image. The cache holds the result."""

    fraction: float | None

    @property
    def keeps_an_image_of_its_shape(self) -> bool:
        return self.fraction in (None, 1)

    @property
    def cache_settings(self) -> str:
        return f"fixed {self.shape} {self.antialias} {self.fraction}"

    def filler(
        self, out: Pixels, encoded: bytes, draws: Sequence[float], cache: PixelCache | None
    ) -> Fill:
        def cached() -> Pixels:
            assert cache is not None
            out[...] = cache.pixels(encoded, lambda data: self._filler(data, np.empty_like(out))())
            return out

        return self._filler(encoded, out) if cache is None else cached

    def _filler(self, encoded: bytes, out: Pixels) -> Fill:
        image = open_image(encoded, self.mode)
        box = self.box(image.height, image.width, ())
        reduction = _reduction(min(box.height / self.shape[0], box.width / self.shape[1]) / _MARGIN)
        top, left, height, width = (side / reduction for side in box)
        above, before = image.corner(reduction)
        box = Box(above + top, before + left, height, width)
        return self._resizer(image.decoder(out.shape[2], reduction, self._reach(box)), box, out)

    def box(self, height: int, width: int, draws: Sequence[float]) -> Box:
        if self.fraction is None:
            return Box(0, 0, height, width)
        zoom = self.fraction * min(height / self.shape[0], width / self.shape[1])
        rows, columns = zoom * self.shape[0], zoom * self.shape[1]
        return Box((height - rows) / 2, (width - columns) / 2, rows, columns)


@dataclass(frozen=True)
class RandomCrop(Crop):
    """The Inception crop. The cache holds the reduced image that boxes are drawn on."""

    scale: tuple[float, float]
    ratio: tuple[float, float]
    # The box's place, and then an area and a ratio for each attempt.
    draws_per_image: ClassVar[int] = 2 + 2 * _ATTEMPTS

    @property
    def cache_settings(self) -> str:
        return f"random {self.shape} {self.scale[0]}"

    def filler(
        self, out: Pixels, encoded: bytes, draws: Sequence[float], cache: PixelCache | None
    ) -> Fill:
        if cache is not None:
            pixels = cache.pixels(encoded, self._reduced)
            box = self.box(pixels.shape[0], pixels.shape[1], draws)
            return self._resizer(lambda: pixels, box, out)
        image = open_image(encoded, self.mode)
        reduction = self._reduction(image.height, image.width)
        box = self.box(*image.shape(reduction), draws)
        return self._resizer(image.decoder(out.shape[2], reduction, self._reach(box)), box, out)

    def box(self, height: int, width: int, draws: Sequence[float]) -> Box:
        """The first drawn box that fits, or else the largest centred one of an allowed ratio.

        That is the distribution of torchvision's `RandomResizedCrop`.
        """
        (least, most), (narrowest, widest) = self.scale, self.ratio
        for at in range(2, len(draws), 2):
            area = height * width * (least + (most - least) * draws[at])
            ratio = narrowest * (widest / narrowest) ** draws[at + 1]
            rows, columns = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
            if 0 < rows <= height and 0 < columns <= width:
                top, left = draws[0] * (height - rows + 1), draws[1] * (width - columns + 1)
                return Box(int(top), int(left), rows, columns)
        rows = min(height, max(round(width / narrowest), 1))
        columns = min(width, max(round(height * widest), 1))
        return Box((height - rows) // 2, (width - columns) // 2, rows, columns)

    def _reduced(self, encoded: bytes) -> Pixels:
        image = open_image(encoded, self.mode)
        return image.decode(CHANNELS[self.mode], self._reduction(image.height, image.width))

    def _reduction(self, height: int, width: int) -> int:
        """The reduction at which even the smallest box holds as many pixels as the result."""
        rows, columns = self.shape
        by_area = math.sqrt(self.scale[0] * height * width / (rows * columns))
        return _reduction(min(by_area, height / rows, width / columns))


@functools.cache
def _resize_kernel() -> Callable[..., None]:
    from jaxdata.formats.images.resize import resize

    return resize


def _reduction(spare: float) -> int:
    """The largest of libjpeg's fast reductions for an image `spare` times as large as needed."""
    return next((factor for factor in (8, 4, 2) if factor <= spare), 1)
