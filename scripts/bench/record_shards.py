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


def _parse(records: Any) -> dict[str, Any]:
    import tensorflow as tf

    kinds = {"image": tf.string, "label": tf.int64}
    spec = {name: tf.io.FixedLenFeature((), kind) for name, kind in kinds.items()}
    columns = tf.io.parse_example(records, spec)
    image = tf.reshape(tf.io.decode_raw(columns["image"], tf.uint8), (BATCH, 28, 28, 1))
    return {"image": image, "label": tf.cast(columns["label"], tf.int32)}


def _parsed_batches(batches: Any) -> Iterator[Any]:
    import tensorflow as tf

    batches = batches.map(_parse, num_parallel_calls=tf.data.AUTOTUNE).prefetch(tf.data.AUTOTUNE)
    return on_devices(batches.as_numpy_iterator())


def tf_data(folder: Path, compression: str, readers: int) -> Iterator[Any]:
    import tensorflow as tf

    # Batching inside each reader mixes less, but is many times faster than interleaving records.
    def batches_of(files: Any) -> Any:
        records = tf.data.TFRecordDataset(files, compression, buffer_size=8 << 20)
        return records.shuffle(10_000 // readers).batch(BATCH, drop_remainder=True)

    files = tf.data.Dataset.list_files(pattern(folder)).repeat()
    if readers == 1:
        return _parsed_batches(batches_of(files))
    parallel = {"num_parallel_calls": tf.data.AUTOTUNE, "deterministic": False}
    return _parsed_batches(files.interleave(batches_of, readers, **parallel))


def tf_record_input(folder: Path, compression: str, readers: int) -> Iterator[Any]:
    import tensorflow as tf

    def take(_: Any) -> Any:
        return tf.raw_ops.RecordInput(
            file_pattern=pattern(folder),
            batch_size=BATCH,
            file_parallelism=readers,
            compression_type=compression,
        )

    return _parsed_batches(tf.data.Dataset.from_tensors(0).repeat().map(take))


def peers(folder: Path, compression: str = "") -> dict[str, Contender]:
    return {
        "tf.data, one reader": partial(tf_data, folder, compression, 1),
        "tf.data, 4 readers": partial(tf_data, folder, compression, 4),
        "tf.RecordInput, 16 readers": partial(tf_record_input, folder, compression, 16),
        "tf.RecordInput, 2 readers": partial(tf_record_input, folder, compression, 2),
    }
