"""Gigabytes of Parquet in an S3 bucket with 30 ms of delay. The server counts the bytes."""

import os
import time
from contextlib import closing

import numpy as np
from bench_tables import parquet_files, scalar_rows, text_rows
from harness import Figure, case, data_folder
from s3_server import S3Server

import jaxdata as jd
from jaxdata.formats.parquet.footers import STORED

DELAY = 0.03
BATCH = 4096


def bucket(rows, count, files):
    """A server of this many shards, which are links to two of `count` rows each."""

    def write(folder):
        sources = parquet_files(rows, 2 * count, files=2)
        for number in range(files):
            os.link(sources[number % 2], folder / f"{number:03}.parquet")

    return S3Server(data_folder(f"parquet-bucket-{rows.__name__}-{count}-{files}", write), DELAY)


def opened(server, names="*", columns=None):
    return jd.parquet(f"{server.url}/{names}.parquet", columns, storage_options=server.options)


def stored_bytes(dataset):
    return int(dataset.source.groups.chunks[..., STORED].sum())


def one_epoch(name, server, dataset, stored, most):
    server.traffic()
    start = time.perf_counter()
    with closing(jd.Loader(dataset, BATCH, shuffle=True)) as loader:
        batches = iter(loader)
        next(batches)
        seconds, first = time.perf_counter() - start, server.traffic()
        rows = BATCH * (1 + sum(1 for _ in batches))
    rate, rest = rows / (time.perf_counter() - start), server.traffic()
    nbytes = first.nbytes + rest.nbytes
    yield Figure(f"{name}, first batch", seconds, "s")
    yield Figure(f"{name}, fetched before it", first.nbytes / 2**30, "GiB", most=1)
    yield Figure(f"{name}, fetched / the chosen columns", nbytes / stored, "x", most=most)
    yield Figure(f"{name}, a request", nbytes / (first.requests + rest.requests) / 2**20, "MiB")
    yield Figure(f"{name}, speed", rate, "examples/s")


@case("parquet/bucket-text")
def text():
    """3 GB in the bucket. The bytes include the next epoch's first pages, which are read ahead."""
    with bucket(text_rows, 180_000, 54) as server:
        dataset = opened(server)
        yield from one_epoch("text", server, dataset, stored_bytes(dataset), 1.15)


@case("parquet/bucket-numbers")
def numbers():
    with bucket(scalar_rows, 200_000, 72) as server:
        dataset = opened(server, columns=[f"feature{number}" for number in range(20)])
        yield from one_epoch("20 of 31 columns", server, dataset, stored_bytes(dataset), 1.15)


@case("parquet/bucket-mix")
def mix():
    with bucket(text_rows, 180_000, 18) as server:
        parts = [opened(server, f"{number:03}") for number in range(12)]
        mixed = jd.mix(parts, [1] * 12, length=sum(map(len, parts)))
        yield from one_epoch("a mix of 12", server, mixed, sum(map(stored_bytes, parts)), 1.5)


@case("parquet/bucket-one-host")
def one_host(hosts=256, steps_a_read=8):
    """Reads one host's rows of an epoch, and announces them as a loader does."""
    with bucket(text_rows, 180_000, hosts) as server:
        dataset = opened(server)
        loader, source = jd.Loader(dataset, 4 * BATCH, shuffle=True), dataset.source
        rows = 4 * BATCH // hosts
        mine = np.concatenate([loader.indices_at(n)[:rows].copy() for n in range(len(loader))])
        server.traffic()
        for start in range(0, len(mine), count := rows * steps_a_read):
            if len(ahead := mine[start + source.lookahead // 4 :][:count]):
                source.prefetch(jd.Request.direct(ahead))
            request = jd.Request.direct(mine[start:][:count])
            request.streaming = True
            source.get(request)
        ratio = server.traffic().nbytes * hosts / stored_bytes(dataset)
        yield Figure("one host of 256, fetched / its share", ratio, "x", most=1.5)
