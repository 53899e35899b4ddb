"""Whole examples packed into rows of one length."""

import copy
import logging
import math
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import Any, Self

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxdata.core.batches import TEXT_OR_OBJECT_KINDS, Batch, column_name
from jaxdata.core.blocks import Blocks
from jaxdata.core.one_pass import check_fixed, one_pass
from jaxdata.core.request import Request
from jaxdata.core.source import Location, Source
from jaxdata.errors import one_of, whole_number
from jaxdata.hashing import digest
from jaxdata.indices import Array, Indices, ranges
from jaxdata.runtime.buffers import empty
from jaxdata.views.combined import join_sources
from jaxdata.views.concat import Concat
from jaxdata.views.dataset import Dataset, SourceDataset, source_of
from jaxdata.views.pack.plan import Plan, make_plan
from jaxdata.views.pack.sequences import flatten, sequence_lengths
from jaxdata.views.subset import beneath_subsets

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
    known = _lengths_of(source, lengths)

    too_long = np.flatnonzero(known > length)
    if len(too_long) and overlong == "error":
        raise ValueError(
            f"{len(too_long):,} of {source.size:,} examples are longer than length={length}. The "
            f"first is example {too_long[0]}, and the longest is {known.max():,} long. "
            'Raise length, or pass overlong="split", "truncate" or "drop".'
        )
    kept = known.copy()
    if overlong != "split":
        kept[too_long] = length if overlong == "truncate" else 0
    if not kept.any():
        raise ValueError(f"There is nothing to pack: none of {source.size:,} examples is left.")

    packed = PackedDataset(Packed(source, known, kept, length, pad))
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


def _lengths_of(source: Source, declared: ArrayLike | None) -> Indices:
    known = source.lengths()
    if declared is None:
        if known is not None:
            return known
        runs = one_pass(source, "Measuring lengths", partial(sequence_lengths, source))
        return np.concatenate([np.zeros(0, np.int64), *runs])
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


class Packed(Source):
    def __init__(
        self, parent: Source, lengths: Indices, kept: Indices, length: int, pad: Any
    ) -> None:
        self.length = length
        plan, run_starts = make_plan(kept, length)
        self.size = len(plan.row_starts) - 1
        self.classes = parent.classes
        self.lookahead = -(-parent.lookahead * self.size // len(plan.examples))
        self._identity = digest([length, *plan, parent.identity(parent.size)])
        self._description = f"pack of {parent.describe()}"

        # A block of the parent's goes with the first run that starts in it or after it.
        first_examples = plan.examples[plan.row_starts[run_starts[:-1]]]
        self.blocks: Blocks = parent.blocks.renumbered(
            lambda before: run_starts[first_examples.searchsorted(before)]
        )
        self._lengths = lengths[plan.examples]
        # Lengths from anywhere else are checked against the examples as those are read.
        self._lengths_are_sure = parent.lengths() is not None
        self.parent, examples = beneath_subsets(parent, plan.examples)
        self.plan = plan._replace(examples=examples)

        first = Request.direct(examples[:1])
        batch = _as_dict(self.parent.read(first))
        sequence_lengths(self.parent, first, batch)
        # For each column, an array of no values that has its dtype and its further axes.
        self.blanks = jax.tree.map(_blank, batch)
        self.pads = _pads(pad, self.blanks)

    def _pieces(self, request: Request) -> tuple[Indices, Indices, Request]:
        """How many pieces each row has, those pieces, and the request for their examples."""
        starts = self.plan.row_starts[request.indices]
        counts = self.plan.row_starts[request.indices + 1] - starts
        pieces = ranges(starts, counts)
        inner = request.take(np.repeat(np.arange(len(request)), counts))
        # Rows go back and forth within a run, so its examples must stay at hand.
        return counts, pieces, inner.at(self.plan.examples[pieces], streaming=False)

    def read(self, request: Request) -> Batch:
        from jaxdata.views.pack.kernels import lay_out, number_segments

        counts, pieces, inner = self._pieces(request)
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
            batch = jax.tree.unflatten(
                jax.tree.structure(self.blanks), map(column, flats, self.pads)
            )
            batch.update({name: empty(shape, np.int32) for name in _ADDED})
            number_segments(counts, sizes, batch["segment_ids"], batch["positions"])
        return batch

    def _flat(self, request: Request, pieces: Indices) -> list[Array]:
        """Each column's values in these pieces, end to end."""
        skips, sizes = self.plan.skips[pieces], self.plan.sizes[pieces]
        if self._lengths_are_sure and (flats := self.parent.read_flat(request, skips, sizes)):
            return flats
        batch = _as_dict(self.parent.read(request))
        found, planned = sequence_lengths(self.parent, request, batch), self._lengths[pieces]
        for row in np.flatnonzero(found != planned)[:1]:
            problem = (
                f"This example is {found[row]} long, but it was packed as {planned[row]} long. "
                "Check lengths=, and that the functions before pack always give the same result."
            )
            raise self.parent.error_at(request.indices[row], problem)

        def flat(path: Sequence[Any], column: Any, blank: Array) -> Array:
            return flatten(column_name(path), column, skips, sizes, blank)

        return jax.tree.leaves(jax.tree.map_with_path(flat, batch, self.blanks))

    def prefetch(self, request: Request) -> None:
        self.parent.prefetch(self._pieces(request)[2])

    @cached_property
    def spec(self) -> Any:
        columns = self.blanks | dict.fromkeys(_ADDED, np.zeros(0, np.int32))
        return jax.tree.map(
            lambda blank: jax.ShapeDtypeStruct((self.length, *blank.shape[1:]), blank.dtype),
            columns,
        )

    def locate(self, index: int) -> Location:
        return self.parent.locate(int(self.plan.examples[self.plan.row_starts[index]]))

    def identity(self, consumed: int) -> Any:
        return self._identity

    def joined(self, others: Sequence[Self]) -> Source | None:
        members = [self, *others]
        if any(other.spec != self.spec or other.pads != self.pads for other in others):
            return None
        parents = [member.parent for member in members]
        try:
            parent, firsts = join_sources(parents) or (
                (chain := Concat(parents)),
                chain.starts[:-1],
            )
        except ValueError:  # their examples are laid out differently
            return None
        whole = copy.copy(self)
        whole.parent = parent
        whole.plan = Plan.join([member.plan for member in members], firsts)
        whole._lengths_are_sure = all(member._lengths_are_sure for member in members)
        whole.size = sum(member.size for member in members)
        whole._lengths = np.concatenate([member._lengths for member in members])
        return whole

    def describe(self) -> str:
        return self._description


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
