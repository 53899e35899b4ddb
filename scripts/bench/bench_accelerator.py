"""How well the loader feeds this machine's devices. It needs only JAX and jaxdata:

    python scripts/bench/bench_accelerator.py

On CPU devices, which take batches over without a copy, the batches and the model are small, and
only the figure for memory has a goal.
"""

import functools
import itertools
import sys
import time
from contextlib import closing

import jax
import jax.numpy as jnp
import numpy as np
import record_shards
from harness import Figure, batches_per_second, case, row_sharding, run_case

import jaxdata as jd
from jaxdata.runtime.jax_compat import memory_stats
from jaxdata.runtime.limits import usable_cores
from jaxdata.runtime.threads import ahead

SECONDS = 2
SIDE, PATCH, CLASSES = 224, 16, 1000


def on_cpu():
    return jax.default_backend() == "cpu"


@functools.cache
def images():
    """600 MB of ImageNet-sized pixels, which is more than a processor's cache holds."""
    rng = np.random.default_rng(0)
    pixels = rng.integers(256, size=(4096, SIDE, SIDE, 3), dtype=np.uint8)
    return {"image": pixels, "label": rng.integers(CLASSES, size=len(pixels), dtype=np.int32)}


def image_batch():
    rows = (8 if on_cpu() else 256) * jax.device_count()
    return jd.from_arrays(images()).get_batch(np.arange(rows) % len(images()["label"]))


def image_loader(**settings):
    rows = len(image_batch()["label"])
    return jd.Loader(images(), rows, shuffle=True, epochs=None, **settings)


def rate(batches):
    """Batches a second. Afterwards no thread is left running."""
    with closing(batches):
        return batches_per_second(lambda: batches, SECONDS)


def nbytes(tree):
    return sum(leaf.nbytes for leaf in jax.tree.leaves(tree))


def transfer():
    batch, sharding = image_batch(), row_sharding()

    def copies(source):
        return ahead((jax.device_put(source, sharding) for _ in itertools.count()), 2)

    rates = {"jax.device_put of one numpy batch": rate(copies(batch))}
    if "pinned_host" in [memory.kind for memory in jax.local_devices()[0].addressable_memories()]:
        pinned = jax.device_put(batch, sharding.with_memory_kind("pinned_host"))
        rates["a copy from pinned memory"] = rate(copies(pinned))
    ours = rate(image_loader())
    yield Figure("transfer, the loader with its shuffled reads", ours * nbytes(batch) / 1e9, "GB/s")
    for name, theirs in rates.items():
        label = f"transfer, the loader / {name} ({theirs * nbytes(batch) / 1e9:,.1f} GB/s)"
        yield Figure(label, ours / theirs, "x")


def initial_weights():
    """Residual MLP blocks over patches: a vision transformer's arithmetic, less the attention."""
    width, depth = (32, 2) if on_cpu() else (1024, 8)
    shapes = [(PATCH * PATCH * 3, width), *[(width, 4 * width), (4 * width, width)] * depth]
    rng = np.random.default_rng(0)
    weights = [rng.normal(0, s[0] ** -0.5, s).astype("f4") for s in [*shapes, (width, CLASSES)]]
    return jax.device_put(weights, row_sharding().update(spec=jax.P()))


@functools.partial(jax.jit, donate_argnums=0)
def train_step(weights, batch):
    def loss(weights):
        first, *blocks, last = (w.astype("float32" if on_cpu() else "bfloat16") for w in weights)
        patches = batch["image"].reshape(-1, SIDE // PATCH, PATCH, SIDE // PATCH, PATCH * 3)
        patches = patches.swapaxes(2, 3).reshape(len(patches), -1, len(first))
        values = (patches.astype(first.dtype) / 128 - 1) @ first
        for up, down in zip(blocks[::2], blocks[1::2], strict=True):
            values += jax.nn.gelu(jax.nn.standardize(values) @ up) @ down
        scores = jax.nn.log_softmax((values.mean(1) @ last).astype("float32"))
        return -jnp.take_along_axis(scores, batch["label"][:, None], 1).mean()

    value, gradients = jax.value_and_grad(loss)(weights)
    return jax.tree.map(lambda w, g: w - 1e-3 * g, weights, gradients), value


def losses(batches):
    """A training loop that waits for the step before the one that it has just launched."""
    weights, previous = initial_weights(), None
    for batch in batches:
        weights, loss = train_step(weights, batch)
        if previous is not None:
            yield previous
        previous = loss


def training():
    reused, fed = [], []
    for _ in range(3):
        reused.append(rate(losses(itertools.repeat(jax.device_put(image_batch(), row_sharding())))))
        with closing(image_loader()) as loader:
            fed.append(rate(losses(loader)))
    name = f"training steps a second, fed by the loader / on one batch ({np.median(reused):,.1f})"
    yield Figure(name, np.median(fed) / np.median(reused), "x", None if on_cpu() else 0.97)


def device_memory():
    def held():
        """Bytes on the first device: of all live arrays, and by its allocator's count."""
        device = jax.local_devices()[0]
        arrays = [array for array in jax.live_arrays() if device in array.sharding.device_set]
        live = sum(np.prod(a.sharding.shard_shape(a.shape)) * a.dtype.itemsize for a in arrays)
        return np.array([live, memory_stats(device).get("bytes_in_use", 0)])

    def filled(loader):
        """The most that is held, the caller's batch included, when the loader can fill up."""
        before, most = held(), 0
        with closing(loader):
            for step, batch in enumerate(itertools.islice(loader, 600)):
                if step % 100 == 99:
                    time.sleep(0.3)
                    most = np.maximum(most, held() - before)
                    own = nbytes(batch) / jax.device_count()
        return most / 2**20, own / 2**20

    labels = images()["label"]
    tiny = jd.Loader(np.tile(labels[:, None], 64), 32 * jax.device_count(), epochs=None)
    for name, loader in [("images", image_loader()), ("tiny batches", tiny)]:
        (live, allocated), step = filled(loader)
        label = f"held on a device with {name}, {step:,.3f} MiB a step"
        yield Figure(label, live, "MiB", most=max(3.01 * step, 8))
        if allocated:
            yield Figure(f"{label}, by the allocator's count", allocated, "MiB")


def threads():
    cores = usable_cores()
    counts = sorted({*(1 << power for power in range(cores.bit_length())), cores})
    files = record_shards.pattern(record_shards.repeated(record_shards.plain(), 10))
    rows = 2048 * jax.device_count()

    def record_loader(**settings):
        dataset = jd.tfrecord(files, record_shards.FEATURES)
        return jd.Loader(dataset, rows, shuffle=True, epochs=None, **settings)

    for name, make in [("images in memory", image_loader), ("0.8 kB records", record_loader)]:
        speeds = {}
        for count in [*counts, None]:
            loader = make(threads=count)
            speeds[count] = rate(loader) * loader.batch_size
            label = f"{name}, threads={count} ({speeds[count]:,.0f} examples/s) / threads=1"
            yield Figure(label, speeds[count] / speeds[1], "x")


@case("accelerator", devices=2)
def accelerator():
    for part in (transfer, training, device_memory, threads):
        yield from part()


if __name__ == "__main__":
    sys.exit(not run_case("accelerator", SECONDS, rounds=1))
