"""Masks and boxes, ready to be drawn over a picture."""

from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from jaxdata.core.blame import BadRow
from jaxdata.formats.images.boxes import Boxes, BoxFormat
from jaxdata.formats.images.pixels import open_image
from jaxdata.indices import Array

# Bright, and far enough apart to be told from each other over a photograph.
_COLORS = "ff3b30 00c853 2979ff ffd600 d500f9 00e5ff ff9100 ff80ab 76ff03 7c4dff 1de9b6 a1887f"
_PALETTE = np.frombuffer(bytes.fromhex(_COLORS), np.uint8).reshape(-1, 3) / 255
_IGNORED = 255
_OPACITY = 0.38
_PIXELS_A_BORDER = 160


class Box(NamedTuple):
    corners: Array
    color: Array
    name: str


def color_of(numbers: Any) -> Array:
    """Class 1 has the first colour. Later rounds of the palette are darker or paler."""
    rounds, places = np.divmod(np.asarray(numbers, np.int64) - 1, len(_PALETTE))
    tints = np.array([[1, 0], [0.55, 0], [0.5, 0.5]])[np.maximum(rounds, 0) % 3]
    color: Array = _PALETTE[places] * tints[..., :1] + tints[..., 1:]
    return color


def mask_for(value: Any, frame: int | None, shape: tuple[int, ...]) -> Array | None:
    """A mask for a picture of this height and width: (h, w), (h, w, 3) or a stack (n, h, w, 1)."""
    # A clip has a mask for each frame, or one for all.
    has_frame = frame is not None and isinstance(value, list | np.ndarray) and frame < len(value)
    if has_frame and (own := mask_for(value[frame], None, shape)) is not None:
        return own
    mask = _decoded(value)
    if mask.dtype.hasobject:
        return None
    if mask.shape in (shape, (*shape, 3)):
        return mask
    if mask.shape == (*shape, 1):
        return mask[..., 0]
    return mask.reshape(-1, *shape, 1) if mask.shape[1:3] == shape and mask.ndim < 5 else None


def _decoded(value: Any) -> Array:
    with suppress(ValueError):
        if isinstance(value, bytes):
            return open_image(value).values()
        if isinstance(value, list) or getattr(value, "dtype", None) == np.dtype(object):
            return np.stack([_decoded(each) for each in value])
        return np.asarray(value)
    return np.empty(0)


def is_continuous(mask: Array) -> bool:
    """Whether it holds amounts, such as depths, and not classes."""
    if mask.dtype.kind in "biu":
        return False
    values = np.nan_to_num(mask.astype(float))
    return bool((values % 1).any() and not (values.min() >= 0 and values.max() <= 1))


def is_two_tone(masks: list[Array]) -> bool:
    """Whether 255 marks objects in these masks, and not pixels to ignore."""
    return all(np.isin(mask, (0, _IGNORED)).all() for mask in masks)


def classes_in(mask: Array, two_tone: bool) -> Array:
    """Each pixel's class, or its instance's number. 0 is background, and -1 is to be ignored."""
    values = np.nan_to_num(mask.astype(float), nan=-1, posinf=-1, neginf=-1).round()
    if mask.ndim == 4:
        numbers = np.arange(1, len(mask) + 1)[:, None, None]
        is_inside = (values[..., 0] > 0) & (two_tone | (values[..., 0] != _IGNORED))
        instances: Array = (is_inside * numbers).max(axis=0, initial=0)
        return instances
    ignored = np.where(values == _IGNORED, 1 if two_tone else -1, values)
    return ignored.clip(-1, 2**53).astype(np.int64)


def tint_of(mask: Array, two_tone: bool) -> Array:
    """A mask as RGBA to lay over its picture, with solid borders."""
    if mask.ndim == 3:
        colors = mask.astype(float) / (255 if mask.max(initial=0) > 1 else 1)
        return np.dstack([colors.clip(0, 1), colors.any(axis=2) * _OPACITY])
    classes = classes_in(mask, two_tone)
    reach = max(max(classes.shape) // _PIXELS_A_BORDER, 1)
    padded, border = np.pad(classes, reach, "edge"), np.zeros(classes.shape, bool)
    for down, across in ((0, 1), (2, 1), (1, 0), (1, 2)):
        shifted = padded[down * reach :, across * reach :]
        border |= shifted[: len(classes), : classes.shape[1]] != classes
    colors = np.where(classes[..., None] < 0, 1, color_of(classes))
    return np.dstack([colors, np.where(border & (classes > 0), 1, _OPACITY) * (classes != 0)])


def corners_of(boxes: Array, format: BoxFormat, shape: tuple[int, ...]) -> Array:
    """(box, first or second corner, x or y) in a picture's pixels. Raises if they are no boxes."""
    reader = Boxes("", ((),), "", False, False, format)
    try:
        corners, _ = reader.corners([boxes.astype(float)])
    except BadRow as bad:
        raise ValueError(f"{bad.problem} Check box_format.") from None
    return corners * shape[::-1] if reader.is_relative else corners
