"""Rows drawn from several datasets by weight."""

import operator
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import ArrayLike, NDArray

from jaxdata.core.batches import Batch, Uneven
from jaxdata.core.request import Arrange, Request
from jaxdata.core.source import ENDLESS, Location, Source
from jaxdata.errors import whole_number
from jaxdata.hashing import derive, digest
from jaxdata.indices import Indices, group_rows
from jaxdata.views.combined import Combined, check_same_columns, join_sources
from jaxdata.views.dataset import Dataset, SourceDataset, source_of
from jaxdata.views.mix.weights import Group, Weights, WeightSchedule
from jaxdata.views.subset import beneath_subsets

# Shuffling costs much the same for one row of a child as for thousands, so rows are drawn ahead.
_STRETCH_ROWS_A_CHILD = 4096
_LONGEST_STRETCH = 1 << 18
_MOST_EPOCHS_A_STRETCH = 16
_STRETCHES_KEPT = 4
_ROWS_PROBED = 16


def mix(
    datasets: Iterable[Dataset],
    weights: Weights,
    *,
    length: int | None = None,
    source_column: str | None = None,
) -> "Mixture":
    """Rows drawn from `datasets` in the proportions of `weights`, spread evenly.

    Each dataset runs through its own epochs, and a loader's shuffle applies to each on its own.

    Args:
        datasets: Datasets with the same columns.
        weights: A number for each dataset, or a schedule `{first_row: weights}`.
        length: The rows in one epoch of the mix. Without it the mix is endless.
        source_column: The name of an `int32` column to add, with the number of each row's dataset.
    """
    if isinstance(datasets, Dataset | Mapping):
        raise TypeError("mix takes a list of datasets, as in mix([web, code], [0.8, 0.2]).")
    size = ENDLESS if length is None else whole_number("length", length, 1)
    return Mixture(Mix([source_of(each) for each in datasets], weights, size, source_column))


class Mixture(SourceDataset):
    """What `mix` returns. A *position* counts the rows of the mix from 0, on through its epochs."""

    source: "Mix"

    def sources_at(self, positions: ArrayLike) -> Indices:
        """The number of the dataset that the row at each position comes from."""
        rows = np.asarray(positions)
        if rows.size and (rows.dtype.kind not in "iu" or rows.min() < 0):
            raise ValueError(f"Positions must be integers from 0 up, not {positions!r}.")
        flat = rows.astype(np.int64).ravel()
        sources = np.empty_like(flat)
        for source, places, _ in self.source.schedule.scattered(flat) if rows.size else ():
            sources[places] = source
        return sources.reshape(rows.shape)

    def rows_before(self, position: int) -> Indices:
        """How many rows each dataset has given before `position`."""
        return self.source.schedule.drawn(whole_number("position", position))

    def epochs_before(self, position: int) -> NDArray[np.float64]:
        """How many epochs each dataset has run before `position`, with their fractions."""
        return self.rows_before(position) / [child.size or 1 for child in self.source.children]


class _Draws(NamedTuple):
    """Each row's child, and its index and epoch there, or in the source that joins the children."""

    children: Indices
    indices: Indices
    epochs: Indices


class Mix(Combined):
    orders_itself = True

    def __init__(
        self, children: Sequence[Source], weights: Weights, size: int, source_column: str | None
    ) -> None:
        super().__init__(children)
        self.size = size
        self.source_column = source_column
        self.schedule = WeightSchedule(weights, len(children))
        stretch = min(_STRETCH_ROWS_A_CHILD * max(len(children), 8), _LONGEST_STRETCH)
        for number, share in enumerate(self.schedule.largest_shares):
            if share and not children[number].size:
                raise ValueError(f"Dataset {number} is empty. Leave it out, or give it weight 0.")
            if share:
                stretch = min(stretch, int(_MOST_EPOCHS_A_STRETCH * children[number].size / share))
        self._stretch = stretch
        if not any(map(_may_vary_in_length, _unlike(children))):
            check_same_columns(children, any_length=False)
        columns = self._first_child.spec
        if source_column is not None and (
            not isinstance(columns, dict) or source_column in columns
        ):
            raise ValueError(
                f"source_column={source_column!r} needs examples that are dicts without that key."
            )
        self._prepare()

    def _prepare(self) -> None:
        self._stretches = _Stretches()
        # Reading many children one by one costs more than the few rows that each gives.
        nothing = np.zeros(0, np.int64)
        self._joined = join_sources([beneath_subsets(c, nothing)[0] for c in self.children])

    def _draw(
        self, groups: Iterable[Group], size: int, arrange: Arrange | None, seed: int
    ) -> _Draws:
        draws = _Draws(*np.empty((3, size), np.int64))
        for number, rows, counts in groups:
            child = self.children[number]
            epochs = counts // child.size
            indices = counts - epochs * child.size
            if arrange is not None:
                indices = arrange(child, _child_seed(seed, number), epochs, indices)
            if self._joined:
                indices = beneath_subsets(child, indices)[1] + self._joined[1][number]
            draws.children[rows], draws.indices[rows], draws.epochs[rows] = number, indices, epochs
        return draws

    def _draw_stretch(self, number: int, arrange: Arrange, seed: int) -> _Draws:
        groups = self.schedule.consecutive(number * self._stretch, (number + 1) * self._stretch)
        return self._draw(groups, self._stretch, arrange, seed)

    def _draws(self, request: Request) -> _Draws:
        order = request.arrange, request.seed
        if request.arrange is None:
            draws = self._draw(self.schedule.scattered(request.indices), len(request), *order)
            # The same rows in every epoch, but random steps must not repeat their draws.
            return draws._replace(epochs=draws.epochs + (request.epochs << 32))
        positions = request.epochs * self.size + request.indices
        first, last = (int(end) // self._stretch for end in (positions.min(), positions.max()))
        if last - first > 1:
            return self._draw(self.schedule.scattered(positions), len(request), *order)

        def look_up(number: int) -> list[Indices]:
            offsets = positions - number * self._stretch
            stretch = self._stretches.get(self._draw_stretch, number, *order)
            return [column.take(offsets, mode="clip") for column in stretch]

        if first == last:
            return _Draws(*look_up(first))
        return _Draws(*np.where(positions < last * self._stretch, look_up(first), look_up(last)))

    def _route(self, request: Request, draws: _Draws) -> Iterator[tuple[Source, Indices, Request]]:
        if self._joined:
            whole = Request(draws.indices, draws.epochs, request.slots, report=request.report)
            yield self._joined[0], np.arange(len(request)), whole
            return
        for number, rows in group_rows(draws.children):
            child = self.children[number]
            seed = _child_seed(request.seed, number)
            arrange = request.arrange if child.orders_itself else None
            parts = draws.indices[rows], draws.epochs[rows], request.slots[rows]
            yield child, rows, Request(*parts, seed, arrange, request.report)

    def route(self, request: Request) -> Iterator[tuple[Source, Indices, Request]]:
        return self._route(request, self._draws(request))

    def read(self, request: Request) -> Batch:
        draws = self._draws(request)
        batch = self.gather(self._route(request, draws), request)
        if self.source_column is not None:
            batch[self.source_column] = draws.children.astype(np.int32)
        return batch

    @cached_property
    def spec(self) -> Any:
        columns = self._first_child.spec
        if self.source_column is None:
            return columns
        return columns | {self.source_column: jax.ShapeDtypeStruct((), np.int32)}

    @cached_property
    def _identities(self) -> dict[int, str]:
        """Those that never change. A state is taken often, and a subset's identity is large."""
        fixed = [(n, child) for n, child in enumerate(self.children) if not child.orders_itself]
        return {number: digest(child.identity(child.size)) for number, child in fixed}

    def locate(self, index: int) -> Location:
        [(number, _, counts)] = self.schedule.scattered(np.array([index]))
        return self.children[number].locate(int(counts[0]) % self.children[number].size)

    def identity(self, consumed: int) -> Any:
        counts = self.schedule.drawn(consumed).tolist()
        used = [
            [number, self._identities.get(number) or child.identity(counts[number])]
            for number, child in enumerate(self.children)
            if counts[number]
        ]
        return {"mix": self.size, "weights": self.schedule.until(consumed), "of": used}

    def select_columns(self, columns: Sequence[str]) -> Source:
        inner = [name for name in columns if name != self.source_column]
        if not inner:
            return self
        narrow: Any = super().select_columns(inner)
        narrow._prepare()
        return narrow  # type: ignore[no-any-return]

    def describe(self) -> str:
        return f"mix of {len(self.children)}"


class _Stretches:
    """The draws of the last few stretches of positions. Threads wait rather than draw one twice."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._cached = lru_cache(_STRETCHES_KEPT)(operator.call)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Stretches, ()

    def get(self, draw: Callable[..., _Draws], *arguments: Any) -> _Draws:
        with self._lock:
            draws: _Draws = self._cached(draw, *arguments)
        return draws


@lru_cache(4096)
def _child_seed(seed: int, number: int) -> int:
    return derive("mix", seed, number)


def _unlike(children: Sequence[Source]) -> list[Source]:
    """The children that have rows, if their specs are not all the same."""
    filled = [child for child in children if child.size]
    return filled if any(child.spec != filled[0].spec for child in filled) else []


def _may_vary_in_length(source: Source) -> bool:
    rows = np.arange(min(source.size, _ROWS_PROBED))
    columns = jax.tree.leaves(source.read(Request.direct(rows)))
    return any(isinstance(column, Uneven) for column in columns)
