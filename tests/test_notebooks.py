import json
import subprocess
import sys
from pathlib import Path

import jax
import nbformat
import pytest
from nbclient import NotebookClient

FOLDER = Path(__file__).parents[1] / "notebooks"
PICTURES = {"quick_start": 4, "table_and_resume": 2, "text_and_shuffle": 3}

BUILD_FONT_CACHE = "import matplotlib.font_manager"
# A loader's threads end by themselves, a moment after their last work. The kernel's zmq
# starts one of its own for the first large picture.
COUNT_THREADS = """
import threading
for thread in threading.enumerate():
    if thread.name.startswith("jaxdata"):
        thread.join(30)
print(*(t.name for t in threading.enumerate() if "zmq" not in type(t).__module__), sep="\\n")
"""


def read(name):
    return nbformat.read(FOLDER / f"{name}.ipynb", as_version=4)


def code_of(name):
    return [cell.source for cell in read(name).cells if cell.cell_type == "code"]


def execute(sources, folder):
    """Returns each cell's outputs."""
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(s) for s in sources])
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": folder}}).execute()
    return [cell.outputs for cell in notebook.cells]


def shown(outputs, media_type):
    return [out.data[media_type] for out in outputs if media_type in out.get("data", {})]


def printed(outputs, stream="stdout"):
    return "".join(out.text for out in outputs if out.get("name") == stream)


@pytest.fixture(autouse=True)
def private_kernel(monkeypatch, tmp_path):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    monkeypatch.setenv("JUPYTER_DATA_DIR", str(tmp_path / "jupyter"))
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    monkeypatch.delenv("MPLBACKEND", raising=False)


def test_notebooks_are_stored_without_outputs():
    assert {path.stem for path in FOLDER.glob("*.ipynb")} == set(PICTURES)
    for name in PICTURES:
        nbformat.validate(read(name))
        assert not any(
            cell.get("outputs") or cell.get("execution_count") for cell in read(name).cells
        )


@pytest.mark.parametrize("name", PICTURES)
def test_every_cell_runs_twice_and_leaks_no_thread(name, tmp_path):
    if name == "quick_start" and jax.__version_info__ >= (0, 12):
        # Flax 0.12.12 imports a private name that JAX 0.12.2 does not have.
        pytest.importorskip("flax.nnx", exc_type=ImportError)
    twice = [source for source in code_of(name) for _ in range(2)]
    cells = [BUILD_FONT_CACHE, COUNT_THREADS, *twice, COUNT_THREADS]
    _, threads_before, *outputs, threads_after = execute(cells, tmp_path)
    first, second = ([out for cell in outputs[n::2] for out in cell] for n in (0, 1))
    assert len(shown(first, "image/png")) == PICTURES[name]
    assert shown(first, "image/png") == shown(second, "image/png")
    assert printed(first + second, "stderr") == ""
    assert set(printed(threads_after).splitlines()) <= set(printed(threads_before).splitlines())
    if name == "quick_start":
        assert float(printed(first).split()[-1].rstrip("%")) > 90


@pytest.mark.parametrize(
    ("source", "wanted"),
    [
        ("/content/my clone", "/content/my clone[plots,tokenize]"),
        ("jaxdata", "{}/jaxdata[plots,tokenize]"),  # pip would look a bare name up on PyPI
        ("git+file:///clone", "jaxdata[plots,tokenize] @ git+file:///clone"),
        ("", None),
    ],
)
def test_the_install_cell_where_jaxdata_is_missing(source, wanted, tmp_path):
    (tmp_path / "jaxdata").mkdir()  # a clone in the working folder is no installation
    cell = code_of("text_and_shuffle")[0].replace('SOURCE = ""', f"SOURCE = {source!r}")
    pip = "import json, subprocess; subprocess.run = lambda words, check: print(json.dumps(words))"
    command = [sys.executable, "-S", "-E", "-c", f"{pip}\n{cell}"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    if wanted:
        assert json.loads(result.stdout)[1:] == [
            "-m",
            "pip",
            "install",
            "-q",
            wanted.format(tmp_path),
        ]
    else:
        assert "Fill in SOURCE" in result.stderr


def test_a_notebook_gets_tables_and_bars_without_warnings(tmp_path):
    start = "import time, numpy as np, jaxdata as jd; from jaxdata import progress"
    table = "jd.show({'<b>': ['<script>'], 'cost': ['$1 or $2']})"
    short = (
        "with progress.progress_bar('Working', 2, 'rows') as bar: time.sleep(0.11); bar.update()"
    )
    long = f"progress._DELAY_SECONDS = 0.01\n{short}"
    patient = f"progress._DELAY_SECONDS = 600\n{short}"
    _, table, patient, long = outputs = execute([start, table, patient, long], tmp_path)
    [html] = shown(table, "text/html")
    assert "&lt;script&gt;" in html and "&lt;b&gt;" in html and "<code>$1 or $2</code>" in html
    assert not patient and "Working:  50%" in printed(long)
    assert not any(printed(cell, "stderr") for cell in outputs)
