"""Tables as their writers left them: folders, partitions, and shards of different types."""

import math
from pathlib import Path

import fsspec
import jax
import numpy as np
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest
from contract import assert_same, check_dataset

import jaxdata as jd


def listed(value):
    if isinstance(value, dict):
        return {name: listed(item) for name, item in value.items()}
    return [listed(item) for item in value] if isinstance(value, np.ndarray) else value


def shards(folder, *tables):
    for number, columns in enumerate(tables):
        pq.write_table(pa.table(columns), folder / f"{number}.parquet")
    return folder


@pytest.fixture
def table(tmp_path):
    root = tmp_path / "_runs" / "lr=0.1 [a]" / "table"
    rows = pa.table({"x": range(12), "year": [2023, 2024] * 6, "city": ["a/b c", "ü", None] * 4})
    pq.write_to_dataset(
        rows, root, partition_cols=["year", "city"], metadata_collector=(parts := [])
    )
    pq.write_metadata(pa.schema([rows.field("x")]), root / "_metadata", parts)
    (root / "_temporary").mkdir()
    pq.write_table(rows, root / "_temporary" / "0.parquet")
    for name in ("_SUCCESS", ".0.crc", "year=2023/_committed_1"):
        (root / name).touch()
    return root


def test_a_folder_is_read_as_pyarrow_reads_it(table):
    wanted = pq.read_table(table, partitioning=pa.dataset.HivePartitioning.discover()).to_pydict()
    assert list(wanted) == ["x", "year", "city"]
    for files in (table, f"{table}/", f"{table}/**", f"{table}/**/*.parquet", [*table.glob("y*")]):
        rows = jd.parquet(sorted(files) if isinstance(files, list) else files).to_numpy()
        assert (listed(rows), rows["year"].dtype) == (wanted, np.int32)
    (table / "README.md").write_text("A table.")
    assert listed(check_dataset(jd.parquet(table, ["city"]))) == {"city": wanted["city"]}
    assert list(jd.parquet(table / "year=2024").spec) == ["x", "city"]
    assert len(jd.parquet(table / "_temporary")) == 12


@pytest.mark.parametrize(
    ("kind", "log", "folder"),
    [
        ("Delta", "_delta_log/00000000000000000001.json", "."),
        ("Delta", "_delta_log/00000000000000000010.checkpoint.parquet", "year=1"),
        ("Iceberg", "metadata/00001-a.metadata.json", "data/year=1"),
        ("Hudi", ".hoodie/hoodie.properties", "asia/india"),
    ],
)
def test_a_table_with_a_log_is_read_only_by_a_list_of_files(tmp_path, kind, log, folder):
    shard = tmp_path / folder / "0-6f1c2a9e-1b7d-4c3a-9e52-0d8f7a6b5c4e.parquet"
    bucket, url = fsspec.filesystem("memory"), f"memory://{tmp_path.name}"
    for path in (shard, tmp_path / log):
        path.parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table({"x": [1, 2]}), path)
        bucket.pipe(f"{url}/{path.relative_to(tmp_path)}", path.read_bytes())
    inner = [shard.parent, f"{shard.parent}/*.parquet"] if kind != "Hudi" else []
    for files in (tmp_path, f"{tmp_path}/**/*.parquet", url, *inner):
        with pytest.raises(ValueError, match=f"{kind} table.*live files"):
            jd.parquet(files)
    assert len(jd.parquet([shard])) == 2
    (plain := tmp_path / "export").mkdir()
    assert len(jd.parquet(shards(plain, {"x": [1]}))) == 1
    bucket.rm(url, recursive=True)


def test_a_folder_in_a_bucket(table, tmp_path):
    bucket, url = fsspec.filesystem("memory"), f"memory://{tmp_path.name}/a=b"
    for path in filter(Path.is_file, table.rglob("*")):
        bucket.pipe(f"{url}/{path.relative_to(table)}", path.read_bytes())
    assert_same(jd.parquet(url).to_numpy(), jd.parquet(table).to_numpy())


def test_renaming_a_partition_makes_another_cache(tmp_path):
    (tmp_path / "t/k=1").mkdir(parents=True)
    shards(tmp_path / "t/k=1", {"x": [0]})
    assert jd.parquet(tmp_path / "t").cache(tmp_path / "cache")[0]["k"] == 1
    (tmp_path / "t/k=1").rename(tmp_path / "t/k=2")
    assert jd.parquet(tmp_path / "t").cache(tmp_path / "cache")[0]["k"] == 2


def test_folders_without_a_whole_table(tmp_path):
    (tmp_path / "_SUCCESS").touch()
    with pytest.raises(FileNotFoundError, match="holds no Parquet data files"):
        jd.parquet(tmp_path)
    with pytest.raises(FileNotFoundError, match="No file matches"):
        jd.parquet(tmp_path / "missing")
    for number in (0, 2):
        pq.write_table(pa.table({"x": [1]}), tmp_path / f"part-0000{number}-of-00003.parquet")
    with pytest.raises(FileNotFoundError, match="00001-of-00003"):
        jd.parquet(tmp_path)


@pytest.mark.parametrize("order", [1, -1])
def test_types_are_unified_across_shards(tmp_path, order):
    narrow = {
        "number": pa.array([1, 2], pa.int8()),
        "wide": pa.array([1, 2], pa.int16()),
        "note": [None, None],
        "kind": pa.array(["a", "b"]).dictionary_encode(),
        "words": [[], None],
        "meta": [None, None],
        "image": [None, None],
    }
    wide = {
        "number": [0.5, 1.5],
        "wide": [2**40, 3],
        "note": ["a", None],
        "kind": [None, None],
        "words": [["a"], ["b", "c"]],
        "meta": [{"name": "a"}, {"name": "b"}],
        "image": [{"bytes": b"png", "path": "a.png"}] * 2,
    }
    rows = check_dataset(jd.parquet(shards(tmp_path, *[narrow, wide][::order])))
    rows = listed(rows)
    wanted = {
        "number": ([1, 2], [0.5, 1.5]),
        "wide": ([1, 2], [2**40, 3]),
        "note": ([None, None], ["a", None]),
        "kind": (["a", "b"], [None, None]),
        "words": ([[], []], [["a"], ["b", "c"]]),
        "meta": ([None, None], ["a", "b"]),
        "image": ([None, None], [b"png"] * 2),
    }
    rows["meta"] = rows["meta"]["name"]
    assert rows == {name: pair[::order][0] + pair[::order][1] for name, pair in wanted.items()}


def test_a_column_that_a_shard_lacks_is_null_there(tmp_path):
    shards(tmp_path, {"x": [1.5], "n": [1]}, {"late": ["a"]}, {"x": [2.5], "n": [3]})
    assert list(jd.parquet(tmp_path).spec) == ["x", "n"]
    rows = check_dataset(jd.parquet(tmp_path, ["n", "late"], fill=-1))
    assert listed(rows) == {"n": [1, -1, 3], "late": [None, "a", None]}
    np.testing.assert_equal(jd.parquet(tmp_path, ["x"]).to_numpy()["x"], [1.5, np.nan, 2.5])
    with pytest.raises(jd.DataError, match=r"1\.parquet, record 0, column 'n': It has a null"):
        jd.parquet(tmp_path)[1]


def test_types_that_cannot_be_unified(tmp_path):
    shards(tmp_path, {"a": [1], "b": [0.5]}, {"a": ["x"], "b": [2**60 + 1]})
    with pytest.raises(jd.DataError, match=r"1\.parquet, column 'a': It is string here, and int64"):
        jd.parquet(tmp_path)
    with pytest.raises(jd.DataError, match=r"1\.parquet, record 0, column 'b'"):
        jd.parquet(tmp_path, ["b"])[1]


def test_a_missing_float_is_nan(tmp_path):
    shards(tmp_path, {"x": pa.array([None, 1], pa.float32()), "list": [[None, 1.0], [2.0]]})
    rows = jd.parquet(tmp_path).to_numpy()
    np.testing.assert_equal(listed(rows), {"x": [np.nan, 1], "list": [[np.nan, 1], [2]]})
    assert_same(jd.parquet(tmp_path, fill=0).to_numpy()["x"], np.array([0, 1], np.float32))


def leaves(value):
    """The values in nested rows that are not null, in an order that no layout changes."""
    if isinstance(value, dict | list | tuple | np.ndarray):
        items = value.values() if isinstance(value, dict) else value
        return sorted(leaf for item in items for leaf in leaves(item))
    if isinstance(value, np.datetime64) or hasattr(value, "tzinfo"):
        return ["a time"]
    value = value.item() if isinstance(value, np.generic) else value
    is_null = value is None or (isinstance(value, float) and math.isnan(value))
    return [] if is_null or value == 0 else [repr(value)]


def test_the_files_of_other_writers(real_files):
    for path in sorted((real_files / "parquet/parquet_testing").iterdir()):
        try:
            wanted = pq.ParquetFile(path).read()
        except (OSError, pa.ArrowException):  # in older releases
            continue
        dataset = jd.parquet(path, fill=0)
        assert len(dataset) == len(wanted), path
        if not len(wanted):
            continue
        rows = dataset.to_numpy()
        for name in wanted.column_names:
            column = wanted[name][:500]
            if pa.types.is_timestamp(column.type):
                np.testing.assert_equal(rows[name][:500].astype("M8[ns]"), column.to_numpy())
            elif "timestamp" in str(column.type):  # Some lie beyond Python's dates.
                assert set(rows[name]) == {member.name for member in column.type}
            else:
                found = jax.tree.map(lambda leaf: leaf[:500], rows[name])
                assert leaves(found) == leaves(column.to_pylist()), (path, name)
