import itertools
import tracemalloc

import jax
import numpy as np
import pytest
from contract import assert_same, check_dataset
from protos import png

import jaxdata as jd
from jaxdata.order import decision
from jaxdata.runtime import budget


def plain_loop(ids, offsets, edge, stride):
    """For each window: its row i, and for each column its frames and their mask."""
    every = [0, *itertools.chain(*offsets.values())]
    for _, run in itertools.groupby(range(len(ids)), ids.__getitem__):
        rows = list(run)
        fitting = [i for i in rows if edge == "repeat" or all(i + step in rows for step in every)]
        for i in fitting[::stride]:
            yield (
                i,
                {
                    name: (
                        [min(max(i + step, rows[0]), rows[-1]) for step in steps],
                        [i + step in rows for step in steps],
                    )
                    for name, steps in offsets.items()
                },
            )


def expected_windows(columns, ids, offsets, edge, stride):
    found = list(plain_loop(ids, offsets, edge, stride))
    expected = {name: column[[i for i, _ in found]] for name, column in columns.items()}
    for name in offsets if found else ():
        expected[name] = columns[name][np.array([each[name][0] for _, each in found])]
        if edge == "repeat":
            expected[f"{name}_mask"] = np.array([each[name][1] for _, each in found])
    return expected


@pytest.mark.parametrize("seed", range(40))
def test_windows_equal_a_plain_loop(seed):
    rng = np.random.default_rng(seed)
    lengths = rng.choice([0, 1, 1, 2, 5, 40, 300], size=rng.integers(1, 9))
    ids = np.append(np.arange(len(lengths)).repeat(lengths) % 3, 7)
    columns = {
        "id": ids,
        "a": rng.normal(size=(len(ids), 3)).astype(np.float32),
        "b": rng.integers(99, size=len(ids), dtype=np.uint8),
    }
    if seed % 4 == 0:
        columns["text"] = np.array([f"row {n}" for n in range(len(ids))], object)

    def some():
        low = int(rng.integers(-6, 4))
        return range(low, low + rng.integers(1, 20)) if seed % 3 else rng.integers(-5, 6, size=3)

    edge, stride = ["drop", "repeat"][seed % 2], int(rng.choice([1, 1, 2, 7]))
    given = {"a": some(), "b": some()} if seed % 5 < 3 else some()
    offsets = given if isinstance(given, dict) else dict.fromkeys(columns, given)
    within = "id" if seed % 7 else None
    expected = expected_windows(columns, ids if within else 0 * ids, offsets, edge, stride)
    # Rows before the slice must not be taken for frames.
    rows = jd.from_arrays({name: np.concatenate([c[:1], c]) for name, c in columns.items()})[1:]
    settings = {"within": within, "edge": edge, "stride": stride}
    if not len(expected["id"]):
        with pytest.raises(ValueError, match="Use a shorter window"):
            jd.windows(rows, given, **settings)
        return
    windows = jd.windows(rows, given, **settings)
    assert_same(windows.to_numpy(), expected)
    assert_same(windows[-1], jax.tree.map(lambda column: column[-1], expected))
    last = list(expected)[-1]
    assert_same(windows.select(last).to_numpy(), {last: expected[last]})


def table(size=40):
    steps = {"x": np.arange(size, dtype=np.int32), "y": np.arange(size, dtype=np.float32) * 2}
    return jd.from_arrays({"episode": np.arange(size) // 9, "steps": steps})


def noisy(row, rng):
    return row | {"noise": rng.random()}


VIEWS = {
    "array": lambda: jd.windows(jd.from_arrays(np.arange(50.0)), [2, -1]),
    "by column": lambda: jd.windows(
        table(), {"steps": [-1, 0], "steps/x": range(3)}, within="episode", edge="repeat"
    ),
    "random": lambda: jd.windows(table().random_map(noisy), range(3), within="episode", stride=2),
    "of windows": lambda: jd.windows(jd.windows(table(), [0, 1]), [0, 2]),
    "cached concat": lambda: jd.concat([jd.windows(table(n), [0, 1]) for n in (5, 9)]).cache(),
    "mix": lambda: jd.mix([jd.windows(table(n), [0, 1]) for n in (5, 9)], [1, 1], length=20),
}


@pytest.mark.parametrize("name", VIEWS)
def test_contract(name):
    check_dataset(VIEWS[name]())


def test_the_longest_name_counts_and_masks_lie_beside_their_columns():
    first = VIEWS["by column"]()[0]
    assert jax.tree.map(np.ndarray.tolist, first["steps"]) == {
        "x": [0, 1, 2],
        "x_mask": [True] * 3,
        "y": [0, 0],
    }
    assert first["steps_mask"].tolist() == [False, True] and first["episode"] == 0


def test_locate_names_each_frame():
    def records(windows):
        rows = jd.Loader(windows, 8, sharding="host").locate(1)
        return [[location.record for location in row] for row in rows[:2]]

    assert records(jd.windows(table(), [1, -1], stride=2)) == [[18, 16], [20, 18]]
    by_column = jd.windows(table(), {"steps/x": [2, 1]}, within="episode", edge="repeat")
    assert records(by_column) == [[8, 8, 8], [9, 10, 11]]


def test_windows_that_are_read_together_read_each_frame_once():
    seen = []
    rows = table().map(lambda row: seen.append(int(row["steps"]["x"])) or row)
    windows = jd.windows(rows, range(8))
    assert windows.spec["episode"].shape == (8,)
    seen.clear()
    batch = windows.get_batch([3, 4, 5, 20])
    assert seen == [*range(3, 13), *range(20, 28)]
    assert batch["steps"]["x"][:, 0].tolist() == [3, 4, 5, 20]


class Hiding(jd.Dataset):
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def get_batch(self, indices):
        return self.inner.get_batch(indices)


@pytest.mark.parametrize(
    "wrap", [lambda rows: rows, Hiding, lambda rows: jd.concat([rows[:7], rows[7:]])]
)
def test_the_frames_of_a_window_share_their_draws(wrap):
    windows = jd.windows(wrap(table().random_map(noisy)), range(4))
    loader = jd.Loader(windows, 37, sharding="host", epochs=2)
    first, second = (batch["noise"] for batch in loader)
    assert (first == first[:, :1]).all() and len({*first[:, 0], *second[:, 0]}) == 74
    assert_same(windows[5]["noise"], first[5])


def test_columns_of_a_window_share_draws_but_two_random_steps_do_not():
    rows = table().random_map(noisy).select("noise")
    both = jd.windows(jd.zip({"a": rows, "b": rows}), {"a": [0, 1], "b": [0, 1]}).to_numpy()
    assert (both["a"]["noise"] != both["b"]["noise"]).all()
    twice = rows.map(lambda row: {"a": row["noise"], "b": row["noise"]})
    both = jd.windows(twice, {"a": [-1, 2]}).to_numpy()
    assert (both["a"] == both["b"][:, None]).all()


def test_each_repeat_of_a_window_has_its_own_draws():
    windows = jd.windows(table().random_map(noisy), {"noise": [0, 1], "steps": [0, 1]})
    batch = jd.Loader(windows, 8, repeats=2, sharding="host").batch_at(0)
    assert batch["steps"]["x"].tolist() == [[n // 2, n // 2 + 1] for n in range(8)]
    assert (batch["noise"][:, 0] == batch["noise"][:, 1]).all()
    assert len(set(batch["noise"][:, 0])) == 8


def test_every_window_with_a_bad_frame_is_marked():
    images = [png(np.full((20, 20, 3), n, np.uint8)) for n in range(12)]
    images[5] = b"damaged"
    frames = jd.decode_images(jd.from_arrays({"image": images}), 20, on_error="substitute")
    loader = jd.Loader(jd.windows(frames, range(3)), 10, sharding="host", remainder="pad")
    assert np.flatnonzero(~loader.batch_at(0)["row_mask"]).tolist() == [3, 4, 5]


def test_memmaps_and_episodes_that_end_where_a_read_does(tmp_path):
    ids = np.arange(30_000) // 4096
    np.save(tmp_path / "id.npy", ids)
    for _ in range(2):  # The second time, the borders are found stored.
        rows = jd.from_arrays({"id": np.load(tmp_path / "id.npy", mmap_mode="r")})
        windows = jd.windows(rows, range(-3, 5), within="id").to_numpy()["id"]
        assert len(windows) == 30_000 - 8 * 7 and (windows == windows[:, :1]).all()


class Counted:
    """An array with a chunk for each row, as weather data has."""

    shape, dtype, chunks = (400, 1 << 19), np.dtype(np.uint8), (1, 1 << 19)
    rows_read = 0

    def __getitem__(self, rows):
        times = np.arange(400)[rows]
        self.rows_read += len(times)
        return np.broadcast_to(times[:, None].astype(np.uint8), (len(times), 1 << 19))


def test_shuffled_pairs_share_the_chunks_of_data_too_large_to_keep(monkeypatch):
    monkeypatch.setenv("JAXDATA_READ_CACHE_MIB", "48")
    monkeypatch.setattr(decision, "RANDOM_ACCESS_BYTES", 1 << 20)
    monkeypatch.setattr(decision, "_STREAMS", 4)
    monkeypatch.setattr(decision, "_BUFFER_BYTES", 1 << 20)
    pairs = jd.windows(jd.from_arrays(array := Counted()), [0, 1])
    loader = jd.Loader(pairs, 4, shuffle=True, sharding="host")
    for step in range(len(loader)):
        assert (np.diff(loader.batch_at(step)[:, :, 0]) == 1).all()
    assert 390 < array.rows_read < 1.5 * 400


def test_a_vast_series_takes_no_memory():
    series = jd.from_arrays({"x": np.broadcast_to(np.float32(1), 10**10)})
    tracemalloc.start()
    try:
        windows = jd.windows(series, range(512), stride=2)
        assert windows[-1]["x"].shape == (512,) and len(windows) == (10**10 - 510) // 2
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


def test_a_state_refuses_other_windows():
    def loader(offsets):
        return jd.Loader(jd.windows(table(), offsets), 8, shuffle=True, sharding="host")

    (first := loader([0, 1])).seek(2)
    (second := loader([0, 1])).set_state(first.get_state())
    assert_same(next(iter(second)), first.batch_at(2))
    with pytest.raises(ValueError):
        loader([-1, 0]).set_state(first.get_state())


@pytest.mark.parametrize(
    ("offsets", "settings", "message"),
    [
        (range(10), {"within": "episode"}, "need 10 rows.* longest episode by 'episode' has 9"),
        ([-20, 20], {}, "need 41 rows.* the dataset has 40"),
        (4, {}, "one or more integers"),
        ([], {}, "one or more integers"),
        ({}, {}, "must name columns"),
        ([0.5], {}, "must be an integer, not 0.5"),
        ([2**63 - 1], {"edge": "repeat"}, "must be at most"),
        ({"x": [0]}, {}, "no column 'x'"),
        ([0], {"within": "steps"}, "'steps' is several columns"),
        ([0], {"within": "run"}, "no column 'run'"),
        ([0], {"stride": 0}, "stride must be at least 1"),
        ([0], {"edge": "pad"}, "edge must be one of"),
    ],
)
def test_bad_settings(offsets, settings, message):
    with pytest.raises((ValueError, TypeError, KeyError), match=message):
        jd.windows(table(), offsets, **settings)


def test_datasets_that_have_no_windows():
    mix, sample = jd.mix([table(), table()], [1, 1]), jd.sample(table(), np.ones(40))
    for drawn in (mix, mix[:9].map(dict), sample, jd.concat([table(), sample])):
        with pytest.raises(ValueError, match="before you mix or sample"):
            jd.windows(drawn, [0, 1], within="episode")
    for changing, within in ((table().random_map(noisy), "noise"), (Hiding(sample), "episode")):
        with pytest.raises(ValueError, match="changes from epoch to epoch"):
            jd.windows(changing, [0], within=within)
    with pytest.raises(TypeError, match="'x' is ragged"):
        jd.windows(jd.from_arrays({"x": [[1], [1, 2]]}), [0], within="x")
    with pytest.raises(TypeError, match="examples that are dicts"):
        jd.windows(jd.from_arrays(np.arange(4)), [0, 1], edge="repeat")
    with pytest.raises(ValueError, match="adds 'x_mask'"):
        jd.windows(jd.from_arrays({"x": [1], "x_mask": [1]}), [0], edge="repeat")


def test_lerobot(real_files):
    rows = jd.parquet(real_files / "parquet/hf_robotics/0000.parquet")
    offsets, columns = {"action": range(4), "observation.state": [-1, 0]}, rows.to_numpy()
    windows = jd.windows(rows, offsets, within="episode_index", edge="repeat")
    expected = expected_windows(columns, columns["episode_index"], offsets, "repeat", 1)
    assert_same(check_dataset(windows), expected)


def test_the_caches_of_recent_frames_share_a_quarter_of_the_budget(monkeypatch):
    monkeypatch.setenv("JAXDATA_READ_CACHE_MIB", "16")
    cameras = [budget.Shelf(budget.Kind.DATA) for _ in range(3)]
    for frame, shelf in itertools.product(range(100), cameras):
        shelf.use()
        shelf.put_latest(frame, None, 1 << 16)
    assert sum(shelf.held for shelf in cameras) <= 4 << 20
    assert all(99 in shelf.values for shelf in cameras)


@pytest.mark.parametrize("offsets", [range(2), {0: range(2)}, {"0": range(2)}])
def test_columns_that_integers_name_get_masks_under_names_of_text(offsets):
    ds = jd.from_arrays({0: np.arange(3), 1: np.array([0, 0, 1])})
    rows = check_dataset(jd.windows(ds, offsets, within="1", edge="repeat"))
    assert rows["0"].tolist() == [[0, 1], [1, 1], [2, 2]]
    assert rows["0_mask"].tolist() == [[True, True], [True, False], [True, False]]
    assert list(jd.windows(ds, range(2))[0]) == [0, 1]


def test_select_finds_a_column_that_an_integer_names():
    rows = jd.from_arrays({0: [1, 2], 1: [3, 4]})
    assert_same(rows.select("1").to_numpy(), {"1": np.array([3, 4])})


def test_integers_may_name_groups_and_their_members():
    assert jd.from_arrays({0: {"a": [1]}, 1: [2]}).select("0")[0] == {"0": {"a": 1}}
    windows = jd.windows(jd.from_arrays({"ids": {0: [7, 7, 8]}}), range(2), within="ids/0")
    assert windows.to_numpy()["ids"]["0"].tolist() == [[7, 7]]


def test_a_cache_on_disk_names_a_column_of_uneven_frames(tmp_path):
    with pytest.raises(TypeError, match="column 'x' holds"):
        jd.windows(jd.from_arrays({"x": [[1], [2, 3]]}), range(2)).cache(tmp_path)
