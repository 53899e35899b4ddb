"""What release 0.1.0 stored must open whole. The fixtures were written by that release."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from contract import assert_same
from protos import write_array_record

import jaxdata as jd
from jaxdata import features as F
from jaxdata.formats.images import cutter
from jaxdata.formats.tfrecord import framing
from jaxdata.formats.webdataset import scan

RELEASE = Path(__file__).parent / "fixtures" / "release-0.1.0"
FEATURES = {"label": F.Fixed((), "int32"), "ids": F.VarLen("int32", 4), "image": F.Bytes()}


def table():
    ragged = np.fromiter((np.arange(1 + n % 3, dtype=np.int32) for n in range(6)), object)
    return jd.from_arrays(
        {"x": np.arange(6, dtype=np.int32), "ids": ragged, "text": list("abcdéf")}
    )


def hdf5(folder):
    import h5py

    with h5py.File(folder / "x.h5") as file:
        return jd.from_arrays(file)


DATASETS = {
    "arrays": lambda at: table(),
    "views": lambda at: jd.concat([table()[1:]] * 9).split([0.5, 0.5])[0].select("x"),
    "mix": lambda at: jd.mix([table(), table()[2:]], {0: [1, 3], 5: [1, 1]}, length=9),
    "map": lambda at: table().select("x").map(dict).map_batch(dict),
    "from_source": lambda at: jd.from_source([{"x": 1}, {"x": 2}]),
    "cache": lambda at: table().cache(),
    "memmap": lambda at: jd.from_arrays(np.memmap(at / "corpus.bin", np.uint16, "r")),
    "hdf5": hdf5,
    "records": lambda at: jd.tfrecord(at / "x.tfrecord", on_error="substitute"),
    "features": lambda at: jd.tfrecord(at / "x.tfrecord", FEATURES),
    "inferred": lambda at: jd.tfrecord(at / "x.tfrecord", "infer"),
    "images": lambda at: jd.decode_images(jd.tfrecord(at / "x.tfrecord", FEATURES), 2),
    "array_record": lambda at: jd.array_record(at / "x.array_record", features=FEATURES),
    # Ragged, since a stacked column's spec is JAX's, and its hash follows JAX's version.
    "webdataset": lambda at: jd.webdataset(at / "x.tar", shapes={"npy": None}),
    "parquet": lambda at: jd.parquet(at / "x.parquet"),
    "image_folder": lambda at: jd.image_folder(at / "pictures"),
    "windows": lambda at: jd.tokens(at / "corpus.bin", 4, eod=3),
    "pack": lambda at: jd.pack(jd.tokens(at / "corpus.bin"), 8),
}


@pytest.fixture
def folder(tmp_path):
    return copied_to(tmp_path / "copy")


def copied_to(folder):
    shutil.copytree(RELEASE, folder)
    write_array_record(folder / "x.array_record", list(jd.tfrecord(folder / "x.tfrecord")))
    for path in folder.rglob("*"):
        os.utime(path, ns=(0, 0))
    return folder


@pytest.mark.parametrize("name", DATASETS)
def test_a_dataset_keeps_the_repr_that_grain_checkpoints_hold(name, folder):
    assert repr(DATASETS[name](folder)) == json.loads((RELEASE / "reprs.json").read_text())[name]


def test_cached_pixels_are_used(folder, monkeypatch):
    records = jd.tfrecord(folder / "x.tfrecord", FEATURES)[:1]
    expected = jd.decode_images(records, 2).to_numpy()
    monkeypatch.delattr(cutter, "open_image")
    assert_same(jd.decode_images(records, 2, cache=folder / "pixels").to_numpy(), expected)


@pytest.mark.parametrize(("indexer", "name"), [(framing, "records"), (scan, "webdataset")])
def test_a_sidecar_is_used(indexer, name, tmp_path, monkeypatch):
    monkeypatch.setitem(vars(indexer.INDEXER), "scan", None)
    assert len(DATASETS[name](copied_to(tmp_path / "copy")).to_numpy()) > 0
