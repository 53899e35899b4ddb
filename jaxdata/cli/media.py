"""Finds the images, sounds and videos in a dataset's columns, and decodes them to check them."""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from jaxdata.display.columns import by_name
from jaxdata.errors import DataError, import_extra
from jaxdata.formats.audio.containers import checked
from jaxdata.formats.audio.sound import RATES, Sound
from jaxdata.formats.image_folder import IMAGE_NAME
from jaxdata.formats.images import decode_rgb
from jaxdata.formats.images.headers import is_encoded_image
from jaxdata.formats.images.pixels import Unsupported
from jaxdata.formats.media import BadMedia
from jaxdata.views.dataset import Dataset

_ROWS_TRIED = 16
_SOUND_START = re.compile(rb"RIFF....WAVE|fLaC|OggS\0|ID3[\x02-\x04]\0", re.DOTALL)
_MP3_FRAME = re.compile(rb"\xff[\xe2\xe3\xf2\xf3\xfa\xfb]")
# Sound alone and some images come in MP4's boxes too.
_VIDEO_START = re.compile(rb"\x1a\x45\xdf\xa3|....ftyp(?!M4[ABP]|hei|mif|avi)", re.DOTALL)


class Medium(NamedTuple):
    """A kind of file. `decode` goes through all of one, and raises a ValueError if it is bad."""

    recognizes: Callable[[bytes], object]
    file_name: re.Pattern[str]
    decode: Callable[[bytes], None]


def _decode_image(content: bytes) -> None:
    with suppress(Unsupported):  # It is whole, and its user has another decoder.
        decode_rgb(content)


def _is_sound(content: bytes) -> bool:
    if _MP3_FRAME.match(content):  # as raw pixels or numbers may start
        with suppress(BadMedia):
            return bool(checked(content))
    return bool(_SOUND_START.match(content))


def _decode_sound(content: bytes) -> None:
    for module in ("soundfile", "soxr"):
        import_extra(module, "audio")
    with Sound(content, RATES[0], math.inf) as sound:  # The lowest rate takes the least memory.
        sound.whole()


def _decode_video(content: bytes) -> None:
    import_extra("av", "video")
    from jaxdata.formats.video.frames import read_frames

    for _ in read_frames(content, lambda count: list(range(count))):
        pass


IMAGE = Medium(is_encoded_image, IMAGE_NAME, _decode_image)
SOUND = Medium(_is_sound, re.compile(r"(?i)\.(wav|flac|mp3|ogg|opus)$"), _decode_sound)
VIDEO = Medium(_VIDEO_START.match, re.compile(r"(?i)\.(mp4|mov|webm|mkv)$"), _decode_video)
_MEDIA = IMAGE, SOUND, VIDEO


def medium_of(value: Any) -> Medium | None:
    """What a file holds, going by its first bytes."""
    return next((m for m in _MEDIA if isinstance(value, bytes) and m.recognizes(value)), None)


def medium_named(path: str) -> Medium | None:
    return next((medium for medium in _MEDIA if medium.file_name.search(path)), None)


def files_in(value: Any, place: tuple[int, ...] = ()) -> Iterator[tuple[tuple[int, ...], Any]]:
    """A row's one file or those in its lists, each with its place. A list may have gaps."""
    if isinstance(value, list) or (isinstance(value, np.ndarray) and value.dtype == object):
        for number, item in enumerate(value):
            yield from () if item is None else files_in(item, (*place, number))
    else:
        yield place, value


def media_columns(dataset: Dataset, *, in_lists: bool = True) -> dict[str, Medium]:
    """The columns that hold such files in their first rows."""
    found: dict[str, Medium] = {}
    for index in range(min(len(dataset), _ROWS_TRIED)):
        with suppress(DataError):  # It comes again when the row is read in earnest.
            for name, [value] in by_name(dataset.get_batch([index])).items():
                for place, content in files_in(value):
                    if name not in found and (in_lists or not place) and (m := medium_of(content)):
                        found[name] = m
    return dict(sorted(found.items()))
