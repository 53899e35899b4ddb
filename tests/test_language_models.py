import json
import re
import subprocess
import sys
from pathlib import Path

import fsspec
import jax
import numpy as np
import pytest
from texts import write_texts

import jaxdata as jd

SCRIPT = Path(__file__).parents[1] / "scripts" / "train_lm.py"
COLLECTIVE = re.compile("all-to-all|all-gather|all-reduce|collective-permute")


def losses(*options):
    printed = subprocess.check_output([sys.executable, SCRIPT, *options], text=True)
    return {int(step): float(loss) for step, loss in re.findall(r"step (\d+): loss (\S+)", printed)}


def test_the_example_learns_from_a_bucket_and_resumes(tmp_path, s3_options):
    (bucket := fsspec.filesystem("s3", **s3_options)).mkdir("text")
    bucket.pipe({f"text/{path.name}": path.read_bytes() for path in write_texts(tmp_path, 3)})
    options = ["--corpus", "a", "s3://text/[01].*", "3", "--corpus", "b", "s3://text/2.*", "1"]
    options += ["--cache=s3://text/tokens", "--storage-options", json.dumps(s3_options)]
    options += [f"--folder={tmp_path}", "--steps=25"]
    first, second = losses(*options), losses(*options)
    assert first[25] < first[1] * 0.8
    assert second == {step: pytest.approx(first[step], rel=1e-5) for step in range(21, 26)}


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
