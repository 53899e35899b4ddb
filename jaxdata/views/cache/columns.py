"""How a cache holds a column: all values end to end, and each row's shape where those differ."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import IO, Any

import jax
import numpy as np

from jaxdata.core.batches import (
    TEXT_OR_OBJECT_KINDS,
    Batch,
    Uneven,
    joined,
    objects,
    owned,
    take_rows,
)
from jaxdata.core.request import Request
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
        stored: The name of a smaller dtype in which the values are stored, if any.
    """

    kind: str
    dtype: str
    rank: int
    shape: list[int] | None
    stored: str | None = None

    @property
    def stored_dtype(self) -> np.dtype[Any]:
        return np.dtype(self.stored or self.dtype)

    def check(self) -> None:
        """Raises on a layout that no `ColumnWriter` makes."""
        dtype = np.dtype(self.dtype)
        is_array = self.kind == "array" and dtype.name == self.dtype and dtype.itemsize
        is_string = self.kind in ("bytes", "text") and self == ColumnType(
            self.kind, "uint8", 1, None
        )
        is_narrowed = (self.dtype, self.stored) == ("int32", "uint16")
        is_known = (is_array or is_string) and (self.stored is None or is_narrowed)
        is_shaped = self.shape is None or all(type(side) is int for side in self.shape)
        if not (is_known and is_shaped) or dtype.kind in TEXT_OR_OBJECT_KINDS:
            raise ValueError(f"No column is like {self}.")


def unified(name: str, layouts: Sequence[ColumnType], counts: Indices) -> ColumnType:
    """The layout of a column whose parts have these layouts, and so many values."""
    filled = [layout for layout, count in zip(layouts, counts, strict=True) if count] or layouts[:1]
    facts = (
        ("kind", "kind", layouts),
        ("number of axes", "rank", layouts),
        ("dtype", "dtype", filled),
    )
    for what, field, among in (*facts, ("stored dtype", "stored_dtype", filled)):
        first, *others = dict.fromkeys(map(attrgetter(field), among))
        if others:
            raise _differs(what, name, first, others[0])
    is_even = all(layout.shape == layouts[0].shape for layout in layouts)
    return replace(filled[0], shape=layouts[0].shape if is_even else None)


def _differs(what: str, name: str, first: Any, other: Any) -> ValueError:
    return ValueError(
        f"The {what} of column {name!r} is {first} in some examples and {other} in others. "
        "Make it the same in all, as with np.asarray(value, dtype)."
    )


def damaged(path: Any) -> DataError:
    folder = str(path).rpartition("/")[0]
    problem = f"This cache file is damaged or missing. Delete {folder} to build it again."
    return DataError(problem, file=str(path))


def write_rows(
    runs: Iterable[tuple[Request, Batch]], structure: Any, writers: Sequence[Any]
) -> tuple[int, Indices]:
    """Hands rows to the writers. Returns their count, and those that stand in for bad records."""
    count, substituted = 0, []
    for request, batch in runs:
        if jax.tree.structure(batch) != structure:
            raise ValueError(
                f"Example {request.indices[0]} is not laid out like example 0. "
                "Give every example the same keys."
            )
        for writer, column in zip(writers, jax.tree.leaves(batch), strict=True):
            writer.write(column)
        substituted += [count + row for row in request.report.substituted]
        count += len(request)
    return count, np.unique(np.array(substituted, np.int64))


def _as_array(value: Any) -> Array:
    try:
        return np.asarray(value)
    except ValueError:  # Its items differ in length, as the frames of a window may.
        return objects(value)


class ColumnWriter:
    """Writes a column's values to a stream, run by run, and keeps the shapes of its rows."""

    def __init__(self, name: str, stream: IO[bytes], stored: str | None = None) -> None:
        self._name, self._stored = name, stored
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
        rows, shapes = column.tolist(), []
        is_flat = set(map(type, rows)) == {np.ndarray} and rows[0].ndim == 1
        if is_flat and len(set(map(attrgetter("dtype", "ndim"), rows))) == 1:
            self._write_values("array", joined(rows), 1)
            self._shapes.append(np.fromiter(map(len, rows), np.int64, len(rows))[:, None])
            return
        for value in rows:
            kind = "text" if isinstance(value, str) else "bytes" if isinstance(value, bytes) else ""
            content = value.encode(errors="surrogatepass") if kind == "text" else value
            row = np.frombuffer(content, np.uint8) if kind else _as_array(value)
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
        native = native.astype(self._stored) if self._stored else native
        self._stream.write(native.reshape(-1).view(np.uint8).data)

    def _expect(self, what: str, value: Any) -> None:
        if self._found.setdefault(what, value) != value:
            raise _differs(what, self._name, self._found[what], value)

    def finish(self) -> tuple[ColumnType, Indices]:
        """The column's layout, and the shape of each row if it is ragged."""
        found, first = self._found, self._shapes[0][0]
        dtype = found["dtype"] if "dtype" in found else found["dtype if all are empty"]
        described = found["kind"], dtype.name, found["number of axes"]
        if self._ragged or any((shapes != first).any() for shapes in self._shapes):
            return ColumnType(*described, None, self._stored), np.concatenate(self._shapes)
        layout = ColumnType(*described, first.tolist(), self._stored)
        return layout, np.zeros((0, len(first)), np.int64)


class CachedColumn(ABC):
    """A column's part of `Source`'s members."""

    layout: ColumnType | None = None

    @abstractmethod
    def read(self, request: Request) -> Array: ...

    @property
    def has_sequences(self) -> bool:
        """Whether its rows are ragged and have one axis, as `read_flat` needs."""
        layout = self.layout
        return bool(layout and (layout.kind, layout.rank, layout.shape) == ("array", 1, None))

    def read_flat(self, request: Request, skips: Indices, counts: Indices) -> Array:
        raise NotImplementedError

    def prefetch(self, request: Request) -> None:  # noqa: B027
        pass

    def contents(self) -> Any:
        """For one in memory: all that it holds, as plain values and arrays."""
        raise NotImplementedError

    def lengths(self, indices: Indices) -> Indices | None:
        return None


def texts_of(contents: Iterable[Any], path_of: Callable[[int], Any]) -> Array:
    """A column of text, from the bytes of rows whose files `path_of` names."""
    texts: list[str] = []
    try:
        texts.extend(str(content, "utf-8", "surrogatepass") for content in contents)
    except UnicodeDecodeError:
        raise damaged(path_of(len(texts))) from None
    return objects(texts)


def open_column(layout: ColumnType, rows: int, content: Array, shapes: Indices) -> CachedColumn:
    """Reads the bytes that a `ColumnWriter` wrote."""
    if layout.shape is None:
        return RaggedColumn(layout, [content], [shapes])
    return _EvenColumn(np.asarray(content).view(layout.dtype).reshape(rows, *layout.shape))


class _EvenColumn(CachedColumn):
    def __init__(self, rows: Array) -> None:
        self._rows = rows

    def read(self, request: Request) -> Array:
        return take_rows(self._rows, request.indices)

    def contents(self) -> Any:
        return self._rows

    def lengths(self, indices: Indices) -> Indices | None:
        return np.full(len(indices), self._rows.shape[1]) if self._rows.ndim > 1 else None


class RaggedColumn(CachedColumn):
    """Rows of any shape, in one or several runs of bytes."""

    layout: ColumnType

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

    def lengths(self, indices: Indices) -> Indices | None:
        has_lengths = self.layout.kind == "array" and self.layout.rank
        return self._shapes[indices, 0] if has_lengths else None

    def contents(self) -> Any:
        return self.layout.kind, self._dtype, self._shapes, list(self._contents)

    def _places(self, indices: Indices) -> tuple[Indices, Indices]:
        """The run of bytes that holds each row, and where the row starts in it."""
        runs = runs_at(self._first_rows, indices)
        return runs, self._starts[indices] - self._starts[self._first_rows[runs]]

    def read(self, request: Request) -> Array:
        runs, starts = self._places(indices := request.indices)
        stops = starts + self._starts[indices + 1] - self._starts[indices]
        # Memoryviews, since numpy would drop and retake the GIL to copy each row.
        views = [content.data for content in self._contents]
        spans = zip(runs.tolist(), starts.tolist(), stops.tolist(), strict=True)
        pieces = [views[run][start:stop] for run, start, stop in spans]
        if self.layout.kind == "bytes":
            return objects(map(bytes, pieces))
        if self.layout.kind == "text":
            return texts_of(pieces, lambda row: self._contents[runs[row]].filename)
        copies = zip(self._shapes[indices].tolist(), map(bytearray, pieces), strict=True)
        return objects(np.ndarray(shape, self._dtype, copy) for shape, copy in copies)

    def read_flat(self, request: Request, skips: Indices, counts: Indices) -> Array:
        from jaxdata.views.cache.kernels import gather

        runs, starts = self._places(request.indices)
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

    def read(self, request: Request) -> Array:
        return owned(self._values[request.indices])

    def contents(self) -> Any:
        return self._values
