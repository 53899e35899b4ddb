"""What the first records tell: their features, and which columns hold encoded images."""

import contextlib

from jaxdata import features as F
from jaxdata.cli.targets import Target
from jaxdata.display.columns import by_name, is_encoded_image
from jaxdata.errors import DataError
from jaxdata.formats.example import infer_features
from jaxdata.views.dataset import Dataset

_ROWS_TRIED = 16


def example_features(target: Target, records: Dataset) -> dict[str, F.Feature] | None:
    """The features of unparsed records, if they are Examples."""
    if target.format in ("tfrecord", "array_record") and records:
        with contextlib.suppress(DataError):
            return infer_features(records)
    return None


def encoded_image_columns(dataset: Dataset) -> list[str]:
    names = set()
    for index in range(min(len(dataset), _ROWS_TRIED)):
        with contextlib.suppress(DataError):  # it comes again when the row is read in earnest
            row = by_name(dataset.get_batch([index]))
            names |= {name for name, [value] in row.items() if is_encoded_image(value)}
    return sorted(names)
