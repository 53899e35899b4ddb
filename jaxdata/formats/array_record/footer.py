"""The end of a remote ArrayRecord file, which says where its groups of records lie.

The file is made of Riegeli chunks, with a header of 24 bytes at each multiple of 64 KiB. The last
64 KiB begin with a postscript, which points to the footer. Nothing here checks their hashes: that
is left to Google's reader, which gets the same bytes before it reads any record.
"""

from typing import NamedTuple

import numpy as np

from jaxdata.errors import DataError
from jaxdata.indices import Array, Indices, ranges
from jaxdata.storage import manifest
from jaxdata.storage.file import File

_BLOCK_BYTES = 64 << 10
_BLOCK_HEADER_BYTES = 24
_CHUNK_HEADER_BYTES = 40
_POSTSCRIPT_BYTES = 512
# The protocol buffer tags of a chunk's offset, and of its number of records.
_OFFSET, _RECORDS = 0x08, 0x18


class Footer(NamedTuple):
    """Each of the `parts` is an offset and the bytes there, less the zeros that follow them.

    `offsets` has the start of each group of `group_size` records, and then the end of the last.
    """

    parts: list[tuple[int, bytes]]
    offsets: Indices
    group_size: int

    @property
    def nbytes(self) -> int:
        return self.offsets.nbytes + sum(len(content) for _, content in self.parts)

    def spans(self, starts: Indices, stops: Indices) -> Array:
        """The offsets and the lengths of the bytes that hold these ranges of records."""
        groups = np.array([starts // self.group_size, -(-stops // self.group_size)])
        first, last = self.offsets.take(groups, mode="clip")
        return np.array([first, last - first])


def read_footer(file: File) -> Footer:
    manifest.confirm([file])
    if (end := file.size - _BLOCK_BYTES) < _BLOCK_BYTES or end % _BLOCK_BYTES:
        raise not_whole(file, f"Its size, {file.size:,} bytes, is not that of one.")
    postscript = file.read(end, _POSTSCRIPT_BYTES)
    try:
        tag, start = _varints(_records_in(postscript, end, _POSTSCRIPT_BYTES))[:2].tolist()
        if tag != _OFFSET or not 0 < start < end:
            raise ValueError
    except (ValueError, IndexError):
        raise not_whole(file, "It ends in no postscript.") from None
    stored = file.read(start, end - start)
    try:
        records = _records_in(stored, start, file.size)
        length, at = _varint(records, 1)  # of the metadata, which the groups follow
        tags, values = _varints(records[at + length :]).reshape(-1, 2).T
        offsets = np.append(values[tags == _OFFSET], start)
        group_size = int(np.append(values[tags == _RECORDS], 1)[0])
        if group_size < 1 or offsets.min() < 0 or (np.diff(offsets) <= 0).any():
            raise ValueError
    except (ValueError, IndexError):
        raise not_whole(file, "Its footer is damaged.") from None
    return Footer([(start, stored.rstrip(b"\0")), (end, postscript)], offsets, group_size)


def not_whole(file: File, reason: str) -> DataError:
    problem = "This is no whole ArrayRecord file; it may be cut short, or be of another format."
    return DataError(f"{problem} {reason}", file=file.path)


def _records_in(stored: bytes, offset: int, most_bytes: int) -> bytes:
    """The records, end to end, of the chunk that starts at `offset` with these bytes."""
    import cramjam

    first = -offset % _BLOCK_BYTES
    blocks = range(first, len(stored), _BLOCK_BYTES)
    rest = (stored[at + _BLOCK_HEADER_BYTES : at + _BLOCK_BYTES] for at in blocks)
    chunk = b"".join([stored[:first], *rest])
    data = chunk[_CHUNK_HEADER_BYTES:][: int.from_bytes(chunk[8:16], "little")]
    length, at = _varint(data, 1)  # of the records' sizes
    if not data[0]:
        return data[at + length :]
    size, at = _varint(data, at + length)
    codecs = cramjam.brotli.decompress_into, cramjam.snappy.decompress_raw_into
    decompress = (*codecs, cramjam.zstd.decompress_into)[b"bsz".index(data[0])]
    records = bytearray(min(size, most_bytes))
    try:
        return bytes(records[: decompress(data[at:], records)])
    except cramjam.DecompressionError as error:
        raise ValueError from error


def _varint(data: bytes, at: int) -> tuple[int, int]:
    """The number at this place, and the place after it."""
    end = at + [byte < 0x80 for byte in data[at : at + 9]].index(True) + 1
    return int(_varints(data[at:end])[0]), end


def _varints(data: bytes) -> Indices:
    digits = np.frombuffer(data, np.uint8)
    lengths = np.diff(ends := np.flatnonzero(digits < 0x80), prepend=-1)
    shifts = np.minimum(7 * ranges(0 * lengths, lengths), 63)
    values: Indices = np.add.reduceat((digits[: len(shifts)] & 0x7F) << shifts, ends + 1 - lengths)
    return values
