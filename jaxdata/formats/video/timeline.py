"""Finds the packets of numbered frames, without decoding any."""

from collections.abc import Callable, Iterator
from itertools import islice
from operator import attrgetter
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from jaxdata.formats.media import BadMedia
from jaxdata.indices import Array, Indices, starts_of

# From the count of a video's frames, the numbers of those that are wanted, which never fall.
Choice: TypeAlias = Callable[[int], list[int]]

# No frame is stored this far from where it is shown.
_MOST_REORDERED = 64
# In a shorter video, going through all packets is as quick as seeking.
_LEAST_SOUGHT = 512
_KEY, _DISCARD = 1, 2  # an index entry's flags
_SUSPECT_SECONDS = 3600


class Timeline(NamedTuple):
    """Some packets, in the order in which they are stored. The first is a keyframe.

    Attributes:
        times: When each is shown.
        keys: The places of the keyframes.
        shown: The places of the frames that a player shows, in the order in which it does.
    """

    packets: list[Any]
    times: Indices
    keys: Indices
    shown: Indices

    @classmethod
    def of(cls, packets: list[Any], is_start: bool = True) -> "Timeline":
        keys = np.flatnonzero(_each(packets, "is_keyframe", bool))
        if not len(keys):
            raise BadMedia("The file has no picture: its video has no keyframe.")
        packets, keys = packets[keys[0] :], keys - keys[0]
        try:
            times = _each(packets, "pts", np.int64)
        except TypeError:
            raise BadMedia("The video is damaged: a frame has no time.") from None
        # An edit list hides frames. And those shown before the first keyframe may need frames
        # from before the point where the video was cut out of another.
        is_shown = ~_each(packets, "is_discard", bool) & ((times >= times[0]) | (not is_start))
        order = times.argsort(kind="stable")
        return cls(packets, times, keys, order[is_shown[order]])

    def keys_before(self, places: Indices) -> Indices:
        """Where to start decoding. In an open GOP, a frame may be shown before its keyframe."""
        numbers = self.keys.searchsorted(places, "right") - 1
        is_leading = self.times[places] < self.times[self.keys[numbers]]
        return self.keys[np.maximum(numbers - is_leading, 0)]


def _each(items: Any, name: str, dtype: Any) -> Array:
    return np.fromiter(map(attrgetter(name), items), dtype, len(items))


def _packets(stream: Any) -> Iterator[Any]:
    return filter(attrgetter("size"), stream.container.demux(stream))


def all_packets(stream: Any, claimed: float, choose: Choice) -> tuple[Timeline, list[int]]:
    """All packets, and the places in `shown` of the chosen frames.

    `claimed` is the seconds that the file says it lasts.
    """
    timeline = Timeline.of(packets := list(_packets(stream)))
    if not len(timeline.shown):
        raise BadMedia("The file has no picture: none of its frames is shown.")
    if packets[-1].is_corrupt or (_is_mp4(stream) and len(packets) < len(stream.index_entries)):
        raise BadMedia(f"The video is cut short or damaged after {len(packets):,} frames.")
    last = timeline.packets[timeline.shown[-1]]
    _check_duration(stream, claimed, last.pts + (last.duration or 0))
    return timeline, choose(len(timeline.shown))


def _is_mp4(stream: Any) -> bool:
    return "mp4" in stream.container.format.name


def _check_duration(stream: Any, claimed: float, end: int) -> None:
    """The sound may go on for longer than the picture, but not for hours."""
    seconds = end * float(stream.time_base or 0)
    if claimed > 2 * seconds + _SUSPECT_SECONDS:
        raise BadMedia(
            f"The video is cut short or damaged: its header says that it lasts "
            f"{claimed / 3600:,.1f} hours, and its frames end after {seconds:,.1f} seconds."
        )


def near_the_clip(stream: Any, claimed: float, choose: Choice) -> tuple[Timeline, list[int]] | None:
    """As `all_packets`, but only those near the chosen frames, if an MP4's index leads to them.

    The index says which frames are shown but not in which order. That is settled among neighbours.
    """
    entries = stream.index_entries
    flags = _each(entries, "flags", np.int64)
    before = starts_of(flags & _DISCARD == 0)  # how many frames are shown before each entry
    head = list(islice(_packets(stream), _MOST_REORDERED))
    if not before[-1] or len(Timeline.of(head).shown) != before[len(head)]:
        return None
    if entries[-1].pos + entries[-1].size > stream.container.size:
        return None
    _check_duration(stream, claimed, entries[-1].timestamp)
    numbers = choose(int(before[-1]))
    keys = np.flatnonzero(flags & _KEY)
    key = int(keys[before[keys] <= numbers[0] - _MOST_REORDERED].max(initial=0))
    stream.container.seek(entries[key].timestamp, stream=stream)
    packets = _packets(stream)
    if (first := next(packets, None)) is None or first.dts is None:
        return None
    start = entries.search_timestamp(first.dts, any_frame=True)
    if not 0 <= start <= key or entries[start].pos != first.pos:
        return None
    stop = min(int(before.searchsorted(numbers[-1] + _MOST_REORDERED)), len(flags))
    timeline = Timeline.of([first, *islice(packets, stop - start - 1)], is_start=False)
    if (len(timeline.packets), len(timeline.shown)) != (stop - start, before[stop] - before[start]):
        return None
    return timeline, [number - int(before[start]) for number in numbers]


def has_long_index(stream: Any) -> bool:
    return _is_mp4(stream) and len(stream.index_entries) >= _LEAST_SOUGHT
