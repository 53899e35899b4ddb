"""Workers on this machine.

Each has a socket whose far end nobody else holds, so its death ends the wait for it. A queue, as
in grain's and the standard library's pools, waits for ever on half a reply.
"""

import multiprocessing
import os
import pickle
import queue
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NoReturn

import numpy as np

from jaxdata.indices import Array
from jaxdata.runtime.budget import worker_environment
from jaxdata.runtime.buffers import empty, reusing
from jaxdata.runtime.locks import Lock
from jaxdata.workers.base import WITHOUT_ACCELERATORS, Died, Reply, Runner, Task, Worker, Workers

_SECONDS_TO_END = 10
_SOCKET_BYTES = 4 << 20
_starting = Lock()


class Processes(Workers):
    def __init__(self, count: int) -> None:
        self.count = count

    def starter(self, job: bytes) -> Callable[[], Worker]:
        return partial(_Process, job, WITHOUT_ACCELERATORS | worker_environment(self.count))


class _Process(Worker):
    def __init__(self, job: bytes, environment: dict[str, str]) -> None:
        self._job: bytes | None = job
        self._socket, far_end = socket.socketpair()
        spawning = multiprocessing.get_context("spawn")
        self._process = spawning.Process(target=_serve, args=[far_end], daemon=True)
        with far_end, _as_a_child_needs(environment):
            self._process.start()

    def send(self, task: Task) -> None:
        with suppress(OSError):
            _send(self._socket, [pickle.dumps(task)])

    def receive(self) -> Reply:
        try:
            if self._job:  # Only now, since this waits for the process to import its modules.
                job, self._job = self._job, None
                _send(self._socket, [job])
            pickled, *buffers = _receive(self._socket)
            return Reply(pickled.tobytes(), buffers)
        except OSError:
            self._process.join(_SECONDS_TO_END)
        raise Died(
            f"It had exit code {self._process.exitcode}. With -9, the usual cause is a lack of "
            "memory, so use fewer processes."
        )

    def stop(self) -> None:
        self._process.terminate()
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def join(self) -> None:
        self._process.join(_SECONDS_TO_END)
        self._process.kill()  # A map may be stuck outside Python.
        self._process.join()
        self._socket.close()

    def __del__(self) -> None:
        self._socket.close()


def _send(end: socket.socket, parts: Sequence[Any]) -> None:
    end.sendall(np.array([len(parts), *map(len, parts)], np.int64).data)
    for part in parts:
        end.sendall(part)


def _receive(end: socket.socket) -> list[Array]:
    def filled(nbytes: int) -> Array:
        rest = (array := empty((nbytes,), np.uint8)).data
        while len(rest):
            if not (count := end.recv_into(rest, 0, socket.MSG_WAITALL)):
                raise ConnectionError
            rest = rest[count:]
        return array

    sizes = filled(8 * filled(8).view(np.int64).item()).view(np.int64)
    return list(map(filled, sizes.tolist()))


@reusing()
def _serve(end: socket.socket) -> None:
    """A worker's life."""
    replies: queue.SimpleQueue[Reply] = queue.SimpleQueue()

    def send_replies() -> None:
        with suppress(OSError):
            while True:
                reply = replies.get()
                _send(end, [reply.pickled, *reply.buffers])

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
    # A program that a map starts must not keep the socket open.
    end.set_inheritable(False)
    end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BYTES)
    threading.Thread(target=exit_with, args=[multiprocessing.parent_process()], daemon=True).start()
    threading.Thread(target=send_replies, daemon=True).start()

    runner = Runner()
    with suppress(ConnectionError):
        replies.put(runner.load(_receive(end)[0].tobytes()))
        while True:
            replies.put(runner.run(pickle.loads(_receive(end)[0].data)))


@contextmanager
def _as_a_child_needs(variables: dict[str, str]) -> Iterator[None]:
    """Gives a spawned process these variables, and keeps it from running the user's script again.

    It does not need the script, since cloudpickle sends its functions by value.
    """
    main = sys.modules["__main__"]
    with _starting:
        origin = {name: getattr(main, name, None) for name in ("__spec__", "__file__")}
        environment = {name: os.environ.get(name) for name in variables}
        os.environ.update(variables)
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
