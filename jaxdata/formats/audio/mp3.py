"""Counts an MP3's frames. Importing this loads numba.

An MP3 need not state its length. libsndfile then guesses it from the first frame's bit rate, and
decodes no further than its guess. And its seeks print errors, so the file is cut instead.
"""

from itertools import pairwise

import numpy as np

from jaxdata.formats.media import BadMedia
from jaxdata.indices import Array
from jaxdata.runtime.jit import inlined, kernel

# Layer III's, for MPEG 2 and 2.5, and for MPEG 1.
_KILOBITS = np.array(
    [
        [0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0],
        [0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0],
    ]
)
# By version, and then by the header's number for the rate.
_RATES = np.array(
    [[11025, 12000, 8000, 0], [0] * 4, [22050, 24000, 16000, 0], [44100, 48000, 32000, 0]]
)
_LEAST_FRAME_BYTES, _MOST_ORPHANS = 24, 100
# With no tag in front, libsndfile looks for a Mac's resource fork in the current folder.
_EMPTY_TAG = b"ID3\x04\0\0\0\0\0\x0a" + bytes(10)


class Mp3:
    """The frames of a file.

    Attributes:
        frame_samples: How many samples each has.
    """

    def __init__(self, content: bytes) -> None:
        self._frames = np.empty(len(content), np.uint8)
        starts = np.zeros(len(content) // _LEAST_FRAME_BYTES + 2, np.int64)
        count, is_cut = _gather_frames(np.frombuffer(content, np.uint8), self._frames, starts)
        if not count:
            raise BadMedia("It is no WAV, FLAC, MP3 or Ogg file, or an MP3 without frames.")
        first = self._frames[: starts[1]].tobytes()
        is_mpeg_1, is_mono = first[1] & 8, first[3] >> 6 == 3
        self.frame_samples = 1152 if is_mpeg_1 else 576
        self._tag_at = at = 4 + ((17 if is_mono else 32) if is_mpeg_1 else (9 if is_mono else 17))
        has_xing = first[at : at + 4] in (b"Xing", b"Info") and len(first) >= at + 16
        stated = int.from_bytes(first[at + 8 : at + 12]) if has_xing and first[at + 7] & 1 else 0
        # Some encoders count the Xing frame too.
        if is_cut or stated > count:
            raise BadMedia(f"The sound is cut short or damaged: it has {count:,} whole frames.")
        self._starts = starts[has_xing or first[36:40] == b"VBRI" : count + 1]
        # An encoder's own goes on to say how much silence it added.
        self._xing = first if stated else _blank_xing(first, at)

    def from_frame(self, number: int) -> bytes:
        """A file that lacks the frames before this one, and states its length."""
        frames = self._frames[self._starts[number] : self._starts[-1]].data
        xing, at = bytearray(self._xing), self._tag_at
        xing[at + 8 : at + 12] = (len(self._starts) - 1 - number).to_bytes(4)
        if xing[at + 7] & 2:
            xing[at + 12 : at + 16] = ((len(xing) + len(frames)) % (1 << 32)).to_bytes(4)
        content = bytearray().join([_EMPTY_TAG, xing, frames])
        self._silence_orphans(memoryview(content)[-len(frames) :], self._starts[number:])
        return bytes(content)

    def _silence_orphans(self, frames: memoryview, starts: Array) -> None:
        """A frame keeps some of its data in those before it. The first ones have lost that."""
        spare, side_bytes, bits = 0, self._tag_at - 4, 9 if self.frame_samples == 1152 else 8
        for start, end in pairwise((starts[:_MOST_ORPHANS] - starts[0]).tolist()):
            at = start + (4 if frames[start + 1] & 1 else 6)  # after the header and any checksum
            if int.from_bytes(frames[at : at + 2]) >> 16 - bits <= spare or at + side_bytes > end:
                return
            frames[at : at + side_bytes] = (spare << 16 - bits).to_bytes(2).ljust(side_bytes, b"\0")
            spare += end - at - side_bytes


def _blank_xing(like: bytes, tag_at: int) -> bytes:
    # The highest bit rate, with no checksum and no padding.
    header = bytes([0xFF, like[1] | 1, like[2] & 0x0C | 0xE0, like[3]])
    size = _size_of(np.frombuffer(header, np.uint8))
    return (header.ljust(tag_at, b"\0") + b"Xing\0\0\0\x01").ljust(size, b"\0")


@kernel
def _size_of(header: Array) -> int:
    return _frame_size(header, 0)  # type: ignore[no-any-return]


@inlined
def _frame_size(data: Array, at: int) -> int:
    """0 if no frame of Layer III starts here."""
    if at + 4 > len(data) or data[at] != 0xFF or data[at + 1] & 0xE6 != 0xE2:
        return 0
    version, settings = data[at + 1] >> 3 & 3, data[at + 2]
    kilobits, rate = _KILOBITS[version & 1, settings >> 4], _RATES[version, settings >> 2 & 3]
    if kilobits == 0 or rate == 0:
        return 0
    return int((144_000 if version == 3 else 72_000) * kilobits // rate + (settings >> 1 & 1))


@inlined
def _kind(data: Array, at: int) -> int:
    """What all frames of a stream share: the version, the rate and whether it is mono."""
    return int(data[at + 1] & 0x18 | (data[at + 2] & 0x0C) >> 1 | (data[at + 3] >> 6 == 3))


@kernel
def _gather_frames(data: Array, out: Array, starts: Array) -> tuple[int, bool]:
    """Copies the frames to `out`, without the tags or whatever else lies around them.

    `starts` gets their places there. Returns their count, and whether they break off.
    """
    at = count = filled = 0
    is_in_step = False
    while at < len(data):
        size = _frame_size(data, at)
        if size and not is_in_step:  # Any bytes may look like one header, but hardly like three.
            after = at + size
            for _ in range(2):
                if after != len(data):
                    step = _frame_size(data, after)
                    size *= step > 0 and _kind(data, after) == _kind(data, at)
                    after += step
        is_in_step = size > 0
        if not is_in_step:
            at += 1
            continue
        if at + size > len(data) or (count and _kind(data, at) != _kind(out, 0)):
            return count, True
        source, target = data[at : at + size], out[filled : filled + size]
        for offset in range(size):
            target[offset] = source[offset]
        at, filled, count = at + size, filled + size, count + 1
        starts[count] = filled
    return count, False
