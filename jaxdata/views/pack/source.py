"""Whole examples packed into rows of one length."""

import logging
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Self

import jax
import numpy as np

from jaxdata.core.batches import Batch
from jaxdata.core.one_pass import check_fixed
from jaxdata.core.request import Request
from jaxdata.core.source import Source, first_location, source_of
from jaxdata.errors import one_of, whole_number
from jaxdata.indices import Array
from jaxdata.runtime.buffers import empty
from jaxdata.runtime.lazy import cached_property
from jaxdata.views.combined import Merged, merge
from jaxdata.views.concat import Concat
from jaxdata.views.dataset import Dataset, SourceDataset
from jaxdata.views.lengths import with_names
from jaxdata.views.pack.joining import Joining
from jaxdata.views.pack.pads import pads_of
from jaxdata.views.pack.plan import WholePlan
from jaxdata.views.pack.planning import Census
from jaxdata.views.pack.rules import Overlong, Packing, TrackPacking
from jaxdata.views.pack.shifted import Shifted
from jaxdata.views.pack.tracks import ADDED, PackedTracks, RowLength, check_free, tracks_of
from jaxdata.views.ragged import padded
from jaxdata.workers import workers_of
from jaxdata.workers.base import Workers

_log = logging.getLogger("jaxdata")


def pack(
    ds: Dataset,
    length: RowLength,
    *,
    max_segments: int | None = None,
    seed: int | None = None,
    overlong: Overlong = "error",
    pad: float | Mapping[str, float] = 0,
    lengths: Any = None,
    shift: bool = False,
    share_plan: bool = False,
    processes: int = 0,
    workers: Workers | None = None,
) -> "PackedDataset":
    """Whole examples packed into rows, plus `segment_ids` (0 on padding) and `positions`.

    Args:
        ds: Dicts of sequences of numbers, or bare sequences, which come out as "tokens".
        length: The length of a row, for sequences that are equally long within an example. Or a
            length for each column by name, which gets `<column>_segment_ids` and
            `<column>_positions`. Columns that are named together, in a tuple, share the first's.
        max_segments: The most examples in a row. With it, with `seed`, or with a length for each
            column, an example's other numbers become one value a segment.
        seed: Shuffles which of the examples that lie near each other share a row.
        overlong: What becomes of a longer example: "error", "split", "truncate" or "drop".
        pad: What fills the rest of a row: one number, or a number for some columns by name.
            Other columns get 0, as do boolean ones unless they are named.
        lengths: Each example's length, in a dict by column if `length` is one. It saves a pass
            over data that does not know its lengths.
        shift: Whether "tokens" becomes "inputs" and "targets", which are a token shorter.
        share_plan: Whether to store a large plan, and measured lengths, beside the data's files.
        processes: How many worker processes measure the lengths and make the plan.
        workers: Workers on other machines, such as `jd.Ray(8)`, in place of `processes`.

    Returns:
        A dataset that also has `fill`, the share of places that are not padding; `overlong`, the
        count of longer examples; and `tokens_lost` to truncating or dropping those.

    Examples:
        >>> row = jd.pack(jd.from_source([[1, 2, 3], [4, 5]]), 6)[0]
        >>> row["tokens"].tolist(), row["segment_ids"].tolist()
        ([1, 2, 3, 4, 5, 0], [1, 1, 1, 2, 2, 0])
    """
    source = source_of(ds)
    one_of("overlong", overlong, "error", "split", "truncate", "drop")
    max_segments = None if max_segments is None else whole_number("max_segments", max_segments, 1)
    seed = None if seed is None else whole_number("seed", seed)
    if isinstance(length, Mapping):
        _check_named(length, overlong, shift)
    else:
        length = whole_number("length", length, 1)
    if shift:
        source = Shifted([source])
        if lengths is not None and (given := np.asarray(lengths)).dtype.kind in "iu":
            lengths = given - (given > 0)
    check, helpers = partial(_check, source, length, overlong), workers_of(processes, workers)
    rows: Packed | PackedTracks
    if isinstance(length, int) and max_segments is None and seed is None:
        rows = Packed(source, Packing(length, overlong), check, lengths, helpers, share_plan)
        check_free(rows.blanks)
        rows.pads, places = pads_of(pad, rows.blanks), length
    else:
        check_fixed(source, "pack")
        if not source.size:
            check(Census(0, 0, 0, 0, 0))
        tracks = tracks_of(source := with_names(source), length)
        sizes = tuple(track.length for track in tracks)
        rule, places = TrackPacking(max(sizes), sizes, overlong, max_segments, seed), sum(sizes)
        rows = PackedTracks(source, tracks, rule, check, pad, lengths, helpers, share_plan)
    packed, census = PackedDataset(rows), rows.census
    packed.overlong, packed.tokens_lost = census.overlong, census.tokens - census.kept
    packed.fill = census.kept / (len(packed) * places)
    if packed.overlong:
        _log.log(
            logging.WARNING if packed.tokens_lost else logging.INFO,
            "pack: %d of %d examples are longer than %s. With overlong=%r, %d tokens are lost.",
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


def _check_named(length: Mapping[Any, int], overlong: Overlong, shift: bool) -> None:
    if shift:
        raise ValueError(
            'shift=True makes two columns of one length from "tokens", so length must be one '
            f"number, not {length}. Shift other columns in a map."
        )
    if overlong == "split" and len(length) > 1:
        raise ValueError(
            f'overlong="split" cannot tell which parts of {list(length)} belong together. '
            'Use "truncate" or "drop".'
        )


def _check(source: Source, length: RowLength, overlong: Overlong, census: Census) -> None:
    if census.overlong and overlong == "error":
        file, record = first_location(source, census.first_overlong)
        first = f"example {census.first_overlong}" + f" ({file}, record {record})" * bool(file)
        split = '"split", ' * isinstance(length, int)
        raise ValueError(
            f"{census.overlong:,} of {source.size:,} examples are longer than "
            f"length={length}. The first is {first}, and the longest is {census.longest:,} "
            f'long. Raise length, or pass overlong={split}"truncate" or "drop".'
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
            batch.update({name: empty(shape, np.int32) for name in ADDED})
            number_segments(
                segments.counts, segments.sizes, batch["segment_ids"], batch["positions"]
            )
        return batch

    @cached_property
    def spec(self) -> Any:
        columns = self.blanks | dict.fromkeys(ADDED, np.zeros(0, np.int32))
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
