"""Many byte ranges of many files at once, wherever they lie and however they are compressed."""

import resource
import time
import weakref
from collections.abc import Sequence
from functools import partial
from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxdata.errors import DataError
from jaxdata.indices import BLOCK_BYTES, Array, Indices, block_rows
from jaxdata.runtime import budget
from jaxdata.runtime.buffers import empty
from jaxdata.runtime.report import Report
from jaxdata.storage import chunks, cursors
from jaxdata.storage.fetches import Fetches
from jaxdata.storage.file import File, warn_if_slow

# A shard shuffle has 1,024 blocks open, so on a disk a chunk is a part of a block.
_DISK_CHUNKS_A_BLOCK = 4
# A read loads at most this many times its own bytes from disks, and takes the rest directly.
_LOAD_RATIO = 16
# From the page cache, loading this much costs about what one direct read does.
_WARM_LOAD_BYTES_A_RANGE = 2 << 10
# Half of it is announced at a time, which makes requests of 2 MiB in each of 256 streams.
_LOOKAHEAD_BYTES = 1 << 30
_MOST_LOOKAHEAD_ROWS = 1 << 20
_BUSY_SECONDS = 0.1
# A plain read is copied once more, and with the GIL held.
_MOST_BYTES_READ_PLAINLY = 1 << 20


class Records(NamedTuple):
    """The bytes of some rows, in one buffer: row i is `data[starts[i]:ends[i]]`."""

    data: NDArray[np.uint8]
    starts: Indices
    ends: Indices

    def as_bytes(self) -> list[bytes]:
        if (self.ends - self.starts).sum() > max(len(self.ends) << 14, 1 << 20):
            from jaxdata.runtime.spans import large_bytes

            return large_bytes(*self)  # Copying so much would hold up every other thread.
        view = self.data.data
        spans = zip(self.starts.tolist(), self.ends.tolist(), strict=True)
        return [view[start:end].tobytes() for start, end in spans]


class RangeReader:
    """The bytes of some files. Offsets and `sizes` count a compressed file's inflated bytes.

    Ranges are given as three arrays: each one's file number, offset and length. With `owner`, a
    cache of what these bytes decode to, a streaming read keeps none of them.
    """

    def __init__(
        self,
        files: Sequence[File],
        compressions: Sequence[str | None] | None = None,
        sizes: Sequence[int] | None = None,
        owner: budget.Holder | None = None,
    ) -> None:
        self.files = list(files)
        self.compressions = list(compressions or [None] * len(files))
        self.sizes = [file.size for file in files] if sizes is None else list(map(int, sizes))
        self._nbytes = sum(self.sizes)
        self._borders: dict[int, Indices] = {}
        self._any_remote = any(file.distant for file in files)
        self._all_on_disk = not (self._any_remote or any(self.compressions))
        self._owner = owner
        self._start_cache()

    def _start_cache(self) -> None:
        self._table = chunks.ChunkTable(self.files, self._nbytes, self._owner)
        self._cursors = cursors.Cursors(self._table)
        self._fetches = Fetches(self._table, self.files)
        self._reported_bytes = 0
        self._blocks_read, self._asked_at, self._is_busy = _blocks_read(), 0.0, False
        weakref.finalize(self, self._fetches.cancel)

    def __getstate__(self) -> dict[str, Any]:
        state = vars(self) | {"_borders": self._borders.copy()}  # a read may be adding to them
        return {k: v for k, v in state.items() if k not in ("_table", "_cursors", "_fetches")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start_cache()

    def align(self, number: int, offsets: Indices) -> None:
        """Says where a plain file's rows start, and then where the last one ends.

        Its chunks then match the dataset's blocks, so that no byte is fetched twice.
        """
        from jaxdata.storage.chunk_kernels import DIRECT_BYTES

        file, rows = self.files[number], len(offsets) - 1
        cuts = np.append(np.arange(0, rows, block_rows(rows, file.size)), rows)
        if not file.distant:
            parts = np.arange(_DISK_CHUNKS_A_BLOCK if file.size < rows * DIRECT_BYTES else 0)
            cuts = cuts[:-1, None] + np.diff(cuts)[:, None] * parts // _DISK_CHUNKS_A_BLOCK
        self.cut(number, offsets[cuts[(cuts > 0) & (cuts < rows)]])

    def cut(self, number: int, borders: Indices) -> None:
        """Says where a plain file's chunks are to end."""
        self._borders[number] = np.union1d(borders, [0, self.files[number].size])

    def lookahead(self, rows: int) -> int:
        """The `Source.lookahead` for a source that makes `rows` rows of these files."""
        if not (self._any_remote and rows):
            return 0
        nbytes = min(_LOOKAHEAD_BYTES, budget.limit() // 3)
        return max(min(rows * nbytes // max(self._nbytes, 1), rows, _MOST_LOOKAHEAD_ROWS), 1)

    def is_far(self, numbers: Indices, offsets: Indices, lengths: Indices) -> bool:
        """Whether these ranges lie inside plain remote files, too large to be kept."""
        if not self._any_remote or self._use(0):
            return False
        files = {number: self.files[number] for number in set(numbers.tolist())}
        if any(self.compressions[n] or not file.distant for n, file in files.items()):
            return False
        ends = zip(numbers.tolist(), (offsets + lengths).tolist(), strict=True)
        inside = all(end <= files[number].size for number, end in ends)
        return inside and min(offsets.min(initial=0), lengths.min(initial=0)) >= 0

    def prefetch(
        self, numbers: Indices, offsets: Indices, lengths: Indices, reads: int = 1
    ) -> None:
        """Starts to fetch these ranges, and does not wait. They are kept for `reads` more reads."""
        from jaxdata.storage import chunk_kernels as kernels

        if not self._any_remote:
            return
        fits = self._use(0)
        _, visits = self._find(*_as_indices(numbers, offsets, lengths))
        absent = np.empty(len(visits), np.int64)
        with budget.lock:
            count = kernels.mark_expected(self._table.chunks, visits, reads, absent)
        wanted = self._table.described(absent[:count])
        for _, number, start, _ in wanted:
            if (compression := self.compressions[number]) and self.files[number].distant:
                self._cursors.prepare(number, self.files[number], compression, start)
        plain = [each for each in wanted if not self.compressions[each.file]]
        # Rows that are scattered over large data would need more blocks than the cache holds.
        room = budget.limit() // 2 - self._fetches.pending_bytes
        if fits or sum(each.end - each.start for each in plain) <= room:
            self._fetches.start(plain, ahead=True)

    def read(
        self, numbers: Indices, offsets: Indices, lengths: Indices, report: Report, streaming: bool
    ) -> Records:
        """These ranges, one after another in a new buffer. Fills the report's byte counts."""
        is_one = len(numbers) == 1 and lengths.item() <= _MOST_BYTES_READ_PLAINLY
        if is_one and self._is_on_disk(number := numbers.item()):
            return self._read_one(self.files[number], offsets.item(), lengths.item(), report)
        from jaxdata.storage import chunk_kernels as kernels

        numbers, offsets, lengths = _as_indices(numbers, offsets, lengths)
        table, started = self._table, time.monotonic()
        found, visits = self._find(numbers, offsets, lengths)
        data = empty((found[2, -1],), np.uint8)
        cold = self._disks_are_busy(started)
        # Data that fits is kept for the next epoch, in whatever order it is read.
        fits = self._use(1, self._all_on_disk and len(data) >= kernels.DIRECT_BYTES * len(numbers))
        allowance = _LOAD_RATIO * len(data) if fits or streaming else 0
        if not (cold or streaming):
            allowance = min(allowance, _WARM_LOAD_BYTES_A_RANGE * len(numbers))
        loads, listed = np.empty((len(visits), 2), np.int64), np.empty(len(visits), np.int64)
        with budget.lock:
            load_count, absent_count = kernels.pin(table.chunks, visits, allowance, loads, listed)
        loads, owners, disk_bytes, entries = loads[:load_count], None, 0, table.chunks
        try:
            if absent_count:
                self._bring(listed[:absent_count], report, streaming)
            if load_count:
                with budget.lock:
                    owners = table.make_room(loads, together=fits)
            reads = kernels.room_for_reads(load_count, len(numbers))
            work = numbers, offsets, found, loads, cold, reads
            entries = table.chunks  # the table may move while the kernel runs
            disk_bytes, failed = kernels.gather(table.files, entries, *work, data)
        finally:
            with budget.lock:
                if load_count:
                    # Once loaded, other reads may use them, even if this one was interrupted.
                    loaded = disk_bytes > 0 or entries["address"][loads[0, 0]]
                    table.adopt(loads, owners, bool(loaded))
                dropping = streaming and not fits
                if spent := kernels.unpin(table.chunks, visits, dropping, listed):
                    table.drop(listed[:spent])
                budget.enforce()
                brought = self._fetches.fetched_bytes + self._cursors.inflated_bytes
                report.bytes_read += brought - self._reported_bytes
                self._reported_bytes = brought
        if failed >= 0:
            file = self.files[failed]
            file.read(0, 1)  # raises the reason, unless it was a passing one
            raise OSError(f"The disk failed to read {file.path}.")
        warn_if_slow(started, (self.files[number].path for number in numbers))
        report.bytes_read += disk_bytes
        report.bytes_used += len(data)
        return Records(data, found[2, :-1], found[2, 1:])

    def read_alone(self, number: int, offset: int, length: int) -> bytes | None:
        """One range, if a disk gives it with no trouble. Any other is for `read`."""
        if self._is_on_disk(number) and offset >= 0:
            try:
                content = self.files[number].read(offset, length)
            except DataError:
                return None
            if len(content) == length:
                return content
        return None

    def _use(self, reads: int, directly: bool = False) -> bool:
        """Tells the budget that the files are in use, and returns whether all can be kept."""
        if self._owner:
            return False
        # Long ranges on a disk pass the cache by, so they must leave the room to other datasets.
        self._table.wanted = self._table.held if directly else self._nbytes
        self._table.use(reads)
        return self._table.fits and not directly

    def _read_one(self, file: File, offset: int, length: int, report: Report) -> Records:
        """One system call is quicker than the way through the cache."""
        if not 0 <= offset <= offset + length <= file.size:
            raise _past_the_end(file, offset, length)
        report.bytes_read += length
        report.bytes_used += length
        data = np.frombuffer(bytearray(file.read(offset, length)), np.uint8)
        return Records(data, np.zeros(1, np.int64), np.array([length]))

    def _is_on_disk(self, number: int) -> bool:
        return not (self.files[number].distant or self.compressions[number])

    def _disks_are_busy(self, now: float) -> bool:
        """Whether anything has missed the page cache lately. Asking holds the GIL."""
        if now - self._asked_at > _BUSY_SECONDS:
            before, self._blocks_read, self._asked_at = self._blocks_read, _blocks_read(), now
            self._is_busy = before != self._blocks_read
        return self._is_busy

    def _find(self, numbers: Indices, offsets: Indices, lengths: Indices) -> tuple[Array, Array]:
        from jaxdata.storage import chunk_kernels as kernels

        table = self._table
        found = np.empty((3, len(numbers) + 1), np.int64)
        while True:
            layouts = table.layouts
            done, visits = kernels.find(table.files, table.chunks, numbers, offsets, lengths, found)
            with budget.lock:
                if layouts != table.layouts:
                    continue
                if done:
                    return found, visits
                for row in np.flatnonzero(found[0, :-1] == kernels.OUTSIDE):
                    raise _past_the_end(self.files[numbers[row]], offsets[row], lengths[row])
                new = np.unique(numbers[found[0, :-1] == kernels.NOT_LAID_OUT]).tolist()
                table.lay_out([self._chunked(number) for number in new])

    def _chunked(self, number: int) -> chunks.ChunkedFile:
        file, size = self.files[number], self.sizes[number]
        on_disk = self._is_on_disk(number)
        if number in self._borders:
            return chunks.ChunkedFile(number, file, self._borders[number], on_disk)
        step = cursors.CHUNK_BYTES // (
            _DISK_CHUNKS_A_BLOCK if on_disk and size > BLOCK_BYTES else 1
        )
        return chunks.ChunkedFile(number, file, np.array([*range(0, size, step), size]), on_disk)

    def _bring(self, absent: Indices, report: Report, streaming: bool) -> None:
        """Waits until these pinned chunks are in memory."""
        wanted = self._table.described(absent)
        waits = self._fetches.start([each for each in wanted if not self.compressions[each.file]])
        if compressed := [each for each in wanted if self.compressions[each.file]]:
            with report.stage("decode"):
                self._inflate(compressed, streaming)
        for stored in waits:
            stored.result()

    def _inflate(self, compressed: list[chunks.Chunk], streaming: bool) -> None:
        table = self._table
        wanted = {file: list(run) for file, run in groupby(compressed, attrgetter("file"))}
        locks = {number: self._cursors.lock_of(number) for number in wanted}
        while wanted:
            # Threads mostly need the same files, so each takes whichever is free before it waits.
            number = next((n for n in wanted if not locks[n].locked()), next(iter(wanted)))
            file = self.files[number]
            inflate = partial(self._cursors.inflate, number, file, str(self.compressions[number]))
            with locks[number]:
                for chunk, _, start, end in wanted.pop(number):
                    size = self._size_at(number, start, end)
                    for offset, content in (
                        () if table.holds(chunk) else inflate(start, size, streaming)
                    ):
                        with budget.lock:
                            table.store(chunk + (offset - start) // cursors.CHUNK_BYTES, content)
                            budget.enforce()

    def _size_at(self, number: int, start: int, end: int) -> int:
        """The size of a compressed file, as far as it matters to one of its chunks."""
        return self.sizes[number]


def _past_the_end(file: File, offset: int, length: int) -> DataError:
    problem = f"{length:,} bytes are wanted here, but the file ends sooner."
    return DataError(problem, file=file.path, offset=offset)


def _as_indices(*arrays: Array) -> list[Indices]:
    return [np.array(array, np.int64) for array in arrays]


def _blocks_read() -> int:
    """How much this process has read from disks themselves, and not from the page cache."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_inblock
