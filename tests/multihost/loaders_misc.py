"""Loaders over a weighted sample, and over a map that fails on some rows."""

import numpy as np

import jaxdata as jd

ROWS = jd.from_arrays({"x": np.arange(50, dtype=np.int32)})


def noisy(example, rng):
    return example | {"noise": np.float32(rng.random())}


def sampled(folder):
    weights = np.random.default_rng(0).exponential(size=len(ROWS))
    return jd.Loader(
        jd.sample(ROWS.random_map(noisy), weights, length=64), 16, shuffle=True, seed=1
    )


def fussy(example, rng):
    if example["x"] % 7 == 0 or rng.random() < 0.2:
        raise ValueError("A bad example.")
    return noisy(example, rng)


def substituted(folder):
    return jd.Loader(ROWS.random_map(fussy, on_error="substitute"), 16, shuffle=True, seed=1)


LOADERS = {"sample": sampled, "substituted map": substituted}
