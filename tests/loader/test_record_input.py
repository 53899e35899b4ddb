"""Includes the cases of TensorFlow's own RecordInput tests."""

import gzip
import itertools
import zlib

import numpy as np
import pytest

import jaxdata as jd
from jaxdata import features as F


def write_files(folder, counts):
    numbers = itertools.count()
    for file, count in enumerate(counts):
        path = folder / f"part.{file:03d}"
        if count:
            jd.write_tfrecord(
                jd.from_arrays([b"%010d" % next(numbers) for _ in range(count)]), path
            )
        else:
            path.touch()
    return folder / "part.*"


def take(loader, steps):
    return [int(record) for batch in itertools.islice(loader, steps) for record in batch]


@pytest.mark.parametrize(
    ("kind", "compress"), [(None, bytes), ("GZIP", gzip.compress), ("ZLIB", zlib.compress)]
)
def test_one_record(tmp_path, kind, compress):
    pattern = write_files(tmp_path, [1])
    file = tmp_path / "part.000"
    file.write_bytes(compress(file.read_bytes()))
    loader = jd.RecordInput(
        pattern, batch_size=1, file_parallelism=1, file_buffer_size=1, compression_type=kind
    )
    assert next(iter(loader)).tolist() == [b"0000000000"]


def test_no_repeat_within_each_of_three_epochs(tmp_path):
    loader = jd.RecordInput(
        write_files(tmp_path, [100] * 100),
        batch_size=1,
        file_parallelism=2,
        file_buffer_size=2000,
        file_shuffle_shift_ratio=0.33,
        file_random_seed=10,
    )
    epochs = [take(loader, 10_000) for _ in range(3)]
    assert all(sorted(epoch) == list(range(10_000)) for epoch in epochs)
    assert epochs[0] != epochs[1] != epochs[2]
    for number, epoch in enumerate(epochs):
        first_lane = {f"part.{record // 100:03d}" for record in epoch[::2]}
        assert first_lane == {path[-8:] for path in loader.files_at(number)[:50]}


def test_data_smaller_than_the_buffer_with_empty_files(tmp_path):
    loader = jd.RecordInput(
        write_files(tmp_path, [0, 10, 0, 1, 9, 0]), batch_size=10, file_buffer_size=2000
    )
    assert [sorted(take(loader, 2)) for _ in range(3)] == [list(range(20))] * 3
    assert len(loader.files_at(0)) == 6


def test_fifty_batches_from_one_record(tmp_path):
    assert take(jd.RecordInput(write_files(tmp_path, [1]), file_buffer_size=100), 50) == [0] * 1600


def test_a_glob_that_matches_nothing(tmp_path):
    with pytest.raises(FileNotFoundError, match="nothing-"):
        jd.RecordInput(tmp_path / "nothing-*")


def test_it_is_a_loader_over_tfrecord(tmp_path):
    jd.write_tfrecord(jd.from_arrays({"n": np.arange(96)}), tmp_path / "data", shards=3)
    features = {"n": F.Fixed((), "int32")}
    ours = jd.RecordInput(
        tmp_path / "data*", features=features, epochs=2, threads=1, check_crc=False
    )
    dataset = jd.tfrecord(tmp_path / "data*", features)
    loader = jd.Loader(dataset, 32, shuffle=jd.ShardShuffle(10_000, 16), seed=301, epochs=2)
    assert [b["n"].tolist() for b in ours] == [b["n"].tolist() for b in loader]
