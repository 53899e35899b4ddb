"""Whole examples packed into rows of one length."""

import logging
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Self

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxdata.core.batches import TEXT_OR_OBJECT_KINDS, Batch, column_name
from jaxdata.core.request import Request
from jaxdata.core.source import Source, source_of
from jaxdata.errors import one_of, whole_number
from jaxdata.indices import Array
from jaxdata.runtime.buffers import empty
from jaxdata.runtime.lazy import cached_property
from jaxdata.views.combined import Merged, merge
from jaxdata.views.concat import Concat
from jaxdata.views.dataset import Dataset, SourceDataset
from jaxdata.views.pack.joining import Joining
from jaxdata.views.pack.plan import WholePlan
from jaxdata.views.pack.planning import Census
from jaxdata.views.pack.rules import Overlong, Packing
from jaxdata.views.pack.shifted import Shifted
from jaxdata.views.ragged import padded
from jaxdata.workers import workers_of
from jaxdata.workers.base import Workers

_ADDED = ("segment_ids", "positions")
_log = logging.getLogger("jaxdata")


def pack(
    ds: Dataset,
    length: int,
    *,
    overlong: Overlong = "error",
    pad: float | Mapping[str, float] = 0,
    lengths: ArrayLike | None = None,
    shift: bool = False,
    share_plan: bool = False,
    processes: int = 0,
    workers: Workers | None = None,
) -> "PackedDataset":
    """Whole examples packed into rows, plus `segment_ids` (0 on padding) and `positions`.

    Args:
        ds: Examples whose columns are all sequences, equally long within an example.
        length: The length of a row.
        overlong: What becomes of a longer example: "error", "split", "truncate" or "drop".
        pad: What fills the rest of a row: one number, or a number for some columns by name.
            Other columns get 0, as do boolean ones unless they are named.
        lengths: Each example's length. It saves a pass over data that does not know its lengths.
        shift: Whether "tokens" becomes "inputs" and "targets", which are a token shorter.
        share_plan: Whether to store the plan of a large Megatron corpus beside its files.
        processes, workers: As for a `Loader`. They measure the lengths and make the plan.
    """
    source = source_of(ds)
    rule = Packing(length := whole_number("length", length, 1), overlong)
    one_of("overlong", overlong, "error", "split", "truncate", "drop")
    if shift:
        source = Shifted([source])
        if lengths is not None and (given := np.asarray(lengths)).dtype.kind in "iu":
            lengths = given - (given > 0)
    check, helpers = partial(_check, source, rule), workers_of(processes, workers)
    rows = Packed(source, rule, check, lengths, helpers, share_plan)
    for name in rows.blanks.keys() & _ADDED:
        raise ValueError(f"pack adds the column {name!r}, which the examples have already.")
    rows.pads = _pads(pad, rows.blanks)
    packed, census = PackedDataset(rows), rows.census
    packed.overlong, packed.tokens_lost = census.overlong, census.tokens - census.kept
    packed.fill = census.kept / (len(packed) * length)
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


def _check(source: Source, rule: Packing, census: Census) -> None:
    if census.overlong and rule.overlong == "error":
        file, record = source.locate(census.first_overlong)
        first = f"example {census.first_overlong}" + f" ({file}, record {record})" * bool(file)
        raise ValueError(
            f"{census.overlong:,} of {source.size:,} examples are longer than "
            f"length={rule.length}. The first is {first}, and the longest is {census.longest:,} "
            'long. Raise length, or pass overlong="split", "truncate" or "drop".'
        )
    if not census.kept:
        raise ValueError(f"There is nothing to pack: none of {source.size:,} examples is left.")


class Packed(Joining):
    call = "pack"
    pads: list[Array]

    def key(self) -> tuple[Any, ...]:
        return "pack-1", self.row_key(), self.pads

    def read(self, request: Request) -> Batch:
        from jaxdata.views.pack.kernels import number_segments

        flats, segments, fills = self.joined(request)
        shape = len(request), self.length

        with request.report.stage("decode"):
            columns = [
                padded(flat, fills, self.length, pad)
                for flat, pad in zip(jax.tree.leaves(flats), self.pads, strict=True)
            ]
            batch = jax.tree.unflatten(jax.tree.structure(self.blanks), columns)
            batch.update({name: empty(shape, np.int32) for name in _ADDED})
            number_segments(
                segments.counts, segments.sizes, batch["segment_ids"], batch["positions"]
            )
        return batch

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
        plans = [member.plan for member in members if isinstance(member.plan, WholePlan)]
        if len(plans) < len(members):
            return None
        if any(other.spec != self.spec or other.pads != self.pads for other in others):
            return None
        if len({jax.tree.structure(child.spec) for child in children}) > 1:
            return None
        if (found := merge(children)) is None:
            found = Merged(chain := Concat(children), [[]] * len(children), chain.starts)
        whole = self.with_children([found.whole])
        examples = [found.indices(number, plan.cut.examples) for number, plan in enumerate(plans)]
        whole.plan = WholePlan.join(plans, examples)
        whole._lengths_are_sure = all(member._lengths_are_sure for member in members)
        whole.size = sum(member.size for member in members)
        return whole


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
