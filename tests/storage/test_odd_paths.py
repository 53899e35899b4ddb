"""Every reader gives the same rows from a disk and from each bucket, whatever the names hold."""

import io
import json
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from contract import assert_same
from pictures import encode, photo
from protos import write_array_record
from small_datasets import write_canned, write_cifar10, write_mnist
from token_files import numbered_documents, write_megatron

import jaxdata as jd
from jaxdata.cli import main
from jaxdata.storage import retry
from jaxdata.storage.files import expand
from jaxdata.storage.remote import Remote

FOLDER = "my data [1], {a,b} größe 数据"
# Escaped for the web, these would sort the other way round.
NAMES = ["é z", "é é [0], 1"]
CLASSES = ("z, [1]", "é é")


def write_every_format(folder):
    for number, name in enumerate(NAMES):
        rows = jd.from_arrays({"n": np.arange(3) + 3 * number})
        jd.write_tfrecord(rows, folder / f"{name}.tfrecord")
        write_array_record(folder / f"{name}.array_record", [name.encode()])
        pq.write_table(pa.table(rows.to_numpy()), folder / f"{name}.parquet")
        write_megatron(folder / name, numbered_documents([3, 4 + number]))
        with tarfile.open(folder / f"{name}.tar", "w") as archive:
            (member := tarfile.TarInfo(f"{name}.cls")).size = 1
            archive.addfile(member, io.BytesIO(b"%d" % number))
        (images := folder / "images" / CLASSES[number] / name).mkdir(parents=True)
        (images / f"{name}.png").write_bytes(encode(photo(8 + number, 8), "PNG"))
    (folder / "._é z.tfrecord").write_text("What macOS leaves beside a file.")
    jd.write_tfrecord(rows, folder / "toy/1.0.0/toy-train.tfrecord", shards=2)
    info = {"name": "toy", "splits": [{"name": "train", "shardLengths": ["1", "2"]}]}
    (folder / "toy/1.0.0/dataset_info.json").write_text(json.dumps(info))


def read_every_format(folder, **options):
    datasets = [
        jd.tfrecord(f"{folder}/*.tfrecord", "infer", **options),
        jd.tfrecord(f"{folder}/**/toy-*-0000[01]-of-*", **options),
        jd.tfrecord(
            f"{folder}/toy/1.0.0/toy-train.tfrecord@2,{folder}/{NAMES[1]}.tfrecord", **options
        ),
        jd.array_record(f"{folder}/é *.array_record", **options),
        jd.parquet(f"{folder}/*.{{parquet,parquet}}", **options),
        jd.webdataset(f"{folder}/*.tar", **options),
        jd.tokens(f"{folder}/*.bin", **options),
        jd.tfds(folder, **options).train,
        jd.image_folder(f"{folder}/images/*/*/*.png", classes=set(NAMES), **options),
        jd.image_folder(f"{folder}/images", **options),
    ]
    assert list(map(len, datasets)) == [6, 3, 6, 2, 12, 2, 4, 3, 2, 2]
    assert [dataset.classes for dataset in datasets[-2:]] == [tuple(NAMES), CLASSES]
    return [dataset.to_numpy() for dataset in datasets]


def test_readers_and_commands(bucket, tmp_path, capsys):
    url, options, upload = bucket
    write_every_format(tmp_path / FOLDER)
    upload()
    remote = read_every_format(f"{url}/{FOLDER}", storage_options=options)
    assert_same(remote, read_every_format(tmp_path / FOLDER))
    assert remote[0]["n"].tolist() == list(range(6))

    flags = ["--json", "--storage-options", json.dumps(options or {})]
    for path, rows in {"*.tfrecord": 6, "toy/1.0.0/toy-*": 3, "images/*/*/*": 2}.items():
        assert main(["verify", f"{url}/{FOLDER}/{path}", *flags]) == 0
        assert json.loads(capsys.readouterr().out)["checked"] == rows


@pytest.mark.parametrize("bucket", ["s3", "memory"], indirect=True)
def test_commands_take_a_folder_in_a_bucket(bucket, tmp_path, capsys):
    url, options, upload = bucket
    write_every_format(tmp_path / FOLDER)
    upload()
    flags = ["--json", "--storage-options", json.dumps(options)]
    assert main(["index", f"{url}/{FOLDER}/toy", *flags]) == 0
    assert [each["records"] for each in json.loads(capsys.readouterr().out)["sidecars"]] == [1, 2]
    assert main(["inspect", f"{url}/{FOLDER}/images", *flags]) == 0
    assert json.loads(capsys.readouterr().out)["splits"][0]["classes"] == list(CLASSES)


def test_small_datasets_and_writers(tmp_path):
    (folder := tmp_path / FOLDER).mkdir()
    write_mnist(folder / NAMES[1])
    write_cifar10(folder / "cifar-10-batches-bin", "binary")
    write_canned(folder, "train", 9)
    splits = jd.mnist(folder / NAMES[1]), jd.cifar10(folder), jd.canned_images(folder)
    assert [len(each.train) for each in splits] == [20, 10, 9]

    images = jd.from_source([{"image": encode(photo(8, 8), "PNG")}])
    kept = jd.decode_images(images, 8, cache=folder / NAMES[1]).cache(folder / NAMES[1])
    writer = jd.ArrayWriter(folder / NAMES[1])
    writer.write(kept.to_numpy())
    assert_same(writer.result(), jd.decode_images(images, 8).to_numpy())


@pytest.mark.parametrize("failure", [ConnectionResetError, PermissionError])
def test_a_folder_whose_listing_fails_is_not_left_out(bucket, tmp_path, monkeypatch, failure):
    url, options, upload = bucket
    for name in ("a", "flaky"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "x").write_text(name)
    upload()
    client = Remote.of(url, options)._client.system
    method = "_lsdir" if url.startswith("s3") else "_ls"
    original, failures = getattr(client, method), [failure("no listing")]

    async def flaky(path, *arguments, **settings):
        if "flaky" in path and failures:
            raise failures.pop()
        return await original(path, *arguments, **settings)

    monkeypatch.setattr(client, method, flaky)
    monkeypatch.setattr(retry, "_FIRST_WAIT_SECONDS", 0)
    if failure is PermissionError:
        with pytest.raises(PermissionError, match="flaky"):
            expand(f"{url}/*/x*", options)
    assert [file.read() for file in expand(f"{url}/*/x*", options)] == [b"a", b"flaky"]
    assert not failures
