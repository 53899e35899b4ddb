import gc
import os
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr
from contract import assert_same
from forking import assert_in_child, stopped_inside
from pictures import encode, photo
from protos import write_array_record
from tar_files import tar
from tfrecord_files import COMPRESS, framed
from token_files import write_llmc
from web_server import Handler, WebServer

import jaxdata as jd
from jaxdata.formats.parquet import cursors
from jaxdata.order import decision
from jaxdata.runtime import budget, buffers
from jaxdata.runtime.turns import Turns

MIB = 1 << 20
# 3 MB in every format.
ROWS = np.random.default_rng(0).integers(97, 123, (1500, 2000), np.uint8)
RECORDS = [row.tobytes() for row in ROWS]


@pytest.fixture
def set_budget(monkeypatch):
    """Sets the budget, once the caches of earlier tests are empty."""

    def set_to(mib):
        gc.collect()
        for holder in list(budget._holders):
            holder.shrink(holder.held)
        for _ in range(2):
            budget._end_round()
        monkeypatch.setenv("JAXDATA_READ_CACHE_MIB", str(mib))

    return set_to


def tfrecord(path, compression=None):
    path.write_bytes(COMPRESS[compression](framed(RECORDS)))
    return jd.tfrecord(path)


def gzipped(path):
    return tfrecord(path, "gzip")


def webdataset(path):
    path.write_bytes(tar([(f"{n}.txt", record) for n, record in enumerate(RECORDS)]))
    return jd.webdataset(path)


def tokens(path):
    write_llmc(path, ROWS.ravel()[:1_500_000])
    return jd.tokens(path, 1000)


def parquet(path):
    pq.write_table(pa.table({"n": range(len(ROWS)), "text": RECORDS}), path, use_dictionary=False)
    return jd.parquet(path)


def array_record(path):
    write_array_record(path, RECORDS, "group_size:4")
    return jd.array_record(path)


def hugging_face(path):
    return jd.from_source(pytest.importorskip("datasets").Dataset.from_dict({"x": RECORDS}))


def zarr_array(path):
    return jd.from_arrays(zarr.create_array(path, data=ROWS, chunks=(100, 2000)))


def hdf5(path):
    with h5py.File(path, "w") as file:
        return jd.from_arrays(file.create_dataset("x", data=ROWS, chunks=(100, 2000)))


def images(path):
    encoded = [encode(photo(90 + n, 100), "BMP") for n in range(100)]
    return jd.decode_images(jd.from_arrays(encoded), 100, cache=True)


FORMATS = [tfrecord, gzipped, webdataset, tokens, parquet, array_record, hugging_face]
FORMATS += [zarr_array, hdf5, images]


def loader_of(dataset, shuffle=True, size=100, **options):
    return jd.Loader(dataset, size, shuffle=shuffle, sharding="host", **{"threads": 0} | options)


def bytes_read_by_an_epoch(dataset, shuffle=True):
    loader = loader_of(dataset, shuffle, 30)
    assert sum(1 for _ in loader) == len(dataset) // 30
    return loader.stats.bytes_read


@pytest.mark.parametrize("make", FORMATS)
def test_a_budget_is_kept_and_changes_no_batch(tmp_path, set_budget, make):
    results, peaks = [], []
    for mib in (1000, 1, 0):
        set_budget(mib)
        dataset, batches, held = make(tmp_path / str(mib)), [], []
        for shuffle in (True, False, jd.ShardShuffle(200, 2)):
            for batch in islice(loader_of(dataset, shuffle), 8):
                batches.append(batch)
                held.append(budget.held_bytes())
        others = set(threading.enumerate())
        threaded = loader_of(dataset, size=100, threads=3)
        results.append([batches, list(threaded)])
        threaded.close()
        # A read ahead that ended later would leave its chunk under the next budget.
        for thread in set(threading.enumerate()) - others:
            thread.join(0.5)
        peaks.append(max(held))
    assert_same(results[1], results[0])
    assert_same(results[2], results[0])
    assert peaks[0] > MIB >= peaks[1]
    assert peaks[2] == 0


@pytest.mark.parametrize(
    "row",
    ["\N{GRINNING FACE}" + "a" * 500, b"a" * 2000, list(range(250)), [["a" * 100] * 5] * 2],
    ids=["text", "bytes", "numbers", "nested"],
)
def test_objects_count_at_their_real_size(tmp_path, set_budget, row):
    rows = [row[: len(row) - n % 2] for n in range(3000)]
    pq.write_table(pa.table({"x": rows}), tmp_path / "x", row_group_size=100)
    jd.parquet(tmp_path / "x")[0]
    set_budget(2)
    dataset = jd.parquet(tmp_path / "x")
    dataset.source.cache.wanted = 1  # as if the estimate were far too low
    tracemalloc.start()
    try:
        for start in range(0, 3000, 100):
            dataset.get_batch([start])
        gc.collect()
        real = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert MIB < budget.held_bytes() <= 2 * MIB
    assert 0.8 < real / budget.held_bytes() < 1.2


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_released_rows_go_back_to_the_system():
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    column = buffers.reserve((50_000, 1001), np.dtype(np.uint8))
    column[:] = 1
    full = resident()
    buffers.release(column, 10, 49_990)
    assert resident() < full - 40_000_000
    assert column[:10].all() and column[49_990:].all()


@pytest.fixture
def no_other_decoders(monkeypatch):
    """Decoders are each given the average, so those of earlier tests must not count."""
    gc.collect()
    monkeypatch.setattr(cursors, "_memory", cursors._ArrowMemory())


@pytest.mark.usefixtures("no_other_decoders")
def test_a_parquet_decoder_counts_its_pages(tmp_path, set_budget):
    set_budget(1000)
    dataset, before = parquet(tmp_path / "x"), pa.total_allocated_bytes()
    dataset[0]
    assert (
        MIB < dataset.source.parked.held == pytest.approx(pa.total_allocated_bytes() - before, 0.1)
    )


@pytest.mark.usefixtures("no_other_decoders")
def test_decoders_on_threads_count_what_they_hold_and_no_other_table(tmp_path, set_budget):
    set_budget(1000)
    parquet(tmp_path / "x")
    dataset, before = jd.parquet([tmp_path / "x"] * 16), pa.total_allocated_bytes()
    with ThreadPoolExecutor(4) as pool:
        for row in range(0, 1200, 300):
            list(pool.map(dataset.__getitem__, range(row, len(dataset), len(ROWS))))
            if row == 0:
                table = pa.allocate_buffer(100 * MIB)
    real = pa.total_allocated_bytes() - before - table.size
    assert 16 * MIB < dataset.source.parked.held == pytest.approx(real, 0.25)


@pytest.mark.parametrize("make", [gzipped, parquet, array_record, zarr_array])
def test_an_idle_dataset_gives_way_to_one_in_use(tmp_path, set_budget, make):
    set_budget(5 + 4 * (make is parquet))
    size = 1 + (make is parquet)
    first, second = (
        jd.concat([make(tmp_path / f"{name}{n}") for n in range(size)]) for name in "ab"
    )
    for dataset in (first, second, first):
        bytes_read_by_an_epoch(dataset)
        bytes_read_by_an_epoch(dataset)
        assert bytes_read_by_an_epoch(dataset) == 0


def test_data_that_can_never_fit_leaves_room_for_data_that_can(tmp_path, set_budget):
    set_budget(6)
    (tmp_path / "large").write_bytes(framed(RECORDS) * 3)
    large, small = jd.tfrecord(tmp_path / "large"), gzipped(tmp_path / "small")
    for _ in zip(loader_of(large, False), loader_of(small, False), strict=False):
        pass
    assert bytes_read_by_an_epoch(small) == 0


@pytest.mark.parametrize(("make", "open_all"), [(gzipped, jd.tfrecord), (parquet, jd.parquet)])
def test_a_concat_of_files_costs_what_one_dataset_does(
    tmp_path, set_budget, monkeypatch, make, open_all
):
    monkeypatch.setattr(decision, "RANDOM_ACCESS_BYTES", 10 * MIB)
    set_budget(20)
    paths, costs = [tmp_path / f"part{n}" for n in range(12)], []
    make(paths[0])
    for path in paths[1:]:
        os.link(paths[0], path)
    for opened in (lambda: open_all(paths), lambda: jd.concat(map(open_all, paths))):
        loader = loader_of(opened(), jd.ShardShuffle(200, 1))
        assert max(budget.held_bytes() for _ in loader) <= 20 * MIB
        costs.append(loader.stats.bytes_read)
    assert costs[1] < 1.2 * costs[0]


def test_images_take_only_the_room_that_data_leaves(tmp_path, set_budget):
    set_budget(4)
    pictures, records = images(tmp_path), gzipped(tmp_path / "x")
    pictures.to_numpy()
    for _ in range(2):
        bytes_read_by_an_epoch(records)
        pictures.to_numpy()
    assert bytes_read_by_an_epoch(records) == 0
    assert 3.5 * MIB < budget.held_bytes() <= 4 * MIB


def test_a_number_of_bytes_for_images_is_outside_the_budget(set_budget, caplog):
    set_budget(0)
    jd.decode_images(jd.from_arrays([encode(photo())]), cache=MIB).to_numpy()
    assert "full" not in caplog.text


def test_worker_processes_share_the_budget(set_budget):
    set_budget(100)
    dataset = jd.from_arrays(np.arange(4)).map(lambda _: budget.limit() >> 20)
    [batch] = jd.Loader(dataset, 4, processes=2, sharding="host")
    assert batch.tolist() == [50] * 4
    assert budget.limit() == 100 * MIB


@pytest.mark.parametrize("mib", [1, 100])
def test_a_child_reads_rows_that_a_thread_was_decoding(set_budget, mib):
    class Array:
        shape, dtype, chunks, stop = ROWS.shape, ROWS.dtype, (100, 2000), staticmethod(bool)

        def __getitem__(self, rows):
            self.stop()
            return ROWS[rows]

    def read(stop):
        array.stop = stop
        dataset[700]

    set_budget(mib)
    dataset = jd.from_arrays(array := Array())
    dataset[0]
    with stopped_inside(read):
        assert_in_child(lambda: np.array_equal(dataset.to_numpy(), ROWS))


@pytest.mark.parametrize("make", [tfrecord, gzipped, parquet])
def test_a_child_reads_though_a_thread_held_the_caches(tmp_path, make):
    def hold(stop):
        with budget.lock, turns.over(10**9):
            stop()

    def check():
        with turns.over(1):
            assert_same(dataset.get_batch(range(0, 1500, 7)), expected)
        return True

    expected = make(tmp_path / "a").get_batch(range(0, 1500, 7))
    dataset, turns = make(tmp_path / "b"), Turns()
    dataset.get_batch([0, 1])
    with stopped_inside(hold):
        assert_in_child(check)


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_a_child_does_not_wait_for_its_parents_fetches(tmp_path, compression):
    class Stalls(Handler):
        wait = staticmethod(bool)

        def serve(self, name):
            wait, Stalls.wait = Stalls.wait, staticmethod(bool)
            wait()
            super().serve(name)

    def check():
        try:
            return dataset.get_batch([700, 701]).tolist() == RECORDS[700:702]
        except RuntimeError as error:  # where the client cannot go on in a child
            return "fork" in str(error)

    tfrecord(tmp_path / "x", compression)
    with WebServer(tmp_path, handler=Stalls) as server, ThreadPoolExecutor(1) as pool:
        dataset, asked = jd.tfrecord(f"{server.url}/x"), threading.Barrier(2)
        dataset.get_batch([0, 1])
        Stalls.wait = staticmethod(lambda: (asked.wait(60), asked.wait(150)))
        read = pool.submit(check)
        asked.wait(60)
        try:
            assert_in_child(check)
        finally:
            asked.wait(60)
        assert read.result()
