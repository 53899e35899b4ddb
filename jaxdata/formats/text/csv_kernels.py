"""Reads the plain columns of a table with a separator."""

from typing import Any

import numpy as np

from jaxdata.formats.text.cells import (
    DECIMAL,
    INTEGER,
    SKIPPED,
    TEXT,
    byte_or_zero,
    mark_valid,
    number_at,
)
from jaxdata.indices import Array
from jaxdata.runtime.intrinsics import bits_equal, byte_at, copy, lowest_bit
from jaxdata.runtime.jit import inlined, kernel, uncounted

# If pyarrow has to read a greater share of the columns anyway, it is quicker alone.
MOST_LEFT = 0.25
_LF, _CR = b"\n\r"
_STRIDE = 64
# A text's start and end share one number until the texts are copied.
_HALF = 32


@inlined
def _is_border(data: Array, at: int, separator: int) -> bool:
    return at == len(data) or byte_or_zero(data, at) in (separator, _LF, _CR)


@inlined
def _next(data: Array, at: int, one: int, other: int, third: int) -> int:
    """The next of these bytes, or the end."""
    while at + _STRIDE <= len(data):
        marks = bits_equal(data, at, one) | bits_equal(data, at, other)
        marks |= bits_equal(data, at, third)
        if marks:
            return at + int(lowest_bit(marks))
        at += _STRIDE
    while at < len(data) and byte_at(data, at) not in (one, other, third):
        at += 1
    return at


@inlined
def _field_end(data: Array, at: int, separator: int, quote: int) -> int:
    """That of a quoted field is after its closing quote, or beyond the data if it has none."""
    if byte_or_zero(data, at) != quote:
        return int(_next(data, at, separator, _LF, _CR))
    while byte_or_zero(data, at) == quote:  # two stand for one
        at = _next(data, at + 1, quote, quote, quote) + 1
    return at


@inlined
def _unquote(data: Array, at: int, end: int, quote: int, out: Array, size: int) -> int:
    is_quoted = int(at < end and byte_at(data, at) == quote)
    at, end = at + is_quoted, end - is_quoted
    while at < end:
        stop = min(_next(data, at, quote, quote, quote) + 1, end) if is_quoted else end
        copy(out, size, data, at, stop - at)
        size, at = size + stop - at, stop + 1
    return size


@uncounted
@kernel
def fill_cells(
    data: Array,
    separator: int,
    quote: int,
    ways: Array,
    valid: Array,
    numbers: Array,
    ends: Array,
    texts: Array,
) -> Any:
    """Returns the count of rows, or 0 if it gives up. An empty field is a null."""
    row = at = size = given_up = 0
    while at < len(data):
        if byte_at(data, at) in (_LF, _CR):
            at += 1
            continue
        if row == numbers.shape[1] or given_up > MOST_LEFT * len(ways):
            return 0
        for column in range(len(ways)):
            start, way = at, ways[column]
            if way in (INTEGER, DECIMAL):
                numbers[column, row], at = number_at(data, start, way)
                if _is_border(data, at, separator):
                    mark_valid(valid, column, row)
                else:
                    at = _field_end(data, start, separator, quote)
                    ways[column] = way if at == start else SKIPPED
                    given_up += at != start
            else:
                at = _field_end(data, start, separator, quote)
                numbers[column, row] = start << _HALF | at
                ways[column] = way if way == TEXT else SKIPPED
            goes_on = byte_or_zero(data, at) == separator
            if goes_on != (column + 1 < len(ways)) or not _is_border(data, at, separator):
                return 0
            at += 1
        row += 1
    for column in range(len(ways)):
        ends[column, 0] = size
        for place in range(row if ways[column] == TEXT else 0):
            span = numbers[column, place]
            size = _unquote(data, span >> _HALF, int(np.int32(span)), quote, texts, size)
            ends[column, place + 1] = size
            if size > ends[column, place]:
                mark_valid(valid, column, place)
    return row
