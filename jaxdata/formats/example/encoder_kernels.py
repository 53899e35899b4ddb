"""The compiled loops that write protobuf. Each takes and gives `encoder.ByteStrings`."""

from typing import Any

import numpy as np

from jaxdata.indices import Array
from jaxdata.runtime.intrinsics import copy
from jaxdata.runtime.jit import inlined, kernel

_LONGEST_VARINT = 10


@inlined
def _put_varint(out: Array, at: int, value: int) -> int:
    rest = np.uint64(value)
    while rest >= np.uint64(0x80):
        out[at] = rest | np.uint64(0x80)
        rest >>= np.uint64(7)
        at += 1
    out[at] = rest
    return at + 1


@kernel
def varints(values: Array, bounds: Array) -> Any:
    """Each run of integers as packed varints."""
    out = np.empty(_LONGEST_VARINT * len(values), np.uint8)
    new_bounds = np.zeros_like(bounds)
    at = 0
    for row in range(len(bounds) - 1):
        for i in range(bounds[row], bounds[row + 1]):
            at = _put_varint(out, at, values[i])
        new_bounds[row + 1] = at
    return out[:at], new_bounds


@kernel
def delimit(prefix: Array, data: Array, bounds: Array) -> Any:
    """Puts `prefix` and its own length before each piece."""
    out = np.empty(len(data) + len(bounds) * (len(prefix) + _LONGEST_VARINT), np.uint8)
    new_bounds = np.zeros_like(bounds)
    at = 0
    for row in range(len(bounds) - 1):
        size = bounds[row + 1] - bounds[row]
        copy(out, at, prefix, 0, len(prefix))
        at = _put_varint(out, at + len(prefix), size)
        copy(out, at, data, bounds[row], size)
        at += size
        new_bounds[row + 1] = at
    return out[:at], new_bounds


@kernel
def interleave(data: Array, bounds: Array, out: Array, cursors: Array) -> None:
    """Copies each piece to its row's cursor, and moves the cursor on."""
    for row in range(len(cursors)):
        size = bounds[row + 1] - bounds[row]
        copy(out, cursors[row], data, bounds[row], size)
        cursors[row] += size
