"""Each order and view of arrays in memory, and `prefetch`.

Where a view only picks rows, the peers get those rows as ready-made arrays, which is their best.
"""

import itertools
import sys
from functools import partial

import jax
import numpy as np
from bench_arrays import LIBRARIES, numpy_loop, other_peers, repeated
from harness import Figure, Race, batches_per_second, case, on_devices, row_sharding

import jaxdata as jd

BATCH = 128
ROWS = 300_000


def table(rows=ROWS):
    rng = np.random.default_rng(1)
    return {"x": rng.random((rows, 48), np.float32), "y": rng.integers(7, size=rows, dtype="i4")}


def loader(dataset, shuffle=True):
    return partial(jd.Loader, dataset, BATCH, shuffle=shuffle, epochs=None)


def pieces(columns, count):
    parts = zip(*(np.array_split(column, count) for column in columns.values()), strict=True)
    return [jd.from_arrays(dict(zip(columns, map(np.copy, part), strict=True))) for part in parts]


def halve(example, rng=None):
    return example | {"x": example["x"] * 0.5}


def jitter(example, rng):
    return example | {"x": example["x"] * np.float32(rng.random())}


@case("views/rows")
def row_views():
    columns = table()
    whole = jd.from_arrays(columns)
    in_order = other_peers(columns, BATCH, shuffle=False)
    yield Race(BATCH, {"in order": loader(whole, False)}, in_order, {LIBRARIES: 2})
    longer = jd.from_arrays(table(2 * ROWS))
    views = {
        "global shuffle": loader(whole),
        "shard shuffle": loader(whole, jd.ShardShuffle()),
        "slice": loader(longer[ROWS:]),
        "split": loader(longer.split([0.5, 0.5])[0]),
        "filter": loader(longer.filter(lambda example: example["x"][0] < 0.5)),
        "select": loader(jd.from_arrays(columns | {"z": columns["x"]}).select("x", "y")),
        "cache": loader(whole.map_batch(halve).cache()),
        "map_batch": loader(whole.map_batch(halve)),
        "concat of 100": loader(jd.concat(pieces(columns, 100))),
        "mix of 100": loader(jd.mix(pieces(columns, 100), np.arange(1, 101))),
        "mix of 10, each with map_batch": loader(
            jd.mix([part.map_batch(halve) for part in pieces(columns, 10)], np.arange(1, 11))
        ),
    }
    yield Race(BATCH, views, other_peers(columns, BATCH), {LIBRARIES: 2})


class Examples:
    """A dataset as a user of PyTorch or grain writes it."""

    def __init__(self, columns, function):
        self.x, self.y, self.function = columns["x"], columns["y"], function
        self.rng = np.random.default_rng(0)

    def __len__(self):
        return len(self.y)

    def __getitem__(self, index):
        return self.function({"x": self.x[index], "y": self.y[index]}, self.rng)


def per_example_peers(source):
    import grain
    import torch

    def by_grain():
        batches = grain.MapDataset.source(source).shuffle(seed=0).repeat().batch(BATCH)
        return on_devices(batches.to_iter_dataset(grain.ReadOptions(0, 0)))

    def stack(rows):
        return {name: np.array([row[name] for row in rows]) for name in rows[0]}

    def by_pytorch(workers):
        options = {"num_workers": workers, "collate_fn": stack, "drop_last": True}
        if workers:
            options |= {"multiprocessing_context": "fork", "persistent_workers": True}
        return on_devices(repeated(torch.utils.data.DataLoader(source, BATCH, True, **options)))

    workers = {f"PyTorch, {count} workers": partial(by_pytorch, count) for count in (0, 2)}
    return {"grain": by_grain} | workers


@case("views/examples")
def example_views():
    columns = table()
    whole, goals = jd.from_arrays(columns), {"grain|PyTorch": 2}
    mapped = {
        "map": loader(whole.map(halve)),
        "mix of 10, each with map": loader(
            jd.mix([part.map(halve) for part in pieces(columns, 10)], np.arange(1, 11))
        ),
        "from_source of a class": loader(jd.from_source(Examples(columns, halve))),
    }
    yield Race(BATCH, mapped, per_example_peers(Examples(columns, halve)), goals)
    listed = list(whole)
    alone = batches_per_second(
        lambda: (len(list(map(halve, listed[:BATCH]))) for _ in itertools.count()), 0.5
    )
    yield Figure(
        "the limit: calling the function alone, under the GIL", alone * BATCH, "examples/s"
    )
    peers = per_example_peers(Examples(columns, jitter))
    yield Race(BATCH, {"random_map": loader(whole.random_map(jitter))}, peers, goals)
    ours = {"from_source of a list": loader(jd.from_source(listed))}
    yield Race(BATCH, ours, per_example_peers(listed), goals)


def prefetch_race(title, columns, batch_size):
    import grain

    batches = list(itertools.islice(numpy_loop(columns, batch_size), 16))
    source = grain.MapDataset.source(batches).repeat().to_iter_dataset(grain.ReadOptions(0, 0))
    return Race(
        batch_size,
        {"prefetch": lambda: jd.prefetch(itertools.cycle(batches))},
        {
            "grain, device_put": lambda: grain.experimental.device_put(source, row_sharding()),
            "a loop of jax.device_put": lambda: on_devices(itertools.cycle(batches)),
        },
        {"grain": 2, "a loop of jax.device_put": 1},
        f"{title}, batch {batch_size:,}",
    )


def prefetching():
    yield prefetch_race("200-byte rows", table(), jax.device_count())
    yield prefetch_race("200-byte rows", table(), 16_384)
    wide = {f"c{number}": np.ones(10_000, np.float32) for number in range(100)}
    yield prefetch_race("100 columns", wide, 256)
    yield prefetch_race("150 kB rows", {"x": np.ones((2_048, 150_528), np.uint8)}, 128)


case("prefetch/1-device")(prefetching)
case("prefetch/8-devices", devices=8)(prefetching)


@case("views/free-threaded")
def free_threaded():
    """Needs no peer, so that it runs on a Python without the GIL, where few have wheels."""
    whole, has_gil = jd.from_arrays(table()), getattr(sys, "_is_gil_enabled", lambda: True)()
    least = 0.8 if has_gil else 1.2

    def count(example):
        return example | {"y": sum(number * number % 7 for number in range(500))}

    for name, function in {"a quick map": halve, "a map of pure Python": count}.items():
        one, two = (partial(loader(whole.map(function)), threads=n) for n in (1, 2))
        yield Race(BATCH, {"2 threads": two}, {"1 thread": one}, {"1 thread": least}, name)
