"""What libsndfile does not check: that a file is of a known kind, and has not lost its end."""

import re
import struct
from typing import TYPE_CHECKING

from jaxdata.formats.media import BadMedia

if TYPE_CHECKING:
    from jaxdata.formats.audio.mp3 import Mp3

_ID3_HEADER = 10
_MP3_START = re.compile(rb"\0*\xff")
_MP3_IN_WAV = re.compile(rb"(?s)RIFF....WAVEfmt ....\x55\0")
_FLAC_LENGTH = slice(18, 26)


def checked(content: bytes) -> "bytes | Mp3":
    """The file in a form whose length libsndfile knows exactly. `Sound` checks an Ogg's pages."""
    is_tagged = content.startswith(b"ID3")
    content = content[_after_tags(content) :]
    if content.startswith((b"fLaC", b"OggS")):
        return content
    if content.startswith(b"RIFF") and content.startswith(b"WAVE", 8):
        _check_wav(content)
        if not _MP3_IN_WAV.match(content):
            return content
    elif not (is_tagged or _MP3_START.match(content)):
        raise BadMedia(
            f"It is no WAV, FLAC, MP3 or Ogg file: it starts with {content[:12]!r}. "
            "Convert it to one of those."
        )
    from jaxdata.formats.audio.mp3 import Mp3

    return Mp3(content)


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
            if at + size > len(content) and not _means_unknown(size):
                raise BadMedia(
                    f"The sound is cut short: it has {len(content) - at:,} of the {size:,} bytes "
                    "that its header promises."
                )
            return
        at += size + size % 2


def _means_unknown(size: int) -> bool:
    """Programs that write to a pipe put 2 or 4 GiB for the size, less a header or a few blocks."""
    return -size % (1 << 31) < 1 << 16


def flac_block_samples(content: bytes) -> int:
    """The most that one of a FLAC file's blocks has."""
    return max(int.from_bytes(content[10:12]), 1)


def with_flac_length(content: bytes, count: int) -> bytes:
    """The file with a count of samples in its header, in place of 0."""
    if not count:
        raise BadMedia("The sound has no samples.")
    fields = int.from_bytes(content[_FLAC_LENGTH]) | count
    return content[: _FLAC_LENGTH.start] + fields.to_bytes(8) + content[_FLAC_LENGTH.stop :]
