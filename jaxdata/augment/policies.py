"""RandAugment and TrivialAugment: each example draws its operations from a table."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxdata.augment import colors
from jaxdata.augment.checks import color_batch, masks_of, one_a_channel, within
from jaxdata.augment.draws import below, normal, uniform
from jaxdata.augment.meshes import each_example, on_any_mesh
from jaxdata.augment.warps import Interpolation, nearest, rotation, warp
from jaxdata.errors import one_of, whole_number

PolicyName = Literal["torchvision", "timm"]
# Both kinds of operation take a strength from -1 to 1. A recolouring also takes packed pixels.
_Recoloring = Callable[[Array, Array], Array]
# A move also takes the height and the width, and returns a matrix.
_Move = Callable[[Array, int, int], tuple[Any, ...]]


class _Policy(NamedTuple):
    recolorings: dict[str, _Recoloring]
    moves: dict[str, _Move]
    top_magnitude: int = 30
    # How often an operation that was drawn is applied.
    probability: float = 1.0


def _whole(amount: Array) -> Array:
    """Rounds towards zero, unless only float32's error keeps `amount` from the next integer."""
    return jnp.trunc(amount + jnp.sign(amount) * 1e-4)


def _recolorings(most: float, **others: _Recoloring) -> dict[str, _Recoloring]:
    def enhancement(operation: _Recoloring) -> _Recoloring:
        return lambda packed, strength: operation(packed, 1 + most * strength)

    return others | {
        "brightness": enhancement(colors.brightness),
        "saturation": enhancement(colors.saturation),
        "contrast": enhancement(colors.contrast),
        "sharpness": enhancement(colors.sharpness),
        "autocontrast": lambda packed, _: colors.autocontrast(packed),
        "equalize": lambda packed, _: colors.equalize(packed),
    }


def _moves(shear: float, degrees: float, shift: Callable[[Array, int], Array]) -> dict[str, _Move]:
    return {
        "shear_x": lambda strength, *_: (1, shear * strength, 0, 0, 1, 0),
        "shear_y": lambda strength, *_: (1, 0, 0, shear * strength, 1, 0),
        "translate_x": lambda strength, _, width: (1, 0, shift(strength, width), 0, 1, 0),
        "translate_y": lambda strength, height, _: (1, 0, 0, 0, 1, shift(strength, height)),
        "rotate": lambda strength, *size: rotation(degrees * strength, *size),
    }


def _torchvision(most: float, lost_bits: int, moves: dict[str, _Move]) -> _Policy:
    recolorings = _recolorings(
        most,
        identity=lambda packed, _: packed,
        posterize=lambda packed, s: colors.posterize(packed, jnp.rint(8 - lost_bits * abs(s))),
        solarize=lambda packed, s: colors.solarize_packed(packed, 255 - _whole(255 * abs(s))),
    )
    return _Policy(recolorings, moves)


_POLICIES = {
    "torchvision": _torchvision(
        0.9, 4, _moves(0.3, 30, lambda s, side: _whole(150 / 331 * side * s))
    ),
    "trivial": _torchvision(0.99, 6, _moves(0.99, 135, lambda s, _: _whole(32 * s))),
    "timm": _Policy(
        _recolorings(
            0.9,
            invert=lambda packed, _: colors.invert(packed),
            posterize=lambda packed, s: colors.posterize(packed, 4 - _whole(4 * abs(s))),
            solarize=lambda packed, s: colors.solarize_packed(packed, 256 - _whole(256 * abs(s))),
            solarize_add=lambda packed, s: colors.solarize_add(packed, _whole(110 * abs(s))),
        ),
        _moves(0.3, 30, lambda s, side: 0.45 * side * s),
        top_magnitude=10,
        probability=0.5,
    ),
}


class _Plan(NamedTuple):
    """The settings that decide what is compiled."""

    policy: str
    ops: tuple[str, ...]
    num_ops: int
    interpolation: Interpolation
    mask_fill: float


@on_any_mesh
def rand_augment(
    images: ArrayLike,
    key: Array,
    *,
    num_ops: int = 2,
    magnitude: float = 9,
    magnitude_std: float = 0.0,
    policy: PolicyName = "torchvision",
    ops: Sequence[str] | None = None,
    interpolation: Interpolation = "nearest",
    fill: Any = 0,
    mask: Any = None,
    mask_fill: float = 0,
) -> Any:
    """Applies `num_ops` random operations to each image, one after the other.

    Args:
        images: uint8 (batch, height, width, 1 or 3), or clips, which have frames as a second axis.
        key: A JAX random key, from which each example gets its own draw.
        num_ops: How many operations an image draws.
        magnitude: Their strength: out of 30 for torchvision's policy, and out of 10 for timm's.
        magnitude_std: The deviation of normal noise on the magnitude of each operation.
        policy: Whose operations and strengths to use: "torchvision", or "timm" as DeiT does.
        ops: The names of the operations to draw from, such as "rotate". By default, all.
        interpolation: "nearest", "bilinear" or "bicubic", for images that move.
        fill: The level, or the colour, of what a move uncovers.
        mask: An array, or a dict or tuple of them, whose shape starts as that of the images without
            channels. It moves with them, and the result is then (images, mask).
        mask_fill: What a move uncovers in the mask, such as the label that a loss ignores.

    Examples:
        >>> images, key = np.ones((2, 8, 8, 3), np.uint8), jax.random.key(0)
        >>> jd.augment.rand_augment(images, key, ops=["rotate", "solarize"]).shape
        (2, 8, 8, 3)
    """
    one_of("policy", policy, *get_args(PolicyName))
    pixels = color_batch(images, "rand_augment")
    count = whole_number("num_ops", num_ops)
    plan = _Plan(policy, _names(policy, ops), count, interpolation, mask_fill)
    within(f"With policy={policy!r}, magnitude", magnitude, 0, _POLICIES[policy].top_magnitude)
    return _run(
        pixels, mask, key, fill, (magnitude, within("magnitude_std", magnitude_std, 0)), plan
    )


@on_any_mesh
def trivial_augment(
    images: ArrayLike,
    key: Array,
    *,
    ops: Sequence[str] | None = None,
    interpolation: Interpolation = "nearest",
    fill: Any = 0,
    mask: Any = None,
    mask_fill: float = 0,
) -> Any:
    """Applies one random operation of a random strength, as torchvision's `TrivialAugmentWide`.

    Args:
        images: uint8 (batch, height, width, 1 or 3), or clips, which have frames as a second axis.
        key: A JAX random key, from which each example gets its own draw.
        ops: The names of the operations to draw from, such as "rotate". By default, all.
        interpolation: "nearest", "bilinear" or "bicubic", for images that move.
        fill: The level, or the colour, of what a move uncovers.
        mask: An array, or a dict or tuple of them, whose shape starts as that of the images without
            channels. It moves with them, and the result is then (images, mask).
        mask_fill: What a move uncovers in the mask, such as the label that a loss ignores.
    """
    plan = _Plan("trivial", _names("trivial", ops), 1, interpolation, mask_fill)
    return _run(color_batch(images, "trivial_augment"), mask, key, fill, None, plan)


def _names(policy: str, ops: Sequence[str] | None) -> tuple[str, ...]:
    names = *_POLICIES[policy].recolorings, *_POLICIES[policy].moves
    if ops is None:
        return names
    if isinstance(ops, str) or not len(ops):
        raise ValueError(f'ops must be a list of names, such as ["rotate"], not {ops!r}.')
    for name in ops:
        one_of("Each of ops", name, *names)
    # Sorted, since the order of a set of names differs from host to host.
    return tuple(sorted(ops, key=names.index))


def _run(pixels: Array, mask: Any, key: Array, fill: Any, magnitude: Any, plan: _Plan) -> Any:
    one_of("interpolation", plan.interpolation, *get_args(Interpolation))
    color = one_a_channel("fill", within("fill", fill, 0, 255), pixels)
    both = _augment(pixels, masks_of(mask, pixels, plan.mask_fill), key, color, magnitude, plan)
    return both[0] if mask is None else both


@functools.partial(jax.jit, static_argnums=5)
def _augment(
    pixels: Array, masks: Any, key: Array, color: Array, magnitude: Any, plan: _Plan
) -> tuple[Array, Any]:
    """`magnitude` is a mean and a deviation, or `None` for any whole magnitude."""
    policy, shape = _POLICIES[plan.policy], (len(pixels), plan.num_ops)
    top = policy.top_magnitude
    draws = uniform(key, plan.policy, len(pixels), 3 * plan.num_ops).reshape(*shape, 3)
    if magnitude is None:
        magnitudes = below(draws[..., 2], top + 1)
    else:
        magnitudes = magnitude[0] + magnitude[1] * normal(key, "magnitude", shape)
    strengths = jnp.clip(magnitudes.astype(jnp.float32) / top, 0, 1)
    strengths = jnp.where(draws[..., 1] < 0.5, -strengths, strengths)
    # A choice of -1 leaves the example as it is.
    choices = below(draws[..., 0] / policy.probability, len(plan.ops))
    choices = jnp.where(draws[..., 0] < policy.probability, choices, -1)

    def augment(example: Array, masks: Any, fill: Array, *steps: Array) -> Any:
        def step(clips: Any, drawn: tuple[Array, ...]) -> Any:
            return _apply(plan, clips[0], clips[1], fill, *drawn), None

        clips = colors.pack(example), masks
        if pixels.ndim == 4:
            clips = jax.tree.map(lambda array: array[None], clips)
        packed, moved = jax.lax.scan(step, clips, steps)[0]
        moved = jax.tree.map(lambda new, old: new.reshape(old.shape), moved, masks)
        return colors.unpack(packed, example.shape[-1]).reshape(example.shape), moved

    fills = jnp.full(len(pixels), colors.pack(jnp.rint(color)))
    return each_example(augment, pixels, masks, fills, choices, strengths)  # type: ignore[no-any-return]


def _apply(
    plan: _Plan, packed: Array, masks: Any, fill: Array, choice: Array, strength: Array
) -> Any:
    """One operation on one example."""
    policy = _POLICIES[plan.policy]
    moves = [policy.moves[name] for name in plan.ops if name in policy.moves]
    # The moves come last in `ops`.
    matrices = jnp.array([move(strength, *packed.shape[1:]) for move in moves], jnp.float32)
    matrix: Any = matrices[jnp.maximum(choice + len(moves) - len(plan.ops), 0)] if moves else None

    def kind(name: str) -> str:
        """Moves share their branches. One along a single axis has fewer pixels to blend."""
        if name not in policy.moves:
            return name
        return "xy" if name == "rotate" or plan.interpolation == "nearest" else name[-1]

    def branch(kind: Any) -> Any:
        if kind == "identity":
            return packed, masks
        if kind in policy.recolorings:
            return policy.recolorings[kind](packed, strength), masks
        moved = jax.tree.map(lambda mask: nearest(mask, matrix, plan.mask_fill), masks)
        return warp(packed, matrix, fill, plan.interpolation, kind), moved

    kinds = [kind(name) for name in ("identity", *plan.ops)]
    distinct = list(dict.fromkeys(kinds))
    index = jnp.array([distinct.index(kind) for kind in kinds])[choice + 1]
    return jax.lax.switch(index, [functools.partial(branch, kind) for kind in distinct])
