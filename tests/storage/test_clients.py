"""What each kind of server is asked, by which client, and how often."""

import gzip
import os
import pickle
import subprocess
import sys
import threading
import time
from base64 import b64encode
from concurrent.futures import Future, wait
from datetime import datetime
from email.utils import formatdate
from types import SimpleNamespace

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from bucket_servers import Azure, GoogleStorage, Hub
from contract import assert_same
from forking import assert_in_child
from fsspec.implementations.memory import MemoryFileSystem
from google.auth.exceptions import RefreshError, TransportError
from google.oauth2.credentials import Credentials
from protos import write_array_record
from tfrecord_files import framed, random_records, write_shards
from web_server import S3, Handler, WebServer

import jaxdata as jd
from jaxdata.storage import fetch, mounts, remote, retry
from jaxdata.storage.clients import hub
from jaxdata.storage.file import LocalFile
from jaxdata.storage.files import expand

CONTENT = np.random.default_rng(0).bytes(2 << 20)
NAME = "é, 100% a+b"


@pytest.fixture(autouse=True)
def short_waits_and_new_clients(monkeypatch):
    monkeypatch.setattr(retry, "_FIRST_WAIT_SECONDS", 0.0002)
    monkeypatch.setattr(remote, "_remotes", {})
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")


@pytest.fixture(params=["http", "s3", "gs", "az"])
def place(request, tmp_path):
    """A server for a folder that holds the file "x"."""
    # gcsfs's default class would ask Google itself what kind of bucket this is.
    assert request.param != "gs" or fsspec.get_filesystem_class("gs").__module__ == "gcsfs.core"
    (folder := tmp_path / "data").mkdir()
    (folder / "x").write_bytes(CONTENT)
    handler = {"http": Handler, "s3": S3, "gs": GoogleStorage, "az": Azure}[request.param]
    with WebServer(tmp_path if handler is S3 else folder, handler=handler) as server:
        login = f"AccountName=me;AccountKey={b64encode(b'dummy').decode()}"
        options = {
            "s3": {"endpoint_url": server.url, "key": "dummy", "secret": "dummy"},
            "gs": {"endpoint_url": server.url, "token": "anon", "project": "x"},
            "az": {"connection_string": f"{login};BlobEndpoint={server.url}/me"},
        }.get(request.param, {})
        url = server.url if handler is Handler else f"{request.param}://data"
        yield SimpleNamespace(url=url, options=options, server=server, folder=folder)


def natively(server):
    """Whether obstore made the last request."""
    return server.agents[-1].startswith("object_store")


def test_obstore_reads_one_version_and_a_forked_child_does_without(place):
    (place.folder / NAME).write_bytes(CONTENT)
    files = pickle.loads(
        pickle.dumps(expand([f"{place.url}/{NAME}", f"{place.url}/x*"], place.options))
    )
    for file in files:
        assert file.read(5, 1 << 20) == CONTENT[5 : 5 + (1 << 20)]
        assert natively(place.server)
    assert_in_child(lambda: file.read() == CONTENT)
    assert not natively(place.server)
    assert file.read() == CONTENT
    assert natively(place.server)
    (place.folder / "x").write_bytes(CONTENT[::-1])
    with pytest.raises(jd.DataError, match="has changed"):
        file.read()


def test_faults_and_an_outage_change_no_byte(place, monkeypatch):
    [file] = expand(f"{place.url}/x", place.options)
    assert file.read() == CONTENT
    place.server.fault_rate = 0.3
    reads = [file.read_later(start, 1 << 17) for start in range(0, file.size, 1 << 17)]
    assert b"".join(read() for read in reads) == CONTENT

    class Outage(list):
        def append(self, request):
            super().append(request)
            place.server.status = 503 if len(self) < 4 else None

    place.server.fault_rate, place.server.requests = 0, Outage()
    assert file.read() == CONTENT
    assert file.read() == CONTENT
    assert natively(place.server)


def test_an_early_read_that_failed_unseen_is_made_again(tmp_path):
    (tmp_path / "x").write_bytes(CONTENT)
    with WebServer(tmp_path) as server:
        [file] = expand(f"{server.url}/x")
        server.status, before = 403, set(fetch._running)
        first, second = (file.read_later(offset, 4) for offset in (0, 4))
        with pytest.raises(PermissionError):
            first()
        wait(fetch._running - before)
        server.status = None
        assert first() + second() == CONTENT[:8]


def test_a_look_up_outlasts_an_outage_once_the_host_has_answered(tmp_path, caplog):
    (tmp_path / "x").write_bytes(b"a")
    with WebServer(tmp_path) as server:
        [file] = expand(f"{server.url}/x")
        server.status = 429
        for suffix in (".jdindex", ".idx"):
            with pytest.raises(ConnectionError, match="failed 11 times"):
                file.read_beside(suffix)
    assert caplog.text.count("Trying") == 1


def test_retry_after_holds_for_every_request(place):
    [file] = expand(f"{place.url}/x", place.options)
    server, times = place.server, []

    class Limited(list):
        def append(self, request):
            if request[1].endswith("x"):  # and not the listing that gcsfs may have left behind
                times.append(time.monotonic())
                server.status = 429 if times[-1] < times[0] + 0.2 else None

    server.status_headers, server.requests = {"Retry-After": "0.2"}, Limited()
    first = file.fetch(0, 9)
    while not (first.done() or file._place._retrier._not_before > time.monotonic()):
        time.sleep(0.001)
    assert file.read(9, 9) == CONTENT[9:18]
    assert first.result() == CONTENT[:9]
    assert len(times) <= 4  # obstore's cannot be told why it failed


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"Retry-After": "7"}, 7),
        ({"Retry-After": "86400"}, 600),
        ({"Retry-After": "soon"}, 0),
        ({"Retry-After": formatdate(1030, usegmt=True)}, 30),
        ({"RateLimit": '"resolvers";r=0;t=55'}, 55),
        ({"RateLimit": '"resolvers";r=10;t=55'}, 0),
    ],
)
def test_pauses(monkeypatch, headers, seconds):
    monkeypatch.setattr(retry, "time", SimpleNamespace(time=lambda: 1000))
    (error := OSError()).headers = headers
    assert retry.pause_of(error) == seconds


@pytest.mark.parametrize("place", ["s3"], indirect=True)
def test_obstore_signs_with_the_credentials_of_a_profile(place, tmp_path, monkeypatch):
    class Guarded(S3):
        def serve(self, name):
            signed = "Credential=MINE/" in self.headers["Authorization"]
            is_known = signed and self.headers["X-Amz-Security-Token"] == "ticket"
            return super().serve(name) if is_known else self.reply(403)

    lines = "aws_access_key_id=MINE", "aws_secret_access_key=dummy", "aws_session_token=ticket"
    (tmp_path / "keys").write_text("\n".join(["[work]", *lines]))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    monkeypatch.setenv("AWS_ENDPOINT_URL", place.server.url)
    place.server.RequestHandlerClass = Guarded
    assert expand("s3://data/x", {"profile": "work"})[0].read() == CONTENT
    assert natively(place.server)


@pytest.mark.parametrize("place", ["gs"], indirect=True)
def test_obstore_sends_googles_token_as_it_is_renewed(place):
    class Guarded(GoogleStorage):
        def serve(self, name):
            is_known = self.headers["Authorization"] == f"Bearer {token}"
            return super().serve(name) if is_known else self.reply(403)

    place.server.RequestHandlerClass, token = Guarded, "first"
    # Of a bare string, gcsfs would ask Google when it expires.
    credentials = Credentials(token, expiry=datetime(2999, 1, 1))
    [file] = expand("gs://data/x", place.options | {"token": credentials})
    for token in ("first", "second"):
        credentials.token = token
        assert file.read() == CONTENT
        assert natively(place.server)


@pytest.mark.parametrize("place", ["gs"], indirect=True)
@pytest.mark.parametrize("failure", [RefreshError, TransportError])
def test_a_read_outlasts_failures_to_renew_googles_token(place, failure):
    class Flaky(Credentials):
        def refresh(self, request):
            if failures:
                raise failures.pop()
            self.expiry = datetime(2999, 1, 1)

    failures, credentials = [], Flaky("first", expiry=datetime(2999, 1, 1))
    [file] = expand("gs://data/x", place.options | {"token": credentials})
    failures, credentials.expiry = [failure("down")] * 4, datetime(2000, 1, 1)
    assert file.read() == CONTENT
    assert not failures


@pytest.mark.parametrize("place", ["http", "s3", "gs"], indirect=True)
def test_an_option_that_obstore_lacks_keeps_it_out(place):
    option = {
        "s3": {"client_kwargs": {"verify": False}},
        "gs": {"session_kwargs": {"headers": {"A": "b"}}},
    }.get(place.url[:2], {"cookies": {"a": "b"}})
    assert expand(f"{place.url}/x", place.options | option)[0].read() == CONTENT
    assert not natively(place.server)


def test_obstore_is_given_up_where_it_never_works(tmp_path):
    class Choosy(Handler):
        def serve(self, name):
            return self.reply(403) if natively(self.server) else super().serve(name)

    (tmp_path / "x").write_bytes(CONTENT)
    with WebServer(tmp_path, handler=Choosy) as server:
        [file] = expand(f"{server.url}/x")
        assert all(file.read() == CONTENT for _ in range(6))
        assert server.requests.count(("GET", "x")) == 6 + 3


@pytest.mark.parametrize("options", [None, {"client_kwargs": {"raise_for_status": True}}])
def test_a_signed_url_allows_only_get(tmp_path, options):
    class Signed(Handler):
        def serve(self, name):
            is_signed = self.command == "GET" and self.query == {"Signature": "a+b/="}
            return super().serve(name) if is_signed else self.reply(403)

    (tmp_path / "x").write_bytes(CONTENT)
    (tmp_path / "empty").touch()
    with WebServer(tmp_path, handler=Signed) as server:
        urls = [f"{server.url}/{x}?Signature=a%2Bb%2F%3D" for x in ("empty", "x")]
        empty, file = expand(urls, options)
        assert (empty.size, file.size, server.bytes_sent) == (0, len(CONTENT), 1)
        assert file.read(3, 4) == CONTENT[3:7]
        assert file.read() == CONTENT
        assert natively(server) == (not options)


@pytest.mark.parametrize("place", ["gs"], indirect=True)
@pytest.mark.parametrize("on_the_web", [False, True])
def test_objects_that_the_server_would_inflate(place, on_the_web):
    records = random_records(300, 2000)
    (place.folder / "encoded").mkdir()
    (place.folder / "encoded/x").write_bytes(stored := gzip.compress(framed(records), 0))
    url, options = (f"{place.server.url}/data", None) if on_the_web else (place.url, place.options)
    [file] = expand(f"{url}/encoded/x", options)
    assert (file.read(5, 9), file.read(), file.content()) == (stored[5:14], stored, framed(records))
    assert list(jd.tfrecord(f"{url}/encoded/x", storage_options=options)) == records


def test_every_request_goes_through_a_proxy(place, monkeypatch):
    handler = place.server.RequestHandlerClass
    with WebServer(place.server.folder, handler=handler) as proxy:
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("http_proxy", proxy.url)
        assert expand(f"{place.url}/x*", place.options)[0].read() == CONTENT
        assert natively(proxy)
    assert not place.server.requests


def test_the_host_in_a_url_reaches_the_client(monkeypatch):
    class Cluster(MemoryFileSystem):
        """As HDFS's client does, it leaves the host out of its names."""

        def __init__(self, host, **options):
            super().__init__(**options)
            self.store, self.pseudo_dirs = {}, [""]
            self.pipe_file("/a/x", host.encode())

        @classmethod
        def _strip_protocol(cls, path):
            return fsspec.utils.infer_storage_options(path)["path"].rstrip("/")

        @staticmethod
        def _get_kwargs_from_urls(path):
            return {"host": fsspec.utils.infer_storage_options(path)["host"]}

    monkeypatch.setitem(sys.modules["fsspec.registry"]._registry, "hdfs", Cluster)
    files = expand(["hdfs://one:80/a/x", "hdfs://two/a/x", "hdfs://three/*/x*"])
    assert [file.read() for file in files] == [b"one", b"two", b"three"]
    assert files[2].path == "hdfs://three/a/x"


def test_the_hub_is_asked_little_and_for_one_commit(tmp_path, monkeypatch):
    class Cdn(Handler):
        def serve(self, name):
            is_signed = self.path.endswith(f"?a=%2F%3D&Signature={server.signature}")
            has_token = "Authorization" in self.headers
            return super().serve(name) if is_signed and not has_token else self.reply(403)

    (first := tmp_path / "1" / NAME).mkdir(parents=True)
    records = write_shards(first, [1000, 1000, 1], 900)
    with WebServer(tmp_path, handler=Hub) as server, WebServer(tmp_path, handler=Cdn) as cdn:
        server.cdn, server.signature = cdn.url, "a"
        options = {"endpoint": server.url, "token": "SESAME"}
        monkeypatch.setattr(hub, "_BRANCH_SECONDS", 60)
        dataset = jd.tfrecord(f"hf://datasets/me/data/{NAME}/x-{{0..2}}", storage_options=options)
        assert list(dataset) == records
        # The branch, two pages, and where each file is.
        assert len([each for each in server.requests if each[1][-3:] != "x-2"]) == 1 + 2 + 2

        (tmp_path / "2").mkdir()
        (tmp_path / "2/x").write_bytes(CONTENT)
        server.signature = "b"
        assert list(pickle.loads(pickle.dumps(dataset))) == records
        monkeypatch.setattr(hub, "_BRANCH_SECONDS", 0)
        for path in ("data/*", "data@2/x", "data@~parquet/**", "data@refs%2Fconvert%2Fparquet/x"):
            [file] = expand(f"hf://datasets/me/{path}", options)
            assert file.read() == CONTENT
            assert natively(cdn)
        with pytest.raises(FileNotFoundError):
            expand("hf://datasets/me/data@1/x", options)
        with pytest.raises(PermissionError):
            expand("hf://datasets/me/data/x", options | {"token": False})


def test_look_ahead_waits_its_turn_until_it_is_needed(monkeypatch):
    monkeypatch.setattr(fetch, "_MOST_RUNNING", 1)
    monkeypatch.setattr(fetch, "_running", set())
    started = {}

    def start(name, ahead=True):
        return fetch.Fetch(lambda: started.setdefault(name, Future()), ahead)

    fetches = {name: start(name) for name in "abcd"}
    start("urgent", ahead=False)
    fetches["d"].hurry()
    fetches["b"].cancel()
    assert list(started) == ["a", "urgent", "d"]
    for name in ("a", "urgent", "d", "c"):
        started[name].set_result(name)
    assert [fetches[name].result() for name in "acd"] == ["a", "c", "d"]
    assert "b" not in started


def test_a_program_ends_cleanly_with_reads_on_their_way(tmp_path):
    program = """if True:
        import atexit, sys, jaxdata.storage.files as files
        atexit.register(lambda: print(len(sys.modules["jaxdata.storage.clients.native"]._futures)))
        [file] = files.expand(sys.argv[1])
        [file.read_later(0, 1 << 18) for _ in range(1000)][50]()
    """
    (tmp_path / "x").write_bytes(CONTENT)
    with WebServer(tmp_path) as server:
        ended = subprocess.run(
            [sys.executable, "-c", program, f"{server.url}/x"], capture_output=True
        )
        assert (ended.returncode, ended.stdout, ended.stderr) == (0, b"0\n", b"")
        assert server.agents[1].startswith("object_store")


@pytest.fixture
def mount(tmp_path, monkeypatch):
    """Makes `tmp_path` seem to lie on a file system of some type."""

    def mount(kind):
        device = f"{os.major(tmp_path.stat().st_dev)}:{os.minor(tmp_path.stat().st_dev)}"
        (tmp_path / "mounts").write_text(f"36 35 {device} / /mnt rw shared:1 - {kind} a:/b rw\n")
        mounts.is_networked.cache_clear()

    monkeypatch.setattr(mounts, "_MOUNTS", tmp_path / "mounts")
    yield mount
    mounts.is_networked.cache_clear()


@pytest.mark.parametrize("kind", ["nfs4", "lustre", "fuse.gcsfuse", "ext4", "fuse.fuse-overlayfs"])
def test_mounts_are_told_by_their_type(tmp_path, mount, kind):
    mount(kind)
    [file] = expand(tmp_path / "mounts")
    assert (file.distant, file.remote) == (kind not in ("ext4", "fuse.fuse-overlayfs"), False)
    assert file.read_later(3, 2)() == b"35"


@pytest.mark.parametrize("kind", ["tfrecord", "parquet", "text", "array_record"])
def test_a_mount_is_read_on_other_threads_and_changes_no_batch(tmp_path, mount, monkeypatch, kind):
    records = [b"%05d" % number for number in range(200)]
    if kind == "array_record":
        write_array_record(tmp_path / "x", records)
    elif kind == "parquet":
        pq.write_table(pa.table({"n": records}), tmp_path / "x", row_group_size=50)
    else:
        (tmp_path / "x").write_bytes(b"\n".join(records) if kind == "text" else framed(records))

    def epoch():
        dataset = getattr(jd, kind)(tmp_path / "x")
        loader = jd.Loader(dataset, 50, shuffle=jd.ShardShuffle(16, 2), sharding="host")
        return list(loader), loader.get_state()

    def noted(*arguments):
        threads.add(threading.current_thread().name.partition("_")[0])
        return read(*arguments)

    batches, state = epoch()
    mount("nfs")
    threads, read = set(), LocalFile._read
    monkeypatch.setattr(LocalFile, "_read", noted)
    mounted_batches, mounted_state = epoch()
    assert_same(mounted_batches, batches)
    assert mounted_state == state
    assert "mount-reader" in threads or kind == "array_record"  # which its own library reads
