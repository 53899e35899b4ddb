"""What a loader asks of a dataset, and what the dataset says back besides the rows."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self, TypeAlias

import numpy as np

from jaxdata.indices import Indices
from jaxdata.runtime.report import Report

# (source, seed, epochs, positions) -> the source's indices at those positions of those epochs.
Arrange: TypeAlias = Callable[[Any, int, Indices, Indices], Indices]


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
