"""Checks of the arguments that several functions take. They run once, while tracing."""

import math
from collections.abc import Container
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

# Outside jit, a function sends its own constants to the devices, which the guard would refuse.
unguarded = jax.transfer_guard("allow")


def image_batch(images: Any) -> jax.Array:
    """`images` as an array of four axes, or of five for clips."""
    return array_of(
        images,
        (4, 5),
        "images of shape (batch, height, width, channels) or (batch, frames, height, width, "
        "channels)",
        'Pass batch["image"], and give gray images a last axis with images[..., None].',
    )


def color_batch(images: Any, step: str) -> jax.Array:
    """Images for a step that must know what black and white are."""
    pixels = image_batch(images)
    if pixels.dtype != jnp.uint8:
        raise TypeError(f"{step} needs uint8 images, not {pixels.dtype}. Call it before normalize.")
    if pixels.shape[-1] not in (1, 3):
        raise ValueError(
            f"{step} needs 1 or 3 channels on the last axis, and the images have shape "
            f"{pixels.shape}. Drop an alpha channel, and call channels_first last."
        )
    return pixels


def array_of(value: Any, ranks: Container[int], expected: str, advice: str) -> jax.Array:
    """`value` as an array of numbers, with a number of axes that is among `ranks`."""
    if getattr(value, "ndim", -1) not in ranks or value.dtype == object:
        found = f"{value.dtype}{list(value.shape)}" if hasattr(value, "shape") else type(value)
        raise ValueError(f"Expected {expected}, not {found}. {advice}")
    return jnp.asarray(value)


def masks_of(mask: Any, pixels: jax.Array, fill: float = 0) -> Any:
    """A pytree of arrays that have a value, or several, for each of the pixels."""
    places = pixels.shape[:-1]

    def checked(leaf: Any) -> jax.Array:
        if np.shape(leaf)[: len(places)] != places:
            raise ValueError(
                f"A mask of shape {np.shape(leaf)} does not cover images of shape {pixels.shape}. "
                f"Its shape must start with {places}."
            )
        array = jnp.asarray(leaf)
        if (
            not jnp.issubdtype(array.dtype, jnp.inexact)
            and np.array(fill).astype(array.dtype) != fill
        ):
            raise ValueError(
                f"mask_fill={fill} does not fit in a mask of {array.dtype}. Choose another value, "
                "or give the mask a wider type."
            )
        return array

    return jax.tree.map(checked, mask)


def one_a_channel(name: str, values: Any, pixels: jax.Array) -> jax.Array:
    """A setting that is one number or one for each channel, as the latter."""
    channels = pixels.shape[-1]
    each = jnp.asarray(values, jnp.float32)
    if each.shape not in ((), (1,), (channels,)):
        raise ValueError(
            f"{name} has shape {each.shape}, and the images have {channels} channels on their "
            "last axis. Give one number or one for each channel, and call channels_first last."
        )
    return jnp.broadcast_to(each, (channels,))


def known(value: Any) -> Any:
    """The numbers in a setting, or none of them if it is traced."""
    traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))
    return np.asarray(() if traced else value)


def floating(dtype: DTypeLike) -> DTypeLike:
    if not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"dtype must be a float type such as float32 or bfloat16, not {dtype!r}.")
    return dtype


def share(name: str, value: Any) -> Any:
    """A setting from 0 to 1."""
    return within(name, value, 0, 1)


def within(name: str, value: Any, least: float, most: float = math.inf) -> Any:
    """A setting whose numbers are all from `least` to `most`. A traced one passes unseen."""
    numbers = known(value)
    if not np.all((least <= numbers) & (numbers <= most)):
        limits = f"at least {least}" if most == math.inf else f"from {least} to {most}"
        raise ValueError(f"{name} must be {limits}, not {value!r}.")
    return value


def span(name: str, value: Any, least: float, most: float = math.inf) -> tuple[float, float]:
    """A setting that is a range, (low, high)."""
    if np.shape(value) != (2,) or value[0] > value[1]:
        raise ValueError(f"{name} must be a pair (low, high), not {value!r}.")
    within(name, value, least, most)
    return float(value[0]), float(value[1])
