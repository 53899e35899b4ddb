"""Loaders of windows, for the tests on several hosts."""

import numpy as np

import jaxdata as jd


def _action_chunks(folder):
    rng = np.random.default_rng(0)
    actions = [rng.normal(size=(n, 2)).astype(np.float32) for n in (9, 1, 0, 30, 17, 7)]
    episodes = jd.from_arrays({"action": np.fromiter(actions, object), "task": np.arange(6)})
    steps = episodes.unnest("action", id_column="episode")
    steps = steps.random_map(lambda step, rng: step | {"shift": rng.random(dtype=np.float32)})
    chunks = jd.windows(
        steps, {"action": range(4), "shift": [-1, 0]}, within="episode", edge="repeat"
    )
    return jd.Loader(chunks, 16, shuffle=True, seed=1)


def _series(folder):
    series = jd.from_arrays({"x": np.arange(200, dtype=np.float32)})
    return jd.Loader(jd.windows(series, range(72), stride=2), 16, shuffle=True, seed=1)


LOADERS = {"action chunks": _action_chunks, "series": _series}
