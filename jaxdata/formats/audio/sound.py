"""One sound file, decoded by libsndfile and resampled by soxr."""

import functools
import math
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Self

import numpy as np

from jaxdata.formats.audio.containers import checked, flac_block_samples, with_flac_length
from jaxdata.formats.media import BadMedia
from jaxdata.indices import Array

RATES = range(1000, 1_000_001)
# A row of 1 GiB, or 4.6 hours at 16 kHz.
MOST_SAMPLES = 1 << 28
_VALUES_A_BLOCK = 1 << 20
# How far the resampler's filter reaches each way, in samples of the lower rate.
_FILTER_REACH = 256
# After a seek, these codecs need a stretch of sound to recover their state.
_SETTLING_SECONDS = {"MPEG_LAYER_III": 1.0, "OPUS": 0.5}
_UNKNOWN_LENGTH = (1 << 63) - 1


class Sound:
    """A file's sound at `rate`, for one read, in a context that turns errors into `BadMedia`.

    Args:
        content: The file.
        rate: The samples a second to which it is resampled.
        seconds: About how much of it will be read. Only speed depends on it.

    Attributes:
        length: Its count of samples at `rate`.
    """

    def __init__(self, content: bytes, rate: int, seconds: float) -> None:
        self._stored = stored = checked(content)
        self._seconds = seconds
        content = stored if isinstance(stored, bytes) else stored.from_frame(0)
        if content.startswith(b"OggS"):
            from jaxdata.formats.audio.ogg import Ogg

            self._ogg = Ogg(content)
        self.rate, self._file = rate, _opened(content, seconds)
        if self._file.frames == _UNKNOWN_LENGTH and self._file.format == "FLAC":
            with self:  # as an encoder leaves it that writes to a pipe
                count = sum(map(len, self._blocks(_UNKNOWN_LENGTH)))
            self._file = _opened(with_flac_length(content, count), seconds)
        self._own_rate, self._own_length = self._file.samplerate, self._file.frames
        self.length: int = -(-self._own_length * rate // self._own_rate)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._file.close()
        if isinstance(error, RuntimeError):
            raise _undecodable(error) from error

    def whole(self) -> Array:
        """Memory is taken as samples come, and not on the header's word."""
        if self.length > MOST_SAMPLES:
            self.check_whole()
        first, *others = self._resampled(0, self._own_length)
        return np.concatenate([first, *others])[: self.length] if others else first

    def check_whole(self) -> None:
        """Raises unless all of the sound is there, and fits in a row."""
        self._check_end()
        if self.length > MOST_SAMPLES:
            raise BadMedia(
                f"The sound lasts {self.length / self.rate / 3600:.1f} hours, which is too long to "
                "decode whole. Take a part of it with seconds=."
            )

    def _check_end(self) -> None:
        """Only a FLAC file must be decoded to show that it has its end."""
        if self._file.format != "FLAC" or not isinstance(self._stored, bytes):
            return
        # A seek into the last block makes libFLAC decode all those before it.
        count = min(2 * flac_block_samples(self._stored), self._own_length)
        with suppress(RuntimeError):
            self._file.seek(self._own_length - count)
            if len(self._file.read(count, "float32")) == count:
                return
        raise self._too_short()

    def _too_short(self) -> BadMedia:
        return BadMedia(
            f"The sound is cut short or damaged: its header says that it lasts "
            f"{self._own_length / self._own_rate:,.2f} seconds."
        )

    def read(self, start: int, out: Array) -> None:
        """Fills `out` with the samples from `start` on, and decodes little else."""
        own, rate = self._own_rate, self.rate
        reach = 0 if own == rate else _FILTER_REACH * own // min(own, rate)
        lead = reach + int(_SETTLING_SECONDS.get(self._file.subtype, 0) * own)
        # Only where a sample of each rate falls on the same instant can the resampler start.
        period = own // math.gcd(own, rate)
        first = max(start * own // rate - lead, 0) // period * period
        stop = min(-(-(start + len(out)) * own // rate) + reach, self._own_length)
        if own == rate and self._file.channels == 1 and self._file.subtype.startswith("PCM"):
            self._go_to(start)
            if self._file.buffer_read_into(out, "float32") < len(out):
                raise self._too_short()
        else:
            at = first * rate // own - start  # in `out`, before which the first samples fall
            for block in self._resampled(first, stop - first):
                place = out[max(at, 0) : max(at + len(block), 0)]
                place[:] = block[max(-at, 0) :][: len(place)]
                at += len(block)
        # Whether a truncated file is bad must not depend on the part that was drawn.
        if stop < self._own_length:
            self._check_end()

    def _go_to(self, sample: int) -> None:
        if sample:
            gap = sample - self._seek_before(sample)
            if gap < 0 or sum(map(len, self._blocks(gap))) < gap:
                raise self._too_short()
        elif self._file.subtype == "OPUS":
            self._file.seek(0)  # or a stream that starts late would keep the encoder's delay

    def _seek_before(self, sample: int) -> int:
        """Goes as near to one of the file's samples as can be done exactly, and says where."""
        if not isinstance(stored := self._stored, bytes):
            frames = sample // stored.frame_samples
            self._file.close()
            self._file = _opened(stored.from_frame(frames), self._seconds)
            return frames * stored.frame_samples
        if self._file.subtype == "VORBIS":
            sample = min(sample, self._ogg.furthest_vorbis_seek(self._own_length))
        return int(self._file.seek(sample)) if sample > 0 and self._file.can_seek else 0

    def _resampled(self, first: int, count: int) -> Iterator[Array]:
        """`count` of the file's samples from `first` on, at the wanted rate."""
        import soxr

        self._go_to(first)
        own, rate = self._own_rate, self.rate
        stream = None if own == rate else soxr.ResampleStream(own, rate, 1)
        for block in self._blocks(count):
            count -= len(block)
            yield stream.resample_chunk(block) if stream else block
        if count:
            raise self._too_short()
        if stream:  # soxr rounds the length, and silence makes up for what that leaves out.
            yield stream.resample_chunk(np.zeros(own // rate + 1, np.float32), last=True)

    def _blocks(self, count: int) -> Iterator[Array]:
        """Up to `count` of the file's next samples, as the mean of its channels."""
        file = self._file
        most = _VALUES_A_BLOCK * file.samplerate // max(file.samplerate, self.rate) // file.channels
        while count and len(block := file.read(min(count, max(most, 1)), "float32")):
            count -= len(block)
            if file.subtype in ("FLOAT", "DOUBLE") and not np.abs(block).max() < 1e30:
                raise BadMedia("The sound has samples that are not finite.")
            if block.ndim == 2:  # `mean` is several times slower along so short an axis.
                block = functools.reduce(np.add, block.T)
                block *= 1 / file.channels
            yield block


def _opened(content: bytes, seconds: float) -> Any:
    from jaxdata.formats.audio.reader import Reader

    try:
        file = Reader(content, seconds)
    except RuntimeError as error:
        raise _undecodable(error) from error
    if file.frames > 0 and file.samplerate in RATES:
        return file
    with file:
        raise BadMedia(f"The sound has {file.frames:,} samples, at {file.samplerate:,} a second.")


def _undecodable(error: RuntimeError) -> BadMedia:
    return BadMedia(f"The sound cannot be decoded: {getattr(error, 'error_string', error)}")
