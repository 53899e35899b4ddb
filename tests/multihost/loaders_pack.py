"""Packed pairs and padded rows."""

import numpy as np

import jaxdata as jd


def pairs(count):
    rng = np.random.default_rng(0)
    inputs, targets = (
        np.fromiter((rng.integers(1, 99, n, np.int32) for n in rng.integers(1, top, count)), object)
        for top in (9, 5)
    )
    ids = np.arange(count, dtype=np.int32)
    return jd.from_arrays({"inputs": inputs, "targets": targets, "id": ids})


LOADERS = {
    "packed pairs": lambda folder: jd.Loader(
        jd.pack(pairs(200), {"inputs": 16, "targets": 8}, max_segments=4, seed=2),
        16,
        shuffle=True,
        seed=1,
    ),
    "padded pairs": lambda folder: jd.Loader(jd.pad(pairs(56), 8), 16, shuffle=True, seed=1),
}
