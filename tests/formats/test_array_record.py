import gc
import os
import pickle
import resource
import subprocess
import sys

import fsspec
import numpy as np
import pytest
from array_record.python.array_record_module import ArrayRecordReader
from contract import check_dataset
from mutations import fuzz, mutated
from protos import Example, example, write_array_record
from web_server import WebServer

import jaxdata as jd
from jaxdata import features as F
from jaxdata.formats.array_record import ArrayRecords
from jaxdata.formats.registry import format_of
from jaxdata.runtime import budget
from jaxdata.storage.file import LocalFile
from jaxdata.storage.files import expand

FEATURES = {"n": F.Fixed((), "int32")}


def numbered(folder, counts, options="group_size:1"):
    """Files in which record n holds n."""
    starts = np.cumsum([0, *counts])
    for number, (start, count) in enumerate(zip(starts, counts, strict=False)):
        records = [example({"n": n, "fill": b"x" * 50}) for n in range(start, start + count)]
        write_array_record(folder / f"data-{number:03d}", records, options)
    return f"{folder}/data-*"


@pytest.mark.parametrize(
    "options",
    ["group_size:1", "group_size:1,uncompressed", "group_size:4,brotli", "group_size:3,snappy", ""],
)
def test_every_layout_keeps_the_contract(tmp_path, options):
    folder = tmp_path / "dàta [1], 2"
    folder.mkdir()
    files = numbered(folder, [10, 0, 7], options)
    assert check_dataset(jd.array_record(files, features=FEATURES))["n"].tolist() == [*range(17)]
    raw = jd.array_record(files)
    assert Example.FromString(check_dataset(raw)[12]).features.feature["n"].int64_list.value == [12]
    assert raw.locate(10) == (str(folder / "data-002"), 0)
    assert format_of(LocalFile.at(folder / "data-001")).name == "array_record"


def test_a_few_rows_of_a_long_file(tmp_path):
    write_array_record(
        tmp_path / "long", [b"%d" % n for n in range(9000)], "group_size:1,uncompressed"
    )
    assert jd.array_record(tmp_path / "long").get_batch([8999, 7]).tolist() == [b"8999", b"7"]


def test_blocks_hold_whole_groups_and_a_group_is_inflated_once(tmp_path):
    rng = np.random.default_rng(0)
    write_array_record(tmp_path / "x", [rng.bytes(2000) for _ in range(950)], "group_size:100")
    data = jd.array_record(tmp_path / "x")
    assert len(data.blocks.starts) > 3
    assert not np.any(data.blocks.starts[:-1] % 100)
    reads = [jd.core.request.Request.direct([index]) for index in (0, 99)]
    for request in reads:
        data.source.read(request)
    assert [request.report.bytes_read for request in reads] == [2000 * data.blocks.starts[1], 0]


@pytest.mark.parametrize(("group_size", "bad"), [(1, [5]), (4, [4, 5, 6, 7])])
def test_a_damaged_record_is_named_or_substituted(tmp_path, group_size, bad):
    records = [b"record %d" % n for n in range(10)] + [b"filler"] * 20
    path = tmp_path / "x"
    write_array_record(path, records, f"group_size:{group_size},uncompressed")
    path.write_bytes(path.read_bytes().replace(b"record 5", b"record X"))
    with pytest.raises(jd.DataError, match="damaged") as caught:
        jd.array_record(path).get_batch([0, 5, 9] * 9)
    assert (caught.value.file, caught.value.record) == (str(path), 5)
    expected = [records[0 if n in bad else n] for n in range(30)]
    assert list(jd.array_record(path, on_error="substitute")[::-1]) == expected[::-1]


@pytest.mark.parametrize("keep", [0, 100, 70_000, -1])
def test_a_file_that_is_cut_short_is_refused(tmp_path, keep):
    files = numbered(tmp_path, [5])
    path = tmp_path / "data-000"
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(jd.DataError, match="data-000: This is no whole ArrayRecord file"):
        jd.array_record(files)


@pytest.mark.parametrize("change", [os.remove, lambda path: os.truncate(path, 10)])
def test_a_file_that_changes_is_never_substituted(tmp_path, change):
    data = jd.array_record(numbered(tmp_path, [5]), on_error="substitute")
    data[0]
    change(tmp_path / "data-000")
    with pytest.raises(jd.DataError, match="changed"):
        data[1]


def test_more_files_than_descriptors(tmp_path):
    files = numbered(tmp_path, [2] * 100)
    program = (
        "import resource, sys, jaxdata as jd\n"
        f"resource.setrlimit({resource.RLIMIT_NOFILE}, (64, 64))\n"
        "data = jd.array_record(sys.argv[1])\n"
        "assert len({*data.to_numpy(), *data.to_numpy()}) == 200"
    )
    subprocess.run([sys.executable, "-c", program, files], check=True)


def test_files_close_with_their_dataset(tmp_path):
    files = numbered(tmp_path, [2] * 5)
    gc.collect()
    before = len(os.listdir("/dev/fd"))
    jd.array_record(files).to_numpy()
    gc.collect()
    assert len(os.listdir("/dev/fd")) <= before


@pytest.mark.parametrize("options", ["group_size:1", "group_size:8"])
@pytest.mark.parametrize("memory", [1 << 30, 600_000])
def test_shuffled_epochs_with_and_without_room_for_all_blocks(
    tmp_path, monkeypatch, options, memory
):
    monkeypatch.setattr(budget, "limit", lambda: memory)
    records = [b"%d" % n * (n % 600) for n in range(1500)]
    write_array_record(tmp_path / "x", records, options)
    loader = jd.Loader(jd.array_record(tmp_path / "x"), 100, shuffle=True, sharding="host")
    for step, batch in enumerate(loader):
        assert batch.tolist() == [records[index] for index in loader.indices_at(step)]


def test_real_files(real_files):
    for name in ("digits", "c4"):
        paths = sorted((real_files / "array_record" / name).iterdir())
        expected = [record for path in paths for record in ArrayRecordReader(str(path)).read_all()]
        assert check_dataset(jd.array_record(paths)).tolist() == expected
    texts = [Example.FromString(r).features.feature["text"].bytes_list.value[0] for r in expected]
    assert jd.array_record(paths, features="infer").to_numpy()["text"].tolist() == texts


@pytest.fixture
def server(tmp_path):
    with WebServer(tmp_path) as server:
        yield server


@pytest.mark.parametrize(
    "layouts",
    [
        ["group_size:1,uncompressed", "group_size:7,brotli"],  # blocks then cut groups in two
        ["group_size:3,snappy", "group_size:1"],
        ["group_size:500,transpose", "group_size:900,pad_to_block_boundary"],
    ],
)
def test_remote_files_of_any_layout(tmp_path, server, layouts):
    # The longest footers cross a multiple of 64 KiB, and the empty records are no damage.
    records = [b"%d" % n * (n % 9) for n in range(24_000)]
    write_array_record(tmp_path / "x-0", records[:12_000], layouts[0])
    write_array_record(tmp_path / "x-1", [])
    write_array_record(tmp_path / "x-2", records[12_000:], layouts[1])
    data, local = (jd.array_record(f"{place}/x-*") for place in (server.url, tmp_path))
    assert np.array_equal(data.blocks.starts, local.blocks.starts)
    assert data.get_batch([23_999, 5, 13_000]).tolist() == [records[n] for n in (23_999, 5, 13_000)]
    assert (
        data.to_numpy().tolist() == pickle.loads(pickle.dumps(data)).to_numpy().tolist() == records
    )
    assert len(server.requests) < 80


@pytest.mark.parametrize(
    ("shuffle", "mib"), [(True, 99), (jd.StreamShuffle(buffer_size=64, parallelism=3), 99)]
)
def test_a_remote_epoch_fetches_each_byte_once(tmp_path, server, monkeypatch, shuffle, mib):
    monkeypatch.setattr(budget, "limit", lambda: mib << 20)
    monkeypatch.setenv("JAXDATA_CACHE", str(tmp_path / "cache"))
    records = [np.random.default_rng(n).bytes(10_000) for n in range(2400)]
    for number in range(6):
        write_array_record(tmp_path / f"x-{number}", records[400 * number :][:400])
    files = expand(f"{server.url}/x-*")
    server.requests.clear()
    data = ArrayRecords(files, [400] * 6).dataset()
    assert not [name for _, name in server.requests if name.startswith("x-")]
    assert data[2000] == records[2000]
    assert server.bytes_sent < 1 << 20
    loader = jd.Loader(data, 50, shuffle=shuffle, sharding="host", epochs=1)
    for step, batch in enumerate(loader):
        assert batch.tolist() == [records[index] for index in loader.indices_at(step)]
    assert server.bytes_sent < 1.15 * sum(file.size for file in files)
    assert len(server.requests) < 120
    assert not (tmp_path / "cache").exists()


def test_damage_in_a_remote_file(tmp_path, server):
    records = [b"record %d" % n for n in range(30)]
    write_array_record(path := tmp_path / "x", records, "group_size:1,uncompressed")
    path.write_bytes(path.read_bytes().replace(b"record 5", b"record X"))
    with pytest.raises(jd.DataError, match=r"/x, record 5: The record is damaged"):
        jd.array_record(f"{server.url}/x").get_batch([0, 5])
    rows = jd.array_record(f"{server.url}/x", on_error="substitute").to_numpy().tolist()
    assert rows[:5] + rows[6:] == records[:5] + records[6:]


@pytest.mark.parametrize("size", [600_000, 131_072, 65_536])
def test_a_remote_file_of_another_format_is_refused(tmp_path, server, size):
    (tmp_path / "page").write_bytes((b"<html>" * 100_000)[:size])
    with pytest.raises(jd.DataError, match=r"http://.*/page: This is no whole ArrayRecord"):
        jd.array_record(f"{server.url}/page")


@pytest.mark.parametrize("compression", ["uncompressed", "zstd", "brotli", "snappy"])
def test_fuzz_remote_footers(tmp_path, compression):
    records = [b"%d" % n for n in range(9)]
    write_array_record(tmp_path / "x", records, f"group_size:2,{compression}")
    whole, store = (tmp_path / "x").read_bytes(), fsspec.filesystem("memory")
    end = len(whole[:65_536].rstrip(b"\0"))

    def attempt(rng):
        places = range(65_536, 65_650) if rng.random() < 0.3 else range(end - 250, end)
        store.pipe(url := f"memory://{tmp_path.name}", mutated(whole, rng, places))
        try:
            assert ArrayRecords(expand(url), [9]).dataset().to_numpy().tolist() == records
        finally:
            store.rm(url)

    assert fuzz(attempt, 3000)
