"""With counts, TFRecord and tar files are indexed by the same bytes that give their rows."""

import gzip
import os
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from contract import check_dataset
from forking import assert_in_child
from sidecars import write_sidecars
from tar_files import tar
from tfrecord_files import COMPRESS, framed, random_records, write_shards
from web_server import WebServer

import jaxdata as jd
from jaxdata.core.request import Request
from jaxdata.formats import indexed, indexed_rows, scanner
from jaxdata.storage import chunks, cursors, inflate, retry
from jaxdata.storage.files import expand

ROWS = 200
KINDS = [("tfrecord", None), ("tfrecord", "gzip"), ("tar", None), ("tar", "gzip")]
each_kind = pytest.mark.parametrize(("kind", "compression"), KINDS)


@pytest.fixture(autouse=True)
def scaled_down(monkeypatch, tmp_path_factory):
    """So that a file of 400 kB is as one of 25 MB would be, in data that does not fit."""
    monkeypatch.setenv("JAXDATA_CACHE", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.setattr(chunks.ChunkTable, "fits", False)
    monkeypatch.setattr(chunks.ChunkTable, "fits_alone", False)
    monkeypatch.setattr(cursors, "CHUNK_BYTES", 4 << 10)
    monkeypatch.setattr(inflate, "_PIECE_BYTES", 8 << 10)
    monkeypatch.setattr(inflate, "_REMOTE_PIECE_BYTES", 8 << 10)
    monkeypatch.setattr(inflate, "_STATE_BYTES", 1 << 10)
    monkeypatch.setattr(scanner, "_READ_BYTES", 16 << 10)
    monkeypatch.setattr(scanner, "_REMOTE_READ_BYTES", 64 << 10)
    monkeypatch.setattr(indexed, "_SAMPLED_BYTES", 8 << 10)
    monkeypatch.setattr(indexed_rows, "_NEAR_BYTES", 32 << 10)
    monkeypatch.setattr("jaxdata.formats.webdataset.source._FIRST_ROWS", 3)


@pytest.fixture
def server(tmp_path):
    with WebServer(tmp_path) as server:
        yield server


def write(folder, kind, compression, files=4, rows=ROWS):
    shards = [random_records(rows, 4000, seed) for seed in range(files)]
    for number, records in enumerate(shards):
        members = ((f"ü{n}.x" if n % 7 else f"{n}.x", each) for n, each in enumerate(records))
        content = framed(records) if kind == "tfrecord" else tar(members)
        (folder / f"x-{number:02}").write_bytes(COMPRESS[compression](content))
    return [record for records in shards for record in records]


def source_of(kind, files, counts=ROWS, **settings):
    reader = jd.tfrecord if kind == "tfrecord" else jd.webdataset
    return reader(files, counts=counts, **settings).source


def read(source, indices):
    request = Request.direct(indices)
    request.streaming = True
    batch = source.get(request)
    return list(batch["x"] if isinstance(batch, dict) else batch)


def steps(files, first=0, last=ROWS):
    """The same five rows of each file, backwards, as streams that shuffle a little would ask."""
    starts = np.arange(files)[:, None] * ROWS
    return [(starts + np.arange(n, n + 5)[::-1]).ravel() for n in range(first, last, 5)]


def stored_bytes(folder):
    return sum(path.stat().st_size for path in folder.glob("x-??"))


@each_kind
@pytest.mark.parametrize("announced", [False, True])
def test_an_epoch_fetches_and_inflates_each_byte_once(
    tmp_path, server, kind, compression, announced
):
    records = write(tmp_path, kind, compression)
    source, batches = source_of(kind, server.url + "/x-{00..03}"), steps(4)
    for number, indices in enumerate(batches):
        if announced and number % 4 == 0:
            source.prefetch(Request.direct(np.concatenate(batches[number + 2 : number + 6])))
        assert read(source, indices) == [records[index] for index in indices]
        assert number or server.bytes_sent < 0.25 * stored_bytes(tmp_path)
    assert server.bytes_sent < 1.03 * stored_bytes(tmp_path)
    assert {name for _, name in server.requests if "jdindex" in name} == {"_manifest.jdindex"}
    if compression:
        inflated = sum(len(gzip.decompress(path.read_bytes())) for path in tmp_path.iterdir())
        assert source.reader._cursors.inflated_bytes == inflated
    for file in source.files:
        np.testing.assert_equal(source.indexer.stored(file), source.indexer.scan(file))


def test_rows_that_are_announced_arrive_before_they_are_indexed(tmp_path, server):
    records = write(tmp_path, "tfrecord", None)
    source = source_of("tfrecord", server.url + "/x-{00..03}")
    source.prefetch(Request.direct(np.concatenate(steps(4, last=50))))
    for _, stored in list(source.reader._fetches._pending.values()):
        stored.result()
    server.status = 403
    for indices in steps(4, last=30):
        assert read(source, indices) == [records[index] for index in indices]


@each_kind
@pytest.mark.parametrize("sidecars", [False, True])
def test_a_resume_fetches_the_beginnings_and_does_not_keep_them(
    tmp_path, server, kind, compression, sidecars
):
    records = write(tmp_path, kind, compression)
    source = source_of(kind, server.url + "/x-{00..03}")
    if sidecars:
        write_sidecars(source.indexer, expand(tmp_path / "x-*"))
    for indices in steps(4, 100, 110):
        assert read(source, indices) == [records[index] for index in indices]
    # A sidecar gives whole blocks, of which these files have only two or three.
    assert server.bytes_sent < (1.1 if sidecars else 0.75) * stored_bytes(tmp_path)
    assert sidecars or source.reader._table.held < 0.25 * sum(source.reader.sizes)
    assert sorted(source._rows._whole) == list(range(4 * sidecars))


@each_kind
@pytest.mark.parametrize(("budget", "remote"), [(0, False), (0, True), (100, True)])
def test_any_rows_from_many_threads(
    tmp_path, server, monkeypatch, kind, compression, budget, remote
):
    monkeypatch.setenv("JAXDATA_READ_CACHE_MIB", str(budget))
    monkeypatch.setattr(chunks.ChunkTable, "fits", budget > 0)
    monkeypatch.setattr(cursors, "CHUNK_BYTES", 32 << 10)
    records = write(tmp_path, kind, compression, 2, 60)
    source = source_of(kind, f"{server.url if remote else tmp_path}/x-{{00..01}}", 60)

    def check(seed):
        indices = np.random.default_rng(seed).integers(60 + 5 * seed, size=4)
        source.prefetch(Request.direct(indices + 1))
        return read(source, indices) == [records[index] for index in indices]

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(check, range(12)))
    assert not source.reader._table.chunks["pins"].any()


@pytest.mark.parametrize("kind", ["tfrecord", "tar"])
@pytest.mark.parametrize("compression", [None, "gzip"])
def test_opening_reads_few_files_and_finds_the_same_however_counts_are_known(
    tmp_path, server, monkeypatch, kind, compression
):
    monkeypatch.setattr(indexed, "_SAMPLED_FILES", 2)
    write(tmp_path, kind, compression, 24, 3)

    def described(files, counts):
        source = source_of(kind, files, counts)
        return vars(source.rough_blocks), source.row_key()

    def files_read(counts):
        server.requests.clear()
        np.testing.assert_equal(described(server.url + "/x-{00..23}", counts), scanned)
        return len({name for method, name in server.requests if method == "GET" and "x-" in name})

    scanned = described(tmp_path / "x-*", None)
    assert files_read(3) <= 3
    source_of(kind, tmp_path / "x-*", 3).indexer.publish(expand(tmp_path / "x-*"))
    assert files_read(None) <= 12  # A manifest from another place is tried on eight files.


@pytest.mark.parametrize("kind", ["tfrecord", "tar"])
def test_a_loader_looks_at_no_plain_file_however_small_a_part_of_its_data(tmp_path, server, kind):
    write(tmp_path, kind, None, 4, 5)
    parts = [jd.from_source(source_of(kind, f"{server.url}/x-0{{{n},3}}", 5)) for n in range(3)]
    mix = jd.mix(parts, [1, 1, 1])
    server.requests.clear()
    jd.Loader(mix, 4, shuffle=True, sharding="host")
    assert not server.requests


def test_rough_blocks_are_the_exact_ones_unless_the_data_is_vast(tmp_path, monkeypatch):
    write_shards(tmp_path, [300, 0, 1, 700], 4000)
    source = jd.tfrecord(tmp_path / "x-*").source
    np.testing.assert_equal(vars(source.rough_blocks), vars(source.blocks))
    monkeypatch.setattr(indexed, "_MOST_ROUGH_BLOCKS", 3)
    assert set(source.file_starts) < set(source.copied().rough_blocks.starts)
    assert set(source.copied().rough_blocks.starts) < set(source.blocks.starts)


def test_a_file_unlike_those_sampled(tmp_path, server, monkeypatch):
    monkeypatch.setattr(indexed, "_SAMPLED_FILES", 1)
    noise, zeros = random_records(30, 4000), [bytes(20_000)] * 30
    shards = [("gzip", noise), (None, noise), ("zlib", noise), ("gzip", zeros)]
    for number, (compression, records) in enumerate(shards):
        (tmp_path / f"x-{number}").write_bytes(COMPRESS[compression](framed(records)))
    for order in ([0, 1, 2, 3], [1, 0, 3, 2]):
        shutil.rmtree(os.environ["JAXDATA_CACHE"], ignore_errors=True)
        source = source_of("tfrecord", [f"{server.url}/x-{n}" for n in order], 30)
        source.prefetch(Request.direct(range(120)))
        with monkeypatch.context() as patch:
            patch.setitem(vars(source.indexer), "scan", None)
            rows = [row for index in range(120) for row in read(source, [index])]
        assert rows == [record for n in order for record in shards[n][1]]
    shutil.rmtree(os.environ["JAXDATA_CACHE"])
    stated = jd.tfrecord(tmp_path / "x-*", counts=30, compression="GZIP")
    with pytest.raises(jd.DataError, match=r"x-1: .*given as 'GZIP', but this file has none"):
        stated[30]


@pytest.mark.parametrize("place", [0.3, 0.6, 0.9999])
def test_damage_spoils_the_same_rows_however_a_file_is_read(tmp_path, monkeypatch, place):
    monkeypatch.setenv("JAXDATA_CACHE", os.devnull)
    rng = np.random.default_rng(0)
    records = [bytes(rng.integers(4, size=300, dtype=np.uint8)) for _ in range(ROWS)]
    content = bytearray(COMPRESS["gzip"](framed(records)))
    content[int(place * len(content))] ^= 0xFF
    (tmp_path / "x").write_bytes(content)

    def good_rows(order, counts=ROWS):
        dataset = jd.tfrecord(tmp_path / "x", counts=counts, on_error="substitute")
        return {n for n in order if n < len(dataset) and dataset[n] == records[n]}

    forwards = good_rows(range(ROWS))
    assert 0 < len(forwards) < ROWS
    assert forwards == good_rows(range(ROWS)[::-1]) == good_rows(range(ROWS), None)


@each_kind
def test_a_scan_goes_on_after_a_failure_a_fork_an_interrupt_or_a_copy(
    tmp_path, server, monkeypatch, kind, compression
):
    def interrupted(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(retry, "_FIRST_WAIT_SECONDS", 0.0002)
    records = write(tmp_path, kind, compression, 1)
    source = source_of(kind, server.url + "/x-00")
    assert read(source, range(10)) == records[:10]
    server.status = 403
    with pytest.raises(PermissionError):
        read(source, range(10, 80))
    server.status = None
    assert read(source, range(10, 80)) == records[10:80]
    assert_in_child(lambda: read(source, range(80, 120)) == records[80:120])
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(scanner.Scanner, "forget_before", interrupted)
        read(source, range(80, 150))
    for each in (pickle.loads(pickle.dumps(source)), source):
        shutil.rmtree(os.environ["JAXDATA_CACHE"], ignore_errors=True)
        assert read(each, range(70, ROWS)) == records[70:]


def test_long_records_on_a_disk_are_indexed_by_their_headers(tmp_path, monkeypatch):
    records = [bytes([n]) * 20_000 for n in range(60)] + random_records(100)
    (path := tmp_path / "x").write_bytes(content := framed(records))
    read_from, offsets = scanner.Scanner.read_from, []
    spy = lambda self, at, needed: offsets.append(at) or read_from(self, at, needed)  # noqa: E731
    monkeypatch.setattr(scanner.Scanner, "read_from", spy)
    assert list(jd.tfrecord(path, counts=160)) == records
    assert len(offsets) <= 4
    path.write_bytes(content[: 30 * 20_016] + b"?" + content[30 * 20_016 + 1 :])
    with pytest.raises(jd.DataError, match=r"breaks at record 30.*length does not match"):
        jd.tfrecord(path, counts=160).to_numpy()


def test_a_wrong_count_is_found_by_the_last_row_at_the_latest(tmp_path):
    write_shards(tmp_path, [100], 4000, "gzip")
    for count in (0, 99, 101, 1 << 50):
        shutil.rmtree(os.environ["JAXDATA_CACHE"], ignore_errors=True)
        with pytest.raises(jd.DataError, match=f"holds 100 records, .* given as {count:,}"):
            jd.tfrecord(tmp_path / "x-0", counts=count)[count - 1]


def test_fields_come_from_the_first_samples_and_may_be_spelt_otherwise_later(tmp_path):
    names = ["jpg"] * 5 + ["png", "jpg.gz"]
    members = [
        member
        for n, name in enumerate(names)
        for image in [gzip.compress(b"x") if name.endswith(".gz") else b"x"]
        for member in [(f"{n}.{name}", image), (f"{n}.cls", b"%d" % n)]
    ]
    (path := tmp_path / "x").write_bytes(tar(members))
    for fields in (None, {"image": "jpg;png", "label": "cls"}):
        rows = check_dataset(jd.webdataset(path, counts=7, fields=fields))
        assert (list(rows["image"]), list(rows["label"])) == ([b"x"] * 7, list(range(7)))
    with pytest.raises(KeyError, match="None of the first 3 samples has a field 'txt'"):
        jd.webdataset(path, counts=7, fields=["txt"])
