"""Makes a `str` of each of many spans of UTF-8. Importing this loads numba.

Only allocating them needs the GIL. Waiting for memory, which takes longer, is done without it.
"""

from typing import Any

import numpy as np
from numba import types
from numpy.typing import NDArray

from jaxdata.runtime.intrinsics import bytes_at, move, prefetch, put, word_at
from jaxdata.runtime.jit import kernel, uncounted, with_gil

_word: Any = types.int64
_external: Any = types.ExternalFunction
_blank_str = _external("PyUnicode_New", _word(_word, types.uint32))
_decoded = _external("PyUnicode_DecodeUTF8", _word(_word, _word, _word))
_release = _external("Py_DecRef", types.void(_word))
_clear_error = _external("PyErr_Clear", types.void())
# How far into an ASCII `str` its characters start. Only a closing zero follows them.
# It is a new one, since Python 3.11 counts any wide copy that a library has asked of an old one.
_HEADER = b"new".decode().__sizeof__() - len("new") - 1
_ASCII_END = 128
# For a shorter one, a second visit costs more than it spares.
_LEAST_DEFERRED_BYTES = 128
_SPANS_AHEAD = 4
_LINE_BYTES = 64


def strings_at(spans: NDArray[np.int64]) -> NDArray[Any] | None:
    """For each address and length its text, or `None` if that is negative. `None` unless UTF-8."""
    strings = np.empty(len(spans), object)
    is_deferred = np.zeros(len(spans), np.bool_)
    is_long = spans[:, 1].sum() >= _LEAST_DEFERRED_BYTES * len(spans)
    if is_long:
        _find_ascii(spans, is_deferred)
    if not _allocate(spans, is_deferred, strings.ctypes.data):
        return None
    if is_long:
        _fill(spans, is_deferred, strings.ctypes.data, _HEADER)
    return strings


@uncounted
@kernel
def _find_ascii(spans: NDArray[np.int64], is_deferred: NDArray[np.bool_]) -> None:
    for row in range(len(spans)):
        ahead = min(row + _SPANS_AHEAD, len(spans) - 1)
        for offset in range(0, min(spans[ahead, 1], 32 * _LINE_BYTES), _LINE_BYTES):
            prefetch(spans[ahead, 0] + offset)
        if spans[row, 1] >= _LEAST_DEFERRED_BYTES:
            text, seen = bytes_at(spans[row, 0], spans[row, 1]), np.uint8(0)
            for at in range(len(text)):
                seen = np.uint8(seen | text[at])
            is_deferred[row] = seen < _ASCII_END


@uncounted
@with_gil
def _allocate(spans: NDArray[np.int64], is_deferred: NDArray[np.bool_], address: int) -> bool:
    """Replaces the objects in the array at `address`. Those deferred are left blank."""
    slots = bytes_at(address, 8 * len(spans))
    for row in range(len(spans)):
        prefetch(spans[min(row + 4 * _SPANS_AHEAD, len(spans) - 1), 0])
        start, size = spans[row, 0], spans[row, 1]
        if size < 0:
            continue
        made = _blank_str(size, _ASCII_END - 1) if is_deferred[row] else _decoded(start, size, 0)
        if not made:
            _clear_error()
            return False
        _release(np.int64(word_at(slots, 8 * row)))
        put(slots, 8 * row, made)
    return True


@uncounted
@kernel
def _fill(
    spans: NDArray[np.int64], is_deferred: NDArray[np.bool_], address: int, header: int
) -> None:
    slots = bytes_at(address, 8 * len(spans))
    for row in range(len(spans)):
        if is_deferred[row]:
            move(np.int64(word_at(slots, 8 * row)) + header, spans[row, 0], spans[row, 1])
