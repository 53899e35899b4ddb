import hashlib
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from jaxdata import DataError
from jaxdata.storage import file as file_module
from jaxdata.storage.atomic import atomic_write, build_once, clear_abandoned
from jaxdata.storage.file import LocalFile
from jaxdata.storage.files import expand

NAMES = ["b-00000-of-00002", "b-00001-of-00002", "a-09.tar", "a-10.tar", "a-11.tar", "c[1], é"]


@pytest.fixture(params=["plain", "with space, [brackets], {a,b} and ü"])
def folder(tmp_path, request):
    folder = tmp_path / request.param
    (folder / "a-folder").mkdir(parents=True)
    for name in [*NAMES, "a-09.tar.jdindex", "a-folder/deep"]:
        (folder / name).write_text(name, "utf-8")
    return folder


@pytest.mark.parametrize(
    ("pattern", "numbers"),
    [
        ("a-*", [2, 3, 4]),
        ("a-1[01].tar", [3, 4]),
        ("b@2", [0, 1]),
        ("a-{09..11}.tar", [2, 3, 4]),
        ("a-{11,09}.tar", [4, 2]),
        ("{b,a}-0*", [0, 1, 2]),
        ("c[1], é", [5]),
    ],
)
def test_patterns(folder, pattern, numbers):
    expected = [str(folder / NAMES[number]) for number in numbers]
    for spelling in (folder / pattern, f"file://{folder}/{pattern}", iter([folder / pattern])):
        assert [file.path for file in expand(spelling)] == expected


def test_entries_keep_their_order(folder, monkeypatch):
    monkeypatch.chdir(folder)
    expected = [str(folder / name) for name in [*NAMES[:2], NAMES[3], "a-folder/deep"]]
    for files in ("b-*, a-{10..10}.tar,**/deep", ["b@2", "a-10.tar,a-folder/deep"]):
        assert [file.path for file in expand(files)] == expected


def test_globs_joined_by_commas_in_a_folder_with_a_comma(folder):
    found = expand(f"{folder}/b-*,{folder}/a-09.tar")
    assert [file.path for file in found] == [str(folder / name) for name in NAMES[:3]]


@pytest.mark.parametrize(
    ("pattern", "kind", "words"),
    [
        ("z*", FileNotFoundError, r"No file matches 'z\*'. The working folder is"),
        ("b@3", FileNotFoundError, "b-00000-of-00003', which 'b@3' stands for"),
        ("a-{09..12}.tar", FileNotFoundError, "a-12.tar"),
        ("a-*,z*", FileNotFoundError, r"No file matches 'z\*'"),
        ("a-folder", IsADirectoryError, r"a-folder/\*"),
        ("a-{0..99999999999}", ValueError, "must stand for 1 to"),
        ([], ValueError, "empty"),
        (3, TypeError, "must be a path"),
    ],
)
def test_mistakes(folder, monkeypatch, pattern, kind, words):
    monkeypatch.chdir(folder)
    with pytest.raises(kind, match=words):
        expand(pattern)


def test_a_set_has_one_order_in_every_process(folder):
    paths = [str(folder / name) for name in NAMES]
    assert [file.path for file in expand(set(paths))] == sorted(paths)


def test_a_glob_refuses_two_sets_of_shards_of_one_name(folder):
    (folder / "b-00000-of-00001").touch()
    with pytest.raises(ValueError, match=r"two sets of shards .*'b-\*-of-00001' and .*00002'"):
        expand(folder / "b-*")
    assert len(expand([folder / "b@1", folder / "b-*-of-00002"])) == 3


def test_a_broken_link_is_not_left_out(folder):
    (folder / "a-12.tar").symlink_to("gone")
    with pytest.raises(FileNotFoundError, match=r"a-12\.tar"):
        expand(folder / "a-*")


def test_local_files_need_no_fsspec(tmp_path):
    program = "import sys, jaxdata.storage.files as f; f.expand(f.__file__); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"fsspec", "numba"} & set(modules)


def test_reads(tmp_path, monkeypatch, caplog):
    (tmp_path / "x").write_bytes(b"0123456789")
    file = pickle.loads(pickle.dumps(LocalFile.at(tmp_path / "x")))
    assert [file.read(2, 3), file.read(8, 9), file.read(11)] == [b"234", b"89", b""]
    monkeypatch.setattr(file_module, "_SLOW_SECONDS", -1)
    file.read()
    assert f"A read of {file.path} took" in caplog.text
    os.truncate(file.path, 5)
    with pytest.raises(DataError, match="has changed"):
        file.read(0, 1)


def test_a_failed_write_leaves_the_old_file(tmp_path):
    path = tmp_path / "new" / "x"
    with atomic_write(path) as stream:
        stream.write(b"old")
    with pytest.raises(OSError, match="full"), atomic_write(path) as stream:
        stream.write(b"new")
        raise OSError("full")
    assert [each.read_bytes() for each in path.parent.iterdir()] == [b"old"]


@pytest.mark.parametrize("size", [0, 5, 4096, 5000, 1 << 16, 100_000])
def test_a_sample_is_of_both_ends(tmp_path, size):
    (tmp_path / "x").write_bytes(content := os.urandom(size))
    expected = hashlib.sha256(content[:4096] + content[-4096:]).hexdigest()[:32]
    assert LocalFile.at(tmp_path / "x").sample() == expected


def replace_with_a_twin(path):
    (twin := path.with_name("twin")).write_bytes(path.read_bytes())
    os.utime(twin, ns=(0, path.stat().st_mtime_ns))
    twin.replace(path)


@pytest.mark.parametrize(
    ("change", "passing"),
    [
        (lambda path: None, {"listed", "closed", "open", "writable"}),
        (lambda path: os.utime(path, (1, 1)), {"writable"}),
        (lambda path: os.truncate(path, 20), {"writable"}),
        (lambda path: os.truncate(path, 2), set()),
        (os.remove, {"open", "writable"}),
        (replace_with_a_twin, {"listed", "open", "writable"}),
    ],
)
def test_what_counts_as_a_change(tmp_path, change, passing):
    (path := tmp_path / "x").write_bytes(b"0123456789")
    files = {
        "listed": (LocalFile.at(path), False),
        "closed": (LocalFile.held(path, writable=False), False),
        "open": (LocalFile.held(path, writable=False), True),
        "writable": (LocalFile.held(path, writable=True), True),
    }
    change(path)
    for name, (file, is_open) in files.items():
        if name in passing:
            file.check(is_open=is_open)
        else:
            with pytest.raises(DataError, match="has changed"):
                file.check(is_open=is_open)


@pytest.mark.parametrize("inner", ["", "a/b"])
def test_a_path_is_built_once_and_whole(tmp_path, inner):
    target, builds = tmp_path / "new" / "x.1", []

    def build(path):
        (path / inner).parent.mkdir(parents=True, exist_ok=True)
        (path / inner).write_bytes(b"whole")
        builds.append(target.exists())
        if len(builds) == 1:
            raise OSError("full")

    with pytest.raises(OSError, match="full"):
        build_once(target, build)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(build_once, [target] * 4, [build] * 4))
    assert builds == [False, False]
    assert (target / inner).read_bytes() == b"whole"
    assert set(os.listdir(target.parent)) <= {"x.1", "x.1.lock"}


def test_a_build_clears_what_a_killed_one_left(tmp_path):
    program = (
        "import os, sys, pathlib, jaxdata.storage.atomic as a\n"
        "a.build_once(pathlib.Path(sys.argv[1]), lambda path: (path.mkdir(), os._exit(0)))"
    )
    subprocess.check_call([sys.executable, "-c", program, tmp_path / "x"])
    assert len(list(tmp_path.glob(".*"))) == 1
    build_once(tmp_path / "x", os.mkdir)
    assert not list(tmp_path.glob(".*"))


def test_a_build_on_another_machine_is_left_alone_while_it_writes(tmp_path):
    (folder := tmp_path / ".x.jdpartial").mkdir()
    (folder / "lock").write_text("another machine")
    clear_abandoned(tmp_path)
    os.utime(folder / "lock", (1, 1))
    clear_abandoned(tmp_path)
    assert not folder.exists()


def test_a_long_read_is_made_in_parts(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxdata.storage.file.MOST_PREAD_BYTES", 4)
    (tmp_path / "x").write_bytes(content := bytes(range(20)))
    [file] = expand(tmp_path / "x")
    assert [file.read(3, length) for length in (8, 9, 99)] == [content[3:n] for n in (11, 12, 20)]
