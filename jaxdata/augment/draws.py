"""Random numbers and partners for each example, and a way to keep XLA from fusing too much."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdata.augment.checks import share
from jaxdata.hashing import derive


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def uniform(key: jax.Array, step: str, count: int, each: int) -> jax.Array:
    """`each` numbers in [0, 1) for each of `count` examples, unrelated to any other step's.

    They hash the example's row in the whole batch, so no device count changes them. On a CPU,
    the loops of `jax.random` take as long as cropping the batch does.
    """

    def draw(words: jax.Array) -> jax.Array:
        state = _hashed(words, step, count * each)
        return ((state >> 8).astype(jnp.float32) * 2.0**-24).reshape(count, each)

    return unfused(draw, jax.random.key_data(key), key)


def normal(key: jax.Array, step: str, shape: tuple[int, ...]) -> jax.Array:
    """Standard normal numbers, as the heads among 32 coins plus a uniform number.

    Their distribution function is off by under 0.003. The exact inverse costs several times as
    much, and rounds differently on each kind of device.
    """

    def draw(words: jax.Array) -> jax.Array:
        coins = _hashed(words, step, math.prod(shape)).reshape(shape)
        # With 10 bits after the point, there is half as much to write as with floats.
        return (jax.lax.population_count(coins) << 10 | _mix(coins) >> 22).astype(jnp.uint16)

    sums = unfused(draw, jax.random.key_data(key), key).astype(jnp.float32)
    return (sums - (16.5 * 1024 - 0.5)) * (1 / 1024 / math.sqrt(8 + 1 / 12))


def below(draws: jax.Array, limit: int | jax.Array) -> jax.Array:
    """Uniform draws as integers in `range(limit)`."""
    return jnp.minimum((draws * limit).astype(jnp.int32), limit - 1)


def between(draws: jax.Array, ends: Any) -> jax.Array:
    """Uniform draws, stretched over the range `ends`."""
    stretched: jax.Array = ends[0] + draws * (ends[1] - ends[0])
    return stretched


def chosen(key: jax.Array, step: str, rows: jax.Array, probability: float) -> jax.Array:
    """Whether each example gets a step, in a shape that broadcasts against `rows`."""
    draws: jax.Array = uniform(key, step, len(rows), 1)
    return jnp.expand_dims(draws[:, 0] < share("probability", probability), range(1, rows.ndim))


def beta(key: jax.Array, step: str, count: int, alpha: float) -> jax.Array:
    """A draw from Beta(alpha, alpha) for each example."""
    if not isinstance(alpha, jax.core.Tracer) and not alpha > 0:
        raise ValueError(f"alpha must be above 0, not {alpha!r}. To mix nothing, skip the call.")
    own_key = jax.random.fold_in(key, _salt(step))
    # jax.random.beta does the same with two samplers, and so takes twice as long to compile.
    first, second = jax.random.loggamma(own_key, alpha, (2, count), jnp.float32)
    weights: jax.Array = jax.nn.sigmoid(first - second)
    return weights


@functools.partial(jax.jit, static_argnums=2)
def partners(rows: jax.Array, key: jax.Array, step: str) -> jax.Array:
    """The rows in a random order, which depends only on the key, the step and their number.

    To gather by a plain permutation, every device would fetch the whole batch. So groups of rows
    are shuffled, dealt out among each other and shuffled again, and a device fetches one share.
    """
    count, size = len(rows), math.prod(rows.shape[1:])
    if count < 2:
        return rows
    # The largest power of two whose square divides the count.
    groups = 1 << ((count & -count).bit_length() - 1) // 2

    def shuffled(grouped: jax.Array, stage: int) -> jax.Array:
        orders = jnp.argsort(uniform(key, f"{step} partners {stage}", groups, count // groups))
        return jnp.take_along_axis(grouped, orders[..., None], 1, mode="promise_in_bounds")

    first = shuffled(rows.reshape(groups, count // groups, size), 1)
    dealt = first.reshape(groups, groups, -1).swapaxes(0, 1).reshape(first.shape)
    # This always gives `dealt`. It makes the compiler split it among the devices as `first` is.
    dealt = jnp.where(jax.random.key_data(key)[0] * 0 > 0, first, dealt)
    return shuffled(dealt, 2).reshape(rows.shape)


def unfused(
    function: Callable[[jax.Array], jax.Array], value: jax.Array, drawn: jax.Array
) -> jax.Array:
    """`function(value)`, which a CPU writes to memory before the next step reads it.

    Fused into a crop, a pad or a hash is redone for every pixel, at up to 30 times the cost. XLA
    drops `optimization_barrier` before it fuses, but cannot fuse across a branch on `drawn`,
    which is the key or any number that comes from it.
    """

    def behind_a_branch(value: jax.Array) -> jax.Array:
        is_key = jnp.issubdtype(drawn.dtype, jax.dtypes.prng_key)
        either = (jax.random.key_data(drawn) if is_key else drawn).ravel()[0] > 0
        result: jax.Array = jax.lax.cond(either, function, lambda same: function(same), value)
        return result

    out: jax.Array = jax.lax.platform_dependent(value, cpu=behind_a_branch, default=function)
    return out


def _hashed(words: jax.Array, step: str, size: int) -> jax.Array:
    state = _mix(jnp.arange(size, dtype=jnp.uint32) ^ _salt(step))
    for word in words:
        state = _mix(state + word)
    return state


def _salt(step: str) -> np.uint32:
    return np.uint32(derive("augment", step) >> 32)


def _mix(state: jax.Array) -> jax.Array:
    """MurmurHash3's finaliser: each bit of the result depends on every bit of `state`."""
    state = (state ^ (state >> 16)) * np.uint32(0x85EBCA6B)
    state = (state ^ (state >> 13)) * np.uint32(0xC2B2AE35)
    return state ^ (state >> 16)
