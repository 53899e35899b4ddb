"""The steps of the episodes that are being read, so that each episode is parsed once."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxdata.core.batches import from_list, objects, owned
from jaxdata.core.blame import BadRow
from jaxdata.core.collate import collate
from jaxdata.core.request import Request
from jaxdata.core.row_cache import RowCache
from jaxdata.core.source import Source
from jaxdata.errors import DataError
from jaxdata.indices import BLOCK_BYTES, Array, Indices, runs_at, starts_of
from jaxdata.runtime.report import Report
from jaxdata.views.substitute import has_stand_ins

_OBJECTS_SAMPLED = 16
_OBJECT_BYTES = 48


@dataclass(frozen=True)
class StepColumn:
    """One step's value in a column, and about how many bytes a step keeps of it."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    is_sequence: bool
    nbytes: int

    @classmethod
    def like(cls, name: str, column: Array, is_sequence: bool, steps: int) -> "StepColumn":
        """Going by a column that holds one episode of so many steps."""
        values = _as_steps(column[0]) if is_sequence else column
        nbytes = _rough_bytes(values) // steps + 8 * (not is_sequence)
        return cls(name, values.shape[1:], values.dtype, is_sequence, nbytes)

    @property
    def is_kept_once(self) -> bool:
        """Whether only an episode's first step holds it, as an object, since it may be large."""
        return not self.is_sequence and bool(self.shape or self.dtype.hasobject)

    def blank(self, steps: int) -> Array:
        if self.is_kept_once:
            return np.empty(steps, object)
        return np.zeros((steps, *self.shape), self.dtype)

    def flat(self, column: Array, counts: Indices) -> Array:
        """What is kept of some episodes' column, with a row for each step."""
        if self.is_kept_once:
            kept = self.blank(int(counts.sum()))
            kept[starts_of(counts)[:-1]] = objects(column)
            return kept
        if not self.is_sequence:
            return self._joined(column[:, None], np.ones_like(counts)).repeat(counts)
        return self._joined(column, counts)

    def _joined(self, column: Array, counts: Indices) -> Array:
        rows = list(map(_as_steps, column))
        for row, (steps, count) in enumerate(zip(rows, counts.tolist(), strict=True)):
            if steps.shape[:1] != (count,):
                problem = (
                    f"It has {len(steps) if steps.ndim else 0} elements, where {count} are due. "
                    "The sequences that unnest takes apart must be equally long in each row."
                )
                raise BadRow(row, problem, self.name)
            is_alike = steps.dtype == self.dtype or np.can_cast(steps.dtype, self.dtype)
            if steps.shape[1:] != self.shape or not is_alike:
                problem = (
                    f"It holds {self.dtype}{list(self.shape)} in the first row, and "
                    f"{steps.dtype}{list(steps.shape[1:])} in this one. Make them agree with map."
                )
                raise BadRow(row, problem, self.name)
        return np.concatenate(rows, dtype=self.dtype)


def _as_steps(row: Any) -> Array:
    is_ready = isinstance(row, np.ndarray) and row.dtype.kind not in "SUT"
    steps: Array = row if is_ready else np.asarray(owned(from_list(row)))
    return steps


def _rough_bytes(value: Any) -> int:
    """Orders follow it, so it must not depend on the version of Python, as `getsizeof` does."""
    if not isinstance(value, np.ndarray):
        return len(value) if isinstance(value, bytes | str) else 0
    if not (value.dtype.hasobject and value.size):
        return value.nbytes
    sample = value.ravel()[:: math.ceil(value.size / _OBJECTS_SAMPLED)]
    return value.size * (sum(map(_rough_bytes, sample)) // len(sample) + _OBJECT_BYTES)


class StepStore:
    """Reads a child's episodes, a few at a time, and keeps their steps end to end.

    Args:
        starts: Each episode's first step, and then the number of steps.
        columns: One for each leaf of the child's batches.
    """

    def __init__(self, child: Source, starts: Indices, columns: Sequence[StepColumn]) -> None:
        self.child, self.starts, self.columns = child, starts, columns
        step_bytes = max(sum(column.nbytes for column in columns), 1)
        stretches = starts[:-1] // max(BLOCK_BYTES // step_bytes, 1)
        firsts = starts[np.flatnonzero(np.diff(stretches, prepend=-1))]
        cuts = np.union1d(firsts, starts[-1:])
        self.cache = RowCache(cuts, np.arange(len(cuts) - 1), int(starts[-1]) * step_bytes)
        self._announced = np.zeros(len(cuts) - 1, bool)
        # For each bad episode, what is wrong and in which column. The cache holds blanks for it.
        self._problems: dict[int, tuple[str, str | None]] = {}
        # The episodes that a user's wrapper gave a stand-in for, which was measured in their place.
        self._stand_ins: set[int] = set()

    def __reduce__(self) -> Any:
        return StepStore, (self.child, self.starts, self.columns)

    def take(self, request: Request, numbers: Sequence[int]) -> list[Array]:
        """The requested steps of the columns that have these numbers."""
        self.prefetch(request)  # so that the episodes are fetched side by side
        load, found = partial(self._load, request.report), dict[int, Array]()
        if once := [number for number in numbers if self.columns[number].is_kept_once]:
            firsts = request.inner(self.starts[runs_at(self.starts, request.indices)])
            found.update(zip(once, self.cache.take(firsts, load, once), strict=True))
        if each := [number for number in numbers if number not in found]:
            found.update(zip(each, self.cache.take(request, load, each), strict=True))
        if self._problems:
            for row, episode in enumerate(runs_at(self.starts, request.indices).tolist()):
                if episode in self._problems:
                    raise BadRow(row, *self._problems[episode])
        if self._stand_ins:
            episodes = runs_at(self.starts, request.indices)
            request.mark_substituted(np.flatnonzero(np.isin(episodes, list(self._stand_ins))))
        for number in once:
            if (column := self.columns[number]).shape:
                rows = found[number].tolist()
                found[number] = np.stack(rows) if column.dtype.hasobject else collate(rows, request)
        return [owned(found[n]) if found[n].dtype.hasobject else found[n] for n in numbers]

    def step(self, index: int, numbers: Sequence[int]) -> list[Any] | None:
        """One step of columns of numbers that each step keeps, if it is at hand and good."""
        row = self.cache.row(index, numbers)
        return None if self._problems or self._stand_ins else row

    def prefetch(self, request: Request) -> None:
        """Announces each episode once, since a reader keeps it for as many reads as it expects."""
        if not self.child.lookahead:
            return
        pieces = self.cache.missing(self.cache.pieces_of(request.indices))
        if len(pieces := pieces[~self._announced[pieces]]):
            self._announced[pieces] = True
            self.child.prefetch(_request_for(np.concatenate(list(map(self._episodes, pieces)))))

    def _episodes(self, piece: int) -> Indices:
        """Those of a piece that have any steps."""
        first, stop = self.starts.searchsorted(self.cache.starts[piece : piece + 2]).tolist()
        episodes: Indices = np.flatnonzero(np.diff(self.starts[first : stop + 1])) + first
        return episodes

    def _load(self, report: Report, first: int, stop: int) -> Iterator[tuple[int, list[Array]]]:
        for piece in range(first, stop):
            yield piece, self._steps_or_blanks(self._episodes(piece), report)
            self._announced[piece] = False

    def _steps_or_blanks(self, episodes: Indices, report: Report) -> list[Array]:
        """A bad episode must spoil no other, whichever it is read with."""
        counts, request = self.starts[episodes + 1] - self.starts[episodes], _request_for(episodes)
        try:
            leaves = jax.tree.leaves(self.child.get(request))
            if request.report.substituted and has_stand_ins(self.child):
                raise BadRow(0, "The row that holds this element is bad.")
            self._stand_ins.update(episodes[request.report.substituted].tolist())
            request.report.substituted.clear()
            report.add(request.report)
            pairs = zip(self.columns, leaves, strict=True)
            return [column.flat(leaf, counts) for column, leaf in pairs]
        except (BadRow, DataError) as error:
            if isinstance(error, DataError) and error.record is None:
                raise
            problem = error.problem, error.column
        if len(episodes) == 1:
            self._problems[episodes.item()] = problem
            return [column.blank(counts.item()) for column in self.columns]
        halves = (self._steps_or_blanks(half, report) for half in np.array_split(episodes, 2))
        return list(map(np.concatenate, zip(*halves, strict=True)))


def _request_for(episodes: Indices) -> Request:
    request = Request.direct(episodes, "unnest")
    request.streaming = True  # The steps are kept, so the child need keep nothing.
    return request
