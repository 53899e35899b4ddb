"""The panels that stand side by side for each example, with their masks and boxes."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jaxdata.display import overlays, roles
from jaxdata.display.columns import Columns, class_name
from jaxdata.display.overlays import Box, color_of
from jaxdata.display.pictures import Normalization, frames_of, to_unit_range
from jaxdata.display.spectrograms import spectrogram
from jaxdata.formats.images.boxes import BoxFormat
from jaxdata.indices import Array

_MOST_SIDE = 512
_MOST_BOXES = 100
_MOST_COLUMNS = 8


@dataclass
class Panel:
    """One picture of a column, or one frame.

    Attributes:
        pixels: From 0 to 1, and thinned if they are many. `None` if they cannot be decoded.
        shape: The height and width before thinning, which masks and boxes go by.
        note: A few words to go beneath it.
        place: Its number among the frames that are shown.
    """

    column: str
    frame: int | None
    pixels: Array | None
    shape: tuple[int, ...]
    note: str = ""
    place: int = 0
    is_sound: bool = False
    tints: list[Array] = field(default_factory=list)
    boxes: list[Box] = field(default_factory=list)


def _thinned(pixels: Array, axis: int = 0) -> Array:
    stride = slice(None, None, math.ceil(max(pixels.shape[axis : axis + 2]) / _MOST_SIDE) or 1)
    return pixels[(slice(None),) * axis + (stride, stride)]


class Sheet:
    """A row of panels for each example.

    Attributes:
        mask_classes: The classes that masks of classes have shown.
        used: The columns that have been drawn in some way.
    """

    def __init__(self, columns: Columns) -> None:
        self._columns = columns
        self.rows: list[list[Panel]] = [[] for _ in next(iter(columns.values()))]
        self.mask_classes: set[int] = set()
        self.used: set[str] = set()

    def fill(
        self,
        chosen: Mapping[str, list[str] | None],
        rates: Mapping[str, int],
        normalization: Normalization | None,
    ) -> None:
        """Adds the `chosen` columns of "image", "sound" and "masks", or else those it finds."""
        columns, images, sounds = self._columns, chosen["image"], chosen["sound"]
        masks = roles.mask_columns(columns) if chosen["masks"] is None else chosen["masks"]
        heard = roles.sound_columns(columns, rates) if sounds is None else sounds
        if images is None:
            seen = [name for name in roles.picture_columns(columns) if name not in heard]
            images = [name for name in seen if name not in masks][:_MOST_COLUMNS] or seen[:1]
        for name in images:
            self.add_pictures(name, normalization)
        for name in masks:
            if name not in images and not self.add_masks(name) and chosen["masks"]:
                raise ValueError(f"Column {name!r} has no masks of the pictures' height and width.")
        for name in heard:
            if name not in images:
                self.add_sounds(name, rates.get(name))

    def add_pictures(self, name: str, normalization: Normalization | None = None) -> None:
        clips = [frames_of(name, value) for value in self._columns[name]]
        decoded = [each for clip in clips for each in clip.values() if each is not None]
        scale = to_unit_range(decoded, normalization)
        for row, clip in zip(self.rows, clips, strict=True):
            for place, (frame, pixels) in enumerate(clip.items()):
                row.append(panel := Panel(name, frame, None, (1, 1), place=place))
                if pixels is not None:
                    panel.pixels, panel.shape = scale(_thinned(pixels)), pixels.shape[:2]
        self.used.add(name)

    def add_sounds(self, name: str, rate: int | None) -> None:
        lengths: Any = self._columns.get(f"{name}_length", [None] * len(self.rows))
        for row, value, length in zip(self.rows, self._columns[name], lengths, strict=True):
            levels, note = spectrogram(value, length, rate)
            row.append(Panel(name, None, levels, levels.shape, note, is_sound=True))
        self.used.add(name)

    def _pictures_under(self, name: str) -> Iterator[tuple[int, Panel]]:
        """The panels that a column describes: those of the view that starts its name, or all."""
        pictures = [p for row in self.rows for p in row if not p.is_sound]
        views = {panel.column for panel in pictures} - {name}
        stems = {view: view.rpartition("/")[2] + "_" for view in views}
        own = [view for view in views if name.rpartition("/")[2].startswith(stems[view])]
        owners = [max(own, key=len)] if own else [panel.column for panel in pictures[:1]]
        for number, row in enumerate(self.rows):
            for panel in row:
                if panel.column in owners and panel.pixels is not None:
                    yield number, panel

    def add_masks(self, name: str) -> bool:
        """Returns whether the column has masks of the pictures' size."""
        found = []
        for number, panel in self._pictures_under(name):
            mask = overlays.mask_for(self._columns[name][number], panel.frame, panel.shape)
            if mask is not None:
                found.append((panel, _thinned(mask, axis=int(mask.ndim == 4))))
        if any(overlays.is_continuous(mask) for _, mask in found):
            self.add_pictures(name)
            return True
        two_tone = overlays.is_two_tone([mask for _, mask in found])
        for panel, mask in found:
            panel.tints.append(overlays.tint_of(mask, two_tone))
            if mask.ndim == 2:
                self.mask_classes.update(np.unique(overlays.classes_in(mask, two_tone)).tolist())
            self.used.add(name)
        return bool(found)

    def add_boxes(self, name: str, format: BoxFormat, classes: Sequence[str] | None) -> None:
        label, found = roles.box_label_column(self._columns, name), []
        for number, panel in self._pictures_under(name):
            given = np.asarray(self._columns[name][number])
            if panel.frame is not None and given.ndim > 1:
                # A clip has boxes for each frame, or the same for all.
                frames = len(self._columns[panel.column][number])
                is_own = len(given) == frames and (given.ndim > 2 or not label)
                given = given[panel.frame] if is_own else given
            if given.size % 4:
                raise ValueError(f"A box is four numbers, but {name!r} has shape {given.shape}.")
            corners = overlays.corners_of(given, format, panel.shape)
            labels = np.resize(self._columns[label][number], len(corners)) if label else None
            for place in np.flatnonzero((corners[:, 1] > corners[:, 0]).all(axis=1))[:_MOST_BOXES]:
                own = place + 1 if labels is None else labels[place]
                color = color_of(own if isinstance(own, np.integer) else place + 1)
                called = "" if labels is None else class_name(own, classes)
                found.append((panel, Box(corners[place], color, called)))
        for panel, box in found:
            panel.boxes.append(box)
        self.used.update([name, label] if label and np.ndim(self._columns[label][0]) else [name])
