import os
import struct
import tracemalloc
import unicodedata
import zipfile

import numpy as np
import pytest
from bucket_servers import Pages
from contract import assert_same, check_dataset
from mutations import fuzz, mutated, rewrite
from web_server import WebServer
from zip_files import write_zip

import jaxdata as jd
from jaxdata.storage import archive

CONTENT = {
    "set/b 1,2.txt": b"b" * 300,
    "set/a[1].txt": b"brackets",
    "set/a1.txt": b"",
    "set/sub/é#%20.bin": bytes(range(256)),
    "set/.hidden.txt": b"hidden",
    "notes.md": b"notes",
}
NAMES = ["sub/é#%20.bin", "a[1].txt", "b 1,2.txt", "a1.txt", "a[1].txt"]


@pytest.fixture(params=["folder", "zip", "web folder", "web zip"])
def root(request, tmp_path):
    for name, content in CONTENT.items():
        (tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "data" / name).write_bytes(content)
    write_zip(tmp_path / "data.zip", CONTENT)
    name = "data.zip" if "zip" in request.param else "data"
    with WebServer(tmp_path, handler=Pages) as server:
        yield f"{server.url if 'web' in request.param else tmp_path}/{name}"


def test_names_keep_their_order_wherever_the_root_is(root):
    dataset = jd.files(np.array(NAMES), root=f"{root}/set")
    assert check_dataset(dataset).tolist() == [CONTENT[f"set/{name}"] for name in NAMES]
    assert dataset.locate(3) == (f"{root}/set/a1.txt", 0)
    assert list(jd.files("./notes.md", root=root)) == list(jd.files(f"{root}/notes.md"))
    with pytest.raises(FileNotFoundError, match=r"set/c\.txt"):
        jd.files(["a1.txt", "c.txt"], root=f"{root}/set/")


@pytest.mark.parametrize(
    ("pattern", "lengths"),
    [("*/*.txt", [0, 8, 300]), ("**/*.{md,bin}", [5, 256]), ("set/**", [0, 8, 300, 256])],
)
def test_globs_mean_the_same_everywhere(root, pattern, lengths):
    assert list(map(len, jd.files(pattern, root=root))) == lengths
    assert list(map(len, jd.files(f"{root}/{pattern}"))) == lengths


def test_wrong_names_are_explained(tmp_path):
    path = write_zip(tmp_path / "x.zip", CONTENT)
    with pytest.raises(FileNotFoundError, match=r"such as \['set/a1.txt'\]"):
        jd.files(["a1.txt"], root=path)
    with pytest.raises(TypeError, match="entry 1 is a float"):
        jd.files(["a1.txt", np.nan], root=path)
    with pytest.raises(ValueError, match="empty"):
        jd.files([], root=path)
    assert jd.files(path)[0] == path.read_bytes()


def test_zips_from_macos_and_windows_read_as_clean_ones(tmp_path):
    decomposed = unicodedata.normalize("NFD", "café").encode()
    members = {
        "pets/": b"",
        "pets/AAAAAA.txt": b"mac",
        "__MACOSX/pets/._AAAAAA.txt": b"fork",
        "pets/.DS_Store": b"litter",
        "pets\\sub\\Z.txt": b"windows",
        "pets\\sub\\Thumbs.db": b"litter",
    }
    raw = write_zip(tmp_path / "x.zip", members).read_bytes()
    # Neither marks its names as UTF-8, and Windows uses the code page of DOS.
    raw = raw.replace(b"AAAAAA", decomposed).replace(b"Z.txt", "ü.txt".encode("cp437"))
    (path := tmp_path / "x.zip").write_bytes(b"a self-extracting stub" + raw)
    assert list(jd.files("**", root=path)) == [b"mac", b"windows"]
    names = ["sub/ü.txt", "sub\\ü.txt", "café.txt", f"{decomposed.decode()}.txt"]
    assert list(jd.files(names, root=path / "pets")) == [b"windows"] * 2 + [b"mac"] * 2


def test_stored_zip64_and_repeated_members(tmp_path, monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 2)
    members = [("a", b"old"), ("b", b"bbbb"), ("a", b"new")]
    path = write_zip(tmp_path / "no extension", members, zipfile.ZIP_STORED)
    assert list(jd.files("*", root=path)) == [b"new", b"bbbb"]


def test_a_remote_zip_is_fetched_ahead_and_once(tmp_path):
    rng = np.random.default_rng(0)
    members = {f"{n}.bin": rng.bytes(20_000) for n in range(100)}
    size = write_zip(tmp_path / "x.zip", members, zipfile.ZIP_STORED).stat().st_size
    with WebServer(tmp_path, handler=Pages) as server:
        dataset = jd.files(rng.permutation(list(members)), root=f"{server.url}/x.zip?sig=secret")
        assert dataset.source.lookahead and "secret" not in dataset.locate(0).file
        loader = jd.Loader(dataset, 10, shuffle=True, sharding="host")
        assert {row for batch in loader for row in batch} == set(members.values())
        assert server.bytes_sent < 1.1 * size and len(server.requests) < 20


def test_a_damaged_member_is_named_or_substituted(tmp_path):
    path = write_zip(tmp_path / "x.zip", {"a": b"good", "b": b"fine"}, zipfile.ZIP_STORED)
    path.write_bytes(path.read_bytes().replace(b"fine", b"fire"))
    with pytest.raises(jd.DataError, match=r"x\.zip/b.*checksum"):
        jd.files("*", root=path).to_numpy()
    assert list(jd.files("*", root=path, on_error="substitute")) == [b"good"] * 2


def patched(path, offset, layout, value):
    """Changes a field in the directory's last entry."""
    raw = bytearray(path.read_bytes())
    struct.pack_into(layout, raw, raw.rindex(b"PK\x01\x02") + offset, value)
    path.write_bytes(raw)


@pytest.mark.parametrize(
    ("field", "message"),
    [
        ((8, "<H", 1), "'b' is encrypted"),
        ((10, "<H", 9), "'b' is compressed in another way"),
        ((24, "<I", 2**30 + 1), "'b' is over the limit of 1,073,741,824 bytes"),
        ((24, "<I", 2**28), "the limit is 100 times its own size"),
        ((42, "<I", 0), "overlap"),
        ((0, "<I", 0), "no zip archive"),
    ],
)
def test_what_cannot_be_read_is_refused_on_opening(tmp_path, field, message):
    patched(path := write_zip(tmp_path / "x.zip", {"a": b"a", "b": b"b"}), *field)
    with pytest.raises(jd.DataError, match=message):
        jd.files("*", root=path)


def test_inflating_stops_at_the_size_that_was_checked(tmp_path, monkeypatch):
    path = write_zip(tmp_path / "x.zip", {"small": b"small", "zeros": bytes(8 << 20)})
    monkeypatch.setattr(archive, "ALWAYS_ALLOWED_BYTES", 1 << 20)
    with pytest.raises(jd.DataError, match="inflate to 8,388,608 bytes"):
        jd.files("zeros", root=path)
    assert jd.files("small", root=path)[0] == b"small"
    patched(path, 24, "<I", 100)
    dataset = jd.files("zeros", root=path)
    tracemalloc.start()
    with pytest.raises(jd.DataError, match="does not match its size"):
        dataset[0]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1 << 20


def test_a_state_follows_the_order_of_the_names(root):
    def loader(names):
        dataset = jd.files(names, root=f"{root}/set")
        return jd.Loader(dataset, 2, shuffle=True, epochs=None, sharding="host")

    (first := loader(NAMES)).seek(7)
    (second := loader(NAMES)).set_state(first.get_state())
    assert_same(next(iter(second)), first.batch_at(7))
    with pytest.raises(ValueError, match="data"):
        loader(NAMES[::-1]).set_state(first.get_state())


def test_a_table_is_unpacked_once_and_only_into_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXDATA_CACHE", str(tmp_path / "cache"))
    path = write_zip(tmp_path / "x.zip", {"a.csv": "n\n1\n", "up/../../../../b.csv": "n\n2\n"})
    assert jd.csv(f"{path}/a.csv").to_numpy()["n"].tolist() == [1]
    copy = jd.csv(path).source.files[0]
    assert copy == jd.csv(f"zip://a.csv::{path}").source.files[0]
    assert jd.csv(f"zip://../../../b.csv::{path}").locate(0).file.startswith(f"{tmp_path}/cache/")
    assert sorted(each.name for each in tmp_path.iterdir()) == ["cache", "x.zip"]
    write_zip(path, {"a.csv": "n\n30\n"})
    assert jd.csv(path).to_numpy()["n"].tolist() == [30]
    before = path.stat()
    write_zip(path, {"a.csv": "n\n40\n"})
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert list(jd.csv(path)) == [{"n": 40}]


def test_fuzz_zip(tmp_path):
    whole = write_zip(path := tmp_path / "x.zip", CONTENT).read_bytes()

    def attempt(rng):
        rewrite(path, mutated(whole, rng))
        try:
            rows = list(jd.files("**", root=path))
        except FileNotFoundError:  # No name is left.
            return
        assert set(rows) <= set(CONTENT.values())

    assert fuzz(attempt, 20_000, "x.zip")


def test_a_list_of_paths_or_patterns_leads_into_an_archive(tmp_path):
    path = write_zip(tmp_path / "x.zip", {"t/1.jpg": "a", "t/10.jpg": "b", "t/2.PNG": "c"})
    assert list(jd.files([f"{path}/t/2.*", f"{path}/t/1.*", f"{path}/t/10.jpg"])) == [
        b"c",
        b"a",
        b"b",
    ]


def test_an_archive_inside_another(tmp_path):
    members = {"train.zip": {"train/1.jpg": "a"}, "labels.csv.zip": {"labels.csv": "id\n1\n"}}
    inner = {name: write_zip(tmp_path / name, held).read_bytes() for name, held in members.items()}
    path = write_zip(tmp_path / "x.zip", inner)
    assert list(jd.files(["1.jpg"], root=path / "train.zip/train")) == [b"a"]
    assert list(jd.csv(path / "labels.csv.zip")) == [{"id": 1}]
    assert list(jd.files("train.zip", root=path)) == [inner["train.zip"]]


def test_an_archive_of_several_tables_is_not_read_as_one(tmp_path):
    path = write_zip(tmp_path / "x.zip", {"train.csv": "id\n1\n", "test.csv": "id\n2\n"})
    with pytest.raises(ValueError, match=r"holds 2 files.*train\.csv"):
        jd.csv(path)
    assert len(jd.csv(path / "*.csv")) == 2
    assert list(jd.csv([path / "train.csv", path / "test.csv"])) == [{"id": 1}, {"id": 2}]
    write_zip(tmp_path / "y.zip", {"train.csv": "id\n3\n"})
    with pytest.raises(ValueError, match="matches 2 archives"):
        jd.csv(f"zip://train.csv::{tmp_path}/*.zip")


def test_a_missing_name_is_shown_its_nearest(tmp_path):
    path = write_zip(tmp_path / "x.zip", {f"t/t/{n:03}.JPG": "" for n in range(20)})
    with pytest.raises(FileNotFoundError, match=r"such as \['t/t/007\.JPG'\]"):
        jd.files(["7.jpg"], root=path / "t")
