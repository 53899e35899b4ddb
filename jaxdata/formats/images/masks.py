"""Masks, which follow their image's crops and keep their exact values."""

import math
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxdata.core.batches import Batch, column_name
from jaxdata.formats.images.annotations import Annotation, path_of
from jaxdata.formats.images.cache import PixelCache
from jaxdata.formats.images.columns import (
    Path,
    Rows,
    as_bytes,
    as_numbers,
    column_at,
    first_image,
    is_ragged,
    naming,
    unwrapped,
)
from jaxdata.formats.images.cutter import Geometry
from jaxdata.formats.images.orientation import as_upright, turned_size
from jaxdata.formats.images.outputs import Output, spans_of
from jaxdata.formats.images.pixels import open_image
from jaxdata.indices import Array


@dataclass(frozen=True)
class Masks(Annotation):
    """A mask or a stack of them in each row, all of one `dtype` and number of `channels`."""

    is_stack: bool
    dtype: str
    channels: int
    pad: float

    def follow(
        self,
        batch: Batch,
        images: Sequence[Geometry],
        outputs: Sequence[Output],
        cache: PixelCache | None,
    ) -> list[list[Array]]:
        columns: list[list[Array]] = [[] for _ in outputs]
        spans, pixel = list(spans_of(outputs)), (self.channels,) * (self.channels > 1)
        values = column_at(batch, self.paths[0])
        for row, (value, image) in enumerate(zip(values, images, strict=True)):
            with naming(row, self.name):
                masks = self._masks(value)
                crops = [
                    np.empty((len(cuts), len(masks), *cuts[0].shape, self.channels), self.dtype)
                    for cuts in (image.cuts[span] for _, span in spans)
                ]
                # One at a time, since a stack may be far larger than its crops.
                for number, mask in enumerate(masks):
                    upright = self._upright(mask, image, cache)
                    for (_, span), outs in zip(spans, crops, strict=True):
                        for cut, out in zip(image.cuts[span], outs, strict=True):
                            cut.pick(upright, out[number], self.pad)
            stack = (len(masks),) * self.is_stack
            for column, output, outs in zip(columns, outputs, crops, strict=True):
                column.append(outs.reshape(*output.axis, *stack, *outs.shape[2:4], *pixel))
        return columns

    def _masks(self, value: Any) -> Any:
        masks = _parsed(value)
        if self.is_stack and isinstance(masks, bytes):
            raise ValueError("Expected a list of masks, as in the first rows, and not one.")
        if not self.is_stack and isinstance(masks, list):
            raise ValueError("Expected one mask, as in the first rows, and not a list.")
        return masks if self.is_stack else [masks]

    def _upright(self, mask: bytes | Array, image: Geometry, cache: PixelCache | None) -> Array:
        """A whole mask, laid over the upright image."""
        turn = image.orientation if self.is_turned else 1
        if isinstance(mask, bytes):
            # A file that has an orientation of its own needs no other.
            turn = turn if turn > 1 and open_image(mask).file_orientation == 1 else 1
            mask = cache.pixels(mask, _values, is_mask=True) if cache else _values(mask)
        values = mask[..., None] if mask.ndim == 2 else mask
        expected = *turned_size(image.height, image.width, turn), self.channels
        if values.shape != expected:
            raise ValueError(self._mismatch(values.shape, expected, image))
        if values.dtype != self.dtype:
            with np.errstate(invalid="ignore", over="ignore"):
                given, values = values, values.astype(self.dtype)
            if not np.array_equal(given, values, equal_nan=True):
                raise ValueError(
                    f"This mask has {given.dtype} values that do not fit the {self.dtype} of the "
                    "first masks. Give all masks one dtype, in a map."
                )
        return as_upright(values, turn) if turn > 1 else values

    def _mismatch(self, shape: tuple[int, ...], expected: tuple[int, ...], image: Geometry) -> str:
        advice = "A mask needs its image's height and width, and the channels of the others."
        if shape == (expected[1], expected[0], expected[2]) and image.orientation > 1:
            other = "upright" if self.is_turned else "stored"
            advice = f'EXIF turns the image. If masks show it {other}, pass annotated="{other}".'
        return f"The mask has shape {shape}, where {expected} was due. {advice}"


def masks_in(spec: Any, name: str, images: Path, rows: Rows, is_turned: bool, pad: Any) -> Masks:
    """Learns what a column of masks holds from most of the first `rows`, as one may be bad."""
    path = path_of(spec, name, "masks")
    leaf = column_at(spec, path)
    if leaf.dtype != object and len(leaf.shape) < 2 and leaf.shape != (0,):
        raise TypeError(
            f"Column {name!r} is {leaf.dtype}{list(leaf.shape)}, and masks are encoded images, "
            "arrays with a height and a width, or stacks of either."
        )
    kinds: Counter[tuple[bool, str, int]] = Counter()
    counts = set()
    for _, batch in rows:
        with suppress(ValueError):
            masks = _parsed(column_at(batch, path)[0])
            if is_stack := _is_stack(masks, column_at(batch, images)[0]):
                counts.add(len(masks))
            if kind := _kind_of(masks, is_stack):
                kinds[is_stack, *kind] += 1
    is_stack, dtype, channels = max(
        kinds, key=kinds.__getitem__, default=(bool(counts), "uint8", 1)
    )
    if not fits(pad, np.dtype(dtype)):
        raise ValueError(f"pad={pad!r} does not fit column {name!r}, whose masks are {dtype}.")
    return Masks(
        name=name,
        paths=(path,),
        stem=column_name(path[-1:]),
        is_turned=is_turned,
        is_ragged=is_stack and (is_ragged(leaf) or len(counts) > 1),
        is_stack=is_stack,
        dtype=dtype,
        channels=channels,
        pad=np.array(pad, dtype).item(),
    )


def _kind_of(masks: bytes | list[bytes] | Array, is_stack: bool) -> tuple[str, int] | None:
    """The dtype and the channels of a row's first mask. An empty list tells neither."""
    if isinstance(masks, list):
        return _kind_of(masks[0], False) if masks else None
    values = _values(masks) if isinstance(masks, bytes) else masks
    return values.dtype.name, math.prod(values.shape[2 + is_stack :])


def fits(number: Any, dtype: np.dtype[Any]) -> bool:
    """Whether `number` is one number, which a column of this dtype can hold."""
    given = np.asarray(number)
    if given.ndim or given.dtype.kind not in "biuf":
        return False
    with np.errstate(invalid="ignore"):
        return dtype.kind == "f" or bool(given.astype(dtype) == given)


def _values(encoded: bytes) -> Array:
    return open_image(encoded).values()


def _parsed(value: Any) -> bytes | list[bytes] | Array:
    """An encoded mask, a list of those, or numbers."""
    if isinstance(value, np.ndarray) and value.dtype != object and value.ndim > 1:
        return value
    if not isinstance(value, list | tuple | np.ndarray) or getattr(value, "dtype", 0) == np.uint8:
        return as_bytes(unwrapped(value))
    if len(value) and not isinstance(unwrapped(value[0]), bytes | bytearray | memoryview | str):
        return as_numbers(value)
    return [as_bytes(unwrapped(mask)) for mask in value]


def _is_stack(masks: bytes | list[bytes] | Array, image: Any) -> bool:
    """Of three axes, the two that have the image's size are the height and the width."""
    if not isinstance(masks, np.ndarray):
        return isinstance(masks, list)
    if masks.ndim != 3:
        return masks.ndim > 3
    opened = open_image(first_image(image))
    sides = sorted([opened.height, opened.width])
    return sorted(masks.shape[1:]) == sides or sorted(masks.shape[:2]) != sides
