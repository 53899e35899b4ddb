"""Datasets that follow one another."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from jaxdata.core.blocks import Blocks
from jaxdata.core.request import Request
from jaxdata.core.source import ENDLESS, Location, Source
from jaxdata.indices import Indices, group_rows, place_of, runs_at, starts_of
from jaxdata.views.combined import Combined, join_sources
from jaxdata.views.dataset import Dataset, SourceDataset, source_of

_FEWEST_JOINED = 8


def concat(datasets: Iterable[Dataset]) -> Dataset:
    """The rows of each dataset, one dataset after another. All must have the same columns."""
    if isinstance(datasets, Dataset):
        raise TypeError("concat takes a list of datasets, as in concat([first, second]).")
    return SourceDataset(Concat([source_of(dataset) for dataset in datasets]))


class Concat(Combined):
    def __init__(self, children: Sequence[Source]) -> None:
        super().__init__(children)
        if any(child.size == ENDLESS for child in children):
            raise ValueError("concat cannot take an endless dataset. Give mix a length=.")
        self.starts = starts_of([child.size for child in children])
        self.size = int(self.starts[-1])

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_joined"}

    @cached_property
    def _joined(self) -> tuple[Source, Indices] | None:
        """Reading many children one by one costs more than the few rows that each gives."""
        many = len(self.children) >= _FEWEST_JOINED
        return join_sources(self.children) if many else None

    def route(self, request: Request) -> Iterator[tuple[Source, Indices, Request]]:
        numbers = runs_at(self.starts, request.indices)
        request = request.at(request.indices - self.starts[numbers])
        if len(request) > 1 and self._joined:
            whole, firsts = self._joined
            yield whole, np.arange(len(request)), request.at(request.indices + firsts[numbers])
            return
        for number, rows in group_rows(numbers):
            yield self.children[number], rows, request.take(rows)

    def example(self, index: int) -> Any:
        number, within = place_of(self.starts, index)
        return self.children[number].example(within)

    @cached_property
    def blocks(self) -> Blocks:
        return Blocks.join([child.blocks for child in self.children])

    def locate(self, index: int) -> Location:
        number, within = place_of(self.starts, index)
        return self.children[number].locate(within)

    def identity(self, consumed: int) -> Any:
        return [child.identity(child.size) for child in self.children]

    def lengths(self) -> Indices | None:
        known = [lengths for child in self.children if (lengths := child.lengths()) is not None]
        return np.concatenate(known) if len(known) == len(self.children) else None

    def describe(self) -> str:
        return f"concat of {len(self.children)}"
