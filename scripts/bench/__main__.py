"""Times jaxdata beside its peers and prints the ratios. Exits with 1 if a goal is missed."""

import argparse
import importlib
import os
import subprocess
import sys
from pathlib import Path

import harness


def main() -> int:
    parser = argparse.ArgumentParser(prog="bench", description=__doc__)
    parser.add_argument("cases", nargs="*", help="prefixes of the cases to run (default: all)")
    parser.add_argument("--list", action="store_true", help="name the cases, and run none")
    parser.add_argument("--seconds", type=float, default=1.0, help="the length of one timed run")
    parser.add_argument("--rounds", type=int, default=3, help="timed runs for each contender")
    parser.add_argument("--here", help=argparse.SUPPRESS)
    args = parser.parse_args()

    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    # The default follows the machine, and the large cases must not fit on any.
    os.environ.setdefault("JAXDATA_READ_CACHE_MIB", "1280")
    folder = Path(__file__).parent
    for module in sorted(folder.glob("bench_*.py")):
        importlib.import_module(module.stem)
    if args.here:
        return 0 if harness.run_case(args.here, args.seconds, args.rounds) else 1

    names = [name for name in harness.CASES if name.startswith(tuple(args.cases or [""]))]
    if not names:
        parser.error(f"no case starts with {args.cases}; see --list")
    if args.list:
        print(*names, sep="\n")
        return 0
    command = [sys.executable, str(folder), f"--seconds={args.seconds}", f"--rounds={args.rounds}"]
    failed = [name for name in names if subprocess.call([*command, f"--here={name}"])]
    print(f"Missed a goal or failed: {', '.join(failed)}" if failed else "Every goal was met.")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
