"""Which bucket each step comes from."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import numpy as np

from jaxdata.indices import Array, Indices, group_rows, ranges
from jaxdata.order.schedule import Schedule
from jaxdata.runtime.lazy import cached_property

_EPOCHS_KEPT = 4


class _Epoch(NamedTuple):
    """For each step of an epoch: its bucket, and its number in that bucket's own schedule."""

    number: int
    steps: range
    buckets: Array
    own_steps: Indices


@dataclass(frozen=True)
class BucketSchedule(Schedule):
    """Each bucket has a schedule of its own, whose steps are spread evenly through each epoch.

    A position counts within the step's bucket. `batch_size` is the largest of the buckets'.
    """

    buckets: tuple[Schedule, ...] = ()

    def __reduce__(self) -> Any:
        return BucketSchedule, tuple(getattr(self, field.name) for field in fields(self))

    @property
    def parts(self) -> dict[int, Schedule]:
        return {number: part for number, part in enumerate(self.buckets) if part.size}

    @property
    def heights(self) -> set[int]:
        return set[int]().union(*(part.heights for part in self.parts.values()))

    def epoch_start(self, epoch: int) -> int:
        return sum(part.epoch_start(epoch) for part in self.buckets if part.size)

    def epoch_of(self, step: int) -> int:
        return self._epoch_at(step).number

    def epoch_before(self, step: int) -> int:
        return self.epoch_of(max(step - 1, 0))

    def examples_before(self, step: int) -> int:
        """Counts whole epochs only, since each bucket has a position of its own."""
        return self.epoch_of(step) * self.size

    def bucket(self, step: int) -> int:
        return self._own(step)[0]

    def real_rows(self, step: int, count: int) -> list[int]:
        bucket, own = self._own(step)
        return self.buckets[bucket].real_rows(own, count)

    def height(self, step: int) -> int:
        bucket, own = self._own(step)
        return self.buckets[bucket].height(own)

    def alike(self, step: int, most: int) -> int:
        bucket, own = self._own(step)
        most = self.buckets[bucket].alike(own, most)
        return next((n for n in range(1, most) if self.bucket(step + n) != bucket), most)

    def positions(self, step: int, count: int, rows: Indices) -> tuple[Indices, Indices, Array]:
        """The steps are `step` and the next ones of its bucket."""
        bucket, own = self._own(step)
        return self.buckets[bucket].positions(own, count, rows)

    def by_bucket(self, step: int, count: int) -> Iterator[list[int]]:
        """Sorts `count` steps into lists of one bucket and one height, which are read at once."""
        found, first, end = [], step, step + count
        while first < end:
            epoch = self._epoch_at(first)
            found.append(epoch.buckets[first - epoch.steps.start : end - epoch.steps.start])
            first = epoch.steps.stop
        for bucket, places in group_rows(np.concatenate(found)):
            steps = (places + step).tolist()
            while steps:
                alike = self.buckets[bucket].alike(self._own(steps[0])[1], len(steps))
                yield steps[:alike]
                steps = steps[alike:]

    def steps_of_each_shape(self) -> list[int]:
        return [
            self._step_of(bucket, own)
            for bucket, part in self.parts.items()
            for own in part.steps_of_each_shape()
        ]

    def _step_of(self, bucket: int, own: int) -> int:
        """For a step of the first epoch."""
        epoch = self._epoch_at(0)
        return epoch.steps[np.argmax((epoch.buckets == bucket) & (epoch.own_steps == own))]

    def _own(self, step: int) -> tuple[int, int]:
        epoch = self._epoch_at(step)
        place = step - epoch.steps.start
        return epoch.buckets.item(place), epoch.own_steps.item(place)

    @cached_property
    def _recent(self) -> list[_Epoch]:
        return []

    def _epoch_at(self, step: int) -> _Epoch:
        for epoch in (recent := self._recent[:]):
            if step in epoch.steps:
                return epoch
        # An epoch has at least half the steps that the largest batch size would give it.
        beyond = (step + 1) * self.batch_size * 2 // self.size + 2
        epoch = self._spread(bisect_right(range(beyond), step, key=self.epoch_start) - 1)
        self._recent[:] = [epoch, *recent[: _EPOCHS_KEPT - 1]]
        return epoch

    def _spread(self, epoch: int) -> _Epoch:
        firsts, ends = (
            np.array([part.epoch_start(each) if part.size else 0 for part in self.buckets])
            for each in (epoch, epoch + 1)
        )
        counts = ends - firsts
        # Each step lies in the middle of its share of the epoch.
        order = ((ranges(0 * counts, counts) + 0.5) / counts.repeat(counts)).argsort(kind="stable")
        buckets = np.arange(len(counts), dtype=np.min_scalar_type(len(counts))).repeat(counts)
        steps = range(firsts.sum(), ends.sum())
        return _Epoch(epoch, steps, buckets[order], ranges(firsts, counts)[order])
