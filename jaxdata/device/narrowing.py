"""Fits columns to the dtypes that JAX keeps, which would otherwise wrap or overflow in silence."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxdata.core.batches import column_name
from jaxdata.errors import DataError
from jaxdata.indices import Array
from jaxdata.runtime.buffers import empty

_NARROWER = {
    np.dtype(wide): np.dtype(narrow)
    for wide, narrow in [("i8", "i4"), ("u8", "u4"), ("f8", "f4"), ("c16", "c8")]
}


def stays_on_host(dtype: Any) -> bool:
    """Whether a column holds what no device can: bytes, text, ragged rows, dates or records."""
    return dtype.kind in "OSUTmM" or dtype.names is not None


def device_dtype(dtype: Any, x64: bool) -> Any:
    return dtype if x64 else _NARROWER.get(dtype, dtype)


def narrow(column: Array, path: Sequence[Any], x64: bool) -> Array:
    """`column` in its device dtype. Raises if a value does not fit."""
    dtype = device_dtype(column.dtype, x64)
    if dtype == column.dtype:
        return column
    narrowed = empty(column.shape, dtype)
    with np.errstate(all="ignore"):
        np.copyto(narrowed, column, casting="unsafe")
    if dtype.kind in "iu":
        lost = narrowed != column
    elif (lost := np.isinf(narrowed)).any():
        lost &= np.isfinite(column)
    if lost.any():
        raise DataError(
            f"the {column.dtype} value {column[lost][0]} does not fit {dtype}, which JAX would "
            'store it as. Call jax.config.update("jax_enable_x64", True), convert the column in '
            "a map, or leave it out with select.",
            column=column_name(path),
        )
    return narrowed
