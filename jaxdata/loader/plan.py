"""From a step to the request for its rows."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from jaxdata.core.request import Request
from jaxdata.core.source import ENDLESS, Source
from jaxdata.hashing import digest
from jaxdata.indices import Array, Indices
from jaxdata.order.orders import Order
from jaxdata.order.schedule import Schedule
from jaxdata.order.shuffles import Resolved, make_order, resolve


@dataclass(frozen=True, eq=False)
class Plan:
    """Everything that decides which examples a step holds."""

    source: Source
    schedule: Schedule
    shuffle: Resolved
    seed: int
    _orders: dict[tuple[Source, int], Order] = field(default_factory=dict, init=False)

    def __reduce__(self) -> Any:
        return Plan, (self.source, self.schedule, self.shuffle, self.seed)

    def _order(self, source: Source, seed: int) -> Order:
        order = self._orders.get((source, seed))
        if order is None:
            resolved = resolve(self.shuffle, source, self.schedule.batch_size)
            order = self._orders.setdefault((source, seed), make_order(resolved, source, seed))
        return order

    def _arrange(self, source: Source, seed: int, epochs: Indices, positions: Indices) -> Indices:
        return self._order(source, seed).indices(epochs, positions)

    def data_identity(self, consumed: int) -> dict[str, Any]:
        """What a saved state says of the data, once `consumed` examples are handed out."""
        source = self.source
        sizes = digest(source.identity(consumed)) if source.orders_itself else self._fixed_digest
        return {"examples": None if source.size == ENDLESS else source.size, "digest": sizes}

    @cached_property
    def _fixed_digest(self) -> str:
        return digest(self.source.identity(self.source.size))

    def runs(self, step: int, count: int) -> Iterator[tuple[int, int]]:
        """Cuts `count` steps into (first step, count)s of one height."""
        end = step + count
        while step < end:
            alike = self.schedule.alike(step, end - step)
            yield step, alike
            step += alike

    def request(self, step: int, count: int, rows: Indices) -> tuple[Request, Array]:
        """The request for `rows` of `count` steps of one height, and which are not padding."""
        epochs, positions, real = self.schedule.positions(step, count, rows)
        order = self._order(self.source, self.seed)
        indices = order.indices(epochs, positions)
        slots = np.arange(len(indices))
        if self.source.orders_itself:
            return Request(indices, epochs, slots, self.seed, self._arrange), real
        return Request(indices, epochs, slots, self.seed, streaming=order.streaming), real

    def indices_at(self, step: int) -> Indices:
        return self.request(step, 1, np.arange(self.schedule.height(step)))[0].indices
