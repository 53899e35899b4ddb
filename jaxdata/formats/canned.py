"""Canned images: a file of pixels and a file of labels for each split, as arhat writes them."""

from functools import partial
from pathlib import Path

import numpy as np

from jaxdata.formats.arrays.source import Arrays
from jaxdata.formats.small_files import (
    PathLike,
    checked_labels,
    damaged,
    existing,
    opened,
    read_body,
    read_header,
)
from jaxdata.formats.valid_split import with_valid
from jaxdata.views.dataset import Dataset, SourceDataset
from jaxdata.views.splits import Splits

_SPLITS = ("train", "valid", "test")
_MOST_CLASSES = 1 << 20


def canned_images(folder: PathLike, *, valid: float = 0) -> Splits:
    """The splits in `train_x.dat`, `train_y.dat`, `valid_x.dat` and so on.

    `"image"` is channels-last uint8 and `"label"` is int32. Classes are named by their numbers.

    Args:
        folder: Where the files lie.
        valid: For a folder with no valid split, how many training examples to set aside as one, or
            what fraction of them.
    """
    root = existing(folder)
    openers = {s: partial(_open, root, s) for s in _SPLITS if any(root.glob(f"{s}_[xy].dat"))}
    if not openers:
        raise FileNotFoundError(f"{root} has no train_x.dat, valid_x.dat or test_x.dat.")
    return with_valid(openers, {s: f"{root} has no {s}_x.dat." for s in _SPLITS}, valid)


def _open(folder: Path, split: str) -> Dataset:
    file = existing(folder / f"{split}_x.dat")
    with opened(file) as stream:
        count, height, width, channels = read_header(stream, file, 4, "=u4")
        planes = read_body(stream, file, (count, channels, height, width), "u1")

    file = existing(folder / f"{split}_y.dat")
    with opened(file) as stream:
        count, classes = read_header(stream, file, 2, "=u4")
        labels = read_body(stream, file, (count,), "=u4")
    if classes > _MOST_CLASSES:
        raise damaged(
            file, f"Its header gives {classes:,} classes; the limit is {_MOST_CLASSES:,}."
        )

    columns = {
        "image": np.ascontiguousarray(planes.transpose(0, 2, 3, 1)),
        "label": checked_labels(labels, len(planes), classes, file),
    }
    return SourceDataset(Arrays(columns, list(map(str, range(classes))), f"canned_images {split}"))
