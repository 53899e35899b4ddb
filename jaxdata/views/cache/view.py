"""The sources that read a cache: in place of the dataset that it was made from, or alone."""

from collections.abc import Sequence
from typing import Any, Self

import jax
import numpy as np

from jaxdata.core.batches import Batch
from jaxdata.core.blame import Location
from jaxdata.core.blocks import Blocks
from jaxdata.core.request import Request
from jaxdata.core.source import Source
from jaxdata.core.stored import Stored
from jaxdata.indices import Indices, place_of
from jaxdata.runtime.lazy import cached_property
from jaxdata.views.cache.columns import CachedColumn, RaggedColumn
from jaxdata.views.cache.parts import PartStore
from jaxdata.views.cache.stores import JoinedStore, Store
from jaxdata.views.concat import Concat

# Larger caches have longer blocks.
_MOST_BLOCKS_BYTES = 64 << 30


class _FromStore(Source):
    """`numbers` is a pytree like an example, with the number of each column in the store."""

    def _use(self, numbers: Any, store: Store) -> None:
        self.numbers, self.store = numbers, store
        self.lookahead, self.anchor = store.lookahead, store.anchor
        self.substituted = store.substituted

    def _each_column(self, read: Any) -> Any:
        return jax.tree.map(lambda number: read(self.store.columns[number]), self.numbers)

    def _columns(self) -> list[CachedColumn]:
        return [self.store.columns[number] for number in jax.tree.leaves(self.numbers)]

    def read(self, request: Request) -> Batch:
        request.mark_among(self.substituted)
        return self._each_column(lambda column: column.read(request))

    def read_flat(self, request: Request, skips: Indices, counts: Indices) -> Batch | None:
        if not all(column.has_sequences for column in self._columns()):
            return None
        request.mark_among(self.substituted)
        return self._each_column(lambda column: column.read_flat(request, skips, counts))

    def prefetch(self, request: Request) -> None:
        for column in self._columns() if self.lookahead else ():
            column.prefetch(request)

    def lengths(self, indices: Indices) -> Indices | None:
        first, *others = (column.lengths(indices) for column in self._columns())
        agree = all(first is not None and np.all(other == first) for other in others)
        return first if agree else None

    def select_columns(self, columns: Sequence[str]) -> Source:
        twin = self.copied()
        twin.numbers = {name: numbers for name, numbers in self.numbers.items() if name in columns}
        return twin


class Cached(_FromStore, Stored):
    """It has its child's blocks and identity, so a cache changes neither an order nor a state."""

    def __init__(self, child: Source, numbers: Any, store: Store) -> None:
        super().__init__([child])
        self._use(numbers, store)

    def key(self) -> tuple[Any, ...]:
        return "cache-1", self.numbers

    def merged(self, others: Sequence[Self]) -> Source | None:
        members = [self, *others]
        stores = [member.store for member in members]
        layouts = [
            [each.layout if isinstance(each, RaggedColumn) else None for each in store.columns]
            for store in stores
        ]
        alike = all(other.numbers == self.numbers for other in others)
        if not alike or None in layouts[0] or layouts.count(layouts[0]) < len(stores):
            return None
        whole = Concat([member.child for member in members])
        return Cached(whole, self.numbers, JoinedStore(stores, whole.starts[:-1]))

    def describe(self) -> str:
        return f"{self.child.describe()}.cache"


class Loaded(_FromStore):
    store: PartStore

    def __init__(self, store: PartStore) -> None:
        self._use(store.catalog.numbers, store)
        self.size = int(store.starts[-1])
        self.classes = None if store.catalog.classes is None else tuple(store.catalog.classes)

    def key(self) -> tuple[Any, ...]:
        return "loaded-1", self.numbers, self.content_sample()

    @cached_property
    def blocks(self) -> Blocks:
        sizes = self.store.catalog.sizes
        scale = int(sizes.sum()) // _MOST_BLOCKS_BYTES + 1
        blocks = Blocks.of_files(self.store.catalog.rows, sizes // scale)
        return Blocks(blocks.starts, blocks.file_starts, int(sizes.sum()))

    def locate(self, index: int) -> Location:
        number, record = place_of(self.store.starts, index)
        return Location(self.store.files[number].path, record)

    def row_key(self) -> Any:
        return self.store.starts

    def content_sample(self) -> str:
        return str(self.store.identity()[0])

    def describe(self) -> str:
        return f"cache of {len(self.store.files):,} parts"
