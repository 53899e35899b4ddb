"""Views that pass rows through a user's function."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from numpy.random.bit_generator import ISeedSequence

from jaxdata.core.batches import Batch, Uneven, adopt, examples
from jaxdata.core.collate import as_stacked, collate
from jaxdata.core.request import Request
from jaxdata.core.source import Rowwise, Source
from jaxdata.hashing import derive, scramble
from jaxdata.indices import Array
from jaxdata.runtime.turns import Turns

_ROWS_TO_JUDGE_BY = 64


def row_keys(request: Request, ordinal: int) -> Array:
    """A 64-bit key for each row: a hash of seed, epoch, index and the random step's ordinal."""
    step_key = derive("random step", request.seed, ordinal)
    return scramble(scramble(step_key, request.epochs), request.indices)


class _Seed(ISeedSequence):
    """Ready-made generator state. A SeedSequence would cost more than many maps do."""

    def __init__(self, words: Array) -> None:
        self.words = words

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> Array:
        if dtype is np.uint64 and n_words == len(self.words):  # as PCG64 asks
            return self.words
        state: Array = self.words.view(dtype)[:n_words]
        return state


def _generators(request: Request, ordinal: int) -> Iterator[np.random.Generator]:
    for words in scramble(row_keys(request, ordinal)[:, None], np.arange(4)):
        yield np.random.Generator(np.random.PCG64(_Seed(words)))  # type: ignore[arg-type]


class _Applying(Rowwise):
    method: str

    def __init__(self, parent: Source, function: Callable[..., Any]) -> None:
        if not callable(function):
            raise TypeError(f"{self.method} needs a function, not {function!r}.")
        super().__init__(parent)
        self.function = function

    def describe(self) -> str:
        return f"{self.parent.describe()}.{self.method}"


class MapBatch(_Applying):
    """Applies a function to any run of rows."""

    method = "map_batch"

    def read(self, request: Request) -> Batch:
        batch = self.parent.read(request)
        with request.report.stage("map"):
            return adopt(self.function(batch), len(request), "The map_batch function")


class Map(_Applying):
    """Applies a function to each example."""

    method = "map"

    def __init__(self, parent: Source, function: Callable[..., Any]) -> None:
        super().__init__(parent, function)
        self._turns = Turns()
        self._first_rows: dict[int, bool] | None = None
        self._gives_simple_leaves = True

    def _results(self, rows: Iterable[Any], request: Request) -> Iterator[Any]:
        return (self.function(row) for row in rows)

    def read(self, request: Request) -> Batch:
        return self._read(request, self._always_ragged)

    def example(self, index: int) -> Any:
        if self._gives_simple_leaves:
            # In a generator, where a StopIteration becomes an error and cannot end a caller's loop.
            [result] = (self.function(row) for row in [self.parent.example(index)])
            if (row := as_stacked(result)) is not None:
                return row
            self._gives_simple_leaves = False
        return super().example(index)

    def _read(self, request: Request, always_ragged: Callable[[int], bool]) -> Batch:
        batch = self.parent.read(request)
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
        if self._first_rows is None:
            request = Request.direct(np.arange(min(self.size, _ROWS_TO_JUDGE_BY)))
            try:
                columns = jax.tree.leaves(self._read(request, lambda number: True))
            except Exception:  # It is raised at those rows' own step.
                columns = []
            self._first_rows = {n: column.dtype == object for n, column in enumerate(columns)}
        return self._first_rows.get(number, True)


class RandomMap(Map):
    """Applies a function to each example and a generator of its own."""

    method = "random_map"

    def __init__(self, parent: Source, function: Callable[..., Any]) -> None:
        super().__init__(parent, function)
        self.random_steps = parent.random_steps + 1

    example = Source.example

    def _results(self, rows: Iterable[Any], request: Request) -> Iterator[Any]:
        generators = _generators(request, self.parent.random_steps)
        return (self.function(*pair) for pair in zip(rows, generators, strict=True))
