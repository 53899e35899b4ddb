"""Loaders of windows, steps, buckets, samples, pairs and repeats, whose states are fixtures.

To pin them: python tests/stored_shapes.py > tests/fixtures/NAME.json
"""

import json

import numpy as np
from stored_loaders import SHUFFLES, STEP, coming_values, draw

import jaxdata as jd


class Texts(jd.Dataset):
    """4,000 ragged rows in episodes of 50. It claims to take 8 GB if it is large."""

    def __init__(self, large):
        self.blocks = jd.Blocks.of_files([200] * 20, [4 * 10**8 if large else 10**5] * 20)

    def __len__(self):
        return 4000

    def get_batch(self, indices):
        ids = np.asarray(indices)

        def ragged(longest):
            return np.fromiter((np.full(1 + n * n % longest, n) for n in ids), object, len(ids))

        return {"id": ids, "episode": ids // 50, "inputs": ragged(11), "targets": ragged(5)}


def windows(rows):
    steps = rows.select("id", "episode").random_map(draw)
    return jd.windows(steps, {"id": [-1, 2], "draw": [0, 1]}, within="episode", stride=2)


def chunks(rows):
    steps = rows.select("inputs").unnest("inputs", "episode")
    return jd.windows(steps, range(3), within="episode", edge="repeat")


def weighted(rows):
    return jd.sample(rows.select("id"), np.arange(len(rows)) % 4, length=3000).random_map(draw)


def pairs(rows, **settings):
    lengths = {"inputs": 32, "targets": 16}
    return jd.pack(rows.select("id", *lengths), lengths, max_segments=4, **settings)


VIEWS = {
    "windows": (windows, {}),
    "series": (lambda rows: jd.windows(rows.select("id"), range(8)), {}),
    "unnest": (lambda rows: rows.select("inputs").unnest("inputs", "episode"), {}),
    "chunks": (chunks, {}),
    "mix of chunks": (lambda rows: jd.mix([chunks(rows), chunks(rows[:900])], [2, 1]), {}),
    "buckets": (lambda rows: jd.buckets(rows.select("inputs"), [4, 11]), {"batch_size": [8, 4]}),
    "chosen buckets": (lambda rows: jd.buckets(rows.select("inputs", "targets"), 3), {}),
    "sample": (weighted, {}),
    "pairs": (pairs, {}),
    "seeded pairs": (lambda rows: pairs(rows, seed=3), {}),
    "repeats": (lambda rows: rows.select("id").random_map(draw), {"repeats": 2}),
}


def loaders_of(name):
    view, settings = VIEWS[name]
    settings = {"batch_size": 4, "seed": 5, "epochs": None, "sharding": "host"} | settings
    for size in ("small", "large"):
        dataset = view(Texts(size == "large"))
        for kind, shuffle in SHUFFLES.items():
            yield f"{name}, {size}, {kind}", jd.Loader(dataset, shuffle=shuffle, **settings)


if __name__ == "__main__":
    lines = []
    for label, loader in (each for name in VIEWS for each in loaders_of(name)):
        loader.seek(STEP)
        entry = {"state": loader.get_state(), "values": coming_values(loader)}
        lines.append(f' "{label}": {json.dumps(entry)}')
    print("{\n" + ",\n".join(lines) + "\n}")
