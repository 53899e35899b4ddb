"""Which worker reads which of a host's rows, so that no two fetch the same bytes."""

from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np

from jaxdata.core.request import Request
from jaxdata.indices import Array, Indices, runs_at
from jaxdata.loader.reader import Reader
from jaxdata.runtime.limits import usable_memory

_TASK_ROWS, _TASK_BYTES = 128, 8 << 20
_LEAST_BLOCKS_A_SHARE = 4
# In order, only the blocks at the ends of a turn are shared.
_BLOCKS_A_TURN, _MOST_TASKS_A_TURN = 16, 64


@dataclass(frozen=True)
class Division:
    """Each step is cut into `shares`. That many workers form a group, and the groups take turns.

    Attributes:
        count: The steps in a task.
        turn: The steps in a turn, which is a whole number of tasks.
        room: How many steps may wait in memory, where more than a few would be of use.
        borders: Each share's first index, if shares go by blocks and not by rows of the batch.
    """

    shares: int
    groups: int
    count: int
    turn: int
    room: int
    borders: Indices | None

    @classmethod
    def of(cls, reader: Reader, workers: int, row_bytes: int, count: int | None) -> Self:
        """`count` fixes the steps in a task."""
        plan, rows, borders = reader.plan, reader.rows_a_step, None
        # A small dataset too has a task for each worker.
        rows_a_worker = plan.source.size * rows // (plan.schedule.batch_size * workers)
        task_rows = max(min(_TASK_BYTES // max(row_bytes, 1), _TASK_ROWS, rows_a_worker), 1)
        room = usable_memory() // 8 // max(row_bytes * rows, 1)
        is_fetched = plan.source.lookahead and not plan.source.mixture
        starts = plan.source.pieces.blocks.starts if is_fetched else np.zeros(1, np.int64)
        lanes = max(len(np.unique(_lanes(reader, height))) for height in reader.rows)
        if plan.is_by_lane or plan.shuffle.get("parallelism", 1) > 1:
            shares = workers // -(-workers // lanes)
        elif plan.shuffle["kind"] == "global" and len(starts) > _LEAST_BLOCKS_A_SHARE * workers:
            even = np.arange(shares := workers) * plan.source.size // workers
            borders = starts[runs_at(starts, even)]
        else:
            ideal = max(rows * (count or 1) // task_rows, 1)
            divisors = [each for each in range(1, min(workers, lanes) + 1) if not workers % each]
            shares = min(divisors, key=lambda each: max(each / ideal, ideal / each))
        count = count or -(-task_rows * shares // rows)
        groups, tasks = workers // shares, 1
        if is_fetched and plan.shuffle["kind"] == "sequential":
            turn_rows = _BLOCKS_A_TURN * plan.source.size // (len(starts) - 1)
            most = min(room // (groups * count), _MOST_TASKS_A_TURN)
            tasks = max(min(-(-turn_rows // (count * rows)), most), 1)
        return cls(shares, groups, count, count * tasks, room, borders)

    def seat(self, steps_done: int, share: int) -> int:
        return steps_done // self.turn % self.groups * self.shares + share

    def request(
        self, reader: Reader, step: int, count: int, share: int
    ) -> tuple[Request, Indices, Array] | None:
        """For a share of alike steps: its request, its places among the host's, and its mask."""
        height = reader.plan.schedule.height(step)
        rows = reader.rows[height]
        if self.borders is None:
            lanes, ranks = np.unique(_lanes(reader, height), return_inverse=True)
            own = np.flatnonzero(ranks * self.shares // max(len(lanes), 1) == share)
            if not len(own):
                return None
            request, real = reader.plan.request(step, count, rows[own])
            places = (np.arange(count)[:, None] * len(rows) + own).ravel()
        else:
            whole, real = reader.request(step, count)
            places = np.flatnonzero(runs_at(self.borders, whole.indices) == share)
            request, real = whole.take(places), real[places]
            # As a request of its own, it reports stand-ins by their places in the share.
            request.outer = None
            request.salt = whole.salt and partial(np.take, whole.salt(), places)
        if reader.plan.shuffle["kind"] != "sequential":
            request.streaming &= self.groups == 1
        return (request, places, real) if len(places) else None


def _lanes(reader: Reader, height: int) -> Indices:
    """The lane of each of the host's rows. Where the schedule has none, each row is its own."""
    schedule, rows = reader.plan.schedule, reader.rows[height]
    return schedule.lanes_of(height)[rows] if schedule.lanes > 1 else rows
