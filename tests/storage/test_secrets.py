"""No password, signature or token is shown, though each reaches the server."""

import json
import logging
import pickle
import socket
from base64 import b64encode

import numpy as np
import pytest
from token_files import numbered_documents, write_megatron
from web_server import Handler, WebServer

import jaxdata as jd
from jaxdata.cli import main
from jaxdata.storage import retry
from jaxdata.storage.files import expand
from jaxdata.storage.urls import shown

SECRET = "SESAME"
LOGIN = b64encode(f"me:{SECRET}".encode()).decode()
WAYS = {
    "login": (f"http://me:{SECRET}@{{}}", None),
    "signature": (f"http://{{}}?Expires=1&Signature={SECRET}", None),
    "unknown": (f"http://{{}}?a=b,c/d&ticket={SECRET}", None),
    "paths": (f"http://{{}}?acl=/a,/b~hmac={SECRET}", None),
    "header": ("http://{}", {"headers": {"Authorization": f"Bearer {SECRET}"}}),
}


class Guarded(Handler):
    def serve(self, name):
        sent = f"{self.path} {self.headers}"
        return super().serve(name) if SECRET in sent or LOGIN in sent else self.reply(401)

    def send_response(self, code):
        # Some servers repeat what they were sent.
        header = "" if LOGIN in str(self.headers) else self.headers["Authorization"]
        super().send_response(code, f"{self.path} {header}")


@pytest.fixture
def server(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(retry, "_FIRST_WAIT_SECONDS", 0)
    caplog.set_level(logging.DEBUG)
    jd.write_tfrecord(jd.from_arrays({"n": np.arange(4)}), tmp_path / "x")
    with WebServer(tmp_path, handler=Guarded) as server:
        server.host = server.url.removeprefix("http://")
        yield server
    assert_clean([record.getMessage() for record in caplog.get_records("call")])


def assert_clean(value):
    assert SECRET not in repr(value) and LOGIN not in repr(value)


def assert_fails_cleanly(kind, work):
    with pytest.raises(kind) as caught:
        work()
    errors = [caught.value]
    for error in errors:
        assert_clean([error, str(error), vars(error)])
        errors += filter(None, (error.__cause__, error.__context__))


@pytest.mark.parametrize("way", WAYS)
def test_failures(server, tmp_path, way):
    form, options = WAYS[way]

    def read(name, host=server.host):
        return jd.tfrecord(form.format(f"{host}/{name}"), storage_options=options)

    dataset = pickle.loads(pickle.dumps(read("x")))
    (tmp_path / "bad").write_bytes(bytes(99))
    assert_fails_cleanly(jd.DataError, lambda: read("bad"))
    for name in ("absent", "absent-*", "absent-{0..1}", "absent-{1..0}", "a,b"):
        assert_fails_cleanly((OSError, ValueError), lambda name=name: read(name))
    for server.status in (400, 403, 404, 500):
        assert_fails_cleanly((OSError, jd.DataError), lambda: dataset[0])
        for name in ("x", "x*"):
            assert_fails_cleanly(OSError, lambda name=name: read(name))
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        assert_fails_cleanly(OSError, lambda: read("x", f"127.0.0.1:{deaf.getsockname()[1]}"))
    assert_fails_cleanly(ValueError, lambda: read("x", "127.0.0.1:99999"))
    server.status = None
    assert len(dataset.to_numpy()) == 4
    assert_clean([dataset, dataset.locate(0), expand(form.format(f"{server.host}/x"), options)])


@pytest.mark.parametrize("way", WAYS)
def test_commands(server, capsys, way):
    form, options = WAYS[way]
    url, flags = form.format(f"{server.host}/x"), ["--storage-options", json.dumps(options or {})]
    assert [main([name, url, *flags]) for name in ("inspect", "verify")] == [0, 0]
    assert main(["index", url, *flags]) == 2  # This server takes no uploads.
    assert main(["inspect", url.replace("/x", "/absent"), *flags]) == 2
    assert main([url]) == main(["inspect", url, "--storage_options", flags[1]]) == 2
    assert_clean(capsys.readouterr())


@pytest.mark.parametrize("way", ["login", "signature"])
def test_a_partner_file_gets_the_same_secret(server, tmp_path, capsys, way):
    write_megatron(tmp_path / "corpus", numbered_documents([3, 4]))
    for name in ("corpus", "corpus.bin", "corpus.idx"):
        url = WAYS[way][0].format(f"{server.host}/{name}")
        assert len(jd.tokens(url)) == 2
        assert main(["verify", url]) == 0
    assert_clean(capsys.readouterr())


def test_readers_of_folders(server, tmp_path, capsys):
    url = WAYS["login"][0].format(server.host)
    for read in (jd.tfds, jd.image_folder, jd.mnist, jd.ArrayWriter):
        assert_fails_cleanly((OSError, ValueError), lambda read=read: read(f"{url}/toy"))
    rows = jd.from_arrays({"n": np.arange(4)})
    assert_fails_cleanly(ValueError, lambda: jd.write_tfrecord(rows, url))
    jd.write_tfrecord(rows, tmp_path / "toy/toy-train.tfrecord", shards=2)
    info = {"name": "toy", "splits": [{"name": "train", "shardLengths": ["2", "2"]}]}
    (tmp_path / "toy/dataset_info.json").write_text(json.dumps(info))
    assert len(jd.tfds(f"{url}/toy").train.to_numpy()["n"]) == 4
    assert main(["inspect", f"{url}/toy", "--format", "tfds"]) == 0
    assert_clean(capsys.readouterr())


def test_a_clients_complaint_about_its_options(server):
    options = {"headers": {"Authorization": f"Bearer {SECRET}\n"}}
    assert_fails_cleanly(ValueError, lambda: expand(f"{server.url}/x", options))
    assert_fails_cleanly(ValueError, lambda: expand(f"nothing://me:{SECRET}@127.0.0.1/x"))


def test_a_query_may_hold_an_at_sign():
    assert shown(f"http://host:80?user=me@here&ticket={SECRET}").startswith("http://host:80?...")


def test_s3(s3_options):
    options = s3_options | {"secret": SECRET, "token": SECRET}
    assert_fails_cleanly(FileNotFoundError, lambda: expand("s3://absent/x", options))
    options["endpoint_url"] = f"http://me:{SECRET}@127.0.0.1:99999"
    assert_fails_cleanly(RuntimeError, lambda: expand("s3://absent/x", options))


def test_a_renewed_signature_keeps_the_index(server):
    jd.tfrecord(f"{server.url}/x?X-Amz-Date=1&X-Amz-Signature={SECRET}1")
    sent = server.bytes_sent
    assert len(jd.tfrecord(f"{server.url}/x?X-Amz-Date=2&X-Amz-Signature={SECRET}2")) == 4
    assert server.bytes_sent == sent


@pytest.mark.parametrize("key", ["id", "token", "policy", "other"])
def test_a_query_tells_files_apart(tmp_path, key):
    class ByQuery(Handler):
        def serve(self, name):
            return super().serve(self.path[-1] + name.removeprefix("get"))

        def send_header(self, name, value):
            super().send_header(name, "same" if name == "ETag" else value)

    rows = {"1": [b"a", b"bcd"], "2": [b"abc", b"d"]}
    for name, records in rows.items():
        jd.write_tfrecord(jd.from_source(records), tmp_path / name)
    with WebServer(tmp_path, handler=ByQuery) as server:
        for name, records in rows.items():
            assert list(jd.tfrecord(f"{server.url}/get?{key}={name}")) == records


@pytest.mark.parametrize(
    ("url", "name"),
    [
        ("https://token@host/x@4", "https://host/x@4"),
        ("https://me:a@b@host:80/x", "https://host:80/x"),
        ("https://me:a/b?c@host/x", "https://me@host/x"),
        ("sftp://me:word@host/x", "sftp://me@host/x"),
        ("https://host/x?id=7&X-Goog-Signature=a", "https://host/x?id=7"),
        ("az://box/x?sv=1&se=2&sp=r&sig=a", "az://box/x"),
        ("https://host/x?Policy=a&Signature=b&Key-Pair-Id=c", "https://host/x"),
        ("github://owner:repository@main/x", None),
        ("abfs://box@account/x", None),
        ("http://host:80/x@4", None),
        ("s3://bucket/year=20??/x-?", None),
        ("/data/a:b@c?d=e", None),
    ],
)
def test_names(url, name):
    assert shown(url) == (name or url)
