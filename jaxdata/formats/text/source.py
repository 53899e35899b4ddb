"""The rows of JSON Lines, CSV and text files. Importing this loads pyarrow."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from jaxdata.core.batches import Batch, objects
from jaxdata.core.blame import BadRow
from jaxdata.core.blocks import RANDOM_ACCESS_BYTES, Blocks
from jaxdata.core.request import Request
from jaxdata.core.row_cache import Owner, RowCache
from jaxdata.core.selection import is_selected
from jaxdata.core.source import Source
from jaxdata.errors import DataError
from jaxdata.formats.arrow.columns import OBJECT_BYTES, ArrowColumn, Converted
from jaxdata.formats.arrow.rows import ArrowRows, chosen_columns
from jaxdata.formats.arrow.settings import NULL_ADVICE, checked_names, filled, shaped
from jaxdata.formats.sharded import OBJECT_ROW, ShardedFiles
from jaxdata.formats.text import kinds
from jaxdata.formats.text.pieces import PieceReader
from jaxdata.formats.text.scan import PIECE_BYTES, Stream, indexer_of
from jaxdata.formats.text.syntax import Syntax, as_utf8, attempt
from jaxdata.indices import Array, starts_of
from jaxdata.runtime import budget
from jaxdata.runtime.lazy import cached_property
from jaxdata.storage.file import File
from jaxdata.storage.index import MISPLACED, Index
from jaxdata.storage.inflate import BrokenStream
from jaxdata.storage.manifest import confirm

_SUBSTITUTE = ' To use the other rows, pass on_error="substitute".'

_log = logging.getLogger("jaxdata")


def open_rows(
    syntax: Syntax,
    files: Sequence[File],
    lenient: bool,
    names: Sequence[str] | None = None,
    fill: Any = None,
    shapes: Mapping[str, Sequence[int] | None] | None = None,
) -> ShardedFiles:
    indexes = indexer_of(syntax).summaries(files)
    for error in filter(None, map(partial(_first_error, lenient), files, indexes)):
        if not lenient:
            error.problem += _SUBSTITUTE
            raise error
        _log.warning("Nothing can be read past a break. %s", error)
    found = kinds.merged([syntax.columns, *(index["kinds"] for index in indexes)])
    if not found:
        errors = filter(None, map(partial(_first_error, False), files, indexes))
        raise next(errors, DataError("It is empty, so it has no columns.", file=files[0].path))
    if names is None:
        names = [name for name in found if not syntax.is_filler(name, found[name])]
    names = checked_names(names, list(found))
    listed = zip(files, indexes, strict=True)
    syntax.check_columns(names, {file: index["header"] for file, index in listed if index["count"]})
    schema = pa.schema({name: syntax.type_of(name, found[name]) for name in names})
    even = kinds.shared_shapes(each["shapes"] for each in indexes if each["shapes"] is not None)
    columns = shaped(
        filled(chosen_columns(schema, names), fill),
        shapes or {},
        lambda place, column: tuple(even[column.name]) if column.name in even else None,
    )
    # From all columns, so that choosing others leaves the order as it is.
    row_bytes = sum(
        8 if isinstance(k, str) and k != "text" else OBJECT_BYTES for k in found.values()
    )
    return _Rows(syntax, files, indexes, schema, columns, row_bytes)


def _first_error(lenient: bool, file: File, index: Index) -> DataError | None:
    """A file's first bad row, or else its break. With `lenient`, only the latter."""
    if index["bad"] and not lenient:
        record, line, problem = index["bad"]
        return DataError(f"Line {line:,}: {problem}", file=file.path, record=record)
    if index["problem"]:
        return DataError(index["problem"], file=file.path, record=index["count"])
    return None


class _Rows(ArrowRows, ShardedFiles):
    """Parses a piece at a time, and the cache keeps its rows.

    What follows a break in a file cannot be counted, so it is one bad row, in a piece of its own.

    Where the cache cannot keep all rows, it keeps spans of Arrow's text, and a `str` is made when
    its row is taken. One made earlier would have left the processor's cache by then.
    """

    null_advice = NULL_ADVICE

    def __init__(
        self,
        syntax: Syntax,
        files: Sequence[File],
        indexes: Sequence[Index],
        schema: pa.Schema,
        columns: Sequence[ArrowColumn],
        row_bytes: int,
    ) -> None:
        ArrowRows.__init__(self, schema, columns)
        self.syntax, self.indexes, self.row_bytes = syntax, indexes, row_bytes
        self.format_name = syntax.name  # type: ignore[misc]
        self._read_schema = pa.schema(map(schema.field, self.names))
        rows = [np.diff(index["rows"]).tolist() + [1] * bool(index["problem"]) for index in indexes]
        ShardedFiles.__init__(self, files, [*map(sum, rows)])
        self._text_bytes = sum(index["size"] for index in indexes)
        self._nbytes = self._text_bytes + self.size * row_bytes

        self._firsts = starts_of([*map(len, rows)])
        self._numbers = np.arange(len(files)).repeat(np.diff(self._firsts))
        self._is_compressed = np.array([bool(index["compression"]) for index in indexes])
        # Small data is read at random, so a compressed file is parsed in one go, by one thread.
        self._is_run = self._is_compressed[self._numbers] & (self._nbytes <= RANDOM_ACCESS_BYTES)
        runs = np.where(self._is_run, self._firsts[self._numbers], np.arange(len(self._numbers)))
        counts = [count for each in rows for count in each]
        self.cache = RowCache(starts_of(counts), runs, self._nbytes)
        texts = (n for n, c in enumerate(columns) if c.is_plain_text)
        self._spanned = {columns[n].path: n for n in texts if self._nbytes > budget.limit()}
        self._pieces = PieceReader(files, indexes, self.cache)
        self.lookahead = self._pieces.ranges.lookahead(self.size)

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker derives the tables by itself, which are several times their summaries' size."""
        settings = self.schema, self.columns, self.row_bytes
        return _Rows, (self.syntax, self.files, self.indexes, *settings)

    def converted(self, request: Request) -> list[Array]:
        request.report.bytes_used += len(request) * self._text_bytes // max(self.size, 1)
        arrays = self.cache.take(request, partial(self._load, request))
        count = len(self.columns)
        codes, lines = arrays[count : count + 2]
        for row in np.flatnonzero(codes):
            problem, column = self._problems[codes[row]]
            raise BadRow(row, f"Line {lines[row]:,}: {problem}" if lines[row] else problem, column)
        for place in self._spanned.values():
            with request.report.stage("decode"):
                arrays[place] = _texts_at(arrays[place], self.columns[place])
        return arrays[: count + 1]

    def unreadable(self, rows: int, problem: str, column: str | None = None) -> list[Array]:
        arrays = super().unreadable(rows, problem, column)
        for place in self._spanned.values():
            arrays[place] = np.zeros((rows, 2), np.int64)
        return arrays

    def _column(self, owner: Owner, column: ArrowColumn, field: pa.Array, paths: bool) -> Converted:
        if column.path not in self._spanned:
            return column.convert(field, paths)
        from jaxdata.formats.arrow.spans import spans_of

        spans, memory = spans_of(field)
        owner.append(memory)
        return Converted(spans, None, [])

    def _load(self, request: Request, first: int, stop: int) -> Iterator[tuple[int, list[Array]]]:
        confirm([self.files[self._numbers[first]]])
        pieces = np.arange(first, stop)
        if self._is_run[first] and self.cache.keeps_all(request):
            pieces = self.cache.missing(np.arange(self._firsts[self._numbers[first]], stop))
        if self.lookahead:
            self._pieces.prefetch(pieces)
        for piece in pieces.tolist():
            arrays = self._parsed(piece, request, owner := Owner())
            yield piece, [*arrays, owner.column(len(arrays[0]))] if self._spanned else arrays

    def _parsed(self, piece: int, request: Request, owner: Owner) -> list[Array]:
        """A piece's rows as `convert` gives them, and their line numbers if any is bad."""
        number = self._numbers[piece]
        index, at, syntax = self.indexes[number], piece - self._firsts[number], self.syntax
        if at == len(index["flawed"]):
            return [*self.unreadable(1, index["problem"]), np.zeros(1, np.int64)]
        data, header = self._pieces.read(piece, request.report), index["header"]
        count = int(index["rows"][at + 1] - index["rows"][at])
        work = partial(syntax.parse, header=header, schema=self._read_schema)
        convert = partial(self.convert, how=partial(self._column, owner))
        with request.report.stage("decode"):
            batch = "" if index["flawed"][at] else attempt(work, data, count)
            arrays = None if isinstance(batch, str) else convert(batch)
            if arrays and not arrays[-1].any():
                return [*arrays, np.zeros(count, np.int64)]
            rows = syntax.split(data, header, final=True)
            if len(rows) != count:
                raise DataError(MISPLACED, file=self.files[number].path)
            if not arrays:
                parts = (
                    self.unreadable(1, part) if isinstance(part, str) else convert(part)
                    for part in syntax.around_bad_rows(work, data, rows, header)
                )
                arrays = [*map(np.concatenate, zip(*parts, strict=True))]
            breaks = np.flatnonzero(np.frombuffer(data, np.uint8) == ord("\n"))
            return [*arrays, index["lines"][at] + breaks.searchsorted(rows[:, 0])]

    def prefetch(self, request: Request) -> None:
        if self.lookahead:
            self._pieces.prefetch(self.cache.missing(self.cache.pieces_of(request.indices)))

    @cached_property
    def blocks(self) -> Blocks:
        # A compressed file can only be read from its start, so it stays one block.
        plain = self.cache.starts[:-1][~self._is_compressed[self._numbers]]
        starts = np.union1d(plain, self.file_starts)
        return Blocks(starts, self.file_starts, self._nbytes, bool(self._is_compressed.any()))

    def key(self) -> tuple[Any, ...]:
        columns = [column.settings() for column in self.columns]
        return f"{self.syntax.name}-1", self.syntax.key(), columns

    def select_columns(self, columns: Sequence[str]) -> Source:
        chosen = [column for column in self.columns if is_selected(column.path, columns)]
        return _Rows(self.syntax, self.files, self.indexes, self.schema, chosen, self.row_bytes)


def _texts_at(spans: Array, column: ArrowColumn) -> Array:
    from jaxdata.formats.arrow.spans import texts_at

    if (texts := texts_at(spans, column.fill)) is None:
        raise MemoryError  # The parsers have checked the encoding.
    return texts


class WholeFiles(ShardedFiles):
    """The text of each file, as one row."""

    format_name = "text"

    def __init__(self, files: Sequence[File], encoding: str) -> None:
        super().__init__(files, 1)
        self.encoding = encoding
        self.spec = {"text": OBJECT_ROW}

    def key(self) -> tuple[Any, ...]:
        return "text-files-1", self.encoding

    def read(self, request: Request) -> Batch:
        streams = [Stream(self.files[number]) for number in request.indices.tolist()]
        texts = []
        for row, stream in enumerate(streams):
            try:
                while not stream.ended:
                    stream.read_on(PIECE_BYTES)
                stream.skip_byte_order_mark()
                texts.append(as_utf8(stream.data, self.encoding).decode().replace("\r\n", "\n"))
            except ValueError as error:
                if isinstance(error, DataError) and not isinstance(error, BrokenStream):
                    raise
                raise BadRow(row, getattr(error, "problem", str(error))) from None
        return {"text": objects(texts)}
