"""A cache is made of parts: they outlive a failure, follow the files, and lie anywhere."""

import collections
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from contract import assert_same, check_dataset
from crews import InProcess
from protos import write_array_record
from tar_files import tar
from texts import write_texts
from web_server import S3, WebServer

import jaxdata as jd
from jaxdata import features as F
from jaxdata.order import decision
from jaxdata.views.cache import making

CALLS = []
ID = {"id": F.Fixed((), "int32")}


def shards(folder, count, rows=1000):
    for number in range(count):
        if not (folder / f"x-{number}").exists():
            ids = jd.from_arrays({"id": np.arange(rows) + number * rows})
            jd.write_tfrecord(ids, folder / f"x-{number}")
    return [folder / f"x-{number}" for number in range(count)]


def spread(row):
    CALLS.append(1)
    return {"id": row["id"], "tokens": np.full(row["id"] % 5, row["id"])}


def calls_of(work):
    CALLS.clear()
    return work(), len(CALLS)


def parts_in(folder):
    return {path.name: path.read_bytes() for path in folder.rglob("part-*")}


@pytest.fixture(params=["disk", "s3"])
def place(request, tmp_path):
    if request.param == "disk":
        return {"path": tmp_path / "caches"}
    options = request.getfixturevalue("s3_options")
    fsspec.filesystem("s3", **options).mkdir(bucket := os.urandom(8).hex())
    return {"path": f"s3://{bucket}/a [cache]", "storage_options": options}


VIEWS = {
    "one reader": lambda paths: jd.tfrecord(paths, ID, on_error="substitute"),
    "concat": lambda paths: jd.concat([jd.tfrecord(path, ID) for path in paths]),
    "filter": lambda paths: jd.tfrecord(paths, ID).filter(lambda row: row["id"] % 50),
    "sorted first": lambda paths: jd.tfrecord(paths[::-1], ID),
}


@pytest.mark.parametrize("key", [None, "v1"])
@pytest.mark.parametrize("view", VIEWS)
def test_a_ninth_shard_costs_one_shards_work(tmp_path, view, key):
    eight, nine = (VIEWS[view](shards(tmp_path, count)).map(spread) for count in (8, 9))
    eight.cache(tmp_path / "caches", key=key)
    cached, calls = calls_of(lambda: nine.cache(tmp_path / "caches", key=key))
    assert 980 <= calls < 1200
    assert_same(cached.to_numpy(), nine.to_numpy())
    assert_same(jd.load(tmp_path / "caches").to_numpy(), nine.to_numpy())
    again, calls = calls_of(lambda: eight.cache(tmp_path / "caches", key=key))
    assert calls < 100
    assert_same(again.to_numpy(), eight.to_numpy())


def test_a_replaced_shard_is_built_again_and_no_other(tmp_path):
    paths = shards(tmp_path, 4)
    jd.tfrecord(paths, ID).map(spread).cache(tmp_path / "caches")
    jd.write_tfrecord(
        jd.from_arrays({"id": np.where(np.arange(1000) == 5, 7, np.arange(1000) + 2000)}), paths[2]
    )
    cached, calls = calls_of(lambda: jd.tfrecord(paths, ID).map(spread).cache(tmp_path / "caches"))
    assert (cached[2005]["id"], calls < 1200) == (7, True)
    with pytest.raises(ValueError, match="holds 2 caches") as caught:
        jd.load(tmp_path / "caches")
    choices = re.findall(r"(\S+) \(4,000 rows\)", str(caught.value))
    assert sorted(jd.load(each)[2005]["id"] for each in choices) == [7, 2005]


def test_a_shard_that_widens_a_column_spoils_no_part(tmp_path):
    (tmp_path / "0.jsonl").write_text('{"x": 1}\n' * 9)
    jd.jsonl(tmp_path / "*.jsonl").cache(tmp_path / "caches")
    (tmp_path / "1.jsonl").write_text('{"x": 0.5}\n' * 9)
    both = jd.jsonl(tmp_path / "*.jsonl")
    assert_same(both.cache(tmp_path / "caches").to_numpy(), both.to_numpy())


def test_parts_are_not_used_once_a_file_that_the_function_read_has_changed(tmp_path):
    def run(count, factor):
        (tmp_path / "factor").write_text(factor)
        rows = jd.tfrecord(shards(tmp_path, count), ID)
        scaled = rows.map(
            lambda row: int((tmp_path / "factor".lower()).read_text()) if row["id"] == 1 else 0
        )
        return scaled.cache(tmp_path / "caches", workers=InProcess(1))[1]

    assert [run(1, "2"), run(2, "3"), run(3, "2")] == [2, 3, 2]


KILLED = """
import os, signal, sys
import jaxdata as jd

def count(rows):
    os.write(1, b"." * len(rows["text"]))
    if os.fstat(1).st_size > int(sys.argv[2]):
        os.kill(os.getpid(), signal.SIGKILL)
    return rows

jd.jsonl(sys.argv[1] + "/texts/*").map_batch(count).cache(sys.argv[1], key="v1")
"""


def test_a_build_that_is_killed_at_nine_tenths_redoes_under_a_fifth(tmp_path):
    paths = write_texts(tmp_path / "texts", 8, 2500)
    with (tmp_path / "log").open("wb") as log:
        assert subprocess.call([sys.executable, "-c", KILLED, tmp_path, "18000"], stdout=log) == -9
    with pytest.raises(FileNotFoundError, match="not finished"):
        jd.load(tmp_path / "v1")
    assert list(tmp_path.glob("v1/.*.jdpartial"))
    counted = jd.jsonl(paths).map_batch(lambda rows: CALLS.extend(rows["text"]) or rows)
    cached, calls = calls_of(lambda: counted.cache(tmp_path, key="v1"))
    assert calls - 2000 < 4000
    assert_same(cached.to_numpy(), jd.jsonl(paths).to_numpy())
    assert not list(tmp_path.glob("v1/.*"))


def test_parts_of_a_function_that_has_been_mended_are_not_used(tmp_path):
    rows = jd.tfrecord(shards(tmp_path, 8), ID)
    with pytest.raises(ZeroDivisionError):
        rows.map(lambda row: 1 // (int(row["id"]) - 7900)).cache(tmp_path, key="v1")
    with pytest.raises(ValueError, match="holds other rows"):
        rows.map(lambda row: int(row["id"])).cache(tmp_path, key="v1")


Pair = collections.namedtuple("Pair", "left right")


def test_it_opens_without_its_source(place, tmp_path):
    def every_kind(row):
        x = int(row["id"])
        ragged = {"text": "é" * (x % 3), "frames": np.ones((x % 3, 2)), "late": np.arange(x // 250)}
        return {"id": x, "pair": Pair(np.full(3, x), b"\0" * (x % 2)), "ragged": (ragged, None)}

    dataset = jd.tfrecord(shards(tmp_path, 2, 200), ID).with_classes(["a", "b"]).map(every_kind)
    expected = check_dataset(dataset.cache(**place))
    (tmp_path / "x-0").unlink()
    loaded = jd.load(**place)
    assert_same(check_dataset(loaded), expected | {"pair": expected["pair"]._asdict()})
    assert loaded.classes == ("a", "b")
    assert "part-" in loaded.locate(399).file


def test_chats_stay_lists_of_dicts(tmp_path):
    (path := tmp_path / "x.jsonl").write_text('{"turns": [{"n": 1}, {"n": 2}]}\n{"turns": []}\n')
    jd.jsonl(path).cache(tmp_path)
    assert jd.load(tmp_path)[0] == {"turns": [{"n": 1}, {"n": 2}]}


def test_two_jobs_at_once_both_finish_with_the_same_bytes(place, tmp_path):
    dataset = jd.tfrecord(shards(tmp_path, 4), ID).map(spread)
    with ThreadPoolExecutor() as pool:
        jobs = [pool.submit(dataset.cache, **place, key="v1", workers=InProcess(n)) for n in (1, 3)]
    for job in jobs:
        assert_same(job.result().to_numpy(), dataset.to_numpy())
    dataset.cache(tmp_path / "alone", key="v1")
    system = fsspec.core.url_to_fs(str(place["path"]), **place.get("storage_options", {}))[0]
    stored = {Path(name).name: system.cat_file(name) for name in system.find(f"{place['path']}/v1")}
    assert {n: stored[n] for n in stored if n.startswith("part-")} == parts_in(tmp_path / "alone")


@pytest.mark.parametrize("number", [0, 2])
def test_one_host_finishes_alone(tmp_path, monkeypatch, number):
    monkeypatch.setattr(making.Host, "this", lambda: making.Host(number, 3))
    monkeypatch.setattr(making, "_PATIENCE_SECONDS", 0.05)
    dataset = jd.tfrecord(shards(tmp_path, 4), ID).map(spread)
    cached, calls = calls_of(lambda: dataset.cache(tmp_path / "caches"))
    assert calls < 4200
    assert_same(cached.to_numpy(), dataset.to_numpy())


def test_a_worker_that_does_not_see_the_folder_is_named(tmp_path):
    class Elsewhere(InProcess):
        def starter(self, job):
            shutil.rmtree(next(tmp_path.glob("v1/.*.jdpartial")))
            return super().starter(job)

    with pytest.raises(FileNotFoundError, match=r"does not see the folder.*Use a bucket"):
        jd.from_arrays(np.arange(9)).cache(tmp_path, key="v1", workers=Elsewhere(1))


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """A bucket with a cache of 64 MiB."""
    folder = tmp_path_factory.mktemp("buckets")
    rows = jd.from_arrays(np.arange(8192)).map(
        lambda n: {"tokens": np.full(1 + n * 7 % 4096, n, "i4")}
    )
    rows.cache(folder / "data", key="v1")
    return folder


STREAMED = {
    "documents": lambda rows: rows,
    "packed": lambda rows: jd.pack(rows, 4096),
    "windows": lambda rows: jd.tokens(rows, 256),
}


@pytest.mark.parametrize("view", STREAMED)
def test_it_streams_from_a_bucket_that_is_larger_than_memory(large, view, monkeypatch):
    monkeypatch.setenv("JAXDATA_READ_CACHE_MIB", "48")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setattr(decision, "RANDOM_ACCESS_BYTES", 1 << 20)
    monkeypatch.setattr(decision, "_STREAMS", 2)
    monkeypatch.setattr(decision, "_BUFFER_BYTES", 1 << 20)
    with WebServer(large, handler=S3) as server:
        options = {"endpoint_url": server.url, "key": "dummy", "secret": "dummy"}
        remote, local = (
            jd.Loader(STREAMED[view](rows), 64, shuffle=True, sharding="host")
            for rows in (jd.load("s3://data", storage_options=options), jd.load(large / "data"))
        )
        for ours, theirs in zip(remote, local, strict=True):
            assert_same(ours, theirs)
        assert server.bytes_sent < 1.4 * (64 << 20)
        assert len(server.requests) < 400


def test_load_does_not_bring_back_a_shard_that_was_removed(tmp_path):
    for count in (3, 2):
        jd.tfrecord(shards(tmp_path, count, 10), ID).cache(tmp_path / "caches")
    with pytest.raises(ValueError, match="holds 2 caches"):
        jd.load(tmp_path / "caches")


def test_load_gives_no_outdated_class_names(tmp_path):
    old, new = (jd.from_arrays(np.arange(2)).with_classes(list(names)) for names in ("ab", "cd"))
    old.cache(tmp_path, key="v1")
    with pytest.raises(ValueError, match="classes had other names"):
        new.cache(tmp_path, key="v1")
    for dataset in (old, new):
        dataset.cache(tmp_path / "caches")
    found = {jd.load(index).classes for index in tmp_path.glob("caches/*/index-*")}
    assert found == {("a", "b"), ("c", "d")}


class Bytes(jd.ShardedFiles):
    def __init__(self, files):
        super().__init__(self.find_files(files), 8)

    def key(self):
        return ("bytes-1",)

    def read(self, request):
        return request.indices * 0


class Shares(Bytes):
    def read(self, request):
        return np.where(request.indices == 3, self.size, 0)


def test_a_users_format_may_look_at_all_its_files(tmp_path):
    for count in (10, 11):
        cached = Shares(shards(tmp_path, count, 1)).dataset().cache(tmp_path / "caches")
        assert cached[3] == 8 * count


def test_two_formats_with_one_key_share_no_part(tmp_path):
    both = jd.concat([kind(shards(tmp_path, 1, 1)).dataset() for kind in (Bytes, Shares)])
    assert_same(both.cache(tmp_path / "caches").to_numpy(), both.to_numpy())


def test_load_says_what_is_there_instead(tmp_path):
    with pytest.raises(FileNotFoundError, match="no cache in"):
        jd.load(tmp_path / "missing")
    (tmp_path / "index-1.html").touch()
    with pytest.raises(FileNotFoundError, match="no cache in"):
        jd.load(tmp_path)
    with pytest.raises(FileNotFoundError, match=r"0\.2\.0 or earlier.*key="):
        jd.load(Path(__file__).parents[1] / "fixtures" / "caches" / "0.2.0")


def test_a_url_that_cannot_hold_a_cache_is_refused(s3_options, tmp_path):
    rows = jd.from_arrays(np.arange(9))
    with pytest.raises(FileNotFoundError, match="no bucket for s3://missing/"):
        rows.cache("s3://missing/caches", storage_options=s3_options)
    with WebServer(tmp_path) as server:
        with pytest.raises(ValueError, match="on a web server"):
            rows.cache(f"{server.url}/caches")
        with pytest.raises(ValueError, match="cannot have parameters") as caught:
            jd.load(f"{server.url}/caches?token=SESAME")
    assert "SESAME" not in str(caught.value)


def partition(path, number):
    (path := path.parent / f"day={number}" / "x.parquet").parent.mkdir()
    pq.write_table(pa.table({"x": np.arange(9)}), path)


WRITERS = {
    jd.parquet: partition,
    jd.jsonl: lambda path, n: path.write_text(f'{{"x": {n}}}\n' * 9),
    jd.csv: lambda path, n: path.write_text("x,y\n" + f"{n},a\n" * 9),
    jd.webdataset: lambda path, n: path.write_bytes(tar((f"{i}.cls", b"%d" % n) for i in range(9))),
    jd.array_record: lambda path, n: write_array_record(path, [b"%d" % n] * 9),
}


@pytest.mark.parametrize("read", WRITERS)
def test_every_format_keeps_its_parts_when_a_file_is_added(tmp_path, read):
    (data := tmp_path / "data").mkdir()
    for number in range(3):
        WRITERS[read](data / f"{number}", number)
        if number:
            dataset = read(data if read is jd.parquet else data / "*")
            assert_same(dataset.cache(tmp_path / "caches").to_numpy(), dataset.to_numpy())
            assert len(list(tmp_path.glob("caches/*/part-*"))) == number + 1


@pytest.mark.parametrize("place", ["{}", "memory://{}"])
def test_an_empty_dataset_has_a_cache_that_may_grow(tmp_path, place):
    path, numbers = place.format(tmp_path / "caches"), jd.from_arrays({"x": np.arange(5)})
    for folder, key in ((f"{path}/named", None), (path, "v1")):
        assert len(numbers[:0].cache(folder, key=key)) == 0
    assert len(jd.load(f"{path}/named")) == len(jd.load(f"{path}/v1")) == 0
    numbers.cache(path, key="v1")
    assert_same(jd.load(f"{path}/v1").to_numpy(), numbers.to_numpy())
    with pytest.raises(ValueError, match="it has 5 rows, and the dataset has 0"):
        numbers[:0].cache(path, key="v1")
