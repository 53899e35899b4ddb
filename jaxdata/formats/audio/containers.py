"""What libsndfile does not check: that a file is of a known kind, and has not lost its end."""

import struct
from collections.abc import Iterator
from typing import TYPE_CHECKING

from jaxdata.formats.media import BadMedia

if TYPE_CHECKING:
    from jaxdata.formats.audio.mp3 import Mp3

_ID3_HEADER = 10
# What programs put for the size of the sound when they write to a pipe.
_UNKNOWN_SIZES = (0xFFFFFFFF, 0x7FFFFFFF, 0x7FFFF000, 0x80000000)
_OGG_PAGE = struct.Struct("<4sBBqIIIB")
_LAST_OGG_PAGE = 4
_MOST_SAMPLES_A_PACKET = 8192
_FLAC_LENGTH = slice(18, 26)


def checked(content: bytes) -> "bytes | Mp3":
    """The file in a form whose length libsndfile knows exactly."""
    is_tagged = content.startswith(b"ID3")
    content = content[_after_tags(content) :]
    if content.startswith(b"RIFF") and content.startswith(b"WAVE", 8):
        _check_wav(content)
    elif content.startswith(b"OggS"):
        _last_ogg_positions(content)
    elif not content.startswith(b"fLaC"):
        if not (is_tagged or content.startswith(b"\xff")):
            raise BadMedia(f"It is no WAV, FLAC, MP3 or Ogg file: it starts with {content[:12]!r}.")
        from jaxdata.formats.audio.mp3 import Mp3

        return Mp3(content)
    return content


def _after_tags(content: bytes) -> int:
    at = 0
    while content.startswith(b"ID3", at):
        size = 0
        for byte in content[at + 6 : at + _ID3_HEADER]:
            size = size << 7 | byte & 0x7F
        at += _ID3_HEADER + size
    return at


def _check_wav(content: bytes) -> None:
    at = 12
    while at + 8 <= len(content):
        name, size = struct.unpack_from("<4sI", content, at)
        at += 8
        if name == b"data":
            if at + size > len(content) and size not in _UNKNOWN_SIZES:
                raise BadMedia(
                    f"The sound is cut short: it has {len(content) - at:,} of the {size:,} bytes "
                    "that its header promises."
                )
            return
        at += size + size % 2


def furthest_vorbis_seek(content: bytes, length: int) -> int:
    """libsndfile's seeks miss in the last page, and are not trusted if the stream starts late."""
    before_last, last = _last_ogg_positions(content)
    return before_last - _MOST_SAMPLES_A_PACKET if last == length else 0


def _last_ogg_positions(content: bytes) -> tuple[int, int]:
    """Where the last two pages end. It raises if the last is missing, or claims too much."""
    pages = _ogg_pages_backwards(content)
    flags, position, stream, packets = next(pages, (0, 0, 0, 0))
    if not flags & _LAST_OGG_PAGE:
        raise BadMedia("The sound is cut short: the Ogg file lacks its last page.")
    if stream != _OGG_PAGE.unpack_from(content)[4]:
        raise BadMedia("The Ogg file holds several streams. Give each a file of its own.")
    # A page in which no packet ends has no position.
    before = next((page[1] for page in pages if page[1] >= 0), 0)
    if (added := position - before) > (packets + 1) * _MOST_SAMPLES_A_PACKET:
        raise BadMedia(f"The sound is damaged: its last Ogg page claims {added:,} samples.")
    return before, position


def _ogg_pages_backwards(content: bytes) -> Iterator[tuple[int, int, int, int]]:
    """Each whole page's flags, position in samples, stream and count of packets."""
    at = max(len(content) - _OGG_PAGE.size + 5, 0)
    while (at := content.rfind(b"OggS\0", 0, at)) >= 0:
        _, _, flags, position, stream, _, _, count = _OGG_PAGE.unpack_from(content, at)
        table = at + _OGG_PAGE.size
        if table + count + sum(content[table : table + count]) <= len(content):
            yield flags, position, stream, count


def flac_block_samples(content: bytes) -> int:
    """The most that one of a FLAC file's blocks has."""
    return max(int.from_bytes(content[10:12]), 1)


def with_flac_length(content: bytes, count: int) -> bytes:
    """The file with a count of samples in its header, in place of 0."""
    if not count:
        raise BadMedia("The sound has no samples.")
    fields = int.from_bytes(content[_FLAC_LENGTH]) | count
    return content[: _FLAC_LENGTH.start] + fields.to_bytes(8) + content[_FLAC_LENGTH.stop :]
