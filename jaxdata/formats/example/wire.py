"""Protobuf's wire format, as far as Examples use it.

Every function reads `data[at:end]`. It may load bytes past `end`, but none past the end of `data`.
"""

from typing import Any

import numpy as np
from numpy import uint64

from jaxdata.formats.example.codes import (
    ABSENT,
    BYTES,
    FINE,
    FLOATS,
    INTS,
    MALFORMED,
    OUT_OF_RANGE,
    SCRATCH_BYTES,
    STEPS,
    WRONG_SIZE,
)
from jaxdata.indices import Array
from jaxdata.runtime.intrinsics import byte_at, copy, lowest_bit, put, top_bits, word_at
from jaxdata.runtime.jit import called, inlined, uncounted

BROKEN = -1
_VARINT, _FIXED64, _DELIMITED, _GROUP_START, _GROUP_END, _FIXED32 = range(6)
FIELD_1, FIELD_2 = 1 << 3 | _DELIMITED, 2 << 3 | _DELIMITED

_ONE = uint64(1)
_TOP_BITS = uint64(0x8080808080808080)
_SCRATCH_WORDS = SCRATCH_BYTES // 8


@uncounted
@called
def _last_word(data: Array, at: int) -> Any:
    word, end = 0, len(data)
    while end > at:
        end -= 1
        word = word << 8 | byte_at(data, end)
    return uint64(word)


@uncounted
@inlined
def word_before(data: Array, at: int, end: int) -> Any:
    """Up to 8 bytes as a word, with zeros from `end` on."""
    word = word_at(data, at) if at + 8 <= len(data) else _last_word(data, at)
    return word if end - at >= 8 else word & ((_ONE << uint64(8 * (end - at))) - _ONE)


@uncounted
@inlined
def _squeeze(word: Any) -> Any:
    """The low 56 bits of the varint that a word starts with."""
    stops = ~word & _TOP_BITS
    word &= (stops ^ (stops - _ONE)) & ~_TOP_BITS
    word = word & uint64(0x007F007F007F007F) | (word & uint64(0x7F007F007F007F00)) >> _ONE
    word = word & uint64(0x00003FFF00003FFF) | (word & uint64(0x3FFF00003FFF0000)) >> uint64(2)
    return word & uint64(0x000000000FFFFFFF) | (word & uint64(0x0FFFFFFF00000000)) >> uint64(4)


@uncounted
@inlined
def _varint(data: Array, at: int, end: int) -> Any:
    """A varint, and where it stops: past `end` if it is broken."""
    word = word_before(data, at, end)
    value = np.int64(_squeeze(word))
    at += lowest_bit(~word & _TOP_BITS) >> 3
    if word & _TOP_BITS == _TOP_BITS:
        rest = np.int64(word_before(data, at, end))
        value |= (rest & 0x7F) << 56
        if rest & 0x80:
            value |= (rest >> 8) << 63
            at = end if rest & 0x8000 else at + 1
    return value, at + 1


@uncounted
@called
def _any_field(data: Array, at: int, end: int) -> Any:
    depth = 0
    while at < end:
        tag, start = _varint(data, at, end)
        if start > end or not 8 <= tag < 1 << 32:
            break
        wire = tag & 7
        if wire in (_VARINT, _DELIMITED):
            value, at = _varint(data, start, end)
            if wire == _DELIMITED:
                if not 0 <= value <= end - at:
                    break
                start, at = at, at + value
        elif wire in (_FIXED64, _FIXED32):
            at = start + (8 if wire == _FIXED64 else 4)
        else:
            at = start
            depth += 1 if wire == _GROUP_START else -1
        if at > end or depth < 0 or wire > _FIXED32:
            break
        if not depth:
            return tag, start, at
    return BROKEN, end, end


@uncounted
@inlined
def field(data: Array, at: int, end: int) -> Any:
    """The next field's tag, or BROKEN, and its value's start and stop. A group is one field."""
    if at + 3 <= end:
        tag, size, start = byte_at(data, at), byte_at(data, at + 1), at + 2
        if size >= 0x80:
            size += (byte_at(data, start) - 1) << 7
            start += 1
        if tag & 0x87 == _DELIMITED and tag >= 8 and size < 1 << 14 and start + size <= end:
            return tag, start, start + size
    return _any_field(data, at, end)


@uncounted
@inlined
def map_entry(data: Array, at: int, end: int) -> Any:
    """Whether a map's entry is sound, the span of its key, and that of its first value."""
    key_start = key_stop = value_start = value_stop = end
    has_value = False
    while at < end:
        tag, start, at = field(data, at, end)
        if tag == FIELD_1:
            key_start, key_stop = start, at
        elif tag == FIELD_2 and not has_value:
            value_start, value_stop, has_value = start, at, True
        elif tag == BROKEN:
            return False, end, end, end, end
    return True, key_start, key_stop, value_start, value_stop


@uncounted
@inlined
def _short_varints(data: Array, at: int, end: int, scratch: Array) -> Any:
    """Decodes varints of up to 8 bytes into `scratch`. Returns how many, and where they stop.

    One mask shows where all the varints of 64 bytes stop, so none waits for the one before it.
    """
    count = 0
    while at < end and at + 72 <= len(data) and count + 64 <= _SCRATCH_WORDS:
        within = ~uint64(0) >> uint64(max(64 - (end - at), 0))
        more = top_bits(data, at) & within
        stops = ~more & within
        more &= more >> _ONE
        more &= more >> uint64(2)
        if more & more >> uint64(4) or not stops:
            break
        offset = 0
        while stops:
            put(scratch, 8 * count, word_at(data, at + offset))
            offset = lowest_bit(stops) + 1
            stops &= stops - _ONE
            count += 1
        at += offset
    for i in range(count):
        put(scratch, 8 * i, _squeeze(word_at(scratch, 8 * i)))
    return count, at


@uncounted
@inlined
def _put_integer(out: Array, index: int, itemsize: int, value: int) -> None:
    if itemsize == 4:
        put(out, 4 * index, np.int32(value))
    elif itemsize == 8:
        put(out, 8 * index, value)
    elif itemsize == 1:
        put(out, index, np.int8(value))
    else:
        put(out, 2 * index, np.int16(value))


@uncounted
@inlined
def _put_integers(out: Array, first: int, itemsize: int, scratch: Array, count: int) -> Any:
    lowest = highest = np.int64(0)
    for i in range(count):
        value = np.int64(word_at(scratch, 8 * i))
        lowest, highest = min(lowest, value), max(highest, value)
        _put_integer(out, first + i, itemsize, value)
    return lowest, highest


@uncounted
@called
def _packed_integers(
    data: Array, at: int, end: int, itemsize: int, out: Array, first: int, room: int, scratch: Array
) -> Any:
    """Stores up to `room` varints. Returns their count, or BROKEN, and the range stored."""
    total = lowest = highest = 0
    while at < end:
        count, at = _short_varints(data, at, end, scratch)
        if not count:
            while at < end and count < 32:
                value, at = _varint(data, at, end)
                put(scratch, 8 * count, value)
                count += 1
        stored = min(count, room - total)
        if itemsize == 4:  # each size gets a loop without a choice in it
            low, high = _put_integers(out, first + total, 4, scratch, stored)
        elif itemsize == 8:
            low, high = _put_integers(out, first + total, 8, scratch, stored)
        elif itemsize == 1:
            low, high = _put_integers(out, first + total, 1, scratch, stored)
        else:
            low, high = _put_integers(out, first + total, 2, scratch, stored)
        lowest, highest = min(lowest, low), max(highest, high)
        total += count
    return total if at == end else BROKEN, lowest, highest


@uncounted
@inlined
def _values(
    data: Array,
    at: int,
    end: int,
    kind: int,
    count: int,
    column: Any,
    out: Array,
    room: int,
    scratch: Array,
) -> Any:
    """Reads a list that follows `count` values. Returns the new count, a problem and its cause."""
    problem, cause = FINE, 0
    while at < end:
        tag, start, at = field(data, at, end)
        if tag == BROKEN:
            return count, MALFORMED, 0
        size = at - start
        if kind == INTS:
            if tag not in (FIELD_1, 1 << 3 | _VARINT) or not size:
                continue
            lowest, stop = _varint(data, start, at)
            highest, found = lowest, 1
            if stop != at:
                found, lowest, highest = _packed_integers(
                    data, start, at, column.itemsize, out, count, room - count, scratch
                )
            elif count < room:
                _put_integer(out, count, column.itemsize, lowest)
            if found == BROKEN:
                return count, MALFORMED, 0
            if count < room and (lowest < column.low or highest > column.high):
                problem, cause = OUT_OF_RANGE, lowest if lowest < column.low else highest
            count += found
        elif kind == FLOATS:
            if tag not in (FIELD_1, 1 << 3 | _FIXED32):
                continue
            if size % 4:
                return count, MALFORMED, 0
            if count < room:
                if size == 4:  # a constant size needs no call
                    copy(out, 4 * count, data, start, 4)
                else:
                    copy(out, 4 * count, data, start, min(size, 4 * (room - count)))
            count += size >> 2
        elif tag == FIELD_1:
            if column.copied and size != column.itemsize:
                problem, cause = WRONG_SIZE, size
            elif count < room and column.copied:
                copy(out, count * size, data, start, size)
            elif count < room:
                put(out, 16 * count, start)
                put(out, 16 * count + 8, at)
            count += 1
    return count, problem, cause


@uncounted
@inlined
def read_feature(
    data: Array,
    at: int,
    end: int,
    entry_end: int,
    column: Any,
    out: Array,
    room: int,
    scratch: Array,
) -> Any:
    """Reads a Feature or a FeatureList, and stores up to `room` values of the column's kind.

    Further values before `entry_end` merge into it, and a list of another kind replaces what came
    before, as protobuf has it. Returns the kind, the count, a problem and its cause.
    """
    kind, count, problem, cause = ABSENT, 0, FINE, 0
    while at < entry_end:
        if at == end:
            tag, at, end = field(data, at, entry_end)
            if tag != FIELD_2:
                at = end
            continue
        if column.kind == STEPS:  # a FeatureList is laid out like a BytesList
            found, start, at = STEPS, at, end
        else:
            tag, start, at = field(data, at, end)
            if tag == BROKEN:
                return kind, count, MALFORMED, 0
            found = tag >> 3
            if tag & 7 != _DELIMITED or not BYTES <= found <= INTS:
                continue
        if found != kind:
            kind, count, problem = found, 0, FINE
        count, new_problem, new_cause = _values(
            data, start, at, kind, count, column, out, room if kind == column.kind else 0, scratch
        )
        if new_problem == MALFORMED:
            return kind, count, MALFORMED, 0
        if new_problem:
            problem, cause = new_problem, new_cause
    return kind, count, problem, cause
