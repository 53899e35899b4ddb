"""The loop that copies a cache's ragged rows."""

from jaxdata.indices import Indices
from jaxdata.runtime.intrinsics import move
from jaxdata.runtime.jit import kernel


@kernel
def gather(addresses: Indices, sizes: Indices, target: int) -> None:
    """Copies the bytes at each address to `target`, end to end."""
    for piece in range(len(addresses)):
        move(target, addresses[piece], sizes[piece])
        target += sizes[piece]
