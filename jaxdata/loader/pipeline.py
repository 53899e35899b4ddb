"""Makes numbered items in the background, and hands them over in order.

Several threads read chunks, far ahead, into the host's memory. One more places them, and only
just ahead of the caller, since the devices' memory belongs to the model.
"""

import atexit
import threading
import time
import weakref
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from typing import Any

from jaxdata.loader.autotuner import Autotuner
from jaxdata.loader.chunk import Chunk, Part
from jaxdata.loader.stats import Meter
from jaxdata.runtime.buffers import reusing
from jaxdata.runtime.locks import watch_forks

_THREAD_NAME = "jaxdata-worker"
_IDLE_SECONDS = 1.0
_SECONDS_TO_WAIT_AT_EXIT = 1.0
_SECONDS_BEFORE_COMPLAINING = 15.0
# Placing pauses once this many steps wait on the devices, besides the part that the caller is in.
_STEPS_PLACED_AHEAD = 2


class Work(ABC):
    """What a pipeline does. It must not refer to the pipeline's owner, or keep it alive."""

    # Whether a reading thread waits for room however long it takes, rather than ends when idle.
    keeps_thread = False

    @abstractmethod
    def read(self, chunk: Chunk) -> None:
        """Calls `chunk.add`, up to the first step that fails."""

    @abstractmethod
    def place(self, entry: Any, items: list[Any]) -> None:
        """Appends an item for each step of what `read` added, up to the first that fails."""

    @abstractmethod
    def stalled(self, step: int, seconds: float) -> None:
        """Called when the caller has waited for long."""

    def close(self) -> None:  # noqa: B027
        """Called when the pipeline closes, perhaps more than once."""


class _Crew:
    """Threads that start on demand, and end when idle. Call it with the lock held."""

    def __init__(self, lock: threading.Lock) -> None:
        self.called = threading.Condition(lock)
        self._size = self._idle = 0

    def rouse(self, run: Callable[[], None], most: int) -> None:
        if self._idle:
            self.called.notify()
        elif self._size < most:
            threading.Thread(target=run, name=_THREAD_NAME, daemon=True).start()
            self._size += 1

    def wait_for(self, job: Callable[[], Any], stays: Callable[[], bool], idle_ends: bool) -> Any:
        """What `job` gives once that is true. Otherwise the thread must end."""
        self._idle += 1
        while stays() and not job():
            if not self.called.wait(_IDLE_SECONDS) and idle_ends:
                break
        self._idle -= 1
        if not (found := job()):
            self._size -= 1
        return found


class Pipeline:
    """Items `step` up to `stop`, one a step."""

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
        # What follows `ready`: the parts that have been read, and then the chunks being read.
        self._parts: deque[Part] = deque()
        self._chunks: deque[Chunk] = deque()
        self._new_lock()
        _pipelines.add(self)
        watch_forks(self)
        with self._lock:
            self._rouse()

    def _new_lock(self) -> None:
        self._lock = threading.Lock()
        self._readers, self._placers = _Crew(self._lock), _Crew(self._lock)
        self._progress = threading.Condition(self._lock)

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
            # After Ctrl-C too, since a part may be half handed over.
            self._error = None
            self.close()
            raise

    def close(self) -> None:
        """Lets the threads end once they finish what they are doing. Does not wait."""
        self.closed = True
        self.ready.clear()
        self._parts = deque()  # Another thread may be going through the old one.
        # The garbage collector may call this on a thread that holds the lock.
        if self._lock.acquire(blocking=False):
            for condition in (self._readers.called, self._placers.called, self._progress):
                condition.notify_all()
            self._lock.release()
        self._work.close()

    def after_fork(self) -> None:
        """A child has none of the threads. Its loader starts another pipeline."""
        self.closed = True
        self.ready.clear()
        self._new_lock()

    def _receive(self) -> None:
        start, step = time.perf_counter(), self._after_ready
        if self._last_refill is not None:
            steps, since = self._last_refill
            self._tuner.caller_took((start - since) / steps)
        if self._tuner.background:
            part = self._wait_for_part()
        else:
            if not (parts := self._parts):
                self._read(chunk := Chunk(step, min(self._tuner.count, self.stop - step)))
                parts.extend(chunk.parts)
            part = parts.popleft()
        if not part.placed:
            self._place(part)
        self.ready.extend(part.items)
        self._after_ready += len(part.items)
        self._last_refill = len(part.items) or 1, time.perf_counter()
        self._error, part.items = part.error, []
        self._meter.received(part.report, self._last_refill[1] - start)

    def _wait_for_part(self) -> Part:
        with self._lock:
            waited, parts = 0.0, self._parts
            while self.closed or not (parts and self._is_due(parts[0])):
                if self.closed:
                    raise RuntimeError("The loader was closed while a loop waited for a batch.")
                if not parts and self._after_ready > self._first_step:
                    self._tuner.caller_waited()
                self._rouse()
                if not self._progress.wait(_SECONDS_BEFORE_COMPLAINING):
                    waited += _SECONDS_BEFORE_COMPLAINING
                    self._work.stalled(self._after_ready, waited)
            part = parts.popleft()
            self._counted_from = self._after_ready + 1
            self._rouse()
            return part

    def _is_due(self, part: Part) -> bool:
        """Whether the caller can take a part, either as it is or to place it."""
        return part.placed or (self._tuner.caller_places and not part.claimed)

    def _has_room(self) -> bool:
        if self.closed or self._unclaimed >= self.stop:
            return False
        claimed = self._unclaimed - self._counted_from
        return not (self._chunks or self._parts) or claimed + self._tuner.count <= self._tuner.ahead

    def _next_to_place(self) -> Part | None:
        steps = 0
        for part in () if self.closed or self._tuner.caller_places else self._parts:
            if not part.claimed:
                return part
            steps += len(part.items)
            if steps >= _STEPS_PLACED_AHEAD or not part.placed:
                break
        return None

    def _rouse(self) -> None:
        """Sets the placing thread to work, and one more reader, which rouses the next."""
        if self._next_to_place():
            self._placers.rouse(self._keep_placing, 1)
        if self._tuner.background and self._has_room():
            self._readers.rouse(self._keep_reading, self._tuner.threads)

    def _claim_chunk(self) -> Chunk | None:
        def stays() -> bool:
            return not self.closed and self._unclaimed < self.stop

        with self._lock:
            if not self._readers.wait_for(self._has_room, stays, not self._work.keeps_thread):
                return None
            count = min(self._tuner.count, self.stop - self._unclaimed)
            self._chunks.append(chunk := Chunk(self._unclaimed, count, self._tuner.sharing))
            self._unclaimed += count
            self._rouse()
            return chunk

    @reusing()
    def _keep_reading(self) -> None:
        while chunk := self._claim_chunk():
            self._read(chunk)
            with self._lock:
                chunk.done, parts = True, self._parts
                if chunk.parts[-1].error is not None:
                    self.stop = min(self.stop, self._unclaimed)
                while self._chunks and self._chunks[0].done and not self.closed:
                    parts.extend(self._chunks.popleft().parts)
                if self._next_to_place():
                    self._placers.rouse(self._keep_placing, 1)
                elif self._tuner.caller_places:
                    self._progress.notify()
            del chunk  # An idle thread must not keep batches alive.

    def _claim_part(self) -> Part | None:
        with self._lock:
            part: Part | None
            if part := self._placers.wait_for(self._next_to_place, lambda: not self.closed, True):
                part.claimed = True
            return part

    def _keep_placing(self) -> None:
        while part := self._claim_part():
            self._place(part)
            with self._lock:
                part.placed = True
                self._progress.notify()
            del part

    def _read(self, chunk: Chunk) -> None:
        start = time.perf_counter()
        try:
            self._work.read(chunk)
        except KeyboardInterrupt as error:
            chunk.parts = [Part(error=error)]  # Ctrl-C does not wait for its step.
        except BaseException as error:
            chunk.parts[-1].error = _safe_to_raise(error)
        else:
            chunk.read_seconds = time.perf_counter() - start
            self._tuner.learn(chunk)

    def _place(self, part: Part) -> None:
        start = time.perf_counter()
        try:
            with part.report.stage("transfer"):
                for entry in part.unplaced:
                    self._work.place(entry, part.items)
        except KeyboardInterrupt as error:
            part.items, part.error = [], error
        except BaseException as error:
            part.error = _safe_to_raise(error)
        self._tuner.placing_took((time.perf_counter() - start) / (len(part.items) or 1))
        part.unplaced = []


def _safe_to_raise(error: BaseException) -> BaseException:
    if not isinstance(error, StopIteration):
        return error
    # Passed on as it is, it would end the caller's loop as if the data had run out.
    wrapped = RuntimeError("Reading a batch raised StopIteration.")
    wrapped.__cause__ = error
    return wrapped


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
