"""Statistics of a dataset's images, found in one pass on the host with little memory."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jaxdata.augment.convert import Zca, full_scale
from jaxdata.core.batches import column_name
from jaxdata.core.one_pass import one_pass
from jaxdata.core.source import source_of
from jaxdata.indices import Array
from jaxdata.views.dataset import Dataset

# The covariance of so many values takes 2 GiB, and its eigenvectors several minutes.
_MOST_WHITENED_VALUES = 1 << 14
# The first image may be far smaller than the others.
_LEAST_ROW_BYTES = 1 << 14


def channel_stats(dataset: Dataset, column: str = "image") -> tuple[Array, Array]:
    """Each channel's mean and standard deviation over all pixels, ready for `normalize`.

    Args:
        dataset: Decoded images, which may differ in size. It is read once, now.
        column: The images' column. Join the names of nested columns with "/".

    Examples:
        >>> images = np.uint8([0, 255]).reshape(2, 1, 1, 1)
        >>> mean, std = jd.augment.channel_stats(jd.from_arrays({"image": images}))
        >>> mean.tolist(), std.tolist()
        ([0.5], [0.5])
    """
    moments = _Moments(lambda rows: np.einsum("ij,ij->j", rows, rows))
    for images in _runs(dataset, column, "Channel statistics"):
        for part in images if images.dtype == object else [images]:
            channels = np.ascontiguousarray(part.reshape(-1, part.shape[-1]).T, np.float64)
            moments.add(channels.T)
            top = full_scale(part.dtype)
    deviation = np.sqrt(moments.scatter / moments.count)
    return (moments.mean / top).astype(np.float32), (deviation / top).astype(np.float32)


def fit_zca(
    dataset: Dataset,
    prepare: Callable[[Any], Any] | None = None,
    *,
    column: str = "image",
    regularizer: float = 0.1,
) -> Zca:
    """The ZCA whitening of a dataset's images, for `whiten`.

    Args:
        dataset: The training data.
        prepare: What is done to a batch of images before `whiten`, such as `contrast_normalize`.
        column: The images' column. Join the names of nested columns with "/".
        regularizer: What is added to the diagonal of the sample covariance.
    """
    if not regularizer > 0:
        raise ValueError(f"regularizer must be above 0, not {regularizer!r}.")
    if len(dataset) < 2:
        raise ValueError(f"A covariance needs at least 2 images, not {len(dataset)}.")
    moments = _Moments(lambda rows: rows.T @ rows)
    for images in _runs(dataset, column, "ZCA"):
        if images.dtype == object:
            raise ValueError("ZCA needs images of one size. Give decode_images a size.")
        with jax.transfer_guard("allow"):  # `prepare` gets numpy arrays, and may be jitted.
            rows = np.array(prepare(images) if prepare else images, np.float64)
        rows = rows.reshape(math.prod(images.shape[:-3]), -1)  # A frame counts as an image.
        if rows.shape[1] > _MOST_WHITENED_VALUES:
            raise ValueError(
                f"ZCA takes images of at most {_MOST_WHITENED_VALUES:,} values, and these have "
                f"{rows.shape[1]:,}. Use normalize for large images."
            )
        moments.add(rows)
    variances, axes = np.linalg.eigh(moments.scatter / (moments.count - 1))
    matrix = axes / np.sqrt(np.maximum(variances, 0) + regularizer) @ axes.T
    return Zca(moments.mean.astype(np.float32), matrix.astype(np.float32))


class _Moments:
    """A running mean, and the summed `products` of deviations from it."""

    def __init__(self, products: Callable[[Array], Array]) -> None:
        self.products = products
        self.count = 0
        self.mean: Any = 0.0
        self.scatter: Any = 0.0

    def add(self, rows: Array) -> None:
        """Takes in `rows`, and overwrites them."""
        mean = rows.mean(0)
        total = self.count + len(rows)
        step = mean - self.mean
        # Centred on this point, the rows also account for how far the mean moves.
        rows -= mean - step * np.sqrt(self.count / total)
        self.scatter += self.products(rows)
        self.mean += step * (len(rows) / total)
        self.count = total


def _runs(dataset: Dataset, column: str, label: str) -> Iterator[Array]:
    """All the images in order, a few megabytes at a time."""
    source = source_of(dataset)
    if not len(dataset):
        raise ValueError("An empty dataset has no statistics.")
    leaves = jax.tree.leaves_with_path(source.spec)
    names = [column_name(path) if path else column for path, _ in leaves]
    if column not in names:
        raise KeyError(f"There is no column {column!r}. Set column= to one of {names}.")
    number = names.index(column)
    spec = leaves[number][1]
    if spec.ndim not in (3, 4):
        raise TypeError(
            f"Column {column!r} is {spec.dtype}{list(spec.shape)}, not pixels of shape (height, "
            "width, channels) or clips of them. Encoded images go through jd.decode_images first."
        )
    # Runs of one length round alike on every host, and a jitted `prepare` compiles once for them.
    row_bytes = max(spec.size * spec.dtype.itemsize, _LEAST_ROW_BYTES)
    return (jax.tree.leaves(batch)[number] for _, batch in one_pass(source, label, "", row_bytes))
