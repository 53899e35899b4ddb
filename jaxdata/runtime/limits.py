"""This process's share of the host's cores and memory. Nothing here changes a batch.

A limit is divided among those processes of the JAX job that are under it, so a process with cores
or a cgroup of its own keeps them whole.
"""

import functools
import math
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from jaxdata.runtime.jax_compat import coordinator_port

_PROC = Path("/proc")
_ESTABLISHED = "01"


def usable_cores() -> int:
    """How many threads of this process can run at once."""
    peers = _peers(coordinator_port())
    theirs = list(map(_cores_of, peers))
    cores = sum(1 / (1 + sum(core in each for each in theirs)) for core in _cores_of(0))
    return max(math.ceil(round(min(cores, _share("cpu", _cpu_quota, peers)), 3)), 1)


def usable_memory() -> int:
    """How many bytes this process can take."""
    peers = _peers(coordinator_port())
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return int(min(physical / (1 + len(peers)), _share("memory", _memory_limit, peers)))


def held_memory() -> int:
    """How many bytes this process has taken, apart from mapped files. Only Linux tells."""
    lines = (line.split() for line in _lines(_PROC / "self" / "status"))
    return sum(int(words[1]) << 10 for words in lines if words[:1] == ["RssAnon:"])


def _cores_of(process: int) -> set[int]:
    with suppress(AttributeError, OSError):  # Only Linux can pin, and a peer may have ended.
        return os.sched_getaffinity(process)
    return set(range(os.cpu_count() or 1))


@functools.cache
def _share(controller: str, limit_of: Callable[[Path], float], peers: tuple[int, ...]) -> float:
    """The least share of a limit, over this process's cgroup and those around it."""
    theirs = [set(_groups(controller, str(peer))) for peer in peers]
    shares = (
        limit_of(group) / (1 + sum(group in each for each in theirs))
        for group in _groups(controller, "self")
    )
    return min(shares, default=math.inf)


def _groups(controller: str, process: str) -> Iterator[Path]:
    """The folders of a process's cgroups, of version 1 or 2, as far up as they can be seen."""
    entries = [line.split(":", 2) for line in _lines(_PROC / process / "cgroup")]
    paths = {name: Path(path) for _, names, path in entries for name in names.split(",")}
    for line in _lines(_PROC / "self" / "mountinfo"):
        _, _, _, root, mounted, *_, kind, _, options = line.split(" ")
        is_its_own = kind == "cgroup" and controller in options.split(",")
        path = paths.get("" if kind == "cgroup2" else controller)
        # In a container, only the groups from `root` down are mounted.
        if (is_its_own or kind == "cgroup2") and path and path.is_relative_to(root):
            inner = path.relative_to(root)
            if ".." not in inner.parts:
                yield from (mounted / each for each in (inner, *inner.parents))


def _cpu_quota(group: Path) -> float:
    with suppress(ValueError):  # "max", or no such files
        quota, period = map(int, _words(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"))
        if quota > 0:
            return quota / period
    return math.inf


def _memory_limit(group: Path) -> float:
    words = _words(group, "memory.max", "memory.high", "memory.limit_in_bytes")
    return min((int(word) for word in words if word.isdecimal()), default=math.inf)


def _words(folder: Path, *names: str) -> list[str]:
    return [word for name in names for line in _lines(folder / name) for word in line.split()]


def _lines(path: Path) -> list[str]:
    with suppress(OSError):
        return os.fsdecode(path.read_bytes()).splitlines()
    return []


@functools.cache
def _peers(port: int | None) -> tuple[int, ...]:
    """The job's other processes on this host: the Pythons that are connected to its coordinator.

    `jax.distributed.initialize` returns once all are connected, so the answer is complete from
    then on, whichever launcher started them.
    """
    if port is None:
        return ()
    rows = [line.split() for name in ("tcp", "tcp6") for line in _lines(_PROC / "net" / name)[1:]]
    sockets = {
        f"socket:[{row[9]}]"
        for row in rows
        if row[2].endswith(f":{port:04X}") and row[3] == _ESTABLISHED
    }
    sockets -= _open_files("self")
    peers, python = [], os.path.realpath(_PROC / "self" / "exe")
    for process in sorted(int(folder.name) for folder in _PROC.glob("[0-9]*")):
        with suppress(OSError):
            if sockets and os.readlink(_PROC / str(process) / "exe") == python:
                theirs = sockets & _open_files(str(process))
                sockets -= theirs  # A forked child has its parent's too.
                peers += [process] if theirs else []
    return tuple(peers)


def _open_files(process: str) -> set[str]:
    targets = set()
    for link in (_PROC / process / "fd").glob("*"):
        with suppress(OSError):  # closed since
            targets.add(os.readlink(link))
    return targets
