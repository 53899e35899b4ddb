"""`decode_images`: the view that turns a column of encoded images into pixels."""

import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from itertools import pairwise
from typing import Any, Literal

import jax
import numpy as np

from jaxdata.core.batches import Batch, column_name, objects
from jaxdata.core.blame import BadRow
from jaxdata.core.collate import collate
from jaxdata.core.request import Request
from jaxdata.core.selection import is_selected
from jaxdata.core.source import Source, source_of
from jaxdata.core.view import View
from jaxdata.errors import DataError, one_of, sides_of
from jaxdata.formats.images.cache import PixelCache, pixel_cache
from jaxdata.formats.images.crops import Crop, FixedCrop, RandomCrop
from jaxdata.formats.images.pixels import CHANNELS, Lossy, Mode, decode_whole, open_image
from jaxdata.indices import Array, Indices, starts_of
from jaxdata.runtime.buffers import empty
from jaxdata.runtime.lazy import cached_property
from jaxdata.runtime.turns import Turns
from jaxdata.views.dataset import Dataset, SourceDataset
from jaxdata.views.substitute import OnError, with_error_policy

_SCALE, _RATIO = (0.08, 1.0), (3 / 4, 4 / 3)
_PLANNED_TOGETHER = 32
_ROWS_TRIED = 16


def decode_images(
    dataset: Dataset,
    size: int | tuple[int, int] | None = None,
    *,
    crop: Literal["center", "random"] | None = "center",
    antialias: bool = True,
    column: str = "image",
    mode: Literal["RGB", "L", "RGBA", "stored"] | None = None,
    cache: bool | int | str | os.PathLike[str] | None = False,
    fraction: float = 1.0,
    scale: tuple[float, float] = _SCALE,
    ratio: tuple[float, float] = _RATIO,
    on_error: OnError = "raise",
) -> Dataset:
    """The dataset with a column of encoded images turned into upright pixels.

    Args:
        dataset: Any dataset that holds an encoded image a row, or a list of them.
        size: The side of the result, or its (height, width). None keeps each image's own size.
        crop: "center", "random" for the Inception random resized crop, or None to resize the
            whole image whatever its proportions.
        antialias: Whether to filter when shrinking. Without it, the resize is plain bilinear.
        column: The column's name. Join the names of nested columns with "/".
        mode: "RGB", "L" for gray or "RGBA" converts to that, as uint8. "stored" keeps the depth,
            the channels and palette indices, and resizes to the nearest pixel, as depth maps and
            masks need. None is RGB, but refuses images that would lose any of those.
        cache: Keeps the pixels from before the random crop: True for 4 GiB of memory, a number
            of bytes, or a folder.
        fraction: How much of each side a centre crop keeps. ImageNet evaluation uses 0.875.
        scale: The least and the most of the image's area that a random crop covers.
        ratio: The least and the most width over height of a random crop.
        on_error: "substitute" puts a good row in place of one whose image cannot be decoded.
    """
    one_of("crop", crop, "center", "random", None)
    one_of("mode", mode, None, "RGB", "L", "RGBA", "stored")
    if not 0 < fraction <= 1:
        raise ValueError(f"fraction must be above 0 and at most 1, not {fraction!r}.")
    if fraction != 1 and (crop != "center" or size is None):
        raise ValueError('fraction needs a size and crop="center". A random crop takes scale=.')
    ranges = _range("scale", scale, 1), _range("ratio", ratio, math.inf)
    if crop != "random" and ranges != (_SCALE, _RATIO):
        raise ValueError(f'scale and ratio need crop="random", not crop={crop!r}.')
    if crop == "random" and size is None:
        raise ValueError('crop="random" needs a size, as in decode_images(dataset, 224, ...).')
    parent = source_of(dataset)
    holds_lists, settled = _judged(parent, column, mode)
    cropping: Crop | None = None
    if crop == "random":
        cropping = RandomCrop(sides_of(size), bool(antialias), settled, *ranges)
    elif size is not None:
        share = float(fraction) if crop else None
        cropping = FixedCrop(sides_of(size), bool(antialias), settled, share)
    settings = cropping.cache_settings if cropping and mode != "stored" else "whole"
    kept = pixel_cache(cache or False, settings, settled)
    source = Decoded(parent, column, holds_lists, settled, cropping, kept)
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


def _judged(parent: Source, column: str, mode: Mode | None) -> tuple[bool, Mode]:
    """Whether rows hold lists, and the mode, going by the first image that opens.

    An odd image among photographs must not end a job. In any other column, it may be data.
    """
    path, holds_lists = _find(parent.spec, column), False
    for row in range(min(parent.size, _ROWS_TRIED)):
        try:
            [value] = _at(parent.get(Request.direct([row])), path)
        except DataError as error:
            # A bad record comes again at its own step. Other trouble may pass, or hit one host.
            if error.record is None:
                raise
            continue
        holds_lists |= _is_list(value)
        try:
            data = _as_bytes(_encoded(value[0]) if _is_list(value) else value)
            open_image(data, mode or "checked")
        except Lossy as error:
            raise ValueError(f"Column {column!r}, row {row}: {error}") from None
        except (ValueError, IndexError):
            continue
        return _is_list(value), mode or ("photos" if data.startswith(b"\xff\xd8") else "checked")
    return holds_lists, mode or "checked"


def _is_list(value: Any) -> bool:
    # Empty lists that are read by themselves come as floats.
    is_array = isinstance(value, np.ndarray) and value.dtype != np.uint8
    return is_array or isinstance(value, list | tuple)


def _at(tree: Any, path: tuple[Any, ...]) -> Any:
    return _encoded(dict(jax.tree.leaves_with_path(tree, is_leaf=_is_struct))[path])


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
        if (leaf.dtype == object and len(leaf.shape) <= 1) or leaf.shape == (0,):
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
        self,
        parent: Source,
        column: str,
        holds_lists: bool,
        mode: Mode,
        crop: Crop | None,
        cache: PixelCache | None,
    ) -> None:
        super().__init__([parent])
        self.column, self.holds_lists, self.mode, self.crop = column, holds_lists, mode, crop
        self.path = _find(parent.spec, column)
        self._cache = cache
        self._turns, self._png_turns = Turns(), Turns()
        self.random = isinstance(crop, RandomCrop)

    def key(self) -> tuple[Any, ...]:
        return "decode_images-2", self.column, self.mode, self.crop and asdict(self.crop)

    def combine(self, batches: list[Batch], request: Request) -> Batch:
        decode = self._decode_lists if self.holds_lists else self._decode
        with request.report.stage("decode"):
            return self._replaced(batches[0], lambda images: decode(images, request))

    def _decode(self, images: Array, request: Request) -> Batch:
        pixels = self._pixels(images, np.arange(len(request)), request)
        return collate(pixels, request) if isinstance(pixels, list) else pixels

    def _decode_lists(self, lists: Array, request: Request) -> Batch:
        for row in (row for row, value in enumerate(lists) if not _is_list(value)):
            problem = f"Expected a list of images, not {type(lists[row]).__name__}."
            raise BadRow(row, problem, self.column)
        counts = list(map(len, lists))
        images = objects(_encoded(image) for value in lists for image in value)
        pixels = self._pixels(images, np.arange(len(request)).repeat(counts), request)
        if not isinstance(pixels, list) and len(set(counts)) == 1:
            return pixels.reshape(len(counts), counts[0], *pixels.shape[1:])
        spans = pairwise(starts_of(counts).tolist())
        return collate([_stacked(pixels[start:end]) for start, end in spans], request)

    def _pixels(self, images: Array, rows: Indices, request: Request) -> Array | list[Array]:
        """The pixels of images that lie in these rows. Those of one row share their draws."""
        crop, owners = self.crop, rows.tolist()
        draws: Sequence[Sequence[float]] = [()] * len(images)
        if crop and self.random:
            draws = crop.draws(request.random_keys(self.ordinal)[rows])
        if crop is None or self.mode == "stored":
            with self._turns.over(len(images)):
                return list(map(self._unfiltered, images, owners, draws))
        out = empty((len(images), *crop.shape, CHANNELS[self.mode]), np.uint8)
        places = list(range(len(images)))
        if self._cache is None and crop.keeps_an_image_of_its_shape:
            from jaxdata.formats.images.png import decode_plain_pngs

            encoded = [value if isinstance(value, bytes) else b"" for value in images]
            if not (places := decode_plain_pngs(encoded, out, self._png_turns)):
                return out
        with self._turns.over(len(places)):
            # A decoding empties the processor's caches, after which Python is several times
            # slower, and it holds the GIL. So the plans for several images are made together.
            for first in range(0, len(places), _PLANNED_TOGETHER):
                fills = {}
                try:
                    for place in places[first : first + _PLANNED_TOGETHER]:
                        data = _as_bytes(images[place])
                        fills[place] = crop.filler(out[place], data, draws[place], self._cache)
                    for place in fills:
                        fills[place]()
                except ValueError:
                    with self._naming(owners[place]):
                        raise
        return out

    def _unfiltered(self, value: Any, row: int, draws: Sequence[float]) -> Array:
        with self._naming(row):
            data, decode = _as_bytes(value), partial(decode_whole, mode=self.mode)
            whole = self._cache.pixels(data, decode) if self._cache else decode(data)
        return self.crop.nearest(whole, draws) if self.crop else whole

    @contextmanager
    def _naming(self, row: int) -> Iterator[None]:
        """Says which image a decoding error is about."""
        try:
            yield
        except ValueError as error:
            raise BadRow(row, str(error), self.column) from error

    def error_at(
        self, request: Request, row: int, problem: str, column: str | None = None
    ) -> DataError:
        """Of a row's several records, as beside a table of labels, it names the image's."""
        [origins] = self.origins(request.take(slice(row, row + 1)))
        narrows = len(origins) > 1 and isinstance(self.child.spec, Mapping)
        images = self.child.select_columns([column_name(self.path[:1])]) if narrows else self.child
        return images.error_at(request, row, problem, column)

    def _replaced(self, tree: Any, change: Callable[[Any], Any]) -> Any:
        def visit(path: tuple[Any, ...], node: Any) -> Any:
            return change(_encoded(node)) if path == self.path else node

        return jax.tree.map_with_path(visit, tree, is_leaf=_is_struct)

    @cached_property
    def spec(self) -> Any:
        if self.crop is None or self.mode == "stored" or self.holds_lists:
            return super().spec
        pixels = jax.ShapeDtypeStruct((*self.crop.shape, CHANNELS[self.mode]), np.uint8)
        return self._replaced(self.child.spec, lambda _: pixels)

    def select_columns(self, columns: Sequence[str]) -> Source:
        child = self.child.select_columns(columns)
        is_needed = is_selected([column_name([step]) for step in self.path], columns)
        return self.with_children([child]) if is_needed else child

    def describe(self) -> str:
        return f"{self.child.describe()}.decode_images"


def _stacked(images: Array | list[Array]) -> Array:
    """The images of one row."""
    if isinstance(images, list) and len({image.shape for image in images}) > 1:
        return objects(map(np.array, images))
    return np.asarray(images)


def _as_bytes(value: Any) -> bytes:
    is_byte_array = isinstance(value, np.ndarray) and value.dtype == np.uint8 and value.ndim == 1
    if not (isinstance(value, bytes | bytearray | memoryview) or is_byte_array):
        raise ValueError(
            f"Expected the bytes of one image, not {type(value).__name__}. If the column holds "
            "paths, read the files with jd.files, and put them beside it with jd.zip."
        )
    return bytes(value)
