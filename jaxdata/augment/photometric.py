"""The random steps that change colour and focus, and move nothing."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxdata.augment import colors
from jaxdata.augment.checks import color_batch, image_batch, known, share, span, within
from jaxdata.augment.draws import between, chosen, unfused, uniform
from jaxdata.augment.meshes import each_example, on_any_mesh

Jitter = float | tuple[float, float]
# Each operation, with the amount that changes nothing, and the least and the most.
_JITTERS = {
    "brightness": (colors.brightness, 1, 0, math.inf),
    "contrast": (colors.contrast, 1, 0, math.inf),
    "saturation": (colors.saturation, 1, 0, math.inf),
    "hue": (colors.hue, 0, -0.5, 0.5),
}


@on_any_mesh
def color_jitter(
    images: ArrayLike,
    key: Array,
    *,
    brightness: Jitter = 0.0,
    contrast: Jitter = 0.0,
    saturation: Jitter = 0.0,
    hue: Jitter = 0.0,
    probability: float = 1.0,
) -> Array:
    """Changes the colours of each image in four ways, in a random order, as torchvision does.

    Args:
        images: uint8 (batch, height, width, 1 or 3), or clips, which have frames as a second axis.
        key: A JAX random key, from which each example gets its own draw.
        brightness: The range (low, high) of a factor, or how far that reaches to each side of 1.
        contrast: The same, for the distance from the image's mean level.
        saturation: The same, for the distance from gray.
        hue: The range of a share of the colour circle, or how far that reaches to each side of 0.
        probability: The chance that an example is changed.
    """
    pixels = color_batch(images, "color_jitter")
    ranges = {}
    for name, setting in zip(_JITTERS, (brightness, contrast, saturation, hue), strict=True):
        _, neutral, least, most = _JITTERS[name]
        ends: Any = setting
        if np.ndim(setting) == 0:
            reach = within(name, setting, 0, most)
            ends = max(neutral - reach, least), neutral + reach
        if (ends := span(name, ends, least, most)) != (neutral, neutral):
            ranges[name] = ends
    return _jitter(pixels, key, share("probability", probability), tuple(ranges.items()))  # type: ignore[no-any-return]


@functools.partial(jax.jit, static_argnums=3)
def _jitter(pixels: Array, key: Array, probability: float, ranges: tuple[Any, ...]) -> Any:
    if not ranges:
        return pixels
    amounts = [between(uniform(key, name, len(pixels), 1)[:, 0], ends) for name, ends in ranges]
    orders = jnp.argsort(uniform(key, "jitter order", len(pixels), len(ranges)))
    orders = jnp.where(chosen(key, "jitter", orders, probability), orders, len(ranges))

    def jitter(example: Array, order: Array, amounts: list[Array]) -> Array:
        def change(place: int, packed: Array) -> Array:
            return _JITTERS[ranges[place][0]][0](packed, amounts[place])

        branches: list[Any] = [
            *(functools.partial(change, place) for place in range(len(ranges))),
            jnp.asarray,
        ]
        packed, _ = jax.lax.scan(
            lambda packed, choice: (jax.lax.switch(choice, branches, packed), None),
            colors.pack(example),
            order,
        )
        return colors.unpack(packed, example.shape[-1])

    return each_example(jitter, pixels, orders, amounts)


@on_any_mesh
def random_grayscale(images: ArrayLike, key: Array, *, probability: float = 0.1) -> Array:
    """Turns a random share of the images gray, with the luma in every channel.

    Args:
        images: uint8 (batch, height, width, 1 or 3), or clips, which have frames as a second axis.
        key: A JAX random key, from which each example gets its own draw.
        probability: The chance that an example is changed.
    """
    pixels = color_batch(images, "random_grayscale")
    return _grayscale(pixels, chosen(key, "grayscale", pixels, probability).ravel())  # type: ignore[no-any-return]


@jax.jit
def _grayscale(pixels: Array, picked: Array) -> Any:
    def gray(example: Array) -> Array:
        return colors.unpack(colors.grayscale(colors.pack(example)), example.shape[-1])

    return each_example(lambda row, on: jax.lax.cond(on, gray, jnp.asarray, row), pixels, picked)


@on_any_mesh
def random_solarize(
    images: ArrayLike, key: Array, *, threshold: float = 128, probability: float = 0.5
) -> Array:
    """Inverts the bright levels in a random share of the images.

    Args:
        images: uint8 (batch, height, width, 1 or 3), or clips, which have frames as a second axis.
        key: A JAX random key, from which each example gets its own draw.
        threshold: The lowest level, out of 255, that is inverted.
        probability: The chance that an example is changed.
    """
    pixels = color_batch(images, "random_solarize")
    if 0 < (level := known(threshold)).sum() < 1:
        raise ValueError(f"threshold={level} is a level out of 255, not a share. Half is 128.")
    inverted = colors.solarize(pixels, within("threshold", threshold, 0, 256))
    return jnp.where(chosen(key, "solarize", pixels, probability), inverted, pixels)


@on_any_mesh
def random_blur(
    images: ArrayLike, key: Array, *, sigma: Jitter = (0.1, 2.0), probability: float = 0.5
) -> Array:
    """Blurs a random share of the images with a Gaussian. Their edges are mirrored.

    Args:
        images: (batch, height, width, channels), or clips, which have frames as a second axis.
        key: A JAX random key, from which each example gets its own draw.
        sigma: The deviation in pixels, or a range to draw it from. The kernel reaches three times
            the largest.
        probability: The chance that an example is changed.
    """
    pixels = image_batch(images)
    ends = span("sigma", (sigma, sigma) if np.ndim(sigma) == 0 else sigma, 0)
    return _blur(pixels, key, share("probability", probability), ends)  # type: ignore[no-any-return]


@functools.partial(jax.jit, static_argnums=3)
def _blur(pixels: Array, key: Array, probability: float, ends: tuple[float, float]) -> Any:
    radius = math.ceil(3 * ends[1])
    draws = uniform(key, "blur", len(pixels), 2)
    sigmas = jnp.maximum(between(draws[:, :1], ends), 1e-3)
    kernels = jax.nn.softmax(-0.5 * (jnp.arange(-radius, radius + 1) / sigmas) ** 2)

    def blur(example: Array, kernel: Array) -> Any:
        *frames, height, width, channels = example.shape
        edges = [(0, 0)] * len(frames) + [(radius, radius)] * 2 + [(0, 0)]

        def pad(example: Array) -> Array:
            return jax.lax.collapse(jnp.pad(example, edges, "reflect"), -2)

        def down(rows: Array) -> Any:
            return sum(kernel[y] * rows[..., y : y + height, :] for y in range(len(kernel)))

        rows: Any = unfused(down, unfused(pad, example, kernel[0]), kernel[0])
        starts = range(0, len(kernel) * channels, channels)
        rows = sum(kernel[x // channels] * rows[..., x : x + width * channels] for x in starts)
        if not jnp.issubdtype(example.dtype, jnp.floating):
            rows = jnp.rint(rows)
        return rows.astype(example.dtype).reshape(example.shape)

    def blur_if(picked: Array, example: Array, kernel: Array) -> Any:
        return jax.lax.cond(picked, blur, lambda example, _: example, example, kernel)

    return each_example(blur_if, draws[:, 1] < probability, pixels, kernels)
