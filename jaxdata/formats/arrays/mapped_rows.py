"""Copies rows out of a mapped file that may be cut short at any moment.

Touching a page that is gone kills a process. When Linux does the copying, it returns an error.
"""

import ctypes
import functools
import os
from typing import Any

import numpy as np

from jaxdata.core.batches import owned
from jaxdata.indices import Array, Indices
from jaxdata.runtime.buffers import empty

# The system's limits on one call are this many stretches, and twice this many bytes.
_MOST_STRETCHES = 1024
_MOST_BYTES = 1 << 30


def copied_rows(mapped: Array, indices: Indices) -> Array | None:
    """`mapped[indices]`, or `None` if some of their pages cannot be read."""
    size, within = _stretches(mapped)
    if size > _MOST_BYTES or not _system_copies():
        return owned(mapped[indices])
    rows = empty((len(indices), *mapped.shape[1:]), mapped.dtype)
    starts = (mapped.ctypes.data + indices * mapped.strides[0])[:, None] + within
    if not _copy(starts.ravel(), size, rows):
        return None
    return rows if rows.dtype.isnative and rows.dtype.kind not in "SU" else owned(rows)


def _stretches(array: Array) -> tuple[int, Indices]:
    """The size of the unbroken stretches that make a row, and where each lies in the row."""
    size, axes = array.itemsize, list(zip(array.shape[1:], array.strides[1:], strict=True))
    while axes and (axes[-1][1] == size or axes[-1][0] == 1):
        size *= axes.pop()[0]
    within = np.zeros(1, np.int64)
    for length, stride in axes:
        within = np.add.outer(within, np.arange(length) * stride).ravel()
    return size, within


def _copy(addresses: Indices, size: int, target: Array) -> bool:
    """Puts the `size` bytes at each address into `target`, end to end."""
    sources = np.empty((len(addresses), 2), np.uintp)
    sources[:, 0], sources[:, 1] = addresses, size
    write, process, address = _write_to_process(), os.getpid(), target.ctypes.data
    step = min(_MOST_STRETCHES, _MOST_BYTES // size)
    for first in range(0, len(sources), step):
        some = sources[first : first + step]
        place = (ctypes.c_size_t * 2)(address + first * size, len(some) * size)
        if write(process, some.ctypes.data, len(some), place, 1, 0) != len(some) * size:
            return False
    return True


@functools.cache
def _write_to_process() -> Any:
    function = ctypes.CDLL(None).process_vm_writev
    stretches = ctypes.c_void_p, ctypes.c_ulong
    function.argtypes = ctypes.c_int, *stretches, *stretches, ctypes.c_ulong
    function.restype = ctypes.c_ssize_t
    return function


@functools.cache
def _system_copies() -> bool:
    """Other systems lack the call, and a sandbox may refuse it."""
    source, target = np.zeros((2, 1), np.uint8)
    try:
        return _copy(np.array([source.ctypes.data]), 1, target)
    except AttributeError:
        return False
