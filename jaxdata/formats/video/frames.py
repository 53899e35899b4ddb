"""Decodes chosen frames of a video, and as few others as it can."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, TypeAlias

import av

from jaxdata.formats.media import BadMedia
from jaxdata.formats.video.containers import MOST_PIXELS, video_stream
from jaxdata.formats.video.timeline import (
    Choice,
    Timeline,
    all_packets,
    has_long_index,
    near_the_clip,
)
from jaxdata.indices import Indices

# The places in the choice that a frame fills, the frame, and its pixels' width over their height.
Frames: TypeAlias = Iterator[tuple[list[int], Any, float]]

_OPTIONS = {
    # Or FFmpeg guesses how far frames are reordered, and drops those that prove it wrong.
    "h264": {"strict": "strict"},
    # Or it would skip a damaged slice, and not mark the frame.
    "hevc": {"err_detect": "explode"},
}


def read_frames(content: bytes, choose: Choice) -> Frames:
    """The chosen frames. One may come twice, and then the second counts.

    Each way to find them is slower than the one before, and takes less on the container's word.
    """
    with video_stream(content) as (stream, claimed):
        locate = near_the_clip if has_long_index(stream) else all_packets
        if located := locate(stream, claimed, choose):
            with suppress(_Misled, av.FFmpegError):
                yield from _from_keyframes(stream, *located)
                return
    with video_stream(content) as (stream, claimed):
        timeline, numbers = all_packets(stream, claimed, choose)
        if not located:
            with suppress(_Misled, av.FFmpegError):
                yield from _from_keyframes(stream, timeline, numbers)
                return
        yield from _from_the_start(stream, timeline, numbers)


class _Misled(Exception):
    """The container's times or keyframes are not the stream's, or the stream is damaged."""


def _decoder_of(stream: Any) -> Any:
    decoder = stream.codec_context
    if decoder.is_open:
        decoder.flush_buffers()
        decoder.skip_frame = "DEFAULT"
        return decoder
    decoder.thread_count = 1  # The loader has the threads, each with a clip of its own.
    decoder.options = {"max_pixels": str(MOST_PIXELS), **_OPTIONS.get(decoder.name, {})}
    decoder.open()
    return decoder


def _aspect(stream: Any) -> float:
    """The container's word comes first. The decoder knows the stream's once it has a frame."""
    aspect = float(stream.sample_aspect_ratio or stream.codec_context.sample_aspect_ratio or 1)
    return aspect if 1 / 16 <= aspect <= 16 else 1.0


def _places_by(keys: Iterable[int]) -> dict[int, list[int]]:
    places: dict[int, list[int]] = {}
    for place, key in enumerate(keys):
        places.setdefault(key, []).append(place)
    return places


def _from_keyframes(stream: Any, timeline: Timeline, numbers: list[int]) -> Frames:
    decoder, aspect = _decoder_of(stream), 0.0
    # Times may repeat, so each packet gets its rank for one, which the decoder hands on.
    ranks = timeline.times.argsort(kind="stable").argsort().tolist()
    chosen = timeline.shown[numbers]
    wanted = _places_by(ranks[place] for place in chosen.tolist())
    # Times that only rise may hide reordering, which the next frames would then show.
    is_doubtful = decoder.name in ("h264", "hevc") and ranks == list(range(len(ranks)))
    may_skip, skips = _may_skip(decoder) and not is_doubtful, False
    for span in _spans(timeline, chosen, 2 if is_doubtful else 0):
        latest, first = -1, ranks[span.start]
        for packet, rank in [*zip(timeline.packets[span], ranks[span], strict=True), (None, 0)]:
            if packet is not None:
                packet.pts = rank
                if may_skip and skips == (rank in wanted):
                    skips = not skips
                    decoder.skip_frame = "NONREF" if skips else "DEFAULT"
            for frame in decoder.decode(packet):
                shown = frame.pts
                if shown is None or shown <= latest:
                    raise _Misled
                latest = shown
                if shown < first:  # It may need frames from before the span's keyframe.
                    continue
                if frame.is_corrupt:
                    raise _Misled
                if shown in wanted:
                    aspect = aspect or _aspect(stream)
                    yield wanted.pop(shown), frame, aspect
        decoder.flush_buffers()
    if wanted:
        raise _Misled


def _spans(timeline: Timeline, places: Indices, extra: int) -> list[slice]:
    """The packets to decode: from a keyframe to each of `places`, and `extra` more."""
    spans: list[slice] = []
    keys = timeline.keys_before(places).tolist()
    for start, place in sorted(zip(keys, places.tolist(), strict=True)):
        stop = min(place + 1 + extra, len(timeline.packets))
        if spans and start <= spans[-1].stop:
            joined = spans.pop()
            start, stop = joined.start, max(stop, joined.stop)
        spans.append(slice(start, stop))
    return spans


def _may_skip(decoder: Any) -> bool:
    """Whether the frames that are marked as no reference really are none.

    In HEVC they may serve higher temporal layers, whose count is in the configuration record.
    """
    if decoder.name != "hevc":
        return bool(decoder.name == "h264")
    record = decoder.extradata or b""
    return len(record) > 21 and record[0] == 1 and record[21] >> 3 & 7 == 1


def _from_the_start(stream: Any, timeline: Timeline, numbers: list[int]) -> Frames:
    """Counts the frames as they come out, which trusts neither times nor keyframes."""
    decoder, wanted, number = _decoder_of(stream), _places_by(numbers), 0
    for place, packet in enumerate([*timeline.packets, None]):
        if packet is not None:
            packet.pts = place
        for frame in decoder.decode(packet):
            if frame.pts is None or timeline.times[frame.pts] < timeline.times[0]:
                continue
            if frame.is_corrupt:
                raise BadMedia(f"The video is damaged at frame {number:,}.")
            if number in wanted:
                yield wanted.pop(number), frame, _aspect(stream)
            if not wanted:
                return
            number += 1
    raise BadMedia(f"The video is damaged: {number:,} of {len(timeline.shown):,} frames decode.")
