"""`jd.sample`, beside each library's quickest way to draw rows by weight."""

import time
import tracemalloc
from functools import partial

import numpy as np
from bench_arrays import repeated
from bench_views import table
from harness import Figure, Race, case, on_devices

import jaxdata as jd


def weighted_peers(columns, weights, batch_size):
    """All gather by batch. tf.data and grain have no sampler for rows, so they search the sums."""
    import grain
    import tensorflow as tf
    import torch

    sums = np.cumsum(weights / weights.sum())[:-1]

    def by_pytorch():
        rows = torch.utils.data.TensorDataset(*map(torch.from_numpy, columns.values()))
        order = torch.utils.data.WeightedRandomSampler(weights, len(weights))
        sampler = torch.utils.data.BatchSampler(order, batch_size, drop_last=True)
        loader = torch.utils.data.DataLoader(rows, batch_size=None, sampler=sampler)
        return on_devices([tensor.numpy() for tensor in batch] for batch in repeated(loader))

    def by_tf_data():
        tensors, borders = {name: tf.constant(c) for name, c in columns.items()}, tf.constant(sums)

        def draw(seed):
            points = tf.random.stateless_uniform([batch_size], [seed, 0], dtype=tf.float64)
            rows = tf.searchsorted(borders, points, "right")
            return {name: tf.gather(column, rows) for name, column in tensors.items()}

        batches = tf.data.Dataset.counter().map(draw, num_parallel_calls=tf.data.AUTOTUNE)
        return on_devices(batches.prefetch(tf.data.AUTOTUNE).as_numpy_iterator())

    def by_grain(threads):
        def draw(_, rng):
            rows = sums.searchsorted(rng.random(batch_size), "right")
            return {name: column[rows] for name, column in columns.items()}

        batches = grain.MapDataset.range(1 << 40).random_map(draw, seed=0)
        return on_devices(batches.to_iter_dataset(grain.ReadOptions(threads, 2 * threads)))

    return {
        "PyTorch, WeightedRandomSampler": by_pytorch,
        "tf.data, searchsorted": by_tf_data,
        "grain, 0 threads": partial(by_grain, 0),
        "grain, 2 threads": partial(by_grain, 2),
    }


@case("sample/rows")
def weighted_rows():
    for rows, batch_size in ((300_000, 128), (3_000_000, 4096)):
        columns = table(rows)
        weights = np.random.default_rng(0).exponential(size=rows)
        sample = jd.sample(jd.from_arrays(columns), weights)
        ours = {"sample": partial(jd.Loader, sample, batch_size, shuffle=True, epochs=None)}
        peers, title = weighted_peers(columns, weights, batch_size), f"{rows:,} rows"
        goals = {"grain|tf.data|PyTorch": 2}
        yield Race(batch_size, ours, peers, goals, f"{title}, batch {batch_size:,}")


@case("sample/opening")
def opening():
    rows = 10**8
    weights = np.random.default_rng(0).random(rows, np.float32)
    dataset = jd.from_arrays(np.zeros(rows, np.uint8))
    tracemalloc.start()
    start = time.perf_counter()
    loader = jd.Loader(jd.sample(dataset, weights), 1024, shuffle=True)
    next(iter(loader)).block_until_ready()
    loader.get_state()
    yield Figure("10^8 rows, to a batch and a state", time.perf_counter() - start, "s", most=5)
    yield Figure("peak memory", tracemalloc.get_traced_memory()[1] / rows, "bytes a row", most=16)
