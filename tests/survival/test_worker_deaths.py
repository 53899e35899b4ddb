"""A worker's death costs only time, unless the same rows kill the next ones too."""

import os
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest
from crews import is_running

import jaxdata as jd
from jaxdata.workers import processes

ROWS = jd.from_arrays(np.arange(128 * 20))


def test_a_kill_half_way_through_a_reply(tmp_path, caplog):
    def widen(rows):
        if rows[0] == 640 and not os.path.exists(mark):
            os.mkdir(mark)

            def half(end, parts):
                end.sendall(np.array([1, 1000]).tobytes() + bytes(500))
                os.kill(os.getpid(), signal.SIGKILL)

            processes._send = half
        return np.repeat(rows[:, None], 4000, axis=1), np.full(len(rows), os.getpid())

    mark = str(tmp_path / "killed")
    loader = jd.Loader(ROWS.map_batch(widen), 128, processes=1, sharding="host")
    rows, pids = map(np.concatenate, zip(*loader, strict=True))
    assert rows[:, -1].tolist() == list(range(len(ROWS)))
    assert "exit code -9" in caplog.text
    loader.close()
    for thread in threading.enumerate():
        if thread.name == "jaxdata-closer":
            thread.join()
    assert not any(map(is_running, set(pids.tolist())))


PROGRAM = """
import multiprocessing, os, signal, socket, sys, time, warnings
import jax, numpy as np, jaxdata as jd

def look(x):
    return os.getpid(), jax.numpy.zeros(()).dtype.itemsize

multiprocessing.current_process().daemon = True  # as in a pool
socket.setdefaulttimeout(0.01)
jax.config.update("jax_enable_x64", True)
signal.signal(signal.SIGINT, lambda *_: None)
signal.signal(signal.SIGALRM, lambda *_: os.killpg(0, signal.SIGINT))
signal.setitimer(signal.ITIMER_REAL, 0.1, 0.1)
loader = jd.Loader(jd.from_arrays(np.arange(999)).map(look), 999, processes=1, sharding="host")
[(pids, widths)] = loader
signal.setitimer(signal.ITIMER_REAL, 0)
warnings.simplefilter("ignore")
if not os.fork():
    sys.exit()
os.wait()
print(widths[0], {pid for _ in range(6) for batch in loader for pid in batch[0]} == {pids[0]})
"""


def test_a_worker_has_jaxs_settings_and_outlives_ctrl_c_a_default_timeout_and_a_fork():
    command = [sys.executable, "-c", PROGRAM]
    done = subprocess.run(command, capture_output=True, start_new_session=True, timeout=100)
    assert (done.stdout, done.stderr) == (b"8 True\n", b"")


class Arriving:
    """A map that calls `function(argument)` as it is unpickled. It is more than a pipe holds."""

    def __init__(self, function, argument):
        self.call = function, (argument,), bytes(4 << 20)

    def __call__(self, row):
        return row

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize(
    ("function", "error", "message", "step"),
    [
        (lambda row: os._exit(0) if row == 256 else row, RuntimeError, "exit code 0", 2),
        (Arriving(os._exit, 3), RuntimeError, "exit code 3", 0),
        (Arriving(__import__, "missing_module"), ImportError, "missing_module", 0),
    ],
)
def test_a_worker_that_ends_by_itself_or_cannot_start(function, error, message, step):
    loader = jd.Loader(ROWS.map(function), 128, processes=1, sharding="host")
    with pytest.raises(error, match=message):
        list(loader)
    assert loader.step == step
