"""How long the rows of ragged columns are: as the format says, or measured once and kept."""

from collections.abc import Container, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

import jax
import numpy as np

from jaxdata.core.batches import TEXT_OR_OBJECT_KINDS, Batch, column_name, objects
from jaxdata.core.blame import BadRow
from jaxdata.core.one_pass import check_fixed, one_pass
from jaxdata.core.request import Request
from jaxdata.core.selection import Selection
from jaxdata.core.source import ENDLESS, Source
from jaxdata.core.stored import Stored
from jaxdata.core.view import Select, View
from jaxdata.errors import DataError
from jaxdata.indices import Array, Indices
from jaxdata.runtime.limits import usable_cores
from jaxdata.runtime.threads import ordered_map
from jaxdata.views.cache.fingerprint import sampled_rows
from jaxdata.views.kept import Home
from jaxdata.views.substitute import Substituting
from jaxdata.workers.base import Workers

# Lengths may come from a bucket.
WAITING_THREADS = 6
_ROWS_A_TASK = 1 << 18
_ROWS_SAMPLED = 32


def lengths_of(
    source: Source,
    columns: Sequence[str],
    workers: Workers | None = None,
    call: str = "measuring lengths",
) -> Array:
    """Each row's length in each column, as (columns, rows) in the smallest unsigned dtype.

    Args:
        columns: Full names, such as "steps/action".
        call: What needs the lengths, for errors.
    """
    if not (source.size and columns):
        return np.zeros((len(columns), source.size), np.uint8)
    source = with_names(source)
    if source.size == ENDLESS:
        check_fixed(source, call)
    told = {name: _told(teller_of(source, name)) for name in columns}
    found = {name: lengths for name, lengths in told.items() if lengths is not None}
    if unknown := [name for name in told if name not in found]:
        found |= zip(unknown, _measured(source, unknown, workers, call), strict=True)
    return np.stack([found[name] for name in columns])


def sequence_columns(source: Source) -> list[str]:
    """The full names of the ragged columns of numbers."""
    if not source.size:
        return []
    source = with_names(source)
    if not source.may_draw:
        if not any(leaf.dtype == object for leaf in jax.tree.leaves(source.spec)):
            return []
        first = _ragged_at(source, np.zeros(1, np.int64))
        if not any(_is_nested(column[0]) for column in first.values()):
            return [name for name, column in first.items() if _holds_numbers(column)]
    # Users' code declares nothing, and nor do lists of lists, so only rows that differ show it.
    return [name for name, column in _ragged_sample(source).items() if _holds_numbers(column)]


def framed_columns(source: Source, named: Container[str]) -> dict[str, tuple[int, ...]]:
    """The columns in which each frame of a window is a sequence of numbers, and their frames.

    Those that are `named` may hold any objects, such as Python's lists.
    """
    leaves = jax.tree.leaves(source.spec)
    if not (source.may_draw or any(leaf.dtype == object and leaf.shape for leaf in leaves)):
        return {}
    return {
        name: column.shape[1:]
        for name, column in _ragged_sample(with_names(source)).items()
        if column.ndim > 1 and (name in named or _holds_numbers(column.ravel()))
    }


def by_frame(column: Array, frames: tuple[int, ...]) -> Array:
    """A column with a row for each frame. Parts of a concat may be stacked or not."""
    for count in frames:
        if column.ndim > 1:
            column = column.reshape(len(column) * count, *column.shape[2:])
        else:
            column = objects(chain.from_iterable(column))
    return column


def _ragged_sample(source: Source) -> dict[str, Array]:
    rows = np.arange(min(source.size, _ROWS_SAMPLED)) if source.mixture else sampled_rows(source)
    return _ragged_at(source, rows)


def _ragged_at(source: Source, rows: Indices) -> dict[str, Array]:
    sample = columns_of(source.get(Request.direct(rows)))
    return {name: column for name, column in sample.items() if column.dtype == object}


def _holds_numbers(column: Array) -> bool:
    """Lists of lists count if the inner ones have one length, as boxes do and polygons do not."""
    if not all(isinstance(row, np.ndarray | np.number) for row in column):
        return False
    # A lone number among sequences is a bad row, and is reported when it is read.
    if not (sequences := [row for row in column if row.ndim]):
        return False
    rows = [dense(row) for row in sequences if len(row)] or sequences
    if any(map(_is_nested, column)) and len({row.shape[1:] for row in rows}) > 1:
        return False
    return not any(row.dtype.kind in TEXT_OR_OBJECT_KINDS for row in rows)


def _is_nested(row: Any) -> bool:
    """Whether it is, or may be if it is empty, a table's list of lists."""
    is_objects = isinstance(row, np.ndarray) and row.dtype == object and row.ndim == 1
    return is_objects and (not len(row) or isinstance(row[0], np.ndarray))


def dense(row: Any) -> Array:
    """A row as an array. Equally long lists in it become a further axis."""
    if _is_nested(row) and len(row):
        with suppress(ValueError):
            return np.array(list(map(dense, row)))
    return np.asarray(row)


def columns_of(batch: Batch) -> dict[str, Any]:
    """The columns of a batch or a spec, by their full names."""
    return {column_name(path): column for path, column in jax.tree.leaves_with_path(batch)}


def as_dict(batch: Batch) -> dict[str, Any]:
    if isinstance(batch, np.ndarray):
        return {"tokens": batch}
    if not isinstance(batch, dict):
        raise TypeError(f"The examples must be dicts or arrays, not {type(batch).__name__}.")
    return batch


def with_names(source: Source) -> Source:
    """The same rows as dicts. A bare array is the column "tokens"."""
    return source if not source.size or isinstance(source.spec, Mapping) else _Named([source])


class _Named(View):
    def key(self) -> tuple[Any, ...]:
        return ("named-1",)

    def combine(self, batches: list[Batch], request: Request) -> Batch:
        return as_dict(batches[0])


def row_lengths(name: str, column: Array) -> Indices:
    """How long each row of a column is on its first axis."""
    if column.ndim > 1:
        return np.full(len(column), column.shape[1])
    if column.dtype == object and is_sequence(column[0]):
        with suppress(TypeError):
            return np.fromiter(map(len, column.tolist()), np.int64, len(column))
    if not any(map(is_sequence, column)):
        raise TypeError(
            f"This needs sequences of numbers, but column {name!r} holds "
            f"{type(column[0]).__name__} values. Leave it out with select, or make it a sequence "
            "with jd.tokenize or a map."
        )
    raise no_sequence(column, name)


def is_sequence(row: Any) -> bool:
    return isinstance(row, list | tuple) or np.ndim(row) > 0


def no_sequence(column: Array | list[Any], name: str | None = None) -> BadRow:
    """The error for the first row that is a lone value, in a column of sequences."""
    row = next(row for row, value in enumerate(column) if not is_sequence(value))
    problem = (
        f"It holds {np.asarray(column[row]).tolist()!r:.80}, where other examples hold a sequence. "
        "Make it one with map, or drop the example with filter."
    )
    return BadRow(row, problem, name)


def sequence_lengths(source: Source, request: Request, batch: Batch) -> Indices:
    """The length of each example in `batch`, which all its columns must agree on."""
    (first_path, first), *others = (
        (path, row_lengths(column_name(path), column))
        for path, column in jax.tree.leaves_with_path(batch)
    )
    for path, lengths in others:
        for row in np.flatnonzero(lengths != first)[:1]:
            problem = (
                f"It is {lengths[row]} long, and {column_name(first_path)!r} is {first[row]}. "
                "pack keeps columns aligned, so an example's columns must be equally long."
            )
            raise source.error_at(request, row, problem, column_name(path))
    return first


def knows_lengths(source: Source) -> bool:
    """Of a concat or a mix, only some datasets may know theirs."""
    if isinstance(source, View) and source.derives_lengths:
        return all(knows_lengths(child) for child in source.children if child.size)
    try:
        return source.lengths(np.zeros(1, np.int64)) is not None
    except DataError:  # It went to the row's header, and a subset may leave that row out.
        return True


def teller_of(source: Source, name: str) -> Source | None:
    """A source whose `lengths` are those of this column of `source`, if there is one."""
    if name not in (spec := columns_of(source.spec)):
        raise KeyError(f"There is no column {name!r}. The columns are {list(spec)}.")
    if substitutes(source):
        return None
    pruned = source.select_columns(Selection([name], source.spec))
    if not knows_lengths(pruned):
        return None
    # `lengths` names no column, so it counts only if there is no other that it could speak of.
    is_alone = list(columns_of(pruned.spec)) == [name] or sequence_columns(pruned) == [name]
    return pruned if is_alone else None


def substitutes(source: Source) -> bool:
    """Then any column may decide that a row is bad, and its stand-in has other lengths."""
    if isinstance(source, Stored | Substituting):
        return isinstance(source, Substituting)
    return any(map(substitutes, source.children))


def compact(lengths: Indices) -> Array:
    return lengths.astype(np.min_scalar_type(lengths.max(initial=0)))


def _told(teller: Source | None) -> Array | None:
    if teller is None:
        return None

    def some(start: int) -> Array | None:
        known = teller.lengths(np.arange(start, min(start + _ROWS_A_TASK, teller.size)))
        return None if known is None else compact(known)

    starts = range(0, teller.size, _ROWS_A_TASK)
    parts = list(ordered_map(some, starts, usable_cores() + WAITING_THREADS))
    known = [part for part in parts if part is not None]
    return np.concatenate(known) if len(known) == len(parts) else None


def _measured(source: Source, columns: Sequence[str], workers: Workers | None, call: str) -> Array:
    pruned = source if substitutes(source) else Select(source, columns)
    check_fixed(pruned, call)
    return measured(Measuring(pruned, [[name] for name in columns]), workers, call).T


def measured(lengths: Source, workers: Workers | None, call: str, shares: bool = False) -> Array:
    """All rows of a view whose rows are lengths. They are kept for as long as the data stays."""
    home = Home.of(lengths, "lengths", [], shares)
    if not (found := home and home.read()):
        reads = one_pass(lengths, "Measuring lengths", call, workers=workers)
        found = {"lengths": np.concatenate([compact(each) for _, each in reads])}
        if home:
            home.write(found)
    return np.asarray(found["lengths"])


class Measuring(View):
    """Each row's length in each group of columns. Those of a group must be equally long."""

    def __init__(self, child: Source, groups: Sequence[Sequence[str]]) -> None:
        super().__init__([child])
        self.groups = list(map(list, groups))

    def key(self) -> tuple[Any, ...]:
        return "lengths-1", self.groups

    def combine(self, batches: list[Batch], request: Request) -> Batch:
        found = columns_of(batches[0])
        groups = ({name: found[name] for name in names} for names in self.groups)
        return np.stack([sequence_lengths(self.child, request, each) for each in groups], axis=1)
