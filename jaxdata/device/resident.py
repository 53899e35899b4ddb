"""`resident=True`: every device keeps the whole dataset, and only indices travel."""

import math
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxdata.core.batches import Batch, Uneven, blank, owned
from jaxdata.core.one_pass import one_pass
from jaxdata.core.request import frozen_draws
from jaxdata.core.source import Source
from jaxdata.core.stored import Stored
from jaxdata.device.host_columns import separate
from jaxdata.device.layout import Layout
from jaxdata.device.narrowing import device_dtype, narrow
from jaxdata.device.placement import Target
from jaxdata.indices import Array, Indices
from jaxdata.runtime.buffers import empty
from jaxdata.runtime.jax_compat import memory_stats
from jaxdata.runtime.lazy import cached_property
from jaxdata.runtime.limits import held_memory, usable_memory

# The model and its activations need the rest.
_SHARE_OF_FREE_MEMORY = 0.8


class Resident(Stored):
    """A source whose rows are (index, the columns that stay on the host). `load` comes first."""

    def __init__(self, child: Source, layout: Layout, x64: bool) -> None:
        if child.random_steps:
            raise frozen_draws("resident=True")
        if child.mixture:
            raise ValueError(
                "resident=True cannot hold a mix, whose rows differ from epoch to epoch. "
                "Leave it out, or keep a fixed part with a slice: mixed[:n]."
            )
        super().__init__([child])
        self._x64 = x64
        self._sharding = layout.replicated
        row_spec, self._host_spec = separate(child.spec)
        if not jax.tree.leaves(row_spec):
            raise ValueError("resident=True needs a column of numbers, and this dataset has none.")
        self.data_spec = jax.tree.map(self._column_spec, row_spec)
        self._nbytes = sum(
            math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(self.data_spec)
        )
        self._check_fits(now=False)
        self.data: Batch = None

    def key(self) -> tuple[Any, ...]:
        return ("resident-1",)

    def _column_spec(self, leaf: Any) -> jax.ShapeDtypeStruct:
        dtype = device_dtype(leaf.dtype, self._x64)
        return jax.ShapeDtypeStruct((self.size, *leaf.shape), dtype, sharding=self._sharding)

    def _check_fits(self, *, now: bool) -> None:
        """Against the memory that is free `now`, or else against all that there is."""
        # The data goes through the host's memory, and CPU devices share that one copy.
        rooms = {"the host": usable_memory() - (held_memory() if now else 0)}
        for device in self._sharding.addressable_devices:
            if "bytes_limit" in (memory := memory_stats(device)):
                in_use = memory.get("bytes_in_use", 0) if now else 0
                rooms[str(device)] = memory["bytes_limit"] - in_use
        place = min(rooms, key=rooms.__getitem__)
        spare = max(rooms[place], 0) * _SHARE_OF_FREE_MEMORY
        if self._nbytes > spare or self.size >= 1 << 31:
            raise self._too_large(
                f"{place}, which can spare {spare / 2**30:,.2f} GiB and index 2**31 rows"
            )

    def _too_large(self, place: str) -> ValueError:
        return ValueError(
            f"resident=True keeps all {self.size:,} examples, {self._nbytes / 2**30:,.2f} GiB, on "
            f"every device. They do not fit {place}. Leave resident out to stream the same batches."
        )

    def load(self) -> None:
        """Reads the dataset and places it, unless that has been done."""
        if self.data is not None:
            return
        self._check_fits(now=True)  # The model may have been made since the loader was.
        data = jax.tree.map(lambda leaf: empty(leaf.shape, leaf.dtype), self.data_spec)
        self._host = blank(self._host_spec, self.size)
        substituted: list[int] = []

        def store(rows: Indices, path: Any, whole: Any, part: Any) -> None:
            part = narrow(part, path, self._x64)
            if (part.shape[1:], part.dtype) != (whole.shape[1:], whole.dtype):
                raise ValueError(_UNEVEN)
            whole[rows] = part

        for request, batch in one_pass(self.child, "Loading onto the devices", "resident=True"):
            uneven = any(isinstance(column, Uneven) for column in jax.tree.leaves(batch))
            if uneven or request.report.batchwise:
                raise ValueError(_UNEVEN)
            columns = (data, self._host), separate(batch)
            jax.tree.map_with_path(partial(store, request.indices), *columns)
            substituted += request.indices[request.report.substituted].tolist()
        self.substituted = np.array(substituted, np.int64)
        try:
            self.data = jax.block_until_ready(jax.tree.map(self._placed, data))
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" in str(error):  # on a backend that does not tell its memory
                raise self._too_large("the devices") from error
            raise

    def _placed(self, whole: Array) -> jax.Array:
        return Target(self._sharding, whole.shape, whole.dtype).put(whole[None])[0]

    def read_stored(self, indices: Indices) -> Batch:
        return indices.astype(np.int32), jax.tree.map(lambda c: owned(c[indices]), self._host)

    @cached_property
    def spec(self) -> Any:
        return jax.ShapeDtypeStruct((), np.int32), self._host_spec


_UNEVEN = (
    "resident=True needs every example in the same shapes and dtypes, and no custom collate. "
    "Make them so in a map, or leave resident out."
)
