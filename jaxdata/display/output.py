"""`show`, and where its picture or table goes."""

import io
import os
import shutil
import sys
from collections.abc import Sequence
from typing import Any

from jaxdata.core.batches import Batch
from jaxdata.display.columns import (
    Columns,
    cells,
    class_name,
    first_rows,
    image_column,
    label_column,
)
from jaxdata.display.grid import draw_grid
from jaxdata.errors import import_extra, one_of, whole_number
from jaxdata.indices import Array
from jaxdata.loader.loader import Loader
from jaxdata.rendering import html_table, in_notebook, text_table
from jaxdata.views.dataset import Dataset
from jaxdata.views.splits import Splits


def show(
    data: Any,
    count: int = 16,
    *,
    classes: Sequence[str] | None = None,
    image: str | None = None,
    label: str | None = None,
    table: bool = False,
    path: str | os.PathLike[str] | None = None,
) -> None:
    """Shows the first examples: as a grid of pictures with their class names, or else as a table.

    Args:
        data: A dataset, a batch, or a loader, whose next batch is shown without moving it.
        count: The most examples to show.
        classes: The names of the labels. A dataset or a loader brings its own.
        image: The column of pictures. By default it is found by its name and content.
        label: The column of captions. By default it is "label", or one named much like it.
        table: Whether to show a table even if there are pictures.
        path: A file to save the grid in, such as "batch.png", rather than show it.
    """
    batch, own_classes = _batch_of(data, whole_number("count", count, 1))
    classes = own_classes if classes is None else list(classes)
    columns = first_rows(batch, count)
    for setting, name in (("image", image), ("label", label)):
        one_of(setting, name, None, *columns)
    image = None if table else image or image_column(columns)
    label = label or label_column(columns)
    if image is None or not len(columns[image]):
        if path is not None:
            raise ValueError("path= saves pictures, and none were found. Name them with image=.")
        _show_table(columns, label, classes)
        return
    images = columns[image]
    captions = (
        [class_name(each, classes) for each in columns[label]] if label else [""] * len(images)
    )
    if not _show_grid(images, captions, path):
        _show_table(columns, label, classes)
        print('There is no screen for the pictures. To save them, pass path="examples.png".')


def _batch_of(data: Any, count: int) -> tuple[Batch, Sequence[str] | None]:
    if isinstance(data, Splits):
        raise TypeError(f'show takes one of the splits {list(data)}, as in show(data["train"]).')
    if isinstance(data, Loader):
        return data.batch_at(data.step), data.dataset.classes
    if isinstance(data, Dataset):
        return data[:count].to_numpy(), data.classes
    return data, None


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


def _show_grid(images: Array, captions: list[str], path: str | os.PathLike[str] | None) -> bool:
    """Returns whether the pictures had anywhere to go."""
    if path is not None or in_notebook():
        # pyplot would keep the figure, and a notebook would show it a second time.
        figure = import_extra("matplotlib.figure", "plots").Figure()
        draw_grid(figure, images, captions)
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
    draw_grid(figure, images, captions)
    pyplot.show()
    return True


def _display(media_type: str, content: str | bytes) -> None:
    sys.modules["IPython.display"].display({media_type: content}, raw=True)
