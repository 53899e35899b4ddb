"""Reads this host's rows of several steps at once, and pins a failure to its step."""

import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise, starmap
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxdata.core import blame
from jaxdata.core.batches import Batch, Uneven, blank, column_name, spec_of
from jaxdata.core.collate import scatter
from jaxdata.core.request import Request
from jaxdata.core.source import Source, is_slow_io, tree_of
from jaxdata.indices import Array, Indices
from jaxdata.loader.collation import Collation
from jaxdata.loader.plan import Plan
from jaxdata.order.bucket_schedule import BucketSchedule
from jaxdata.order.schedule import Schedule
from jaxdata.runtime.locks import Lock
from jaxdata.runtime.report import Report
from jaxdata.runtime.threads import ordered_map
from jaxdata.views.maps import for_examples

_MOST_ROWS_SEATED = 1 << 19
# A spec may cost a read, which one thread should make for all.
_probing = Lock()


class StepRows(NamedTuple):
    """This host's rows of alike steps. Those of a bucket need not be consecutive."""

    steps: Sequence[int]
    batch: Batch
    # For each row: whether it is neither padding nor a stand-in, and whether it is a stand-in.
    mask: Array
    substituted: Array
    report: Report

    @property
    def step(self) -> int:
        return self.steps[0]

    def counts(self, schedule: Schedule) -> tuple[list[int], list[int]]:
        """For each step, its examples on all hosts, and its substituted rows on this one."""
        count = len(self.steps)
        by_step = self.substituted.reshape(count, len(self.substituted) // count)
        return schedule.real_rows(self.step, count), by_step.sum(axis=1).tolist()

    def split(self, most: int) -> Iterator["StepRows"]:
        """Views of these rows, in runs of at most `most` steps that are about equally long."""
        runs = -(-len(self.steps) // most)
        return starmap(self.run, pairwise(len(self.steps) * n // runs for n in range(runs + 1)))

    def run(self, first: int, end: int) -> "StepRows":
        """A view of the steps at these places."""
        if end - first == len(self.steps):
            return self
        height = len(self.mask) // len(self.steps)
        rows = itemgetter(slice(first * height, end * height))
        arrays = jax.tree.map(rows, self.batch), rows(self.mask), rows(self.substituted)
        return StepRows(self.steps[first:end], *arrays, self.report)


class Reader:
    """Reads steps.

    Args:
        rows: For each height that a batch can have, the rows that this host needs.
        same_shapes: Whether every batch must have the shapes of its bucket's first.
    """

    def __init__(
        self,
        plan: Plan,
        rows: dict[int, Indices],
        *,
        same_shapes: bool,
        collation: Collation | None = None,
    ) -> None:
        self.plan = plan
        self.rows = rows
        self.collation = collation
        self._source = for_examples(plan.source) if collation else plan.source
        self._same_shapes = same_shapes
        self._shapes: dict[Any, str] = {}
        self._specs: dict[Any, Any] = {}
        self._batchwise = False

    def request(self, step: int, count: int) -> tuple[Request, Array]:
        return self.plan.request(step, count, self.rows[self.plan.schedule.height(step)])

    def row_spec(self, step: int) -> Any:
        """The shapes and dtypes of a row of a step, or of a result of the collate function."""
        plan, collation = self.plan, self.collation
        if not (collation or plan.bucketing):
            return plan.source.spec
        if (kind := self._kind(step)) not in self._specs:
            height = plan.schedule.height(step)
            rows = np.arange(collation.group_size(height) if collation else 1)
            batch = self._source.get(plan.request(step, 1, rows)[0])
            self._specs[kind] = spec_of(collation(batch, height) if collation else batch)
        return self._specs[kind]

    def _kind(self, step: int) -> tuple[int, int]:
        """What the shapes of a step's rows may depend on."""
        schedule = self.plan.schedule
        return schedule.bucket(step), schedule.height(step) if self.collation else 0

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
        schedule = self.plan.schedule
        if isinstance(schedule, BucketSchedule):
            runs = [(steps[0], len(steps)) for steps in schedule.by_bucket(step, count)]
            requests = [_together([self.request(*run)[0] for run in runs])]
        else:
            requests = [self.request(*run)[0] for run in self.plan.alike_steps(step, count)]
        for request in requests:
            self.plan.source.prefetch(request)
        return sum(request.report.scattered_rows for request in requests)

    def read(self, step: int, count: int, threads: int = 1) -> Iterator[StepRows]:
        """Reads `count` steps. An error comes only after the steps before its own."""
        for first, steps in self.plan.alike_steps(step, count):
            run = range(first, first + steps)
            if (steps > 1 or threads > 1) and (found := self._at_once([run], threads)):
                yield from found
                continue
            for single in run:
                try:
                    rows = self._read(range(single, single + 1))
                except Exception as error:
                    blame.add_note(error, single)
                    raise
                yield rows

    def read_by_bucket(self, step: int, count: int) -> list[StepRows] | None:
        """The same rows with one read for each bucket, or `None` if they need `read`."""
        schedule = self.plan.schedule
        if count == 1 or not isinstance(schedule, BucketSchedule):
            return None
        return self._at_once(schedule.by_bucket(step, count))

    def _at_once(self, runs: Iterable[Sequence[int]], threads: int = 1) -> list[StepRows] | None:
        if self._batchwise or self.collation:
            return None
        start = time.perf_counter()
        try:
            found = [self._read(steps, threads) for steps in runs]
        except Exception as error:
            if is_slow_io(error, start):
                raise
            return None
        return None if self._batchwise else found

    def _read(self, steps: Sequence[int], threads: int = 1) -> StepRows:
        source, report, step = self._source, Report(), steps[0]
        if not self.rows_a_step:
            nothing = np.zeros(0, bool)
            with _probing:
                return StepRows(steps, blank(self.row_spec(step), 0), nothing, nothing, report)
        with report.stage("read"):
            request, real = self.request(step, len(steps))
            request.report = report
            batch = source.get(request) if threads == 1 else _in_parts(source, request, threads)
        self._batchwise |= report.batchwise
        if self.collation:
            with report.stage("map"):
                batch = self.collation(batch, self.plan.schedule.height(step))
        self._check_shapes(batch, request)
        self.check_like_the_first(batch, step)
        substituted = np.zeros(len(real), bool)
        substituted[report.substituted] = True
        return StepRows(steps, batch, real & ~substituted, real & substituted, report)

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
                    "Pad it with jd.pad or jd.buckets, use jd.pack, or pass collate=."
                )

    def check_like_the_first(self, batch: Batch, step: int) -> None:
        if self._same_shapes:
            columns = jax.tree.leaves_with_path(batch)
            found = ", ".join(f"{column_name(p)}: {c.dtype}{c.shape[1:]}" for p, c in columns)
            if found != (first := self._shapes.setdefault(self._kind(step), found)):
                raise ValueError(
                    f"One batch has rows of {first} and another of {found}. Hosts do not "
                    "see each other's rows, so across hosts all must be alike. Pad to a fixed size."
                )


def _together(requests: list[Request]) -> Request:
    """The buckets' rows lie in the same blocks, which are best announced in one go."""
    indices = np.concatenate([each.indices for each in requests])
    epochs = np.concatenate([each.epochs for each in requests])
    streaming = all(each.streaming for each in requests)
    return replace(requests[0], indices=indices, epochs=epochs, streaming=streaming, salt=None)


def _in_parts(source: Source, request: Request, threads: int) -> Batch:
    """Shares one large batch out among threads."""
    places = np.array_split(np.arange(len(request)), min(threads, len(request)))
    parts = [request.take(rows, Report()) for rows in places]
    batches = list(ordered_map(source.get, parts, threads))
    for part in parts:
        request.report.add(part.report, share_of_time=1 / len(parts))
    return scatter(list(zip(places, batches, strict=True)), request)
