"""Examples as inputs and next-token targets, whose lengths are known if the examples' are."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxdata.core.batches import Batch, objects
from jaxdata.core.request import Request
from jaxdata.core.view import View
from jaxdata.indices import Array, Indices
from jaxdata.views.lengths import as_dict
from jaxdata.views.pack.sequences import sequence_lengths


class Shifted(View):
    """Turns "tokens" into "inputs" and "targets". Other columns stay beside the targets."""

    derives_lengths = True

    def key(self) -> tuple[Any, ...]:
        return ("shifted-1",)

    def lengths(self, indices: Indices) -> Indices | None:
        known = self.child.lengths(indices)
        return None if known is None else np.maximum(known - 1, 0)

    def combine(self, batches: list[Batch], request: Request) -> Batch:
        sequence_lengths(self.child, request, batch := as_dict(batches[0]))
        return _shifted(
            batch,
            lambda rows: objects(np.array(row[:-1]) for row in rows),
            lambda rows: objects(np.array(row[1:]) for row in rows),
        )

    def read_flat(self, request: Request, skips: Indices, counts: Indices) -> Batch | None:
        if (flats := self.child.read_flat(request, skips, counts + 1)) is None:
            return None
        ends = np.cumsum(counts + 1)
        return _shifted(
            as_dict(flats),
            lambda flat: np.delete(flat, ends - 1, 0),
            lambda flat: np.delete(flat, ends - counts - 1, 0),
        )


def _shifted(
    batch: dict[str, Any], but_last: Callable[[Array], Array], but_first: Callable[[Array], Array]
) -> Batch:
    if "tokens" not in batch or batch.keys() & {"inputs", "targets"}:
        raise ValueError(
            'shift=True makes "inputs" and "targets" of the column "tokens", but the columns are '
            f"{list(batch)}. Rename or select them in a map."
        )
    shifted = jax.tree.map(but_first, batch)
    return {"inputs": but_last(batch["tokens"]), "targets": shifted.pop("tokens"), **shifted}
