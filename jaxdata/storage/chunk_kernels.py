"""The loops of a read through the chunk cache: `pin`, then `gather`, then `unpin`.

Only `gather` runs without the cache's lock. It touches pinned chunks alone, which nobody frees.
"""

from typing import Any

import numpy as np

from jaxdata.runtime.intrinsics import move, prefetch, publish
from jaxdata.runtime.jit import inlined, kernel, uncounted, with_gil
from jaxdata.storage.system_calls import (
    STATUS_WORDS,
    address_of,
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
# The columns of a list of disk reads.
_FILE, _OFFSET, _LENGTH, _TARGET, _NEXT = range(5)


@uncounted
@with_gil
def find(files: Any, chunks: Any, numbers: Any, offsets: Any, lengths: Any, found: Any) -> Any:
    """Fills `found` with each range's first chunk, the chunk past its last, and its place in a
    buffer. Returns how many chunks that makes, repeats included, or -1 if a range has none.
    """
    total = place = 0
    complete = True
    for row in range(len(numbers)):
        number, offset, length = numbers[row], offsets[row], lengths[row]
        first = past = OUTSIDE
        if 0 <= number < len(files) and offset >= 0 and length >= 0:
            file = files[number]
            if file.first < 0:
                first = past = NOT_LAID_OUT
            elif length == 0:
                first = past = 0
            elif length <= file.extent - offset:
                first = _chunk_at(file, chunks, offset)
                past = first + 1
                while chunks[past - 1].end < offset + length:
                    past += 1
        found[0, row], found[1, row], found[2, row] = first, past, place
        complete &= first >= 0
        total += past - first
        place += length
    found[2, len(numbers)] = place
    return total if complete else -1


@uncounted
@inlined
def _chunk_at(file: Any, chunks: Any, offset: int) -> Any:
    low, high = file.first, file.first + file.count - 1
    # Chunks are mostly of one size, so the first guess is mostly right, or else its neighbour is.
    guess = min(low + np.int64(offset * file.density), high)
    guess += np.int64(chunks[guess].end <= offset) - np.int64(chunks[guess].start > offset)
    while True:
        if chunks[guess].start > offset:
            high = guess - 1
        elif chunks[guess].end <= offset:
            low = guess + 1
        else:
            return guess
        guess = (low + high) >> 1


@uncounted
@with_gil
def mark_expected(chunks: Any, found: Any, reads: int, absent: Any) -> Any:
    """Keeps chunks for `reads` to come. Lists those that are absent, and returns their count."""
    count = 0
    for row in range(found.shape[1] - 1):
        for number in range(found[0, row], found[1, row]):
            chunk = chunks[number]
            if chunk.expected < 1 << 30:
                chunk.expected += reads
            if chunk.address == 0 and not chunk.coming and not chunk.on_disk:
                chunk.coming = True
                absent[count] = number
                count += 1
    return count


@uncounted
@with_gil
def pin(chunks: Any, found: Any, allowance: int, loads: Any, absent: Any) -> Any:
    """Pins the chunks, and lists and counts those that are not in memory.

    `loads` gets those on a disk that this read is to load, up to `allowance` bytes, and `absent`
    gets all that must be fetched or inflated.
    """
    load_count = absent_count = 0
    for row in range(found.shape[1] - 1):
        is_short = found[2, row + 1] - found[2, row] < DIRECT_BYTES
        for number in range(found[0, row], found[1, row]):
            chunk = chunks[number]
            chunk.pins += 1
            if chunk.address != 0:
                continue
            if not chunk.on_disk:
                absent[absent_count] = number
                absent_count += 1
            elif is_short and not chunk.coming and chunk.end - chunk.start <= allowance:
                allowance -= chunk.end - chunk.start
                chunk.coming = True
                loads[load_count, 0] = number
                load_count += 1
    return load_count, absent_count


@kernel
def gather(
    files: Any,
    chunks: Any,
    numbers: Any,
    offsets: Any,
    found: Any,
    loads: Any,
    cold: bool,
    out: Any,
) -> Any:
    """Loads the (chunk, address) pairs in `loads`, and copies the ranges to `out`.

    `cold` says that the files are likely not in the page cache.
    Returns the bytes read from disks, or -1 if loading failed, and a file that failed, or -1.
    """
    rows = len(numbers)
    reads = np.empty((max(len(loads), rows + _MOST_CHECKED), 5), np.int64)
    count = disk_bytes = 0
    for load in range(len(loads)):
        chunk = chunks[loads[load, 0]]
        size = chunk.end - chunk.start
        count = _append(reads, count, chunk.file, chunk.start, size, loads[load, 1])
        disk_bytes += size
    failed = _read_disks(files, reads, count, cold)
    if failed >= 0:
        return -1, failed
    publish()
    for load in range(len(loads)):
        chunks[loads[load, 0]].address = loads[load, 1]

    count = checked = 0
    # The last file seen in each bucket.
    seen = np.empty(_MOST_CHECKED, np.int64)
    for bucket in range(_MOST_CHECKED):
        seen[bucket] = -1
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
            and seen[number % _MOST_CHECKED] != number
            and files[number].path
        ):
            seen[number % _MOST_CHECKED] = number
            checked += 1
            count = _append(reads, count, number, 0, 0, 0)
    return disk_bytes, _read_disks(files, reads, count, cold)


@uncounted
@inlined
def _append(reads: Any, count: int, file: int, offset: int, length: int, target: int) -> int:
    reads[count, _FILE], reads[count, _OFFSET] = file, offset
    reads[count, _LENGTH], reads[count, _TARGET] = length, target
    return count + 1


@inlined
def _read_disks(files: Any, reads: Any, count: Any, cold: bool) -> Any:
    """Makes the reads, with one file open at a time. Returns a file that failed, or -1."""
    if count == 0:
        return -1
    # A disk that hears of all the reads first can work on many at once.
    for job in range(count if cold else 0):
        if reads[job, _LENGTH]:
            announce(files[reads[job, _FILE]].path, reads[job, _OFFSET], reads[job, _LENGTH])
    # Each read links to the next of its bucket, which holds all the reads of a file.
    heads = np.empty(count, np.int64)
    status = np.empty(STATUS_WORDS, np.int64)
    for bucket in range(count):
        heads[bucket] = -1
    for job in range(count - 1, -1, -1):
        bucket = reads[job, _FILE] % count
        reads[job, _NEXT], heads[bucket] = heads[bucket], job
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
        if job >= 0 or not is_unchanged(file.path, file.size, file.mtime_ns, status):
            return number
    return -1


@uncounted
@with_gil
def unpin(chunks: Any, offsets: Any, found: Any, streaming: bool, spent: Any) -> Any:
    """Unpins the chunks. When streaming, lists and counts those whose every byte has been read."""
    count = 0
    for row in range(len(offsets)):
        start = offsets[row]
        end = start + found[2, row + 1] - found[2, row]
        for number in range(found[0, row], found[1, row]):
            chunk = chunks[number]
            chunk.pins -= 1
            chunk.expected = max(chunk.expected - 1, 0)
            if streaming:
                chunk.used += min(end, chunk.end) - max(start, chunk.start)
                if chunk.used >= chunk.end - chunk.start and chunk.pins + chunk.expected == 0:
                    chunk.used %= chunk.end - chunk.start
                    if chunk.address:
                        spent[count] = number
                        count += 1
    return count
