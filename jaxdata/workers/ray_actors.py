"""Workers on a Ray cluster."""

import logging
import os
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, cast

import jax

from jaxdata.errors import import_extra, whole_number
from jaxdata.runtime import budget
from jaxdata.runtime.limits import usable_cores
from jaxdata.workers.base import WITHOUT_ACCELERATORS, Died, Reply, Runner, Task, Worker, Workers

# A team restarts its own workers, and needs their replies in order.
_OUR_OPTIONS = ("max_restarts", "max_task_retries", "max_concurrency", "name", "lifetime")
_SECONDS_BEFORE_COMPLAINING = 15.0
_NEEDS = ("num_cpus", "num_gpus", "memory", "resources", "accelerator_type", "label_selector")

_log = logging.getLogger("jaxdata")


class Ray(Workers):
    """Workers on the cluster that `ray.init` finds, to pass as any call's `workers=`.

    They change the speed and nothing else. They need the `ray` extra.

    Args:
        count: How many. Each reads on one core, and each host of a job has as many of its own.
        **options: Those of Ray's actors, such as `num_cpus`, `resources` or `runtime_env`.
    """

    def __init__(self, count: int, **options: Any) -> None:
        self.count = whole_number("Ray's count", count, 1)
        self.options = options
        for name in options.keys() & _OUR_OPTIONS:
            raise ValueError(f"jaxdata starts and ends its actors itself, so leave out {name}=.")
        # This checks the options. Without a strategy, Ray Train would keep them in its own bundles.
        import_extra("ray", "ray").remote(_Actor).options(**options)
        self._options = {"scheduling_strategy": "SPREAD"} | options

    def starter(self, job: bytes) -> Callable[[], Worker]:
        import ray

        if not ray.is_initialized():
            ray.init()
        kind = ray.remote(_Actor).options(**self._options)
        cores = self.options.get("num_cpus") or 1
        chosen = budget.chosen_environment(self.count)
        return partial(_Handle, kind, _Complaints(self.options), ray.put(job), chosen, cores)

    def __repr__(self) -> str:
        options = "".join(f", {name}=..." for name in self.options)
        return f"Ray({self.count}{options})"


class _Actor(Runner):
    def start(self, job: bytes, chosen: dict[str, str], cores: float) -> Reply:
        share = budget.worker_environment(max(round(usable_cores() / cores), 1))
        os.environ.update(WITHOUT_ACCELERATORS | share | chosen)
        jax.config.update("jax_platforms", "cpu")  # JAX has read its variables already.
        return self.load(job)


class _Complaints:
    """Says why workers may not have started. It is no error, since an autoscaler may add nodes."""

    def __init__(self, options: dict[str, Any]) -> None:
        self._needs = {name: options[name] for name in _NEEDS if name in options}
        self._next = 0.0

    def wait_for(self, start: Any) -> None:
        import ray

        began = time.monotonic()
        while not ray.wait([start], timeout=_SECONDS_BEFORE_COMPLAINING)[0]:
            if (now := time.monotonic()) >= self._next:  # Every worker has a thread that waits.
                self._next = now + _SECONDS_BEFORE_COMPLAINING
                _log.warning(
                    "Waited %.0f s for a Ray worker to start. It needs a node with %s, and the "
                    "whole cluster has %s free. Add a node, or ask jd.Ray for less.",
                    now - began,
                    self._needs or "a CPU",
                    ray.available_resources(),
                )


class _Handle(Worker):
    def __init__(self, kind: Any, complaints: _Complaints, *start: Any) -> None:
        self._actor = kind.remote()
        self._complaints: _Complaints | None = complaints
        self._coming = deque([self._actor.start.remote(*start)])

    def send(self, task: Task) -> None:
        self._coming.append(self._actor.run.remote(task))

    def receive(self) -> Reply:
        import ray
        from ray import exceptions

        if self._complaints:
            self._complaints.wait_for(self._coming[0])
            self._complaints = None
        lost = exceptions.RayActorError, exceptions.ObjectLostError, exceptions.OutOfMemoryError
        try:
            return cast(Reply, ray.get(self._coming.popleft()))
        except lost as error:
            raise Died(f"Ray says: {error}") from None

    def stop(self) -> None:
        import ray

        if ray.is_initialized():  # or the call would start another cluster
            with suppress(Exception):  # It may be of a cluster that has been shut down.
                ray.kill(self._actor)
