"""From a fresh process in which JAX is ready, to the first batch and to the end of an epoch.

Every contender imports its library in that time, and finds no data in the page cache, no index and
no converted copy. "First use" also finds none of jaxdata's kernels compiled. The cases
`first-use` time that alone, with the data in the page cache, so that the disk plays no part.
"""

import tempfile
from functools import partial
from pathlib import Path

import bench_images
import bench_text_files
import numpy as np
import record_shards
from bench_examples import array_record_files, images
from bench_sweep import token_shards
from bench_tables import parquet_files, pixel_rows, small_arrays, tar_files, write_arrays
from harness import Figure, case, data_folder, drop_from_page_cache, printed_by

import jaxdata as jd

PROGRAM = """
import itertools, os, sys, time, jax
jax.device_put(0).block_until_ready()
steps, files = int(sys.argv[1]), sys.argv[2:]
{}
start = time.perf_counter()
{}
times = []
for batch in itertools.islice(batches, steps):
    jax.block_until_ready(jax.device_put(batch))
    times.append(time.perf_counter() - start)
print([times[0], times[-1]], flush=True)
os._exit(0)  # Some peers complain at length as the interpreter ends.
"""
OURS = """
import numpy as np, jaxdata as jd
from jaxdata import features as F
features = {{"image": F.Raw((28, 28, 1), "uint8"), "label": F.Fixed((), "int32")}}
batches = jd.Loader({}, 256, shuffle=True, epochs=None)
"""
JAX_DATALOADER = """
import numpy as np, jax_dataloader as jdl
batches = jdl.DataLoader(jdl.ArrayDataset(*map(np.load, files)), "jax", 256, shuffle=True)
"""
GRAIN_ON_ARRAYS = """
import numpy as np, grain
columns = list(map(np.load, files))
rows = grain.MapDataset.range(60_000).shuffle(0).batch(256)
batches = rows.map(lambda r: [c[r] for c in columns]).to_iter_dataset(grain.ReadOptions(0, 0))
"""
TF_DATA = """
import record_shards
# The clock starts.
peers = record_shards.tensorflow_peers(files, record_shards.FEATURES, 256, 10_000)
batches = peers["tf.data, 4 readers"]()
"""
GRAIN_ON_RECORDS = """
import bench_examples
# The clock starts.
batches = bench_examples.grain_batches(files, 0)
"""
OURS_WITH_COUNTS = """
import jaxdata as jd
# The clock starts.
loader = jd.Loader(jd.tfrecord(files, counts=400), 1024, shuffle=True, sharding="host")
batches = map(len, loader)
"""
TF_DATA_INTERLEAVED = """
import tensorflow as tf
# The clock starts.
names = tf.data.Dataset.from_tensor_slices(files).shuffle(len(files))
records = names.interleave(tf.data.TFRecordDataset, 16, num_parallel_calls=tf.data.AUTOTUNE)
batches = map(len, records.shuffle(1024).batch(1024).as_numpy_iterator())
"""
WEBDATASET = """
import webdataset
samples = webdataset.WebDataset(files, shardshuffle=8).shuffle(1_000).decode()
batches = samples.to_tuple("npy", "cls").batched(256)
"""
DATASETS = """
import os, datasets
datasets.disable_progress_bars()
options = {{"split": "train", "cache_dir": os.environ["JAXDATA_CACHE"], "streaming": {0}}}
rows = datasets.load_dataset("parquet", data_files=files, **options)
rows = rows if {0} else rows.to_iterable_dataset(64)
batches = rows.shuffle(0, buffer_size=10_000).with_format("numpy").iter(256)
"""
NANOGPT = """
import bench_text
# The clock starts.
batches = bench_text.nanogpt(files[0], 1024, 256, reopen=False)
"""


def one_run(program, files, steps, first_use):
    """The seconds until the first batch, and until the last."""
    setup, _, timed = program.rpartition("# The clock starts.")
    with tempfile.TemporaryDirectory() as folder:
        settings = {"JAXDATA_CACHE": folder, "HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1"}
        if first_use:
            settings["NUMBA_CACHE_DIR"] = folder
        return printed_by(PROGRAM.format(setup, timed), steps, *files, **settings)


def seconds(program, files, steps, first_use=False):
    def once():
        drop_from_page_cache(map(Path, files))
        return one_run(program, files, steps, first_use)

    return np.median([once() for _ in range(1 if first_use else 3)], axis=0)


def starts(files, rows, dataset, peers):
    ours, steps = OURS.format(dataset), rows // 256
    first_use, _ = seconds(ours, files, 1, first_use=True)
    first_batch, epoch = seconds(ours, files, steps)
    times = {name: seconds(program, files, steps) for name, program in peers.items()}
    goals = [("first use", first_use, 0), ("first batch", first_batch, 0), ("an epoch", epoch, 1)]
    for goal, own, which in goals:
        theirs, best = min((each[which], name) for name, each in times.items())
        label = f"{goal}, {best} ({theirs:.2f} s) / jaxdata ({own:.2f} s)"
        yield Figure(label, theirs / own, "x", least=2)


@case("start/arrays")
def arrays():
    files = sorted(data_folder("arrays-on-disk", write_arrays).glob("*.npy"))
    peers = {"jax-dataloader": JAX_DATALOADER, "grain": GRAIN_ON_ARRAYS}
    yield from starts(files, 60_000, "tuple(map(np.load, files))", peers)


@case("start/tfrecord")
def tfrecord():
    files, rows = record_shards.shards(record_shards.plain()), record_shards.RECORDS
    yield from starts(files, rows, "jd.tfrecord(files, features)", {"tf.data": TF_DATA})


@case("start/tfrecord-1024-files")
def many_large_tfrecord_files():
    """45 GB of 110 kB records, with counts. Here both libraries are imported beforehand."""

    def write(folder):
        rng = np.random.default_rng(0)
        rows = jd.from_arrays({"image": rng.integers(256, size=(400, 110_000), dtype=np.uint8)})
        jd.write_tfrecord(rows, folder / "x", 1)

    files = record_shards.shards(record_shards.repeated(data_folder("long-records", write), 1024))
    own, theirs = (seconds(each, files, 1)[0] for each in (OURS_WITH_COUNTS, TF_DATA_INTERLEAVED))
    label = f"first batch, jaxdata ({own:.2f} s) / tf.data ({theirs:.2f} s)"
    yield Figure(label, own / theirs, "x", most=2)


@case("start/array_record")
def array_record():
    dataset = "jd.array_record(files, features=features)"
    yield from starts(array_record_files(images), 100_000, dataset, {"grain": GRAIN_ON_RECORDS})


@case("start/webdataset")
def webdataset():
    files = tar_files("arrays", "npy", small_arrays)
    yield from starts(files, 40_000, "jd.webdataset(files)", {"webdataset": WEBDATASET})


@case("start/parquet")
def parquet():
    peers = {"datasets": DATASETS.format(False), "datasets, streaming": DATASETS.format(True)}
    yield from starts(parquet_files(pixel_rows, 60_000), 60_000, "jd.parquet(files)", peers)


@case("start/parquet-5000-files")
def many_parquet_files():
    files, peers = parquet_files(pixel_rows, 100_000, 5_000), {"datasets": DATASETS.format(False)}
    yield from starts(files, 100_000, "jd.parquet(files)", peers)


@case("start/tokens")
def tokens():
    dataset = "jd.tokens(files, 1024, dtype='uint16')"
    yield from starts(token_shards(1), 100_000, dataset, {"nanoGPT loop": NANOGPT})


def jpeg_folder():
    def write(folder):
        rng, photos = np.random.default_rng(0), bench_images.photographs()
        for number in range(1024):
            (place := folder / f"class-{number % 8}").mkdir(exist_ok=True)
            (place / f"{number}.jpg").write_bytes(bench_images.imagenet_sized(rng, photos))

    return [data_folder("jpeg-folder", write)]


def plain_records():
    return record_shards.shards(record_shards.plain())


# Each reader's call, and what makes its files.
FIRST_USES = {
    "tfrecord": ("jd.tfrecord(files, features)", plain_records),
    "inferred-tfrecord": ("jd.tfrecord(files, 'infer').select('label')", plain_records),
    "unparsed-tfrecord": ("jd.tfrecord(files).map(len)", plain_records),
    "array_record": (
        "jd.array_record(files, features=features)",
        lambda: array_record_files(images),
    ),
    "webdataset": ("jd.webdataset(files)", lambda: tar_files("arrays", "npy", small_arrays)),
    "image_folder": ("jd.decode_images(jd.image_folder(*files), 224, crop='random')", jpeg_folder),
    "parquet": ("jd.parquet(files)", lambda: parquet_files(pixel_rows, 60_000)),
    "tokens": ("jd.tokens(files, 1024, dtype='uint16')", lambda: token_shards(1)),
    "jsonl": ("jd.jsonl(files).select('id', 'score')", lambda: bench_text_files.shards("jsonl", 1)),
    "csv": ("jd.csv(files).select('label', 'x0')", lambda: bench_text_files.shards("csv", 1)),
}


def first_use(dataset, make_files):
    # An untimed run brings the data into the page cache.
    program, files = OURS.format(dataset), make_files()
    _, *runs = (one_run(program, files, 1, first_use=True)[0] for _ in range(4))
    label = f"first batch, of three runs from {min(runs):.2f} to {max(runs):.2f} s"
    yield Figure(label, np.median(runs), "s", most=2)


for name, settings in FIRST_USES.items():
    case(f"first-use/{name}")(partial(first_use, *settings))
