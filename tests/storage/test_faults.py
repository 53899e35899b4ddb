"""Interrupts, kills, full disks, shared caches and files that change, with no wrong or lost row."""

import gc
import os
import pickle
import resource
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import Future
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

import pytest
from sidecars import write_sidecars
from tfrecord_files import COMPRESS, framed, random_records, write_shards
from web_server import Handler, WebServer

import jaxdata as jd
from jaxdata.formats.tfrecord.framing import INDEXER
from jaxdata.runtime import budget
from jaxdata.storage import chunks
from jaxdata.storage.file import warn_if_slow
from jaxdata.storage.files import expand

ENDS = [bytes(5000)]
BEFORE = [*ENDS, b"a" * 36, *ENDS]
AFTER = [*ENDS, b"b" * 10, b"c" * 10, *ENDS]


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXDATA_CACHE", str(tmp_path / "a cache, [é]"))
    return tmp_path / "a cache, [é]" / "indexes"


@pytest.fixture
def folder(tmp_path, cache):
    (folder := tmp_path / "my data, [größe] {a,b}").mkdir()
    return folder


def rewrite_keeping_the_time(path, records):
    status = path.stat()
    while path.stat().st_ctime_ns == status.st_ctime_ns:  # the system's clock may be coarse
        path.write_bytes(framed(records))
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert path.stat().st_size == status.st_size


@contextmanager
def python(script, *arguments):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = [sys.executable, "-c", "import os, sys, jaxdata as jd\n" + script, *arguments]
    with subprocess.Popen(command, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize("sidecar", [False, True])
def test_an_index_ends_with_a_rewrite_that_keeps_size_and_time(folder, sidecar):
    (path := folder / "x").write_bytes(framed(BEFORE))
    if sidecar:
        write_sidecars(INDEXER, expand(path))
    assert list(jd.tfrecord(path)) == BEFORE
    rows = sorted(AFTER, reverse=True) if sidecar else AFTER
    rewrite_keeping_the_time(path, rows)
    assert list(jd.tfrecord(path)) == rows


@pytest.mark.parametrize("remote", [False, True])
def test_a_stale_sidecar_is_not_substituted_and_the_advice_mends_it(tmp_path, folder, remote):
    class Writable(Handler):
        def do_PUT(self):
            content = self.rfile.read(int(self.headers["Content-Length"]))
            (folder / self.path.lstrip("/")).write_bytes(content)
            self.reply(200)

    (tmp_path / "x").write_bytes(framed(BEFORE))
    write_sidecars(INDEXER, expand(tmp_path / "x"))
    shutil.copy(tmp_path / "x.jdindex", folder)
    (folder / "x").write_bytes(framed(AFTER))
    with WebServer(folder, handler=Writable) as server:
        path = server.url + "/x" if remote else folder / "x"
        with pytest.raises(jd.DataError, match="jaxdata index"):
            jd.tfrecord(path, on_error="substitute").to_numpy()
        INDEXER.publish(expand(path))
        assert list(jd.tfrecord(path)) == AFTER


def test_a_good_copy_does_not_inherit_a_break(tmp_path, folder):
    (tmp_path / "x").write_bytes(framed(AFTER).replace(b"\n\0\0\0", bytes(4)))
    [index] = INDEXER.publish(expand(tmp_path / "x"))[2].values()
    assert index["problem"]
    shutil.copy(tmp_path / "x.jdindex", folder)
    (folder / "x").write_bytes(framed(AFTER))
    assert list(jd.tfrecord(folder / "x")) == AFTER


def test_a_damaged_stream_has_the_same_rows_wherever_it_lies(folder):
    content = COMPRESS["gzip"](framed(random_records(400, 1000)))
    (folder / "x").write_bytes(content[:-8] + bytes(8))
    with WebServer(folder) as server:
        local, remote = (
            list(jd.tfrecord(path, on_error="substitute").to_numpy())
            for path in (folder / "x", server.url + "/x")
        )
    assert local == remote


def test_a_refused_sidecar_costs_only_a_scan(folder):
    class Signed(Handler):
        def serve(self, name):
            return self.reply(400) if name.endswith(".jdindex") else super().serve(name)

    records = write_shards(folder, [5])
    with WebServer(folder, handler=Signed) as server:
        assert list(jd.tfrecord(server.url + "/x-0?signature=1")) == records


def test_ctrl_c_does_not_wait_for_a_scan(folder):
    scanning, over = threading.Event(), threading.Event()

    class Stalling(Handler):
        def send_file(self, path):
            if "Range" in self.headers:
                scanning.set()
                over.wait()
            return super().send_file(path)

    write_shards(folder, [5, 5])
    with (
        WebServer(folder, handler=Stalling) as server,
        python("jd.tfrecord(sys.argv[1])", server.url + "/x-{0..1}") as process,
    ):
        try:
            assert scanning.wait(60)
            process.send_signal(signal.SIGINT)
            assert process.communicate(timeout=20)[1].endswith("KeyboardInterrupt\n")
        finally:
            over.set()


@pytest.mark.parametrize(
    ("compression", "owner", "name"),
    [("gzip", chunks, "_address_of"), (None, Future, "add_done_callback")],
)
def test_a_dataset_works_after_ctrl_c_in_a_read(folder, monkeypatch, compression, owner, name):
    original = getattr(owner, name)

    def interrupted(*arguments):
        if sys._getframe(1).f_code.co_name in ("store", "_start_run"):
            raise KeyboardInterrupt
        return original(*arguments)

    records = write_shards(folder, [50], compression=compression)
    with WebServer(folder) as server:
        dataset = jd.tfrecord(folder / "x-0" if compression else server.url + "/x-0")
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, interrupted)
            with pytest.raises(KeyboardInterrupt):
                dataset.get_batch([0])
        rows = []
        reader = threading.Thread(target=lambda: rows.extend(dataset), daemon=True)
        reader.start()
        reader.join(20)
    assert rows == records


def test_a_kill_while_indexing_and_then_two_jobs_on_one_cache(folder, cache):
    records = write_shards(folder, [20] * 40)
    files = f"{folder}/x-{{0..39}}"
    killing = "import pathlib\npathlib.Path.replace = lambda *_: os.kill(os.getpid(), 9)\n"
    with python(killing + "jd.tfrecord(sys.argv[1])", files) as killed:
        assert killed.wait() == -signal.SIGKILL
    assert list(cache.glob("*.jdpartial"))
    script = "print(list(jd.tfrecord(sys.argv[1]).to_numpy()))"
    with python(script, files) as first, python(script, files) as second:
        assert first.communicate() == second.communicate() == (f"{records}\n", "")
    assert len(list(cache.glob("*.tfrecord-1"))) == 40


def test_a_full_disk_leaves_no_part_of_an_index(folder, cache):
    records = write_shards(folder, [2000])
    jd.tfrecord(folder / "x-0")[0]
    shutil.rmtree(cache)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        rows = list(jd.tfrecord(folder / "x-0").to_numpy())
        with pytest.raises(OSError, match="too large"):
            write_sidecars(INDEXER, expand(folder / "x-0"))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (rows, os.listdir(cache), os.listdir(folder)) == (records, [], ["x-0"])


def test_a_read_only_home_and_data_folder(folder, monkeypatch):
    records = write_shards(folder, [20, 20])
    for name in ("JAXDATA_CACHE", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(folder / "x-0"))  # not even root can write under a file
    folder.chmod(0o500)
    try:
        assert list(jd.tfrecord(folder / "x-*")) == records
    finally:
        folder.chmod(0o700)
    assert sorted(os.listdir(folder)) == ["x-0", "x-1"]


def test_the_cache_folder_may_start_with_a_tilde(folder, monkeypatch):
    write_shards(folder, [1])
    monkeypatch.chdir(folder)
    monkeypatch.setenv("HOME", str(folder))
    monkeypatch.setenv("JAXDATA_CACHE", "~/kept")
    jd.tfrecord("x-0")
    assert Path("kept").is_dir()


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_abandoned_loops_leave_nothing_in_the_cache(folder, compression):
    write_shards(folder, [300] * 3, 1000, compression)
    gc.collect()
    others = set(budget._holders)
    dataset = jd.tfrecord(folder / "x-*", counts=300)
    for seed in range(30):
        copy = pickle.loads(pickle.dumps(dataset))
        list(islice(jd.Loader(copy, 10, shuffle=True, seed=seed, sharding="host"), 2))
    del dataset, copy
    gc.collect()
    for thread in threading.enumerate():
        if thread.name.startswith("jaxdata"):
            thread.join(5)
    gc.collect()
    assert set(budget._holders) <= others


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_a_dropped_dataset_gives_its_memory_back(folder):
    def resident_bytes():
        return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()

    (folder / "x").write_bytes(COMPRESS["gzip"](framed([bytes(100_000)]) * 1000))
    dataset = jd.tfrecord(folder / "x")
    assert len(dataset[999]) == 100_000
    full, held = resident_bytes(), budget.held_bytes()
    del dataset
    gc.collect()
    assert budget.held_bytes() <= held - 100_000_000
    assert resident_bytes() < full - 80_000_000


def test_a_slow_read_of_no_file_is_not_logged(caplog):
    warn_if_slow(float("-inf"), [])
    assert not caplog.text
