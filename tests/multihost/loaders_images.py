"""Loaders of several random crops, with the masks and boxes that follow them."""

import io

import numpy as np
from PIL import Image

import jaxdata as jd


def png(values):
    Image.fromarray(values).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def annotated_views(folder):
    rng = np.random.default_rng(0)
    pixels = [rng.integers(256, size=(12, 8 + row % 9, 3), dtype=np.uint8) for row in range(56)]
    columns = {
        "image": list(map(png, pixels)),
        "mask": [png(each[..., 0]) for each in pixels],
        "boxes": [rng.uniform(1, 5, (row % 3, 4)) for row in range(56)],
    }
    views = {"part": {"crop": "random"}, "whole": {"crop": "pad"}}
    follow = {"masks": "mask", "boxes": "boxes", "box_format": "xywh"}
    crops = jd.decode_images(jd.zip(columns), 4, flip=True, views=views, **follow)
    return jd.Loader(jd.pad(crops, 2), 16, shuffle=True, seed=1)


LOADERS = {"annotated views": annotated_views}
