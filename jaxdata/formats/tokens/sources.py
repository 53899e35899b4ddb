"""The tokens of many shards laid end to end, as windows of one length or as whole documents."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np

from jaxdata.core.batches import Batch, cut
from jaxdata.core.blocks import Blocks
from jaxdata.core.request import Request
from jaxdata.core.row_cache import RowCache
from jaxdata.core.source import Source
from jaxdata.formats.sharded import OBJECT_ROW, ShardedFiles
from jaxdata.formats.tokens.megatron import MegatronIndex
from jaxdata.formats.tokens.shards import Shard
from jaxdata.formats.tokens.windows import WindowRule, first_too_large
from jaxdata.indices import Array, Indices, place_of, ranges, runs_at, starts_of
from jaxdata.runtime.buffers import empty
from jaxdata.runtime.lazy import cached_property
from jaxdata.runtime.threads import ordered_map
from jaxdata.storage.manifest import confirm

_INT32 = np.iinfo(np.int32)
# A block's last target lies in the next block, which costs a fetch. Larger blocks make that rare.
_BLOCK_SCALE = 4
_DOCUMENTS_A_RUN = 64 << 10
_FETCHES_AT_ONCE = 32


class _TokenRows(ShardedFiles):
    """A row belongs to the shard in which it starts, and may run on into the next ones."""

    files_stand_alone = False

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
        tokens = self._row_ranges.read(found, request).data.view(self.dtype)
        if (place := first_too_large(tokens)) is not None:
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


def windows_of(shards: Sequence[Shard], rule: WindowRule) -> ShardedFiles:
    starts, dtype = starts_of([shard.tokens for shard in shards]), shards[0].dtype
    rows = rule.rows(int(starts[-1]))
    if rule.eod is not None and rule.eod > min(np.iinfo(dtype).max, _INT32.max):
        raise ValueError(f"eod={rule.eod} cannot occur in these files, which hold {dtype} tokens.")
    counts = np.diff(np.minimum(-(-starts // rule.length), rows))
    return Windows(shards, counts, rule, np.zeros(len(shards), np.int64))


class Windows(_TokenRows):
    """Row i holds `length` + 1 tokens from token i * `length` on, plus its shard's `shifts`."""

    def __init__(
        self, shards: Sequence[Shard], counts: Indices, rule: WindowRule, shifts: Array
    ) -> None:
        super().__init__(shards, counts)
        self.rule, self.length, self.shifts = rule, rule.length, shifts

    def _token_ranges(self, indices: Indices) -> tuple[Indices, Indices]:
        firsts = (
            indices * self.length + self.shifts[self.file_starts[1:].searchsorted(indices, "right")]
        )
        return firsts, np.minimum(self.token_starts[-1] - firsts, self.length + 1)

    def key(self) -> tuple[Any, ...]:
        name = "padded_token_windows-1" if self.rule.tail == "pad" else "token_windows-1"
        return name, self.length, self.rule.eod, self.dtype, self.token_starts, self.shifts

    def read(self, request: Request) -> Batch:
        firsts, counts = self._token_ranges(request.indices)
        tokens = self._tokens(request, firsts, counts)
        with request.report.stage("decode"):
            return self.rule.batch(tokens, counts)

    def example(self, index: int) -> Any:
        number, _ = place_of(self.file_starts, index)
        shard, width = self.shards[number], self.dtype.itemsize
        first = index * self.length + self.shifts.item(number) - self.token_starts.item(number)
        if 0 <= first < shard.tokens - self.length and number not in self._unconfirmed:
            offset, length = shard.offset + first * width, (self.length + 1) * width
            if content := self.reader.read_alone(number, offset, length):
                tokens = np.frombuffer(content, self.dtype)
                if first_too_large(tokens) is None:
                    return self.rule.example(tokens)
        return super().example(index)

    @cached_property
    def spec(self) -> Any:
        return self.rule.spec

    def row_key(self) -> Any:
        return super().row_key() | {"length": self.length}

    def merged(self, others: Sequence[Self]) -> Source | None:
        members = [self, *others]
        if len({(member.rule, member.dtype) for member in members}) > 1 or self.rule.tail == "pad":
            return None
        shards, counts, first_tokens = _joined(members)
        first_rows = starts_of([member.size for member in members])[:-1]
        moves = zip(members, first_tokens - first_rows * self.length, strict=True)
        shifts = np.concatenate([member.shifts + move for member, move in moves])
        return Windows(shards, counts, self.rule, shifts)


def documents_of(shards: Sequence[Shard]) -> ShardedFiles:
    tables = [each.documents for each in shards if isinstance(each.documents, np.ndarray)]
    if tables:
        return _FewDocuments(shards, np.array([len(table) - 1 for table in tables]), tables)
    return _ManyDocuments(
        shards, [e.documents for e in shards if isinstance(e.documents, MegatronIndex)]
    )


class _Documents(_TokenRows):
    def __init__(self, shards: Sequence[Shard], counts: Indices) -> None:
        super().__init__(shards, counts)
        self.anchor = self.files[0]

    def lengths(self, indices: Indices) -> Indices:
        return self._token_ranges(indices)[1]

    def read_flat(self, request: Request, skips: Indices, counts: Indices) -> Batch:
        tokens = self._tokens(request, self._token_ranges(request.indices)[0] + skips, counts)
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


class _FewDocuments(_Documents):
    """Each of the `tables` has its documents' first tokens, and then its count of tokens."""

    def __init__(self, shards: Sequence[Shard], counts: Indices, tables: Sequence[Indices]) -> None:
        super().__init__(shards, counts)
        self.starts = starts_of(np.concatenate(list(map(np.diff, tables))))

    def _token_ranges(self, indices: Indices) -> tuple[Indices, Indices]:
        firsts = self.starts[indices]
        return firsts, self.starts[indices + 1] - firsts

    def key(self) -> tuple[Any, ...]:
        return "token_documents-1", self.starts, self.dtype

    def merged(self, others: Sequence[Self]) -> Source | None:
        if any(other.dtype != self.dtype for other in others):
            return None
        shards, counts, _ = _joined(members := [self, *others])
        return _FewDocuments(shards, counts, [member.starts for member in members])


class _ManyDocuments(_Documents):
    """Reads its indexes a run of documents at a time, and keeps those within the budget."""

    def __init__(self, shards: Sequence[Shard], indexes: Sequence[MegatronIndex]) -> None:
        super().__init__(shards, np.array([max(index.documents, 0) for index in indexes]))
        self._indexes = indexes
        self._table = RowCache.of_table(self.counts, _DOCUMENTS_A_RUN, 16)

    def _token_ranges(self, indices: Indices) -> tuple[Indices, Indices]:
        fetched = {}
        if self.lookahead:
            missing = self._table.missing(self._table.pieces_of(indices)).tolist()
            fetched = dict(
                zip(missing, ordered_map(self._run, missing, _FETCHES_AT_ONCE), strict=True)
            )

        def load(first: int, stop: int) -> Iterator[tuple[int, list[Array]]]:
            return ((run, fetched.get(run) or self._run(run)) for run in range(first, stop))

        firsts, counts = self._table.look_up(indices, load)
        return firsts, counts

    def _run(self, run: int) -> list[Array]:
        number = int(runs_at(self.file_starts, self._table.starts[run]))
        first, stop = (self._table.starts[run : run + 2] - self.file_starts[number]).tolist()
        starts = self._indexes[number].starts(first, stop)
        return [starts[:-1] + self.token_starts[number], np.diff(starts)]

    def key(self) -> tuple[Any, ...]:
        indexes = [(index.file.size, index.file.version) for index in self._indexes]
        return "many_token_documents-1", indexes, self.dtype
