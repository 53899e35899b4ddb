"""Reaching any chunk of a compressed file while inflating each byte about once.

A *cursor* is an inflater that waits where the last read of a stretch stopped. A *checkpoint* is a
copy of one, left on the way, from which a later read can start in the middle of the file.
"""

from collections import defaultdict
from collections.abc import Iterator

from jaxdata.runtime import budget
from jaxdata.runtime.locks import Lock
from jaxdata.storage.file import File
from jaxdata.storage.inflate import Inflater

CHUNK_BYTES = 256 << 10
# For all the data in use, which may be that of several datasets.
_CHECKPOINTS = 512
# A cursor this close before a chunk belongs to the same reader, who shuffles within a window.
_NEAR_BYTES = 2 << 20
_STREAMING_PIECES_AHEAD, _MOST_PIECES_AHEAD, _ALL_PIECES_AHEAD = 3, 16, 256


class Cursors:
    """The inflaters of the files whose chunks `table` holds."""

    def __init__(self, table: budget.Holder) -> None:
        self.inflated_bytes = 0
        self._table = table
        self._file_locks: defaultdict[int, Lock] = defaultdict(Lock)
        # By file number and position.
        self._cursors = budget.Decoders[tuple[int, int], Inflater](table)
        self._checkpoints = budget.Shelf[tuple[int, int], Inflater](budget.Kind.DECODERS, table)

    def lock_of(self, number: int) -> Lock:
        """The lock to hold around `inflate`, so that no two threads inflate the same bytes."""
        with budget.lock:
            return self._file_locks[number]

    def forget_start(self, number: int) -> None:
        """Takes back a `prepare`."""
        self._cursors.pop((number, 0))

    def prepare(self, number: int, file: File, compression: str, start: int) -> None:
        """Starts to fetch a file, if the chunk at `start` will be reached from its beginning."""
        with budget.lock:
            parked = self._cursors.values
            is_new = start == 0 or (self._table.fits and number not in self._file_locks)
            if is_new and (number, 0) not in parked and len(parked) < self._cursors.MOST:
                cursor = Inflater(file, compression)
                cursor.pieces_ahead = _STREAMING_PIECES_AHEAD
                cursor.fetch_ahead()
                self._cursors.park((number, 0), cursor, cursor.nbytes)

    def inflate(
        self,
        number: int,
        file: File,
        compression: str,
        start: int,
        size: int | None,
        streaming: bool,
        hurry: bool = False,
    ) -> Iterator[tuple[int, bytes]]:
        """The chunk at `start` of a file of `size` inflated bytes, after those on the way to it
        that are worth keeping. Each comes with its offset. Without a size, the last may be short.
        With `hurry`, the chunks that follow are wanted at once too.
        """
        cursor, keep = self._start_for(number, start, self._table.fits_alone and not streaming)
        # A power of two, so that the places stay the same while the data in use varies.
        spacing = (
            CHUNK_BYTES
            << max(self._table.all_wanted // _CHECKPOINTS // CHUNK_BYTES, 3).bit_length()
        )
        marking = not (keep and self._table.fits)
        cursor = cursor or Inflater(file, compression)
        while (position := cursor.position) <= start:
            far = hurry or start - position > _NEAR_BYTES
            # A host with few streams needs more of each on its way, once they prove to be long.
            share = _ALL_PIECES_AHEAD // (len(self._cursors.values) + 1)
            ahead = max(min(share, position // (16 * CHUNK_BYTES)), _STREAMING_PIECES_AHEAD)
            cursor.pieces_ahead = _MOST_PIECES_AHEAD if far else min(ahead, _MOST_PIECES_AHEAD)
            if (
                marking
                and position
                and position % spacing == 0
                and (number, position) not in self._checkpoints.values
            ):
                copy = cursor.copy()
                self._checkpoints.put((number, position), copy, copy.nbytes)
            length = CHUNK_BYTES if size is None else min(CHUNK_BYTES, size - position)
            content = cursor.read(length)
            is_last = len(content) != length
            if is_last and (size is not None or position < start):
                raise file.changed()
            self.inflated_bytes += len(content)
            if keep or position == start:
                yield position, content
            if is_last:
                return
        if size is None or cursor.position < size:
            self._cursors.park((number, cursor.position), cursor, cursor.nbytes)

    def _start_for(self, number: int, start: int, keep_all: bool) -> tuple[Inflater | None, bool]:
        """The nearest inflater before `start`, and whether to keep the chunks in between."""
        with budget.lock:
            if cursor := self._cursors.pop((number, start)):
                return cursor, True
            cursor_at, checkpoint_at = (
                max((at for file, at in shelf.values if file == number and at <= start), default=0)
                for shelf in (self._cursors, self._checkpoints)
            )
            near = start - cursor_at <= _NEAR_BYTES
            if checkpoint_at > cursor_at and not near:
                return self._checkpoints.values[number, checkpoint_at].copy(), keep_all
            if near or keep_all:
                return self._cursors.pop((number, cursor_at)), True
            cursor = self._cursors.values.get((number, cursor_at))
            return cursor and cursor.copy(), False
