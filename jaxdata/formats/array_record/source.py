"""ArrayRecord files as a source of records."""

import contextlib
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from jaxdata.core.batches import objects
from jaxdata.core.blame import BadRow
from jaxdata.core.blocks import Blocks
from jaxdata.core.request import Request
from jaxdata.core.row_cache import RowCache
from jaxdata.errors import DataError
from jaxdata.formats.array_record.pool import Pool
from jaxdata.formats.array_record.shard import scan
from jaxdata.formats.example import FeaturesSetting, parsed
from jaxdata.formats.sharded import OBJECT_ROW, ShardedFiles
from jaxdata.indices import Array, Indices, group_rows, place_of, runs_at, starts_of
from jaxdata.runtime.lazy import cached_property
from jaxdata.runtime.report import Report
from jaxdata.storage.file import File, StorageOptions
from jaxdata.storage.files import Files, expand
from jaxdata.storage.index import Indexer
from jaxdata.storage.range_reader import Records
from jaxdata.views.dataset import Dataset, SourceDataset
from jaxdata.views.substitute import OnError, with_error_policy

_INDEXER = Indexer("array_record-1", scan)
# A file's footer and its postscript are each filled up to 64 KiB.
_PADDING_BYTES = 128 << 10
_BYTES_OBJECT_OVERHEAD = 48
_SAMPLE_RECORDS = 16
# From this size on, reading a record alone costs little more than reading it with its block.
_LARGE_RECORD_BYTES = 8 << 10
# Fewer rows than this are a look at the data, which is not worth loading their blocks for.
_FEW_ROWS = 16
_BLOCKS_A_CALL = 16
_MOST_LOOKAHEAD_ROWS = 1 << 19


def array_record(
    files: Files,
    *,
    features: FeaturesSetting = None,
    on_error: OnError = "raise",
    storage_options: StorageOptions = None,
) -> Dataset:
    """The records of ArrayRecord files.

    Args:
        files: A path, URL, glob, `name@128`, `{000..127}` range, or a list of these.
        features: How to read each record as an Example: a dict, or "infer". `None` gives bytes.
        on_error: "raise", or "substitute" to put a good row in place of each bad record.
        storage_options: Passed to fsspec for a URL.
    """
    records = ArrayRecords(expand(files, storage_options))
    return SourceDataset(with_error_policy(parsed(records, features), on_error))


class ArrayRecords(ShardedFiles):
    """With `counts`, no file is opened until the data is read.

    Google's reader gives a range of records several times faster than scattered ones, and inflates
    a whole group for each record. So scattered rows come from blocks that are kept in memory.
    """

    format_name = "array_record"
    spec = OBJECT_ROW

    def __init__(self, files: Sequence[File], counts: Sequence[int] | None = None) -> None:
        super().__init__(files, counts or [index["count"] for index in _INDEXER.indexes(files)])
        self._pool = Pool(self.files, self.counts.tolist())
        if any(file.remote for file in files):
            self.lookahead = min(int(self.counts.max()), _MOST_LOOKAHEAD_ROWS)

    @cached_property
    def _first_file(self) -> tuple[int, int]:
        """The records a group, and a typical record's bytes. All files are taken to be alike."""
        if not self.size:
            return 1, 0
        shard, sample = self._pool.shard(int(np.flatnonzero(self.counts)[0])), [b""]
        with contextlib.suppress(DataError):  # it comes again when the record is read
            sample = shard.read(range(min(shard.count, _SAMPLE_RECORDS)))
        return shard.group_size, sum(map(len, sample)) // len(sample)

    @cached_property
    def blocks(self) -> Blocks:
        """Blocks of whole groups, by their size in memory."""
        group_size, typical = self._first_file
        contents = np.maximum(self.counts * typical, np.array(self.sizes) - _PADDING_BYTES)
        sizes = contents + self.counts * _BYTES_OBJECT_OVERHEAD
        of_groups = Blocks.of_files(-(-self.counts // group_size), sizes)
        firsts = of_groups.starts[:-1]
        numbers = runs_at(of_groups.file_starts, firsts)
        starts = self.file_starts[numbers] + (firsts - of_groups.file_starts[numbers]) * group_size
        return Blocks(np.append(starts, self.size), self.file_starts, of_groups.nbytes)

    @cached_property
    def _cache(self) -> RowCache:
        return RowCache(
            self.blocks.starts, self._files_of(self.blocks.starts[:-1]), self.blocks.nbytes
        )

    def _files_of(self, indices: Indices) -> Indices:
        return runs_at(self.file_starts, indices)

    def prefetch(self, request: Request) -> None:
        if self.lookahead:
            self._pool.prefetch(np.unique(self._files_of(request.indices)).tolist())

    def read(self, request: Request) -> Array:
        return self._rows(request)[0]

    def example(self, index: int) -> Any:
        if self._first_file[0] == 1:
            number, record = place_of(self.file_starts, index)
            with contextlib.suppress(DataError):  # A whole read raises it, and names the example.
                return self._pool.shard(number).read(range(record, record + 1))[0]
        return super().example(index)

    def records(self, request: Request) -> Records:
        rows, lengths = self._rows(request)
        bounds = starts_of(lengths)
        return Records(np.frombuffer(b"".join(rows), np.uint8), bounds[:-1], bounds[1:])

    def _rows(self, request: Request) -> tuple[Array, Indices]:
        """The records, and their lengths."""
        self.prefetch(request)  # so that the files of one read come together
        if self._wants_blocks(request):
            [rows] = self._cache.take(request, partial(self._load, request.report))
            lengths = _lengths(rows)
            if len(blank := np.flatnonzero(lengths == 0)):
                rows[blank] = self._read_directly(request, blank)
                lengths = _lengths(rows)
        else:
            rows = self._read_directly(request, np.arange(len(request)))
            lengths = _lengths(rows)
        request.report.bytes_used += int(lengths.sum())
        return rows, lengths

    def _wants_blocks(self, request: Request) -> bool:
        if self._first_file[0] > 1:
            return True
        return (
            len(request) >= _FEW_ROWS
            and self.blocks.nbytes < self.size * _LARGE_RECORD_BYTES
            and not _is_range(request.indices)
            and self._cache.pays(request)
        )

    def _load(self, report: Report, first: int, stop: int) -> Iterator[tuple[int, list[Array]]]:
        """Reads blocks of one file. Those near damage come blank, and so are read row by row."""
        number = int(self._cache.runs[first])
        for block in range(first, stop, _BLOCKS_A_CALL):
            ends = self.blocks.starts[[block, min(block + _BLOCKS_A_CALL, stop)]]
            records = range(*(ends - self.file_starts[number]))
            try:
                rows = self._pool.shard(number).read(records)
            except DataError as error:
                if error.record is None:
                    raise
                rows = [b""] * len(records)
            report.bytes_read += sum(map(len, rows))
            yield block, [objects(rows)]

    def _read_directly(self, request: Request, chosen: Indices) -> Array:
        indices = request.indices[chosen]
        rows = np.empty(len(indices), object)
        places = dict(group_rows(self._files_of(indices)))
        # Open files go first: in a cycle of more than stay open, each would push out the next.
        for number in sorted(places, key=self._pool.is_closed):
            records = indices[places[number]] - self.file_starts[number]
            wanted = range(records[0], records[-1] + 1) if _is_range(records) else records.tolist()
            try:
                found = self._pool.shard(number).read(wanted)
            except DataError as error:
                if error.record is None:
                    raise
                row = chosen[places[number][wanted.index(error.record)]]
                raise BadRow(row, error.problem) from None
            rows[places[number]] = objects(found)
            request.report.bytes_read += sum(map(len, found))
        return rows

    def key(self) -> tuple[Any, ...]:
        return ("array_record-1",)

    def row_key(self) -> Any:
        return {"counts": self.counts.tolist(), "sizes": self.sizes}


def _lengths(rows: Array) -> Indices:
    return np.fromiter(map(len, rows), np.int64, len(rows))


def _is_range(indices: Indices) -> bool:
    return bool(indices[-1] - indices[0] == len(indices) - 1 and np.all(np.diff(indices) == 1))
