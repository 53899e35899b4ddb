"""A column's values as frames of pixels from 0 to 1."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from jaxdata.display.roles import CHANNELS, is_gray_clip
from jaxdata.formats.images import decode_rgb
from jaxdata.indices import Array
from jaxdata.rendering import brief, printable

# The mean and the deviation that pixels from 0 to 1 were normalised with.
Normalization: TypeAlias = tuple[Any, Any]

_MOST_FRAMES = 8
_MOST_PIXELS_JUDGED = 1 << 18
_USUAL_NORMALIZATIONS: list[Normalization] = [
    (0.5, 0.5),
    ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),  # ImageNet
    ((0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)),  # CLIP
    ((0.4914, 0.4822, 0.4465), (0.247, 0.2435, 0.2616)),  # CIFAR-10
]


def frames_of(name: str, value: Any) -> dict[int | None, Array | None]:
    """Evenly spaced frames of a clip by their numbers, or a lone picture under `None`."""
    is_array = isinstance(value, np.ndarray) and value.dtype != object
    if is_array and value.ndim == 4 and not {value.shape[1], value.shape[3]} & {*CHANNELS}:
        value = np.moveaxis(value, 0, 3)
    if is_array and not (value.ndim == 4 or is_gray_clip(name, value)):
        return {None: _pixels(value)}
    if not isinstance(value, list | np.ndarray):
        return {None: _pixels(value)}
    numbers = np.linspace(0, len(value) - 1, min(len(value), _MOST_FRAMES)).round().astype(int)
    return {number: _pixels(value[number]) for number in numbers.tolist()}


def _pixels(image: Any) -> Array | None:
    """(height, width, channels), or `None` if the bytes are no image."""
    if image is None or isinstance(image, bytes):
        try:
            image = decode_rgb(image or b"")
        except ValueError:
            return None
    pixels: Array = np.asarray(image)
    if pixels.ndim == 3 and pixels.shape[2] not in CHANNELS:
        pixels = np.moveaxis(pixels, 0, 2)
    if pixels.ndim not in (2, 3) or np.atleast_3d(pixels).shape[2] not in CHANNELS:
        raise ValueError(
            "An image is encoded bytes, or an array with a height, a width and perhaps 1, 3 or 4 "
            f"channels. This is not: {printable(brief(image))}"
        )
    return np.atleast_3d(pixels)


def to_unit_range(
    pictures: Sequence[Array], given: Normalization | None
) -> Callable[[Array], Array]:
    """The function that brings pictures like these to the range 0 to 1, all alike."""
    if all(picture.dtype == np.uint8 for picture in pictures):
        return lambda picture: picture / 255
    values = _some_pixels(pictures)
    if given and not {np.shape(each) for each in given} <= {(), (1,), values.shape[1:]}:
        raise ValueError(
            f"The pictures have {values.shape[1]} channels, so mean and std must each be one "
            f"number or that many, not {given[0]!r} and {given[1]!r}."
        )
    mean, std = map(np.asarray, given or _guessed(values))
    return lambda picture: np.nan_to_num(picture.astype(float) * std + mean, posinf=0).clip(0, 1)


def _some_pixels(pictures: Sequence[Array]) -> Array:
    """Finite pixels from all over, one a row. Unlike pictures count as gray."""
    depths = {picture.shape[2] for picture in pictures}
    rows = [picture.reshape(-1, max(depths) if len(depths) == 1 else 1) for picture in pictures]
    stride = sum(map(len, rows)) // _MOST_PIXELS_JUDGED | 1
    # Each with its neighbour, which tells a photograph from a patch of noise that erasing left.
    pairs = np.stack(
        [np.concatenate([r[at : len(r) - 1 + at : stride] for r in rows]) for at in (0, 1)]
    )
    values, neighbours = pairs.astype(float)[:, np.isfinite(pairs).all(axis=(0, 2))]
    if not values.size or values.min() >= 0:
        return np.concatenate([values, neighbours])
    is_smooth = np.abs(values - neighbours).max(axis=1) < values.std() / 8
    chosen: Array = values[is_smooth] if is_smooth.mean() > 0.3 else values
    return chosen


def _guessed(values: Array) -> Normalization:
    """The normalisation behind some pixels, or else one that stretches them to fit."""
    if values.min(initial=0) >= 0 and values.max(initial=1) <= 1:
        return 0, 1
    usual = [each for each in _USUAL_NORMALIZATIONS if np.size(each[0]) in (1, values.shape[1])]
    undone = [values * std + mean for mean, std in usual]
    for normalization, pixels in zip(usual, undone, strict=True):
        # Only the right one gives whole bytes again.
        is_byte = np.abs(pixels * 255 - np.rint(pixels.clip(0, 1) * 255)) < 0.01
        if np.mean(is_byte) > 0.6 and values.min() < 0:
            return normalization
    if values.min() >= 0:
        return 0, 1 / values.max()
    low, high = np.quantile(values, [0.001, 0.999], axis=0)
    whole = max(high.max() - low.min(), 1e-12)
    if max(np.ptp(low), np.ptp(high)) < 0.04 * whole:
        return -low.min() / whole, 1 / whole
    # After mixup, or in bfloat16, the first in whose range they lie is the likeliest.
    for normalization, pixels in zip(usual, undone, strict=True):
        if np.mean(np.abs(pixels - 0.5) < 0.51) > 0.99 and pixels.std() > 0.1:
            return normalization
    spans = np.maximum(high - low, whole / 2)
    return -low / spans, 1 / spans
