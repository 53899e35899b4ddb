"""The buffers that the kernels of JSON and CSV fill, and the numbers that both read.

Importing this loads numba.
"""

from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa

from jaxdata.indices import Array
from jaxdata.runtime.intrinsics import byte_at, lowest_bit, multiply_add, word_at
from jaxdata.runtime.jit import inlined

# How a kernel reads a column. It gives one up by setting that to SKIPPED.
SKIPPED, BOOL, INTEGER, DECIMAL, TEXT = 0, 1, 2, 4, 8
WAYS = {pa.bool_(): BOOL, pa.int64(): INTEGER, pa.float64(): DECIMAL, pa.string(): TEXT}
SAFE_DIGITS = 18

_MINUS, _PLUS, _POINT, _ZERO, _E, _CAPITAL_E = b"-+.0eE"
# The powers of ten and the integers that a float holds exactly.
_POWERS = np.array([float(10**n) for n in range(23)])
_MOST_EXACT = 2**53
_DOUBT = 2.0**-40
_EACH_BYTE = 0x0101010101010101


class Cells(NamedTuple):
    """A row of each table for each column. A kernel takes them as separate arguments.

    Attributes:
        valid: A bit for each value that is no null.
        numbers: A float is held as its bits.
        ends: Where a column's first text starts in `texts`, and then where each ends.
    """

    ways: Array
    valid: Array
    numbers: Array
    ends: Array
    texts: Array

    @classmethod
    def blank(cls, ways: list[int], rows: int, text_bytes: int) -> Self:
        return cls(
            np.array(ways, np.int64),
            np.zeros((len(ways), -(-rows // 8)), np.uint8),
            np.empty((len(ways), rows), np.int64),
            np.empty((len(ways), rows + 1), np.int32),
            np.empty(text_bytes, np.uint8),
        )

    def array(self, column: int, rows: int) -> pa.Array | None:
        if (way := self.ways.item(column)) == SKIPPED:
            return None
        if way == TEXT:
            kind, parts = pa.string(), [self.ends[column], self.texts]
        elif way == BOOL:
            kind, parts = pa.bool_(), [np.packbits(self.numbers[column], bitorder="little")]
        else:
            kind, parts = pa.int64() if way == INTEGER else pa.float64(), [self.numbers[column]]
        return pa.Array.from_buffers(kind, rows, [*map(pa.py_buffer, (self.valid[column], *parts))])


@inlined
def byte_or_zero(data: Array, at: int) -> int:
    return int(byte_at(data, at)) if np.uint64(at) < np.uint64(len(data)) else 0


@inlined
def mark_valid(valid: Array, column: int, row: int) -> None:
    valid[column, row >> 3] |= 1 << (row & 7)


@inlined
def short_number_at(data: Array, at: int) -> tuple[int, int, int]:
    """Reads digits and a point at once, since a loop's end is a branch that is hard to foresee.

    Returns:
        The digits as an integer, how many come before any point, and the size of it all, which is
        0 if it starts with no digit or takes over 7 bytes.
    """
    if at + 8 > len(data):
        return 0, 0, 0
    word = int(np.int64(word_at(data, at))) ^ _ZERO * _EACH_BYTE
    others = (word + (128 - 10) * _EACH_BYTE | word) & _EACH_BYTE << 7
    whole = (lowest_bit(np.uint64(others)) >> 3) & 7
    has_point = word >> 8 * whole & 255 == _POINT ^ _ZERO
    size = (lowest_bit(np.uint64(others & others - has_point)) >> 3) & 7
    before = (1 << 8 * whole) - 1
    word = (word & before | word >> 8 & ~before) << (64 - 8 * (size - has_point) & 63)
    # Neighbours join into pairs, fours and eights.
    word = (10 * word + (word >> 8)) & 0x00FF00FF00FF00FF
    word = (100 * word + (word >> 16)) & 0x0000FFFF0000FFFF
    return (10_000 * word + (word >> 32)) & 0xFFFFFFFF, whole, size if whole else 0


@inlined
def _with_digits(data: Array, at: int, number: int) -> tuple[int, int]:
    while np.uint8(byte_or_zero(data, at) - _ZERO) < 10:
        number, at = 10 * number + byte_at(data, at) - _ZERO, at + 1
    return number, at


@inlined
def _quotient(digits: int, power: float) -> float:
    """The float nearest to it, or NaN if two are about as near."""
    high = float(digits)
    rough = high / power
    if digits <= _MOST_EXACT:
        return rough
    rest = (multiply_add(-rough, power, high) + (digits - int(high))) / power
    is_sure = rough + rest * (1 - _DOUBT) == rough + rest * (1 + _DOUBT)
    return float(rough + rest) if is_sure else np.nan


@inlined
def _bits(value: float) -> Any:
    return np.float64(value).view(np.int64)


@inlined
def number_at(data: Array, at: int, way: int) -> tuple[int, int]:
    """A number as `Cells` holds it, and where it ends. That is -1 unless it is plain and exact."""
    is_negative = int(byte_or_zero(data, at) == _MINUS)
    first, sign = at + is_negative, 1 - 2 * is_negative
    digits, whole, size = short_number_at(data, first)
    if way == INTEGER and 0 < size == whole:
        return sign * digits, first + size
    if way == DECIMAL and size and byte_at(data, first + size) not in (_E, _CAPITAL_E):
        return _bits(sign * (digits / _POWERS[max(size - whole - 1, 0)])), first + size
    digits, at = _with_digits(data, first, 0)
    count, places = at - first, 0
    if way == INTEGER or not count:
        return sign * digits, at if 0 < count <= SAFE_DIGITS else -1
    if byte_or_zero(data, at) == _POINT:
        digits, at = _with_digits(data, at + 1, digits)
        places = at - first - count - 1
        count += places
    while count > SAFE_DIGITS and byte_at(data, first) in (_ZERO, _POINT):
        count, first = count - (byte_at(data, first) == _ZERO), first + 1
    if byte_or_zero(data, at) in (_E, _CAPITAL_E):
        mark = byte_or_zero(data, at + 1)
        first = at + 1 + (mark in (_MINUS, _PLUS))
        exponent, at = _with_digits(data, first, 0)
        places += exponent if mark == _MINUS else -exponent
        places = places if 0 < at - first <= 3 else -1
    if count > SAFE_DIGITS or not 0 <= places < len(_POWERS):
        return 0, -1
    value = sign * _quotient(digits, _POWERS[places])
    return _bits(value), -1 if np.isnan(value) else at
