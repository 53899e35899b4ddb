"""Workers for tests: cheap ones in this process, and the settings for Ray on this machine alone."""

import os
from collections import deque
from functools import partial
from pathlib import Path

import numpy as np

from jaxdata.workers.base import Reply, Runner, Worker, Workers


class InProcess(Workers):
    """Each has its own copy of the job, as a process would, and needs no time to start."""

    def __init__(self, count):
        self.count = count

    def starter(self, job):
        return partial(_Copy, job)


class _Copy(Worker):
    def __init__(self, job):
        self._runner = Runner()
        self._coming = deque([partial(self._runner.load, job)])

    def send(self, task):
        self._coming.append(partial(self._runner.run, task))

    def receive(self):
        reply = self._coming.popleft()()
        # Read-only, as Ray's are.
        return Reply(reply.pickled, [np.frombuffer(bytes(b), np.uint8) for b in reply.buffers])

    def stop(self):
        pass


def is_running(pid):
    """A zombie counts."""
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


def loopback_ray(home):
    """Variables without which Ray asks cloud metadata servers where it is."""
    Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    switches = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    return {"HOME": str(home), **switches}
