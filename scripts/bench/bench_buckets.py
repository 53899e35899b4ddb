"""Gigabytes of TFRecords in an S3 bucket, with counts and no sidecars, under default settings.

Each measurement runs in a fresh process with no indexes, and the server counts the bytes.
"""

import asyncio
import json
import os
import statistics
import tempfile
import threading
import time
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from harness import Figure, case, data_folder, printed_by
from s3_server import S3Server

import jaxdata as jd
from jaxdata import features as F

BATCH = 1024
DELAY = 0.03
# The bytes of a record's payload.
KINDS = {"110 kB": 110_000, "0.8 kB": 784}
# A factor on the count of files, for a trial of the cases themselves.
SCALE = float(os.environ.get("JAXDATA_BENCH_SCALE", 1))


def rows_of(payload: int, megabytes: int) -> int:
    return megabytes * 10**6 // payload


def linked(payload: int, files: int, megabytes: int) -> Path:
    """A folder of shards named x-*, which are links to 8 different ones."""

    def write(folder: Path) -> None:
        rng, rows = np.random.default_rng(0), rows_of(payload, megabytes)
        for number in range(min(files, 8)):
            data = rng.integers(256, size=(rows, payload), dtype=np.uint8)
            columns = {"data": data, "label": np.arange(rows) + number * rows}
            jd.write_tfrecord(jd.from_arrays(columns), folder / f"x-{number:05d}")
        for number in range(8, files):
            (folder / f"x-{number:05d}").hardlink_to(folder / f"x-{number % 8:05d}")

    files = max(int(files * SCALE), 1)
    return data_folder(f"bucket-{payload}-{files}x{megabytes}", write)


def loader(url: str, options: Any, payload: int, megabytes: int, names: str = "x-*") -> jd.Loader:
    features = {"data": F.Raw((payload,), "uint8"), "label": F.Fixed((), "int32")}
    counts = rows_of(payload, megabytes)
    dataset = jd.tfrecord(f"{url}/{names}", features, counts=counts, storage_options=options)
    return jd.Loader(dataset, BATCH, shuffle=True)


def fresh(function: Callable[..., Any], *arguments: Any) -> Any:
    """What a function of this file returns in a new process, once JAX is ready."""
    program = (
        "import json, sys, jax, bench_buckets\n"
        "jax.device_put(0).block_until_ready()\n"
        f"print(json.dumps(bench_buckets.{function.__name__}(*json.loads(sys.argv[1]))))"
    )
    with tempfile.TemporaryDirectory() as cache:
        return printed_by(program, json.dumps(arguments), JAXDATA_CACHE=cache)


def first_batch(share: float, *data: Any) -> float:
    """The seconds from opening the files to the batch that lies this far into the epoch."""
    start = time.perf_counter()
    batches = loader(*data)
    if share:
        batches.seek(int(len(batches) * share))
    jax.block_until_ready(next(iter(batches)))
    return time.perf_counter() - start


def tf_data_first_batch(folder: str, payload: int) -> float:
    import tensorflow as tf

    def parse(records: Any) -> Any:
        kinds = {"data": tf.string, "label": tf.int64}
        parsed = tf.io.parse_example(
            records, {name: tf.io.FixedLenFeature((), kind) for name, kind in kinds.items()}
        )
        return tf.io.decode_raw(parsed["data"], tf.uint8), parsed["label"]

    start = time.perf_counter()
    records = tf.data.Dataset.list_files(f"{folder}/x-*").interleave(
        tf.data.TFRecordDataset, 16, num_parallel_calls=tf.data.AUTOTUNE
    )
    batches = records.shuffle(10_000).batch(BATCH).map(parse)
    jax.block_until_ready(jax.device_put(next(batches.as_numpy_iterator())))
    return time.perf_counter() - start


def epoch(*data: Any) -> list[float]:
    """The seconds and CPU seconds that an epoch takes once the files are listed."""
    batches = loader(*data)
    start, cpu = time.perf_counter(), time.process_time()
    for batch in batches:
        jax.block_until_ready(batch)
    return [time.perf_counter() - start, time.process_time() - cpu]


def warm_epoch(*data: Any) -> list[float]:
    """The same, once a batch of a few files has loaded the libraries and the kernels."""
    next(iter(loader(*data, "x-0000[0-7]")))
    return epoch(*data)


def checksums(*data: Any) -> list[int]:
    return [zlib.crc32(np.asarray(batch["data"])) for batch in loader(*data)]


def obstore_alone(endpoint: str, folder: str) -> float:
    """The CPU seconds that it takes to fetch every file in ranges of 4 MiB, 16 at a time."""
    from obstore.store import S3Store

    keys = {"access_key_id": "dummy", "secret_access_key": "dummy"}
    store = S3Store("data", endpoint=endpoint, client_options={"allow_http": True}, **keys)
    sizes = {path.name: path.stat().st_size for path in Path(folder).iterdir()}
    ranges = ((name, at) for name, size in sizes.items() for at in range(0, size, 4 << 20))

    async def fetch() -> None:
        for name, at in ranges:
            await store.get_range_async(name, start=at, end=min(at + (4 << 20), sizes[name]))

    async def fetch_all() -> None:
        await asyncio.gather(*(fetch() for _ in range(16)))

    cpu = time.process_time()
    asyncio.run(fetch_all())
    time.sleep(0.5)  # A thread of obstore's that is still delivering would abort the exit.
    return time.process_time() - cpu


def nbytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.iterdir())


def compile_kernels(payload: int) -> None:
    with S3Server(linked(payload, 16, 16)) as server:
        fresh(epoch, server.url, server.options, payload, 16)


def start(kind: str) -> Iterator[Figure]:
    """1,024 files of 40 MB. The bytes include all that was fetched ahead by then."""
    payload = KINDS[kind]
    folder = linked(payload, 1024, 40)
    compile_kernels(payload)
    peer = min(fresh(tf_data_first_batch, str(folder), payload) for _ in range(2))
    yield Figure("tf.data's first batch, from the disk", peer, "s")
    for delay in (0, DELAY):
        with S3Server(folder, delay) as server:
            label, data = (
                f"{delay * 1000:.0f} ms of delay",
                (server.url, server.options, payload, 40),
            )
            runs = [(fresh(first_batch, 0, *data), server.traffic()) for _ in range(3)]
            seconds, traffic = sorted(runs)[1]
            yield Figure(f"{label}, first batch", seconds, "s")
            yield Figure(f"{label}, first batch / tf.data's", seconds / peer, "x", most=2)
            yield Figure(f"{label}, fetched before it", traffic.nbytes / 2**30, "GiB", most=1)
            yield Figure(f"{label}, requests before it", traffic.requests)
            yield Figure(f"{label}, a resume in mid-epoch", fresh(first_batch, 0.37, *data), "s")
            yield Figure(f"{label}, fetched for it", server.traffic().nbytes / 2**30, "GiB")


def whole_epoch(kind: str, files: int, megabytes: int) -> Iterator[Figure]:
    folder = linked(KINDS[kind], files, megabytes)
    with S3Server(folder, DELAY) as server:
        seconds, _ = fresh(epoch, server.url, server.options, KINDS[kind], megabytes)
        traffic = server.traffic()
    yield Figure("bytes fetched / the data", traffic.nbytes / nbytes(folder), "x", most=1.15)
    yield Figure("bytes a request", traffic.nbytes / traffic.requests / 2**20, "MiB")
    yield Figure("speed", nbytes(folder) / seconds / 1e6, "MB/s")


for _kind in KINDS:
    _name = _kind.replace(" ", "")
    case(f"buckets/start-{_name}")(partial(start, _kind))
    case(f"buckets/epoch-{_name}")(partial(whole_epoch, _kind, 256, 16))
    case(f"buckets/41GB-{_name}")(partial(whole_epoch, _kind, 1024, 40))


def speed(tls: bool, files: int, file_megabytes: int, repeats: int) -> Iterator[Figure]:
    """An epoch of 110 kB records. nginx shares the cores, but its time is left out."""
    payload = KINDS["110 kB"]
    folder = linked(payload, files, file_megabytes)
    compile_kernels(payload)
    megabytes, runs = nbytes(folder) / 1e6, {}
    for delay in (0, DELAY):
        with S3Server(folder, delay, tls=tls) as server:
            data = server.url, server.options, payload, file_megabytes
            runs[delay] = np.median([fresh(warm_epoch, *data) for _ in range(repeats)], axis=0)
            if not delay:
                rounds = (
                    fresh(obstore_alone, server.endpoint, str(folder)) for _ in range(repeats)
                )
                alone = statistics.median(rounds)
    (seconds, cpu), (delayed, _) = runs.values()
    yield Figure("obstore fetching alone", megabytes / alone, "MB a CPU second")
    yield Figure("jaxdata, to the device", megabytes / cpu, "MB a CPU second")
    yield Figure("CPU a byte / obstore's", cpu / alone, "x", most=2)
    yield Figure("speed without delay", megabytes / seconds, "MB/s")
    yield Figure("speed with 30 ms of delay / without", seconds / delayed, "x", least=0.8)


for _name, _tls in {"plain": False, "tls": True}.items():
    case(f"buckets/speed-4GB-{_name}")(partial(speed, _tls, 256, 16, 3))
    case(f"buckets/speed-41GB-{_name}")(partial(speed, _tls, 1024, 40, 1))


@case("buckets/faults")
def faults() -> Iterator[Figure]:
    payload = KINDS["110 kB"]
    folder = linked(payload, 256, 16)
    right = fresh(checksums, str(folder), None, payload, 16)

    def changed(server: S3Server) -> int:
        found = fresh(checksums, server.url, server.options, payload, 16)
        return sum(a != b for a, b in zip(found, right, strict=True))

    with S3Server(folder, DELAY, fault_rate=0.05) as server:
        yield Figure("batches changed by 5% of faults", changed(server), most=0)

    def go_away() -> None:
        sent = 0
        while sent < nbytes(folder) // 3:
            time.sleep(0.02)
            sent += server.traffic().nbytes
        server.stop()
        time.sleep(20)
        server.start()

    with S3Server(folder, DELAY) as server:
        outage, began = threading.Thread(target=go_away, daemon=True), time.perf_counter()
        outage.start()
        yield Figure("batches changed by an outage of 20 s", changed(server), most=0)
        yield Figure("that epoch", time.perf_counter() - began, "s", least=20)
        outage.join()
