"""On a real Ray cluster of three nodes, on the loopback address."""

import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
from contract import assert_same
from crews import loopback_ray
from launching import TESTS

import jaxdata as jd

pytestmark = pytest.mark.xdist_group("ray")


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ray")
    with tempfile.TemporaryDirectory() as short:  # Ray's sockets need a short path.
        variables = loopback_ray(folder) | {
            "PYTHONPATH": f"{TESTS}:{TESTS.parent}",
            "RAY_TMPDIR": short,
        }
        variables |= {"AWS_EC2_METADATA_DISABLED": "true"}
        command = [sys.executable, Path(__file__).with_name("on_ray.py"), folder]
        subprocess.run(command, env=os.environ | variables, check=True, timeout=400)
    return pickle.loads((folder / "results").read_bytes())


def test_a_lost_worker_and_a_lost_node_change_no_batch(results):
    found = results["deaths"]
    assert_same(found["batches"], found["threads"])
    assert len(found["pids"]) >= 5
    assert len(found["nodes"]) > 1


def test_workers_see_no_accelerator_and_count_in_the_stats(results):
    assert results["deaths"]["hidden"]
    assert min(results["deaths"]["stats"]) > 0


def test_a_state_resumes_on_other_workers_and_hosts(results):
    rest = results["deaths"]["threads"][60:]
    assert_same(results["deaths"]["resumed"], rest)
    assert np.hstack(results["two_hosts"]).tolist() == [batch["id"].tolist() for batch in rest[:9]]


def test_an_error_comes_at_its_own_step_with_its_record(results):
    step, [note] = results["an_error"]
    assert step == 17
    assert "x-1, record 700" in note


def test_a_request_that_no_node_meets_is_logged(results):
    assert "needs a node with {'resources': {'none': 1}}" in results["too_much_asked"]


def test_the_commands_index_and_tokenize_a_bucket(results):
    statuses, has_manifest, rows, expected = results["text_to_tokens_in_a_bucket"]
    assert (statuses, has_manifest) == ((0, 0), True)
    assert_same(rows, expected)


def test_inside_ray_trains_jax_trainer(results):
    found, expected = results["in_a_trainer"]
    assert found == expected


@pytest.mark.parametrize(
    ("count", "options", "message"),
    [(0, {}, "at least 1"), (1, {"max_restarts": 3}, "leave out"), (1, {"cores": 2}, "cores")],
)
def test_refusals(count, options, message):
    with pytest.raises(ValueError, match=message):
        jd.Ray(count, **options)
