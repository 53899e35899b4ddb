"""The settings `columns`, `fill` and `shapes`, which readers of tables share."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jaxdata.errors import whole_number
from jaxdata.formats.arrow.columns import ArrowColumn

NULL_ADVICE = "Say what stands in for one, as in fill=0 or fill={column: value}."


def checked_names(
    names: Sequence[str], present: list[str], is_repeated: Callable[[str], bool] = lambda _: False
) -> list[str]:
    if isinstance(names, str) or not len(names):
        raise TypeError(f'columns must be a list of names, as in ["text"], not {names!r}.')
    for name in names:
        if name not in present or is_repeated(name):
            amount = "more than one" if name in present else "no"
            raise KeyError(f"There is {amount} column {name!r}. The columns are {present}.")
    return list(dict.fromkeys(names))


def _named(setting: str, name: str, columns: Sequence[ArrowColumn]) -> list[int]:
    """The places of the column with this name, or of all columns in the struct with it."""
    places = [n for n, column in enumerate(columns) if f"{column.name}/".startswith(f"{name}/")]
    if not places:
        raise KeyError(
            f"{setting} names {name!r}, but the columns are {[c.name for c in columns]}."
        )
    return places


def filled(columns: list[ArrowColumn], fill: Any) -> list[ArrowColumn]:
    if fill is None:
        return columns
    if not isinstance(fill, Mapping):
        if not isinstance(fill, int | float | np.number):
            raise TypeError(f"fill must be a number, or a dict by column, not {fill!r}.")
        return [c if c.dtype == object else c.filled_with(fill) or c for c in columns]
    for name, value in fill.items():
        for place in _named("fill", name, columns):
            held = columns[place].filled_with(value)
            if held is None:
                kind = columns[place].kind
                raise ValueError(
                    f"Column {columns[place].name!r} is {kind}, so it cannot hold {value!r}."
                )
            columns[place] = held
    return columns


def shaped(
    columns: list[ArrowColumn],
    shapes: Mapping[str, Sequence[int] | None],
    common_shape: Callable[[int, ArrowColumn], tuple[int, ...] | None],
) -> list[ArrowColumn]:
    """`common_shape` is asked of each list of numbers that `shapes` leaves out, with its place."""
    given = {place: shapes[name] for name in shapes for place in _named("shapes", name, columns)}
    for place, column in enumerate(columns):
        holds_lists = column.sizes and column.dtype != object
        if place not in given:
            if holds_lists and column.shape is None:
                columns[place] = replace(column, shape=common_shape(place, column))
        elif not holds_lists:
            raise ValueError(
                f"shapes is for lists of numbers; {column.name!r} is {column.describe()}."
            )
        elif (shape := given[place]) is None:
            columns[place] = replace(column, shape=None)
        elif not isinstance(shape, Sequence) or len(column.sizes) not in (1, len(shape)):
            raise ValueError(
                f"{column.name!r} is {column.describe()}, so {shape!r} is no shape for it."
            )
        else:
            sizes = tuple(whole_number("A size in shapes", size, 1) for size in shape)
            columns[place] = replace(column, shape=sizes)
    return columns
