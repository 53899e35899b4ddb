"""Rows of a token stream: windows of one length, or whole documents."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import jax
import numpy as np

from jaxdata.core.batches import Batch, cut
from jaxdata.core.blame import Location
from jaxdata.core.blocks import Blocks
from jaxdata.core.request import Request
from jaxdata.core.source import Source
from jaxdata.errors import DataError
from jaxdata.formats.tokens.shards import Shard
from jaxdata.formats.tokens.stream import Stream
from jaxdata.indices import Array, Indices, place_of, starts_of
from jaxdata.runtime.buffers import empty

_INT32 = np.iinfo(np.int32)
# A block's last target lies in the next block, which costs a fetch. Larger blocks make that rare.
_BLOCK_SCALE = 4


class _TokenRows(Source):
    """Rows that are ranges of a stream. A row belongs to the shard in which it starts."""

    def __init__(self, stream: Stream, shard_rows: Indices) -> None:
        self.stream = stream
        self.files = [shard.file for shard in stream.shards]
        self.shard_rows = shard_rows
        self.size = int(shard_rows.sum())
        self.lookahead = stream.lookahead(self.size)

    @abstractmethod
    def _ranges(self, indices: Indices) -> tuple[Indices, Indices]:
        """Each row's first token, and how many it has."""

    def _tokens(self, request: Request, firsts: Indices, counts: Indices) -> Array:
        """The tokens of one range for each row. They fit an int32."""
        tokens = self.stream.read(firsts, counts, request)
        if not np.can_cast(tokens.dtype, np.int32) and not (
            _INT32.min <= int(tokens.min(initial=0)) <= int(tokens.max(initial=0)) <= _INT32.max
        ):
            place = np.flatnonzero(tokens != tokens.astype(np.int32))[0]
            row, within = place_of(starts_of(counts), place)
            token = firsts[row] + within
            shard = int(self.stream.shard_at(token))
            raise DataError(
                f"The token {tokens[place]} does not fit an int32. "
                f"Is {tokens.dtype} the right dtype?",
                file=self.stream.shards[shard].file.path,
                record=self.locate(int(request.indices[row])).record,
                offset=int(self.stream.byte_of(shard, token)),
            )
        return tokens

    def prefetch(self, request: Request) -> None:
        self.stream.prefetch(*self._ranges(request.indices))

    @cached_property
    def blocks(self) -> Blocks:
        sizes = np.diff(self.stream.starts) * self.stream.dtype.itemsize
        blocks = Blocks.of_files(self.shard_rows, sizes // _BLOCK_SCALE)
        return replace(blocks, nbytes=int(sizes.sum()))

    def locate(self, index: int) -> Location:
        shard, record = place_of(self.blocks.file_starts, index)
        return Location(self.stream.shards[shard].file.path, record)

    def row_key(self) -> Any:
        return {"tokens": self.stream.starts, "rows": self.shard_rows}

    def _joined_stream(self, others: Sequence[Self]) -> tuple[Stream, Indices, Indices] | None:
        """All their shards as one stream, its rows by shard, and where each one's tokens start."""
        members = [self, *others]
        if any(member.stream.dtype != self.stream.dtype for member in members):
            return None
        return (
            Stream([shard for member in members for shard in member.stream.shards]),
            np.concatenate([member.shard_rows for member in members]),
            starts_of([member.stream.size for member in members])[:-1],
        )

    def describe(self) -> str:
        return "tokens"


def windows_of(shards: Sequence[Shard], length: int, eod: int | None) -> Source:
    stream = Stream(shards)
    rows = (stream.size - 1) // length
    if rows < 1:
        raise ValueError(
            f"A row of length={length} needs {length + 1} tokens, and the files hold {stream.size}."
        )
    if eod is not None and eod > min(np.iinfo(stream.dtype).max, _INT32.max):
        raise ValueError(
            f"eod={eod} cannot occur in these files, which hold {stream.dtype} tokens."
        )
    shard_rows = np.diff(np.minimum(-(-stream.starts // length), rows))
    return Windows(stream, shard_rows, length, eod, np.zeros(len(shards), np.int64))


class Windows(_TokenRows):
    """Row i holds `length` + 1 tokens from token i * `length` on, plus its shard's `shifts`."""

    def __init__(
        self, stream: Stream, shard_rows: Indices, length: int, eod: int | None, shifts: Indices
    ) -> None:
        super().__init__(stream, shard_rows)
        self.length = length
        self.eod = eod
        self.shifts = shifts
        self._shard_ends = np.cumsum(shard_rows)

    def _ranges(self, indices: Indices) -> tuple[Indices, Indices]:
        shifts = self.shifts[self._shard_ends.searchsorted(indices, "right")]
        return indices * self.length + shifts, np.full(len(indices), self.length + 1)

    def key(self) -> tuple[Any, ...]:
        return (
            "token_windows-1",
            self.length,
            self.eod,
            self.stream.dtype,
            self.stream.starts,
            self.shifts,
        )

    def read(self, request: Request) -> Batch:
        windows = self._tokens(request, *self._ranges(request.indices)).reshape(len(request), -1)
        with request.report.stage("decode"):
            batch = {name: empty((len(request), self.length), np.int32) for name in self.spec}
            batch["inputs"][:] = windows[:, :-1]
            batch["targets"][:] = windows[:, 1:]
            if self.eod is not None:
                from jaxdata.formats.tokens.kernels import mark_documents

                mark_documents(batch["inputs"], self.eod, batch["segment_ids"], batch["positions"])
        return batch

    @cached_property
    def spec(self) -> Any:
        names = ["inputs", "targets"] + ["segment_ids", "positions"] * (self.eod is not None)
        return dict.fromkeys(names, jax.ShapeDtypeStruct((self.length,), np.int32))

    def row_key(self) -> Any:
        return super().row_key() | {"length": self.length}

    def merged(self, others: Sequence[Self]) -> Source | None:
        alike = all((other.length, other.eod) == (self.length, self.eod) for other in others)
        if not alike or not (whole := self._joined_stream(others)):
            return None
        stream, shard_rows, first_tokens = whole
        members = [self, *others]
        first_rows = starts_of([member.size for member in members])[:-1]
        moves = zip(members, first_tokens - first_rows * self.length, strict=True)
        shifts = np.concatenate([member.shifts + move for member, move in moves])
        return Windows(stream, shard_rows, self.length, self.eod, shifts)


def documents_of(shards: Sequence[Shard]) -> Source:
    stream = Stream(shards)
    tables = [shard.documents for shard in shards if shard.documents is not None]
    return _documents(stream, tables, stream.starts[:-1], np.array([len(t) - 1 for t in tables]))


def _documents(
    stream: Stream, tables: Sequence[Indices], first_tokens: Indices, shard_rows: Indices
) -> Source:
    starts = [table[:-1] + first for table, first in zip(tables, first_tokens, strict=True)]
    return Documents(stream, shard_rows, np.concatenate([*starts, [stream.size]]))


class Documents(_TokenRows):
    """Row i holds the tokens from `starts[i]` to `starts[i + 1]`."""

    def __init__(self, stream: Stream, shard_rows: Indices, starts: Indices) -> None:
        super().__init__(stream, shard_rows)
        self.starts = starts

    def _ranges(self, indices: Indices) -> tuple[Indices, Indices]:
        firsts = self.starts[indices]
        return firsts, self.starts[indices + 1] - firsts

    def read_flat(self, request: Request, skips: Indices, counts: Indices) -> Batch:
        tokens = self._tokens(request, self.starts[request.indices] + skips, counts)
        flat = empty(tokens.shape, np.int32)
        flat[:] = tokens
        return {"tokens": flat}

    def read(self, request: Request) -> Batch:
        _, counts = self._ranges(request.indices)
        flat = self.read_flat(request, np.zeros_like(counts), counts)["tokens"]
        return {"tokens": cut(flat, counts)}

    @cached_property
    def spec(self) -> Any:
        return {"tokens": jax.ShapeDtypeStruct((), np.dtype(object))}

    def key(self) -> tuple[Any, ...]:
        return "token_documents-1", self.starts, self.stream.dtype

    def lengths(self) -> Indices:
        return np.diff(self.starts)

    def merged(self, others: Sequence[Self]) -> Source | None:
        if not (whole := self._joined_stream(others)):
            return None
        stream, shard_rows, first_tokens = whole
        return _documents(stream, [m.starts for m in (self, *others)], first_tokens, shard_rows)
