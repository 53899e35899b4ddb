"""One process of a job, which checks its share of the host."""

import os
import sys

import jax
import pytest

from jaxdata.runtime import limits

address, count, index, pinned = sys.argv[1], *map(int, sys.argv[2:])
cores = sorted(os.sched_getaffinity(0))
if pinned:
    os.sched_setaffinity(0, cores[index::count])
alone = limits.usable_cores(), limits.usable_memory()
jax.distributed.initialize(address, count, index, coordinator_bind_address=address)

assert len(limits._peers(limits.coordinator_port())) == count - 1
assert limits.usable_memory() == pytest.approx(alone[1] / count, abs=1)
if limits._share("cpu", limits._cpu_quota, ()) >= len(cores):
    assert limits.usable_cores() == (alone[0] if pinned else -(-alone[0] // count))
assert not jax._src.xla_bridge.backends_are_initialized()
jax.distributed.shutdown()
