"""The shard shuffle: well mixed, yet each host reads few blocks at a time, and only its own.

Each epoch lays the records out on a *tape*: files in a random order, and each file's *pieces* (its
blocks, give or take) in a random order. The tape is cut into *lanes*. A lane's pieces are shuffled
again and dealt to *strands*. A *window* takes the next few records from every strand of a lane, and
shuffles them. Position p is the record at depth p // lanes in lane p % lanes.
"""

import threading
from functools import lru_cache, partial

import numpy as np

from jaxdata.dataset.batches import Indices
from jaxdata.dataset.blocks import RANDOM_ACCESS_BYTES, Blocks, ranges, starts_of
from jaxdata.dataset.concat import group_rows
from jaxdata.hashing import derive, permutation, scramble
from jaxdata.order.orders import Order

_STRANDS = 16
# Each strand in a compressed file keeps a decompressor open.
_SEQUENTIAL_STRANDS = 4
_LEAST_PIECES_A_LANE = 64
_MOST_PIECES = 1 << 20
_LEAST_SPAN_POSITIONS = 1 << 16


def file_order(files: int, seed: int, epoch: int, shift_ratio: float) -> Indices:
    """The files' numbers in one epoch's order."""
    return np.roll(permutation(derive("files", seed, epoch), files), -int(shift_ratio * files))


class ShardOrder(Order):
    def __init__(
        self, blocks: Blocks, seed: int, buffer_size: int, lanes: int, shift_ratio: float
    ) -> None:
        window = max(-(-buffer_size // lanes), _STRANDS)
        pieces = _Pieces(blocks, lanes)
        self.streaming = pieces.are_whole_blocks
        tapes = lru_cache(3)(partial(_Tape, pieces, seed, shift_ratio, window))
        depth = max(4 * window, _LEAST_SPAN_POSITIONS // lanes)
        self._span_size = depth * lanes
        self._spans = lru_cache(8)(lambda epoch, span: _Span(tapes(epoch), span * depth, depth))
        self._lock = threading.Lock()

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

    def __init__(self, blocks: Blocks, lanes: int) -> None:
        self.lanes = lanes
        self.size = int(blocks.starts[-1])
        self.file_count = len(blocks.file_starts) - 1
        self.sequential = blocks.sequential and blocks.nbytes > RANDOM_ACCESS_BYTES
        cuts = np.union1d(
            blocks.starts[:: len(blocks.starts) // _MOST_PIECES + 1], blocks.file_starts
        )
        self.are_whole_blocks = blocks.nbytes > RANDOM_ACCESS_BYTES or (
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
        self.files = blocks.file_starts.searchsorted(self.starts, "right") - 1


def _shuffle_within(groups: Indices, key: int) -> Indices:
    """An order that sorts by group, and is random inside each."""
    shuffled = permutation(key, len(groups))
    return shuffled[np.argsort(groups[shuffled], kind="stable")]


class _Tape:
    """One epoch's lanes and strands."""

    def __init__(
        self, pieces: _Pieces, seed: int, shift_ratio: float, window: int, epoch: int
    ) -> None:
        self.lanes = lanes = pieces.lanes
        self._key = derive("windows", seed, epoch)
        self.longest_lane = -(-pieces.size // lanes)
        self._window_count = -(-self.longest_lane // window)
        self._widest = window + _STRANDS + 1
        lane_starts = starts_of(pieces.size // lanes + (np.arange(lanes) < pieces.size % lanes))

        file_ranks = np.argsort(file_order(pieces.file_count, seed, epoch, shift_ratio))
        laid = _shuffle_within(file_ranks[pieces.files], derive("pieces", seed, epoch))
        laid_starts = starts_of(pieces.lengths[laid])

        # Split the pieces that lie across two lanes, then shuffle each lane.
        cuts = np.union1d(laid_starts, lane_starts)
        whole = laid_starts.searchsorted(cuts[:-1], "right") - 1
        firsts = pieces.starts[laid[whole]] + cuts[:-1] - laid_starts[whole]
        owners = lane_starts.searchsorted(cuts[:-1], "right") - 1
        dealt = _shuffle_within(owners, derive("lanes", seed, epoch))
        firsts, lengths = firsts[dealt], np.diff(cuts)[dealt]
        self._piece_starts = starts_of(lengths)

        # Half the pieces run backwards, or a piece's first record would be early in every epoch.
        coins = scramble(derive("directions", seed, epoch), firsts) >> 63
        backwards = coins.astype(bool) & (not pieces.sequential)
        self._directions = np.where(backwards, -1, 1)
        self._origins = firsts + backwards * (lengths - 1)
        self._origins -= self._directions * self._piece_starts[:-1]

        strands = _SEQUENTIAL_STRANDS if pieces.sequential else _STRANDS
        borders = self._piece_starts.searchsorted(lane_starts)[:, None]
        dealt_to = borders[:-1] + np.diff(borders, axis=0) * np.arange(strands + 1) // strands
        self._strand_starts = self._piece_starts[dealt_to]

    def fill(self, table: Indices, lanes: Indices, depth: int) -> None:
        """Writes the indices of `lanes`, from `depth` on, into their columns of `table`."""
        count, longest = self._window_count, self.longest_lane
        # Rounding in each strand starts a window up to one record a strand before its even share.
        first = depth * count // longest
        last = -(-(depth + len(table) + _STRANDS + 1) * count // max(longest - 1, 1))
        windows = np.arange(first, min(last, count) + 1)

        strand_starts = self._strand_starts[lanes, None]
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
            wanted = run[depth - start :][: len(table)]
            table[: len(wanted), lane] = wanted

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

    def __init__(self, tape: _Tape, depth: int, length: int) -> None:
        self._tape = tape
        self._depth = depth
        self._table = np.empty((min(length, tape.longest_lane - depth), tape.lanes), np.int64)
        self._missing = np.ones(tape.lanes, bool)

    def indices(self, offsets: Indices) -> Indices:
        if self._missing.any():
            asked = np.bincount(offsets % self._tape.lanes, minlength=self._tape.lanes) > 0
            if (lanes := np.flatnonzero(asked & self._missing)).size:
                self._tape.fill(self._table, lanes, self._depth)
                self._missing[lanes] = False
        return self._table.ravel()[offsets]
