"""A remote dataset works in a forked child, and goes on working in the parent."""

import subprocess
import sys
import threading

import pytest
from forking import assert_in_child, stopped_inside
from protos import write_array_record
from tfrecord_files import write_shards
from web_server import Handler, WebServer

import jaxdata as jd
from jaxdata.formats.array_record import pool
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


def test_array_record_raises_where_its_reader_would_crash(tmp_path):
    def hold_the_pool(stop):
        with pool._lock:
            stop()

    def is_refused():
        for row in (0, 39):  # of an open file, and of a closed one
            with pytest.raises(RuntimeError, match="spawn"):
                dataset[row]
        return True

    records = [b"%d" % number for number in range(40)]
    for number in range(2):
        write_array_record(tmp_path / f"x-{number}", records[20 * number : 20 * number + 20])
    with WebServer(tmp_path) as server:
        dataset = jd.array_record(f"{server.url}/x-*")
        assert dataset[0] == records[0]
        with stopped_inside(hold_the_pool):
            assert_in_child(is_refused)
        assert list(dataset) == records
