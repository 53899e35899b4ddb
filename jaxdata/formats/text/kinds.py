"""The types of columns, in a form that indexes can hold, and how they widen."""

from collections.abc import Iterable
from typing import Any, TypeAlias

import pyarrow as pa

# `None` where only nulls were seen, a key of `_ARROW`, a list of one kind, or a dict of kinds.
Kind: TypeAlias = Any
# By column, the one shape of all its lists of numbers. A ragged column is left out.
Shapes: TypeAlias = dict[str, list[int]]

# Numbers with a decimal comma or with groups of digits, which only the user can tell apart.
WRITTEN = "written number"
# Arrow reads a longer integer as a float, which loses digits.
INT64_END = 2**63
# An object with more keys is a map, such as one by id, and not a record.
MOST_MEMBERS = 1000

_ARROW = {
    "bool": pa.bool_(),
    "int64": pa.int64(),
    "float64": pa.float64(),
    WRITTEN: pa.float64(),
    "text": pa.string(),
}
_NUMBERS = ["int64", "float64", WRITTEN]


def widened(one: Kind, other: Kind) -> Kind:
    """The narrowest kind that holds both. Text holds anything."""
    if one is None or other is None or one == other:
        return other if one is None else one
    if isinstance(one, dict) and isinstance(other, dict):
        return record(merged([one, other]))
    if isinstance(one, list) and isinstance(other, list):
        return [widened(one[0], other[0])]
    return max(one, other, key=_NUMBERS.index) if one in _NUMBERS and other in _NUMBERS else "text"


def record(members: dict[str, Kind]) -> Kind:
    return members if len(members) <= MOST_MEMBERS else "text"


def merged(tables: Iterable[dict[str, Kind]]) -> dict[str, Kind]:
    """The columns of all, in the order in which they first appear."""
    kinds: dict[str, Kind] = {}
    for table in tables:
        if table != kinds:
            kinds |= {name: widened(kinds.get(name), kind) for name, kind in table.items()}
    return kinds


def shared_shapes(parts: Iterable[Shapes]) -> Shapes:
    first, *others = [*parts] or [{}]
    return {
        name: shape for name, shape in first.items() if all(o.get(name) == shape for o in others)
    }


def arrow_type(kind: Kind) -> pa.DataType:
    if isinstance(kind, list):
        return pa.list_(arrow_type(kind[0]))
    if isinstance(kind, dict) and kind:
        return pa.struct({name: arrow_type(member) for name, member in kind.items()}.items())
    return _ARROW[kind or "text"]


def kind_of(array: pa.Array) -> Kind:
    """The kind of values whose type Arrow has inferred. Dates stay the text that they are.

    It raises `OverflowError` for floats that may have been integers too long for 64 bits.
    """
    if pa.types.is_struct(array.type):
        return record(dict(zip(array.type.names, map(kind_of, array.flatten()), strict=True)))
    if pa.types.is_list(array.type):
        return [kind_of(array.flatten())]
    if array.type == pa.float64():
        if (abs(array.to_numpy(zero_copy_only=False)) >= INT64_END).any():
            raise OverflowError
        return "float64"
    return {pa.null(): None, pa.bool_(): "bool", pa.int64(): "int64"}.get(array.type, "text")
