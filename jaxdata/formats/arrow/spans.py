"""Text or bytes that lie anywhere in memory, as Arrow arrays. Importing this loads numba.

A *span* is a value's address and its length, which is -1 for a null. The address 0 means absent.
"""

import numpy as np
import pyarrow as pa

from jaxdata.indices import Array, Indices
from jaxdata.runtime.intrinsics import address_of, move, prefetch
from jaxdata.runtime.jit import kernel, uncounted

_SPANS_AHEAD = 4
_LEAST_USED = 0.9


def spans_of(texts: pa.StringArray) -> tuple[Indices, pa.Buffer]:
    """The span of each value, and the memory that they point into."""
    _, offsets, data = texts.buffers()
    ends = np.frombuffer(offsets, np.int32, len(texts) + 1, 4 * texts.offset)
    first, size = ends.item(0), ends.item(-1) - ends.item(0)
    if data is None or size < _LEAST_USED * data.size:  # It would keep much else alive.
        data, ends = (
            pa.py_buffer(data[first : first + size].to_pybytes() if size else b""),
            ends - first,
        )
    spans = np.empty((len(texts), 2), np.int64)
    spans[:, 0], spans[:, 1] = ends[:-1] + np.int64(data.address), ends[1:] - ends[:-1]
    if texts.null_count:
        spans[texts.is_null().to_numpy(zero_copy_only=False), 1] = -1
    return spans, data


def gathered(spans: Indices) -> tuple[Array, Indices]:
    """Moves values to new memory, end to end. Returns that, and their offsets in it."""
    data = np.empty(int(np.maximum(spans[:, 1], 0).sum()) + 1, np.uint8)
    offsets = np.empty(len(spans) + 1, np.int64)
    _gather(spans, data, offsets)
    return data, offsets


def as_arrow(spans: Indices, data: Array, offsets: Indices, is_text: bool = True) -> pa.Array:
    """Values that have been gathered."""
    valid = np.packbits(spans[:, 1] >= 0, bitorder="little")
    kind = pa.large_string() if is_text else pa.large_binary()
    return pa.Array.from_buffers(kind, len(spans), [*map(pa.py_buffer, (valid, offsets, data))])


@uncounted
@kernel
def _gather(spans: Indices, out: Array, offsets: Indices) -> None:
    """Copies the values into `out`, end to end, and points their spans there."""
    offsets[0] = 0
    for number in range(len(spans)):
        if number + _SPANS_AHEAD < len(spans):
            prefetch(spans[number + _SPANS_AHEAD, 0])
        length = max(spans[number, 1], 0)
        if spans[number, 0]:
            move(address_of(out) + offsets[number], spans[number, 0], length)
            spans[number, 0] = address_of(out) + offsets[number]
        offsets[number + 1] = offsets[number] + length
