"""What a long or a careless job leaves behind, and how costs grow with the job."""

import gc
import os
import threading
import time
from itertools import islice
from pathlib import Path

import numpy as np
import record_shards as shards
from bench_arrays import images_and_labels
from bench_sweep import token_shards
from bench_tables import parquet_files, pixel_rows, small_arrays, tar_files
from harness import Figure, case, printed_by

import jaxdata as jd


def resident_mb():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def holdings():
    """Once idle threads have ended."""
    gc.collect()
    time.sleep(1.5)
    return threading.active_count(), len(os.listdir("/proc/self/fd")), resident_mb()


def datasets():
    records = jd.tfrecord(shards.pattern(shards.plain()), shards.FEATURES)
    records.to_numpy()  # so that the cache of file chunks is full from the start
    return {"arrays": jd.from_arrays(images_and_labels()), "TFRecords": records}


@case("endurance/abandoned-loops", devices=8)
def abandoned_loops():
    for name, dataset in datasets().items():
        jd.Loader(dataset, 256, shuffle=True).batch_at(0)
        before = holdings()
        for seed in range(1_000):
            for _ in islice(jd.Loader(dataset, 256, shuffle=True, seed=seed), 1 + seed % 100):
                pass
        threads, descriptors, memory = (a - b for a, b in zip(holdings(), before, strict=True))
        yield Figure(f"{name}, threads left by 1,000 loops", threads, most=0)
        yield Figure(f"{name}, descriptors left", descriptors, most=0)
        yield Figure(f"{name}, memory left", memory, "MB", most=20)


@case("endurance/a-million-steps")
def a_million_steps():
    for name, dataset in datasets().items():
        shuffle = jd.ShardShuffle() if name == "TFRecords" else True
        batches, sizes = iter(jd.Loader(dataset, 32, shuffle=shuffle, epochs=None)), []
        for _ in range(100):
            for _ in islice(batches, 10_000):
                pass
            sizes.append(resident_mb())
        growth = max(sizes[-10:]) - max(sizes[10:20])
        yield Figure(f"{name}, from the second tenth to the last", growth, "MB", most=20)


EPOCH = """
import re, sys, time, jax, numpy as np, jaxdata as jd, record_shards
def epoch(files):
    start = time.perf_counter()
    for batch in jd.Loader({}, 256, shuffle=True):
        pass
    return time.perf_counter() - start
def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
jax.device_put(0)
before = peak()
epoch(sys.argv[1:2])
seconds = epoch(sys.argv[1:])
print([seconds, peak() - before])
"""


@case("endurance/ten-times-the-data")
def growth():
    """One epoch of a dataset just opened, over the same files listed once and ten times."""
    records = "jd.tfrecord(files, record_shards.FEATURES)"
    for name, files, dataset in [
        ("TFRecord", shards.shards(shards.plain()), records),
        ("gzipped TFRecord", shards.shards(shards.gzipped()), records),
        ("WebDataset", tar_files("arrays", "npy", small_arrays), "jd.webdataset(files)"),
        ("Parquet", parquet_files(pixel_rows, 60_000), "jd.parquet(files)"),
        ("tokens", token_shards(1), "jd.tokens(files, 1024, dtype='uint16')"),
    ]:
        runs = [[printed_by(EPOCH.format(dataset), *files * n) for n in (1, 10)] for _ in range(3)]
        once, tenfold = np.median(runs, axis=0)
        for cost, ratio in zip(("time", "memory"), tenfold / once, strict=True):
            yield Figure(f"{name}, {cost}", ratio, "x", most=11)
