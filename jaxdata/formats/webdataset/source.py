"""The samples of WebDataset shards."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import jax
import numpy as np

from jaxdata.core.batches import Batch, objects
from jaxdata.core.blame import BadRow, Location
from jaxdata.core.blocks import Blocks
from jaxdata.core.request import Request
from jaxdata.core.source import Source
from jaxdata.errors import DataError, whole_number
from jaxdata.formats.records import Records
from jaxdata.formats.webdataset import kernels
from jaxdata.formats.webdataset.fields import BadField, Field, chosen_fields, inflated
from jaxdata.formats.webdataset.scan import INDEXER
from jaxdata.indices import Array, Indices, place_of, runs_at, starts_of
from jaxdata.storage.file import File
from jaxdata.storage.index import MISPLACED
from jaxdata.storage.range_reader import RangeReader, Spans

_ROWS_TRIED_FOR_A_SHAPE = 100

_log = logging.getLogger("jaxdata")


class Samples(Source):
    """With `tolerant`, what is left of a file that breaks counts as one bad row."""

    def __init__(
        self,
        files: Sequence[File],
        fields: Sequence[str] | Mapping[str, str] | None,
        shapes: Mapping[str, Sequence[int] | None],
        tolerant: bool,
    ) -> None:
        self.files = list(files)
        self.paths = [file.path for file in files]
        indexes = INDEXER.indexes(files)
        self.problems = {n: index["problem"] for n, index in enumerate(indexes) if index["problem"]}
        offsets = [index["offsets"] for index in indexes]
        for number, problem in self.problems.items():
            whole, end = len(offsets[number]) - 1, int(offsets[number][-1])
            error = DataError(problem, file=self.paths[number], record=whole, offset=end)
            if not tolerant:
                error.problem += ' Get a fresh copy, or pass on_error="substitute" to use the rest.'
                raise error
            _log.warning("Only the first %d samples of a file can be read. %s", whole, error)
            offsets[number] = np.append(offsets[number], end)

        # Each file has one entry more than it has rows, so row i of file n starts at entry i + n.
        self.offsets = np.concatenate(offsets)
        self.counts = np.array([len(each) - 1 for each in offsets])
        self.sizes = [int(each[-1]) for each in offsets]
        self.file_starts = starts_of(self.counts)
        self.size = int(self.file_starts[-1])
        self.compressions = ["gzip" if index["gzip"] else None for index in indexes]
        self.contents = RangeReader(files, self.compressions, self.sizes)
        for number, each in enumerate(np.split(self.offsets, np.cumsum(self.counts + 1)[:-1])):
            self.contents.align(number, each)
        self.lookahead = self.contents.lookahead(self.size)

        counts: Counter[str] = Counter()
        sizes: dict[str, set[int]] = {}
        for index in indexes:
            for name, (count, *extremes) in index["fields"].items():
                counts[name] += count
                sizes.setdefault(name, set()).update(extremes)
        self.fields = chosen_fields(fields, counts, self.size)
        arrays = [column for column, field in self.fields.items() if field.kind == "array"]
        for column in shapes.keys() - arrays:
            raise KeyError(f"shapes names {column!r}, but the .npy columns are {arrays}.")
        for column in arrays:
            is_even = len({size for name in self.fields[column].names for size in sizes[name]}) == 1
            if shapes.get(column, is_even or None) is not None:
                self.fields[column] = self._stacking(column, shapes.get(column))

    def _stacking(self, column: str, shape: Sequence[int] | None) -> Field:
        """The field, set to stack arrays that are like its first good one."""
        if shape is not None:
            if not isinstance(shape, Sequence):
                raise TypeError(f"shapes[{column!r}] must be like (4,), or None, not {shape!r}.")
            shape = [whole_number("A size in shapes", size) for size in shape]
        alone, field = self.select_columns([column]), self.fields[column]
        for index in range(min(self.size, _ROWS_TRIED_FOR_A_SHAPE)):
            try:
                [first] = alone.get(Request.direct([index]))[column]
            except DataError:
                continue  # it raises at its own step
            if first.dtype.kind in "biufc":
                shape = first.shape if shape is None else tuple(shape)
                return replace(field, like=jax.ShapeDtypeStruct(shape, first.dtype))
        return field

    def _ranges(self, indices: Indices) -> tuple[Indices, Indices, Indices]:
        numbers = runs_at(self.file_starts, indices)
        offsets = self.offsets[indices + numbers]
        return numbers, offsets, self.offsets[indices + numbers + 1] - offsets

    def prefetch(self, request: Request) -> None:
        self.contents.prefetch(*self._ranges(request.indices))

    def read(self, request: Request) -> Batch:
        numbers, offsets, lengths = self._ranges(request.indices)
        if self.problems and not lengths.all():
            row = lengths.argmin()
            raise BadRow(row, self.problems[numbers[row]])
        samples = self.contents.read(numbers, offsets, lengths, request.report, request.streaming)
        with request.report.stage("decode"):
            starts, ends = self._find_fields(samples, request)
            batch = {}
            for column, field in self.fields.items():
                try:
                    batch[column] = self._column(field, samples, starts, ends)
                except BadField as bad:
                    raise BadRow(bad.row, bad.problem, column) from None
        return batch

    @cached_property
    def _wanted(self) -> tuple[list[str], Array, Indices]:
        """The names of the fields to look for, and the same as a kernel takes them."""
        names = sorted({name for field in self.fields.values() for name in field.names})
        encoded = [name.encode(errors="surrogateescape") for name in names]
        table = np.array(encoded, f"S{kernels.MOST_FIELD_BYTES}").view(np.uint8)
        return names, table, np.array([len(name) for name in encoded], np.int64)

    def _find_fields(self, samples: Spans, request: Request) -> tuple[Indices, Indices]:
        names, table, lengths = self._wanted
        starts, ends = places = np.full((2, len(names), len(request)), -1)
        row, field = kernels.find_fields(*samples, kernels.name_buffer(), table, lengths, places)
        if field >= 0:
            raise BadRow(row, f"It has two {names[field]!r}.")
        if row >= 0:
            error = self.error_at(request, row, MISPLACED)
            raise DataError(MISPLACED, file=error.file, offset=error.offset)
        return starts, ends

    def _column(self, field: Field, samples: Spans, starts: Indices, ends: Indices) -> Array:
        if field.kind == "key":
            return objects(_keys(samples))
        choices = np.array([self._wanted[0].index(name) for name in field.names])
        choice = (starts[choices] >= 0).argmax(axis=0)
        place = choices[choice], np.arange(len(choice))
        contents = Records(samples.data, starts[place], ends[place])
        if (absent := contents.starts < 0).any():
            raise BadField(
                int(absent.argmax()),
                f"The sample has no {' or '.join(field.names)}. "
                "To go without this column, name the others in fields=. The files of a sample "
                "must follow one another, as `tar --sort=name` puts them.",
            )
        gzipped = np.array([name.endswith(".gz") for name in field.names])
        return field.decode(inflated(contents, gzipped[choice]) if gzipped.any() else contents)

    def byte_offset(self, index: int) -> int:
        return int(self._ranges(np.array([index]))[1][0])

    @cached_property
    def spec(self) -> Any:
        return {column: field.spec for column, field in self.fields.items()}

    @cached_property
    def blocks(self) -> Blocks:
        if any(self.compressions):
            return Blocks(np.unique(self.file_starts), self.file_starts, sum(self.sizes), True)
        return Blocks.of_files(self.counts, self.sizes)

    def locate(self, index: int) -> Location:
        number, record = place_of(self.file_starts, index)
        return Location(self.paths[number], record)

    def key(self) -> tuple[Any, ...]:
        return "webdataset-1", [
            (column, field.names, field.kind, field.spec.shape, field.spec.dtype)
            for column, field in self.fields.items()
        ]

    def row_key(self) -> Any:
        return {"counts": self.counts, "sizes": self.sizes}

    def select_columns(self, columns: Sequence[str]) -> Source:
        narrow = self.copied()
        narrow.fields = {column: self.fields[column] for column in columns}
        return narrow

    def describe(self) -> str:
        return f"webdataset of {len(self.paths):,} files"


def _keys(samples: Spans) -> list[str]:
    name = kernels.name_buffer()
    spans = zip(samples.starts.tolist(), samples.ends.tolist(), strict=True)
    lengths = (kernels.key_of(samples.data, start, end, name) for start, end in spans)
    return [str(name.data[:length], "utf-8", "surrogateescape") for length in lengths]
