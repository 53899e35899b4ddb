"""pandas, xarray, zarr groups, structured arrays and .npz files, against their own readers."""

import copy
import decimal
import pickle
from pathlib import Path

import h5py
import jax
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import xarray as xr
import zarr
from contract import assert_same, check_dataset

import jaxdata as jd

N = np.arange(8)
BIG = 2**24 + 1 + N  # which float32 cannot hold
MATRICES = np.random.default_rng(0).normal(size=(8, 2, 3)).astype(np.float32)
GAPPY = [0.5, None] * 4


def arrow(values, kind):
    return pd.array(values, pd.ArrowDtype(kind))


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (pd.array(BIG, "Int32"), BIG.astype(np.int32)),
        (pd.array(N > 3, "boolean"), N > 3),
        (arrow(BIG, pa.uint32()), BIG.astype(np.uint32)),
        (pd.array(GAPPY, "Float32"), np.float32(GAPPY)),
        (arrow(GAPPY, pa.float32()), np.float32(GAPPY)),
        (pd.arrays.SparseArray(N % 2), N % 2),
        (pd.Categorical(BIG), BIG),
        (pd.Categorical(GAPPY), np.float64(GAPPY)),
        (pd.Categorical(["a", None] * 4), np.array(["a", None] * 4)),
        (pd.array(["a", None] * 4, "string"), np.array(["a", None] * 4)),
        (pd.Series(BIG.tolist(), dtype=object), BIG),
        (pd.Series(GAPPY, dtype=object), np.float64(GAPPY)),
        (N.astype("M8[s]"), N.astype("M8[s]")),
        (list(MATRICES), MATRICES),
        (N.reshape(8, 1).tolist(), N.reshape(8, 1)),
        (arrow(MATRICES[:, 0].tolist(), pa.list_(pa.float32())), MATRICES[:, 0]),
        (pa.array(MATRICES.tolist(), pa.list_(pa.list_(pa.float32()))).to_pandas(), MATRICES),
        ([list(range(n)) for n in N], np.fromiter(map(np.arange, N), object)),
        ([{"a": n, "b": {"c": [n]}} for n in range(8)], {"a": N, "b": {"c": N[:, None]}}),
    ],
)
def test_pandas_columns(cells, expected):
    frame = pd.DataFrame({"c": cells}).set_axis(N[::-1])
    dataset = jd.from_arrays(frame)
    assert_same(dataset.to_numpy(), {"c": expected})
    # As it was before such columns were unpacked, so that states of that time still match.
    assert dataset.select("c").source.child.row_key() == [[8]]


def test_a_frame_reaches_the_devices():
    chats = [[{"role": "user"}] * n for n in range(1, 9)]
    frame = pd.DataFrame({"id": pd.array(BIG, "Int64"), "e": list(MATRICES), "chat": chats})
    check_dataset(jd.from_source(frame))
    batch = jd.Loader(frame, 8).batch_at(0)
    assert isinstance(batch["e"], jax.Array) and batch["id"].tolist() == BIG.tolist()
    assert [row["chat"] for row in jd.from_source(frame)] == chats


@pytest.mark.parametrize(
    "cells",
    [
        pd.array([1, 2, None], "Int64"),
        pd.array([True, False, None], "boolean"),
        arrow([1, 2, None], pa.int8()),
        pd.Categorical([1, 2, None]),
        pd.Series([1, 2, None], dtype=object),
        [[1], [2], None],
    ],
)
def test_a_gap_among_integers_is_refused(cells):
    with pytest.raises(ValueError, match=r"'c' lacks 1 .* row 2.*fillna"):
        jd.from_arrays(pd.DataFrame({"c": cells}))


def test_numbered_columns_beside_named_ones_get_text_names():
    frame = pd.DataFrame(np.eye(2)).assign(label=[5, 6])
    assert jd.from_arrays(frame)[1] == {"0": 0, "1": 1, "label": 6}


def test_duplicate_names_are_refused():
    with pytest.raises(ValueError, match=r"more than one column .*\['a'\]"):
        jd.from_arrays(pd.DataFrame(np.ones((8, 3)), columns=["a", "b", "a"]))


@pytest.mark.parametrize("cells", [[1, "?"], [decimal.Decimal(1)] * 2, [2**70, 1], [2**63, -1]])
def test_numbers_that_stay_on_the_host_are_logged_once(cells, caplog):
    dataset = jd.from_arrays({"c": np.array(cells * 8, object), "t": ["a", "b"] * 8, "n": [0] * 16})
    assert [batch["c"].tolist() for batch in jd.Loader(dataset, 8)] == [cells * 4] * 2
    [message] = caplog.messages
    assert "'c'" in message and "stay on the host" in message
    assert list(jd.Loader(dataset, 8, sharding="host")) and list(jd.Loader(dataset.select("t"), 8))
    assert len(caplog.messages) == 1


@pytest.mark.parametrize("place", ["memory", "memmap", "hdf5", "gzip"])
def test_structured_arrays(place, tmp_path):
    records = np.zeros(8, [("id", ">i8"), ("name", "S2"), ("at", [("m", "<f4", (2, 3))])])
    records["id"], records["name"], records["at"]["m"] = BIG, b"ab", MATRICES
    if place == "memmap":
        np.save(tmp_path / "a.npy", records)
        records = np.load(tmp_path / "a.npy", mmap_mode="r")
    elif place != "memory":
        with h5py.File(tmp_path / "a.h5", "w") as file:
            file.create_dataset("r", data=records, compression=4 if place == "gzip" else None)
        records = h5py.File(tmp_path / "a.h5")["r"]
    dataset = jd.from_arrays(records)
    expected = {"id": BIG, "name": np.array([b"ab"] * 8, object), "at": {"m": MATRICES}}
    assert_same(check_dataset(dataset), expected)
    assert isinstance(jd.Loader(dataset.select("at/m"), 8).batch_at(0)["at"]["m"], jax.Array)


def test_npz(tmp_path):
    np.savez_compressed(tmp_path / "a.npz", x=MATRICES, y=N)
    with np.load(tmp_path / "a.npz") as file:
        dataset = jd.from_arrays(file)
    assert_same(dataset.to_numpy(), {"x": MATRICES, "y": N})
    for extra, error in [({"x_test": N[:2]}, ValueError), ({"version": 2}, TypeError)]:
        np.savez(tmp_path / "b.npz", x=N, **extra)
        with np.load(tmp_path / "b.npz") as file, pytest.raises(error, match="for name in names"):
            jd.from_arrays(file)


def test_zarr_groups(tmp_path):
    root = zarr.open_group(tmp_path / "a.zarr", mode="w")
    root.create_array("y", data=N, chunks=(3,))
    root.create_group("seen").create_array("x", data=MATRICES)
    for read in (jd.from_arrays, jd.from_source):
        assert_same(read(root).to_numpy(), {"y": N, "seen": {"x": MATRICES}})


def test_xarray_decodes_each_stored_chunk_once(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxdata.formats.arrays.on_disk.BLOCK_BYTES", 1)
    values = np.random.default_rng(0).normal(size=(4, 24)).astype(np.float32)
    data = xr.Dataset({"t": (("lat", "time"), values)})
    data.to_zarr(tmp_path / "a.zarr", consolidated=False, encoding={"t": {"chunks": (4, 8)}})
    reads = []

    class Counting(zarr.storage.LocalStore):
        async def get(self, key, *args, **kwargs):
            reads.append(key)
            return await super().get(key, *args, **kwargs)

    stored = xr.open_zarr(Counting(tmp_path / "a.zarr"), chunks=None, consolidated=False)
    dataset = jd.from_source(stored.transpose("time", ...))
    assert dataset.blocks.starts.tolist() == [0, 8, 16, 24]
    reads.clear()
    for row in np.random.default_rng(0).permutation(24):
        assert_same(dataset[row], {"t": values[:, row]})
    assert len(reads) == 3
    with pytest.raises(ValueError, match=r"'t': 'lat'.*transpose"):
        jd.from_arrays(data.assign(u=("lon", np.ones(4))))


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("table.csv", r"jd.csv\('table.csv'\)"),
        (Path("a/*.JSONL.zst"), r"jd.jsonl\("),
        ("https://me:secret@127.0.0.1/a.npz", r"^(?!.*secret).*np.load\("),
        ("pictures", "jaxdata inspect"),
    ],
)
def test_a_path_in_place_of_data_is_told_its_reader(name, advice):
    for call in (lambda: jd.Loader(name, 8), lambda: jd.from_source(name)):
        with pytest.raises(TypeError, match=advice):
            call()


@pytest.mark.parametrize(
    ("columns", "transform"),
    [
        ({"x": N, "label": ["a"] * 8}, lambda batch, key: batch["x"] + batch["label"]),
        ({"x": N, "in": {"label": ["a"] * 8}}, lambda batch, key: batch["in"]["label"]),
        ((N, {"label": ["a"] * 8}), lambda batch, key: batch[1]["label"]),
        ((N, ["a"] * 8), lambda batch, key: batch[0] + batch[1]),
    ],
)
def test_text_in_a_transform_is_explained(columns, transform):
    for use in (lambda loader: loader.spec, list):
        with pytest.raises(TypeError, match=r"does not get .*stay on the host.*encode"):
            use(jd.Loader(columns, 8, transform=transform))
    with pytest.raises(KeyError, match="typo"):
        list(jd.Loader(columns, 8, transform=lambda batch, key: {}["typo"]))


def test_the_values_of_a_series_are_read_as_the_series_is():
    with pytest.raises(ValueError, match="lacks 1 of its values"):
        jd.from_arrays({"id": pd.array([2**24 + 1, None], "Int64")})
    assert list(jd.from_arrays(pd.array(["a", None], "string"))) == ["a", None]


def test_an_arrow_table_is_not_taken_for_a_list_of_its_columns():
    with pytest.raises(TypeError, match=r"table\.to_pandas\(\)"):
        jd.from_source(pa.table({"a": [1, 2], "b": [3, 4]}))


def test_ragged_lists_share_a_dtype_and_keep_their_bytes():
    rows = jd.from_arrays({"ids": [[1], []], "raw": [[b"a\0"], [b"b", b"c"]]})
    assert rows[1]["ids"].dtype == np.int64 and rows[0]["raw"] == [b"a\0"]


@pytest.mark.parametrize("count", [2, 3, 50])
@pytest.mark.parametrize("make", [np.asarray, jax.device_put])
def test_a_list_of_arrays_is_a_column_of_rows(count, make):
    rows = [np.full(1 + n % 3, n, np.int16) for n in range(count)]
    even = [np.full(7, n, np.float32) for n in range(count)]
    data = jd.from_arrays({"tokens": list(map(make, rows)), "even": even, "n": np.arange(count)})
    found = check_dataset(data)
    assert_same(list(found["tokens"]), rows)
    assert_same(found["even"], np.stack(even))
    assert len(jd.from_arrays({"tokens": rows, "even": even})) == count


def test_a_list_of_arrays_as_long_as_the_other_columns_is_a_list_of_columns():
    for tree in ({"views": [N, N]}, {"views": [N] * 6, "n": N}):
        assert jd.from_arrays(tree)[3]["views"] == [3] * len(tree["views"])
    assert len(jd.from_arrays({"rows": [N] * 100})) == 100
    with pytest.raises(ValueError, match="equally long") as caught:
        jd.from_arrays({f"column {n}": np.ones(n) for n in range(500)})
    assert len(str(caught.value)) < 400


def test_flat_reads_stay_inside_rows_that_were_changed_or_copied():
    column = np.fromiter((np.arange(n, dtype=np.int32) for n in (900, 0, 5, 700)), object)
    packed = jd.pack(jd.from_arrays({"tokens": column}), 1024, shift=True)
    wanted = packed.to_numpy()
    twins = [copy.deepcopy(packed), pickle.loads(pickle.dumps(packed))]
    column[0] = column[0][:2].copy()
    for each in (packed, *twins):
        assert_same(each.to_numpy(), wanted)
    with pytest.raises(jd.DataError):
        pickle.loads(pickle.dumps(packed)).to_numpy()
