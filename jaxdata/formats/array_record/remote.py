"""Fetches the blocks of remote ArrayRecord files before they are decoded."""

import contextlib
import threading
from collections.abc import Sequence

import numpy as np

from jaxdata.core.blocks import Blocks
from jaxdata.errors import DataError
from jaxdata.formats.array_record.pool import Pool
from jaxdata.indices import Array, Indices, runs_at
from jaxdata.runtime.budget import Holder
from jaxdata.runtime.locks import Lock
from jaxdata.runtime.report import Report
from jaxdata.runtime.threads import ordered_map
from jaxdata.storage.range_reader import RangeReader

_IDLE, _WANTED, _REQUESTED = range(3)
_FOOTERS_AT_ONCE = 64


class RemoteBlocks:
    """A file's blocks are placed by its footer, once the first of them is wanted.

    Args:
        decoded: The cache of the rows, which makes it needless to keep their bytes.
    """

    def __init__(self, pool: Pool, blocks: Blocks, decoded: Holder) -> None:
        self._pool, self._blocks = pool, blocks
        self._reader = RangeReader(pool.files, owner=decoded)
        self._first_blocks = blocks.starts.searchsorted(blocks.file_starts)
        self._is_remote = np.array([file.remote for file in pool.files])
        self._is_placed = np.zeros(len(pool.files), bool)
        self._spans = np.zeros((2, len(blocks.starts)), np.int64)
        self._states = np.zeros(len(blocks.starts), np.uint8)
        self._lock = Lock()

    def prefetch(self, blocks: Indices) -> None:
        """Starts to fetch these blocks, and does not wait, even for a footer."""
        with self._lock:
            blocks = blocks[self._states[blocks] == _IDLE]
            blocks = blocks[self._is_remote[runs_at(self._first_blocks, blocks)]]
            self._states[blocks] = _WANTED
        numbers = runs_at(self._first_blocks, blocks)
        is_placed = self._is_placed[numbers]
        self._request(blocks[is_placed])
        if new := np.unique(numbers[~is_placed]).tolist():
            work = threading.Thread(target=self._place_all, args=[new], name="jaxdata-footers")
            work.daemon = True
            work.start()

    def read(self, number: int, blocks: range, report: Report) -> Array:
        """The bytes of some blocks of one file."""
        self._place(number)
        self._request(np.array(blocks))
        offsets, lengths = self._spans[:, blocks.start : blocks.stop]
        # Blocks overlap if this file's groups are not as long as the first file's.
        starts = np.append(offsets[:1], (offsets + lengths)[:-1])
        numbers, once = np.full(len(blocks), number), Report()
        try:
            return self._reader.read(numbers, starts, offsets + lengths - starts, once, True).data
        finally:
            self._states[blocks.start : blocks.stop] = _IDLE
            report.bytes_read += once.bytes_read

    def _place_all(self, numbers: Sequence[int]) -> None:
        def place(number: int) -> None:
            # The read that needs the file will meet the failure again.
            with contextlib.suppress(OSError, DataError):
                self._place(number)
                self._request(np.arange(*self._first_blocks[number : number + 2]))

        list(ordered_map(place, numbers, _FOOTERS_AT_ONCE, len(numbers)))

    def _place(self, number: int) -> None:
        if self._is_placed[number]:
            return
        first, stop = self._first_blocks[number : number + 2]
        records = self._blocks.starts[first : stop + 1] - self._blocks.starts[first]
        offsets, lengths = spans = self._pool.footer(number).spans(records[:-1], records[1:])
        with self._lock:
            self._spans[:, first:stop] = spans
            self._reader.cut(number, np.append(offsets, offsets + lengths))
            self._is_placed[number] = True

    def _request(self, blocks: Indices) -> None:
        # Or a read could overtake this thread, which would then fetch what is used up.
        with self._lock:
            if len(blocks := blocks[self._states[blocks] == _WANTED]):
                self._states[blocks] = _REQUESTED
                self._reader.prefetch(runs_at(self._first_blocks, blocks), *self._spans[:, blocks])
