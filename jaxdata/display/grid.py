"""Lays examples out in a grid, each as a card of panels under a caption. Sizes are in inches."""

import math
import re
import textwrap
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np

from jaxdata.display.panels import Panel
from jaxdata.errors import import_extra
from jaxdata.indices import Array
from jaxdata.rendering import printable, shortened

_WIDTH = 11.0
_SMALL_HEIGHT, _LARGE_HEIGHT = 1.2, 2.0
_LEAST_LARGE_SIDE = 100
_SOUND_ASPECT = 2.15
_CARD_GAP, _PANEL_GAP, _COLUMN_GAP = 0.14, 0.02, 0.07
_LINE, _LETTER = 0.16, 0.072
_MOST_LINES = 4
_PLAIN = {"color": "black", "parse_math": False, "usetex": False}


def draw_grid(
    figure: Any, rows: list[list[Panel]], captions: Sequence[str], legend: Mapping[str, Array]
) -> None:
    """Fills a matplotlib figure, and sets its size."""
    height, spans = _spans(rows)
    width = max(end for _, end in spans.values())
    down = math.ceil(len(rows) / max(int((_WIDTH + 0.01) / (width + _CARD_GAP)), 1))
    across = math.ceil(len(rows) / down)
    texts = [_wrapped(caption, int((width + _CARD_GAP / 2) / _LETTER)) for caption in captions]
    notes = [_notes(row, len({panel.column for panel in row}) > 1) for row in rows]
    above, below = _LINE * max(map(len, texts)), _LINE * any(map(any, notes))
    step = width + _CARD_GAP, above + height + below + _CARD_GAP
    entries_across = max(int(across * step[0] / (0.6 + _LETTER * max(map(len, [*legend, ""])))), 1)
    size = np.array([across * step[0], down * step[1]])
    size[1] += 1.3 * _LINE * math.ceil(len(legend) / entries_across) + 0.1 * bool(legend)
    figure.set_size_inches(*size)
    figure.set_facecolor("white")
    for number, row in enumerate(rows):
        left = number % across * step[0] + _CARD_GAP / 2
        bottom = size[1] - (number // across + 1) * step[1] + below + _CARD_GAP / 2
        for panel, note in zip(row, notes[number], strict=True):
            start, end = spans[panel.column, panel.place]
            axes = figure.add_axes(
                (*((left + start, bottom) / size), *((end - start, height) / size))
            )
            _draw_panel(axes, panel, note)
            if panel is row[0]:
                x, y = (left + width / 2, bottom + height + 0.05) / size
                place = {"x": x, "y": y, "transform": figure.transFigure}
                axes.set_title("\n".join(texts[number]), fontsize=9, **place, **_PLAIN)
    if legend:
        patches = import_extra("matplotlib.patches", "plots")
        keys = [patches.Patch(facecolor=color, edgecolor="gray") for color in legend.values()]
        style = {"loc": "lower center", "ncols": entries_across, "frameon": False, "fontsize": 9}
        for text in figure.legend(keys, list(legend), borderaxespad=0.2, **style).get_texts():
            text.set(**_PLAIN)


def _spans(rows: list[list[Panel]]) -> tuple[float, dict[tuple[str, int], tuple[float, float]]]:
    """The height of the panels, and where each place of each column starts and ends in a card."""
    by_column: dict[str, list[Panel]] = {}
    for panel in chain(*rows):
        by_column.setdefault(panel.column, []).append(panel)
    places, aspects, gaps = [], [], list[float]()
    for column, panels in by_column.items():
        aspect = np.clip(np.median([each.shape[1] / each.shape[0] for each in panels]), 0.6, 2.5)
        for place in range(max(each.place for each in panels) + 1):
            places.append((column, place))
            aspects.append(_SOUND_ASPECT if panels[0].is_sound else aspect)
            gaps.append(_PANEL_GAP if place else _COLUMN_GAP if gaps else 0)
    side = max(max(each.shape) * (not each.is_sound) for each in chain(*rows))
    height = _LARGE_HEIGHT if side >= _LEAST_LARGE_SIDE else _SMALL_HEIGHT
    height = min(height, (_WIDTH - _CARD_GAP - sum(gaps)) / sum(aspects))
    widths = np.multiply(aspects, height)
    ends = np.cumsum(widths + gaps)
    return height, dict(zip(places, zip(ends - widths, ends, strict=True), strict=True))


def _wrapped(caption: str, letters: int) -> list[str]:
    """Lines that break between words, be those parted by spaces or by underscores."""
    words = re.sub(r"(?<=[_/])(?=\w)", "\v", printable(" ".join(caption[:1000].split())))
    lines = [""]
    for word in re.split(r"\v|(?<= )|(?<=\w-)", words):
        # Some scripts have no spaces, and must break anywhere.
        parts = (
            [word] if word.isascii() else textwrap.wrap(word, letters // 2, drop_whitespace=False)
        )
        for part in parts:
            if lines[-1] and len(lines[-1] + part.rstrip()) > letters:
                lines.append("")
            lines[-1] += part
    lines = [shortened(line.strip(), letters) for line in lines if line]
    if len(lines) > _MOST_LINES:
        last = lines[_MOST_LINES - 1]
        kept = last if len(last) <= letters - 3 else last.rsplit(" ", 1)[0]
        lines[_MOST_LINES - 1 :] = [f"{kept}..."]
    return lines


def _notes(row: list[Panel], names_columns: bool) -> list[str]:
    notes = []
    for panel in row:
        name = printable(shortened(panel.column, 24)) if names_columns and not panel.frame else ""
        frame = "" if panel.frame is None else str(panel.frame)
        notes.append(" ".join(filter(None, [name, frame, panel.note])))
    return notes


def _draw_panel(axes: Any, panel: Panel, note: str) -> None:
    axes.set_axis_off()
    inside = {"ha": "center", "transform": axes.transAxes, **_PLAIN}
    if note:
        axes.text(0.5, -0.025, note, va="top", fontsize=7.5, **inside | {"color": "dimgray"})
    if panel.pixels is None:
        axes.text(0.5, 0.5, "cannot be\ndecoded", va="center", fontsize=9, **inside)
        return
    if panel.is_sound:
        colors = import_extra("matplotlib", "plots").colormaps["magma"]
        colors = colors.with_extremes(bad="lightgray")
        axes.imshow(panel.pixels, cmap=colors, vmin=0, vmax=1, aspect="auto")
        return
    height, width = panel.shape
    pixels = panel.pixels[..., 0] if panel.pixels.shape[2] == 1 else panel.pixels
    for layer in (pixels, *panel.tints):
        axes.imshow(layer, cmap="gray", vmin=0, vmax=1, extent=(0, width, height, 0))
    axes.set(anchor="N", autoscale_on=False)
    for ((left, top), (right, bottom)), color, name in panel.boxes:
        axes.plot([left, right, right, left, left], [top, top, bottom, bottom, top], color=color)
        if name:
            style = {"fontsize": 7, "va": "top", "clip_on": True, **_PLAIN}
            style["color"] = "black" if color @ (0.3, 0.6, 0.1) > 0.5 else "white"
            tag = {"facecolor": color, "linewidth": 0, "pad": 1}
            corner = max(left, 0), max(top, 0)
            offset = {"xytext": (1, -1), "textcoords": "offset points"}
            axes.annotate(printable(shortened(name, 20)), corner, bbox=tag, **offset, **style)
