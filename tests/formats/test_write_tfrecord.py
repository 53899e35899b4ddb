import os

import jax.numpy as jnp
import numpy as np
import pytest
from contract import assert_same
from protos import Example, contents

import jaxdata as jd
from jaxdata import features as F
from jaxdata.core.batches import objects

ROWS = 300


def columns():
    rng = np.random.default_rng(0)
    return {
        "image": rng.integers(256, size=(ROWS, 9, 20), dtype=np.uint8),
        "wide": rng.integers(-(2**63), 2**63, size=(ROWS, 2)) >> rng.integers(64, size=(ROWS, 2)),
        "small": rng.integers(256, size=ROWS, dtype=np.uint8),
        "flag": rng.random(ROWS) < 0.5,
        "nested": {"half": rng.random((ROWS, 3)).astype(jnp.bfloat16)},
        "text": objects(b"\0" * (n % 200) for n in range(ROWS)),
        "ids": objects(np.arange(n % 4) for n in range(ROWS)),
    }


def test_what_is_written_reads_back(tmp_path):
    stem = tmp_path / "new földer [1]" / "train"
    paths = jd.write_tfrecord(jd.from_arrays(columns()), stem, shards=7)
    assert paths == [f"{stem}-{n:05d}-of-00007" for n in range(7)]
    assert sorted(map(str, stem.parent.iterdir())) == paths
    assert {len(jd.tfrecord(path)) for path in paths} == {42, 43}
    features = {
        "image": F.Raw((9, 20), "uint8"),
        "wide": F.Fixed((2,), "int64"),
        "small": F.Fixed((), "uint8"),
        "flag": F.Fixed((), "bool"),
        "nested": {"half": F.Fixed((3,), "bfloat16")},
        "text": F.Bytes(),
        "ids": F.VarLen("int64"),
    }
    assert_same(jd.tfrecord(f"{stem}@7", features=features).to_numpy(), columns())


def test_protobuf_reads_the_examples(tmp_path):
    row = {"n": -3, "x": 0.5, "text": "é", "words": ["a", "b\0"], "exact": np.array([0.1])}
    [path] = jd.write_tfrecord(jd.from_source([row]), tmp_path / "x", raw=["exact"])
    features = Example.FromString(jd.tfrecord(path)[0]).features.feature
    assert {name: contents(feature) for name, feature in features.items()} == {
        "n": ("int64_list", [-3]),
        "x": ("float_list", [0.5]),
        "text": ("bytes_list", ["é".encode()]),
        "words": ("bytes_list", [b"a", b"b\0"]),
        "exact": ("bytes_list", [row["exact"].tobytes()]),
    }


def test_tensorflow_reads_the_files(tmp_path):
    tf = pytest.importorskip("tensorflow")
    expected = columns()
    paths = jd.write_tfrecord(jd.from_arrays(expected), tmp_path / "x", shards=2)
    features = {
        "image": tf.io.FixedLenFeature((), tf.string),
        "wide": tf.io.FixedLenFeature((2,), tf.int64),
        "nested/half": tf.io.FixedLenFeature((3,), tf.float32),
        "ids": tf.io.RaggedFeature(tf.int64),
    }
    found = tf.io.parse_example(next(iter(tf.data.TFRecordDataset(paths).batch(ROWS))), features)
    assert b"".join(found["image"].numpy()) == expected["image"].tobytes()
    assert_same(found["wide"].numpy(), expected["wide"])
    assert_same(found["nested/half"].numpy(), expected["nested"]["half"].astype(np.float32))
    assert found["ids"].to_list() == [ids.tolist() for ids in expected["ids"]]


def test_bytes_are_written_as_they_are_even_over_their_own_files(tmp_path):
    records = [b"", b"a\0", bytes(70_000)]
    paths = jd.write_tfrecord(jd.from_source(records), tmp_path / "x", shards=5)
    jd.write_tfrecord(jd.tfrecord(paths)[::-1], tmp_path / "x", shards=5)
    assert list(jd.tfrecord(paths)) == records[::-1]


def test_lists_that_are_empty_in_some_rows(tmp_path):
    rows = [{"ids": []}] * 9 + [{"ids": [1, 2]}, {"ids": []}, {"ids": [3]}] * 9
    paths = jd.write_tfrecord(jd.from_source(rows), tmp_path / "x")
    found = jd.tfrecord(paths, features={"ids": F.VarLen("int32")})
    assert [{"ids": row["ids"].tolist()} for row in found] == rows


def test_a_failure_leaves_the_old_files(tmp_path):
    data = jd.from_arrays({"n": np.arange(100)})
    paths = jd.write_tfrecord(data[:4], tmp_path / "x", shards=4)
    with pytest.raises(ZeroDivisionError):
        jd.write_tfrecord(data.map(lambda row: {"n": 1 // (int(row["n"]) - 99)}), tmp_path / "x", 4)
    assert sorted(map(str, tmp_path.iterdir())) == paths
    assert jd.tfrecord(paths, features="infer").to_numpy()["n"].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("rows", "settings", "message"),
    [
        ([1, 2], {}, "need names"),
        ([{"x": 1e300}], {}, "'x'.*too large for float32"),
        ([{"x": 1j}], {}, "'x'.*raw="),
        ([{"x": object()}], {}, "'x'.*no other objects"),
        ([{"x": 1}, {"x": 0.5}], {"shards": 2}, "int64 lists in some rows and float"),
        ([{"a/b": 1, "a": {"b": 2}}], {}, "one name"),
        ([{"x": 1}], {"raw": ["y"]}, "raw= names 'y'"),
        ([{"x": 1}], {"shards": 0}, "at least 1"),
    ],
)
def test_what_cannot_be_written(tmp_path, rows, settings, message):
    with pytest.raises((TypeError, ValueError, KeyError), match=message):
        jd.write_tfrecord(jd.from_source(rows), tmp_path / "x", **settings)
    assert not os.listdir(tmp_path)


def test_the_path_names_a_local_file(tmp_path):
    data = jd.from_source([b""])
    with pytest.raises(IsADirectoryError, match="Add a name"):
        jd.write_tfrecord(data, tmp_path)
    with pytest.raises(ValueError, match="local files"):
        jd.write_tfrecord(data, "memory://bucket/x")
