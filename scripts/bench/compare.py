"""Times jaxdata in this checkout against another checkout, in short runs that take turns.

Each side runs its own benchmarks in a process of its own. No peer is timed.
"""

import argparse
import gc
import importlib
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path


def serve(root: Path, case: str) -> None:
    """Answers each line of input: a contender's name with its rate, and "next" with an item."""
    replies, sys.stdout = sys.stdout, sys.stderr
    sys.path[:1] = [str(root), str(root / "scripts" / "bench")]
    harness = importlib.import_module("harness")
    for module in sorted((root / "scripts" / "bench").glob("bench_*.py")):
        importlib.import_module(module.stem)
    harness.jax.config.update("jax_num_cpu_devices", harness.CASES[case].devices)
    items, item = iter(harness.CASES[case].run()), None
    for line in sys.stdin:
        if (order := json.loads(line)) != "next":
            reply = harness.batches_per_second(item.ours[order[0]], order[1]) * item.batch_size
            gc.collect()
        elif isinstance(item := next(items, None), harness.Race):
            reply = {"title": item.title, "contenders": list(item.ours)}
        else:
            reply = item and {"title": f"{item.name} ({item.unit})", "value": item.value}
        print(json.dumps(reply), file=replies, flush=True)


def ask(side: subprocess.Popen, order: object) -> object:
    print(json.dumps(order), file=side.stdin, flush=True)
    return json.loads(side.stdout.readline())


def compare(roots: list[Path], case: str, seconds: float, rounds: int) -> None:
    sides = [
        subprocess.Popen(
            [sys.executable, __file__, root, case, "--serve"],
            env=os.environ | {"PYTHONPATH": str(root), "JAXDATA_READ_CACHE_MIB": "1280"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        for root in roots
    ]
    with sides[0], sides[1]:
        while all(items := [ask(side, "next") for side in sides]):
            if "value" in items[0]:
                there, here = (item["value"] for item in items)
                print(f"{case}: {items[1]['title']}: {there:,.3f} there, {here:,.3f} here")
            for name in items[0].get("contenders", ()):
                pairs = [[ask(side, [name, seconds]) for side in sides] for _ in range(rounds)]
                ratios = sorted(here / there for there, here in pairs)
                spread = f"({ratios[0]:.2f} to {ratios[-1]:.2f})"
                label = f"{case}: {items[1]['title']} {name}"
                print(f"{label:<80}{statistics.median(ratios):6.2f}x  {spread}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="compare", description=__doc__)
    parser.add_argument("other", type=Path, help="the other checkout")
    parser.add_argument("cases", nargs="+", help="whole names, as `bench --list` gives them")
    parser.add_argument("--seconds", type=float, default=0.3, help="the length of one timed run")
    parser.add_argument("--rounds", type=int, default=5, help="timed runs for each side")
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    for name in args.cases:
        if args.serve:
            serve(args.other, name)
        else:
            compare(
                [args.other.resolve(), Path(__file__).parents[2]], name, args.seconds, args.rounds
            )
