"""Moves this host's rows onto its devices. Nothing here communicates, so any thread may call it."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from jaxdata.core.batches import Batch, column_name
from jaxdata.device.host_columns import MASK
from jaxdata.device.layout import Layout, check_divisible
from jaxdata.device.narrowing import device_dtype, narrow, stays_on_host
from jaxdata.errors import DataError
from jaxdata.indices import Array, Indices
from jaxdata.runtime.jax_compat import enable_x64, put_quickly

_MOST_TARGETS = 4096


def _unguarded() -> Any:
    """These transfers are what the caller asked for, but JAX's guard takes them for implicit."""
    return jax.transfer_guard_host_to_device("allow")


class Target:
    """Makes global arrays of one shape, dtype and sharding.

    Args:
        rows: The rows that this host has, where that is not all of them.
        stack: If given, each array is a stack of that many along a new, unsplit first axis.
    """

    def __init__(
        self,
        sharding: Sharding,
        shape: tuple[int, ...],
        dtype: Any,
        rows: Indices | None = None,
        stack: int | None = None,
    ) -> None:
        places: dict[Any, Any] = dict(sharding.addressable_devices_indices_map(shape))
        self._devices = list(places)
        self._places: list[Any] = [_among(rows, place, shape) for place in places.values()]
        if stack is not None:
            shape = (stack, *shape)
            self._places = [(slice(None), *place) for place in self._places]
            if isinstance(sharding, NamedSharding):
                sharding = sharding.update(spec=PartitionSpec(None, *sharding.spec))
        # The ellipsis keeps a piece with no axes an array.
        self._places = [(slice(None), *place, ...) for place in self._places]
        self.spec = jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)
        with enable_x64(True):
            self._type = jax.typeof(self.spec)
        self._quick = bool(self._devices)

    def put(self, local: Array) -> list[jax.Array]:
        """An array for each entry along the first axis of `local`, which is handed over."""
        with _unguarded():
            return self.put_unguarded(local)

    def put_unguarded(self, local: Array) -> list[jax.Array]:
        pieces = [local[place] for place in self._places]
        if self._quick:
            arrays = zip(*pieces, strict=True)
            if placed := put_quickly(self._type, self.spec.sharding, arrays, self._devices):
                return placed
            self._quick = False
        return [self._assemble([piece[n, ...] for piece in pieces]) for n in range(len(local))]

    def _assemble(self, pieces: Sequence[Array]) -> jax.Array:
        spec = self.spec
        with enable_x64(True):
            placed = jax.device_put(list(pieces), self._devices)
            return jax.make_array_from_single_device_arrays(
                spec.shape, spec.sharding, placed, dtype=spec.dtype
            )


def _among(rows: Indices | None, place: Any, shape: tuple[int, ...]) -> tuple[slice, ...]:
    """A device's part of a global array, as an index into an array that has only `rows`."""
    if rows is None:
        return tuple(place)
    run = range(shape[0])[place[0]]
    start = int(rows.searchsorted(run.start))
    return (slice(start, start + len(run)), *place[1:])


class Placer:
    """Places several batches at once under a layout, or with no layout leaves them as numpy arrays.

    With `stack`, they become one batch of stacks, filled up to that length with zeros.
    """

    def __init__(self, layout: Layout | None, x64: bool, stack: int | None = None) -> None:
        self.layout = layout
        self._x64 = x64
        self._stack = stack
        self._targets: dict[Any, Target] = {}
        self._has_checked_names = False

    @property
    def moves_no_data(self) -> bool:
        return self.layout is None or self.layout.devices[0].platform == "cpu"

    def rows(self, height: int) -> Indices:
        return np.arange(height) if self.layout is None else self.layout.rows(height)

    def spec(self, row_spec: Any, height: int, *, lenient: bool = False) -> Any:
        """What `place` gives for rows like `row_spec`."""

        def column_spec(path: Any, leaf: Any) -> Any:
            if self.layout is None or stays_on_host(leaf.dtype):
                return jax.ShapeDtypeStruct((len(self.rows(height)), *leaf.shape), leaf.dtype)
            dtype = device_dtype(leaf.dtype, self._x64)
            return self._target(path, (height, *leaf.shape), dtype, lenient).spec

        return jax.tree.map_with_path(column_spec, row_spec)

    def prepare(self, local: Batch) -> tuple[Batch, int]:
        """Does the host's share of `place` ahead, and counts the bytes that will then move."""
        if self.layout is None:
            return local, 0
        with suppress(DataError):  # `place` raises it, at its own step.
            local = jax.tree.map(lambda column: narrow(column, (), self._x64), local)
        return local, sum(c.nbytes for c in jax.tree.leaves(local) if not stays_on_host(c.dtype))

    def place(self, local: Batch, count: int, height: int, *, lenient: bool = False) -> list[Batch]:
        """Splits this host's rows of `count` batches into global batches. Takes them over."""
        structure: Any
        columns, structure = jax.tree.flatten_with_path(local)
        placed: list[Any] = []
        with _unguarded():  # once, since entering it costs as much as placing a small column
            for path, column in columns:
                row_shape = column.shape[1:]
                column = column.reshape(count, len(column) // count, *row_shape)
                if self.layout is None or stays_on_host(column.dtype):
                    placed.append(column)
                else:
                    column = narrow(column, path, self._x64)
                    target = self._target(path, (height, *row_shape), column.dtype, lenient)
                    placed.append(target.put_unguarded(self._stacked(column)))
        return list(map(structure.unflatten, zip(*placed, strict=True)))

    def place_whole(self, batch: Batch, height: int | None) -> Batch:
        """Places a batch that this host has all of, and whose arrays may have any axes.

        Those whose first axis has `height` rows are split as rows are.
        """
        if self.layout is not None and not (self._has_checked_names or self.layout.lenient):
            # The array that a misspelt entry was meant for would be replicated without a word.
            self.layout.check_entries([batch, {MASK: 0}])
            self._has_checked_names = True

        def place(path: Any, array: Array) -> Any:
            if self.layout is None or stays_on_host(array.dtype):
                return array
            array = narrow(array, path, self._x64)
            return self._any_target(path, array, height).put(self._stacked(array[None]))[0]

        return jax.tree.map_with_path(place, batch)

    def whole_spec(self, spec: Any, height: int) -> Any:
        """What `place_whole` gives for a batch like `spec`."""

        def array_spec(path: Any, leaf: Any) -> Any:
            if self.layout is None or stays_on_host(leaf.dtype):
                return leaf
            narrowed = leaf.update(dtype=device_dtype(leaf.dtype, self._x64))
            return self._any_target(path, narrowed, height).spec

        return jax.tree.map_with_path(array_spec, spec)

    def _any_target(self, path: Any, array: Any, height: int | None) -> Target:
        return self._target(path, array.shape, array.dtype, False, array.shape[:1] == (height,))

    def replicate(self, values: Array) -> list[jax.Array]:
        """Gives every device the whole of each step's entry of `values`."""
        assert self.layout is not None
        target = self._targets.get(key := (values.shape[1:], values.dtype))
        if target is None:
            target = self._targets[key] = Target(self.layout.replicated, *key, stack=self._stack)
        return target.put(self._stacked(values))

    def _stacked(self, by_step: Array) -> Array:
        if self._stack is None:
            return by_step
        if missing := self._stack - len(by_step):
            blank = np.zeros((missing, *by_step.shape[1:]), by_step.dtype)
            by_step = np.concatenate([by_step, blank])
        return by_step[None]

    def _target(
        self, path: Any, shape: tuple[int, ...], dtype: Any, lenient: bool, has_rows: bool = True
    ) -> Target:
        target = self._targets.get(key := (path, shape, dtype, has_rows))
        if target is None:
            assert self.layout is not None
            if has_rows:
                sharding = self.layout.sharding(path, len(shape), lenient=lenient)
            else:
                sharding = self.layout.sharding_if_named(path, len(shape))
            check_divisible(sharding, shape, column_name(path))
            if len(self._targets) > _MOST_TARGETS:
                self._targets = {}
            rows = self.rows(shape[0]) if has_rows else None
            target = self._targets[key] = Target(sharding, shape, dtype, rows, self._stack)
        return target
