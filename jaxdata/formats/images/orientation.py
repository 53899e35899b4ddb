"""The eight ways in which EXIF says that an image is turned."""

from typing import Any

import numpy as np

from jaxdata.indices import Array

# What each orientation needs to be upright, in this order.
TRANSPOSED, MIRRORED, UPSIDE_DOWN = (5, 6, 7, 8), (2, 3, 6, 7), (3, 4, 7, 8)


def turned_size(height: int, width: int, orientation: int) -> tuple[int, int]:
    """The upright size of a stored one, or the other way round."""
    return (width, height) if orientation in TRANSPOSED else (height, width)


def as_stored(upright: Any, orientation: int) -> Any:
    """A view of an upright image, turned as the file has it."""
    view = upright[::-1] if orientation in UPSIDE_DOWN else upright
    view = view[:, ::-1] if orientation in MIRRORED else view
    return view.swapaxes(0, 1) if orientation in TRANSPOSED else view


def as_upright(stored: Array, orientation: int) -> Array:
    """An upright copy of (height, width, channels) values, in the machine's byte order."""
    height, width, channels = stored.shape
    shape = *turned_size(height, width, orientation), channels
    upright = np.empty(shape, stored.dtype.newbyteorder("="))
    as_stored(upright, orientation)[...] = stored
    return upright
