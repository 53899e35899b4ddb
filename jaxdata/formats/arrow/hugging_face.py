"""A Hugging Face `Dataset`, read through its Arrow table. Importing this loads pyarrow."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from jaxdata.core.batches import Batch, objects, owned
from jaxdata.core.blame import BadRow
from jaxdata.core.blocks import Blocks
from jaxdata.core.request import Request
from jaxdata.core.row_cache import RowCache
from jaxdata.core.selection import is_selected
from jaxdata.core.source import Source
from jaxdata.formats.arrow.columns import OBJECT_BYTES, ArrowColumn, columns_of
from jaxdata.formats.arrow.rows import ArrowRows, chosen_columns, piece_rows
from jaxdata.formats.content_sample import digest_of_values, sampled_indices
from jaxdata.indices import Array, Indices, runs_at, starts_of
from jaxdata.runtime import budget
from jaxdata.runtime.lazy import cached_property
from jaxdata.storage.file import LocalFile
from jaxdata.views.subset import Subset

if TYPE_CHECKING:
    from jaxdata.formats.arrow.spans import TableText

_PIECES_PER_LOAD = 16
_LEAST_CHUNK_ROWS = 64


def source_for(dataset: Any) -> Source:
    """The rows of a dataset, with the columns that its format shows."""
    shown = dataset.format
    names = dataset.column_names if shown["output_all_columns"] else shown["columns"]
    schema = dataset.features.arrow_schema
    columns = [_with_shape(column, dataset.data) for column in chosen_columns(schema, names)]
    decoded = dict(_decoded_features(dataset.features, ()))
    files = _Files(dataset.data)
    table = _Table(dataset.data, dataset._fingerprint, schema, columns, files, decoded)
    # shuffle, select and filter leave the table whole, and list their rows here.
    chosen = dataset._indices
    return table if chosen is None else Subset(table, chosen.column(0).to_numpy().astype(np.int64))


def _decoded_features(feature: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    """The features that Hugging Face decodes as it reads, each with its column's path."""
    if isinstance(feature, Mapping):
        for name, member in feature.items():
            yield from _decoded_features(member, (*path, name))
    elif isinstance(feature, list) or hasattr(feature, "feature"):
        yield from _decoded_features(getattr(feature, "feature", None) or feature[0], path)
    elif getattr(feature, "decode", False):
        yield path, feature


def _check_no_cast(column: ArrowColumn, feature: Any) -> None:
    """A file comes as it is stored, so a setting for its decoding would be lost."""
    casts = [
        f"{each.name}={value!r}"
        for each in fields(feature)
        if each.name != "id" and (value := getattr(feature, each.name)) != each.default
    ]
    if casts:
        kind = type(feature).__name__
        decoder = " Or decode it with jd.decode_audio, before any map." if kind == "Audio" else ""
        raise ValueError(
            f"Column {column.name!r} is {kind}({', '.join(casts)}), which Hugging Face applies as "
            "it decodes, but jaxdata gives the stored bytes. To take those and convert them "
            f"yourself, cast the column to datasets.{kind}(decode=False) with cast_column. Or "
            f"leave it out with select.{decoder}"
        )


def _with_shape(column: ArrowColumn, data: Any) -> ArrowColumn:
    """Lists of numbers that are equally long in every row make an array."""
    if column.shape is not None or column.dtype == object:
        return column
    chunks = filter(len, data.column(column.path[0]).chunks)
    shapes = map(column.common_shape, chunks)
    first = next(shapes, None)
    return replace(column, shape=first) if first and all(s == first for s in shapes) else column


class _Files:
    """The files that a table has mapped. Reading one that has shrunk would kill the process."""

    def __init__(self, data: Any) -> None:
        parts = getattr(data, "blocks", [[data]])  # by rows, and then by columns
        self.starts = starts_of([tables[0].num_rows for tables in parts])
        paths = [[table.path for table in tables if hasattr(table, "path")] for tables in parts]
        self.files = [
            [LocalFile.held(p, False) for p in each if Path(p).exists()] for each in paths
        ]

    def check(self, indices: Indices, *, between: bool = False) -> None:
        """Checks the files of these rows, or of all rows `between` the first and the last."""
        parts = runs_at(self.starts, indices).tolist()
        for part in range(parts[0], parts[-1] + 1) if between else set(parts):
            for file in self.files[part]:
                file.check(is_open=True)


class _Table(ArrowRows):
    """Holds Hugging Face's own table, which pickles as the names of its files."""

    keeps_paths = True
    null_advice = "Fill or drop such rows with the Hugging Face dataset's own map or filter."

    def __init__(
        self,
        data: Any,
        version: str,
        schema: Any,
        columns: Sequence[ArrowColumn],
        files: _Files,
        decoded: Mapping[tuple[str, ...], Any],
    ) -> None:
        super().__init__(schema, columns)
        self.data, self.version = data, version
        self._files, self._decoded = files, decoded
        self.files = [file for part in files.files for file in part]
        self.size = data.num_rows
        nbytes = data.table.select(self.names).nbytes
        nbytes += (
            self.size * OBJECT_BYTES * sum(c.dtype == object or c.shape is None for c in columns)
        )
        starts = np.arange(0, self.size, piece_rows(len(columns), self.size, nbytes))
        runs = np.arange(len(starts)) // _PIECES_PER_LOAD
        self.cache = RowCache(np.append(starts, self.size), runs, nbytes)

    @cached_property
    def _texts(self) -> dict[int, "TableText"]:
        """By their places, the columns of text that are read in place, if the rows do not fit."""
        if self.cache.nbytes <= budget.limit():
            return {}
        from jaxdata.formats.arrow.spans import TableText

        return {
            place: TableText(self.data, column.name)
            for place, column in enumerate(self.columns)
            if column.is_plain_text
            if (field := self.data.column(column.name)).type in (pa.string(), pa.large_string())
            if not field.null_count
        }

    @cached_property
    def _others(self) -> "_Table | None":
        columns = [column for n, column in enumerate(self.columns) if n not in self._texts]
        if not columns:
            return None
        others = _Table(self.data, self.version, self.schema, columns, self._files, self._decoded)
        others._problems = self._problems
        return others

    def converted(self, request: Request) -> list[Array]:
        if not self._texts:
            return self._through_arrow(request)
        self._files.check(request.indices)
        with request.report.stage("decode"):
            texts = {place: each.take(request.indices) for place, each in self._texts.items()}
        good = np.zeros(len(request), np.int64)
        arrays = self._others._through_arrow(request) if self._others else [good]
        for place, column in texts.items():
            if column is None:  # Arrow tells which row is bad.
                return self._through_arrow(request)
            arrays.insert(place, column)
        return arrays

    def _through_arrow(self, request: Request) -> list[Array]:
        def load(first: int, stop: int) -> Iterator[tuple[int, list[Array]]]:
            start, end = self.cache.starts[[first, stop]].tolist()
            self._files.check(np.array([start, end - 1]), between=True)
            yield first, self._from_table(self.data.fast_slice(start, end - start), request)

        indices = request.indices
        if self.cache.pays(request):
            return self.cache.take(request, load)
        # A mapped table can be read anywhere, at the cost of a slice for each row.
        self._files.check(indices)
        if np.all(np.diff(indices) == 1):
            rows = self.data.fast_slice(int(indices[0]), len(indices))
        else:
            rows = self.data.fast_gather(indices)
        return [c if c.dtype == object else owned(c) for c in self._from_table(rows, request)]

    def _from_table(self, table: Any, request: Request) -> list[Array]:
        with request.report.stage("decode"):
            table = table.select(self.names)
            batches = list(filter(len, table.to_batches()))
            # Joining chunks copies their text, which pays only where they are short.
            if len(batches) * _LEAST_CHUNK_ROWS > len(table):
                batches = table.combine_chunks().to_batches()
            columns = zip(*map(self.convert, batches), strict=True)
            return [parts[0] if len(parts) == 1 else np.concatenate(parts) for parts in columns]

    def read(self, request: Request) -> Batch:
        batch = super().read(request)
        for column in self.columns:
            feature = self._decoded.get(column.path)
            if feature is not None:
                _check_no_cast(column, feature)
            if column.kind == "file" or type(feature).__name__ == "Json":
                node = batch
                for name in column.path[:-1]:
                    node = node[name]
                rows = enumerate(node[column.path[-1]])
                node[column.path[-1]] = objects(_opened(value, n, column) for n, value in rows)
        return batch

    @cached_property
    def blocks(self) -> Blocks:
        return self.cache.blocks(self.cache.nbytes)

    def select_columns(self, columns: Sequence[str]) -> Source:
        chosen = [column for column in self.columns if is_selected(column.path, columns)]
        return _Table(self.data, self.version, self.schema, chosen, self._files, self._decoded)

    def leaving_sound_to_us(self, column: str) -> Source:
        """The same rows for `decode_audio`, which does what the column's `Audio` asks for."""
        twin = self.copied()
        twin._decoded = {
            path: feature
            for path, feature in self._decoded.items()
            if ("/".join(path), type(feature).__name__) != (column, "Audio")
        }
        return twin

    def key(self) -> tuple[Any, ...]:
        return "hugging_face-1", self.version, [column.settings() for column in self.columns]

    def content_sample(self) -> str | None:
        """Of all the table's columns, so that `select` changes nothing."""
        if not self.size:
            return None
        self._files.check(indices := sampled_indices(self.size))
        rows, values = self.data.fast_gather(indices), []
        for column in (column for field in self.schema for column in columns_of(field)):
            with suppress(BadRow, pa.ArrowException, OverflowError, ValueError):
                found = column.convert(rows[column.path[0]].combine_chunks(), paths=True).values
                # save_to_disk puts the content of files in place of their paths.
                values.append(_opened(found, 0, column) if column.kind == "file" else found)
        return digest_of_values(values)

    def describe(self) -> str:
        return "from_source(Hugging Face Dataset)"


def _opened(value: Any, row: int, column: ArrowColumn) -> Any:
    """A column's value, with each file's content in place of its path, or with its JSON parsed."""
    if isinstance(value, np.ndarray):
        return objects(_opened(item, row, column) for item in value)
    if not isinstance(value, str):
        return value
    try:
        return Path(value).read_bytes() if column.kind == "file" else json.loads(value)
    except OSError as error:
        raise BadRow(row, f"Its file cannot be read: {error}", column.name) from error
    except (ValueError, RecursionError) as error:
        raise BadRow(row, f"It cannot be parsed: {error}", column.name) from error
