"""Token windows, packing and mixes."""

import os
import struct
import threading
import time
from itertools import islice

import numpy as np
from harness import Figure, Race, case, data_folder, on_devices

import jaxdata as jd

LENGTH = 2048
BATCH = 32
SOURCES = 50


def document_lengths(count, seed=0):
    """Log-normal, with a median of 400 tokens. The few that would exceed a row fill one."""
    return np.random.default_rng(seed).lognormal(6, 1, count).clip(1, LENGTH).astype(np.int32)


def write_corpus(prefix, lengths):
    """A Megatron corpus of random tokens."""
    tokens = np.random.default_rng(0).integers(50_257, size=lengths.sum(), dtype=np.uint16)
    tokens.tofile(prefix.with_suffix(".bin"))
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, len(lengths), len(lengths) + 1)
    tables = lengths, 2 * (np.cumsum(lengths) - lengths), np.arange(len(lengths) + 1)
    prefix.with_suffix(".idx").write_bytes(header + b"".join(table.tobytes() for table in tables))


def corpora():
    """One corpus of 200,000 documents (240 MB), and 50 that are as large together."""

    def write(folder):
        write_corpus(folder / "whole", document_lengths(200_000))
        for number in range(SOURCES):
            write_corpus(folder / f"part-{number:02}", document_lengths(4_000, number))

    folder = data_folder("token-corpora", write)
    return folder / "whole.bin", sorted(folder.glob("part-*.bin"))


def shuffled(dataset, batch_size=BATCH):
    return lambda: jd.Loader(dataset, batch_size, shuffle=True, epochs=None)


def nanogpt(path, length, batch_size, reopen):
    rng = np.random.default_rng(0)
    data = np.memmap(path, np.uint16, "r")
    while True:
        if reopen:  # as nanoGPT does, against a leak
            data = np.memmap(path, np.uint16, "r")
        starts = rng.integers(len(data) - length, size=batch_size)
        yield {
            "inputs": np.stack([data[i : i + length].astype(np.int32) for i in starts]),
            "targets": np.stack([data[i + 1 : i + 1 + length].astype(np.int32) for i in starts]),
        }


@case("text/windows")
def windows():
    path, _ = corpora()
    yield Race(
        BATCH,
        ours={"jaxdata": shuffled(jd.tokens(path, LENGTH))},
        peers={
            "nanoGPT loop": lambda: on_devices(nanogpt(path, LENGTH, BATCH, reopen=True)),
            "nanoGPT loop, one memmap": lambda: on_devices(
                nanogpt(path, LENGTH, BATCH, reopen=False)
            ),
        },
        goals={"nanoGPT loop": 3},
    )


@case("text/pack")
def packing():
    import grain

    path, _ = corpora()
    packed = jd.pack(jd.tokens(path), LENGTH)
    tokens = np.asarray(np.memmap(path, np.uint16, "r"))
    documents = np.split(tokens, np.cumsum(document_lengths(200_000))[:-1])

    def grain_rows(packer, bins):
        source = grain.MapDataset.source(documents).shuffle(seed=0).repeat()
        examples = source.map(lambda document: {"tokens": document.astype(np.int32)})
        # Its guide advises no threads for data in memory.
        stream = examples.to_iter_dataset(grain.ReadOptions(0, 0))
        return packer(stream, length_struct={"tokens": LENGTH}, num_packing_bins=bins).batch(BATCH)

    best_fit, first_fit = (
        grain.experimental.BestFitPackIterDataset,
        grain.experimental.FirstFitPackIterDataset,
    )
    yield Race(
        BATCH,
        ours={"jaxdata": shuffled(packed)},
        peers={
            "grain, best fit, 32 bins": lambda: on_devices(grain_rows(best_fit, 32)),
            "grain, best fit, 256 bins": lambda: on_devices(grain_rows(best_fit, 256)),
            "grain, first fit, 32 bins": lambda: on_devices(grain_rows(first_fit, 32)),
        },
        goals={"grain": 15},
    )

    def fill(batches, column):
        return 100 * np.mean([np.mean(batch[column] > 0) for batch in batches])

    ours = fill(jd.Loader(packed, BATCH, sharding="host", remainder="drop"), "segment_ids")
    yield Figure("jaxdata's rows, full", ours, "%", least=99.5)
    theirs = fill(islice(grain_rows(best_fit, 256), 64), "tokens_segment_ids")
    yield Figure("grain's rows (best fit, 256 bins), full", theirs, "%")


@case("text/plan")
def planning():
    lengths = document_lengths(10_000_000)

    class Documents(jd.Dataset):
        def __len__(self):
            return len(lengths)

        def get_batch(self, indices):
            return np.fromiter((np.ones(size, np.int32) for size in lengths[indices]), object)

    jd.pack(Documents()[:10], LENGTH)  # loads the compiled code
    start = time.perf_counter()
    packed = jd.pack(Documents(), LENGTH, lengths=lengths)
    yield Figure("planning 10 million documents", time.perf_counter() - start, "s", most=10)
    yield Figure("their rows, full", 100 * packed.fill, "%", least=99.5)


@case("text/mix")
def mixing():
    whole, parts = corpora()
    weights = np.random.default_rng(0).uniform(1, 10, SOURCES)
    images = np.random.default_rng(0).integers(256, size=(60_000, 28, 28), dtype=np.uint8)
    kinds = {
        "windows": (lambda path: jd.tokens(path, LENGTH), whole, parts, BATCH),
        "packed rows": (lambda path: jd.pack(jd.tokens(path), LENGTH), whole, parts, BATCH),
        "packed caches": (lambda p: jd.pack(jd.tokens(p).cache(), LENGTH), whole, parts, BATCH),
        "arrays": (jd.from_arrays, images, list(map(np.copy, np.split(images, SOURCES))), 256),
    }
    for kind, (read, one, many, batch_size) in kinds.items():
        mixed = jd.mix(list(map(read, many)), weights)
        yield Race(
            batch_size,
            ours={f"{SOURCES} sources of {kind}": shuffled(mixed, batch_size)},
            peers={"one source": shuffled(read(one), batch_size)},
            goals={"one source": 0.5},
        )

    def most_threads(sources):
        before = set(threading.enumerate())
        mixed = jd.mix([jd.tokens(path, LENGTH) for path in parts[:sources]], weights[:sources])
        batches = islice(shuffled(mixed)(), 1000)
        return max(len(set(threading.enumerate()) - before) for _ in batches)

    # A loader adds threads while its caller waits, up to two more than there are cores.
    for sources in (2, SOURCES):
        yield Figure(
            f"threads for {sources} sources", most_threads(sources), most=os.cpu_count() + 2
        )

    loader = shuffled(jd.mix([jd.pack(jd.tokens(path), LENGTH) for path in parts], weights))()
    start = time.perf_counter()
    loader.seek(10**9)
    next(iter(loader))["tokens"].block_until_ready()
    yield Figure("seek to step 10^9 and first batch", time.perf_counter() - start, "s", most=1)
