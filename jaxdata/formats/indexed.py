"""Sharded files whose rows are found by a scan, since they have no table of contents."""

import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import ClassVar, NoReturn

import numpy as np

from jaxdata.core.blame import BadRow
from jaxdata.core.blocks import RANDOM_ACCESS_BYTES, Blocks
from jaxdata.core.pieces import Pieces
from jaxdata.core.request import Request
from jaxdata.errors import DataError
from jaxdata.formats.indexed_rows import RowOffsets, break_in, check_compression
from jaxdata.formats.scanner import HEAD_BYTES, Scanner, Walker
from jaxdata.formats.sharded import ShardedFiles, count_of_each
from jaxdata.indices import BLOCK_BYTES, Indices, place_of, ranges
from jaxdata.runtime.lazy import cached_property
from jaxdata.storage.file import File
from jaxdata.storage.index import BEST_DEFLATE, MISPLACED, Index, Indexer, Summary
from jaxdata.storage.inflate import BrokenStream
from jaxdata.storage.range_reader import Records
from jaxdata.storage.scanned_reader import ScannedReader

# The default order follows these.
_SAMPLED_FILES = 16
_SAMPLED_BYTES = 256 << 10
# Below this, a guessed inflated size could be on the wrong side of the global shuffle's limit.
_SURELY_LARGE_BYTES = 2 * RANDOM_ACCESS_BYTES
_MOST_ROUGH_BLOCKS = 1 << 18


class IndexedFiles(ShardedFiles):
    """Files that are indexed as they are read, so that with counts only a few are looked at first.

    An index has the "offsets" at which rows start and the last one ends, and a "problem" if the
    file breaks there. Rows past a break are bad. A summary is as `summary_of` makes it.
    `compressions` and `sizes` may be guesses, which only the reader corrects.

    Args:
        lenient: Whether what is left of a file that breaks counts as one bad row.
        compression: What the user said that every file has.

    Attributes:
        summaries: Each file's, unless `counts` were given.
    """

    indexer: ClassVar[Indexer]
    walker: ClassVar[Walker]
    reader: ScannedReader
    _reader_class = ScannedReader

    def __init__(
        self,
        files: Sequence[File],
        counts: int | Iterable[int] | None,
        lenient: bool,
        compression: str = "",
    ) -> None:
        indexes: dict[int, Index] = {}
        self.summaries: list[Summary] | None = None
        if counts is None:
            self.summaries = self.indexer.summaries(files, indexes)
            counts = [summary["count"] for summary in self.summaries]
            for number, index in indexes.items():
                counts[number] = rows_in(files[number], index, lenient)
            kinds = [summary["compression"] for summary in self.summaries]
            sizes = [
                summary["size"] if summary["compression"] else file.size
                for summary, file in zip(self.summaries, files, strict=True)
            ]
        else:
            self.indexer.listed(files)  # for the samples that a state holds
            counts = count_of_each(files, counts)
            kinds, sizes = self._guess(files, counts)
        for file, kind in zip(files, kinds, strict=True) if compression else ():
            check_compression(file, compression, kind)
        super().__init__(files, counts, kinds, sizes)
        self._rows = RowOffsets(type(self), self.reader, self.counts, indexes, compression)

    def prefetch(self, request: Request) -> None:
        found, unknown = self._rows.look_up(request.indices)
        if unknown:
            self._rows.prefetch(request.indices[found[2] == 0])
        self._row_ranges.prefetch(list(found[:, found[2] > 0] if unknown else found), request)

    def _ranges(self, indices: Indices) -> Sequence[Indices]:
        """A row that is not indexed yet has length 0."""
        return list(self._rows.look_up(indices)[0])

    def records(self, request: Request) -> Records:
        found, unknown = self._rows.look_up(request.indices)
        if unknown:
            self._rows.find(request.indices[found[2] == 0], request.report)
            found, unknown = self._rows.look_up(request.indices)
        if unknown:
            row = np.argmin(found[2])
            raise BadRow(row, self._rows.problems[found[0, row]])
        return self._row_ranges.read((found[0], found[1], found[2]), request)

    @cached_property
    def pieces(self) -> Pieces:
        rough = self.rough_blocks
        is_in_doubt = rough.sequential and rough.nbytes <= _SURELY_LARGE_BYTES
        return Pieces.of(self.blocks if is_in_doubt else rough, scanned=True)

    @cached_property
    def rough_blocks(self) -> Blocks:
        """Blocks by stored sizes and a sample, which are the same however the counts are known."""
        kinds, sizes = self.compressions, self.sizes
        if self.summaries is not None:
            kinds, sizes = self._guess(self.files, self.counts)
        counts, nbytes, filled = self.counts, sum(sizes), self.counts > 0
        compressed = np.array(kinds, bool) & filled
        # As `block_rows`, for all files at once. Vast data gets longer blocks.
        rows = -(-counts * BLOCK_BYTES // np.maximum(sizes, 1))
        rows *= nbytes // (_MOST_ROUGH_BLOCKS * BLOCK_BYTES) + 1
        rows = np.where(compressed, counts, rows)[filled]
        blocks = -(-counts[filled] // rows)
        inside = ranges(np.zeros_like(blocks), blocks) * rows.repeat(blocks)
        starts = np.append(self.file_starts[:-1][filled].repeat(blocks) + inside, self.size)
        return Blocks(starts, self.file_starts, nbytes, bool(compressed.any()))

    def byte_offset(self, index: int) -> int | None:
        return self._rows.offset_of(*place_of(self.file_starts, index))

    def _raise_misplaced(self, index: int) -> NoReturn:
        """The index is at fault. The error names no record, so nothing is substituted."""
        raise DataError(MISPLACED, file=self.locate(index).file, offset=self.byte_offset(index))

    def _guess(self, files: Sequence[File], counts: Indices) -> tuple[list[str | None], list[int]]:
        """Each file's compression and inflated size, going by a few. Summaries only save reads."""
        filled = np.flatnonzero(counts).tolist()
        sampled = filled[:: max(-(-len(filled) // _SAMPLED_FILES), 1)]
        found = dict(zip(sampled, self._compressions_of(files, sampled), strict=True))
        usual = max(seen := list(found.values()), key=seen.count, default=None)
        kinds = [found.get(number, usual) for number in range(len(files))]
        stored = inflated = 1
        if compressed := [number for number, kind in found.items() if kind]:
            file = files[model := max(compressed, key=lambda number: files[number].size)]
            stored = min(file.size, _SAMPLED_BYTES)
            scanner = Scanner(file, found[model], stored)
            for _ in self.walker.walk(scanner):  # It raises for another kind of file.
                pass
            with suppress(BrokenStream):
                scanner.read_from(sys.maxsize, 1)
            inflated = scanner.reached
        pairs = zip(files, kinds, strict=True)
        return kinds, [f.size * inflated // stored if kind else f.size for f, kind in pairs]

    def _compressions_of(self, files: Sequence[File], numbers: Sequence[int]) -> list[str | None]:
        if self.summaries is not None:
            return [self.summaries[number]["compression"] for number in numbers]
        heads = [(files[n], files[n].read_later(0, HEAD_BYTES)) for n in numbers]
        return [self.walker.compression_in(file, head()) for file, head in heads]

    def _summaries_of(self, numbers: Sequence[int]) -> list[Summary]:
        """With `counts`, this may have to scan the files."""
        if self.summaries is not None:
            return [self.summaries[number] for number in numbers]
        return self.indexer.summaries([self.files[number] for number in numbers])


def rows_in(file: File, index: Index, lenient: bool) -> int:
    """A file's count. What follows a break cannot be counted, so it makes one bad row."""
    if not lenient and (error := break_in(file, index)):
        error.problem += ' Get a fresh copy, or pass on_error="substitute" to use the rest.'
        raise error
    return len(index["offsets"]) - 1 + bool(index["problem"])


def summary_of(index: Index, compression: str | None) -> Summary:
    offsets = index["offsets"]
    return {"count": len(offsets) - 1, "compression": compression, "size": int(offsets[-1])}


def is_sound_summary(file: File, summary: Summary, compressions: Sequence[str]) -> bool:
    size, compression = summary["size"], summary["compression"]
    most = file.size * BEST_DEFLATE if compression else file.size
    is_typed = type(size) is int and (compression is None or compression in compressions)
    return is_typed and bool(summary["count"] <= size <= most)
