"""Views that choose rows or columns."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from jaxdata.core.batches import Batch
from jaxdata.core.blocks import Blocks
from jaxdata.core.request import Request
from jaxdata.core.source import Location, Rowwise, Source
from jaxdata.indices import Indices


class Subset(Source):
    """The parent's rows at `rows`: a range, which takes no memory, or an array."""

    def __init__(self, parent: Source, rows: range | Indices) -> None:
        self.parent = parent
        self.rows = rows
        self.size = len(rows)
        self.classes = parent.classes
        self.random_steps = parent.random_steps
        self.lookahead = parent.lookahead

    def _in_parent(self, indices: Indices) -> Indices:
        if isinstance(self.rows, range):
            return indices * self.rows.step + self.rows.start
        return self.rows[indices]

    @cached_property
    def _keeps_order(self) -> bool:
        rows = self.rows
        return rows.step > 0 if isinstance(rows, range) else bool(np.all(rows[:-1] <= rows[1:]))

    def _for_parent(self, request: Request) -> Request:
        streaming = request.streaming and self._keeps_order
        return request.at(self._in_parent(request.indices), streaming=streaming)

    def read(self, request: Request) -> Batch:
        return self.parent.read(self._for_parent(request))

    def example(self, index: int) -> Any:
        return self.parent.example(int(self.rows[index]))

    def prefetch(self, request: Request) -> None:
        self.parent.prefetch(self._for_parent(request))

    @cached_property
    def spec(self) -> Any:
        return self.parent.spec

    @cached_property
    def blocks(self) -> Blocks:
        rows = self.rows
        if not self._keeps_order or self.parent.orders_itself:
            return Blocks.even(self.size)
        if isinstance(rows, range):
            return self.parent.blocks.renumbered(
                lambda before: np.clip(-((rows.start - before) // rows.step), 0, self.size)
            )
        return self.parent.blocks.renumbered(rows.searchsorted)

    def locate(self, index: int) -> Location:
        return self.parent.locate(int(self.rows[index]))

    def identity(self, consumed: int) -> Any:
        rows = self.rows
        chosen = [rows.start, len(rows), rows.step] if isinstance(rows, range) else rows
        return {"rows": chosen, "of": self.parent.identity(self.parent.size)}

    def select_columns(self, columns: Sequence[str]) -> Source:
        return Subset(self.parent.select_columns(columns), self.rows)

    def lengths(self) -> Indices | None:
        lengths = self.parent.lengths()
        return None if lengths is None else lengths[self._in_parent(np.arange(self.size))]

    def describe(self) -> str:
        return f"{self.parent.describe()}.subset"


def beneath_subsets(source: Source, indices: Indices) -> tuple[Source, Indices]:
    """The source that a chain of subsets chooses from, and what `indices` are called there."""
    while isinstance(source, Subset):
        indices = source._in_parent(indices)
        source = source.parent
    return source, indices


class Select(Rowwise):
    """Some top-level columns of the parent."""

    def __init__(self, parent: Source, columns: Sequence[str]) -> None:
        self.columns = tuple(columns)
        if parent.size:
            self._pick(parent.spec)
        super().__init__(parent.select_columns(columns))

    def _pick(self, tree: Any) -> dict[str, Any]:
        if not isinstance(tree, Mapping):
            raise TypeError("select needs examples that are dicts. Use map to pick from others.")
        for name in self.columns:
            if name not in tree:
                raise KeyError(f"There is no column {name!r}. The columns are {list(tree)}.")
        return {name: tree[name] for name in self.columns}

    def read(self, request: Request) -> Batch:
        return self._pick(self.parent.read(request))

    def example(self, index: int) -> Any:
        return dict(sorted(self._pick(self.parent.example(index)).items()))

    @cached_property
    def spec(self) -> Any:
        return self._pick(self.parent.spec)

    def select_columns(self, columns: Sequence[str]) -> Source:
        return self.parent.select_columns(columns)

    def lengths(self) -> Indices | None:
        return self.parent.lengths()

    def describe(self) -> str:
        return f"{self.parent.describe()}.select"
