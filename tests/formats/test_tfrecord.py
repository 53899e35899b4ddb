import gzip
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from contract import check_dataset
from protos import example
from sidecars import write_sidecars
from tfrecord_files import COMPRESS, framed, random_records, write_shards

import jaxdata as jd
from jaxdata import features as F
from jaxdata.formats.tfrecord import frame, is_tfrecord
from jaxdata.formats.tfrecord.framing import INDEXER
from jaxdata.indices import starts_of
from jaxdata.storage.file import LocalFile
from jaxdata.storage.files import expand
from jaxdata.storage.range_reader import Records

each_compression = pytest.mark.parametrize("compression", list(COMPRESS))


@pytest.fixture
def cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("indexes")
    monkeypatch.setenv("JAXDATA_CACHE", str(folder))
    return folder / "indexes"


@each_compression
@pytest.mark.parametrize("counted", [False, True])
def test_shards_keep_the_contract(tmp_path, compression, counted):
    counts = [0, 30, 0, 1, 70, 0]
    records = write_shards(tmp_path, counts, compression=compression)
    dataset = jd.tfrecord(tmp_path / "x-*", counts=counts if counted else None)
    assert list(check_dataset(dataset)) == records
    assert dataset.locate(31) == (str(tmp_path / "x-4"), 0)
    assert dataset.blocks.sequential == bool(compression)
    assert len(dataset.blocks.file_starts) == len(dataset.source.files) + 1 == 7


def test_examples_are_parsed(tmp_path):
    (tmp_path / "x").write_bytes(framed(example({"label": n}) for n in range(50)))
    rows = check_dataset(jd.tfrecord(tmp_path / "x", {"label": F.Fixed((), "int32")}))
    assert rows["label"].tolist() == list(range(50))


@each_compression
def test_records_of_every_size(tmp_path, compression):
    rng = np.random.default_rng(0)
    sizes = [*range(40), 8176, 8192, 300_000, 2_500_000, 0, 2_500_000, 1_400_000, 7, (1 << 20) - 20]
    records = [rng.bytes(size) for size in sizes]
    (tmp_path / "x").write_bytes(COMPRESS[compression](framed(records)))
    dataset = jd.tfrecord(tmp_path / "x")
    order = rng.permutation(len(records))
    assert [dataset[row] for row in order] == [records[row] for row in order]
    assert list(dataset.to_numpy()) == records


def test_compressions_may_be_mixed_and_gzip_may_have_members(tmp_path):
    records = random_records(90)
    content = framed(records[60:])
    members = [content[:5], b"", content[5:999], content[999:]]
    (tmp_path / "a").write_bytes(framed(records[:30]))
    (tmp_path / "b").write_bytes(COMPRESS["zlib"](framed(records[30:60])))
    (tmp_path / "c").write_bytes(b"".join(map(gzip.compress, members)) + bytes(512))
    assert list(jd.tfrecord(tmp_path / "*").to_numpy()) == records


@pytest.mark.parametrize("length", [0x088B1F, 0x9C78])
def test_a_plain_file_may_start_like_a_compressed_one(tmp_path, length):
    (tmp_path / "x.gz").write_bytes(framed([bytes(length)]))
    assert jd.tfrecord(tmp_path / "x.gz")[0] == bytes(length)


def test_a_stated_compression_is_checked(tmp_path):
    write_shards(tmp_path, [3], compression="gzip")
    for spelling in ("GZIP", "gzip", "", None):
        assert len(jd.tfrecord(tmp_path / "x-0", compression=spelling)) == 3
    with pytest.raises(jd.DataError, match="given as 'ZLIB', but this file has gzip"):
        jd.tfrecord(tmp_path / "x-0", compression="ZLIB")
    with pytest.raises(ValueError, match="compression must be one of"):
        jd.tfrecord(tmp_path / "x-0", compression="snappy")


@each_compression
def test_the_order_is_the_same_from_a_scan_a_sidecar_or_counts(tmp_path, cache, compression):
    counts = [900, 0, 1500, 40]
    write_shards(tmp_path, counts, 1000, compression)

    def described(**options):
        shutil.rmtree(cache, ignore_errors=True)
        dataset = jd.tfrecord(tmp_path / "x-*", **options)
        loader = jd.Loader(dataset, 64, shuffle=jd.ShardShuffle(), sharding="host")
        blocks = dataset.blocks
        return blocks.starts.tolist(), blocks.nbytes, loader.get_state(), list(loader.batch_at(3))

    scanned = described()
    assert described(counts=counts) == scanned
    write_sidecars(INDEXER, expand(tmp_path / "x-*"))
    assert described() == scanned
    assert not cache.exists()


def test_nbytes_is_the_inflated_size(tmp_path):
    content = framed([bytes(1000)] * 100)
    for name in "ab":
        (tmp_path / name).write_bytes(gzip.compress(content))
    assert jd.tfrecord(tmp_path / "*").blocks.nbytes == 2 * len(content)


def test_with_counts_only_the_files_read_are_indexed(tmp_path, cache):
    records = write_shards(tmp_path, [10] * 5)
    dataset = jd.tfrecord(tmp_path / "x-*", counts=10)
    assert dataset.blocks.nbytes and not cache.exists()
    assert dataset[25] == records[25]
    assert len(list(cache.iterdir())) == 1


def test_wrong_counts_are_refused(tmp_path):
    write_shards(tmp_path, [10, 10])
    for count in (9, 11):
        dataset = jd.tfrecord(tmp_path / "x-*", counts=[10, count], on_error="substitute")
        with pytest.raises(jd.DataError, match=f"x-1: .* holds 10 records, .* given as {count}"):
            dataset.to_numpy()
    with pytest.raises(jd.DataError, match=r"x-1: .* given as 0"):
        jd.tfrecord(tmp_path / "x-*", counts=[10, 0])
    with pytest.raises(ValueError, match="counts has 3 entries, but there are 2 files"):
        jd.tfrecord(tmp_path / "x-*", counts=[1, 2, 3])
    with pytest.raises(ValueError, match="counts must be at least 0"):
        jd.tfrecord(tmp_path / "x-*", counts=-1)


def test_frame_matches_another_writer():
    records = random_records(200)
    bounds = starts_of(list(map(len, records)))
    data = np.frombuffer(b"".join(records), np.uint8)
    assert frame(Records(data, bounds[:-1], bounds[1:])).tobytes() == framed(records)


@each_compression
def test_is_tfrecord(tmp_path, compression):
    for content, verdict in [(framed([b"x"]), True), (b"", True), (b"x = 1\n" * 9, False)]:
        (tmp_path / "x").write_bytes(COMPRESS[compression](content))
        assert is_tfrecord(LocalFile.at(tmp_path / "x")) == verdict


def test_checksums_without_the_processors_instruction(tmp_path):
    write_shards(tmp_path, [50])
    program = (
        "import sys, jaxdata as jd; from jaxdata.formats.tfrecord import crc;"
        "print(len(jd.tfrecord(sys.argv[1]).to_numpy()), hasattr(crc, '_TABLES'))"
    )
    command = [sys.executable, "-c", program, tmp_path / "x-0"]
    output = subprocess.check_output(command, env=os.environ | {"NUMBA_CPU_NAME": "generic"})
    assert output.split() == [b"50", b"True"]


def test_real_files_read_as_in_tensorflow(real_files):
    tf = pytest.importorskip("tensorflow")
    paths = [path for path in real_files.glob("tfrecord/*/*") if path.suffix != ".txt"]
    assert paths
    for path in paths:
        theirs = tf.data.TFRecordDataset(str(path), "GZIP" if path.suffix == ".gz" else "")
        assert list(jd.tfrecord(path)) == list(theirs.as_numpy_iterator())
