"""Decides the order once, for a whole tree of views, from the data's format and sizes.

A *decision* is JSON, and a saved state holds all of it. It has a "kind", and for the shard shuffle
every number that the order follows. That of a mix has a decision for each of its "parts".
"""

import math
from collections.abc import Iterator
from fractions import Fraction
from typing import Any, TypeAlias

import numpy as np

from jaxdata.core.blocks import RANDOM_ACCESS_BYTES, Blocks
from jaxdata.core.source import Source, tree_of
from jaxdata.hashing import derive, digest, part_seed
from jaxdata.indices import Indices
from jaxdata.order.orders import GlobalOrder, Order, SequentialOrder
from jaxdata.order.shard_order import ShardOrder
from jaxdata.order.shuffles import Choices
from jaxdata.runtime.lazy import cached_property

Decision: TypeAlias = dict[str, Any]

_MOST_DEFAULT_LANES = 64
_BUFFER_BYTES = 64 << 20
_MOST_DEFAULT_BUFFER = 1 << 17
_LEAST_BUFFER_A_LANE = 16


def decide(choices: Choices, source: Source, batch_size: int, *, shared: bool = True) -> Decision:
    """Makes the choices that the user left open.

    With `shared`, the datasets of a mix that is too large to read at random share the lanes and
    the buffer that one dataset would get.
    """
    shuffled = list(_shuffled_sources(source))
    total = 0
    if choices["kind"] in ("auto", "shard") and shared and len(shuffled) > 1:
        # Subsets of one dataset may each touch all of its blocks.
        formats = {node for node in tree_of(source) if not node.children}
        total = min(sum(each.blocks.nbytes for each in group) for group in (shuffled, formats))

    def for_source(source: Source) -> Decision:
        if source.mixture:
            return {
                "kind": choices["kind"],
                "parts": list(map(for_source, source.mixture.children)),
            }
        if choices["kind"] in ("sequential", "global"):
            return {"kind": choices["kind"]}
        nbytes, is_crowded = source.blocks.nbytes, total > RANDOM_ACCESS_BYTES
        is_large = nbytes * (len(shuffled) if is_crowded else 1) > RANDOM_ACCESS_BYTES
        if choices["kind"] == "auto" and not is_large:
            return {"kind": "global"}
        share = min(Fraction(nbytes, total), 1) if is_crowded and is_large else Fraction(1)
        return _shard_shuffle(choices, source, batch_size, share) | {"large": is_large}

    return for_source(source)


def _shuffled_sources(source: Source) -> Iterator[Source]:
    if source.mixture:
        for child in source.mixture.children:
            yield from _shuffled_sources(child)
    else:
        yield source


def _shard_shuffle(choices: Choices, source: Source, batch_size: int, share: Any) -> Decision:
    blocks = source.blocks
    lanes = max(int(math.gcd(batch_size, _MOST_DEFAULT_LANES) * share), 1)
    lanes = choices.get("parallelism", lanes)
    fitting = int(_BUFFER_BYTES * share) * source.size // max(blocks.nbytes, 1)
    rows = min(fitting, _MOST_DEFAULT_BUFFER) if blocks.nbytes else _MOST_DEFAULT_BUFFER
    return {
        "kind": "shard",
        "parallelism": lanes,
        "buffer_size": choices.get("buffer_size", max(rows, _LEAST_BUFFER_A_LANE * lanes)),
        "shift_ratio": choices.get("shift_ratio", 0.0),
        "sequential": bool(blocks.sequential),
        "blocks": described(blocks),
    }


def described(blocks: Blocks) -> int | str:
    """The rows of a block, where that says it all, or else a digest.

    A table's blocks follow the size of its columns, so its state can outlive a change of those.
    """
    rows, size = int(blocks.starts[:2][-1]), int(blocks.starts[-1])
    is_even = rows and len(blocks.file_starts) == 2 and len(blocks.starts) - 1 == -(-size // rows)
    if is_even and np.array_equal(blocks.starts[:-1], np.arange(0, size, rows)):
        return rows
    return digest([blocks.starts, blocks.file_starts])


def _joins(decision: Decision) -> int:
    """How many times a job has gone on in a mix around its dataset."""
    return sum(1 + _joins(part) for part in decision.get("parts", ()) if part.get("keeps_seed"))


class OrderTree:
    """The order that a decision stands for. That of a mix is sequential, and has parts."""

    def __init__(self, decision: Decision, source: Source, seed: int) -> None:
        self.decision, self.source, self.seed = decision, source, seed
        # A dataset that joined a mix keeps its seed, from which it may have derived some already.
        base = derive("joined", seed, joins) if (joins := _joins(decision)) else seed
        self._parts = [
            OrderTree(part, child, seed if part.get("keeps_seed") else part_seed(base, number))
            for number, part in enumerate(decision.get("parts", ()))
            for child in [source.mixture.children[number]]
        ]

    def part(self, number: int) -> "OrderTree":
        return self._parts[number]

    def indices(self, epochs: Indices, positions: Indices) -> Indices:
        return self.order.indices(epochs, positions)

    @cached_property
    def order(self) -> Order:
        decision, size = self.decision, self.source.size
        if self._parts or decision["kind"] == "sequential":
            return SequentialOrder()
        if decision["kind"] == "global":
            return GlobalOrder(size, self.seed)
        if isinstance(rows := decision["blocks"], int):
            cuts = np.append(np.arange(0, size, rows), size), np.array([0, size])
        else:
            cuts = self.source.blocks.starts, self.source.blocks.file_starts
        numbers = (decision[n] for n in ("buffer_size", "parallelism", "shift_ratio", "large"))
        return ShardOrder(Blocks(*cuts, sequential=decision["sequential"]), self.seed, *numbers)
