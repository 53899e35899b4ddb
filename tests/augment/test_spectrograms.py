import jax
import numpy as np
import pytest
from scipy import signal, stats

from jaxdata import augment as A

KEY = jax.random.key(0)
LENGTHS = np.array([8000, 4321, 0], np.int32)
TIMES = np.arange(8000) / 16000
NOISE = np.random.default_rng(0).normal(0, 0.01, 8000)
SOUNDS = np.float32(
    [np.sin(2000 * np.pi * TIMES), signal.chirp(TIMES, 50, 0.3, 7000) + NOISE, NOISE]
)


@pytest.mark.parametrize(("mels", "samples"), [(80, 8000), (128, 7999)])
def test_log_mel_gives_whispers_features(mels, samples):
    whisper = pytest.importorskip("transformers").WhisperFeatureExtractor(mels)
    cut = [sound[:length] for sound, length in zip(SOUNDS, LENGTHS, strict=True)]
    theirs = whisper(cut, sampling_rate=16000, max_length=samples, return_attention_mask=True)
    features, frames = A.log_mel(SOUNDS[:, :samples], LENGTHS, mels=mels)
    np.testing.assert_allclose(features.swapaxes(1, 2), theirs["input_features"], atol=1e-3)
    np.testing.assert_array_equal(frames, np.sum(theirs["attention_mask"], 1))


def test_log_mel_keeps_the_power_of_each_frame():
    features, frames = jax.device_get(A.log_mel(SOUNDS, LENGTHS))
    assert features.shape == (3, 50, 80)
    assert frames.tolist() == [50, 28, 0]
    assert (features[0, 2:].argmax(1) == 26).all()  # 1 kHz is 15 mels, of the 45.2 up to 8 kHz.
    np.testing.assert_allclose(features[1, 30:], features[1].max() - 2, atol=1e-6)
    np.testing.assert_allclose(features[2], -1.5, atol=1e-6)

    # Below 1 kHz, every filter has the same height, and together they are flat.
    sound = signal.chirp(TIMES, 150, 0.5, 350).astype(np.float32)
    features = np.asarray(A.log_mel(sound[None], rate=1600, mels=15, window=256, hop=100))[0]
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(sound * 1.0, 128, "reflect"), 256)
    power = abs(np.fft.rfft(windows[:8000:100] * signal.get_window("hann", 256))) ** 2
    ramp = np.interp(np.arange(129), [0, 8, 120, 128], [0, 1, 1, 0])
    np.testing.assert_allclose((10 ** (4 * features - 4)).sum(1), power @ ramp / 50, rtol=1e-3)


def test_spec_augment_stays_within_each_length():
    lengths = np.repeat([0, 10, 30], 1000)
    settings = {"time_masks": 1, "time_width": 9, "time_share": 0.5}
    settings |= {"frequency_masks": 1, "frequency_width": 3, "fill": -1}
    hidden = (
        np.asarray(A.spec_augment(np.ones((3000, 40, 8), "f4"), KEY, lengths, **settings)) == -1
    )
    for length, widest in [(0, 0), (10, 5), (30, 9)]:
        rows = hidden[lengths == length]
        assert not rows[:, length:].any()
        if length:
            frames, bands = rows[:, :length].all(2), rows[:, :length].all(1)
            assert (rows[:, :length] == frames[:, :, None] | bands[:, None]).all()
            for masked, most in [(frames, widest), (bands, 3)]:
                assert masked.any(0).all()
                assert (np.diff(masked, prepend=False, append=False).sum(1) <= 2).all()
                assert masked.sum(1).max() == most
                assert stats.chisquare(np.bincount(masked.sum(1))).pvalue > 1e-3


def test_spec_augment_takes_any_number_of_masks():
    settings = {"time_masks": 3, "time_width": 1, "frequency_masks": 0}
    masked = np.asarray(A.spec_augment(np.ones((99, 40, 2), "f4"), KEY, **settings)) == 0
    assert (masked[..., 0] == masked[..., 1]).all()
    assert set(masked[..., 0].sum(1)) == {0, 1, 2, 3}
