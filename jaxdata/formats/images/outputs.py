"""The settings of each column of pixels that `decode_images` makes, and its random draws."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from jaxdata.errors import one_of, sides_of, whole_number
from jaxdata.formats.images.crops import Crop, FixedCrop, PaddedCrop, RandomCrop
from jaxdata.formats.images.pixels import Mode
from jaxdata.hashing import derive, scramble
from jaxdata.indices import Array

SCALE, RATIO = (0.08, 1.0), (3 / 4, 4 / 3)
# The crop that each of these settings belongs to.
_OWNERS = {"fraction": "center", "scale": "random", "ratio": "random"}
# Past the counters of any box, so that a flip changes no box.
_FLIP_COUNTER = np.array([1 << 20])


@dataclass(frozen=True)
class Output:
    """One column of pixels.

    Attributes:
        view: Its name, or "" if it takes the place of the encoded images.
        crop: `None` keeps each image's own size.
        count: How many crops lie along a new first axis, or `None` for one and no such axis.
    """

    view: str
    crop: Crop | None
    flip: bool
    count: int | None

    @property
    def is_random(self) -> bool:
        return self.flip or isinstance(self.crop, RandomCrop)

    @property
    def axis(self) -> tuple[int, ...]:
        """The shape that comes before that of one crop."""
        return () if self.count is None else (self.count,)

    def key(self) -> tuple[Any, ...]:
        return self.view, self.crop and asdict(self.crop), self.flip, self.count

    def named(self, column: str) -> str:
        """The name that a mask or boxes get in this view."""
        return f"{self.view}_{column}" if self.view else column

    def draws(self, keys: Array) -> Iterator[tuple[Sequence[Sequence[float]], list[bool]]]:
        """For each of its crops: every image's draws, and whether it is mirrored.

        They follow the view's name, and so do not depend on what other views there are.
        """
        for number in range(self.count or 1):
            own = scramble(derive("view", self.view, number), keys) if self.view else keys
            is_drawn = isinstance(self.crop, RandomCrop)
            draws = self.crop.draws(own) if self.crop and is_drawn else [()] * len(keys)
            if self.flip:
                yield draws, (scramble(own, _FLIP_COUNTER) >> 63).astype(bool).tolist()
            else:
                yield draws, [False] * len(keys)


def spans_of(outputs: Sequence[Output]) -> Iterator[tuple[Output, slice]]:
    """Each output, with the places of its crops among all those of an image."""
    start = 0
    for output in outputs:
        yield output, slice(start, start := start + (output.count or 1))


def outputs_of(
    views: Any, shared: dict[str, Any], mode: Mode, pad: tuple[int, ...]
) -> tuple[Output, ...]:
    """Checks the settings. The `shared` ones are those of the call, which views fall back on."""
    if views is None:
        return (_output("", mode, pad, **shared),)
    if not (views and isinstance(views, Mapping)) or not all(
        name and isinstance(name, str) and isinstance(own, Mapping) for name, own in views.items()
    ):
        raise TypeError(
            "views maps new names to settings, as in "
            f'views={{"small": {{"size": 96, "count": 8}}}}, not {views!r}.'
        )
    crops, outputs = [own.get("crop", shared["crop"]) for own in views.values()], []
    for (name, own), crop in zip(views.items(), crops, strict=True):
        # A shared scale passes a centre crop by, as long as another view takes it.
        passed = {key for key, owner in _OWNERS.items() if owner != crop and owner in crops}
        settings = {key: value for key, value in shared.items() if key not in passed} | dict(own)
        try:
            for key in own:
                one_of("A setting", key, *shared, "count")
            if settings["size"] is None:
                raise ValueError('A size is needed, as in {"size": 224}.')
            outputs.append(_output(name, mode, pad, **settings))
        except (TypeError, ValueError) as error:
            raise type(error)(f"In views[{name!r}]: {error}") from None
    return tuple(outputs)


def _output(
    view: str,
    mode: Mode,
    pad: tuple[int, ...],
    size: Any,
    crop: str | None,
    antialias: bool,
    flip: bool,
    fraction: float = 1.0,
    scale: Any = SCALE,
    ratio: Any = RATIO,
    count: int | None = None,
) -> Output:
    one_of("crop", crop, "center", "random", "pad", None)
    one_of("flip", flip, False, True)
    if not 0 < fraction <= 1:
        raise ValueError(f"fraction must be above 0 and at most 1, not {fraction!r}.")
    if fraction != 1 and (crop != "center" or size is None):
        raise ValueError('fraction needs a size and crop="center". A random crop takes scale=.')
    ranges = _range("scale", scale, 1), _range("ratio", ratio, math.inf)
    if crop != "random" and ranges != (SCALE, RATIO):
        raise ValueError(f'scale and ratio need crop="random", not crop={crop!r}.')
    if crop in ("random", "pad") and size is None:
        raise ValueError(f'crop="{crop}" needs a size, as in decode_images(dataset, 224, ...).')
    cropping: Crop | None = None
    if crop == "random":
        cropping = RandomCrop(sides_of(size), bool(antialias), mode, *ranges)
    elif crop == "pad":
        cropping = PaddedCrop(sides_of(size), bool(antialias), mode, None, pad)
    elif size is not None:
        share = float(fraction) if crop else None
        cropping = FixedCrop(sides_of(size), bool(antialias), mode, share)
    copies = None if count is None else whole_number("count", count, 1)
    return Output(view, cropping, bool(flip), copies)


def _range(name: str, pair: Any, most: float) -> tuple[float, float]:
    if np.shape(pair) != (2,) or not 0 < pair[0] <= pair[1] <= most:
        limit = f" <= {most}" if most < math.inf else ""
        raise ValueError(f"{name} must be (low, high) with 0 < low <= high{limit}, not {pair!r}.")
    return float(pair[0]), float(pair[1])
