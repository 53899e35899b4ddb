"""Memory for batches, and for caches that give it back in parts."""

import ctypes
import functools
import math
import mmap
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from threading import get_ident
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

_ALIGNMENT = 64
_LEAST_REUSED = 1 << 17
_USUAL_SPARE_BYTES = 128 << 20
# Where blocks are large, there is room for this many of the largest.
_LEAST_SPARE_BLOCKS = 4

# Memory that no array refers to any more, oldest first. Faulting new memory in costs as much as
# filling it. Threads and the garbage collector both come here, so there is no lock, and only
# operations that are atomic.
_spare: dict[int, mmap.mmap] = {}
# The blocks in use, with the weak reference that gives each back, and the thread that took it.
_leases: dict[int, tuple[object, mmap.mmap, int]] = {}
# The threads that are in `reusing`.
_reusers: set[int] = set()


def empty(shape: Sequence[int], dtype: DTypeLike) -> NDArray[Any]:
    """`np.empty`, aligned so that a CPU device can take the memory over without a copy."""
    dtype = np.dtype(dtype)
    if dtype.hasobject:
        return np.empty(shape, dtype)
    nbytes = int(math.prod(shape)) * dtype.itemsize + _ALIGNMENT
    if nbytes >= _LEAST_REUSED and _is_reused(nbytes, thread := get_ident()):
        block = _spare_block(nbytes)
        # Every view refers to this array, and so does a JAX array over one.
        array: NDArray[Any] = np.ndarray(shape, dtype, block)
        lease = weakref.ref(array, _keep_spare)
        _leases[id(lease)] = lease, block, thread
        return array
    memory = np.empty(nbytes, np.uint8)
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory.data))  # quicker than numpy's
    return np.ndarray(shape, dtype, memory, -address % _ALIGNMENT)


@contextmanager
def reusing() -> Iterator[None]:
    """Keeps freed memory for reuse while any thread is in here. Each gives it back on leaving."""
    _raise_mmap_threshold()
    _reusers.add(get_ident())
    try:
        yield
    finally:
        _reusers.discard(get_ident())
        _spare.clear()


def _is_reused(nbytes: int, thread: int) -> bool:
    """Other threads' large arrays are no batches, and would be kept for nothing."""
    return thread in _reusers or (bool(_reusers) and nbytes <= _USUAL_SPARE_BYTES // 2)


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


def _spare_block(nbytes: int) -> mmap.mmap:
    grain = 1 << (nbytes.bit_length() - 3)
    nbytes += -nbytes % grain
    for key, block in reversed(_spare.copy().items()):
        if nbytes <= len(block) <= 2 * nbytes and _spare.pop(key, None) is block:
            return block
    return _mapped(nbytes)


def _mapped(nbytes: int) -> mmap.mmap:
    """Memory from the system itself, which gets it back when it is freed, as malloc's may not."""
    block = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # Only Linux has them, and not every build.
        block.madvise(mmap.MADV_HUGEPAGE)
    return block


def _keep_spare(lease: object) -> None:
    _, block, thread = _leases.pop(id(lease))
    if not _is_reused(len(block), thread):
        return
    _spare[id(block)] = block
    spare = _spare.copy()
    if sum(map(len, spare.values())) <= _USUAL_SPARE_BYTES:
        return
    sizes = list(map(len, spare.values()))
    excess = sum(sizes) - max(_USUAL_SPARE_BYTES, _LEAST_SPARE_BLOCKS * max(sizes, default=0))
    for key, size in zip(spare, sizes, strict=True):
        if excess <= 0:
            break
        _spare.pop(key, None)
        excess -= size
