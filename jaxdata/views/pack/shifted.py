"""Examples as inputs and next-token targets, whose lengths are known if the examples' are."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxdata.core.batches import Batch, objects
from jaxdata.core.request import Request
from jaxdata.core.source import Source
from jaxdata.core.view import View
from jaxdata.indices import Array, Indices
from jaxdata.views.lengths import as_dict, sequence_lengths


class Shifted(View):
    """Turns "tokens" into "inputs" and "targets". Other sequences stay beside the targets."""

    derives_lengths = True

    def key(self) -> tuple[Any, ...]:
        return ("shifted-1",)

    def lengths(self, indices: Indices) -> Indices | None:
        known = self.child.lengths(indices)
        return None if known is None else np.maximum(known - 1, 0)

    def select_columns(self, columns: Sequence[str]) -> Source:
        if not isinstance(self.child.spec, dict):
            return self
        chosen = jax.tree.leaves([self.spec[name] for name in columns])
        if all(leaf.dtype != object for leaf in chosen):
            return self.child.select_columns(columns)
        others = [name for name in columns if name not in ("inputs", "targets")]
        return self.with_children([self.child.select_columns(["tokens", *others])])

    def combine(self, batches: list[Batch], request: Request) -> Batch:
        batch = as_dict(batches[0])
        sequences = jax.tree.map(lambda column: None if _is_scalar(column) else column, batch)
        sequence_lengths(self.child, request, sequences if jax.tree.leaves(sequences) else batch)
        return _shifted(
            batch,
            lambda rows: objects(np.array(row[:-1]) for row in rows),
            lambda rows: rows if _is_scalar(rows) else objects(np.array(row[1:]) for row in rows),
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


def _is_scalar(column: Array) -> bool:
    return column.ndim == 1 and column.dtype != object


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
