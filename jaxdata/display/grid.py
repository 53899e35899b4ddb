"""Draws pictures with captions."""

import math
import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxdata.display.columns import CHANNELS
from jaxdata.formats.images import decode_rgb
from jaxdata.indices import Array
from jaxdata.rendering import brief, printable

_MOST_ACROSS = 8
_TILE_INCHES = 1.3
_CAPTION_INCHES = 0.3
_CAPTION_LETTERS = 16
_MOST_SIDE = 512


def draw_grid(figure: Any, images: Array, captions: Sequence[str]) -> None:
    """Fills a matplotlib figure, and sets its size."""
    pictures = _in_unit_range([_pixels(image) for image in images])
    down = math.ceil(len(pictures) / _MOST_ACROSS)
    across = math.ceil(len(pictures) / down)
    tile_height = _TILE_INCHES + _CAPTION_INCHES * any(captions)
    figure.set_size_inches(across * _TILE_INCHES, down * tile_height)
    figure.set_facecolor("white")
    margin, share = 0.04, _TILE_INCHES / tile_height
    for number, (picture, caption) in enumerate(zip(pictures, captions, strict=True)):
        row, column = divmod(number, across)
        corner = (column + margin) / across, (down - 1 - row + margin * share) / down
        axes = figure.add_axes(
            (*corner, (1 - 2 * margin) / across, (1 - 2 * margin) * share / down)
        )
        axes.set_axis_off()
        style = {"fontsize": 9, "color": "black", "parse_math": False, "usetex": False}
        lines = textwrap.wrap(printable(caption), _CAPTION_LETTERS, max_lines=2, placeholder="...")
        axes.set_title("\n".join(lines), pad=3, **style)
        if picture is None:
            axes.text(0.5, 0.5, "cannot be\ndecoded", ha="center", va="center", **style)
        else:
            axes.imshow(picture, cmap="gray", vmin=0, vmax=1)


def _pixels(image: Any) -> Array | None:
    """(height, width) for gray or else channels last, or `None` if the bytes are no image."""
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
    stride = math.ceil(max(pixels.shape) / _MOST_SIDE)
    pixels = pixels[::stride, ::stride]
    return pixels[..., 0] if pixels.shape[2:] == (1,) else pixels


def _in_unit_range(pictures: Sequence[Array | None]) -> list[Array | None]:
    """Values that are not plain pixels, such as normalised ones, are all stretched alike."""
    given = [picture for picture in pictures if picture is not None]
    values = np.concatenate([[], *(picture.astype(np.float32).ravel() for picture in given)])
    values = values[np.isfinite(values)]
    low, high = values.min(initial=0), values.max(initial=1)
    if all(picture.dtype == np.uint8 for picture in given):
        high = 255
    return [
        None
        if each is None
        else np.nan_to_num((each.astype(float) - low) / (high - low)).clip(0, 1)
        for each in pictures
    ]
