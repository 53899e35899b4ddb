"""What kernels need of the C library to read files. Addresses are plain integers."""

import os
import sys
from typing import Any

import numpy as np
from numba import types

from jaxdata.runtime.intrinsics import address_of, stack_bytes, word_at
from jaxdata.runtime.jit import inlined
from jaxdata.storage.file import MOST_PREAD_BYTES


def _libc(name: str, result: Any, *arguments: Any) -> Any:
    return types.ExternalFunction(name, result(*arguments))


_INT, _WORD = types.int32, types.int64
close = _libc("close", _INT, _INT)
_open = _libc("open", _INT, _WORD, _INT)
_pread = _libc("pread", _WORD, _INT, _WORD, _WORD, _WORD)
_OPEN_FLAGS = os.O_RDONLY | os.O_CLOEXEC

# A file's status takes up to 256 bytes. Linux's statx has one layout on every processor.
if sys.platform == "linux":
    _statx = _libc("statx", _INT, _INT, _WORD, _INT, _INT, _WORD)
    _fadvise = _libc("posix_fadvise", _INT, _INT, _WORD, _WORD, _INT)
    _WILL_NEED = os.POSIX_FADV_WILLNEED
    _AT_FDCWD, _STATX_MTIME_AND_SIZE = -100, 0x240
    _SIZE_AT, _MTIME_AT = 40, 112

    @inlined
    def _stat(path: int, status: int) -> Any:
        return _statx(_AT_FDCWD, path, 0, _STATX_MTIME_AND_SIZE, status)

    @inlined
    def announce(path: int, offset: int, length: int) -> None:
        """Has the system start on a read that is to come."""
        descriptor = open_for_reading(path)
        if descriptor >= 0:
            _fadvise(descriptor, offset, length, _WILL_NEED)
            close(descriptor)
else:
    _stat = _libc("stat", _INT, _WORD, _WORD)
    _SIZE_AT, _MTIME_AT = 96, 48

    @inlined
    def announce(path: int, offset: int, length: int) -> None:
        """macOS has no posix_fadvise."""


@inlined
def open_for_reading(path: int) -> Any:
    """A descriptor, or a negative number."""
    return _open(path, _OPEN_FLAGS)


@inlined
def read_exactly(descriptor: int, offset: int, length: int, target: int) -> bool:
    while length > 0:
        done = _pread(descriptor, target, min(length, MOST_PREAD_BYTES), offset)
        if done <= 0:
            return False
        offset, length, target = offset + done, length - done, target + done
    return True


@inlined
def is_unchanged(path: int, size: int, mtime_ns: int) -> Any:
    status = stack_bytes()
    if _stat(path, address_of(status)) != 0:
        return False
    seconds, rest = np.int64(word_at(status, _MTIME_AT)), np.int64(word_at(status, _MTIME_AT + 8))
    found = seconds * 1_000_000_000 + (rest & 0xFFFFFFFF)
    return np.int64(word_at(status, _SIZE_AT)) == size and found == mtime_ns
