"""Which rows of a dataset are cheap to read together."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from jaxdata.indices import Indices, block_rows, ranges, starts_of

# Data up to this size can be read in any order, since readers can keep all of it.
RANDOM_ACCESS_BYTES = 1 << 30
_MOST_EVEN_BLOCKS = 1 << 16


@dataclass(frozen=True, eq=False)
class Blocks:
    """The runs of rows that are cheap to read together, and the files that hold them.

    Saved loader states depend on these numbers, so they must follow from the data alone.

    Attributes:
        starts: Each block's first row, and then the row count. It rises strictly.
        file_starts: Each file's first row, and then the row count. All are in `starts`.
        nbytes: The size of the rows once inflated, or 0 where any order is as cheap as another.
        sequential: Whether a block can only be read from its start, as a compressed file.
    """

    starts: Indices
    file_starts: Indices
    nbytes: int = 0
    sequential: bool = False

    @classmethod
    def of_files(cls, counts: Sequence[int] | Indices, sizes: Sequence[int] | Indices) -> Self:
        """Cuts files into blocks of about 256 KiB.

        Args:
            counts: The rows in each file.
            sizes: The bytes of each file.
        """
        if len(counts) != len(sizes):
            raise ValueError(f"There are {len(counts)} counts, but {len(sizes)} sizes.")
        file_starts = starts_of(counts)
        steps = np.fromiter(map(block_rows, counts, sizes), np.int64, len(counts))
        blocks = -(-np.diff(file_starts) // steps)
        within = ranges(np.zeros_like(blocks), blocks) * steps.repeat(blocks)
        starts = np.append(file_starts[:-1].repeat(blocks) + within, file_starts[-1])
        return cls(starts, file_starts, int(sum(sizes)))

    @classmethod
    def even(cls, rows: int) -> Self:
        """Stands in for the blocks of a dataset that declares none.

        Args:
            rows: Its number of rows.
        """
        starts = np.arange(0, rows, max(256, rows // _MOST_EVEN_BLOCKS))
        return cls(np.append(starts, rows), np.array([0, rows]))

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        """The blocks of datasets that follow one another.

        Args:
            parts: Those of each dataset.
        """
        offsets = starts_of([part.starts[-1] for part in parts])
        placed = list(zip(parts, offsets[:-1], strict=True))
        return cls(
            np.concatenate([*(part.starts[:-1] + at for part, at in placed), offsets[-1:]]),
            np.concatenate([*(part.file_starts[:-1] + at for part, at in placed), offsets[-1:]]),
            sum(part.nbytes for part in parts),
            any(part.sequential for part in parts),
        )

    def renumbered(self, rows_before: Callable[[Indices], Indices]) -> Self:
        """The blocks of a view that keeps source order, and has `rows_before` each source row."""
        starts = rows_before(self.starts)
        touched = int(np.diff(self.starts)[np.diff(starts) > 0].sum())
        return replace(
            self,
            starts=np.unique(starts),
            file_starts=rows_before(self.file_starts),
            nbytes=self.nbytes * touched // max(int(self.starts[-1]), 1),
        )
