"""The bytes of the pieces of text files, wherever they lie and however they are compressed."""

from collections.abc import Sequence

import numpy as np

from jaxdata.indices import Indices, starts_of
from jaxdata.runtime.budget import Holder
from jaxdata.runtime.locks import Lock
from jaxdata.runtime.report import Report
from jaxdata.storage.file import File
from jaxdata.storage.index import Index
from jaxdata.storage.range_reader import RangeReader
from jaxdata.storage.zstd_reader import ZstdReader


class PieceReader:
    """Pieces are numbered through all files. One that breaks off ends with an empty piece.

    Attributes:
        firsts: Each file's first piece, and then the count of pieces.
        numbers: Each piece's file.
    """

    def __init__(self, files: Sequence[File], indexes: Sequence[Index], decoded: Holder) -> None:
        self._files, borders = files, [index["offsets"] for index in indexes]
        offsets = [
            np.append(each, each[-1]) if index["problem"] else each
            for each, index in zip(borders, indexes, strict=True)
        ]
        counts = [len(each) - 1 for each in offsets]
        self.firsts = starts_of(counts)
        self.numbers = np.arange(len(files)).repeat(counts)
        self._compressions = [index["compression"] for index in indexes]
        self._is_zstd = np.array([kind == "zstd" for kind in self._compressions])
        self._starts = np.concatenate([each[:-1] for each in offsets])
        self._sizes = np.concatenate([*map(np.diff, offsets)])
        sizes = [index["size"] for index in indexes]
        self._zstd = ZstdReader(files, borders, decoded)
        self.ranges = RangeReader(files, self._compressions, sizes, owner=decoded)
        for number, file in enumerate(files):
            if file.distant and indexes[number]["count"] and not self._compressions[number]:
                self.ranges.align(number, borders[number])
        self._lock = Lock()
        self._is_expected = np.zeros(len(self.numbers), bool)

    def prefetch(self, pieces: Indices) -> None:
        """Starts to fetch these pieces, and does not wait."""
        with self._lock:
            pieces = pieces[~self._is_expected[pieces] & (self._sizes[pieces] > 0)]
            self._is_expected[pieces] = True
            is_zstd = self._is_zstd[numbers := self.numbers[pieces]]
            for number in numbers[is_zstd & (pieces == self.firsts[numbers])].tolist():
                self._zstd.prepare(number)
            if len(others := pieces[~is_zstd]):
                self.ranges.prefetch(*self._ranges(others))

    def read(self, piece: int, report: Report) -> bytes:
        number, own = int(self.numbers[piece]), Report()
        file, own.bytes_read = self._files[number], int(self._sizes[piece])
        if self._is_zstd[number]:
            with report.stage("decode"):
                data = self._zstd.read(number, piece - int(self.firsts[number]))
        elif file.distant or self._compressions[number]:
            # Decoded rows are cached, so their bytes need not be.
            ranges = self._ranges(np.array([piece]))
            data = self.ranges.read(*ranges, own := Report(), streaming=True).data.tobytes()
        else:
            data = file.read(int(self._starts[piece]), own.bytes_read)
        self._is_expected[piece] = False
        report.bytes_read += own.bytes_read
        return data

    def _ranges(self, pieces: Indices) -> tuple[Indices, Indices, Indices]:
        return self.numbers[pieces], self._starts[pieces], self._sizes[pieces]
