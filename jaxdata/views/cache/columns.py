"""How a cache holds a column: all values end to end, and each row's shape where those differ."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from jaxdata.core.batches import TEXT_OR_OBJECT_KINDS, Uneven, objects, owned, take_rows
from jaxdata.errors import DataError
from jaxdata.indices import Array, Indices, runs_at, starts_of
from jaxdata.runtime.buffers import empty


@dataclass(frozen=True)
class ColumnType:
    """What a column holds.

    Attributes:
        kind: "array", "bytes" or "text". Text is stored as UTF-8.
        dtype: The name of the values' dtype.
        rank: How many axes a row has.
        shape: The shape of every row, or `None` for a ragged column.
    """

    kind: str
    dtype: str
    rank: int
    shape: list[int] | None

    def nbytes(self, rows: int, shapes: Indices) -> int:
        """The size of such a column. Raises on a layout that no `ColumnWriter` makes."""
        dtype = np.dtype(self.dtype)
        is_array = self.kind == "array" and dtype.name == self.dtype and dtype.itemsize
        is_string = self.kind in ("bytes", "text") and self == ColumnType(
            self.kind, "uint8", 1, None
        )
        if not (is_array or is_string) or dtype.kind in TEXT_OR_OBJECT_KINDS:
            raise ValueError(f"No column is like {self}.")
        if self.shape is not None:
            return rows * np.broadcast_to(np.zeros((), dtype), (*self.shape,)).nbytes
        # In floats, where a sum that is too large does not wrap around.
        return int(shapes.prod(axis=1, dtype=float).sum()) * dtype.itemsize


def damaged(file: Path) -> DataError:
    problem = f"This cache file is damaged or missing. Delete {file.parent} to build it again."
    return DataError(problem, file=str(file))


class ColumnWriter:
    """Writes a column's values to a stream, run by run, and keeps the shapes of its rows."""

    def __init__(self, name: str, stream: BinaryIO) -> None:
        self._name = name
        self._stream = stream
        self._found: dict[str, Any] = {}
        self._ragged = False
        self._shapes: list[Indices] = []

    def write(self, column: Array) -> None:
        if column.dtype != object:
            self._write_values("array", column, column.ndim - 1)
            shape = np.array(column.shape[1:], np.int64)
            self._shapes.append(np.broadcast_to(shape, (len(column), len(shape))))
            return
        self._ragged |= not isinstance(column, Uneven)
        shapes = []
        for value in column:
            kind = "text" if isinstance(value, str) else "bytes" if isinstance(value, bytes) else ""
            content = value.encode(errors="surrogatepass") if kind == "text" else value
            row = np.frombuffer(content, np.uint8) if kind else np.asarray(value)
            self._write_values(kind or "array", row, row.ndim)
            shapes.append(row.shape)
        self._shapes.append(np.array(shapes, np.int64))

    def _write_values(self, kind: str, values: Array, rank: int) -> None:
        if values.dtype.kind in TEXT_OR_OBJECT_KINDS or values.dtype.names:
            raise TypeError(
                f"A cache on disk keeps numbers, arrays of numbers, bytes and text, but column "
                f"{self._name!r} holds {values.tolist()!r:.80}. "
                "Leave it out with select, or convert it with map."
            )
        self._expect("kind", kind)
        self._expect("number of axes", rank)
        # An empty list comes as floats, whatever the other rows hold.
        if not values.size:
            self._found.setdefault("dtype if all are empty", values.dtype)
            return
        # A dtype's name does not tell its byte order.
        native = np.ascontiguousarray(values, values.dtype.newbyteorder("="))
        self._expect("dtype", native.dtype)
        self._stream.write(native.reshape(-1).view(np.uint8).data)

    def _expect(self, what: str, value: Any) -> None:
        if self._found.setdefault(what, value) != value:
            raise ValueError(
                f"The {what} of column {self._name!r} is {self._found[what]} in some examples and "
                f"{value} in others. Make it the same in all, as with np.asarray(value, dtype)."
            )

    def finish(self) -> tuple[ColumnType, Indices]:
        """The column's layout, and the shape of each row if it is ragged."""
        found, first = self._found, self._shapes[0][0]
        dtype = found["dtype"] if "dtype" in found else found["dtype if all are empty"]
        described = found["kind"], dtype.name, found["number of axes"]
        if self._ragged or any((shapes != first).any() for shapes in self._shapes):
            return ColumnType(*described, None), np.concatenate(self._shapes)
        return ColumnType(*described, first.tolist()), np.zeros((0, len(first)), np.int64)


class CachedColumn(ABC):
    @abstractmethod
    def read(self, indices: Indices) -> Array: ...

    @abstractmethod
    def contents(self) -> Any:
        """All that it holds, as plain values and arrays."""

    def lengths(self) -> Indices | None:
        """Each row's length along its first axis, if the rows are arrays that have one."""
        return None


def open_column(layout: ColumnType, rows: int, content: Array, shapes: Indices) -> CachedColumn:
    """Reads the bytes that a `ColumnWriter` wrote."""
    if layout.shape is None:
        return RaggedColumn(layout, [content], [shapes])
    return _EvenColumn(np.asarray(content).view(layout.dtype).reshape(rows, *layout.shape))


class _EvenColumn(CachedColumn):
    def __init__(self, rows: Array) -> None:
        self._rows = rows

    def read(self, indices: Indices) -> Array:
        return take_rows(self._rows, indices)

    def contents(self) -> Any:
        return self._rows

    def lengths(self) -> Indices | None:
        return np.full(len(self._rows), self._rows.shape[1]) if self._rows.ndim > 1 else None


class RaggedColumn(CachedColumn):
    """Rows of any shape, in one or several runs of bytes."""

    def __init__(
        self, layout: ColumnType, contents: Sequence[Array], shapes: Sequence[Indices]
    ) -> None:
        self.layout = layout
        self._contents = contents
        self._dtype = np.dtype(layout.dtype)
        self._shapes = np.concatenate(shapes)
        self._starts = starts_of(self._shapes.prod(axis=1) * self._dtype.itemsize)
        self._first_rows = starts_of([len(each) for each in shapes])

    def joined(self, others: Sequence["RaggedColumn"]) -> "RaggedColumn":
        members = [self, *others]
        contents = [content for member in members for content in member._contents]
        shapes = [s for m in members for s in np.split(m._shapes, m._first_rows[1:-1])]
        return RaggedColumn(self.layout, contents, shapes)

    def lengths(self) -> Indices | None:
        return self._shapes[:, 0] if self.layout.kind == "array" and self.layout.rank else None

    def contents(self) -> Any:
        return self.layout.kind, self._dtype, self._shapes, list(self._contents)

    def _places(self, indices: Indices) -> tuple[Indices, Indices]:
        """The run of bytes that holds each row, and where the row starts in it."""
        runs = runs_at(self._first_rows, indices)
        return runs, self._starts[indices] - self._starts[self._first_rows[runs]]

    def read(self, indices: Indices) -> Array:
        runs, starts = self._places(indices)
        stops = starts + self._starts[indices + 1] - self._starts[indices]
        # Memoryviews, since numpy would drop and retake the GIL to copy each row.
        views = [content.data for content in self._contents]
        spans = zip(runs.tolist(), starts.tolist(), stops.tolist(), strict=True)
        pieces = [views[run][start:stop] for run, start, stop in spans]
        if self.layout.kind == "bytes":
            return objects(map(bytes, pieces))
        if self.layout.kind == "text":
            texts: list[str] = []
            try:
                texts.extend(str(piece, "utf-8", "surrogatepass") for piece in pieces)
            except UnicodeDecodeError:
                mapped: Any = self._contents[runs[len(texts)]]
                raise damaged(Path(mapped.filename)) from None
            return objects(texts)
        copies = zip(self._shapes[indices].tolist(), map(bytearray, pieces), strict=True)
        return objects(np.ndarray(shape, self._dtype, copy) for shape, copy in copies)

    def read_flat(self, indices: Indices, skips: Indices, counts: Indices) -> Array:
        """`row[skip : skip + count]` of rows that have one axis, joined."""
        from jaxdata.views.cache.kernels import gather

        runs, starts = self._places(indices)
        addresses = np.array([content.ctypes.data for content in self._contents])[runs] + starts
        flat = empty((int(counts.sum()),), self._dtype)
        gather(addresses + skips * flat.itemsize, counts * flat.itemsize, flat.ctypes.data)
        return flat


class ObjectColumn(CachedColumn):
    """A column of Python objects in memory, which is its own writer."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._values = np.empty(shape, object)
        self._written = 0

    def write(self, column: Array) -> None:
        rows = objects(column) if self._values.ndim == 1 else column
        self._values[self._written :][: len(column)] = rows
        self._written += len(column)

    def read(self, indices: Indices) -> Array:
        return owned(self._values[indices])

    def contents(self) -> Any:
        return self._values
