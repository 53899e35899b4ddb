"""Views that pass rows through a user's function."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from operator import itemgetter
from typing import Any

import jax
import numpy as np

from jaxdata.core.batches import Batch, Uneven, adopt, column_name, examples, owned
from jaxdata.core.collate import as_stacked, collate
from jaxdata.core.nested_reads import joined, serve
from jaxdata.core.request import Request
from jaxdata.core.source import Source
from jaxdata.core.view import View
from jaxdata.runtime.report import Report
from jaxdata.runtime.turns import Turns

_ROWS_TO_JUDGE_BY = 64
_ROWS_MAPPED_AGAIN = 4
_PRECISION_BY_BYTES = {2: 3e-2, 4: 1e-4, 8: 1e-6, 16: 1e-6}


class _Applying(View):
    runs_user_code = True
    method: str

    def __init__(self, child: Source, function: Callable[..., Any]) -> None:
        if not callable(function):
            raise TypeError(f"{self.method} needs a function, not {function!r}.")
        super().__init__([child])
        self.function = function

    def key(self) -> tuple[Any, ...]:
        return f"{self.method}-1", self.function

    def _get(self, request: Request) -> Batch:
        """Only the function goes row by row. The child may pad its rows to the longest."""
        afresh: list[Batch] = []

        def work(part: Request) -> Batch:
            if part is request:
                return self._read(request)
            afresh[:] = afresh or [self.child.get(request)]
            return self.combine(jax.tree.map(itemgetter(part.outer_rows), afresh), part)

        return joined(serve(self, work, request), request)

    def describe(self) -> str:
        return f"{self.child.describe()}.{self.method}"


class MapBatch(_Applying):
    """Applies a function to several rows, and spot-checks that each depends on itself alone."""

    method = "map_batch"

    def __init__(self, child: Source, function: Callable[..., Any]) -> None:
        super().__init__(child, function)
        self._passed = 0
        self._dependent_column: str | None = None

    def combine(self, batches: list[Batch], request: Request) -> Batch:
        [batch], rows = batches, len(request)
        few = min(rows // 2, _ROWS_MAPPED_AGAIN)
        # The first two reads, the third, the fifth, the ninth and so on.
        is_due = few and not self._passed & (self._passed - 1)
        parts = [slice(1), slice(few, few + 1), slice(rows - few, rows)] if is_due else []
        # Copied first, since the function may work in place.
        inputs = [jax.tree.map(lambda column: owned(column[part]), batch) for part in parts]  # noqa: B023
        with request.report.stage("map"):
            result = self._apply(batch, request)
            for part, given in zip(parts, inputs, strict=True):
                self._check(given, request.take(part, Report()), result, part)
        if self._dependent_column is not None:
            raise ValueError(
                f"The map_batch function gives other values in column {self._dependent_column!r} "
                "when it gets fewer rows, so batches would depend on threads and hosts. Make each "
                "row from that row alone, and pad to a fixed length. Work across rows belongs in "
                "the loader's transform, and randomness in random_map."
            )
        self._passed += bool(few)
        return result

    def _apply(self, batch: Batch, request: Request) -> Batch:
        return adopt(self.function(batch), len(request), "The map_batch function")

    def _check(self, given: Batch, request: Request, whole: Batch, rows: slice) -> None:
        pairs: Iterable[Any] = ()
        # What cannot do so few rows is no proof, and nor is what is going to be run row by row.
        with suppress(Exception):
            [alone] = serve(self, partial(self._apply, given), request, retry=False)
            if len({jax.tree.structure(alone), jax.tree.structure(whole)}) == 1:
                pairs = zip(jax.tree.leaves_with_path(whole), jax.tree.leaves(alone), strict=True)
        for (path, column), again in pairs:
            if not _agree(column[rows], again, column[:_ROWS_TO_JUDGE_BY]):
                self._dependent_column = column_name(path)


def _agree(ours: Any, theirs: Any, typical: Any = None) -> bool:
    """Whether two values are equal, but for rounding on the scale of the `typical` ones."""
    if not all(isinstance(each, np.ndarray | np.generic) for each in (ours, theirs)):
        return not isinstance(ours, str | bytes) or bool(ours == theirs)
    if ours.ndim and theirs.ndim and object in (ours.dtype, theirs.dtype):
        return len(ours) == len(theirs) and all(map(_agree, ours, theirs))
    if ours.shape != theirs.shape:
        return False
    if not jax.numpy.issubdtype(ours.dtype, jax.numpy.inexact):
        return np.asarray(ours).tobytes() == np.asarray(theirs, ours.dtype).tobytes()
    sizes = np.abs(ours if typical is None else typical).astype(float)
    margin = _PRECISION_BY_BYTES.get(ours.real.itemsize, 0.5) * sizes[np.isfinite(sizes)].max(
        initial=0
    )
    return bool(np.allclose(ours.astype(complex), theirs.astype(complex), 0, margin, True))


class Map(_Applying):
    """Applies a function to each example."""

    method = "map"

    def __init__(self, child: Source, function: Callable[..., Any]) -> None:
        super().__init__(child, function)
        self._turns = Turns()
        self._first_rows: dict[int, bool] | None = None
        self._gives_simple_leaves = not self.random

    def _results(self, rows: Iterable[Any], request: Request) -> Iterator[Any]:
        return (self.function(row) for row in rows)

    def combine(self, batches: list[Batch], request: Request) -> Batch:
        return self._apply(batches[0], request, self._always_ragged)

    def example(self, index: int) -> Any:
        if self._gives_simple_leaves:
            # In a generator, where a StopIteration becomes an error and cannot end a caller's loop.
            [result] = (self.function(row) for row in [self.child.example(index)])
            if (row := as_stacked(result)) is not None:
                return row
            self._gives_simple_leaves = False
        return super().example(index)

    def _apply(self, batch: Batch, request: Request, always_ragged: Callable[[int], bool]) -> Batch:
        ragged = {
            id(value)
            for column in jax.tree.leaves(batch)
            if column.dtype == object and not isinstance(column, Uneven)
            for value in column
            if isinstance(value, np.ndarray | list)
        }

        def is_ragged(number: int, values: Sequence[Any]) -> bool:
            """A ragged column stays so if the function passes it on, and does not pad it."""
            passed_on = ragged.issuperset(map(id, values))
            if not passed_on and not ragged.isdisjoint(map(id, values)):
                request.report.batchwise |= always_ragged(number)
            return passed_on and (len(set(map(len, values))) > 1 or always_ragged(number))

        with request.report.stage("map"), self._turns.over(len(request)):
            results = self._results(examples(batch), request)
            return collate(results, request, is_ragged if ragged else None)

    def _always_ragged(self, number: int) -> bool:
        """Rows that happen to match cannot tell, so the same first rows decide for all."""

        def apply(request: Request) -> Batch:
            return self._apply(self.child.get(request), request, lambda number: True)

        if self._first_rows is None:
            request = Request.direct(np.arange(min(self.size, _ROWS_TO_JUDGE_BY)))
            columns = []
            with suppress(Exception):  # It is raised at those rows' own step.
                columns = jax.tree.leaves(serve(self, apply, request, retry=False)[0])
            self._first_rows = {n: column.dtype == object for n, column in enumerate(columns)}
        return self._first_rows.get(number, True)


class RandomMap(Map):
    """Applies a function to each example and a generator of its own."""

    method = "random_map"
    random = True

    def _results(self, rows: Iterable[Any], request: Request) -> Iterator[Any]:
        return (self.function(*pair) for pair in zip(rows, self.generators(request), strict=True))
