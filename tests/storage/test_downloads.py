import errno
import hashlib
import io
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest import mock

import pytest
from contract import assert_same
from small_datasets import write_cifar10, write_mnist
from tqdm import tqdm

import jaxdata as jd
from jaxdata.formats.cifar import _CIFAR10
from jaxdata.formats.mnist import _MNIST
from jaxdata.storage import downloads
from jaxdata.storage.downloads import Download

CONTENT = bytes(range(256)) * 1000
CHECKSUMS = {"file": hashlib.sha256(CONTENT).hexdigest()}
FETCH = f"""if True:
    from jaxdata.storage.downloads import Download
    print("ready", flush=True)
    with Download("set", [], {CHECKSUMS}).fetched("file") as [file]:
        print(len(file.read_bytes()))
"""


class Mirror(BaseHTTPRequestHandler):
    """Serves `server.files`. Half way through a reply it waits for `server.may_finish`."""

    def do_GET(self):
        self.server.requests.append(self.path)
        content = self.server.files.get(self.path)
        if content is None:
            self.send_error(404)
            return
        self.send_response(200)
        self.send_header("Content-Length", str(len(content) + ("cut" in self.path)))
        self.end_headers()
        self.wfile.write(content[: len(content) // 2])
        self.server.half_sent.set()
        self.server.may_finish.wait()
        self.wfile.write(content[len(content) // 2 :])

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as server:
        server.files, server.requests = {"/set/file": CONTENT}, []
        server.half_sent, server.may_finish = threading.Event(), threading.Event()
        server.may_finish.set()
        server.handle_error = lambda *_: None  # a killed client breaks its connection
        server.url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("JAXDATA_MIRROR", server.url)
        monkeypatch.setenv("JAXDATA_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.may_finish.set()
        server.shutdown()


def fetch(mirrors=()):
    with Download("set", mirrors, CHECKSUMS).fetched("file") as [file]:
        return file.read_bytes()


def kept(tmp_path):
    return [
        file.name
        for file in (tmp_path / "cache/downloads/set").rglob("*")
        if file.suffix != ".lock"
    ]


def publish(server, monkeypatch, download, folder):
    for file in folder.iterdir():
        content = server.files[f"/{download.name}/{file.name}"] = file.read_bytes()
        assert file.name in download.checksums
        monkeypatch.setitem(download.checksums, file.name, hashlib.sha256(content).hexdigest())


def test_mnist_downloads_each_split_once_when_it_is_used(server, monkeypatch, tmp_path):
    rows = write_mnist(tmp_path / "files")
    publish(server, monkeypatch, _MNIST.download, tmp_path / "files")
    for _ in range(2):
        assert_same(jd.mnist().test.to_numpy(), rows["test"])
    assert [path.split("-")[0] for path in server.requests] == ["/mnist/t10k"] * 2
    assert len(jd.mnist(valid=4).train) == 16


def test_cifar_downloads_its_archive(server, monkeypatch, tmp_path):
    rows = write_cifar10(tmp_path / "batches", "binary")
    shutil.make_archive(tmp_path / "files/cifar-10-binary", "gztar", tmp_path, "batches")
    publish(server, monkeypatch, _CIFAR10.download, tmp_path / "files")
    assert_same({name: split.to_numpy() for name, split in jd.cifar10().items()}, rows)
    assert len(server.requests) == 1


def test_bad_mirrors_are_passed_over(server, monkeypatch, tmp_path):
    monkeypatch.delenv("JAXDATA_MIRROR")
    server.files |= {"/page/file": b"<html>Sign in</html>", "/cut/file": CONTENT}
    bad = [f"{server.url}/{name}/" for name in ("absent", "page", "cut")]
    with pytest.raises(OSError, match=r"(?s)404.*SHA256.*IncompleteRead.*JAXDATA_MIRROR"):
        fetch(bad)
    assert kept(tmp_path) == []
    assert fetch([*bad, f"{server.url}/set/"]) == CONTENT


def test_a_users_mirror_is_the_only_one(server):
    del server.files["/set/file"]
    with pytest.raises(OSError, match="404"):
        fetch([f"{server.url}/public/"])
    assert server.requests == ["/set/file"]


@pytest.mark.parametrize("form", ["http://me:SESAME@{}", "http://{}/?token=SESAME"])
def test_a_mirrors_secret_is_sent_and_never_shown(server, monkeypatch, tmp_path, capfd, form):
    monkeypatch.setenv("JAXDATA_MIRROR", form.format(server.url.removeprefix("http://")))
    server.files = {}
    with pytest.raises(OSError, match=r"/set/file.*404") as caught:
        fetch()
    assert "SESAME" not in str([caught.value, caught.value.__context__, capfd.readouterr()])
    server.files["/set/file" + "?token=SESAME" * ("?" in form)] = CONTENT
    assert fetch() == CONTENT


def test_a_damaged_copy_is_fetched_again(server, tmp_path):
    fetch()
    (tmp_path / "cache/downloads/set/file").write_bytes(CONTENT[:-1])
    assert fetch() == CONTENT
    assert len(server.requests) == 2


def test_a_cache_that_cannot_be_made(server, tmp_path, caplog):
    (tmp_path / "cache").touch()
    assert fetch() == CONTENT
    assert "Set JAXDATA_CACHE" in caplog.text


def test_a_cache_with_no_room(server, tmp_path, caplog):
    (folder := tmp_path / "cache/downloads/set").mkdir(parents=True)
    original = Path.replace

    def replace(path, target):
        if target.parent == folder:
            raise OSError(errno.EDQUOT, "Disk quota exceeded")
        return original(path, target)

    with mock.patch.object(Path, "replace", replace):
        assert fetch() == CONTENT
    assert "quota exceeded" in caplog.text and kept(tmp_path) == []


def test_the_bar_counts_to_the_files_size(server, monkeypatch):
    drawn = io.StringIO()
    monkeypatch.setattr(
        downloads, "progress_bar", lambda _, total, unit: tqdm(total=total, file=drawn)
    )
    monkeypatch.setattr(tqdm, "monitor_interval", 0)
    fetch()
    assert "256000/256000" in drawn.getvalue()


def test_processes_wait_for_one_another_and_outlive_a_kill(server, tmp_path):
    def start():
        return subprocess.Popen([sys.executable, "-c", FETCH], stdout=subprocess.PIPE, text=True)

    server.may_finish.clear()
    with start() as victim:
        assert server.half_sent.wait(60)
        others = [start(), start()]
        for other in others:
            other.stdout.readline()
        assert "file" not in kept(tmp_path)
        victim.kill()
    server.may_finish.set()
    assert [other.communicate()[0] for other in others] == ["256000\n"] * 2
    assert len(server.requests) == 2
    assert kept(tmp_path) == ["file"]
