"""Local copies of remote files, since Google's reader takes a path and not a stream."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

from jaxdata.hashing import digest
from jaxdata.storage.atomic import PARTIAL_SUFFIX, atomic_write
from jaxdata.storage.cache_folder import cache_folder
from jaxdata.storage.file import File

_STEP_BYTES = 16 << 20
# Without a version, nothing would tell that a file has changed, so no other process's copy serves.
_THIS_PROCESS = secrets.token_hex(8)


@contextlib.contextmanager
def local_copy(file: File) -> Iterator[Path]:
    """The path of a whole copy. Open it within the block, after which it may be removed."""
    import filelock

    folder = cache_folder() / "array_record-1"
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / digest([file.path, file.size, file.version or _THIS_PROCESS])
    with filelock.FileLock(path.with_suffix(".lock")):
        if not path.exists():
            _make_room(folder, file.size)
            with atomic_write(path) as stream:
                for offset in range(0, file.size, _STEP_BYTES):
                    stream.write(file.read(offset, _STEP_BYTES))
        os.utime(path)
        yield path


def _make_room(folder: Path, size: int) -> None:
    """Removes the copies opened longest ago, until all leave as much of the disk free as they take."""
    import filelock

    copies = []
    for path in folder.iterdir():
        with contextlib.suppress(FileNotFoundError):
            if path.suffix not in (".lock", PARTIAL_SUFFIX):
                status = path.stat()
                copies.append((status.st_mtime_ns, status.st_size, path))
    taken = sum(size for _, size, _ in copies)
    excess = taken + size - (taken + shutil.disk_usage(folder).free) // 2
    for _, freed, path in sorted(copies):
        if excess <= 0:
            break
        with contextlib.suppress(filelock.Timeout), filelock.FileLock(path.with_suffix(".lock"), 0):
            path.unlink(missing_ok=True)
            excess -= freed
