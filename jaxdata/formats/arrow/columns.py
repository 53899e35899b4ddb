"""Arrow columns as numpy columns. Importing this loads pyarrow."""

import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise, starmap
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxdata.core.batches import cut, objects, owned
from jaxdata.core.lists import list_key
from jaxdata.indices import Array, Indices

_OBJECT = np.dtype(object)
_LISTS = (
    *(pa.ListType, pa.LargeListType, pa.FixedSizeListType),
    *(pa.ListViewType, pa.LargeListViewType),
)
_TEXT = {pa.string(), pa.large_string(), pa.string_view()}
_BINARY = {pa.binary(), pa.large_binary(), pa.binary_view()}
# About what Python needs for a string or a row of a ragged column, besides its content.
OBJECT_BYTES = 64


class Converted(NamedTuple):
    """Rows of a column. Those that are bad hold anything."""

    values: Array
    # The rows of another shape than the column's.
    misfits: Indices | None
    # The rows with a null that nothing stands in for, in a list for each level.
    nulls: list[Indices]


@dataclass(frozen=True)
class ArrowColumn:
    """One leaf of an Arrow field. Structs become dicts, also where they lie inside lists.

    Attributes:
        path: The field's name, and then the names of struct members.
        kind: numpy's name for its numbers, or else "text", "bytes", "file" or Arrow's name.
        sizes: For each list around the values, its length if the type fixes that.
        shape: The shape of each row, or `None` if it is ragged.
        fill: What stands in for a null.
        depths: For each name in `path` but the first, how many of the lists lie around its struct.
    """

    path: tuple[str, ...]
    kind: str
    dtype: np.dtype[Any]
    sizes: tuple[int | None, ...]
    shape: tuple[int, ...] | None
    fill: Any = None
    depths: tuple[int, ...] = ()

    @property
    def keys(self) -> list[str]:
        """`path`, in names that say where an example has lists."""
        depths = [0, 0, *self.depths]
        *outer, last = zip(self.path, (b - a for a, b in pairwise(depths)), strict=True)
        holds_objects = self.dtype == _OBJECT and len(self.sizes) > depths[-1]
        return [*starmap(list_key, outer), list_key(*last, holds_objects)]

    @property
    def name(self) -> str:
        return "/".join(self.path)

    @property
    def is_ragged_numbers(self) -> bool:
        """Whether it is a ragged list of numbers, whose rows are kept as `bytes`."""
        return self.shape is None and len(self.sizes) == 1 and self.dtype != _OBJECT

    @property
    def is_binary(self) -> bool:
        return self.kind in ("text", "bytes", "file")

    @property
    def is_plain_text(self) -> bool:
        """Whether it is text that lies in no list or struct."""
        return self.kind == "text" and len(self.path) == 1 and not self.sizes

    def describe(self) -> str:
        return "list of " * len(self.sizes) + self.kind

    def settings(self) -> tuple[object, ...]:
        """Its part of a source's key."""
        return self.path, self.kind, self.dtype, self.shape, self.fill

    def filled_with(self, value: Any) -> Self | None:
        """The column with this fill value, if it can hold it."""
        if self.dtype == _OBJECT:
            return replace(self, fill=value)
        if not isinstance(value, int | float | np.number | np.bool_):
            return None
        try:
            with np.errstate(all="ignore"):
                held = np.asarray(value).astype(self.dtype)[()]
        except OverflowError:
            return None
        return replace(self, fill=held) if self.dtype.kind == "f" or held == value else None

    def common_shape(self, field: pa.Array) -> tuple[int, ...] | None:
        """The shape of these rows of the field, if they all have the same, and none is null."""
        levels, _ = self._descend(field)
        if any(level.null_count or not len(level) for level in levels):
            return None
        lengths = [level.to_numpy() for level in levels]
        is_even = all(0 < each.min() == each.max() for each in lengths)
        return tuple(int(each[0]) for each in lengths) if is_even else None

    def content_bytes(self, field: pa.Array) -> int:
        """The size of the values in these rows of the field."""
        return int(self._descend(field)[1].nbytes)

    def repeated_bytes(self, field: pa.Array) -> int:
        """The size of those texts or bytes in these rows of the field that repeat another."""
        _, leaf = self._descend(field, keep_dictionary=True)
        coded = (
            pc.struct_field(leaf, "bytes") if self.kind == "file" else leaf
        ).dictionary_encode()
        lengths = pc.binary_length(coded.dictionary.cast(pa.large_binary())).to_numpy()
        uses = np.bincount(coded.indices.drop_null().to_numpy(), minlength=len(lengths))
        return int(np.maximum(uses - 1, 0) @ lengths)

    def convert(self, field: pa.Array, paths: bool) -> Converted:
        """Rows of the field, for `finish`. With `paths`, a file not embedded comes as its path."""
        levels, leaf = self._descend(field)
        values, null_values = self._values(leaf, paths)
        lengths = [(each.fill_null(0) if each.null_count else each).to_numpy() for each in levels]
        masks = [*map(_null_mask, levels), None if self.dtype.kind == "f" else null_values]
        nulls = [
            _owners(len(field), lengths[:depth])[mask]
            for depth, mask in enumerate(masks)
            if mask is not None and self.fill is None and self.dtype != _OBJECT
        ]
        if self.shape is None:
            return Converted(self._ragged(values, lengths), None, nulls)
        if not levels:
            return Converted(values, None, nulls)
        dense, misfits = self._dense(values, lengths, self.shape)
        if masks[0] is not None:
            misfits &= ~masks[0]
        return Converted(dense, np.flatnonzero(misfits) if misfits.any() else None, nulls)

    def finish(self, rows: Array) -> Array:
        """Converted rows as users get them, sharing no memory with what was converted."""
        if self.fill is None and self.shape is not None:
            return rows
        if self.is_ragged_numbers:
            return cut(*self.joined(rows))
        if not isinstance(self.fill, Hashable):  # Every null holds the same list or dict.
            return owned(rows)
        return _copied(rows, len(self.sizes)) if self.shape is None else rows

    def joined(self, rows: Array) -> tuple[Array, Indices]:
        """The values of converted rows of ragged numbers end to end, and each row's length."""
        # One join, since copying row by row would hand the GIL over for each.
        parts = rows.tolist()
        sizes = np.fromiter(map(len, parts), np.int64, len(parts))
        return np.frombuffer(bytearray().join(parts), self.dtype), sizes // self.dtype.itemsize

    def _descend(self, array: pa.Array, keep_dictionary: bool = False) -> tuple[list[Any], Any]:
        """The lengths of the lists at each level, and the values inside them."""
        levels = []
        names = list(self.path[1:])
        while True:
            if isinstance(array.type, pa.BaseExtensionType):
                array = array.storage
            elif pa.types.is_dictionary(array.type) and not keep_dictionary:
                array = array.dictionary_decode()
            elif pa.types.is_map(array.type):
                array = array.cast(_as_list(array.type))
            elif isinstance(array.type, _LISTS):
                levels.append(array.value_lengths())
                array = array.flatten()
            elif names:
                array = pc.struct_field(array, array.type.get_field_index(names.pop(0)))
            else:
                return levels, array

    def _values(self, leaf: pa.Array, paths: bool) -> tuple[Array, Array | None]:
        if self.kind == "file":
            values = _to_objects(pc.struct_field(leaf, "bytes"))
            if paths:
                absent = np.equal(values, None)  # type: ignore[call-overload]
                values[absent] = _to_objects(pc.struct_field(leaf, "path"))[absent]
                return values, None
            nulls = _null_mask(pc.struct_field(leaf, "bytes"))
        elif self.dtype == _OBJECT:
            values, nulls = _to_objects(leaf), _null_mask(leaf)
        else:
            kind, nulls = pa.from_numpy_dtype(self.dtype), _null_mask(leaf)
            leaf = leaf if leaf.type == kind else leaf.cast(kind)  # which hands the GIL over
            if nulls is None:
                return _numbers(leaf, self.dtype), None
            values = np.full(len(leaf), np.nan if self.dtype.kind == "f" else 0, self.dtype)
            values[~nulls] = leaf.drop_null().to_numpy(zero_copy_only=False)
        if nulls is not None and (self.fill is not None or self.dtype == _OBJECT):
            values[nulls] = objects([self.fill]) if self.dtype == _OBJECT else self.fill
        return values, nulls

    def _ragged(self, values: Array, lengths: list[Indices]) -> Array:
        if self.is_ragged_numbers:
            return cut(values.tobytes(), lengths[0].astype(np.int64) * self.dtype.itemsize)
        for level in reversed(lengths):
            values = cut(values, level)
        return values

    def _dense(
        self, values: Array, lengths: list[Indices], shape: tuple[int, ...]
    ) -> tuple[Array, Array]:
        count = len(lengths[0])
        misfits = np.zeros(count, bool)
        expected = shape if len(shape) == len(lengths) else [math.prod(shape)]
        for depth, (level, size) in enumerate(zip(lengths, expected, strict=True)):
            if (wrong := level != size).any():
                misfits[_owners(count, lengths[:depth])[wrong]] = True
        if not misfits.any():
            return values.reshape(count, *shape), misfits
        dense = np.full((count, *shape), self.fill or 0, self.dtype)
        fitting = values[~misfits[_owners(count, lengths)]]
        dense[~misfits] = fitting.reshape(count - misfits.sum(), *shape)
        return dense, misfits


def columns_of(field: pa.Field) -> list[ArrowColumn]:
    """The leaves of an Arrow field, in order."""
    return list(_leaves(field.type, (field.name,), ()))


def _leaves(
    kind: pa.DataType, path: tuple[str, ...], sizes: tuple[int | None, ...]
) -> Iterator[ArrowColumn]:
    if isinstance(kind, pa.FixedShapeTensorType) and not sizes and _is_row_major(kind):
        for column in _leaves(kind.storage_type, path, sizes):
            yield column if column.shape is None else replace(column, shape=tuple(kind.shape))
    elif isinstance(kind, pa.BaseExtensionType):
        yield from _leaves(kind.storage_type, path, sizes)
    elif pa.types.is_dictionary(kind):
        yield from _leaves(kind.value_type, path, sizes)
    elif pa.types.is_map(kind):
        yield from _leaves(_as_list(kind), path, sizes)
    elif isinstance(kind, _LISTS):
        yield from _leaves(kind.value_type, path, (*sizes, getattr(kind, "list_size", None)))
    elif pa.types.is_struct(kind) and not _is_file(kind):
        for member in kind:
            for column in _leaves(member.type, (*path, member.name), sizes):
                yield replace(column, depths=(len(sizes), *column.depths))
    elif pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind):
        dtype = np.dtype(kind.to_pandas_dtype())
        fixed = tuple(size for size in sizes if size is not None)
        yield ArrowColumn(path, dtype.name, dtype, sizes, fixed if fixed == sizes else None)
    else:
        name = "text" if kind in _TEXT else "bytes" if kind in _BINARY else str(kind)
        name = "file" if pa.types.is_struct(kind) else name
        yield ArrowColumn(path, name, _OBJECT, sizes, None if sizes else ())


def _is_row_major(tensor: pa.FixedShapeTensorType) -> bool:
    return not tensor.permutation or tensor.permutation == sorted(tensor.permutation)


def _is_file(struct: pa.StructType) -> bool:
    """Whether this is how Hugging Face stores an image, a sound or another file."""
    members = {member.name: member.type for member in struct}
    return members.keys() == {"bytes", "path"} and members["bytes"] in _BINARY


def _as_list(kind: pa.DataType) -> Any:
    return pa.list_(pa.struct([("key", kind.key_type), ("value", kind.item_type)]))


def _to_objects(array: pa.Array) -> Array:
    if array.type in _TEXT or array.type in _BINARY:
        values: Array = array.to_numpy(zero_copy_only=False, writable=True)
        return values
    if pa.types.is_timestamp(array.type) or pa.types.is_duration(array.type):
        return objects(array.to_numpy(zero_copy_only=False))  # Python's own have no nanoseconds
    return objects(array.to_pylist())


def _numbers(array: pa.Array, dtype: np.dtype[Any]) -> Array:
    """`to_numpy` would hand the GIL over, which takes longer than all the rest."""
    if dtype.kind == "b" or not len(array):
        values: Array = array.to_numpy(zero_copy_only=False)
        return values
    content = memoryview(array.buffers()[1]).toreadonly()
    return np.frombuffer(content, dtype, len(array), array.offset * dtype.itemsize)


def _null_mask(array: pa.Array) -> Array | None:
    return array.is_null().to_numpy(zero_copy_only=False) if array.null_count else None


def _owners(rows: int, lengths: list[Indices]) -> Indices:
    """The row of each item that lies inside these levels of lists."""
    owners = np.arange(rows)
    for level in lengths:
        owners = owners.repeat(level)
    return owners


def _copied(rows: Array, depth: int) -> Array:
    return objects([_copied(row, depth - 1) for row in rows]) if depth else rows.copy()
