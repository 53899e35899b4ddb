"""For one feature: what the kernel stores, and how that becomes the column."""

import math
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from jaxdata import features as F
from jaxdata.core.batches import cut, objects
from jaxdata.core.blame import BadRow
from jaxdata.formats.example.codes import BYTES, CONTEXT, FEATURE_LISTS, FLOATS, INTS, STEPS
from jaxdata.indices import Array, Indices
from jaxdata.runtime.buffers import empty
from jaxdata.runtime.turns import Turns
from jaxdata.storage.range_reader import Records

_INT64 = np.iinfo(np.int64)
_MOST_ELEMENTS = np.iinfo(np.int32).max


@contextmanager
def elements_of(rows: Indices, counts: Array | None = None) -> Iterator[None]:
    """Turns the number of a bad element into that of its row, where `rows` hold `counts` each."""
    try:
        yield
    except BadRow as error:
        error.row = int((rows if counts is None else np.repeat(rows, counts))[error.row])
        raise


class FeatureColumn:
    """A feature with its key. The kernel stores each element as `shape` and `dtype`."""

    def __init__(self, key: str, feature: F.Feature) -> None:
        self.key = key
        self.feature = feature
        self._turns = Turns()
        self.repeated = feature if isinstance(feature, F.Repeated) else None
        self.element: Any = self.repeated.element if self.repeated else feature
        self.default = None if self.repeated else getattr(feature, "default", None)
        self.section = FEATURE_LISTS if isinstance(feature, F.Sequence) else CONTEXT

        self.kind, self.group, self.copied = BYTES, 1, False
        self.shape: tuple[int, ...] = (2,)
        self.dtype: np.dtype[Any] = np.dtype(np.int64)
        element = self.element
        if self.section == FEATURE_LISTS:
            self.kind = STEPS
        elif isinstance(element, F.Fixed):
            self.kind = INTS if element.dtype.kind in "biu" else FLOATS
            self.shape, self.group = element.shape, math.prod(element.shape)
            self.dtype = element.dtype if self.kind == INTS else np.dtype(np.float32)
        elif isinstance(element, F.Raw) and None not in element.shape and not element.compression:
            self.shape, self.copied = element.shape, True
            self.dtype = np.dtype(np.uint8) if element.dtype == bool else element.dtype

        self.holds_spans = self.kind in (BYTES, STEPS) and not self.copied
        self.is_final = not self.holds_spans and self.dtype == F.row_type(element)[1]
        # Whether the kernel first counts the elements, and then stores them back to back.
        self.ragged = bool(self.repeated and not (self.repeated.max_len and self.is_final))
        self.row_shape = F.row_type(feature)[0] if self.repeated else self.shape

    def settings(self) -> dict[str, int]:
        """This column's part of a `codes.COLUMN`."""
        low, high = _INT64.min, _INT64.max
        if self.kind == INTS and self.dtype.itemsize < 8:
            low = 0 if self.dtype == bool else np.iinfo(self.dtype).min
            high = 1 if self.dtype == bool else np.iinfo(self.dtype).max
        least = most = kept = int(self.group > 0)
        if self.repeated:
            shape, dtype = F.row_type(self.element)
            fitting = F.MOST_VALUE_BYTES // max(math.prod(shape) * dtype.itemsize, 16)
            least, kept = 0, min(self.repeated.max_len or fitting, _MOST_ELEMENTS)
            most = _INT64.max if self.repeated.overlong == "truncate" else kept
        per_value = math.prod(self.shape) if self.kind in (BYTES, STEPS) else 1
        return {
            "kind": self.kind,
            "copied": self.copied,
            "itemsize": self.dtype.itemsize * per_value,
            "low": low,
            "high": high,
            "group": self.group,
            "least": least,
            "most": most,
            "kept": kept,
            "required": not self.repeated and self.default is None,
            "absent_count": 0 if self.repeated else -1,
        }

    def decoded(self, stored: Array, data: Array) -> Array:
        """The elements that the kernel has stored, as the feature gives them."""
        if self.is_final:
            return stored
        if not self.holds_spans:
            shape, dtype = F.row_type(self.element)
            out = empty((len(stored), *shape), dtype)
            with np.errstate(over="ignore", invalid="ignore"):
                out[...] = stored
            if self.kind == FLOATS and dtype.itemsize < 4:
                for place in np.argwhere(np.isinf(out) & np.isfinite(stored))[:1]:
                    problem = f'{stored[tuple(place)]} does not fit {dtype}. Read it as "float32".'
                    raise BadRow(place[0], problem)
            return out
        if isinstance(self.element, F.Bytes):
            return objects(Records(data, stored[:, 0], stored[:, 1]).as_bytes())
        view = data.data
        return self.from_bytes([view[start:stop] for start, stop in stored.tolist()])

    def from_bytes(self, values: list[Any]) -> Array:
        """Images or raw arrays, each from one bytes value."""
        shape, dtype = F.row_type(self.element)
        out = empty((len(values), *shape), dtype)
        rows: Iterable[int] = range(len(values))
        if isinstance(self.element, F.Image):
            from jaxdata.formats.images import decode_into
            from jaxdata.formats.images.png import decode_plain_pngs

            values = list(map(bytes, values))
            rows = decode_plain_pngs(values, out, self._turns)
        for row in rows:
            try:
                if isinstance(self.element, F.Image):
                    decode_into(values[row], out[row])
                else:
                    out[row] = _raw_array(values[row], self.element)
            except ValueError as error:
                raise BadRow(row, str(error)) from None
        return out

    def with_defaults(self, stored: Array, present: Array, data: Array) -> Array:
        """As `decoded`, with the default in each row that is not `present`."""
        with elements_of(np.flatnonzero(present)):
            decoded = self.decoded(stored[present], data)
        out = empty((len(stored), *decoded.shape[1:]), decoded.dtype)
        out[present] = decoded
        out[~present] = objects([self.default]) if out.dtype == object else self.default
        return out


def rows_of(elements: Array, counts: Array, max_len: int | None, pad: Any) -> Array:
    """Elements that lie back to back, as padded rows, or as ragged ones without `max_len`."""
    if max_len is None:
        return cut(elements, counts)
    out = empty((len(counts), max_len, *elements.shape[1:]), elements.dtype)
    real = np.arange(max_len) < counts[:, None]
    out[real] = elements
    out[~real] = pad
    return out


def _raw_array(value: Any, feature: F.Raw) -> Array:
    shape = [-1 if size is None else size for size in feature.shape]
    unit = abs(math.prod(shape)) * feature.dtype.itemsize
    if feature.compression:
        value = _inflated(value, F.MOST_VALUE_BYTES if -1 in shape else unit)
    if len(value) % unit if -1 in shape else len(value) != unit:
        raise ValueError(f"Its {len(value):,} bytes do not make an array for {feature}.")
    stored = np.frombuffer(value, np.uint8 if feature.dtype == bool else feature.dtype)
    return stored.reshape(shape).astype(feature.dtype.newbyteorder("="))


def _inflated(value: Any, limit: int) -> bytes:
    inflater = zlib.decompressobj()
    try:
        inflated: bytes = inflater.decompress(value, limit + 1)
    except zlib.error as error:
        raise ValueError(f"It is not zlib data ({error}).") from None
    if len(inflated) > limit:
        raise ValueError(f"It inflates to more than {limit:,} bytes.")
    if not inflater.eof:
        raise ValueError("Its zlib data is cut short.")
    return inflated
