"""A state goes on with the very same stream, or is refused with advice that works."""

import itertools
import json
import re
import shutil

import numpy as np
import pytest
import stored_loaders
import stored_shapes
import zarr
from contract import assert_same
from stored_loaders import FIXTURES, Huge, draw, numbers

import jaxdata as jd

STORED = {1: "release-0.2.0/states.json", 2: "state-format-2.json"}


def load(dataset, batch_size=10, shuffle=True, **settings):
    return jd.Loader(dataset, batch_size, shuffle=shuffle, sharding="host", **settings)


def state_at(loader, step):
    loader.seek(step)
    return json.loads(json.dumps(loader.get_state()))


def assert_goes_on(before, after, column=None, step=7):
    after.set_state(state_at(before, step))
    for each in range(step, step + 3):
        batches = before.batch_at(each), after.batch_at(each)
        assert_same(*(batch[column] if column else batch for batch in batches))


@pytest.mark.parametrize("format", STORED)
@pytest.mark.parametrize("name", stored_loaders.DATASETS)
def test_a_stored_state_resumes_on_the_same_examples(format, name, tmp_path):
    stored = json.loads((FIXTURES / STORED[format]).read_text())
    for shuffle in stored_loaders.SHUFFLES:
        entry = stored[f"{name}, {shuffle}"]
        state = entry["state"]
        assert state["format"] == format
        for again in range(2):
            loader = stored_loaders.loader_for(name, shuffle, tmp_path / f"{shuffle}{again}")
            loader.set_state(state)
            assert stored_loaders.coming_values(loader) == entry["values"]
            state = loader.get_state()


def test_a_stored_stream_shuffle_goes_on_with_the_same_values(tmp_path):
    for name, entry in json.loads((FIXTURES / "stream-shuffle.json").read_text()).items():
        assert '"stream"' in json.dumps(entry["state"])
        loader = stored_loaders.loader_for(*name.split(", "), tmp_path)
        loader.set_state(entry["state"])
        assert stored_loaders.coming_values(loader) == entry["values"]


@pytest.mark.parametrize("name", stored_shapes.VIEWS)
def test_stored_states_of_other_shapes_of_batch_go_on_with_the_same_values(name):
    stored = json.loads((FIXTURES / "shapes-of-batch.json").read_text())
    for label, loader in stored_shapes.loaders_of(name):
        loader.set_state(stored[label]["state"])
        assert stored_loaders.coming_values(loader) == stored[label]["values"], label


def test_a_state_of_format_1_is_refused_for_other_data_and_can_join_a_mix():
    entry = json.loads((FIXTURES / STORED[1]).read_text())["large, auto"]
    with pytest.raises(ValueError, match="other data"):
        load(Huge(41), 4, seed=5).set_state(entry["state"])
    start = stored_loaders.STEP * 4
    mixed = load(jd.mix([Huge(40), numbers()], {0: [1, 0], start + 8: [1, 1]}), 4, seed=5)
    mixed.set_state(entry["state"])
    assert stored_loaders.coming_values(mixed) == entry["values"]


class Wide(Huge):
    """The same blocks, whose size in memory follows the columns, as those of Parquet do."""

    def __init__(self, nbytes):
        starts = np.arange(0, 300_001, 2000)
        self.blocks, self.first = jd.Blocks(starts, starts[::5], nbytes, sequential=True), 0


@pytest.mark.parametrize("shuffle", [True, jd.ShardShuffle()])
@pytest.mark.parametrize("sizes", list(itertools.permutations([10**8, 12 * 10**8, 15 * 10**8], 2)))
def test_the_order_outlives_another_column(sizes, shuffle):
    for view in (lambda ds: ds, lambda ds: jd.mix([jd.mix([ds], [1]), numbers()], [3, 1])):
        assert_goes_on(*(load(view(Wide(size)), 64, shuffle) for size in sizes))


def test_the_order_outlives_other_chunks_or_is_refused(tmp_path):
    def table(rows):
        path = tmp_path / str(rows)
        array = zarr.create_array(
            path, shape=(400_000, 1000), chunks=(rows, 1000), dtype="f4", overwrite=True
        )
        return jd.from_arrays({"x": array, "id": np.arange(400_000)})

    assert_goes_on(load(table(100)), load(table(300)), "id")
    with pytest.raises(ValueError, match="cut into other blocks"):
        load(table(300)[5:]).set_state(load(table(100)[5:]).get_state())


def test_a_hugging_face_table_resumes_with_another_column():
    datasets = pytest.importorskip("datasets")
    part = datasets.Dataset.from_dict(
        {"id": range(1000), "text": ["x" * 4000] * 1000, "title": ["t" * 1000] * 1000}
    )
    table = jd.from_source(datasets.concatenate_datasets([part] * 300))
    before, after = load(table.select("id", "text")), load(table)
    assert before.get_state()["shuffle"] != after.get_state()["shuffle"]
    assert_goes_on(before, after, "id")


def token_files(folder, count=4):
    folder.mkdir()
    for number in range(count):
        (np.arange(1000, dtype=np.uint16) + number).tofile(folder / f"{number}.bin")
    return [folder / f"{number}.bin" for number in range(count)]


OPENERS = {
    "one dataset": lambda files: jd.tokens(files, 10, dtype="uint16"),
    "concat": lambda files: jd.concat([jd.tokens(f, 10, dtype="uint16") for f in files])[3:],
    "mix": lambda files: jd.mix([jd.tokens(f, 10, dtype="uint16") for f in files], [1] * 4),
    "cache": lambda files: jd.tokens(files, 10, dtype="uint16").cache(),
    "memmaps": lambda files: jd.concat([jd.from_arrays(np.memmap(f, "u2", "r")) for f in files]),
}


@pytest.mark.parametrize("opener", OPENERS.values(), ids=OPENERS)
def test_files_may_move_but_not_change_places_or_content(opener, tmp_path):
    files = token_files(tmp_path / "here")
    state = state_at(before := load(opener(files)), 7)
    with pytest.raises(ValueError, match="another order or other content"):
        load(opener(files[::-1])).set_state(state)
    moved = [shutil.copy(file, tmp_path / f"renamed-{9 - n}") for n, file in enumerate(files)]
    assert_goes_on(before, load(opener(moved)))
    np.zeros(1000, np.uint16).tofile(moved[2])
    with pytest.raises(ValueError, match="another order or other content"):
        load(opener(moved)).set_state(state)


def test_more_files_than_are_sampled_are_told_apart_by_their_names(tmp_path, monkeypatch):
    monkeypatch.setattr(jd.loader.identity, "_MOST_FILES_SAMPLED", 2)
    files = token_files(tmp_path / "here", 6)
    state = load(OPENERS["one dataset"](files)).get_state()
    files[1], files[2] = files[2], files[1]
    with pytest.raises(ValueError, match="another order"):
        load(OPENERS["one dataset"](files)).set_state(state)


def test_hosts_tell_a_new_order_of_equal_files_without_reading_them(tmp_path):
    def digest(files):
        return load(OPENERS["one dataset"](files))._feed.plan.identity.among_hosts

    files = token_files(tmp_path / "here")
    assert digest(files) == digest(token_files(tmp_path / "there")) != digest(files[::-1])


def test_a_state_can_be_taken_once_the_files_are_gone(tmp_path, caplog):
    loader = load(OPENERS["one dataset"](token_files(tmp_path / "here")))
    shutil.move(tmp_path / "here", tmp_path / "there")
    state = state_at(loader, 3)
    assert "by its sizes alone" in caplog.text
    (resumed := load(OPENERS["one dataset"](f"{tmp_path}/there/*"))).set_state(state)
    assert resumed.step == 3


def refusal(loader, state):
    with pytest.raises(ValueError, match="other data") as caught:
        loader.set_state(state)
    return str(caught.value)


@pytest.mark.parametrize("shuffle", [True, jd.ShardShuffle()])
def test_the_advice_to_begin_an_epoch_gives_each_row_once(shuffle):
    grown = load(numbers(1100), shuffle=shuffle, epochs=None)
    advice = refusal(grown, state_at(load(numbers(1000), shuffle=shuffle), 147))
    grown.seek(int(re.search(r"loader.seek\((\d+)\)", advice)[1]))
    assert grown.epoch == 2
    ids = np.concatenate([batch["id"] for batch in itertools.islice(grown, 110)])
    assert sorted(ids) == list(range(1100))


@pytest.mark.parametrize("remainder", ["wrap", "drop", "pad"])
@pytest.mark.parametrize("shuffle", [False, True, jd.ShardShuffle()])
def test_the_advice_to_mix_more_data_in_goes_on_with_the_old_stream(shuffle, remainder):
    old, new = numbers(1000).random_map(draw), numbers(300, 1000).random_map(draw)
    alone = load(old, 20, shuffle, epochs=None, remainder=remainder)
    state = state_at(alone, 70)
    advice = refusal(load(jd.concat([old, new]), 20, shuffle, remainder=remainder), state)
    assert "{0: [1, 0], 1400: your_weights}" in advice
    advice = refusal(load(jd.mix([new, old], [1, 1]), 20, shuffle), state)
    assert "weights={0: [0, 1], 1400: your_weights}" in advice

    def both():
        return load(jd.mix([new, old], {0: [0, 1], 1400: [1, 1]}), 40, shuffle)

    (mixed := both()).set_state(state)
    assert mixed.step == 70
    for step, batch in enumerate(itertools.islice(mixed, 40), 70):
        is_old, expected = batch["id"] < 1000, alone.batch_at(step)
        pairs = zip(batch["id"][is_old], batch["draw"][is_old], strict=True)
        assert set(pairs) == set(zip(expected["id"], expected["draw"], strict=True))
    assert_goes_on(mixed, both(), step=200)


def test_a_mix_names_the_dataset_that_changed_and_frees_those_not_yet_begun():
    def mixed(*sizes):
        return load(jd.mix(map(numbers, sizes), {0: [1, 1, 0], 500: [1, 1, 1]}))

    state = state_at(mixed(100, 200, 300), 7)
    assert "in dataset 1 of the mix, its length differs" in refusal(mixed(100, 201, 300), state)
    mixed(100, 200, 301).set_state(state)


def test_the_datasets_of_a_large_mix_share_the_streams_by_weight():
    def orders(datasets):
        state = load(jd.mix(datasets, [1] * len(datasets)), 64).get_state()
        return state["shuffle"]["parts"]

    assert [each["kind"] for each in orders([Huge(5), Huge(5)])] == ["global"] * 2
    *large, small = orders([*(Huge(5) for _ in range(8)), numbers()])
    assert [each["parallelism"] for each in large] == [256 // 9] * 8 and small["kind"] == "global"
    shared = Huge(10)
    assert {each["kind"] for each in orders([shared[n::4] for n in range(4)])} == {"global"}


def test_a_dataset_that_joins_a_mix_of_mixes_has_an_order_of_its_own():
    old = jd.mix([numbers(), numbers(100, 100)], [1, 1])
    joined = load(jd.mix([old, numbers(100, 200)], {0: [1, 0], 10: [0, 1]}))
    joined.set_state(state_at(alone := load(old), 1))
    theirs = np.concatenate([alone.batch_at(step)["id"] for step in range(2)])
    assert set(theirs[theirs >= 100] - 100) != set(joined.batch_at(1)["id"] - 200)


def test_a_wrapper_of_other_rows_is_refused():
    class Wrapper(jd.Dataset):
        def __init__(self, seed):
            self.inner = numbers().split([0.5, 0.5], seed)[0]

        def __len__(self):
            return 50

        def get_batch(self, indices):
            return self.inner.get_batch(indices)

    assert_goes_on(load(Wrapper(0)), load(Wrapper(0)))
    refusal(load(Wrapper(1)), load(Wrapper(0)).get_state())
