"""The shard shuffle: well mixed, yet each host reads few blocks at a time, and only its own.

Each epoch lays the records out on a *tape*: files in a random order, and each file's *pieces* (its
blocks, give or take) in a random order. The tape is cut into *lanes*. A lane's pieces are shuffled
again and dealt to *strands*. A *window* takes the next few records from every strand of a lane, and
shuffles them. Position p is the record at depth p // lanes in lane p % lanes.
"""

from collections.abc import Callable
from functools import lru_cache, partial

import numpy as np

from jaxdata.core.blocks import Blocks
from jaxdata.hashing import derive, permutation, scramble
from jaxdata.indices import Indices, group_rows, ranges, starts_of
from jaxdata.order.orders import Order
from jaxdata.runtime.locks import Lock

_STRANDS = 16
# Each strand in a compressed file keeps a decompressor open.
_SEQUENTIAL_STRANDS = 4
_LEAST_PIECES_A_LANE = 64
_MOST_PIECES = 1 << 20
_LEAST_SPAN_DEPTH = 1 << 12
_TAPES_KEPT = 8
_SPANS_KEPT = 8


def file_order(files: int, seed: int, epoch: int, shift_ratio: float) -> Indices:
    """The files' numbers in one epoch's order."""
    return np.roll(permutation(derive("files", seed, epoch), files), -int(shift_ratio * files))


class ShardOrder(Order):
    """With `large`, the data cannot be read at random, and every block stays whole."""

    def __init__(
        self,
        blocks: Blocks,
        seed: int,
        buffer_size: int,
        lanes: int,
        shift_ratio: float,
        large: bool = False,
    ) -> None:
        window = max(-(-buffer_size // lanes), _STRANDS)
        pieces = _Pieces(blocks, lanes, large)
        self.streaming = pieces.are_whole_blocks
        tapes = lru_cache(_TAPES_KEPT)(partial(_Tape, pieces, seed, shift_ratio, window))
        depth = max(4 * window, _LEAST_SPAN_DEPTH)
        self._span_size = depth * lanes
        self._spans = lru_cache(_SPANS_KEPT)(
            lambda epoch, span: _Span(partial(tapes, epoch), pieces, span * depth, depth)
        )
        self._lock = Lock()

    def in_epoch(self, epoch: int, positions: Indices) -> Indices:
        first, last = (int(end) // self._span_size for end in (positions.min(), positions.max()))
        groups = (
            [(first, slice(None))] if first == last else group_rows(positions // self._span_size)
        )
        indices = np.empty_like(positions)
        with self._lock:
            for span, rows in groups:
                offsets = positions[rows] - span * self._span_size
                indices[rows] = self._spans(epoch, span).indices(offsets)
        return indices


class _Pieces:
    """The runs of records that move as one. They are the same in every epoch."""

    def __init__(self, blocks: Blocks, lanes: int, large: bool) -> None:
        self.lanes = lanes
        self.size = int(blocks.starts[-1])
        self.longest_lane = -(-self.size // lanes)
        self.file_lengths = np.diff(blocks.file_starts)
        self.sequential = blocks.sequential and large
        cuts = np.union1d(
            blocks.starts[:: len(blocks.starts) // _MOST_PIECES + 1], blocks.file_starts
        )
        self.are_whole_blocks = large or (
            not blocks.sequential and len(cuts) > lanes * _LEAST_PIECES_A_LANE
        )
        if not self.are_whole_blocks:
            # A short lane of whole blocks would come out much the same in every epoch.
            longest = max(self.size // (lanes * _LEAST_PIECES_A_LANE), 1)
            parts = -(-np.diff(cuts) // longest)
            part_numbers = ranges(np.zeros_like(parts), parts)
            inside = part_numbers * np.repeat(np.diff(cuts), parts) // np.repeat(parts, parts)
            cuts = np.append(np.repeat(cuts[:-1], parts) + inside, self.size)
        self.starts = cuts[:-1]
        self.lengths = np.diff(cuts)
        self.first_of_file = self.starts.searchsorted(blocks.file_starts)


def _shuffle_within(groups: Indices, names: Indices, key: int) -> Indices:
    """An order that sorts by group. Inside each it is random, whichever other groups are there."""
    shuffled = np.argsort(scramble(key, names))
    return shuffled[np.argsort(groups[shuffled], kind="stable")]


class _Tape:
    """The strands of some lanes in one epoch. The cost follows those lanes' files alone."""

    def __init__(
        self,
        pieces: _Pieces,
        seed: int,
        shift_ratio: float,
        window: int,
        epoch: int,
        lanes: tuple[int, ...],
    ) -> None:
        self._lanes = np.array(lanes)
        self._key = derive("windows", seed, epoch)
        self._longest_lane = pieces.longest_lane
        self._window_count = -(-pieces.longest_lane // window)
        self._widest = window + _STRANDS + 1

        files = file_order(len(pieces.file_lengths), seed, epoch, shift_ratio)
        firsts, lengths, owners = self._cut(pieces, files, derive("pieces", seed, epoch))
        dealt = _shuffle_within(owners, firsts, derive("lanes", seed, epoch))
        firsts, lengths = firsts[dealt], lengths[dealt]
        self._piece_starts = starts_of(lengths)

        # Half the pieces run backwards, or a piece's first record would be early in every epoch.
        coins = scramble(derive("directions", seed, epoch), firsts) >> 63
        backwards = coins.astype(bool) & (not pieces.sequential)
        self._directions = np.where(backwards, -1, 1)
        self._origins = firsts + backwards * (lengths - 1)
        self._origins -= self._directions * self._piece_starts[:-1]

        strands = _SEQUENTIAL_STRANDS if pieces.sequential else _STRANDS
        borders = owners.searchsorted([*lanes, pieces.lanes])[:, None]
        dealt_to = borders[:-1] + np.diff(borders, axis=0) * np.arange(strands + 1) // strands
        self._strand_starts = self._piece_starts[dealt_to]

    def _cut(self, pieces: _Pieces, files: Indices, key: int) -> tuple[Indices, Indices, Indices]:
        """The first index, length and lane of each piece, or part of one, in these lanes."""
        whole, rest = divmod(pieces.size, pieces.lanes)
        lane_starts = starts_of(whole + (np.arange(pieces.lanes) < rest))
        file_starts = starts_of(pieces.file_lengths[files])
        lowest = file_starts.searchsorted(lane_starts[self._lanes], "right") - 1
        beyond = file_starts.searchsorted(lane_starts[self._lanes + 1])
        ranks = np.unique(ranges(lowest, np.maximum(beyond - lowest, 0)))

        counts = np.diff(pieces.first_of_file)[files[ranks]]
        numbers = ranges(pieces.first_of_file[files[ranks]], counts)
        laid = numbers[_shuffle_within(np.repeat(ranks, counts), numbers, key)]
        # Where each piece lies on the whole tape, which also holds the files that were left out.
        left_out = file_starts[ranks] - starts_of(pieces.file_lengths[files[ranks]])[:-1]
        places = starts_of(pieces.lengths[laid])[:-1] + np.repeat(left_out, counts)

        cuts = np.sort(np.concatenate([places, lane_starts]), kind="stable")
        owners = lane_starts.searchsorted(cuts[:-1], "right") - 1
        kept = np.flatnonzero((np.diff(cuts) > 0) & np.isin(owners, self._lanes))
        inside = places.searchsorted(cuts[kept], "right") - 1
        firsts = pieces.starts[laid[inside]] + cuts[kept] - places[inside]
        return firsts, np.diff(cuts)[kept], owners[kept]

    def fill(self, table: Indices, depth: int) -> None:
        """Writes the lanes' indices, from `depth` on, into their rows of `table`."""
        count, longest, lanes = self._window_count, self._longest_lane, self._lanes
        # Rounding in each strand starts a window up to one record a strand before its even share.
        first = depth * count // longest
        last = -(-(depth + table.shape[1] + _STRANDS + 1) * count // max(longest - 1, 1))
        windows = np.arange(first, min(last, count) + 1)

        strand_starts = self._strand_starts[:, None]
        taken = (np.diff(strand_starts) * (windows / count)[:, None]).astype(np.int64)
        draws = np.diff(taken, axis=1)
        places = ranges((strand_starts[..., :-1] + taken[:, :-1]).ravel(), draws.ravel())
        piece = self._piece_starts.searchsorted(places, "right") - 1
        indices = self._origins[piece] + self._directions[piece] * places

        sizes = draws.sum(axis=2)
        names = (lanes[:, None] * count + windows[:-1]).ravel()
        indices = indices[self._shuffle_windows(names, sizes.ravel())]
        by_lane = np.split(indices, np.cumsum(sizes.sum(axis=1))[:-1])
        for lane, start, run in zip(lanes, taken[:, 0].sum(axis=1), by_lane, strict=True):
            wanted = run[depth - start :][: table.shape[1]]
            table[lane, : len(wanted)] = wanted

    def _shuffle_windows(self, names: Indices, sizes: Indices) -> Indices:
        """An order of consecutive windows' records that is random inside each window."""
        columns = np.arange(sizes.max(), dtype=np.uint64)
        low_bits = np.uint64((1 << self._widest.bit_length()) - 1)
        words = scramble(scramble(self._key, names)[:, None], columns) & ~low_bits | columns
        real = columns < sizes[:, None]
        words[~real] = np.iinfo(np.uint64).max
        words.sort(axis=1)
        order: Indices = (words & low_bits).view(np.int64) + starts_of(sizes)[:-1, None]
        return order[real]


class _Span:
    """The indices of a run of positions. Only the lanes that are asked for get worked out."""

    def __init__(
        self, tape_of: Callable[[tuple[int, ...]], _Tape], pieces: _Pieces, depth: int, length: int
    ) -> None:
        self._tape_of = tape_of
        self._depth = depth
        self._table = np.empty((pieces.lanes, min(length, pieces.longest_lane - depth)), np.int64)
        self._missing = np.ones(pieces.lanes, bool)

    def indices(self, offsets: Indices) -> Indices:
        count, length = self._table.shape
        depths = offsets // count
        lanes = offsets - depths * count
        if self._missing.any():
            needed = np.flatnonzero(self._missing & (np.bincount(lanes, minlength=count) > 0))
            if needed.size:
                self._tape_of(tuple(needed.tolist())).fill(self._table, self._depth)
                self._missing[needed] = False
        indices: Indices = self._table.ravel()[lanes * length + depths]
        return indices
