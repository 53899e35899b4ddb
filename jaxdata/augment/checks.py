"""Checks of the arguments that several functions take. They run once, while tracing."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

# Outside jit, a function sends its own constants to the devices, which the guard would refuse.
unguarded = jax.transfer_guard("allow")


def image_batch(images: Any) -> jax.Array:
    """`images` as an array of four axes."""
    if getattr(images, "ndim", None) != 4 or images.dtype == object:
        found = f"{images.dtype}{list(images.shape)}" if hasattr(images, "shape") else type(images)
        raise ValueError(
            f"Expected images of shape (batch, height, width, channels), not {found}. Pass "
            'batch["image"], and give gray images a last axis with images[..., None].'
        )
    return jnp.asarray(images)


def floating(dtype: DTypeLike) -> DTypeLike:
    if not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"dtype must be a float type such as float32 or bfloat16, not {dtype!r}.")
    return dtype


def share(name: str, value: Any) -> Any:
    """A setting from 0 to 1. A traced one passes unseen."""
    if not isinstance(value, jax.core.Tracer) and not 0 <= value <= 1:
        raise ValueError(f"{name} must be from 0 to 1, not {value!r}.")
    return value
