"""Sound as a picture: time from left to right, and frequency from the bottom up."""

from typing import Any

import numpy as np

from jaxdata.indices import Array
from jaxdata.rendering import brief, printable

_WINDOW = 512
_FRAMES = 400
_DECIBELS = 80
_MOST_CHANNELS = 2
_USUAL_BANDS = (40, 64, 80, 128)


def spectrogram(value: Any, length: int | None, rate: int | None) -> tuple[Array, str]:
    """Levels from 0 to 1, with NaN for what follows `length`, and a few words on them."""
    given = np.asarray(value)
    if given.ndim not in (1, 2) or given.dtype.kind in "OSUT":
        raise ValueError(
            "A sound is an array of samples, or of (frames, bands). Decode files with "
            f"jd.decode_audio. This is neither: {printable(brief(value))}"
        )
    values = np.nan_to_num(given.astype(np.float32))
    values = values.T if values.ndim == 2 and _has_time_last(*values.shape) else values
    length = len(values) if length is None else min(length, len(values))
    if values.ndim == 2 and values.shape[1] > _MOST_CHANNELS:
        times, real = np.arange(len(values)), values[: max(length, 1)]
        levels, words = (values - real.min()) / (np.ptp(real) or 1), f"{length:,} frames"
    else:
        times = np.arange(_FRAMES) * len(values) // _FRAMES
        levels = _levels(values.mean(axis=1) if values.ndim == 2 else values, times)
        words = f"{length / rate:.2f} s, to {rate / 2000:g} kHz" if rate else f"{length:,} samples"
    return np.where(times[:, None] < length, levels.clip(0, 1), np.nan).T[::-1], words


def _has_time_last(rows: int, columns: int) -> bool:
    """Time is the longer axis, unless only that has a usual count of bands, as in a short sound."""
    if min(rows, columns) > _MOST_CHANNELS and (rows in _USUAL_BANDS) != (columns in _USUAL_BANDS):
        return rows in _USUAL_BANDS
    return rows < columns


def _levels(samples: Array, times: Array) -> Array:
    windows = np.pad(samples, _WINDOW // 2)[times[:, None] + np.arange(_WINDOW)]
    decibels = 20 * np.log10(np.abs(np.fft.rfft(windows * np.hanning(_WINDOW))) + 1e-9)
    levels: Array = 1 + (decibels - max(decibels.max(), -_DECIBELS)) / _DECIBELS
    return levels
