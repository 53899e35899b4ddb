"""What is asked of a source: some rows, and all else that they depend on."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol, Self

import numpy as np
from numpy.random.bit_generator import ISeedSequence

from jaxdata.hashing import derive, scramble
from jaxdata.indices import Array, Indices
from jaxdata.runtime.report import Report

ALL = slice(None)


class Ordering(Protocol):
    """A loader's order for one dataset. A mix has one for each of its parts."""

    seed: int

    @property
    def streaming(self) -> bool: ...

    def part(self, number: int) -> "Ordering": ...

    def indices(self, epochs: Indices, positions: Indices) -> Indices: ...


@dataclass(slots=True)
class Request:
    """Rows to read. Nobody changes a request, or its arrays.

    Attributes:
        indices: The rows, as `int64`. There is at least one, all are in range, and some may repeat.
        epochs: Each row's epoch.
        seed: The loader's seed.
    """

    indices: Indices
    epochs: Indices
    seed: int = 0
    report: Report = field(default_factory=Report)
    # Whether each row of a block is read once and soon, so that a finished block can be dropped.
    streaming: bool = False
    from_loader: bool = False
    # The name of a call that keeps the rows, such as "cache", and so must not meet a random step.
    kept_by: str = ""
    # For a mix, which is asked for positions and shuffles its own parts.
    ordering: Ordering | None = None
    # The request that this one serves, and for each row here, its row there.
    outer: "Request | None" = None
    outer_rows: Indices | slice = field(default_factory=lambda: ALL)
    # Gives a word for each row that tells apart the uses of one index. Only random steps call it.
    salt: Callable[[], Array] | None = None
    # How many streams this process reads, if they follow `pieces` and not the rows' numbers.
    # Unlike `streaming`, whether it is 0 never depends on the hosts or on memory.
    streams: int = 0
    # In place of `streaming`, if rows go through whole blocks but some come several times. No
    # count then tells when a block is finished, so the one that was used longest ago must go.
    rereading: bool = False
    # Whether the loader repeats its examples, so that it pays to look for equal rows.
    has_copies: bool = False
    # Where it has each distinct row of `outer` once: for each row there, its row here.
    spread: Indices | None = None
    # Whether the rows of `outer` are windows of these. A window's frames get the same draws.
    holds_frames: bool = False

    @classmethod
    def direct(cls, indices: Any, kept_by: str = "") -> Self:
        """A request from outside a loader: seed 0, epoch 0."""
        rows = np.asarray(indices, np.int64)
        return cls(rows, np.zeros(len(rows), np.int64), 0, Report(), False, False, kept_by)

    def __len__(self) -> int:
        return len(self.indices)

    def inner(self, indices: Indices, rows: Indices | slice = ALL) -> "Request":
        """The request for a child's `indices`, each of which serves one of `rows`."""
        epochs = self.epochs if rows is ALL else self.epochs[rows]
        seed, report, from_loader, kept_by = self.seed, self.report, self.from_loader, self.kept_by
        part = Request(indices, epochs, seed, report, False, from_loader, kept_by, None, self, rows)
        part.rereading, part.has_copies = self.rereading, self.has_copies
        return part

    def take(self, rows: Indices | slice, report: Report | None = None) -> "Request":
        """The request for some of the rows. A `report` of its own keeps it out of this one's."""
        part = self.inner(self.indices[rows], rows)
        part.streaming, part.streams, part.ordering = self.streaming, self.streams, self.ordering
        part.report = report or self.report
        return part

    def without_copies(self) -> "Request":
        """The request for each distinct row, once."""
        order = np.lexsort((self.indices, self.epochs))
        is_new = np.ones(len(order), bool)
        is_new[1:] = (np.diff(self.indices[order]) != 0) | (np.diff(self.epochs[order]) != 0)
        part = self.take(order[is_new])
        part.has_copies, part.spread = False, np.empty_like(order)
        part.spread[order] = is_new.cumsum() - 1
        return part

    def outermost(self, rows: Indices) -> tuple["Request", Indices]:
        """The first request of the chain, and the rows of it that these rows serve."""
        if self.outer is None:
            return self, rows
        if self.spread is not None:
            return self.outer.outermost(np.flatnonzero(np.isin(self.spread, rows)))
        return self.outer.outermost(np.arange(len(self.outer))[self.outer_rows][rows])

    def mark_substituted(self, rows: Indices) -> None:
        """Notes that these rows hold a stand-in for a bad record."""
        self.report.substituted.extend(self.outermost(rows)[1].tolist())

    def mark_among(self, substituted: Indices) -> None:
        """The same for those of its rows that have one of these indices."""
        if len(substituted):
            self.mark_substituted(np.flatnonzero(np.isin(self.indices, substituted)))

    @property
    def is_salted(self) -> bool:
        return self.salt is not None or (self.outer is not None and self.outer.is_salted)

    def salts(self) -> Array | None:
        """For each row, a word that follows the way by which it was reached, if that matters."""
        above = None if self.outer is None else self.outer.salts()
        inherited = None if above is None else above[self.outer_rows]
        if self.salt is None:
            return inherited
        return scramble(0 if inherited is None else inherited, self.salt())

    @property
    def overlaps_next(self) -> bool:
        """Whether its rows are frames that the windows of the next requests will want too."""
        if self.outer is None or not self.rereading:
            return False
        return (self.holds_frames and len(self) > len(self.outer)) or self.outer.overlaps_next

    @property
    def draw_indices(self) -> Indices:
        """For each row, the index that its draws follow: its own, or that of its window."""
        shared = self._shared_indices()
        return self.indices if shared is None else shared

    def _shared_indices(self) -> Indices | None:
        if self.outer is None:
            return None
        above = self.outer.draw_indices if self.holds_frames else self.outer._shared_indices()
        return None if above is None else above[self.outer_rows]

    def random_keys(self, ordinal: int) -> Array:
        """A 64-bit key for each row, for the random step that has `ordinal` others before it."""
        if self.kept_by:
            raise frozen_draws(self.kept_by)
        step_key = derive("random step", self.seed, ordinal)
        keys, salts = scramble(scramble(step_key, self.epochs), self.draw_indices), self.salts()
        return keys if salts is None else scramble(keys, salts)

    def generators(self, ordinal: int) -> Iterator[np.random.Generator]:
        """A generator for each of `random_keys`."""
        states = scramble(self.random_keys(ordinal)[:, None], np.arange(4))
        return (np.random.Generator(np.random.PCG64(_Seed(words))) for words in states)  # type: ignore[arg-type]


def frozen_draws(call: str) -> ValueError:
    return ValueError(
        f"{call} would freeze the random step before it at its first draw. "
        f"Put the random step after {call}, or use the loader's transform."
    )


class _Seed(ISeedSequence):
    """Ready-made generator state. A SeedSequence would cost more than many maps do."""

    def __init__(self, words: Array) -> None:
        self.words = words

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> Array:
        if dtype is np.uint64 and n_words == len(self.words):  # as PCG64 asks
            return self.words
        state: Array = self.words.view(dtype)[:n_words]
        return state
