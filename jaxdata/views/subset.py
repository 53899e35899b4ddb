"""Some rows of a dataset."""

from typing import Any

import numpy as np

from jaxdata.core.source import Source, tree_of
from jaxdata.core.view import Route, View
from jaxdata.indices import Indices
from jaxdata.runtime.lazy import cached_property

_DENSE = 0.75


class Subset(View):
    """The child's rows at `rows`: a range, which takes no memory, or an array."""

    def __init__(self, child: Source, rows: range | Indices) -> None:
        super().__init__([child], len(rows))
        self.rows = rows

    def key(self) -> tuple[Any, ...]:
        return "subset-1", self.row_key()

    def row_key(self) -> Any:
        rows = self.rows
        return [rows.start, len(rows), rows.step] if isinstance(rows, range) else rows

    def route(self, indices: Indices) -> list[Route]:
        rows = self.rows
        return [
            Route(indices * rows.step + rows.start if isinstance(rows, range) else rows[indices])
        ]

    def example(self, index: int) -> Any:
        if self.may_draw and self.repeats_rows:
            return super().example(index)
        return self.child.example(int(self.rows[index]))

    @cached_property
    def repeats_rows(self) -> bool:  # type: ignore[override]
        if isinstance(self.rows, range):
            return False
        rows = self.rows if self.keeps_order else np.sort(self.rows)
        return bool(np.any(rows[:-1] == rows[1:]))

    @cached_property
    def keeps_order(self) -> bool:
        rows = self.rows
        rises = rows.step > 0 if isinstance(rows, range) else bool(np.all(rows[:-1] <= rows[1:]))
        return rises and self.child.mixture is None

    def rows_before(self, places: Indices) -> Indices:
        rows = self.rows
        if isinstance(rows, range):
            return np.clip(-((rows.start - places) // rows.step), 0, self.size)
        return rows.searchsorted(places)

    def stays_streaming(self, streams: int) -> bool:
        return super().stays_streaming(streams) and self._is_dense

    @cached_property
    def _is_dense(self) -> bool:
        """Whether it has most rows of the blocks that it touches."""
        touched, whole = self.pieces.blocks.nbytes, self.child.pieces.blocks.nbytes
        return self.size * whole >= _DENSE * self.child.size * touched

    def describe(self) -> str:
        return f"{self.child.describe()}.subset"


def draws_rows(source: Source) -> bool:
    """Whether some of its indices name other records in each epoch, as those of a sample do."""
    return any(isinstance(n, View) and n.random and n.passes_rows for n in tree_of(source))
