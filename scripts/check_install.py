"""Builds the package, installs it in empty environments, and runs the main job in each.

The tutorial runs in each, and with --extras also with each extra alone and with all.
It also checks that no extra, and no notebook's first cell, replaces one of Colab's packages.
"""

import json
import re
import subprocess
import sys
import tempfile
import tomllib
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
COLAB_VERSIONS = ROOT / "scripts" / "colab-versions.txt"
TUTORIAL = "".join(
    re.findall(r"^```python\n(.*?)^```", (ROOT / "docs/tutorial.md").read_text(), re.M | re.S)
)
EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
JOB = """
import importlib.resources, sys
import jax, numpy as np
import jaxdata as jd

assert jd.__file__.startswith(sys.prefix), jd.__file__
assert (importlib.resources.files(jd) / "py.typed").is_file()
jax.config.update("jax_num_cpu_devices", 8)
jd.write_tfrecord(jd.from_arrays({"n": np.arange(64)}), "data", shards=2)
loader = jd.RecordInput("data@2", features="infer", epochs=1)
assert sorted(np.concatenate([batch["n"] for batch in loader])) == list(range(64))
try:
    jd.parquet("data@2")
except ImportError as error:
    assert "pip install" in str(error)
else:
    raise AssertionError("pyarrow is not part of the plain install")
"""


def check(requirement, folder):
    venv.create(folder, symlinks=True, with_pip=True)
    python = folder / "bin" / "python"
    for command in (
        [python, "-m", "pip", "install", "--quiet", "--no-compile", requirement],
        [python, "-c", JOB],
        [folder / "bin" / "jaxdata", "verify", "data@2"],
        [python, "-c", TUTORIAL],
    ):
        subprocess.run(command, cwd=folder, check=True)
    print(f"{requirement} works")


def check_extras(requirement, folder):
    """jaxdata itself stays in place, so its kernels are compiled once."""
    venv.create(folder, symlinks=True)
    python = folder / "bin" / "python"
    uv = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--exact", "--python", python]
    for extra in EXTRAS:
        subprocess.run([*uv, f"jaxdata[{extra}] @ {requirement}"], check=True)
        with tempfile.TemporaryDirectory() as empty:
            subprocess.run([python, "-c", TUTORIAL], cwd=empty, check=True, stdout=subprocess.PIPE)
    print(f"The tutorial runs with each extra of {requirement}")


def check_colab(wheel, folder):
    venv.create(folder, symlinks=True, with_pip=True)
    python = folder / "bin" / "python"
    uv = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--python", python]
    subprocess.run([*uv, "--requirements", COLAB_VERSIONS], check=True)
    # What these depend on is at its newest here and not on Colab, so an extra may replace that.
    pinned = set(map(canonical, re.findall(r"^(\S+)==", COLAB_VERSIONS.read_text(), re.M)))
    for extra in ["", *(f"[{name}]" for name in EXTRAS)]:
        pip = [python, "-m", "pip", "install", "--quiet", "--dry-run", "--report", "-"]
        report = json.loads(subprocess.check_output([*pip, f"{wheel}{extra}"]))
        added = {canonical(package["metadata"]["name"]) for package in report["install"]}
        if replaced := added & pinned:
            sys.exit(f"On Colab, jaxdata{extra} would replace {sorted(replaced)}.")
    before = installed(python)
    for notebook in sorted((ROOT / "notebooks").glob("*.ipynb")):
        cells = json.loads(notebook.read_text())["cells"]
        first = next("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
        first = first.replace('SOURCE = ""', f"SOURCE = {str(wheel)!r}")
        subprocess.run([python, "-c", first], cwd=folder, check=True)
        if replaced := before.items() - installed(python).items():
            sys.exit(f"On Colab, {notebook.name} replaces {sorted(replaced)}.")
    print("No extra and no notebook replaces a package of Colab's")


def installed(python):
    pip = [python, "-m", "pip", "list", "--format=json", "--disable-pip-version-check"]
    packages = json.loads(subprocess.check_output(pip))
    return {canonical(package["name"]): package["version"] for package in packages}


def canonical(name):
    return name.lower().replace("_", "-")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        # This builds the sdist, and the wheel from the sdist.
        build = [sys.executable, "-m", "build", "--outdir", temporary, ROOT]
        subprocess.run(build, check=True, stdout=subprocess.DEVNULL)
        [wheel] = Path(temporary).glob("*.whl")
        check(wheel, Path(temporary, "from-wheel"))
        check_colab(wheel, Path(temporary, "colab"))
        check(git := f"git+{ROOT.as_uri()}", Path(temporary, "from-git"))
        for number, requirement in enumerate([wheel.as_uri(), git] * ("--extras" in sys.argv)):
            check_extras(requirement, Path(temporary, f"extras-{number}"))
