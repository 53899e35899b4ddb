"""The steps that cut, mirror, erase and mix."""

import functools
import math
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxdata.augment.checks import (
    array_of,
    image_batch,
    masks_of,
    one_a_channel,
    share,
    span,
    within,
)
from jaxdata.augment.draws import below, beta, between, chosen, normal, partners, unfused, uniform
from jaxdata.augment.meshes import on_any_mesh
from jaxdata.errors import one_of, sides_of, whole_number

PadMode = Literal["constant", "reflect", "edge"]
# How many boxes `random_erasing` draws. It takes the first that fits.
_TRIES = 10


@on_any_mesh
def random_crop(
    images: ArrayLike,
    key: jax.Array,
    size: int | tuple[int, int] | None = None,
    *,
    padding: int = 0,
    mode: PadMode = "constant",
    mask: Any = None,
    mask_fill: float = 0,
) -> Any:
    """Pads each side of each image, and cuts out a window at a random place.

    Args:
        images: (batch, height, width, channels), or clips, which have frames as a second axis.
        key: A JAX random key, from which each example gets its own draw.
        size: The window's side, or its (height, width). By default, that of the images.
        padding: The pixels added on each side.
        mode: What they hold: "constant" for zeros, "reflect" or "edge".
        mask: An array, or a dict or tuple of them, whose shape starts as that of the images without
            channels. It moves with them, and the result is then (images, mask).
        mask_fill: The mask's constant padding, such as the label that a loss ignores.

    Examples:
        >>> images, key = np.ones((2, 8, 8, 3), np.uint8), jax.random.key(0)
        >>> jd.augment.random_crop(images, key, 6, padding=2).shape
        (2, 6, 6, 3)
    """
    one_of("mode", mode, *get_args(PadMode))
    pixels = image_batch(images)
    height, width, _ = pixels.shape[-3:]
    margin = whole_number("padding", padding)
    if size is None and not margin:
        raise ValueError("random_crop needs a size or some padding, as in padding=4.")
    rows, columns = (height, width) if size is None else sides_of(size)
    if rows > height + 2 * margin or columns > width + 2 * margin:
        raise ValueError(
            f"size={size} does not fit in images of {height} x {width} with padding={padding}."
        )
    masks = masks_of(mask, pixels, mask_fill)

    def crop(array: jax.Array, fill: float = 0) -> Any:
        return _crop(array, key, pixels.ndim - 3, (rows, columns), margin, mode, fill)

    if mask is None:
        return crop(pixels)
    return crop(pixels), jax.tree.map(lambda leaf: crop(leaf, mask_fill), masks)


@functools.partial(jax.jit, static_argnums=(2, 3, 4, 5, 6))
def _crop(
    array: jax.Array,
    key: jax.Array,
    axis: int,
    size: tuple[int, int],
    margin: int,
    mode: PadMode,
    fill: float,
) -> jax.Array:
    """Crops an array whose height is `axis`, and whose width is the next."""
    outer, (height, width, *inner) = array.shape[:axis], array.shape[axis:]
    (rows, columns), channels = size, math.prod(inner)
    draws = uniform(key, "crop", len(array), 2)
    tops = below(draws[:, 0], height + 2 * margin - rows + 1)
    lefts = below(draws[:, 1], width + 2 * margin - columns + 1)

    # With a row of pixels as one axis, a CPU copies long runs and not three values at a time.
    def pad(batch: jax.Array) -> jax.Array:
        edges = [(0, 0)] * axis + [(margin, margin)] * 2 + [(0, 0)] * len(inner)
        value = {"constant_values": np.array(fill, batch.dtype)} if mode == "constant" else {}
        return jax.lax.collapse(jnp.pad(batch, edges, mode, **value), axis + 1)

    def window(example: jax.Array, top: jax.Array, left: jax.Array) -> jax.Array:
        start = *[jnp.zeros_like(top)] * (axis - 1), top, left * channels
        shape = *outer[1:], rows, columns * channels
        return jax.lax.dynamic_slice(example, start, shape, allow_negative_indices=False)

    padded = unfused(pad, array, key) if margin else pad(array)
    return jax.vmap(window)(padded, tops, lefts).reshape(*outer, rows, columns, *inner)


@on_any_mesh
def random_flip(
    images: ArrayLike,
    key: jax.Array,
    *,
    probability: float = 0.5,
    vertical: bool = False,
    mask: Any = None,
) -> Any:
    """Mirrors a random share of the images from left to right.

    Args:
        images: (batch, height, width, channels), or clips, which have frames as a second axis.
        key: A JAX random key, from which each example gets its own draw.
        probability: The chance that an example is changed.
        vertical: Whether to mirror from top to bottom instead.
        mask: An array, or a dict or tuple of them, whose shape starts as that of the images without
            channels. It moves with them, and the result is then (images, mask).

    Examples:
        >>> images = np.uint8([1, 2, 3]).reshape(1, 1, 3, 1)
        >>> jd.augment.random_flip(images, jax.random.key(0), probability=1).ravel().tolist()
        [3, 2, 1]
    """
    pixels = image_batch(images)
    side = 1 if vertical else 2

    def flip(array: jax.Array) -> jax.Array:
        mirrored = jnp.flip(array, pixels.ndim - 4 + side)
        return jnp.where(chosen(key, f"flip {side}", array, probability), mirrored, array)

    return jax.tree.map(flip, pixels if mask is None else (pixels, masks_of(mask, pixels)))


@on_any_mesh
def cutout(
    images: ArrayLike,
    key: jax.Array,
    size: int | tuple[int, int],
    *,
    fill: Any = 0,
    probability: float = 1.0,
) -> jax.Array:
    """Fills a box in each image. It is centred on any pixel, so an edge may cut it.

    Args:
        images: (batch, height, width, channels), or clips, which have frames as a second axis.
        key: A JAX random key, from which each example gets its own draw.
        size: The box's side, or its (height, width).
        fill: A value, or one for each channel.
        probability: The chance that an example is changed.
    """
    pixels = image_batch(images)
    draws = uniform(key, "cutout", len(pixels), 3)
    picked = draws[:, 2] < share("probability", probability)
    inside = _centered_boxes(draws, [side * picked for side in sides_of(size)], pixels)
    return jnp.where(inside, jnp.asarray(fill, pixels.dtype), pixels)


@on_any_mesh
def random_erasing(
    images: ArrayLike,
    key: jax.Array,
    *,
    probability: float = 0.5,
    area: tuple[float, float] = (0.02, 0.33),
    ratio: tuple[float, float] = (0.3, 3.3),
    fill: Any = 0,
) -> jax.Array:
    """Fills a box of random shape that lies wholly inside the image, as torchvision does.

    Args:
        images: (batch, height, width, channels), or clips, which have frames as a second axis.
        key: A JAX random key, from which each example gets its own draw.
        probability: The chance that an example is changed.
        area: The range of the box's share of the image.
        ratio: The range of its height over its width.
        fill: A value, one for each channel, or "noise" for standard normal values.
    """
    pixels = image_batch(images)
    floats = jnp.issubdtype(pixels.dtype, jnp.floating)
    if isinstance(fill, str):
        one_of("A fill that is not a number", fill, "noise")
        if not floats:
            raise TypeError(f'fill="noise" needs floats, not {pixels.dtype}. Call normalize first.')
    elif jnp.issubdtype(pixels.dtype, jnp.integer):
        within("fill", fill, np.iinfo(pixels.dtype).min, np.iinfo(pixels.dtype).max)
    color = None if isinstance(fill, str) else one_a_channel("fill", fill, pixels)
    ranges = span("area", area, 0, 1), span("ratio", ratio, 1e-6, 1e6)
    return _erase(pixels, key, share("probability", probability), color, *ranges)  # type: ignore[no-any-return]


@functools.partial(jax.jit, static_argnums=(4, 5))
def _erase(
    pixels: jax.Array,
    key: jax.Array,
    probability: float,
    color: jax.Array | None,
    area: tuple[float, float],
    ratio: tuple[float, float],
) -> jax.Array:
    count, (height, width, channels) = len(pixels), pixels.shape[-3:]

    def place(draws: jax.Array) -> jax.Array:
        areas = between(draws[:, 3 : 3 + _TRIES], area) * (height * width)
        ratios = jnp.exp(between(draws[:, 3 + _TRIES :], [math.log(end) for end in ratio]))
        tried = jnp.rint(jnp.sqrt(jnp.stack([areas * ratios, areas / ratios]))).astype(jnp.int32)
        limits = jnp.array([[height], [width]], jnp.int32)
        fits = (tried < limits[..., None]).all(0) & (draws[:, 2:3] < probability)
        sides = jnp.where(fits & (fits.cumsum(1) == 1), tried, 0).sum(2)
        return jnp.stack([below(draws[:, :2].T, limits - sides + 1), sides])

    starts, sides = unfused(place, uniform(key, "erasing", count, 3 + 2 * _TRIES), key)
    rows = jax.lax.collapse(pixels, -2)
    inside = stretches(starts[0], sides[0], height)[:, :, None]
    inside &= stretches(starts[1] * channels, sides[1] * channels, width * channels)[:, None]
    values = normal(key, "erasing noise", inside.shape) if color is None else jnp.tile(color, width)
    if pixels.ndim == 5:
        inside, values = inside[:, None], jnp.broadcast_to(values, inside.shape)[:, None]
    return jnp.where(inside, values.astype(pixels.dtype), rows).reshape(pixels.shape)


def stretches(starts: jax.Array, lengths: jax.Array, size: int) -> jax.Array:
    """On a new last axis of `size`, whether each place is among the `lengths` from `starts` on."""
    offsets = jnp.arange(size) - starts[..., None]
    return (offsets >= 0) & (offsets < lengths[..., None])


def _centered_boxes(draws: jax.Array, sides: list[jax.Array], pixels: jax.Array) -> jax.Array:
    """A mask for each example of a box with these sides, placed by the first two of its draws."""

    def along(axis: int) -> jax.Array:
        limit, side = pixels.shape[axis - 3], sides[axis]
        return stretches(below(draws[:, axis], limit) - side // 2, side, limit)

    inside = along(0)[:, :, None, None] & along(1)[:, None, :, None]
    return inside[:, None] if pixels.ndim == 5 else inside


@on_any_mesh
def mixup(
    images: ArrayLike, labels: ArrayLike, key: jax.Array, *, alpha: float = 0.2
) -> tuple[jax.Array, jax.Array]:
    """Blends each row, and its label, with a random row of the batch. Returns (images, labels).

    Args:
        images: Any float array with a row for each example, such as images, sounds or features.
        labels: A row of floats for each example, as `one_hot` makes.
        key: A JAX random key, from which each example gets its own draw.
        alpha: An example's own weight is drawn from Beta(alpha, alpha).
    """
    rows = array_of(
        images, range(1, 64), "an array with a row for each example", "Pass one column."
    )
    if not jnp.issubdtype(rows.dtype, jnp.floating):
        raise TypeError(f"mixup needs floats, not {rows.dtype}. For images, call normalize first.")
    weights = beta(key, "mixup", len(rows), alpha)
    soft = _soft_labels(labels, len(rows))
    return _blend(rows, weights, key, "mixup"), _blend(soft, weights, key, "mixup")


@on_any_mesh
def cutmix(
    images: ArrayLike, labels: ArrayLike, key: jax.Array, *, alpha: float = 1.0
) -> tuple[jax.Array, jax.Array]:
    """Pastes into each image a box of another, and mixes labels by area. Returns (images, labels).

    Args:
        images: (batch, height, width, channels), or clips, which have frames as a second axis.
        labels: A row of floats for each example, as `one_hot` makes.
        key: A JAX random key, from which each example gets its own draw.
        alpha: The box's share of the area is drawn from Beta(alpha, alpha), before edges cut it.
    """
    pixels = image_batch(images)
    count, (height, width, _) = len(pixels), pixels.shape[-3:]
    side = jnp.sqrt(beta(key, "cutmix", count, alpha))
    sides = [jnp.rint(side * limit).astype(jnp.int32) for limit in (height, width)]
    inside = _centered_boxes(uniform(key, "cutmix", count, 2), sides, pixels)
    kept = 1 - inside.sum(range(1, inside.ndim)) / (height * width)
    mixed = jnp.where(inside, partners(pixels, key, "cutmix"), pixels)
    return mixed, _blend(_soft_labels(labels, count), kept, key, "cutmix")


def _blend(rows: jax.Array, weights: jax.Array, key: jax.Array, step: str) -> jax.Array:
    own = jnp.expand_dims(weights, range(1, rows.ndim))
    others: jax.Array = partners(rows, key, step)
    return (own * rows + (1 - own) * others).astype(rows.dtype)


def _soft_labels(labels: ArrayLike, count: int) -> jax.Array:
    rows = jnp.asarray(labels)
    if not jnp.issubdtype(rows.dtype, jnp.floating) or rows.shape[:1] != (count,):
        raise TypeError(
            f"Mixing needs a row of floats for each of the {count} images, not labels of "
            f"{rows.dtype}{list(rows.shape)}. Pass one_hot(labels, classes)."
        )
    return rows
