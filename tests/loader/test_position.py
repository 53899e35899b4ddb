import itertools
import json
from pathlib import Path

import jax
import numpy as np
import pytest
from contract import assert_same

import jaxdata as jd

SHUFFLES = [False, True, jd.ShardShuffle(32, 2)]


def numbers(size=10, batch_size=4, **settings):
    return jd.Loader(np.arange(size), batch_size, **{"sharding": "host"} | settings)


def rows(batches):
    return [batch.tolist() for batch in batches]


def test_the_four_remainders():
    full = [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert rows(numbers(remainder="drop", epochs=2)) == full * 2
    assert rows(numbers(epochs=2)) == [*full, [8, 9]] * 2
    assert rows(numbers(remainder="wrap", epochs=2)) == [
        *full,
        [8, 9, 0, 1],
        [2, 3, 4, 5],
        [6, 7, 8, 9],
    ]
    padded = [(batch.tolist(), mask.tolist()) for batch, mask in numbers(remainder="pad")]
    assert padded == [(row, [True] * 4) for row in full] + [
        ([8, 9, 6, 7], [True, True, False, False])
    ]


@pytest.mark.parametrize("shuffle", SHUFFLES)
@pytest.mark.parametrize(("size", "batch_size"), [(1, 8), (3, 8), (16, 8), (1001, 8), (50, 7)])
def test_every_example_comes_once_an_epoch(shuffle, size, batch_size):
    settings = {"size": size, "batch_size": batch_size, "shuffle": shuffle}
    once = list(range(size))
    assert sorted(np.concatenate(list(numbers(remainder="short", **settings)))) == once
    assert sorted(np.concatenate([b[m] for b, m in numbers(remainder="pad", **settings)])) == once
    wrapped = np.concatenate(list(numbers(remainder="wrap", epochs=batch_size, **settings)))
    assert np.bincount(wrapped).tolist() == [batch_size] * size


def test_each_loop_is_a_fresh_epoch():
    loader = numbers(shuffle=True)
    lengths, seen = [], []
    for _ in range(4):
        lengths.append(len(loader))
        seen += rows(loader)
    assert lengths == [3, 2, 3, 2]
    assert (loader.step, loader.epoch) == (10, 4)
    assert seen == rows(numbers(shuffle=True, epochs=4))


def test_a_loop_left_early_goes_on_but_an_evaluation_starts_over():
    training = numbers(40, shuffle=True, epochs=2)
    first = rows(itertools.islice(training, 13))
    assert len(training) == 7
    assert first + rows(training) == rows(numbers(40, shuffle=True, epochs=2))

    evaluation = numbers()
    next(iter(evaluation))
    assert len(evaluation) == 3
    assert rows(evaluation) == rows(evaluation) == rows(numbers())
    evaluation.seek(1)
    assert rows(evaluation) == rows(numbers())[1:]


@pytest.mark.parametrize(
    "move", [iter, lambda it: it.seek(1), lambda it: it.set_state(it.get_state())]
)
def test_an_older_iterator_is_retired(move):
    loader = numbers(shuffle=True)
    older = iter(loader)
    next(older)
    move(loader)
    with pytest.raises(RuntimeError, match="retired"):
        next(older)


def test_peeking_does_not_move():
    loader = numbers(shuffle=True, epochs=None)
    batches = iter(loader)
    far = loader.batch_at(10**12)
    assert far.tolist() == loader.indices_at(10**12).tolist()
    assert next(batches).tolist() == loader.batch_at(0).tolist()
    assert loader.step == 1
    with pytest.raises(TypeError, match="endless"):
        len(loader)


@pytest.mark.parametrize("shuffle", SHUFFLES)
@pytest.mark.parametrize("remainder", ["wrap", "pad", "drop", "short"])
def test_a_state_from_any_step_resumes_exactly(shuffle, remainder):
    dataset = jd.from_arrays(np.arange(22)).random_map(lambda x, rng: x + rng.random())

    def make():
        return jd.Loader(
            dataset, 4, shuffle=shuffle, epochs=2, remainder=remainder, sharding="host"
        )

    loader = make()
    states, unbroken = [loader.get_state()], []
    for batch in loader:
        unbroken.append(batch)
        states.append(json.loads(json.dumps(loader.get_state())))
    for step, state in enumerate(states):
        once, twice = make(), make()
        once.set_state(state)
        twice.set_state(once.get_state())
        assert len(twice) == len(unbroken) - step
        assert_same(list(twice), unbroken[step:])
    assert_same(list(twice), list(loader))


def test_a_restore_reads_nothing_earlier():
    asked = []

    class Virtual(jd.Dataset):
        def __len__(self):
            return 10**12

        def get_batch(self, indices):
            asked.extend(indices.tolist())
            return indices

    saved, loader = (jd.Loader(Virtual(), 8, sharding="host") for _ in range(2))
    saved.seek(10**9)
    loader.set_state(saved.get_state())
    assert next(iter(loader))[0] == min(asked) == 8 * 10**9


@pytest.mark.parametrize("shuffle", [True, jd.ShardShuffle()])
def test_another_batch_size_goes_on_from_the_same_example(shuffle):
    seen, state = [], None
    for batch_size, steps in [(8, 3), (6, 4), (13, None)]:
        loader = numbers(100, batch_size, shuffle=shuffle)
        if state is not None:
            loader.set_state(state)
            assert loader.step == state["step"]
        seen.append(np.concatenate(list(itertools.islice(loader, steps))))
        state = loader.get_state()
    assert sorted(np.concatenate(seen)) == list(range(100))
    with pytest.raises(ValueError, match="another batch size"):
        loader.batch_at(2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, "seed 0, but this loader has seed 1"),
        ({"size": 11}, "other data.*10 then, 11 now"),
        ({"shuffle": False}, "shuffle kind"),
        ({"shuffle": jd.ShardShuffle(32, 4)}, "shuffle parallelism 2"),
        ({"remainder": "drop"}, "remainder 'pad'"),
        ({"batch_size": 2}, "batch_size 4.*wrap"),
    ],
)
def test_a_state_of_other_settings_is_refused_by_name(change, message):
    settings = {"shuffle": jd.ShardShuffle(32, 2), "remainder": "pad"}
    with pytest.raises(ValueError, match=message):
        numbers(**settings | change).set_state(numbers(**settings).get_state())


def test_other_rows_of_the_same_length_are_other_data():
    first, second = jd.from_arrays(np.arange(16)).split([0.5, 0.5])
    with pytest.raises(ValueError, match="other data"):
        jd.Loader(first, 8).set_state(jd.Loader(second, 8).get_state())


def test_a_damaged_state_is_refused():
    loader = numbers()
    state = loader.get_state()
    damaged = [{}, *({k: v for k, v in state.items() if k != name} for name in state)]
    damaged += [state | {name: "x"} for name in state if name != "format"] + [state | {"step": 1}]
    for each in damaged:
        with pytest.raises(ValueError, match="damaged"):
            loader.set_state(each)
    with pytest.raises(ValueError, match="format 3"):
        loader.set_state(state | {"format": 3})
    with pytest.raises(TypeError, match="dict"):
        loader.set_state(json.dumps(state))


def test_a_state_follows_its_files_but_not_a_change_to_them(tmp_path):
    def loader(folder):
        return jd.RecordInput(tmp_path / folder / "*", batch_size=4)

    (tmp_path / "here").mkdir()
    records = jd.from_arrays([b"%03d" % i for i in range(40)])
    jd.write_tfrecord(records, tmp_path / "here" / "data", shards=2)
    first = loader("here")
    first.seek(7)
    expected = first.batch_at(7)
    (tmp_path / "here").rename(tmp_path / "there")
    moved = loader("there")
    moved.set_state(first.get_state())
    assert_same(next(iter(moved)), expected)
    jd.write_tfrecord(
        records.map(lambda record: record + b"!"), tmp_path / "there" / "data", shards=2
    )
    with pytest.raises(ValueError, match="other data"):
        loader("there").set_state(first.get_state())


def test_orbax_keeps_the_state_beside_the_model(tmp_path):
    import orbax.checkpoint as ocp

    loader = numbers(shuffle=True, seed=2**63 + 1)
    next(iter(loader))
    with ocp.CheckpointManager(tmp_path) as manager:
        saving = {"model": ocp.args.StandardSave({"w": np.ones(2)})}
        manager.save(
            1, args=ocp.args.Composite(**saving, data=ocp.args.JsonSave(loader.get_state()))
        )
    resumed = numbers(shuffle=True, seed=2**63 + 1)
    with ocp.CheckpointManager(tmp_path) as manager:
        resumed.set_state(
            manager.restore(1, args=ocp.args.Composite(data=ocp.args.JsonRestore())).data
        )
    assert rows(resumed) == rows(loader)


class Shards(jd.Dataset):
    blocks = jd.Blocks.of_files([300_000, 0, 700_000], [2**30, 0, 2**31])

    def __len__(self):
        return 1_000_000

    def get_batch(self, indices):
        return indices


def stored_loaders():
    def noisy(batch, key):
        return jax.random.bits(key, batch.shape, "uint16")

    drawn = jd.from_arrays(np.arange(100)).random_map(
        lambda x, rng: rng.bit_generator.random_raw() % 1000
    )
    return {
        "small": jd.Loader(np.arange(100), 8, shuffle=True, seed=3, epochs=None),
        "large": jd.Loader(np.arange(200_000), 8, shuffle=True, epochs=None),
        "shards": jd.Loader(Shards(), 8, shuffle=True, epochs=None),
        "random_map": jd.Loader(drawn, 8, epochs=None),
        "transform": jd.Loader(np.arange(100), 8, epochs=None, transform=noisy),
    }


def test_states_of_format_1_give_the_batches_that_they_always_did():
    stored = json.loads(
        (Path(__file__).parents[1] / "fixtures" / "state-format-1.json").read_text()
    )
    for name, loader in stored_loaders().items():
        loader.set_state(stored[name]["state"])
        assert next(iter(loader)).tolist() == stored[name]["next_batch"]


def test_another_batch_size_knows_whether_the_loop_had_finished():
    def resumed(loader, batch_size):
        for _ in range(2):
            state, loader = loader.get_state(), numbers(1000, batch_size, shuffle=True)
            loader.set_state(state)
        return loader

    list(finished := numbers(1000, 64, shuffle=True))
    assert len(resumed(finished, 8)) == len(resumed(resumed(finished, 8), 4)) == 0
    (begun := numbers(1000, 8, shuffle=True)).seek(128)
    assert len(resumed(begun, 64)) == 16
