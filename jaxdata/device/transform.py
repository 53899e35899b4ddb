"""The work that is done on the devices: gathering resident rows, and the user's `transform`."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from operator import mul
from typing import Any

import jax
import numpy as np

from jaxdata.core.batches import Batch, column_name
from jaxdata.device.host_columns import MASK
from jaxdata.device.layout import Layout, check_divisible
from jaxdata.hashing import derive, scramble
from jaxdata.indices import Array


def key_words(seed: int, steps: Sequence[int]) -> Array:
    """The data of the keys of some steps. `jax.random.key` would cut the seed to 32 bits."""
    words = scramble(derive("transform", seed), np.array(steps))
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
        self._programs: dict[tuple[Any, ...], tuple[Any, Any]] = {}

    def __call__(self, height: int, *args: Any, same_rows: bool) -> Batch:
        """Takes the batch, key words and resident data. Call it under the layout's mesh.

        Args:
            same_rows: Whether other columns will join the result, so that it must keep its rows.
        """
        return self._prepared(height, args, same_rows)[0](*args)

    def spec(self, height: int, *args: Any, same_rows: bool) -> Any:
        """What calling it would give."""
        return self._prepared(height, args, same_rows)[1]

    def _prepared(self, height: int, args: Any, same_rows: bool) -> tuple[Any, Any]:
        shapes = [leaf.shape for leaf in jax.tree.leaves(args[0])]
        if (key := (height, same_rows, *shapes)) not in self._programs:
            given = args[0] if args[2] is None else args[2]
            shapes = jax.eval_shape(self._under_auto_axes(self._layout.replicated), *args)
            self._layout.check_entries([shapes, args[0], args[2], {MASK: 0}])
            if same_rows:
                _check_rows(given, shapes, height)
            spec = jax.tree.map_with_path(partial(self._result_spec, height=height), shapes)
            shardings = jax.tree.map(lambda leaf: leaf.sharding, spec)
            jitted = jax.jit(self._under_auto_axes(shardings), out_shardings=shardings)
            self._programs[key] = jitted, spec
        return self._programs[key]

    def _under_auto_axes(self, shardings: Any) -> Any:
        if not self._explicit:
            return self._run
        specs = jax.tree.map(lambda sharding: sharding.spec, shardings)
        return jax.sharding.auto_axes(self._run, out_sharding=specs)

    def _result_spec(self, path: Any, leaf: Any, height: int) -> jax.ShapeDtypeStruct:
        if leaf.ndim and leaf.shape[0] % height == 0:
            sharding = self._layout.sharding(path, leaf.ndim, lenient=True)
            check_divisible(sharding, leaf.shape, column_name(path))
        elif self._explicit or not leaf.ndim:
            sharding = self._layout.replicated
        else:
            sharding = None  # The rows are elsewhere, as in microbatches: the compiler follows.
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)


def _check_rows(given: Any, result: Any, height: int) -> None:
    """Raises if a column came back with other rows, or if no column has the batch's.

    Scalars and new columns, such as statistics, may stand beside the rows.
    """
    before = {path: (height, *leaf.shape[1:]) for path, leaf in jax.tree.leaves_with_path(given)}
    after = {path: leaf.shape for path, leaf in jax.tree.leaves_with_path(result) if leaf.ndim}

    def has_rows(path: Any) -> bool:
        shape, origins = after[path], [before[path]] if path in before else before.values()
        # Microbatches and stacked views add an axis, and time-major columns swap two.
        added = all(len(shape) > len(origin) for origin in origins)
        swapped = sorted(shape) in map(sorted, origins)
        elsewhere = (added or swapped) and height in (*shape, *accumulate(shape, mul))
        return shape[0] == height or elsewhere

    changed = [path for path in after if not has_rows(path)]
    for path in changed:
        if path in before or len(changed) == len(after):
            raise ValueError(
                f"transform was given {height} rows, and returned column {column_name(path)!r} "
                f"with shape {after[path]}. Text, bytes and ragged columns, and the row_mask of "
                'remainder="pad", go around transform, so they would no longer match its rows. '
                "Change the rows of all columns after the loader, or leave those columns out with "
                "select and use another remainder."
            )
