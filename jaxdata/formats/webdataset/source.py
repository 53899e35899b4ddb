"""The samples of WebDataset shards."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any, Self

import jax
import numpy as np

from jaxdata.core.batches import Batch, objects
from jaxdata.core.blame import BadRow
from jaxdata.core.blocks import Blocks
from jaxdata.core.request import Request
from jaxdata.errors import DataError, whole_number
from jaxdata.formats.indexed import IndexedFiles
from jaxdata.formats.webdataset import kernels
from jaxdata.formats.webdataset.fields import NAMING, Field, chosen_fields
from jaxdata.formats.webdataset.scan import INDEXER, MOST_FIELDS, WALKER, Headers
from jaxdata.indices import Array, Indices
from jaxdata.runtime.lazy import cached_property
from jaxdata.storage.file import File
from jaxdata.storage.index import Summary
from jaxdata.storage.range_reader import Records

_ROWS_TRIED_FOR_A_SHAPE = 100
# With counts, the columns follow from this many samples at the start.
_FIRST_ROWS, _FIRST_BYTES = 100, 16 << 20
_UNLINKING = "Pack the archive with `tar --dereference --hard-dereference`."

_log = logging.getLogger("jaxdata")


class Samples(IndexedFiles):
    indexer, walker = INDEXER, WALKER

    def __init__(
        self,
        files: Sequence[File],
        fields: Sequence[str] | Mapping[str, str] | None,
        shapes: Mapping[str, Sequence[int] | None],
        fill: Mapping[str, Any],
        given_counts: int | Iterable[int] | None,
        lenient: bool,
    ) -> None:
        super().__init__(files, given_counts, lenient)
        seen = self.summaries or [self._first_samples()]
        counts: Counter[str] = Counter()
        sizes: defaultdict[str, set[int]] = defaultdict(set)
        for summary in seen:
            for name, (count, *extremes) in summary["fields"].items():
                counts[name] += count
                sizes[name].update(extremes)
        links = {name[:-1]: counts.pop(name) for name in list(counts) if name.endswith("/")}
        samples = self.size if self.summaries else seen[0]["count"]
        if fields is not None:  # A field that is asked for may be in links alone.
            counts.update(dict.fromkeys(links, 0))
        elif full := [each["fields"] for each in seen if len(each["fields"]) == MOST_FIELDS]:
            problem = f"It has {MOST_FIELDS} different fields or more, such as {[*full[0]][-3:]}."
            self._refuse(f"{problem} {NAMING}", [*full[0]][-1], lenient)
        self.fields = chosen_fields(fields, counts, samples, samples < self.size, fill)
        self.fill = dict(fill)
        for column in fill.keys() - self.fields:
            raise KeyError(f"fill names {column!r}, but the columns are {list(self.fields)}.")
        read = {name for field in self.fields.values() for name in field.names}
        # Where the first samples chose the columns, a later field would be lost.
        self._allowed = read if fields is None and samples < self.size else set()
        if lost := {n: count for n, count in links.items() if n in read or fields is None}:
            problem = f"Some files are links, which hold no content: by field, {lost}. {_UNLINKING}"
            self._refuse(problem, f"{next(iter(lost))}/", lenient)
        if fields is None:
            self._check_nothing_is_lost(counts, read, samples, lenient)
        self._stack_arrays(shapes, sizes)
        for column, value in fill.items():
            self.fields[column].check_fill(column, value)

    def _check_nothing_is_lost(
        self, counts: Counter[str], read: set[str], samples: int, lenient: bool
    ) -> None:
        """The default columns leave out rare fields, and a sample's second image."""
        if rare := {name: count for name, count in counts.items() if name not in read}:
            problem = (
                f"Few of {samples:,} samples have these fields: {dict(islice(rare.items(), 6))}. "
                "Give their columns a value in fill=, or name the others in fields=. If they are "
                f"stray files, such as a README, remove them. {NAMING}"
            )
            self._refuse(problem, next(iter(rare)), lenient)
        images = self.fields["image"].names if "image" in self.fields else ()
        found = Counter({name: counts[name] for name in images if counts[name]})
        if len(found) > 1 and found.total() > samples:
            problem = (
                f"Some of {samples:,} samples have two images: by field, {dict(found)}. Name the "
                "columns in fields=, and give the rare one a value in fill=."
            )
            self._refuse(problem, found.most_common()[-1][0], lenient)

    def _stack_arrays(
        self, shapes: Mapping[str, Sequence[int] | None], sizes: Mapping[str, set[int]]
    ) -> None:
        """Stacks the `.npy` columns that have a shape, or whose files have one size."""
        arrays = [column for column, field in self.fields.items() if field.kind == "array"]
        for column in shapes.keys() - arrays:
            raise KeyError(f"shapes names {column!r}, but the .npy columns are {arrays}.")
        for column in arrays:
            is_even = len({size for name in self.fields[column].names for size in sizes[name]}) == 1
            if shapes.get(column, is_even or None) is not None:
                self.fields[column] = self._stacking(column, shapes.get(column))

    def _refuse(self, problem: str, field: str, lenient: bool) -> None:
        having = (n for n, each in enumerate(self.summaries or ()) if field in each["fields"])
        error = DataError(problem, file=self.files[next(having, 0)].path)
        if not lenient:
            raise error
        _log.warning("Some files are left out. %s", error)

    def _first_samples(self) -> Summary:
        headers, count, nbytes = Headers(0), 0, 0
        for index in range(min(self.size, _FIRST_ROWS)):
            with suppress(BadRow):  # it raises at its own step
                [sample] = self.records(Request.direct([index])).as_bytes()
                headers.step(sample)
                count, nbytes = count + 1, nbytes + len(sample)
            if nbytes >= _FIRST_BYTES:
                break
        return {"count": count, "fields": headers.fields()}

    def _stacking(self, column: str, shape: Sequence[int] | None) -> Field:
        """The field, set to stack arrays that are like its first good one."""
        if shape is not None:
            if not isinstance(shape, Sequence):
                raise TypeError(f"shapes[{column!r}] must be like (4,), or None, not {shape!r}.")
            shape = [whole_number("A size in shapes", size) for size in shape]
        alone, field = self.select_columns([column]), self.fields[column]
        alone.fill = {}
        for index in range(min(self.size, _ROWS_TRIED_FOR_A_SHAPE)):
            try:
                [first] = alone.get(Request.direct([index]))[column]
            except DataError:
                continue  # it raises at its own step
            if first.dtype.kind in "biufc":
                shape = first.shape if shape is None else tuple(shape)
                return replace(field, like=jax.ShapeDtypeStruct(shape, first.dtype))
        return field

    def decode(self, records: Records, request: Request) -> Batch:
        starts, ends = self._find_fields(records, request)
        batch = {}
        for column, field in self.fields.items():
            try:
                batch[column] = self._column(column, field, records, starts, ends)
            except BadRow as bad:
                raise BadRow(bad.row, bad.problem, column) from None
        return batch

    @cached_property
    def _wanted(self) -> tuple[list[str], Array, Indices]:
        """The names of the fields to look for, and the same as a kernel takes them."""
        names = sorted(self._allowed.union(*(field.names for field in self.fields.values())))
        encoded = [name.encode(errors="surrogateescape") for name in names]
        table = np.array(encoded, f"S{kernels.MOST_FIELD_BYTES}").view(np.uint8)
        return names, table, np.array([len(name) for name in encoded], np.int64)

    def _find_fields(self, samples: Records, request: Request) -> tuple[Indices, Indices]:
        names, table, lengths = self._wanted
        places = np.empty((2, len(names), len(request)), np.int64)
        places.fill(-1)
        wanted = table, lengths, bool(self._allowed)
        row, field = kernels.find_fields(*samples, kernels.name_buffer(), *wanted, places)
        if field == len(names):
            problem = "It has a field that the first samples lack. Choose the columns with fields=."
            raise BadRow(row, f"{problem} {_described(samples, row)}")
        if field >= 0:
            raise BadRow(row, f"It has two {names[field]!r}. {_described(samples, row)}")
        if row >= 0:
            self._raise_misplaced(request.indices[row])
        return places[0], places[1]

    def _column(
        self, column: str, field: Field, samples: Records, starts: Indices, ends: Indices
    ) -> Array:
        if field.kind == "key":
            return objects(_keys(samples))
        choices = [self._wanted[0].index(name) for name in field.names]
        contents = Records(samples.data, starts[choices[0]], ends[choices[0]])
        # Mostly, every sample has the first choice. For few rows, `argmin` is quicker than `min`.
        if contents.starts.item(contents.starts.argmin()) >= 0 and ".gz" not in field.names[0]:
            return field.decode(contents)
        choice = (starts[choices] >= 0).argmax(axis=0)
        place = np.array(choices)[choice], np.arange(len(choice))
        contents = Records(samples.data, starts[place], ends[place])
        gzipped = np.array([name.endswith(".gz") for name in field.names])[choice]
        if not (absent := contents.starts < 0).any():
            return field.decode(contents, gzipped)
        if column not in self.fill:
            names = dict.fromkeys(name.removesuffix(".gz") for name in field.names)
            raise BadRow(
                row := int(absent.argmax()),
                f"The sample has no {' or '.join(names)}. {_described(samples, row)} Give this "
                f"column a value in fill=, or name the others in fields=. {NAMING}",
            )
        return field.filled(contents, gzipped, self.fill[column])

    @cached_property
    def spec(self) -> Any:
        return {column: field.spec for column, field in self.fields.items()}

    @cached_property
    def blocks(self) -> Blocks:
        summaries = self._summaries_of(range(len(self.files)))
        sizes = [summary["size"] for summary in summaries]
        if any(summary["compression"] for summary in summaries):
            return Blocks(np.unique(self.file_starts), self.file_starts, sum(sizes), True)
        return Blocks.of_files(self.counts, sizes)

    def key(self) -> tuple[Any, ...]:
        columns = [
            (column, field.names, field.kind, field.spec.shape, field.spec.dtype)
            + ((self.fill[column],) if column in self.fill else ())
            for column, field in self.fields.items()
        ]
        return "webdataset-1", columns, *sorted(self._allowed)

    def row_key_in_format_1(self) -> Any:
        summaries = self._summaries_of(range(len(self.files)))
        return {"counts": self.counts, "sizes": [summary["size"] for summary in summaries]}

    def select_columns(self, columns: Sequence[str]) -> Self:
        narrow = self.copied()
        narrow.fields = {column: self.fields[column] for column in columns}
        return narrow

    def describe(self) -> str:
        return f"webdataset of {len(self.files):,} files"


def _described(samples: Records, row: int) -> str:
    sample = Records(samples.data, samples.starts[row : row + 1], samples.ends[row : row + 1])
    headers = Headers(0)
    headers.step(sample.as_bytes()[0])
    names = list(headers.fields())
    files = [name for name in names if not name.endswith("/")]
    links = f" Beside it are links, which hold no content. {_UNLINKING}" * (names != files)
    return f"Its key is {_keys(sample)[0]!r}, and its fields are {files}.{links}"


def _keys(samples: Records) -> list[str]:
    name = kernels.name_buffer()
    spans = zip(samples.starts.tolist(), samples.ends.tolist(), strict=True)
    lengths = (kernels.key_of(samples.data, start, end, name) for start, end in spans)
    return [str(name.data[:length], "utf-8", "surrogateescape") for length in lengths]
