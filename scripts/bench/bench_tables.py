"""WebDataset, Parquet, Hugging Face datasets, and arrays on disk. All are shuffled."""

import io
import itertools
import os
import tarfile
import warnings
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
from bench_arrays import images_and_labels, numpy_loop, shuffled_batches_of_indices
from harness import Figure, Race, case, data_folder, on_devices, placed, rate_on_every_core

import jaxdata as jd

BATCH = 256


def ours(dataset, batch_size=BATCH):
    return {"jaxdata": lambda: jd.Loader(dataset, batch_size, shuffle=True, epochs=None)}


def every_epoch(batches_of_epoch):
    return itertools.chain.from_iterable(map(batches_of_epoch, itertools.count()))


def write_tars(field, contents, mode, count, folder):
    for shard in range(count):
        with tarfile.open(folder / f"{shard}.tar", mode, format=tarfile.USTAR_FORMAT) as archive:
            for number, content in enumerate(contents(shard)):
                for name, data in ((field, content), ("cls", b"%d" % (number % 10))):
                    member = tarfile.TarInfo(f"{shard}-{number:06}.{name}")
                    member.size = len(data)
                    archive.addfile(member, io.BytesIO(data))


def small_arrays(shard, count=5_000):
    for image in np.random.default_rng(shard).integers(16, size=(count, 28, 28, 1), dtype=np.uint8):
        stream = io.BytesIO()
        np.save(stream, image)
        yield stream.getvalue()


def encoded_images(shard):
    """Stand-ins for JPEGs of 20 kB, which no contender decodes."""
    rng = np.random.default_rng(shard)
    return (rng.bytes(rng.integers(10_000, 30_000)) for _ in range(1_000))


def tar_files(name, field, contents, mode="w", count=8):
    folder = data_folder(f"webdataset-{name}", partial(write_tars, field, contents, mode, count))
    return sorted(map(str, folder.glob("*.tar")))


def webdataset_race(shards, field, batch_size=BATCH, goal=3, buffer=1_000):
    import webdataset

    # The workers use no JAX, and spawning them would take longer than a run.
    warnings.filterwarnings("ignore", ".*os.fork")

    def peer(workers):
        samples = webdataset.WebDataset(shards, shardshuffle=8).shuffle(buffer).decode()
        batches = samples.to_tuple(field, "cls").batched(batch_size, partial=False).repeat()
        if workers:
            batches = webdataset.WebLoader(
                batches,
                batch_size=None,
                num_workers=workers,
                collate_fn=tuple,
                multiprocessing_context="fork",
            )
        return placed({field: values, "cls": labels} for values, labels in batches)

    peers = {f"webdataset, {workers} workers": partial(peer, workers) for workers in (0, 2)}
    return Race(batch_size, ours(jd.webdataset(shards), batch_size), peers, {"webdataset": goal})


@case("webdataset/arrays")
def webdataset_arrays():
    yield webdataset_race(tar_files("arrays", "npy", small_arrays), "npy")


@case("webdataset/gzip")
def webdataset_gzip():
    yield webdataset_race(tar_files("gzip", "npy", small_arrays, "w:gz"), "npy")


@case("webdataset/encoded-images")
def webdataset_images():
    yield webdataset_race(tar_files("images", "jpg", encoded_images), "jpg")


def pixel_rows(rng, count):
    import pyarrow as pa

    pixels = rng.integers(256, size=count * 784, dtype=np.uint8)
    return {"image": pa.FixedSizeListArray.from_arrays(pixels, 784)}


def scalar_rows(rng, count):
    return {f"feature{number}": rng.random(count, np.float32) for number in range(30)}


def text_rows(rng, count):
    words = rng.choice(["a", "batch", "depends", "on", "the", "seed", "and", "step"], 100_000)
    corpus = " ".join(words)
    spans = zip(rng.integers(400_000, size=count), rng.integers(200, 1_800, count), strict=True)
    return {"text": [corpus[start : start + length] for start, length in spans]}


def parquet_files(rows, count, files=8, group=5_000):
    def write(folder):
        import pyarrow as pa
        import pyarrow.parquet as pq

        rng = np.random.default_rng(0)
        for shard in range(files):
            labels = rng.integers(10, size=count // files, dtype=np.int32)
            table = pa.table(rows(rng, count // files) | {"label": labels})
            pq.write_table(table, folder / f"{shard}.parquet", row_group_size=group)

    folder = data_folder(f"parquet-{rows.__name__}-{count}-{files}-{group}", write)
    return sorted(map(str, folder.glob("*.parquet")))


def load_with_datasets(files, **options):
    os.environ.update(HF_HUB_OFFLINE="1", HF_DATASETS_OFFLINE="1")
    import datasets

    datasets.disable_progress_bars()
    cache = str(data_folder("hugging-face-cache", lambda _: None))
    return datasets.load_dataset(
        "parquet", data_files=files, split="train", cache_dir=cache, **options
    )


def buffer_shuffled(iterable, batch_size=BATCH, buffer=10_000):
    shuffled = iterable.shuffle(seed=0, buffer_size=buffer).with_format("numpy")

    def epoch(number):
        shuffled.set_epoch(number)
        return shuffled.iter(batch_size, drop_last_batch=True)

    return placed(every_epoch(epoch))


def datasets_peers(table, batch_size=BATCH):
    """The shuffles that the manual of `datasets` gives, on its own Arrow copy of the data."""
    as_numpy = table.with_format("numpy")

    def by_index():
        batches = shuffled_batches_of_indices(len(table), batch_size)
        return placed(as_numpy[rows] for rows in batches)

    def shuffled(epoch):
        return as_numpy.shuffle(epoch, keep_in_memory=True).iter(batch_size, drop_last_batch=True)

    return {
        "datasets, shuffle().iter()": lambda: placed(every_epoch(shuffled)),
        "datasets, a batch of indices": by_index,
        "datasets, to_iterable_dataset": lambda: buffer_shuffled(
            table.to_iterable_dataset(64), batch_size, min(len(table) // 4, 10_000)
        ),
    }


def parquet_race(files, batch_size=BATCH, goal=3):
    """Both sides have been through the data once. The cases `start` time that first pass."""
    dataset, peers = jd.parquet(files), datasets_peers(load_with_datasets(files), batch_size)
    for _ in jd.Loader(dataset, 4 * batch_size, sharding="host"):
        pass
    return Race(batch_size, ours(dataset, batch_size), peers, {"datasets": goal})


def decode_in_order(files):
    """No loader, but what the codec alone allows."""
    import pyarrow.parquet as pq

    batches = (b for f in files for b in pq.ParquetFile(f).iter_batches(1_000, use_threads=False))
    return sum(len(batch["text"].to_numpy(zero_copy_only=False)) for batch in batches)


def a_file_at_a_time(files, readers, batch_size=BATCH):
    """Shuffles each file by itself, while threads read the next ones."""
    import pyarrow.parquet as pq

    rng = np.random.default_rng(0)
    paths = every_epoch(lambda _: rng.permutation(files).tolist())
    read = partial(pq.read_table, use_threads=readers < 2, partitioning=None)
    with ThreadPoolExecutor(readers) as pool:
        tables = deque(pool.submit(read_shuffled, read, next(paths)) for _ in range(readers))
        for path in paths:
            table = tables.popleft().result()
            tables.append(pool.submit(read_shuffled, read, path))
            for batch in table.to_batches(batch_size):
                arrays = (column.to_numpy(zero_copy_only=False) for column in batch.columns)
                yield dict(zip(batch.schema.names, arrays, strict=True))


def read_shuffled(read, path):
    table = read(path)
    return table.take(np.random.default_rng().permutation(len(table)))


@case("parquet/pixels")
def parquet_pixels():
    yield parquet_race(parquet_files(pixel_rows, 60_000))


@case("parquet/scalars")
def parquet_scalars():
    yield parquet_race(parquet_files(scalar_rows, 400_000))


@case("parquet/text-beyond-the-cache")
def parquet_text():
    """1.5 GB of text, so that jaxdata decodes every row again each epoch."""
    files = parquet_files(text_rows, 1_440_000)
    race = parquet_race(files)
    streamed = load_with_datasets(files, streaming=True)
    race.peers["datasets, streaming the Parquet files"] = lambda: buffer_shuffled(streamed)
    for readers in (1, 2):
        name = f"pyarrow, a file at a time, {readers} read ahead"
        race.peers[name] = lambda n=readers: placed(a_file_at_a_time(files, n))
    race.goals["pyarrow"] = 1.3
    yield race
    limit = rate_on_every_core(partial(decode_in_order, files[:4]))
    yield Figure("the limit: pyarrow decoding in order on every core", limit, "examples/s")


@case("sources/hugging-face")
def hugging_face():
    table = load_with_datasets(parquet_files(pixel_rows, 60_000))
    yield Race(BATCH, ours(jd.from_source(table)), datasets_peers(table), {"datasets": 2})


@case("sources/hugging-face-beyond-the-cache")
def large_hugging_face():
    table = load_with_datasets(parquet_files(text_rows, 1_440_000))
    yield Race(BATCH, ours(jd.from_source(table)), datasets_peers(table), {"datasets": 2})


def write_arrays(folder):
    import h5py

    with h5py.File(folder / "arrays.h5", "w") as file:
        for name, column in images_and_labels().items():
            np.save(folder / f"{name}.npy", column)
            file[f"plain/{name}"] = column
            chunks = (64, *column.shape[1:])
            file.create_dataset(f"gzip/{name}", data=column, chunks=chunks, compression="gzip")


@case("sources/memmap")
def memmap():
    files = data_folder("arrays-on-disk", write_arrays).glob("*.npy")
    columns = {file.stem: np.load(file, mmap_mode="r") for file in files}
    views = {name: np.asarray(column) for name, column in columns.items()}  # quicker to index
    peers = {"numpy loop": lambda: on_devices(numpy_loop(views, BATCH))}
    yield Race(BATCH, ours(jd.from_arrays(columns)), peers, {"numpy loop": 2})


@case("sources/hdf5")
def hdf5():
    import h5py

    def sorted_reads(columns):
        for rows in shuffled_batches_of_indices(60_000, BATCH):
            yield {name: column[np.sort(rows)] for name, column in columns.items()}

    path = data_folder("arrays-on-disk", write_arrays) / "arrays.h5"
    # With a chunk cache that holds everything, as ours does.
    with h5py.File(path, rdcc_nbytes=1 << 30, rdcc_nslots=100_003) as file:
        for layout in ("plain", "gzip"):
            columns = dict(file[layout])
            peers = {f"h5py, {layout}": lambda c=columns: on_devices(sorted_reads(c))}
            yield Race(BATCH, ours(jd.from_arrays(columns)), peers, {"h5py": 2})


@case("sources/zarr")
def zarr_arrays():
    import zarr

    def write(folder):
        for name, column in images_and_labels().items():
            zarr.create_array(folder / name, data=column, chunks=(64, *column.shape[1:]))

    columns = {path.name: zarr.open_array(path) for path in data_folder("zarr", write).iterdir()}
    peers = {"zarr": lambda: on_devices(numpy_loop(columns, BATCH))}
    yield Race(BATCH, ours(jd.from_arrays(columns)), peers, {"zarr": 2})
