"""Rows drawn from several datasets by weight."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Self

import jax
import numpy as np
from numpy.typing import ArrayLike, NDArray

from jaxdata.core.batches import Batch, Uneven
from jaxdata.core.blocks import Blocks
from jaxdata.core.request import Ordering, Request
from jaxdata.core.source import ENDLESS, Source, source_of
from jaxdata.core.view import View, gather
from jaxdata.errors import whole_number
from jaxdata.hashing import part_seed, scramble
from jaxdata.indices import Indices, group_rows
from jaxdata.runtime.lazy import LeanPickle, cached_property
from jaxdata.runtime.locks import Lock
from jaxdata.views.alike_lists import with_alike_lists
from jaxdata.views.combined import Merged, check_same_columns, common_classes, merge
from jaxdata.views.dataset import Dataset, SourceDataset
from jaxdata.views.mix.weights import Group, Weights, WeightSchedule

# Shuffling costs much the same for one row of a child as for thousands, so rows are drawn ahead.
_STRETCH_ROWS_A_CHILD = 4096
_LONGEST_STRETCH = 1 << 18
_MOST_EPOCHS_A_STRETCH = 16
_STRETCHES_KEPT = 4
_ROWS_PROBED = 16


def mix(
    datasets: Iterable[Dataset] | Mapping[str, Dataset],
    weights: Weights,
    *,
    length: int | None = None,
    source_column: str | None = None,
) -> "Mixture":
    """Rows drawn from `datasets` in the proportions of `weights`, spread evenly.

    Each dataset runs through its own epochs, and a loader's shuffle applies to each on its own.

    Args:
        datasets: Datasets with the same columns, in a list or by name. With names, each has a seed
            that follows its name, and their order does not matter.
        weights: A number for each dataset, in a list or by name, or a schedule of those, as in
            `{first_row: weights}`.
        length: The rows in one epoch of the mix. Without it the mix is endless.
        source_column: The name of an `int32` column to add, with the number of each row's dataset.

    Returns:
        A dataset that also has `sources_at(positions)`, `rows_before(position)` and
        `epochs_before(position)`, which tell how far each of its parts has come.

    Examples:
        >>> web, code = jd.from_arrays(np.arange(100)), jd.from_arrays(np.arange(900, 950))
        >>> mixed = jd.mix({"web": web, "code": code}, {"web": 3, "code": 1}, length=8)
        >>> sorted(mixed.to_numpy().tolist())
        [0, 1, 2, 3, 4, 5, 900, 901]
    """
    if isinstance(datasets, Dataset):
        raise TypeError("mix takes a list of datasets, as in mix([web, code], [0.8, 0.2]).")
    size = ENDLESS if length is None else whole_number("length", length, 1)
    names = list(datasets) if isinstance(datasets, Mapping) else None
    if names and not all(isinstance(name, str) for name in names):
        raise TypeError(f"The datasets' names must be texts, not {names}.")
    listed = datasets.values() if isinstance(datasets, Mapping) else datasets
    children = with_alike_lists([source_of(each) for each in listed])
    return Mixture(Mix(children, weights, size, source_column, names))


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


class Mix(LeanPickle, View):
    """Its *draws* have a column for each row: its child, its index and epoch there, and its index
    in the source that the children are merged into.
    """

    _not_pickled = "_merged", "_stretches"

    def __init__(
        self,
        children: Sequence[Source],
        weights: Weights,
        size: int,
        source_column: str | None,
        names: Sequence[str] | None,
    ) -> None:
        super().__init__(children, size)
        # A spec may come from one example, and sequences vary in length until they are packed.
        any_length = any(map(_may_vary_in_length, _unlike(children)))
        check_same_columns(children, names, any_length=any_length)
        self.classes = common_classes(children, names)
        self.source_column = source_column
        self.names, self.labels = names, names or range(len(children))
        self.schedule = WeightSchedule(weights, self.labels)
        stretch = min(_STRETCH_ROWS_A_CHILD * max(len(children), 8), _LONGEST_STRETCH)
        for number, share in enumerate(self.schedule.largest_shares):
            if share and not children[number].size:
                raise ValueError(
                    f"Dataset {self.labels[number]!r} is empty. Leave it out, or give it weight 0."
                )
            if share:
                stretch = min(stretch, int(_MOST_EPOCHS_A_STRETCH * children[number].size / share))
        self._stretch = stretch
        self._lock = Lock()
        columns = self.child_spec
        if source_column is not None and (
            not isinstance(columns, dict) or source_column in columns
        ):
            raise ValueError(
                f"source_column={source_column!r} needs examples that are dicts without that key."
            )

    def key(self) -> tuple[Any, ...]:
        key = "mix-1", self.row_key(), self.source_column
        return (*key, self.names) if self.names else key

    def row_key(self) -> Any:
        return [self.size, self.schedule.until(self.size)]

    @property
    def mixture(self) -> Self:
        return self

    @cached_property
    def passes_rows(self) -> bool:
        return self.source_column is None

    @cached_property
    def blocks(self) -> Blocks:
        return Blocks.even(self.size)

    @cached_property
    def _merged(self) -> Merged | None:
        return merge(self.children)

    @cached_property
    def _stretches(self) -> dict[tuple[Ordering, int], Indices]:
        """The draws of the last few stretches of positions."""
        return {}

    def _draw(self, groups: Iterable[Group], size: int, ordering: Ordering | None) -> Indices:
        draws = np.empty((4, size), np.int64)
        for number, rows, counts in groups:
            epochs = counts // self.children[number].size
            indices = counts - epochs * self.children[number].size
            if ordering is not None:
                indices = ordering.part(number).indices(epochs, indices)
            merged = self._merged.indices(number, indices) if self._merged else 0
            for line, values in zip(draws, (number, indices, epochs, merged), strict=True):
                line[rows] = values
        return draws

    def _look_up(self, ordering: Ordering, positions: Indices, number: int) -> Indices:
        start, kept = number * self._stretch, self._stretches
        with self._lock:  # Threads wait rather than draw one twice.
            if (draws := kept.pop((ordering, number), None)) is None:
                groups = self.schedule.consecutive(start, start + self._stretch)
                draws = self._draw(groups, self._stretch, ordering)
            kept[ordering, number] = draws
            if len(kept) > _STRETCHES_KEPT:
                del kept[next(iter(kept))]
        return draws.take(positions - start, axis=1, mode="clip")

    def _draws(self, request: Request) -> Indices:
        if request.ordering is None:
            draws = self._draw(self.schedule.scattered(request.indices), len(request), None)
            # The same rows in every epoch, but random steps must not repeat their draws.
            # Epochs that a mix above has shifted are hashed, since they would overflow.
            epochs = request.epochs
            draws[2] += np.where(epochs >> 31, scramble(0, epochs).view(np.int64), epochs << 32)
            return draws
        positions = request.epochs * self.size + request.indices
        first, last = (int(end) // self._stretch for end in (positions.min(), positions.max()))
        if last - first > 1:
            return self._draw(self.schedule.scattered(positions), len(request), request.ordering)
        look_up = partial(self._look_up, request.ordering, positions)
        if first == last:
            return look_up(first)
        return np.where(positions < last * self._stretch, look_up(first), look_up(last))

    def parts(
        self, request: Request, draws: Indices | None = None
    ) -> Iterator[tuple[Source, Request]]:
        children, indices, epochs, _ = self._draws(request) if draws is None else draws
        for number, rows in group_rows(children):
            child, part = self.children[number], request.inner(indices[rows], rows)
            ordering = request.ordering and request.ordering.part(number)
            part.epochs = epochs[rows]
            part.seed = ordering.seed if ordering else part_seed(request.seed, self.labels[number])
            part.ordering = ordering if child.mixture else None
            if ordering and ordering.streaming:
                part.streaming, part.streams = request.streaming, request.streams
            yield child, part

    def _quickest_parts(self, request: Request, draws: Indices) -> Iterable[tuple[Source, Request]]:
        if self._merged is None:
            return self.parts(request, draws)
        part = request.inner(draws[3])
        part.epochs = draws[2]
        if request.ordering:
            part.streaming = request.streaming and self._merged.stays_streaming(request.streams)
            part.streams = request.streams
        if self.may_draw:  # Children that share a dataset must not share its draws.
            part.salt = lambda: self._salts[draws[0]] + request.indices
        return [(self._merged.whole, part)]

    @cached_property
    def _salts(self) -> Indices:
        if self.names is None:
            return np.arange(len(self.children)) * self.size
        return np.array([part_seed(0, name) >> 2 for name in self.names])

    def read(self, request: Request) -> Batch:
        draws = self._draws(request)
        batch = gather(self._quickest_parts(request, draws), request)
        if self.source_column is not None:
            batch[self.source_column] = draws[0].astype(np.int32)
        return batch

    def prefetch(self, request: Request) -> None:
        for child, part in self._quickest_parts(request, self._draws(request)):
            child.prefetch(part)

    @cached_property
    def spec(self) -> Any:
        if self.source_column is None:
            return self.child_spec
        return self.child_spec | {self.source_column: jax.ShapeDtypeStruct((), np.int32)}

    def needed_columns(self, columns: Sequence[str]) -> Sequence[str]:
        if self.source_column not in columns:
            return columns  # which may know of nested names
        return [name for name in columns if name != self.source_column]

    def plain_indices(self, request: Request) -> Indices:
        """The first indices at which the unshuffled mix has these rows. -1 is for one it lacks."""
        found = np.empty(len(request), np.int64)
        draws = self._draws(request)
        for child, part in self.parts(request, draws):
            counts = child.mixture.plain_indices(part) if part.ordering else part.indices
            number = int(draws[0, part.outer_rows][0])
            found[part.outer_rows] = [self.schedule.position_of(number, n) for n in counts.tolist()]
        return np.where(found < self.size, found, -1)

    def describe(self) -> str:
        return f"mix of {len(self.children)}"


def _unlike(children: Sequence[Source]) -> list[Source]:
    """The children that have rows, if their specs are not all the same."""
    filled = [child for child in children if child.size]
    return filled if any(child.spec != filled[0].spec for child in filled) else []


def _may_vary_in_length(source: Source) -> bool:
    rows = np.arange(min(source.size, _ROWS_PROBED))
    columns = jax.tree.leaves(source.get(Request.direct(rows)))
    return any(isinstance(column, Uneven) for column in columns)
