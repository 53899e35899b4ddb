import gc
import logging
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numba
import numpy as np
import pytest

import jaxdata
from jaxdata.runtime import jit
from jaxdata.runtime.collector import uncollected

CALLER = """
from jaxdata.callee import step
from jaxdata.runtime.jit import kernel

@kernel
def run(number):
    return step(number)

print(run(1), sum(run.stats.cache_hits.values()))
"""
CALLEE = """
from jaxdata.runtime.jit import inlined, uncounted

@uncounted
@inlined
def step(number):
    return number + {}
"""


@pytest.fixture
def package(tmp_path):
    """A package with the real decorator, a kernel and its callee."""
    package = tmp_path / "jaxdata"
    package.mkdir()
    shutil.copytree(Path(jaxdata.__file__).with_name("runtime"), package / "runtime")
    (package / "__init__.py").touch()
    (package / "caller.py").write_text(CALLER)
    (package / "callee.py").write_text(CALLEE.format(1))
    return package


def result_and_cache_hits(package, first="", **variables):
    environment = os.environ | {"NUMBA_CACHE_DIR": ""} | variables
    command = [sys.executable, "-B", "-c", first + "import jaxdata.caller"]
    return subprocess.check_output(command, cwd=package.parent, env=environment, text=True).split()


def test_the_cache_notices_a_callee_and_outlives_damage(package):
    assert [result_and_cache_hits(package) for _ in range(2)] == [["2", "0"], ["2", "1"]]
    (package / "callee.py").write_text(CALLEE.format(2))
    assert result_and_cache_hits(package) == ["3", "0"]
    for index in package.glob("__pycache__/*.nbi"):
        os.truncate(index, 0)
    assert result_and_cache_hits(package) == ["3", "0"]


def test_kernels_work_where_no_folder_is_writable(package):
    (package / "__pycache__").touch()
    assert result_and_cache_hits(package, HOME=os.devnull, XDG_CACHE_HOME=os.devnull) == ["2", "0"]


def test_a_save_that_fails_does_not_bring_an_older_kernel_back(package):
    assert result_and_cache_hits(package) == ["2", "0"]
    (package / "caller.py").write_text(CALLER.replace("step(number)", "step(number) * 5"))
    # Room for numba's list of kernels, and not for the code.
    full_disk = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000)); "
    assert result_and_cache_hits(package, full_disk) == ["10", "0"]
    assert result_and_cache_hits(package) == ["10", "0"]


# Each makes a private part of numba fail when jaxdata uses it, but not when numba itself does.
PRIVATE_PARTS = """
import builtins, sys
import numba
from numba.core import base, caching, dispatcher
from numba.core.runtime import nrt

def ours():
    return sys._getframe(2).f_globals.get("__name__", "").startswith("jaxdata")

def hide_modules(plain=builtins.__import__):
    def guarded(name, *args, **named):
        if name.startswith("numba.core") and ours():
            raise ModuleNotFoundError(name)
        return plain(name, *args, **named)
    builtins.__import__ = guarded

def hide(kind, *names):
    def guarded(self, name):
        if name in names and ours():
            raise AttributeError(name)
        return object.__getattribute__(self, name)
    kind.__getattribute__ = guarded

def add_argument(kind, name):
    plain = getattr(kind, name)
    setattr(kind, name, lambda *args: plain(*args[:-1] if ours() else args))
"""


@pytest.mark.parametrize(
    "change",
    [
        "hide_modules()",
        "hide(dispatcher.Dispatcher, '_cache', '_compiler', 'get_call_template', 'targetoptions')",
        "hide(caching.Cache, '_load_overload', '_cache_file'); hide(base.BaseContext, 'subtarget')",
        "add_argument(type(nrt.rtsys), 'initialize'); add_argument(numba.types, 'unliteral')"
        "; del numba.core.typed_passes.NativeLowering",
    ],
)
def test_kernels_run_and_are_cached_without_numbas_private_parts(package, change):
    def run():
        return result_and_cache_hits(package, f"{PRIVATE_PARTS}\n{change}\n")

    assert [run(), run()] == [["2", "0"], ["2", "1"]]
    (package / "callee.py").write_text(CALLEE.format(2))
    assert run() == ["3", "0"]


def test_the_private_parts_serve_while_they_are_there(package):
    """Loading a kernel is quick because it imports nothing that compiling needs."""
    check = "import atexit, sys; atexit.register(lambda: print('numba.np.linalg' in sys.modules)); "
    assert [result_and_cache_hits(package, check)[2] for _ in range(2)] == ["True", "False"]
    assert jit._known(_nrt=False, no_such_option=True) == {"_nrt": False}
    assert jit.target()[0]


def test_compiling_leaves_blas_to_the_code_that_needs_it(package):
    program = """
import atexit, sys, numba, numpy as np
dot = numba.njit(lambda values: np.dot(values, values))
atexit.register(lambda: print("scipy.linalg" in sys.modules, dot(np.ones(2))))
"""
    assert result_and_cache_hits(package, program) == ["2", "0", "False", "2.0"]


def built_ins(one, other):
    blank = np.zeros((2, 3), np.int16)
    extremes = min(one, other), max(one, other), min(other, one), max(other, 3)
    return extremes, int(one), blank, np.empty(3).nbytes, np.empty((3, 2), blank.dtype).strides


@pytest.mark.parametrize("pair", [(-7, 2), (np.uint8(200), np.int32(-1)), (-2.5, np.nan)])
def test_the_lean_compiler_agrees_with_numbas_own(pair, caplog):
    with caplog.at_level(logging.DEBUG, "jaxdata"):
        lean = jit._compiled(built_ins)
        found = lean(*pair)
    assert not caplog.records
    plain = numba.njit(built_ins)
    np.testing.assert_equal(found, plain(*pair))
    assert lean.nopython_signatures == plain.nopython_signatures


def indexing(grid, column, records, row):
    grid[row, np.uint8(1)] = column[row] * 300.7
    grid[0, -1] += records[row].side ** 2
    column[row] = grid[row][1] > 0
    return grid[row, 1], grid[row][1:].shape, records[-1].side


def test_the_lean_compiler_indexes_as_numpy_does(caplog):
    def arguments():
        records = np.array([(1, 2), (3, 4)], [("flag", "u1"), ("side", "i4")])
        return np.zeros((4, 6), np.int32).T[::2], np.arange(8.0)[::-3], records, -2

    found, expected = arguments(), arguments()
    with caplog.at_level(logging.DEBUG, "jaxdata"):
        result = jit._compiled(indexing)(*found)
    assert not caplog.records
    assert result == indexing(*expected[:2], expected[2].view(np.recarray), -2)
    np.testing.assert_equal(found, expected)
    with pytest.raises(IndexError):
        jit._compiled(lambda values: values[len(values)], boundscheck=True)(np.zeros(2))


def test_what_the_lean_compiler_cannot_do_is_left_to_numba(caplog, monkeypatch):
    lean, slow = jit.called(lambda number: number + 1), jit.inlined(lambda n: min(n, 5, 3))
    with caplog.at_level(logging.DEBUG, "jaxdata"):
        assert jit._compiled(lambda number: max(lean(number), 0, 1))(4) == 5
        assert jit._compiled(lambda number: slow(lean(number)))(4) == 3
    assert caplog.text.count("compiled the slow way") == 2
    monkeypatch.setattr("jaxdata.runtime.compiler.Compiler.__init__", lambda self: None)
    assert jit._compiled(lambda number: number + 1)(4) == 5


def test_the_collector_is_left_as_it_was():
    with pytest.raises(KeyError), uncollected():
        assert not gc.isenabled()
        with uncollected():
            pass
        assert not gc.isenabled()
        raise KeyError
    assert gc.isenabled()
    gc.freeze()
    try:
        with uncollected():
            pass
        assert gc.get_freeze_count()
    finally:
        gc.unfreeze()
