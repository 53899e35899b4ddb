"""Reads steps in worker processes, for Python maps that hold the GIL.

Each worker has a pipe whose far end nobody else holds, so its death ends the wait for it. A queue,
as in grain's and the standard library's pools, waits for ever on half a reply.
"""

import atexit
import functools
import itertools
import multiprocessing
import os
import pickle
import queue
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from jaxdata.loader.reader import Reader, StepRows
from jaxdata.runtime.budget import worker_environment
from jaxdata.runtime.locks import Lock, watch_forks

_ROWS_A_TASK = 128
_TASKS_AHEAD = 4
_SECONDS_TO_END = 10
_starting = Lock()


class Processes:
    """Reads one task after another. Task t is the `count` steps from `step + t * count` on."""

    @staticmethod
    def steps_a_task(reader: Reader) -> int:
        return -(-_ROWS_A_TASK // reader.rows_a_step)

    def __init__(self, reader: Reader, processes: int, step: int, count: int) -> None:
        import cloudpickle

        job = cloudpickle.dumps(reader)
        self._workers: list[_Worker] = []
        self._closed = False
        watch_forks(self)
        # Registered last, this runs before multiprocessing's own wait, which has no time limit.
        atexit.register(self._close_at_exit)
        try:
            with _as_children_need(processes):
                for first in range(step, step + processes * count, count):
                    self._workers.append(_Worker(first, count, processes * count))
            for worker in self._workers:
                worker.send(job)
        except BaseException:
            self.close()
            raise
        self._turns = itertools.cycle(self._workers)

    def read(self, step: int, count: int, threads: int) -> Iterator[StepRows]:
        """The next task's rows. One thread must ask for the tasks, in order."""
        rows, error, remote_traceback = pickle.loads(next(self._turns).reply(step))
        yield from rows
        if error is not None:
            raise error from _WorkerTraceback(remote_traceback)

    def close(self) -> None:
        """Does not wait for the processes to end."""
        if not self._closed:
            self._closed = True
            threading.Thread(target=self._end, name="jaxdata-closer", daemon=True).start()

    def after_fork(self) -> None:
        """The processes are the parent's."""
        self._closed, self._workers = True, []

    def _close_at_exit(self) -> None:
        self._closed = True
        self._end()

    def _end(self) -> None:
        processes = [worker.process for worker in self._workers]
        for process in processes:
            process.terminate()
        deadline = time.monotonic() + _SECONDS_TO_END
        for process in processes:
            process.join(max(deadline - time.monotonic(), 0))
            process.kill()  # A map may be stuck outside Python.
            process.join()
        atexit.unregister(self._close_at_exit)


class _Worker:
    """A process that reads `count` steps from `first` on, and again after every `stride` steps."""

    def __init__(self, first: int, count: int, stride: int) -> None:
        spawning = multiprocessing.get_context("spawn")
        self._pipe, far_end = spawning.Pipe()
        arguments = far_end, first, count, stride
        self.process = spawning.Process(target=_serve, args=arguments, daemon=True)
        with far_end:
            self.process.start()

    def send(self, job: bytes) -> None:
        with suppress(ConnectionError):  # `reply` reports the death
            self._pipe.send_bytes(job)

    def reply(self, step: int) -> bytes:
        try:
            return self._pipe.recv_bytes()
        except (EOFError, OSError):
            self.process.join(_SECONDS_TO_END)
        raise RuntimeError(
            f"The worker process for step {step} was terminated unexpectedly, with exit code "
            f"{self.process.exitcode}. With -9, the usual cause is a lack of memory, so use fewer "
            "processes. No batch is lost: loader.step is where to go on."
        )


class _WorkerTraceback(Exception):
    """Shows where in the worker process an error came from."""


def _serve(pipe: Connection, first: int, count: int, stride: int) -> None:
    """A worker's life."""
    replies: queue.Queue[bytes] = queue.Queue(_TASKS_AHEAD)

    def send_replies() -> None:
        with suppress(OSError):
            while True:
                pipe.send_bytes(replies.get())

    def exit_with(parent: Any) -> None:
        parent.join()
        os._exit(1)

    def unwind(number: int, frame: Any) -> NoReturn:
        # An exception, so that files which are half written are cleared away.
        signal.signal(number, signal.SIG_IGN)
        sys.exit(128 + number)

    signal.signal(signal.SIGTERM, unwind)
    # Ctrl-C goes to the whole process group, and the parent alone should answer it.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # A program that a map starts must not keep the pipe open.
    os.set_inheritable(pipe.fileno(), False)
    threading.Thread(target=exit_with, args=[multiprocessing.parent_process()], daemon=True).start()
    threading.Thread(target=send_replies, daemon=True).start()

    load = functools.cache(lambda: pickle.loads(pipe.recv_bytes()))
    for step in itertools.count(first, stride):
        replies.put(_reply(load, step, count))


def _reply(load: Callable[[], Reader], step: int, count: int) -> bytes:
    """A pickled (rows, error, traceback). The error may be that the reader cannot be loaded."""
    import cloudpickle

    rows: list[StepRows] = []
    try:
        rows.extend(load().read(step, count))
        return bytes(cloudpickle.dumps((rows, None, "")))
    except Exception as error:
        text = "\n" + traceback.format_exc()
        rows = rows if _is_picklable(rows) else []
        sendable = error if _is_picklable(error) else RuntimeError(repr(error))
        return bytes(cloudpickle.dumps((rows, sendable, text)))


def _is_picklable(value: Any) -> bool:
    import cloudpickle

    try:
        pickle.loads(cloudpickle.dumps(value))
    except Exception:
        return False
    return True


@contextmanager
def _as_children_need(processes: int) -> Iterator[None]:
    """Keeps spawned processes off the accelerator, and from running the user's script again.

    They do not need the script, since cloudpickle sends its functions by value.
    """
    hidden = {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": "", **worker_environment(processes)}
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
