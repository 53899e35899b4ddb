"""Reads a host's steps through workers."""

import logging
import math
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxdata.core.batches import Batch, Uneven, host_bytes, owned
from jaxdata.core.collate import scatter
from jaxdata.core.request import Request
from jaxdata.core.source import ENDLESS, known_spec, tree_of
from jaxdata.indices import Array, Indices
from jaxdata.loader.division import Division
from jaxdata.loader.lookahead import Lookahead
from jaxdata.loader.reader import Reader, StepRows
from jaxdata.runtime.locks import Lock
from jaxdata.runtime.report import Report
from jaxdata.workers.base import Failure, Workers
from jaxdata.workers.team import Team

_TASKS_AHEAD = 3
_SECONDS_BEFORE_COMPLAINING = 15.0

_log = logging.getLogger("jaxdata")


class _Share(NamedTuple):
    """A worker's rows of alike steps."""

    places: Indices
    batch: Batch
    real: Array
    report: Report


class _Job:
    """What each worker holds. A task is one of its methods, with the arguments."""

    def __init__(self, reader: Reader, first: int) -> None:
        self._reader, self._first = reader, first
        self._lookaheads: dict[int, Lookahead] = {}

    def __call__(self, method: Callable[..., Any], *arguments: Any) -> Any:
        return method(self, *arguments)

    def row_bytes(self) -> int:
        request, _ = self._reader.request(self._first, 1)
        return host_bytes(self._reader.plan.source.get(request.take(slice(1))))

    def steps(self, step: int, count: int) -> tuple[list[StepRows], Failure | None]:
        """Whole steps, up to one that fails."""
        rows: list[StepRows] = []
        try:
            rows.extend(self._reader.read(step, count))
        except Exception as error:
            return rows, Failure.of(error)
        return rows, None

    def share(self, division: Division, step: int, share: int, loop_end: int) -> Any:
        """A `_Share` for each run of alike steps, or `steps` if there is only one share."""
        seat = division.seat(step - self._first, share)
        if seat not in self._lookaheads:
            announce = _Announcer(self._reader, division, self._first, seat)
            self._lookaheads[seat] = Lookahead(announce, step, ENDLESS)
        self._lookaheads[seat].loop_end = loop_end
        self._lookaheads[seat].before_reading(step, division.count)
        if division.shares == 1:
            return self.steps(step, division.count)
        runs = self._reader.plan.alike_steps(step, division.count)
        found = (division.request(self._reader, *run, share) for run in runs)
        return [self._read(*each) if each else None for each in found]

    def _read(self, request: Request, places: Indices, real: Array) -> _Share:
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
        self.loop_end = ENDLESS
        self._reader = reader
        self._team = Team(workers, _Job(reader, step))
        try:
            self.division = Division.of(reader, workers.count, self._row_bytes(step), count)
        except BaseException:
            self.close()
            raise
        # The steps in a task that is not cut into shares.
        self._whole_count = count or -(-self.division.count // self.division.shares)
        self._first = self._unsent = step
        self._coming: dict[int, tuple[bool, list[Future[Any]]]] = {}
        # Whether shares do not add up to the batch. Their results can show that too.
        self._needs_whole_steps = self.division.shares > 1 and _collates(reader)
        self._lock = Lock()

    def close(self) -> None:
        self._team.close()

    def _row_bytes(self, step: int) -> int:
        """Where the spec does not tell, as after a map, this waits for a worker to read a row."""
        leaves = jax.tree.leaves(known_spec(self._reader.plan.source))
        if leaves and not any(leaf.dtype.hasobject for leaf in leaves):
            return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in leaves)
        future, waited = self._team.submit((_Job.row_bytes,)), 0.0
        while wait([future], _SECONDS_BEFORE_COMPLAINING).not_done:
            waited += _SECONDS_BEFORE_COMPLAINING
            _log.warning("Waited %.0f s for a worker to start on step %d.", waited, step)
        return 0 if future.exception() else int(future.result())  # An error will come again.

    def read(self, step: int) -> Iterator[StepRows]:
        division = self.division
        with self._lock:
            short = max(self.loop_end, step + division.count * division.groups)
            while self._unsent < min(step + self._lead(), short):
                self._coming[self._unsent] = self._send(self._unsent, self._needs_whole_steps)
                self._unsent += division.count
            are_shares, futures = self._coming.pop(step)
        for rows in self._joined(step, futures) if are_shares else _in_turn(futures):
            self._reader.check_like_the_first(rows.batch, rows.step)
            yield rows

    def _lead(self) -> int:
        """How many steps to have under way."""
        division = self.division
        lead = (division.turn + (_TASKS_AHEAD - 1) * division.count) * division.groups
        if not self._needs_whole_steps:
            return lead
        for_all = self._whole_count * division.shares * division.groups
        return max(lead, min(for_all, division.room))

    def _send(self, step: int, whole: bool) -> tuple[bool, list[Future[Any]]]:
        """Whether the futures hold shares, and the futures."""
        division, submit = self.division, self._team.submit
        if whole:
            end, count = step + division.count, self._whole_count
            firsts = range(step, end, count)
            return False, [submit((_Job.steps, each, min(count, end - each))) for each in firsts]
        are_shares, done = division.shares > 1, step - self._first
        return are_shares, [
            submit(
                (_Job.share, division, step, n, self.loop_end), division.seat(done, n), are_shares
            )
            for n in range(division.shares)
        ]

    def _joined(self, step: int, futures: list[Future[Any]]) -> Iterator[StepRows]:
        if not any(future.exception() for future in futures):
            runs = self._reader.plan.alike_steps(step, self.division.count)
            shares = zip(*(future.result() for future in futures), strict=True)
            rows = [_join(*run, [*filter(None, s)]) for run, s in zip(runs, shares, strict=True)]
            if all(rows):
                return filter(None, rows)
            self._needs_whole_steps = True
        # Only a read of whole steps gives an error at its own step, after the steps before.
        return _in_turn(self._send(step, whole=True)[1])


def _collates(reader: Reader) -> bool:
    """Whether a user's function makes the batches. One beneath a cache in a bucket does not."""
    source = reader.plan.source
    has_one = any(getattr(each, "custom_collate", None) for each in tree_of(source))
    return reader.collation is not None or (has_one and not source.lookahead)


def _in_turn(futures: list[Future[Any]]) -> Iterator[StepRows]:
    for future in futures:
        rows, failure = future.result()
        yield from rows
        if failure:
            raise failure.error_here()


def _join(step: int, count: int, shares: list[_Share]) -> StepRows | None:
    if len({jax.tree.structure(share.batch) for share in shares}) != 1:
        return None
    whole = Request.direct([])
    real, substituted = np.zeros((2, sum(len(share.places) for share in shares)), bool)
    for places, _, own, report in shares:
        real[places], substituted[places[report.substituted]] = own, True
        whole.report.add(report)
    try:
        batch = scatter([share[:2] for share in shares], whole)
    except TypeError:  # The dtypes have none in common.
        return None
    if whole.report.batchwise or any(isinstance(each, Uneven) for each in jax.tree.leaves(batch)):
        return None
    batch = jax.tree.map(lambda column: owned(column) if column.dtype.hasobject else column, batch)
    steps = range(step, step + count)
    return StepRows(steps, batch, real & ~substituted, real & substituted, whole.report)
