"""Local copies of remote files, since Google's reader takes a path and not a stream."""

import atexit
import contextlib
import functools
import logging
import os
import secrets
import shutil
import tempfile
import threading
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from jaxdata.errors import DataError
from jaxdata.hashing import digest
from jaxdata.runtime.threads import ahead
from jaxdata.storage.atomic import NO_ROOM, build_once, clear_abandoned, lock_of
from jaxdata.storage.cache_folder import cache_folder
from jaxdata.storage.file import File

_STEP_BYTES = 4 << 20
_STEPS_AHEAD = 4
_MOST_DOWNLOADS = 8
# Without a version, nothing would tell that a file has changed, so no other process's copy serves.
_THIS_PROCESS = secrets.token_hex(8)

_log = logging.getLogger("jaxdata")


@contextlib.contextmanager
def local_copy(file: File) -> Iterator[Path]:
    """The path of a whole copy. Open it within the block, after which it may be removed."""
    folder = cache_folder() / "array_record-1"
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):
        folder = _scratch_in_place_of(folder)
    path = folder / digest([file.path, file.size, file.version or _THIS_PROCESS])
    while True:
        _copy(file, path)
        with lock_of(path):
            if path.exists():  # or another job needed its room
                with contextlib.suppress(PermissionError):  # another user's copy
                    os.utime(path)
                yield path
                return


def _copy(file: File, path: Path) -> None:
    def write(copy: Path) -> None:
        _make_room(path.parent, file.size)
        reads = (file.read_later(at, _STEP_BYTES) for at in range(0, file.size, _STEP_BYTES))
        with copy.open("xb") as stream:
            stream.writelines(read() for read in ahead(reads, _STEPS_AHEAD))

    try:
        build_once(path, write)
    except OSError as error:
        if error.errno not in NO_ROOM:
            raise
        raise OSError(
            error.errno,
            f"{path.parent} has no room for a copy of {file.path}, of {file.size:,} bytes. "
            "Make room, or set JAXDATA_CACHE to a folder on another disk.",
        ) from None


@functools.cache
def _scratch_in_place_of(folder: Path) -> Path:
    _log.warning(
        "Cannot write to %s, so copies of remote ArrayRecord files last only as long as this "
        "process. Set JAXDATA_CACHE to a writable folder to keep them.",
        folder,
    )
    scratch = tempfile.mkdtemp(prefix="jaxdata-")
    atexit.register(shutil.rmtree, scratch, ignore_errors=True)
    return Path(scratch)


class Downloads:
    """Makes copies in the background, on threads that end when none is waiting."""

    _slots = threading.Semaphore(_MOST_DOWNLOADS)

    def __init__(self) -> None:
        self.waiting: deque[File] = deque()

    def add(self, file: File) -> None:
        self.waiting.append(file)
        if self._slots.acquire(blocking=False):
            threading.Thread(target=self._work, name="jaxdata-download", daemon=True).start()

    def _work(self) -> None:
        # The end of the queue, or a failure, which the read that needs the file will meet again.
        with contextlib.suppress(IndexError, OSError, DataError), contextlib.ExitStack() as stack:
            stack.callback(self._slots.release)
            while True:
                with local_copy(self.waiting.popleft()):
                    pass


def _make_room(folder: Path, size: int) -> None:
    """Removes the copies opened longest ago, until they take no more room than is free."""
    clear_abandoned(folder)
    copies = []
    for path in folder.iterdir():
        with contextlib.suppress(FileNotFoundError):
            if not path.suffix:
                copies.append(((status := path.stat()).st_mtime_ns, status.st_size, path))
    taken = sum(size for _, size, _ in copies)
    excess = taken + size - (taken + shutil.disk_usage(folder).free) // 2
    for _, freed, path in sorted(copies):
        if excess <= 0:
            break
        with contextlib.suppress(TimeoutError), lock_of(path, wait=False):
            path.unlink(missing_ok=True)
            excess -= freed
