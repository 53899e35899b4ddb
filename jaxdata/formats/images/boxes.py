"""Objects' boxes, which follow their image's crops, and come out as corners in the result."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, ClassVar, Literal, TypeAlias

import numpy as np

from jaxdata.core.batches import Batch, column_name
from jaxdata.core.blame import BadRow
from jaxdata.formats.images.annotations import Annotation, path_of
from jaxdata.formats.images.cache import PixelCache
from jaxdata.formats.images.columns import (
    Rows,
    as_numbers,
    column_at,
    is_ragged,
    naming,
    paths_by_name,
)
from jaxdata.formats.images.crops import Cut
from jaxdata.formats.images.cutter import Geometry
from jaxdata.formats.images.orientation import MIRRORED, TRANSPOSED, UPSIDE_DOWN
from jaxdata.formats.images.outputs import Output, spans_of
from jaxdata.indices import Array, Indices, starts_of

BoxFormat: TypeAlias = Literal[
    "xyxy", "xywh", "cxcywh", "yxyx", "rel_xyxy", "rel_xywh", "rel_cxcywh", "rel_yxyx"
]

_SIDES = ("xmin", "ymin", "xmax", "ymax")
# A box may overhang its image, but a fraction beyond this is taken for pixels.
_LARGEST_FRACTION = 2


@dataclass(frozen=True)
class Boxes(Annotation):
    """Corners are held as (box, first or second corner, x or y)."""

    format: BoxFormat
    suffixes: ClassVar[tuple[str, ...]] = ("", "_visible")

    @property
    def is_relative(self) -> bool:
        return self.format.startswith("rel_")

    def follow(
        self,
        batch: Batch,
        images: Sequence[Geometry],
        outputs: Sequence[Output],
        cache: PixelCache | None,
    ) -> list[list[Array]]:
        given = self.given(batch)
        corners, owners = self.corners(given)
        corners = self._upright(corners, images, owners)
        spans = list(pairwise(starts_of([boxes.size // 4 for boxes in given]).tolist()))
        cuts_by_crop, columns = list(zip(*(image.cuts for image in images), strict=True)), []
        for output, crops in spans_of(outputs):
            moved = np.stack([_moved(corners, cuts, owners) for cuts in cuts_by_crop[crops]])
            is_visible: Any = (moved[:, :, 1] > moved[:, :, 0]).all(-1)
            moved[~is_visible] = 0
            for values, last in ((moved, (4,)), (is_visible, ())):
                columns.append([
                    values[:, start:stop].reshape((*output.axis, *boxes.shape[:-1], *last))
                    for (start, stop), boxes in zip(spans, given, strict=True)
                ])  # fmt: skip
        return columns

    def given(self, batch: Batch) -> list[Array]:
        """The boxes of each row, with four numbers along the last axis."""
        rows = []
        for row, parts in enumerate(zip(*(column_at(batch, p) for p in self.paths), strict=True)):
            with naming(row, self.name):
                first, *others = sides = list(map(as_numbers, parts))
                if any(side.shape != first.shape for side in others):
                    raise ValueError(f"Its four sides have shapes {[s.shape for s in sides]}.")
                boxes = np.stack(sides, -1) if others else first
                is_flat = (
                    boxes.ndim == 1 and not len(boxes) % 4 and (self.is_ragged or not boxes.size)
                )
                if not is_flat and boxes.shape[-1:] != (4,):
                    raise ValueError(f"A box is four numbers, and these have shape {boxes.shape}.")
                rows.append(boxes.reshape(-1, 4) if is_flat else boxes)
        return rows

    def corners(self, given: list[Array]) -> tuple[Array, Indices]:
        """The corners of all rows' boxes, in the units that they came in, and the row of each."""
        boxes = np.concatenate([each.reshape(-1, 4) for each in given], dtype=np.float64)
        owners = np.arange(len(given)).repeat([each.size // 4 for each in given])
        is_padding = np.isnan(boxes).all(1) | ((boxes == boxes[:, :1]) & (boxes < 0)).all(1)
        boxes[is_padding] = 0
        corners = boxes.reshape(-1, 2, 2).copy()
        order = self.format.removeprefix("rel_") if len(self.paths) == 1 else "xyxy"
        with np.errstate(invalid="ignore"):
            if order == "cxcywh":
                corners[:, 0] -= corners[:, 1] / 2
            if order.endswith("wh"):
                corners[:, 1] += corners[:, 0]
        faults = {
            "is not finite": ~np.isfinite(boxes),
            "ends before it starts": corners[:, 1] < corners[:, 0],
            "looks like pixels, not fractions": self.is_relative & (boxes > _LARGEST_FRACTION),
        }
        for fault, flags in faults.items():
            for at in np.flatnonzero(flags.any(1))[:1]:
                problem = f"With box_format={self.format!r}, the box {boxes[at].tolist()} {fault}."
                raise BadRow(int(owners[at]), problem, self.name)
        return corners[..., ::-1] if order == "yxyx" else corners, owners

    def _upright(self, corners: Array, images: Sequence[Geometry], owners: Indices) -> Array:
        """Corners in the pixels of the upright image."""
        facts = np.array([(image.width, image.height, image.orientation) for image in images])
        sizes, turns = facts[owners, None, :2], facts[owners, 2] * self.is_turned
        corners = np.where(np.isin(turns, TRANSPOSED)[:, None, None], corners[..., ::-1], corners)
        corners = corners * sizes if self.is_relative else corners
        is_reversed = np.stack([np.isin(turns, MIRRORED), np.isin(turns, UPSIDE_DOWN)], -1)
        return np.where(is_reversed[:, None], sizes - corners[:, ::-1], corners)


def _moved(corners: Array, cuts: Sequence[Cut], owners: Indices) -> Array:
    """Corners in the results of one crop of each image, clipped to what those show of it."""
    # Reversed, a rectangle is its size and then its corner, each with x first.
    facts = np.array([(*cut.box[::-1], *cut.place[::-1], cut.mirrored, False) for cut in cuts])
    size, start, new_size, new_start, is_mirrored = (
        facts[owners].reshape(-1, 5, 1, 2).swapaxes(0, 1)
    )
    inside = np.clip((corners - start) * new_size / size, 0, new_size)
    moved: Array = new_start + np.where(is_mirrored, new_size - inside[:, ::-1], inside)
    return moved.astype(np.float32)


def boxes_in(spec: Any, name: str, format: BoxFormat, rows: Rows, is_turned: bool) -> Boxes:
    """Finds a column of boxes, or one for each side, and tries `format` on the first `rows`."""
    known = paths_by_name(spec)
    if name not in known and all(f"{name}/{side}" in known for side in _SIDES):
        paths = tuple(known[f"{name}/{side}"] for side in _SIDES)
        stem = column_name(paths[0][-1:]).removesuffix(_SIDES[0]) + "xyxy"
    else:
        paths = (path_of(spec, name, "boxes"),)
        stem = column_name(paths[0][-1:])
    rows, shapes = list(rows), set()
    for _, batch in rows:  # After a map, the spec tells only of the first row.
        with suppress(ValueError):
            shapes.add(as_numbers(column_at(batch, paths[0])[0]).shape)
    differ = is_ragged(column_at(spec, paths[0])) or len(shapes) > 1
    boxes = Boxes(name, paths, stem, is_turned, differ, format)
    problems, largest = [], []
    for row, batch in rows:
        try:
            corners, _ = boxes.corners(boxes.given(batch))
            largest += [corners.max()] if corners.any() else []
        except BadRow as bad:
            problems.append(f"Column {name!r}, row {row}: {bad.problem}")
    # One bad row is the data's fault, and comes again at its step. Many are the setting's.
    if problems and (not largest or len(problems) > max(len(largest) // 3, 1)):
        raise ValueError(f"{problems[0]} Check that boxes and box_format describe the data.")
    if largest and max(largest) < _LARGEST_FRACTION and not boxes.is_relative:
        raise ValueError(
            f"The first boxes in column {name!r} end by {max(largest):.3g}, so they look like "
            f'fractions of the image, not pixels. Pass box_format="rel_{format}".'
        )
    return boxes
