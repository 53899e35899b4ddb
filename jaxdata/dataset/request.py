"""What a loader asks of a dataset, and what the dataset says back besides the rows."""

import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self, TypeAlias

import jax
import numpy as np

from jaxdata.indices import Indices

# (source, seed, epochs, positions) -> the source's indices at those positions of those epochs.
Arrange: TypeAlias = Callable[[Any, int, Indices, Indices], Indices]


@dataclass(slots=True)
class Report:
    """Notes on one read. A request shares its report with all the requests made from it."""

    seconds: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    bytes_read: int = 0
    bytes_used: int = 0
    # The slots that hold a stand-in for a bad record.
    substituted: list[int] = field(default_factory=list)
    # Set when the result depends on which rows were read together, as a custom collation's may.
    batchwise: bool = False

    def add(self, other: "Report", share_of_time: float = 1.0) -> None:
        for name, seconds in other.seconds.items():
            self.seconds[name] += seconds * share_of_time
        self.bytes_read += other.bytes_read
        self.bytes_used += other.bytes_used
        self.substituted += other.substituted
        self.batchwise |= other.batchwise

    def stage(self, name: str) -> "_Stage":
        """Books time to "read", "decode", "map" or "transfer", less that of stages inside."""
        return _Stage(self.seconds, name)


class _Stage:
    def __init__(self, seconds: defaultdict[str, float], name: str) -> None:
        self._seconds, self._name = seconds, name
        self._annotation = jax.profiler.TraceAnnotation(f"jaxdata.{name}")

    def _unbooked_time(self) -> float:
        return time.perf_counter() - sum(self._seconds.values())

    def __enter__(self) -> None:
        self._start = self._unbooked_time()
        self._annotation.__enter__()

    def __exit__(self, *error: Any) -> None:
        self._annotation.__exit__(*error)
        self._seconds[self._name] += self._unbooked_time() - self._start


@dataclass(slots=True)
class Request:
    """Rows to read. The arrays have one entry a row, and indices may repeat. Nobody changes one."""

    indices: Indices
    epochs: Indices
    # For each row, the row of the outermost request that it ends up in.
    slots: Indices
    seed: int = 0
    # The loader's shuffle, given only to a source that `orders_itself`.
    arrange: Arrange | None = None
    report: Report = field(default_factory=Report)
    # Whether the order goes through blocks a few at a time, so that what was read can be dropped.
    streaming: bool = False

    @classmethod
    def direct(cls, indices: Any) -> Self:
        """A request from outside a loader: seed 0, epoch 0."""
        rows = np.asarray(indices, np.int64)
        return cls(rows, np.zeros(len(rows), np.int64), np.arange(len(rows)))

    def __len__(self) -> int:
        return len(self.indices)

    def at(self, indices: Indices, *, streaming: bool = True) -> "Request":
        """The same rows, under the indices that a parent knows them by.

        `streaming` says whether these go through the parent's blocks as the others do here.
        """
        streaming &= self.streaming
        return Request(
            indices, self.epochs, self.slots, self.seed, self.arrange, self.report, streaming
        )

    def take(self, rows: Indices | slice) -> "Request":
        """The request for some of the rows, which may repeat."""
        taken = self.indices[rows], self.epochs[rows], self.slots[rows]
        return Request(*taken, self.seed, self.arrange, self.report, self.streaming)

    def mark_substituted(self, rows: Indices) -> None:
        """Notes that these rows hold a stand-in for a bad record."""
        self.report.substituted.extend(self.slots[rows].tolist())
