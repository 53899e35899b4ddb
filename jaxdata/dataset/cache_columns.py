"""How a cache holds a column: all values end to end, and each row's shape where those differ."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np

from jaxdata.dataset.batches import Array, Indices, Uneven, empty, objects
from jaxdata.dataset.blocks import starts_of


@dataclass(frozen=True)
class Layout:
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
        self._expect("kind", kind)
        self._expect("number of axes", rank)
        # An empty list comes as floats, whatever the other rows hold.
        if not values.size:
            self._found.setdefault("dtype if all are empty", values.dtype)
            return
        if self._found.get("dtype") is not values.dtype:
            if values.dtype.kind in "OSUT" or values.dtype.names:
                raise TypeError(
                    f"cache keeps numbers, arrays of numbers, bytes and text, but column "
                    f"{self._name!r} holds {values.dtype} values such as {values.flat[0]!r}. "
                    "Leave it out with select, or convert it with map."
                )
            self._expect("dtype", values.dtype)
        self._stream.write(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)

    def _expect(self, what: str, value: Any) -> None:
        if self._found.setdefault(what, value) != value:
            raise ValueError(
                f"The {what} of column {self._name!r} is {self._found[what]} in some examples and "
                f"{value} in others. Make it the same in all, as with np.asarray(value, dtype)."
            )

    def finish(self) -> tuple[Layout, Indices]:
        """The column's layout, and the shape of each row if it is ragged."""
        found, first = self._found, self._shapes[0][0]
        dtype = found["dtype"] if "dtype" in found else found["dtype if all are empty"]
        described = found["kind"], dtype.name, found["number of axes"]
        if self._ragged or any((shapes != first).any() for shapes in self._shapes):
            return Layout(*described, None), np.concatenate(self._shapes)
        return Layout(*described, first.tolist()), np.zeros((0, len(first)), np.int64)


_DECODERS: dict[str, Callable[[Array, list[int]], Any]] = {
    "array": lambda values, shape: values.reshape(shape).copy(),
    "bytes": lambda values, _: values.tobytes(),
    "text": lambda values, _: values.tobytes().decode(errors="surrogatepass"),
}


class Column:
    """Reads what a `ColumnWriter` wrote."""

    def __init__(self, layout: Layout, rows: int, content: Array, shapes: Indices) -> None:
        self.layout = layout
        self._rows = rows
        self._values = content.view(layout.dtype)
        self._shapes = shapes
        self._starts = starts_of(shapes.prod(axis=1))

    def lengths(self) -> Indices | None:
        """Each row's length along its first axis, if the rows are arrays that have one."""
        if self.layout.kind != "array" or not self.layout.rank:
            return None
        shape = self.layout.shape
        return self._shapes[:, 0] if shape is None else np.full(self._rows, shape[0])

    def read(self, indices: Indices) -> Array:
        values, shape = self._values, self.layout.shape
        if shape is not None:
            rows = empty((len(indices), *shape), values.dtype)
            return values.reshape(self._rows, *shape).take(indices, 0, rows, "clip")
        decode = _DECODERS[self.layout.kind]
        spans = zip(self._starts[indices].tolist(), self._shapes[indices].tolist(), strict=True)
        return objects(decode(values[at : at + math.prod(shape)], shape) for at, shape in spans)
