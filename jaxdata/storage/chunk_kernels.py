"""The loops of a read through the chunk cache: `find`, `pin`, `gather`, and then `unpin`.

Those that go through the ranges run without the GIL and the cache's lock. `gather` touches pinned
chunks alone, which nobody frees. The others take one step for each chunk that is *visited*.
"""

from typing import Any

import numpy as np

from jaxdata.runtime.intrinsics import address_of, move, prefetch, publish
from jaxdata.runtime.jit import called, inlined, kernel, uncounted, with_gil
from jaxdata.storage.system_calls import (
    announce,
    close,
    is_unchanged,
    open_for_reading,
    read_exactly,
)

# What `find` gives in place of a chunk.
NOT_LAID_OUT, OUTSIDE = -1, -2
# From this length on, a system call costs little beside the copy, so a disk is read directly.
DIRECT_BYTES = 8 << 10
# A file that a read takes from the disk is always checked for changes. So are this many others.
_MOST_CHECKED = 16
_ROWS_AHEAD = 6
_PREFETCH_BYTES = 1024
# The columns of a list of visits: how many ranges lie in the chunk, with how many of its bytes,
# and whether any is too short to be read directly.
_CHUNK, _RANGES, _BYTES, _SHORT = range(4)
# The columns of a list of disk reads. The last two are hash tables, with a bucket in each row.
_FILE, _OFFSET, _LENGTH, _TARGET, _NEXT, _HEAD, _SEEN = range(7)


def find(files: Any, chunks: Any, numbers: Any, offsets: Any, lengths: Any, found: Any) -> Any:
    """Fills `found` with each range's first chunk, the chunk past its last, and its place in a
    buffer. Returns whether every range has chunks, and the visits.

    The layout may change meanwhile. The result is then void, but no read has left the arrays.
    """
    needed = min(2 * len(numbers), len(chunks))
    while True:
        visits = np.empty((needed, 4), np.int64)
        slots = np.empty(2 << needed.bit_length(), np.int32)
        needed, count = _find(files, chunks, numbers, offsets, lengths, found, slots, visits)
        if needed <= len(visits):
            return needed >= 0, visits[:count]


@uncounted
@kernel
def _find(
    files: Any,
    chunks: Any,
    numbers: Any,
    offsets: Any,
    lengths: Any,
    found: Any,
    slots: Any,
    visits: Any,
) -> Any:
    """Returns the room that the visits need, or -1. If they have it, also their count."""
    needed = min(_find_chunks(files, chunks, numbers, offsets, lengths, found), len(chunks))
    return needed, _tally(chunks, offsets, found, slots, visits) if 0 < needed <= len(visits) else 0


@uncounted
@inlined
def _find_chunks(
    files: Any, chunks: Any, numbers: Any, offsets: Any, lengths: Any, found: Any
) -> Any:
    total = place = 0
    complete = True
    for row in range(len(numbers)):
        number, offset, length = numbers[row], offsets[row], lengths[row]
        first = past = OUTSIDE
        if 0 <= number < len(files) and offset >= 0 and length >= 0:
            file = files[number]
            low = file.first
            high = low + file.count - 1
            if low < 0 or high >= len(chunks):
                first = past = NOT_LAID_OUT
            elif length == 0:
                first = past = 0
            elif length <= file.extent - offset and low <= high:
                first = _chunk_at(chunks, low, high, offset, file.density)
                past = first + 1
                while past <= high and chunks[past - 1].end < offset + length:
                    past += 1
        found[0, row], found[1, row], found[2, row] = first, past, place
        complete &= first >= 0
        total += past - first
        place += length
    found[2, len(numbers)] = place
    return total if complete else -1


@uncounted
@inlined
def _chunk_at(chunks: Any, low: Any, high: Any, offset: int, density: float) -> Any:
    # Chunks are mostly of one size, so the first guess is mostly right, or else its neighbour is.
    guess = max(min(low + np.int64(offset * density), high), low)
    guess += np.int64(chunks[guess].end <= offset) - np.int64(chunks[guess].start > offset)
    guess = max(min(guess, high), low)
    while low < high:
        if chunks[guess].start > offset:
            high = guess - 1
        elif chunks[guess].end <= offset:
            low = guess + 1
        else:
            break
        guess = max((low + high) >> 1, 0)
    return guess


@uncounted
@inlined
def _tally(chunks: Any, offsets: Any, found: Any, slots: Any, visits: Any) -> Any:
    """Lists each chunk once, by way of the hash table `slots`, and counts them."""
    for slot in range(len(slots)):
        slots[slot] = -1
    count, mask = 0, len(slots) - 1
    for row in range(len(offsets)):
        start, length = offsets[row], found[2, row + 1] - found[2, row]
        for number in range(found[0, row], found[1, row]):
            slot = (number * 0x9E3779B1 >> 12) & mask
            while slots[slot] >= 0 and visits[slots[slot], _CHUNK] != number:
                slot = (slot + 1) & mask
            if slots[slot] < 0:
                slots[slot], visits[count, _CHUNK] = count, number
                visits[count, _RANGES] = visits[count, _BYTES] = visits[count, _SHORT] = 0
                count += 1
            visit, chunk = slots[slot], chunks[number]
            visits[visit, _RANGES] += 1
            visits[visit, _BYTES] += min(start + length, chunk.end) - max(start, chunk.start)
            visits[visit, _SHORT] |= length < DIRECT_BYTES
    return count


@uncounted
@with_gil
def mark_expected(chunks: Any, visits: Any, reads: int, absent: Any) -> Any:
    """Keeps chunks for `reads` to come. Lists those that are absent, and returns their count."""
    count = 0
    for visit in range(len(visits)):
        chunk = chunks[visits[visit, _CHUNK]]
        chunk.expected = min(chunk.expected + reads * visits[visit, _RANGES], 1 << 30)
        if chunk.address == 0 and not chunk.coming and not chunk.on_disk:
            chunk.coming = True
            absent[count] = visits[visit, _CHUNK]
            count += 1
    return count


@uncounted
@with_gil
def pin(chunks: Any, visits: Any, allowance: int, loads: Any, absent: Any) -> Any:
    """Pins the chunks, and lists and counts those that are not in memory.

    `loads` gets those on a disk that this read is to load, up to `allowance` bytes, and `absent`
    gets all that must be fetched or inflated.
    """
    load_count = absent_count = 0
    for visit in range(len(visits)):
        number = visits[visit, _CHUNK]
        chunk = chunks[number]
        chunk.pins += 1
        if chunk.address != 0:
            continue
        if not chunk.on_disk:
            absent[absent_count] = number
            absent_count += 1
        elif visits[visit, _SHORT] and not chunk.coming and chunk.end - chunk.start <= allowance:
            allowance -= chunk.end - chunk.start
            chunk.coming = True
            loads[load_count, 0] = number
            load_count += 1
    return load_count, absent_count


def room_for_reads(loads: int, rows: int) -> Any:
    return np.empty((max(loads, rows + _MOST_CHECKED), _SEEN + 1), np.int64)


@uncounted
@kernel
def gather(
    files: Any,
    chunks: Any,
    numbers: Any,
    offsets: Any,
    found: Any,
    loads: Any,
    cold: bool,
    reads: Any,
    out: Any,
) -> Any:
    """Loads the (chunk, address) pairs in `loads`, and copies the ranges to `out`.

    `cold` says that the files are likely not in the page cache. `reads` is `room_for_reads`.
    Returns the bytes read from disks, or -1 if loading failed, and a file that failed, or -1.
    """
    rows = len(numbers)
    count = disk_bytes = 0
    for load in range(len(loads)):
        chunk = chunks[loads[load, 0]]
        size = chunk.end - chunk.start
        count = _append(reads, count, np.int64(chunk.file), chunk.start, size, loads[load, 1])
        disk_bytes += size
    failed = _read_disks(files, reads, count, cold)
    if failed >= 0:
        return -1, failed
    publish()
    for load in range(len(loads)):
        chunks[loads[load, 0]].address = loads[load, 1]

    count = checked = 0
    # The last file seen in each bucket.
    for bucket in range(_MOST_CHECKED):
        reads[bucket, _SEEN] = -1
    for row in range(rows):
        ahead = row + _ROWS_AHEAD
        if ahead < rows and found[0, ahead] < found[1, ahead]:
            chunk = chunks[found[0, ahead]]
            if chunk.address:
                source = chunk.address + offsets[ahead] - chunk.start
                length = min(found[2, ahead + 1] - found[2, ahead], _PREFETCH_BYTES)
                for line in range(source & -64, source + length, 64):
                    prefetch(line)
        number, offset, length = numbers[row], offsets[row], found[2, row + 1] - found[2, row]
        target = address_of(out) + found[2, row]
        for piece in range(found[0, row], found[1, row]):
            chunk = chunks[piece]
            address = chunk.address
            if address == 0:
                count = _append(reads, count, number, offset, length, target)
                disk_bytes += length
                break
            size = min(length, chunk.end - offset)
            move(target, address + offset - chunk.start, size)
            offset, length, target = offset + size, length - size, target + size
        if (
            checked < _MOST_CHECKED
            and reads[number % _MOST_CHECKED, _SEEN] != number
            and files[number].path
        ):
            reads[number % _MOST_CHECKED, _SEEN] = number
            checked += 1
            count = _append(reads, count, number, 0, 0, 0)
    return disk_bytes, _read_disks(files, reads, count, cold)


@uncounted
@inlined
def _append(reads: Any, count: int, file: int, offset: int, length: int, target: int) -> int:
    reads[count, _FILE], reads[count, _OFFSET] = file, offset
    reads[count, _LENGTH], reads[count, _TARGET] = length, target
    return count + 1


@uncounted
@called
def _read_disks(files: Any, reads: Any, count: Any, cold: bool) -> Any:
    """Makes the reads, with one file open at a time. Returns a file that failed, or -1."""
    if count == 0:
        return -1
    # A disk that hears of all the reads first can work on many at once.
    for job in range(count if cold else 0):
        if reads[job, _LENGTH]:
            announce(files[reads[job, _FILE]].path, reads[job, _OFFSET], reads[job, _LENGTH])
    # Each read links to the next of its bucket, which holds all the reads of a file.
    for bucket in range(count):
        reads[bucket, _HEAD] = -1
    for job in range(count - 1, -1, -1):
        bucket = reads[job, _FILE] % count
        reads[job, _NEXT], reads[bucket, _HEAD] = reads[bucket, _HEAD], job
    for first in range(count):
        number = reads[first, _FILE]
        if number < 0:
            continue
        file = files[number]
        descriptor, job = -1, first
        while job >= 0:
            if reads[job, _FILE] == number:
                reads[job, _FILE] = -1
                offset, length = reads[job, _OFFSET], reads[job, _LENGTH]
                if length and descriptor < 0:
                    descriptor = open_for_reading(file.path)
                if not read_exactly(descriptor, offset, length, reads[job, _TARGET]):
                    break
            job = reads[job, _NEXT]
        if descriptor >= 0:
            close(descriptor)
        # Checked afterwards, so that a write during the reads is caught too.
        if job >= 0 or not is_unchanged(file.path, file.size, file.mtime_ns):
            return number
    return -1


@uncounted
@with_gil
def unpin(chunks: Any, visits: Any, streaming: bool, spent: Any) -> Any:
    """Unpins the chunks. When streaming, lists and counts those whose every byte has been read."""
    count = 0
    for visit in range(len(visits)):
        chunk = chunks[visits[visit, _CHUNK]]
        chunk.pins -= 1
        chunk.expected = max(chunk.expected - visits[visit, _RANGES], 0)
        if streaming:
            chunk.used += visits[visit, _BYTES]
            if chunk.used >= chunk.end - chunk.start and chunk.pins + chunk.expected == 0:
                chunk.used %= chunk.end - chunk.start
                if chunk.address:
                    spent[count] = visits[visit, _CHUNK]
                    count += 1
    return count
