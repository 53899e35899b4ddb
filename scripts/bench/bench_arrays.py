"""Arrays in memory, and what the loader itself costs."""

import itertools
import subprocess
import sys
import time
import tracemalloc

import jax
import numpy as np
from harness import Figure, Race, batches_per_second, case, on_devices, row_sharding

import jaxdata as jd
from jaxdata.device.placement import Target
from jaxdata.runtime.buffers import empty


def images_and_labels():
    """Arrays of Fashion-MNIST's shapes. No contender's speed depends on the values."""
    rng = np.random.default_rng(0)
    return {
        "image": rng.integers(256, size=(60_000, 28, 28, 1), dtype=np.uint8),
        "label": rng.integers(10, size=60_000, dtype=np.int32),
    }


def shuffled_batches_of_indices(size, batch_size):
    rng = np.random.default_rng(0)
    while True:
        yield from rng.permutation(size)[: size - size % batch_size].reshape(-1, batch_size)


def numpy_loop(columns, batch_size):
    size = next(iter(columns.values())).shape[0]
    for rows in shuffled_batches_of_indices(size, batch_size):
        yield {name: column[rows] for name, column in columns.items()}


def grain_peers(columns, batch_size):
    import grain

    size = len(next(iter(columns.values())))

    def gather(rows):
        return {name: column[rows] for name, column in columns.items()}

    def batches(threads, batched_gather):
        indices = grain.MapDataset.range(size).shuffle(seed=0).repeat()
        if batched_gather:
            dataset = indices.batch(batch_size).map(gather)
        else:
            dataset = indices.map(gather).batch(batch_size)
        options = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=threads * 2)
        return on_devices(dataset.to_iter_dataset(options))

    return {
        "grain, 0 threads": lambda: batches(0, False),
        "grain, 0 threads, gather by batch": lambda: batches(0, True),
        "grain, 2 threads, gather by batch": lambda: batches(2, True),
    }


def repeated(loader):
    return itertools.chain.from_iterable(itertools.repeat(loader))


def other_peers(columns, batch_size, shuffle=True):
    import jax_dataloader
    import tensorflow as tf
    import torch

    size = len(next(iter(columns.values())))

    def tf_data():
        tensors = {name: tf.constant(column) for name, column in columns.items()}
        dataset = tf.data.Dataset.range(size)
        dataset = (dataset.shuffle(size) if shuffle else dataset).repeat().batch(batch_size, True)
        dataset = dataset.map(
            lambda rows: {name: tf.gather(column, rows) for name, column in tensors.items()},
            num_parallel_calls=tf.data.AUTOTUNE,
        )
        return on_devices(dataset.prefetch(tf.data.AUTOTUNE).as_numpy_iterator())

    def pytorch():
        dataset = torch.utils.data.TensorDataset(*map(torch.from_numpy, columns.values()))
        order = torch.utils.data.RandomSampler(dataset) if shuffle else range(size)
        sampler = torch.utils.data.BatchSampler(order, batch_size, drop_last=True)
        loader = torch.utils.data.DataLoader(dataset, batch_size=None, sampler=sampler)
        return on_devices([tensor.numpy() for tensor in batch] for batch in repeated(loader))

    def jax_loader():
        dataset = jax_dataloader.ArrayDataset(*columns.values())
        loader = jax_dataloader.DataLoader(dataset, "jax", batch_size, shuffle, drop_last=True)
        return on_devices(repeated(loader))

    return {
        "tf.data, gather by batch": tf_data,
        "PyTorch, gather by batch": pytorch,
        "jax-dataloader": jax_loader,
    }


LIBRARIES = "grain|tf.data|PyTorch|jax-dataloader"


def array_race(columns, batch_size, goals):
    return Race(
        batch_size,
        ours={"jaxdata": lambda: jd.Loader(columns, batch_size, shuffle=True, epochs=None)},
        peers={"numpy loop": lambda: on_devices(numpy_loop(columns, batch_size))}
        | grain_peers(columns, batch_size)
        | other_peers(columns, batch_size),
        goals=goals,
        title=f"batch {batch_size}",
    )


@case("arrays/1-device")
def one_device():
    for batch_size in (32, 256):
        goals = {"numpy loop": 4, "grain": 30, LIBRARIES: 2}
        yield array_race(images_and_labels(), batch_size, goals)
    yield Figure(
        "the limit: making, awaiting and freeing two jax.Arrays", array_cost(2, 32) * 1e6, "us"
    )


def array_cost(columns, batch_size):
    """The seconds that a batch would take if reading were free."""
    target = Target(row_sharding(), (batch_size,), np.int32)
    rows = empty((columns, 512 // columns, batch_size), np.int32)
    return 1 / batches_per_second(
        lambda: itertools.chain.from_iterable(
            zip(*map(target.put, rows), strict=True) for _ in itertools.count()
        ),
        seconds=0.5,
    )


@case("arrays/8-devices", devices=8)
def eight_devices():
    for batch_size in (32, 256):
        yield array_race(images_and_labels(), batch_size, {"numpy loop": 1.3, LIBRARIES: 2})


class Virtual(jd.Dataset):
    def __len__(self):
        return 10**11

    def get_batch(self, indices):
        return (indices % 1000).astype(np.int32)


@case("loader/start-up")
def start_up():
    program = (
        "import jax, time; t = time.perf_counter(); import jaxdata; print(time.perf_counter() - t)"
    )
    seconds = [float(subprocess.check_output([sys.executable, "-c", program])) for _ in range(5)]
    yield Figure("import jaxdata, after jax", float(np.median(seconds)), "s", most=0.1)

    jax.device_put(0).block_until_ready()
    for step in (0, 10**9):
        tracemalloc.start()
        start = time.perf_counter()
        saved = jd.Loader(Virtual(), 256, shuffle=True, epochs=None)
        saved.seek(step)
        loader = jd.Loader(Virtual(), 256, shuffle=True, epochs=None)
        loader.set_state(saved.get_state())
        next(iter(loader)).block_until_ready()
        name = f"10^11 rows, first batch at step {step:,}"
        yield Figure(name, time.perf_counter() - start, "s", most=1)
        yield Figure(
            f"{name}, peak memory", tracemalloc.get_traced_memory()[1] / 1e6, "MB", most=50
        )
        tracemalloc.stop()


@case("loader/waiting", devices=8)
def waiting():
    columns = images_and_labels()
    loader = jd.Loader(jd.from_arrays(columns)[:12_800], 256, shuffle=True)
    jax.block_until_ready(next(iter(loader)))
    start, waited = time.perf_counter(), 0.0
    for _ in range(10):
        asked = time.perf_counter()
        batches = iter(loader)
        while batch := next(batches, None):
            waited += time.perf_counter() - asked
            time.sleep(0.005)
            del batch
            asked = time.perf_counter()
    share = waited / (time.perf_counter() - start)
    yield Figure("a 5 ms step's wait for batches, over 10 epochs", 100 * share, "%", most=1)

    time.sleep(0.2)
    before = time.process_time()
    time.sleep(2)
    yield Figure(
        "CPU use of an idle loader", 100 * (time.process_time() - before) / 2, "%", most=0.5
    )
