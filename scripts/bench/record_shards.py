"""Shards of 0.8 kB Examples, and the ways in which jaxdata and TensorFlow load them."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from harness import Contender, data_folder, on_devices

import jaxdata as jd
from jaxdata import features as F

BATCH = 256
RECORDS = 400_000
SHARDS = 16
FEATURES = {"image": F.Raw((28, 28, 1), "uint8"), "label": F.Fixed((), "int32")}


def examples(count: int) -> jd.Dataset:
    """Images that inflate at about Fashion-MNIST's ratio and speed."""
    rng = np.random.default_rng(0)
    pixels = rng.integers(160, 256, (count, 28, 28, 1), np.uint8)
    pixels *= np.abs(np.arange(28) - 13.5)[:, None] < rng.integers(
        4, 14, (count, 28, 1, 1), np.uint8
    )
    return jd.from_arrays({"image": pixels, "label": rng.integers(10, size=count)})


def plain() -> Path:
    """A folder of shards named x-*, with 330 MB in all."""
    return data_folder("records", lambda to: jd.write_tfrecord(examples(RECORDS), to / "x", SHARDS))


def gzipped() -> Path:
    def write(folder: Path) -> None:
        from zlib_ng import gzip_ng

        for path in shards(plain()):
            (folder / path.name).write_bytes(gzip_ng.compress(path.read_bytes(), 6))

    return data_folder("records-gzip", write)


def repeated(folder: Path, times: int) -> Path:
    """A dataset `times` as large, of links, which take no room on the disk."""

    def write(links: Path) -> None:
        for number, path in enumerate(shards(folder) * times):
            (links / f"x-{number:05d}").hardlink_to(path)

    return data_folder(f"{folder.name}-times-{times}", write)


def shards(folder: Path) -> list[Path]:
    return sorted(folder.glob("x-*[0-9]"))


def pattern(folder: Path | str) -> str:
    return f"{folder}/x-*[0-9]"


def loader(files: Any, **options: Any) -> jd.Loader:
    return jd.Loader(jd.tfrecord(files, FEATURES, **options), BATCH, shuffle=True, epochs=None)


def record_input(files: Any) -> jd.Loader:
    return jd.RecordInput(files, batch_size=BATCH, features=FEATURES)


def ours(folder: Path) -> dict[str, Contender]:
    return {
        "jaxdata, Loader": partial(loader, pattern(folder)),
        "jaxdata, RecordInput": partial(record_input, pattern(folder)),
    }


def tensorflow_peers(
    files: list[str], features: dict[str, Any], batch_size: int, buffer: int, compression: str = ""
) -> dict[str, Contender]:
    """`buffer` is how many records each shuffles among. The files are all that `pattern` finds."""
    import tensorflow as tf

    def stored_as(feature: Any) -> Any:
        if isinstance(feature, F.Raw):
            return tf.io.FixedLenFeature((), tf.string)
        kind = tf.float32 if feature.dtype.kind == "f" else tf.int64
        return tf.io.FixedLenFeature(feature.shape, kind)

    def converted(column: Any, feature: Any) -> Any:
        if isinstance(feature, F.Raw):
            return tf.reshape(tf.io.decode_raw(column, feature.dtype), (batch_size, *feature.shape))
        return tf.cast(column, feature.dtype)

    def parse(records: Any) -> dict[str, Any]:
        columns = tf.io.parse_example(records, {k: stored_as(f) for k, f in features.items()})
        return {name: converted(columns[name], feature) for name, feature in features.items()}

    def parsed(batches: Any) -> Iterator[Any]:
        batches = batches.map(parse, num_parallel_calls=tf.data.AUTOTUNE).prefetch(tf.data.AUTOTUNE)
        return on_devices(batches.as_numpy_iterator())

    def tf_data(readers: int) -> Iterator[Any]:
        # Batching inside each reader mixes less, but is many times faster than interleaving.
        def batches_of(reader: Any) -> Any:
            names = tf.data.Dataset.from_tensor_slices(files).shuffle(len(files)).repeat()
            records = tf.data.TFRecordDataset(names, compression, buffer_size=read_size)
            return records.shuffle(buffer // readers).batch(batch_size, drop_remainder=True)

        if readers == 1:
            return parsed(batches_of(0))
        parallel = {"num_parallel_calls": tf.data.AUTOTUNE, "deterministic": False}
        return parsed(tf.data.Dataset.range(readers).interleave(batches_of, readers, **parallel))

    def record_input(readers: int) -> Iterator[Any]:
        def take(_: Any) -> Any:
            return tf.raw_ops.RecordInput(
                file_pattern=pattern(Path(files[0]).parent),
                batch_size=batch_size,
                file_buffer_size=buffer,
                file_parallelism=readers,
                compression_type=compression,
            )

        return parsed(tf.data.Dataset.from_tensors(0).repeat().map(take))

    read_size = min(Path(files[0]).stat().st_size, 8 << 20)
    return {
        "tf.data, one reader": partial(tf_data, 1),
        "tf.data, 4 readers": partial(tf_data, 4),
        "tf.RecordInput, 16 readers": partial(record_input, 16),
        "tf.RecordInput, 2 readers": partial(record_input, 2),
    }


def peers(folder: Path, compression: str = "") -> dict[str, Contender]:
    return tensorflow_peers(list(map(str, shards(folder))), FEATURES, BATCH, 10_000, compression)
