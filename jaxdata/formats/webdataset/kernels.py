"""Compiled loops over tar archives. Importing this loads numba."""

from typing import Any

import numpy as np

from jaxdata.indices import Array
from jaxdata.runtime.intrinsics import address_of, bytes_at
from jaxdata.runtime.jit import called, inlined, kernel, uncounted, with_gil

BLOCK = 512
_MOST_NAME_BYTES = 4096
MOST_FIELD_BYTES = 128
# For all the headers that describe the next member, as a long name does.
_MOST_EXTENSION_BYTES = 1 << 20

# What a step through an archive finds.
FILE, LINK, OTHER, ZEROS, NEED_MORE, BAD_HEADER = range(6)
# What `scan` carries from one call to the next, by place in its state.
KEY_LENGTH, FIELD_COUNT, ENDS_IN_ZEROS, LAST_END = range(4)
# What `scan` notes of each field.
NAME_LENGTH, SAMPLES, SMALLEST, LARGEST = range(4)

_SPACE, _DOT, _SLASH, _ZERO, _UNDERSCORE, _PLUS, _MINUS, _NEWLINE = b" ./0_+-\n"
_LONG_NAME, _LONG_LINK, _PAX, _GLOBAL_PAX, _A, _Z = b"LKxgAZ"
_PATH, _SIZE, _USTAR = (np.frombuffer(word, np.uint8) for word in (b"path=", b"size=", b"ustar\0"))


def name_buffer() -> Any:
    """Room for a member's name, in which the kernels put it together."""
    return np.zeros(_MOST_NAME_BYTES, np.uint8)


@inlined
def _same(one: Array, at: int, other: Array, other_at: int, length: int) -> bool:
    i = 0
    while i < length and one[at + i] == other[other_at + i]:
        i += 1
    return i == length


@inlined
def _digits(data: Array, at: int, end: int, base: int) -> tuple[int, int]:
    """The number that starts here, and where it stops. It is -1 if absent or absurd."""
    value: Any = 0
    start = at
    while at < end and _ZERO <= data[at] < _ZERO + base:
        if value >> 56:
            return -1, at
        value = value * base + (np.int64(data[at]) - _ZERO)
        at += 1
    return (value if at > start else -1), at


@inlined
def _header_number(data: Array, at: int, end: int) -> Any:
    if data[at] == 0x80:  # GNU's form for sizes from 8 GiB on
        value: Any = 0
        for i in range(at + 1, end):
            if value >> 48:
                return -1
            value = value << 8 | np.int64(data[i])
        return value
    while at < end and data[at] == _SPACE:
        at += 1
    return max(_digits(data, at, end, 8)[0], 0)


@inlined
def _sum(data: Array, at: int, length: int) -> Any:
    total = np.uint32(0)
    for i in range(length):
        total = np.uint32(total + data[np.uint64(at + i)])  # unsigned, so that it vectorises
    return np.int64(total)


@inlined
def _copy_name(data: Array, at: int, end: int, name: Array, length: int) -> int:
    while at < end and data[at] and length < len(name):
        name[length] = data[at]
        length += 1
        at += 1
    return length


@called
def _pax(
    data: Array, at: int, end: int, name: Array, length: int, size: int
) -> tuple[int, int, bool]:
    """Applies records of the form "length key=value\\n" to a name's length and a size."""
    while at < end and data[at]:
        count, key = _digits(data, at, end, 10)
        stop, key = at + count - 1, key + 1
        if not key < stop < end or data[key - 1] != _SPACE or data[stop] != _NEWLINE:
            return length, size, False
        if stop - key > 5 and _same(data, key, _PATH, 0, 5):
            length = _copy_name(data, key + 5, stop, name, 0)
        elif stop - key > 5 and _same(data, key, _SIZE, 0, 5):
            size, past = _digits(data, key + 5, stop, 10)
            if past != stop:
                return length, size, False
        at = stop + 1
    return length, size, True


@inlined
def _padded(size: int) -> int:
    return (size + BLOCK - 1) & -BLOCK


@called
def _member(data: Array, at: int, end: int, name: Array) -> tuple[int, int, int, int]:
    """What starts here, the length of its name, where its content starts, and that one's size."""
    length = given_size = -1
    limit = at + BLOCK + _MOST_EXTENSION_BYTES
    while True:
        if at + BLOCK > end:
            return NEED_MORE, 0, at, BLOCK
        total = _sum(data, at, BLOCK)
        if total == 0:
            return ZEROS, 0, at + BLOCK, 0
        size = _header_number(data, at + 124, at + 136)
        expected = total - _sum(data, at + 148, 8) + 8 * _SPACE
        if size < 0 or _header_number(data, at + 148, at + 156) != expected:
            return BAD_HEADER, 0, at, 0
        kind, content = data[at + 156], at + BLOCK
        if not (kind == _LONG_NAME or kind == _LONG_LINK or kind == _PAX or kind == _GLOBAL_PAX):  # noqa: SIM109
            break
        if content + size > limit:
            return BAD_HEADER, 0, at, 0
        if content + size > end:
            return NEED_MORE, 0, content, size
        if kind == _LONG_NAME:
            length = _copy_name(data, content, content + size, name, 0)
        elif kind == _PAX:
            length, given_size, good = _pax(data, content, content + size, name, length, given_size)
            if not good:
                return BAD_HEADER, 0, at, 0
        at = content + _padded(size)

    if length < 0:
        length = 0
        if data[at + 345] and _same(data, at + 257, _USTAR, 0, 6):
            length = _copy_name(data, at + 345, at + 500, name, 0) + 1
            name[length - 1] = _SLASH
        length = _copy_name(data, at, at + 100, name, length)
    if length == len(name):
        return BAD_HEADER, 0, at, 0
    if _ZERO < kind <= _ZERO + 6:  # links, devices and folders have no content
        return (LINK if kind <= _ZERO + 2 else OTHER), length, content, 0
    is_file = kind == 0 or kind == _ZERO or kind == _ZERO + 7
    return (FILE if is_file else OTHER), length, content, (size if given_size < 0 else given_size)


@inlined
def _split_name(name: Array, length: int) -> int:
    """The length of the key, or -1 for a file that is no field. Puts the field in lower case."""
    base = length
    while base and name[base - 1] != _SLASH:
        base -= 1
    dot = base
    while dot < length and name[dot] != _DOT:
        dot += 1
    if name[0] == name[1] == _UNDERSCORE:  # __meta__ names and folders are reserved
        top = 0
        while top < length and name[top] != _SLASH:
            top += 1
        if top >= 4 and name[top - 1] == name[top - 2] == _UNDERSCORE:
            return -1
    if dot == base or dot >= length - 1:
        return -1
    for i in range(dot, length):
        if _A <= name[i] <= _Z:
            name[i] += 32
    return dot


@inlined
def _hash(name: Array, length: int) -> int:
    """FNV-1a."""
    value: Any = -0x340D631B7BDDDCDB
    for i in range(length):
        value = (value ^ np.int64(name[i])) * 0x100000001B3
    return value  # type: ignore[no-any-return]


@inlined
def _find(names: Array, lengths: Array, count: int, name: Array, at: int, length: int) -> int:
    for number in range(count):
        if lengths[number] == length and _same(names, number * MOST_FIELD_BYTES, name, at, length):
            return number
    return count


@uncounted
@kernel
def scan(
    data: Array,
    base: int,
    state: Array,
    name: Array,
    key: Array,
    names: Array,
    notes: Array,
    starts: Array,
) -> tuple[int, int, int, int]:
    """Notes where samples start in `data`, which lies at `base` and starts with a header.

    Returns the count of samples, why it stopped, where to go on, and the bytes needed there.
    """
    # As the same type that other kernels pass, or each step would be compiled twice.
    data = bytes_at(address_of(data), len(data))
    lengths = notes[NAME_LENGTH]
    at = count = 0
    while True:
        found, length, content, size = _member(data, at, len(data), name)
        if found >= NEED_MORE:
            return count, found, base + at, content + size - at
        state[ENDS_IN_ZEROS] = found == ZEROS
        dot = _split_name(name, length) if found <= LINK else -1
        if dot >= 0:
            if found == LINK:  # It is noted as its field and a slash, which no field can have.
                name[length] = _SLASH
                length += 1
            else:
                if dot != state[KEY_LENGTH] or not _same(name, 0, key, 0, dot):
                    state[KEY_LENGTH] = _copy_name(name, 0, dot, key, 0)
                    starts[count] = base + at
                    count += 1
                state[LAST_END] = base + content + size
            length -= dot + 1
            field = _find(names, lengths, state[FIELD_COUNT], name, dot + 1, length)
            if field < len(lengths) and length <= MOST_FIELD_BYTES:
                if field == state[FIELD_COUNT]:
                    _copy_name(name, dot + 1, dot + 1 + length, names, field * MOST_FIELD_BYTES)
                    lengths[field], notes[SMALLEST, field] = length, size
                    state[FIELD_COUNT] += 1
                notes[SAMPLES, field] += 1
                notes[SMALLEST, field] = min(notes[SMALLEST, field], size)
                notes[LARGEST, field] = max(notes[LARGEST, field], size)
        at = content + _padded(size)


@uncounted
@kernel
def find_fields(
    data: Array,
    starts: Array,
    ends: Array,
    name: Array,
    names: Array,
    lengths: Array,
    strict: bool,
    places: Array,
) -> tuple[int, int]:
    """Fills in where each named field starts and ends. What it lacks is left as it is.

    Returns -1, or else the first bad sample, with the field that it has twice, or with -1 if its
    range is not one sample, as happens with an index of an earlier file. If `strict`, a field
    that is not named is bad too, and comes as the count of the names.
    """
    for row in range(len(starts)):
        at, end = starts[row], ends[row]
        key = 0
        while at < end:
            found, length, content, size = _member(data, at, end, name)
            if found >= NEED_MORE or content + size > end:
                return row, -1
            dot = _split_name(name, length) if found == FILE else -1
            if at == starts[row]:
                if dot < 0:
                    return row, -1
                key = _hash(name, dot)
            elif dot >= 0 and _hash(name, dot) != key:
                return row, -1
            if dot >= 0 and length - dot - 1 <= MOST_FIELD_BYTES:
                field = _find(names, lengths, len(lengths), name, dot + 1, length - dot - 1)
                if field < len(lengths):
                    if places[0, field, row] >= 0:
                        return row, field
                    places[0, field, row], places[1, field, row] = content, content + size
                elif strict:
                    return row, field
            at = content + _padded(size)
    return -1, -1


@uncounted
@with_gil
def key_of(data: Array, at: int, end: int, name: Array) -> int:
    """Puts the key of the sample that starts here into `name`, and returns its length."""
    return max(_split_name(name, _member(data, at, end, name)[1]), 0)


@uncounted
@with_gil
def parse_integers(data: Array, starts: Array, ends: Array, out: Array) -> int:
    """Parses decimal text as int32. Returns the first row that is none, or else -1."""
    for row in range(len(starts)):
        at, end = starts[row], ends[row]
        while at < end and data[at] <= _SPACE and data[at]:
            at += 1
        while at < end and data[end - 1] <= _SPACE and data[end - 1]:
            end -= 1
        negative = at < end and data[at] == _MINUS
        if negative or (at < end and data[at] == _PLUS):
            at += 1
        value, at = _digits(data, at, end, 10)
        if at < end or not 0 <= value < 2**31 + negative:
            return row
        out[row] = -value if negative else value
    return -1


@uncounted
@kernel
def copy_arrays(
    data: Array, starts: Array, ends: Array, header: Array, out: Array, copied: Array
) -> None:
    """Copies the values of those .npy files that have this very header."""
    skip, width = len(header), out.shape[1]
    for row in range(len(starts)):
        at = starts[row]
        copied[row] = ends[row] - at == skip + width and _same(data, at, header, 0, skip)
        if copied[row]:
            values, target = data[at + skip : at + skip + width], out[row]
            for i in range(width):
                target[i] = values[i]
