"""Writes TFRecord files with another library's checksum, so that ours is not its own oracle."""

import gzip
import struct
import zlib

import google_crc32c
import numpy as np

COMPRESS = {
    None: bytes,
    "gzip": lambda content: gzip.compress(content, 1, mtime=0),
    "zlib": lambda content: zlib.compress(content, 1),
}


def checksum(content):
    crc = google_crc32c.value(content)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def header(length):
    return struct.pack("<Q", length) + checksum(struct.pack("<Q", length))


def framed(records):
    return b"".join(header(len(record)) + record + checksum(record) for record in records)


def random_records(count, longest=100, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.bytes(length) for length in rng.integers(longest + 1, size=count)]


def write_shards(folder, counts, longest=100, compression=None):
    """Writes files named x-0, x-1 and so on, and returns all their records."""
    shards = [random_records(count, longest, seed) for seed, count in enumerate(counts)]
    for number, records in enumerate(shards):
        (folder / f"x-{number}").write_bytes(COMPRESS[compression](framed(records)))
    return [record for records in shards for record in records]
