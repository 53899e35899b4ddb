"""What the footers of Parquet files say of their row groups. Importing this loads pyarrow."""

import contextlib
import functools
import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from jaxdata.errors import DataError
from jaxdata.formats.arrow.columns import ArrowColumn, columns_of
from jaxdata.formats.arrow.rows import class_names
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


def read_footer(file: File) -> pq.FileMetaData:
    """pyarrow's description of a file, which must be the one that a manifest took it for."""
    manifest.confirm([file])
    footer, rows = _footer(file)
    # A long schema can fill the end that a sample sees.
    if file.claim and rows != file.claim.summary["rows"].tolist():
        raise manifest.outdated(file)
    return footer


@functools.lru_cache(maxsize=64)
def _footer(file: File) -> tuple[pq.FileMetaData, list[int]]:
    tail = file.read(max(file.size - _TAIL_BYTES, 0))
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
    counts_agree = rows.sum() == footer.num_rows and (rows <= chunks[..., VALUES].T).all()
    if not counts_agree or (rows < 0).any() or (chunks < 0).any() or (ends > file.size).any():
        raise _damaged(file, "its counts and sizes do not add up.")
    return {"rows": rows, "chunks": chunks, "schema": np.frombuffer(schema, np.uint8)}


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
    is_quick=lambda file: not file.remote and file.size < _SMALL_BYTES,
)


@dataclass(frozen=True, eq=False)
class RowGroups:
    """The row groups that have rows, of all files, and their chunks of the chosen columns.

    Attributes:
        file_numbers: The file that each group is in.
        numbers: Each group's number in its file.
        rows: Each group's row count.
        chunks: By group and column, the notes on its chunk.
    """

    files: Sequence[File]
    file_numbers: Indices
    numbers: Indices
    rows: Indices
    chunks: Indices

    @classmethod
    def of(
        cls, files: Sequence[File], indexes: Sequence[Index], columns: Sequence[ArrowColumn]
    ) -> Self:
        @functools.cache
        def described(serialized: bytes) -> tuple[Any, dict[str, tuple[str, ...]]]:
            schema = pa.ipc.read_schema(pa.py_buffer(serialized))
            return _leaves(schema), class_names(schema)

        chunks = [np.zeros((0, len(columns), 4), np.int64)]
        first_classes: dict[str, tuple[str, ...]] = {}
        for file, index in zip(files, indexes, strict=True):
            if not index["rows"].any():
                continue
            leaves, classes = described(index["schema"].tobytes())
            first_classes = classes | first_classes
            for column in columns:
                problem = _difference(leaves.get(column.path, [None])[0], column)
                if column.name in classes and classes[column.name] != first_classes[column.name]:
                    problem = "Its class names are not those"
                if problem:
                    raise DataError(
                        f"{problem} in the files before. "
                        "Leave it out with columns=, or read these files apart.",
                        file=file.path,
                        column=column.name,
                    )
            chunks.append(_chosen(index, [leaves[column.path] for column in columns]))
        numbers = [np.flatnonzero(index["rows"]) for index in indexes]
        rows = np.concatenate([index["rows"] for index in indexes])
        file_numbers = np.arange(len(files)).repeat([len(each) for each in numbers])
        return cls(
            files, file_numbers, np.concatenate(numbers), rows[rows > 0], np.concatenate(chunks)
        )


def _difference(found: ArrowColumn | None, first: ArrowColumn) -> str | None:
    kind = found.describe() if found else "missing"
    if kind != first.describe():
        return f"It is {kind} here, and {first.describe()}"
    if found and found.shape and first.shape and found.shape != first.shape:
        return f"Its shape is {found.shape} here, and {first.shape}"
    return None


def _chosen(index: Index, leaves: Sequence[tuple[ArrowColumn, int]]) -> Indices:
    every = index["chunks"][index["rows"] > 0]
    chosen: Indices = every[:, [number for _, number in leaves]]
    for place, (column, number) in enumerate(leaves):
        if column.kind == "file":  # its bytes and its path lie side by side
            chosen[:, place, [STORED, INFLATED]] += every[:, number + 1, [STORED, INFLATED]]
    return chosen


def read_indexes(files: Sequence[File]) -> tuple[Any, list[Index]]:
    """The Arrow schema of the first file that has rows, and the index of each file."""
    indexes = INDEXER.summaries(files)
    first = next((index for index in indexes if index["rows"].any()), indexes[0])
    return pa.ipc.read_schema(pa.py_buffer(first["schema"].tobytes())), indexes


def _leaves(schema: pa.Schema) -> dict[tuple[str, ...], tuple[ArrowColumn, int]]:
    """Each column by its path, with the number of its first Parquet leaf."""
    leaves, number = {}, 0
    for field in schema:
        for column in columns_of(field):
            leaves[column.path] = column, number
            number += 2 if column.kind == "file" else 1
    return leaves
