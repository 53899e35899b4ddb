"""Reads this host's rows of several steps at once, and pins a failure to its step and example."""

import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxdata.core.batches import Batch, Uneven, blank, column_name
from jaxdata.core.collate import scatter
from jaxdata.core.request import Request
from jaxdata.errors import DataError
from jaxdata.indices import Array, Indices
from jaxdata.loader.plan import Plan
from jaxdata.order.schedule import Schedule
from jaxdata.runtime.report import Report

# A failing network is slow to fail, and is not worth asking again row by row.
_SECONDS_TO_RETRY_IO = 2.0
# A spec may cost a read, which one thread should make for all.
_probing = threading.Lock()


class Run(NamedTuple):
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

    def single_steps(self) -> Iterator["Run"]:
        arrays = (self.batch, self.mask, self.substituted)
        for number, rows in enumerate(np.split(np.arange(len(self.mask)), self.steps)):
            parts = jax.tree.map(itemgetter(rows), arrays)
            yield Run(self.step + number, 1, parts[0], parts[1], parts[2], self.report)


class Reader:
    """Reads steps.

    Args:
        rows: For each height that a batch can have, the rows that this host needs.
        same_shapes: Whether every batch must have the shapes of the first.
    """

    def __init__(self, plan: Plan, rows: dict[int, Indices], *, same_shapes: bool) -> None:
        self.plan = plan
        self._rows = rows
        self._same_shapes = same_shapes
        self._shapes = ""
        self._batchwise = False

    def request(self, step: int, count: int) -> tuple[Request, Array]:
        return self.plan.request(step, count, self._rows[self.plan.schedule.height(step)])

    @property
    def rows_a_step(self) -> int:
        return max(map(len, self._rows.values()))

    def files_of(self, step: int) -> str:
        """Names a few of the files behind this host's rows of a step, for a log message."""
        indices = self.request(step, 1)[0].indices.tolist() if self.rows_a_step else []
        files = {file for index in indices if (file := self.plan.source.locate(index).file)}
        more = f" and {len(files) - 3} more" if len(files) > 3 else ""
        return f", which reads {', '.join(sorted(files)[:3])}{more}" if files else ""

    def runs(self, step: int, count: int, threads: int = 1) -> Iterator[Run]:
        """Reads `count` steps. An error comes only after the steps before its own."""
        for first, steps in self.plan.runs(step, count):
            if (steps > 1 or threads > 1) and not self._batchwise:
                start = time.perf_counter()
                try:
                    run = self._read(first, steps, threads)
                except Exception as error:
                    if _is_slow_io(error, start):
                        raise
                else:
                    if not self._batchwise:
                        yield run
                        continue
            for single in range(first, first + steps):
                yield self._read_alone(single)

    def _read(self, step: int, count: int, threads: int = 1) -> Run:
        if not self.rows_a_step:
            nothing = np.zeros(0, bool)
            with _probing:
                batch = blank(self.plan.source.spec, 0)
            return Run(step, count, batch, nothing, nothing, Report())
        report = Report()
        with report.stage("read"):
            request, real = self.request(step, count)
            request = replace(request, report=report)
            read = self.plan.source.read
            batch = read(request) if threads == 1 else _read_in_parts(read, request, threads)
        self._batchwise |= report.batchwise
        self._check_shapes(batch, request)
        substituted = np.zeros(len(real), bool)
        substituted[report.substituted] = True
        return Run(step, count, batch, real & ~substituted, real & substituted, report)

    def _read_alone(self, step: int) -> Run:
        start = time.perf_counter()
        try:
            return self._read(step, 1)
        except Exception as error:
            failure = error
        place = f"step {step}"
        named = isinstance(failure, DataError) and failure.record is None and failure.file
        if self.rows_a_step and not named and not _is_slow_io(failure, start):
            request = self.request(step, 1)[0]
            culprit = self._first_failure(request)
            # A function that needs a whole batch fails on one row for a reason of its own.
            if culprit and type(culprit[1]) is type(failure):
                index, failure = culprit
                place = f"example {index} for {place}"
                file, record = self.plan.source.locate(index)
                place += f" ({file}, record {record})" if file else ""
        failure.add_note(f"jaxdata was reading {place}.")
        raise failure

    def _first_failure(self, request: Request) -> tuple[int, Exception] | None:
        """The first index that fails when read alone, given that `request` as a whole does."""
        for rows in np.array_split(np.arange(len(request)), min(len(request), 2)):
            part = replace(request.take(rows), report=Report())
            try:
                self.plan.source.read(part)
            except Exception as error:
                failure = error
            else:
                continue
            return (int(part.indices[0]), failure) if len(rows) == 1 else self._first_failure(part)
        return None

    def _check_shapes(self, batch: Batch, request: Request) -> None:
        columns = jax.tree.leaves_with_path(batch)
        for path, column in columns:
            if isinstance(column, Uneven):
                shapes = dict(zip(map(np.shape, column), request.indices.tolist(), strict=True))
                found = " and ".join(f"{s} in example {i}" for s, i in list(shapes.items())[:2])
                raise ValueError(
                    f"Column {column_name(path)!r} cannot be stacked: it has shape {found}. "
                    "Pad it in a map, use jd.pack, or give from_source a collate function."
                )
        if self._same_shapes:
            found = ", ".join(f"{column_name(p)}: {c.dtype}{c.shape[1:]}" for p, c in columns)
            self._shapes = self._shapes or found
            if found != self._shapes:
                raise ValueError(
                    f"One batch has rows of {self._shapes} and another of {found}. Hosts do not "
                    "see each other's rows, so across hosts all must be alike. Pad to a fixed size."
                )


def _is_slow_io(error: Exception, start: float) -> bool:
    return isinstance(error, OSError) and time.perf_counter() - start > _SECONDS_TO_RETRY_IO


def _read_in_parts(read: Any, request: Request, threads: int) -> Batch:
    """Shares one large batch out among threads."""
    places = np.array_split(np.arange(len(request)), min(threads, len(request)))
    parts = [replace(request.take(rows), report=Report()) for rows in places]
    with ThreadPoolExecutor(threads, "jaxdata-part") as pool:
        batches = list(pool.map(read, parts))
    for part in parts:
        request.report.add(part.report, share_of_time=1 / len(parts))
    return scatter(list(zip(places, batches, strict=True)), request)
