"""Reads the frames of some windows, and as few of them as it can."""

import math
from abc import abstractmethod
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxdata.core.batches import Batch, spread_rows
from jaxdata.core.request import Request
from jaxdata.core.source import Source, tree_of
from jaxdata.core.view import Select, View
from jaxdata.indices import Array, Indices
from jaxdata.views.subset import Subset
from jaxdata.views.windows.recent import RecentFrames

# Fewer are not worth loading a kernel for.
_LEAST_FRAMES_IN_RUNS = 1024
# A frame this large costs more than a search for its repeats does.
_COSTLY_FRAME_BYTES = 1024
# And one this large costs more to make than the Python that keeps it does.
_KEPT_FRAME_BYTES = 8192


class ReadsRuns(Source):
    """A source that may copy consecutive rows in one piece."""

    @abstractmethod
    def read_runs(self, firsts: Indices, count: int) -> Batch | None:
        """The `count` rows from each of `firsts` on, on a second axis, if that is quick."""

    @abstractmethod
    def run(self, first: int, count: int) -> Batch | None:
        """The same for one run, as a batch."""


class Places(NamedTuple):
    """Each window's anchor, and the first and last row of its episode if edges are repeated."""

    anchors: Indices
    bounds: tuple[Indices, Indices] | None = None

    def frames(self, offsets: Indices) -> Indices:
        """A row of indices for each window."""
        frames: Indices = self.anchors[:, None] + offsets
        if self.bounds:
            np.maximum(frames, self.bounds[0][:, None], out=frames)
            np.minimum(frames, self.bounds[1][:, None], out=frames)
        return frames

    def mask(self, offsets: Indices) -> Array:
        """Which frames are the ones that the offsets name."""
        real: Array = self.frames(offsets) == self.anchors[:, None] + offsets
        return real

    def take(self, rows: Indices) -> "Places":
        bounds = self.bounds and (self.bounds[0][rows], self.bounds[1][rows])
        return Places(self.anchors[rows], bounds)


class Frames:
    """The columns that share their offsets. Without any, they get no new axis."""

    def __init__(self, source: Source, offsets: tuple[int, ...] | None) -> None:
        self.source, self.has_axis = source, offsets is not None
        self.offsets = np.array(offsets or (0,), np.int64)
        self._are_consecutive = bool((np.diff(self.offsets) == 1).all())
        self._runs = source if self._are_consecutive and isinstance(source, ReadsRuns) else None
        leaves = jax.tree.leaves(source.spec)
        nbytes = sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in leaves)
        self._is_costly = source.may_draw or nbytes >= _COSTLY_FRAME_BYTES
        # Users' code may hide a random step, which shows only when it draws.
        self._draws = source.random_steps > 0
        is_kept = nbytes >= _KEPT_FRAME_BYTES and len(self.offsets) > 1 and _is_computed(source)
        self._recent = RecentFrames(source.spec) if is_kept else None

    def read(self, request: Request, places: Places) -> Batch:
        if not self.has_axis:
            return self.source.get(self.part(request, places.anchors[:, None]))
        if (runs := self._in_runs(request, places)) is not None:
            return runs
        frames = places.frames(self.offsets)
        batch = self._each_once(request, frames) if self._may_repeat(request, places) else None
        if batch is None:
            batch = self.source.get(self.part(request, frames))
        return jax.tree.map(lambda each: each.reshape(*frames.shape, *each.shape[1:]), batch)

    def example(self, anchor: int) -> Any:
        """The frames of a window that lies inside its episode, if that is quick."""
        return self._runs and self._runs.run(anchor + self.offsets.item(0), len(self.offsets))

    def part(self, request: Request, frames: Indices) -> Request:
        """The request for all of each window's frames."""
        windows = np.arange(len(request)).repeat(frames.shape[1])
        return self._inner(request, frames.ravel(), windows)

    def prefetch(self, request: Request, places: Places) -> None:
        if self.source.lookahead:
            self.source.prefetch(self._distinct(request, places.frames(self.offsets))[0])

    def _inner(self, request: Request, indices: Indices, windows: Indices) -> Request:
        part = request.inner(indices, windows)
        part.rereading = request.streaming or request.rereading
        part.streams, part.holds_frames = request.streams, True
        if self.source.may_draw:
            part.salt = lambda: self._note_draw(len(indices))
        return part

    def _note_draw(self, rows: int) -> Array:
        self._draws = True
        return np.zeros(rows, np.uint64)

    def _distinct(self, request: Request, frames: Indices) -> tuple[Request, Indices]:
        """The request for each frame once, and every frame's place in it."""
        indices, firsts, places = np.unique(frames.ravel(), return_index=True, return_inverse=True)
        return self._inner(request, indices, firsts // frames.shape[1]), places

    def _may_repeat(self, request: Request, places: Places) -> bool:
        """Whether enough frames may be alike to look for them."""
        if self._draws or request.epochs.min() != request.epochs.max():
            return False
        if self._is_costly:
            return True
        gaps = np.minimum(np.diff(np.sort(places.anchors)), len(self.offsets))
        return len(request) > 1 and bool(4 * gaps.sum() < len(gaps) * len(self.offsets))

    def _each_once(self, request: Request, frames: Indices) -> Batch | None:
        part, places = self._distinct(request, frames)
        if self._recent is not None and part.rereading:
            return self._with_recent(self._recent, part, places)
        batch = self._shared(part) if len(part) < frames.size else None
        return None if batch is None else spread_rows(batch, places)

    def _shared(self, part: Request) -> Batch | None:
        """These frames, unless they prove to have draws or marks, which are for one window each."""
        marks = part.report.substituted
        before, batch = len(marks), self.source.get(part)
        if self._draws or len(marks) > before:
            del marks[before:]
            return None
        return batch

    def _with_recent(self, recent: RecentFrames, part: Request, places: Indices) -> Batch | None:
        found = recent.find(part)
        if missing := [row for row, frame in enumerate(found) if frame is None]:
            if (batch := self._shared(rest := part.take(np.array(missing)))) is None:
                return None
            if (new := recent.keep(rest, batch)) is None:
                self._recent = None
                return None
            for row, frame in zip(missing, new, strict=True):
                found[row] = frame
        return recent.stacked([found[place] for place in places.tolist()])

    def _in_runs(self, request: Request, places: Places) -> Batch | None:
        count, last = len(self.offsets), self.source.size - len(self.offsets)
        if not self._are_consecutive or len(request) * count < _LEAST_FRAMES_IN_RUNS or last < 0:
            return None
        firsts = places.anchors + self.offsets[0]
        if not places.bounds:
            return _runs_of(self.source, firsts, count)
        batch = _runs_of(self.source, firsts.clip(0, last), count)
        cut = np.flatnonzero((firsts < places.bounds[0]) | (firsts + count > places.bounds[1] + 1))
        if batch is not None and len(cut):
            frames = places.take(cut).frames(self.offsets)
            edges = self.source.get(self.part(request.take(cut), frames))
            for column, rows in zip(jax.tree.leaves(batch), jax.tree.leaves(edges), strict=True):
                column[cut] = rows.reshape(len(cut), *column.shape[1:])
        return batch


def _is_computed(source: Source) -> bool:
    """Whether a view makes its values, as one that decodes does. Formats have their own caches."""
    views = (node for node in tree_of(source) if isinstance(node, View))
    return any(v.is_rowwise and not (v.passes_rows or isinstance(v, Select)) for v in views)


def _runs_of(source: Source, firsts: Indices, count: int) -> Batch | None:
    if isinstance(source, Select):
        runs = _runs_of(source.child, firsts, count)
        return runs if runs is None or source.passes_rows else source.selection.pick(runs)
    if isinstance(source, Subset) and isinstance(source.rows, range) and source.rows.step == 1:
        return _runs_of(source.child, firsts + source.rows.start, count)
    return source.read_runs(firsts, count) if isinstance(source, ReadsRuns) else None
