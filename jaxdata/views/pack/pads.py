"""The setting `pad`, for each column."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxdata.core.batches import TEXT_OR_OBJECT_KINDS
from jaxdata.indices import Array
from jaxdata.views.lengths import columns_of


def pads_of(pad: Any, blanks: Any) -> list[Array]:
    """The padding of each column, as an array of one value."""
    dtypes = {name: blank.dtype for name, blank in columns_of(blanks).items()}
    if not isinstance(pad, Mapping):
        pad = {name: pad for name, dtype in dtypes.items() if dtype != np.bool_}
    for name in pad.keys() - dtypes.keys():
        raise ValueError(f"pad names {name!r}, but the columns are {list(dtypes)}.")
    pads = []
    for name, dtype in dtypes.items():
        if dtype.kind in TEXT_OR_OBJECT_KINDS or dtype.itemsize > 8:
            raise TypeError(f"pack joins numbers of up to 64 bits, but column {name!r} is {dtype}.")
        value = pad.get(name, 0)
        if not isinstance(value, int | float | np.number | np.bool_):
            raise TypeError(f"pad must be a number, or a dict of numbers by column, not {value!r}.")
        with np.errstate(all="ignore"):
            pads.append(np.array([value]).astype(dtype))
        if dtype.kind in "biu" and pads[-1].item() != value:
            raise ValueError(
                f"pad={value} does not fit column {name!r}, which is {dtype}. "
                'Pad each column on its own, as in pad={"tokens": 50256}.'
            )
    return pads
