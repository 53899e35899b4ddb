"""`show`, and where its picture or table goes."""

import io
import os
import shutil
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, get_args

import numpy as np

from jaxdata.core.batches import Batch
from jaxdata.core.source import source_of, tree_of
from jaxdata.display import roles
from jaxdata.display.columns import Columns, as_batch, cells, class_name, first_rows, label_column
from jaxdata.display.grid import draw_grid
from jaxdata.display.overlays import color_of
from jaxdata.display.panels import Sheet
from jaxdata.errors import import_extra, one_of, whole_number
from jaxdata.formats.audio import DecodedAudio
from jaxdata.formats.images.boxes import BoxFormat
from jaxdata.indices import Array
from jaxdata.loader.loader import Loader
from jaxdata.rendering import html_table, in_notebook, printable, shortened, text_table
from jaxdata.views.dataset import Dataset
from jaxdata.views.splits import Splits

Names = str | Sequence[str] | None

_MOST_IN_A_LEGEND = 24


def show(
    data: Any,
    count: int = 16,
    *,
    classes: Sequence[str] | None = None,
    image: Names = None,
    label: str | None = None,
    masks: Names = None,
    boxes: Names = None,
    box_format: BoxFormat | None = None,
    sound: Names = None,
    mean: Any = None,
    std: Any = None,
    table: bool = False,
    path: str | os.PathLike[str] | None = None,
) -> None:
    """Shows the first examples: as a grid of pictures with their class names, or else as a table.

    Columns are found by their names and content, unless they are named here. `()` names none.

    Args:
        data: A dataset, a batch, one example, or a loader, whose next batch is shown without
            moving it.
        count: The most examples to show.
        classes: The names of the labels. A dataset or a loader brings its own.
        image: The columns of pictures or clips, which stand side by side.
        label: The column of captions.
        masks: The columns of masks, which are drawn over their pictures.
        boxes: The columns of boxes, which are drawn over their pictures.
        box_format: How boxes are written, as for `decode_images`. By default, "xyxy" in pixels.
        sound: The columns of samples or of spectrograms.
        mean: The mean that the pictures were normalised with, to undo that. By default, a guess.
        std: The deviation that they were normalised with.
        table: Whether to show a table even if there are pictures.
        path: A file to save the grid in, such as "batch.png", rather than show it.

    Examples:
        >>> pixels = np.zeros((2, 8, 8, 3), np.uint8)
        >>> pets = jd.from_arrays({"image": pixels, "label": [1, 0]}, classes=["cat", "dog"])
        >>> jd.show(pets, path="pets.png")
        >>> jd.show(pets.select("label"))
        label
        1 (dog)
        0 (cat)
    """
    batch, dataset = _batch_of(data, whole_number("count", count, 1))
    classes = getattr(dataset, "classes", None) if classes is None else list(classes)
    columns = first_rows(batch, count)
    one_of("label", label, None, *columns)
    one_of("box_format", box_format, None, *get_args(BoxFormat))
    named = {"image": image, "masks": masks, "boxes": boxes, "sound": sound}
    chosen = {setting: _listed(setting, names, columns) for setting, names in named.items()}
    sheet = Sheet(columns)
    if sheet.rows and not table:
        given = (0 if mean is None else mean, 1 if std is None else std)
        sheet.fill(chosen, _rates(dataset), None if mean is None and std is None else given)
        _add_boxes(sheet, columns, chosen["boxes"], box_format, classes)
    if not any(sheet.rows):
        if path is not None:
            raise ValueError("path= saves pictures, and none were found. Name them with image=.")
        _show_table(columns, label or label_column(columns), classes)
        return
    rest = {name: rows for name, rows in columns.items() if name not in sheet.used}
    labels = label_column(rest)
    caption = label or labels or roles.caption_column(rest)
    captions = [class_name(each, classes) for each in columns[caption]] if caption else None
    # Where examples have labels of their own, the names are those of the labels.
    legend = _legend(sheet.mask_classes, None if labels else classes)
    draw = partial(draw_grid, rows=sheet.rows, captions=captions or [""] * len(sheet.rows))
    if not _show_grid(partial(draw, legend=legend), path):
        _show_table(columns, label or label_column(columns), classes)
        print('There is no screen for the pictures. To save them, pass path="examples.png".')


def _listed(setting: str, names: Names, columns: Columns) -> list[str] | None:
    listed = [names] if isinstance(names, str) else None if names is None else list(names)
    for name in listed or ():
        one_of(setting, name, None, *columns)
    return listed


def _rates(dataset: Dataset | None) -> dict[str, int]:
    """The sampling rate of each column that `decode_audio` made."""
    sources = () if dataset is None else tree_of(source_of(dataset))
    return {each.column: each.rate for each in sources if isinstance(each, DecodedAudio)}


def _add_boxes(
    sheet: Sheet,
    columns: Columns,
    names: list[str] | None,
    format: BoxFormat | None,
    classes: Sequence[str] | None,
) -> None:
    for name in roles.box_columns(columns) if names is None else names:
        if names or format or f"{name}_visible" in columns:
            sheet.add_boxes(name, format or "xyxy", classes)
        elif any(np.any(np.asarray(boxes) > 1) for boxes in columns[name]):
            with suppress(ValueError):  # They follow another convention, and would mislead.
                sheet.add_boxes(name, "xyxy", classes)


def _legend(numbers: set[int], classes: Sequence[str] | None) -> dict[str, Array]:
    shown = sorted(numbers - {0, -1})[:_MOST_IN_A_LEGEND]
    legend = {printable(shortened(class_name(n, classes), 24)): color_of(n) for n in shown}
    legend |= {"ignored": np.ones(3)} if -1 in numbers else {}
    return legend if classes or len(legend) > 1 else {}


def _batch_of(data: Any, count: int) -> tuple[Batch, Dataset | None]:
    if isinstance(data, Splits):
        raise TypeError(f'show takes one of the splits {list(data)}, as in show(data["train"]).')
    if isinstance(data, Loader):
        return data.batch_at(data.step), data.dataset
    if isinstance(data, Dataset):
        return data[:count].to_numpy(), data
    return as_batch(data) if roles.is_one_example(data) else data, None


def _show_table(columns: Columns, label: str | None, classes: Sequence[str] | None) -> None:
    rows = cells(columns, label, classes)
    if in_notebook():
        _display("text/html", html_table(list(columns), rows))
        return
    lines = text_table([list(columns), *rows])
    if max(map(len, lines)) > shutil.get_terminal_size().columns:
        # Wrapped lines would be unreadable, so each value gets a line of its own.
        lines = text_table(
            ("" if place else number, name, cell)
            for number, row in enumerate(rows)
            for place, (name, cell) in enumerate(zip(columns, row, strict=True))
        )
    print("\n".join(lines))


def _show_grid(draw: Callable[[Any], None], path: str | os.PathLike[str] | None) -> bool:
    """Returns whether the pictures had anywhere to go."""
    if path is not None or in_notebook():
        # pyplot would keep the figure, and a notebook would show it a second time.
        figure = import_extra("matplotlib.figure", "plots").Figure()
        draw(figure)
        if path is None:
            figure.savefig(png := io.BytesIO(), format="png")
            _display("image/png", png.getvalue())
        else:
            figure.savefig(os.path.expanduser(path))
        return True
    pyplot = import_extra("matplotlib.pyplot", "plots")
    figure = pyplot.figure()
    if figure.canvas.required_interactive_framework is None:
        pyplot.close(figure)
        return False
    draw(figure)
    pyplot.show()
    return True


def _display(media_type: str, content: str | bytes) -> None:
    sys.modules["IPython.display"].display({media_type: content}, raw=True)
