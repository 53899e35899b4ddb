"""Real clients against servers on the loopback address."""

import json
import os
import socket
from urllib.parse import parse_qs, urlsplit

import fsspec
import pytest
from contract import check_dataset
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
@pytest.mark.parametrize("pattern", ["x-*", "x-{0..2}", "x-0?key=a*b,{url}/x-[12]"])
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
    INDEXER.write_sidecars(expand(tmp_path / "x-*"))
    epoch(jd.tfrecord(server.url + "/x-*"), threads=3)
    assert len(server.requests) < len(records) / 100
    assert server.bytes_sent < 1.05 * len(framed(records))


def test_coming_blocks_are_fetched_before_they_are_read(tmp_path, server):
    records = write_shards(tmp_path, [2000], 1600)
    source = jd.tfrecord(server.url + "/x-0").source
    request = jd.dataset.request.Request.direct(range(2000))
    source.expect(request)
    for _, stored in list(source._contents._fetches._pending.values()):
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


def test_failures_to_list(server):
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


class GoogleStorage(Handler):
    """The part of the JSON API that gcsfs reads with. A listing has two objects a page."""

    def serve(self, name):
        query = {key: value for key, [value] in parse_qs(urlsplit(self.path).query).items()}
        objects = {
            path.name: {
                "kind": "storage#object",
                "name": path.name,
                "size": str(path.stat().st_size),
                "generation": str(path.stat().st_mtime_ns),
            }
            for path in sorted(self.server.folder.iterdir())
        }
        key = name.partition("/o/")[2]
        if name.endswith("/o"):
            listed = [objects[each] for each in objects if each.startswith(query.get("prefix", ""))]
            start = int(query.get("pageToken", 0))
            answer = {"kind": "storage#objects", "items": listed[start : start + 2]}
            answer |= {"nextPageToken": str(start + 2)} if listed[start + 2 :] else {}
        elif (
            not (answer := objects.get(key))
            or query.get("generation", answer["generation"]) != answer["generation"]
        ):
            return self.reply(404)
        elif name.startswith("download/"):
            return self.send_file(self.server.folder / key)
        return self.reply(200, json.dumps(answer).encode(), {"Content-Type": "application/json"})


@pytest.fixture(scope="module")
def s3_endpoint():
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield "http://{}:{}".format(*server.get_host_and_port())
    server.stop()


@pytest.fixture(params=["http", "gs", "s3", "memory"])
def bucket(request, tmp_path, monkeypatch):
    """A URL, its storage options, and a function that makes it hold what `tmp_path` holds."""
    if request.param == "http":
        with WebServer(tmp_path) as server:
            yield server.url, None, lambda: None
    elif request.param == "gs":
        # gcsfs's default class would ask Google itself what kind of bucket this is.
        monkeypatch.setenv("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")
        assert fsspec.get_filesystem_class("gs").__module__ == "gcsfs.core"
        with WebServer(tmp_path, handler=GoogleStorage) as server:
            yield "gs://data", {"token": "anon", "project": "x", "endpoint_url": server.url}, bool
    else:
        options, url = {}, f"{request.param}://{os.urandom(8).hex()}"
        if request.param == "s3":
            monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
            endpoint = request.getfixturevalue("s3_endpoint")
            options = {"endpoint_url": endpoint, "key": "dummy", "secret": "dummy"}
        client = fsspec.filesystem(request.param, **options)
        client.mkdir(url)

        def upload():
            client.pipe({f"{url}/{path.name}": path.read_bytes() for path in tmp_path.iterdir()})

        yield url, options, upload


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
    INDEXER.write_sidecars(expand(url + "/x-*", options))
    monkeypatch.setenv("MOTO_S3_DEFAULT_MAX_KEYS", "2")
    monkeypatch.setattr("jaxdata.formats.tfrecord.framing._Plain", None)  # a scan would fail
    assert len(jd.tfrecord(url + "/x-*", storage_options=options)) == 35
