"""The little that hosts say to each other. Call it from the thread that launches computations."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxdata.device.placement import Target
from jaxdata.indices import Array


def _identity(array: jax.Array) -> jax.Array:
    return array


def exchange(message: Array, devices: Sequence[Any]) -> dict[int, Array]:
    """Each host's `message`, by process index, among the hosts that own one of `devices`.

    The messages must agree in shape and dtype. A host that owns none of them hears nothing.
    """
    speakers = {device.process_index: device for device in devices}
    if jax.process_index() not in speakers:
        return {}
    if len(speakers) == 1:
        return {jax.process_index(): message}
    mesh = Mesh(np.array(list(speakers.values())), ("hosts",))
    sent = np.ascontiguousarray(message).reshape(1, 1, -1).view(np.uint8)
    shape = (len(speakers), sent.size)
    own_row = np.array([list(speakers).index(jax.process_index())])
    [spread] = Target(NamedSharding(mesh, PartitionSpec("hosts")), shape, np.uint8, own_row).put(
        sent
    )
    with jax.set_mesh(mesh):
        gathered = jax.jit(_identity, out_shardings=NamedSharding(mesh, PartitionSpec()))(spread)
    received = jax.device_get(gathered.addressable_data(0)).view(message.dtype)
    return dict(zip(speakers, received.reshape(-1, *message.shape), strict=True))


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
