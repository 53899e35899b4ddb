"""Text or bytes that lie anywhere in memory, as columns. Importing this loads numba.

A *span* is a value's address and its length, which is -1 for a null. The address 0 means absent.
"""

from typing import Any

import numpy as np
import pyarrow as pa

from jaxdata.core.batches import objects
from jaxdata.indices import Array, Indices, runs_at, starts_of
from jaxdata.runtime.intrinsics import address_of, bytes_at, int32_at, move, prefetch, word_at
from jaxdata.runtime.jit import kernel, uncounted
from jaxdata.runtime.strings import strings_at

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


class TableText:
    """A column of a Hugging Face table, read where it lies. Its chunks are text without nulls."""

    def __init__(self, data: Any, name: str) -> None:
        self._data, self._name = data, name
        self._chunks = chunks = data.column(name).chunks
        self._starts = starts_of([*map(len, chunks)])
        self._width = 8 if chunks[0].type == pa.large_string() else 4
        buffers = [[each.address if each else 0 for each in c.buffers()[1:]] for c in chunks]
        self._addresses = np.array(buffers, np.int64)
        self._addresses[:, 0] += [self._width * chunk.offset for chunk in chunks]

    def __reduce__(self) -> Any:
        return TableText, (self._data, self._name)

    def take(self, indices: Indices) -> Array | None:
        """The rows, unless some is not UTF-8."""
        spans, chunks = np.empty((len(indices), 2), np.int64), runs_at(self._starts, indices)
        _locate(chunks, indices - self._starts[chunks], self._addresses, self._width, spans)
        return strings_at(spans)


@uncounted
@kernel
def _locate(chunks: Indices, rows: Indices, addresses: Indices, width: int, spans: Indices) -> None:
    for at in range(len(rows)):
        ends = bytes_at(addresses[chunks[at], 0] + width * rows[at], 2 * width)
        if width == 4:
            start, end = np.int64(int32_at(ends, 0)), np.int64(int32_at(ends, 4))
        else:
            start, end = np.int64(word_at(ends, 0)), np.int64(word_at(ends, 8))
        spans[at, 0], spans[at, 1] = addresses[chunks[at], 1] + start, end - start


def gathered(spans: Indices) -> tuple[Array, Indices]:
    """Moves values to new memory, end to end. Returns that, and their offsets in it."""
    data = np.empty(int(np.maximum(spans[:, 1], 0).sum()) + 1, np.uint8)
    offsets = np.empty(len(spans) + 1, np.int64)
    _gather(spans, data, offsets)
    return data, offsets


def texts_at(spans: Indices, fill: Any) -> Array | None:
    """A column of text, unless some is not UTF-8."""
    texts = strings_at(spans)
    if texts is not None and fill is not None:
        texts[spans[:, 1] < 0] = objects([fill])
    return texts


def as_arrow(spans: Indices, is_text: bool) -> pa.Array:
    data, offsets = gathered(spans)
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
