"""Pillow's affine transform, for one example whose axes start with (frames, height, width).

A matrix (a, b, c, d, e, f) fills the point (x, y) from (ax + by + c, dx + ey + f). The image's
top left corner is (0, 0), so the centres of its pixels lie at halves.
"""

from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array

from jaxdata.augment.colors import IN_BOUNDS, joined, planes

Interpolation = Literal["nearest", "bilinear", "bicubic"]
Axes = Literal["x", "y", "xy"]
_LONGEST_SIDE = 1 << 14


def rotation(degrees: Array, height: int, width: int) -> tuple[Any, ...]:
    """About the centre, anticlockwise."""
    # Rounded, so that a right angle is exact.
    cos, sin = (jnp.rint(f(jnp.radians(degrees)) * 2**20) / 2**20 for f in (jnp.cos, jnp.sin))
    x, y = width / 2, height / 2
    return cos, -sin, x - cos * x + sin * y, sin, cos, y - sin * x - cos * y


def nearest(array: Array, matrix: Array, fill: Any) -> Array:
    """Moves values of any type, and changes none."""
    height, width = array.shape[1:3]
    if max(height, width) > _LONGEST_SIDE:
        raise ValueError(
            f"Images of {height} x {width} are too large to move. Crop them to {_LONGEST_SIDE:,}."
        )
    # In Pillow's fixed point, a tie falls the same way for an image and its mask on any device.
    fixed = jnp.rint(_for_indices(matrix) * 2**16).astype(jnp.int32)
    x, y = (source >> 16 for source in _sources(fixed, height, width))
    inside = jnp.expand_dims(_inside(x, y, height, width), range(2, array.ndim - 1))
    return jnp.where(inside, _at(array, x, y), jnp.asarray(fill, array.dtype))


def warp(
    packed: Array, matrix: Array, fill: Array, interpolation: Interpolation, axes: Axes
) -> Array:
    """Moves packed pixels. Along an axis that is not among `axes`, the matrix must move nothing."""
    if interpolation == "nearest":
        return nearest(packed, matrix, fill)
    height, width = packed.shape[1:]
    x, y = _sources(_for_indices(matrix), height, width)
    left, top = jnp.floor(x - 0.5), jnp.floor(y - 0.5)
    offsets = range(2) if interpolation == "bilinear" else range(-1, 3)
    rights, downs = (offsets if axis in axes else [0] for axis in "xy")

    def along_row(down: int) -> list[Array]:
        column, row = left.astype(jnp.int32), top.astype(jnp.int32) + down
        taps = [planes(_at(packed, column + right, row)) for right in rights]
        return [_interpolated(x - 0.5 - left, *levels) for levels in zip(*taps, strict=True)]

    rows = zip(*map(along_row, downs), strict=True)
    moved = joined(_interpolated(y - 0.5 - top, *levels) for levels in rows)
    return jnp.where(_inside(x, y, height, width), moved, fill)


def _for_indices(matrix: Array) -> Array:
    """The matrix that takes a pixel's indices, and not its centre."""
    a, b, c, d, e, f = matrix
    return jnp.stack([a, b, c + (a + b) / 2, d, e, f + (d + e) / 2])


def _sources(matrix: Array, height: int, width: int) -> tuple[Array, Array]:
    y, x = (jax.lax.broadcasted_iota(matrix.dtype, (height, width), axis) for axis in (0, 1))
    a, b, c, d, e, f = matrix
    return a * x + b * y + c, d * x + e * y + f


def _inside(x: Array, y: Array, height: int, width: int) -> Array:
    return (x >= 0) & (x < width) & (y >= 0) & (y < height)


def _at(array: Array, column: Array, row: Array) -> Array:
    """Each frame's values at these places. One beyond an edge takes the edge's."""
    height, width = array.shape[1:3]
    places = jnp.clip(row, 0, height - 1) * width + jnp.clip(column, 0, width - 1)
    return jax.lax.collapse(array, 1, 3).at[:, places].get(**IN_BOUNDS)


def _interpolated(share: Array, *levels: Array) -> Array:
    """The level at `share` of the way between the middle two of two or four. One is itself."""
    if len(levels) == 1:
        return levels[0]
    if len(levels) == 2:
        return levels[0] + share * (levels[1] - levels[0])
    before, first, second, after = levels
    cubed = first - before + after - second
    return first + share * (second - before + share * (before - first - cubed + share * cubed))
