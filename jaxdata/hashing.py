"""The hashes behind every random choice.

They are written out here because saved states depend on them, and numpy does not promise that its
generators give the same numbers in every release.
"""

import functools
import hashlib
import json
from typing import Any

import numpy as np
from numpy.typing import NDArray

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def derive(*parts: int | str) -> int:
    """A 64-bit key that is unrelated to the key of any other sequence of parts."""
    text = "\0".join(map(str, parts)).encode()
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), "little")


@functools.lru_cache(4096)
def part_seed(seed: int, label: int | str) -> int:
    """The seed of one dataset in a mix, by its number or its name."""
    return derive("mix", seed, label)


def scramble(key: int | NDArray[np.uint64], counters: NDArray[Any]) -> NDArray[np.uint64]:
    """A random word for each counter, by SplitMix64. Under one key, no two are equal."""
    words: NDArray[np.uint64] = counters.astype(np.uint64) * _GOLDEN + np.asarray(key, np.uint64)
    words ^= words >> 30
    words *= 0xBF58476D1CE4E5B9
    words ^= words >> 27
    words *= 0x94D049BB133111EB
    words ^= words >> 31
    return words


def permutation(key: int, size: int) -> NDArray[np.int64]:
    """A uniformly random order of `range(size)`."""
    # Sorting values is several times faster than argsort, so each index rides in the low bits.
    indices = np.arange(size, dtype=np.uint64)
    low_bits = np.uint64((1 << size.bit_length()) - 1)
    words = scramble(key, indices) & ~low_bits | indices
    words.sort()
    return (words & low_bits).view(np.int64)


def digest(value: Any, digits: int = 16) -> str:
    """A short fingerprint of a JSON-able value, which may hold integer arrays."""

    def encode(array: Any) -> str:
        return hashlib.sha256(np.ascontiguousarray(array, "<i8").data).hexdigest()

    text = json.dumps(value, sort_keys=True, default=encode)
    return hashlib.sha256(text.encode()).hexdigest()[:digits]
