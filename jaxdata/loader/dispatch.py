"""Reads a host's steps through workers."""

from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxdata.core.batches import Batch, Uneven, owned
from jaxdata.core.collate import scatter
from jaxdata.core.request import Request
from jaxdata.core.source import ENDLESS
from jaxdata.indices import Array, Indices
from jaxdata.loader.division import Division
from jaxdata.loader.lookahead import Lookahead
from jaxdata.loader.reader import Reader, StepRows
from jaxdata.runtime.locks import Lock
from jaxdata.runtime.report import Report
from jaxdata.workers.base import Failure, Workers
from jaxdata.workers.team import Team

_TASKS_AHEAD = 3


class _Share(NamedTuple):
    """A worker's rows of alike steps."""

    places: Indices
    batch: Batch
    real: Array
    report: Report


class _Job:
    """What each worker holds."""

    def __init__(self, reader: Reader, division: Division, first: int) -> None:
        self._reader, self._division, self._first = reader, division, first
        self._lookaheads: dict[int, Lookahead] = {}

    def __call__(self, step: int, share: int | None, loop_end: int) -> Any:
        """A `_Share` for each run of alike steps, or else whole steps up to one that fails."""
        reader, division = self._reader, self._division
        if share is not None:
            seat = division.seat(step - self._first, share)
            if seat not in self._lookaheads:
                announce = _Announcer(reader, division, self._first, seat)
                self._lookaheads[seat] = Lookahead(announce, step, ENDLESS)
            self._lookaheads[seat].loop_end = loop_end
            self._lookaheads[seat].before_reading(step, division.count)
        if share is not None and division.shares > 1:
            return [
                self._share(*run, share) for run in reader.plan.alike_steps(step, division.count)
            ]
        rows: list[StepRows] = []
        try:
            rows.extend(reader.read(step, division.count))
        except Exception as error:
            return rows, Failure.of(error)
        return rows, None

    def _share(self, step: int, count: int, share: int) -> _Share | None:
        if not (found := self._division.request(self._reader, step, count, share)):
            return None
        request, places, real = found
        with request.report.stage("read"):
            return _Share(places, self._reader.plan.source.get(request), real, request.report)


class _Announcer(NamedTuple):
    """Tells the source of one seat's coming rows."""

    reader: Reader
    division: Division
    first: int
    seat: int

    @property
    def steps_ahead(self) -> int:
        return self.reader.steps_ahead

    def prefetch(self, step: int, count: int) -> int:
        reader, division, share = self.reader, self.division, self.seat % self.division.shares
        scattered, end = 0, step + count
        for turn in range(step - (step - self.first) % division.turn, end, division.turn):
            if division.seat(turn - self.first, share) == self.seat:
                start = max(turn, step)
                stop = end if division.groups == 1 else min(turn + division.turn, end)
                for run in reader.plan.alike_steps(start, stop - start):
                    if found := division.request(reader, *run, share):
                        reader.plan.source.prefetch(found[0])
                        scattered += found[0].report.scattered_rows
                if stop == end:
                    break
        return scattered


class Dispatch:
    """Keeps workers busy with the tasks from `step` on. Threads may ask for those in any order.

    Attributes:
        loop_end: The step at which the caller may well stop.
    """

    def __init__(self, reader: Reader, workers: Workers, step: int, count: int | None) -> None:
        self.division = Division.of(reader, workers.count, count)
        self.loop_end = ENDLESS
        self._reader = reader
        self._team = Team(workers, _Job(reader, self.division, step))
        self._first = self._unsent = step
        self._coming: dict[int, tuple[bool, list[Future[Any]]]] = {}
        # Whether shares have proved not to add up to the batch, as under a custom collation.
        self._needs_whole_steps = False
        self._lock = Lock()

    def close(self) -> None:
        self._team.close()

    def read(self, step: int) -> Iterator[StepRows]:
        division = self.division
        with self._lock:
            lead = division.turn + (_TASKS_AHEAD - 1) * division.count
            short = max(self.loop_end, step + division.count * division.groups)
            while self._unsent < min(step + lead * division.groups, short):
                self._coming[self._unsent] = self._send(self._unsent, self._needs_whole_steps)
                self._unsent += division.count
            are_shares, futures = self._coming.pop(step)
        rows = self._joined(step, futures) if are_shares else None
        failure = None
        if rows is None:
            # Only a read of whole steps gives an error at its own step, after the steps before.
            [future] = self._send(step, whole=True)[1] if are_shares else futures
            rows, failure = future.result()
        for each in rows:
            self._reader.check_like_the_first(each.batch)
            yield each
        if failure:
            raise failure.error_here()

    def _send(self, step: int, whole: bool) -> tuple[bool, list[Future[Any]]]:
        if whole:
            return False, [self._team.submit((step, None, self.loop_end))]
        are_shares, done = self.division.shares > 1, step - self._first
        return are_shares, [
            self._team.submit((step, n, self.loop_end), self.division.seat(done, n), are_shares)
            for n in range(self.division.shares)
        ]

    def _joined(self, step: int, futures: list[Future[Any]]) -> list[StepRows] | None:
        if any(future.exception() for future in futures):
            return None
        runs = self._reader.plan.alike_steps(step, self.division.count)
        by_run = zip(*(future.result() for future in futures), strict=True)
        rows = [_join(*run, [*filter(None, each)]) for run, each in zip(runs, by_run, strict=True)]
        self._needs_whole_steps |= not all(rows)
        return [each for each in rows if each] if all(rows) else None


def _join(step: int, count: int, shares: list[_Share]) -> StepRows | None:
    if len({jax.tree.structure(share.batch) for share in shares}) != 1:
        return None
    whole = Request.direct([])
    real, substituted = np.zeros((2, sum(len(share.places) for share in shares)), bool)
    for places, _, own, report in shares:
        real[places], substituted[places[report.substituted]] = own, True
        whole.report.add(report)
    batch = scatter([share[:2] for share in shares], whole)
    if whole.report.batchwise or any(isinstance(each, Uneven) for each in jax.tree.leaves(batch)):
        return None
    batch = jax.tree.map(lambda column: owned(column) if column.dtype.hasobject else column, batch)
    return StepRows(step, count, batch, real & ~substituted, real & substituted, whole.report)
