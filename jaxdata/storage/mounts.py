"""Which disks are really across a network, and the threads that read ahead on those."""

import os
import re
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path

from jaxdata.storage.fetch import Buffer

_MOUNTS = Path("/proc/self/mountinfo")
# Some drivers of buckets, and Kubernetes' for gcsfuse, give no more than "fuse".
_NETWORKED = re.compile(
    r"nfs4?|lustre|cifs|smb3|ceph|gpfs|beegfs|wekafs|gcsfuse|fuse"
    r"|fuse\.(gcsfuse|s3fs|mountpoint-s3|goofys|geesefs|blobfuse2?|rclone|juicefs|sshfs|drive)"
)
_THREADS = 96


@cache
def is_networked(device: int) -> bool:
    """Whether the file system with this `st_dev` is. Only Linux tells."""
    with suppress(OSError):
        for line in _MOUNTS.read_text(errors="replace").splitlines():
            if line.split()[2] == f"{os.major(device)}:{os.minor(device)}":
                return bool(_NETWORKED.fullmatch(line.partition(" - ")[2].split()[0]))
    return False


def in_background(read: Callable[[], Buffer]) -> Future[Buffer]:
    try:
        return _pool(os.getpid()).submit(read)
    except RuntimeError:  # The main thread has ended, or the system allows no more threads.
        done = Future[Buffer]()
        try:
            done.set_result(read())
        except Exception as error:
            done.set_exception(error)
        return done


@cache
def _pool(pid: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_THREADS, "mount-reader")
