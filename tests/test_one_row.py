"""`ds[i]` takes a short way to a row. It must give what a batch gives, errors too."""

import os
from collections import OrderedDict

import jax
import numpy as np
import pytest

import jaxdata as jd


def records(folder, **settings):
    rows = jd.from_arrays({"x": np.arange(60).reshape(20, 3)})
    if not list(folder.iterdir()):
        jd.write_tfrecord(rows, folder / "x", 2)
    paths = sorted(folder.glob("x-*[0-9]"))
    return jd.tfrecord(paths, **settings), paths


def test_every_damaged_byte_of_a_record_is_noticed(tmp_path):
    ds, (path, _) = records(tmp_path)
    whole = list(ds.get_batch(range(20)))
    assert [ds[i] for i in range(20)] == whole
    content, status = path.read_bytes(), path.stat()
    unchecked, _ = records(tmp_path, check_crc=False)
    assert unchecked[0] == whole[0]
    for at in range(len(whole[0]) + 16):
        path.write_bytes(content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :])
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
        for each in [ds, unchecked] if at < 12 else [ds]:
            with pytest.raises(jd.DataError, match=path.name):
                each[0]
        assert ds[1] == whole[1]
    assert unchecked[0] == whole[0]
    os.utime(path, ns=(0, 0))
    with pytest.raises(jd.DataError, match="changed"):
        ds[1]


@pytest.mark.parametrize("settings", [{}, {"eod": 7}, {"tail": "pad"}])
def test_windows_alone_equal_those_of_a_batch(tmp_path, settings):
    rng, paths = np.random.default_rng(0), []
    for number, count in enumerate([23, 0, 4, 5, 16, 31]):
        paths.append(tmp_path / f"{number}.npy")
        np.save(paths[-1], rng.integers(9, size=count).astype(">u4"))
    halves = [jd.tokens(some, 4, **settings) for some in (paths[:3], paths[3:])]
    for ds in [jd.tokens(paths, 4, **settings), jd.concat(halves)]:
        batch = ds.get_batch(range(len(ds)))
        for index in range(len(ds)):
            row = ds[index]
            assert list(row) == sorted(batch)
            for name, values in row.items():
                np.testing.assert_array_equal(values, batch[name][index], strict=True)
                assert values.flags.writeable


def test_a_token_that_is_too_large_is_named(tmp_path):
    np.save(tmp_path / "x.npy", np.array([1, 2, 1 << 31, 3, 4, 5], np.uint32))
    with pytest.raises(jd.DataError, match="2147483648 does not fit"):
        jd.tokens(tmp_path / "x.npy", 4)[0]


def test_a_mapped_row_is_a_copy_from_an_unchanged_file(tmp_path):
    columns = {"x": np.arange(12.0).reshape(4, 3), "y": np.arange(4, dtype=np.int8)}
    for name, column in columns.items():
        np.save(tmp_path / name, column)
    ds = jd.from_arrays({name: np.load(tmp_path / f"{name}.npy", "r") for name in columns})
    for name, value in ds[2].items():
        assert type(value) is type(columns[name][2])
        np.testing.assert_array_equal(value, columns[name][2], strict=True)
    assert ds[2]["x"].flags.owndata
    os.truncate(tmp_path / "x.npy", 0)
    with pytest.raises(jd.DataError, match="changed"):
        ds[2]


def shaped():
    rng = np.random.default_rng(0)
    ragged = [rng.integers(9, size=count, dtype=np.int16) for count in rng.integers(6, size=40)]
    steps = jd.from_arrays({"x": rng.random((600, 2)), "id": np.arange(600) // 7})
    documents = jd.from_arrays({"z": np.arange(40), "ids": ragged, "text": list("ab" * 20)})
    return {
        "ragged": documents,
        "pad": jd.pad(documents, 5),
        "pad of a subset": jd.pad(documents[::-2], 6),
        "windows": jd.windows(steps, range(-1, 2), within="id", stride=2),
        "windows with gaps": jd.windows(steps, [0, 2]),
        "windows of bare rows": jd.windows(jd.from_arrays(np.arange(9)), [1, 2]),
        "unnest": documents.select("z", "ids").unnest("ids", "episode"),
        "unnest of ordered dicts": jd.from_arrays(OrderedDict(ids=ragged)).unnest("ids", "episode"),
        "windows of uneven rows": jd.windows(jd.from_source([[1], [2, 3], [4], [5, 6]]), [0, 1]),
        "unnest with text": documents.unnest("ids"),
        "sample": jd.sample(steps, rng.random(600)),
        "sample of a random map": jd.sample(
            steps[:9].random_map(lambda _, r: r.random(2)), [1] * 9
        ),
    }


@pytest.mark.parametrize("name", shaped())
def test_a_views_row_is_a_copy_of_its_row_in_a_batch(name):
    ds = shaped()[name]
    for _ in range(2):
        for index, row in enumerate(ds):
            alone = ds[index]
            assert repr(alone) == repr(row)
            for values in jax.tree.leaves(alone):
                if isinstance(values, np.ndarray):
                    values[...] = 0


def test_a_row_too_long_to_pad_is_named():
    with pytest.raises(jd.DataError, match="3 long, and is to be padded to 2"):
        jd.pad(jd.from_arrays({"ids": [[1], [2, 3, 4]]}), 2)[1]


def test_a_sample_read_row_by_row_in_a_map_follows_the_epoch():
    drawn = jd.sample(jd.from_arrays(np.arange(64)), np.ones(64))
    wrapped = jd.from_arrays(np.arange(64)).map(lambda index: drawn[index])
    first, second = jd.Loader(wrapped, 64, epochs=2, sharding="host")
    assert sorted(first) == sorted(second) and (first != second).any()
