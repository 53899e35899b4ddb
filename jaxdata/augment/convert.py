"""The steps that draw nothing: scaling, layout, labels and whitening."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxdata.augment.checks import floating, image_batch, known, one_a_channel, share, unguarded
from jaxdata.augment.meshes import on_any_mesh
from jaxdata.errors import whole_number


class Zca(NamedTuple):
    """A whitening, as `fit_zca` finds it, over images flattened to one axis.

    Attributes:
        mean: The mean image.
        matrix: The symmetric inverse square root of the regularised covariance.
    """

    mean: ArrayLike
    matrix: ArrayLike


def full_scale(dtype: Any) -> int:
    """The value that counts as 1: 255 for uint8, 65535 for uint16, and 1 for any other type."""
    return int(np.iinfo(dtype).max) if dtype in (np.uint8, np.uint16) else 1


@unguarded
def normalize(
    images: ArrayLike, mean: Any = 0.0, std: Any = 1.0, *, dtype: DTypeLike = jnp.float32
) -> jax.Array:
    """`(images / 255 - mean) / std`, as floats.

    uint16 images are divided by 65535 instead, and those of any other type by nothing.

    Args:
        images: (batch, height, width, channels), or clips, which have frames as a second axis.
        mean: One value, or one for each channel, on the scale from 0 to 1.
        std: The deviation, given in the same way.
        dtype: The float type of the result.

    Examples:
        >>> images = np.uint8([0, 255]).reshape(1, 1, 2, 1)
        >>> jd.augment.normalize(images, 0.5, 0.5).ravel().tolist()
        [-1.0, 1.0]
    """
    pixels = image_batch(images)
    top = full_scale(pixels.dtype)
    if top > 1 and np.any(known(mean) > 1):
        raise ValueError(
            f"mean={mean} is on the scale of the pixels. normalize first brings them to the range "
            f"0 to 1, so divide mean and std by {top}."
        )
    if np.any(known(std) <= 0):
        raise ValueError(f"std must be above 0, not {std}.")
    rows = _rows(pixels)
    if top > 1:
        # XLA would divide by multiplying with a rounded 1 / top, and miss by a bit half the time.
        coarse = 65536 // top / 65536
        rows = rows * coarse + rows * (1 / top - coarse)
    result = (rows - _along_row("mean", mean, pixels)) * (1 / _along_row("std", std, pixels))
    return result.astype(floating(dtype)).reshape(pixels.shape)


@unguarded
def rescale(
    images: ArrayLike,
    source: tuple[float, float] = (0, 255),
    target: tuple[float, float] = (0, 1),
    *,
    mean: Any = 0.0,
    dtype: DTypeLike = jnp.float32,
) -> jax.Array:
    """Subtracts `mean`, and maps one range of values linearly onto another.

    Args:
        images: (batch, height, width, channels), or clips, which have frames as a second axis.
        source: The range that the pixels have.
        target: What its ends become.
        mean: One value, or one for each channel, in the pixels' own units.
        dtype: The float type of the result.
    """
    if source[0] == source[1]:
        raise ValueError(f"source must be a range with two different ends, not {source!r}.")
    pixels = image_batch(images)
    slope = (target[1] - target[0]) / (source[1] - source[0])
    result = (_rows(pixels) - (_along_row("mean", mean, pixels) + source[0])) * slope + target[0]
    return result.astype(floating(dtype)).reshape(pixels.shape)


def _rows(pixels: jax.Array) -> jax.Array:
    """Each row of pixels as one run of floats. A CPU cannot vectorise over three channels."""
    return jax.lax.collapse(pixels, -2).astype(jnp.float32)


def _along_row(name: str, values: Any, pixels: jax.Array) -> jax.Array:
    return jnp.tile(one_a_channel(name, values, pixels), pixels.shape[-2])


@unguarded
def channels_first(images: ArrayLike) -> jax.Array:
    """Puts the channels before height and width. The other functions go before this one.

    Args:
        images: (batch, height, width, channels), or clips, which have frames as a second axis.
    """
    return jnp.moveaxis(image_batch(images), -1, -3)


@unguarded
def reverse_channels(images: ArrayLike) -> jax.Array:
    """RGB as BGR, or the other way round.

    Args:
        images: (batch, height, width, channels), or clips, which have frames as a second axis.
    """
    return image_batch(images)[..., ::-1]


@unguarded
def one_hot(
    labels: ArrayLike, classes: int, *, smoothing: float = 0.0, dtype: DTypeLike = jnp.float32
) -> jax.Array:
    """A row of `classes` numbers for each label.

    Args:
        labels: Integers. One that is out of range is hot nowhere.
        classes: The number of classes.
        smoothing: The share that is spread evenly over all classes.
        dtype: The float type of the result.

    Examples:
        >>> jd.augment.one_hot(np.array([1]), 2, smoothing=0.5).tolist()
        [[0.25, 0.75]]
    """
    hot = jax.nn.one_hot(labels, whole_number("classes", classes, 1))
    smoothed: jax.Array = hot * (1 - share("smoothing", smoothing)) + smoothing / classes
    return smoothed.astype(floating(dtype))


@on_any_mesh
def contrast_normalize(
    images: ArrayLike, norm: float = 55.0, *, dtype: DTypeLike = jnp.float32
) -> jax.Array:
    """Subtracts each image's own mean, and scales it to one length. A flat image becomes zeros.

    Args:
        images: (batch, height, width, channels), or clips, which have frames as a second axis.
        norm: The L2 norm of each result.
        dtype: The float type of the result.
    """
    pixels = image_batch(images)
    rows = _rows(pixels)
    # The mean of equal floats can miss them, and the division would blow that up.
    rows -= rows[..., :1, :1]
    rows -= rows.mean((-2, -1), keepdims=True)
    divisor = jnp.sqrt(jnp.square(rows).sum((-2, -1), keepdims=True)) / norm
    result = rows / jnp.where(divisor < 1e-8, 1, divisor)
    return result.astype(floating(dtype)).reshape(pixels.shape)


@on_any_mesh
def whiten(images: ArrayLike, zca: Zca, *, dtype: DTypeLike = jnp.float32) -> jax.Array:
    """Applies ZCA whitening to images that are prepared as those given to `fit_zca` were.

    Args:
        images: (batch, height, width, channels), or clips, which have frames as a second axis.
        zca: What `fit_zca` returned.
        dtype: The float type of the result.
    """
    pixels = image_batch(images)
    flat = jax.lax.collapse(pixels, -3).astype(jnp.float32)
    if np.shape(zca.mean) != flat.shape[-1:]:
        raise ValueError(
            f"This whitening was fitted to images of {np.size(zca.mean)} values, and these have "
            f"shape {pixels.shape[-3:]}."
        )
    result = jnp.matmul(flat - zca.mean, zca.matrix, precision="highest")
    return result.astype(floating(dtype)).reshape(pixels.shape)
