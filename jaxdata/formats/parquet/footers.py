"""What the footers of Parquet files say of their row groups. Importing this loads pyarrow."""

import contextlib
import functools
import io
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from jaxdata.errors import DataError
from jaxdata.formats.arrow.columns import ArrowColumn, columns_of
from jaxdata.formats.arrow.rows import chosen_columns
from jaxdata.formats.arrow.settings import checked_names
from jaxdata.formats.parquet.tables import unified
from jaxdata.indices import Indices
from jaxdata.storage import manifest
from jaxdata.storage.file import File
from jaxdata.storage.index import Index, Indexer, Summary

# What is noted of each column chunk: where it lies, its size there and inflated, and its count of
# values, in which an empty list is one.
OFFSET, STORED, INFLATED, VALUES = range(4)

_TAIL_BYTES = 64 << 10
# The footer of a local file this small is quicker to read again than its index is to store.
_SMALL_BYTES = 1 << 20


def read_footer(file: File, tail: bytes = b"") -> pq.FileMetaData:
    """pyarrow's description of a file, which must be the one that a manifest took it for.

    Args:
        tail: The end of the file, if that has been read.
    """
    manifest.confirm([file])
    footer, rows = _parsed(file, tail) if tail else _footer(file)
    # A long schema can fill the end that a sample sees.
    if file.claim and rows != file.claim.summary["rows"].tolist():
        raise manifest.outdated(file)
    return footer


@functools.lru_cache(maxsize=64)
def _footer(file: File) -> tuple[pq.FileMetaData, list[int]]:
    return _parsed(file, file.read(max(file.size - _TAIL_BYTES, 0)))


def _parsed(file: File, tail: bytes) -> tuple[pq.FileMetaData, list[int]]:
    size = int.from_bytes(tail[-8:-4], "little") + 8
    if tail[-4:] != b"PAR1" or size > file.size:
        raise DataError(
            "This is no whole Parquet file: it does not end in a footer and PAR1. It may be "
            f"truncated or encrypted, or something else. It starts with {file.read(0, 24)!r}.",
            file=file.path,
        )
    if size > len(tail):
        tail = file.read(file.size - size)
    try:
        footer = pq.read_metadata(pa.BufferReader(tail))
        return footer, [footer.row_group(n).num_rows for n in range(footer.num_row_groups)]
    except (pa.ArrowException, OSError, ValueError) as error:
        raise _damaged(file, error) from error


def _damaged(file: File, cause: Exception | str) -> DataError:
    return DataError(f"The Parquet footer is damaged: {cause}", file=file.path)


class _WouldRead(Exception):
    pass


class _Unread(io.BytesIO):
    """Stands in for a file of some size, of which nothing is to be read."""

    def __init__(self, size: int) -> None:
        self.size = size

    def tell(self) -> int:
        return self.size

    def read(self, size: int | None = -1) -> bytes:
        raise _WouldRead


def _check_chunks(file: File, footer: pq.FileMetaData) -> None:
    """Asking the footer for a damaged chunk aborts the process. A reader raises an error."""
    reader = pq.ParquetFile(_Unread(file.size), metadata=footer, buffer_size=1, pre_buffer=False)
    for number in range(footer.num_row_groups):
        with contextlib.suppress(_WouldRead):
            next(reader.iter_batches(1, [number], use_threads=False), None)


def _scan(file: File) -> Index:
    footer = read_footer(file)
    try:
        _check_chunks(file, footer)
        groups = [footer.row_group(number) for number in range(footer.num_row_groups)]
        leaves = range(footer.num_columns)
        notes = [[_note(group.column(leaf)) for leaf in leaves] for group in groups]
        chunks = np.array(notes, np.int64).reshape(len(groups), len(leaves), 4)
        schema = footer.schema.to_arrow_schema().serialize()
    except (pa.ArrowException, OSError, ValueError, IndexError, OverflowError) as error:
        raise _damaged(file, error) from error
    rows = np.array([group.num_rows for group in groups], np.int64)
    ends = chunks[..., OFFSET] + chunks[..., STORED]
    # Some writers leave the total at 0. Then a column must vouch for each group's count.
    values = chunks[..., VALUES].T
    is_vouched = rows.sum() == footer.num_rows or (rows == values).any(axis=0).all()
    counts_agree = is_vouched and (rows <= values).all()
    if not counts_agree or (rows < 0).any() or (chunks < 0).any() or (ends > file.size).any():
        raise _damaged(file, "its counts and sizes do not add up.")
    index = {"rows": rows, "chunks": chunks, "schema": np.frombuffer(schema, np.uint8)}
    return index | {"footer": footer.serialized_size + len(b"sizePAR1")}


def _note(chunk: pq.ColumnChunkMetaData) -> tuple[int, ...]:
    # Its statistics are left alone: pyarrow aborts the process if they are damaged.
    offset = min(chunk.dictionary_page_offset or chunk.data_page_offset, chunk.data_page_offset)
    return offset, chunk.total_compressed_size, chunk.total_uncompressed_size, chunk.num_values


def _is_sound_summary(file: File, summary: Summary) -> bool:
    rows, chunks = summary["rows"], summary["chunks"]
    leaves = _count_leaves(summary["schema"].tobytes())
    return bool(
        rows.dtype == chunks.dtype == np.int64
        and rows.ndim == 1
        and chunks.ndim == 3
        and chunks.shape[::2] == (len(rows), 4)
        and chunks.shape[1] >= leaves
        and min(counts := rows.tolist(), default=0) >= 0
        and sum(counts) == summary["count"]
        and chunks.min(initial=0) >= 0
        and operator.index(summary.get("footer", 0)) >= 0
        and (chunks[..., OFFSET] <= file.size - chunks[..., STORED]).all()
    )


@functools.lru_cache(maxsize=64)
def _count_leaves(serialized: bytes) -> int:
    try:
        leaves = _leaves(pa.ipc.read_schema(pa.py_buffer(serialized))).values()
    except (pa.ArrowException, OSError) as error:
        raise ValueError("no schema") from error
    return sum(1 + (column.kind == "file") for column, _ in leaves)


INDEXER = Indexer(
    "parquet-1",
    _scan,
    summarize=lambda index: index | {"count": int(index["rows"].sum())},
    is_sound_summary=_is_sound_summary,
    has_sidecars=False,
    is_quick=lambda file: not file.distant and file.size < _SMALL_BYTES,
)


@dataclass(frozen=True, eq=False)
class RowGroups:
    """The row groups that have rows, of all files, and their chunks of the chosen columns.

    Attributes:
        file_numbers: The file that each group is in.
        numbers: Each group's number in its file.
        rows: Each group's row count.
        chunks: By group and column, the notes on its chunk. One that a file lacks has no bytes.
        footer_sizes: For each file, how much of its end is likely to hold the footer.
        schema: The chosen columns, with types that hold the values of every file.
        differing: The columns that have another type in some file.
        partitions: For each column that comes from the names of folders, every file's value.
    """

    files: Sequence[File]
    file_numbers: Indices
    numbers: Indices
    rows: Indices
    chunks: Indices
    footer_sizes: Sequence[int]
    schema: Any
    differing: set[str]
    partitions: dict[str, Any]

    @classmethod
    def of(
        cls, files: Sequence[File], partitions: dict[str, Any], names: Sequence[str] | None
    ) -> Self:
        indexes = INDEXER.summaries(files)
        # A file without rows often has no types to speak of.
        pairs = list(zip(files, indexes, strict=True))
        pairs = [(file, index) for file, index in pairs if index["rows"].any()] or pairs[:1]
        firsts = {index["schema"].tobytes(): file for file, index in reversed(pairs)}
        schemas = {
            key: pa.ipc.read_schema(pa.py_buffer(key))
            for key in dict.fromkeys(index["schema"].tobytes() for _, index in pairs)
        }
        stored = {name for schema in schemas.values() for name in schema.names}
        partitions = {key: values for key, values in partitions.items() if key not in stored}
        folders = pa.schema({key: values.type for key, values in partitions.items()})
        names = _checked_names(names, list(schemas.values()), folders.names)
        sources = [(firsts[key], schema) for key, schema in schemas.items()]
        schema, differing = unified([*sources, (files[0], folders)], names)

        columns = chosen_columns(schema, names)
        leaves = {key: _leaves(schema) for key, schema in schemas.items()}
        chunks = [_chosen(index, leaves[index["schema"].tobytes()], columns) for _, index in pairs]
        numbers = [np.flatnonzero(index["rows"]) for index in indexes]
        rows = np.concatenate([index["rows"] for index in indexes])
        return cls(
            files,
            np.arange(len(files)).repeat([len(each) for each in numbers]),
            np.concatenate(numbers),
            rows[rows > 0],
            np.concatenate(chunks),
            [index.get("footer", _TAIL_BYTES) for index in indexes],
            schema,
            differing,
            partitions,
        )

    def file_of(self, group: int) -> File:
        return self.files[self.file_numbers.item(group)]

    def completed(self, batch: Any, group: int, names: list[str]) -> Any:
        """Rows of a group with these columns, whichever of them its file has, in whatever type."""
        if len(names) == batch.num_columns and self.differing.isdisjoint(names):
            return batch
        columns = dict(zip(batch.schema.names, batch.columns, strict=True))
        for name in names:
            kind = self.schema.field(name).type
            if name in self.partitions:
                value = self.partitions[name][self.file_numbers.item(group)]
                columns[name] = pa.repeat(value, len(batch))
            elif name not in columns:
                columns[name] = pa.nulls(len(batch), kind)
            elif name in self.differing:
                # A number that the wider type cannot hold is found when its row is converted.
                with contextlib.suppress(pa.ArrowInvalid):
                    columns[name] = columns[name].cast(kind)
        return pa.record_batch(columns)


def _checked_names(names: Sequence[str] | None, schemas: list[Any], keys: list[str]) -> list[str]:
    present = list(dict.fromkeys([*(name for each in schemas for name in each.names), *keys]))
    if names is None:  # pyarrow goes by the first file too. pandas adds the index.
        names = [n for n in [*schemas[0].names, *keys] if not n.startswith("__index_level_")]
    return checked_names(names, present, lambda n: any(s.names.count(n) > 1 for s in schemas))


def _chosen(
    index: Index,
    leaves: dict[tuple[str, ...], tuple[ArrowColumn, int]],
    columns: Sequence[ArrowColumn],
) -> Indices:
    rows = index["rows"]
    every = index["chunks"][rows > 0]
    chosen = np.zeros((len(every), len(columns), 4), np.int64)
    chosen[..., VALUES] = rows[rows > 0, None]
    places = [place for place, column in enumerate(columns) if column.path in leaves]
    found = [leaves[columns[place].path] for place in places]
    chosen[:, places] = every[:, [number for _, number in found]]
    for place, (column, number) in zip(places, found, strict=True):
        if column.kind == "file":  # its bytes and its path lie side by side
            chosen[:, place, [STORED, INFLATED]] += every[:, number + 1, [STORED, INFLATED]]
    return chosen


def _leaves(schema: pa.Schema) -> dict[tuple[str, ...], tuple[ArrowColumn, int]]:
    """Each column by its path, with the number of its first Parquet leaf."""
    leaves, number = {}, 0
    for field in schema:
        for column in columns_of(field):
            leaves[column.path] = column, number
            number += 2 if column.kind == "file" else 1
    return leaves
