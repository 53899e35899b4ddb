"""Each format gives the same batches from a bucket as from a disk."""

import io
import json
import tarfile

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from contract import assert_same
from protos import example, write_array_record

import jaxdata as jd


@pytest.fixture(scope="module")
def places(tmp_path_factory, s3_options):
    """A folder, a URL that holds the same files, and the options for it."""
    folder = tmp_path_factory.mktemp("formats")
    for part, numbers in enumerate([range(30), range(30, 50)]):
        pq.write_table(pa.table({"n": numbers}), folder / f"{part}.parquet", row_group_size=7)
        records = [example({"n": n}) for n in numbers]
        write_array_record(folder / f"toy-train.array_record-0000{part}-of-00002", records)
        with tarfile.open(folder / f"{part}.tar", "w:gz" if part else "w") as archive:
            for n in numbers:
                member = tarfile.TarInfo(f"{n}.cls")
                member.size = 2
                archive.addfile(member, io.BytesIO(b"%02d" % n))
    splits = [{"name": "train", "shardLengths": ["30", "20"]}]
    info = {"name": "toy", "fileFormat": "array_record", "splits": splits}
    (folder / "dataset_info.json").write_text(json.dumps(info))

    client = fsspec.filesystem("s3", **s3_options)
    client.mkdir("formats")
    client.pipe({f"formats/ä, b/{file.name}": file.read_bytes() for file in folder.iterdir()})
    return folder, "s3://formats/ä, b", s3_options


@pytest.mark.parametrize(
    ("read", "pattern"),
    [
        (jd.parquet, "*.parquet"),
        (jd.webdataset, "{0..1}.tar"),
        (jd.array_record, "toy-train.array_record@2"),
        (lambda folder, **options: jd.tfds(folder, **options).train, ""),
    ],
)
def test_a_bucket_changes_no_batch(places, read, pattern):
    folder, url, options = places
    datasets = read(f"{folder}/{pattern}"), read(f"{url}/{pattern}", storage_options=options)
    local, remote = (
        jd.Loader(dataset, 10, shuffle=jd.ShardShuffle(16, 2), sharding="host")
        for dataset in datasets
    )
    assert len(remote) == 5
    assert_same(list(remote), list(local))
    assert remote.get_state() == local.get_state()
