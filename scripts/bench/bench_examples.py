"""Examples whose parsing is the work, and ArrayRecord, beside tf.data and grain."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from harness import Race, case, data_folder, on_devices

import jaxdata as jd
from jaxdata import features as F

BATCH = 256
SHARDS = 8
AUTOTUNE = -1
Columns = Callable[[np.random.Generator], dict[str, np.ndarray]]


def tokens(rng: np.random.Generator) -> dict[str, np.ndarray]:
    # Log-uniform, as word ranks are, so that varints of one, two and three bytes are mixed.
    return {"tokens": (50_257 ** rng.random((40_000, 1024))).astype(np.int32)}


def scalars(rng: np.random.Generator) -> dict[str, np.ndarray]:
    counts = {f"count_{n}": rng.integers(10 ** (n % 6 + 1), size=200_000) for n in range(15)}
    amounts = {f"amount_{n}": rng.random(200_000, np.float32) for n in range(15)}
    return counts | amounts


def floats(rng: np.random.Generator) -> dict[str, np.ndarray]:
    return {"values": rng.random((40_000, 784), np.float32), "label": rng.integers(10, size=40_000)}


def images(rng: np.random.Generator) -> dict[str, np.ndarray]:
    pixels = rng.integers(256, size=(100_000, 28, 28, 1), dtype=np.uint8)
    pixels[:, :7] = pixels[:, 21:] = 0  # about as compressible as Fashion-MNIST
    return {"image": pixels, "label": rng.integers(10, size=100_000)}


def tfrecords(columns: Columns, shards: int = SHARDS) -> list[str]:
    def write(folder: Path) -> None:
        jd.write_tfrecord(jd.from_arrays(columns(np.random.default_rng(0))), folder / "x", shards)

    folder = data_folder(f"examples-{columns.__name__}-{shards}", write)
    return sorted(map(str, folder.glob("x-*[0-9]")))


def ours(reader: Callable[..., jd.Dataset], files: list[str], features: dict[str, Any]) -> Any:
    return jd.Loader(reader(files, features=features), BATCH, shuffle=True, epochs=None)


def tf_data(files: list[str], features: dict[str, F.Fixed], **reading: int) -> Iterator[Any]:
    import tensorflow as tf

    spec = {
        name: tf.io.FixedLenFeature(f.shape, tf.float32 if f.dtype.kind == "f" else tf.int64)
        for name, f in features.items()
    }

    def parse(records: Any) -> dict[str, Any]:
        columns = tf.io.parse_example(records, spec)
        return {name: tf.cast(column, features[name].dtype) for name, column in columns.items()}

    records = tf.data.TFRecordDataset(
        tf.data.Dataset.from_tensor_slices(files).shuffle(len(files)).repeat(), **reading
    )
    batches = records.shuffle(10_000).batch(BATCH, drop_remainder=True)
    batches = batches.map(parse, num_parallel_calls=tf.data.AUTOTUNE).prefetch(tf.data.AUTOTUNE)
    return on_devices(batches.as_numpy_iterator())


def against_tf_data(columns: Columns, features: dict[str, F.Fixed], goal: float) -> Race:
    files = tfrecords(columns)
    peers = {
        "tf.data, one reader": partial(tf_data, files, features),
        "tf.data, 8 MB buffer": partial(tf_data, files, features, buffer_size=8 << 20),
        "tf.data, parallel reads": partial(tf_data, files, features, num_parallel_reads=AUTOTUNE),
    }
    contender = partial(ours, jd.tfrecord, files, features)
    return Race(BATCH, {"jaxdata": contender}, peers, {"tf.data": goal})


@case("examples/tokens")
def token_examples() -> Iterator[Race]:
    yield against_tf_data(tokens, {"tokens": F.Fixed((1024,), "int32")}, 4)


@case("examples/scalars")
def scalar_examples() -> Iterator[Race]:
    features = {f"count_{n}": F.Fixed((), "int32") for n in range(15)}
    features |= {f"amount_{n}": F.Fixed((), "float32") for n in range(15)}
    yield against_tf_data(scalars, features, 2)


@case("examples/floats")
def float_examples() -> Iterator[Race]:
    features = {"values": F.Fixed((784,), "float32"), "label": F.Fixed((), "int32")}
    yield against_tf_data(floats, features, 2)


def array_record_files(columns: Columns, shards: int = SHARDS) -> list[str]:
    def write(folder: Path) -> None:
        from array_record.python.array_record_module import ArrayRecordWriter

        for number, file in enumerate(tfrecords(columns, shards)):
            writer = ArrayRecordWriter(str(folder / f"x-{number}"), "group_size:1")
            for record in jd.tfrecord(file):
                writer.write(record)
            writer.close()

    folder = data_folder(f"array-record-{columns.__name__}-{shards}", write)
    return sorted(map(str, folder.glob("x-*")))


def grain_batches(files: list[str], threads: int, batch_size: int = BATCH) -> Iterator[Any]:
    import grain
    from tensorflow.core.example.example_pb2 import Example

    def parse(record: bytes) -> dict[str, Any]:
        features = Example.FromString(record).features.feature
        pixels = np.frombuffer(features["image"].bytes_list.value[0], np.uint8)
        label = np.int32(features["label"].int64_list.value[0])
        return {"image": pixels.reshape(-1, 28, 1), "label": label}

    source = grain.MapDataset.source(grain.sources.ArrayRecordDataSource(files))
    batches = source.shuffle(seed=0).repeat(1_000).map(parse).batch(batch_size)
    options = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=2 * threads)
    return on_devices(batches.to_iter_dataset(options))


@case("examples/array_record")
def array_records() -> Iterator[Race]:
    files = array_record_files(images)
    features = {"image": F.Raw((28, 28, 1), "uint8"), "label": F.Fixed((), "int32")}
    peers = {f"grain, {n} threads": partial(grain_batches, files, n) for n in (0, 2, 16)}

    def first_epochs() -> Iterator[Any]:
        """Nothing is kept from one epoch to the next, as for data that is larger than memory."""
        while True:
            yield from jd.Loader(jd.array_record(files, features=features), BATCH, shuffle=True)

    contenders = {
        "jaxdata": partial(ours, jd.array_record, files, features),
        "jaxdata, opened anew each epoch": first_epochs,
    }
    yield Race(BATCH, contenders, peers, {"grain": 5})
