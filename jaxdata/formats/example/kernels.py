"""The compiled loops over whole records."""

from typing import Any

import numpy as np
from numpy import uint64

from jaxdata.formats.example.codes import (
    ABSENCES,
    ABSENT,
    CONTEXT,
    COUNTS_AT,
    FEATURE_LISTS,
    FILLED,
    FINE,
    MALFORMED,
    MISSING,
    OTHER_SECTION,
    UNKNOWN_KEY,
    VALUES_AT,
    VALUES_SIZE,
    WRONG_COUNT,
    WRONG_KIND,
)
from jaxdata.formats.example.wire import (
    BROKEN,
    FIELD_1,
    FIELD_2,
    field,
    map_entry,
    read_feature,
    word_before,
)
from jaxdata.indices import Array
from jaxdata.runtime.intrinsics import bytes_at, clear, int32_at, put
from jaxdata.runtime.jit import called, inlined, kernel, uncounted

_GOLDEN = uint64(0x9E3779B97F4A7C15)
# Where a key was last seen: the row, the span of its first value, and the end of its entry.
_SEEN = np.dtype([(name, np.int64) for name in ("row", "start", "stop", "entry_end")])


@uncounted
@inlined
def _hash(data: Array, start: int, stop: int) -> Any:
    word = uint64(0)
    while start < stop:
        word = (word ^ word_before(data, start, stop)) * _GOLDEN
        word ^= word >> uint64(32)
        start += 8
    return np.int64(word * _GOLDEN >> uint64(32))


@uncounted
@inlined
def _is_key(key: Any, names: Array, section: int, data: Array, start: int, stop: int) -> Any:
    if key.section != section or key.stop - key.start != stop - start:
        return False
    at = key.start
    while start < stop and word_before(data, start, stop) == word_before(names, at, key.stop):
        start += 8
        at += 8
    return start >= stop


def blank_tables(keys: int) -> tuple[Array, Array]:
    """Where each key was last seen, and a hash table of the keys, both filled with -1."""
    blank = np.empty(4 * keys + (8 << keys.bit_length()), np.int64)
    blank.fill(-1)
    return blank[: 4 * keys].view(_SEEN), blank[4 * keys :]


@uncounted
@kernel
def parse(
    address: int,
    size: int,
    starts: Array,
    ends: Array,
    names: Array,
    keys: Array,
    columns: Array,
    outputs: Array,
    sections: int,
    strict: bool,
    seen: Array,
    slots: Array,
    scratch: Array,
) -> Any:
    """Fills `outputs` from the records in the buffer at `address`.

    The first `sections` fields of a record must be sound maps. With 0, a record is a lone Feature.
    `strict` refuses a key that is not in `keys`. Returns a problem, its row, column and cause.
    `seen` and `slots` are as `blank_tables` makes them.
    """
    data, mask = bytes_at(address, size), len(slots) - 1
    for number in range(len(keys)):
        slot = _hash(names, keys[number].start, keys[number].stop) + keys[number].section & mask
        while slots[slot] >= 0:
            slot = slot + 1 & mask
        slots[slot] = number

    for row in range(len(starts)):
        at, end = starts[row], ends[row]
        if not sections:
            place = seen[0]
            place.row, place.start, place.stop, place.entry_end = row, at, end, end
            at = end
        while at < end:
            tag, inside, at = field(data, at, end)
            if tag == BROKEN:
                return MALFORMED, row, -1, 0
            if tag not in (FIELD_1, FIELD_2):
                continue
            section = tag >> 3
            while inside < at:
                tag, entry, inside = field(data, inside, at)
                if tag not in (FIELD_1, BROKEN):
                    continue
                sound, key_start, key_stop, start, stop = map_entry(data, entry, inside)
                if tag == BROKEN or not sound:
                    if section <= sections:
                        return MALFORMED, row, -1, 0
                    break
                slot = _hash(data, key_start, key_stop) + section & mask
                while slots[slot] >= 0 and not _is_key(
                    keys[slots[slot]], names, section, data, key_start, key_stop
                ):
                    slot = slot + 1 & mask
                number = slots[slot]
                if number >= 0:
                    place = seen[number]
                    place.row, place.start, place.stop, place.entry_end = row, start, stop, inside
                elif strict and start < stop:
                    return UNKNOWN_KEY, row, -1, 0

        for number in range(len(columns)):
            column = columns[number]
            counts = bytes_at(outputs[number, COUNTS_AT], 4 * len(starts))
            room = column.group * (int32_at(counts, 4 * row) if column.ragged else column.kept)
            if not outputs[number, VALUES_AT]:
                room = 0
            filled = outputs[number, FILLED]
            outputs[number, FILLED] = filled + room * column.itemsize
            values = bytes_at(outputs[number, VALUES_AT], outputs[number, VALUES_SIZE])
            out = values[filled : filled + room * column.itemsize]

            place, kind, count, problem, cause = seen[column.key], ABSENT, 0, FINE, 0
            if place.row == row:
                kind, count, problem, cause = read_feature(
                    data, place.start, place.stop, place.entry_end, column, out, room, scratch
                )
            elif column.mistaken >= 0 and seen[column.mistaken].row == row:
                problem = OTHER_SECTION
            if kind not in (ABSENT, column.kind) and problem != MALFORMED:
                problem, cause = WRONG_KIND, kind
            if problem:
                return problem, row, number, cause

            elements = count if column.group == 1 else count // max(column.group, 1)
            if kind == ABSENT:
                if column.required:
                    return MISSING, row, number, 0
                outputs[number, ABSENCES] += 1
                elements = column.absent_count
            elif elements * column.group != count or not column.least <= elements <= column.most:
                return WRONG_COUNT, row, number, count
            if count < room:
                clear(out, count * column.itemsize, (room - count) * column.itemsize)
            if outputs[number, COUNTS_AT] and not column.ragged:
                put(counts, 4 * row, np.int32(min(elements, column.kept)))
    return FINE, 0, 0, 0


@uncounted
@called
def _kind_and_count(
    data: Array, start: int, stop: int, entry_end: int, column: Any, scratch: Array
) -> Any:
    kind, count, problem, _ = read_feature(
        data, start, stop, entry_end, column, scratch, 0, scratch
    )
    return BROKEN if problem else kind, count if kind else -1


@uncounted
@kernel
def survey(address: int, size: int, blank: Array, scratch: Array, out: Array) -> int:
    """Counts a record's entries, or gives BROKEN. Each has a row in `out`, while there is room.

    A row holds the section, the key's span, a bit for each kind of list, and the least and the
    most values in one Feature, where one with no kind has -1. `blank` holds one column of zeros.
    """
    data, column = bytes_at(address, size), blank[0]
    at, end, entries = 0, size, 0
    while at < end:
        tag, inside, at = field(data, at, end)
        if tag == BROKEN:
            return BROKEN
        section = tag >> 3 if tag in (FIELD_1, FIELD_2) else 0
        while section and inside < at:
            tag, entry, inside = field(data, inside, at)
            if tag not in (FIELD_1, BROKEN):
                continue
            sound, key_start, key_stop, start, stop = map_entry(data, entry, inside)
            if tag == BROKEN or not sound:
                return BROKEN
            kinds, least, most = 0, 1 << 62, -1
            if section == CONTEXT:
                kind, most = _kind_and_count(data, start, stop, inside, column, scratch)
                if kind == BROKEN:
                    return BROKEN
                kinds, least = 1 << kind, most
            while section == FEATURE_LISTS and start < stop:
                tag, step, start = field(data, start, stop)
                if tag not in (FIELD_1, BROKEN):
                    continue
                kind, count = _kind_and_count(data, step, start, start, column, scratch)
                if BROKEN in (tag, kind):
                    return BROKEN
                kinds, least, most = kinds | 1 << kind, min(least, count), max(most, count)
            if entries < len(out):
                row = out[entries]
                row[0], row[1], row[2] = section, key_start, key_stop
                row[3], row[4], row[5] = kinds, least, most
            entries += 1
    return entries
