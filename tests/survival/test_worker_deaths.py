"""A worker's death is an error at once, and the next loop goes on with no row lost."""

import multiprocessing
import os
import select
import signal
import threading

import numpy as np
import pytest

import jaxdata as jd

ROWS = jd.from_arrays(np.arange(128 * 20))


def test_a_kill_half_way_through_a_reply():
    wide = ROWS.map_batch(lambda rows: np.repeat(rows[:, None], 4000, axis=1))
    others = set(multiprocessing.active_children())
    loader = jd.Loader(wide, 128, shuffle=True, processes=1, sharding="host")
    seen = []
    with pytest.raises(RuntimeError, match="exit code -9"):
        for batch in loader:
            seen += batch[:, -1].tolist()
            if loader.step == 1:
                # A reply is far larger than a pipe, so one that has begun cannot have ended.
                [worker] = loader._feed._pipeline._work._processes._workers
                select.select([worker._pipe], [], [], 60)
                os.kill(worker.process.pid, signal.SIGKILL)
    seen += [row for batch in loader for row in batch[:, -1].tolist()]
    assert sorted(seen) == list(range(len(ROWS)))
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
