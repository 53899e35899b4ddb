"""The steps that draw."""

import functools
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxdata.augment.checks import image_batch, share, unguarded
from jaxdata.augment.draws import beta, partners, unfused, uniform
from jaxdata.errors import one_of, sides_of, whole_number

PadMode = Literal["constant", "reflect", "edge"]


def _below(draws: jax.Array, limit: int) -> jax.Array:
    """Uniform draws as integers in `range(limit)`."""
    return jnp.minimum((draws * limit).astype(jnp.int32), limit - 1)


@unguarded
def random_crop(
    images: ArrayLike,
    key: jax.Array,
    size: int | tuple[int, int] | None = None,
    *,
    padding: int = 0,
    mode: PadMode = "constant",
) -> jax.Array:
    """Pads each side, and cuts a window of `size`, by default the images' own, at a random place.

    `mode` is "constant" for zeros, "reflect" or "edge".
    """
    one_of("mode", mode, *get_args(PadMode))
    pixels = image_batch(images)
    _, height, width, _ = pixels.shape
    margin = whole_number("padding", padding)
    if size is None and not margin:
        raise ValueError("random_crop needs a size or some padding, as in padding=4.")
    rows, columns = (height, width) if size is None else sides_of(size)
    if rows > height + 2 * margin or columns > width + 2 * margin:
        raise ValueError(
            f"size={size} does not fit in images of {height} x {width} with padding={padding}."
        )
    return _crop(pixels, key, rows, columns, margin, mode)  # type: ignore[no-any-return]


@functools.partial(jax.jit, static_argnums=(2, 3, 4, 5))
def _crop(
    pixels: jax.Array, key: jax.Array, rows: int, columns: int, margin: int, mode: PadMode
) -> jax.Array:
    count, height, width, channels = pixels.shape
    draws = uniform(key, "crop", count, 2)
    tops = _below(draws[:, 0], height + 2 * margin - rows + 1)
    lefts = _below(draws[:, 1], width + 2 * margin - columns + 1)

    # With a row of pixels as one axis, a CPU copies long runs and not three values at a time.
    def pad(batch: jax.Array) -> jax.Array:
        edges = (0, 0), (margin, margin), (margin, margin), (0, 0)
        return jax.lax.collapse(jnp.pad(batch, edges, mode), 2)

    def window(image: jax.Array, top: jax.Array, left: jax.Array) -> jax.Array:
        start, shape = (top, left * channels), (rows, columns * channels)
        return jax.lax.dynamic_slice(image, start, shape, allow_negative_indices=False)

    padded = unfused(pad, pixels, key) if margin else pad(pixels)
    return jax.vmap(window)(padded, tops, lefts).reshape(count, rows, columns, channels)


@unguarded
def random_flip(
    images: ArrayLike, key: jax.Array, *, probability: float = 0.5, vertical: bool = False
) -> jax.Array:
    """Mirrors each image left to right, or if `vertical` top to bottom, with that probability."""
    pixels = image_batch(images)
    axis = 1 if vertical else 2
    draws = uniform(key, f"flip {axis}", len(pixels), 1)[..., None, None]
    return jnp.where(draws < share("probability", probability), jnp.flip(pixels, axis), pixels)


@unguarded
def cutout(
    images: ArrayLike,
    key: jax.Array,
    size: int | tuple[int, int],
    *,
    fill: Any = 0,
    probability: float = 1.0,
) -> jax.Array:
    """Sets a box of `size` to `fill`. It is centred on any pixel, so an edge may cut it."""
    pixels = image_batch(images)
    draws = uniform(key, "cutout", len(pixels), 3)
    inside = _boxes(draws, sides_of(size), pixels.shape)
    chosen = draws[:, 2, None, None, None] < share("probability", probability)
    return jnp.where(inside & chosen, jnp.asarray(fill, pixels.dtype), pixels)


def _boxes(draws: jax.Array, sides: tuple[Any, Any], shape: tuple[int, ...]) -> jax.Array:
    """A mask for each image of a box with these sides, placed by the first two of its draws."""

    def along(axis: int) -> jax.Array:
        limit, side = shape[axis + 1], jnp.reshape(sides[axis], (-1, 1))
        offsets = jnp.arange(limit) - (_below(draws[:, axis, None], limit) - side // 2)
        return (offsets >= 0) & (offsets < side)

    return along(0)[:, :, None, None] & along(1)[:, None, :, None]


@unguarded
def mixup(
    images: ArrayLike, labels: ArrayLike, key: jax.Array, *, alpha: float = 0.2
) -> tuple[jax.Array, jax.Array]:
    """Blends each float image and one-hot label with those of a random row of the batch.

    An example's own weight is drawn from Beta(alpha, alpha).
    """
    pixels = image_batch(images)
    if not jnp.issubdtype(pixels.dtype, jnp.floating):
        raise TypeError(f"mixup needs float images, not {pixels.dtype}. Call normalize first.")
    weights = beta(key, "mixup", len(pixels), alpha)
    soft = _soft_labels(labels, len(pixels))
    return _blend(pixels, weights, key, "mixup"), _blend(soft, weights, key, "mixup")


@unguarded
def cutmix(
    images: ArrayLike, labels: ArrayLike, key: jax.Array, *, alpha: float = 1.0
) -> tuple[jax.Array, jax.Array]:
    """Pastes into each image a box of a random partner, and mixes the one-hot labels by area.

    The box's share of the area is drawn from Beta(alpha, alpha), before the edges cut it.
    """
    pixels = image_batch(images)
    count, height, width, _ = pixels.shape
    side = jnp.sqrt(beta(key, "cutmix", count, alpha))
    sides = jnp.rint(side * height).astype(jnp.int32), jnp.rint(side * width).astype(jnp.int32)
    inside = _boxes(uniform(key, "cutmix", count, 2), sides, pixels.shape)
    kept = 1 - inside.sum((1, 2, 3)) / (height * width)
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
