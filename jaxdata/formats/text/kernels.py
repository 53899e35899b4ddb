"""Finds where rows start and end, and which columns of a table hold plain numbers.

Each kernel that takes `out` fills it with each row's start, end and flaw, and returns how many
whole rows it found. With `final`, the end of the data ends a row too.
"""

from typing import Any

import numpy as np

from jaxdata.formats.text.cells import SAFE_DIGITS, short_number_at
from jaxdata.indices import Array
from jaxdata.runtime.intrinsics import bits_equal, byte_at, count_bits, lowest_bit
from jaxdata.runtime.jit import inlined, kernel, uncounted, with_gil

# A CSV row that has the wrong number of fields has that number as its flaw.
TOO_DEEP, NO_OBJECT, OPEN_QUOTE, STRAY_QUOTE = -1, -2, -3, -4
_LF, _CR, _SPACE, _QUOTE, _COMMA, _BACKSLASH, _BRACKET_END, _BRACE, _BRACE_END = b'\n\r ",\\]{}'
_MINUS, _PLUS, _POINT, _ZERO, _E, _TAB = b"-+.0e\t"
# What a CSV column holds, each of which includes those before it. PADDED starts as 007 does.
EMPTY, INTEGERS, DECIMALS, OTHER, PADDED = range(5)
_STRIDE = 64
# Setting this bit turns brackets into braces.
_CURLY = 32


@inlined
def _add(out: Array, count: int, start: int, end: int, flaw: int) -> int:
    if count < len(out):
        out[count, 0], out[count, 1], out[count, 2] = start, end, flaw
    return count + 1


@inlined
def _value_end(data: Array, at: int, end: int) -> tuple[int, int]:
    """Where a JSON value ends, or -1 if it goes on, and how deep it is."""
    depth = deepest = 0
    quoted = False
    while at < end:
        byte = byte_at(data, at)
        at += 1
        if quoted:
            at += byte == _BACKSLASH
            quoted = byte != _QUOTE
        elif byte == _QUOTE:
            quoted = True
        elif byte | _CURLY == _BRACE:
            depth += 1
            deepest = max(deepest, depth)
        elif byte | _CURLY == _BRACE_END or (byte == _COMMA and not depth):
            depth -= 1
            if depth <= 0:
                return at + depth, deepest
    return -1, deepest


@uncounted
@with_gil
def count_lines(data: Array, end: int) -> Any:
    count = 0
    for at in range(0, end - _STRIDE + 1, _STRIDE):
        count += count_bits(bits_equal(data, at, _LF))
    for at in range(end - end % _STRIDE, end):
        count += byte_at(data, at) == _LF
    return count


@inlined
def _line_end(data: Array, at: int) -> tuple[int, int]:
    """Where a line ends, and how many brackets and braces open in it."""
    opened = 0
    while at + _STRIDE <= len(data):
        breaks = some = np.uint8(0)
        for offset in range(_STRIDE):  # which the compiler does all at once
            byte = np.uint8(byte_at(data, at + offset))
            breaks = np.uint8(breaks | (byte == _LF))
            some = np.uint8(some + (np.uint8(byte | _CURLY) == _BRACE))
        if breaks:
            break
        at, opened = at + _STRIDE, opened + int(some)
    while at < len(data) and byte_at(data, at) != _LF:
        at, opened = at + 1, opened + (byte_at(data, at) | _CURLY == _BRACE)
    return at, opened


@uncounted
@kernel
def json_lines(data: Array, final: bool, most_depth: int, out: Array) -> Any:
    count = start = 0
    while start < len(data):
        # Counting is many times quicker than following strings, and mostly settles the depth.
        end, opened = _line_end(data, start)
        if end == len(data) and not final:
            break
        while start < end and byte_at(data, start) <= _SPACE:
            start += 1
        if start < end:
            flaw = 0 if byte_at(data, start) == _BRACE else NO_OBJECT
            if opened > most_depth:
                at = start
                while not flaw and 0 <= at < end:
                    after, depth = _value_end(data, at, end)
                    flaw = TOO_DEEP if depth > most_depth else 0
                    at = after + (after == at)
            count = _add(out, count, start, end, flaw)
        start = end + 1
    return count


@uncounted
@kernel
def json_elements(data: Array, final: bool, most_depth: int, out: Array) -> Any:
    """The data starts inside an array, between two elements."""
    count = start = 0
    while start < len(data):
        byte = byte_at(data, start)
        if byte <= _SPACE or byte == _COMMA or byte == _BRACKET_END:  # noqa: SIM109
            start += 1
            continue
        end, depth = _value_end(data, start, len(data))
        if end < 0 and not final:
            break
        end = len(data) if end < 0 else max(end, start + 1)
        flaw = NO_OBJECT if byte != _BRACE else TOO_DEEP if depth > most_depth else 0
        count = _add(out, count, start, end, flaw)
        start = end
    return count


@uncounted
@kernel
def csv_rows(data: Array, final: bool, separator: int, quote: int, width: int, out: Array) -> Any:
    """Rows of `width` fields, or of any number if that is 0. Empty rows are left out."""
    count = start = at = flaw = separators = 0
    size = len(data)
    while at < size + final:
        while at + _STRIDE <= size:
            marks = bits_equal(data, at, quote) | bits_equal(data, at, _LF)
            marks |= bits_equal(data, at, _CR)
            separators += count_bits(
                bits_equal(data, at, separator) & ~marks & marks - np.uint64(1)
            )
            at += lowest_bit(marks)
            if marks:
                break
        if at == size and not final:
            break
        byte = byte_at(data, at) if at < size else _LF
        separators += byte == separator
        if byte == _LF or byte == _CR:  # noqa: SIM109
            first = start
            while first < at and (
                byte_at(data, first) <= _SPACE or byte_at(data, first) == separator
            ):
                first += 1
            if first < at:
                misfit = separators + 1 if width and separators + 1 != width else 0
                count = _add(out, count, start, at, flaw or misfit)
            start, flaw, separators = at + 1, 0, 0
        elif byte == quote and (at == start or byte_at(data, at - 1) == separator):
            after = quote
            while after == quote:  # two stand for one
                at += 1
                while at < size and byte_at(data, at) != quote:
                    at += 1
                after = byte_at(data, at + 1) if at + 1 < size else _LF
                at += after == quote
            if at >= size:
                return _add(out, count, start, size, OPEN_QUOTE) if final else count
            while after == _SPACE != separator:
                at += 1
                after = byte_at(data, at + 1) if at + 1 < size else _LF
            if after > _CR and after != separator:
                flaw = STRAY_QUOTE
        at += 1
    return count


@inlined
def _digits_end(data: Array, at: int) -> int:
    while at < len(data) and np.uint8(byte_at(data, at) - _ZERO) < 10:
        at += 1
    return at


@inlined
def _is_at(data: Array, at: int, byte: int) -> bool:
    return bool(at < len(data) and byte_at(data, at) == byte)


@inlined
def _is_padded(data: Array, at: int, separator: int, quote: int) -> bool:
    """Whether a field's first digit is a zero before another, past any quote, space and sign."""
    while at < len(data):
        byte = byte_at(data, at)
        if byte == separator or byte not in (quote, _SPACE, _TAB, _MINUS, _PLUS):
            break
        at += 1
    return bool(_is_at(data, at, _ZERO) and _digits_end(data, at) > at + 1)


@uncounted
@kernel
def csv_numbers(data: Array, separator: int, quote: int, holds: Array) -> Any:
    """Raises each column's entry in `holds` to what its fields are, and counts the rows.

    It knows only the plainest numbers, and spares pyarrow the work of converting them for a type.
    """
    rows = column = at = 0
    size = len(data)
    while at < size:
        start, first = at, at + _is_at(data, at, _MINUS)
        _, whole, length = short_number_at(data, first)
        if length and byte_at(data, first + length) == separator and column < len(holds):
            is_padded = (whole > 1) & (byte_at(data, first) == _ZERO)
            kind = max(INTEGERS + (length > whole), PADDED * is_padded)
            holds[column] = max(holds[column], kind)
            rows, column, at = rows + (not column), column + 1, first + length + 1
            continue
        at = _digits_end(data, first)
        kind = EMPTY if at == start else INTEGERS if 0 < at - first <= SAFE_DIGITS else OTHER
        if kind == INTEGERS and _is_at(data, at, _POINT):
            kind, at = DECIMALS, _digits_end(data, at + 1)
        if kind and _is_at(data, at, _E) and _is_at(data, at + 1, _MINUS):
            end = _digits_end(data, at + 2)
            kind, at = max(kind, DECIMALS if 2 < end - at < 5 else OTHER), end
        opens = quoted = False
        byte = _LF
        while at < size:
            byte = byte_at(data, at)
            if not quoted and (byte == separator or byte == _LF or byte == _CR):  # noqa: SIM109
                break
            opens |= at == start and byte == quote
            quoted ^= opens and byte == quote
            kind, at = OTHER, at + 1
        if column < len(holds):
            kind = PADDED if _is_padded(data, start, separator, quote) else kind
            holds[column] = max(holds[column], kind)
        rows += not column and (at > start or byte == separator)
        column = column + 1 if byte == separator else 0
        at += 1
    return rows


@uncounted
@kernel
def separated(data: Array, final: bool, separator: Array, out: Array) -> Any:
    """Rows with their separators, in which a line break may also be CRLF."""
    count = start = at = 0
    size, first = len(data), byte_at(separator, 0)
    while at < size:
        at += 1
        if byte_at(data, at - 1) != first:
            continue
        end, matched = at, 1
        while matched < len(separator) and end < size:
            wanted = byte_at(separator, matched)
            end += wanted == _LF and byte_at(data, end) == _CR and end + 1 < size
            if byte_at(data, end) != wanted:
                break
            end, matched = end + 1, matched + 1
        if matched == len(separator):
            count = _add(out, count, start, end, 0)
            start = at = end
    return _add(out, count, start, size, 0) if final and start < size else count
