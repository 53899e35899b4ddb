"""Batches by length, repeated examples and collated graphs."""

import itertools
import resource
import time
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from harness import Figure, Race, case, data_folder, on_devices

import jaxdata as jd

LENGTHS = [16, 32, 64, 128, 256]
ROWS = 200_000


def sentence_lengths(rows, seed=0):
    drawn = np.random.default_rng(seed).lognormal(3.3, 0.7, rows)
    return np.clip(drawn, 1, LENGTHS[-1]).astype(np.int64)


def sentences():
    lengths = sentence_lengths(ROWS)
    values = np.random.default_rng(0).integers(1, 32_000, lengths.sum(), dtype=np.int32)
    return values, lengths, np.split(values, lengths.cumsum()[:-1])


def tf_buckets(dataset, batch):
    import tensorflow as tf

    bucketed = dataset.bucket_by_sequence_length(
        lambda tokens: tf.shape(tokens)[0],
        [length + 1 for length in LENGTHS],
        [batch] * (len(LENGTHS) + 1),
        pad_to_bucket_boundary=True,
    )
    return on_devices(bucketed.prefetch(tf.data.AUTOTUNE).as_numpy_iterator())


def tf_in_memory(values, lengths):
    import tensorflow as tf

    rows = tf.data.Dataset.from_tensor_slices(tf.RaggedTensor.from_row_lengths(values, lengths))
    # The map makes plain tensors, and the cache spares slicing the ragged one again.
    cached = rows.map(tf.identity).cache()
    cached.reduce(0, lambda count, _: count + 1)
    return cached.repeat().shuffle(10_000)


def tf_records(paths):
    import tensorflow as tf

    def parse(records):
        spec = {"tokens": tf.io.RaggedFeature(tf.int64)}
        return tf.cast(tf.io.parse_example(records, spec)["tokens"], tf.int32)

    records = tf.data.TFRecordDataset(paths).repeat().shuffle(10_000)
    parsed = records.batch(1024).map(parse, tf.data.AUTOTUNE).unbatch()
    return parsed.map(tf.identity)


def torch_buckets(rows, lengths, batch):
    import torch

    numbers, rng = np.searchsorted(LENGTHS, lengths), np.random.default_rng(0)

    def batches():
        while True:
            shuffled = [rng.permutation(np.flatnonzero(numbers == n)) for n in range(len(LENGTHS))]
            cut = [each[: len(each) // batch * batch].reshape(-1, batch) for each in shuffled]
            yield from rng.permutation(np.concatenate(cut)).tolist()

    def collate(examples):
        width = LENGTHS[np.searchsorted(LENGTHS, len(examples[0]))]
        padded = np.zeros((len(examples), width), np.int32)
        for row, tokens in zip(padded, examples, strict=True):
            row[: len(tokens)] = tokens
        return padded

    return on_devices(
        torch.utils.data.DataLoader(rows, batch_sampler=batches(), collate_fn=collate)
    )


def loader(dataset, batch):
    return partial(jd.Loader, jd.buckets(dataset, LENGTHS), batch, shuffle=True, epochs=None)


@case("lengths/memory")
def in_memory():
    values, lengths, rows = sentences()
    dataset = jd.from_arrays({"tokens": np.fromiter(rows, object)})
    in_tf = tf_in_memory(values, lengths)
    for batch in (32, 256):
        peers = {
            "tf.data, bucket_by_sequence_length": partial(tf_buckets, in_tf, batch),
            "PyTorch, a batch sampler": partial(torch_buckets, rows, lengths, batch),
        }
        goals = {"tf.data": 5, "tf.data|PyTorch": 5}
        yield Race(batch, {"jaxdata": loader(dataset, batch)}, peers, goals, f"batch {batch}")


@case("lengths/files")
def from_files():
    def write(folder):
        column = sentences()[2]
        pq.write_table(pa.table({"tokens": column}), folder / "all.parquet")
        jd.write_tfrecord(jd.parquet(folder / "all.parquet"), folder / "records", shards=4)

    folder = data_folder("sentences", write)
    paths = sorted(map(str, folder.glob("records-*[0-9]")))
    ours = {
        "TFRecord": loader(jd.tfrecord(paths, {"tokens": jd.features.VarLen("int32")}), 128),
        "Parquet": loader(jd.parquet(folder / "all.parquet"), 128),
    }
    peers = {"tf.data, TFRecord": partial(tf_buckets, tf_records(paths), 128)}
    yield Race(128, ours, peers, {"tf.data": 5})


@case("lengths/padding")
def padding():
    _, lengths, rows = sentences()
    dataset = jd.from_arrays({"tokens": np.fromiter(rows, object)})
    choices = {
        "jd.buckets(ds, 8)": jd.buckets(dataset, 8).lengths,
        "powers of two": 2 ** np.arange(1, 9),
        "quantiles": np.quantile(lengths, np.arange(1, 9) / 8, method="higher"),
    }
    for name, borders in choices.items():
        places = np.asarray(borders)[np.searchsorted(borders, lengths)].sum()
        yield Figure(f"padding with {name}", 100 * (1 - lengths.sum() / places), "%")


class Many(jd.Source):
    """Knows its lengths, as token files and caches do, and takes no memory."""

    size = 10**8

    def key(self):
        return ("many-1",)

    def lengths(self, indices):
        return indices * 2654435761 % 1021 + 1

    def read(self, request):
        rows = map(np.ones, self.lengths(request.indices))
        return {"tokens": np.fromiter(rows, object)}


@case("lengths/open")
def opening():
    def peak_bytes():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024

    next(iter(jd.Loader(jd.buckets(jd.from_source(Many())[:1000], 8), 256, shuffle=True)))
    before, start = peak_bytes(), time.perf_counter()
    batches = jd.Loader(jd.buckets(jd.from_source(Many()), 8), 256, shuffle=True)
    next(iter(batches))
    yield Figure("10^8 rows, to the first batch", time.perf_counter() - start, "s", most=10)
    start = time.perf_counter()
    batches.seek(len(batches) - 10)
    next(iter(batches))
    yield Figure("to resume near the epoch's end", time.perf_counter() - start, "s", most=10)
    yield Figure("memory", (peak_bytes() - before) / Many.size, "bytes a row", most=16)


@case("lengths/repeats-and-graphs")
def repeats_and_graphs():
    import jraph
    import torch

    def graph(nodes):
        ends = np.arange(2 * nodes) % nodes
        counts = {"n_node": np.array([nodes]), "n_edge": np.array([len(ends)])}
        features = {"nodes": np.ones((nodes, 9), "f4"), "edges": np.ones((len(ends), 3), "f4")}
        return jraph.GraphsTuple(**features, **counts, senders=ends, receivers=ends, globals=None)

    def collate(examples):
        return jraph.pad_with_graphs(jraph.batch_np(examples), 8192, 16384, 129)

    def in_torch(workers):
        settings = {"shuffle": True, "collate_fn": collate, "num_workers": workers}
        epoch = torch.utils.data.DataLoader(graphs, 128, drop_last=True, **settings)
        return on_devices(itertools.chain.from_iterable(itertools.repeat(epoch)))

    graphs = [graph(nodes) for nodes in np.random.default_rng(0).integers(10, 50, 40_000)]
    ours = partial(jd.Loader, jd.from_source(graphs), 128, shuffle=True, epochs=None)
    peers = {f"PyTorch, {workers} workers": partial(in_torch, workers) for workers in (0, 2)}
    yield Race(128, {"collate": partial(ours, collate=collate)}, peers, {"PyTorch": 1}, "graphs")

    rows = np.random.default_rng(0).integers(256, size=(50_000, 32, 32, 3), dtype=np.uint8)
    plain = partial(jd.Loader, rows, 256, shuffle=True, epochs=None)
    yield Race(256, {"repeats=4": partial(plain, repeats=4)}, {"plain": plain}, {"plain": 0.5})
