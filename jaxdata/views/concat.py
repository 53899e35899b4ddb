"""Datasets that follow one another."""

from collections.abc import Iterator, Sequence
from typing import Any

from jaxdata.core.batches import Batch
from jaxdata.core.request import Request
from jaxdata.core.source import ENDLESS, Source
from jaxdata.core.view import Route, View
from jaxdata.indices import Indices, group_rows, place_of, runs_at, starts_of
from jaxdata.runtime.lazy import LeanPickle, cached_property
from jaxdata.views.combined import Merged, merge

_FEWEST_MERGED = 8


class Concat(LeanPickle, View):
    repeats_rows = False
    keeps_order = passes_rows = True
    _not_pickled = ("_merged",)

    def __init__(self, children: Sequence[Source]) -> None:
        if any(child.size == ENDLESS for child in children):
            raise ValueError("concat cannot take an endless dataset. Give mix a length=.")
        self.starts = starts_of([child.size for child in children])
        super().__init__(children, self.starts[-1])

    def key(self) -> tuple[Any, ...]:
        return ("concat-1",)

    def row_key(self) -> Any:
        return self.starts

    def route(self, indices: Indices) -> Iterator[Route]:
        for number, rows in group_rows(runs_at(self.starts, indices)):
            yield Route(indices[rows] - self.starts[number], rows, number)

    def rows_before(self, places: Indices) -> Indices:
        return places

    @cached_property
    def _merged(self) -> Merged | None:
        worthwhile = len(self.children) >= _FEWEST_MERGED and not self.may_draw
        return merge(self.children, through_views=False) if worthwhile else None

    def _for_merged(self, merged: Merged, request: Request) -> Request:
        numbers = runs_at(self.starts, request.indices)
        part = request.inner(request.indices - self.starts[numbers] + merged.starts[numbers])
        part.streaming, part.streams = request.streaming, request.streams
        return part

    def read(self, request: Request) -> Batch:
        if (len(request) == 1 and not request.from_loader) or self._merged is None:
            return super().read(request)
        return self._merged.whole.get(self._for_merged(self._merged, request))

    def prefetch(self, request: Request) -> None:
        if self._merged is None:
            return super().prefetch(request)
        return self._merged.whole.prefetch(self._for_merged(self._merged, request))

    def example(self, index: int) -> Any:
        if self.may_draw:
            return super().example(index)
        number, within = place_of(self.starts, index)
        return self.children[number].example(within)

    def describe(self) -> str:
        return f"concat of {len(self.children)}"
