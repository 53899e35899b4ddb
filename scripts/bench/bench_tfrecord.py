"""Shuffled, checked and parsed 0.8 kB Examples, beside tf.data and TensorFlow's RecordInput.

jaxdata keeps data of up to 1.25 GiB in memory after its first epoch, so each kind of file also has
a case that is larger than that.
"""

from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import record_shards as shards
from harness import Figure, Race, case, rate_on_every_core

import jaxdata as jd


def anew(loader: jd.Loader) -> Iterator[Any]:
    """Its batches, with no thread left running or batch left ready for the next run."""
    with closing(loader):
        yield from loader


def against_tensorflow(folder: Path, compression: str, goal: float, kept: bool = False) -> Race:
    ours = shards.ours(folder)
    if kept:  # Opened once, for the steady rate. The cases `start` time the first epoch.
        ours = {name: partial(anew, contender()) for name, contender in ours.items()}
    peers = shards.peers(folder, compression)
    return Race(shards.BATCH, ours, peers, {"tf.data|tf.RecordInput": goal})


@case("tfrecord/plain-330MB")
def plain() -> Iterator[Race]:
    yield against_tensorflow(shards.plain(), "", 10, kept=True)


@case("tfrecord/plain-3GB")
def plain_streamed() -> Iterator[Race]:
    yield against_tensorflow(shards.repeated(shards.plain(), 10), "", 7)


@case("tfrecord/gzip-330MB")
def gzipped() -> Iterator[Race]:
    yield against_tensorflow(shards.gzipped(), "GZIP", 2.5, kept=True)


@case("tfrecord/gzip-3GB")
def gzipped_streamed() -> Iterator[Race | Figure]:
    yield against_tensorflow(shards.repeated(shards.gzipped(), 10), "GZIP", 3)
    contents = [path.read_bytes() for path in shards.shards(shards.gzipped())]

    def inflate_all() -> int:
        from zlib_ng import zlib_ng

        for content in contents:
            inflater = zlib_ng.decompressobj(31)
            for start in range(0, len(content), 1 << 17):
                inflater.decompress(content[start : start + (1 << 17)])
        return shards.RECORDS

    yield Figure(
        "the limit: inflating on every core", rate_on_every_core(inflate_all), "examples/s"
    )
