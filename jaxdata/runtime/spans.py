"""Makes `bytes` of large parts of a buffer without holding the GIL while they are copied."""

import ctypes

import numpy as np
from numpy.typing import NDArray

from jaxdata.runtime.intrinsics import move
from jaxdata.runtime.jit import kernel

# Given no source, it leaves the content for its caller to write.
_blank_bytes = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t)(
    ("PyBytes_FromStringAndSize", ctypes.pythonapi)
)
# How far into a `bytes` object its content starts.
_HEADER = np.frombuffer(_probe := b"probe", np.uint8).ctypes.data - id(_probe)


def large_bytes(
    data: NDArray[np.uint8], starts: NDArray[np.int64], ends: NDArray[np.int64]
) -> list[bytes]:
    sizes = ends - starts
    if not data.flags.c_contiguous or min(starts.min(), sizes.min()) < 0 or ends.max() > len(data):
        raise IndexError("A span lies outside its buffer.")
    values = [_blank_bytes(None, size) for size in sizes.tolist()]
    targets = np.fromiter(map(id, values), np.int64, len(values)) + _HEADER
    _move_each(targets, starts + data.ctypes.data, sizes)
    return values


@kernel
def _move_each(
    targets: NDArray[np.int64], sources: NDArray[np.int64], sizes: NDArray[np.int64]
) -> None:
    for at in range(len(sizes)):
        move(targets[at], sources[at], sizes[at])
