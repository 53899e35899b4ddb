import copy
import errno
import os
import signal
import subprocess
import sys

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from caches import NUMBERS, RARE, entries
from contract import assert_same, check_dataset

import jaxdata as jd
from jaxdata.views.dataset import SourceDataset, source_of
from jaxdata.views.substitute import with_error_policy


@pytest.fixture(params=["memory", "disk"])
def path(request, tmp_path):
    return None if request.param == "memory" else tmp_path / "a [cache], é"


def every_kind(row):
    x = int(row["x"])
    return {
        "number": x,
        "image": np.full((2, 3), x, jnp.bfloat16),
        "nested": {"flag": x % 2 == 0, "nothing": np.zeros(0, np.int8)},
        "tokens": list(range(x % 5)),
        "frames": np.ones((x % 3, 2), np.float32),
        "bytes": b"\0" * (x % 4),
        "text": "é\ud800" * (x % 3),
    }


def test_gives_the_rows_of_its_parent(path):
    mapped = NUMBERS.map(every_kind)
    rows, expected = check_dataset(mapped.cache(path)), mapped.to_numpy()
    # On its own, an empty list would be one of floats.
    expected["tokens"][:] = [row.astype(np.int64) for row in expected["tokens"]]
    assert_same(rows, expected)


def test_memory_keeps_any_object():
    words = NUMBERS.map(lambda row: {"words": ["a", "b"][: row["x"] % 2 + 1]})
    assert_same(check_dataset(words.cache()), words.to_numpy())
    pairs = jd.from_arrays(np.array([["a", "b"], ["c", "d"]]))
    assert_same(pairs.cache().to_numpy(), pairs.to_numpy())


@pytest.mark.parametrize("rare", [RARE, 290])
def test_memory_keeps_a_rare_none_among_arrays(rare):
    rows = np.fromiter((None if n == rare else np.arange(n % 3) for n in range(300)), object)
    data = jd.from_arrays({"x": rows})
    assert_same(check_dataset(data.cache()), data.to_numpy())


def test_big_endian_sequences_keep_their_values(path):
    data = jd.from_arrays(np.array([np.array([1, 2], ">u2"), np.array([3], ">u2")], object))
    for documents in (data, data.cache(path)):
        assert_same(jd.pack(documents, 3)[0]["tokens"], np.array([1, 2, 3], np.uint16))


def test_computes_each_row_once_and_changes_no_batch_or_state(path):
    calls = []
    mapped = NUMBERS.map(lambda row: calls.append(1) or row)
    cached = mapped.cache(path)
    built = len(calls)
    loader = jd.Loader(cached, 16, shuffle=True, epochs=2, sharding="host")
    last = list(loader)[-1]
    assert len(calls) == built < 400
    plain = jd.Loader(mapped, 16, shuffle=True, sharding="host")
    plain.set_state(loader.get_state())
    assert_same(plain.batch_at(loader.step - 1), last)


def test_a_map_that_works_in_place_never_changes_the_cache(path):
    def spoil(rows):
        for leaf in jax.tree.leaves(rows):
            for array in leaf if np.asarray(leaf).dtype.hasobject else [leaf]:
                if isinstance(array, np.ndarray):
                    array[...] = 1
        return rows

    cached = NUMBERS[:20].map(every_kind).cache(path)
    before = copy.deepcopy(cached.to_numpy())
    for view in (cached.map(spoil), cached.map_batch(spoil), jd.concat([cached] * 2).map(spoil)):
        view.to_numpy(), view[3], view[2:9].to_numpy()
    assert_same(cached.to_numpy(), before)


def test_a_map_that_works_in_place_never_changes_objects_in_memory():
    cached = NUMBERS.map(lambda row: {"words": ["a", "b"][: row["x"] % 2 + 1]}).cache()
    longer = cached.map(lambda row: row["words"].append("c") or len(row["words"]))
    assert [longer[0], longer.to_numpy()[0], cached[0]["words"]] == [2, 2, ["a"]]


def test_a_folder_is_used_again_and_pickles_without_its_rows(tmp_path):
    calls = []

    def widen(row):
        calls.append(1)
        return np.full(1000, row["x"])

    NUMBERS.map(widen).cache(tmp_path)
    del calls[1:]
    again = NUMBERS.map(widen).cache(tmp_path)
    assert len(calls) < 40
    assert again[RARE][0] == RARE
    assert len(cloudpickle.dumps(again)) < 20_000


JOB = """
import os, signal, sys
import numpy as np
import jaxdata as jd

def double(row):
    if row == 4321 and row not in {"a", "b", "c"}:
        print("computed", flush=True)
        if os.environ.get("die".upper()):
            os.kill(os.getpid(), signal.SIGKILL)
    return 2 * row if row >= 0 else np.random.choice(9)

print(jd.from_arrays(np.arange(5000)).map(double).cache(sys.argv[1]).to_numpy().sum())
"""


def test_a_killed_job_is_tidied_up_and_jobs_that_share_a_cache_build_it_once(tmp_path):
    def start(**environment):
        command = [sys.executable, "-c", JOB, tmp_path]
        return subprocess.Popen(command, env=os.environ | environment, stdout=-1, text=True)

    with start(DIE="1") as killed:
        assert killed.wait() == -signal.SIGKILL
    assert not entries(tmp_path)
    assert list(tmp_path.glob("*/.*.jdpartial"))
    words = [word for job in [start(), start()] for word in job.communicate()[0].split()]
    assert sorted(words) == ["24995000", "24995000", "computed"]
    assert not list(tmp_path.glob("*/.*.jdpartial"))


def test_a_full_disk_leaves_nothing(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        NUMBERS.cache(tmp_path)
    assert not [entry for entry in tmp_path.iterdir() if entry.is_dir()]


def test_stand_ins_stay_masked(path):
    def fail(row):
        if row["x"] == 7:
            raise jd.DataError("bad", record=7)
        return row

    lenient = SourceDataset(with_error_policy(source_of(NUMBERS.map(fail)), "substitute"))
    loader = jd.Loader(lenient.cache(path), 10, remainder="pad", sharding="host")
    assert np.flatnonzero(~loader.batch_at(0)["row_mask"]).tolist() == [7]


def test_a_finite_mix_is_kept_as_it_reads_directly(path):
    mixed = jd.mix([NUMBERS[:9], NUMBERS[100:]], [1, 1], length=40)
    assert_same(check_dataset(mixed.cache(path)), mixed.to_numpy())


def test_refusals(tmp_path):
    with pytest.raises(ValueError, match="cache would freeze the random step"):
        NUMBERS.random_map(lambda row, rng: row).cache()
    with pytest.raises(ValueError, match="differently when they were read twice"):
        NUMBERS.map(lambda row: os.urandom(8)).cache(tmp_path)
    with pytest.raises(TypeError, match="takes a folder"):
        NUMBERS.cache(True)
    with pytest.raises(TypeError, match="column 'words' holds"):
        NUMBERS.map(lambda row: {"words": ["a", "b"]}).cache(tmp_path)
    with pytest.raises(ValueError, match="dtype of column 'y' is int64 in some"):
        NUMBERS.map(lambda row: {"y": 1 if row["x"] < 200 else 0.5}).cache()
