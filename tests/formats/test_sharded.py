"""A user's format on `jd.ShardedFiles`, and what all formats share."""

import gzip
import importlib.util
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr
from contract import assert_same, check_dataset
from pictures import encode, photo
from protos import example, listed, write_array_record
from tfrecord_files import framed
from token_files import numbered_documents, write_megatron
from web_server import WebServer

import jaxdata as jd
from jaxdata import features as F

POINT = np.dtype([("position", "<f4", 3), ("label", "<i4")])


class Points(jd.ShardedFiles):
    """Files of 16-byte records: three floats and a label."""

    def __init__(self, files, storage_options=None):
        found = self.find_files(files, storage_options)
        super().__init__(found, [file.size // POINT.itemsize for file in found])

    def key(self):
        return ("points-1",)

    def byte_ranges(self, numbers, records):
        return records * POINT.itemsize, POINT.itemsize

    def decode(self, records, request):
        points = records.data.view(POINT)
        for row in np.flatnonzero(points["label"] < 0):
            raise jd.BadRow(row, "The label is negative.", "label")
        return {"position": points["position"], "label": points["label"]}


def write_points(folder, counts, bad=None):
    points = np.zeros(sum(counts), POINT)
    points["label"] = points["position"].T[:] = np.arange(len(points))
    if bad is not None:
        points["label"][bad] = -1
    for number, part in enumerate(np.split(points, np.cumsum(counts)[:-1])):
        part.tofile(folder / f"{number}.bin")
    return points


def test_a_users_format_is_a_dataset_like_the_others(tmp_path):
    points = write_points(tmp_path, [20_000, 0, 5])
    dataset = Points(tmp_path / "*.bin").dataset()
    assert_same(dataset.to_numpy(), {name: points[name] for name in POINT.names})
    check_dataset(dataset[19_990:])
    assert dataset.locate(20_003) == (str(tmp_path / "2.bin"), 3)
    assert dataset.blocks.starts.tolist() == [0, 16_384, 20_000, 20_005]
    assert "Points of 3 files" in repr(dataset)


def test_its_bad_record_is_named_through_views_or_substituted(tmp_path):
    write_points(tmp_path, [6, 6], bad=8)
    source = Points(tmp_path / "*.bin")
    view = jd.concat([source.dataset()[:2], source.dataset()[::-1]])
    with pytest.raises(jd.DataError, match=r"1\.bin, record 2, byte offset 32, col") as caught:
        list(jd.Loader(view, 7, shuffle=True, sharding="host"))
    assert "example 5 for step" in caught.value.__notes__[0]
    [batch] = jd.Loader(source.dataset("substitute"), 12, remainder="pad", sharding="host")
    assert batch["label"].tolist() == [*range(8), 0, 9, 10, 11]
    assert np.flatnonzero(~batch["row_mask"]).tolist() == [8]


def test_it_reads_ahead_from_a_server_and_fetches_each_byte_once(tmp_path):
    points = write_points(tmp_path, [40_000] * 2)
    with WebServer(tmp_path) as server:
        source = Points(server.url + "/{0..1}.bin", {"headers": {"X-Job": "test"}})
        batches = list(jd.Loader(source.dataset(), 8000, shuffle=True, sharding="host"))
        assert source.lookahead and server.bytes_sent < 1.1 * points.nbytes
    assert_same(np.sort(np.concatenate([batch["label"] for batch in batches])), points["label"])


def test_a_format_without_decode_gives_bytes_even_from_gzip(tmp_path):
    class Pairs(jd.ShardedFiles):
        def key(self):
            return ("pairs-1",)

        def byte_ranges(self, numbers, records):
            return 2 * records, 2

    (path := tmp_path / "pairs.gz").write_bytes(gzip.compress(b"aabbcc"))
    dataset = Pairs(Pairs.find_files(path), 3, ["gzip"], [6]).dataset()
    assert list(dataset[::-1]) == [b"cc", b"bb", b"aa"] and dataset.blocks.sequential
    with pytest.raises(TypeError, match="find_files"):
        Pairs([path], 3)
    with pytest.raises(ValueError, match="counts has 2 entries, but there are 1 files"):
        Pairs(Pairs.find_files(path), [1, 2])


@pytest.mark.parametrize("group_size", [1, 4])
def test_a_damaged_array_record_names_its_example(tmp_path, group_size):
    records = [np.random.default_rng(number).bytes(100) for number in range(40)]
    write_array_record(path := tmp_path / "data", records, f"group_size:{group_size},uncompressed")
    path.write_bytes(path.read_bytes().replace(records[8], bytes(100)))
    view = jd.array_record(path)[::-1].subset([0, 31, *range(1, 20)])
    for read in (view.to_numpy, lambda: view[1]):
        with pytest.raises(jd.DataError, match="record 8: The record is damaged") as caught:
            read()
        assert "record 8)" in caught.value.__notes__[0]


def spoil(value):
    """Changes in place all that can be changed."""
    if isinstance(value, np.ndarray) and value.dtype != object:
        value[...] = 99
    elif isinstance(value, dict | list | np.ndarray):
        for name in list(value) if isinstance(value, dict) else range(len(value)):
            spoil(value[name])
            if isinstance(value, dict | list) or value.flags.writeable:
                value[name] = None


def test_no_format_hands_out_what_it_still_holds(tmp_path):
    columns = {
        "n": [1, 2],
        "even": [[1, 2], [3, 4]],
        "ragged": [[1], [2, 3]],
        "deep": [[[1], []], [[2, 3]]],
        "words": [[["a"]], [["b", "c"], []]],
        "chat": [[{"role": "user", "ids": [1]}], []],
        "text": ["a", None],
    }
    pq.write_table(pa.table(columns), table := tmp_path / "table")
    picture = encode(photo(12, 16), "PNG")
    records = [example({"ids": [1] * n, "image": picture}) for n in (1, 2)]
    (tmp_path / "records").write_bytes(framed(records))
    write_array_record(tmp_path / "grouped", records, "group_size:2")
    features = {"ids": F.VarLen("int64"), "absent": F.Fixed((2,), "int64", [1, 2])}
    images = jd.from_source([{"image": encode(photo(side, 8), "PNG")} for side in (8, 9)])
    np.save(tmp_path / "array.npy", np.ones((2, 2)))
    objects = np.array([{"a": [1]}, [np.ones(2)]], object)
    tables = []
    if importlib.util.find_spec("datasets"):
        tables.append(importlib.import_module("datasets").Dataset.from_dict(columns))
    for dataset in (
        jd.parquet(table, fill={"text": {"missing": [1]}}),
        *map(jd.from_source, tables),
        jd.tfrecord(tmp_path / "records", features),
        jd.array_record(tmp_path / "grouped", features=features),
        jd.tokens(write_megatron(tmp_path / "corpus", numbered_documents([3, 4]))),
        jd.from_arrays({"plain": np.ones((2, 2)), "objects": objects, "ragged": [[1], [2, 3]]}),
        jd.from_arrays((np.load(tmp_path / "array.npy", "r+"), zarr.array(np.ones((2, 2))))),
        jd.decode_images(images, cache=True),
        jd.decode_images(images, 4, cache=True),
    ):
        before = json.dumps(dataset.to_numpy(), default=listed)
        for rows in (dataset.to_numpy(), dataset.get_batch([1]), dataset[0], dataset[1]):
            spoil(list(rows) if isinstance(rows, tuple) else rows)
        assert json.dumps(dataset.to_numpy(), default=listed) == before, dataset
