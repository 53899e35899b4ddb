"""Canned images: a file of pixels and a file of labels for each split, as arhat writes them."""

from pathlib import Path

import numpy as np

from jaxdata.formats import small_files
from jaxdata.formats.arrays.source import Arrays
from jaxdata.formats.small_files import PathLike, existing, opened, read_body, read_header
from jaxdata.formats.small_splits import splits_in
from jaxdata.views.dataset import Dataset, SourceDataset
from jaxdata.views.splits import Splits

_FILES = {split: (f"{split}_x.dat", f"{split}_y.dat") for split in ("train", "valid", "test")}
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
    if splits := splits_in([root], [], _FILES, _open, valid):
        return splits
    raise FileNotFoundError(f"{root} has no train_x.dat, valid_x.dat or test_x.dat.")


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
        problem = f"Its header gives {classes:,} classes; the limit is {_MOST_CLASSES:,}."
        raise small_files.damaged(file, problem)

    columns = {
        "image": np.ascontiguousarray(planes.transpose(0, 2, 3, 1)),
        "label": small_files.checked_labels(labels, len(planes), classes, file),
    }
    return SourceDataset(Arrays(columns, list(map(str, range(classes))), f"canned_images {split}"))
