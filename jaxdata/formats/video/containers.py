"""Opens a video's bytes, and nothing else, once its sizes are known to fit them."""

import io
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import av

from jaxdata.formats.media import BadMedia

# Just above 8K.
MOST_PIXELS = 1 << 25
_CODECS = ("h264", "hevc", "vp9", "av1", "libdav1d", "libaom-av1")
_OPTIONS = {
    "protocol_whitelist": "none",
    # Or opening would decode frames, of any size, to learn what the header says anyway.
    "codec_whitelist": "none",
    "probesize": "32",
    "analyzeduration": "1",
    "fpsprobesize": "0",
}
_BUFFER_BYTES = 1 << 16
_MATROSKA, _SEGMENT = b"\x1a\x45\xdf\xa3", b"\x18\x53\x80\x67"
_FIRST_BOXES = (b"ftyp", b"moov", b"mdat", b"wide", b"free", b"skip")
_VITAL_BOXES = (b"moov", b"moof", b"mdat")
_BOXES_OF_BOXES = (b"moov", b"trak", b"mdia", b"minf", b"stbl", b"moof", b"traf")
# Where boxes have their count of samples, for each of which FFmpeg takes some 40 bytes at once.
_COUNTS_AT = {b"stsz": 8, b"stz2": 8, b"trun": 4}


@contextmanager
def video_stream(content: bytes) -> Iterator[tuple[Any, float]]:
    """The first moving picture in the file, and how many seconds the file says that it lasts.

    FFmpeg's errors inside the context become `BadMedia`.
    """
    if content.startswith(_MATROSKA):
        demuxer, end, seconds = "matroska", _segment_end(content), 0.0
    elif content[4:8] in _FIRST_BOXES:
        demuxer, (end, seconds) = "mp4", _mp4_claims(content)
    else:
        raise BadMedia(f"It is no MP4, WebM or MKV file: it starts with {content[:12]!r}.")
    if end > len(content):
        raise BadMedia(f"The video is cut short: its header promises over {len(content):,} bytes.")
    settings: Any = {"container_options": _OPTIONS, "buffer_size": _BUFFER_BYTES}
    try:
        # Naming the demuxer rules out playlists, and all else that refers to other files.
        with av.open(_Bytes(content), "r", demuxer, **settings) as container:
            yield _first_picture(container), max(seconds, (container.duration or 0) / av.time_base)
    except (av.FFmpegError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise BadMedia(f"The video cannot be decoded: {reason}.") from error


class _Bytes(io.BytesIO):
    def seek(self, offset: int, whence: int = 0, /) -> int:
        """PyAV would print an exception from here, and raise it at some later call."""
        return super().seek(offset, whence) if whence or offset >= 0 else -1


def _first_picture(container: Any) -> Any:
    covers = av.stream.Disposition.attached_pic
    chosen = next((s for s in container.streams.video if not s.disposition & covers), None)
    if chosen is None:
        raise BadMedia("The file has no picture.")
    decoder = chosen.codec_context
    if decoder is None or decoder.name not in _CODECS:
        name = decoder.name if decoder else "unknown"
        raise BadMedia(f"The video's codec is {name}. Convert it to H.264, HEVC, VP9 or AV1.")
    if decoder.width * decoder.height > MOST_PIXELS:
        raise BadMedia(
            f"The video's frames are {decoder.width:,} by {decoder.height:,} pixels, and at most "
            f"{MOST_PIXELS:,} are decoded."
        )
    for stream in container.streams:
        if stream is not chosen:
            stream.discard = av.stream.Discard.all
    return chosen


def _mp4_claims(content: bytes) -> tuple[int, float]:
    """An MP4's bytes and seconds, going by its boxes. It checks their counts of samples too."""
    at, samples, seconds = 0, 0, 0.0
    while at + 8 <= len(content):
        size, name = struct.unpack_from(">I4s", content, at)
        body = at + 8
        if size == 1:
            size, body = int.from_bytes(content[body : body + 8]), body + 8
        # It reaches to the end, or is no box but something that a camera has appended.
        if size < 8 or (at + size > len(content) and name not in _VITAL_BOXES):
            break
        if name == b"mvhd" and body + 32 <= len(content):
            rate, ticks = struct.unpack_from(">20xIq" if content[body] else ">12xIi", content, body)
            seconds = ticks / max(rate, 1)
        if name in _COUNTS_AT:
            count_at = body + _COUNTS_AT[name]
            samples += int.from_bytes(content[count_at : count_at + 4])
        if samples > len(content) or name == b"cmov":
            raise BadMedia("The video's header is compressed, or claims more frames than bytes.")
        at = body if name in _BOXES_OF_BOXES and at + size <= len(content) else at + size
    return at, seconds


def _segment_end(content: bytes) -> int:
    """Where a Matroska file ends. One that was recorded live does not say."""
    _, at = _element(content, 0)
    is_known, end = _element(content, at)
    return end if is_known and content.startswith(_SEGMENT, at) else 0


def _element(content: bytes, at: int) -> tuple[bool, int]:
    """For an element with a name of four bytes: whether it states its size, and where it ends."""
    width = 9 - int.from_bytes(content[at + 4 : at + 5]).bit_length()
    mask = (1 << 7 * width) - 1
    size = int.from_bytes(content[at + 4 : at + 4 + width]) & mask
    return size != mask, at + 4 + width + size
