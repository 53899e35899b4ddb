"""Opening very many files in a bucket, from their manifest."""

import os
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from harness import Figure, case, data_folder
from s3_server import S3Server

import jaxdata as jd
from jaxdata.formats.registry import FORMATS
from jaxdata.storage import manifest
from jaxdata.storage.file import Claim, LocalFile

FILES = int(os.environ.get("JAXDATA_BENCH_FILES", 100_000))
ROWS = 16
# ext4 allows 65,000 links to a file.
_LINKS_A_FILE = 50_000


def write_shard(format: str, path: Path) -> None:
    rows = {"label": np.arange(ROWS), "weight": np.ones(ROWS, np.float32)}
    if format == "parquet":
        pq.write_table(pa.table(rows), path, row_group_size=ROWS // 4)
    else:
        [written] = jd.write_tfrecord(jd.from_arrays(rows), path)
        Path(written).rename(path)


def shards(format: str) -> Path:
    """Links to one file, and the manifest that `jaxdata index` would write, without its scans."""

    def write(folder: Path) -> None:
        paths = [folder / f"train-{number:05}-of-{FILES:05}" for number in range(FILES)]
        for number, path in enumerate(paths):
            if number % _LINKS_A_FILE:
                path.hardlink_to(paths[number - number % _LINKS_A_FILE])
            else:
                write_shard(format, path)
        indexer, files = FORMATS[format].indexer(), list(map(LocalFile.at, paths))
        claim = Claim(files[0].sample(), indexer.summarize(indexer.scan(files[0])), True)
        manifest.write(indexer.kind, dict.fromkeys(files, claim))

    return data_folder(f"manifest-{format}-{FILES}", write)


@case("storage/manifest")
def many_files() -> Iterator[Figure]:
    """The bucket holds a copy, with etags that the manifest does not know, and delays by 30 ms."""
    for format in ("tfrecord", "parquet"):
        read, folder = FORMATS[format].reader, shards(format)
        read(folder / f"train-00000-of-{FILES:05}")  # loads the libraries
        with S3Server(folder, delay=0.03) as server:
            start, cpu = time.perf_counter(), time.process_time()
            dataset = read(f"{server.url}/train@{FILES}", storage_options=server.options)
            jd.Loader(dataset, 256, shuffle=True, sharding="host").get_state()
            seconds, cpu = time.perf_counter() - start, time.process_time() - cpu
            requests = server.traffic().requests
        assert len(dataset) == FILES * ROWS
        label = f"{FILES:,} {format} files, to open and to take a state"
        yield Figure(label, seconds, "s", most=30)
        yield Figure(f"{label}, CPU with the server's listing", cpu, "s")
        yield Figure(f"{label}, requests beside the listing's", requests - FILES // 1000, most=40)
