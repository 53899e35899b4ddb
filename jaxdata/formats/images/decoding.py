"""`decode_images`, and the checks of its settings against the data."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, Literal, get_args

import numpy as np

from jaxdata.core.batches import column_name
from jaxdata.core.source import source_of
from jaxdata.errors import one_of
from jaxdata.formats.images.annotations import Annotation
from jaxdata.formats.images.boxes import BoxFormat, boxes_in
from jaxdata.formats.images.cache import pixel_cache
from jaxdata.formats.images.columns import (
    Path,
    Rows,
    column_at,
    find_images,
    first_image,
    first_rows,
    is_list,
    node_at,
)
from jaxdata.formats.images.crops import PaddedCrop
from jaxdata.formats.images.cutter import cache_settings
from jaxdata.formats.images.decoded import Decoded
from jaxdata.formats.images.masks import fits, masks_in
from jaxdata.formats.images.outputs import RATIO, SCALE, Output, outputs_of
from jaxdata.formats.images.pixels import CHANNELS, Lossy, Mode, open_image
from jaxdata.views.dataset import Dataset, SourceDataset
from jaxdata.views.substitute import OnError, with_error_policy


def decode_images(
    dataset: Dataset,
    size: int | tuple[int, int] | None = None,
    *,
    crop: Literal["center", "random", "pad"] | None = "center",
    flip: bool = False,
    masks: str | Sequence[str] = (),
    boxes: str | Sequence[str] = (),
    box_format: BoxFormat = "xyxy",
    annotated: Literal["stored", "upright"] = "stored",
    views: Mapping[str, Mapping[str, Any]] | None = None,
    antialias: bool = True,
    column: str = "image",
    mode: Literal["RGB", "L", "RGBA", "stored"] | None = None,
    cache: bool | int | str | os.PathLike[str] | None = False,
    fraction: float = 1.0,
    scale: tuple[float, float] = SCALE,
    ratio: tuple[float, float] = RATIO,
    pad: int | Sequence[int] | Mapping[str, Any] = 0,
    on_error: OnError = "raise",
) -> Dataset:
    """The dataset with a column of encoded images turned into upright pixels.

    Args:
        dataset: Any dataset that holds an encoded image a row, or a list of them.
        size: The side of the result, or its (height, width). None keeps each image's own size.
        crop: "center", "random" for the Inception random resized crop, "pad" to fit the whole
            image inside the size, or None to resize the whole image whatever its proportions.
        flip: Whether to swap left and right in a random half of the crops.
        masks: Columns of masks or stacks of masks, encoded or as arrays. They follow the image's
            crop and flip, and keep their exact values.
        boxes: Columns of boxes, which follow too. They come out as float32 (left, top, right,
            bottom) in the result's pixels, and "<column>_visible" says which are still in it.
        box_format: How boxes are stored: "xyxy", "xywh", "cxcywh" or "yxyx" in pixels, or any of
            those after "rel_" in fractions of the image.
        annotated: Whether masks and boxes describe an image as it is "stored", and so get its EXIF
            turn, or as it is shown "upright".
        views: New columns, each a crop of the same decoding, with its own size, crop, flip,
            antialias, fraction, scale or ratio. A "count" stacks that many crops.
        antialias: Whether to filter when shrinking. Without it, the resize is plain bilinear.
        column: The column's name. Join the names of nested columns with "/".
        mode: "RGB", "L" for gray or "RGBA" converts to that, as uint8. "stored" keeps the depth,
            the channels and palette indices, and resizes to the nearest pixel, as depth maps
            need. None is RGB, but refuses images that would lose any of those.
        cache: Keeps the pixels from before the random crop: True for what the memory budget
            leaves, a number of bytes, or a folder.
        fraction: How much of each side a centre crop keeps. ImageNet evaluation uses 0.875.
        scale: The least and the most of the image's area that a random crop covers.
        ratio: The least and the most width over height of a random crop.
        pad: The level or colour around a padded image, or a dict of values for it and its masks.
        on_error: "substitute" puts a good row in place of one whose image, masks or boxes are bad.

    Examples:
        >>> from PIL import Image
        >>> Image.new("RGB", (200, 100), "red").save("photo.jpg")
        >>> scenes = jd.zip({"image": jd.files("photo.jpg"), "box": np.array([[0, 0, 100, 50]])})
        >>> jd.decode_images(scenes, 64, crop="random", flip=True)[0]["image"].shape
        (64, 64, 3)
        >>> jd.decode_images(scenes, 64, crop="pad", boxes="box")[0]["box"].tolist()
        [0.0, 16.0, 32.0, 32.0]
    """
    one_of("mode", mode, None, "RGB", "L", "RGBA", "stored")
    one_of("box_format", box_format, *get_args(BoxFormat))
    one_of("annotated", annotated, "stored", "upright")
    masks, boxes = _names("masks", masks), _names("boxes", boxes)
    for name, uses in Counter([column, *masks, *boxes]).items():
        if uses > 1:
            raise ValueError(f"column, masks and boxes name {name!r} {uses} times. Name it once.")
    if box_format != "xyxy" and not boxes:
        raise ValueError(f"box_format={box_format!r} needs boxes=, with the name of their column.")
    pads = dict(pad) if isinstance(pad, Mapping) else {column: pad}
    for name in pads:
        one_of("A name in pad", name, column, *masks)

    parent = source_of(dataset)
    spec, is_turned = parent.spec, annotated == "stored"
    path = find_images(spec, column)
    rows = list(first_rows(parent)) if masks or boxes else first_rows(parent)
    holds_lists, settled = _lists_and_mode(rows, path, column, mode)
    shared: dict[str, Any] = {"size": size, "crop": crop, "flip": flip, "antialias": antialias}
    shared |= {"fraction": fraction, "scale": scale, "ratio": ratio}
    outputs = outputs_of(views, shared, settled, _colour(pads.get(column, 0), settled))
    crops = [output.crop for output in outputs if output.crop]
    if any(map(np.any, pads.values())) and not any(isinstance(c, PaddedCrop) for c in crops):
        raise ValueError(f'pad={pad!r} needs crop="pad".')
    annotations: tuple[Annotation, ...] = (
        *(masks_in(spec, n, path, rows, is_turned, pads.get(n, 0)) for n in masks),
        *(boxes_in(spec, name, box_format, rows, is_turned) for name in boxes),
    )
    _check_counts(outputs, annotations, column, holds_lists)
    kept = pixel_cache(cache or False, cache_settings(crops, settled), settled)
    source = Decoded(parent, column, holds_lists, settled, outputs, annotations, kept)
    _check_new_columns(source)
    if source.mixture and on_error == "substitute":
        raise ValueError(
            'on_error="substitute" needs a fixed good row, and a shuffled mix has none. '
            "Apply decode_images to each dataset before you mix them."
        )
    return SourceDataset(with_error_policy(source, on_error))


def _names(setting: str, given: Any) -> list[str]:
    names = [given] if isinstance(given, str) else given
    if not (isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)):
        raise TypeError(f"{setting} takes a column's name or a list of names, not {given!r}.")
    return list(names)


def _colour(pad: Any, mode: Mode) -> tuple[int, ...]:
    levels = tuple(pad) if np.ndim(pad) else (pad,)
    are_bytes = all(fits(level, np.dtype(np.uint8)) for level in levels)
    if not are_bytes or len(levels) not in (1, CHANNELS.get(mode)):
        raise ValueError(
            f"An image's pad is a level from 0 to 255, or one for each channel, not {pad!r}."
        )
    return tuple(map(int, levels))


def _lists_and_mode(rows: Rows, path: Path, column: str, mode: Mode | None) -> tuple[bool, Mode]:
    """Whether rows hold lists, and the mode, going by the first image that opens.

    An odd image among photographs must not end a job. In any other column, it may be data.
    """
    holds_lists = False
    for row, batch in rows:
        [value] = column_at(batch, path)
        holds_lists |= is_list(value)
        try:
            open_image(data := first_image(value), mode or "checked")
        except Lossy as error:
            raise ValueError(f"Column {column!r}, row {row}: {error}") from None
        except ValueError:
            continue
        return is_list(value), mode or ("photos" if data.startswith(b"\xff\xd8") else "checked")
    return holds_lists, mode or "checked"


def _check_counts(
    outputs: Sequence[Output], annotations: Sequence[Annotation], column: str, holds_lists: bool
) -> None:
    """A count's axis comes first, which is the only place where a row's length may vary."""
    if not any(output.count for output in outputs):
        return
    if holds_lists:
        raise ValueError(
            f"A view's count does not go with the lists of images in column {column!r}. Give each "
            "crop a view of its own."
        )
    for name in (each.name for each in annotations if each.is_ragged):
        raise ValueError(
            f"A view's count needs as many masks or boxes in each row, and column {name!r} is "
            "ragged. Give each crop a view of its own, or pad the boxes first, as in "
            "decode_images(jd.pad(dataset, 100), ...)."
        )


def _check_new_columns(source: Decoded) -> None:
    """Each needs a dict to lie in, and a name that is free there."""
    outputs, spec = source.outputs, source.child.spec
    changes = [(a.paths, a.names(outputs)) for a in source.annotations]
    if source.path and (changes or outputs[0].view or source.extents):
        names = [*source.names, *source.extents.values()]
        changes.append(((source.path,), names))
    taken: dict[Path, list[Any]] = {}
    for paths, names in changes:
        if not isinstance(home := node_at(spec, paths[0][:-1]), dict):
            raise TypeError(
                f"masks, boxes and views need named columns, and {column_name(paths[0])!r} lies "
                f"in a {type(home).__name__}. Make dicts of the examples, in a map."
            )
        keys = taken.setdefault(paths[0][:-1], list(home))
        for path in paths:
            keys.remove(path[-1].key)
        keys += names
    for keys in taken.values():
        for name in (name for name, uses in Counter(keys).items() if uses > 1):
            raise ValueError(
                f"decode_images would make a second column named {name!r}. Rename the view, or "
                "leave the other column out with select."
            )
