"""A worker's death costs only time, unless the same rows kill the next ones too."""

import multiprocessing
import os
import signal
import threading

import numpy as np
import pytest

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
        return np.repeat(rows[:, None], 4000, axis=1)

    mark = str(tmp_path / "killed")
    others = set(multiprocessing.active_children())
    loader = jd.Loader(ROWS.map_batch(widen), 128, processes=1, sharding="host")
    assert [row for batch in loader for row in batch[:, -1].tolist()] == list(range(len(ROWS)))
    assert "exit code -9" in caplog.text
    loader.close()
    for thread in threading.enumerate():
        if thread.name == "jaxdata-closer":
            thread.join()
    assert set(multiprocessing.active_children()) <= others


class Arriving:
    """A map that calls `function(argument)` as it is unpickled. It is more than a pipe holds."""

    def __init__(self, function, argument):
        self.call = function, (argument,), bytes(4 << 20)

    def __call__(self, row):
        return row

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda row: os._exit(0) if row > 300 else row, RuntimeError, "exit code 0"),
        (Arriving(os._exit, 3), RuntimeError, "exit code 3"),
        (Arriving(__import__, "missing_module"), ImportError, "missing_module"),
    ],
)
def test_a_worker_that_ends_by_itself_or_cannot_start(function, error, message):
    loader = jd.Loader(ROWS.map(function), 128, processes=1, sharding="host")
    with pytest.raises(error, match=message):
        list(loader)
    assert loader.step <= 2
