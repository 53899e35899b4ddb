"""Google's reader, in this process or in a helper that serves a forked child.

The reader's cleaning thread waits on a lock, with a condition that lies on its stack. A forked
child gives that stack to a thread of its own, and crashes at the next read. So the child leaves
reading to a fresh process, which runs this file and must not import the package.
"""

import contextlib
import functools
import os
import pickle
import subprocess
import sys
import threading
from typing import Any

_OPTIONS = "readahead_buffer_size:256K,max_parallelism:0"
_MOST_OPEN_FILES = 4096


def open_reader(path: str | os.PathLike[str]) -> Any:
    """Raises `RuntimeError` for a file that cannot be read, as the reader's methods do."""
    from array_record.python.array_record_module import ArrayRecordReader

    reader = ArrayRecordReader(os.fsencode(path), _OPTIONS, file_reader_buffer_size=4096)
    if not reader.ok():
        reader.close()  # only this tells why
    return reader


def most_open_files() -> int:
    return min(os.sysconf("SC_OPEN_MAX") // 4, _MOST_OPEN_FILES)


class Helper:
    """Starts at the first call, and ends with the process that it serves."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: Any = None

    def call(self, path: str | os.PathLike[str], version: str, method: str, *args: Any) -> Any:
        """Calls a method of the reader of this version of the file at `path`."""
        with self._lock:
            # Taken out, so that no call gets the reply to one that was interrupted.
            process, self._process = self._process or _start(), None
            try:
                process.stdin.write(pickle.dumps((os.fspath(path), version, method, args)))
                process.stdin.flush()
                reply = pickle.load(process.stdout)
                self._process = process
            except (BrokenPipeError, EOFError, pickle.UnpicklingError):
                raise OSError("The process that reads ArrayRecord files has died.") from None
            finally:
                if not self._process:
                    with contextlib.suppress(BrokenPipeError), process:
                        process.kill()
        if isinstance(reply, Exception):
            raise reply
        return reply


def _start() -> Any:
    return subprocess.Popen(
        [sys.executable, "-P", __file__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
        start_new_session=True,  # Ctrl-C is not meant for it.
    )


def _serve() -> None:
    opened = functools.lru_cache(most_open_files())(lambda path, version: open_reader(path))
    with contextlib.suppress(EOFError, BrokenPipeError):
        while True:
            path, version, method, args = pickle.load(sys.stdin.buffer)
            try:
                reply = getattr(opened(path, version), method)(*args)
            except Exception as error:
                reply = error
            pickle.dump(reply, sys.stdout.buffer)
            sys.stdout.buffer.flush()


if __name__ == "__main__":
    _serve()
