"""Finds the values of Parquet pages of text or bytes. Importing this loads numba.

`arrow.spans` says what a span is.
"""

import numpy as np

from jaxdata.formats.parquet.snappy import little_endian
from jaxdata.indices import Array, Indices
from jaxdata.runtime.intrinsics import address_of, byte_at, bytes_at, put, word_at
from jaxdata.runtime.jit import inlined, kernel, uncounted

# A page's marks are these numbers, and then one for each row that says whether it was taken.
FIRST_UNTAKEN, LAST_TAKEN, LAST_USED, TAKEN = range(4)
# fastparquet ends each page with this many zeros.
_PADDING = 8


@uncounted
@kernel
def unpack(data: Array, width: int, out: Indices) -> bool:
    """Fills `out` from Parquet's mix of repeated and bit-packed numbers of `width` bits."""
    at = done = 0
    while done < len(out):
        header, shift, more = 0, 0, True
        while more:
            if at >= len(data) or shift > 28:
                return False
            header |= (byte_at(data, at) & 127) << shift
            at, shift, more = at + 1, shift + 7, byte_at(data, at) > 127
        packed, run = header & 1, header >> 1
        count = min(run * 8 if packed else run, len(out) - done)
        if width > 32 or at + ((count if packed else 1) * width + 7) // 8 > len(data):
            return False
        for number in range(count):
            bit = number * width * packed
            word = little_endian(data, at + bit // 8, (bit % 8 + width + 7) // 8)
            out[done + number] = word >> bit % 8 & (1 << width) - 1
        at += run * width if packed else (width + 7) // 8
        done += count
    return True


@uncounted
@kernel
def find_plain(data: Array, spans: Indices) -> bool:
    """Fills `spans` from values that each follow their length, and must fill `data`."""
    at = 0
    for number in range(len(spans)):
        if at + 4 > len(data):
            return False
        length = little_endian(data, at, 4)
        spans[number, 0], spans[number, 1] = address_of(data) + at + 4, length
        at += 4 + length
    return 0 <= len(data) - at <= _PADDING


@uncounted
@inlined
def _get(address: int, number: int) -> int:
    return np.int64(word_at(bytes_at(address + 8 * number, 8), 0))  # type: ignore[return-value]


@uncounted
@inlined
def _set(address: int, number: int, value: int) -> None:
    put(bytes_at(address + 8 * number, 8), 0, np.int64(value))


@uncounted
@kernel
def look_up(table: Indices, indices: Indices, spans: Indices, clock: int, spent: Indices) -> int:
    """Fills those spans that are absent from the pages that have their rows, and marks the rows.

    Args:
        table: For each page in rising order: its first row, its row count, and the addresses of
            its spans and of its marks.
        clock: The time of this use. With 0, nothing is marked.
        spent: Gets the first rows of the pages that are now all taken. Their count is returned.
    """
    count = 0
    for number in range(len(indices) if len(table) else 0):
        if spans[number, 0]:
            continue
        page, among = 0, len(table)
        while among > 1:
            half = among // 2
            page += half * (table[page + half, 0] <= indices[number])
            among -= half
        row, rows, marks = indices[number] - table[page, 0], table[page, 1], table[page, 3]
        if not 0 <= row < rows:
            continue
        spans[number, 0] = _get(table[page, 2], 2 * row)
        spans[number, 1] = _get(table[page, 2], 2 * row + 1)
        if clock and spans[number, 0]:
            # Threads may overwrite each other's counts, which only delays the end of a page.
            _set(marks, TAKEN + row, 1)
            _set(marks, LAST_TAKEN, row)
            _set(marks, LAST_USED, clock)
            before = untaken = _get(marks, FIRST_UNTAKEN)
            while untaken < rows and _get(marks, TAKEN + untaken):
                untaken += 1
            _set(marks, FIRST_UNTAKEN, untaken)
            if before < untaken == rows:
                spent[count] = table[page, 0]
                count += 1
    return count
