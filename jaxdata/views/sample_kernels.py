"""Finds the row under each point of a sample's line. Importing this loads numba."""

from jaxdata.indices import Array, Indices
from jaxdata.runtime.intrinsics import address_of, prefetch
from jaxdata.runtime.jit import kernel, uncounted

_AHEAD = 16


@uncounted
@kernel
def search(ends: Array, guide: Indices, shift: int, points: Indices) -> None:
    """Turns each point into the number of `ends` up to it. `guide[i]` is that of `i << shift`."""
    count = len(points)
    for row in range(count):
        # A large sample waits for memory, so both look-ups are asked for well before their turn.
        if row + 2 * _AHEAD < count:
            prefetch(address_of(guide) + 8 * (points[row + 2 * _AHEAD] >> shift))
            ahead = points[row + _AHEAD] >> shift
            prefetch(address_of(ends) + 8 * guide[ahead])
            prefetch(address_of(ends) + 8 * guide[ahead + 1])
        point = points[row]
        low = guide[point >> shift]
        among = guide[(point >> shift) + 1] - low + 1
        while among > 1:
            half = among >> 1
            low += half * (ends[low + half - 1] <= point)
            among -= half
        points[row] = low
