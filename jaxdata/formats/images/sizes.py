"""`image_sizes`: each image's height and width, from its header."""

from typing import Any

import numpy as np

from jaxdata.core.batches import Batch
from jaxdata.core.one_pass import check_fixed, one_pass
from jaxdata.core.request import Request
from jaxdata.core.selection import Selection
from jaxdata.core.source import Source, source_of
from jaxdata.core.view import View
from jaxdata.formats.images.columns import column_at, find_images, first_image, naming, selectable
from jaxdata.formats.images.pixels import open_image
from jaxdata.indices import Array
from jaxdata.views.dataset import Dataset
from jaxdata.views.substitute import OnError, with_error_policy
from jaxdata.workers import workers_of
from jaxdata.workers.base import Workers


def image_sizes(
    dataset: Dataset,
    *,
    column: str = "image",
    on_error: OnError = "raise",
    processes: int = 0,
    workers: Workers | None = None,
) -> Array:
    """The upright (height, width) of each row's encoded image, as int32. It reads them all now.

    Args:
        dataset: Any dataset that holds an encoded image a row. Of a list, the first counts.
        column: The column's name. Join the names of nested columns with "/".
        on_error: "substitute" gives a bad image the size of a good one.
        processes: The number of worker processes that read, or 0 for threads.
        workers: Workers to read on instead, as for a `Loader`.

    Examples:
        >>> from PIL import Image
        >>> Image.new("RGB", (200, 100)).save("photo.jpg")
        >>> jd.image_sizes(jd.files("photo.jpg")).tolist()
        [[100, 200]]
    """
    source = source_of(dataset)
    check_fixed(source, "image_sizes")
    found = [np.zeros((0, 2), np.int32)]
    if source.size:
        sizes = with_error_policy(_Sizes(source, column), on_error)
        runs = one_pass(sizes, "Measuring", "image_sizes", workers=workers_of(processes, workers))
        found += [batch for _, batch in runs]
    return np.concatenate(found)


class _Sizes(View):
    def __init__(self, child: Source, column: str) -> None:
        self.column, self.path = column, find_images(child.spec, column)
        if isinstance(child.spec, dict):
            child = child.select_columns(Selection([selectable(self.path)], child.spec))
        super().__init__([child])

    def key(self) -> tuple[Any, ...]:
        return "image_sizes-1", self.column

    def combine(self, batches: list[Batch], request: Request) -> Batch:
        sizes = []
        for row, value in enumerate(column_at(batches[0], self.path)):
            with naming(row, self.column):
                image = open_image(first_image(value))
            sizes.append((image.height, image.width))
        return np.array(sizes, np.int32)
