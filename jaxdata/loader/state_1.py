"""Brings a state of format 1, which releases 0.1.0 and 0.2.0 wrote, to the present format.

It held a digest of the data's sizes, and only a part of the order. The rest is decided here as
those releases did.
"""

from typing import Any

from jaxdata.core.source import ENDLESS, Source
from jaxdata.core.view import View
from jaxdata.hashing import digest
from jaxdata.loader.plan import Plan
from jaxdata.order.decision import Decision, decide, shard_shuffle
from jaxdata.order.shuffles import Choices, ShardShuffle
from jaxdata.views.concat import Concat
from jaxdata.views.pack.source import Packed
from jaxdata.views.subset import Subset


def migrated(state: dict[str, Any], plan: Plan, consumed: int) -> dict[str, Any]:
    """The state that the present format would have for the same position."""
    choices, data = state["shuffle"], state["data"]
    if choices["kind"] == "shard":
        ShardShuffle(choices.get("buffer_size"), choices["parallelism"], choices["shift_ratio"])
    # It may be of a dataset that has since joined a mix.
    for identity in (plan.identity, *plan.identity.parts):
        source = identity.source
        examples = None if source.size == ENDLESS else source.size
        if data == {"examples": examples, "digest": digest(_sizes(source, consumed))}:
            if choices["kind"] == "shard" and not (source.mixture or choices["buffer_size"]):
                raise ValueError("The shuffle has no buffer_size.")
            shuffle = _decided(choices, _as_sized_then(source), state["batch_size"])
            return state | {"shuffle": shuffle, "data": identity.after(consumed)}
    return state | {"shuffle": {"kind": "sequential"}}  # Its digest is of other data.


def _decided(choices: Choices, source: Source, batch_size: int) -> Decision:
    if source.mixture:
        parts = [_decided(choices, child, batch_size) for child in source.mixture.children]
        return {"kind": choices["kind"], "parts": parts}
    if choices["kind"] != "auto":
        return decide(choices, source, batch_size)
    order = shard_shuffle(choices, source, batch_size)
    return order if order["large"] else {"kind": "global"}


def _sizes(source: Source, consumed: int) -> Any:
    if mix := source.mixture:
        used = [
            [n, _sizes(child, drawn) if child.mixture else digest(_sizes(child, child.size))]
            for n, drawn in enumerate(mix.schedule.drawn(consumed).tolist())
            for child in [mix.children[n]]
            if drawn
        ]
        # Those releases had no names, and names bring other seeds.
        weights = mix.schedule.described(consumed)
        return {"mix": mix.size, "weights": weights, "of": used}
    beneath = [_sizes(child, child.size) for child in source.children]
    if isinstance(source, Subset):
        return {"rows": source.row_key(), "of": beneath[0]}
    if isinstance(source, Packed):
        return digest([source.length, *source.plan.whole().cut, beneath[0]])
    if isinstance(source, Concat):
        return beneath
    return beneath[0] if beneath else getattr(source, "row_key_in_format_1", source.row_key)()


def _as_sized_then(source: Source) -> Source:
    """A copy that is good for its blocks alone, which are as those releases had them."""
    if isinstance(source, View):
        return source.with_children(map(_as_sized_then, source.children))
    if (blocks := getattr(source, "blocks_in_format_1", None)) is None:
        return source
    format = source.copied()
    format.blocks = blocks
    return format
