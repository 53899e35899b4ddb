"""The view that turns a column of encoded images into pixels, and moves masks and boxes along."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from itertools import pairwise, repeat
from typing import Any, TypeAlias

import jax
import numpy as np

from jaxdata.core.batches import Batch, column_name, objects
from jaxdata.core.blame import BadRow
from jaxdata.core.collate import collate
from jaxdata.core.request import Request
from jaxdata.core.selection import Selection, is_selected, selected_names
from jaxdata.core.source import Source
from jaxdata.core.view import View
from jaxdata.errors import DataError
from jaxdata.formats.images.annotations import Annotation
from jaxdata.formats.images.cache import PixelCache, RecentPixels
from jaxdata.formats.images.columns import (
    Path,
    as_bytes,
    column_at,
    find_images,
    is_list,
    naming,
    node_at,
    selectable,
    stacked,
    unwrapped,
    with_columns,
    with_node,
)
from jaxdata.formats.images.crops import PaddedCrop
from jaxdata.formats.images.cutter import Cutter, Geometry, Job, mirror
from jaxdata.formats.images.outputs import Output, spans_of
from jaxdata.formats.images.pixels import CHANNELS, Mode
from jaxdata.indices import Array, Indices, starts_of
from jaxdata.runtime.buffers import empty
from jaxdata.runtime.lazy import cached_property
from jaxdata.runtime.turns import Turns

# A value for each image.
Values: TypeAlias = Array | list[Array]

_PLANNED_TOGETHER = 32


class Decoded(View):
    """The parent with a column of pixels for each output in place of the encoded images."""

    def __init__(
        self,
        parent: Source,
        column: str,
        holds_lists: bool,
        mode: Mode,
        outputs: tuple[Output, ...],
        annotations: tuple[Annotation, ...],
        cache: PixelCache | None,
    ) -> None:
        super().__init__([parent])
        self.column, self.holds_lists, self.mode = column, holds_lists, mode
        self.outputs, self.annotations = outputs, annotations
        self.path = find_images(parent.spec, column)
        self.is_in_dict = bool(self.path) and isinstance(node_at(parent.spec, self.path[:-1]), dict)
        stem = column_name(self.path[-1:]) if self.path else column
        #: The name of each output's pixels.
        self.names = [output.view or stem for output in outputs]
        #: For the padded outputs, by number: the column that says where the picture lies.
        self.extents = {
            number: f"{self.names[number]}_extent"
            for number, output in enumerate(outputs)
            if isinstance(output.crop, PaddedCrop) and (self.is_in_dict or output.view)
        }
        # The outputs whose pixels `select` has left out. They still shape the decoding.
        self.unseen: tuple[str, ...] = ()
        self._cache = cache
        self._turns, self._png_turns = Turns(), Turns()
        self.random = any(output.is_random for output in outputs)

    @cached_property
    def _cutter(self) -> Cutter:
        crops = [output.crop for output in self.outputs if output.crop]
        return Cutter(crops, self.mode, self._cache, bool(self.annotations or self.extents))

    @cached_property
    def _is_plain(self) -> bool:
        """Whether it only replaces the encoded images with one crop of each."""
        return not (self.outputs[0].view or self.annotations or self.extents or self.unseen)

    def key(self) -> tuple[Any, ...]:
        crop = self.outputs[0].crop
        key = "decode_images-2", self.column, self.mode, crop and asdict(crop)
        if self._is_plain and not self.outputs[0].flip:
            return key
        outputs = [each.key() for each in self.outputs]
        return *key, outputs, [each.key() for each in self.annotations], self.unseen

    @cached_property
    def _with_recent_pixels(self) -> "Decoded":
        twin = self.copied()
        twin._cache = RecentPixels()
        return twin

    def combine(self, batches: list[Batch], request: Request) -> Batch:
        if self.random and self._cache is None and request.overlaps_next:
            return self._with_recent_pixels.combine(batches, request)
        [batch] = batches
        decode = self._decode_lists if self.holds_lists else self._decode
        with request.report.stage("decode"):
            columns, images = decode(column_at(batch, self.path), request)
            if self._is_plain:
                return with_node(batch, self.path, columns[self.names[0]])
            changes: list[tuple[Sequence[Path], dict[str, Batch]]] = [([self.path], columns)]
            for each in self.annotations:
                followed = each.follow(batch, images, self.outputs, self._cache)
                named = zip(each.names(self.outputs), followed, strict=True)
                changes.append((each.paths, {n: each.column(rows, request) for n, rows in named}))
            has_counts = any(output.count for output in self.outputs)
            for paths, columns in changes:
                batch = with_columns(batch, paths, columns, keeps_lists=not has_counts)
            return batch

    def _decode(self, images: Array, request: Request) -> tuple[dict[str, Batch], list[Geometry]]:
        found, geometries = self._values(images, np.arange(len(request)), request)
        columns = {n: collate(v, request) if isinstance(v, list) else v for n, v in found.items()}
        return columns, geometries

    def _decode_lists(
        self, lists: Array, request: Request
    ) -> tuple[dict[str, Batch], list[Geometry]]:
        for row in (row for row, value in enumerate(lists) if not is_list(value)):
            problem = f"Expected a list of images, not {type(lists[row]).__name__}."
            raise BadRow(row, problem, self.column)
        counts = list(map(len, lists))
        images = objects(unwrapped(image) for value in lists for image in value)
        found, geometries = self._values(images, np.arange(len(request)).repeat(counts), request)
        spans, columns = list(pairwise(starts_of(counts).tolist())), {}
        for name, values in found.items():
            if not isinstance(values, list) and len(set(counts)) == 1:
                columns[name] = values.reshape(len(counts), counts[0], *values.shape[1:])
            else:
                columns[name] = collate([stacked(values[a:b]) for a, b in spans], request)
        if not self.annotations:
            return columns, []
        for row, (start, stop) in enumerate(spans):
            if len({geometry[:3] for geometry in geometries[start:stop]}) != 1:
                problem = "Masks and boxes follow a list of images only if those have one size."
                raise BadRow(row, problem, self.column)
        return columns, [geometries[start] for start, _ in spans]

    def _values(
        self, images: Array, rows: Indices, request: Request
    ) -> tuple[dict[str, Values], list[Geometry]]:
        """The columns for images that lie in these rows. Those of one row share their draws."""
        keys = request.random_keys(self.ordinal)[rows] if self.random else rows
        found: dict[str, Values] = {}
        jobs: list[Any] = []
        for name, output in zip(self.names, self.outputs, strict=True):
            outs: Any = [repeat(None)] * (output.count or 1)
            if output.crop and not self._cutter.is_exact and name not in self.unseen:
                shape = *output.crop.shape, CHANNELS[self.mode]
                found[name] = pixels = empty((len(images), *output.axis, *shape), np.uint8)
                outs = pixels.swapaxes(0, 1) if output.axis else [pixels]
            for (draws, mirrored), out in zip(output.draws(keys), outs, strict=True):
                jobs.append(zip(repeat(output.crop), draws, mirrored, out))
        make = self._exactly if self._cutter.is_exact else self._filter
        geometries = make(images, rows.tolist(), list(zip(*jobs, strict=True)), found)
        for number, (output, span) in enumerate(spans_of(self.outputs) if self.extents else ()):
            if number in self.extents:
                places = [cut.place for each in geometries for cut in each.cuts[span]]
                corners = [(left, top, left + w, top + h) for top, left, h, w in places]
                found[self.extents[number]] = np.array(corners, np.int32).reshape(
                    -1, *output.axis, 4
                )
        return found, geometries

    def _exactly(
        self, images: Array, rows: list[int], jobs: list[Sequence[Job]], found: dict[str, Values]
    ) -> list[Geometry]:
        """Adds the unfiltered pixels to `found`."""
        done = []
        with self._turns.over(len(images)):
            for value, row, its_jobs in zip(images, rows, jobs, strict=True):
                with naming(row, self.column):
                    done.append(self._cutter.exactly(as_bytes(value), its_jobs))
        for name, (output, span) in zip(self.names, spans_of(self.outputs), strict=True):
            if name not in self.unseen:
                found[name] = [np.stack(c[span]) if output.axis else c[span][0] for c, _ in done]
        return [geometry for _, geometry in done]

    def _filter(
        self, images: Array, rows: list[int], jobs: list[Sequence[Job]], found: dict[str, Any]
    ) -> list[Geometry]:
        """Fills the pixels in `found`."""
        places, crop = list(range(len(images))), self.outputs[0].crop
        if self._is_plain and self._cache is None and crop and crop.keeps_an_image_of_its_shape:
            from jaxdata.formats.images.png import decode_plain_pngs

            [out] = found.values()
            encoded = [value if isinstance(value, bytes) else b"" for value in images]
            places = decode_plain_pngs(encoded, out, self._png_turns)
            if self.random and (mirrored := [n for n, [job] in enumerate(jobs) if job[2]]):
                out[mirrored] = mirror(out[mirrored])
            if not places:
                return []
        geometries = []
        with self._turns.over(len(places)):
            # A decoding empties the processor's caches, after which Python is several times
            # slower, and it holds the GIL. So the plans for several images are made together.
            for first in range(0, len(places), _PLANNED_TOGETHER):
                fills = {}
                try:
                    for place in places[first : first + _PLANNED_TOGETHER]:
                        fills[place], found_geometry = self._cutter.plan(
                            as_bytes(images[place]), jobs[place]
                        )
                        if found_geometry:
                            geometries.append(found_geometry)
                    for place in fills:
                        fills[place]()
                except ValueError:
                    with naming(rows[place], self.column):
                        raise
        return geometries

    def error_at(
        self, request: Request, row: int, problem: str, column: str | None = None
    ) -> DataError:
        """Of a row's several records, as beside a table of labels, it names the column's own."""
        path = next((each.paths[0] for each in self.annotations if each.name == column), self.path)
        [origins] = self.origins(request.take(slice(row, row + 1)))
        narrows = len(origins) > 1 and isinstance(self.child.spec, Mapping)
        owner = self.child.select_columns([column_name(path[:1])]) if narrows else self.child
        return owner.error_at(request, row, problem, column)

    @cached_property
    def spec(self) -> Any:
        crop = self.outputs[0].crop
        if crop is None or self.mode == "stored" or self.holds_lists or not self._is_plain:
            return super().spec
        pixels = jax.ShapeDtypeStruct((*crop.shape, CHANNELS[self.mode]), np.uint8)
        return with_node(self.child.spec, self.path, pixels)

    def select_columns(self, columns: Sequence[str]) -> Source:
        def is_wanted(path: Path, *names: str) -> bool:
            """Whether any of these columns beside `path` is."""
            outer = [column_name([step]) for step in path[:-1]]
            return any(is_selected([*outer, name], columns) for name in names)

        if self._is_plain:
            child = self.child.select_columns(columns)
            return self.with_children([child]) if is_wanted(self.path, *self.names) else child
        kept = [a for a in self.annotations if is_wanted(a.paths[0], *a.names(self.outputs))]
        unseen = tuple(name for name in self.names if not is_wanted(self.path, name))
        child, spec = self.child, self.child.spec
        is_needed = (
            kept or len(unseen) < len(self.names) or is_wanted(self.path, *self.extents.values())
        )
        if isinstance(spec, Mapping):
            inputs = [self.path] if is_needed else []
            inputs += [path for each in kept for path in each.paths]
            names = [*selected_names(spec, columns), *map(selectable, inputs)]
            child = child.select_columns(Selection(names, spec))
        if not is_needed:
            return child
        narrow = self.with_children([child])
        narrow.annotations, narrow.unseen = tuple(kept), unseen
        return narrow

    def describe(self) -> str:
        return f"{self.child.describe()}.decode_images"
