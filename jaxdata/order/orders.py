"""The sequential and the global order.

Words used throughout: an *index* names an example in a dataset. An *epoch* lists every index once,
and a *position* is a place in that list. A *step* is a batch's number, and a *row* a place in it.
"""

import math
from abc import ABC, abstractmethod
from functools import lru_cache, partial

import numpy as np

from jaxdata.hashing import derive, permutation, scramble
from jaxdata.indices import Indices, group_rows

# Up to this size sorting is quicker than the cipher, and exactly uniform where a cipher is not.
_MOST_SORTED = 1 << 17
_ROUNDS = 6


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
        self._size = size
        self._seed = seed
        self._sorted = lru_cache(4)(partial(permutation, size=size))

    def in_epoch(self, epoch: int, positions: Indices) -> Indices:
        key = derive("global shuffle", self._seed, epoch)
        if self._size <= _MOST_SORTED:
            return self._sorted(key)[positions]
        indices = _encipher(key, self._size, positions)
        # The cipher's domain is a little larger than the dataset. Walk on until back inside.
        while (outside := np.flatnonzero(indices >= self._size)).size:
            indices[outside] = _encipher(key, self._size, indices[outside])
        return indices


def _encipher(key: int, size: int, values: Indices) -> Indices:
    """A Feistel network that permutes the smallest square of at least `size` values."""
    side = math.isqrt(size - 1) + 1
    left = values.astype(np.uint64) // side
    right = values.astype(np.uint64) - left * side
    for round_key in scramble(key, np.arange(_ROUNDS)):
        noise = right + round_key
        noise *= 0xBF58476D1CE4E5B9
        noise ^= noise >> 29
        noise *= 0x94D049BB133111EB
        noise >>= 32
        noise *= side
        noise >>= 32
        left += noise
        # Modulo `side` without a division: below it, the subtraction wraps to a huge number.
        left, right = right, np.minimum(left, left - side)
    return (left * side + right).astype(np.int64)
