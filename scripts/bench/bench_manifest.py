"""Opening very many files in a bucket, from their manifest."""

import os
import time
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from harness import Figure, case, data_folder
from helpers import S3, WebServer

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


@cache
def pages(folder: Path) -> dict[str, str]:
    """The listing of each thousand files, with etags that the manifest does not know."""
    found: dict[str, str] = defaultdict(str)
    for path in sorted(folder.glob("train-*")):
        facts = f"<Key>{path.name}</Key><Size>{path.stat().st_size}</Size><ETag>1</ETag>"
        found[path.name[: len("train-00")]] += f"<Contents>{facts}</Contents>"
    return found


class Bucket(S3):
    """Lists from memory, so that the server's work hardly counts."""

    def etag(self, path: Path) -> str:
        return "1"

    def serve(self, name: str) -> None:
        if "prefix" not in self.query:
            return super().serve(name)
        content = pages(self.server.folder / name).get(self.query["prefix"], "")
        return self.reply(200, f"<ListBucketResult>{content}</ListBucketResult>".encode())


@case("storage/manifest")
def many_files() -> Iterator[Figure]:
    """From an S3 server that delays each reply by 30 ms."""
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    for format in ("tfrecord", "parquet"):
        read, folder = FORMATS[format].reader, shards(format)
        pages(folder)
        with WebServer(folder.parent, delay=0.03, handler=Bucket) as server:
            options = {"endpoint_url": server.url, "key": "dummy", "secret": "dummy"}
            first = f"s3://{folder.name}/train-00000-of-{FILES:05}"
            read(first, storage_options=options)  # loads the libraries
            server.requests.clear()
            start, cpu = time.perf_counter(), time.process_time()
            dataset = read(f"s3://{folder.name}/train@{FILES}", storage_options=options)
            jd.Loader(dataset, 256, shuffle=True, sharding="host").get_state()
            seconds, cpu = time.perf_counter() - start, time.process_time() - cpu
        assert len(dataset) == FILES * ROWS
        label = f"{FILES:,} {format} files, to open and to take a state"
        yield Figure(label, seconds, "s", most=30)
        yield Figure(f"{label}, CPU", cpu, "s")
        others = len(server.requests) - FILES // 1000
        yield Figure(f"{label}, requests beside the listing's pages", others, most=40)
