"""Keeps some workers at one job, and gives a lost worker's tasks to another."""

import atexit
import itertools
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, InvalidStateError
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import Any

from jaxdata.runtime.buffers import reusing
from jaxdata.runtime.locks import watch_forks
from jaxdata.runtime.threads import ahead
from jaxdata.workers.base import Died, Reply, Task, Worker, Workers, pickled_job

# The second hides the round trip.
_TASKS_SENT = 2
_MOST_DEATHS = 3
# A worker that is not there for this long may never come, as on a cluster that has shrunk.
_PATIENCE_SECONDS = 10.0
_SECONDS_TO_WAIT_AT_EXIT = 2.0

_log = logging.getLogger("jaxdata")


@dataclass(order=True)
class _Order:
    number: int
    task: Task = field(compare=False)
    seat: int | None = field(compare=False)
    borrows: bool = field(compare=False)
    future: Future[Any] = field(default_factory=Future, compare=False)
    deaths: int = field(default=0, compare=False)

    def settle(self, reply: Reply) -> None:
        try:
            self.future.set_result(reply.result(self.borrows))
        except BaseException as error:
            self.fail(error)

    def fail(self, error: BaseException) -> None:
        with suppress(InvalidStateError):  # Closing may have come first.
            self.future.set_exception(error)


class Team:
    """Each worker has a *seat*, and a thread here that takes its replies.

    `job(*task)` must give the same in any worker, and be safe to run twice.
    """

    def __init__(self, workers: Workers, job: Callable[..., Any]) -> None:
        self._start = workers.starter(pickled_job(job))
        self._numbers = itertools.count()
        self._waiting: dict[int | None, deque[_Order]] = {None: deque()}
        self._waiting |= {seat: deque() for seat in range(workers.count)}
        self._absent_since = dict.fromkeys(range(workers.count), time.monotonic())
        self._workers: dict[int, Worker] = {}
        self._threads: list[threading.Thread] = []
        self._error: BaseException | None = None
        self._closed = False
        self._changed = threading.Condition()
        watch_forks(self)
        try:
            for seat in range(workers.count):
                self._workers[seat] = self._start()
        except BaseException:
            self.close()
            raise
        finally:
            # Registered last, this runs before Ray's end.
            atexit.register(self._close_at_exit)
        for seat in range(workers.count):
            thread = threading.Thread(None, self._serve, "jaxdata-seat", [seat], daemon=True)
            thread.start()
            self._threads.append(thread)

    def submit(self, task: Task, seat: int | None = None, borrows: bool = False) -> Future[Any]:
        """Has the worker in `seat` do a task, or else the first that is idle.

        Args:
            borrows: The caller will copy the result's arrays, which saves doing so here.
        """
        order = _Order(next(self._numbers), task, seat, borrows)
        with self._changed:
            if self._error:
                order.fail(self._error)
            else:
                self._waiting[seat].append(order)
                self._changed.notify_all()
        return order.future

    def close(self) -> None:
        """Does not wait for the workers to end. The garbage collector may call it."""
        if not self._closed:
            self._closed = True
            threading.Thread(target=self._end, name="jaxdata-closer", daemon=True).start()

    def after_fork(self) -> None:
        """The workers are the parent's."""
        self._closed, self._workers, self._threads = True, {}, []
        self._changed = threading.Condition()

    def _close_at_exit(self) -> None:
        self._closed = True
        self._end()

    def _end(self) -> None:
        self._give_up(RuntimeError("The workers were closed before they had answered."))
        workers = list(self._workers.values())
        for worker in workers:
            worker.stop()
        deadline = time.monotonic() + _SECONDS_TO_WAIT_AT_EXIT
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))
        for worker in workers:
            worker.join()
        atexit.unregister(self._close_at_exit)

    def _give_up(self, error: BaseException, sent: Iterable[_Order] = ()) -> None:
        with self._changed:
            self._error = self._error or error
            for order in itertools.chain(sent, *self._waiting.values()):
                order.fail(self._error)
            self._changed.notify_all()

    @reusing()
    def _serve(self, seat: int) -> None:
        sent, failed_starts = deque[_Order](), 0
        try:
            while not self._error:
                try:
                    failed_starts += 1
                    self._workers[seat].receive().result()
                    failed_starts = 0
                    self._work(seat, sent)
                except Died as death:
                    if failed_starts == _MOST_DEATHS:
                        raise _died("as it started", death) from None
                    self._replace(seat, sent, death)
        except BaseException as error:
            self._give_up(error)
        self._give_up(RuntimeError(), sent)

    def _work(self, seat: int, sent: deque[_Order]) -> None:
        worker = self._workers[seat]
        with self._changed:
            del self._absent_since[seat]
        while not self._error:
            while _has_room(sent) and (order := self._next(seat, is_idle=not sent)):
                sent.append(order)
                worker.send(order.task)
                del order  # An idle thread must not keep a result alive.
            if sent:
                sent[0].settle(worker.receive())
                sent.popleft()

    def _next(self, seat: int, is_idle: bool) -> _Order | None:
        """The oldest task that this seat may take. An idle one waits for it."""
        with self._changed:
            while not self._error:
                late = time.monotonic() - _PATIENCE_SECONDS
                absent = [other for other, since in self._absent_since.items() if since < late]
                queues = [self._waiting[each] for each in (seat, *absent, *[None] * is_idle)]
                if filled := [each for each in queues if each]:
                    return min(filled, key=lambda each: each[0]).popleft()
                if not is_idle:
                    break
                self._changed.wait(_PATIENCE_SECONDS / 10 if self._absent_since else None)
        return None

    def _replace(self, seat: int, sent: deque[_Order], death: Died) -> None:
        with self._changed:
            if self._error:
                return
            _log.warning("A worker was lost, and another takes over. %s", death)
            self._absent_since.setdefault(seat, time.monotonic())
            if sent:
                sent[0].deaths += 1
                if sent[0].deaths == _MOST_DEATHS:
                    sent.popleft().fail(_died("on the same rows", death))
            while sent:
                self._waiting[sent[-1].seat].appendleft(sent.pop())
            self._changed.notify_all()
            lost, self._workers[seat] = self._workers[seat], self._start()
        lost.stop()
        lost.join()


def _has_room(sent: deque[_Order]) -> bool:
    """A suspect goes alone, since the next task may kill its worker before the reply has left."""
    return not sent or (len(sent) < _TASKS_SENT and not sent[0].deaths)


def _died(when: str, death: Died) -> RuntimeError:
    return RuntimeError(
        f"A worker was terminated unexpectedly {_MOST_DEATHS} times {when}. {death}"
    )


def map_on(
    workers: Workers, job: Callable[..., Any], tasks: Iterable[Task], depth: int | None = None
) -> Generator[Any, None, None]:
    """`job(*task)` for each task, in order, with at most `depth` of them not yet handed over."""
    with closing(Team(workers, job)) as team:
        for future in ahead(map(team.submit, tasks), depth or 4 * workers.count):
            yield future.result()
