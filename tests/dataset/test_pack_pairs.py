"""`pack` with a length for each column, `max_segments`, values for each segment, and `seed`."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from contract import assert_same, check_dataset
from crews import InProcess
from web_server import S3, WebServer

import jaxdata as jd
from jaxdata.core.source import source_of
from jaxdata.hashing import digest, scramble
from jaxdata.order import decision
from jaxdata.views.pack import planning, rules

LENGTH = {"a": 16, ("b", "mask"): 8}


def examples(count=90, longest=(12, 5), seed=0):
    """Each value of "a" and "b" tells its example, its column and its place."""
    sizes = (scramble(seed, np.arange(2 * count)).reshape(-1, 2) >> 8).astype(int)
    sizes %= np.add(longest, 1)
    sizes[0] = 3, 0
    a, b = (
        [np.arange(size, dtype=np.int32) + 1000 * n + base for n, size in enumerate(each)]
        for each, base in zip(sizes.T, (1, 501), strict=True)
    )
    columns = {"a": a, "b": b, "mask": [each % 2 == 0 for each in b]}
    return {name: np.fromiter(rows, object) for name, rows in columns.items()} | {
        "id": np.arange(count) + 1
    }


def unpacked(rows, columns, length=LENGTH):
    """Checks each row against a plain loop over its examples, and returns the numbers of those."""
    numbers = [(ids[ids > 0] - 1).tolist() for ids in rows["id"]]
    for names, size in length.items():
        names = names if isinstance(names, tuple) else (names,)
        for row, own in enumerate(numbers):
            pieces = [columns[names[0]][number][:size] for number in own]
            expected = {name: [columns[name][number][:size] for number in own] for name in names}
            expected[f"{names[0]}_segment_ids"] = [[n] * len(p) for n, p in enumerate(pieces, 1)]
            expected[f"{names[0]}_positions"] = [range(len(piece)) for piece in pieces]
            for name, parts in expected.items():
                values = [value for part in parts for value in part]
                assert rows[name][row].tolist() == values + [0] * (size - len(values))
    return numbers


def filled(columns):
    return [n for n in range(len(columns["id"])) if len(columns["a"][n]) + len(columns["b"][n])]


def parquet(path, columns, **options):
    pq.write_table(pa.table({name: list(each) for name, each in columns.items()}), path, **options)
    return jd.parquet(path)


SOURCES = {
    "arrays": lambda folder: jd.from_arrays(examples()),
    "map": lambda folder: jd.from_arrays(examples()).map(lambda row: row | {"a": row["a"] + 0}),
    "parquet": lambda folder: parquet(folder / "a.parquet", examples()),
    "cache": lambda folder: jd.from_arrays(examples()).cache(folder),
    "concat": lambda folder: jd.concat(
        [jd.from_arrays(examples()).cache()[:40], jd.from_arrays(examples()).cache(folder)[40:]]
    ),
}


@pytest.fixture
def small_groups(monkeypatch):
    monkeypatch.setattr(rules, "ROWS_A_GROUP", 8)


def outline(monkeypatch):
    for name, value in ("MOST_PLANNED_WHOLE", 0), ("_EXAMPLES_A_MARK", 8), ("_EXAMPLES_A_TASK", 32):
        monkeypatch.setattr(planning, name, value)


@pytest.mark.parametrize("kind", SOURCES)
def test_every_source_gives_the_rows_of_a_plain_loop(tmp_path, kind):
    packed = jd.pack(ds := SOURCES[kind](tmp_path), LENGTH)
    assert_same(rows := check_dataset(packed), jd.pack(SOURCES["arrays"](0), LENGTH).to_numpy())
    numbers = unpacked(rows, examples())
    assert sorted(n for row in numbers for n in row) == filled(examples())
    assert rows["id"].shape[1] == max(map(len, numbers))
    assert "mask_positions" not in rows
    real = np.count_nonzero(rows["a"]) + np.count_nonzero(rows["b"])
    assert packed.fill == real / (24 * len(packed))
    located = jd.Loader(packed, len(packed), sharding="host").locate(0)
    assert located == [list(map(ds.locate, row)) for row in numbers]


@pytest.mark.parametrize("seed", range(12))
def test_any_settings_keep_every_example_whole_or_outlined(seed, small_groups, monkeypatch):
    rng = np.random.default_rng(seed)
    columns = examples(rng.integers(2, 200), rng.integers(1, [24, 12]), seed)
    overlong, most = ["truncate", "drop"][seed % 2], [None, 1, 2, 5][seed % 4]
    settings = {"overlong": overlong, "max_segments": most, "seed": [None, seed][seed % 3 > 0]}
    ds = jd.from_arrays(columns).cache() if seed % 5 < 3 else jd.from_arrays(columns)
    whole = jd.pack(ds, LENGTH, **settings)
    numbers = unpacked(rows := whole.to_numpy(), columns)
    long = [n for n in filled(columns) if len(columns["a"][n]) > 16 or len(columns["b"][n]) > 8]
    kept = [n for n in filled(columns) if overlong == "truncate" or n not in long]
    assert sorted(n for row in numbers for n in row) == kept
    assert whole.overlong == len(long)
    assert rows["id"].shape[1] == (most or max(map(len, numbers)))
    outline(monkeypatch)
    outlined = jd.pack(ds, LENGTH, workers=InProcess(2), **settings)
    assert_same(outlined.to_numpy(), rows)
    assert (outlined.fill, outlined.tokens_lost) == (whole.fill, whole.tokens_lost)


@pytest.mark.parametrize("kind", ["arrays", "cache"])
def test_one_length_with_shift_split_and_values(tmp_path, kind, small_groups, monkeypatch):
    columns = examples(longest=(40, 1))
    ds = jd.from_arrays({"tokens": columns["a"], "id": columns["id"]})
    if kind == "cache":
        ds = ds.cache(tmp_path)
        monkeypatch.delattr("jaxdata.views.lengths.one_pass")
    settings = {"max_segments": 3, "shift": True, "overlong": "split", "pad": {"id": -1}}
    rows = check_dataset(jd.pack(ds, 16, **settings))
    real = rows["segment_ids"] > 0
    expected = np.concatenate([row[:-1] for row in columns["a"]])
    assert sorted(rows["inputs"][real]) == expected.tolist()
    assert (rows["targets"] == rows["inputs"] + 1)[real].all()
    owners = np.take_along_axis(rows["id"], rows["segment_ids"] - 1, axis=1)
    assert (owners == rows["inputs"] // 1000 + 1)[real].all()
    assert ((rows["id"] > 0).sum(axis=1) == rows["segment_ids"].max(axis=1)).all()
    assert rows["id"].min() == -1
    outline(monkeypatch)
    assert_same(jd.pack(ds, 16, **settings).to_numpy(), rows)


def test_a_seed_changes_who_shares_a_row_and_rows_never_change_otherwise():
    ds = jd.from_arrays(examples(600, (9, 4))).cache()
    packs = [jd.pack(ds, LENGTH, seed=seed) for seed in (None, 0, 1)]
    rows = [set(map(tuple, unpacked(each.to_numpy(), examples(600, (9, 4))))) for each in packs]
    assert len(rows[0] & rows[1]) + len(rows[1] & rows[2]) < 10
    # Saved states and stored outlines depend on these.
    assert digest([source_of(each).row_key() for each in packs]) == "0b988416e863e4da"


def test_nested_columns_further_axes_and_given_lengths(monkeypatch):
    ds = jd.from_source(
        [{"x": {"in": np.ones((n, 2)), "out": [n] * (3 - n)}, "v": [n, n]} for n in (3, 1, 2, 0)]
    )
    monkeypatch.delattr("jaxdata.views.lengths.one_pass")
    lengths = {"x/in": [3, 1, 2, 0], "x/out": [0, 2, 1, 3]}
    rows = check_dataset(jd.pack(ds, {"x/in": 3, "x/out": 3}, lengths=lengths))
    assert rows["x"]["in"].shape == (2, 3, 2)
    assert rows["x"]["out"].tolist() == [[0, 0, 0], [1, 1, 2]]
    assert rows["x"]["out_segment_ids"].tolist() == [[2, 2, 2], [1, 1, 2]]
    assert rows["v"].tolist() == [[[3, 3], [0, 0]], [[1, 1], [2, 2]]]
    with pytest.raises(jd.DataError, match=r"record 1, column 'x/in': .* 1 long, .* as 2"):
        jd.pack(ds, {"x/in": 3, "x/out": 3}, lengths=lengths | {"x/in": [3, 2, 2, 0]}).to_numpy()


@pytest.mark.parametrize("kind", ["parquet", "cache"])
def test_an_outline_is_stored_for_its_own_columns(tmp_path, kind, monkeypatch):
    outline(monkeypatch)
    ds = SOURCES[kind](tmp_path)
    lengths = [{"a": 16, ("b", "mask"): 12}, {"a": 16, ("mask", "b"): 12}]
    rows = [jd.pack(ds, length).to_numpy() for length in lengths]
    unpacked(jd.pack(ds.select("b", "id"), {"b": 16}).to_numpy(), examples(), {"b": 16})
    unpacked(jd.pack(ds.select("a", "id"), {"a": 16}).to_numpy(), examples(), {"a": 16})
    monkeypatch.delattr(planning, "_outlined")
    monkeypatch.delattr("jaxdata.views.lengths.one_pass")
    assert_same([jd.pack(ds, length).to_numpy() for length in lengths], rows)


def test_measured_lengths_are_shared_if_asked(tmp_path, monkeypatch):
    rows = jd.pack(ds := SOURCES["parquet"](tmp_path), LENGTH).to_numpy()
    assert not list(tmp_path.glob("*.jdindex"))
    monkeypatch.delattr("jaxdata.views.lengths.one_pass")
    jd.pack(ds, LENGTH, share_plan=True)
    monkeypatch.setenv("JAXDATA_CACHE", str(tmp_path / "another machine"))
    assert_same(jd.pack(jd.parquet(tmp_path / "*"), LENGTH, share_plan=True).to_numpy(), rows)


def test_a_bad_record_has_the_lengths_of_its_stand_in(tmp_path):
    columns = examples() | {"id": [*range(1, 8), None, *range(9, 91)]}
    parquet(tmp_path / "a.parquet", columns)
    ds = jd.parquet(tmp_path / "a.parquet", on_error="substitute")
    numbers = unpacked(jd.pack(ds, LENGTH).to_numpy(), columns)
    assert [n for row in numbers for n in row].count(0) == 2
    with pytest.raises(jd.DataError, match="record 7, column 'id'"):
        jd.pack(jd.parquet(tmp_path / "a.parquet"), LENGTH).to_numpy()


def test_a_subset_of_a_table_is_truncated_and_read_by_workers(tmp_path):
    length = {"a": 7, ("b", "mask"): 4}
    packed = jd.pack(SOURCES["parquet"](tmp_path)[::-2], length, overlong="truncate")
    numbers = unpacked(packed.to_numpy(), examples(), length)
    assert sorted(n for row in numbers for n in row) == [n for n in filled(examples()) if n % 2]
    settings = {"shuffle": True, "sharding": "host"}
    assert_same(
        list(jd.Loader(packed, 4, workers=InProcess(2), **settings)),
        list(jd.Loader(packed, 4, **settings)),
    )


def test_packs_mix_and_resume():
    parts = [jd.pack(SOURCES["arrays"](0), LENGTH, max_segments=4, seed=seed) for seed in (0, 1)]
    check_dataset(jd.mix(parts, [1, 2], length=20))
    loader = jd.Loader(parts[0], 4, shuffle=True, sharding="host")
    with pytest.raises(ValueError, match="data"):
        jd.Loader(parts[1], 4, shuffle=True, sharding="host").set_state(loader.get_state())


@pytest.mark.parametrize("kind", ["parquet", "cache"])
def test_an_epoch_fetches_a_bucket_once(tmp_path, kind, monkeypatch):
    columns = examples(6000, (400, 200))
    folder = tmp_path / "data"
    folder.mkdir()
    if kind == "cache":
        jd.from_arrays(columns).cache(folder, key="v1")
    else:
        parquet(folder / "a.parquet", columns, row_group_size=500, use_dictionary=False)
    size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    with WebServer(tmp_path, handler=S3) as server:
        options = {"endpoint_url": server.url, "key": "dummy", "secret": "dummy"}
        reader, name = (jd.load, "v1") if kind == "cache" else (jd.parquet, "a.parquet")
        ds = reader(f"s3://data/{name}", storage_options=options)
        packed = jd.pack(ds, {"a": 2048, ("b", "mask"): 1024}, seed=1)
        loader = jd.Loader(packed, 32, shuffle=True, remainder="short", sharding="host")
        ids = np.concatenate([batch["id"].ravel() for batch in loader])
        assert sorted(ids[ids > 0] - 1) == filled(columns)
        assert server.bytes_sent < 1.5 * size
        check_dataset(packed[:20])


def test_streams_seldom_fetch_a_row_group_twice(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(decision, "_STREAMS", 2)
    values = np.arange(12_000 * 512, dtype=np.int32)
    column = pa.ListArray.from_arrays(np.arange(0, len(values) + 1, 512), values)
    plain = {"use_dictionary": False, "compression": "none"}
    pq.write_table(pa.table({"a": column}), path := tmp_path / "a.parquet", 400, **plain)

    def loader(server):
        packed = jd.pack(jd.parquet(f"{server.url}/a.parquet"), 512, lengths=np.full(12_000, 512))
        return jd.Loader(packed, 32, shuffle=jd.StreamShuffle(64), sharding="host")

    with WebServer(tmp_path) as server:
        monkeypatch.setenv("JAXDATA_READ_CACHE_MIB", "14")
        assert sum(len(batch["a"]) for batch in loader(server)) == 12_000
        assert server.bytes_sent < 1.5 * path.stat().st_size
        assert "JAXDATA_READ_CACHE_MIB" not in caplog.text
        assert loader(server)._feed.plan.shuffle["run"] > 1
        monkeypatch.setenv("JAXDATA_READ_CACHE_MIB", "2")
        loader(server).batch_at(0)
        assert "Raise JAXDATA_READ_CACHE_MIB from 2 to 5" in caplog.text


def first_fit_rows(sizes, lengths, most, bins):
    """As grain packs: all bins are handed over when an example fits none."""
    rooms, rows = np.tile([*lengths, most], (bins, 1)), 0
    for size in np.column_stack([sizes, np.ones(len(sizes), int)]):
        if not (fits := (rooms >= size).all(axis=1)).any():
            rooms[:], rows = [*lengths, most], rows + bins
        rooms[fits.argmax()] -= size
    return rows + np.count_nonzero(rooms[:, -1] < most)


def grains_rows(sizes, lengths, most, bins):
    grain = pytest.importorskip("grain")
    pairs = [{"a": np.ones(a, np.int32), "b": np.ones(b, np.int32)} for a, b in sizes]
    packer = grain.experimental.FirstFitPackIterDataset(
        grain.MapDataset.source(pairs).to_iter_dataset(grain.ReadOptions(0, 0)),
        length_struct=dict(zip("ab", lengths, strict=True)),
        num_packing_bins=bins,
        max_sequences_per_bin=most,
    )
    return sum(1 for _ in packer)


@pytest.mark.parametrize("peer", [first_fit_rows, grains_rows])
@pytest.mark.parametrize(
    ("medians", "together", "most"),
    [((100, 25), 0, 99), ((100, 8), 0, 99), ((60, 15), 0.9, 8), ((100, 25), 0, 4), ((9, 3), 0, 4)],
)
def test_rows_are_as_full_as_by_first_fit(peer, medians, together, most):
    spread = 0.6 * np.array([[1, together], [together, 1]])
    logs = np.random.default_rng(0).multivariate_normal(np.log(medians), spread, 4000)
    sizes = np.exp(logs).clip(1, [512, 128]).astype(int)
    ones = np.ones(512, np.int32)
    ds = jd.from_arrays(
        {
            n: np.fromiter((ones[:size] for size in each), object)
            for n, each in zip("ab", sizes.T, strict=True)
        }
    )
    theirs = min(peer(sizes, (512, 128), most, bins) for bins in (128, 1000))
    for seed in (None, 0):
        assert len(jd.pack(ds, {"a": 512, "b": 128}, max_segments=most, seed=seed)) <= theirs


@pytest.mark.parametrize(
    ("length", "settings", "error", "message"),
    [
        ({"a": 16, "b": 8}, {}, ValueError, r"'mask' is a sequence.*\{\('a', 'mask'\): 16\}"),
        ({("a", "mask"): 16, "b": 8}, {}, jd.DataError, "record 0.*equally long"),
        (LENGTH | {"c": 3}, {}, KeyError, "no column 'c'"),
        (LENGTH | {"b": 3}, {}, ValueError, "'b' twice"),
        (LENGTH | {"id": 3}, {}, TypeError, "column 'id' holds int64"),
        (LENGTH | {"a": 0}, {}, ValueError, "length of 'a' must be at least 1"),
        (LENGTH | {"a": 11}, {}, ValueError, r"of 90 examples are longer .* The first is example"),
        ({}, {}, ValueError, "no sequence"),
        (LENGTH, {"overlong": "split"}, ValueError, "belong together"),
        (LENGTH, {"shift": True}, ValueError, "one number"),
        (LENGTH, {"max_segments": 0}, ValueError, "max_segments must be at least 1"),
        (LENGTH, {"seed": 0.5}, TypeError, "seed must be an integer"),
        (LENGTH, {"lengths": [1] * 90}, ValueError, r"an array for each of \['a', 'b'\]"),
        (LENGTH, {"pad": {"c": 1}}, ValueError, "pad names 'c'"),
    ],
)
def test_bad_settings_are_refused(length, settings, error, message):
    with pytest.raises(error, match=message):
        jd.pack(jd.from_arrays(examples()), length, **settings)


def test_bad_data_is_refused():
    ds = jd.from_arrays(examples())
    with pytest.raises(TypeError, match="'id' holds text"):
        jd.pack(jd.from_arrays(examples() | {"id": ["x"] * 90}), LENGTH)
    with pytest.raises(ValueError, match="adds the column 'a_positions'"):
        jd.pack(jd.from_arrays(examples() | {"a_positions": np.arange(90)}), LENGTH)
    with pytest.raises(ValueError, match="random step"):
        jd.pack(ds.random_map(lambda row, rng: row), LENGTH)
    with pytest.raises(ValueError, match="nothing to pack"):
        jd.pack(ds[:0], LENGTH)
