"""Packing pairs of inputs and targets."""

import time
import tracemalloc
from itertools import islice

import numpy as np
from harness import Figure, Race, case, data_folder, on_devices

import jaxdata as jd

LENGTH = {"inputs": 512, "targets": 128}
BATCH = 128
PAIRS = 200_000


def pair_lengths(count):
    """Log-normal and unrelated, with medians of 100 and 20 tokens."""
    rng = np.random.default_rng(0)
    return {
        name: rng.lognormal(np.log(median), 0.8, count).clip(1, LENGTH[name]).astype(np.int32)
        for name, median in [("inputs", 100), ("targets", 20)]
    }


def pairs():
    rng, columns = np.random.default_rng(1), {}
    for name, lengths in pair_lengths(PAIRS).items():
        tokens = rng.integers(1, 32_000, lengths.sum(), np.int32)
        columns[name] = np.fromiter(np.split(tokens, lengths.cumsum()[:-1]), object)
    return columns


def grain_rows(examples, bins):
    import grain

    # Its guide advises no threads for data in memory.
    source = grain.MapDataset.source(examples).shuffle(seed=0).repeat()
    stream = source.to_iter_dataset(grain.ReadOptions(0, 0))
    packer = grain.experimental.FirstFitPackIterDataset
    return packer(stream, length_struct=LENGTH, num_packing_bins=bins).batch(BATCH)


def first_fit_batches(examples, rng):
    """A plain first fit into the rows of one batch, since PyTorch and tf.data have no packer."""
    counting = np.arange(max(LENGTH.values()), dtype=np.int32)
    stream = (examples[n] for _ in iter(int, 1) for n in rng.permutation(len(examples)).tolist())
    example = next(stream)
    while True:
        tracks = {name: np.zeros((3, BATCH, length), np.int32) for name, length in LENGTH.items()}
        rooms = {name: np.full(BATCH, length) for name, length in LENGTH.items()}
        counts = [0] * BATCH
        while True:
            fits = rooms["inputs"] >= len(example["inputs"])
            fits &= rooms["targets"] >= len(example["targets"])
            if not fits[row := int(fits.argmax())]:
                break
            counts[row] += 1
            for name, tokens in example.items():
                start = LENGTH[name] - rooms[name].item(row)
                target = tracks[name][:, row, start : start + len(tokens)]
                target[0], target[1], target[2] = tokens, counts[row], counting[: len(tokens)]
                rooms[name][row] -= len(tokens)
            example = next(stream)
        yield {
            name + suffix: column
            for name, track in tracks.items()
            for suffix, column in zip(("", "_segment_ids", "_positions"), track, strict=True)
        }


def torch_rows(examples, workers):
    import torch

    class Batches(torch.utils.data.IterableDataset):
        def __iter__(self):
            worker = torch.utils.data.get_worker_info()
            return first_fit_batches(examples, np.random.default_rng(worker.id if worker else 0))

    for batch in torch.utils.data.DataLoader(Batches(), None, num_workers=workers):
        yield {name: column.numpy() for name, column in batch.items()}


def fill(batches):
    masks = ([batch[f"{name}_segment_ids"] > 0 for name in LENGTH] for batch in batches)
    return 100 * np.mean([np.hstack(each).mean() for each in masks])


@case("pairs/pack")
def packing():
    """The rates are of rows. Every peer has the examples in memory."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    columns = pairs()
    examples = [
        dict(zip(LENGTH, pair, strict=True)) for pair in zip(*columns.values(), strict=True)
    ]

    def write(folder):
        table = pa.table({name: list(rows) for name, rows in columns.items()})
        pq.write_table(table, folder / "pairs.parquet", row_group_size=10_000)
        jd.from_arrays(columns).cache(folder, key="cache")

    def shuffled(ds):
        packed = jd.pack(ds, LENGTH)
        return lambda: jd.Loader(packed, BATCH, shuffle=True, epochs=None)

    folder = data_folder("pairs", write)
    yield Race(
        BATCH,
        ours={
            "jaxdata, arrays in memory": shuffled(jd.from_arrays(columns)),
            "jaxdata, Parquet": shuffled(jd.parquet(folder / "pairs.parquet")),
            "jaxdata, a cache on disk": shuffled(jd.load(folder / "cache")),
        },
        peers={
            "grain, 32 bins": lambda: on_devices(grain_rows(examples, 32)),
            "grain, 128 bins": lambda: on_devices(grain_rows(examples, 128)),
            "PyTorch, no workers": lambda: on_devices(torch_rows(examples, 0)),
            "PyTorch, 2 workers": lambda: on_devices(torch_rows(examples, 2)),
        },
        goals={"grain": 15, "PyTorch": 15},
    )
    theirs = fill(islice(grain_rows(examples, 1024), 64))
    yield Figure("grain's rows (first fit, 1,024 bins), full", theirs, "%")
    ours = jd.pack(jd.load(folder / "cache"), LENGTH).fill
    yield Figure("jaxdata's rows, full", 100 * ours, "%", least=theirs)


class Pairs(jd.Source):
    """Any number of pairs, whose lengths it knows. They repeat after a million."""

    def __init__(self, size, lengths):
        self.size, self.table = size, lengths

    def key(self):
        return "pairs-1", list(self.table)

    def select_columns(self, columns):
        return Pairs(self.size, {name: self.table[name] for name in columns})

    def lengths(self, indices):
        [lengths] = self.table.values()
        return lengths[indices & (len(lengths) - 1)].astype(np.int64)

    def read(self, request):
        def column(lengths):
            sizes = lengths[request.indices & (len(lengths) - 1)]
            return np.fromiter((np.ones(size, np.int32) for size in sizes), object)

        return {name: column(lengths) for name, lengths in self.table.items()}


@case("pairs/plan")
def planning():
    """A first start. Files and caches find their outline stored at the next."""
    lengths, count = pair_lengths(1 << 20), 100_000_000
    jd.pack(jd.from_source(Pairs(10, lengths)), LENGTH)[0]  # loads the compiled code
    tracemalloc.start()
    start = time.perf_counter()
    packed = jd.pack(jd.from_source(Pairs(count, lengths)), LENGTH)
    jd.Loader(packed, BATCH, shuffle=True).batch_at(0)
    yield Figure("100 million pairs, to the first batch", time.perf_counter() - start, "s", most=30)
    peak = tracemalloc.get_traced_memory()[1]
    yield Figure("the most memory meanwhile", peak / count, "bytes a pair", most=16)
