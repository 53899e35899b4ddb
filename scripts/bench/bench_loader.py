"""The shuffle's quality, many hosts, Python maps, and loops that stay on the devices."""

import itertools
import os
import time

import jax
import jax.numpy as jnp
import numpy as np
from bench_arrays import array_cost, images_and_labels, numpy_loop, other_peers
from harness import Figure, Race, case, data_folder, on_devices, rate_on_every_core

import jaxdata as jd
from jaxdata import features as F
from jaxdata.core.source import source_of
from jaxdata.loader.plan import Plan
from jaxdata.loader.reader import Reader
from jaxdata.order.decision import decide
from jaxdata.order.schedule import Schedule


def classes_per(batches, rows):
    groups = np.sort(np.reshape(batches, (-1, rows)), axis=1)
    return float(1 + np.count_nonzero(np.diff(groups), axis=1).mean())


@case("shuffle/mixing")
def mixing():
    """1,000 classes of 400 records, sorted, in 128 shards. The buffer holds 10,000."""
    import tensorflow as tf

    labels = jd.from_arrays({"label": np.arange(400_000) // 400})
    folder = data_folder("sorted-classes", lambda to: jd.write_tfrecord(labels, to / "x", 128))
    files = sorted(map(str, folder.glob("x-*")))
    dataset = jd.tfrecord(files, {"label": F.Fixed((), "int32")})
    theirs = (
        tf.data.Dataset.from_tensor_slices(files)
        .shuffle(len(files), seed=0)
        .interleave(tf.data.TFRecordDataset, cycle_length=16)
        .shuffle(10_000, seed=0)
        .batch(256, drop_remainder=True)
        .map(
            lambda records: tf.io.parse_example(
                records, {"label": tf.io.FixedLenFeature((), tf.int64)}
            )
        )
    )
    peer = [batch["label"] for batch in theirs.as_numpy_iterator()]
    loaders = {
        "StreamShuffle": jd.Loader(dataset, 256, shuffle=jd.StreamShuffle(10_000), sharding="host"),
        "ShardShuffle": jd.Loader(dataset, 256, shuffle=jd.ShardShuffle(10_000), sharding="host"),
        "RecordInput": jd.RecordInput(
            files,
            batch_size=256,
            features={"label": F.Fixed((), "int32")},
            epochs=1,
            sharding="host",
        ),
    }
    for name, loader in loaders.items():
        ours = [batch["label"] for batch in loader]
        in_a_batch = 1 if name == "StreamShuffle" else 2
        for place, rows, least in [("a batch", 256, in_a_batch), ("each of 8 devices", 32, 0.5)]:
            counts = classes_per(ours, rows), classes_per(peer, rows)
            label = f"classes in {place}, {name} ({counts[0]:.1f}) / tf.data ({counts[1]:.1f})"
            yield Figure(label, counts[0] / counts[1], "x", least)


class Shards(jd.Dataset):
    """100 million records of 0.8 kB in 1,000 files. A row is its own index."""

    blocks = jd.Blocks.of_files([100_000] * 1000, [80_000_000] * 1000)

    def __len__(self):
        return 100_000_000

    def get_batch(self, indices):
        return indices


@case("hosts/simulated")
def simulated_hosts():
    """One host of many, each with 64 rows of a batch, through the loader's own reader."""
    source, rows, costs = source_of(Shards()), 64, {}
    for hosts in (16, 256, 1024):
        lanes = max(hosts, 256)
        choices = {"kind": "stream", "parallelism": lanes}
        for shuffle in ({"kind": "global"}, decide(choices, source, hosts * rows)):
            schedule = Schedule(source.size, hosts * rows, "drop", shuffle.get("parallelism", 1))
            own = {hosts * rows: np.arange(rows) + rows * (hosts // 2)}
            reader = Reader(Plan(source, schedule, shuffle, 0), own, same_shapes=True)
            steps = schedule.epoch_start(1)
            list(reader.read(0, 1))
            start = time.perf_counter()
            used = [
                r.batch for s in range(0, steps, 64) for r in reader.read(s, min(64, steps - s))
            ]
            cost = costs[shuffle["kind"], hosts] = (time.perf_counter() - start) / steps * 1e6
            name = f"{shuffle['kind']} shuffle, a step on {hosts} hosts ({cost:.1f} us) / on 16"
            yield Figure(name, cost / costs[shuffle["kind"], 16], "x", most=2)
        starts, used = source.blocks.starts, np.concatenate(used)
        touched = np.unique(starts.searchsorted(used, "right") - 1)
        ratio = np.diff(starts)[touched].sum() / len(used)
        yield Figure(f"{hosts} hosts, {lanes} lanes: bytes read over used", ratio, "x", most=1.2)


def hold_the_gil(example):
    total = 0
    for number in range(5000):
        total += number * number
    return example | {"total": np.int32(total % 1000)}


def map_race(function, batch_size, ours, goals, workers):
    import grain

    columns = images_and_labels()
    dataset = jd.from_arrays(columns).map(function)

    def by_grain(processes):
        examples = grain.MapDataset.range(60_000).shuffle(seed=0).repeat()
        examples = examples.map(lambda i: function({name: c[i] for name, c in columns.items()}))
        batches = examples.to_iter_dataset(grain.ReadOptions(0, 0)).batch(batch_size)
        return on_devices(batches.mp_prefetch(grain.MultiprocessingOptions(processes, 4)))

    def by_jaxdata(processes):
        return lambda: jd.Loader(
            dataset, batch_size, shuffle=True, epochs=None, processes=processes
        )

    peers = {f"grain, {n} processes": lambda n=n: by_grain(n) for n in workers}
    if ours:
        peers["jaxdata without processes"] = by_jaxdata(0)
    return Race(batch_size, {f"jaxdata, {ours} processes": by_jaxdata(ours)}, peers, goals)


@case("maps/holding-the-gil")
def gil_map():
    yield map_race(hold_the_gil, 64, 2, {"jaxdata without processes": 1.5, "grain": 1}, (0, 2))


@case("maps/light")
def light_map():
    def flip(example):
        return example | {"image": example["image"][:, ::-1]}

    yield map_race(flip, 256, 0, {"grain": 2}, (0, 2))


@case("scan/logistic-regression")
def scan():
    columns = images_and_labels()

    def step(weights, batch):
        def loss(weights):
            scores = jax.nn.log_softmax(batch["image"].reshape(32, -1) / 255 @ weights)
            return -jnp.take_along_axis(scores, batch["label"][:, None], 1).mean()

        return weights - 0.01 * jax.grad(loss)(weights), None

    def looped(jitted):
        weights, batches = jnp.zeros((784, 10)), on_devices(numpy_loop(columns, 32))
        while True:
            for batch in itertools.islice(batches, 60_000 // 32):
                weights, _ = jitted(weights, batch)
            yield weights

    def scanned(loader):
        weights = jnp.zeros((784, 10))
        while True:
            weights, _ = loader.scan(step, weights)
            yield weights

    def contender(resident):
        loader = jd.Loader(columns, 32, shuffle=True, resident=resident)
        return lambda: scanned(loader)

    jitted = jax.jit(step)
    yield Race(
        60_000,
        ours={"jaxdata, scan": contender(False), "jaxdata, resident scan": contender(True)},
        peers={"numpy loop": lambda: looped(jitted)},
        goals={"numpy loop": 2.5},
    )


def shapes_race(name, columns, batch_size):
    return Race(
        batch_size,
        ours={"jaxdata": lambda: jd.Loader(columns, batch_size, shuffle=True, epochs=None)},
        peers=other_peers(columns, batch_size),
        goals={"tf.data|PyTorch|jax-dataloader": 2},
        title=f"{name}, batch {batch_size:,}",
    )


def other_shapes():
    def table(rows, width, count=1):
        return {
            f"c{n}": np.random.default_rng(n).random((rows, width), np.float32)
            for n in range(count)
        }

    yield shapes_race("4-byte rows", table(4_000_000, 1), jax.device_count())
    yield shapes_race("4-byte rows", table(4_000_000, 1), 16_384)
    yield shapes_race("100 columns", table(50_000, 1, 100), 256)
    limit = 256 / array_cost(100, 256)
    yield Figure("the limit: making, awaiting and freeing 100 jax.Arrays", limit, "examples/s")
    yield shapes_race("150 kB rows", table(2_000, 37_632), 128)
    yield shapes_race("4 MB rows", table(96, 1 << 20), 8)
    yield Figure("the limit: copying memory on every core", copy_rate() / 1e9, "GB/s")


def copy_rate():
    pairs = iter(np.ones((os.cpu_count(), 2, 200_000_000), np.uint8))

    def copy():
        target, source = next(pairs)
        for _ in range(10):
            np.copyto(target, source)
        return 10 * source.nbytes

    return rate_on_every_core(copy)


case("shapes/1-device")(other_shapes)
case("shapes/8-devices", devices=8)(other_shapes)
