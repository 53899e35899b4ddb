"""Fetches the pages of Parquet files in buckets before they are decoded."""

import numpy as np

from jaxdata.core.request import Request
from jaxdata.formats.parquet.footers import OFFSET, STORED, RowGroups
from jaxdata.indices import Indices, ranges, runs_at
from jaxdata.runtime.budget import Holder
from jaxdata.runtime.locks import Lock
from jaxdata.runtime.report import Report
from jaxdata.storage.range_reader import RangeReader

_FETCH_BYTES = 512 << 10
# Writers aim at pages of 1 MiB, and a dictionary of that size may come before the first.
_LEAD_BYTES = 2 << 20
_LOOKAHEAD_BYTES = 64 << 20
_MOST_LOOKAHEAD_ROWS = 1 << 19


class RemotePages:
    """pyarrow does not say where pages lie, so a piece is taken to lie in proportion to its rows.

    Args:
        first_pieces: Each row group's first piece, and then the count of pieces.
        decoded: The cache of the rows.
    """

    def __init__(self, groups: RowGroups, first_pieces: Indices, decoded: Holder) -> None:
        self.groups, self.first_pieces = groups, first_pieces
        self.contents = RangeReader(groups.files, owner=decoded)
        self._lock = Lock()
        self._is_expected = np.zeros(first_pieces[-1], bool)
        rows, stored = int(groups.rows.sum()), int(groups.chunks[..., STORED].sum())
        self.lookahead = min(
            rows * _LOOKAHEAD_BYTES // (stored + 1) + 1, rows, _MOST_LOOKAHEAD_ROWS
        )

        # Fetches end where the chosen columns do, so that the others stay in the bucket.
        borders = groups.file_numbers.searchsorted(np.arange(1, len(groups.files)))
        for number, chunks in enumerate(np.split(groups.chunks, borders)):
            offsets, sizes = chunks[..., OFFSET].ravel(), chunks[..., STORED].ravel()
            counts = sizes // _FETCH_BYTES + 1
            cuts = offsets.repeat(counts) + ranges(0 * counts, counts) * _FETCH_BYTES
            ends = [0, groups.files[number].size, *(offsets + sizes)]
            self.contents.align(number, np.union1d(cuts, ends))

    def prefetch(self, pieces: Indices) -> None:
        """Starts to fetch these pieces, and does not wait."""
        # Or a decoder could overtake this thread, which would then fetch what is used up.
        with self._lock:
            self._fetch(pieces[~self._is_expected[pieces]])

    def _fetch(self, pieces: Indices) -> None:
        self._is_expected[pieces] = True
        owners = runs_at(self.first_pieces, pieces)
        before = (pieces - self.first_pieces[owners])[:, None]
        count = (self.first_pieces[owners + 1] - self.first_pieces[owners])[:, None]
        chunks = self.groups.chunks[owners]
        sizes = chunks[..., STORED]
        starts = np.minimum(sizes * before // count + _LEAD_BYTES * (before > 0), sizes)
        ends = np.minimum(sizes * (before + 1) // count + _LEAD_BYTES, sizes)
        numbers = np.broadcast_to(self.groups.file_numbers[owners, None], sizes.shape)
        if (due := ends > starts).any():
            offsets = chunks[..., OFFSET] + starts
            self.contents.prefetch(numbers[due], offsets[due], (ends - starts)[due])

    def finish(self, pieces: range) -> None:
        """Says that these pieces are decoded, so the next epoch must fetch them again."""
        self._is_expected[pieces] = False

    def read(self, number: int, offset: int, size: int, request: Request) -> bytes:
        # Decoded rows are cached, so their bytes need not be.
        once = Report()
        numbers, offsets, sizes = np.array([[number], [offset], [size]])
        data = self.contents.read(numbers, offsets, sizes, once, streaming=True).data
        request.report.bytes_read += once.bytes_read
        return data.tobytes()
