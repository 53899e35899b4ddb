"""The base of every format whose rows lie in files, one file after another."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import jax
import numpy as np

from jaxdata.core.batches import Batch, objects
from jaxdata.core.blame import Location
from jaxdata.core.blocks import Blocks
from jaxdata.core.ranges import RowRanges
from jaxdata.core.request import Request
from jaxdata.core.source import Source, overrides
from jaxdata.errors import whole_number
from jaxdata.indices import Indices, place_of, runs_at, starts_of
from jaxdata.rendering import counted
from jaxdata.runtime.lazy import cached_property
from jaxdata.storage.file import File
from jaxdata.storage.files import expand
from jaxdata.storage.range_reader import RangeReader, Records
from jaxdata.views.dataset import Dataset, SourceDataset
from jaxdata.views.substitute import OnError, with_error_policy

# The spec of a column with one Python object a row.
OBJECT_ROW = jax.ShapeDtypeStruct((), np.dtype(object))


class ShardedFiles(Source):
    """A format that says what its files and counts are, which bytes hold a row, and what they mean.

    A subclass writes `key`, `byte_ranges` and `decode`. The rest follows: buckets, look-ahead,
    blocks, and errors that name the file, the record and the offset. A format whose library reads
    the files by itself writes `key` and `read`.

    Args:
        files: What `find_files` has found.
        counts: Each file's number of rows, or one number for all.
        compressions: Each file's "gzip", "zlib" or `None`. Offsets then count inflated bytes.
        sizes: Each file's size once inflated.
    """

    format_name: ClassVar[str] = ""
    files_stand_alone = True
    _reader_class: ClassVar[type[RangeReader]] = RangeReader
    #: Turns `files` and `storage_options`, as every reader takes them, into a list of files.
    find_files = staticmethod(expand)

    def __init__(
        self,
        files: Sequence[File],
        counts: int | Iterable[int],
        compressions: Sequence[str | None] | None = None,
        sizes: Sequence[int] | None = None,
    ) -> None:
        self.files = list(files)
        if not all(isinstance(file, File) for file in self.files):
            raise TypeError("files must come from self.find_files(files, storage_options).")
        self.counts = count_of_each(self.files, counts)
        self.file_starts = starts_of(self.counts)
        self.size = int(self.file_starts[-1])
        self.compressions = list(compressions or [None] * len(self.files))
        self.sizes = list(sizes or (file.size for file in self.files))
        self._reads_ranges = overrides(self, ShardedFiles, "byte_ranges", "_ranges")
        if self._reads_ranges:
            self.reader = self._reader_class(self.files, self.compressions, self.sizes)
            self.lookahead = self.reader.lookahead(self.size)

    def byte_ranges(self, numbers: Indices, records: Indices) -> tuple[Indices, Indices | int]:
        """Each row's offset and length, given the number of its file and its number there."""
        raise NotImplementedError(f"{type(self).__name__} needs a byte_ranges or a read method.")

    def decode(self, records: Records, request: Request) -> Batch:
        """The rows, from their bytes. It raises `BadRow` for a bad one. By default, `bytes`."""
        return objects(records.as_bytes())

    def dataset(self, on_error: OnError = "raise") -> Dataset:
        """These rows as a `Dataset`. With "substitute", a good row stands in for each bad one."""
        return SourceDataset(with_error_policy(self, on_error))

    # What follows.

    def _ranges(self, indices: Indices) -> Sequence[Indices]:
        """The file numbers, the offsets and the lengths of these rows."""
        numbers = runs_at(self.file_starts, indices)
        offsets, lengths = self.byte_ranges(numbers, indices - self.file_starts[numbers])
        return np.broadcast_arrays(numbers, offsets, lengths)

    @cached_property
    def _row_ranges(self) -> RowRanges:
        return RowRanges(self.reader)

    def records(self, request: Request) -> Records:
        """The bytes of the requested rows, end to end."""
        return self._row_ranges.read(self._ranges(request.indices), request)

    def read(self, request: Request) -> Batch:
        records = self.records(request)
        if not overrides(self, ShardedFiles, "decode"):
            return self.decode(records, request)
        with request.report.stage("decode"):
            return self.decode(records, request)

    def prefetch(self, request: Request) -> None:
        if self._reads_ranges:
            self._row_ranges.prefetch(self._ranges(request.indices), request)

    @cached_property
    def spec(self) -> Any:
        return super().spec if overrides(self, ShardedFiles, "decode", "read") else OBJECT_ROW

    @cached_property
    def blocks(self) -> Blocks:
        return self._blocks_for(self.compressions, self.sizes)

    def _blocks_for(self, compressions: Sequence[str | None], sizes: Sequence[int]) -> Blocks:
        compressed = np.array(compressions, bool) & (self.counts > 0)
        # A compressed file can only be read from its start, so it must stay one block. Files are
        # cut by their size, and one of a single byte is not cut at all.
        blocks = Blocks.of_files(self.counts, np.where(compressed, 1, sizes))
        return replace(blocks, nbytes=sum(sizes), sequential=bool(compressed.any()))

    def locate(self, index: int) -> Location:
        number, record = place_of(self.file_starts, index)
        return Location(self.files[number].path, record)

    def byte_offset(self, index: int) -> int | None:
        return int(self._ranges(np.array([index]))[1][0]) if self._reads_ranges else None

    def key_for_one_file(self) -> tuple[Any, ...]:
        """`key`, less what it says of each file in turn."""
        return self.key()

    def row_key(self) -> Any:
        return {"counts": self.counts, "sizes": np.array([file.size for file in self.files])}

    def describe(self) -> str:
        return f"{self.format_name or type(self).__name__} of {counted(len(self.files), 'file')}"


def count_of_each(files: Sequence[File], counts: int | Iterable[int]) -> Indices:
    """A `counts` setting, checked, with an entry for each file."""
    if not isinstance(counts, Iterable):
        return np.full(len(files), whole_number("counts", counts))
    listed = [whole_number("counts", count) for count in counts]
    if len(listed) != len(files):
        raise ValueError(f"counts has {len(listed)} entries, but there are {len(files)} files.")
    return np.array(listed, np.int64)
