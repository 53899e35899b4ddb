"""Reaching any piece of a zstd file while inflating each byte about once.

A zstd decompressor cannot be copied, so there are no checkpoints, and it holds a window of MiBs. A
*cursor* serves a file that is read forwards. A file that is read at several places, or whose
cursors the budget keeps dropping, is inflated once into a temporary file.
"""

import logging
import os
import shutil
import tempfile
import weakref
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

from jaxdata.indices import Indices
from jaxdata.runtime import budget
from jaxdata.runtime.locks import Lock
from jaxdata.storage.cache_folder import cache_folder
from jaxdata.storage.file import File
from jaxdata.storage.inflate import Inflater

# Threads ask for pieces a little out of order. A cursor further behind is another reader's.
_REACH = 12
# A read that starts within these first pieces of a file is no jump.
_HEAD = 4
_FETCHES_AHEAD = 3
_STEP_BYTES = 1 << 20
# Each takes a descriptor. An order reads up to 256 files at a time.
_MOST_COPIES = 320
# A copy is not in use once it has been left out of this many reads.
_IDLE_READS = 2048

_log = logging.getLogger("jaxdata")


class _Copy:
    """The first `size` inflated bytes, in a file without a name, which no crash leaves behind."""

    def __init__(self, file: File, size: int, folder: str, now: int) -> None:
        self.size, self.last_read = size, now
        with tempfile.TemporaryFile(dir=folder) as stream:
            inflater = Inflater(file, "zstd")
            while left := size - inflater.position:
                stream.write(_exactly(file, inflater, min(left, _STEP_BYTES)))
            self.descriptor = os.dup(stream.fileno())
        weakref.finalize(self, os.close, self.descriptor).atexit = False


class ZstdReader:
    """`borders` has each file's offsets of pieces. `owner` is the cache of what they decode to."""

    def __init__(
        self, files: Sequence[File], borders: Sequence[Indices], owner: budget.Holder
    ) -> None:
        self._files, self._borders = files, borders
        self._locks = [Lock() for _ in files]
        self._copies: dict[int, _Copy] = {}
        # By file number and piece.
        self._cursors = budget.Decoders[tuple[int, int], Inflater](owner)
        self._passed = budget.Shelf[tuple[int, int], bytes](budget.Kind.DATA, owner)
        # How often each file was entered in the middle since it was last read to its end.
        self._jumps = Counter[int]()
        self._copying = Lock()
        # The bytes of the copies that are being written.
        self._reads = self._promised = 0
        self._warned = False

    def prepare(self, number: int) -> None:
        """Starts to fetch the beginning of a file."""
        if number not in self._copies and len(self._cursors.values) < self._cursors.MOST:
            cursor = Inflater(self._files[number], "zstd")
            cursor.pieces_ahead = _FETCHES_AHEAD
            cursor.fetch_ahead()
            self._cursors.park((number, 0), cursor, cursor.nbytes)

    def read(self, number: int, piece: int) -> bytes:
        self._reads += 1
        with self._locks[number]:
            if content := self._passed.pop((number, piece)):
                return content
            at, cursor = self._nearest(number, piece)
            copy = self._copies.get(number)
            if not (copy or cursor) and piece > _HEAD:
                self._jumps[number] += 1
                copy = self._copied(number) if self._jumps[number] > 1 else None
            if not copy:
                return self._inflate(number, piece, at, cursor)
        copy.last_read = self._reads
        start, end = self._borders[number][piece : piece + 2].tolist()
        return os.pread(copy.descriptor, end - start, start)

    def _nearest(self, number: int, piece: int) -> tuple[int, Inflater | None]:
        for at in range(piece, max(piece - _REACH, 0) - 1, -1):
            if cursor := self._cursors.pop((number, at)):
                return at, cursor
        return 0, None

    def _inflate(self, number: int, piece: int, at: int, cursor: Inflater | None) -> bytes:
        file, borders = self._files[number], self._borders[number]
        first = at if cursor or piece <= _HEAD else piece
        cursor = cursor or Inflater(file, "zstd")
        while left := int(borders[first]) - cursor.position:
            _exactly(file, cursor, min(left, _STEP_BYTES))
        cursor.pieces_ahead = _FETCHES_AHEAD
        for passed in range(first, piece + 1):
            content = _exactly(file, cursor, int(borders[passed + 1]) - cursor.position)
            if passed < piece:
                self._passed.put((number, passed), content, len(content))
        if cursor.position < borders[-1]:
            self._cursors.park((number, piece + 1), cursor, cursor.nbytes)
        else:
            del self._jumps[number]
        return content

    def _copied(self, number: int) -> _Copy | None:
        """Copies take no more room than they leave free. Those that are not in use give way."""
        file, size, folder = self._files[number], int(self._borders[number][-1]), _folder()
        with self._copying:
            copies = self._copies
            while not (has_room := len(copies) < _MOST_COPIES and self._fits(size, folder)):
                oldest = min(copies, key=lambda other: copies[other].last_read, default=None)
                if oldest is None or self._reads - copies[oldest].last_read < _IDLE_READS:
                    break
                del copies[oldest]
            self._promised += size * has_room
        if not has_room:
            if not self._warned:
                self._warned = True
                _log.warning(
                    "%s is inflated many times, since %s has no room for a copy of %d MiB. Set "
                    "JAXDATA_CACHE to a folder on a larger disk.",
                    *(file.path, folder, size >> 20),
                )
            return None
        copy = None
        try:
            copy = _Copy(file, size, folder, self._reads)
        finally:
            with self._copying:
                self._promised -= size
                self._copies.update({number: copy} if copy else {})
        return copy

    def _fits(self, size: int, folder: str) -> bool:
        wanted = self._promised + size
        taken = sum(copy.size for copy in self._copies.values())
        return taken + wanted <= shutil.disk_usage(folder).free - wanted


def _folder() -> str:
    """The cache folder if possible, since the system's own temporary one may lie in memory."""
    with suppress(OSError):
        cache_folder().mkdir(parents=True, exist_ok=True)
    return str(cache_folder()) if os.access(cache_folder(), os.W_OK) else tempfile.gettempdir()


def _exactly(file: File, inflater: Inflater, length: int) -> bytes:
    content = inflater.read(length)
    if len(content) != length:
        raise file.changed()
    return content
