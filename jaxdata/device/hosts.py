"""The little that hosts say to each other. Call it from the thread that launches computations."""

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxdata.device.placement import Target
from jaxdata.indices import Array

Messages = dict[int, Array]


class _AllGather:
    """Gives every host `nbytes` bytes from each.

    All the devices take part, as in JAX's own utilities, since a TPU slice may not run a program
    on some of its chips alone. A host's bytes are shared out among its devices.
    """

    def __init__(self, devices: tuple[Any, ...], nbytes: int) -> None:
        ordered = sorted(devices, key=attrgetter("process_index", "id"))
        hosts = [device.process_index for device in ordered]
        self._first_rows = {host: row for row, host in reversed(list(enumerate(hosts)))}
        self._nbytes = nbytes
        self._width = -(-nbytes // min(Counter(hosts).values()))
        self._own_rows = np.flatnonzero(np.equal(hosts, jax.process_index()))
        self._mesh = Mesh(np.array(ordered), ("devices",))
        by_device = NamedSharding(self._mesh, PartitionSpec("devices"))
        self._target = Target(by_device, (len(ordered), self._width), np.uint8, self._own_rows)
        self._gather = jax.jit(_identity, out_shardings=NamedSharding(self._mesh, PartitionSpec()))

    def launch(self, message: Array) -> Callable[[], Messages]:
        sent = np.zeros((1, len(self._own_rows), self._width), np.uint8)
        sent.reshape(-1)[: self._nbytes] = message.reshape(-1).view(np.uint8)
        with jax.set_mesh(self._mesh):
            gathered = self._gather(*self._target.put(sent)).addressable_data(0)

        def wait() -> Messages:
            rows = jax.device_get(gathered)
            return {
                host: np.ndarray(message.shape, message.dtype, rows[first:])
                for host, first in sorted(self._first_rows.items())
            }

        return wait


def _identity(array: jax.Array) -> jax.Array:
    return array


_all_gather = functools.lru_cache(64)(_AllGather)


def has_company(devices: Sequence[Any]) -> bool:
    """Whether this host owns some of these devices, and another host does too."""
    return {device.process_index for device in devices} > {jax.process_index()}


def start_exchange(message: Array, devices: Sequence[Any]) -> Callable[[], Messages]:
    """Launches `exchange`, and returns the function that waits for its result."""
    if not has_company(devices):
        return lambda: {jax.process_index(): message}
    return _all_gather(tuple(devices), message.nbytes).launch(np.ascontiguousarray(message))


def exchange(message: Array, devices: Sequence[Any]) -> Messages:
    """Each host's `message`, by process index, among the hosts that own one of `devices`.

    The messages must agree in shape and dtype. A host that owns none of them hears only itself.
    """
    return start_exchange(message, devices)()


def exchange_bytes(message: bytes) -> list[bytes]:
    """The messages of all hosts, which may differ in length. It returns once all have called."""
    devices = jax.devices()
    lengths = exchange(np.array([len(message)]), devices)
    longest = max(int(length[0]) for length in lengths.values())
    if len(lengths) == 1 or not longest:
        return [message] * len(lengths)
    # Each new shape compiles a program, so there are few.
    padded = message.ljust(1 << longest.bit_length(), b"\0")
    heard = exchange(np.frombuffer(padded, np.uint8), devices)
    return [heard[host][: lengths[host][0]].tobytes() for host in sorted(heard)]
