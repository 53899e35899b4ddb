"""`ds[i]` takes a short way to a row on a disk. It must give what a batch gives, errors too."""

import os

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
