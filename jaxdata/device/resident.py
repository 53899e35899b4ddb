"""`resident=True`: every device keeps the whole dataset, and only indices travel."""

import math
import os
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any

import jax
import numpy as np

from jaxdata.dataset.batches import Batch, Uneven, column_name, empty, owned
from jaxdata.dataset.request import Request
from jaxdata.dataset.source import Rowwise, Source
from jaxdata.device.host_columns import separate
from jaxdata.device.layout import Layout
from jaxdata.device.narrowing import device_dtype, narrow
from jaxdata.device.placement import Target

_BYTES_A_READ = 4 << 20
# The model and its activations need the rest.
_SHARE_OF_FREE_MEMORY = 0.8


class Resident(Rowwise):
    """A source whose rows are (index, the columns that stay on the host). `load` comes first."""

    def __init__(self, parent: Source, layout: Layout, x64: bool) -> None:
        parent.refuse_random("resident=True")
        if parent.orders_itself:
            raise ValueError(
                "resident=True cannot hold a mix, whose rows differ from epoch to epoch. "
                "Leave it out, or keep a fixed part with a slice: mixed[:n]."
            )
        super().__init__(parent)
        self.lookahead = 0
        self._x64 = x64
        self._sharding = layout.replicated
        row_spec, self._host_spec = separate(parent.spec)
        self.data_spec = jax.tree.map(self._column_spec, row_spec)
        self._nbytes = sum(
            math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(self.data_spec)
        )
        for device in self._sharding.addressable_devices:
            self._check_fits(device)
        self.data: Batch = None

    def _column_spec(self, leaf: Any) -> jax.ShapeDtypeStruct:
        dtype = device_dtype(leaf.dtype, self._x64)
        return jax.ShapeDtypeStruct((self.size, *leaf.shape), dtype, sharding=self._sharding)

    def _check_fits(self, device: Any) -> None:
        memory = device.memory_stats() or {}
        if "bytes_limit" in memory:
            free = memory["bytes_limit"] - memory["bytes_in_use"]
        else:  # CPU devices share the host's one copy.
            free = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        if self._nbytes > free * _SHARE_OF_FREE_MEMORY or self.size >= 1 << 31:
            raise ValueError(
                f"resident=True keeps all {self.size:,} examples, {self._nbytes / 2**30:,.2f} GiB, "
                f"on every device. They do not fit {device}, which can spare "
                f"{free * _SHARE_OF_FREE_MEMORY / 2**30:,.2f} GiB and index 2**31 rows. "
                "Leave resident out to stream the same batches."
            )

    def load(self, threads: int) -> None:
        """Reads the dataset and places it, unless that has been done."""
        if self.data is not None:
            return
        data = jax.tree.map(lambda leaf: empty(leaf.shape, leaf.dtype), self.data_spec)
        self._host = jax.tree.map(
            lambda leaf: np.empty((self.size, *leaf.shape), leaf.dtype), self._host_spec
        )
        self._substituted = np.zeros(self.size, bool)
        length = min(max(_BYTES_A_READ * self.size // max(self._nbytes, 1), 1), 1 << 14)

        def read(start: int) -> None:
            request = Request.direct(np.arange(start, min(start + length, self.size)))

            def store(path: Any, whole: Any, part: Any) -> None:
                part = narrow(part, column_name(path), self._x64)
                differs = (part.shape[1:], part.dtype) != (whole.shape[1:], whole.dtype)
                if differs or request.report.batchwise:
                    raise ValueError(_UNEVEN)
                whole[start : start + len(part)] = part

            batch = self.parent.read(request)
            if any(isinstance(column, Uneven) for column in jax.tree.leaves(batch)):
                raise ValueError(_UNEVEN)
            jax.tree.map_with_path(store, (data, self._host), separate(batch))
            self._substituted[request.indices[request.report.substituted]] = True

        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(read, range(0, self.size, length)))
        self.data = jax.tree.map(
            lambda whole: Target(self._sharding, whole.shape, whole.dtype).put(whole[None])[0], data
        )

    def read(self, request: Request) -> Batch:
        indices = request.indices
        request.mark_substituted(np.flatnonzero(self._substituted[indices]))
        return indices.astype(np.int32), jax.tree.map(lambda c: owned(c[indices]), self._host)

    def expect(self, request: Request) -> None:
        """Everything is already here."""

    @cached_property
    def spec(self) -> Any:
        return jax.ShapeDtypeStruct((), np.int32), self._host_spec


_UNEVEN = (
    "resident=True needs every example in the same shapes and dtypes, and no custom collate. "
    "Make them so in a map, or leave resident out."
)
