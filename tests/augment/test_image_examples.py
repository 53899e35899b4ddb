import re
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).parents[2] / "scripts"


@pytest.mark.parametrize(
    ("command", "least"),
    [
        ("train_cifar10.py --epochs 5 --batch-size 32 --width 8", 0.35),
        ("train_imagenet.py --epochs 2 --batch-size 32 --width 4 --size 32 --classes 2", 0.8),
    ],
)
def test_the_example_learns(command, least, tmp_path):
    script, *options = command.split()
    arguments = [sys.executable, SCRIPTS / script, "--demo", *options]
    output = subprocess.check_output(arguments, cwd=tmp_path, text=True)
    assert float(re.findall(r"test accuracy ([\d.]+)", output)[-1]) > least
