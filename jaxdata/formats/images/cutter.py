"""Makes all the crops of one image from one decoding, or from the cache."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np

from jaxdata.formats.images.cache import PixelCache
from jaxdata.formats.images.crops import Box, Crop, Cut, FixedCrop, Place
from jaxdata.formats.images.pixels import (
    CHANNELS,
    EncodedImage,
    Mode,
    Pixels,
    decode_whole,
    open_image,
)
from jaxdata.indices import Array

Fill: TypeAlias = Callable[[], None]
# One crop of one image: its kind, its draws, whether it is mirrored, and where it is written.
Job: TypeAlias = tuple[Crop, Sequence[float], bool, Pixels | None]


class Geometry(NamedTuple):
    """What becomes of an image, which its masks and boxes follow. Lengths are upright pixels."""

    height: int
    width: int
    orientation: int
    cuts: list[Cut]


def cache_settings(crops: Sequence[Crop], mode: Mode) -> str:
    """All that decides the pixels which a `Cutter` puts in its cache."""
    if not crops or mode == "stored":
        return "whole"
    return " and ".join(crop.cache_settings for crop in crops)


class Cutter:
    """The cache holds the result of a lone fixed crop, and otherwise the image before any crop.

    Args:
        crops: One for each view, or none if images keep their size.
        measures: Whether each image's `Geometry` is wanted.
    """

    def __init__(
        self, crops: Sequence[Crop], mode: Mode, cache: PixelCache | None, measures: bool
    ) -> None:
        self.crops, self.mode, self.cache, self.measures = crops, mode, cache, measures
        self.is_exact = not crops or mode == "stored"
        has_fixed = any(isinstance(crop, FixedCrop) for crop in crops)
        self._keeps_results = has_fixed and len(crops) == 1
        self._needs_header = measures or (has_fixed and len(crops) > 1)

    def plan(self, encoded: bytes, jobs: Sequence[Job]) -> tuple[Fill, Geometry | None]:
        """Plans the filtered crops of an image. The `Fill` decodes it, and writes them."""
        geometry, cache = None, self.cache
        if image := self._header(encoded):
            reduction = self._reduction(image)
            boxes = [crop.reduced_box(image, reduction, draws) for crop, draws, _, _ in jobs]
            geometry = _geometry(image, reduction, jobs, boxes) if self.measures else None
        if all(out is None for _, _, _, out in jobs):
            return lambda: None, geometry
        if cache is None:
            assert image is not None
            return _decoding(image, CHANNELS[self.mode], reduction, jobs, boxes), geometry
        if self._keeps_results:
            return partial(self._copy_result, cache, encoded, jobs), geometry
        pixels = cache.pixels(encoded, self._reduced)
        if image is None:
            boxes = [crop.box(len(pixels), pixels.shape[1], draws) for crop, draws, _, _ in jobs]
        return partial(_resize, lambda: pixels, jobs, boxes), geometry

    def exactly(self, encoded: bytes, jobs: Sequence[Job]) -> tuple[list[Array], Geometry]:
        """The crops of an image with no filter. If images keep their size, jobs have no crop."""
        image, decode = self._header(encoded), partial(decode_whole, mode=self.mode)
        if self.cache:
            whole = self.cache.pixels(encoded, decode)
        else:
            assert image is not None
            whole = image.whole(self.mode)
        height, width, channels = whole.shape
        results, cuts = [], []
        for crop, draws, mirrored, _ in jobs:
            if self.crops:
                box = crop.box(height, width, draws)
                cut = Cut(box, crop.place(box, mirrored), mirrored, crop.shape)
            else:
                everything = 0, 0, height, width
                cut = Cut(Box(*everything), Place(*everything), mirrored, (height, width))
            cuts.append(cut)
            if self.crops or mirrored:
                out = np.empty((*cut.shape, channels), whole.dtype)
                results.append(cut.pick(whole, out, getattr(crop, "pad", 0)))
            else:
                results.append(whole)
        return results, Geometry(height, width, image.file_orientation if image else 1, cuts)

    def _header(self, encoded: bytes) -> EncodedImage | None:
        if self.cache is None:
            return open_image(encoded, self.mode)
        # Checking a mode may take a decoding, and that is done when the entry is made.
        return open_image(encoded) if self._needs_header else None

    def _reduction(self, image: EncodedImage) -> int:
        return min([crop.reduction(image.height, image.width) for crop in self.crops])

    def _reduced(self, encoded: bytes) -> Pixels:
        image = open_image(encoded, self.mode)
        return image.decode(CHANNELS[self.mode], self._reduction(image))

    def _result(self, encoded: bytes) -> Pixels:
        [crop], image = self.crops, open_image(encoded, self.mode)
        out = np.empty((*crop.shape, CHANNELS[self.mode]), np.uint8)
        reduction = self._reduction(image)
        box = crop.reduced_box(image, reduction, ())
        _decoding(image, out.shape[2], reduction, [(crop, (), False, out)], [box])()
        return out

    def _copy_result(self, cache: PixelCache, encoded: bytes, jobs: Sequence[Job]) -> None:
        result = cache.pixels(encoded, self._result)
        for _, _, mirrored, out in jobs:
            assert out is not None
            out[...] = mirror(result) if mirrored else result


def mirror(pixels: Pixels) -> Pixels:
    """Images with left and right swapped. numpy moves whole pixels faster than their channels."""
    return pixels.view(f"V{pixels.shape[-1]}")[..., ::-1, :].copy().view(np.uint8)


def _decoding(
    image: EncodedImage, channels: int, reduction: int, jobs: Sequence[Job], boxes: list[Box]
) -> Fill:
    """Decodes no more than the boxes need."""
    reaches = [job[0].reach(box) for job, box in zip(jobs, boxes, strict=True)]
    tops, lefts, bottoms, rights = zip(*reaches, strict=True)
    window = min(tops), min(lefts), max(bottoms), max(rights)
    return partial(_resize, image.decoder(channels, reduction, window), jobs, boxes)


def _resize(decode: Callable[[], Pixels], jobs: Sequence[Job], boxes: list[Box]) -> None:
    pixels = decode()
    for (crop, _, mirrored, out), box in zip(jobs, boxes, strict=True):
        if out is not None:
            crop.resize(pixels, box, out, mirrored)


def _geometry(
    image: EncodedImage, reduction: int, jobs: Sequence[Job], boxes: list[Box]
) -> Geometry:
    above, before = image.corner(reduction)
    cuts = []
    for (crop, _, mirrored, _), (top, left, height, width) in zip(jobs, boxes, strict=True):
        box = Box(*[side * reduction for side in (top - above, left - before, height, width)])
        cuts.append(Cut(box, crop.place(box, mirrored), mirrored, crop.shape))
    return Geometry(image.height, image.width, image.file_orientation, cuts)
