"""Where the rows of scanned files lie. Each file is indexed only as far as it is read."""

import logging
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np

from jaxdata.errors import DataError
from jaxdata.formats.scanner import HEAD_BYTES, SharedScanner, Walk, Walker
from jaxdata.indices import BLOCK_BYTES, Array, Indices, place_of, runs_at, starts_of
from jaxdata.progress import progress_bar
from jaxdata.runtime.locks import Lock
from jaxdata.runtime.report import Report
from jaxdata.runtime.threads import ordered_map
from jaxdata.storage import manifest
from jaxdata.storage.file import File
from jaxdata.storage.index import Index, Indexer
from jaxdata.storage.scanned_reader import ScannedReader

# Rows this close belong to one stream, which shuffles within a window.
_NEAR_BYTES, _NEAR_ROWS = 2 << 20, 16
# For all the files whose beginnings one read must pass, and for one of them.
_FAR_READS, _MOST_FAR_READS_A_FILE = 32, 16
_LOCAL_THREADS = 4

_log = logging.getLogger("jaxdata")


class Format(Protocol):
    indexer: ClassVar[Indexer]
    walker: ClassVar[Walker]


class _Run(NamedTuple):
    """Rows of a file that lie close together, and whether a stream from its start leads to them."""

    number: int
    first: int
    last: int
    is_near: bool


class _Scan:
    """A file whose index is not whole."""

    def __init__(self) -> None:
        self.lock = Lock()
        # With room for all rows, since a kernel may be looking at it.
        self.offsets: Indices | None = None
        # And how many offsets it has given. It is taken out while it runs, so that a failure,
        # Ctrl-C or a fork leaves none that is half way through a step.
        self.walk: tuple[SharedScanner, Walk, int] | None = None
        self.reached = self.frontier = self.jumps = 0
        # The rows that have been asked for lately, without a gap.
        self.first = self.last = 0
        self.has_looked_for_index = False


class RowOffsets:
    """The indexes of some files, and the scans that are still making them.

    Args:
        stated_compression: What the user said that every file has, if anything.

    Attributes:
        problems: For each file that breaks, what is wrong with the rows past the break.
    """

    def __init__(
        self,
        format: type[Format],
        reader: ScannedReader,
        counts: Indices,
        indexes: Mapping[int, Index],
        stated_compression: str,
    ) -> None:
        self.problems: dict[int, str] = {}
        self._stated_compression = stated_compression
        self._format, self._reader, self._counts = format, reader, counts
        self._file_starts = starts_of(counts)
        self._row_bytes = np.array(reader.sizes, np.int64) // np.maximum(counts, 1) + 1
        self._near_rows = np.maximum(_NEAR_BYTES // self._row_bytes, _NEAR_ROWS)
        self._start_tables()
        # No read would ever look at a file of no rows, and find that its count is wrong.
        files, empty = reader.files, np.flatnonzero(counts == 0).tolist()
        empty = [number for number in empty if files[number].size and number not in indexes]
        found = zip(empty, format.indexer.indexes([files[n] for n in empty]), strict=True)
        for number, index in (*indexes.items(), *found):
            self._admit(number, index)

    def _start_tables(self) -> None:
        self._scans: dict[int, _Scan] = {}
        # For the kernel: how many rows of each file are known, and the address of their offsets.
        self._known, self._addresses = np.zeros((2, len(self._counts)), np.int64)
        self._whole: dict[int, Indices] = {}

    def __getstate__(self) -> dict[str, Any]:
        """Indexes stay behind. A worker finds those of the files that it reads."""
        tables = ("_scans", "_known", "_addresses", "_whole")
        return {k: v for k, v in vars(self).items() if k not in tables} | {"problems": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start_tables()

    def look_up(self, indices: Indices) -> tuple[Array, int]:
        """Each row's file, offset and length, and the count of unknown rows, whose length is 0."""
        from jaxdata.formats.indexed_kernels import ranges_of

        ranges = np.empty((3, len(indices)), np.int64)
        tables = self._file_starts, self._known, self._addresses
        return ranges, ranges_of(np.array(indices, np.int64), *tables, ranges)

    def read_alone(self, index: int) -> bytes | None:
        """A row's bytes, if its file is on a disk and wholly indexed."""
        number, record = place_of(self._file_starts, index)
        offsets = self._whole.get(number)
        if offsets is None or record + 1 >= len(offsets):
            return None
        start = offsets.item(record)
        return self._reader.read_alone(number, start, offsets.item(record + 1) - start)

    def offset_of(self, number: int, record: int) -> int | None:
        """Where a row starts, or where its file breaks, if the scan has come so far."""
        if (whole := self._whole.get(number)) is not None:
            return int(whole[min(record, len(whole) - 1)])
        (_, offsets, _), unknown = self.look_up(self._file_starts[[number]] + record)
        return None if unknown else int(offsets[0])

    def prefetch(self, unknown: Indices) -> None:
        """Starts to fetch about those bytes that hold these rows, and does not wait."""
        self._fetch_ahead(self._runs(unknown))

    def find(self, unknown: Indices, report: Report) -> None:
        """Indexes these rows. Those that stay unknown lie past a break."""
        files, wanted = self._reader.files, defaultdict[int, list[_Run]](list)
        for run in self._runs(unknown):
            wanted[run.number].append(run)
        self._fetch_ahead(runs[0] for runs in wanted.values())
        manifest.confirm(files[number] for number in wanted)
        far = [number for number, runs in wanted.items() if not runs[-1].is_near]
        if far:
            depth = min(max(_FAR_READS // len(far), 1), _MOST_FAR_READS_A_FILE)
            jobs = [wanted.pop(number) for number in far]
            threads = _FAR_READS if any(files[n].distant for n in far) else _LOCAL_THREADS
            done = ordered_map(lambda runs: self._find(runs, Report(), depth), jobs, threads)
            with progress_bar("Indexing", len(far), " files") as bar:
                for _ in done:
                    bar.update(1)
        # Threads mostly need the same files, so each takes those that are free before it waits.
        busy = []
        for number, runs in wanted.items():
            if self._scan_of(number).lock.locked():
                busy.append(runs)
            else:
                self._find(runs, report, 1)
        for runs in busy:
            self._find(runs, report, 1)

    def _scan_of(self, number: int) -> _Scan:
        return self._scans.get(number) or self._scans.setdefault(number, _Scan())

    def _runs(self, indices: Indices) -> Iterator[_Run]:
        """These rows, in order, which it notes as asked for."""
        indices = np.sort(indices)
        numbers = runs_at(self._file_starts, indices)
        rows, nears = indices - self._file_starts[numbers], self._near_rows[numbers]
        cuts = np.flatnonzero((numbers[1:] != numbers[:-1]) | (np.diff(rows) > nears[1:]))
        firsts, lasts = np.append(0, cuts + 1), np.append(cuts, -1)
        numbers = numbers[firsts]
        table = np.stack([numbers, rows[firsts], rows[lasts], nears[firsts], self._known[numbers]])
        for number, first, last, near, known in table.T.tolist():
            if number not in self._whole:
                scan = self._scan_of(number)
                if scan.first - near <= last and first <= scan.last + near:
                    scan.first, scan.last = min(scan.first, first), max(scan.last, last)
                else:
                    scan.first, scan.last = first, last
                yield _Run(number, first, last, scan.first <= known + near)

    def _fetch_ahead(self, runs: Iterable[_Run]) -> None:
        spans = []
        for number, _, last, is_near in runs:
            if is_near and self._reader.files[number].distant:
                scan = self._scan_of(number)
                end = self._estimate(number, scan.frontier, self._known.item(number), last + 1)
                spans.append((number, scan.reached, end))
        self._reader.prefetch_roughly(spans)

    def _estimate(self, number: int, frontier: int, found: int, row: int) -> int:
        """A little past where a row starts, given where the first `found` rows end."""
        if row == self._counts.item(number):
            return sys.maxsize
        return frontier + (row - found + 1) * self._row_bytes.item(number) * 17 // 16

    def _find(self, runs: list[_Run], report: Report, depth: int) -> None:
        number, indexer = runs[0].number, self._format.indexer
        file, scan = self._reader.files[number], self._scan_of(number)
        with scan.lock:
            for run in runs:
                if number in self._whole or self._known[number] > run.last:
                    continue
                # In a bucket it costs requests, and rows at the frontier gain nothing by it.
                if not (scan.has_looked_for_index or (file.distant and run.is_near)):
                    if index := indexer.stored(file):
                        return self._admit(number, index, realign=True)
                    scan.has_looked_for_index = True
                while not self._advance(scan, run, report, depth):
                    if not self._corrects_compression(number):
                        return self._admit(number, indexer.index(file))
        return None

    def _advance(self, scan: _Scan, run: _Run, report: Report, depth: int) -> bool:
        """Scans to the end of a run. Anything amiss is left to a scan of the whole file."""
        number, reader, walker = run.number, self._reader, self._format.walker
        file, count, known = reader.files[number], self._counts.item(number), self._known
        if count > file.size:
            return False
        if scan.offsets is None:
            scan.offsets = np.empty(count + 1, np.int64)
            self._addresses[number] = scan.offsets.ctypes.data
        walk, scan.walk = scan.walk, None
        scanner, steps, filled = walk or (s := SharedScanner(reader, number), walker.walk(s), 0)
        scanner.report, scanner.depth, offsets = report, depth, scan.offsets
        first, last, near = known.item(number), run.last, self._near_rows.item(number)
        is_random = False
        if run.first > first + near and not (run.is_near or reader.fits):
            first, scan.jumps = run.first, scan.jumps + 1
            # Reads at random need chunks that end where rows do, and so the whole index.
            is_random = not scanner.compression and (scan.jumps > 1 or last + near >= count)
        # Its one chunk is at hand anyway, so a wrong count can show at once.
        is_small = self._row_bytes.item(number) * count <= BLOCK_BYTES
        found = max(filled - 1, 0)
        with suppress(DataError):
            while is_random or is_small or known[number] <= last or found == count:
                frontier = offsets.item(found) if filled else 0
                before = (first - near - found) * self._row_bytes.item(number)
                scanner.keep_from = sys.maxsize if is_random else frontier + before
                scanner.goal = self._estimate(number, frontier, found, last + 1)
                try:
                    new = next(steps)
                except StopIteration as end:
                    index = end.value | {"offsets": offsets}
                    break
                if filled + len(new) > len(offsets):
                    return False
                offsets[filled : filled + len(new)] = new
                filled += len(new)
                found = max(filled - 1 - (filled and offsets.item(filled - 1) > scanner.reached), 0)
                # The last row waits for the file's end, which shows whether its count is right.
                if (rows := min(found, count - 1)) > known[number]:
                    known[number], scan.frontier = rows, offsets.item(rows)
                scan.reached = max(scan.reached, scanner.reached)
            else:
                scanner.rest()
                scan.walk = scanner, steps, filled
                return True
            if not index["problem"] and filled == len(offsets):
                self._admit(number, index, realign=is_random)
                self._format.indexer.keep(file, index)
                return True
        return False

    def _corrects_compression(self, number: int) -> bool:
        """A file is taken to be compressed as the others are, until its scan fails."""
        file, walker = self._reader.files[number], self._format.walker
        if self._known[number]:
            return False
        return self._set_compression(number, walker.compression_in(file, file.read(0, HEAD_BYTES)))

    def _set_compression(self, number: int, compression: str | None) -> bool:
        if compression == self._reader.compressions[number]:
            return False
        check_compression(self._reader.files[number], self._stated_compression, compression)
        self._reader.set_compression(number, compression)
        return True

    def _admit(self, number: int, index: Index, realign: bool = False) -> None:
        offsets, count, file = index["offsets"], self._counts[number], self._reader.files[number]
        found = len(offsets) - 1
        if found > count or (found < count and not index["problem"]):
            problem = f"The file holds {found:,} records, but its count was given as {count:,}."
            raise DataError(problem, file=file.path)
        self._set_compression(number, self._format.indexer.summarize(index)["compression"])
        if error := break_in(file, index):
            _log.warning("Nothing can be read past a break. %s", error)
            self.problems[number] = f"The file breaks at record {found}. {error.problem}"
        if scan := self._scans.get(number):
            if scan.offsets is None:
                scan.offsets = offsets
            elif scan.offsets is not offsets:
                scan.offsets[: found + 1] = offsets
                offsets = scan.offsets[: found + 1]
        self._reader.align(number, offsets, realign)
        self._addresses[number], self._known[number] = offsets.ctypes.data, found
        self._whole[number] = offsets
        self._scans.pop(number, None)


def break_in(file: File, index: Index) -> DataError | None:
    """Where and why a file's scan stopped early, if it did."""
    offsets, problem = index["offsets"], index["problem"]
    if not problem:
        return None
    record = index.get("count", len(offsets) - 1)  # Text has an offset for each piece.
    return DataError(problem, file=file.path, record=record, offset=int(offsets[-1]))


def check_compression(file: File, stated: str, actual: str | None) -> None:
    if stated and file.size and actual != stated.lower():
        raise DataError(
            f"The compression was given as {stated!r}, but this file has {actual or 'none'}. "
            "Leave the setting out, and each file's content decides.",
            file=file.path,
        )
