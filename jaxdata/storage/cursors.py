"""Reaching any chunk of a compressed file while inflating each byte about once.

A *cursor* is an inflater that waits where the last read of a stretch stopped. A *checkpoint* is a
copy of one, left on the way, from which a later read can start in the middle of the file.
"""

import threading
from collections import defaultdict
from collections.abc import Iterator

from jaxdata.storage.file import File
from jaxdata.storage.inflate import Inflater

CHUNK_BYTES = 256 << 10
_MOST_CURSORS = 512
_CHECKPOINTS = 512
# A cursor this close before a chunk belongs to the same reader, who shuffles within a window.
_NEAR_BYTES = 2 << 20
_STREAMING_PIECES_AHEAD = 3


class Cursors:
    """The inflaters of some files that hold about `nbytes` once inflated."""

    def __init__(self, nbytes: int, keep_all: bool) -> None:
        self.inflated_bytes = 0
        self._keep_all = keep_all
        self._spacing = max(nbytes // _CHECKPOINTS // CHUNK_BYTES, 4) * CHUNK_BYTES
        self._lock = threading.Lock()
        self._file_locks: defaultdict[int, threading.Lock] = defaultdict(threading.Lock)
        # By file number and position, oldest first.
        self._cursors: dict[tuple[int, int], Inflater] = {}
        self._checkpoints: dict[tuple[int, int], Inflater] = {}

    def lock_of(self, number: int) -> threading.Lock:
        """The lock to hold around `inflate`, so that no two threads inflate the same bytes."""
        with self._lock:
            return self._file_locks[number]

    def prepare(self, number: int, file: File, compression: str, start: int) -> None:
        """Starts to fetch a file, if the chunk at `start` will be reached from its beginning."""
        with self._lock:
            is_new = start == 0 or (self._keep_all and number not in self._file_locks)
            if is_new and (number, 0) not in self._cursors and len(self._cursors) < _MOST_CURSORS:
                self._cursors[number, 0] = cursor = Inflater(file, compression)
                cursor.pieces_ahead = _STREAMING_PIECES_AHEAD
                cursor.fetch_ahead()

    def inflate(
        self, number: int, file: File, compression: str, start: int, size: int
    ) -> Iterator[tuple[int, bytes]]:
        """The chunk at `start` of a file of `size` inflated bytes, after those on the way to it
        that are worth keeping. Each comes with its offset.
        """
        cursor, keep = self._start_for(number, start)
        cursor = cursor or Inflater(file, compression)
        while (position := cursor.position) <= start:
            far = start - position > _NEAR_BYTES
            cursor.pieces_ahead = 16 if far else _STREAMING_PIECES_AHEAD
            if position and position % self._spacing == 0 and not self._keep_all:
                with self._lock:
                    if (number, position) not in self._checkpoints:
                        self._checkpoints[number, position] = cursor.copy()
            length = min(CHUNK_BYTES, size - position)
            content = cursor.read(length)
            if len(content) != length:
                raise file.changed()
            self.inflated_bytes += length
            if keep or position == start:
                yield position, content
        if cursor.position < size:
            with self._lock:
                self._cursors[number, cursor.position] = cursor
                if len(self._cursors) > _MOST_CURSORS:
                    del self._cursors[next(iter(self._cursors))]

    def _start_for(self, number: int, start: int) -> tuple[Inflater | None, bool]:
        """The nearest inflater before `start`, and whether to keep the chunks in between."""
        with self._lock:
            if cursor := self._cursors.pop((number, start), None):
                return cursor, True
            cursor_at, checkpoint_at = (
                max((at for file, at in places if file == number and at <= start), default=0)
                for places in (self._cursors, self._checkpoints)
            )
            if self._keep_all or start - cursor_at <= _NEAR_BYTES:
                return self._cursors.pop((number, cursor_at), None), True
            if checkpoint_at > cursor_at:
                return self._checkpoints[number, checkpoint_at].copy(), False
            cursor = self._cursors.get((number, cursor_at))
            return cursor and cursor.copy(), False
