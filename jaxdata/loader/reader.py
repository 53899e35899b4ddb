"""Reads this host's rows of several steps at once, and pins a failure to its step."""

import time
from collections.abc import Iterator
from itertools import pairwise
from operator import itemgetter
from typing import NamedTuple

import jax
import numpy as np

from jaxdata.core import blame
from jaxdata.core.batches import Batch, Uneven, blank, column_name
from jaxdata.core.collate import scatter
from jaxdata.core.request import Request
from jaxdata.core.source import Source, is_slow_io, tree_of
from jaxdata.indices import Array, Indices
from jaxdata.loader.plan import Plan
from jaxdata.order.schedule import Schedule
from jaxdata.runtime.locks import Lock
from jaxdata.runtime.report import Report
from jaxdata.runtime.threads import ordered_map

_MOST_ROWS_SEATED = 1 << 19
# A spec may cost a read, which one thread should make for all.
_probing = Lock()


class StepRows(NamedTuple):
    """This host's rows of consecutive steps of one height."""

    step: int
    steps: int
    batch: Batch
    # For each row: whether it is neither padding nor a stand-in, and whether it is a stand-in.
    mask: Array
    substituted: Array
    report: Report

    def counts(self, schedule: Schedule) -> tuple[list[int], list[int]]:
        """For each step, its examples on all hosts, and its substituted rows on this one."""
        by_step = self.substituted.reshape(self.steps, len(self.substituted) // self.steps)
        return schedule.real_rows(self.step, self.steps), by_step.sum(axis=1).tolist()

    def split(self, most: int) -> Iterator["StepRows"]:
        """Views of these rows, in runs of at most `most` steps that are about equally long."""
        runs, height = -(-self.steps // most), len(self.mask) // self.steps
        if runs == 1:
            yield self
            return
        for first, end in pairwise(self.steps * run // runs for run in range(runs + 1)):
            rows = itemgetter(slice(first * height, end * height))
            arrays = jax.tree.map(rows, self.batch), rows(self.mask), rows(self.substituted)
            yield StepRows(self.step + first, end - first, *arrays, self.report)


class Reader:
    """Reads steps.

    Args:
        rows: For each height that a batch can have, the rows that this host needs.
        same_shapes: Whether every batch must have the shapes of the first.
    """

    def __init__(self, plan: Plan, rows: dict[int, Indices], *, same_shapes: bool) -> None:
        self.plan = plan
        self.rows = rows
        self._same_shapes = same_shapes
        self._shapes = ""
        self._batchwise = False

    def request(self, step: int, count: int) -> tuple[Request, Array]:
        return self.plan.request(step, count, self.rows[self.plan.schedule.height(step)])

    @property
    def rows_a_step(self) -> int:
        return max(map(len, self.rows.values()))

    def files_of(self, step: int) -> str:
        """Names a few of the files behind this host's rows of a step, for a log message."""
        source = self.plan.source
        would_wait = any(getattr(each, "locates_by_reading", False) for each in tree_of(source))
        if would_wait or not self.rows_a_step:
            return ""
        rows = source.locations(self.request(step, 1)[0])
        files = sorted({file for row in rows for file, _ in row if file})
        more = f" and {len(files) - 3} more" if len(files) > 3 else ""
        return f", which reads {', '.join(files[:3])}{more}" if files else ""

    @property
    def steps_ahead(self) -> int:
        """How long before a step is read the source wants to hear of it."""
        rows = min(self.plan.source.lookahead, self.plan.source.size)
        steps = -(-rows // self.rows_a_step) if self.rows_a_step else 0
        if self.plan.is_by_lane:
            return min(steps, _MOST_ROWS_SEATED // self.plan.schedule.batch_size + 1)
        return steps

    def prefetch(self, step: int, count: int) -> int:
        """Announces steps to the source. Returns how many rows it fetches one by one."""
        requests = [self.request(*steps)[0] for steps in self.plan.alike_steps(step, count)]
        for request in requests:
            self.plan.source.prefetch(request)
        return sum(request.report.scattered_rows for request in requests)

    def read(self, step: int, count: int, threads: int = 1) -> Iterator[StepRows]:
        """Reads `count` steps. An error comes only after the steps before its own."""
        for first, steps in self.plan.alike_steps(step, count):
            if (steps > 1 or threads > 1) and not self._batchwise:
                start = time.perf_counter()
                try:
                    rows = self._read(first, steps, threads)
                except Exception as error:
                    if is_slow_io(error, start):
                        raise
                else:
                    if not self._batchwise:
                        yield rows
                        continue
            for single in range(first, first + steps):
                try:
                    rows = self._read(single, 1)
                except Exception as error:
                    blame.add_note(error, single)
                    raise
                yield rows

    def _read(self, step: int, count: int, threads: int = 1) -> StepRows:
        source, report = self.plan.source, Report()
        if not self.rows_a_step:
            nothing = np.zeros(0, bool)
            with _probing:
                return StepRows(step, count, blank(source.spec, 0), nothing, nothing, report)
        with report.stage("read"):
            request, real = self.request(step, count)
            request.report = report
            batch = source.get(request) if threads == 1 else _in_parts(source, request, threads)
        self._batchwise |= report.batchwise
        self._check_shapes(batch, request)
        substituted = np.zeros(len(real), bool)
        substituted[report.substituted] = True
        return StepRows(step, count, batch, real & ~substituted, real & substituted, report)

    def _name_of(self, request: Request, row: int) -> str:
        [locations] = self.plan.source.locations(request.take(slice(row, row + 1)))
        return "".join(blame.named(blame.index_of(request, row), locations))

    def _check_shapes(self, batch: Batch, request: Request) -> None:
        for path, column in jax.tree.leaves_with_path(batch):
            if isinstance(column, Uneven):
                rows = list({np.shape(value): row for row, value in enumerate(column)}.items())
                found = " and ".join(f"{s} in {self._name_of(request, r)}" for s, r in rows[:2])
                raise ValueError(
                    f"Column {column_name(path)!r} cannot be stacked: it has shape {found}. "
                    "Pad it in a map, use jd.pack, or give from_source a collate function."
                )
        self.check_like_the_first(batch)

    def check_like_the_first(self, batch: Batch) -> None:
        if self._same_shapes:
            columns = jax.tree.leaves_with_path(batch)
            found = ", ".join(f"{column_name(p)}: {c.dtype}{c.shape[1:]}" for p, c in columns)
            self._shapes = self._shapes or found
            if found != self._shapes:
                raise ValueError(
                    f"One batch has rows of {self._shapes} and another of {found}. Hosts do not "
                    "see each other's rows, so across hosts all must be alike. Pad to a fixed size."
                )


def _in_parts(source: Source, request: Request, threads: int) -> Batch:
    """Shares one large batch out among threads."""
    places = np.array_split(np.arange(len(request)), min(threads, len(request)))
    parts = [request.take(rows, Report()) for rows in places]
    batches = list(ordered_map(source.get, parts, threads))
    for part in parts:
        request.report.add(part.report, share_of_time=1 / len(parts))
    return scatter(list(zip(places, batches, strict=True)), request)
