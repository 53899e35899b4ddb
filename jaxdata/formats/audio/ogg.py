"""Checks the pages of an Ogg file. Importing this loads numba.

libsndfile drops a damaged page without a word, and joins the sound on either side of it.
"""

import numpy as np

from jaxdata.formats.media import BadMedia
from jaxdata.indices import Array
from jaxdata.runtime.jit import inlined, kernel

# Where a page has its fields. A table of its segments' sizes follows them.
_FLAGS, _POSITION, _STREAM, _SEQUENCE, _CHECKSUM, _SEGMENTS, _TABLE = 5, 6, 14, 18, 22, 26, 27
_FIRST_PAGE, _LAST_PAGE = 2, 4
_MAGIC = int.from_bytes(b"OggS", "little")
_WHOLE, _BROKEN, _SEVERAL = range(3)
_MOST_SAMPLES_A_PACKET = 8192


class Ogg:
    """A file whose pages are whole, and all of one stream."""

    def __init__(self, content: bytes) -> None:
        state, self._before_last, self._end, segments = _walk(np.frombuffer(content, np.uint8))
        if state == _SEVERAL:
            raise BadMedia("The Ogg file holds several streams. Give each a file of its own.")
        if state == _BROKEN:
            raise BadMedia("The sound is cut short or damaged: an Ogg page is missing or wrong.")
        if (added := self._end - self._before_last) > (segments + 1) * _MOST_SAMPLES_A_PACKET:
            raise BadMedia(f"The sound is damaged: its last Ogg page claims {added:,} samples.")

    def furthest_vorbis_seek(self, length: int) -> int:
        """libsndfile's seeks miss in the last page, and may if the stream starts late."""
        return int(self._before_last - _MOST_SAMPLES_A_PACKET) if self._end == length else 0


def _checksum_tables() -> Array:
    """Row n has what a byte adds to the checksum if n more bytes follow it."""
    words, rows = np.arange(256, dtype=np.uint32) << 24, []
    for _ in range(4):
        for _ in range(8):
            words = words << 1 ^ (words >> 31) * np.uint32(0x04C11DB7)
        rows.append(words)
    return np.array(rows, np.int64)


_TABLES = _checksum_tables()


@kernel
def _walk(data: Array) -> tuple[int, int, int, int]:
    """The file's state, the samples at which its last two pages end, and the last's segments."""
    at = flags = before = position = segments = sequence = 0
    while at + _TABLE <= len(data) and _number(data, at, 4) == _MAGIC:
        page = data[at:]
        flags, segments = _number(page, _FLAGS, 1), _number(page, _SEGMENTS, 1)
        size = _TABLE + segments + page[_TABLE : _TABLE + segments].astype(np.int64).sum()
        if size > len(page) or _checksum(page[:size]) != _number(page, _CHECKSUM, 4):
            return _BROKEN, 0, 0, 0
        if at and (flags & _FIRST_PAGE or _number(page, _STREAM, 4) != _number(data, _STREAM, 4)):
            return _SEVERAL, 0, 0, 0
        # A recording of a broadcast has a gap after its headers, and before any sound.
        if max(before, position) > 0 and _number(page, _SEQUENCE, 4) != sequence + 1:
            return _BROKEN, 0, 0, 0
        sequence = _number(page, _SEQUENCE, 4)
        if position >= 0:  # A page in which no packet ends has none.
            before = position
        at, position = at + size, _number(page, _POSITION, 8)
    return _WHOLE if flags & _LAST_PAGE else _BROKEN, before, position, segments


@inlined
def _number(data: Array, at: int, size: int) -> int:
    value = np.int64(0)
    for place in range(size):
        value |= np.int64(data[at + place]) << 8 * place
    return int(value)


@inlined
def _checksum(page: Array) -> int:
    """The CRC of a page in which zeros stand for the CRC itself."""
    header = page[:_TABLE].copy()
    header[_CHECKSUM:_SEGMENTS] = 0
    return _added(_added(0, header), page[_TABLE:])  # type: ignore[no-any-return]


@kernel
def _added(crc: int, data: Array) -> int:
    whole = len(data) // 4 * 4
    for at in range(0, whole, 4):
        crc = (
            _TABLES[3, crc >> 24 ^ data[at]]
            ^ _TABLES[2, crc >> 16 & 0xFF ^ data[at + 1]]
            ^ _TABLES[1, crc >> 8 & 0xFF ^ data[at + 2]]
            ^ _TABLES[0, crc & 0xFF ^ data[at + 3]]
        )
    for byte in data[whole:]:
        crc = crc << 8 & 0xFFFFFFFF ^ _TABLES[0, crc >> 24 ^ byte]
    return crc
