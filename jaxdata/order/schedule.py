"""Which positions of which epochs make up each step."""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Self

import numpy as np

from jaxdata.indices import Array, Indices

REMAINDERS = ("wrap", "pad", "drop", "short")


@dataclass(frozen=True)
class Schedule:
    """`batch_size` and heights count rows, of which each example fills `repeats`."""

    size: int
    batch_size: int
    remainder: str
    lanes: int = 1
    repeats: int = 1
    # After a resume with another batch size: the step at which this one took over, how many
    # examples had been handed out by then, and how many of them in the step before.
    first_step: int = 0
    first_example: int = 0
    earlier_batch_size: int = 0

    @property
    def examples(self) -> int:
        """How many a full batch has."""
        return self.batch_size // self.repeats

    @property
    def _steps_an_epoch(self) -> int:
        whole, rest = divmod(self.size, self.examples)
        return whole + (rest > 0 and self.remainder != "drop")

    @property
    def parts(self) -> dict[int, "Schedule"]:
        """The schedule of each bucket that has examples. Without buckets, all are in bucket 0."""
        return {0: self}

    def bucket(self, step: int) -> int:
        return 0

    def steps_of_each_shape(self) -> list[int]:
        """A full step, and a short one if there is any."""
        first, last = self.first_step, self.epoch_start(1) - 1
        return [first] if self.height(last) == self.height(first) else [first, last]

    @property
    def heights(self) -> set[int]:
        """The numbers of rows that a batch can have."""
        return set(map(self.height, self.steps_of_each_shape()))

    def examples_before(self, step: int) -> int:
        """How far `step` is into the epochs, laid end to end."""
        if self.remainder == "wrap":
            return self.first_example + (step - self.first_step) * self.examples
        epoch, inside = divmod(step, self._steps_an_epoch)
        return epoch * self.size + inside * self.examples

    def epoch_of(self, step: int) -> int:
        return self.examples_before(step) // self.size

    def epoch_before(self, step: int) -> int:
        """The epoch that the step before `step` starts in."""
        if step == self.first_step:
            return (self.first_example - self.earlier_batch_size) // self.size
        return self.epoch_of(step - 1)

    def after(self, other: Self, step: int) -> Self:
        """This schedule, taking over from the example that another has reached at `step`."""
        earlier = other.earlier_batch_size if step == other.first_step else other.examples
        first = other.examples_before(step)
        return replace(self, first_step=step, first_example=first, earlier_batch_size=earlier)

    def epoch_start(self, epoch: int) -> int:
        """The first step that starts in `epoch` or later."""
        if self.remainder == "wrap":
            return self.first_step - (self.first_example - epoch * self.size) // self.examples
        return epoch * self._steps_an_epoch

    def real_rows(self, step: int, count: int) -> list[int]:
        """How many rows of each of `count` steps are not padding."""
        if self.remainder == "wrap":
            return [self.batch_size] * count
        starts = map(self.examples_before, range(step, step + count))
        left = ((self.size - start % self.size) * self.repeats for start in starts)
        return [min(self.batch_size, rows) for rows in left]

    def height(self, step: int) -> int:
        """How many rows `step` has."""
        return self.real_rows(step, 1)[0] if self.remainder == "short" else self.batch_size

    def alike(self, step: int, most: int) -> int:
        """How many steps from `step` on, up to `most`, have the same shapes."""
        if self.remainder != "short" or self.size % self.examples in (0, self.size):
            return most
        short_step = self.epoch_start(self.epoch_of(step) + 1) - 1
        return min(most, max(short_step - step, 1))

    def lanes_of(self, height: int) -> Indices:
        """Each row's lane."""
        return _offsets(height, self.lanes, self.repeats) % self.lanes

    def positions(self, step: int, count: int, rows: Indices) -> tuple[Indices, Indices, Array]:
        """The epoch and position behind `rows` of `count` alike steps, and whether each is real."""
        offsets = _offsets(self.height(step), self.lanes, self.repeats)[rows]
        examples = self.examples
        if self.remainder == "wrap":
            epoch, start = divmod(self.examples_before(step), self.size)
            positions = (start + np.arange(count)[:, None] * examples + offsets).ravel()
            real = np.ones(len(positions), bool)
            if start + count * examples <= self.size:
                return np.full(len(positions), epoch), positions, real
            later = positions // self.size
            return epoch + later, positions - later * self.size, real
        epochs, inside = np.divmod(np.arange(step, step + count), self._steps_an_epoch)
        positions = (inside[:, None] * examples + offsets).ravel()
        real = positions < self.size
        # Padding copies the same row of the step before, which this host has just read.
        positions[~real] = (positions[~real] - examples) % self.size
        return np.repeat(epochs, len(rows)), positions, real


@lru_cache(64)
def _offsets(height: int, lanes: int, repeats: int) -> Indices:
    """Each row's position within its batch. The rows of a lane stand together."""
    return np.argsort(np.arange(height // repeats) % lanes, kind="stable").repeat(repeats)
