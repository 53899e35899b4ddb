"""Runs the example, the checks, the benchmarks or the site's build, each in its own environment.

    python3 scripts/run.py example [--help]
    python3 scripts/run.py test [pytest options]
    python3 scripts/run.py test-with-peers [pytest options]
    python3.13 scripts/run.py test-colab [pytest options]
    python3 scripts/run.py fuzz [--help]
    python3 scripts/run.py lint
    python3 scripts/run.py docs
    python3 scripts/run.py chart
    python3 scripts/run.py install
    python3 scripts/run.py bench [--help]
    python3 scripts/run.py compare [--help]

Environments are made under .venvs/ on first use, and again when their requirements change.
"""

import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
COLAB_VERSIONS = ROOT / "scripts" / "colab-versions.txt"
PYTEST = ["-m", "pytest", "--rootdir", ROOT, "-n", "2"]
# For each task: its dependency group, jaxdata's extras, and the Python commands to run.
TASKS = {
    "example": ("example", "", [[ROOT / "scripts" / "train.py"]]),
    "test": ("test", "[all]", [PYTEST]),
    "test-with-peers": ("peers", "[all]", [PYTEST]),
    "test-colab": ("colab", "[all]", [PYTEST]),
    "fuzz": ("test", "[all]", [[ROOT / "scripts" / "fuzz.py"]]),
    "lint": (
        "test",
        "[all]",
        [["-m", "ruff", "check"], ["-m", "ruff", "format", "--check"], ["-m", "mypy"]],
    ),
    "docs": ("docs", "", [["-m", "zensical", "build", "--clean", "--strict"]]),
    "chart": ("test", "[all]", [[ROOT / "scripts" / "chart.py"]]),
    "install": ("test", "[all]", [[ROOT / "scripts" / "check_install.py"]]),
    "compare": ("peers", "[all]", [[ROOT / "scripts" / "bench" / "compare.py"]]),
    "bench": ("peers", "[all]", [[ROOT / "scripts" / "bench"]]),
}


def requirements(groups, name):
    for entry in groups[name]:
        if isinstance(entry, str):
            yield entry
        else:
            yield from requirements(groups, entry["include-group"])


def environment(group, extras):
    """The Python of an environment that holds jaxdata and a dependency group."""
    import tomllib

    folder = ROOT / ".venvs" / f"{group}-{sys.version_info.major}.{sys.version_info.minor}"
    python, stamp = folder / "bin" / "python", folder / "installed"
    project = (ROOT / "pyproject.toml").read_text()
    lines = COLAB_VERSIONS.read_text().splitlines() if group == "colab" else []
    pins = [line for line in lines if not line.startswith("#")]
    wanted = hashlib.sha256(f"{ROOT}{project}{pins}".encode()).hexdigest()
    if not stamp.exists() or stamp.read_text() != wanted:
        print(f"Installing into {folder}. This takes a minute, once.", flush=True)
        venv.create(folder, clear=True, symlinks=True, with_pip=True)
        packages = [*requirements(tomllib.loads(project)["dependency-groups"], group), *pins]
        # pip backtracks for minutes over the pins among the bucket clients.
        subprocess.run([python, "-m", "pip", "install", "--quiet", "uv"], check=True)
        install = [python, "-m", "uv", "pip", "install", "--quiet", "--python", python]
        subprocess.run([*install, "--editable", f"{ROOT}{extras}", *packages], check=True)
        stamp.write_text(wanted)
    return python


def main(task=None, *options):
    if task not in TASKS:
        return __doc__
    if sys.version_info < (3, 11):  # noqa: UP036
        return "jaxdata needs Python 3.11 or newer."
    # Packages are installed without bytecode, which is quicker if it is kept once it is made.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    group, extras, commands = TASKS[task]
    python = environment(group, extras)
    # The example's paths are the user's own. The other tasks work on the project.
    folder = None if task == "example" else ROOT
    return max(subprocess.call([python, *command, *options], cwd=folder) for command in commands)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
