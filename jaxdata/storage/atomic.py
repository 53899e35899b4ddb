"""Writing a file or a folder so that a reader, or a crash, never meets half of it."""

import errno
import os
import secrets
import shutil
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from jaxdata.hashing import digest

PARTIAL_SUFFIX = ".jdpartial"
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_ABANDONED_SECONDS = 60


@contextmanager
def atomic_write(
    path: str | os.PathLike[str], *, durable: bool = True, via: Path | None = None
) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path` if the block ends well. Makes missing folders.

    Args:
        durable: `False` saves the wait for the disk, for a file that carries its own checksum.
        via: A `staging` folder, for a file so large that a killed job must not leave it behind.
    """
    target = Path(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = (via or target.parent) / f".{secrets.token_hex(8)}{PARTIAL_SUFFIX}"
    with _naming(target):
        try:
            with partial.open("xb") as stream:
                yield stream
                if durable:
                    stream.flush()
                    os.fsync(stream.fileno())
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)


def build_once(
    target: Path, build: Callable[[Path], object], is_built: Callable[[Path], bool] = Path.exists
) -> None:
    """Makes the file or folder `target`, whole or not at all, unless it is built already.

    `build` makes it at the path that it is given. Other jobs wait for that, and then build nothing.
    """
    if is_built(target):  # without the lock, so that a read-only folder serves
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    with lock_of(target):
        if is_built(target):
            return
        with staging(target) as folder:
            build(built := folder / "built")
            for file in filter(Path.is_file, [built, *built.rglob("*")]):
                with file.open("rb") as stream:
                    os.fsync(stream.fileno())
            try:
                built.replace(target)
            except OSError:
                # Where locks do not reach across machines, another one may have finished first.
                if not is_built(target):
                    raise


def lock_of(target: Path, *, wait: bool = True) -> AbstractContextManager[object]:
    """The lock under which `target` is built. Unless it may `wait`, it raises `TimeoutError`."""
    import filelock

    return filelock.FileLock(f"{target}.lock", -1 if wait else 0)


@contextmanager
def staging(target: Path) -> Iterator[Path]:
    """A hidden folder beside `target`, for the block. Those that killed jobs left go first."""
    import fcntl

    start = f".{digest(target.name)}-"
    clear_abandoned(target.parent, start)
    folder = target.with_name(f"{start}{secrets.token_hex(4)}{PARTIAL_SUFFIX}")
    with _naming(target):
        folder.mkdir(parents=True)
        try:
            with (folder / "lock").open("x") as lock:
                with suppress(OSError):  # On a disk without locks, nothing is cleared away.
                    fcntl.flock(lock, fcntl.LOCK_EX)
                    print(socket.gethostname(), file=lock, flush=True)
                yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def clear_abandoned(parent: Path, start: str = ".") -> None:
    """Removes the `staging` folders that killed jobs left."""
    import fcntl

    for folder in parent.glob(f"{start}*{PARTIAL_SUFFIX}"):
        with suppress(OSError), (folder / "lock").open("r+") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # Its job may be about to take the lock, or be on a machine that locks do not reach.
            idle = time.time() - max((p.stat().st_mtime for p in folder.rglob("*")), default=0)
            if lock.read().strip() == socket.gethostname() or idle > _ABANDONED_SECONDS:
                shutil.rmtree(folder)


@contextmanager
def _naming(target: Path) -> Iterator[None]:
    """Has a failed write name `target`. The system names a hidden file, or none."""
    try:
        yield
    except OSError as error:
        unnamed = error.filename is None and error.errno in NO_ROOM
        if unnamed or PARTIAL_SUFFIX in str(error.filename):
            raise OSError(error.errno, error.strerror, str(target)) from None
        raise
