"""The sequential and the global order.

Words used throughout: an *index* names an example in a dataset. An *epoch* lists every index once,
and a *position* is a place in that list. A *step* is a batch's number, and a *row* a place in it.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import numpy as np

from jaxdata.hashing import derive, permutation, scramble
from jaxdata.indices import Array, Indices, group_rows

# Up to this size sorting is quicker than the cipher, and exactly uniform where a cipher is not.
_MOST_SORTED = 1 << 17
_ROUNDS = 6
# A round is three times as quick from a table. This length serves 268 million rows.
_LONGEST_TABLE = 1 << 14
_EPOCHS_KEPT = 4


class Order(ABC):
    """Maps the positions of each epoch to indices, one to one."""

    # Whether it is done with a block, for the epoch, once it has gone through it.
    streaming = False

    @abstractmethod
    def in_epoch(self, epoch: int, positions: Indices) -> Indices: ...

    def indices(self, epochs: Indices, positions: Indices) -> Indices:
        if epochs.min() == epochs.max():
            return self.in_epoch(int(epochs[0]), positions)
        indices = np.empty_like(positions)
        for epoch, rows in group_rows(epochs):
            indices[rows] = self.in_epoch(epoch, positions[rows])
        return indices


class SequentialOrder(Order):
    streaming = True

    def in_epoch(self, epoch: int, positions: Indices) -> Indices:
        return positions

    def indices(self, epochs: Indices, positions: Indices) -> Indices:
        return positions


class GlobalOrder(Order):
    """A new permutation of the whole dataset each epoch, in constant memory."""

    def __init__(self, size: int, seed: int) -> None:
        self._shuffle_of = lru_cache(_EPOCHS_KEPT)(partial(_shuffle_of, size, seed))

    def in_epoch(self, epoch: int, positions: Indices) -> Indices:
        return self._shuffle_of(epoch)(positions)


def _shuffle_of(size: int, seed: int, epoch: int) -> Callable[[Indices], Indices]:
    key = derive("global shuffle", seed, epoch)
    return permutation(key, size).take if size <= _MOST_SORTED else _Cipher(key, size)


class _Cipher:
    """A Feistel network on the smallest square of at least `size` values."""

    def __init__(self, key: int, size: int) -> None:
        self._size = size
        self._side = side = math.isqrt(size - 1) + 1
        self._rounds = [partial(_noise, each, side) for each in scramble(key, np.arange(_ROUNDS))]
        self._word: Any = np.uint64
        if side <= _LONGEST_TABLE:
            self._word = np.uint32
            tables = [noise(np.arange(side, dtype=np.uint64)) for noise in self._rounds]
            self._rounds = [partial(table.astype(np.uint32).take, mode="clip") for table in tables]

    def __call__(self, positions: Indices) -> Indices:
        indices = self._encipher(positions)
        # The square is a little larger than the dataset. Walk on until back inside.
        while (outside := np.flatnonzero(indices >= self._size)).size:
            indices[outside] = self._encipher(indices[outside])
        return indices

    def _encipher(self, values: Indices) -> Indices:
        side, right = self._word(self._side), values.astype(self._word)
        left = right // side
        right -= left * side
        for noise in self._rounds:
            left += noise(right)
            # Modulo `side` without a division: below it, the subtraction wraps to a huge number.
            left, right = right, np.minimum(left, left - side)
        indices: Indices = (left * side + right).astype(np.int64)
        return indices


def _noise(key: np.uint64, side: int, values: Array) -> Array:
    """One round's random number below `side` for each value."""
    noise = values + key
    noise *= 0xBF58476D1CE4E5B9
    noise ^= noise >> 29
    noise *= 0x94D049BB133111EB
    noise >>= 32
    noise *= side
    noise >>= 32
    return noise
