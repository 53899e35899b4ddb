"""From a step to the request for its rows."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from jaxdata.core.request import Request
from jaxdata.core.source import Source
from jaxdata.errors import whole_number
from jaxdata.indices import Array, Indices
from jaxdata.loader.identity import Identity
from jaxdata.order.bucket_order import BucketOrder
from jaxdata.order.bucket_schedule import BucketSchedule
from jaxdata.order.decision import Decision, OrderTree, decide
from jaxdata.order.schedule import Schedule
from jaxdata.order.shuffles import Choices
from jaxdata.runtime.lazy import cached_property
from jaxdata.views.buckets.source import Bucketing, bucketing_of

# A mix's lanes move by a few rows from batch to batch, so a host shares those at its borders.
_LEAST_SEATS = 16
# Lanes are dealt to the rows of each bucket, so their number need divide no batch size.
_LANES_OF_BUCKETS = 256


def scheduled(
    source: Source, choices: Choices, batch_size: Any, remainder: str, repeats: int
) -> tuple[Decision, Schedule]:
    """The order and the schedule that a loader's settings stand for."""
    repeats = whole_number("repeats", repeats, 1)
    if not (bucketing := bucketing_of(source)):
        if np.ndim(batch_size):
            raise TypeError(f"batch_size={batch_size} is a list, which only jd.buckets can take.")
        batch_size = _checked_size(batch_size, repeats)
        order = decide(choices, source, batch_size // repeats)
        lanes = order.get("parallelism", 1)
        return order, Schedule(source.size, batch_size, remainder, lanes, repeats)
    counts = bucketing.counts
    sizes = list(batch_size) if np.ndim(batch_size) else [batch_size] * len(counts)
    if len(sizes) != len(counts):
        raise ValueError(
            f"batch_size has {len(sizes)} sizes for {len(counts)} buckets. Give one for each, or "
            "one number for all."
        )
    parts = tuple(
        Schedule(count, _checked_size(size, repeats), remainder, repeats=repeats)
        for count, size in zip(counts, sizes, strict=True)
    )
    largest = max(part.batch_size for part in parts)
    schedule = BucketSchedule(source.size, largest, remainder, repeats=repeats, buckets=parts)
    return decide(choices, source, _LANES_OF_BUCKETS), schedule


def _checked_size(batch_size: Any, repeats: int) -> int:
    if (rows := whole_number("batch_size", batch_size, 1)) < repeats:
        raise ValueError(
            f"batch_size={rows} has no room for repeats={repeats}, since it counts rows. "
            f"For {rows} examples in a batch, use {rows * repeats}."
        )
    return rows


@dataclass(frozen=True, eq=False)
class Plan:
    """Everything that decides which examples a step holds."""

    source: Source
    schedule: Schedule
    shuffle: Decision
    seed: int

    def __reduce__(self) -> Any:
        return Plan, (self.source, self.schedule, self.shuffle, self.seed)

    @cached_property
    def _orders(self) -> OrderTree:
        return OrderTree(self.shuffle, self.source, self.seed)

    @cached_property
    def bucketing(self) -> Bucketing | None:
        return bucketing_of(self.source)

    @cached_property
    def _bucket_order(self) -> BucketOrder | None:
        if not isinstance(self.schedule, BucketSchedule):
            return None
        assert self.bucketing
        return BucketOrder(self._orders, self.schedule.buckets, self.bucketing.buckets_at)

    @cached_property
    def identity(self) -> Identity:
        return Identity(self.source)

    @cached_property
    def buckets_described(self) -> dict[str, Any] | None:
        """What a saved state, or another host, must find of the buckets."""
        if not (self.bucketing and isinstance(self.schedule, BucketSchedule)):
            return None
        sizes = [part.batch_size for part in self.schedule.buckets]
        return {"batch_size": sizes, "digest": self.bucketing.digest}

    def alike_steps(self, step: int, count: int) -> Iterator[tuple[int, int]]:
        """Cuts `count` steps into (first step, count)s of one shape."""
        end = step + count
        while step < end:
            alike = self.schedule.alike(step, end - step)
            yield step, alike
            step += alike

    def request(self, step: int, count: int, rows: Indices) -> tuple[Request, Array]:
        """The request for `rows` of `count` alike steps, and which are not padding."""
        orders, height = self._orders, self.schedule.height(step)
        if self.is_by_lane:
            everyones = self.schedule.positions(step, count, np.arange(height))
            seated = orders.seats(*everyones[:2]).reshape(count, height).argsort(kind="stable")
            own = (seated[:, rows] + np.arange(count)[:, None] * height).ravel()
            epochs, positions, real = (each[own] for each in everyones)
        else:
            epochs, positions, real = self.schedule.positions(step, count, rows)
        if self._bucket_order:
            indices = self._bucket_order.indices(self.schedule.bucket(step), epochs, positions)
        else:
            indices = orders.indices(epochs, positions)
        request = Request(indices, epochs, self.seed, from_loader=True)
        if self.schedule.repeats > 1:
            request.has_copies = True
            request.salt = partial(np.tile, rows % self.schedule.repeats, count)
        request.streams = -(-orders.streams * len(rows) // height)
        request.streaming = orders.streaming and self._has_whole_blocks(len(rows), height)
        request.ordering = orders if self.source.mixture else None
        return request, real

    @property
    def is_by_lane(self) -> bool:
        """Whether it is a mix whose batches are sorted by lane, which takes all hosts' rows."""
        return "by_lane" in self.shuffle

    def _has_whole_blocks(self, rows: int, height: int) -> bool:
        """Whether a host with these many rows of a batch uses most of each block that it reads."""
        if self.is_by_lane:
            lanes = self._orders.streams * rows // height
            return rows == height or min(rows, lanes) >= _LEAST_SEATS
        if self.source.mixture:
            return rows == height
        return rows * int(self.shuffle.get("parallelism", height)) >= height

    def whole_request(self, step: int) -> Request:
        """The request for all hosts' rows of a step."""
        return self.request(step, 1, np.arange(self.schedule.height(step)))[0]

    def indices_at(self, step: int) -> Indices:
        request = self.whole_request(step)
        if request.ordering is None:
            return request.indices
        if self.shuffle["kind"] == "sequential":
            positions = request.epochs * self.source.size + request.indices
            if positions.max() < self.source.size:
                return request.indices
        indices: Indices = self.source.mixture.plain_indices(request)
        if indices.min() < 0:
            raise ValueError(
                f"Step {step} has rows for which the mix has no index: a loader goes through all "
                "of each dataset, and the mix by itself only through its first rows. Use "
                "loader.locate(step) for their records, or loader.batch_at(step) for their values."
            )
        return indices
