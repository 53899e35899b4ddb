"""Which columns hold pictures, sounds, masks, boxes and captions, by their names and content."""

import re
from collections.abc import Callable, Container
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdata.core.batches import column_name, is_plain_list
from jaxdata.display.columns import Columns
from jaxdata.formats.images.headers import is_encoded_image

CHANNELS = (1, 3, 4)
# Below this, a matrix is more likely boxes or joints than a picture.
_LEAST_SIDE = 5
_LEAST_SAMPLES = 256

_IMAGE_NAME = re.compile("image|img|pixel|photo|picture", re.IGNORECASE)
_BOXES = {"box", "boxes", "bbox", "bboxes", "xyxy"}
_DERIVED = _BOXES | {"extent", "visible", "size", "shape", "embedding", "embeddings"}
_MASKS = {"mask", "masks", "seg", "segmentation", "annotation", "label", "labels", "trimap"}
_MASKS |= {"semantic", "instance", "instances", "panoptic"}
_MAPS = {"depth", "disparity"}
_CLIPS = {"video", "clip", "frames"}
_SOUNDS = {"audio", "sound", "speech", "wav", "wave", "waveform"}
_SPECTRA = {"mel", "mels", "logmel", "spectrogram", "fbank"}
_CAPTIONS = {"caption", "text", "txt", "sentence", "transcript", "transcription", "prompt"}
_CAPTIONS |= {"instruction"}
_CLASSES = {"label", "labels", "class", "classes", "category", "categories"}


def words_in(name: str) -> list[str]:
    return re.findall("[a-z]+", name.lower()) or [""]


def _having(columns: Columns, test: Callable[[str, Any], bool]) -> list[str]:
    return [name for name, rows in columns.items() if any(test(name, row) for row in rows)]


def _is_numbers(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind not in "OSUT"


def is_one_example(data: Any) -> bool:
    """Whether it has a lone number or text, or a lone picture, where a batch has rows of them."""

    def tells(name: str, leaf: Any) -> bool:
        shape: tuple[int, ...] = getattr(leaf, "shape", ())
        if len(shape) != 3 or words_in(name)[-1] in _DERIVED:
            return isinstance(leaf, np.generic | bytes | str)
        is_named = leaf is data or _IMAGE_NAME.search(name)
        return bool(is_named) and shape[2] in CHANNELS and min(shape[:2]) >= _LEAST_SIDE

    leaves = jax.tree.leaves_with_path(data, is_leaf=is_plain_list)
    return any(tells(column_name(path), leaf) for path, leaf in leaves)


def picture_columns(columns: Columns) -> list[str]:
    """Those of pictures and clips, the likeliest first. Some may be masks."""
    found = _having(columns, _is_picture)
    return sorted(found, key=lambda name: (name != "image", not _IMAGE_NAME.search(name)))


def sound_columns(columns: Columns, known: Container[str]) -> list[str]:
    """Those of samples or of spectrograms."""
    return _having(columns, lambda name, value: _is_sound(name, value, name in known))


def _is_picture(name: str, value: Any) -> bool:
    if not _is_numbers(value):
        if isinstance(value, list | np.ndarray):
            return any(_is_picture(name, item) for item in value[:1])
        return is_encoded_image(value)
    is_named = bool(_IMAGE_NAME.search(name))
    if words_in(name)[-1] in _DERIVED or not value.size:
        return False
    if value.ndim in (3, 4) and {value.shape[0], value.shape[-3], value.shape[-1]} & {*CHANNELS}:
        return is_named or sorted(value.shape)[-2] >= _LEAST_SIDE
    if value.ndim == 2:
        is_named |= words_in(name)[-1] in _MAPS
        return is_named or (value.dtype == np.uint8 and min(value.shape) >= _LEAST_SIDE)
    return is_gray_clip(name, value)


def is_gray_clip(name: str, value: Any) -> bool:
    has_no_channels = value.ndim == 3 and not {value.shape[0], value.shape[2]} & {*CHANNELS}
    return has_no_channels and words_in(name)[-1] in _CLIPS


def _is_sound(name: str, value: Any, is_known: bool) -> bool:
    if not (_is_numbers(value) and value.ndim in (1, 2) and value.size >= _LEAST_SAMPLES):
        return False
    words = set() if words_in(name)[-1] in _DERIVED else set(words_in(name))
    if value.ndim == 2 and (words & _SPECTRA or name == "input_features"):
        return True
    return bool(is_known or words & _SOUNDS) and (
        value.dtype == np.int16 or jnp.issubdtype(value.dtype, jnp.floating)
    )


def _is_named_mask(name: str) -> bool:
    return not _MASKS.isdisjoint(words_in(name.rpartition("/")[2]))


def mask_columns(columns: Columns) -> list[str]:
    """Those that are masks if they have the size of a picture."""

    def is_mask(name: str, value: Any) -> bool:
        if not _is_numbers(value):
            return _is_named_mask(name) and _is_picture(name, value)
        is_labels = value.ndim == 2 and value.dtype.kind in "bi" and not _is_picture(name, value)
        return value.ndim >= 2 and (_is_named_mask(name) or is_labels)

    return _having(columns, is_mask)


def box_columns(columns: Columns) -> list[str]:
    def is_boxes(name: str, value: Any) -> bool:
        is_named = words_in(name)[-1] in _BOXES or f"{name}_visible" in columns
        return is_named and _is_numbers(value) and value.shape[-1:] == (4,)

    return _having(columns, is_boxes)


def box_label_column(columns: Columns, boxes: str) -> str | None:
    """A column of classes that has one for each box, and lies beside the boxes if there are two."""

    def count_of(row: Any) -> tuple[int, ...]:
        return np.shape(row)[-2:-1] if np.size(row) else (0,)

    def fits(name: str) -> bool:
        pairs = zip(columns[name], columns[boxes], strict=True)
        return all(np.shape(labels) == count_of(each) for labels, each in pairs)

    named = [name for name in columns if _CLASSES.intersection(words_in(name)) and fits(name)]
    folder = boxes.rpartition("/")[0]
    return min(named, key=lambda name: (name.rpartition("/")[0] != folder, name), default=None)


def caption_column(columns: Columns) -> str | None:
    found = _having(
        columns, lambda n, v: isinstance(v, str | bytes) and words_in(n)[-1] in _CAPTIONS
    )
    return min(found, key=len, default=None)
