"""The loops over TFRecord frames: a length, its checksum, the payload, and its checksum."""

from typing import Any

import numpy as np

from jaxdata.formats.tfrecord.crc import INITIAL, add_bytes, add_word, masked
from jaxdata.indices import Array
from jaxdata.runtime.intrinsics import address_of, copy, put, stack_bytes, word_at
from jaxdata.runtime.jit import inlined, kernel, uncounted
from jaxdata.storage.system_calls import (
    announce,
    close,
    is_unchanged,
    open_for_reading,
    read_exactly,
)

HEADER_BYTES = 12
FRAME_BYTES = 16
MOST_RECORD_BYTES = (1 << 31) - 1
GOOD, BAD_HEADER, TOO_LONG, OTHER_LENGTH, BAD_PAYLOAD = range(5)


@uncounted
@inlined
def _checksum_before(data: Array | bytes, end: int) -> Any:
    return (np.int64(word_at(data, end - 8)) >> 32) & 0xFFFFFFFF


@uncounted
@inlined
def _has_good_header(data: Array | bytes, at: int) -> Any:
    expected = masked(add_word(INITIAL, word_at(data, at)))
    return expected == _checksum_before(data, at + HEADER_BYTES)


@uncounted
@kernel
def walk(data: Array, ends: Array) -> Any:
    """Follows the frames from the start of `data`, until a header is bad or does not fit.

    Notes where each frame ends, which for the last may be past `data`. Returns their count, and
    what is wrong with the next header.
    """
    count = at = 0
    while at + HEADER_BYTES <= len(data):
        length = np.int64(word_at(data, at))
        if not _has_good_header(data, at):
            return count, BAD_HEADER
        if not 0 <= length <= MOST_RECORD_BYTES:
            return count, TOO_LONG
        at += int(length) + FRAME_BYTES
        ends[count] = at
        count += 1
    return count, GOOD


@uncounted
@kernel
def hop(path: Array, size: int, mtime_ns: int, at: int, ahead: int, ends: Array) -> Any:
    """Fills `ends` with where the frames from `at` on end, and counts them. It reads only headers.

    The system is told of the next `ahead` bytes. A file that has changed has no frames.
    """
    name, header, count = address_of(path), stack_bytes(), 0
    if ahead:
        announce(name, at, ahead)
    descriptor = open_for_reading(name)
    while count < len(ends) and read_exactly(descriptor, at, HEADER_BYTES, address_of(header)):
        length = np.int64(word_at(header, 0))
        if not (_has_good_header(header, 0) and 0 <= length <= MOST_RECORD_BYTES):
            break
        at += int(length) + FRAME_BYTES
        ends[count] = at
        count += 1
    if descriptor >= 0:
        close(descriptor)
    return count if is_unchanged(name, size, mtime_ns) else 0


@uncounted
@kernel
def unframe(data: Array, starts: Array, ends: Array, check_crc: bool, payloads: Array) -> Any:
    """Checks frames, and fills `payloads` with their payloads' starts and ends.

    Returns a bad row, or -1, and what is wrong with it.
    """
    rows = len(starts)
    for row in range(rows):
        start, end = starts[row], ends[row]
        length = end - start - FRAME_BYTES
        if length < 0:
            return row, OTHER_LENGTH
        # A header that is half right is damaged. One that is all wrong is no header.
        right_length = np.int64(word_at(data, start)) == length
        stored_sum = _checksum_before(data, start + HEADER_BYTES)
        right_sum = masked(add_word(INITIAL, length)) == stored_sum
        if not (right_length and right_sum):
            return row, BAD_HEADER if right_length or right_sum else OTHER_LENGTH
        payloads[0, row], payloads[1, row] = start + HEADER_BYTES, end - 4
    if not check_crc:
        return -1, GOOD
    # Each step of one checksum waits for the last, so four go side by side as far as they can.
    for first in range(0, rows, 4):
        last = rows - 1
        group = first, min(first + 1, last), min(first + 2, last), min(first + 3, last)
        shared = MOST_RECORD_BYTES
        for row in group:
            shared = min(shared, (payloads[1, row] - payloads[0, row]) & -8)
        at_a, at_b = payloads[0, group[0]], payloads[0, group[1]]
        at_c, at_d = payloads[0, group[2]], payloads[0, group[3]]
        a = b = c = d = np.int64(INITIAL)
        for step in range(0, shared, 8):
            a = add_word(a, word_at(data, at_a + step))
            b = add_word(b, word_at(data, at_b + step))
            c = add_word(c, word_at(data, at_c + step))
            d = add_word(d, word_at(data, at_d + step))
        states = (a, b, c, d)
        for row in range(first, min(first + 4, rows)):
            rest = payloads[0, row] + shared
            state = add_bytes(states[row - first], data, rest, payloads[1, row])
            if masked(state) != _checksum_before(data, ends[row]):
                return row, BAD_PAYLOAD
    return -1, GOOD


@uncounted
@kernel
def is_sound(frame: bytes, check_crc: bool) -> Any:
    """Whether `unframe` would pass one frame. Arrays would take longer to make than the check."""
    end = len(frame)
    if end < FRAME_BYTES or np.int64(word_at(frame, 0)) != end - FRAME_BYTES:
        return False
    return _has_good_header(frame, 0) and (
        not check_crc
        or masked(add_bytes(INITIAL, frame, HEADER_BYTES, end - 4)) == _checksum_before(frame, end)
    )


@uncounted
@kernel
def write_frames(data: Array, starts: Array, ends: Array, out: Array) -> None:
    at = 0
    for row in range(len(starts)):
        start, end = starts[row], ends[row]
        length = end - start
        put(out, at, length)
        put(out, at + 8, np.uint32(masked(add_word(INITIAL, length))))
        copy(out, at + HEADER_BYTES, data, start, length)
        at += length + FRAME_BYTES
        put(out, at - 4, np.uint32(masked(add_bytes(np.int64(INITIAL), data, start, end))))
