"""Damage to what a job stores: a loader's state, and an `ArrayWriter`'s folder."""

import json
import os
import shutil
import zlib
from pathlib import Path

import numpy as np
import pytest
from contract import assert_same
from mutations import JUNK, fuzz, mutated, mutated_tree, rewrite

import jaxdata as jd
from jaxdata.hashing import digest

FIXTURES = Path(__file__).parents[1] / "fixtures"
NUMBERS = jd.from_arrays(np.arange(100))
LOADERS = {
    "global": lambda: jd.Loader(NUMBERS, 8, shuffle=True, sharding="host"),
    "shards": lambda: jd.Loader(NUMBERS, 8, shuffle=jd.ShardShuffle(), sharding="host"),
    "pad": lambda: jd.Loader(NUMBERS, 8, remainder="pad", sharding="host"),
    "mix": lambda: jd.Loader(jd.mix([NUMBERS] * 2, [1, 2]), 8, shuffle=True, sharding="host"),
}
OUTPUTS = {"n": np.arange(4.0), "more": [np.array([b"a", "b", [1], np.arange(2)], object), None]}
STEP = "step-000000000.0-of-1"


def resealed(state):
    content = {name: value for name, value in state.items() if name != "checksum"}
    return content | {"checksum": digest(content)}


@pytest.mark.parametrize(
    "change",
    [
        {"step": "5"},
        {"batch_size": 0},
        {"first_step": 6},
        {"data": None},
        {"step": 1 << 70},
        {"shuffle": {"kind": "shard", "shift_ratio": 0.0}},
        {"shuffle": {"kind": "shard", "parallelism": 0, "buffer_size": 9, "shift_ratio": 0.0}},
    ],
)
def test_a_state_that_makes_no_sense_leaves_the_loader_as_it_was(change):
    loader = LOADERS["shards"]()
    loader.seek(5)
    state = loader.get_state()
    with pytest.raises(ValueError, match="The state is damaged"):
        loader.set_state(resealed(state | change))
    assert loader.get_state() == state


def test_fuzz_loader_state():
    loaders = [make() for make in LOADERS.values()]
    for loader in loaders:
        loader.seek(5)
    states = [loader.get_state() for loader in loaders]

    def attempt(rng):
        loader, state = rng.choice(list(zip(loaders, states, strict=True)))
        name, is_resealed = rng.choice([*state, "shuffle", "data"]), rng.random() < 0.6
        damaged = state | {name: mutated_tree(state[name], rng)}
        if rng.random() < 0.05:
            del damaged[name]
        loader.set_state(resealed(damaged) if is_resealed else damaged)
        assert is_resealed
        assert loader.get_state()["step"] == damaged["step"]
        assert len(loader.indices_at(loader.step)) <= 8
        loader.set_state(state)

    assert fuzz(attempt, 100_000, "^The state ")


@pytest.fixture
def step(tmp_path):
    jd.ArrayWriter(tmp_path).write(OUTPUTS)
    return tmp_path / STEP


def test_format_2_opens(tmp_path):
    shutil.copytree(FIXTURES / "writer-format-2", tmp_path / "out")
    assert_same(jd.ArrayWriter(tmp_path / "out").result(), OUTPUTS)


def test_keys_that_are_tuples_come_back(tmp_path):
    outputs = {("a", (1, 2)): np.arange(3)}
    jd.ArrayWriter(tmp_path).write(outputs)
    assert_same(jd.ArrayWriter(tmp_path).result(), outputs)


def test_a_changed_value_is_noticed(step):
    rewrite(step, step.read_bytes().replace(np.float64(3).tobytes(), np.float64(4).tobytes()))
    with pytest.raises(jd.DataError, match=r"step 0 cannot be read.*checksum"):
        jd.ArrayWriter(step.parent).result()


def test_a_restart_names_a_damaged_step(step):
    rewrite(step, b"")
    with pytest.raises(jd.DataError, match=f"{STEP}: .*Delete"):
        jd.ArrayWriter(step.parent).write(OUTPUTS, step=1)
    step.unlink()
    jd.ArrayWriter(step.parent).write(OUTPUTS)
    assert_same(jd.ArrayWriter(step.parent).result(), OUTPUTS)


def with_header(record, change):
    end = 8 + int.from_bytes(record[:8], "little")
    text = json.dumps(change(json.loads(record[8:end]))).encode()
    return len(text).to_bytes(8, "little") + text + record[end:]


@pytest.mark.parametrize(
    ("old", "new"), [('"height": 8', '"height": 1099511627776'), ("[4, 0]", "[0, 0]")]
)
def test_format_1_with_pieces_that_do_not_fill_a_column(tmp_path, old, new):
    record = (FIXTURES / "writer-format-1" / STEP).read_bytes()
    record = with_header(record, lambda header: json.loads(json.dumps(header).replace(old, new)))
    rewrite(tmp_path / STEP, record)
    with pytest.raises(jd.DataError, match="do not fill"):
        jd.ArrayWriter(tmp_path).result()


@pytest.mark.parametrize("checksum", ["kept", "repaired"])
def test_fuzz_array_writer(step, monkeypatch, checksum):
    monkeypatch.setattr(os, "fsync", int)
    record = step.read_bytes()
    junk = [*JUNK, "array", "bool", "int8", "V0", "U1", "(2,)f4", {"npy": ""}, {"list": ["array"]}]

    def attempt(rng):
        if checksum == "kept":
            damaged = mutated(record, rng)
        else:
            damaged = with_header(record[:-4], lambda header: mutated_tree(header, rng, junk))
            damaged = mutated(record[:-4], rng) if rng.random() < 0.3 else damaged
            damaged += zlib.crc32(damaged).to_bytes(4, "little")
        rewrite(step, damaged)
        jd.ArrayWriter(step.parent).result()
        assert checksum == "repaired"
        # Such a record may have another mask, tree or type, but no number comes from nowhere.
        numbers = np.fromfile(step.parent / "result-1.bin", "V8").tolist()
        assert all(number in damaged for number in numbers)

    assert fuzz(attempt, 25_000)


def test_a_state_with_a_buffer_that_holds_everything_is_sound():
    loader = jd.Loader(np.arange(64), 8, shuffle=jd.ShardShuffle(1 << 63))
    loader.seek(3)
    loader.set_state(loader.get_state())
    assert next(iter(loader)).tolist() == loader.indices_at(3).tolist()
