import json
import os
import pickle
import shlex
import shutil
from pathlib import Path

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from mutations import fuzz, mutated_tree, rewrite
from protos import write_array_record
from tar_files import tar
from tfrecord_files import framed
from token_files import write_llmc, write_megatron
from web_server import S3, WebServer

import jaxdata as jd
from jaxdata.cli import main
from jaxdata.storage import index, manifest
from jaxdata.storage.file import Claim, LocalFile
from jaxdata.storage.files import expand
from jaxdata.storage.index_file import decode, encode

FILES = 20
FIXTURE = Path(__file__).parents[1] / "fixtures" / "manifest-1"


def texts(numbers):
    return [b"%05d" % number for number in numbers]


def write_parquet(path, numbers):
    table = pa.table({"n": list(numbers)})
    pq.write_table(table, path, compression="none", write_statistics=False)


# For each format: the ending of its files, what writes numbers to one, and its reader. Files with
# equally many numbers are equally large.
FORMATS = {
    "tfrecord": ("", lambda path, ns: path.write_bytes(framed(texts(ns))), jd.tfrecord),
    "tar": (
        ".tar",
        lambda path, ns: path.write_bytes(tar((f"{n:05}.cls", b"%05d" % n) for n in ns)),
        lambda *files, **options: jd.webdataset(*files, **options).select("label"),
    ),
    "array_record": (
        "",
        lambda path, ns: write_array_record(path, texts(ns), "group_size:1"),
        jd.array_record,
    ),
    "parquet": (".parquet", write_parquet, jd.parquet),
    "jsonl": (
        ".jsonl",
        lambda path, ns: path.write_text("".join(f'{{"n": {n:5}}}\n' for n in ns)),
        jd.jsonl,
    ),
    "llm.c": (".bin", write_llmc, lambda files, **options: jd.tokens(files, 1, **options)),
    "megatron": (
        ".bin",
        lambda path, ns: write_megatron(path.with_suffix(""), [ns]),
        lambda files, **options: jd.tokens(files, 1, **options),
    ),
}


def numbers_in(dataset):
    rows = dataset.to_numpy()
    if isinstance(rows, dict) and "inputs" in rows:
        return [*rows["inputs"][:, 0].tolist(), int(rows["targets"][-1, 0])]
    return list(map(int, next(iter(rows.values())) if isinstance(rows, dict) else rows))


class Shards:
    """Files of three numbers each, in a folder that a server offers as a bucket."""

    def __init__(self, folder, kind, server):
        self.ending, self._write, self._open = FORMATS[kind]
        self.folder, self.server = folder, server
        self.options = {"endpoint_url": server.url, "key": "dummy", "secret": "dummy"}
        folder.mkdir(parents=True)
        for number in range(FILES):
            self.write(number, range(3 * number, 3 * number + 3))

    def write(self, number, numbers):
        path = self.folder / f"train-{number:05}-of-{FILES:05}{self.ending}"
        before = path.stat().st_mtime_ns if path.exists() else 0
        self._write(path, numbers)
        os.utime(path, ns=(0, max(path.stat().st_mtime_ns, before + 1)))

    def index(self, remote=False):
        options = ["--storage-options", json.dumps(self.options)] * remote
        assert main(["index", f"{self.place(remote)}/train-*{self.ending}", *options]) == 0

    def copy(self):
        self.folder = shutil.copytree(
            self.folder, self.folder.with_name("copy"), copy_function=shutil.copyfile
        )

    def place(self, remote):
        return f"s3://{self.folder.relative_to(self.server.folder)}" if remote else self.folder

    def open(self, remote, pattern="train-*", **settings):
        settings |= {"storage_options": self.options} if remote else {}
        return self._open(f"{self.place(remote)}/{pattern}{self.ending}", **settings)

    def files_asked_for(self):
        names = {os.path.basename(name) for _, name in self.server.requests}
        return {name for name in names if name.startswith("train-0")}


@pytest.fixture
def make(tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("JAXDATA_CACHE", os.devnull)
    with WebServer(tmp_path, handler=S3) as server:
        yield lambda kind: Shards(tmp_path / "bucket" / "data", kind, server)


def state_of(dataset):
    return jd.Loader(dataset, 2, shuffle=True, sharding="host").get_state()


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("copied", [False, True])
def test_a_bucket_opens_with_a_listing_and_a_few_reads(make, monkeypatch, kind, copied):
    monkeypatch.setattr(manifest, "_FEW", 2)
    shards = make(kind)
    state = state_of(shards.open(remote=False))
    shards.index(remote=not copied)
    if copied:
        shards.copy()
    shards.server.requests.clear()
    dataset = shards.open(remote=True, pattern=f"train@{FILES}")
    assert len(shards.server.requests) <= (14 if copied else 8)
    assert state_of(dataset) == state
    # Those that are probed, each with its .idx, and one whose first rows tell their size.
    assert len(shards.files_asked_for()) <= (4 if copied else 1)
    assert numbers_in(pickle.loads(pickle.dumps(dataset))) == list(range(3 * FILES))


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("remote", [False, True])
def test_a_replaced_file_never_gives_wrong_rows(make, kind, remote):
    shards, numbers = make(kind), list(range(3 * FILES))
    shards.index(remote)
    # Where it was indexed, its version gives it away.
    shards.write(1, [900, 901, 902])
    numbers[3:6] = 900, 901, 902
    assert numbers_in(shards.open(remote)) == numbers
    # In a copy, only its content does, and it is not among the few that are probed.
    shards.copy()
    settings = {} if shards.ending == ".bin" else {"on_error": "substitute"}
    dataset = pickle.loads(pickle.dumps(shards.open(remote, **settings)))
    with pytest.raises(jd.DataError, match=r"train-00001-of.*replaced since its manifest"):
        numbers_in(dataset)
    # Once a probed one differs too, all are checked.
    shards.write(0, [800, 801, 802])
    numbers[:3] = 800, 801, 802
    assert numbers_in(shards.open(remote)) == numbers


def test_with_counts_a_state_takes_its_samples_from_the_manifest_too(make):
    (shards := make("tfrecord")).index(remote=True)
    dataset = shards.open(True, counts=3)
    loader = jd.Loader(dataset, 2, sharding="host")
    shards.server.requests.clear()
    assert loader.get_state()
    assert not shards.server.requests


@pytest.mark.parametrize("kind", ["tfrecord", "parquet", "megatron"])
def test_files_that_are_added_grown_or_gone(make, kind):
    shards = make(kind)
    shards.index()
    shards.copy()
    shards.write(FILES - 1, range(57, 61))
    shards.write(FILES, [61, 62])
    os.remove(next(shards.folder.glob(f"train-00000-of-000??{shards.ending}")))
    assert numbers_in(shards.open(False, "train-000[0-2]?-*")) == list(range(3, 63))


def test_row_groups_are_checked_behind_a_long_schema(tmp_path):
    def write(path, first):
        table = pa.table({"n": np.arange(2000)}, metadata={"notes": "x" * 9000})
        plain = {"compression": "none", "write_statistics": False, "use_dictionary": False}
        with pq.ParquetWriter(path, table.schema, **plain) as writer:
            for part in (table[:1100], table[1100:first], table[first:]):
                writer.write_table(part)

    write(path := tmp_path / "x.parquet", 1500)
    assert main(["index", str(path)]) == 0
    write(other := shutil.copytree(tmp_path, tmp_path / "copy") / path.name, 1600)
    assert len({(file.sample(), file.size) for file in expand([path, other])}) == 1
    with pytest.raises(jd.DataError, match="replaced since its manifest"):
        jd.parquet(other, on_error="substitute")[1550]


@pytest.fixture
def footers_read(monkeypatch):
    from jaxdata.formats.parquet import footers

    read, scan = [], footers.INDEXER.scan
    monkeypatch.setitem(vars(footers.INDEXER), "scan", lambda file: read.append(file) or scan(file))
    return read


def test_splits_and_partitions_share_manifests(tmp_path, footers_read):
    for number in range(30):
        (folder := tmp_path / "set" / f"year={number // 10}" / f"day={number % 10}").mkdir(
            parents=True
        )
        write_parquet(folder / "train.parquet", [number])
        write_parquet(folder / "test.parquet", [-number])
    for split in ("train", "test"):
        assert main(["index", f"{tmp_path}/set/**/{split}.parquet"]) == 0
    [written] = tmp_path.rglob("*.jdindex")
    # The schema is there once, and so are the row groups, which are alike.
    assert len(decode(written.read_bytes())[1]) == 4
    write_parquet(tmp_path / "other.parquet", [99])
    footers_read.clear()
    for pattern, count in [("set/**/*", 60), ("set/year=1/*/train*", 10), ("**/*.parquet", 61)]:
        assert len(jd.parquet(f"{tmp_path}/{pattern}")) == count
    assert [os.path.basename(file.path) for file in footers_read] == ["other.parquet"]
    (tmp_path / "set").chmod(0o777)
    assert len(jd.parquet(f"{tmp_path}/set/year=1/*/train*")) == len(footers_read) - 1 == 10


def test_a_tfds_folder_is_indexed_despite_an_old_manifest(make):
    shards = make("array_record")
    split = {
        "name": "train",
        "shardLengths": ["3"] * FILES,
        "filepathTemplate": "{SPLIT}-{SHARD_X_OF_Y}",
    }
    info = {"name": "x", "fileFormat": "array_record", "splits": [split]}
    (shards.folder / "dataset_info.json").write_text(json.dumps(info))
    assert main(["index", str(shards.folder)]) == 0
    shards.write(1, [3, 4, 999])
    shards.copy()
    assert main(["index", str(shards.folder)]) == 0
    assert numbers_in(shards.open(True))[:6] == [0, 1, 2, 3, 4, 999]


def test_much_work_is_announced_with_the_command_that_spares_it(make, monkeypatch, caplog):
    shards = make("tfrecord")
    shards.open(remote=False)
    assert not caplog.records
    monkeypatch.setattr(index, "_MUCH_BYTES", 1000)
    shards.open(remote=False)
    [message] = caplog.messages
    assert "GiB in 20 files" in message
    assert main(shlex.split(message.partition("jaxdata ")[2])) == 0
    caplog.clear()
    assert len(shards.open(remote=False)) == 3 * FILES
    assert not caplog.records


def test_numbered_names_are_looked_up_singly_where_listing_is_refused(make):
    class Unlisted(S3):
        def serve(self, name):
            return self.reply(403) if "prefix" in self.query else super().serve(name)

    shards = make("tfrecord")
    names = f"{shards.place(True)}/train-{{00000..00019}}-of-00020"
    listed = expand(names, shards.options)
    assert not shards.files_asked_for()
    with pytest.raises(FileNotFoundError, match="train-00020-of-00020"):
        expand(names.replace("19}", "20}"), shards.options)
    with WebServer(shards.server.folder, handler=Unlisted) as server:
        assert expand(names, shards.options | {"endpoint_url": server.url}) == listed


@pytest.mark.parametrize("numbers", ["{0990..2010}", "{990..2010}"])
def test_numbered_names_that_span_several_listings(tmp_path, numbers):
    store, width = fsspec.filesystem("memory"), numbers.index(".") - 1
    store.pipe({f"/{tmp_path.name}/x-{n:0{width}}.bin": b"x" * n for n in range(980, 2020)})
    files = expand(f"memory://{tmp_path.name}/x-{numbers}.bin")
    assert [file.size for file in files] == list(range(990, 2011))
    store.rm(f"/{tmp_path.name}", recursive=True)


def test_a_manifest_of_format_1_opens(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(index.Indexer, "_scanned", None)
    folder = shutil.copytree(FIXTURE, tmp_path / "copy")
    counts = [
        len(jd.tfrecord(folder / "*.tfrecord")),
        len(jd.webdataset(folder / "*.tar")),
        len(jd.parquet(folder / "*.parquet")),
        len(jd.tokens(folder / "*.bin", 1)),
    ]
    assert (counts, caplog.messages) == ([3, 3, 3, 2], [])
    assert numbers_in(jd.parquet(folder / "*.parquet")) == [0, 1, 2]


def test_a_file_that_is_listed_as_empty_is_opened(tmp_path):
    ending, write, read = FORMATS["array_record"]
    write(path := tmp_path / f"x{ending}", [0, 1, 2])
    file = LocalFile.at(path)
    manifest.write("array_record-1", {file: Claim(file.sample(), {"count": 0}, True)})
    assert numbers_in(read(path)) == [0, 1, 2]


@pytest.mark.parametrize("kind", FORMATS)
def test_fuzz_manifests(tmp_path, monkeypatch, kind):
    monkeypatch.setenv("JAXDATA_CACHE", os.devnull)
    ending, write, read = FORMATS[kind]
    write(path := tmp_path / f"x{ending}", [0, 1, 2])
    assert main(["index", str(path)]) == 0
    label, stored = decode((tmp_path / manifest.NAME).read_bytes())

    def attempt(rng):
        changed = stored | {"files": mutated_tree(stored["files"], rng)}
        if len(stored) > 1 and rng.random() < 0.5:
            changed, name = dict(stored), rng.choice(sorted(stored.keys() - {"files"}))
            changed[name] = array = stored[name].copy()
            array.flat[rng.randrange(array.size)] ^= 1 << rng.randrange(8 * array.itemsize - 1)
        rewrite(tmp_path / manifest.NAME, encode(label, changed))
        dataset = read(path)
        dataset.get_batch([0])
        assert numbers_in(dataset[:9]) == [0, 1, 2]

    fuzz(attempt, 20_000, "has no header|No field is in", some_are_read=True)
