"""Makes numbered items on background threads, several at a time, and hands them over in order."""

import atexit
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from jaxdata.dataset.request import Report
from jaxdata.loader.stats import Meter

_CHUNK_BYTES = 4 << 20
_CHUNK_SECONDS = 0.01
_AHEAD_BYTES = 1 << 30
_MOST_THREADS = 32
_IDLE_SECONDS = 1.0
_SECONDS_TO_WAIT_AT_EXIT = 1.0
_SECONDS_BEFORE_COMPLAINING = 15.0


@dataclass
class Chunk:
    """The work of one thread at one time. `error` belongs to the step after the last item."""

    step: int
    count: int
    threads: int = 1
    items: list[Any] = field(default_factory=list)
    nbytes: int = 0
    report: Report = field(default_factory=Report)
    error: BaseException | None = None
    done: bool = False


def default_threads() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _MOST_THREADS)


class Pace:
    """Chooses how many steps a chunk has, and how far to run ahead, from what chunks have cost.

    Args:
        threads: `None` starts with two, and adds more while the caller has to wait.
        prefetch: The most steps to run ahead, or `None` to choose.
        counts: The least and the most steps in a chunk.
    """

    def __init__(
        self, threads: int | None, prefetch: int | None, counts: tuple[int, int] = (1, 128)
    ) -> None:
        self._most_threads = default_threads() if threads is None else threads
        self.threads = min(self._most_threads, 2) if threads is None else threads
        self.background = self.threads > 0 and prefetch != 0
        self._prefetch = prefetch
        self._counts = counts
        self.count = counts[0]
        self.ahead = min(prefetch or 2, 2) * self.count
        # How many threads share one chunk, where memory has room for fewer chunks than threads.
        self.sharing = 1

    def caller_waited(self) -> None:
        self.threads = min(self.threads * 2, self._most_threads)

    def learn(self, chunk: Chunk, seconds: float) -> None:
        if not self.background:
            return
        step_bytes = max(chunk.nbytes / chunk.count, 1)
        step_seconds = seconds * chunk.threads / chunk.count
        slots = self.threads + 2
        count = min(_CHUNK_BYTES / step_bytes, _CHUNK_SECONDS / step_seconds, 4 * chunk.count)
        if self._prefetch is not None:
            count = min(count, self._prefetch / slots)
        self.count = max(min(int(count), self._counts[1]), self._counts[0])
        room = max(int(_AHEAD_BYTES / step_bytes), 2)
        self.ahead = max(self._prefetch or min(self.count * slots, room), self.count)
        slow = self.count == 1 and step_seconds > 2 * _CHUNK_SECONDS
        self.sharing = -(-self.threads // self.ahead) if slow else 1


class Pipeline:
    """Items `step` up to `stop`, one a step.

    Args:
        produce: Appends a chunk's items to it. It must not refer to the pipeline's owner, or the
            threads would keep their owner alive.
        stalled: Called with the step and the seconds, when the caller has waited for long.
        on_close: Called when the pipeline closes, perhaps more than once.
    """

    def __init__(
        self,
        produce: Callable[[Chunk], None],
        step: int,
        stop: int,
        pace: Pace,
        meter: Meter,
        stalled: Callable[[int, float], None] | None = None,
        on_close: Callable[[], None] | None = None,
    ) -> None:
        self._on_close = on_close
        self.step = step
        self.stop = stop
        self.closed = False
        self._produce = produce
        self._pace = pace
        self._meter = meter
        self._stalled = stalled
        self._first_step = step
        self._unclaimed = step
        self._handed = step
        self._ready: deque[Any] = deque()
        self._error: BaseException | None = None
        self._chunks: deque[Chunk] = deque()
        lock = threading.Lock()
        self._room = threading.Condition(lock)
        self._finished = threading.Condition(lock)
        self._workers: set[threading.Thread] = set()
        self._idle = 0
        _pipelines.add(self)
        with self._room:
            self._rouse()

    def peek(self) -> Any:
        """The next item. It stays the next until `advance`, so an interrupt loses nothing."""
        while not self._ready:
            self._refill()
        return self._ready[0]

    def advance(self, steps: int = 1) -> None:
        for _ in range(steps):
            self._ready.popleft()
        self.step += steps

    def close(self) -> None:
        """Lets the threads end once they finish what they are doing. Does not wait."""
        # No lock: the garbage collector may call this on a thread that holds it.
        self.closed = True
        self._ready.clear()
        if self._room.acquire(blocking=False):
            self._room.notify_all()
            self._room.release()
        if self._on_close is not None:
            self._on_close()

    def join(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        for worker in self._workers.copy():
            worker.join(max(deadline - time.monotonic(), 0))

    def _refill(self) -> None:
        if (error := self._error) is not None:
            self._error = None
            self.close()
            raise error
        if self.closed:
            raise RuntimeError("The loader was closed while this loop was waiting for a batch.")
        start = time.perf_counter()
        if self._pace.background:
            chunk = self._take()
        else:
            self._fill(chunk := Chunk(self.step, min(self._pace.count, self.stop - self.step)))
            self._ready.extend(chunk.items)
        self._error = chunk.error
        self._meter.waited(time.perf_counter() - start)
        self._meter.add(chunk.report)

    def _take(self) -> Chunk:
        with self._finished:
            waited = 0.0
            while not (self._chunks and self._chunks[0].done):
                if self.step > self._first_step:
                    self._pace.caller_waited()
                self._rouse()
                if not self._finished.wait(_SECONDS_BEFORE_COMPLAINING) and self._stalled:
                    waited += _SECONDS_BEFORE_COMPLAINING
                    self._stalled(self.step, waited)
            chunk = self._chunks.popleft()
            self._ready.extend(chunk.items)
            self._handed = chunk.step + 1
            self._rouse()
        return chunk

    def _has_room(self) -> bool:
        if self.closed or self._unclaimed >= self.stop:
            return False
        return (
            not self._chunks
            or self._unclaimed + self._pace.count <= self._handed + self._pace.ahead
        )

    def _rouse(self) -> None:
        """Sets one more thread to work if there is room. That one rouses the next."""
        if not (self._pace.background and self._has_room()):
            return
        if self._idle:
            self._room.notify()
        elif len(self._workers) < self._pace.threads:
            worker = threading.Thread(target=self._work, name="jaxdata-worker", daemon=True)
            self._workers.add(worker)
            worker.start()

    def _claim(self) -> Chunk | None:
        with self._room:
            self._idle += 1
            self._room.wait_for(lambda: self.closed or self._has_room(), _IDLE_SECONDS)
            self._idle -= 1
            if not self._has_room():
                self._workers.discard(threading.current_thread())
                return None
            count = min(self._pace.count, self.stop - self._unclaimed)
            self._chunks.append(chunk := Chunk(self._unclaimed, count, self._pace.sharing))
            self._unclaimed += count
            self._rouse()
            return chunk

    def _work(self) -> None:
        while chunk := self._claim():
            self._fill(chunk)
            with self._finished:
                chunk.done = True
                if chunk.error is not None:
                    self.stop = min(self.stop, self._unclaimed)
                self._finished.notify()
            del chunk  # An idle thread must not keep batches alive.

    def _fill(self, chunk: Chunk) -> None:
        start = time.perf_counter()
        try:
            self._produce(chunk)
        except StopIteration as error:
            # Passed on as it is, it would end the caller's loop as if the data had run out.
            chunk.error = RuntimeError("Reading a batch raised StopIteration.")
            chunk.error.__cause__ = error
        except BaseException as error:
            chunk.error = error
        else:
            self._pace.learn(chunk, time.perf_counter() - start)


_pipelines: weakref.WeakSet[Pipeline] = weakref.WeakSet()


@atexit.register
def _stop_all() -> None:
    """A daemon thread that is inside JAX when the interpreter ends would abort the process."""
    deadline = time.monotonic() + _SECONDS_TO_WAIT_AT_EXIT
    for pipeline in (pipelines := list(_pipelines)):
        pipeline.close()
    for pipeline in pipelines:
        pipeline.join(deadline - time.monotonic())
