"""`decode_images`: the view that turns a column of encoded images into pixels."""

import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any, Literal

import jax
import numpy as np

from jaxdata.core.batches import Batch, column_name
from jaxdata.core.blame import BadRow
from jaxdata.core.collate import collate
from jaxdata.core.request import Request
from jaxdata.core.selection import is_selected
from jaxdata.core.source import Source, source_of
from jaxdata.core.view import View
from jaxdata.errors import one_of, sides_of
from jaxdata.formats.images.cache import PixelCache, pixel_cache
from jaxdata.formats.images.crops import Crop, FixedCrop, RandomCrop
from jaxdata.formats.images.pixels import Pixels, decode_rgb
from jaxdata.indices import Array
from jaxdata.runtime.buffers import empty
from jaxdata.runtime.lazy import cached_property
from jaxdata.runtime.turns import Turns
from jaxdata.views.dataset import Dataset, SourceDataset
from jaxdata.views.substitute import OnError, with_error_policy

_SCALE, _RATIO = (0.08, 1.0), (3 / 4, 4 / 3)


def decode_images(
    dataset: Dataset,
    size: int | tuple[int, int] | None = None,
    *,
    crop: Literal["center", "random"] | None = "center",
    antialias: bool = True,
    column: str = "image",
    cache: bool | int | str | os.PathLike[str] | None = False,
    fraction: float = 1.0,
    scale: tuple[float, float] = _SCALE,
    ratio: tuple[float, float] = _RATIO,
    on_error: OnError = "raise",
) -> Dataset:
    """The dataset with a column of encoded images turned into upright RGB pixels, as uint8.

    Args:
        dataset: Any dataset that holds encoded images.
        size: The side of the result, or its (height, width). None keeps each image's own size.
        crop: "center", "random" for the Inception random resized crop, or None to resize the
            whole image whatever its proportions.
        antialias: Whether to filter when shrinking. Without it, the resize is plain bilinear.
        column: The column's name. Join the names of nested columns with "/".
        cache: Keeps the pixels from before the random crop: True for 4 GiB of memory, a number
            of bytes, or a folder.
        fraction: How much of each side a centre crop keeps. ImageNet evaluation uses 0.875.
        scale: The least and the most of the image's area that a random crop covers.
        ratio: The least and the most width over height of a random crop.
        on_error: "substitute" puts a good row in place of one whose image cannot be decoded.
    """
    one_of("crop", crop, "center", "random", None)
    if not 0 < fraction <= 1:
        raise ValueError(f"fraction must be above 0 and at most 1, not {fraction!r}.")
    if fraction != 1 and (crop != "center" or size is None):
        raise ValueError('fraction needs a size and crop="center". A random crop takes scale=.')
    ranges = _range("scale", scale, 1), _range("ratio", ratio, math.inf)
    if crop != "random" and ranges != (_SCALE, _RATIO):
        raise ValueError(f'scale and ratio need crop="random", not crop={crop!r}.')
    cropping: Crop | None = None
    if crop == "random":
        if size is None:
            raise ValueError('crop="random" needs a size, as in decode_images(dataset, 224, ...).')
        cropping = RandomCrop(sides_of(size), bool(antialias), *ranges)
    elif size is not None:
        cropping = FixedCrop(sides_of(size), bool(antialias), float(fraction) if crop else None)
    kept = pixel_cache(cache or False, cropping.cache_settings if cropping else "whole")
    source = Decoded(source_of(dataset), column, cropping, kept)
    if source.mixture and on_error == "substitute":
        raise ValueError(
            'on_error="substitute" needs a fixed good row, and a shuffled mix has none. '
            "Apply decode_images to each dataset before you mix them."
        )
    return SourceDataset(with_error_policy(source, on_error))


def _range(name: str, pair: Any, most: float) -> tuple[float, float]:
    if np.shape(pair) != (2,) or not 0 < pair[0] <= pair[1] <= most:
        limit = f" <= {most}" if most < math.inf else ""
        raise ValueError(f"{name} must be (low, high) with 0 < low <= high{limit}, not {pair!r}.")
    return float(pair[0]), float(pair[1])


def _is_struct(node: Any) -> bool:
    """Whether `node` is the pair of columns in which Hugging Face keeps an image."""
    return isinstance(node, Mapping) and node.keys() == {"bytes", "path"}


def _encoded(node: Any) -> Any:
    return node["bytes"] if _is_struct(node) else node


def _find(spec: Any, column: str) -> tuple[Any, ...]:
    """The pytree path of the encoded images."""
    encoded = {}
    for path, node in jax.tree.leaves_with_path(spec, is_leaf=_is_struct):
        leaf = _encoded(node)
        if leaf.dtype == object and not leaf.shape:
            encoded[column_name(path) if path else column] = path
        elif not path or column_name(path) == column:
            raise TypeError(
                f"Column {column!r} is {leaf.dtype}{list(leaf.shape)}, not one encoded image a "
                "row. Pixels need no decoding: crop them in the loader's transform."
            )
    if column not in encoded:
        raise KeyError(
            f"There is no column {column!r}. Set column= to the one that holds the images; those "
            f"with bytes or text are {list(encoded)}."
        )
    return tuple(encoded[column])


class Decoded(View):
    """The parent with one column decoded. With no `crop`, each image keeps its own size."""

    def __init__(
        self, parent: Source, column: str, crop: Crop | None, cache: PixelCache | None
    ) -> None:
        super().__init__([parent])
        self.column = column
        self.path = _find(parent.spec, column)
        self.crop = crop
        self._cache = cache
        self._turns, self._png_turns = Turns(), Turns()
        self.random = isinstance(crop, RandomCrop)

    def key(self) -> tuple[Any, ...]:
        return "decode_images-1", self.column, self.random, self.crop and asdict(self.crop)

    def combine(self, batches: list[Batch], request: Request) -> Batch:
        with request.report.stage("decode"):
            return self._replaced(batches[0], lambda images: self._decode(images, request))

    def _decode(self, images: Array, request: Request) -> Batch:
        if self.crop is None:
            with self._turns.over(len(images)):
                wholes = [self._whole(value, row) for row, value in enumerate(images)]
            return collate(wholes, request)
        out = empty((len(images), *self.crop.shape, 3), np.uint8)
        rows = list(range(len(images)))
        if self._cache is None and self.crop.keeps_an_image_of_its_shape:
            from jaxdata.formats.images.png import decode_plain_pngs

            encoded = [value if isinstance(value, bytes) else b"" for value in images]
            rows = decode_plain_pngs(encoded, out, self._png_turns)
            if not rows:
                return out
        keys = request.random_keys(self.ordinal) if self.random else request.indices
        draws = self.crop.draws(keys)
        with self._turns.over(len(rows)):
            for row in rows:
                with self._naming(row):
                    self.crop.fill(out[row], _as_bytes(images[row]), draws[row], self._cache)
        return out

    def _whole(self, value: Any, row: int) -> Pixels:
        with self._naming(row):
            data = _as_bytes(value)
            return self._cache.pixels(data, decode_rgb) if self._cache else decode_rgb(data)

    @contextmanager
    def _naming(self, row: int) -> Iterator[None]:
        """Says which image a decoding error is about."""
        try:
            yield
        except ValueError as error:
            raise BadRow(row, str(error), self.column) from error

    def _replaced(self, tree: Any, change: Callable[[Any], Any]) -> Any:
        def visit(path: tuple[Any, ...], node: Any) -> Any:
            return change(_encoded(node)) if path == self.path else node

        return jax.tree.map_with_path(visit, tree, is_leaf=_is_struct)

    @cached_property
    def spec(self) -> Any:
        if self.crop is None:
            return super().spec
        pixels = jax.ShapeDtypeStruct((*self.crop.shape, 3), np.uint8)
        return self._replaced(self.child.spec, lambda _: pixels)

    def select_columns(self, columns: Sequence[str]) -> Source:
        child = self.child.select_columns(columns)
        is_needed = is_selected([column_name([step]) for step in self.path], columns)
        return self.with_children([child]) if is_needed else child

    def describe(self) -> str:
        return f"{self.child.describe()}.decode_images"


def _as_bytes(value: Any) -> bytes:
    is_byte_array = isinstance(value, np.ndarray) and value.dtype == np.uint8 and value.ndim == 1
    if not (isinstance(value, bytes | bytearray | memoryview) or is_byte_array):
        raise ValueError(
            f"Expected the bytes of one image, not {type(value).__name__}. If the column holds "
            "paths, read the files in a map, or use jd.image_folder."
        )
    return bytes(value)
