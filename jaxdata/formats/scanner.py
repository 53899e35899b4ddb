"""Reads a file forwards, for a scan that goes from one header to the next."""

from collections import deque
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from jaxdata.indices import Indices
from jaxdata.runtime.report import Report
from jaxdata.storage import cursors
from jaxdata.storage.fetch import Fetch
from jaxdata.storage.file import File
from jaxdata.storage.index import Index
from jaxdata.storage.inflate import Inflater
from jaxdata.storage.scanned_reader import ScannedReader

# Yields the offsets at which rows start or end, some for each read, and returns the rest of the
# index. It may rest for long at a yield, so it holds none of the file's bytes there, and is in no
# `try`, whose names may be gone when the interpreter ends.
Walk: TypeAlias = Generator[Indices, None, Index]

HEAD_BYTES = 32
_FIRST_READ_BYTES = 64 << 10
_READ_BYTES = 1 << 20
_REMOTE_READ_BYTES = 4 << 20
# Past a gap this long on a disk, it is quicker to hop from header to header than to read through.
_LONG_GAP_BYTES = 64 << 10
_HOP_BYTES = 16 << 10


class Scanner:
    """Offsets never go back, and count inflated bytes. A compressed file may be cut at `end`."""

    def __init__(self, file: File, compression: str | None, end: int | None = None) -> None:
        self.file, self.compression, self._stored_end = file, compression, end
        self.is_on_disk = not (file.distant or compression)
        self._seeks = not compression
        self._inflater: Inflater | None = None
        self._held: bytes | memoryview = b""
        self._end = 0

    @property
    def reached(self) -> int:
        """How many bytes the file is known to have."""
        return self.file.size if self._seeks else self._end

    def read_from(self, offset: int, needed: int) -> bytes | memoryview:
        """The bytes from `offset` on: `needed` or more, unless the file ends first."""
        if self._seeks:
            step, long_gap = min(max(offset, _FIRST_READ_BYTES), _READ_BYTES), _LONG_GAP_BYTES
            if self.file.distant:
                step = long_gap = _REMOTE_READ_BYTES
            length = max(_HOP_BYTES if offset - self._end > long_gap else step, needed)
            self._end = offset + length
            return self.file.read(offset, length)
        while len(held := self._held_from(offset)) < needed and len(more := self._more(offset)):
            self._held = b"".join([held, more]) if len(held) else more
            self._end += len(more)
        return held

    def forget_before(self, offset: int) -> None:
        self._held = bytes(self._held_from(offset))

    def _held_from(self, offset: int) -> memoryview:
        return memoryview(self._held)[len(self._held) - max(self._end - offset, 0) :]

    def _more(self, offset: int) -> bytes | memoryview:
        """The next piece on the way to `offset`."""
        self._inflater = self._inflater or Inflater(
            self.file, str(self.compression), self._stored_end
        )
        # Damage voids a whole call, so these are the calls that fill the read cache's chunks.
        return self._inflater.read_some(cursors.CHUNK_BYTES - self._end % cursors.CHUNK_BYTES)


class SharedScanner(Scanner):
    """Gets remote or compressed bytes through the read cache, where the rows' reads find them.

    Attributes:
        keep_from: The bytes before this offset pass the cache by.
        goal: About how far the scan will go.
        depth: How many reads of bytes that are not kept may be under way.
    """

    def __init__(self, reader: ScannedReader, number: int) -> None:
        super().__init__(reader.files[number], reader.compressions[number])
        self.keep_from = self.goal = 0
        self.depth, self.report = 1, Report()
        self._reader, self._number = reader, number
        self._seeks = self.is_on_disk
        # Where each read ends, and the read.
        self._coming: deque[tuple[int, Fetch]] = deque()

    def rest(self) -> None:
        """Lets go of the reads that went too far."""
        while self._coming:
            self._coming.pop()[1].cancel()

    def _more(self, offset: int) -> bytes | memoryview:
        file, coming = self.file, self._coming
        if self.compression:
            with self.report.stage("decode"):
                keep = self._end + cursors.CHUNK_BYTES > self.keep_from
                return self._reader.peek_inflated(self._number, self._end, keep)
        if offset >= file.size:
            self._end = file.size
            return b""
        if self._end + _REMOTE_READ_BYTES < offset < self.keep_from:
            self.rest()
            self._end = offset
            return file.read(offset, _HOP_BYTES)
        start = coming[-1][0] if coming else self._end
        while len(coming) < self.depth and start < min(self.keep_from - _READ_BYTES, file.size):
            length = min(_REMOTE_READ_BYTES, self.keep_from - start, file.size - start)
            coming.append((start + length, file.fetch(start, length)))
            start += length
        if coming:
            return memoryview(coming.popleft()[1].result()).toreadonly()
        return self._reader.peek(self._number, self._end, max(self.goal, offset))


@dataclass(frozen=True)
class Walker:
    """How a format finds its rows, in steps.

    Attributes:
        compression_in: The compression of a file that starts with these `HEAD_BYTES`.
        walk: Starts the steps.
    """

    compression_in: Callable[[File, bytes], str | None]
    walk: Callable[[Scanner], Walk]

    def scan(self, file: File) -> Index:
        """The index of a whole file."""
        scanner = Scanner(file, self.compression_in(file, file.read(0, HEAD_BYTES)))
        walk, parts = self.walk(scanner), []
        try:
            while True:
                parts.append(next(walk))
        except StopIteration as end:
            offsets, index = np.concatenate(parts), dict(end.value)
        return index | {"offsets": offsets[: offsets.searchsorted(scanner.reached, "right")]}
