"""A ragged column's values end to end, and those values as padded rows."""

import math
from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from operator import attrgetter
from typing import Any, TypeAlias

import jax
import numpy as np

from jaxdata.core.batches import TEXT_OR_OBJECT_KINDS, Batch, column_name, joined
from jaxdata.core.blame import BadRow
from jaxdata.core.request import Request
from jaxdata.core.selection import selected_names
from jaxdata.core.source import Source
from jaxdata.core.view import Select, View
from jaxdata.indices import Array, Indices
from jaxdata.runtime.buffers import empty
from jaxdata.views.lengths import (
    by_frame,
    columns_of,
    dense,
    is_sequence,
    no_sequence,
    row_lengths,
    teller_of,
)
from jaxdata.views.subset import Subset

# For some columns: the values of all rows end to end, and each row's length.
Joined: TypeAlias = dict[str, tuple[Array, Indices]]
# The axes that `windows` has put before the sequences of some columns. Each frame is then a row.
FrameAxes: TypeAlias = Mapping[str, tuple[int, ...]]

NO_FRAMES: FrameAxes = {}
_MOST_ROWS_SEARCHED = 1 << 12


def blanks_of(
    source: Source, columns: Sequence[str], frames: FrameAxes = NO_FRAMES
) -> dict[str, Array]:
    """For each column, an array of no values that has its dtype and its further axes.

    An empty list comes as floats, whatever the other rows hold, so the first filled row decides.
    """
    rows: dict[str, Any] = {}
    start, stop = 0, 1
    while start < min(source.size, _MOST_ROWS_SEARCHED):
        found = columns_of(source.get(Request.direct(np.arange(start, min(stop, source.size)))))
        for name in columns:
            if name not in found:
                raise KeyError(f"There is no column {name!r}. The columns are {list(found)}.")
            column = by_frame(found[name], frames.get(name, ()))
            for row in filter(is_sequence, column):
                if len(rows.get(name, ())):
                    break
                rows[name] = row
            if name not in rows and (start or source.size == 1):
                row_lengths(name, column)  # which refuses it: not just its first row is bad
        if all(len(rows.get(name, ())) for name in columns):
            break
        start, stop = stop, 16 * stop
    blanks = {name: blank_of(rows[name]) for name in columns if name in rows}
    for name, blank in blanks.items():
        if blank.dtype.kind in TEXT_OR_OBJECT_KINDS:
            raise TypeError(
                f"Only sequences of numbers can be padded, but column {name!r} holds "
                f"{rows[name]!r:.80}. Leave it out, or convert it with map."
            )
    return blanks


def blank_of(row: Any) -> Array:
    values = dense(row)
    return values[:0].astype(values.dtype.newbyteorder("="))


def places_of(
    source: Source, columns: Sequence[str], call: str, added: Sequence[str]
) -> dict[str, list[Any]]:
    """The keys that lead to each column, beside which `call` puts `<column>_<added>`."""
    leaves = jax.tree.leaves_with_path(source.spec) if columns else []
    paths = {column_name(path): path for path, _ in leaves}
    for name in columns:
        if not all(isinstance(step, jax.tree_util.DictKey) for step in paths[name]):
            raise TypeError(f"{call} needs columns in dicts, and {name!r} is in a list or a tuple.")
        for taken in paths.keys() & {f"{name}_{suffix}" for suffix in added}:
            raise ValueError(
                f"{call} adds the column {taken!r}, which the examples have already. "
                "Leave it out with select."
            )
    return {name: [step.key for step in paths[name]] for name in columns}


def put(batch: Batch, place: Sequence[Any], column: Any, **added: Any) -> None:
    """Sets a column of a batch or a spec, and beside it `<column>_<name>` for each of `added`."""
    for key in place[:-1]:
        batch = batch.setdefault(key, {})
    batch[place[-1]] = column
    for suffix, value in added.items():
        batch[f"{place[-1]}_{suffix}"] = value


class ColumnReader:
    """Reads the columns that have `blanks` end to end, with no object for each row if it can."""

    def __init__(
        self, source: Source, blanks: Mapping[str, Array], frames: FrameAxes = NO_FRAMES
    ) -> None:
        self._source, self._blanks, self._frames = source, blanks, frames
        tellers = {name: teller_of(source, name) for name in blanks}
        self._tellers = {
            name: teller
            for name, teller in tellers.items()
            if teller and list(columns_of(teller.spec)) == [name] and blanks[name].ndim == 1
        }
        others = [name for name in selected_names(source.spec, source.spec) if name not in blanks]
        self._is_quick = len(self._tellers) == len(blanks)
        self._others = Select(source, others) if self._is_quick and others else None

    def _read_flat(self, request: Request) -> Joined | None:
        ragged = {}
        for name, teller in self._tellers.items():
            lengths = _lengths_for(teller, request)
            flats = jax.tree.leaves(teller.read_flat(request, np.zeros_like(lengths), lengths))
            if not flats or flats[0].dtype != self._blanks[name].dtype:
                self._is_quick = False  # Lengths may cost a read of each file's header.
                return None
            ragged[name] = flats[0], lengths
        return ragged

    def read(self, request: Request) -> tuple[Batch, Joined]:
        """A batch with the other columns, and the values and the lengths of each of these."""
        if self._is_quick and (ragged := self._read_flat(request)):
            return self._others.get(request) if self._others else {}, ragged
        return read_joined(self._source, request, self._blanks, self._frames)


class JoinsRows(Source):
    """A source that finds its rows' lengths as it reads them, and need not cut the values apart."""

    @abstractmethod
    def read_joined(self, request: Request, names: Collection[str]) -> tuple[Batch, Joined] | None:
        """As the function of this name, if that is quick and every row is good."""


def read_joined(
    source: Source, request: Request, blanks: Mapping[str, Array], frames: FrameAxes = NO_FRAMES
) -> tuple[Batch, Joined]:
    """Reads once. The batch is good for the columns that have no `blanks`."""
    beneath, part = source, request
    while isinstance(beneath, Subset | Select) and beneath.passes_rows:
        [(beneath, part)] = beneath.parts(part)
    if isinstance(beneath, JoinsRows) and (found := beneath.read_joined(part, blanks)):
        return found
    columns, ragged = columns_of(batch := source.get(request)), {}
    for name, blank in blanks.items():
        column = by_frame(columns[name], frames.get(name, ()))
        try:
            if not is_sequence(column[0]):
                raise no_sequence(column)
            lengths = row_lengths(name, column)
            ragged[name] = end_to_end(column, blank), lengths
        except BadRow as bad:
            row = bad.row * len(request) // len(column)
            raise source.error_at(request, row, bad.problem, name) from None
    return batch, ragged


def _lengths_for(teller: Source, request: Request) -> Indices:
    """The lengths of the very rows that a request reads, which in a mix follow its epoch."""
    if not (isinstance(teller, View) and teller.passes_rows):
        known = teller.lengths(request.indices)
        assert known is not None, "a teller of one column knows every row's length"
        return known
    lengths = np.empty(len(request), np.int64)
    for child, part in teller.parts(request):
        lengths[slice(None) if part is request else part.outer_rows] = _lengths_for(child, part)
    return lengths


def end_to_end(rows: Array | list[Any], like: Array) -> Array:
    """The rows of a column, joined into an array with the dtype of `like`."""
    if isinstance(rows, np.ndarray):
        rows = rows.tolist() if rows.dtype == object else list(rows)
    # Lists have no dtype, and rows with gaps between their values cannot be joined as bytes.
    with suppress(AttributeError, TypeError):
        if like.ndim == 1 and set(map(attrgetter("dtype", "ndim"), rows)) == {(like.dtype, 1)}:
            return np.frombuffer(b"".join(rows), like.dtype)
    filled = []
    for row, piece in enumerate(map(dense, rows)):
        if not piece.ndim:
            raise no_sequence(rows)
        if not len(piece):
            continue
        if piece.shape[1:] != like.shape[1:] or not np.can_cast(piece.dtype, like.dtype):
            raise BadRow(
                row,
                f"It holds {like.dtype}{list(like.shape[1:])} values in the first example, and "
                f"{piece.dtype}{list(piece.shape[1:])} in this one. Make them agree with map.",
            )
        filled.append(piece.astype(like.dtype, copy=False))
    return joined(filled).reshape(sum(map(len, filled)), *like.shape[1:]) if filled else like


def padded(flat: Array, fills: Indices, length: int, pad: Array | None = None) -> Array:
    """Rows that each have the next `fills[row]` of these values, and then `pad` or zeros."""
    from jaxdata.views.pack.kernels import lay_out

    rows = empty((len(fills), length, *flat.shape[1:]), flat.dtype)
    # As plain words, so that one kernel serves every dtype of that size.
    word = np.dtype(f"u{min(flat.itemsize, 8)}")
    width = math.prod(flat.shape[1:]) * flat.itemsize // word.itemsize
    values = flat.reshape(-1).view(word)
    values.flags.writeable = False  # or the kernel would be compiled for both kinds
    filler = np.zeros(1, word) if pad is None else pad.view(word)
    lay_out(values, fills * width, filler, rows.reshape(len(rows), -1).view(word))
    return rows
