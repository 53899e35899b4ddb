"""A Megatron index: each sequence's length and place, and each document's first sequence."""

import struct
from typing import Any

import numpy as np

from jaxdata.errors import DataError
from jaxdata.indices import Indices, starts_of
from jaxdata.storage.file import File

_HEADER = struct.Struct("<9sQBQQ")
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_FIRST_BYTES = 64 << 10


class MegatronIndex:
    """Reads only the start of the file, unless it is to have the `whole` of it at hand."""

    def __init__(self, file: File, whole: bool = False) -> None:
        self.file = file
        self._start = file.read(0, None if whole else _FIRST_BYTES)
        head = self._start[: _HEADER.size]
        self._require(head.startswith(b"MMIDIDX\0\0"), f"it starts with {head[:9]!r}")
        self._require(len(head) == _HEADER.size, "it is cut short")
        _, version, code, self._sequences, borders = _HEADER.unpack(head)
        self._require(version == 1, f"its version is {version}, not 1")
        self._require(code in _DTYPES, f"its dtype code, {code}, stands for no integer type")
        self.dtype, self.documents = np.dtype(_DTYPES[code]), borders - 1
        self._offsets_at = _HEADER.size + 4 * self._sequences
        self._borders_at = self._offsets_at + 8 * self._sequences
        # A multimodal index ends with one more byte for each sequence.
        rest = file.size - self._borders_at - 8 * borders
        self._require(rest in (0, self._sequences), "its size is not as it says")
        # The last sequence tells where the tokens end.
        last = min(self._sequences, 1)
        end = int(self._table(self._borders_at - 8, "<i8", last).sum()) // self.dtype.itemsize
        self.tokens = end + int(self._table(self._offsets_at - 4, "<i4", last).sum())
        self._start = self._start if whole else b""

    def _require(self, condition: Any, problem: str) -> None:
        if not condition:
            raise DataError(f"It is no valid Megatron index: {problem}.", file=self.file.path)

    def _table(self, offset: int, kind: str, count: int) -> Indices:
        if offset + (size := count * np.dtype(kind).itemsize) <= len(self._start):
            return np.frombuffer(self._start, kind, count, offset)
        return np.frombuffer(self.file.read(offset, size), kind)

    def starts(self, first: int, stop: int) -> Indices:
        """The first token of each of these documents, and then where the last one ends."""
        in_order = "its documents do not cover its sequences in order"
        self._require(self.documents >= 0, in_order)
        firsts = self._table(self._borders_at + 8 * first, "<i8", stop - first + 1)
        low, high = firsts[[0, -1]].tolist()
        is_inside = 0 <= low <= high <= self._sequences and np.all(firsts[:-1] <= firsts[1:])
        covers = (first or not low) and (stop < self.documents or high == self._sequences)
        self._require(is_inside and covers, in_order)
        lengths = self._table(_HEADER.size + 4 * low, "<i4", high - low)
        self._require(lengths.min(initial=0) >= 0, "a sequence has a negative length")
        # With the next one's place, so that neighbouring runs of documents are known to meet.
        offsets = self._table(
            self._offsets_at + 8 * low, "<i8", min(high + 1, self._sequences) - low
        )
        before = int(offsets[0]) // self.dtype.itemsize if len(offsets) else self.tokens
        starts = starts_of(lengths) + before * bool(low)
        follow = np.array_equal(offsets, starts[: len(offsets)] * self.dtype.itemsize)
        self._require(
            follow and 0 <= starts[0] <= starts[-1] <= self.tokens,
            "its sequences do not follow one another",
        )
        return np.asarray(starts[firsts - low])
