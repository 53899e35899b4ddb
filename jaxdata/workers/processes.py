"""Workers on this machine.

Each has a socket whose far end nobody else holds, so its death ends the wait for it. A queue, as
in grain's and the standard library's pools, waits for ever on half a reply.

They are plain subprocesses. Those of `multiprocessing` would run the user's script again, cannot be
started by a pool's worker, and are ended by any fork of the program as it exits.
"""

import os
import pickle
import queue
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn

import numpy as np

from jaxdata.indices import Array
from jaxdata.runtime.budget import worker_environment
from jaxdata.runtime.buffers import empty, reusing
from jaxdata.workers.base import WITHOUT_ACCELERATORS, Died, Reply, Runner, Task, Worker, Workers

_SECONDS_TO_END = 10
_SOCKET_BYTES = 4 << 20
_PROGRAM = """# jaxdata worker
import sys
sys.path[:], sys.argv[:] = {path!r}, {argv!r}
from jaxdata.workers.processes import serve
serve({descriptor}, {parent})
"""


class Processes(Workers):
    def __init__(self, count: int) -> None:
        self.count = count

    def starter(self, job: bytes) -> Callable[[], Worker]:
        environment = os.environ | WITHOUT_ACCELERATORS | worker_environment(self.count)
        return partial(_Process, job, environment)


class _Process(Worker):
    def __init__(self, job: bytes, environment: dict[str, str]) -> None:
        self._job: bytes | None = job
        self._deadline = 0.0
        self._socket, far_end = socket.socketpair()
        self._socket.setblocking(True)  # whatever the program's default timeout
        with far_end:
            self._process = _launch(far_end.fileno(), environment)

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
            self._wait(_SECONDS_TO_END)
        code = self._process.returncode
        hint = " The usual cause is a lack of memory, so use fewer processes." * (code == -9)
        raise Died(f"It had exit code {code}.{hint}")

    def stop(self) -> None:
        self._deadline = time.monotonic() + _SECONDS_TO_END
        self._process.terminate()
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def join(self) -> None:
        self._wait(self._deadline - time.monotonic())
        self._process.kill()  # A map may be stuck outside Python.
        self._process.wait()
        self._socket.close()

    def _wait(self, seconds: float) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)

    def __del__(self) -> None:
        self._socket.close()


def _launch(descriptor: int, environment: dict[str, str]) -> "subprocess.Popen[bytes]":
    path, argv = list(map(str, sys.path)), list(map(str, sys.argv))
    program = _PROGRAM.format(path=path, argv=argv, descriptor=descriptor, parent=os.getpid())
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    command = [sys.executable, *flags, "-c", program]
    # Ctrl-C goes to the whole process group, and the parent alone should answer it. The child
    # inherits the mask, so that this holds while it imports its modules too.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        return subprocess.Popen(
            command, stdin=subprocess.DEVNULL, env=environment, pass_fds=[descriptor]
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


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
def serve(descriptor: int, parent: int) -> None:
    """A worker's life."""
    end = socket.socket(fileno=descriptor)
    end.setblocking(True)
    replies: queue.SimpleQueue[Reply] = queue.SimpleQueue()

    def send_replies() -> None:
        with suppress(OSError):
            while True:
                reply = replies.get()
                _send(end, [reply.pickled, *reply.buffers])

    def exit_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    def unwind(number: int, frame: Any) -> NoReturn:
        # An exception, so that files which are half written are cleared away.
        signal.signal(number, signal.SIG_IGN)
        sys.exit(128 + number)

    signal.signal(signal.SIGTERM, unwind)
    # A program that a map starts must not keep the socket open.
    end.set_inheritable(False)
    end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BYTES)
    threading.Thread(target=exit_with_parent, daemon=True).start()
    threading.Thread(target=send_replies, daemon=True).start()

    runner = Runner()
    with suppress(ConnectionError):
        replies.put(runner.load(_receive(end)[0].tobytes()))
        while True:
            replies.put(runner.run(pickle.loads(_receive(end)[0].data)))
