"""Decodes single pages of a column of text or bytes, which pyarrow has no call for.

Only the usual kinds of page are known here. Any other, and any damaged one, is left to pyarrow.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
from zlib_ng.zlib_ng import crc32

from jaxdata.formats.parquet import page_kernels as kernels
from jaxdata.formats.parquet import snappy
from jaxdata.indices import Array, Indices
from jaxdata.runtime.buffers import empty

# The numbers of parquet.thrift: kinds of page, encodings, and fields of a page's header.
_DATA, _DICTIONARY, _DATA_V2 = 0, 2, 3
_PLAIN, _RLE, _DICTIONARY_CODES = 0, 3, (2, 8)
_KIND, _INFLATED, _STORED, _CRC = 1, 2, 3, 4
_DETAILS = {_DATA: 5, _DICTIONARY: 7, _DATA_V2: 8}
_CODECS = {"ZSTD": "zstd", "GZIP": "gzip", "BROTLI": "brotli", "LZ4": "lz4_raw"}
# A header has the page's least and greatest value, which most writers leave out if they are long.
_HEADER_BYTES = (16 << 10, 1 << 20)
_MOST_DEPTH = 4
_NULL = (1, -1)


class UnusualPage(Exception):
    """A page that is damaged, or of a kind that only pyarrow reads."""


class Values(NamedTuple):
    """Spans, as `page_kernels` has them, and the memory that they point into."""

    spans: Indices
    data: Array

    @property
    def nbytes(self) -> int:
        return self.spans.nbytes + self.data.nbytes


class Header(NamedTuple):
    offset: int
    size: int
    fields: dict[int, Any]
    details: dict[int, Any]

    @classmethod
    def at(cls, offset: int, end: int, peek: Callable[[int, int], bytes]) -> Self:
        """The header of the page at `offset`, in a column chunk that goes up to `end`."""
        for length in _HEADER_BYTES:
            content = peek(offset, min(length, end - offset))
            try:
                fields, size = _struct(content, 0, 0)
                details = fields[_DETAILS[fields[_KIND]]]
                counts = fields[_INFLATED], fields[_STORED], details[1]
                if min(counts) >= 0 and offset + size + fields[_STORED] <= end:
                    return cls(offset, size, fields, details)
            except (LookupError, TypeError):
                continue
        raise UnusualPage

    @property
    def end(self) -> int:
        return int(self.offset + self.size + self.fields[_STORED])

    @property
    def rows(self) -> int:
        return 0 if self.fields[_KIND] == _DICTIONARY else int(self.details[1])


def _varint(content: bytes, at: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        value |= (content[at] & 127) << shift
        at += 1
        if content[at - 1] < 128:
            return value, at
    raise UnusualPage


def _struct(content: bytes, at: int, depth: int) -> tuple[dict[int, Any], int]:
    """The fields of a struct in Thrift's compact protocol, less the binary ones, and its end."""
    fields: dict[int, Any] = {}
    number = 0
    while tag := content[at]:
        number, kind, at = number + (tag >> 4), tag & 15, at + 1
        if tag < 16 or depth > _MOST_DEPTH or kind not in (1, 2, 5, 6, 8, 12):
            raise UnusualPage
        if kind <= 2:
            fields[number] = kind == 1
        elif kind == 12:
            fields[number], at = _struct(content, at, depth + 1)
        else:
            value, at = _varint(content, at)
            if kind == 8:
                at += value
            else:
                fields[number] = value >> 1 ^ -(value & 1)
    return fields, at + 1


class PageDecoder(NamedTuple):
    """Decodes the pages of one column of one file.

    Attributes:
        depth: The definition level of a value that is not null.
    """

    codec: str
    depth: int

    @classmethod
    def of(cls, footer: Any, name: str, is_file: bool) -> Self | None:
        """The decoder for a top-level column, if that is plain text or bytes in this file."""
        leaves = [footer.schema.column(leaf) for leaf in range(footer.num_columns)]
        paths = [leaf.path for leaf in leaves]
        path = f"{name}.bytes" if is_file else name
        if paths.count(path) != 1:
            return None
        number = paths.index(path)
        leaf, codec = leaves[number], footer.row_group(0).column(number).compression
        is_first = not is_file or f"{name}.path" in paths[number:]
        is_flat = leaf.physical_type == "BYTE_ARRAY" and not leaf.max_repetition_level
        is_known = codec in (*_CODECS, "SNAPPY", "UNCOMPRESSED")
        return cls(codec, leaf.max_definition_level) if is_first and is_flat and is_known else None

    def decode(
        self, header: Header, content: bytes, most_bytes: int, dictionary: Callable[[], Values]
    ) -> Values:
        """The values of the page that `content` holds, with its header."""
        fields, body = header.fields, np.frombuffer(content, np.uint8)[header.size :]
        try:
            _require(fields[_INFLATED] <= most_bytes)
            _require(_CRC not in fields or crc32(body.data) == fields[_CRC] % (1 << 32))
            levels, data, encoding = self._parts(header, body)
            count, present = header.details[1], None
            if levels is not None:
                present = _unpacked(levels, self.depth.bit_length(), count) == self.depth
                count = np.count_nonzero(present)
            if encoding == _PLAIN:
                _require(4 * count <= len(data))
                spans = np.empty((count, 2), np.int64)
                _require(kernels.find_plain(data, spans))
            else:
                _require(encoding in _DICTIONARY_CODES)
                codes = _unpacked(data[1:], int(data[0]), count)
                spans, data = dictionary()
                spans = spans[codes]
        except (LookupError, TypeError) as error:
            raise UnusualPage from error
        if present is not None and count < len(present):
            spans, found = np.full((len(present), 2), _NULL), spans
            spans[present] = found
        return Values(spans, data)

    def _parts(self, header: Header, body: Array) -> tuple[Array | None, Array, int]:
        """A page's definition levels, its values, and their encoding."""
        kind, size, details = header.fields[_KIND], header.fields[_INFLATED], header.details
        if kind == _DATA_V2:
            length = details[5]
            _require(0 <= length <= min(size, len(body)) and not details[6])
            data = body[length:]
            data = self._inflated(data, size - length) if details.get(7, True) else data
            return body[:length] if self.depth else None, data, details[4]
        data = self._inflated(body, size)
        if kind == _DICTIONARY:
            _require(details[2] in (_PLAIN, _DICTIONARY_CODES[0]))
            return None, data, _PLAIN
        if not self.depth:
            return None, data, details[2]
        _require(details[3] == _RLE)
        end = 4 + int.from_bytes(data[:4], "little")
        return data[4:end], data[end:], details[2]

    def _inflated(self, data: Array, size: int) -> Array:
        if self.codec == "UNCOMPRESSED":
            _require(len(data) == size)
            return data
        if self.codec == "SNAPPY":
            _require(snappy.inflate(data, inflated := empty((size,), np.uint8)))
            inflated.flags.writeable = False  # or each kernel would be compiled twice
            return inflated
        try:
            # Not in pyarrow's memory, by which cursors are measured.
            content = pa.decompress(data, size, _CODECS[self.codec], asbytes=True)
        except (pa.ArrowException, OSError) as error:
            raise UnusualPage from error
        return np.frombuffer(content, np.uint8)


def _unpacked(data: Array, width: int, count: int) -> Indices:
    numbers = np.empty(count, np.int64)
    _require(kernels.unpack(data, width, numbers))
    return numbers


def _require(condition: object) -> None:
    if not condition:
        raise UnusualPage
