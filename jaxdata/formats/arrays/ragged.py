"""Ragged columns in memory, read end to end with no Python call for each row."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from jaxdata.indices import Array, Indices
from jaxdata.runtime.buffers import empty
from jaxdata.runtime.lazy import cached_property


class RaggedRows:
    """Flat arrays of one dtype. It holds on to them, so their addresses stay good."""

    def __init__(self, rows: list[Array]) -> None:
        self._rows, self._dtype = rows, rows[0].dtype
        self.lengths = np.fromiter(map(len, rows), np.int64, len(rows))

    @classmethod
    def of(cls, column: Array) -> "RaggedRows | None":
        if set(map(type, rows := column.tolist())) != {np.ndarray}:
            return None
        (dtype, *layout), *others = set(map(attrgetter("dtype", "ndim", "flags.contiguous"), rows))
        is_plain = dtype.kind in "biuf" and dtype.isnative and layout == [1, True]
        return cls(rows) if is_plain and not others else None

    @cached_property
    def _addresses(self) -> Indices:
        return np.fromiter(map(attrgetter("ctypes.data"), self._rows), np.int64, len(self._rows))

    def holds(self, indices: Indices, skips: Indices, counts: Indices) -> bool:
        """A plan may be older than the rows, if they were changed before a pickling."""
        return bool((skips + counts <= self.lengths[indices]).all())

    def flat(self, indices: Indices, skips: Indices, counts: Indices) -> Array:
        """Parts of rows that it `holds`, end to end."""
        from jaxdata.views.cache.kernels import gather

        flat = empty((int(counts.sum()),), self._dtype)
        starts = self._addresses[indices] + skips * flat.itemsize
        gather(starts, counts * flat.itemsize, flat.ctypes.data)
        return flat


class RaggedTables:
    """Shared by the selections of a dataset's columns. Another process makes its own."""

    def __init__(self) -> None:
        # The columns are kept, so that no id is used twice.
        self._found: dict[int, tuple[Array, RaggedRows | None]] = {}

    def __reduce__(self) -> Any:
        return RaggedTables, ()

    def of(self, columns: Sequence[Any]) -> list[RaggedRows]:
        """The rows of each column, or nothing unless all are such."""
        if not all(type(c) is np.ndarray and (c.dtype, c.ndim) == (object, 1) for c in columns):
            return []
        for column in columns:
            if id(column) not in self._found:
                self._found[id(column)] = column, RaggedRows.of(column)
        found = [rows for column in columns if (rows := self._found[id(column)][1])]
        return found if len(found) == len(columns) else []
