import datetime
import decimal
import json
import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from contract import assert_same, check_dataset
from mutations import fuzz, mutated, rewrite
from web_server import WebServer

import jaxdata as jd
from jaxdata.formats.arrow import rows as arrow_rows
from jaxdata.formats.parquet.cursors import Cursor
from jaxdata.order import decision

# Older releases of pyarrow cannot write views.
VIEWS = pa.string_view() if int(pa.__version__.split(".")[0]) >= 21 else pa.string()


@pytest.fixture
def write(tmp_path):
    def write(columns, name="rows [ä], 1.parquet", metadata=None, **options):
        pq.write_table(pa.table(columns, metadata=metadata), tmp_path / name, **options)
        return tmp_path / name

    return write


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(arrow_rows, "BLOCK_BYTES", 2000)
    monkeypatch.setattr(arrow_rows, "_BYTES_PER_COLUMN", 1)


def listed(value):
    return [listed(item) for item in value] if isinstance(value, np.ndarray) else value


def test_plain_types(write):
    numbers = {
        name: np.arange(5).astype(name)
        for name in ("bool", "int8", "uint16", "int64", "uint64", "float16", "float32", "float64")
    }
    others = {
        "text": ["a", "", None, "ü", "e"],
        "bytes": [b"\0", b"a\0", b"", b"b", None],
        "date": [datetime.date(2020, 1, day) for day in range(1, 6)],
        "decimal": [decimal.Decimal("1.25")] * 5,
        "nothing": [None] * 5,
    }
    special = {
        "category": pa.array(list("abaab")).dictionary_encode(),
        "large": pa.array(list("vwxyz"), pa.large_string()),
        "view": pa.array(list("vwxyz"), VIEWS),
        "time": pa.array(np.arange(5).astype("M8[ns]")),
        "__index_level_0__": range(5),
    }
    rows = check_dataset(jd.parquet(write(numbers | others | special, row_group_size=2)))
    assert_same({name: rows[name] for name in numbers}, numbers)
    assert {name: rows[name].tolist() for name in others} == others
    assert ["".join(rows[name]) for name in ("category", "large", "view")] == [
        "abaab",
        *["vwxyz"] * 2,
    ]
    assert rows["time"][4] == np.datetime64(4, "ns")
    assert "__index_level_0__" not in rows


def test_lists_and_structs(write):
    grid = np.arange(24, dtype=np.float32).reshape(4, 2, 3)
    ragged = {"tokens": [[1, 2], [], [3], [4, 5, 6]], "deep": [[[1], []], [], [[2, 3]], [[4]]]}
    ragged["words"] = [["a"], ["b", None], [], ["c"]]
    boxes = [[{"x": 1.0, "tag": "a"}, {"x": 2.0, "tag": "b"}], [], [], [{"x": 3.0, "tag": "c"}]]
    columns = {
        "fixed": pa.FixedSizeListArray.from_arrays(grid.ravel(), 6),
        "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(grid),
        "even.lists": pa.array(grid.tolist(), pa.list_(pa.large_list(pa.float32()))),
        "meta": [{"id": row, "more": {"name": str(row)}} for row in range(4)],
        "boxes": boxes,
        "map": pa.array([{"a": 1}, {}, {"b": 2, "c": 3}, {}], pa.map_(pa.string(), pa.int8())),
    }
    dataset = jd.parquet(write(columns | ragged, row_group_size=3))
    dataset[0]["tokens"][:] = dataset[0]["deep"][0][:] = 0
    dataset[0]["words"][0] = "changed"
    rows = check_dataset(dataset)
    assert_same(
        [rows["fixed"], rows["tensor"], rows["even.lists"]], [grid.reshape(4, 6), grid, grid]
    )
    assert {name: listed(rows[name]) for name in ragged} == ragged
    assert listed(rows["meta"]["more"]["name"]) == list("0123")
    assert listed(rows["boxes"]["x"]) == [[1, 2], [], [], [3]]
    assert listed(rows["boxes"]["tag"]) == [["a", "b"], [], [], ["c"]]
    assert listed(rows["map"]["value"]) == [[1], [], [2, 3], []]


def test_shapes(write):
    file = write({"even": [[1, 2]] * 4, "mean 2": [[1], [1, 2, 3], [1, 2], [1, 2]], "n": range(4)})
    assert [leaf.shape for leaf in jd.parquet(file).spec.values()] == [(2,), (), ()]
    assert jd.parquet(file, shapes={"even": None}).spec["even"].dtype == object
    assert jd.parquet(file, shapes={"even": (2, 1)})[0]["even"].tolist() == [[1], [2]]
    forced = jd.parquet(file, shapes={"mean 2": (2,)})
    assert forced[2:].to_numpy()["mean 2"].tolist() == [[1, 2]] * 2
    with pytest.raises(jd.DataError, match=r"record 1, column 'mean 2': Its shape is not \(2,\)"):
        forced[1]


def test_nulls(write):
    file = write(
        {
            "int": pa.array([2**62 + 1, None, 3, 4, 5, 6]),
            "flag": [True, False, None, True, True, True],
            "list": [[1], [2, 2], [], [None, 3], None, [6]],
            "pair": [[1, 1]] * 4 + [None, [2, 2]],
            "struct": [{"a": 1}] * 5 + [None],
            "text": [None, *"bcdef"],
        }
    )
    dataset = jd.parquet(file, shapes={"pair": (2,)})
    assert dataset[0]["int"] == 2**62 + 1
    for row, column in enumerate(["int", "flag", "list", "pair", "struct/a"], 1):
        with pytest.raises(jd.DataError, match=r"has a null.*fill=") as caught:
            dataset[row]
        assert (caught.value.file, caught.value.record, caught.value.column) == (
            str(file),
            row,
            column,
        )

    names = ["int", "list", "pair", "struct", "text"]
    rows = check_dataset(jd.parquet(file, names, fill=-1, shapes={"pair": (2,)}))
    assert rows["int"].tolist() == [2**62 + 1, -1, 3, 4, 5, 6]
    assert listed(rows["list"]) == [[1], [2, 2], [], [-1, 3], [], [6]]
    assert (rows["pair"][4].tolist(), rows["struct"]["a"][5], rows["text"][0]) == (
        [-1, -1],
        -1,
        None,
    )
    named = jd.parquet(file, ["struct", "text"], fill={"struct": 9, "text": ""}).to_numpy()
    assert (named["struct"]["a"][5], named["text"][0]) == (9, "")
    with pytest.raises(jd.DataError, match="column 'int'"):
        jd.parquet(file, fill=float("nan"))[1]

    substituted = jd.parquet(file, ["int"], on_error="substitute")
    [batch] = jd.Loader(substituted, 6, remainder="pad", sharding="host")
    assert batch["row_mask"].tolist() == [True, False, True, True, True, True]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"columns": ["m"]}, "no column 'm'. The columns are"),
        ({"columns": "n"}, "list of names"),
        ({"fill": {"m": 0}}, "fill names 'm'"),
        ({"fill": {"n": 0.5}}, "cannot hold 0.5"),
        ({"fill": {"n": 2**70}}, "cannot hold"),
        ({"fill": "0"}, "fill must be a number"),
        ({"shapes": {"n": (1,)}}, "for lists of numbers"),
        ({"shapes": {"list": 2}}, "no shape for it"),
        ({"on_error": "skip"}, "on_error must be"),
    ],
)
def test_bad_settings(write, settings, message):
    with pytest.raises((KeyError, TypeError, ValueError), match=message):
        jd.parquet(write({"n": [1], "list": [[1]]}), **settings)


def test_hugging_face_metadata(write):
    features = {
        "label": {"names": ["cat", "dog"], "_type": "ClassLabel"},
        "image": {"_type": "Image"},
    }
    columns = {
        "image": [{"bytes": b"png", "path": "a.png"}] * 2,
        "after": [[1, 2]] * 2,
        "label": [1, -1],
    }
    dataset = jd.parquet(
        write(columns, metadata={"huggingface": json.dumps({"info": {"features": features}})})
    )
    rows = check_dataset(dataset)
    assert dataset.classes == ("cat", "dog")
    assert_same(rows["label"], np.array([1, -1], np.int32))
    assert (rows["image"].tolist(), rows["after"].shape) == ([b"png"] * 2, (2, 2))


def test_real_files(real_files):
    files = sorted((real_files / "parquet/c4").iterdir())
    texts = check_dataset(jd.parquet(files))["text"]
    assert texts.tolist() == pq.read_table(files)["text"].to_pylist()
    robots = real_files / "parquet/hf_robotics/0000.parquet"
    rows = check_dataset(jd.parquet(robots))
    assert {name: column.tolist() for name, column in rows.items()} == pq.read_table(
        robots
    ).to_pydict()


def test_several_files(write, tmp_path):
    write({"a": pa.array([], pa.null())}, "0.parquet")
    write({"a": [0, 1], "b": [0.0, 1.0]}, "1.parquet")
    write({"b": [2], "extra": ["x"], "a": [2]}, "2.parquet")
    dataset = jd.parquet(tmp_path / "*.parquet", ["a"])
    assert check_dataset(dataset)["a"].tolist() == [0, 1, 2]
    assert dataset.locate(2) == (str(tmp_path / "2.parquet"), 0)
    assert len(jd.parquet(tmp_path / "0.parquet")) == 0
    assert_same(jd.parquet(tmp_path / "*.parquet").to_numpy()["b"], np.arange(3.0))


def test_the_decoded_size_sees_through_encodings(write):
    file = write({"prompt": ["x" * 5000] * 2000, "zeros": [[0] * 500] * 2000})
    assert file.stat().st_size < 100_000
    assert 10e6 < jd.parquet(file, ["prompt"]).blocks.nbytes < 11e6
    assert jd.parquet(file).select("zeros").blocks.nbytes == 8e6


PROMPTS = [f"{number:04}" + "x" * 996 for number in range(20)]
REPEATS = {
    "in turn": [PROMPTS[row % 20] for row in range(3000)],
    "after short ones": [None] * 300 + [""] * 300 + PROMPTS * 120,
    "among distinct ones": [PROMPTS[0] if row % 2 else str(row) for row in range(3000)],
    "in lists": [PROMPTS[:2]] * 3000,
    "in structs": [{"n": 1, "text": text} for text in PROMPTS * 150],
    "as files": [{"bytes": text.encode(), "path": "a"} for text in PROMPTS * 150],
    "as views": pa.array(PROMPTS * 150, VIEWS),
}


@pytest.mark.parametrize("kind", REPEATS)
def test_the_decoded_size_counts_values_that_repeat(write, kind):
    table = pa.table({"x": REPEATS[kind], "n": range(3000)})
    dataset = jd.parquet([write(table, f"{number}.parquet") for number in range(4)])
    content = 4 * (3e6 if kind == "as views" else table.nbytes)
    for source in (dataset.source, dataset.source.select_columns(["x"])):
        assert 0.9 * content < source.blocks.nbytes < 1.2 * content
        assert source.blocks_in_format_1.nbytes < 0.2 * content or kind == "in lists"


def test_states_of_format_1_get_the_size_that_they_were_saved_with(write):
    file = write({"x": PROMPTS * 150, "k": ["ab"] * 3000, "n": range(3000)})
    source = jd.parquet(file).source
    sources = source, source.select_columns(["x"]), source.select_columns(["k"])
    # What release 0.2.0 gives. Writers differ by a few bytes of page headers.
    sizes = [each.blocks_in_format_1.nbytes for each in sources]
    assert sizes == pytest.approx([450_085, 216_020, 210_065], abs=100)


def test_the_decoded_size_looks_past_the_first_file_and_at_delta_encodings(write):
    distinct = write({"x": [f"{row:01000}" for row in range(3000)]}, "distinct")
    source = jd.parquet(distinct).source
    assert source.blocks.nbytes == source.blocks_in_format_1.nbytes
    delta = {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"}
    for options in ({}, delta):
        repeats = write({"x": sorted(PROMPTS * 150)}, f"repeats {len(options)}", **options)
        assert 24e6 < jd.parquet([distinct] + [repeats] * 8).blocks.nbytes < 32e6


def test_unchosen_columns_are_not_read(write, monkeypatch):
    blobs = [np.random.default_rng(row).bytes(1000) for row in range(2000)]
    dataset = jd.parquet(write({"blob": blobs, "n": range(2000)}, row_group_size=500))
    sizes, read = [], jd.storage.file.LocalFile._read
    monkeypatch.setattr(
        jd.storage.file.LocalFile, "_read", lambda *args: sizes.append(args[2]) or read(*args)
    )
    assert dataset.select("n").to_numpy()["n"].tolist() == list(range(2000))
    assert 0 < sum(sizes) < 100_000


@pytest.mark.parametrize("shuffle", [False, True])
def test_data_beyond_the_cache_is_decoded_about_once(write, small_pieces, monkeypatch, shuffle):
    size = 60_000
    monkeypatch.setattr(decision, "RANDOM_ACCESS_BYTES", 1_500_000)
    monkeypatch.setenv("JAXDATA_READ_CACHE_MIB", "4")
    decoded, advance = [], Cursor.advance
    monkeypatch.setattr(Cursor, "advance", lambda *args: decoded.append(args[1]) or advance(*args))
    dataset = jd.parquet(
        write({"n": range(size), "text": list(map(str, range(size)))}, row_group_size=2500)
    )
    assert not dataset.source.cache.fits
    decoded.clear()  # Opening it decodes a sample.
    order = shuffle and jd.ShardShuffle(500, 2)
    loader = jd.Loader(dataset, 100, shuffle=order, sharding="host")
    batches = [loader.batch_at(step) for step in range(size // 100)]
    assert size <= sum(decoded) < 1.1 * size
    assert sorted(np.concatenate([batch["n"] for batch in batches])) == list(range(size))
    for batch, again in zip(
        batches, jd.Loader(dataset, 100, shuffle=order, sharding="host", threads=4), strict=True
    ):
        assert batch["text"].tolist() == again["text"].tolist() == list(map(str, again["n"]))


def test_a_damaged_page_spoils_the_rest_of_its_row_group(write, small_pieces):
    options = {"row_group_size": 3000, "data_page_size": 1000, "write_batch_size": 100}
    file = write({"n": range(9000)}, write_page_checksum=True, use_dictionary=False, **options)
    chunk = pq.read_metadata(file).row_group(1).column(0)
    content = bytearray(file.read_bytes())
    content[chunk.data_page_offset + chunk.total_compressed_size // 2] ^= 1
    file.write_bytes(content)
    dataset = jd.parquet(file)
    with pytest.raises(jd.DataError, match="record 5999: Row group 1 is damaged"):
        dataset[5999]
    assert dataset.get_batch([0, 3000, 6000])["n"].tolist() == [0, 3000, 6000]
    rows = jd.parquet(file, on_error="substitute").get_batch([1, 5000, 5999, 6000])
    assert rows["n"].tolist() == [1, 0, 0, 6000]


def test_bad_files(write):
    file = write({"n": range(100)})
    good, dataset = file.read_bytes(), jd.parquet(file, on_error="substitute")
    absurd = good[:-8] + b"\xff\xff\xff\x7fPAR1"
    for bad in (good[:-1], b"", b"<html>404</html>", absurd, good[:-60] + bytes(52) + good[-8:]):
        file.write_bytes(bad)
        os.utime(file, (len(bad), sum(bad)))
        with pytest.raises(jd.DataError, match=r"no whole Parquet file|footer is damaged"):
            jd.parquet(file)
    with pytest.raises(jd.DataError, match="has changed"):
        dataset[0]


def test_over_http_with_faults(write, tmp_path):
    rng = np.random.default_rng(0)
    numbers = rng.integers(2**62, size=(2, 200_000))
    for shard, values in enumerate(numbers):
        columns = {"before": values // 2, "n": values, "after": values // 3}
        write(columns, f"{shard}.parquet", row_group_size=100_000, use_dictionary=False)
    with WebServer(tmp_path) as server:
        options = {"headers": {"X-Job": "test"}}
        dataset = jd.parquet(server.url + "/{0..1}.parquet", ["n"], storage_options=options)
        batches = list(jd.Loader(dataset, 50_000, shuffle=True, sharding="host"))
        assert_same(np.sort(np.concatenate([b["n"] for b in batches])), np.sort(numbers.ravel()))
        assert server.bytes_sent < 1.1 * numbers.nbytes

        server.fault_rate = 0.1
        assert_same(check_dataset(dataset.select("n")[:50])["n"], numbers[0, :50])
        server.fault_rate = 0
        tolerant = jd.parquet(server.url + "/0.parquet", on_error="substitute")
        server.status = 403
        with pytest.raises(PermissionError):
            tolerant[5]
        server.status = None
        assert tolerant[5]["n"] == numbers[0, 5]


def test_looking_ahead_at_rows_that_are_being_decoded_fetches_nothing_again(write, monkeypatch):
    numbers = np.random.default_rng(0).integers(2**62, size=100_000)
    columns = dict.fromkeys(["before", "n", "after"], numbers)
    file, advance = write(columns, "rows", use_dictionary=False), Cursor.advance

    def advance_and_look_ahead(*arguments):
        batch = advance(*arguments)
        source.prefetch(jd.Request.direct([0]))
        return batch

    with WebServer(file.parent) as server:
        source = jd.parquet(f"{server.url}/rows", ["n"]).source
        monkeypatch.setattr(Cursor, "advance", advance_and_look_ahead)
        opening = server.bytes_sent
        source.get(jd.Request.direct([0]))
        assert not source.pages._replies.values
        assert server.bytes_sent - opening < 1.1 * numbers.nbytes


def test_fuzz_parquet_footers(write):
    columns = {
        "n": range(6),
        "text": list("abcdef"),
        "list": [[1.5, 2]] * 6,
        "s": [{"a": [1]}, None] * 3,
    }
    file = write(columns, row_group_size=4, write_page_checksum=True, store_schema=False)
    content = file.read_bytes()
    # Pages are pyarrow's to parse, and it allocates whatever their headers claim.
    pages = len(content) - 8 - int.from_bytes(content[-8:-4], "little")

    def attempt(rng):
        damaged = content[:pages] + mutated(content[pages:], rng)
        dataset = jd.parquet(rewrite(file, damaged), fill=0)
        assert len(dataset) == 6
        dataset.to_numpy()

    assert fuzz(attempt, 5_000, "more than one column")


def test_a_value_that_cannot_be_converted_spoils_only_its_row(write):
    text = pa.array([b"a"] * 50 + [b"\xff"] + [b"b"] * 49).view(pa.string())
    file = write({"text": text, "n": range(100), "ragged": [[1], [2, 3]] * 50})
    with pytest.raises(jd.DataError, match="record 50, column 'text'"):
        jd.parquet(file).to_numpy()
    rows = jd.parquet(file, on_error="substitute").to_numpy()
    assert rows["n"].tolist() == [*range(50), 0, *range(51, 100)]


def test_files_that_disagree_on_classes_or_shapes(write):
    def part(names, shape):
        features = {"label": {"names": names, "_type": "ClassLabel"}}
        tensor = pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((1, *shape)))
        metadata = {"huggingface": json.dumps({"info": {"features": features}})}
        return write({"label": [0], "x": tensor, "n": [1]}, names[0], metadata)

    files = [part(["cat", "dog"], (2, 3)), part(["dog", "cat"], (3, 2))]
    with pytest.raises(jd.DataError, match="dog, column 'label': Its class names"):
        jd.parquet(files, ["label"])
    with pytest.raises(jd.DataError, match=r"Its shape is \(3, 2\) here"):
        jd.parquet(files, ["x"])
    assert len(jd.parquet(files, ["n"])) == 2
