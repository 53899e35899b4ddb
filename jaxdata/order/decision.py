"""Decides the order once, for a whole tree of views, from the data's format and sizes.

A *decision* is JSON, and a saved state holds all of it. It has a "kind", and every number that the
order follows. That of a mix has a decision for each of its "parts".
"""

import math
from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np

from jaxdata.core.blocks import RANDOM_ACCESS_BYTES, Blocks
from jaxdata.core.source import Source, tree_of
from jaxdata.hashing import derive, digest, part_seed
from jaxdata.indices import Array, Indices
from jaxdata.order.orders import GlobalOrder, Order, SequentialOrder
from jaxdata.order.shard_order import ShardOrder
from jaxdata.order.shuffles import Choices
from jaxdata.order.stream_order import StreamOrder
from jaxdata.runtime.lazy import cached_property

Decision: TypeAlias = dict[str, Any]

_BUFFER_BYTES = 64 << 20
_MOST_EPISODE_BUFFER_BYTES = 512 << 20
_MOST_DEFAULT_BUFFER = 1 << 17
_MOST_SHARD_LANES = 64
_LEAST_SHARD_BUFFER_A_LANE = 16

_STREAMS = 256
# With fewer files than this share of the streams, or than 4, a device would see too few of them.
_LEAST_FILES_A_STREAM, _LEAST_FILES = 1 / 4, 4
_LEAST_SEQUENTIAL_STREAMS = 16
_LEAST_BUFFER_A_STREAM = 4
_PIECE_BYTES = 4 << 20
_LEAST_PIECES_A_STREAM = 4
_MOST_PIECES = 1 << 18
_SPANS_BYTES = 256 << 20
_SPANS_A_PIECE = 4
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def decide(choices: Choices, source: Source, batch_size: int) -> Decision:
    """Makes the choices that the user left open."""
    kind, shuffled = choices["kind"], list(_shuffled_sources(source))
    crowd = 1
    if kind == "auto" and len(shuffled) > 1:
        # Subsets of one dataset may each touch all of its blocks.
        formats = {node for node in tree_of(source) if not node.children}
        if all(_nbytes(*group) > RANDOM_ACCESS_BYTES for group in (formats, shuffled)):
            crowd = len(shuffled)

    def for_source(part: Source, share: float) -> Decision:
        if mix := part.mixture:
            shares = mix.schedule.largest_shares * share / math.fsum(mix.schedule.largest_shares)
            return of_mix(kind, list(map(for_source, mix.children, shares.tolist())))
        if kind == "shard":
            return shard_shuffle(choices, part, batch_size)
        if kind == "stream" or (kind == "auto" and _nbytes(part) * crowd > RANDOM_ACCESS_BYTES):
            return _stream_shuffle(choices, part, batch_size if part is source else None, share)
        return {"kind": "global" if kind == "auto" else kind}

    return for_source(source, 1.0)


def of_mix(kind: str, parts: list[Decision]) -> Decision:
    """With "by_lane", the rows of each batch are sorted, so that hosts keep to their own lanes."""
    has_lanes = any(each["kind"] == "stream" or "by_lane" in each for each in parts)
    return {"kind": kind, "parts": parts} | ({"by_lane": True} if has_lanes else {})


def _nbytes(*sources: Source) -> int:
    return sum(source.pieces.blocks.nbytes for source in sources)


def _shuffled_sources(source: Source) -> Iterator[Source]:
    if source.mixture:
        for child in source.mixture.children:
            yield from _shuffled_sources(child)
    else:
        yield source


def _default_buffer(blocks: Blocks, least_bytes: int = 0) -> int:
    fitting = max(_BUFFER_BYTES, least_bytes) * int(blocks.starts[-1]) // max(blocks.nbytes, 1)
    return min(fitting, _MOST_DEFAULT_BUFFER) if blocks.nbytes else _MOST_DEFAULT_BUFFER


def shard_shuffle(choices: Choices, source: Source, batch_size: int) -> Decision:
    blocks = source.blocks
    lanes = choices.get("parallelism", math.gcd(batch_size, _MOST_SHARD_LANES))
    buffer = max(_default_buffer(blocks), _LEAST_SHARD_BUFFER_A_LANE * lanes)
    return {
        "kind": "shard",
        "parallelism": lanes,
        "buffer_size": choices.get("buffer_size", buffer),
        "shift_ratio": choices.get("shift_ratio", 0.0),
        "sequential": bool(blocks.sequential),
        "blocks": described(blocks),
        "large": blocks.nbytes > RANDOM_ACCESS_BYTES,
    }


def _stream_shuffle(
    choices: Choices, source: Source, batch_size: int | None, share: float
) -> Decision:
    """A part of a mix has no batch size, and a `share` of the streams and the buffer."""
    pieces = source.pieces
    blocks, asked = pieces.blocks, choices.get("parallelism", 0)
    count = len(blocks.starts) - 1
    wanted = max(round(_STREAMS * share), 2)
    fewest = max(math.ceil(wanted * _LEAST_FILES_A_STREAM), _LEAST_FILES)
    whole_files = pieces.scanned_files >= fewest
    if whole_files or blocks.sequential:  # A stream that starts inside one reads all before it.
        least = min(fewest, _LEAST_SEQUENTIAL_STREAMS)
        wanted = min(wanted, pieces.scanned_files if whole_files else max(count, least))
    if batch_size is None:
        lanes = streams = max(wanted, round(asked * share))
    else:
        lanes = asked or math.gcd(batch_size, 1 << wanted.bit_length() - 1)
        streams = min(wanted, _SPANS_BYTES // max(pieces.span_bytes, 1))
        streams = max(streams // lanes, 1) * lanes
    # A piece of packed rows ends inside a block, which the next piece must read again.
    piece_bytes = _SPANS_A_PIECE * pieces.span_bytes if blocks.sequential else _PIECE_BYTES
    run = piece_bytes * count // max(blocks.nbytes, 1)
    run = max(min(run, count // (streams * _LEAST_PIECES_A_STREAM)), count // _MOST_PIECES, 1)
    # With less than an episode a stream, all would go through theirs from start to end, in step.
    episodes = min(streams * pieces.episode_bytes / (share or 1), _MOST_EPISODE_BUFFER_BYTES)
    buffer = int(_default_buffer(blocks, int(episodes)) * share)
    buffer = max(buffer, _LEAST_BUFFER_A_STREAM * streams)
    return {
        "kind": "stream",
        "parallelism": lanes,
        "streams": streams,
        "buffer_size": choices.get("buffer_size", buffer),
        "run": run,
        "whole_files": whole_files,
        "blocks": described(pieces.cut(run, whole_files)),
    }


def blocks_of(decision: Decision, source: Source) -> Blocks:
    """What the order of a shard shuffle or a stream shuffle moves about."""
    if isinstance(rows := decision["blocks"], int):
        size = source.size
        return Blocks(np.append(np.arange(0, size, rows), size), np.array([0, size]))
    if decision["kind"] == "shard":
        return source.blocks
    return source.pieces.cut(decision["run"], decision["whole_files"])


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
            OrderTree(part, child, seed if part.get("keeps_seed") else part_seed(base, label))
            for number, part in enumerate(decision.get("parts", ()))
            for child, label in [(source.mixture.children[number], source.mixture.labels[number])]
        ]

    def part(self, number: int) -> "OrderTree":
        return self._parts[number]

    def indices(self, epochs: Indices, positions: Indices) -> Indices:
        return self.order.indices(epochs, positions)

    @cached_property
    def streaming(self) -> bool:
        return any(part.streaming for part in self._parts) if self._parts else self.order.streaming

    @cached_property
    def streams(self) -> int:
        return sum(part.streams for part in self._parts) or self.decision.get("streams", 0)

    def seats(self, epochs: Indices, positions: Indices) -> Array:
        """Numbers to sort a mix's batch by, so that each lane keeps to about the same rows.

        The lanes of each part lie evenly over the batch, and so do any that follow one another.
        """
        if not self._parts:
            lanes = self.decision.get("parallelism", self.source.size)
            found: Array = (positions % lanes).astype(np.uint64) * _GOLDEN + self._first_seat
            return found
        mix, seats = self.source.mixture, np.empty(len(positions), np.uint64)
        for number, rows, counts in mix.schedule.scattered(epochs * mix.size + positions):
            seats[rows] = self._parts[number].seats(*np.divmod(counts, mix.children[number].size))
        return seats

    @cached_property
    def _first_seat(self) -> np.uint64:
        return np.uint64(derive("seats", self.seed))

    @cached_property
    def order(self) -> Order:
        decision, source = self.decision, self.source
        if self._parts or decision["kind"] == "sequential":
            return SequentialOrder()
        if decision["kind"] == "global":
            return GlobalOrder(source.size, self.seed)
        blocks = blocks_of(decision, source)
        numbers = self.seed, decision["buffer_size"], decision["parallelism"]
        if decision["kind"] == "stream":
            return StreamOrder(blocks.starts, source.pieces.rows, *numbers, decision["streams"])
        blocks = Blocks(blocks.starts, blocks.file_starts, sequential=decision["sequential"])
        return ShardOrder(blocks, *numbers, decision["shift_ratio"], decision["large"])
