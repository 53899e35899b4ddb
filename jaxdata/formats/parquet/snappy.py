"""Inflates Snappy, most writers' default. Importing this loads numba.

That is half the cost of reading text, and the decoder in pyarrow's wheels takes twice as long.
A stream is its length, and then *literals* and *copies* of earlier output, each after a tag byte.
"""

import numpy as np

from jaxdata.indices import Array
from jaxdata.runtime.intrinsics import address_of, byte_at, bytes_at, copy, put, word_at
from jaxdata.runtime.jit import inlined, kernel, uncounted

# The low bits of a tag. Kinds 2 and 3 are copies with an offset of 2 and of 4 bytes.
_LITERAL, _SHORT_COPY = 0, 1
_LONGEST_IN_A_TAG = 60
# The quick loop may move this many bytes for any tag.
_SLACK = 64


def _meaning(tag: int) -> int:
    """From the lowest byte up: the length, 3 for the offset, 3 for its mask, and the sign."""
    kind, length = tag & 3, (tag >> 2) + 1
    if kind == _LITERAL and length <= _LONGEST_IN_A_TAG:
        return length | length << 8 | -1 << 63
    if kind == _SHORT_COPY:
        return (tag >> 2 & 7) + 4 | tag >> 5 << 16 | 0xFF << 32
    # An offset of 0 leaves the rare tags to the careful step.
    return length | 0xFFFF << 32 if kind == 2 else length


_MEANINGS = np.array([_meaning(tag) for tag in range(256)], np.int64)


@uncounted
@inlined
def little_endian(data: Array, at: int, size: int) -> int:
    value = 0
    for place in range(size):
        value |= byte_at(data, at + place) << 8 * place
    return value


@uncounted
@inlined
def _move_16(out: Array, at: int, source: int) -> None:
    """Unlike `memcpy`, it allows an overlap."""
    low, high = word_at(bytes_at(source, 16), 0), word_at(bytes_at(source, 16), 8)
    put(out, at, low)
    put(out, at + 8, high)


@uncounted
@kernel
def inflate(data: Array, out: Array) -> bool:
    """Fills `out`, and returns whether `data` is sound and has just that many bytes."""
    at = done = 0
    while at < len(data) and byte_at(data, at) > 127:
        at += 1
    at += 1
    while at < len(data):
        # Text mixes literals and copies at random, so masks choose between them, and no branch.
        while at + 8 + _SLACK <= len(data) and done + _SLACK <= len(out):
            word = int(np.int64(word_at(data, at)))
            kind, meaning = word & 3, _MEANINGS[word & 255]
            length = meaning & 255
            back = word >> 8 & meaning >> 32 & 0xFFFF | meaning >> 8 & 0xFFFF
            if (back - length | done - back) < 0:
                break
            source = address_of(out) + done - back
            source ^= (source ^ address_of(data) + at + 1) & meaning >> 63
            _move_16(out, done, source)
            if length > 16:
                for more in range(16, _SLACK, 16):
                    _move_16(out, done + more, source + more)
            # The next tag waits for this, so it does not go through the table.
            at += kind + 1 + ((word >> 2 & 63) + 1 & kind - 1 >> 63)
            done += length

        tag = byte_at(data, at)
        kind, length = tag & 3, (tag >> 2) + 1
        size = max(length - _LONGEST_IN_A_TAG, 0) if kind == _LITERAL else 1 << kind - 1
        if at + 1 + size > len(data):
            return False
        number = little_endian(data, at + 1, size)
        at += 1 + size
        if kind == _LITERAL:
            length = number + 1 if size else length
            if at + length > len(data) or done + length > len(out):
                return False
            copy(out, done, data, at, length)
            at += length
        else:
            if kind == _SHORT_COPY:
                length, number = (tag >> 2 & 7) + 4, number | tag >> 5 << 8
            if not 0 < number <= done or done + length > len(out):
                return False
            for place in range(done, done + length):
                out[place] = out[place - number]
        done += length
    return done == len(out)
