"""Workers on Ray and in processes, beside jaxdata's own threads and Ray Data."""

import os
import tempfile
import time
from contextlib import closing, contextmanager
from functools import partial
from unittest.mock import patch

import bench_buckets
import bench_images
import numpy as np
from harness import Figure, case
from helpers import loopback_ray
from s3_server import S3Server

import jaxdata as jd

BATCH, SECONDS = 128, 6
CORES = os.cpu_count()


@contextmanager
def local_ray():
    with tempfile.TemporaryDirectory() as home, patch.dict(os.environ, loopback_ray(home)):
        import ray

        ray.init(address="local", include_dashboard=False, logging_level="ERROR")
        yield ray
        ray.shutdown()


def steady(batches, batch_size, seconds=SECONDS):
    """Examples a second, and this process's CPU microseconds for each, once the queues are dry."""
    import jax

    with closing(batches):
        iterator = iter(batches)
        jax.block_until_ready(next(iterator))
        for duration in (seconds / 2, seconds):
            count, start, cpu = 0, time.perf_counter(), time.process_time()
            while (elapsed := time.perf_counter() - start) < duration:
                jax.block_until_ready(next(iterator))
                count += batch_size
    return count / elapsed, (time.process_time() - cpu) / count * 1e6


def ray_data(ray, files, actors):
    """Given the files' bytes in its object store, which spares it the reading."""
    ray.data.DataContext.get_current().enable_progress_bars = False
    rows = bench_images.records(files).to_numpy()
    items = [
        {"image": image, "label": int(label)} for image, label in zip(*rows.values(), strict=True)
    ]
    data = ray.data.from_items(
        items * 12, override_num_blocks=12 * len(items) // BATCH
    ).materialize()
    ray.cloudpickle.register_pickle_by_value(bench_images)
    crop, rng = bench_images.pillow_crop, np.random.default_rng(0)

    def decode(batch):
        images = [crop({"image": each, "label": 0}, rng)["image"] for each in batch["image"]]
        return {"image": np.stack(images), "label": batch["label"].astype(np.int32)}

    class Decode:
        __call__ = staticmethod(decode)

    data = data.randomize_block_order()
    compute = {"compute": ray.data.ActorPoolStrategy(size=CORES)} if actors else {}
    data = data.map_batches(Decode if actors else decode, batch_size=BATCH, **compute)
    while True:
        yield from data.iter_jax_batches(batch_size=BATCH, prefetch_batches=2, drop_last=True)


@case("workers/jpeg")
def jpeg():
    files = bench_images.shards(bench_images.imagenet_sized, 1024)
    dataset = jd.decode_images(bench_images.records(files), bench_images.SIZE, crop="random")
    load = partial(jd.Loader, dataset, BATCH, shuffle=True, epochs=None)
    with local_ray() as ray:
        contenders = {
            "threads": load,
            "processes": partial(load, processes=CORES),
            "Ray": partial(load, workers=jd.Ray(CORES)),
            "Ray Data, tasks": partial(ray_data, ray, files, False),
            "Ray Data, actors": partial(ray_data, ray, files, True),
        }
        runs = [[steady(start(), BATCH) for start in contenders.values()] for _ in range(3)]
    rates, costs = (dict(zip(contenders, each, strict=True)) for each in np.median(runs, axis=0).T)
    for name, rate in rates.items():
        yield Figure(name, rate, "images/s")
    peer = max(rates["Ray Data, tasks"], rates["Ray Data, actors"])
    yield Figure("Ray / Ray Data", rates["Ray"] / peer, "x", least=2)
    for name in ("Ray", "processes"):
        yield Figure(f"{name} / threads", rates[name] / rates["threads"], "x", least=0.9)
        yield Figure(f"{name}, the trainer's CPU", costs[name], "µs an image", most=50)


@case("workers/sleeping")
def sleeping():
    dataset = jd.from_arrays(np.arange(10**6)).map(lambda row: time.sleep(0.002) or row)
    with local_ray():
        for count in (1, 2, 4, 8, 16):
            loader = jd.Loader(dataset, BATCH, shuffle=True, workers=jd.Ray(count))
            next(iter(loader))
            time.sleep(count)  # until all have started
            rate, _ = steady(loader, BATCH)
            one = rate if count == 1 else one  # noqa: F821
            yield Figure(
                f"{count} workers ({rate:,.0f} a second) / one", rate / one, "x", 0.9 * count
            )


@case("workers/bytes")
def fetched():
    payload = bench_buckets.KINDS["110 kB"]
    folder = bench_buckets.linked(payload, 256, 16)
    with S3Server(folder, bench_buckets.DELAY) as server, tempfile.TemporaryDirectory() as cache:
        os.environ |= {"JAXDATA_CACHE": cache, "JAXDATA_READ_CACHE_MIB": "2048"}
        dataset = bench_buckets.loader(server.url, server.options, payload, 16).dataset
        with closing(jd.Loader(dataset, 1024, shuffle=True, processes=4)) as loader:
            for _ in loader:
                pass
        ratio = server.traffic().nbytes / bench_buckets.nbytes(folder)
    yield Figure("bytes fetched by 4 processes / the data", ratio, "x", most=1.15)
