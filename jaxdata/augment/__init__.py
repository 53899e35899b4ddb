"""Functions on a batch of images, clips or sounds, for a loader's `transform(batch, key)`.

Images have the shape (batch, height, width, channels), and clips have frames as their second axis.
Each example gets its own draw, and each function makes its own key from the one given, so
different functions may be given the same key.
"""

from jaxdata.augment.convert import (
    Zca,
    channels_first,
    contrast_normalize,
    normalize,
    one_hot,
    rescale,
    reverse_channels,
    whiten,
)
from jaxdata.augment.photometric import color_jitter, random_blur, random_grayscale, random_solarize
from jaxdata.augment.policies import rand_augment, trivial_augment
from jaxdata.augment.random import cutmix, cutout, mixup, random_crop, random_erasing, random_flip
from jaxdata.augment.spectrograms import log_mel, spec_augment
from jaxdata.augment.statistics import channel_stats, fit_zca

__all__ = [
    "Zca",
    "channel_stats",
    "channels_first",
    "color_jitter",
    "contrast_normalize",
    "cutmix",
    "cutout",
    "fit_zca",
    "log_mel",
    "mixup",
    "normalize",
    "one_hot",
    "rand_augment",
    "random_blur",
    "random_crop",
    "random_erasing",
    "random_flip",
    "random_grayscale",
    "random_solarize",
    "rescale",
    "reverse_channels",
    "spec_augment",
    "trivial_augment",
    "whiten",
]
