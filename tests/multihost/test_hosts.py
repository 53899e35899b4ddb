import json
import pickle
from pathlib import Path

import jax
import numpy as np
import pytest
from contract import assert_same
from launching import run_hosts

import jaxdata as jd

pytestmark = pytest.mark.xdist_group("hosts")
COUNTS = (1, 2, 3, 4)
several = pytest.mark.parametrize("count", COUNTS[1:])
every = pytest.mark.parametrize("count", COUNTS)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Runs the scenarios on each number of hosts."""
    folder = tmp_path_factory.mktemp("hosts")
    rows = jd.from_arrays(
        {"id": np.arange(1001), "x": np.random.default_rng(0).random((1001, 12), "f4")}
    )
    jd.write_tfrecord(rows[:1], folder / "records" / "1")
    jd.write_tfrecord(rows[1:], folder / "records" / "2")
    (folder / "records" / "0").touch()
    for count in COUNTS:
        run_hosts(Path(__file__).with_name("scenarios.py"), count, folder)
    return folder


@pytest.fixture(scope="module")
def results(folder):
    loaded = {
        count: [pickle.loads((folder / f"results-{count}-{i}").read_bytes()) for i in range(count)]
        for count in COUNTS
    }
    return lambda count, scenario: [host[scenario] for host in loaded[count]]


def assembled(by_host):
    """The global arrays. Every element must be held, and replicas must agree."""

    def join(*held):
        shards = [shard for host in held for shard in host.shards]
        whole, covered = np.zeros(held[0].shape, held[0].dtype), np.zeros(held[0].shape, bool)
        for place, values in shards:
            whole[place], covered[place] = values, True
        assert covered.all()
        assert all(np.array_equal(whole[place], values) for place, values in shards)
        return whole

    return jax.tree.map(join, *by_host)


@several
@pytest.mark.parametrize(
    "scenario", ["meshes", "sources", "resident_and_scan", "unbroken", "prefetched"]
)
def test_global_batches_equal_those_of_one_process(results, scenario, count):
    assert_same(assembled(results(count, scenario)), assembled(results(1, scenario)))


def test_the_mesh_changes_no_batch(results):
    by_mesh = assembled(results(4, "meshes"))
    for name, batches in by_mesh.items():
        assert_same(batches, by_mesh[f"data parallel, {name.split(', ')[1]}"])


@every
def test_a_state_of_any_step_resumes_on_another_host_count(results, folder, count):
    unbroken = assembled(results(1, "unbroken"))
    for name, rests in assembled(results(count, "resumed")).items():
        assert len(rests) == len(unbroken[name]) + 1
        for step, rest in enumerate(rests):
            assert_same(rest, unbroken[name][step:])
    states = [json.loads(path.read_text()) for path in folder.glob("states-*")]
    assert states == [states[0]] * sum(COUNTS)


@every
def test_every_shape_of_batch_is_the_same_and_resumes_on_another_host_count(results, count):
    alone = assembled(results(1, "shapes"))
    for name, found in assembled(results(count, "shapes")).items():
        assert len(found["unbroken"]) > 1, name
        assert_same(found, dict.fromkeys(found, alone[name]["unbroken"]))


@several
def test_batches_with_any_axes_need_groups_across_hosts(results, count):
    for collating, prefetching in results(count, "whole_batches"):
        assert "groups=12" in collating
        assert "Stack one such batch for each" in prefetching


@every
def test_a_host_asks_for_its_own_rows_only(results, count):
    for host in results(count, "asked"):
        for seen, held in host.values():
            # A host with no device reads one example, to learn the shapes of its empty arrays.
            assert seen == (held or [0])
    assert len(results(count, "asked")[0]["data parallel"][0]) == 96 // count


@every
def test_evaluation_counts_each_example_once(results, count):
    for host in results(count, "evaluation"):
        for (size, _, _), (steps, written) in host.items():
            assert steps == -(-size // 24)
            assert written["x"].ravel().tolist() == list(range(size * 12))
            assert written["name"].tolist() == [f"row {i}" for i in range(size)]


@several
def test_hosts_that_disagree_all_get_one_error(results, count):
    first, *others = results(count, "disagreements")
    assert others == [first] * (count - 1)
    for name, message in first.items():
        assert f"disagree on the {name}" in message
        assert f"against [{count - 1}]" in message
    first, *others = results(count, "ran_dry")
    assert others == [first] * (count - 1)
    assert all(message.startswith(due) for due, message in first.items())


@several
def test_prefetch_seldom_speaks_and_waits_only_at_first(results, count):
    for steps, spoke, last_blocked in results(count, "talk"):
        assert steps == 100
        assert last_blocked < 5
        assert spoke < 50


@several
def test_all_devices_carry_a_message(results, count):
    said = {host: list(range(host, host + 7)) for host in range(count)}
    assert results(count, "messages") == [(said, True)] * count


@pytest.mark.parametrize(("count", "better"), [(1, None), (2, None), (3, 6), (4, 4)])
def test_lanes_that_hosts_share_give_a_warning(results, count, better):
    for messages in results(count, "lanes"):
        assert [f"ShardShuffle(parallelism={better})" in m for m in messages] == [True] * bool(
            better
        )


@every
def test_orbax_restores_every_host(results, count):
    assert results(count, "orbax") == [(3, 4)] * count


@every
def test_hosts_share_the_work_on_a_cache(results, count):
    calls, rows = zip(*results(count, "shared_cache"), strict=True)
    assert rows == (list(range(1001)),) * count
    assert sum(calls) < 1001 + 150 * count
    assert max(calls) < 700 or count == 1
