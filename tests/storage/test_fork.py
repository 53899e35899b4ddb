"""A remote dataset works in a forked child, and goes on working in the parent."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import numpy as np
import pytest
from forking import assert_in_child, stopped_inside
from protos import write_array_record
from tfrecord_files import write_shards
from web_server import Handler, WebServer

import jaxdata as jd
from jaxdata.formats.array_record import pool, shard
from jaxdata.storage.files import expand


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_an_open_dataset(bucket, tmp_path, compression):
    url, options, upload = bucket
    records = write_shards(tmp_path, [5, 5], compression=compression)
    upload()
    dataset = jd.tfrecord(f"{url}/x-*", storage_options=options)
    assert dataset[0] == records[0]
    assert_in_child(lambda: list(dataset) == records)
    assert_in_child(lambda: list(jd.tfrecord(f"{url}/x-*", storage_options=options)) == records)
    assert list(dataset) == records


def test_a_read_that_the_parent_started(tmp_path):
    arrived, forked = threading.Event(), threading.Event()

    class Stalling(Handler):
        def send_file(self, path):
            if "Range" in self.headers and not arrived.is_set():
                arrived.set()
                forked.wait()
            return super().send_file(path)

    (tmp_path / "x").write_bytes(b"012345")
    with WebServer(tmp_path, handler=Stalling) as server:
        read = expand(f"{server.url}/x")[0].read_later(2, 9)
        try:
            assert arrived.wait(60)
            assert_in_child(lambda: read() == b"2345")
        finally:
            forked.set()
        assert read() == b"2345"


def test_a_child_that_exits_leaves_the_parents_connections_alone(tmp_path):
    program = """if True:
        import os, sys, jaxdata.storage.files as files
        [file] = files.expand(sys.argv[1])
        file.read()
        if not os.fork():
            sys.exit()
        os.wait()
        file.read()
    """
    (tmp_path / "x").write_bytes(b"012345")
    with WebServer(tmp_path) as server:
        subprocess.check_call([sys.executable, "-c", program, f"{server.url}/x"])
    assert server.requests.count(("GET", "x")) == 2  # an unheard reply would be asked for again


@pytest.mark.parametrize("remote", [False, True])
def test_array_record_on_the_threads_of_a_child(tmp_path, remote):
    def hold_the_pool(stop):
        with pool._lock:
            stop()

    def reads():
        with ThreadPoolExecutor(4) as threads:  # These take the stacks of the parent's threads.
            assert list(threads.map(dataset.__getitem__, range(40))) == records
        return list(jd.array_record(files).get_batch(np.array([30, 2]))) == [b"30", b"2"]

    def reads_and_forks():
        assert reads()
        assert_in_child(reads)
        return reads()

    records = [b"%d" % number for number in range(40)]
    for number in range(2):
        write_array_record(tmp_path / f"x-{number}", records[20 * number : 20 * number + 20])
    with WebServer(tmp_path) as server:
        files = f"{server.url if remote else tmp_path}/x-*"
        dataset = jd.array_record(files)
        assert dataset[0] == records[0]  # One file is open, and the other is not.
        with stopped_inside(hold_the_pool):
            assert_in_child(reads_and_forks)
        assert list(dataset) == records


def test_array_record_in_a_child_outlasts_failures(tmp_path):
    def recovers():
        with pytest.raises(jd.DataError, match="no whole ArrayRecord"):
            jd.array_record(tmp_path / "bad")
        with patch("pickle.load", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
            opened.read([0])
        assert opened.read([1]) == [b"b"]
        shard._helper._process.kill()
        shard._helper._process.wait()
        with pytest.raises(OSError, match="has died"):
            opened.read([0])
        assert opened.read([1]) == [b"b"]
        (tmp_path / "newer").replace(tmp_path / "x")
        with pytest.raises(jd.DataError, match="has changed"):
            opened.read([0])
        return list(jd.array_record(tmp_path / "x")) == [b"c", b"d", b"e"]

    (tmp_path / "bad").write_bytes(bytes(99))
    write_array_record(tmp_path / "x", [b"a", b"b"])
    write_array_record(tmp_path / "newer", [b"c", b"d", b"e"])
    os.utime(tmp_path / "x", (0, 0))  # Both files are padded to one size.
    opened = shard.Shard(expand(tmp_path / "x")[0])
    assert_in_child(recovers)
