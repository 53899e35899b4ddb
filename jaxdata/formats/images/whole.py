"""Whole images, for readers that declare their shape and for those that only look at them."""

from typing import Any

import numpy as np

from jaxdata.formats.images.pixels import Lossy, as_floats, open_image
from jaxdata.indices import Array


def decode_rgb(encoded: Any) -> Array:
    """An image's upright RGB pixels, or its floats. Raises a ValueError that says what is wrong."""
    image = open_image(encoded)
    try:
        return image.decode()
    except Lossy:
        return image.values()


def decode_into(encoded: Any, out: Array) -> None:
    """Fills `out`, whose (height, width, channels) and dtype say what the image is declared to be.

    Raises a ValueError that says what is wrong, also when the image has another size or depth.
    """
    height, width, channels = out.shape
    image = open_image(encoded)
    if (image.height, image.width) != (height, width):
        raise ValueError(
            f"The image is {image.height} high and {image.width} wide, not {height} and {width}. "
            "Keep images of varying size as bytes, and pass the dataset to jd.decode_images."
        )
    if out.dtype == np.uint8 and not (image.is_deep or (channels == 1 and image.has_indices())):
        out[...] = image.decode(channels)
        return
    values = as_floats(image.values()) if out.dtype == np.float32 else image.values()
    if values.shape != out.shape or values.dtype != out.dtype:
        raise ValueError(
            f"The image holds {values.dtype}{list(values.shape)}, not {out.dtype}"
            f'{list(out.shape)}. Read it with F.Image({values.shape}, "{values.dtype}").'
        )
    out[...] = values
