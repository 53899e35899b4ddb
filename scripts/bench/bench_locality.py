"""Bytes fetched from an S3 bucket over bytes used, through views and on one host of many."""

import os
import struct
import tempfile
import time
from pathlib import Path

import numpy as np
from bench_buckets import linked, rows_of
from harness import Figure, case, data_folder
from s3_server import S3Server

import jaxdata as jd
from jaxdata.loader.lookahead import Lookahead
from jaxdata.loader.reader import Reader
from jaxdata.runtime import budget

BATCH = 1024
LENGTH = 2048
PAYLOAD, MEGABYTES = 110_000, 40
ROWS_A_READ = 1024
# The default of a machine with 6 to 16 GB.
BUDGET_MIB = "2048"


def token_files() -> Path:
    """100 sources of 8 files of 500 MiB, and a Megatron corpus of 4 GB. All are holes."""

    def write(folder: Path) -> None:
        sizes = np.random.default_rng(0).integers(100, 4000, 1_000_000).astype(np.int32)
        header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, len(sizes), len(sizes) + 1)
        offsets = (np.cumsum(sizes, dtype=np.int64) - sizes) * 2
        tables = sizes, offsets, np.arange(len(sizes) + 1)
        (folder / "corpus.idx").write_bytes(header + b"".join(map(np.ndarray.tobytes, tables)))
        files = {f"{n // 8}-{n % 8}.bin": 500 << 20 for n in range(800)}
        for name, size in (files | {"corpus.bin": int(sizes.sum()) * 2}).items():
            with (folder / name).open("wb") as stream:
                stream.truncate(size)

    return data_folder("token-holes", write)


def fetched(server, label, dataset, row_bytes, hosts=1, most_bytes=3 << 30, shuffle=True):
    """One host's rows of an epoch, or its first `most_bytes`, through the loader's own reader."""
    loader = jd.Loader(dataset, BATCH, shuffle=shuffle, sharding="host")
    plan, rows = loader._feed.plan, BATCH // hosts
    reader = Reader(plan, {BATCH: np.arange(rows) + rows * (hosts // 3)}, same_shapes=False)
    steps = min(plan.source.size // BATCH, most_bytes // (rows * row_bytes))
    lookahead, count, held = Lookahead(reader, 0, steps), ROWS_A_READ // rows, 0
    server.traffic()
    for step in range(0, steps, count):
        lookahead.before_reading(step, min(count, steps - step))
        list(reader.read(step, min(count, steps - step)))
        held = max(held, budget.held_bytes())
    time.sleep(0.5)
    requests, nbytes = server.traffic()
    label += f", one host of {hosts:,}" * (hosts > 1)
    label += (
        f" ({nbytes / requests / 1000:,.0f} kB a request, {held / budget.limit():.0%} of budget)"
    )
    return Figure(label, nbytes / (steps * rows * row_bytes), "x", most=1.5)


@case("locality/tokens")
def tokens():
    os.environ["JAXDATA_READ_CACHE_MIB"] = BUDGET_MIB
    with S3Server(token_files()) as server:

        def mix(sources):
            options = {"dtype": "uint16", "storage_options": server.options}
            parts = [
                jd.tokens(f"{server.url}/{n}-*.bin", LENGTH, **options) for n in range(sources)
            ]
            return jd.mix(parts, np.random.default_rng(0).uniform(1, 5, sources))

        def packed():
            documents = jd.tokens(f"{server.url}/corpus.bin", storage_options=server.options)
            return jd.pack(documents, 2 * LENGTH)

        for hosts in (1, 256):
            yield fetched(server, "packed documents", packed(), 4 * LENGTH, hosts, 4 << 30)
        for hosts, most in [(1, 2 << 30), (8, 512 << 20), (256, 32 << 20)]:
            for sources in (12, 100):
                yield fetched(server, f"a mix of {sources}", mix(sources), 2 * LENGTH, hosts, most)


@case("locality/records")
def records():
    """TFRecord files with counts and no sidecars, so that each is indexed as it is read."""
    os.environ["JAXDATA_READ_CACHE_MIB"] = BUDGET_MIB
    count = rows_of(PAYLOAD, MEGABYTES)

    def opened(server, first, files):
        os.environ["JAXDATA_CACHE"] = tempfile.mkdtemp(dir=caches)
        names = f"{server.url}/x-{{{first:05d}..{first + files - 1:05d}}}"
        return jd.tfrecord(names, counts=count, storage_options=server.options)

    with S3Server(linked(PAYLOAD, 4096, MEGABYTES)) as at, tempfile.TemporaryDirectory() as caches:
        yield fetched(at, "1,000 files", opened(at, 0, 1000), PAYLOAD, 256)
        wide = jd.StreamShuffle(parallelism=1024)
        yield fetched(at, "4,000 files", opened(at, 0, 4000), PAYLOAD, 1024, shuffle=wide)
        mix = jd.mix([opened(at, 300 * n, 300) for n in range(12)], range(1, 13))
        yield fetched(at, "a mix of 12", mix, PAYLOAD, most_bytes=2 << 30)
        yield fetched(at, "a mix of 12", mix, PAYLOAD, 8, most_bytes=1 << 30)
        rows = np.random.default_rng(0).permutation(80 * count)[: 72 * count]
        yield fetched(at, "90% in a random order", opened(at, 0, 80).subset(rows), PAYLOAD)
