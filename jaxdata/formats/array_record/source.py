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
from jaxdata.formats.array_record.remote import RemoteBlocks
from jaxdata.formats.array_record.shard import INDEXER, RemoteShard
from jaxdata.formats.example import FeaturesSetting, parsed
from jaxdata.formats.sharded import OBJECT_ROW, ShardedFiles
from jaxdata.indices import Array, Indices, group_rows, place_of, runs_at, starts_of
from jaxdata.runtime.lazy import cached_property
from jaxdata.runtime.report import Report
from jaxdata.storage.file import File, StorageOptions
from jaxdata.storage.files import Files, expand
from jaxdata.storage.range_reader import RangeReader, Records
from jaxdata.views.dataset import Dataset, SourceDataset
from jaxdata.views.substitute import OnError, with_error_policy

# A file's footer and its postscript are each filled up to 64 KiB.
_PADDING_BYTES = 128 << 10
_BYTES_OBJECT_OVERHEAD = 48
_SAMPLE_RECORDS = 16
# From this size on, reading a record alone costs little more than reading it with its block.
_LARGE_RECORD_BYTES = 8 << 10
# Fewer rows than this are a look at the data, which is not worth loading their blocks for.
_FEW_ROWS = 16
_BLOCKS_A_CALL = 16


class _Unread(bytes):
    """Stands in for a row of a block that could not be read as a whole."""


def array_record(
    files: Files,
    *,
    features: FeaturesSetting = None,
    on_error: OnError = "raise",
    storage_options: StorageOptions = None,
) -> Dataset:
    """The records of ArrayRecord files, as grain and TFDS write them.

    Opening reads only each file's footer.

    Args:
        files: A path, URL, glob, `name@128`, `{000..127}` range, or a list of these.
        features: How to read each record as an Example: a dict, or "infer". `None` gives bytes.
        on_error: "raise", or "substitute" to put a good row in place of each bad record.
        storage_options: Settings for the fsspec client of a URL, such as credentials.
    """
    records = ArrayRecords(expand(files, storage_options))
    return SourceDataset(with_error_policy(parsed(records, features), on_error))


class ArrayRecords(ShardedFiles):
    """With `counts` or a manifest, no file is opened until the data is read.

    Google's reader gives a range of records several times faster than scattered ones, and inflates
    a whole group for each record. So scattered rows come from blocks that are kept in memory.
    """

    format_name = "array_record"
    spec = OBJECT_ROW

    def __init__(self, files: Sequence[File], counts: Sequence[int] | None = None) -> None:
        if counts:
            INDEXER.listed(files)  # for the samples that a state holds
        super().__init__(files, counts or [each["count"] for each in INDEXER.summaries(files)])
        self._pool = Pool(self.files, self.counts.tolist())
        self._is_remote = any(file.remote for file in files)
        self.lookahead = RangeReader(files).lookahead(self.size) if self._is_remote else 0

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_remote"}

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

    @cached_property
    def _remote(self) -> RemoteBlocks:
        return RemoteBlocks(self._pool, self.blocks, self._cache)

    def _files_of(self, indices: Indices) -> Indices:
        return runs_at(self.file_starts, indices)

    def prefetch(self, request: Request) -> None:
        if self._is_remote:
            self._remote.prefetch(self._cache.missing(self._cache.pieces_of(request.indices)))

    def read(self, request: Request) -> Array:
        return self._rows(request)[0]

    def example(self, index: int) -> Any:
        if self._first_file[0] == 1 and not self._is_remote:
            number, record = place_of(self.file_starts, index)
            try:
                return self._pool.shard(number).read(range(record, record + 1))[0]
            except DataError:
                pass  # A whole read raises it, and names the example.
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
            if blank := [n for n in np.flatnonzero(lengths == 0) if isinstance(rows[n], _Unread)]:
                rows[blank] = self._read_directly(request, np.array(blank))
                lengths = _lengths(rows)
        else:
            rows = self._read_directly(request, np.arange(len(request)))
            lengths = _lengths(rows)
        request.report.bytes_used += int(lengths.sum())
        return rows, lengths

    def _wants_blocks(self, request: Request) -> bool:
        if self._first_file[0] > 1 or self._is_remote:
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
            blocks = range(block, min(block + _BLOCKS_A_CALL, stop))
            ends = self.blocks.starts[[blocks.start, blocks.stop]]
            records = range(*(ends - self.file_starts[number]))
            shard = self._pool.shard(number)
            try:
                if isinstance(shard, RemoteShard):
                    rows = shard.read(records, self._remote.read(number, blocks, report))
                else:
                    rows = shard.read(records)
                    report.bytes_read += sum(map(len, rows))
            except DataError as error:
                if error.record is None:
                    raise
                rows = [_Unread()] * len(records)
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
