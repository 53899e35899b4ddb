"""The tokens of many shards, as one run."""

from collections.abc import Sequence

import numpy as np

from jaxdata.core.request import Request
from jaxdata.formats.tokens.shards import Shard
from jaxdata.indices import Array, Indices, ranges, starts_of
from jaxdata.storage.range_reader import RangeReader


class Stream:
    """Reads ranges of tokens, which may cross from one shard into the next."""

    def __init__(self, shards: Sequence[Shard]) -> None:
        self.shards = [shard._replace(documents=None) for shard in shards]
        self.dtype = shards[0].dtype
        self.starts = starts_of([shard.tokens for shard in shards])
        self.size = int(self.starts[-1])
        self._contents = RangeReader([shard.file for shard in shards])
        # The byte at which each file would hold the stream's first token.
        self._origins = (
            np.array([s.offset for s in shards]) - self.starts[:-1] * self.dtype.itemsize
        )

    def shard_at(self, tokens: Indices) -> Indices:
        return self.starts[1:-1].searchsorted(tokens, "right")

    def byte_of(self, shard: int | Indices, tokens: Indices) -> Indices:
        offsets: Indices = self._origins[shard] + tokens * self.dtype.itemsize
        return offsets

    def _spans(self, firsts: Indices, counts: Indices) -> tuple[Indices, Indices, Indices]:
        shards, ends = self.shard_at(firsts), firsts + counts
        if np.any(ends > self.starts[1:][shards]):
            touched = np.maximum(self.shard_at(ends - 1) - shards + 1, 1)
            shards = ranges(shards, touched)
            firsts = np.maximum(np.repeat(firsts, touched), self.starts[shards])
            counts = np.minimum(np.repeat(ends, touched), self.starts[shards + 1]) - firsts
        return shards, self.byte_of(shards, firsts), counts * self.dtype.itemsize

    def read(self, firsts: Indices, counts: Indices, request: Request) -> Array:
        """The tokens of these ranges, end to end, in the files' dtype."""
        return self._contents.read(
            *self._spans(firsts, counts), request.report, request.streaming
        ).data.view(self.dtype)

    def prefetch(self, firsts: Indices, counts: Indices) -> None:
        self._contents.prefetch(*self._spans(firsts, counts))

    def lookahead(self, rows: int) -> int:
        return self._contents.lookahead(rows)
