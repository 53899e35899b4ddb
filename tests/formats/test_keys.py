"""What names a cache, and what tells a saved state that the data is another."""

import importlib.util
import shutil

import h5py
import jax
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr
from pictures import encode, photo
from protos import example, write_array_record
from tfrecord_files import framed

import jaxdata as jd
from jaxdata import features as F
from jaxdata.core.source import source_of, tree_of

PLAIN = (str, bytes, int, float, np.generic, np.ndarray, np.dtype)
PNG = encode(photo(12, 16), "PNG")
RECORDS = [example({"n": number, "image": PNG}) for number in range(4)]


def key_of(dataset):
    nodes = list(tree_of(source_of(dataset)))
    keys = [node.key() for node in nodes]
    assert all(isinstance(leaf, PLAIN) for leaf in jax.tree.leaves(keys)), keys
    return repr([keys, [file.path for node in nodes for file in node.files]])


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_every_setting_that_shapes_rows_is_in_the_key(tmp_path):
    (tmp_path / "records").write_bytes(framed(RECORDS))
    write_array_record("array_record", RECORDS)
    pq.write_table(pa.table({"n": [1, None], "pair": [[1, 2]] * 2}), "table")
    np.arange(64, dtype="u2").tofile("tokens")
    with h5py.File("file.h5", "w") as file:
        for name in "ab":
            file[name] = np.arange(4)
            file.create_dataset(f"chunked {name}", data=np.arange(4), chunks=(2,))

    def variants():
        ints = F.Fixed((), "int32")
        for feature in (
            *(ints, F.Fixed((), "int64"), F.Fixed((1,), "int32"), F.Fixed((), "int32", 7)),
            *(F.Fixed((), "int32", key="m"), F.VarLen("int32"), F.Sequence("int32")),
            *(F.VarLen(ints, 2), F.VarLen(ints, 2, pad=1), F.VarLen(ints, 2, overlong="truncate")),
        ):
            yield jd.tfrecord("records", {"n": feature})
        yield from (jd.tfrecord("records", check_crc=check) for check in (False, True))
        yield from (jd.array_record("array_record", features=each) for each in (None, "infer"))
        images = jd.tfrecord("records", "infer")
        for settings in ({}, {"crop": None}, {"antialias": False}, {"fraction": 0.5}):
            yield jd.decode_images(images, 8, **settings)
        for settings in ({}, {"scale": (0.5, 1)}, {"ratio": (1, 1)}):
            yield jd.decode_images(images, 8, crop="random", **settings)
        yield from (jd.decode_images(images, size) for size in (None, (8, 4)))
        for settings in ({}, {"fill": 0}, {"fill": 1}, {"shapes": {"pair": None}}):
            yield jd.parquet("table", **settings)
        for length, dtype, eod in [(4, "u2", None), (4, "i2", None), (4, "u2", 0), (5, "u2", 0)]:
            yield jd.tokens("tokens", length, dtype=dtype, eod=eod)
        mapped = np.memmap("tokens", "u2", "r")
        for array in (mapped[:8], mapped[1:9], mapped[:16:2], mapped[:8].view("i2")):
            yield jd.from_arrays(array)
        yield from (jd.from_arrays({name: np.arange(3) + n}) for name in "ab" for n in (0, 1))
        yield from map(jd.from_arrays, h5py.File("file.h5").values())
        if importlib.util.find_spec("datasets"):
            table = importlib.import_module("datasets").Dataset.from_dict({"a": [1], "b": [2]})
            yield from map(jd.from_source, (table, table.with_format(columns=["a"])))

    keys = list(map(key_of, variants()))
    assert len(set(keys)) == len(keys)
    assert keys == list(map(key_of, variants()))


def test_a_chunked_array_is_its_own_key():
    array = zarr.array(np.arange(6), chunks=(2,))
    assert source_of(jd.from_arrays(array)).key()[1] is array


def sample_of(dataset):
    [sample] = filter(None, (node.content_sample() for node in tree_of(source_of(dataset))))
    return sample


def stored(kind, folder, values=None):
    path = f"{folder}/values.npy"
    if values is not None:
        folder.mkdir()
    if kind == "memmap":
        if values is not None:
            np.save(path, values)
        return jd.from_arrays(np.load(path, mmap_mode="r"))
    if kind == "zarr":
        if values is not None:
            zarr.save(path, values)
        return jd.from_arrays(zarr.open(path, mode="r"))
    if kind == "hugging face":
        datasets = pytest.importorskip("datasets")
        if values is not None:
            datasets.Dataset.from_dict({"x": values}).save_to_disk(path)
        return jd.from_source(datasets.load_from_disk(path))
    if values is not None:
        with h5py.File(path, "w") as file:
            file.create_dataset("x", data=values, chunks=(4,) if kind == "chunked hdf5" else None)
    return jd.from_arrays(h5py.File(path))


@pytest.mark.parametrize("kind", ["memmap", "hdf5", "chunked hdf5", "zarr", "hugging face"])
def test_a_state_survives_a_move_but_not_other_values(tmp_path, kind):
    values = np.arange(64)
    state = jd.Loader(stored(kind, tmp_path / "first", values), 8, sharding="host").get_state()
    shutil.move(tmp_path / "first", tmp_path / "moved")
    jd.Loader(stored(kind, tmp_path / "moved"), 8, sharding="host").set_state(state)
    other = jd.Loader(stored(kind, tmp_path / "other", values[::-1]), 8, sharding="host")
    with pytest.raises(ValueError, match="data"):
        other.set_state(state)


def test_hugging_face_samples_the_same_after_save_to_disk_and_select(tmp_path):
    datasets = pytest.importorskip("datasets")
    (tmp_path / "picture.png").write_bytes(PNG)
    columns = {"image": ["picture.png"] * 3, "n": [1, None, 3], "ids": [[1], [], [2, 3]]}
    first = datasets.Dataset.from_dict(columns).cast_column("image", datasets.Image())
    first.save_to_disk("saved")
    saved = jd.from_source(datasets.load_from_disk("saved"))
    assert sample_of(jd.from_source(first)) == sample_of(saved) == sample_of(saved.select("ids"))
    assert source_of(jd.from_arrays(np.arange(3))).content_sample() is None
