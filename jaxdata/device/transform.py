"""The work that is done on the devices: gathering resident rows, and the user's `transform`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.sharding import PartitionSpec

from jaxdata.core.batches import Batch, column_name
from jaxdata.device.host_columns import MASK
from jaxdata.device.layout import Layout, check_divisible
from jaxdata.hashing import derive, scramble
from jaxdata.indices import Array


def key_words(seed: int, step: int, count: int) -> Array:
    """The data of the keys of `count` steps. `jax.random.key` would cut the seed to 32 bits."""
    words = scramble(derive("transform", seed), np.arange(step, step + count))
    return np.stack([words >> 32, words], axis=1).astype(np.uint32)


class Transform:
    """Runs under Auto axes on any mesh, and leaves its results sharded as the layout says."""

    def __init__(self, function: Callable[[Any, jax.Array], Any] | None, layout: Layout) -> None:
        def run(batch: Batch, words: jax.Array, resident: Batch) -> Batch:
            if resident is not None:
                indices = batch
                batch = jax.tree.map(
                    lambda column: column.at[indices].get(mode="promise_in_bounds"), resident
                )
            if function is None:
                return batch
            return function(batch, jax.random.wrap_key_data(words, impl="threefry2x32"))

        self._run = jax.jit(run)
        self._layout = layout
        self._explicit = layout.mesh is not None and bool(layout.mesh.explicit_axes)
        self._by_height: dict[int, tuple[Any, Any]] = {}

    def __call__(self, height: int, *args: Any) -> Batch:
        """Takes the batch, key words and resident data. Call it under the layout's mesh."""
        return self._prepared(height, args)[0](*args)

    def spec(self, height: int, *args: Any) -> Any:
        """What calling it would give."""
        return self._prepared(height, args)[1]

    def _prepared(self, height: int, args: Any) -> tuple[Any, Any]:
        if height not in self._by_height:
            shapes = jax.eval_shape(self._under_auto_axes(PartitionSpec()), *args)
            self._layout.check_entries([shapes, args[0], args[2], {MASK: 0}])
            spec = jax.tree.map_with_path(partial(self._result_spec, height=height), shapes)
            shardings = jax.tree.map(lambda leaf: leaf.sharding, spec)
            jitted = jax.jit(self._under_auto_axes(shardings), out_shardings=shardings)
            self._by_height[height] = jitted, spec
        return self._by_height[height]

    def _under_auto_axes(self, shardings: Any) -> Any:
        if not self._explicit:
            return self._run
        return jax.sharding.auto_axes(self._run, out_sharding=shardings)

    def _result_spec(self, path: Any, leaf: Any, height: int) -> jax.ShapeDtypeStruct:
        if leaf.ndim and leaf.shape[0] % height == 0:
            sharding = self._layout.sharding(path, leaf.ndim, lenient=True)
            check_divisible(sharding, leaf.shape, column_name(path))
        elif self._explicit or not leaf.ndim:
            sharding = self._layout.replicated
        else:
            sharding = (
                None  # The rows are elsewhere, as in microbatches: the compiler follows them.
            )
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)
