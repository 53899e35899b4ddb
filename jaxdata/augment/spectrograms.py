"""Whisper's log-mel spectrogram, and SpecAugment."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxdata.augment.checks import array_of, floating, share
from jaxdata.augment.draws import below, unfused, uniform
from jaxdata.augment.meshes import on_any_mesh
from jaxdata.augment.random import stretches
from jaxdata.errors import whole_number


@on_any_mesh
def log_mel(
    audio: ArrayLike,
    lengths: ArrayLike | None = None,
    *,
    rate: int = 16000,
    mels: int = 80,
    window: int = 400,
    hop: int = 160,
    dtype: DTypeLike = jnp.float32,
) -> Any:
    """Whisper's log-mel spectrogram, of shape (batch, samples // hop, mels).

    Args:
        audio: Mono sound, as floats from -1 to 1 of shape (batch, samples).
        lengths: The samples in each row. What follows them counts as silence, and the result is
            (features, lengths in frames).
        rate: The samples in a second. The bands reach from 0 to half of it.
        mels: The number of bands.
        window: The samples that a frame is computed from.
        hop: The samples between one frame and the next.
        dtype: The float type of the result.

    Examples:
        >>> jd.augment.log_mel(np.zeros((2, 1600), np.float32)).shape
        (2, 10, 80)
    """
    advice = "Give decode_audio seconds=, or pad the sounds with jd.pad or jd.buckets."
    samples = array_of(audio, (2,), "mono sound of shape (batch, samples)", advice)
    if not jnp.issubdtype(samples.dtype, jnp.floating):
        raise TypeError(
            f"log_mel needs floats from -1 to 1, not {samples.dtype}. Divide int16 by 32768."
        )
    settings = {"rate": rate, "mels": mels, "window": window, "hop": hop}
    sizes = [whole_number(name, value, 1) for name, value in settings.items()]
    if samples.shape[1] < hop:
        raise ValueError(f"A row of {samples.shape[1]} samples holds no frame of hop={hop}.")
    counts = _lengths(lengths, samples)
    features = _log_mel(samples, counts, *sizes).astype(floating(dtype))
    if lengths is None:
        return features
    return features, jnp.minimum(-(-counts // hop), features.shape[1])


@functools.partial(jax.jit, static_argnums=(2, 3, 4, 5))
def _log_mel(samples: Array, lengths: Array, rate: int, mels: int, window: int, hop: int) -> Array:
    count, size = samples.shape
    samples = jnp.where(jnp.arange(size) < lengths[:, None], samples, 0).astype(jnp.float32)
    # Frames are put together from whole hops, which needs no gather.
    frames, hops = size // hop, -(-window // hop)
    padded = jnp.pad(samples, [(0, 0), (window // 2, hops * hop)], "reflect")
    blocks = padded[:, : (frames + hops - 1) * hop].reshape(count, -1, hop)
    windows = jnp.concatenate([blocks[:, first : first + frames] for first in range(hops)], 2)
    # XLA splits a product among the devices, but gathers the whole batch for an FFT.
    parts = jnp.matmul(windows[..., :window], _fourier_basis(window), precision="highest")
    real, imaginary = jnp.split(parts, 2, axis=2)
    power = real * real + imaginary * imaginary
    bands = jnp.matmul(power, _mel_filters(rate, mels, window), precision="highest")
    levels = jnp.log10(jnp.maximum(bands, 1e-10))
    return (jnp.maximum(levels, levels.max((1, 2), keepdims=True) - 8) + 4) / 4


def _fourier_basis(window: int) -> Any:
    """The real and then the imaginary parts of the transform, under a periodic Hann window."""
    basis = np.fft.rfft(np.diag(np.hanning(window + 1)[:-1]))
    return np.concatenate([basis.real, basis.imag], 1).astype(np.float32)


def _mel_filters(rate: int, mels: int, window: int) -> Any:
    """Triangles of equal area on Slaney's scale, which is linear below 1 kHz, or 15 mels."""
    growth, top = np.log(6.4) / 27, rate / 2000
    points = np.linspace(0, 15 * top if top < 1 else 15 + np.log(top) / growth, mels + 2)
    corners = 1000 * np.where(points < 15, points / 15, np.exp(growth * (points - 15)))
    low, peak, high = corners[:-2], corners[1:-1], corners[2:]
    hertz = np.fft.rfftfreq(window, 1 / rate)[:, None]
    heights = np.minimum((hertz - low) / (peak - low), (high - hertz) / (high - peak))
    return (np.maximum(heights, 0) * 2 / (high - low)).astype(np.float32)


@on_any_mesh
def spec_augment(
    features: ArrayLike,
    key: Array,
    lengths: ArrayLike | None = None,
    *,
    time_masks: int = 2,
    time_width: int = 100,
    time_share: float = 1.0,
    frequency_masks: int = 2,
    frequency_width: int = 27,
    fill: float = 0.0,
) -> Array:
    """SpecAugment: hides random stretches of frames and of bands. It does not warp time.

    Args:
        features: (batch, frames, bands), as `log_mel` makes.
        key: A JAX random key, from which each example gets its own draw.
        lengths: The frames in each row. Masks lie within them, and the padding stays as it is.
        time_masks: The number of stretches of frames, which may overlap.
        time_width: The most frames in one. Each width from 0 up is as likely.
        time_share: The most frames in one, as a share of the row's length.
        frequency_masks: The number of stretches of bands.
        frequency_width: The most bands in one.
        fill: What the stretches are set to.
    """
    rows = array_of(features, (3,), "features of shape (batch, frames, bands)", "Call log_mel.")
    counts = (
        whole_number("time_masks", time_masks),
        whole_number("frequency_masks", frequency_masks),
    )
    widths = (
        whole_number("time_width", time_width),
        whole_number("frequency_width", frequency_width),
    )
    most = share("time_share", time_share)
    return _mask(rows, key, _lengths(lengths, rows), most, fill, counts, widths)  # type: ignore[no-any-return]


@functools.partial(jax.jit, static_argnums=(5, 6))
def _mask(
    rows: Array,
    key: Array,
    lengths: Array,
    time_share: float,
    fill: float,
    counts: tuple[int, int],
    widths: tuple[int, int],
) -> Array:
    def masked(axis: int, room: Array | int, widest: Array | int) -> Array:
        def place(draws: Array) -> Array:
            sizes = below(draws[:, 0::2], jnp.minimum(widest, widths[axis]) + 1)
            starts = below(draws[:, 1::2], room - sizes + 1)
            return stretches(starts, sizes, rows.shape[axis + 1]).any(1)

        return unfused(place, uniform(key, f"spectrum {axis}", len(rows), 2 * counts[axis]), key)

    _, frames, bands = rows.shape
    room = lengths[:, None]
    hidden = masked(0, room, (time_share * room).astype(jnp.int32))[:, :, None]
    hidden |= masked(1, bands, bands)[:, None] & (jnp.arange(frames) < room)[:, :, None]
    return jnp.where(hidden, jnp.asarray(fill, rows.dtype), rows)


def _lengths(lengths: ArrayLike | None, rows: Array) -> Array:
    count, size = rows.shape[:2]
    given = jnp.full(count, size) if lengths is None else jnp.asarray(lengths)
    if given.shape != (count,) or not jnp.issubdtype(given.dtype, jnp.integer):
        raise ValueError(
            f"lengths must be an integer for each of the {count} rows, not "
            f"{given.dtype}{list(given.shape)}."
        )
    return jnp.clip(given.astype(jnp.int32), 0, size)
