"""`pad`, and the lengths of ragged columns."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from contract import assert_same, check_dataset
from crews import InProcess
from token_files import numbered_documents, write_megatron

import jaxdata as jd
from jaxdata.core.source import source_of
from jaxdata.views.lengths import lengths_of, sequence_columns

LENGTHS = np.random.default_rng(0).integers(0, 9, (2, 40))
LENGTHS[:, 0] = 0


def pairs():
    first, second = (np.fromiter(numbered_documents(each), object) for each in LENGTHS)
    return {"a": first, "b": second, "label": np.arange(40), "name": list(map(str, range(40)))}


def table(path, columns):
    pq.write_table(pa.table({name: list(each) for name, each in columns.items()}), path)
    return jd.parquet(path)


SOURCES = {
    "arrays": lambda folder: jd.from_arrays(pairs()),
    "parquet": lambda folder: table(folder / "a.parquet", pairs()),
    "memory": lambda folder: jd.from_arrays(pairs()).cache(),
    "cache": lambda folder: jd.from_arrays(pairs()).cache(folder),
    "map": lambda folder: jd.from_arrays(pairs()).map(lambda row: row | {"a": row["a"] + 0}),
    "concat": lambda folder: jd.concat(
        [jd.from_arrays(pairs()).cache()[:9], jd.from_arrays(pairs())[9:]]
    ),
}


@pytest.mark.parametrize("kind", SOURCES)
def test_pad_equals_a_plain_loop(tmp_path, kind):
    ds = SOURCES[kind](tmp_path)
    assert sequence_columns(source_of(ds)) == ["a", "b"]
    assert_same(lengths_of(source_of(ds), ["b", "a"]), LENGTHS[::-1].astype(np.uint8))
    rows = check_dataset(padded := jd.pad(ds, {"a": 8, "b": 11}))
    for name, width, lengths in zip("ab", (8, 11), LENGTHS, strict=True):
        assert_same(rows[name], np.stack([np.pad(r, (0, width - len(r))) for r in pairs()[name]]))
        assert_same(rows[f"{name}_length"], lengths.astype(np.int32))
    assert rows["name"].tolist() == pairs()["name"]
    for names in (["b_length", "label"], ["label"]):
        assert_same(padded.select(*names).to_numpy(), {name: rows[name] for name in names})
    with pytest.raises(jd.DataError, match="is 8 long, and is to be padded to 7") as caught:
        jd.pad(ds, 7)[3:].to_numpy()
    record = caught.value.record
    assert LENGTHS["ab".index(caught.value.column), record] == 8


def test_nested_columns_further_axes_and_bare_arrays():
    ds = jd.from_source([{"steps": {"x": np.ones((n, 2), np.float16)}} for n in (2, 0, 3)])
    assert lengths_of(source_of(ds), ["steps/x"]).tolist() == [[2, 0, 3]]
    steps = check_dataset(jd.pad(ds, 3))["steps"]
    assert steps["x"].sum(axis=2).tolist() == [[2, 2, 0], [0, 0, 0], [2, 2, 2]]
    assert steps["x_length"].tolist() == [2, 0, 3]
    rows = jd.pad(jd.from_source([[], [1, 2], [3]]), 2).to_numpy()
    assert_same(rows["tokens"], np.array([[0, 0], [1, 2], [3, 0]]))


def test_a_shuffled_mix_is_padded_as_it_is_drawn(tmp_path):
    files = jd.tokens(write_megatron(tmp_path / "a", numbered_documents(LENGTHS[0] + 1)))
    mixed = jd.mix([files, files[::3]], [1, 2], length=12)
    loaders = (
        jd.Loader(jd.pad(each, 9), 4, shuffle=True, epochs=2, sharding="host")
        for each in (mixed, mixed.map(dict))
    )
    assert_same(*map(list, loaders))


def test_measured_lengths_are_kept_until_the_file_changes(tmp_path, monkeypatch):
    def lengths(ds):
        return lengths_of(source_of(ds), ["a"], InProcess(2))[0].tolist()

    assert lengths(table(tmp_path / "a.parquet", {"a": [[1], [2, 3]]})) == [1, 2]
    ds = table(tmp_path / "a.parquet", {"a": [[1] * 300, [2]]})
    assert lengths(ds) == [300, 1]
    assert lengths(ds.map(lambda row: {"a": row["a"][:2]})) == [2, 1]
    assert lengths(ds.map(lambda row: {"a": row["a"][:3]})) == [3, 1]
    monkeypatch.delattr("jaxdata.views.lengths.one_pass")
    assert lengths(jd.parquet(tmp_path / "a.parquet")) == [300, 1]
    assert lengths(jd.from_arrays(pairs()).cache()[::2]) == LENGTHS[0, ::2].tolist()


def test_bad_settings_are_refused():
    ds = jd.from_arrays(pairs())
    with pytest.raises(ValueError, match="random step"):
        lengths_of(source_of(ds.random_map(lambda row, rng: row)), ["a"])
    with pytest.raises(KeyError, match="no column 'c'"):
        jd.pad(ds, {"c": 3})
    with pytest.raises(TypeError, match="column 'name' holds str"):
        jd.pad(ds, {"name": 3})
    with pytest.raises(ValueError, match="at least 1, not 0"):
        jd.pad(ds, {"a": 0})
    with pytest.raises(ValueError, match="no ragged column"):
        jd.pad(ds.select("label"), 3)
    with pytest.raises(ValueError, match="adds the column 'a_length'"):
        jd.pad(jd.pad(ds, 8), {"a": 9})


@pytest.mark.parametrize("kind", ["arrays", "parquet", "map"])
def test_each_frame_of_a_window_is_padded(tmp_path, kind):
    ds, offsets = SOURCES[kind](tmp_path), {"a": range(3), "a_length": range(3)}
    expected = jd.windows(jd.pad(ds, 8), offsets).to_numpy()
    windows = jd.windows(ds, {"a": range(3)})
    assert_same(check_dataset(jd.pad(windows, 8)), expected)
    assert_same(jd.pad(windows, {"a": 8}).select("a").to_numpy(), {"a": expected["a"]})
    with pytest.raises(jd.DataError, match="is 8 long, and is to be padded to 7"):
        jd.pad(windows, {"a": 7}).to_numpy()


def test_frames_are_padded_whether_or_not_a_read_stacks_them():
    ds = jd.from_source([{"x": [7] * n} for n in (1, 1, 2, 0, 0)])
    windows = jd.windows(ds, range(2))
    rows = check_dataset(jd.pad(jd.concat([windows, windows]), {"x": 2}))
    assert rows["x_length"].tolist() == [[1, 1], [1, 2], [2, 0], [0, 0]] * 2
    assert rows["x"][1].tolist() == [[7, 0], [7, 7]]
    with pytest.raises(ValueError, match="before any map"):
        jd.pad(windows.map(dict), 2)


def test_frames_that_are_pythons_lists_are_padded_by_name():
    rows = np.fromiter([np.array([1]), [2, 3], np.array([4])], object)
    padded = jd.pad(jd.windows(jd.from_arrays({"x": rows}), range(2)), {"x": 2})
    assert padded.to_numpy()["x"].tolist() == [[[1, 0], [2, 3]], [[2, 3], [4, 0]]]


@pytest.mark.parametrize("place", [0, 1, 50, 99])
def test_a_lone_number_among_lists_names_its_record(place):
    ds = jd.from_source([{"x": 5 if row == place else [1] * (row % 3 + 1)} for row in range(100)])
    padded = jd.pad(ds, 3)
    for read in (padded.to_numpy, lambda: padded[place], lambda: jd.buckets(ds, [3])):
        with pytest.raises(jd.DataError, match="It holds 5, where other examples") as caught:
            read()
        assert (caught.value.record, caught.value.column) == (place, "x")


def test_text_among_lists_names_its_record():
    with pytest.raises(jd.DataError, match="record 1, column 'x': It holds 'no', where"):
        jd.pad(jd.from_source([{"x": [1]}, {"x": "no"}]), {"x": 3}).to_numpy()


def test_columns_that_integers_name_come_out_as_text():
    ds = jd.from_source([{0: [1], 1: 5}, {0: [2, 3], 1: 6}])
    for length in (2, {0: 2}):
        rows = check_dataset(jd.pad(ds, length))
        assert_same(rows, jd.pad(ds.map(lambda row: {"0": row[0], "1": row[1]}), 2).to_numpy())
