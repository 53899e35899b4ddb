"""How a dataset that is too large to read at random lies in its files."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from jaxdata.core.blocks import Blocks
from jaxdata.indices import Array, Indices, starts_of


@dataclass(frozen=True, eq=False)
class Pieces:
    """All that the stream shuffle knows of a dataset. It is quick to find, however many files.

    Attributes:
        blocks: They count *places*, which are the rows in the order in which they are stored.
        scanned: For each file, whether its rows are found by reading it from its start.
        rows: The row at each place, unless that is the row of the same number.
        span_bytes: What a stream must keep at hand, if a piece's rows draw on all of it at once.
        episode_bytes: The mean size of an episode, whose rows are alike and should be mixed.
    """

    blocks: Blocks
    scanned: Array
    rows: Indices | None = None
    span_bytes: int = 0
    episode_bytes: int = 0

    @classmethod
    def of(cls, blocks: Blocks, scanned: bool = False) -> Self:
        return cls(blocks, np.full(len(blocks.file_starts) - 1, scanned))

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        """The pieces of datasets that follow one another."""
        offsets, rows = starts_of([part.blocks.starts[-1] for part in parts]), None
        if any(part.rows is not None for part in parts):
            rows = np.arange(offsets[-1])
            for part, at in zip(parts, offsets, strict=False):
                if part.rows is not None:
                    rows[at : at + len(part.rows)] = part.rows + at
        blocks = Blocks.join([part.blocks for part in parts])
        scanned = np.concatenate([part.scanned for part in parts])
        span_bytes = max(part.span_bytes for part in parts)
        return cls(blocks, scanned, rows, span_bytes, max(part.episode_bytes for part in parts))

    def renumbered(self, rows_before: Callable[[Indices], Indices]) -> Self:
        """The pieces of a view that keeps source order."""
        return replace(self, blocks=self.blocks.renumbered(rows_before))

    def picked(self, firsts: Indices) -> Self:
        """The pieces of a view whose rows start at these rows, in any order."""
        places = firsts if self.rows is None else self.rows.argsort()[firsts]
        rows = places.argsort(kind="stable")
        return replace(self.renumbered(places[rows].searchsorted), rows=rows)

    @property
    def scanned_files(self) -> int:
        return int(np.count_nonzero(np.diff(self.blocks.file_starts)[self.scanned]))

    def cut(self, run: int, whole_files: bool) -> Blocks:
        """Runs of `run` blocks. With `whole_files`, a scanned file is not cut."""
        starts, file_starts = self.blocks.starts[:-1:run], self.blocks.file_starts
        if whole_files:
            starts = starts[~self.scanned[file_starts.searchsorted(starts, "right") - 1]]
        return Blocks(np.union1d(starts, file_starts), file_starts)
