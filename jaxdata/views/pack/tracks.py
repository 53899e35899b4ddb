"""Packed rows whose columns have lengths of their own, and values for each segment."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np

from jaxdata.core.batches import TEXT_OR_OBJECT_KINDS, Batch
from jaxdata.core.blame import BadRow
from jaxdata.core.request import Request
from jaxdata.core.source import Source
from jaxdata.core.view import Select
from jaxdata.errors import whole_number
from jaxdata.indices import Array, Indices, ranges, starts_of
from jaxdata.runtime.buffers import empty
from jaxdata.runtime.lazy import cached_property
from jaxdata.views.lengths import (
    Measuring,
    columns_of,
    knows_lengths,
    measured,
    sequence_columns,
    substitutes,
)
from jaxdata.views.pack.joining import Planned
from jaxdata.views.pack.pads import pads_of
from jaxdata.views.pack.plan import Lengths, Segments
from jaxdata.views.pack.planning import Census, make_plan
from jaxdata.views.pack.rules import TrackPacking
from jaxdata.views.pack.sequences import example_lengths, listed_lengths, misplanned
from jaxdata.views.ragged import blanks_of, end_to_end, padded, places_of, put, read_joined
from jaxdata.workers.base import Workers

RowLength: TypeAlias = int | Mapping[Any, int]
ADDED = ("segment_ids", "positions")


class Track(NamedTuple):
    """Columns that are equally long within an example, and so share segment ids and positions."""

    columns: tuple[str, ...]
    length: int
    # Whether those are named after the first column.
    is_named: bool


def tracks_of(source: Source, length: RowLength) -> list[Track]:
    """Every column that is in no track must be fit to be a value for each segment."""
    spec = columns_of(source.spec)
    if isinstance(length, int):
        sequences = (name for name, leaf in spec.items() if leaf.shape or leaf.dtype == object)
        tracks = [Track(tuple(sequences), length, False)]
    else:
        tracks = [
            Track(
                names if isinstance(names, tuple) else (names,),
                whole_number(f"The length of {names!r}", size, 1),
                True,
            )
            for names, size in length.items()
        ]
    named = [name for track in tracks for name in track.columns]
    if not (tracks and all(track.columns for track in tracks)):
        raise ValueError(f"length={length} leaves no sequence among {list(spec)} to pack.")
    for name in named:
        if name not in spec:
            raise KeyError(f"There is no column {name!r}. The columns are {list(spec)}.")
        if named.count(name) > 1:
            raise ValueError(f"length names the column {name!r} twice.")
    others = [name for name in spec if name not in named]
    ragged = (
        sequence_columns(source) if any(spec[n].shape or _is_text(spec[n]) for n in others) else []
    )
    for name in others:
        if name in ragged:
            raise ValueError(
                f"Column {name!r} is a sequence, and length={length} has none for it. Give it one, "
                f"name it with a column that is as long, as in {{{(named[0], name)}: "
                f"{tracks[0].length}}}, or leave it out with select."
            )
        if _is_text(spec[name]):
            raise TypeError(
                f"pack joins numbers, but column {name!r} holds text or other objects. "
                "Leave it out with select, or convert it with encode or a map."
            )
    return sorted(tracks)


def check_free(columns: Mapping[str, Any]) -> None:
    for name in columns.keys() & ADDED:
        raise ValueError(f"pack adds the column {name!r}, which the examples have already.")


def _is_text(leaf: Any) -> bool:
    return leaf.dtype.kind in TEXT_OR_OBJECT_KINDS


class PackedTracks(Planned):
    """Plans its rows now. `check` may refuse the examples, once they are counted."""

    call = "pack"

    def __init__(
        self,
        child: Source,
        tracks: Sequence[Track],
        rule: TrackPacking,
        check: Callable[[Census], None],
        pad: Any,
        declared: Any,
        workers: Workers | None,
        shares_plan: bool,
    ) -> None:
        self.tracks = tracks
        spec, named = columns_of(child.spec), [name for each in tracks for name in each.columns]
        self._values = [name for name in spec if name not in named]
        self._places = places_of(child, list(spec), self.call, [])
        places_of(child, [each.columns[0] for each in tracks if each.is_named], self.call, ADDED)
        check_free({} if tracks[0].is_named else child.spec)
        self.blanks = blanks_of(child, named)
        self.blanks |= {n: np.empty((0, *spec[n].shape), spec[n].dtype) for n in self._values}
        pads = pads_of(pad, self.blanks)
        self.pads = dict(zip(sorted(self.blanks), pads, strict=True))
        lengths, self._lengths_are_sure = _lengths(child, tracks, declared, workers, shares_plan)
        planners = workers if self._lengths_are_sure else None
        self.plan, self.census = make_plan(
            _measuring(child, tracks), lengths, rule, check, planners, declared is None, shares_plan
        )
        self.most_segments = rule.max_segments or self.census.most_segments
        super().__init__([child], self.plan.group_rows[-1])

    def key(self) -> tuple[Any, ...]:
        return "pack_tracks-1", self.row_key(), self.tracks, self.pads, self.most_segments

    def row_key(self) -> Any:
        return [[track.length for track in self.tracks], *self.plan.row_key()]

    @cached_property
    def _parts(self) -> list[Source]:
        """The child's columns, track by track, and then any others."""
        groups = [*(track.columns for track in self.tracks), self._values]
        return [Select(self.child, names) for names in groups if names]

    def read(self, request: Request) -> Batch:
        from jaxdata.views.pack.kernels import number_segments

        inner = self._inner(request, segments := self.plan.segments(request.indices))
        flats = self._read_flat(inner, segments) or self._read_rows(inner, segments)
        counts, batch = segments.counts, dict[str, Any]()

        def rows(name: str, fills: Indices, length: int) -> Array:
            return padded(flats[name], fills, length, self.pads[name])

        with request.report.stage("decode"):
            firsts = np.cumsum(counts) - counts
            for track, sizes in zip(self.tracks, segments.sizes.T.copy(), strict=True):
                fills = np.add.reduceat(sizes, firsts)
                added = [empty((len(request), track.length), np.int32) for _ in ADDED]
                number_segments(counts, sizes, *added)
                self._put(batch, track, partial(rows, fills=fills, length=track.length), added)
            for name in self._values:
                put(batch, self._places[name], rows(name, counts, self.most_segments))
        return batch

    def _put(
        self, batch: Batch, track: Track, column: Callable[[str], Any], added: Sequence[Any]
    ) -> None:
        beside = dict(zip(ADDED, added, strict=True))
        if not track.is_named:
            batch.update(beside)
        for number, name in enumerate(track.columns):
            is_first = track.is_named and not number
            put(batch, self._places[name], column(name), **(beside if is_first else {}))

    def _read_flat(self, request: Request, segments: Segments) -> dict[str, Array] | None:
        """Each column's values end to end, if the format gives them so."""
        if not self._lengths_are_sure:
            return None
        flats: dict[str, Array] = {}
        for part, sizes in zip(self._parts, segments.sizes.T.copy(), strict=False):
            if (found := part.read_flat(request, segments.skips, sizes)) is None:
                return None
            flats |= columns_of(found)
        if self._values:
            flats |= columns_of(self._parts[-1].get(request))
        return flats if all(map(self._is_like_blank, flats.items())) else None

    def _is_like_blank(self, column: tuple[str, Array]) -> bool:
        blank, flat = self.blanks[column[0]], column[1]
        return (flat.dtype, flat.shape[1:]) == (blank.dtype, blank.shape[1:])

    def _read_rows(self, request: Request, segments: Segments) -> dict[str, Array]:
        named = {name: self.blanks[name] for track in self.tracks for name in track.columns}
        batch, ragged = read_joined(self.child, request, named)
        columns = columns_of(batch) if self._values else {}
        for number, track in enumerate(self.tracks):
            planned, sizes = segments.lengths[:, number], segments.sizes[:, number]
            for name in track.columns:
                flat, found = ragged[name]
                for row in np.flatnonzero(found != planned)[:1]:
                    problem = misplanned(found[row], planned[row], self.call)
                    raise self.child.error_at(request, row, problem, name)
                if len(flat) != sizes.sum():
                    flat = flat[ranges(starts_of(found)[:-1] + segments.skips, sizes)]
                columns[name] = flat
        for name in self._values:
            if not self._is_like_blank((name, columns[name])):
                rows = [np.asarray(value)[None] for value in columns[name]]
                try:
                    columns[name] = end_to_end(rows, self.blanks[name])
                except BadRow as bad:
                    raise self.child.error_at(request, bad.row, bad.problem, name) from None
        return columns

    @cached_property
    def spec(self) -> Any:
        def leaf(name: str, length: int) -> Any:
            blank = self.blanks[name]
            return jax.ShapeDtypeStruct((length, *blank.shape[1:]), blank.dtype)

        spec: dict[str, Any] = {}
        for track in self.tracks:
            added = [jax.ShapeDtypeStruct((track.length,), np.int32)] * len(ADDED)
            self._put(spec, track, partial(leaf, length=track.length), added)
        for name in self._values:
            put(spec, self._places[name], leaf(name, self.most_segments))
        return spec


def _lengths(
    source: Source, tracks: Sequence[Track], declared: Any, workers: Workers | None, shares: bool
) -> tuple[Lengths, bool]:
    """What tells the examples' lengths in each track, and whether that is the format."""
    parts = [Select(source, track.columns) for track in tracks]
    if declared is None and not all(map(knows_lengths, parts)):
        found = measured(_measuring(source, tracks), workers, "pack", shares)
        return partial(listed_lengths, found), False
    given = [declared] * len(tracks)
    if declared is not None and tracks[0].is_named:
        names = [track.columns[0] for track in tracks]
        if not isinstance(declared, Mapping) or declared.keys() != set(names):
            raise ValueError(f"lengths must be a dict with an array for each of {names}.")
        given = [declared[name] for name in names]
    pairs = zip(parts, given, strict=True)
    each, are_sure = zip(*(example_lengths(*pair, "pack", workers) for pair in pairs), strict=True)
    return partial(_side_by_side, each), all(are_sure)


def _side_by_side(tracks: Sequence[Lengths], indices: Indices) -> Indices:
    return np.stack([lengths(indices) for lengths in tracks], axis=1)


def _measuring(source: Source, tracks: Sequence[Track]) -> Source:
    """The examples' lengths in each track."""
    names = [name for track in tracks for name in track.columns]
    # Scalars cost little, and what the source itself has read may serve the first epoch.
    has_more = any(leaf.shape for n, leaf in columns_of(source.spec).items() if n not in names)
    narrow = Select(source, names) if has_more and not substitutes(source) else source
    return Measuring(narrow, [track.columns for track in tracks])
