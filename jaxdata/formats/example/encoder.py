"""Turns a batch into serialized Examples."""

from collections.abc import Container, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxdata.formats.example.codes import ABSENT, BYTES, FLOATS, INTS
from jaxdata.indices import Array, Indices, starts_of


class ByteStrings(NamedTuple):
    """Strings of bytes, back to back: piece i is `data[bounds[i]:bounds[i + 1]]`."""

    data: Array
    bounds: Indices


def pieces_of(values: Sequence[Any] | Array) -> ByteStrings:
    """Bytes as they are, and text as UTF-8."""
    encoded = [value.encode() if isinstance(value, str) else value for value in values]
    joined = np.frombuffer(bytearray().join(encoded), np.uint8)
    return ByteStrings(joined, starts_of([len(value) for value in encoded]))


def are_strings(values: Array) -> bool:
    return values.dtype == object and all(isinstance(value, bytes | str) for value in values.flat)


def encode(columns: dict[str, Array], raw: Container[str]) -> tuple[ByteStrings, dict[str, int]]:
    """An Example for each row, and the kind of list that each column became."""
    from jaxdata.formats.example.encoder_kernels import interleave

    entries, kinds = [], {}
    for name, column in columns.items():
        try:
            kind, values = _lists(column, name in raw)
        except (TypeError, ValueError) as error:
            raise type(error)(f"Column {name!r} cannot be written: {error}") from None
        kinds[name] = kind
        feature = values if kind == ABSENT else _field(kind, values)
        key = _field(1, pieces_of([name])).data.tobytes()
        entries.append(_field(1, _field(2, feature, after=key)))
    bounds = np.sum([entry.bounds for entry in entries], axis=0)
    features, cursors = np.empty(bounds[-1], np.uint8), bounds[:-1].copy()
    for entry in entries:
        interleave(*entry, features, cursors)
    return _field(1, ByteStrings(features, bounds)), kinds


def _field(number: int, pieces: ByteStrings, after: bytes = b"") -> ByteStrings:
    """Each piece as the value of a length-delimited field."""
    from jaxdata.formats.example.encoder_kernels import delimit

    return ByteStrings(*delimit(np.array([*after, number << 3 | 2], np.uint8), *pieces))


def _lists(column: Array, raw: bool) -> tuple[int, ByteStrings]:
    """The kind of list, and each row as the content of such a list."""
    from jaxdata.formats.example.encoder_kernels import varints

    values, bounds = _flattened(column)
    if values.dtype == object:
        if not are_strings(values):
            raise TypeError("an Example holds lists of numbers or strings, and no other objects.")
        data, value_bounds = _field(1, pieces_of(values))
        return BYTES, ByteStrings(data, value_bounds[bounds])
    has_axes = column.ndim > 1 or column.dtype == object
    if raw or (values.dtype == np.uint8 and has_axes):
        return BYTES, _field(1, ByteStrings(values.view(np.uint8), bounds * values.itemsize))
    if not len(values) and values.dtype == float:  # numpy's guess for an empty Python list
        return ABSENT, ByteStrings(np.empty(0, np.uint8), bounds)
    if values.dtype.kind in "biu":
        return INTS, _field(1, ByteStrings(*varints(values.astype(np.int64), bounds)))
    if not np.can_cast(values.dtype, np.float64, "same_kind"):
        raise TypeError(f"an Example has no lists of {values.dtype}. Name the column in raw=.")
    with np.errstate(over="ignore"):
        floats = values.astype(np.float32, copy=False)
    if values.itemsize > 4 and np.any(np.isinf(floats) & np.isfinite(values)):
        raise ValueError("a value is too large for float32. Name the column in raw=.")
    return FLOATS, _field(1, ByteStrings(floats.view(np.uint8), bounds * 4))


def _flattened(column: Array) -> tuple[Array, Indices]:
    """All of a column's values, and where each row's begin."""
    if column.dtype != object or are_strings(column):
        return column.ravel(), np.arange(len(column) + 1) * (column.size // len(column))
    rows = [_values_of(row) for row in column]
    filled = [row for row in rows if len(row)] or rows
    return np.concatenate(filled), starts_of([len(row) for row in rows])


def _values_of(row: Any) -> Array:
    values = np.ravel(row)
    # numpy's own string types drop trailing zero bytes.
    return np.array(row, object).ravel() if values.dtype.kind in "SUT" else values
