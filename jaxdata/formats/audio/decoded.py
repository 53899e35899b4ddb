"""The view that turns a column of sound files into samples."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any, Literal, TypeAlias

import jax
import numpy as np

from jaxdata.core.batches import Batch, objects
from jaxdata.core.request import Request
from jaxdata.core.selection import Selection, selected_names
from jaxdata.core.source import ENDLESS, Source, source_of, tree_of
from jaxdata.core.view import View
from jaxdata.errors import import_extra, one_of, whole_number
from jaxdata.formats.audio.lengths import KeptLengths
from jaxdata.formats.audio.sound import MOST_SAMPLES, RATES, Sound
from jaxdata.formats.images.columns import with_columns, with_node
from jaxdata.formats.media import MediaView
from jaxdata.formats.sharded import OBJECT_ROW
from jaxdata.indices import Array, Indices
from jaxdata.runtime.buffers import empty
from jaxdata.runtime.lazy import cached_property
from jaxdata.views.dataset import Dataset
from jaxdata.views.substitute import OnError

Crop: TypeAlias = Literal["center", "start", "random"]


def decode_audio(
    dataset: Dataset,
    rate: int | None = None,
    *,
    seconds: float | None = None,
    crop: Crop = "center",
    column: str = "audio",
    on_error: OnError = "raise",
) -> Dataset:
    """The dataset with a column of WAV, FLAC, MP3 or Ogg files turned into mono float32 samples.

    The samples are the mean of the channels, with full scale at 1. It needs the extra `audio`.

    Args:
        dataset: Any dataset that holds a file's bytes a row. Bare files become `{column: ...}`.
        rate: The samples a second of the result. By default, what Hugging Face's `Audio` declares.
        seconds: Cuts or pads each sound to this, and adds `<column>_length`, the count of samples
            before the padding. Without it, the column is ragged, for `buckets` or `pad`.
        crop: Which part of a longer sound is kept: "center", "start", or "random" for a new draw
            each epoch. Each call draws for itself, so the random parts of two columns differ.
        column: The column's name. Join the names of nested columns with "/".
        on_error: "substitute" puts a good row in place of one whose sound cannot be decoded.

    Examples:
        >>> import soundfile
        >>> soundfile.write("silence.flac", np.zeros((22_050, 2)), 44_100)
        >>> jd.decode_audio(jd.files("*.flac"), 16_000)[0]["audio"].shape
        (8000,)
        >>> example = jd.decode_audio(jd.files("*.flac"), 16_000, seconds=1)[0]
        >>> example["audio"].shape, int(example["audio_length"])
        ((16000,), 8000)
    """
    one_of("crop", crop, "center", "start", "random")
    child = source_of(dataset)
    rate = _declared_rate(child, column) if rate is None else whole_number("rate", rate)
    if rate not in RATES:
        raise ValueError(
            f"rate is in samples a second, from {RATES[0]:,} to {RATES[-1]:,}, not {rate}."
        )
    if seconds is None and crop != "center":
        raise ValueError(f"crop={crop!r} needs a duration, as in seconds=10.")
    width = None if seconds is None else _samples_in(seconds, rate)
    for module in ("soundfile", "soxr"):
        import_extra(module, "audio")
    decoded = DecodedAudio(_without_cast(child, column), column, rate, width, crop)
    return decoded.as_dataset(on_error)


def _samples_in(seconds: Any, rate: int) -> int:
    is_number = isinstance(seconds, Real) and not isinstance(seconds, bool)
    if not (is_number and math.isfinite(seconds) and 1 <= round(seconds * rate) <= MOST_SAMPLES):
        raise ValueError(
            f"seconds must be a number that gives 1 to {MOST_SAMPLES:,} samples, not {seconds!r}."
        )
    return round(float(seconds) * rate)


def _declared_rate(source: Source, column: str) -> int:
    tables = [node for node in tree_of(source) if hasattr(node, "sampling_rate")]
    rates = sorted({table.sampling_rate(column) for table in tables} - {None})
    if len(rates) != 1:
        found = f"the sampling rates {rates}" if rates else "no sampling rate"
        raise ValueError(
            f"The data declares {found} for column {column!r}. "
            "Say which you want, as in decode_audio(dataset, 16_000)."
        )
    return int(rates[0])


def _without_cast(source: Source, column: str) -> Source:
    """A Hugging Face dataset refuses to give bytes where its features promise a sampling rate."""
    if hasattr(source, "leaving_sound_to_us"):
        lenient: Source = source.leaving_sound_to_us(column)
        return lenient
    children = tuple(_without_cast(child, column) for child in source.children)
    is_changed = any(new is not old for new, old in zip(children, source.children, strict=True))
    return source.with_children(children) if is_changed and isinstance(source, View) else source


class DecodedAudio(MediaView):
    """`width` is the count of samples in each row, or `None` for ragged rows."""

    call = "decode_audio"

    def __init__(
        self, child: Source, column: str, rate: int, width: int | None, crop: Crop
    ) -> None:
        super().__init__(child, column)
        self.rate, self.width, self.crop = rate, width, crop
        self.random = crop == "random"
        if width and self.path:
            self._check_room_for_length()

    def _check_room_for_length(self) -> None:
        if not all(isinstance(step, jax.tree_util.DictKey) for step in self.path):
            raise TypeError(f"seconds needs examples that are dicts, for '{self.column}_length'.")
        if f"{self.column}_length" in selected_names(self.child.spec, list(self.child.spec)):
            raise ValueError(
                f"seconds adds the column '{self.column}_length', which the examples have already. "
                "Leave it out with select."
            )

    def key(self) -> tuple[Any, ...]:
        return "decode_audio-1", self.column, self.rate, self.width, self.crop

    def combine(self, batches: list[Batch], request: Request) -> Batch:
        [batch] = batches
        with request.report.stage("decode"):
            if self.width is None:
                return self._with_sound(batch, objects(self.each(batch, self._whole)))
            out = empty((len(request), self.width), np.float32)
            keys = request.random_keys(self.ordinal).tolist() if self.random else [0] * len(out)
            filled = self.each(batch, lambda row, data: self._fill(out[row], data, keys[row]))
            return self._with_sound(batch, out, np.fromiter(filled, np.int32))

    def _whole(self, _: int, content: bytes) -> Array:
        with Sound(content, self.rate, math.inf) as sound:
            return sound.whole()

    def _fill(self, out: Array, content: bytes, key: int) -> int:
        with Sound(content, self.rate, len(out) / self.rate) as sound:
            count = min(sound.length, len(out))
            spare = sound.length - count
            starts = {"start": 0, "center": spare // 2, "random": key * (spare + 1) >> 64}
            sound.read(starts[self.crop], out[:count])
        out[count:] = 0
        return count

    def _with_sound(self, tree: Any, samples: Any, length: Any = None) -> Any:
        if length is None:
            return with_node(tree, self.path, samples) if self.path else {self.column: samples}
        name = self.path[-1].key if self.path else self.column
        return with_columns(tree, [self.path], {name: samples, f"{name}_length": length})

    @cached_property
    def spec(self) -> Any:
        if self.width is None:
            return self._with_sound(self.child.spec, OBJECT_ROW)
        samples = jax.ShapeDtypeStruct((self.width,), np.float32)
        return self._with_sound(self.child.spec, samples, jax.ShapeDtypeStruct((), np.int32))

    def select_columns(self, columns: Sequence[str]) -> Source:
        if self.width is None or not self.path:
            return super().select_columns(columns)
        added = f"{self.column}_length"
        names = {self.column if n == added else n for n in selected_names(self.spec, columns)}
        return super().select_columns(Selection(sorted(names), self.child.spec))

    def lengths(self, indices: Indices) -> Indices | None:
        if self.width or self.mixture or self.size == ENDLESS or self._kept.source.random_steps:
            return None
        return self._kept.take(indices)

    @cached_property
    def _kept(self) -> KeptLengths:
        return KeptLengths(self.files_alone, self.column, self.rate)
