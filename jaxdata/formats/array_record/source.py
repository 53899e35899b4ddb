"""ArrayRecord files as a source of records."""

import os
import weakref
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, cached_property
from typing import Any

import numpy as np

from jaxdata.dataset.base import Dataset, SourceDataset
from jaxdata.dataset.batches import Batch, Indices, objects
from jaxdata.dataset.blocks import Blocks, ranges, starts_of
from jaxdata.dataset.request import Request
from jaxdata.dataset.source import Location
from jaxdata.dataset.substitute import with_error_policy
from jaxdata.errors import DataError
from jaxdata.formats.array_record.recent import Recent
from jaxdata.formats.array_record.shard import Shard, scan
from jaxdata.formats.example import FeaturesSetting, parsed
from jaxdata.formats.records import RecordFiles, Records
from jaxdata.storage.file import File
from jaxdata.storage.files import Files, StorageOptions, expand
from jaxdata.storage.index import Indexer

_INDEXER = Indexer("array_record-1", scan)
# The start of every Riegeli file: its first block header.
_SIGNATURE = bytes.fromhex("83af70d10d884a3f 0000000000000000 4000000000000000")
_MOST_OPEN_FILES = 4096
_DOWNLOAD_THREADS = 16
_BYTES_OBJECT_OVERHEAD = 48

_groups: Recent[list[bytes]] = Recent(2 << 30)


def array_record(
    files: Files,
    *,
    features: FeaturesSetting = None,
    on_error: str = "raise",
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


def is_array_record(file: File) -> bool:
    return file.read(0, len(_SIGNATURE)) == _SIGNATURE


@cache
def _open_shards() -> Recent[Shard]:
    return Recent(min(os.sysconf("SC_OPEN_MAX") // 4, _MOST_OPEN_FILES))


class ArrayRecords(RecordFiles):
    """With `counts`, no file is opened until it is read."""

    def __init__(self, files: Sequence[File], counts: Sequence[int] | None = None) -> None:
        self.files = list(files)
        self.group_sizes = [1] * len(files)
        if counts is None:
            indexes = _INDEXER.indexes(files)
            counts = [index["count"] for index in indexes]
            self.group_sizes = [index["group_size"] for index in indexes]
        self.counts = list(counts)
        self.starts = starts_of(counts)
        self.size = int(self.starts[-1])
        self._take_ownership()

    def _take_ownership(self) -> None:
        self._owner = object()
        weakref.finalize(self, _open_shards().forget, self._owner)
        weakref.finalize(self, _groups.forget, self._owner)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._take_ownership()

    def read(self, request: Request) -> Batch:
        rows, places = self._sorted_rows(request)
        return objects(rows)[places]

    def records(self, request: Request) -> Records:
        rows, places = self._sorted_rows(request)
        bounds = starts_of(np.fromiter(map(len, rows), np.int64, len(rows)))
        return Records(np.frombuffer(b"".join(rows), np.uint8), bounds[places], bounds[places + 1])

    def _sorted_rows(self, request: Request) -> tuple[list[bytes], Indices]:
        """The distinct records in the order of the files, and where each row is among them."""
        indices, places = np.unique(request.indices, return_inverse=True)
        cuts = indices.searchsorted(self.starts)
        touched = np.flatnonzero(np.diff(cuts)).tolist()
        # Open files go first: in a cycle of more files than stay open, each would push out the next.
        shards = {number: _open_shards().get(self._owner, number) for number in touched}
        closed = [number for number in touched if shards[number] is None]
        self._download([number for number in closed if self.files[number].remote])

        rows: list[bytes] = [b""] * len(indices)
        for number in sorted(touched, key=lambda number: shards[number] is None):
            shard = shards.pop(number) or self._shard(number)
            span = slice(cuts[number], cuts[number + 1])
            records = indices[span] - self.starts[number]
            if shard.group_size == 1:
                rows[span] = found = shard.read(records.tolist())
                request.report.bytes_read += sum(map(len, found))
            else:
                rows[span] = self._from_groups(shard, number, records, request)
        request.report.bytes_used += sum(map(len, rows))
        return rows, places

    def _download(self, numbers: list[int]) -> None:
        if len(numbers) > 1:
            with ThreadPoolExecutor(_DOWNLOAD_THREADS) as pool:
                list(pool.map(lambda number: self._shard(number).count, numbers))

    def _shard(self, number: int) -> Shard:
        if shard := _open_shards().get(self._owner, number):
            return shard
        shard = Shard(self.files[number])
        if shard.count != self.counts[number]:
            raise DataError(
                f"The file holds {shard.count:,} records, but the dataset's metadata says "
                f"{self.counts[number]:,}.",
                file=shard.file.path,
            )
        _open_shards().put(self._owner, number, shard)
        return shard

    def _from_groups(
        self, shard: Shard, number: int, records: Indices, request: Request
    ) -> list[bytes]:
        """A group is inflated as a whole, so all of its records are kept for later reads."""
        size = shard.group_size
        wanted, inside = np.divmod(records, size)
        with shard.lock:
            groups: dict[int, Any] = {
                group: _groups.get(self._owner, (number, group)) for group in set(wanted.tolist())
            }
            missing = np.array(sorted(g for g, rows in groups.items() if rows is None), np.int64)
            if len(missing):
                lengths = np.minimum(size, shard.count - missing * size)
                try:
                    rows = shard.read(ranges(missing * size, lengths).tolist())
                except DataError:
                    return shard.read(records.tolist())  # raises for a record that was asked for
                for place, group in enumerate(missing.tolist()):
                    groups[group] = kept = rows[place * size : (place + 1) * size]
                    nbytes = sum(map(len, kept))
                    request.report.bytes_read += nbytes
                    cost = nbytes + _BYTES_OBJECT_OVERHEAD * len(kept)
                    _groups.put(self._owner, (number, group), kept, cost)
        return [groups[g][i] for g, i in zip(wanted.tolist(), inside.tolist(), strict=True)]

    @cached_property
    def blocks(self) -> Blocks:
        """Blocks of whole groups."""
        counts, sizes = np.array(self.counts), np.array(self.group_sizes)
        of_groups = Blocks.of_files(-(-counts // sizes), [file.size for file in self.files])
        firsts = of_groups.starts[:-1]
        numbers = of_groups.file_starts.searchsorted(firsts, "right") - 1
        starts = self.starts[numbers] + (firsts - of_groups.file_starts[numbers]) * sizes[numbers]
        return Blocks(np.append(starts, self.size), self.starts, of_groups.nbytes)

    def locate(self, index: int) -> Location:
        number = int(self.starts.searchsorted(index, "right")) - 1
        return Location(self.files[number].path, index - int(self.starts[number]))

    def identity(self, consumed: int) -> Any:
        return {"counts": self.counts, "sizes": [file.size for file in self.files]}

    def describe(self) -> str:
        return f"array_record of {len(self.files):,} file{'s' * (len(self.files) > 1)}"
