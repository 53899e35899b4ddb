"""Frames that were decoded for one batch, and that the next few batches will want too."""

from typing import Any, TypeAlias

import jax
import numpy as np

from jaxdata.core.batches import Batch, Uneven, host_bytes, owned, spec_of
from jaxdata.core.request import Request
from jaxdata.indices import Array
from jaxdata.runtime import budget
from jaxdata.runtime.buffers import empty

# The columns of the read that made a frame, and its row in them.
Frame: TypeAlias = tuple[list[Array], int]
# A seed, an epoch and an index.
_Name: TypeAlias = tuple[int, int, int]


class RecentFrames(budget.Shelf[int, list[_Name]]):
    """Keeps the latest reads as they are, so that keeping costs no copy."""

    def __init__(self, spec: Any) -> None:
        super().__init__(budget.Kind.DATA)
        self._spec, self._frames = spec, dict[_Name, Frame]()

    def __reduce__(self) -> tuple[Any, ...]:
        return RecentFrames, (self._spec,)

    def find(self, request: Request) -> list[Frame | None]:
        self.use()
        return list(map(self._frames.get, _names(request)))

    def keep(self, request: Request, batch: Batch) -> list[Frame] | None:
        """The batch's frames, unless they could not be stacked with those of other reads."""
        columns = jax.tree.leaves(batch)
        is_uneven = any(isinstance(column, Uneven) for column in columns)
        if is_uneven or request.report.batchwise or spec_of(batch) != self._spec:
            return None
        names, frames = _names(request), [(columns, row) for row in range(len(request))]
        with budget.lock:
            self._frames.update(zip(names, frames, strict=True))
            self.put_latest(id(names), names, host_bytes(batch))
        return frames

    def pop(self, key: int) -> list[_Name] | None:
        with budget.lock:
            for name in (names := super().pop(key)) or ():
                self._frames.pop(name, None)
        return names

    def stacked(self, frames: list[Any]) -> Batch:
        """A batch of these frames, which shares no memory with them."""
        structure: Any
        leaves, structure = jax.tree.flatten(self._spec)

        def column(number: int, like: Any) -> Array:
            rows = [columns[number][row : row + 1] for columns, row in frames]
            whole = np.concatenate(rows, out=empty((len(rows), *like.shape), like.dtype))
            return owned(whole) if whole.dtype.hasobject else whole

        return structure.unflatten([column(*each) for each in enumerate(leaves)])


def _names(request: Request) -> list[_Name]:
    rows = zip(request.epochs.tolist(), request.indices.tolist(), strict=True)
    return [(request.seed, epoch, index) for epoch, index in rows]
