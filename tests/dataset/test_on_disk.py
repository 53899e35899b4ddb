import os
import pickle
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import pytest
import zarr
from contract import assert_same, check_dataset

import jaxdata as jd
from jaxdata.formats.arrays import on_disk
from jaxdata.runtime import budget

ROWS = np.random.default_rng(0).normal(size=(3000, 6, 5)).astype(np.float32)


@pytest.fixture
def small_cache(monkeypatch):
    monkeypatch.setattr(on_disk, "BLOCK_BYTES", 2000)
    monkeypatch.setattr(budget, "limit", lambda: ROWS.nbytes // 5)


def assert_stays_on_disk(dataset, expected):
    assert_same(check_dataset(dataset[:200]), expected[:200])
    pickled = pickle.dumps(dataset)
    assert len(pickled) < ROWS.nbytes / 50
    assert_same(pickle.loads(pickled).to_numpy(), expected)


@pytest.mark.parametrize(
    "view",
    [
        lambda a: a,
        np.asarray,
        lambda a: a[100:-7],
        lambda a: a[::-3, 2:, 1],
        lambda a: a.reshape(-1, 15),
        lambda a: a.transpose(0, 2, 1)[:, None, ::-1],
        lambda a: a[:, 0, 0],
    ],
)
def test_memmaps_and_their_views(tmp_path, view):
    np.save(tmp_path / "rows.npy", ROWS)
    dataset = jd.from_arrays(view(np.load(tmp_path / "rows.npy", mmap_mode="r")))
    assert_stays_on_disk(dataset, np.ascontiguousarray(view(ROWS)))


@pytest.mark.parametrize("dtype", ["<f4", ">f4"])
def test_memmap_at_an_odd_offset(tmp_path, dtype):
    (tmp_path / "rows").write_bytes(bytes(5001) + ROWS.astype(dtype).tobytes())
    mapped = np.memmap(tmp_path / "rows", dtype, "r+", 5001, ROWS.shape)
    assert_stays_on_disk(jd.from_arrays(mapped), ROWS)


def test_maps_that_differ_from_their_file_pickle_their_values(tmp_path):
    np.save(tmp_path / "rows.npy", ROWS)
    private = np.load(tmp_path / "rows.npy", mmap_mode="c")
    private += 1
    for array in (private, np.load(tmp_path / "rows.npy", mmap_mode="r") + 1):
        assert_same(pickle.loads(pickle.dumps(jd.from_arrays(array))).to_numpy(), ROWS + 1)


def test_a_memmapped_file_that_shrinks_or_changes(tmp_path):
    file = tmp_path / "rows.npy"
    np.save(file, ROWS)
    mapped = np.load(file, mmap_mode="r")
    dataset = jd.from_arrays(mapped)
    os.utime(file, (1, 1))
    with pytest.raises(jd.DataError, match="has changed"):
        dataset[0]
    dataset = jd.from_arrays(mapped)
    os.truncate(file, 200)
    with pytest.raises(jd.DataError, match=r"rows\.npy: The file has changed"):
        dataset[-1]
    with pytest.raises(jd.DataError, match="has shrunk"):
        jd.from_arrays(mapped)


def test_a_replaced_file_is_still_mapped_but_not_for_a_worker(tmp_path):
    np.save(tmp_path / "rows.npy", ROWS)
    np.save(tmp_path / "new.npy", -ROWS)
    dataset = jd.from_arrays(np.load(tmp_path / "rows.npy", mmap_mode="r"))
    os.replace(tmp_path / "new.npy", tmp_path / "rows.npy")
    assert_same(dataset[5], ROWS[5])
    with pytest.raises(jd.DataError, match="has changed"):
        pickle.loads(pickle.dumps(dataset))[5]


@pytest.mark.parametrize(
    "layout",
    [{}, {"dtype": ">f4"}, {"chunks": (7, 2, 5)}, {"compression": "gzip", "shuffle": True}],
)
def test_hdf5_outlives_its_file_object(tmp_path, layout):
    with h5py.File(tmp_path / "rows.h5", "w", userblock_size=1024) as file:
        dataset = jd.from_arrays(file.create_dataset("in/group", data=ROWS, **layout))
        assert_same(dataset[-1], ROWS[-1])
    assert_stays_on_disk(dataset, ROWS)


def test_hdf5_file_with_every_kind_of_column(tmp_path):
    with h5py.File(tmp_path / "rows.h5", "w", userblock_size=512) as file:
        file["flags"] = [True, False, True]
        file["nested/text"] = ["a", "", "ü"]
        file["fixed"] = np.array([b"x", b"yy", b""])
        file.create_dataset("unwritten", (3, 2), "i2", fillvalue=7)
        ragged = file.create_dataset("ragged", (3,), h5py.vlen_dtype("i4"))
        ragged[0], ragged[2] = [1, 2], [3]
    with h5py.File(tmp_path / "rows.h5") as file:
        dataset = jd.from_arrays(file)
        dataset[0]["ragged"][:] = 0
        rows = check_dataset(dataset)
    assert_same(rows["flags"], np.array([True, False, True]))
    assert rows["nested"]["text"].tolist() == [b"a", b"", "ü".encode()]
    assert rows["fixed"].tolist() == [b"x", b"yy", b""]
    assert rows["unwritten"].tolist() == [[7, 7]] * 3
    assert [row.tolist() for row in rows["ragged"]] == [[1, 2], [], [3]]


@pytest.mark.parametrize("name", ["sample_data.h5", "sample_data_2_gzip.h5"])
def test_caffes_files(real_files, name):
    with h5py.File(real_files / "hdf5" / name) as file:
        assert_same(check_dataset(jd.from_arrays(file)), {key: file[key][:] for key in file})


def test_a_damaged_hdf5_chunk(tmp_path):
    with h5py.File(tmp_path / "rows.h5", "w") as file:
        stored = file.create_dataset("x", data=ROWS, chunks=(100, 6, 5), compression="gzip")
        offset = stored.id.get_chunk_info(0).byte_offset
    with open(tmp_path / "rows.h5", "r+b") as stream:
        stream.seek(offset + 50)
        stream.write(bytes(20))
    with h5py.File(tmp_path / "rows.h5") as file, pytest.raises(jd.DataError, match="Rows 0 to"):
        jd.from_arrays(file)[0]


def test_zarr(tmp_path):
    array = zarr.create_array(tmp_path / "rows", data=ROWS, chunks=(500, 3, 5))
    assert_stays_on_disk(jd.from_arrays(array), ROWS)
    text = zarr.create_array(tmp_path / "text", shape=(2,), dtype=str)
    text[:] = ["a", "bc"]
    assert check_dataset(jd.from_arrays(text)).tolist() == ["a", "bc"]


def test_a_mix_leaves_arrays_on_disk(tmp_path):
    np.save(tmp_path / "rows.npy", ROWS)
    mapped, held = (
        jd.from_arrays(np.load(tmp_path / "rows.npy", mmap_mode="r")),
        jd.from_arrays(ROWS),
    )
    assert held.source.merged([mapped.source]) is None
    assert held.source.merged([held.source]).size == 2 * len(ROWS)
    assert_same(*(jd.mix([each, held], [1, 2], length=50).to_numpy() for each in (mapped, held)))


class Counting:
    shape, dtype, chunks = ROWS.shape, ROWS.dtype, (16, 6, 5)
    rows_read = 0

    def __getitem__(self, rows):
        self.rows_read += len(ROWS[rows])
        return ROWS[rows]


def test_chunks_that_fit_are_decoded_once():
    array = Counting()
    for _ in jd.Loader(jd.from_arrays(array), 50, shuffle=True, epochs=3, sharding="host"):
        pass
    assert array.rows_read == len(ROWS)


def test_chunks_that_do_not_fit_are_decoded_once_an_epoch(small_cache):
    array = Counting()
    dataset = jd.from_arrays(array)
    assert dataset.blocks.nbytes == ROWS.nbytes
    assert np.all(dataset.blocks.starts[:-1] % 16 == 0)
    loader = jd.Loader(dataset, 50, shuffle=jd.ShardShuffle(32, 1), sharding="host")
    for step in range(60):
        assert_same(loader.batch_at(step), ROWS[loader.indices_at(step)])
    assert len(ROWS) <= array.rows_read < 1.3 * len(ROWS)


def test_threads_that_push_out_each_others_chunks(small_cache):
    dataset = jd.from_arrays(Counting())
    requests = np.random.default_rng(0).integers(len(ROWS), size=(100, 30))
    with ThreadPoolExecutor(6) as pool:
        assert_same(np.stack(list(pool.map(dataset.get_batch, requests))), ROWS[requests])


def test_an_order_that_wastes_decoding_is_logged_once(small_cache, caplog):
    # On one thread, since threads share what they decode and so waste less by luck.
    dataset = jd.from_arrays(Counting())
    for indices in np.random.default_rng(0).integers(len(ROWS), size=(100, 30)):
        dataset.get_batch(indices)
    assert caplog.text.count("Use a StreamShuffle") == 1


def test_a_mapped_file_that_is_rewritten_during_a_read(tmp_path, monkeypatch):
    file = tmp_path / "rows.npy"
    np.save(file, ROWS)
    os.utime(file, (1, 1))
    dataset = jd.from_arrays(np.load(file, mmap_mode="r"))

    def after_the_check(*arguments):
        np.save(file, -ROWS)
        return gather_rows(*arguments)

    gather_rows = on_disk.gather_rows
    monkeypatch.setattr(on_disk, "gather_rows", after_the_check)
    with pytest.raises(jd.DataError, match="has changed"):
        dataset.to_numpy()


def test_mapped_columns_of_text_and_in_fortran_order(tmp_path):
    columns = {"x": np.asfortranarray(ROWS[:50]), "text": np.array(["a", "bc"] * 25)}
    for name, column in columns.items():
        np.save(tmp_path / name, column)
    mapped = {name: np.load(tmp_path / f"{name}.npy", mmap_mode="r") for name in columns}
    assert_same(check_dataset(jd.from_arrays(mapped)), jd.from_arrays(columns).to_numpy())
