"""Real clients against servers on the loopback address."""

import socket

import pytest
from contract import check_dataset
from sidecars import write_sidecars
from tfrecord_files import framed, write_shards
from web_server import Handler, WebServer

import jaxdata as jd
from jaxdata.formats.tfrecord.framing import INDEXER
from jaxdata.storage import retry
from jaxdata.storage.files import expand


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(retry, "_FIRST_WAIT_SECONDS", 0.0002)


@pytest.fixture
def server(tmp_path):
    with WebServer(tmp_path) as server:
        yield server


def epoch(dataset, **options):
    loader = jd.Loader(dataset, 100, shuffle=jd.ShardShuffle(200, 2), sharding="host", **options)
    return [list(batch) for batch in loader]


@pytest.mark.parametrize("compression", [None, "gzip"])
@pytest.mark.parametrize("pattern", ["x-*", "a/../x-*", "x-{0..2}", "x-0?key=a*b,{url}/x-[12]"])
def test_http_keeps_the_contract(tmp_path, server, compression, pattern):
    records = write_shards(tmp_path, [40, 0, 60], compression=compression)
    dataset = jd.tfrecord(f"{server.url}/{pattern.replace('{url}', server.url)}")
    assert list(check_dataset(dataset)) == records


@pytest.mark.parametrize("compression", [None, "gzip"])
@pytest.mark.parametrize("budget", ["1", "100"])
def test_faults_change_no_batch(tmp_path, server, monkeypatch, compression, budget):
    monkeypatch.setenv("JAXDATA_READ_CACHE_MIB", budget)
    write_shards(tmp_path, [1000] * 4, 1600, compression)
    server.fault_rate = 0.2
    assert epoch(jd.tfrecord(server.url + "/x-*")) == epoch(jd.tfrecord(tmp_path / "x-*"))


def test_each_block_is_fetched_once(tmp_path, server):
    records = write_shards(tmp_path, [3000] * 3, 1600)
    write_sidecars(INDEXER, expand(tmp_path / "x-*"))
    epoch(jd.tfrecord(server.url + "/x-*"), threads=3)
    assert len(server.requests) < len(records) / 100
    assert server.bytes_sent < 1.05 * len(framed(records))


def test_coming_blocks_are_fetched_before_they_are_read(tmp_path, server):
    records = write_shards(tmp_path, [2000], 1600)
    source = jd.tfrecord(server.url + "/x-0").source
    request = jd.core.request.Request.direct(range(2000))
    source.prefetch(request)
    for _, stored in list(source.reader._fetches._pending.values()):
        stored.result()
    server.status = 403
    assert list(source.read(request)) == records


@pytest.mark.parametrize(
    ("status", "kind", "tries"),
    [
        (404, jd.DataError, 1),
        (403, PermissionError, 1),
        (400, OSError, 1),
        (500, ConnectionError, 11),
    ],
)
def test_only_passing_faults_are_tried_again(tmp_path, server, status, kind, tries):
    records = write_shards(tmp_path, [5])
    dataset = jd.tfrecord(server.url + "/x-0", on_error="substitute")
    server.status, server.requests = status, []
    with pytest.raises(kind, match="x-0"):
        dataset[0]
    assert len(server.requests) == tries
    server.status = None
    assert dataset[0] == records[0]


def test_failures_to_list(server, monkeypatch):
    monkeypatch.setattr("jaxdata.storage.remote._remotes", {})  # Ports are used again.
    with pytest.raises(FileNotFoundError, match="No file matches"):
        expand(server.url + "/missing")
    server.status = 403
    for name in ("x", "x-{0..1}"):
        with pytest.raises(PermissionError, match="storage_options"):
            expand(f"{server.url}/{name}")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(ConnectionError, match="failed 6 times"):
            expand(f"http://127.0.0.1:{deaf.getsockname()[1]}/x")


def test_a_server_without_ranges(tmp_path, server):
    server.ranges = False
    records = write_shards(tmp_path, [600], 1600)
    assert list(jd.tfrecord(server.url + "/x-0")) == records
    (tmp_path / "large").write_bytes(framed([bytes(5 << 20)]))
    with pytest.raises(OSError, match="ignores Range headers"):
        jd.tfrecord(server.url + "/large")


def test_storage_options_reach_the_server_and_stay_out_of_reprs(tmp_path):
    class Guarded(Handler):
        def serve(self, name):
            return super().serve(name) if self.headers["Key"] == "sesame" else self.reply(401)

    records = write_shards(tmp_path, [5])
    with WebServer(tmp_path, handler=Guarded) as server:
        dataset = jd.tfrecord(server.url + "/x-0", storage_options={"headers": {"Key": "sesame"}})
        assert list(dataset) == records
        assert "sesame" not in repr(dataset.source.files)


def test_buckets(bucket, tmp_path):
    url, options, upload = bucket
    records = write_shards(tmp_path, [400, 0, 30, 30, 30], 1600)
    upload()
    assert list(check_dataset(jd.tfrecord(url + "/x-*", storage_options=options))) == records
    with pytest.raises(FileNotFoundError, match="x-5"):
        jd.tfrecord(url + "/x-{0..5}", storage_options=options)

    stale = jd.tfrecord(url + "/x-*", storage_options=options)
    # Only the three real clients can notice a change that keeps the size.
    changed = records[:400][::-1] if url[:6] != "memory" else records[:9]
    (tmp_path / "x-0").write_bytes(framed(changed))
    upload()
    with pytest.raises(jd.DataError, match="x-0: The file has changed"):
        stale[0]
    assert list(jd.tfrecord(url + "/x-0", storage_options=options)) == changed


@pytest.mark.parametrize("bucket", ["s3"], indirect=True)
def test_s3_sidecars_and_long_listings(bucket, tmp_path, monkeypatch):
    url, options, upload = bucket
    write_shards(tmp_path, [7] * 5)
    upload()
    write_sidecars(INDEXER, expand(url + "/x-*", options))
    monkeypatch.setenv("MOTO_S3_DEFAULT_MAX_KEYS", "2")
    monkeypatch.setattr("jaxdata.formats.scanner.Scanner", None)  # a scan would fail
    assert len(jd.tfrecord(url + "/x-*", storage_options=options)) == 35
