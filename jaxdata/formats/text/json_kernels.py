"""Finds the top-level members of JSON objects, and copies their values out.

Only strict JSON is taken, and a place of -1 stands for anything else. Other parsers judge that.
"""

from typing import Any

import numpy as np

from jaxdata.formats.text.cells import (
    BOOL,
    DECIMAL,
    INTEGER,
    SAFE_DIGITS,
    SKIPPED,
    TEXT,
    mark_valid,
    number_at,
)
from jaxdata.formats.text.cells import byte_or_zero as _byte
from jaxdata.indices import Array
from jaxdata.runtime.intrinsics import (
    bits_below,
    bits_equal,
    byte_at,
    copy,
    lowest_bit,
    stack_bytes,
)
from jaxdata.runtime.jit import inlined, kernel, uncounted

# A key holds some of the ways of `Cells`, as bits, or lists, objects and large numbers.
OTHER = 16
# A key: where it first lies with its quotes, what it holds, its last row, and its values' size.
KEY_START, KEY_END, HOLDS, LAST_ROW, BYTES, KEY_FIELDS = range(6)
# A member: its row, its key, and where its value lies.
ROW, KEY, START, END, MEMBER_FIELDS = range(5)

_TAB, _LF, _CR, _SPACE, _QUOTE, _COMMA, _COLON, _BACKSLASH = b'\t\n\r ",:\\'
_BRACE, _BRACE_END, _MINUS, _PLUS, _POINT, _ZERO, _A, _E, _N, _U = b"{}-+.0aenu"
# Setting this bit turns brackets into braces, and capitals into small letters.
_LOWER = 32
_STRIDE = 64
# How many bytes of a character may lie before a block.
_OVERLAP = 3
# If these first rows are mostly lists and objects, pyarrow alone is quicker.
_TRIAL_ROWS = 8
_NULL, _TRUE, _FALSE = (np.frombuffer(word, np.uint8) for word in (b"null", b"true", b"false"))
_ESCAPES = np.zeros(256, np.uint8)
_ESCAPES[[*b'"\\/bfnrt']] = [*b'"\\/\b\f\n\r\t']
_HEXADECIMAL = np.full(256, -1)
_HEXADECIMAL[[*b"0123456789abcdefABCDEF"]] = [*range(16), *range(10, 16)]


@inlined
def _past_spaces(data: Array, at: int) -> int:
    while _byte(data, at) == _SPACE or _byte(data, at) == _TAB:
        at += 1
    return at


@inlined
def _past_digits(data: Array, at: int) -> int:
    while 0 <= _byte(data, at) - _ZERO < 10:
        at += 1
    return at


@inlined
def _has(data: Array, at: int, other: Array, start: int, end: int) -> bool:
    """Whether `other[start:end]` lies at this place."""
    while start < end and _byte(data, at) == byte_at(other, start):
        at, start = at + 1, start + 1
    return start == end


@inlined
def _code_unit(data: Array, at: int) -> int:
    """The number in an escape of four hexadecimal digits, or else a negative one."""
    if at + 6 > len(data) or byte_at(data, at) != _BACKSLASH or byte_at(data, at + 1) != _U:
        return -1
    unit = 0
    for place in range(2, 6):
        unit = unit << 4 | _HEXADECIMAL[byte_at(data, at + place)]
    return unit


@inlined
def _escape(data: Array, at: int) -> tuple[int, int]:
    """The code point of the escape at a backslash, and where it ends."""
    simple = int(_ESCAPES[_byte(data, at + 1)])
    if simple:
        return simple, at + 2
    high = _code_unit(data, at)
    if high >> 11 != 0xD800 >> 11:
        return high, at + 6 if high >= 0 else -1
    low = _code_unit(data, at + 6) - 0xDC00
    is_pair = high < 0xDC00 and 0 <= low < 0x400
    return 0x10000 + ((high - 0xD800) << 10) + low, at + 12 if is_pair else -1


@inlined
def _is_utf8_block(data: Array, at: int) -> bool:
    """Checks 64 bytes but the first three. As signed numbers, those beyond ASCII are lowest."""
    high = bits_below(data, at, 0)
    if not high:
        return True
    follows = bits_below(data, at, 0xC0)
    leads = high & ~follows
    due = leads << 1 | (high & ~bits_below(data, at, 0xE0)) << 2
    due |= (high & ~bits_below(data, at, 0xF0)) << 3
    bad = due ^ follows | leads & bits_below(data, at, 0xC2) | high & ~bits_below(data, at, 0xF5)
    # Longer spellings than needed, surrogates, and what lies beyond the last code point.
    below_a0, below_90 = bits_below(data, at, 0xA0), bits_below(data, at, 0x90)
    bad |= bits_equal(data, at, 0xE0) << 1 & below_a0 | bits_equal(data, at, 0xED) << 1 & ~below_a0
    bad |= bits_equal(data, at, 0xF0) << 1 & below_90 | bits_equal(data, at, 0xF4) << 1 & ~below_90
    return not bad >> _OVERLAP


@inlined
def _is_utf8(data: Array) -> bool:
    is_good, padded = True, stack_bytes()
    for at in range(-_OVERLAP, len(data) - _OVERLAP + 1, _STRIDE - _OVERLAP):
        if 0 <= at <= len(data) - _STRIDE:
            is_good &= _is_utf8_block(data, at)
        else:
            for place in range(_STRIDE):
                padded[place] = _byte(data, at + place)
            is_good &= _is_utf8_block(padded, 0)
    return is_good


@inlined
def _past_ordinary(data: Array, at: int) -> int:
    """The next quote, backslash or control character."""
    while at + _STRIDE <= len(data):
        marks = bits_equal(data, at, _QUOTE) | bits_equal(data, at, _BACKSLASH)
        marks |= bits_below(data, at, _SPACE) & ~bits_below(data, at, 0)
        if marks:
            return at + int(lowest_bit(marks))
        at += _STRIDE
    while _byte(data, at) >= _SPACE and _byte(data, at) not in (_QUOTE, _BACKSLASH):
        at += 1
    return at


@inlined
def _past_string(data: Array, at: int) -> int:
    at = _past_ordinary(data, at + 1)
    while _byte(data, at) == _BACKSLASH:
        while _byte(data, at) == _BACKSLASH:
            at = _escape(data, at)[1]
        at = _past_ordinary(data, at) if at >= 0 else -1
    return at + 1 if _byte(data, at) == _QUOTE else -1


@inlined
def _past_nested(data: Array, at: int) -> int:
    """Where its brackets balance, within the line. Only its strings are checked."""
    depth = 0
    while _byte(data, at) >= _SPACE or _byte(data, at) == _TAB:
        byte = _byte(data, at)
        at = _past_string(data, at) if byte == _QUOTE else at + 1
        depth += int(byte | _LOWER == _BRACE) - int(byte | _LOWER == _BRACE_END)
        if not depth:
            return at
    return -1


@inlined
def _number(data: Array, at: int) -> tuple[int, int]:
    first = at + (_byte(data, at) == _MINUS)
    at = _past_digits(data, first)
    is_good = at == first + 1 or (at > first and _byte(data, first) != _ZERO)
    holds, is_small = INTEGER, at - first <= SAFE_DIGITS
    if _byte(data, at) == _POINT:
        first, at = at + 1, _past_digits(data, at + 1)
        holds, is_good = DECIMAL, is_good and at > first
    if _byte(data, at) | _LOWER == _E:
        sign = _byte(data, at + 1)
        first = at + 1 + (sign == _MINUS or sign == _PLUS)  # noqa: SIM109
        at = _past_digits(data, first)
        holds, is_good = DECIMAL, is_good and at > first
        is_small &= sign == _MINUS and at - first <= 2
    return holds if is_small else OTHER, at if is_good else -1


@inlined
def _value(data: Array, at: int) -> tuple[int, int]:
    """What a value holds, and where it ends."""
    byte = _byte(data, at)
    if byte == _QUOTE:
        return TEXT, _past_string(data, at)
    if byte | _LOWER == _BRACE:
        return OTHER, _past_nested(data, at)
    if byte < _A:
        return _number(data, at)  # type: ignore[no-any-return]
    word = _NULL if byte == _N else _TRUE if byte == _TRUE[0] else _FALSE
    return BOOL * (byte != _N), at + len(word) if _has(data, at, word, 0, len(word)) else -1


@inlined
def _key_at(data: Array, at: int, keys: Array, width: int, guess: int) -> int:
    """The number of the key at this place. That of a new one, which is added, is `width`."""
    for step in range(width):
        key = guess + step - width * (guess + step >= width)
        if _has(data, at, data, keys[key, KEY_START], keys[key, KEY_END]):
            return key
    end = _past_string(data, at) if _byte(data, at) == _QUOTE and width < len(keys) else -1
    for place in range(at, end):
        end = -1 if byte_at(data, place) == _BACKSLASH else end
    if end < 0:
        return -1
    keys[width, KEY_START], keys[width, KEY_END], keys[width, LAST_ROW] = at, end, -1
    keys[width, HOLDS] = keys[width, BYTES] = 0
    return width


@uncounted
@kernel
def find_members(data: Array, keys: Array, members: Array) -> Any:
    """Fills both tables. Returns the counts of rows, keys and members, or no keys if it cannot."""
    rows = width = count = nested = at = 0
    while True:
        while _byte(data, at) in (_LF, _CR, _SPACE, _TAB):
            at += 1
        if at == len(data):
            return rows, width * _is_utf8(data), count
        if _byte(data, at) != _BRACE or (rows == _TRIAL_ROWS and 2 * nested > at):
            return 0, 0, 0
        key, first, inside = -1, count, _past_spaces(data, at + 1)
        at = inside if _byte(data, inside) == _BRACE_END else at
        while _byte(data, at) == (_BRACE if count == first else _COMMA):
            at = _past_spaces(data, at + 1)
            key = _key_at(data, at, keys, width, key + 1)
            if key < 0 or count == len(members) or keys[key, LAST_ROW] == rows:
                return 0, 0, 0
            width = max(width, key + 1)
            at = _past_spaces(data, at + keys[key, KEY_END] - keys[key, KEY_START])
            start = _past_spaces(data, at + 1) if _byte(data, at) == _COLON else -1
            holds, end = _value(data, start)
            if start < 0 or end < 0:
                return 0, 0, 0
            members[count, ROW], members[count, KEY] = rows, key
            members[count, START], members[count, END] = start, end
            keys[key, LAST_ROW] = rows
            keys[key, HOLDS] |= holds
            keys[key, BYTES] += end - start
            nested += (end - start) * (holds == OTHER)
            count, at = count + 1, _past_spaces(data, end)
        if _byte(data, at) != _BRACE_END:
            return 0, 0, 0
        at = _past_spaces(data, at + 1)
        rows, at = rows + 1, at + (_byte(data, at) == _CR)
        if at < len(data) and _byte(data, at) != _LF:
            return 0, 0, 0


@inlined
def _next_backslash(data: Array, at: int, end: int) -> int:
    while at < end and at + _STRIDE <= len(data):
        marks = bits_equal(data, at, _BACKSLASH)
        if marks:
            return min(at + int(lowest_bit(marks)), end)
        at += _STRIDE
    while at < end and byte_at(data, at) != _BACKSLASH:
        at += 1
    return min(at, end)


@inlined
def _put_utf8(out: Array, at: int, point: int) -> int:
    if point < 0x80:
        out[at] = point
        return at + 1
    more = 1 if point < 0x800 else 2 if point < 0x10000 else 3
    out[at] = point >> 6 * more | 0xFF80 >> more & 0xFF
    out[at + more] = 0x80 | point & 0x3F
    if more > 1:
        out[at + more - 1] = 0x80 | point >> 6 & 0x3F
    if more > 2:
        out[at + 1] = 0x80 | point >> 12 & 0x3F
    return at + more + 1


@inlined
def _unescape(data: Array, at: int, end: int, out: Array, size: int) -> int:
    while at < end:
        stop = _next_backslash(data, at, end)
        copy(out, size, data, at, stop - at)
        size, at = size + stop - at, stop
        while at < end and byte_at(data, at) == _BACKSLASH:
            point, at = _escape(data, at)
            size = _put_utf8(out, size, point)
    return size


@uncounted
@kernel
def fill_cells(
    data: Array,
    keys: Array,
    members: Array,
    ways: Array,
    valid: Array,
    numbers: Array,
    ends: Array,
    texts: Array,
) -> None:
    """Each key is a column."""
    size = member = 0
    for key in range(len(keys)):
        ends[key, 0] = size
        size += keys[key, BYTES] * (ways[key] == TEXT)
    for row in range(numbers.shape[1]):
        for key in range(len(keys)):
            if ways[key] != SKIPPED:
                ends[key, row + 1], numbers[key, row] = ends[key, row], 0
        while member < len(members) and members[member, ROW] == row:
            key, at, end = members[member, KEY], members[member, START], members[member, END]
            member += 1
            if ways[key] == SKIPPED or byte_at(data, at) == _N:
                continue
            mark_valid(valid, key, row)
            if ways[key] == TEXT:
                ends[key, row + 1] = _unescape(data, at + 1, end - 1, texts, ends[key, row])
            elif ways[key] == BOOL:
                numbers[key, row] = byte_at(data, at) == _TRUE[0]
            else:
                numbers[key, row], stop = number_at(data, at, ways[key])
                ways[key] = ways[key] if stop == end else SKIPPED


@inlined
def _append(out: Array, size: int, mark: int, data: Array, start: int, end: int) -> int:
    out[size] = mark
    copy(out, size + 1, data, start, end - start)
    return size + 1 + end - start


@uncounted
@kernel
def rewrite(data: Array, keys: Array, members: Array, is_kept: Array, rows: int, out: Array) -> Any:
    """Writes the rows with only some keys, and returns their size."""
    size = member = 0
    for row in range(rows):
        start = size
        while member < len(members) and members[member, ROW] == row:
            key = members[member, KEY]
            if is_kept[key]:
                mark = _BRACE if size == start else _COMMA
                size = _append(out, size, mark, data, keys[key, KEY_START], keys[key, KEY_END])
                size = _append(
                    out, size, _COLON, data, members[member, START], members[member, END]
                )
            member += 1
        out[start], size = _BRACE, size + (size == start)
        out[size], out[size + 1], size = _BRACE_END, _LF, size + 2
    return size
