import os
import sys
from pathlib import Path

import jax
import pytest
from launching import run_hosts

from jaxdata.loader.autotuner import Autotuner
from jaxdata.loader.chunk import Chunk
from jaxdata.runtime import budget, limits

GIB = 1 << 30
V1_MEMORY = "1 0 0:1 / {}/memory rw shared:9 - cgroup cgroup rw,memory"
V1_CPU = "2 0 0:2 / {}/cpu rw - cgroup cgroup rw,cpu,cpuacct"
V2 = "3 0 0:3 / {} rw - cgroup2 cgroup2 rw"


@pytest.fixture
def host(tmp_path, monkeypatch):
    """Makes a host of 64 cores and 256 GiB, with cgroups that are plain folders."""

    def make(mounts, groups, files, cores=None):
        files = files | {"proc/self/mountinfo": "\n".join(m.format(tmp_path) for m in mounts)}
        files |= {f"proc/{process or 'self'}/cgroup": text for process, text in enumerate(groups)}
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n".lstrip())
        monkeypatch.setattr(limits, "_peers", lambda port: tuple(range(1, len(groups))))
        monkeypatch.setattr(limits, "_cores_of", lambda n: set(cores[n] if cores else range(64)))
        limits._share.cache_clear()
        return limits.usable_cores(), limits.usable_memory() / GIB

    sizes, sysconf = {"SC_PHYS_PAGES": 256, "SC_PAGE_SIZE": GIB}, os.sysconf
    monkeypatch.setattr(os, "sysconf", lambda name: sizes.get(name) or sysconf(name))
    monkeypatch.setattr(limits, "_PROC", tmp_path / "proc")
    monkeypatch.delenv("JAXDATA_READ_CACHE_MIB", raising=False)
    yield make
    limits._share.cache_clear()


def test_no_limits(host):
    assert host([], [""], {}) == (64, 256)
    assert host([V2], ["0::/a"], {"a/cpu.max": "max 100000", "a/memory.max": "max"}) == (64, 256)


def test_the_tightest_of_nested_groups(host):
    files = {"a/cpu.max": "250000 100000", "a/b/cpu.max": "800000 100000"}
    files |= {"a/memory.max": 8 * GIB, "a/b/memory.max": "max", "a/b/memory.high": 6 * GIB}
    assert host([V2], ["0::/a/b"], files | {"other/memory.max": 1}) == (3, 6)


def test_version_1(host):
    files = {"memory/a/memory.limit_in_bytes": 2 * GIB, "memory/memory.limit_in_bytes": 1 << 62}
    files |= {"cpu/c/d/cpu.cfs_quota_us": -1, "cpu/c/d/cpu.cfs_period_us": 100000}
    files |= {"cpu/c/cpu.cfs_quota_us": 50000, "cpu/c/cpu.cfs_period_us": 100000}
    groups = ["4:memory:/a/b\n3:cpuset:/\n2:cpu,cpuacct:/c/d\n0::/"]
    assert host([V1_MEMORY, V1_CPU, V2], groups, files) == (1, 2)


def test_a_container_sees_its_own_group_as_the_root(host):
    mount = V1_MEMORY.replace(" / ", " /docker/x ")
    assert host([mount], ["4:memory:/docker/x"], {"memory/memory.limit_in_bytes": GIB}) == (64, 1)


def test_peers_divide_only_what_they_share(host):
    assert host([], [""] * 4, {}) == (16, 64)
    assert host([], [""] * 3, {}, [range(8), range(8, 16), range(4, 8)])[0] == 6
    own = {
        f"job/{n}/{name}": text
        for n in "ab"
        for name, text in [("cpu.max", "4 1"), ("memory.max", 8 * GIB)]
    }
    groups = ["0::/job/a", "0::/job/b"]
    assert host([V2], groups, own) == (4, 8)
    assert host([V2], groups, {"job/cpu.max": "6 1", "job/memory.max": 10 * GIB}) == (3, 5)


@pytest.mark.parametrize(("mib", "expected"), [(1536, 512), (8192, 2048), (65536, 8192)])
def test_the_budget_and_the_bytes_ahead_follow_the_memory(host, mib, expected):
    host([V2], ["0::/"], {"memory.max": mib << 20})
    assert budget.limit() == expected << 20
    assert int(*budget.worker_environment(16).values()) * 16 <= mib / 3
    tuner = Autotuner(32, None)
    tuner.learn(Chunk(0, 1, nbytes=64 << 20, read_seconds=0.1))
    assert tuner.ahead * 64 == min(mib // 8, 1024)


def test_a_process_counts_as_alone_if_jax_hides_its_coordinator(monkeypatch):
    alone = limits.usable_cores(), limits.usable_memory()
    monkeypatch.delattr(jax._src.distributed, "global_state")
    assert (limits.usable_cores(), limits.usable_memory()) == alone


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
@pytest.mark.parametrize("pinned", [False, True])
def test_the_processes_of_a_job_find_each_other(pinned):
    pinned &= len(os.sched_getaffinity(0)) > 1
    run_hosts(Path(__file__).with_name("shares.py"), 2, int(pinned))
