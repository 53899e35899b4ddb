"""The tokens of many shards laid end to end, as windows of one length or as whole documents."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import jax
import numpy as np

from jaxdata.core.batches import Batch, cut
from jaxdata.core.blocks import Blocks
from jaxdata.core.request import Request
from jaxdata.core.source import Source
from jaxdata.formats.sharded import OBJECT_ROW, ShardedFiles
from jaxdata.formats.tokens.shards import Shard
from jaxdata.indices import Array, Indices, place_of, ranges, starts_of
from jaxdata.runtime.buffers import empty
from jaxdata.runtime.lazy import cached_property
from jaxdata.storage.manifest import confirm

_INT32 = np.iinfo(np.int32)
# A block's last target lies in the next block, which costs a fetch. Larger blocks make that rare.
_BLOCK_SCALE = 4


class _TokenRows(ShardedFiles):
    """A row belongs to the shard in which it starts, and may run on into the next ones."""

    def __init__(self, shards: Sequence[Shard], counts: Indices) -> None:
        super().__init__([shard.file for shard in shards], counts)
        self.shards = [shard._replace(documents=None) for shard in shards]
        self.dtype = shards[0].dtype
        self.token_starts = starts_of([shard.tokens for shard in shards])
        # The byte at which each file would hold the very first token.
        offsets = np.array([shard.offset for shard in shards])
        self._origins = offsets - self.token_starts[:-1] * self.dtype.itemsize
        self._unconfirmed = {n for n, shard in enumerate(shards) if shard.claimed}

    def _confirm(self, numbers: Indices) -> None:
        """Checks the files that are read for the first time against their manifest."""
        if self._unconfirmed and (new := self._unconfirmed.intersection(numbers.tolist())):
            confirm(file for number in new for file in self.shards[number].claimed)
            self._unconfirmed -= new

    @abstractmethod
    def _token_ranges(self, indices: Indices) -> tuple[Indices, Indices]:
        """Each row's first token, and how many it has."""

    def _ranges(self, indices: Indices) -> Sequence[Indices]:
        return self._in_files(*self._token_ranges(indices))

    def _in_files(self, firsts: Indices, counts: Indices) -> Sequence[Indices]:
        """Ranges of tokens as ranges of bytes, which are cut where a file ends."""
        starts, ends = self.token_starts, firsts + counts
        numbers = starts[1:-1].searchsorted(firsts, "right")
        if np.any(ends > starts[1:][numbers]):
            touched = np.maximum(starts[1:-1].searchsorted(ends - 1, "right") - numbers + 1, 1)
            numbers = ranges(numbers, touched)
            firsts = np.maximum(np.repeat(firsts, touched), starts[numbers])
            counts = np.minimum(np.repeat(ends, touched), starts[numbers + 1]) - firsts
        width = self.dtype.itemsize
        return numbers, self._origins[numbers] + firsts * width, counts * width

    def _tokens(self, request: Request, firsts: Indices, counts: Indices) -> Array:
        """The tokens of one range for each row, end to end. They fit an int32."""
        found = self._in_files(firsts, counts)
        self._confirm(found[0])
        tokens = self._read_ranges(found, request).data.view(self.dtype)
        if not np.can_cast(tokens.dtype, np.int32) and not (
            _INT32.min <= int(tokens.min(initial=0)) <= int(tokens.max(initial=0)) <= _INT32.max
        ):
            place = np.flatnonzero(tokens != tokens.astype(np.int32))[0]
            row, within = place_of(starts_of(counts), place)
            problem = f"The token {tokens[place]} does not fit an int32."
            error = self.error_at(request, row, f"{problem} Is {self.dtype} the right dtype?")
            [number], [offset], _ = self._in_files(firsts[[row]] + within, np.ones(1, np.int64))
            error.file, error.offset = self.files[number].path, int(offset)
            raise error
        return tokens

    @cached_property
    def blocks(self) -> Blocks:
        sizes = np.diff(self.token_starts) * self.dtype.itemsize
        return replace(Blocks.of_files(self.counts, sizes // _BLOCK_SCALE), nbytes=int(sizes.sum()))

    def row_key(self) -> Any:
        return {"tokens": self.token_starts, "rows": self.counts}

    def describe(self) -> str:
        return "tokens"


def _joined(members: Sequence[_TokenRows]) -> tuple[list[Shard], Indices, Indices]:
    """The shards of all these, the rows of each shard, and each member's first token."""
    shards = [shard for member in members for shard in member.shards]
    counts = np.concatenate([member.counts for member in members])
    return shards, counts, starts_of([member.token_starts[-1] for member in members])[:-1]


def windows_of(shards: Sequence[Shard], length: int, eod: int | None) -> ShardedFiles:
    starts, dtype = starts_of([shard.tokens for shard in shards]), shards[0].dtype
    rows = (int(starts[-1]) - 1) // length
    if rows < 1:
        raise ValueError(
            f"A row of length={length} needs {length + 1} tokens, and the files hold {starts[-1]}."
        )
    if eod is not None and eod > min(np.iinfo(dtype).max, _INT32.max):
        raise ValueError(f"eod={eod} cannot occur in these files, which hold {dtype} tokens.")
    counts = np.diff(np.minimum(-(-starts // length), rows))
    return Windows(shards, counts, length, eod, np.zeros(len(shards), np.int64))


class Windows(_TokenRows):
    """Row i holds `length` + 1 tokens from token i * `length` on, plus its shard's `shifts`."""

    def __init__(
        self, shards: Sequence[Shard], counts: Indices, length: int, eod: int | None, shifts: Array
    ) -> None:
        super().__init__(shards, counts)
        self.length, self.eod, self.shifts = length, eod, shifts

    def _token_ranges(self, indices: Indices) -> tuple[Indices, Indices]:
        shifts = self.shifts[self.file_starts[1:].searchsorted(indices, "right")]
        return indices * self.length + shifts, np.full(len(indices), self.length + 1)

    def key(self) -> tuple[Any, ...]:
        return "token_windows-1", self.length, self.eod, self.dtype, self.token_starts, self.shifts

    def read(self, request: Request) -> Batch:
        tokens = self._tokens(request, *self._token_ranges(request.indices))
        windows = tokens.reshape(len(request), -1)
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
        members = [self, *others]
        if len({(member.length, member.eod, member.dtype) for member in members}) > 1:
            return None
        shards, counts, first_tokens = _joined(members)
        first_rows = starts_of([member.size for member in members])[:-1]
        moves = zip(members, first_tokens - first_rows * self.length, strict=True)
        shifts = np.concatenate([member.shifts + move for member, move in moves])
        return Windows(shards, counts, self.length, self.eod, shifts)


def documents_of(shards: Sequence[Shard]) -> ShardedFiles:
    tables = [shard.documents for shard in shards if shard.documents is not None]
    return Documents(shards, np.array([len(table) - 1 for table in tables]), tables)


class Documents(_TokenRows):
    """Each of the `tables` has its documents' first tokens, and then its count of tokens."""

    def __init__(self, shards: Sequence[Shard], counts: Indices, tables: Sequence[Indices]) -> None:
        super().__init__(shards, counts)
        self.starts = starts_of(np.concatenate(list(map(np.diff, tables))))

    def _token_ranges(self, indices: Indices) -> tuple[Indices, Indices]:
        firsts = self.starts[indices]
        return firsts, self.starts[indices + 1] - firsts

    def read_flat(self, request: Request, skips: Indices, counts: Indices) -> Batch:
        tokens = self._tokens(request, self.starts[request.indices] + skips, counts)
        flat = empty(tokens.shape, np.int32)
        flat[:] = tokens
        return {"tokens": flat}

    def read(self, request: Request) -> Batch:
        _, counts = self._token_ranges(request.indices)
        flat = self.read_flat(request, np.zeros_like(counts), counts)["tokens"]
        return {"tokens": cut(flat, counts)}

    @cached_property
    def spec(self) -> Any:
        return {"tokens": OBJECT_ROW}

    def key(self) -> tuple[Any, ...]:
        return "token_documents-1", self.starts, self.dtype

    def lengths(self) -> Indices:
        return np.diff(self.starts)

    def merged(self, others: Sequence[Self]) -> Source | None:
        if any(other.dtype != self.dtype for other in others):
            return None
        shards, counts, _ = _joined(members := [self, *others])
        return Documents(shards, counts, [member.starts for member in members])
