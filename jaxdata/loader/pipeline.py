"""Makes numbered items on background threads, several at a time, and hands them over in order."""

import atexit
import threading
import time
import weakref
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from typing import Any

from jaxdata.loader.autotuner import Autotuner, Chunk
from jaxdata.loader.stats import Meter
from jaxdata.runtime.buffers import reusing
from jaxdata.runtime.locks import watch_forks

_THREAD_NAME = "jaxdata-worker"
_IDLE_SECONDS = 1.0
_SECONDS_TO_WAIT_AT_EXIT = 1.0
_SECONDS_BEFORE_COMPLAINING = 15.0


class Work(ABC):
    """What a pipeline does. It must not refer to the pipeline's owner, or keep it alive."""

    # Whether a thread waits for room however long it takes, rather than ends when idle.
    keeps_thread = False

    @abstractmethod
    def read(self, chunk: Chunk) -> None:
        """Appends to `chunk.unplaced`, up to the first step that fails."""

    @abstractmethod
    def place(self, chunk: Chunk) -> None:
        """Turns `chunk.unplaced` into `chunk.items`, up to the first step that fails."""

    @abstractmethod
    def stalled(self, step: int, seconds: float) -> None:
        """Called when the caller has waited for long."""

    def close(self) -> None:  # noqa: B027
        """Called when the pipeline closes, perhaps more than once."""


class Pipeline:
    """Items `step` up to `stop`, one a step. Threads end when idle, and start again on demand."""

    def __init__(self, work: Work, step: int, stop: int, tuner: Autotuner, meter: Meter) -> None:
        self.stop = stop
        self.closed = False
        # The caller takes items from the left, and calls `refill` when there are none.
        self.ready: deque[Any] = deque()
        self._work = work
        self._tuner = tuner
        self._meter = meter
        self._first_step = self._unclaimed = self._after_ready = self._counted_from = step
        self._last_refill: tuple[int, float] | None = None
        self._error: BaseException | None = None
        self._chunks: deque[Chunk] = deque()
        self._room, self._finished = _conditions()
        self._workers = self._idle = 0
        _pipelines.add(self)
        watch_forks(self)
        with self._room:
            self._rouse()

    @property
    def step(self) -> int:
        """The step of the next item."""
        return self._after_ready - len(self.ready)

    def refill(self) -> None:
        """Waits until an item is ready, or raises its step's error and closes."""
        try:
            while not self.ready:
                if self._error is not None:
                    raise self._error
                self._receive()
        except BaseException:
            # After Ctrl-C too, since a chunk may be half handed over.
            self._error = None
            self.close()
            raise

    def close(self) -> None:
        """Lets the threads end once they finish what they are doing. Does not wait."""
        self.closed = True
        self.ready.clear()
        # The garbage collector may call this on a thread that holds the lock.
        if self._room.acquire(blocking=False):
            self._room.notify_all()
            self._finished.notify_all()
            self._room.release()
        self._work.close()

    def after_fork(self) -> None:
        """A child has none of the threads. Its loader starts another pipeline."""
        self.closed = True
        self.ready.clear()
        self._room, self._finished = _conditions()

    def _receive(self) -> None:
        start, step = time.perf_counter(), self._after_ready
        if self._last_refill is not None:
            steps, since = self._last_refill
            self._tuner.caller_took((start - since) / steps)
        if self._tuner.background:
            chunk = self._wait_for_chunk()
        else:
            self._read(chunk := Chunk(step, min(self._tuner.count, self.stop - step)))
        self._place(chunk)
        self.ready.extend(chunk.items)
        self._after_ready += len(chunk.items)
        self._error = chunk.error
        self._last_refill = chunk.count, time.perf_counter()
        self._meter.received(chunk.report, self._last_refill[1] - start)

    def _wait_for_chunk(self) -> Chunk:
        with self._finished:
            waited = 0.0
            while not (self._chunks and self._chunks[0].done):
                if self.closed:
                    raise RuntimeError("The loader was closed while a loop waited for a batch.")
                if self._after_ready > self._first_step:
                    self._tuner.caller_waited()
                self._rouse()
                if not self._finished.wait(_SECONDS_BEFORE_COMPLAINING):
                    waited += _SECONDS_BEFORE_COMPLAINING
                    self._work.stalled(self._after_ready, waited)
            chunk = self._chunks.popleft()
            self._counted_from = chunk.step + 1
            self._rouse()
            return chunk

    def _has_room(self) -> bool:
        if self.closed or self._unclaimed >= self.stop:
            return False
        claimed = self._unclaimed - self._counted_from
        return not self._chunks or claimed + self._tuner.count <= self._tuner.ahead

    def _rouse(self) -> None:
        """Sets one more thread to work if there is room. That one rouses the next."""
        if not (self._tuner.background and self._has_room()):
            return
        if self._idle:
            self._room.notify()
        elif self._workers < self._tuner.threads:
            threading.Thread(target=self._run, name=_THREAD_NAME, daemon=True).start()
            self._workers += 1

    def _claim(self) -> Chunk | None:
        with self._room:
            self._idle += 1
            while not self._room.wait_for(lambda: self.closed or self._has_room(), _IDLE_SECONDS):
                if not self._work.keeps_thread or self._unclaimed >= self.stop:
                    break
            self._idle -= 1
            if not self._has_room():
                self._workers -= 1
                return None
            count = min(self._tuner.count, self.stop - self._unclaimed)
            self._chunks.append(chunk := Chunk(self._unclaimed, count, self._tuner.sharing))
            self._unclaimed += count
            self._rouse()
            return chunk

    @reusing()
    def _run(self) -> None:
        while chunk := self._claim():
            self._read(chunk)
            if not (self._tuner.caller_places or self.closed):
                self._place(chunk)
            with self._finished:
                chunk.done = True
                if chunk.error is not None:
                    self.stop = min(self.stop, self._unclaimed)
                self._finished.notify()
            del chunk  # An idle thread must not keep batches alive.

    def _read(self, chunk: Chunk) -> None:
        chunk.read_seconds = _attempt(self._work.read, chunk)

    def _place(self, chunk: Chunk) -> None:
        if chunk.unplaced:
            seconds = _attempt(self._work.place, chunk)
            chunk.unplaced = []
            if chunk.error is None:
                self._tuner.learn(chunk, seconds)


def _conditions() -> tuple[threading.Condition, threading.Condition]:
    lock = threading.Lock()
    return threading.Condition(lock), threading.Condition(lock)


def _attempt(stage: Callable[[Chunk], None], chunk: Chunk) -> float:
    """Runs a stage, keeps any error in the chunk, and returns the seconds that it took."""
    start = time.perf_counter()
    try:
        stage(chunk)
    except StopIteration as error:
        # Passed on as it is, it would end the caller's loop as if the data had run out.
        chunk.error = RuntimeError("Reading a batch raised StopIteration.")
        chunk.error.__cause__ = error
    except BaseException as error:
        chunk.error = error
        if isinstance(error, KeyboardInterrupt):
            chunk.unplaced, chunk.items = [], []  # Ctrl-C does not wait for its step.
    return time.perf_counter() - start


_pipelines: weakref.WeakSet[Pipeline] = weakref.WeakSet()


@atexit.register
def _stop_all() -> None:
    """A daemon thread that is inside JAX when the interpreter ends would abort the process."""
    deadline = time.monotonic() + _SECONDS_TO_WAIT_AT_EXIT
    for pipeline in list(_pipelines):
        pipeline.close()
    # Those too that have left their pipeline, and are freeing its batches.
    for thread in threading.enumerate():
        if thread.name == _THREAD_NAME:
            thread.join(max(deadline - time.monotonic(), 0))
