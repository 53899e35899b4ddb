import io
import zlib
from pathlib import Path

import jax
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from contract import assert_same, check_dataset
from PIL import Image
from protos import dataset, example, png
from test_docs import snippets
from web_server import WebServer

import jaxdata as jd
from jaxdata import features as F
from jaxdata.formats.example.columns import FeatureColumn
from jaxdata.formats.example.parser import Parser
from jaxdata.formats.images.cache import RecentPixels
from jaxdata.order import decision

LENGTHS = [3, 0, 1, 12, 1, 0, 7, 8]
FEATURES = {
    "steps": {
        "image": F.VarLen(F.Image((6, 6, 3))),
        "action": F.VarLen(F.Fixed(2, "float32")),
        "depth": F.VarLen(F.Raw(2, "int16", compression="zlib")),
    },
    "goal": F.Fixed(2, "int32"),
    "name": F.Bytes(),
}
PIXELS = np.random.default_rng(0).integers(256, size=(sum(LENGTHS), 6, 6, 3), dtype=np.uint8)
ACTIONS = np.arange(2 * sum(LENGTHS), dtype=np.float32).reshape(-1, 2)
IDS = np.arange(len(LENGTHS)).repeat(LENGTHS)


def episode(number):
    own = number == IDS
    return {
        "steps/image": list(map(png, PIXELS[own])) or None,
        "steps/action": ACTIONS[own],
        "steps/depth": [zlib.compress(row.astype("i2").tobytes()) for row in ACTIONS[own]] or None,
        "goal": [number, -number],
        "name": b"episode %d" % number,
    }


def written(path, changes=(), features=FEATURES, **settings):
    records = [example(episode(n) | dict(changes).get(n, {})) for n in range(len(LENGTHS))]
    jd.write_tfrecord(jd.from_source(records), path)
    return jd.tfrecord(path, features, **settings)


@pytest.fixture
def episodes(tmp_path):
    return written(tmp_path / "episodes.tfrecord")


@pytest.fixture
def work(monkeypatch):
    """Counts the records that are parsed and the values that are decoded."""
    counts = {"parsed": 0, "steps/image": 0, "steps/depth": 0}
    parse, from_bytes = Parser.parse, FeatureColumn.from_bytes

    def counted_parse(self, records, *more):
        counts["parsed"] += len(records.starts)
        return parse(self, records, *more)

    def counted_decode(self, values):
        counts[self.key] += len(values)
        return from_bytes(self, values)

    monkeypatch.setattr(Parser, "parse", counted_parse)
    monkeypatch.setattr(FeatureColumn, "from_bytes", counted_decode)
    return counts


@pytest.mark.parametrize("seed", range(8))
def test_steps_equal_a_plain_loop(seed):
    rng = np.random.default_rng(seed)
    lengths = [*rng.choice([0, 0, 1, 1, 4, 300], size=rng.integers(12)), 1, 0]
    values = [rng.normal(size=(length, 200)) for length in lengths]
    rows = jd.from_arrays({"x": np.fromiter(values, object), "n": np.array(lengths)})
    loop = [{"x": x, "n": np.int64(len(xs)), "id": n} for n, xs in enumerate(values) for x in xs]
    expected = jax.tree.map(lambda *column: np.array(column), *loop)
    steps, order = rows.unnest("x", "id"), rng.permutation(len(loop))
    assert_same(steps.get_batch(order), jax.tree.map(lambda column: column[order], expected))
    assert [steps.locate(n).record for n in order[:9]] == expected["id"][order[:9]].tolist()


def test_records(episodes):
    assert_same(
        check_dataset(episodes.unnest("steps", "id")),
        {
            "steps": {"image": PIXELS, "action": ACTIONS, "depth": ACTIONS.astype("i2")},
            "goal": np.stack([IDS, -IDS], 1).astype(np.int32),
            "name": np.array([b"episode %d" % n for n in IDS], object),
            "id": IDS,
        },
    )


def test_an_epoch_parses_each_episode_once_and_decodes_only_its_frames(work, episodes):
    views = jd.concat([episodes[:4], episodes.subset([4, 5, 6, 7])]).select("steps", "goal")
    offsets = {"steps/image": [0, 2], "steps/action": range(7)}
    windows = jd.windows(views.unnest("steps", "id"), offsets, within="id")
    windows = windows.select("steps/image", "steps/action", "goal")
    assert work["steps/image"] == 0
    work["parsed"] = 0
    loader = jd.Loader(windows, 1, shuffle=True, sharding="host")
    batches = list(map(loader.batch_at, range(len(windows))))
    assert len(batches) == 6 + 1 + 2
    assert work["parsed"] == np.count_nonzero(LENGTHS) and work["steps/depth"] == 0
    assert work["steps/image"] == 2 * len(batches)


def test_a_stream_decodes_a_large_frame_once_for_all_its_windows(work):
    pixels = np.arange(60, dtype=np.uint8)[:, None, None, None] * np.ones((64, 64, 3), np.uint8)
    records = [example({"steps/image": list(map(png, run))}) for run in np.split(pixels, 3)]
    steps = dataset(records, {"steps": {"image": F.VarLen(F.Image((64, 64, 3)))}}).unnest("steps")
    windows, firsts = jd.windows(steps, [-2, -1, 0]), np.flatnonzero(np.arange(60) % 20 < 18)
    loader = jd.Loader(windows, 2, shuffle=jd.StreamShuffle(), sharding="host")
    for step in range(len(loader)):
        images = loader.batch_at(step)["steps"]["image"]
        assert_same(images, pixels[firsts[loader.indices_at(step), None] + np.arange(3)])
        images[...] = 0
    assert work["steps/image"] == 60
    check_dataset(windows[:9])


@pytest.mark.parametrize(
    "change",
    [
        lambda steps, _: steps,
        lambda steps, _: steps[2:9],
        lambda steps, _: steps[::-1],
        lambda steps, _: steps.filter(lambda step: step["t"] != 5),
        lambda steps, _: steps.map(dict),
        lambda steps, _: steps.map(dict, on_error="substitute"),
        lambda steps, _: steps.cache(),
        lambda steps, folder: steps.cache(folder),
        lambda steps, _: jd.concat([steps[4:], steps[:0], steps]),
        lambda steps, _: jd.zip(
            {"t": steps.map(lambda step: step["t"]), "id": steps.to_numpy()["id"]}
        ),
    ],
)
def test_windows_keep_to_unnested_rows_by_default(change, tmp_path):
    episodes = jd.from_arrays({"t": [[0, 1, 2], [], [3], [4, 5, 6, 7], [8, 9]]})
    steps = change(episodes.unnest("t", "id"), tmp_path)
    rows = steps.to_numpy()
    firsts = np.flatnonzero(np.diff(rows["id"]) == 0)
    assert_same(jd.windows(steps, [0, 1]).to_numpy()["t"], rows["t"][firsts[:, None] + [0, 1]])


def test_repeated_text_keeps_its_axes():
    names = np.array([["a", "b"], ["c", "d"]], object)
    steps = jd.from_arrays({"t": [[0, 1], [2]], "names": names}).unnest("t")
    assert check_dataset(steps)["names"].tolist() == names[[0, 0, 1]].tolist()


def test_lengths_are_measured_once(work, episodes, tmp_path):
    episodes.unnest("steps")
    work["parsed"] = 0
    assert len(jd.tfrecord(tmp_path / "episodes.tfrecord", FEATURES).unnest("steps")) == len(IDS)
    assert work["parsed"] == 1


def test_the_frames_of_a_window_get_one_crop():
    features = {"steps": {"image": F.VarLen("bytes"), "t": F.VarLen("int32")}}
    record = example({"steps/image": [png(PIXELS[0])] * 9, "steps/t": range(9)})
    steps = dataset([record] * 2, features).unnest("steps", "id")
    steps = jd.decode_images(steps, 4, crop="random", column="steps/image")
    windows = jd.windows(steps, {"steps/image": [-1, 0, 1]}, within="id")
    images = check_dataset(windows)["steps"]["image"]
    assert (images == images[:, :1]).all() and len(np.unique(images, axis=0)) > 7


@pytest.mark.parametrize("settings", [{"size": 24, "crop": "random"}, {"flip": True}])
def test_a_stream_decodes_a_frame_once_for_all_its_random_crops(monkeypatch, settings):
    pixels = np.random.default_rng(0).integers(256, size=(20, 40, 56, 3), dtype=np.uint8)
    frames = []
    for frame in pixels:
        Image.fromarray(frame).save(file := io.BytesIO(), "JPEG")
        frames.append(file.getvalue())
    steps = jd.decode_images(jd.from_arrays({"image": frames}), **settings)
    windows, stored = jd.windows(steps, [-2, -1, 0]), []
    store = RecentPixels._store
    monkeypatch.setattr(RecentPixels, "_store", lambda *a: stored.append(a[1]) or store(*a))
    loader = jd.Loader(windows, 2, shuffle=jd.StreamShuffle(), sharding="host")
    for step in range(len(loader)):
        batch = loader.batch_at(step)
        assert_same(batch, windows.get_batch(loader.indices_at(step)))
        batch["image"][...] = 0
    assert len(stored) == len(frames)


def test_worker_processes_and_caches_give_the_same(episodes, tmp_path):
    windows = jd.windows(episodes.unnest("steps", "id"), {"steps": [0, 1]}, within="id")
    windows = windows.select("steps", "id")
    settings = {"shuffle": True, "sharding": "host"}
    expected = list(jd.Loader(windows, 8, **settings))
    assert_same(list(jd.Loader(windows.cache(tmp_path / "cache"), 8, **settings)), expected)
    loader = jd.Loader(windows, 8, processes=1, **settings)
    assert_same(list(loader), expected)
    loader.close()


DAMAGE = {
    "a frame": ({"steps/image": [png(PIXELS[0]), b"?", png(PIXELS[0])]}, [1], "steps/image"),
    "a length": ({"steps/action": ACTIONS[:2]}, [0, 1, 2], "steps/action"),
    "a missing column": ({"steps/action": None}, [0, 1, 2], "steps/action"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_spoils_only_its_own_steps(tmp_path, damage):
    change, bad, column = DAMAGE[damage]
    steps = written(tmp_path / "a", {0: change}).subset([3, 0, 6]).unnest("steps")
    bad = [12 + step for step in bad]
    good = [step for step in range(len(steps)) if step not in bad]
    expected = steps.get_batch(good)
    with pytest.raises(jd.DataError) as raised:
        steps.get_batch([0, bad[-1]])
    assert (raised.value.record, raised.value.column) == (0, column)

    lenient = written(tmp_path / "b", {0: change}, on_error="substitute").subset([3, 0, 6])
    loader = jd.Loader(lenient.unnest("steps"), len(steps), sharding="host", remainder="pad")
    batch = loader.batch_at(0)
    assert np.flatnonzero(batch.pop("row_mask")).tolist() == good
    assert_same(jax.tree.map(lambda values: values[good], batch), expected)


def test_no_step_of_an_episode_that_stands_in_counts(tmp_path):
    episodes = written(tmp_path / "a", {2: {"goal": [1.5]}}, on_error="substitute")
    windows = jd.windows(episodes.unnest("steps", "id"), [0, 1], within="id")
    batch = jd.Loader(windows, len(windows), sharding="host", remainder="pad").batch_at(0)
    assert np.flatnonzero(~batch["row_mask"]).tolist() == [2, 3]


def test_lists_of_a_table(tmp_path):
    turns = [
        [{"role": "a", "ids": [1, 2]}, {"role": "b", "ids": []}],
        [],
        [{"role": "c", "ids": [3]}],
    ]
    pq.write_table(pa.table({"turns": turns, "tags": [["x"], [], ["y", "z"]]}), tmp_path / "a")
    rows = jd.parquet(tmp_path / "a")
    check_dataset(steps := rows.unnest("turns"))
    assert [(row["turns"]["role"], row["turns"]["ids"].tolist(), row["tags"]) for row in steps] == [
        ("a", [1, 2], ["x"]),
        ("b", [], ["x"]),
        ("c", [3], ["y", "z"]),
    ]
    assert [row["tags"] for row in rows.unnest("tags")] == ["x", "y", "z"]
    assert steps.select("turns/ids").unnest("turns").to_numpy()["turns"]["ids"].tolist() == [
        1,
        2,
        3,
    ]


def test_fixed_axes_and_what_a_map_makes():
    rows = jd.from_arrays({"x": np.arange(6).reshape(3, 2)})
    assert rows.unnest("x").to_numpy()["x"].tolist() == list(range(6))
    mapped = rows.map(lambda row: {"s": {"n": [5] * row["x"][0], "text": ["é"] * row["x"][0]}})
    assert check_dataset(mapped.unnest("s"))["s"]["text"].tolist() == ["é"] * 6


def test_steps_that_are_too_large_to_keep_are_streamed():
    episodes = jd.from_arrays({"x": np.broadcast_to(np.uint8(1), (4, 100, 10_000))})
    steps = episodes.unnest("x")
    large = jd.concat([steps] * 300)
    kinds = [jd.Loader(each, 8, shuffle=True).get_state()["shuffle"] for each in (steps, large)]
    assert [each["kind"] for each in kinds] == ["global", "stream"]


@pytest.mark.parametrize("kind", ["steps", "table", "mix"])
def test_a_batch_of_large_data_has_steps_from_all_through_the_episodes(kind):
    frames = np.broadcast_to(np.uint8(1), (4, 64, 20_000))
    large = jd.concat([jd.from_arrays({"x": frames}).unnest("x")] * 256)
    if kind == "table":
        large = jd.windows(Frames(), [0], within="id")
    if kind == "mix":
        large = jd.mix([large, large], [3, 1])
    loader = jd.Loader(large, 256, shuffle=True, sharding="host")
    decided = loader.get_state()["shuffle"]
    for part in decided.get("parts", [decided]):
        assert part["buffer_size"] >= 63 * part["streams"]
    if kind != "mix":
        assert len(set(loader.indices_at(0) % 64)) > 55


class Frames(jd.Dataset):
    blocks = jd.Blocks.of_files([64] * 1024, [64 * 20_000] * 1024)

    def __len__(self):
        return 1024 * 64

    def get_batch(self, indices):
        return {"id": np.asarray(indices) // 64}


def test_no_window_crosses_from_one_dataset_of_a_concat_to_the_next():
    parts = [[[1, 2]], [[3, 4], [5, 6]]]
    steps = [jd.from_arrays({"x": np.array(x, int)}).unnest("x", "id") for x in parts]
    windows = jd.windows(jd.concat([steps[0], steps[1][:0], steps[1]]), [0, 1], within="id")
    assert windows.to_numpy()["x"].tolist() == [[1, 2], [3, 4], [5, 6]]


def test_a_repeated_column_may_vary_in_shape():
    episodes = jd.from_source([{"x": np.ones(n), "goal": np.arange(n)} for n in (1, 2)])
    goals = episodes.unnest("x").to_numpy()["goal"]
    assert [goal.tolist() for goal in goals] == [[0], [0, 1], [0, 1]]


def test_bad_settings(episodes):
    with pytest.raises(KeyError, match="no column 'step'"):
        episodes.unnest("step")
    with pytest.raises(TypeError, match="'name' holds bytes"):
        episodes.unnest("name")
    with pytest.raises(TypeError, match="'x' holds single numbers"):
        jd.from_arrays({"x": [1]}).unnest("x")
    with pytest.raises(TypeError, match="Make it a dict of arrays"):
        jd.from_source([{"steps": [{"action": np.ones(2)}] * 3}]).unnest("steps")
    with pytest.raises(ValueError, match="column 'goal' already"):
        episodes.unnest("steps", "goal")
    with pytest.raises(ValueError, match="random step after unnest"):
        episodes.random_map(lambda row, rng: row).unnest("steps")
    with pytest.raises(ValueError, match="padding would count as steps"):
        jd.pad(jd.from_arrays({"x": [[1], [2, 3]]}), 2).unnest("x")
    assert len(episodes.subset([1, 5]).unnest("steps")) == 0


@pytest.fixture(scope="module")
def bucket(tmp_path_factory):
    """The same 48 MiB of steps as episodes, as records and as a table."""
    folder, rng = tmp_path_factory.mktemp("bucket"), np.random.default_rng(0)
    for file in range(6):
        x = rng.integers(256, size=(2048, 4096), dtype=np.uint8)
        t = np.arange(2048) + file * 2048
        frames = {"x": [row.tobytes() for row in x], "t": t, "id": t // 32}
        jd.write_tfrecord(jd.from_arrays(frames), folder / f"frames-{file}")
        pq.write_table(pa.table(frames), folder / f"table-{file}", row_group_size=128)
        runs = (slice(first, first + 32) for first in range(0, 2048, 32))
        records = [example({"s/x": frames["x"][run], "s/t": t[run]}) for run in runs]
        jd.write_tfrecord(jd.from_source(records), folder / f"episodes-{file}")
    return folder


def frames_at(place, kind):
    files, number = [f"{place}/{kind}-{file}" for file in range(6)], F.Fixed((), "int64")
    if kind == "episodes":
        features = {"s": {"x": F.VarLen("bytes"), "t": F.VarLen("int64")}}
        return jd.tfrecord(files, features).unnest("s", "id"), "s/"
    if kind == "frames":
        return jd.tfrecord(files, {"x": F.Bytes(), "t": number, "id": number}), ""
    return jd.parquet(files), ""


@pytest.mark.parametrize("fits", [True, False])
@pytest.mark.parametrize("kind", ["episodes", "frames", "table"])
def test_an_epoch_fetches_the_data_about_once(bucket, monkeypatch, kind, fits):
    if not fits:
        monkeypatch.setenv("JAXDATA_READ_CACHE_MIB", "24")
        monkeypatch.setattr(decision, "RANDOM_ACCESS_BYTES", 1 << 20)
        monkeypatch.setattr(decision, "_BUFFER_BYTES", 1 << 20)
        monkeypatch.setattr(decision, "_STREAMS", 4)
    with WebServer(bucket) as server:
        for _ in range(2):  # The first time, it reads and keeps what it needs to open.
            frames, inside = frames_at(server.url, kind)
            offsets = {f"{inside}x": [-1, 0], f"{inside}t": range(8)}
            windows = jd.windows(frames, offsets, within="id", edge="repeat")
        server.bytes_sent = 0
        loader = jd.Loader(windows, 64, shuffle=True, sharding="host", epochs=1)
        times = np.concatenate([batch.get("s", batch)["t"][:, 0] for batch in loader])
        assert server.bytes_sent < 1.5 * (48 << 20)
        assert sorted(times) == list(range(6 * 2048))
        if fits:
            check_dataset(windows[60:80])


def test_the_manuals_policy_on_bridge(real_files):
    page = {"jd": jd}
    for snippet in snippets(Path(__file__).parents[2] / "docs" / "windows.md"):
        if "def policy_loader" in snippet:
            exec(snippet, page)
    episodes = jd.tfds(real_files / "tfds/bridge_dataset").train
    whole, loader = episodes.to_numpy()["steps"], page["policy_loader"](episodes, 16)
    batch = jax.device_get(loader.batch_at(3))
    for row, index in enumerate(loader.indices_at(3)):
        number, t = divmod(index, 10)
        steps = jax.tree.map(lambda column, row=row: column[row], batch["steps"])
        images = whole["observation"]["image_0"][number][[max(t - 1, 0), t]]
        assert_same(steps["observation"]["image_0"], images)
        assert_same(steps["action"], whole["action"][number][np.minimum(t + np.arange(4), 9)])
        assert steps["action_mask"].sum() == min(10 - t, 4)
        assert {location.record for location in loader.locate(3)[row]} == {number}
