"""A cache follows the files and variables that its functions read."""

import functools
import glob
import json
import os
import pickle
import shutil
import sqlite3
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from caches import NUMBERS, RARE, entries, replace

import jaxdata as jd
from jaxdata.views.cache import inputs


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def rarely(read):
    """The dataset in which only the rare row calls `read`, with a name that no code holds."""
    return NUMBERS.map(lambda row: int(read(f"n{row['x']}")) if row["x"] == RARE else 0)


OUTSIDE = {
    "variable": lambda row: replace(row, int(os.environ.get("MY_LIMIT", 5))),
    "getenv": lambda row, name="MY_LIMIT": replace(row, int(os.getenv(name, 5))),
    "file": lambda row: replace(row, int(Path("limit.txt").read_text())),
    "file in a variable": lambda row: replace(row, int(Path(os.environ["MY_FILE"]).read_text())),
}


@pytest.mark.parametrize("name", OUTSIDE)
def test_follows_what_a_function_reads_from_outside(tmp_path, monkeypatch, name):
    def run(value):
        Path("limit.txt").write_text(str(value))
        with monkeypatch.context() as patch:
            patch.setenv("UNREAD", os.urandom(4).hex())
            patch.setenv("MY_FILE", str(tmp_path / "limit.txt"))
            if value != 5:
                patch.setenv("MY_LIMIT", str(value))
            return NUMBERS.map(OUTSIDE[name]).cache(tmp_path)[RARE]

    assert [run(value) for value in (5, 6, 7, 5, 6)] == [5, 6, 7, 5, 6]
    assert len(entries(tmp_path)) == 3


def test_a_log_that_a_function_writes_is_no_input(tmp_path):
    def note(row):
        if row["x"] == RARE:
            with open(log, "a") as stream:
                stream.write("rare")
        return row

    (log := tmp_path / "log").touch()
    for _ in range(2):
        NUMBERS.map(note).cache(tmp_path)
    assert (log.read_text(), len(entries(tmp_path))) == ("rare", 1)


def test_follows_a_file_that_appears_but_no_script_or_credential(tmp_path, monkeypatch):
    def mend(row):
        assert os.environ["API_TOKEN"] and script.exists()
        return {"x": row["x"] * (1 + (row["x"] == RARE and fix.exists()))}

    fix, script = tmp_path / "fix.txt", tmp_path / "train.py"
    for token in "ab":
        monkeypatch.setenv("API_TOKEN", token)
        script.write_text(token)
        assert NUMBERS.map(mend).cache(tmp_path)[RARE]["x"] == RARE
    assert len(entries(tmp_path)) == 1
    fix.touch()
    assert NUMBERS.map(mend).cache(tmp_path)[RARE]["x"] == 2 * RARE


def test_is_not_served_for_a_changed_zarr_store(tmp_path):
    import zarr

    def run():
        return jd.from_arrays(zarr.open_array(tmp_path / "store")).cache(tmp_path)[RARE]

    store = zarr.create_array(tmp_path / "store", shape=(300,), chunks=(100,), dtype="i4")
    assert [run(), run(), len(entries(tmp_path))] == [0, 0, 1]
    store[RARE] = 6
    assert run() == 6


def write_text(value):
    Path("n1").write_text(str(value))


def read_text(name):
    return Path(name).read_text()


def write_one_of(value):
    os.makedirs("n1", exist_ok=True)
    for old in Path("n1").iterdir():
        old.unlink()
    Path("n1", str(value)).touch()


def write_if_6(value):
    Path("n1").touch() if value == 6 else Path("n1").unlink(missing_ok=True)


def read_or_5(name):
    try:
        return read_text(name) or 6
    except FileNotFoundError:
        return 5


def write_hdf5(value):
    with h5py.File("n1", "w") as file:
        file["limit"] = value


def read_hdf5(name):
    with h5py.File(name) as file:
        return file["limit"][()]


def read_in_a_pool(name):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(read_text, name).result()


def write_table(value):
    pq.write_table(pa.table({"limit": [value]}), "n1")


def write_database(value):
    Path("n1").unlink(missing_ok=True)
    with closing(sqlite3.connect("n1")) as database:
        database.execute(f"create table limits as select {value}")


def read_database(name):
    with closing(sqlite3.connect(f"file:{name}?mode=ro", uri=True)) as database:
        return database.execute("select * from limits").fetchone()[0]


def write_link(value):
    os.makedirs(f"version{value}", exist_ok=True)
    Path(f"version{value}/limit").write_text(str(value))
    Path("n1").unlink(missing_ok=True)
    Path("n1").symlink_to(f"version{value}")


READS = {
    "sqlite URI": (write_database, read_database),
    "resolved link": (write_link, lambda name: read_text(Path(name).resolve() / "limit")),
    "open": (write_text, read_text),
    "numpy": (write_text, np.loadtxt),
    "for update": (write_text, lambda name: bytes(np.memmap(name))),
    "size": (lambda value: write_text("x" * value), os.path.getsize),
    "listdir": (write_one_of, lambda name: os.listdir(name)[0]),
    "glob": (write_one_of, lambda name: glob.glob(f"{name}/*")[0][-1]),
    "exists": (write_if_6, lambda name: 5 + os.path.exists(name)),
    "Path.exists": (write_if_6, lambda name: 5 + Path(name).exists()),
    "failed open": (write_if_6, read_or_5),
    "h5py": (write_hdf5, read_hdf5),
    "pyarrow": (write_table, lambda name: pq.ParquetFile(name).read()[0][0].as_py()),
    "a thread of its own": (write_text, read_in_a_pool),
}


@pytest.mark.parametrize("name", READS)
def test_follows_a_file_that_one_row_reads_under_a_computed_name(tmp_path, name):
    write, read = READS[name]
    assert [write(value) or rarely(read).cache("caches")[RARE] for value in (5, 6, 5)] == [5, 6, 5]
    assert len(entries(tmp_path / "caches")) == 2


@pytest.mark.parametrize(
    "read",
    [
        lambda name: os.environ.get(name.upper(), 5),
        lambda name: os.getenvb(name.upper().encode(), 5),
        lambda name: 5 + (name.upper() in os.environ),
        lambda name: 5 + any(each.startswith(name.upper()) for each in os.environ),
    ],
)
def test_follows_a_variable_that_one_row_reads_under_a_computed_name(monkeypatch, read):
    assert rarely(read).cache("caches")[RARE] == 5
    monkeypatch.setenv("N1", "6")
    assert rarely(read).cache("caches")[RARE] == 6


@pytest.mark.parametrize(
    "load",
    [
        lambda load, name: load("words/1.json"),
        lambda load, name, folder="words": load(f"{folder}/{name[1]}.json"),
    ],
)
def test_follows_a_file_that_only_compiled_code_sees(load):
    import tokenizers

    def read(name):
        return json.loads(load(tokenizers.Tokenizer.from_file, name).to_str())["model"]["vocab"][
            "a"
        ]

    def run(value):
        model = tokenizers.models.WordPiece({"[UNK]": 0, "a": value})
        Path("words/1.json").write_text(tokenizers.Tokenizer(model).to_str())
        return rarely(read).cache("caches")[RARE]

    os.mkdir("words")
    assert [run(5), run(6)] == [5, 6]


def test_follows_the_working_directory_that_a_path_is_made_from(tmp_path):
    for value in (5, 6):
        (tmp_path / str(value)).mkdir()
        os.chdir(tmp_path / str(value))
        write_text(value)
        assert (
            rarely(lambda name: read_text(f"{os.getcwd()}/{name}")).cache(tmp_path)[RARE] == value
        )


def test_follows_a_file_that_the_object_beneath_a_subset_memoises():
    class Limits:
        def __init__(self):
            self.load = by_hand()

        def __len__(self):
            return 300

        def __getitem__(self, index):
            return 0 if index else int(self.load(f"n{index + 1}"))

    for value in (5, 6):
        write_text(value)
        assert jd.from_source(Limits()).subset(np.r_[1, 0, 2:300]).cache("caches")[RARE] == value


def test_a_function_may_set_a_variable(monkeypatch):
    mapped = NUMBERS.map(lambda row: replace(row, int(os.environ.setdefault("MY_LIMIT", "5"))))
    found = []
    for value in (None, "6", None):
        monkeypatch.setenv("MY_LIMIT", value or "")
        if value is None:
            monkeypatch.delenv("MY_LIMIT")
        found.append(mapped.cache("caches")[RARE])
    assert (found, len(entries(Path("caches")))) == ([5, 6, 5], 2)


def test_a_large_file_goes_by_its_size_and_time(tmp_path, monkeypatch):
    monkeypatch.setattr(inputs, "_MOST_BYTES_HASHED", 0)
    for value, time in [(5, 1), (5, 1), (6, 2)]:
        write_text(value)
        os.utime("n1", (time, time))
        assert rarely(read_text).cache("caches")[RARE] == value
    assert len(entries(tmp_path / "caches")) == 2


def by_hand():
    memo = {}
    return lambda name: memo.get(name) or memo.setdefault(name, read_text(name))


@pytest.mark.parametrize("first", ["nothing", "a read", "another cache"])
@pytest.mark.parametrize(
    "memoised",
    [
        lambda: functools.lru_cache(read_text),
        lambda: (lambda load: lambda name: load())(functools.cache(lambda: read_text(f"n{RARE}"))),
        by_hand,
    ],
)
def test_follows_a_file_whose_content_is_memoised(memoised, first):
    def run(value):
        write_text(value)
        load = memoised()
        mapped = NUMBERS.map(lambda row: replace(row, int(load(f"n{RARE}"))))
        if first == "a read":
            mapped[0]
        elif first == "another cache":
            mapped[:9].cache("caches")
        return mapped.cache("caches")[RARE]

    assert [run(5), run(6), run(5)] == [5, 6, 5]


def test_a_file_that_changes_during_the_build_leaves_no_cache(tmp_path):
    def read(name):
        value = read_text(name)
        os.system(f"echo 66 > {name}")
        return value

    write_text(5)
    with pytest.raises(RuntimeError, match=r"changed while the cache was built.*file n1"):
        rarely(read).cache("caches")
    assert not entries(tmp_path / "caches")


def test_scratch_files_and_an_open_log_are_no_inputs(tmp_path):
    def step(row):
        with tempfile.TemporaryDirectory(dir=".") as folder:
            Path(folder, "scratch").write_text("5")
            print("writing to log.txt", "log.txt", file=log, flush=True)
            return int(read_text(f"{folder}/scratch")) + len(glob.glob("*.none"))

    for _ in range(2):
        with open("log.txt", "a") as log:
            NUMBERS[:40].map(step).cache("caches")
    assert len(entries(tmp_path / "caches")) == 1


def test_follows_a_file_that_a_function_made_once():
    def fetch(name):
        if not os.path.exists(name):
            write_text(5)
        return read_text(name)

    assert [rarely(fetch).cache("caches")[RARE] for _ in range(2)] == [5, 5]
    assert len(entries(Path("caches"))) == 1
    write_text(6)
    assert rarely(fetch).cache("caches")[RARE] == 6


def test_follows_a_dataset_that_a_function_opens_but_not_its_index():
    def run(value):
        jd.write_tfrecord(jd.from_arrays({"limit": np.array([value])}), "n1")
        Path("n1.jdindex").unlink(missing_ok=True)
        return rarely(lambda name: jd.tfrecord(name, "infer")[0]["limit"]).cache("caches")[RARE]

    assert [run(5), run(6), run(5), len(entries(Path("caches")))] == [5, 6, 5, 2]


def test_what_other_threads_read_is_no_input(tmp_path):
    asked, done = threading.Semaphore(0), threading.Semaphore(0)

    def bystander():
        asked.acquire()
        read_text("n1")
        done.release()

    mapped = rarely(lambda name: asked.release() or done.acquire(timeout=30))
    write_text(5)
    threading.Thread(target=bystander).start()
    mapped.cache("caches")
    write_text(6)
    mapped.cache("caches")
    assert len(entries(tmp_path / "caches")) == 1


def test_no_credential_is_recorded(tmp_path, monkeypatch):
    def read(name):
        files = [".netrc", os.environ["GOOGLE_APPLICATION_CREDENTIALS"]]
        return len([*map(read_text, files), os.environ["HF_TOKEN"], os.environ["DATABASE"]])

    for word in "ab":
        monkeypatch.setenv("HF_TOKEN", word)
        monkeypatch.setenv("DATABASE", f"postgres://me:{word}@127.0.0.1/words")
        monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "account.json"))
        Path(".netrc").write_text(word), Path("account.json").write_text(word)
        rarely(read).cache("caches")
    [folder] = entries(tmp_path / "caches")
    record = b"".join(path.read_bytes() for path in folder.iterdir())
    assert not any(word in record for word in (b"HF_TOKEN", b"netrc", b"account"))


def test_wrapped_functions_pass_for_the_originals():
    def use(name):
        shutil.copystat("link", "link", follow_symlinks=False)
        return pickle.loads(pickle.dumps(os.stat)) is os.stat

    Path("link").symlink_to("nowhere")
    assert rarely(use).cache("caches")[RARE] == 1


@pytest.mark.parametrize("error", [FileNotFoundError, KeyboardInterrupt])
def test_nothing_stays_wrapped_after_a_failure(error):
    def fail(name):
        raise error

    before = os.stat, os.fspath, os.environ.encodekey, threading.Thread.start
    with pytest.raises(error):
        rarely(fail).cache("caches")
    assert before == (os.stat, os.fspath, os.environ.encodekey, threading.Thread.start)
