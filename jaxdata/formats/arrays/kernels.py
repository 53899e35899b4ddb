"""Copies runs of rows whole, where `take` would go row by row."""

from jaxdata.indices import Array, Indices
from jaxdata.runtime.buffers import empty
from jaxdata.runtime.intrinsics import move, prefetch
from jaxdata.runtime.jit import kernel, uncounted

_RUNS_AHEAD = 4
_LINE_BYTES = 64
# The processor finds the rest of a long run by itself.
_MOST_PREFETCHED_BYTES = 512


def take_runs(column: Array, firsts: Indices, count: int) -> Array:
    """`column[first : first + count]` for each first. The column is contiguous and holds all."""
    runs = empty((len(firsts), count, *column.shape[1:]), column.dtype)
    row_bytes = column.nbytes // len(column)
    sources = firsts * row_bytes + column.__array_interface__["data"][0]
    _join(sources, count * row_bytes, runs.__array_interface__["data"][0])
    return runs


@uncounted
@kernel
def _join(sources: Indices, size: int, target: int) -> None:
    for run in range(len(sources)):
        coming = sources[min(run + _RUNS_AHEAD, len(sources) - 1)]
        for offset in range(0, min(size, _MOST_PREFETCHED_BYTES), _LINE_BYTES):
            prefetch(coming + offset)
        move(target + run * size, sources[run], size)
