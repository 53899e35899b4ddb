"""Each bucket takes its examples as the whole dataset's order comes to them.

All buckets then go through the files together, so a block is fetched once for all of them.
"""

from bisect import bisect_right
from collections.abc import Callable
from functools import lru_cache
from operator import itemgetter

import numpy as np

from jaxdata.indices import Array, Indices, group_rows, stable_order, starts_of
from jaxdata.order.decision import OrderTree
from jaxdata.order.schedule import Schedule
from jaxdata.runtime.lazy import cached_property
from jaxdata.runtime.locks import Lock

_STRETCH = 1 << 16
_EPOCHS_KEPT = 4
# Saved states depend on it. The longer a window, the fewer lanes two hosts share in it.
_BUFFERS_A_WINDOW = 2


class _Stretch:
    """Consecutive positions of an epoch, from `first` on. It is sorted only if it is read."""

    def __init__(self, first: int, indices: Indices, buckets: Array, bucket_count: int) -> None:
        self._first, self._indices, self._buckets = first, indices, buckets
        self.counts = np.bincount(buckets, minlength=bucket_count)
        self._starts = starts_of(self.counts)

    @cached_property
    def _order(self) -> Indices:
        return self._buckets.argsort(kind="stable")

    def members(self, bucket: int) -> Indices:
        """A line of a bucket's positions, and a line of their indices."""
        own = self._order[self._starts[bucket] : self._starts[bucket + 1]]
        return np.stack([own + self._first, self._indices[own]])


class BucketOrder:
    """Maps the positions within a bucket to the dataset's indices.

    Args:
        buckets: Each bucket's own schedule.
        buckets_at: Gives the bucket of each of some indices.
    """

    def __init__(
        self,
        orders: OrderTree,
        buckets: tuple[Schedule, ...],
        buckets_at: Callable[[Indices], Array],
    ) -> None:
        self._orders, self._buckets, self._buckets_at = orders, buckets, buckets_at
        self._size, self._stretch_length = orders.source.size, _STRETCH
        self._lanes = orders.decision.get("parallelism", 1)
        self._span = _BUFFERS_A_WINDOW * orders.decision.get("buffer_size", _STRETCH // 2)
        self._lock = Lock()
        # For an epoch: how many of each bucket come before each stretch, as far as that is known.
        self._counts: Callable[[int], list[Indices]] = lru_cache(_EPOCHS_KEPT)(
            lambda epoch: [np.zeros(len(buckets), np.int64)]
        )
        self._stretch = lru_cache(2 * len(buckets) + 4)(self._new_stretch)
        self._window = lru_cache(_EPOCHS_KEPT * len(buckets))(self._seated_window)

    def indices(self, bucket: int, epochs: Indices, positions: Indices) -> Indices:
        part, indices = self._buckets[bucket], np.empty_like(positions)
        batches = -(-self._span * part.size // (self._size * part.examples))
        length = batches * part.examples
        windows, within = np.divmod(positions, length)
        first, an_epoch = int(epochs.min()), -(-part.size // length)
        for key, rows in group_rows((epochs - first) * an_epoch + windows):
            later, window = divmod(key, an_epoch)
            start, stop = window * length, min((window + 1) * length, part.size)
            with self._lock:  # Threads wait rather than sort one twice.
                members = self._window(first + later, bucket, start, stop)
            indices[rows] = members[within[rows]]
        return indices

    def _seated_window(self, epoch: int, bucket: int, start: int, stop: int) -> Indices:
        """Each lane keeps to about the same rows of the batches, and so to one host."""
        members = self._members(epoch, bucket, start, stop)
        indices: Indices = members[1]
        if self._lanes == 1:
            return indices.copy()
        part = self._buckets[bucket]
        earlier = epoch * part.size % part.examples if part.remainder == "wrap" else 0
        rows = np.arange(earlier + start, earlier + stop) % part.examples
        seated = np.empty_like(indices)
        seated[stable_order(rows)] = indices[stable_order(members[0] % self._lanes)]
        return seated

    def _members(self, epoch: int, bucket: int, start: int, stop: int) -> Indices:
        """The positions and indices of a bucket's examples, from its `start`th to its `stop`th."""
        counts, found = self._counts(epoch), []
        number = bisect_right(counts, start, key=itemgetter(bucket)) - 1
        while (before := counts[number][bucket]) < stop:
            if number + 1 == len(counts):
                counts.append(counts[-1] + self._stretch(epoch, number).counts)
            if counts[number + 1][bucket] > max(before, start):
                own = self._stretch(epoch, number).members(bucket)
                found.append(own[:, max(start - before, 0) : stop - before])
            number += 1
        return np.concatenate(found, axis=1)

    def _new_stretch(self, epoch: int, number: int) -> _Stretch:
        first = number * self._stretch_length
        positions = np.arange(first, min(first + self._stretch_length, self._size))
        indices = self._orders.order.in_epoch(epoch, positions)
        return _Stretch(first, indices, self._buckets_at(indices), len(self._buckets))
