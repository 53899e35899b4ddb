"""The ways to crop: which part of an image is kept, and how little of it need be decoded."""

import functools
import importlib
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from jaxdata.formats.images.pixels import EncodedImage, Mode, Pixels, Window
from jaxdata.hashing import scramble
from jaxdata.indices import Array

_ATTEMPTS = 10
# A reduced image keeps this many times the pixels, each way, that a fixed crop needs. Below that,
# the result drifts visibly from resizing the whole image.
_MARGIN = 2


class Box(NamedTuple):
    """A rectangle, in pixels from the image's top left corner."""

    top: float
    left: float
    height: float
    width: float


class Place(NamedTuple):
    """The pixels of a result that show the image. Any others are padding."""

    top: int
    left: int
    height: int
    width: int


class Cut(NamedTuple):
    """What a crop does to one image: its `box` goes to a `place` in a result of this `shape`."""

    box: Box
    place: Place
    mirrored: bool
    shape: tuple[int, int]

    def pick(self, values: Array, out: Array, pad: Any) -> Array:
        """Fills `out` with the nearest (height, width, channels) values, and so makes none up."""
        if self.place[2:] != self.shape:
            out[...] = pad
        pixels = np.ascontiguousarray(values).view(np.uint8)
        pixels.setflags(write=False)
        box = tuple(map(float, self.box))
        _kernels().pick(pixels, box, tuple(self.place), self.mirrored, out.view(np.uint8))
        return out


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
        """For each key, the uniform numbers that `box` takes."""
        words = scramble(keys[:, None], np.arange(self.draws_per_image))
        uniform: list[list[float]] = ((words >> 11) * 2.0**-53).tolist()
        return uniform

    @abstractmethod
    def box(self, height: int, width: int, draws: Sequence[float]) -> Box:
        """The part of an image of this size that is kept."""

    @abstractmethod
    def reduction(self, height: int, width: int) -> int:
        """By how much an image of this size may be reduced as it is decoded."""

    @abstractmethod
    def reduced_box(self, image: EncodedImage, reduction: int, draws: Sequence[float]) -> Box:
        """The part of the reduced image that is kept."""

    def place(self, box: Box, mirrored: bool) -> Place:
        return Place(0, 0, *self.shape)

    @property
    @abstractmethod
    def cache_settings(self) -> str:
        """All that decides the pixels which the cache holds."""

    def reach(self, box: Box) -> Window:
        """The pixels that the filter sees."""
        top, left, height, width = box
        down, across = height / self.shape[0] + 2, width / self.shape[1] + 2
        bottom, right = top + height + down, left + width + across
        return int(top - down), int(left - across), int(bottom), int(right)

    def resize(self, pixels: Pixels, box: Box, out: Pixels, mirrored: bool = False) -> None:
        """Fills `out` from a box of contiguous pixels, which become read-only."""
        if out.shape[2] == 3:
            pixels.setflags(write=False)  # or numba would compile once for each kind
            _kernels().resize(pixels, *map(float, box), self.antialias, out, mirrored)
            return
        three = np.empty((*out.shape[:2], 3), np.uint8)  # The kernel weighs three channels at once.
        for channels in ([0, 0, 0],) if out.shape[2] == 1 else ([0, 1, 2], [3, 3, 3]):
            Crop.resize(self, pixels.take(channels, 2), box, three, mirrored)
            out[..., channels] = three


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

    def reduction(self, height: int, width: int) -> int:
        box = self.box(height, width, ())
        _, _, rows, columns = self.place(box, False)
        return _reduction(min(box.height / rows, box.width / columns) / _MARGIN)

    def reduced_box(self, image: EncodedImage, reduction: int, draws: Sequence[float]) -> Box:
        box = self.box(image.height, image.width, ())
        top, left, height, width = (side / reduction for side in box)
        above, before = image.corner(reduction)
        return Box(above + top, before + left, height, width)

    def box(self, height: int, width: int, draws: Sequence[float]) -> Box:
        if self.fraction is None:
            return Box(0, 0, height, width)
        zoom = self.fraction * min(height / self.shape[0], width / self.shape[1])
        rows, columns = zoom * self.shape[0], zoom * self.shape[1]
        return Box((height - rows) / 2, (width - columns) / 2, rows, columns)


@dataclass(frozen=True)
class PaddedCrop(FixedCrop):
    """The whole image in its own proportions, in the middle, as Pillow's `ImageOps.pad` puts it."""

    # One level, or one for each channel.
    pad: tuple[int, ...]

    @property
    def cache_settings(self) -> str:
        return f"padded {self.shape} {self.antialias} {self.pad}"

    def place(self, box: Box, mirrored: bool) -> Place:
        height, width = self.shape
        rows = min(max(round(box.height / box.width * width), 1), height)
        columns = min(max(round(box.width / box.height * height), 1), width)
        top, left = round((height - rows) / 2), round((width - columns) / 2)
        return Place(top, width - columns - left if mirrored else left, rows, columns)

    def resize(self, pixels: Pixels, box: Box, out: Pixels, mirrored: bool = False) -> None:
        top, left, rows, columns = self.place(box, mirrored)
        picture = np.empty((rows, columns, out.shape[2]), np.uint8)
        super().resize(pixels, box, picture, mirrored)
        out[...] = np.full(out.shape[1:], self.pad, np.uint8)  # By rows, which is quicker.
        out[top : top + rows, left : left + columns] = picture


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

    def reduced_box(self, image: EncodedImage, reduction: int, draws: Sequence[float]) -> Box:
        return self.box(*image.shape(reduction), draws)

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

    def reduction(self, height: int, width: int) -> int:
        """The reduction at which even the smallest box holds as many pixels as the result."""
        rows, columns = self.shape
        by_area = math.sqrt(self.scale[0] * height * width / (rows * columns))
        return _reduction(min(by_area, height / rows, width / columns))


@functools.cache
def _kernels() -> Any:
    return importlib.import_module("jaxdata.formats.images.resize")


def _reduction(spare: float) -> int:
    """The largest of libjpeg's fast reductions for an image `spare` times as large as needed."""
    return next((factor for factor in (8, 4, 2) if factor <= spare), 1)
