"""JSON Lines and CSV beside Hugging Face datasets and Ray Data, from a cold start.

`JAXDATA_BENCH_TEXT_MB` sets the size of the text, 2,000 by default. Each contender has a process
and a cache folder of its own, and its clock starts after its imports, and after Ray has started. A
peer's epoch is stopped after a few seconds of batches, and the rest is taken to go at the same
rate.
"""

import json
import os
import resource
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from harness import Figure, case, data_folder, placed, printed_by
from helpers import loopback_ray

MB = int(os.environ.get("JAXDATA_BENCH_TEXT_MB", "2000"))
SHARDS, BATCH, BUFFER = 16, 1024, 32_768
PEER_SECONDS = 4.0
Epoch = Callable[[int], Iterable[Any]]


def documents(rng: np.random.Generator, nbytes: int) -> bytes:
    """Web pages of about 2 kB, in words that are as frequent as a language's."""
    letters = np.array(list("etaoinshrdlucmfwyp"))
    words = ["".join(rng.choice(letters, rng.integers(2, 10))) for _ in range(30_000)]
    words[20], words[300], words[900] = ".\n", '"so"', "café"
    chosen = np.array(words, object)[np.minimum(rng.zipf(1.2, nbytes // 6), 10**9) % len(words)]
    parts = np.split(chosen, np.sort(rng.integers(len(chosen), size=nbytes // 2000)))
    rows = (
        {"id": n, "text": " ".join(part), "url": f"https://example.org/{n}", "score": n % 97 / 97}
        for n, part in enumerate(parts)
    )
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()


def table(rng: np.random.Generator, nbytes: int) -> bytes:
    """Rows of about 100 bytes: a label, ten measurements, three counts and a category."""
    import pyarrow as pa
    import pyarrow.csv

    rows = nbytes // 97
    columns = {"label": rng.integers(2, size=rows)}
    columns |= {f"x{n}": rng.normal(size=rows).round(4) for n in range(10)}
    columns |= {f"n{n}": rng.integers(10_000, size=rows) for n in range(3)}
    columns["colour"] = rng.choice(["red", "green", "blue"], rows)
    pa.csv.write_csv(pa.table(columns), stream := pa.BufferOutputStream())
    return stream.getvalue().to_pybytes()


def shards(suffix: str, count: int) -> list[str]:
    """Links to one file, so they take no room, and all come from the page cache."""

    def write(folder: Path) -> None:
        import pyarrow as pa

        make = table if suffix == "csv" else documents
        content = make(np.random.default_rng(0), MB * 10**6 // SHARDS)
        if suffix.endswith(".zst"):
            content = pa.Codec("zstd", 3).compress(content, asbytes=True)
        (folder / "shard").write_bytes(content)
        for number in range(10 * SHARDS):
            (folder / f"{number}.{suffix}").hardlink_to(folder / "shard")

    folder = data_folder(f"text-files-{MB}-{suffix}", write)
    return [str(folder / f"{number}.{suffix}") for number in range(count)]


def ours() -> Callable[[list[str]], Epoch]:
    import jaxdata as jd

    def start(files: list[str]) -> Epoch:
        data = (jd.csv if files[0].endswith("csv") else jd.jsonl)(files)
        return lambda seed: jd.Loader(data, BATCH, shuffle=True, seed=seed)

    return start


def hugging_face(streaming: bool) -> Callable[[list[str]], Epoch]:
    import datasets

    datasets.disable_progress_bars()

    def start(files: list[str]) -> Epoch:
        kind = "csv" if files[0].endswith("csv") else "json"
        how = {"streaming": True} if streaming else {"num_proc": os.cpu_count()}
        data = datasets.load_dataset(kind, data_files=files, split="train", **how)
        buffer = {"buffer_size": BUFFER} if streaming else {}

        def epoch(seed: int) -> Iterator[Any]:
            # Its own "numpy" format is many times slower than this.
            for batch in data.with_format("arrow").shuffle(seed=seed, **buffer).iter(BATCH):
                yield {name: batch[name].to_numpy() for name in batch.column_names}

        return lambda seed: placed(epoch(seed))

    return start


def ray_data() -> Callable[[list[str]], Epoch]:
    import ray

    ray.init(address="local", include_dashboard=False, logging_level="ERROR", log_to_driver=False)
    ray.data.DataContext.get_current().enable_progress_bars = False
    ray.data.range(8).count()

    def start(files: list[str]) -> Epoch:
        read = ray.data.read_csv if files[0].endswith("csv") else ray.data.read_json
        data = read(files, shuffle="files", file_extensions=None)
        return lambda seed: placed(
            data.iter_batches(
                batch_size=BATCH, local_shuffle_buffer_size=BUFFER, local_shuffle_seed=seed
            )
        )

    return start


CONTENDERS = {
    "jaxdata": ours,
    "datasets, loaded": partial(hugging_face, False),
    "datasets, streamed": partial(hugging_face, True),
    "Ray Data": ray_data,
}


def run_here(name: str, suffix: str, count: str, epochs: str, steps: str) -> None:
    """Prints each epoch's seconds, its steps, and the MiB by which the process grew."""
    result = os.dup(1)
    os.dup2(2, 1)  # Ray logs to the standard output.
    start, files = CONTENDERS[name](), shards(suffix, int(count))
    before, began = _peak_mib(), time.perf_counter()
    epoch, seconds = start(files), []
    for seed in range(int(epochs)):
        for step, _ in enumerate(epoch(seed), 1):
            now = time.perf_counter()
            first = now if step == 1 else first  # noqa: F821
            if int(steps) and now - first > PEER_SECONDS:
                now += (now - first) / (step - 1) * (int(steps) - step)
                break
        seconds.append(now - began)
        began = time.perf_counter()
    os.write(result, json.dumps([seconds, step, _peak_mib() - before]).encode())


def _peak_mib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def run(name: str, suffix: str, count: int = SHARDS, epochs: int = 2, steps: int = 0) -> Any:
    root = Path(shards(suffix, 1)[0]).parents[1]
    with tempfile.TemporaryDirectory(dir=root) as home:
        quiet = loopback_ray(home)
        quiet |= {"HF_HUB_OFFLINE": "1", "HF_UPDATE_DOWNLOAD_COUNTS": "0"}
        folders = dict.fromkeys(["HF_HOME", "JAXDATA_CACHE"], home)
        program = "import sys, bench_text_files as b; b.run_here(*sys.argv[1:])"
        return printed_by(program, name, suffix, count, epochs, steps, **quiet, **folders)


def race(suffix: str) -> Iterator[Figure]:
    run("jaxdata", suffix, count=1, epochs=1)  # The first run after an install compiles.
    own, steps, _ = run("jaxdata", suffix)
    peers = {name: run(name, suffix, steps=steps)[0] for name in list(CONTENDERS)[1:]}
    for place, title in enumerate(["cold start and first epoch", "later epoch"]):
        for name, seconds in ({"jaxdata": own} | peers).items():
            yield Figure(f"{title}, {name}", seconds[place], "s")
        best = min(seconds[place] for seconds in peers.values())
        yield Figure(f"{title}, over the fastest peer", best / own[place], "x", least=2)


for _suffix in ("jsonl", "jsonl.zst", "csv"):
    case(f"text-files/{_suffix}")(partial(race, _suffix))


@case("text-files/memory")
def memory() -> Iterator[Figure]:
    """Ten times the data. Besides its caches, a loader holds batches and parsers' buffers."""
    from jaxdata.runtime import budget

    [seconds], _, grown = run("jaxdata", "jsonl.zst", 10 * SHARDS, epochs=1)
    yield Figure(f"cold start and an epoch of {MB / 100:g} GB in zstd", seconds, "s")
    yield Figure("growth of the process", grown, "MiB", most=(budget.limit() >> 20) + 512)
