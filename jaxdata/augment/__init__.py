"""Functions on a batch of images, for a loader's `transform(batch, key)`.

Images have the shape (batch, height, width, channels). Each example gets its own draw, and each
function makes its own key from the one given, so different functions may be given the same key.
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
from jaxdata.augment.random import cutmix, cutout, mixup, random_crop, random_flip
from jaxdata.augment.statistics import channel_stats, fit_zca

__all__ = [
    "Zca",
    "channel_stats",
    "channels_first",
    "contrast_normalize",
    "cutmix",
    "cutout",
    "fit_zca",
    "mixup",
    "normalize",
    "one_hot",
    "random_crop",
    "random_flip",
    "rescale",
    "reverse_channels",
    "whiten",
]
