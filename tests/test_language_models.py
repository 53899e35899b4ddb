import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxdata as jd

SCRIPT = Path(__file__).parents[1] / "scripts" / "finetune_lm.py"
COLLECTIVE = re.compile("all-to-all|all-gather|all-reduce|collective-permute")


def test_the_example_learns_and_replays_a_step():
    run = subprocess.run([sys.executable, SCRIPT, "--steps=20"], stdout=-1, text=True, check=True)
    first, *_, last = map(float, re.findall(r"step \d+: loss (\S+)", run.stdout))
    assert last < first / 2
    [(then, now)] = re.findall(r"step 10 had loss (\S+), and has (\S+)", run.stdout)
    assert float(then) == pytest.approx(float(now), rel=1e-5)


@pytest.mark.parametrize(
    ("split", "communicates"),
    [
        (lambda x: x.reshape(64 // 4, 4, -1).swapaxes(0, 1), False),
        (lambda x: x.reshape(4, 64 // 4, -1), True),
    ],
)
def test_only_strided_microbatches_stay_on_their_devices(split, communicates):
    batch = jd.Loader(jd.from_arrays(np.zeros((64, 16), np.int32)), 64).batch_at(0)
    by_row = jax.sharding.NamedSharding(batch.sharding.mesh, jax.P(None, *batch.sharding.spec))
    program = jax.jit(split, out_shardings=by_row).lower(batch).compile().as_text()
    assert bool(COLLECTIVE.search(program)) == communicates
