"""Random numbers for each example, and a way to keep XLA's CPU backend from fusing too much."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxdata.hashing import derive


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def uniform(key: jax.Array, step: str, count: int, each: int) -> jax.Array:
    """`each` numbers in [0, 1) for each of `count` examples, unrelated to any other step's.

    They hash the example's row in the whole batch, so no device count changes them. On a CPU,
    the loops of `jax.random` take as long as cropping the batch does.
    """

    def draw(words: jax.Array) -> jax.Array:
        state = _mix(jnp.arange(count * each, dtype=jnp.uint32) ^ _salt(step))
        for word in words:
            state = _mix(state + word)
        return ((state >> 8).astype(jnp.float32) * 2.0**-24).reshape(count, each)

    return unfused(draw, jax.random.key_data(key), key)


def beta(key: jax.Array, step: str, count: int, alpha: float) -> jax.Array:
    """A draw from Beta(alpha, alpha) for each example."""
    if not isinstance(alpha, jax.core.Tracer) and not alpha > 0:
        raise ValueError(f"alpha must be above 0, not {alpha!r}. To mix nothing, skip the call.")
    own_key = jax.random.fold_in(key, _salt(step))
    # jax.random.beta does the same with two samplers, and so takes twice as long to compile.
    first, second = jax.random.loggamma(own_key, alpha, (2, count), jnp.float32)
    share: jax.Array = jax.nn.sigmoid(first - second)
    return share


def unfused(
    function: Callable[[jax.Array], jax.Array], value: jax.Array, key: jax.Array
) -> jax.Array:
    """`function(value)`, which a CPU writes to memory before the next step reads it.

    Fused into a crop, a pad or a hash is redone for every pixel, at up to 30 times the cost. XLA
    drops `optimization_barrier` before it fuses, but cannot fuse across a branch on the key.
    """

    def behind_a_branch(value: jax.Array) -> jax.Array:
        either = jax.random.key_data(key)[0] > 0
        result: jax.Array = jax.lax.cond(either, function, lambda same: function(same), value)
        return result

    out: jax.Array = jax.lax.platform_dependent(value, cpu=behind_a_branch, default=function)
    return out


def _salt(step: str) -> np.uint32:
    return np.uint32(derive("augment", step) >> 32)


def _mix(state: jax.Array) -> jax.Array:
    """MurmurHash3's finaliser: each bit of the result depends on every bit of `state`."""
    state = (state ^ (state >> 16)) * np.uint32(0x85EBCA6B)
    state = (state ^ (state >> 13)) * np.uint32(0xC2B2AE35)
    return state ^ (state >> 16)
