"""Whole examples packed into rows of one length."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxdata.core.batches import TEXT_OR_OBJECT_KINDS, Batch, column_name
from jaxdata.core.blame import BadRow
from jaxdata.core.blocks import Blocks
from jaxdata.core.one_pass import check_fixed, one_pass
from jaxdata.core.pieces import Pieces
from jaxdata.core.request import Request
from jaxdata.core.source import Source, source_of
from jaxdata.core.view import Route, View
from jaxdata.errors import one_of, whole_number
from jaxdata.indices import Array, Indices, ranges
from jaxdata.runtime import budget
from jaxdata.runtime.buffers import empty
from jaxdata.runtime.lazy import cached_property
from jaxdata.views.combined import Merged, merge
from jaxdata.views.concat import Concat
from jaxdata.views.dataset import Dataset, SourceDataset
from jaxdata.views.pack.plan import ROWS_A_GROUP, Plan, make_plan
from jaxdata.views.pack.sequences import flatten, sequence_lengths

_ADDED = ("segment_ids", "positions")
_log = logging.getLogger("jaxdata")


def pack(
    ds: Dataset,
    length: int,
    *,
    overlong: str = "error",
    pad: float | Mapping[str, float] = 0,
    lengths: ArrayLike | None = None,
) -> "PackedDataset":
    """Whole examples packed into rows, plus `segment_ids` (0 on padding) and `positions`.

    Args:
        ds: Examples whose columns are all sequences, equally long within an example.
        length: The length of a row.
        overlong: What becomes of a longer example: "error", "split", "truncate" or "drop".
        pad: What fills the rest of a row: one number, or a number for some columns by name.
            Other columns get 0, as do boolean ones unless they are named.
        lengths: Each example's length. It saves a pass over data that does not know its lengths.
    """
    source = source_of(ds)
    length = whole_number("length", length, 1)
    one_of("overlong", overlong, "error", "split", "truncate", "drop")
    check_fixed(source, "pack")
    own = source.lengths()
    known = _lengths_of(source, own, lengths)

    too_long = np.flatnonzero(known > length)
    if len(too_long) and overlong == "error":
        file, record = source.locate(int(too_long[0]))
        first = f"example {too_long[0]}" + f" ({file}, record {record})" * bool(file)
        raise ValueError(
            f"{len(too_long):,} of {source.size:,} examples are longer than length={length}. The "
            f"first is {first}, and the longest is {known.max():,} long. "
            'Raise length, or pass overlong="split", "truncate" or "drop".'
        )
    kept = known.copy()
    if overlong != "split":
        kept[too_long] = length if overlong == "truncate" else 0
    if not kept.any():
        raise ValueError(f"There is nothing to pack: none of {source.size:,} examples is left.")

    packed = PackedDataset(Packed(source, known, own is not None, kept, length, pad))
    packed.overlong, packed.tokens_lost = len(too_long), int((known - kept).sum())
    packed.fill = int(kept.sum()) / (len(packed) * length)
    if packed.overlong:
        _log.log(
            logging.WARNING if packed.tokens_lost else logging.INFO,
            "pack: %d of %d examples are longer than %d. With overlong=%r, %d tokens are lost.",
            *(packed.overlong, source.size, length, overlong, packed.tokens_lost),
        )
    return packed


class PackedDataset(SourceDataset):
    """What `pack` returns."""

    #: How many examples were longer than a row.
    overlong: int
    #: How many tokens were left out by truncating or dropping those.
    tokens_lost: int
    #: The share of all places that hold a token rather than padding.
    fill: float


def _lengths_of(source: Source, known: Indices | None, declared: ArrayLike | None) -> Indices:
    if declared is None:
        if known is not None:
            return known
        reads = one_pass(source, "Measuring lengths", "pack")
        measured = [sequence_lengths(source, request, batch) for request, batch in reads]
        return np.concatenate([np.zeros(0, np.int64), *measured])
    given = np.asarray(declared)
    if given.shape != (source.size,) or given.dtype.kind not in "iu" or given.min(initial=0) < 0:
        raise ValueError(
            f"lengths must be {source.size:,} integers, one for each example and none negative. "
            f"It is {given.dtype}{list(given.shape)}."
        )
    if known is not None and (wrong := np.flatnonzero(known != given)).size:
        raise ValueError(
            f"Example {wrong[0]} is {known[wrong[0]]} long, but lengths says {given[wrong[0]]}. "
            "This dataset knows its lengths, so leave them out."
        )
    return given.astype(np.int64)


class Packed(View):
    keeps_order = True

    def __init__(
        self, child: Source, lengths: Indices, are_sure: bool, kept: Indices, length: int, pad: Any
    ) -> None:
        self.length = length
        self.plan, self._group_starts = make_plan(kept, length)
        super().__init__([child], len(self.plan.row_starts) - 1)
        self._lengths = lengths[self.plan.examples]
        # Lengths from anywhere else are checked against the examples as those are read.
        self._lengths_are_sure = are_sure
        first = Request.direct(self.plan.examples[:1], "pack")
        batch = _as_dict(child.get(first))
        sequence_lengths(child, first, batch)
        # For each column, an array of no values that has its dtype and its further axes.
        self.blanks = jax.tree.map(_blank, batch)
        self.pads = _pads(pad, self.blanks)

    def key(self) -> tuple[Any, ...]:
        return "pack-1", self.row_key(), self.pads

    def row_key(self) -> Any:
        return [self.length, *self.plan]

    def _pieces(self, indices: Indices) -> tuple[Indices, Indices]:
        """How many pieces each row has, and those pieces."""
        starts = self.plan.row_starts[indices]
        counts = self.plan.row_starts[indices + 1] - starts
        return counts, ranges(starts, counts)

    def _route(self, counts: Indices, pieces: Indices) -> Route:
        return Route(self.plan.examples[pieces], np.repeat(np.arange(len(counts)), counts))

    def route(self, indices: Indices) -> list[Route]:
        return [self._route(*self._pieces(indices))]

    def rows_before(self, places: Indices) -> Indices:
        """A block of the child's goes with the first group that starts in it or after it."""
        first_examples = self.plan.examples[self.plan.row_starts[self._group_starts[:-1]]]
        return self._group_starts[first_examples.searchsorted(places)]

    @cached_property
    def _group_bytes(self) -> int:
        return self.child.pieces.blocks.nbytes * ROWS_A_GROUP // self.size

    @cached_property
    def pieces(self) -> Pieces:
        beneath = self.child.pieces
        if beneath.rows is not None:  # Each group has examples from all over.
            return Pieces.of(Blocks.even(self.size))
        # A group has the bytes of all its blocks, and not just of the one that it starts in.
        blocks = replace(beneath.blocks.renumbered(self.rows_before), nbytes=beneath.blocks.nbytes)
        return replace(beneath, blocks=blocks, span_bytes=self._group_bytes)

    @cached_property
    def lookahead(self) -> int:  # type: ignore[override]
        """The first rows of a group bring all of it, so a short lead is enough."""
        return -(-super().lookahead // 4)

    def _inner(self, request: Request, counts: Indices, pieces: Indices) -> Request:
        inner = request.inner(*self._route(counts, pieces)[:2])
        inner.kept_by = "pack"
        # A stream needs all of its group until it has done with it.
        fits = request.streams * self._group_bytes <= budget.limit() // 2
        inner.streaming = request.streaming and fits
        return inner

    def prefetch(self, request: Request) -> None:
        counts, pieces = self._pieces(request.indices)
        inner = self._inner(request, counts, pieces)
        if self._lengths_are_sure and not inner.streaming:
            # Only a part of an overlong example will be read.
            inner = inner.take(np.flatnonzero(self._lengths[pieces] == self.plan.sizes[pieces]))
        if len(inner):
            self.child.prefetch(inner)

    def read(self, request: Request) -> Batch:
        from jaxdata.views.pack.kernels import lay_out, number_segments

        counts, pieces = self._pieces(request.indices)
        inner = self._inner(request, counts, pieces)
        sizes = self.plan.sizes[pieces]
        flats = self._flat(inner, pieces)
        fills = np.add.reduceat(sizes, np.cumsum(counts) - counts)
        shape = len(request), self.length

        def column(flat: Array, pad: Array) -> Array:
            rows = empty((*shape, *flat.shape[1:]), flat.dtype)
            # As plain words, so that one kernel serves every dtype of that size.
            word, width = f"u{flat.itemsize}", math.prod(flat.shape[1:])
            out = rows.reshape(len(rows), -1).view(word)
            lay_out(flat.reshape(-1).view(word), fills * width, pad.view(word), out)
            return rows

        with request.report.stage("decode"):
            columns = map(column, jax.tree.leaves(flats), self.pads)
            batch = jax.tree.unflatten(jax.tree.structure(self.blanks), columns)
            batch.update({name: empty(shape, np.int32) for name in _ADDED})
            number_segments(counts, sizes, batch["segment_ids"], batch["positions"])
        return batch

    def _flat(self, request: Request, pieces: Indices) -> Batch:
        """Each column's values in these pieces, end to end."""
        child, skips, sizes = self.child, self.plan.skips[pieces], self.plan.sizes[pieces]
        flats = child.read_flat(request, skips, sizes) if self._lengths_are_sure else None
        if flats is not None:
            return flats
        batch = _as_dict(child.get(request))
        found, planned = sequence_lengths(child, request, batch), self._lengths[pieces]
        for row in np.flatnonzero(found != planned)[:1]:
            problem = (
                f"This example is {found[row]} long, but it was packed as {planned[row]} long. "
                "Check lengths=, and that the functions before pack always give the same result."
            )
            raise child.error_at(request, row, problem)

        def flat(path: Sequence[Any], column: Any, blank: Array) -> Array:
            try:
                return flatten(column, skips, sizes, blank)
            except BadRow as bad:
                raise child.error_at(request, bad.row, bad.problem, column_name(path)) from None

        return jax.tree.map_with_path(flat, batch, self.blanks)

    @cached_property
    def spec(self) -> Any:
        columns = self.blanks | dict.fromkeys(_ADDED, np.zeros(0, np.int32))
        return jax.tree.map(
            lambda blank: jax.ShapeDtypeStruct((self.length, *blank.shape[1:]), blank.dtype),
            columns,
        )

    def merged(self, others: Sequence[Self]) -> Source | None:
        members = [self, *others]
        children = [member.child for member in members]
        if any(other.spec != self.spec or other.pads != self.pads for other in others):
            return None
        if len({jax.tree.structure(child.spec) for child in children}) > 1:
            return None
        if (found := merge(children)) is None:
            found = Merged(chain := Concat(children), [[]] * len(children), chain.starts)
        whole = self.with_children([found.whole])
        examples = [found.indices(n, member.plan.examples) for n, member in enumerate(members)]
        whole.plan = Plan.join([member.plan for member in members], examples)
        whole._lengths_are_sure = all(member._lengths_are_sure for member in members)
        whole.size = sum(member.size for member in members)
        whole._lengths = np.concatenate([member._lengths for member in members])
        return whole

    def describe(self) -> str:
        return f"pack of {self.child.describe()}"


def _as_dict(batch: Batch) -> dict[str, Any]:
    if isinstance(batch, np.ndarray):
        return {"tokens": batch}
    if not isinstance(batch, dict):
        raise TypeError(
            f"pack needs examples that are dicts or arrays, not {type(batch).__name__}."
        )
    for name in _ADDED:
        if name in batch:
            raise ValueError(f"pack adds the column {name!r}, which the examples have already.")
    return batch


def _blank(column: Array) -> Array:
    row = np.asarray(column[0])
    return row[:0].astype(row.dtype.newbyteorder("="))


def _pads(pad: Any, blanks: Any) -> list[Array]:
    """The padding of each column, as an array of one value."""
    dtypes = {column_name(path): blank.dtype for path, blank in jax.tree.leaves_with_path(blanks)}
    if not isinstance(pad, Mapping):
        pad = {name: pad for name, dtype in dtypes.items() if dtype != np.bool_}
    for name in pad.keys() - dtypes.keys():
        raise ValueError(f"pad names {name!r}, but the columns are {list(dtypes)}.")
    pads = []
    for name, dtype in dtypes.items():
        if dtype.kind in TEXT_OR_OBJECT_KINDS or dtype.itemsize > 8:
            raise TypeError(f"pack joins numbers of up to 64 bits, but column {name!r} is {dtype}.")
        value = pad.get(name, 0)
        if not isinstance(value, int | float | np.number | np.bool_):
            raise TypeError(f"pad must be a number, or a dict of numbers by column, not {value!r}.")
        with np.errstate(all="ignore"):
            pads.append(np.array([value]).astype(dtype))
        if dtype.kind in "biu" and pads[-1].item() != value:
            raise ValueError(
                f"pad={value} does not fit column {name!r}, which is {dtype}. "
                'Pad each column on its own, as in pad={"tokens": 50256}.'
            )
    return pads
