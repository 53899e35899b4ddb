"""The view that reads a cache."""

from collections.abc import Sequence
from typing import Any, Self

import jax
import numpy as np

from jaxdata.core.batches import Batch
from jaxdata.core.request import Request
from jaxdata.core.source import Source
from jaxdata.core.stored import Stored
from jaxdata.indices import Indices
from jaxdata.views.cache.columns import RaggedColumn
from jaxdata.views.cache.stores import JoinedStore, Store
from jaxdata.views.concat import Concat


class Cached(Stored):
    """It has its child's blocks and identity, so a cache changes neither an order nor a state."""

    def __init__(self, child: Source, numbers: Any, store: Store) -> None:
        super().__init__([child])
        # A pytree like an example, with the number of each column in the store.
        self.numbers = numbers
        self.substituted = store.substituted
        self.store = store

    def key(self) -> tuple[Any, ...]:
        return "cache-1", self.numbers

    def _each_column(self, read: Any) -> Any:
        return jax.tree.map(lambda number: read(self.store.columns[number]), self.numbers)

    def _columns(self) -> list[Any]:
        return [self.store.columns[number] for number in jax.tree.leaves(self.numbers)]

    def read_stored(self, indices: Indices) -> Batch:
        return self._each_column(lambda column: column.read(indices))

    def read_flat(self, request: Request, skips: Indices, counts: Indices) -> Batch | None:
        if not all(isinstance(c, RaggedColumn) and c.layout.rank == 1 for c in self._columns()):
            return None
        self.mark_substituted(request)
        return self._each_column(lambda column: column.read_flat(request.indices, skips, counts))

    def lengths(self) -> Indices | None:
        first, *others = (column.lengths() for column in self._columns())
        agree = all(first is not None and np.all(other == first) for other in others)
        return first if agree else None

    def select_columns(self, columns: Sequence[str]) -> Source:
        chosen = {name: numbers for name, numbers in self.numbers.items() if name in columns}
        return Cached(self.child, chosen, self.store)

    def merged(self, others: Sequence[Self]) -> Source | None:
        members = [self, *others]
        stores = [member.store for member in members]
        layouts = [[getattr(each, "layout", None) for each in store.columns] for store in stores]
        alike = all(other.numbers == self.numbers for other in others)
        if not alike or None in layouts[0] or layouts.count(layouts[0]) < len(stores):
            return None
        whole = Concat([member.child for member in members])
        return Cached(whole, self.numbers, JoinedStore(stores, whole.starts[:-1]))

    def describe(self) -> str:
        return f"{self.child.describe()}.cache"
