"""Pillow's operations on colour, for packed pixels whose last axes are height and width.

A packed pixel holds red, green and blue in one int32. With no axis of three, a CPU vectorises
these operations and a TPU pads nothing, and a gather moves a whole pixel.
"""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

# A level times this is a gray pixel.
_GRAY = 0x010101
IN_BOUNDS: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


def pack(pixels: Array) -> Array:
    """From uint8 with three channels on the last axis, or with one, which fills all three."""
    return joined(pixels[..., channel % pixels.shape[-1]] for channel in range(3))


def unpack(packed: Array, channels: int) -> Array:
    shifts = 8 * jnp.arange(channels, dtype=jnp.int32)
    return (packed[..., None] >> shifts).astype(jnp.uint8)


def planes(packed: Array) -> list[Array]:
    return [packed >> shift & 255 for shift in (0, 8, 16)]


def joined(channels: Iterable[Array]) -> Array:
    """Packs three planes. Their values are rounded and clipped."""
    red, green, blue = (jnp.clip(jnp.round(plane), 0, 255).astype(jnp.int32) for plane in channels)
    return red | green << 8 | blue << 16


def _each_plane(function: Callable[[Array], Array], packed: Array) -> Array:
    return joined(map(function, planes(packed)))


def _luma(packed: Array) -> Array:
    red, green, blue = planes(packed)
    return (red * 19595 + green * 38470 + blue * 7471 + 0x8000) >> 16


def _enhanced(packed: Array, plain: list[Array], factor: Array) -> Array:
    """The planes `plain` at a factor of 0, the image at 1, and its exaggeration beyond."""
    return joined(
        base + factor * (own - base) for base, own in zip(plain, planes(packed), strict=True)
    )


def grayscale(packed: Array) -> Array:
    return _luma(packed) * _GRAY


def brightness(packed: Array, factor: Array) -> Array:
    return _each_plane(lambda plane: plane * factor, packed)


def saturation(packed: Array, factor: Array) -> Array:
    return _enhanced(packed, [_luma(packed)] * 3, factor)


def contrast(packed: Array, factor: Array) -> Array:
    # The sum of a whole large image would overflow.
    rows = _luma(packed).sum(-1, jnp.int32, keepdims=True).astype(jnp.float32)
    mean = jnp.floor(rows.mean(-2, keepdims=True) / packed.shape[-1] + 0.5)
    return _enhanced(packed, [mean] * 3, factor)


def sharpness(packed: Array, factor: Array) -> Array:
    height, width = packed.shape[-2:]
    if min(height, width) < 3:
        return packed
    windows = [
        packed[..., y : height - 2 + y, x : width - 2 + x] for y in range(3) for x in range(3)
    ]
    smooth = [
        jnp.rint((sum(around) + 4 * around[4]).astype(jnp.float32) / 13)
        for around in zip(*map(planes, windows), strict=True)
    ]
    return packed.at[..., 1:-1, 1:-1].set(_enhanced(windows[4], smooth, factor))


def hue(packed: Array, turns: Array) -> Array:
    red, green, blue = (plane.astype(jnp.float32) for plane in planes(packed))
    top = jnp.maximum(jnp.maximum(red, green), blue)
    chroma = top - jnp.minimum(jnp.minimum(red, green), blue)
    past_red = jnp.where(top == green, blue - red + 2 * chroma, red - green + 4 * chroma)
    sixths = jnp.where(top == red, green - blue, past_red) / jnp.maximum(chroma, 1) + 6 * turns

    def plane(primary: int) -> Array:
        away = sixths - primary
        distance = jnp.abs(away - 6 * jnp.rint(away / 6))
        return top - chroma * jnp.clip(distance - 1, 0, 1)

    return joined(map(plane, (0, 2, 4)))


def invert(packed: Array) -> Array:
    return packed ^ 255 * _GRAY


def posterize(packed: Array, bits: Array) -> Array:
    return packed & (0xFF00 >> bits.astype(jnp.int32) & 255) * _GRAY


def solarize(levels: Array, threshold: Any) -> Array:
    """For levels that are not packed."""
    return jnp.where(levels.astype(jnp.float32) < threshold, levels, 255 - levels)


def solarize_packed(packed: Array, threshold: Array) -> Array:
    return _each_plane(lambda plane: solarize(plane, threshold), packed)


def solarize_add(packed: Array, amount: Array) -> Array:
    return _each_plane(lambda plane: jnp.where(plane < 128, plane + amount, plane), packed)


def autocontrast(packed: Array) -> Array:
    def stretched(plane: Array) -> Array:
        low, high = plane.min((-2, -1), keepdims=True), plane.max((-2, -1), keepdims=True)
        scale = 255 / jnp.maximum(high - low, 1).astype(jnp.float32)
        return jnp.where(high > low, (plane - low) * scale, plane)

    return _each_plane(stretched, packed)


def equalize(packed: Array) -> Array:
    levels = jnp.stack(planes(packed)).reshape(-1, packed.shape[-2] * packed.shape[-1])
    # A TPU scatters and gathers a value at a time, and is quicker to compare it with all 256.
    flat = jax.lax.platform_dependent(
        levels, tpu=jax.vmap(equalized_by_comparing), default=jax.vmap(_equalized_by_indexing)
    )
    return joined(flat.reshape(3, *packed.shape))


def _equalized_by_indexing(levels: Array) -> Array:
    counts = jnp.zeros(256, jnp.int32).at[levels].add(1, **IN_BOUNDS)
    return _equalizing_table(counts).at[levels].get(**IN_BOUNDS)


def equalized_by_comparing(levels: Array) -> Array:
    hits = levels == jnp.arange(256, dtype=jnp.int32)[:, None]
    return (hits * _equalizing_table(hits.sum(1, jnp.int32))[:, None]).sum(0, jnp.int32)


def _equalizing_table(counts: Array) -> Array:
    darker = jnp.cumsum(counts, dtype=jnp.int32) - counts
    step = jnp.where(counts > 0, darker, 0).max() // 255
    table = jax.lax.div(darker + step // 2, jnp.maximum(step, 1))
    return jnp.where(step > 0, jnp.minimum(table, 255), jnp.arange(256, dtype=jnp.int32))
