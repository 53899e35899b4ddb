"""A digest of a few rows, by which a saved state knows data whose files would not tell."""

import hashlib
from collections.abc import Iterator

import numpy as np

from jaxdata.indices import Indices


def sampled_indices(size: int, count: int = 8) -> Indices:
    """The first row, the last, and some between."""
    return np.unique(np.arange(min(count, size)) * (size - 1) // max(min(count, size) - 1, 1))


def digest_of_values(values: object) -> str:
    return hashlib.sha256(b"".join(_pieces(values))).hexdigest()[:32]


def _pieces(value: object) -> Iterator[bytes]:
    if isinstance(value, list) or (isinstance(value, np.ndarray) and value.dtype.hasobject):
        yield b"["
        for item in value:
            yield from _pieces(item)
        yield b"]"
    elif isinstance(value, np.ndarray | np.generic):
        yield value.tobytes()
    else:
        yield (value if isinstance(value, bytes) else ascii(value).encode()) + b"\0"
