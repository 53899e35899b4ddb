"""Memory for batches, and for caches that give it back in parts."""

import ctypes
import functools
import math
import mmap
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

_ALIGNMENT = 64
_LEAST_REUSED = 1 << 17
_MOST_SPARE_BYTES = 128 << 20

# Memory that no array refers to any more, oldest first. Faulting new memory in costs as much as
# filling it. Threads and the garbage collector both come here, so there is no lock, and only
# operations that are atomic.
_spare: dict[int, mmap.mmap] = {}
_reusers: set[object] = set()


def empty(shape: Sequence[int], dtype: DTypeLike) -> NDArray[Any]:
    """`np.empty`, aligned so that a CPU device can take the memory over without a copy."""
    dtype = np.dtype(dtype)
    if dtype.hasobject:
        return np.empty(shape, dtype)
    nbytes = int(math.prod(shape)) * dtype.itemsize + _ALIGNMENT
    reused = _reusers and _LEAST_REUSED <= nbytes <= _MOST_SPARE_BYTES // 2
    memory = _lease(nbytes) if reused else np.empty(nbytes, np.uint8)
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory.data))  # quicker than numpy's
    return np.ndarray(shape, dtype, memory, -address % _ALIGNMENT)


@contextmanager
def reusing() -> Iterator[None]:
    """Keeps freed memory for reuse while any thread is in here, and then gives it back."""
    _raise_mmap_threshold()
    _reusers.add(entry := object())
    try:
        yield
    finally:
        _reusers.discard(entry)
        if not _reusers:
            _spare.clear()


@functools.cache
def _raise_mmap_threshold() -> None:
    """Once a block this large is freed, glibc reuses smaller ones rather than map each anew.

    That doubles the speed of a transform on CPU devices, whose results XLA allocates.
    """
    np.empty(31 << 20, np.uint8)


def reserve(shape: Sequence[int], dtype: np.dtype[Any]) -> NDArray[Any]:
    """`np.empty`, in which numbers take memory only from when they are written until `release`."""
    if dtype.hasobject:
        return np.empty(shape, dtype)
    return np.ndarray(shape, dtype, _mapped(max(math.prod(shape) * dtype.itemsize, 1)))


def release(array: NDArray[Any], start: int, stop: int) -> None:
    """Frees these rows of a reserved array. They hold anything afterwards."""
    if not isinstance(block := array.base, mmap.mmap):
        array[start:stop] = np.empty((), array.dtype)
        return
    first, last = (
        -(-start * array.strides[0] // mmap.PAGESIZE),
        stop * array.strides[0] // mmap.PAGESIZE,
    )
    if first < last:
        with suppress(AttributeError, OSError):
            block.madvise(mmap.MADV_NOHUGEPAGE)  # or Linux would fill the gap again
        block.madvise(mmap.MADV_DONTNEED, first * mmap.PAGESIZE, (last - first) * mmap.PAGESIZE)


def _lease(nbytes: int) -> NDArray[np.uint8]:
    """Memory that becomes spare once its last view, or a JAX array over one, is gone."""
    grain = 1 << (nbytes.bit_length() - 3)
    nbytes += -nbytes % grain
    for key, block in reversed(_spare.copy().items()):
        if nbytes <= len(block) <= 2 * nbytes and _spare.pop(key, None) is block:
            break
    else:
        block = _mapped(nbytes)
    lease = np.frombuffer(block, np.uint8)
    weakref.finalize(lease, _keep_spare, block).atexit = False
    return lease


def _mapped(nbytes: int) -> mmap.mmap:
    """Memory from the system itself, which gets it back when it is freed, as malloc's may not."""
    block = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # Only Linux has them, and not every build.
        block.madvise(mmap.MADV_HUGEPAGE)
    return block


def _keep_spare(block: mmap.mmap) -> None:
    if not _reusers:
        return
    _spare[id(block)] = block
    total = 0
    for key, each in reversed(_spare.copy().items()):
        if (total := total + len(each)) > _MOST_SPARE_BYTES:
            _spare.pop(key, None)
