import gc
import os
import pickle
import resource
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from tfrecord_files import COMPRESS, write_shards

import jaxdata as jd
from jaxdata.order import decision
from jaxdata.runtime.budget import enforce, held_bytes
from jaxdata.runtime.report import Report
from jaxdata.storage import chunks, cursors, inflate
from jaxdata.storage.file import LocalFile
from jaxdata.storage.range_reader import RangeReader

SIZES = [3_000_000, 0, 700, 1_000_000]


def make_contents(folder, compression, sizes=SIZES):
    plain = [np.random.default_rng(size).bytes(size) for size in sizes]
    for number, content in enumerate(plain):
        (folder / str(number)).write_bytes(COMPRESS[compression](content))
    files = [LocalFile.at(folder / str(number)) for number in range(len(sizes))]
    return RangeReader(files, [compression] * len(files), sizes), plain


def read(contents, ranges, streaming=False):
    report = Report()
    data, starts, ends = contents.read(*np.array(ranges).reshape(-1, 3).T, report, streaming)
    return [data[start:end].tobytes() for start, end in zip(starts, ends, strict=True)], report


@pytest.mark.parametrize("compression", [None, "gzip"])
@pytest.mark.parametrize("budget", [0, 1, 100])
def test_any_ranges_from_many_threads(tmp_path, monkeypatch, compression, budget):
    monkeypatch.setenv("JAXDATA_READ_CACHE_MIB", str(budget))
    contents, plain = make_contents(tmp_path, compression)
    contents = pickle.loads(pickle.dumps(contents))

    def check(seed):
        rng = np.random.default_rng(seed)
        ranges = []
        for number in rng.integers(len(SIZES), size=rng.integers(60)):
            offset = rng.integers(SIZES[number] + 1)
            ranges.append(
                (number, offset, min(int(2 ** rng.uniform(-1, 20)), SIZES[number] - offset))
            )
        rows, _ = read(contents, ranges, streaming=seed % 2 == 0)
        return rows == [plain[number][at : at + length] for number, at, length in ranges]

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(check, range(80)))
    assert not contents._table.chunks["pins"].any()
    enforce()
    assert contents._table.held <= budget << 20


def test_a_range_past_the_end_is_refused(tmp_path):
    contents, _ = make_contents(tmp_path, None, [700])
    for offset, length in [(600, 101), (-1, 5), (1 << 62, 1 << 62)]:
        with pytest.raises(jd.DataError, match="file ends sooner"):
            read(contents, [(0, offset, length)])


@pytest.mark.parametrize("budget", [1, 100])
def test_streaming_drops_what_it_has_read_unless_all_fits(tmp_path, monkeypatch, budget):
    monkeypatch.setenv("JAXDATA_READ_CACHE_MIB", str(budget))
    gc.collect()
    before = held_bytes()
    contents, _ = make_contents(tmp_path, None, [2_000_000])
    held = []
    for start in range(0, 2_000_000, 50_000):
        read(contents, [(0, at, 500) for at in range(start, start + 50_000, 500)], streaming=True)
        held.append(contents._table.held)
    assert max(held) <= 2 * chunks._SPARE_BYTES if budget == 1 else held[-1] == 2_000_000
    del contents
    assert held_bytes() <= before


def test_datasets_share_one_budget(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXDATA_READ_CACHE_MIB", "4")
    contents, plain = make_contents(tmp_path, "gzip", [3_000_000])
    copies = [pickle.loads(pickle.dumps(contents)) for _ in range(3)]
    for each in copies * 2:
        assert read(each, [(0, 0, 3_000_000)])[0] == plain
        assert held_bytes() <= 4 << 20


def test_a_bad_budget_is_named(monkeypatch):
    monkeypatch.setenv("JAXDATA_READ_CACHE_MIB", "1GB")
    with pytest.raises(ValueError, match="JAXDATA_READ_CACHE_MIB must be a whole number"):
        RangeReader([])


@pytest.mark.parametrize("counts", [[12_000], [4000] * 3])
def test_compressed_files_are_inflated_about_once_an_epoch(tmp_path, monkeypatch, counts):
    # Scaled down, so that 12 MB count as too much to keep.
    monkeypatch.setenv("JAXDATA_READ_CACHE_MIB", "4")
    monkeypatch.setattr(decision, "RANDOM_ACCESS_BYTES", 0)
    monkeypatch.setattr(cursors, "CHUNK_BYTES", 16 << 10)
    monkeypatch.setattr(cursors, "_NEAR_BYTES", 64 << 10)
    monkeypatch.setattr(inflate, "_PIECE_BYTES", 2 << 10)
    monkeypatch.setattr(inflate, "_STATE_BYTES", 1 << 10)
    records = write_shards(tmp_path, counts, 2000, "gzip")
    dataset = jd.tfrecord(tmp_path / "x-*")
    loader = jd.Loader(dataset, 200, shuffle=jd.ShardShuffle(200, 8), sharding="host", threads=0)
    totals = []
    for _ in range(3):
        assert sorted(row for batch in loader for row in batch) == sorted(records)
        totals.append(loader.stats.bytes_read / dataset.blocks.nbytes)
    assert totals[0] < 2.1
    assert totals[2] - totals[0] < 2 * 1.15


def test_many_files_need_few_descriptors(tmp_path):
    records = write_shards(tmp_path, [2] * 300)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 40, limits[1]))
    try:
        rows = jd.tfrecord(tmp_path / "x-{0..299}").to_numpy()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert list(rows) == records
