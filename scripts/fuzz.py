"""Runs the fuzz tests with numba's bounds checks on, a memory cap and a time limit an input."""

import argparse
import json
import os
import resource
import sys
import tempfile
from pathlib import Path

import pytest

TESTS = Path(__file__).resolve().parents[1] / "tests"
MEMORY_BYTES = 3 << 30
SECONDS_AN_INPUT = 5


class Tally:
    """A pytest plugin that adds up what `fuzz` in tests/mutations.py prints."""

    def __init__(self):
        self.rows = []

    def pytest_runtest_logreport(self, report):
        if report.when == "call" and report.capstdout:
            counts = json.loads(report.capstdout.splitlines()[-1])
            name = report.nodeid.partition("::test_fuzz_")[2]
            self.rows.append((name, counts["inputs"], counts["refused"], report.duration))

    def table(self):
        total = ("total", *(sum(row[column] for row in self.rows) for column in (1, 2, 3)))
        lines = ["{:<44}{:>10,}{:>10,}{:>9.1f}".format(*row) for row in (*sorted(self.rows), total)]
        return "\n".join([f"{'target':<44}{'inputs':>10}{'refused':>10}{'seconds':>9}", *lines])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", help="words in the names of the targets to run")
    parser.add_argument("--scale", type=float, default=1.0, help="the share of the inputs to try")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", default="auto", help="how many processes to use")
    arguments = parser.parse_args()

    os.environ.update(
        NUMBA_BOUNDSCHECK="1",
        JAXDATA_FUZZ_SCALE=str(arguments.scale),
        JAXDATA_FUZZ_SEED=str(arguments.seed),
        JAXDATA_FUZZ_SECONDS=str(SECONDS_AN_INPUT),
    )
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    files = [str(path) for path in TESTS.rglob("test_*.py") if "def test_fuzz_" in path.read_text()]
    chosen = ["-o", "python_functions=test_fuzz_", "-k", " or ".join(arguments.targets)]
    tally = Tally()
    with tempfile.TemporaryDirectory() as scratch:
        # With the descriptors left alone, a process that crashes or hangs can print its stack.
        options = ["-q", "--capture=sys", "--tb=short", "--basetemp", scratch]
        jobs = ["-n", arguments.jobs, "--dist=load", "--maxschedchunk=1"]
        status = pytest.main([*sorted(files), *chosen, *options, *jobs], [tally])
    print(tally.table())
    return status


if __name__ == "__main__":
    sys.exit(main())
