"""Reads steps in grain's worker processes, for Python maps that hold the GIL."""

import atexit
import gc
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import traceback
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from jaxdata.dataset.source import ENDLESS
from jaxdata.loader.reader import Reader, Run

_ROWS_A_TASK = 128
_TASKS_AHEAD = 4
_SECONDS_TO_WAIT_FOR_A_TASK = 10
_starting = threading.Lock()
_cancelled = threading.Event()


class Processes:
    """Reads one task after another. Task t is the `count` steps from `step + t * count` on."""

    @staticmethod
    def steps_a_task(reader: Reader) -> int:
        return -(-_ROWS_A_TASK // reader.rows_a_step)

    def __init__(self, reader: Reader, processes: int, step: int, count: int) -> None:
        import grain

        tasks = grain.MapDataset.source(_Tasks(reader, step, count))
        in_order = tasks.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))
        options = grain.MultiprocessingOptions(processes, per_worker_buffer_size=_TASKS_AHEAD)
        self._lock = threading.Lock()
        self._closed = False
        with _as_children_need():
            self._stream: Any = iter(in_order.mp_prefetch(options, worker_init_fn=_start_child))
            # grain starts its processes in the background. A reply from each shows that it has.
            self._replies = deque(next(self._stream) for _ in range(processes))
        self._pids = {pid for pid, _ in self._replies}
        # Registered last, this runs before grain's own wait for the processes.
        atexit.register(self._close_at_exit)

    def runs(self, step: int, count: int, threads: int) -> Iterator[Run]:
        """The next task's runs. Tasks must be asked for in order."""
        with self._lock:
            _, reply = self._replies.popleft() if self._replies else next(self._stream)
        runs, error, remote_traceback = pickle.loads(reply)
        yield from runs
        if error is not None:
            raise error from _WorkerTraceback(remote_traceback)

    def close(self) -> None:
        """Does not wait for the processes to end."""
        if not self._closed:
            self._cancel_tasks()
            threading.Thread(target=self._close_stream, name="jaxdata-closer", daemon=True).start()

    def _cancel_tasks(self) -> None:
        # Killing a process could leave half a reply in its pipe, on which grain would hang.
        self._closed = True
        for child in multiprocessing.active_children():
            if child.pid is not None and child.pid in self._pids:
                os.kill(child.pid, signal.SIGUSR1)

    def _close_at_exit(self) -> None:
        self._cancel_tasks()
        self._close_stream()
        gc.collect()  # grain's iterators fail to finalise once their modules are torn down.

    def _close_stream(self) -> None:
        # A map that is stuck outside Python holds the lock. grain kills its process in the end.
        if self._lock.acquire(timeout=_SECONDS_TO_WAIT_FOR_A_TASK):
            try:
                stream, self._stream = self._stream, None
                if stream is not None:
                    stream.close()
            finally:
                self._lock.release()
        atexit.unregister(self._close_at_exit)


class _WorkerTraceback(Exception):
    """Shows where in the worker process an error came from."""


class _Tasks:
    """A grain source of replies: a process id, and a pickled (runs, error, traceback)."""

    def __init__(self, reader: Reader, first: int, count: int) -> None:
        self._reader = reader
        self._first = first
        self._count = count

    def __len__(self) -> int:
        return ENDLESS // self._count

    def __getitem__(self, task: int) -> tuple[int, bytes]:
        import cloudpickle

        runs: list[Run] = []
        try:
            self._read(task, runs)
        except (Exception, _Cancelled) as error:
            text = "\n" + traceback.format_exc()
            try:
                pickle.loads(reply := cloudpickle.dumps((runs, error, text)))
            except Exception:
                reply = cloudpickle.dumps((runs, RuntimeError(repr(error)), text))
            return os.getpid(), reply
        return os.getpid(), cloudpickle.dumps((runs, None, ""))

    def _read(self, task: int, runs: list[Run]) -> None:
        if _cancelled.is_set():
            raise _Cancelled
        runs.extend(self._reader.runs(self._first + task * self._count, self._count))


class _Cancelled(BaseException):
    """Breaks off a task. It is no `Exception`, so that no map and no retry swallows it."""


def _start_child(number: int, count: int) -> None:
    def cancel(signal_number: int, frame: Any) -> None:
        _cancelled.set()
        if any(each.f_code is _Tasks._read.__code__ for each, _ in traceback.walk_stack(frame)):
            raise _Cancelled

    def exit_with(parent: Any) -> None:
        parent.join()
        os._exit(1)

    signal.signal(signal.SIGUSR1, cancel)
    # Ctrl-C goes to the whole process group, and the parent alone should answer it.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=exit_with, args=[multiprocessing.parent_process()], daemon=True).start()


@contextmanager
def _as_children_need() -> Iterator[None]:
    """Keeps spawned processes off the accelerator, and from running the user's script again.

    They do not need the script, since cloudpickle sends its functions by value.
    """
    hidden = {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": ""}
    main = sys.modules["__main__"]
    origin = {name: getattr(main, name, None) for name in ("__spec__", "__file__")}
    with _starting:
        environment = {name: os.environ.get(name) for name in hidden}
        os.environ.update(hidden)
        vars(main).update(dict.fromkeys(origin))
        try:
            yield
        finally:
            vars(main).update(origin)
            for name, value in environment.items():
                if value is None:
                    del os.environ[name]
                else:
                    os.environ[name] = value
