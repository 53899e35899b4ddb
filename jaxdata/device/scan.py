"""Runs a function over stacks of batches in one compiled loop."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdata.device.layout import Layout
from jaxdata.device.placement import Target
from jaxdata.runtime.jax_compat import set_mesh


class Scanner:
    """Compiles once for a function, however many batches of each stack are real.

    Args:
        finish: Turns (height, one entry of a stack, resident data) into a batch, while tracing.
    """

    def __init__(self, layout: Layout, finish: Callable[[int, Any, Any], Any]) -> None:
        self._layout = layout
        self._count = Target(layout.replicated, (), np.int32)

        def run(fn: Any, height: int, carry: Any, stack: Any, count: Any, resident: Any) -> Any:
            @jax.jit
            def step(carry: Any, stack: Any, number: Any, resident: Any) -> Any:
                entry = jax.tree.map(lambda column: column[number], stack)
                # Without the barrier, fusion could round a transform otherwise than a loop does.
                batch = jax.lax.optimization_barrier(finish(height, entry, resident))
                return _checked(fn(carry, batch))

            def body(number: Any, state: Any) -> Any:
                carry, output = step(state[0], stack, number, resident)
                return carry, jax.tree.map(lambda a, b: a.at[number].set(b), state[1], output)

            length = len(jax.tree.leaves(stack)[0])
            _, output = step(carry, stack, count * 0, resident)
            blank = jax.tree.map(
                lambda a: jnp.broadcast_to(jnp.zeros_like(a), (length, *a.shape)), output
            )
            return jax.lax.fori_loop(count * 0, count, body, (carry, blank))

        self._run = run
        self._jitted: dict[Any, Any] = {}

    def scan(
        self, fn: Any, carry: Any, stacks: Iterable[tuple[int, int, Any]], resident: Any
    ) -> tuple[Any, Any]:
        """Goes through (height, count, stack)s. Returns the last carry and all the outputs."""
        outputs: list[Any] = []
        with set_mesh(self._layout.mesh):
            for height, count, stack in stacks:
                arguments = (stack, *self._count.put(np.array([count], np.int32)), resident)
                if not outputs:
                    carry = self._settled(fn, height, carry, arguments)
                    jitted = self._compiled(carry)
                previous = carry
                carry, output = jitted(fn, height, carry, *arguments)
                outputs.append((count, output))
                # Dispatch is asynchronous, and must not pile the whole dataset up on the devices.
                jax.block_until_ready(previous)
            return carry, _joined(outputs)

    def _settled(self, fn: Any, height: int, carry: Any, arguments: Any) -> Any:
        """The carry as a later call will pass it: on the devices, with no weak types."""

        def place(leaf: Any) -> Any:
            committed = isinstance(leaf, jax.Array) and leaf.committed
            return (
                leaf if committed else jax.jit(_same, out_shardings=self._layout.replicated)(leaf)
            )

        with jax.transfer_guard("allow"):
            carry = jax.tree.map(place, carry)
        if not any(jax.typeof(leaf).weak_type for leaf in jax.tree.leaves(carry)):
            return carry
        after, _ = self._compiled(carry).eval_shape(fn, height, carry, *arguments)
        return jax.tree.map(
            lambda leaf, later: leaf.astype(later.dtype) if jax.typeof(leaf).weak_type else leaf,
            carry,
            after,
        )

    def _compiled(self, carry: Any) -> Any:
        shardings = jax.tree.map(lambda leaf: leaf.sharding, carry)
        leaves, structure = jax.tree.flatten(shardings)
        if (key := (structure, *leaves)) not in self._jitted:
            self._jitted[key] = jax.jit(
                self._run, static_argnums=(0, 1), out_shardings=(shardings, None)
            )
        return self._jitted[key]


def _same(value: Any) -> Any:
    return value


def _checked(result: Any) -> Any:
    if not (isinstance(result, tuple | list) and len(result) == 2):
        raise TypeError("scan's function must return (carry, output). The output may be None.")
    return tuple(result)


@jax.transfer_guard("allow")  # Slicing sends its bounds to the devices.
def _joined(outputs: list[tuple[int, Any]]) -> Any:
    if not outputs:
        return None
    counts, trees = zip(*outputs, strict=True)

    def join(*stacks: jax.Array) -> jax.Array:
        if len({stack.shape[1:] for stack in stacks}) > 1:
            raise ValueError(
                "scan cannot stack outputs whose shapes differ from step to step. Return sums or "
                'means, or for a short last batch use remainder="pad" or "drop".'
            )
        real = [s if len(s) == n else s[:n] for n, s in zip(counts, stacks, strict=True)]
        return jnp.concatenate(real)

    return jax.tree.map(join, *trees)
