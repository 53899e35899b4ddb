import random
import re
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).parents[1] / "scripts"
FASHION = Path("/usr/share/datasets/fashion-mnist")


def run(script, *arguments):
    return subprocess.check_output([sys.executable, SCRIPTS / script, *arguments], text=True)


def scores(output):
    return [(int(right), int(seen)) for right, seen in re.findall(r"\((\d+) of (\d+)\)", output)]


def test_digits_are_learnt_from_arrays_and_from_records():
    output = run("train.py")
    assert "8 x cpu" in output
    assert [(right > 340, seen) for right, seen in scores(output)] == [(True, 359)] * 2


@pytest.mark.skipif(not FASHION.is_dir(), reason="needs Debian's dataset-fashion-mnist")
def test_fashion_mnist_reaches_85_percent_of_exactly_10000():
    output = run("train.py", "--dataset=fashion_mnist", f"--folder={FASHION}", "--epochs=2")
    assert [(right >= 8500, seen) for right, seen in scores(output)] == [(True, 10_000)] * 2


def test_killed_jobs_end_as_an_unbroken_one_does():
    unbroken = run("train_multihost.py", "--processes", "2")
    # The save at step 20 waits for the one at step 10, so there is a checkpoint to resume from.
    kills = [f"step {random.randrange(21, 42)}:", f"predicted batch {random.randrange(2, 10)}"]
    broken = run("train_multihost.py", "--processes", "2", "2", "2", "--kill-at", *kills)
    assert (broken.count("SIGKILL"), broken.count("resumed at step")) == (2, 2), kills
    assert broken.splitlines()[-2:] == unbroken.splitlines()[-2:], kills
    assert "1003 predictions for 1003 examples" in broken
