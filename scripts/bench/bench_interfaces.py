"""The views that shape batches, through each interface, on a small and a large input.

The peer is the dataset that a user of PyTorch would write for the same rows.
"""

from functools import partial

import numpy as np
from bench_access import at_once, one_by_one
from bench_arrays import repeated
from harness import Race, case, on_devices

import jaxdata as jd

SIZES = {"small": (3_000, 24), "large": (300_000, 512)}
WIDTH, FRAMES = 48, 12


class Written:
    def __init__(self, size, example):
        self.size, self.example = size, example

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return self.example(index)


def stack(rows):
    return {name: np.array([row[name] for row in rows]) for name in rows[0]}


def views(size):
    """For each: our dataset, and the function that gives one of the peer's examples."""
    rng = np.random.default_rng(5)
    series, lengths = rng.random((size, 5), np.float32), rng.integers(1, WIDTH, size)
    ragged = np.fromiter((np.ones(length, np.int16) for length in lengths), object)
    episodes = np.fromiter(np.split(series, np.arange(37, size, 37)), object)
    drawn = rng.choice(size, size, p=lengths / lengths.sum())

    def padded(index):
        row = np.zeros(WIDTH, np.int16)
        row[: lengths[index]] = ragged[index]
        return {"tokens": row, "tokens_length": lengths[index]}

    rows = jd.from_arrays({"x": series})
    return {
        "pad": (jd.pad(jd.from_arrays({"tokens": ragged}), WIDTH), padded),
        "windows": (
            jd.windows(rows, range(FRAMES)),
            lambda i: {"x": series[i : i + FRAMES].copy()},
        ),
        "unnest": (
            jd.from_arrays({"x": episodes}).unnest("x"),
            lambda i: {"x": episodes[i // 37][i % 37].copy()},
        ),
        "sample": (jd.sample(rows, lengths), lambda i: {"x": series[drawn[i]].copy()}),
    }


def in_pytorch(peer, batch):
    import torch

    loader = torch.utils.data.DataLoader(peer, batch, True, collate_fn=stack, drop_last=True)
    return on_devices(repeated(loader))


def through_loaders():
    for scale, (size, batch) in SIZES.items():
        for name, (ours, example) in views(size).items():
            loader = partial(jd.Loader, ours, batch, shuffle=True, epochs=None)
            peer = partial(in_pytorch, Written(len(ours), example), batch)
            yield Race(batch, {f"{name}, {scale}": loader}, {"PyTorch": peer}, {"PyTorch": 2})


case("interfaces/1-device")(through_loaders)
case("interfaces/8-devices", devices=8)(through_loaders)


@case("interfaces/direct")
def directly():
    for name, (ours, example) in views(SIZES["large"][0]).items():
        size, goals = len(ours), {"PyTorch": 2}
        peer = partial(one_by_one, Written(size, example))
        yield Race(256, {f"{name}, ds[i]": partial(one_by_one, ours)}, {"PyTorch": peer}, goals)
        peer = partial(
            at_once, size, lambda rows, one=example: stack(list(map(one, rows.tolist())))
        )
        mine = {f"{name}, get_batch": partial(at_once, size, ours.get_batch)}
        yield Race(256, mine, {"PyTorch": peer}, goals)
