"""TFRecords over a slow network, from a cold disk, in many shards, and in little memory."""

import json
import os
import statistics
import subprocess
import sys
import time
import urllib.request
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pathlib import Path

import jax
import record_shards as shards
from harness import (
    Contender,
    Figure,
    case,
    data_folder,
    drop_from_page_cache,
    printed_by,
    rate_on_every_core,
)

import jaxdata as jd
from jaxdata.formats.tfrecord.framing import INDEXER
from jaxdata.storage.files import expand

STEPS = shards.RECORDS // shards.BATCH
ROUNDS = 3


def rate(contender: Contender, steps: int) -> float:
    """Examples a second over the first `steps`, start-up included."""
    start = time.perf_counter()
    for batch in islice(contender(), steps):
        jax.block_until_ready(batch["label"])
    return steps * shards.BATCH / (time.perf_counter() - start)


@contextmanager
def served(folder: Path, *options: str) -> Iterator[str]:
    """The URL of a folder, which a process of its own serves."""
    script = Path(__file__).parents[2] / "tests" / "web_server.py"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, script, folder, *options], **pipes) as server:
        yield server.stdout.readline().strip()


def one_epoch(files: str | list[Path]) -> jd.Loader:
    return jd.Loader(jd.tfrecord(files, shards.FEATURES), shards.BATCH, shuffle=True)


def over_the_network(folder: Path, label: str) -> Iterator[Figure]:
    """Each run is the first epoch of a dataset just opened, so nothing comes from memory."""
    files = shards.shards(folder)
    if not all(Path(f"{file}.jdindex").exists() for file in files):
        for file in expand(files):
            INDEXER.write_sidecar(file, INDEXER.scan(file))
    needed = sum(file.stat().st_size for file in files)
    records = len(jd.tfrecord(files))
    rounds = ROUNDS if records == shards.RECORDS else 1
    rates: dict[str, list[float]] = {}
    rate(partial(one_epoch, shards.pattern(folder)), 10)
    with served(folder) as prompt, served(folder, "--delay=0.03") as slow:
        for url in [prompt, slow] * rounds:
            contender = partial(iter, one_epoch(shards.pattern(url)))
            rates.setdefault(url, []).append(rate(contender, records // shards.BATCH))
        with urllib.request.urlopen(f"{slow}/-counts") as reply:
            requests, sent = json.load(reply)
    best, delayed = (statistics.median(rates[url]) for url in (prompt, slow))
    yield Figure(f"{label}, no delay", best, "examples/s")
    yield Figure(f"{label}, 30 ms of delay / no delay", delayed / best, "x", least=0.7)
    yield Figure(f"{label}, requests per 100 records", 100 * requests / rounds / records, most=1)
    yield Figure(f"{label}, bytes fetched / needed", sent / rounds / needed, "x", most=1.2)


@case("storage/network")
def network() -> Iterator[Figure]:
    yield from over_the_network(shards.plain(), "330 MB")
    yield from over_the_network(shards.repeated(shards.plain(), 10), "3 GB")


@case("storage/faults")
def faults() -> Iterator[Figure]:
    def checksums(files: str) -> list[list[int]]:
        batches = map(jax.device_get, one_epoch(files))
        return [[zlib.crc32(column) for column in batch.values()] for batch in batches]

    with served(shards.plain(), "--fault-rate=0.05") as url:
        pairs = zip(*(checksums(shards.pattern(at)) for at in (url, shards.plain())), strict=True)
    yield Figure("batches changed by 5% of faults", sum(a != b for a, b in pairs), most=0)


@case("storage/cold")
def cold_page_cache() -> Iterator[Figure]:
    """One epoch, after the files have been dropped from the page cache."""
    folder = shards.plain()
    peers = {name: peer for name, peer in shards.peers(folder).items() if "tf.data" in name}
    contenders = shards.ours(folder) | peers
    runs: dict[str, list[float]] = {name: [] for name in contenders}
    for name in [*contenders] * ROUNDS:
        if not runs[name]:
            rate(contenders[name], 2)  # loads the library
        drop_from_page_cache(shards.shards(folder))
        runs[name].append(rate(contenders[name], STEPS))
    rates = {name: statistics.median(values) for name, values in runs.items()}
    yield from (Figure(name, value, "examples/s") for name, value in rates.items())
    best = max(peers, key=rates.__getitem__)
    for name in shards.ours(folder):
        yield Figure(f"{name} / {best}", rates[name] / rates[best], "x", least=2)

    def read_files() -> int:
        for path in paths:
            with path.open("rb", buffering=0) as stream:
                while stream.readinto(buffer):
                    pass
        return shards.RECORDS // os.cpu_count()

    paths, buffer = iter(shards.shards(folder)), bytearray(1 << 20)
    drop_from_page_cache(shards.shards(folder))
    limit = rate_on_every_core(read_files)
    yield Figure("the limit: reading the files in order on every core", limit, "examples/s")


FIRST_BATCH = """
import sys, time, jax
jax.device_put(0).block_until_ready()
start = time.perf_counter()
import record_shards
jax.block_until_ready(next(iter(record_shards.loader(sys.argv[1]))))
print(time.perf_counter() - start)
"""


@case("storage/first-batch")
def first_batch() -> Iterator[Figure]:
    for label, folder in [
        ("330 MB", shards.plain()),
        ("3 GB", shards.repeated(shards.plain(), 10)),
    ]:
        # The first run warms the caches.
        _, *seconds = (printed_by(FIRST_BATCH, shards.pattern(folder)) for _ in range(1 + ROUNDS))
        yield Figure(f"{label}, from JAX being ready", statistics.median(seconds), "s", most=1)


MANY_SHARDS = """
import itertools, resource, sys, threading, jaxdata as jd
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
batches = itertools.islice(jd.Loader(jd.tfrecord(sys.argv[1]), 256, shuffle=True, threads=2), 390)
print(max(threading.active_count() for _ in batches))
"""


@case("storage/5000-shards")
def many_shards() -> Iterator[Figure]:
    def write(folder: Path) -> None:
        jd.write_tfrecord(shards.examples(100_000), folder / "x", 5000)

    many = shards.pattern(data_folder("records-5000", write))
    few = shards.pattern(shards.plain())
    # The first runs make the indexes.
    threads = [printed_by(MANY_SHARDS, files) for files in (few, many, few, many)][2:]
    yield Figure("threads under ulimit -n 256, with 5,000 shards", threads[1], most=threads[0])
    yield Figure(
        "5,000 shards, five epochs", rate(partial(shards.loader, many), 2000), "examples/s"
    )


PEAK_MEMORY = """
import itertools, re, sys, record_shards
for _ in itertools.islice(getattr(record_shards, sys.argv[1])(sys.argv[2]), int(sys.argv[3])):
    pass
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


@case("storage/memory")
def peak_memory() -> Iterator[Figure]:
    """Over 3 million examples. Below 1.25 GiB data is kept, so there memory grows with it."""
    for kind, times in [("loader", 5), ("record_input", 5), ("loader", 1)]:
        peaks = []
        for scale in (times, 10 * times):
            files = shards.pattern(shards.repeated(shards.plain(), scale))
            next(iter(shards.loader(files)))  # fills the caches of indexes and kernels
            peaks.append(printed_by(PEAK_MEMORY, kind, files, 8 * STEPS) * 1024)
        label = f"{kind}, {times * shards.RECORDS:,} records"
        yield Figure(f"{label}, peak", peaks[0] / 1e6, "MB")
        growth = (peaks[1] - peaks[0]) / (9 * times * shards.RECORDS)
        yield Figure(f"{label} and ten times as many, growth", growth, "bytes/record", most=16)


@case("storage/inflation")
def inflation() -> Iterator[Figure]:
    """Too much gzip to keep, in so few files that every lane starts inside one."""

    def write(folder: Path) -> None:
        (folder / "x-0").write_bytes(
            b"".join(map(Path.read_bytes, shards.shards(shards.gzipped())))
        )

    loader = one_epoch(shards.shards(shards.repeated(data_folder("records-one-gzip", write), 5)))
    inflated = used = 0
    for epoch in ("first", "second"):
        for _ in loader:
            pass
        stats = loader.stats
        ratio = (stats.bytes_read - inflated) / (stats.bytes_used - used)
        inflated, used = stats.bytes_read, stats.bytes_used
        yield Figure(
            f"times inflated, {epoch} epoch", ratio, most=None if epoch == "first" else 1.2
        )
