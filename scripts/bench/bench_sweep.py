"""Files at the ends of each range: row size, batch size, columns, files and devices."""

import io
from dataclasses import replace
from functools import partial

import jax
import numpy as np
from bench_examples import array_record_files, grain_batches, tfrecords
from bench_tables import (
    ours,
    parquet_files,
    parquet_race,
    pixel_rows,
    small_arrays,
    tar_files,
    webdataset_race,
)
from bench_text import corpora, nanogpt
from harness import Race, case, data_folder, on_devices
from PIL import Image
from record_shards import tensorflow_peers

import jaxdata as jd
from jaxdata import features as F


def tiny(rng):
    return {"value": rng.integers(1 << 30, size=3_000_000, dtype=np.int32)}


def small(rng):
    pixels = rng.integers(256, size=(200_000, 8, 28, 1), dtype=np.uint8)
    return {"image": pixels, "label": rng.integers(10, size=200_000, dtype=np.int32)}


def wide(rng):
    return {f"column{number}": rng.random(100_000, np.float32) for number in range(100)}


def large(rng):
    pixels = rng.integers(256, size=(3_000, 3_600, 28, 1), dtype=np.uint8)
    return {"image": pixels, "label": rng.integers(10, size=3_000, dtype=np.int32)}


def huge(rng):
    return {"image": rng.integers(256, size=(96, 1 << 22), dtype=np.uint8)}


def features_of(files):
    """Arrays of bytes are raw, as `write_tfrecord` stores them."""
    features = jd.infer_features(jd.tfrecord(files[:1]))
    first = jd.tfrecord(files[:1], features)[0]
    return {
        name: F.Raw((len(value),), "uint8")
        if isinstance(value, bytes)
        else F.Fixed((), "float32" if value.dtype.kind == "f" else "int32")
        for name, value in first.items()
    }


def tfrecord_race(title, files, batch_size, buffer=10_000):
    features = features_of(files)
    record_input = partial(
        jd.RecordInput, files, batch_size=batch_size, features=features, file_buffer_size=buffer
    )
    return Race(
        batch_size,
        ours(jd.tfrecord(files, features), batch_size) | {"jaxdata, RecordInput": record_input},
        tensorflow_peers(files, features, batch_size, buffer),
        {"tf.data|tf.RecordInput": 2},
        f"{title}, batch {batch_size:,}",
    )


@case("sweep/tfrecord")
def tfrecord_sweep():
    yield tfrecord_race("4-byte rows", tfrecords(tiny), 16_384, 50_000)
    yield tfrecord_race("0.2 kB rows in 1 file", tfrecords(small, 1), 1)
    yield tfrecord_race("0.2 kB rows in 5,000 files", tfrecords(small, 5_000), 64)
    yield tfrecord_race("100 columns", tfrecords(wide), 1_024)
    yield tfrecord_race("100 kB rows", tfrecords(large), 64, 512)
    yield tfrecord_race("4 MB rows", tfrecords(huge), 8, 32)


@case("sweep/tfrecord-8-devices", devices=8)
def tfrecord_devices():
    yield tfrecord_race("0.2 kB rows in 1 file", tfrecords(small, 1), 512)
    yield tfrecord_race("100 columns", tfrecords(wide), 1_024)


@case("sweep/array_record")
def array_record_sweep():
    for title, columns, shards, batch_size in [
        ("0.2 kB rows in 1 file", small, 1, 1),
        ("0.2 kB rows in 2,000 files", small, 2_000, 1_024),
        ("100 kB rows", large, 8, 64),
    ]:
        files = array_record_files(columns, shards)
        dataset = jd.array_record(files, features=features_of(tfrecords(columns, shards)))
        peers = {
            f"grain, {n} threads": partial(grain_batches, files, n, batch_size) for n in (0, 2)
        }
        title = f"{title}, batch {batch_size:,}"
        yield Race(batch_size, ours(dataset, batch_size), peers, {"grain": 2}, title)


def few_arrays(shard):
    return small_arrays(shard, 20)


def huge_files(shard):
    return (np.random.default_rng(shard).bytes(4 << 20) for _ in range(12))


@case("sweep/webdataset")
def webdataset_sweep():
    for title, files, field, batch_size, buffer in [
        ("1 kB rows", tar_files("arrays", "npy", small_arrays), "npy", 1, 1_000),
        ("5,000 files", tar_files("many", "npy", few_arrays, count=5_000), "npy", 2_048, 1_000),
        ("4 MB rows", tar_files("huge", "bin", huge_files), "bin", 8, 16),
    ]:
        race = webdataset_race(files, field, batch_size, 2, buffer)
        yield replace(race, title=f"{title}, batch {batch_size:,}")


def wide_rows(rng, count):
    return {f"column{number}": rng.random(count, np.float32) for number in range(100)}


def label_rows(rng, count):
    return {}


def ragged_rows(rng, count):
    return {"ids": [rng.integers(50_000, size=n, dtype="i4") for n in rng.integers(1, 400, count)]}


def huge_rows(rng, count):
    return {"blob": [rng.bytes(4 << 20) for _ in range(count)]}


@case("sweep/parquet")
def parquet_sweep():
    for title, files, batch_size in [
        ("4-byte rows in 1 row group", parquet_files(label_rows, 4_000_000, 1, 4_000_000), 16_384),
        ("0.8 kB rows", parquet_files(pixel_rows, 60_000), 1),
        ("5,000 files", parquet_files(pixel_rows, 100_000, 5_000), 64),
        ("100 columns", parquet_files(wide_rows, 200_000), 1_024),
        ("ragged lists", parquet_files(ragged_rows, 200_000), 128),
        ("4 MB rows", parquet_files(huge_rows, 96, 4, 6), 8),
    ]:
        yield replace(parquet_race(files, batch_size, 2), title=f"{title}, batch {batch_size:,}")


def token_shards(count):
    def write(folder):
        tokens = np.fromfile(corpora()[0], np.uint16)
        for number, part in enumerate(np.array_split(tokens, count)):
            part.tofile(folder / f"{number:04}.bin")

    return sorted(data_folder(f"token-shards-{count}", write).glob("*.bin"))


def token_sweep():
    for files, length, batch_size in [
        (1, 64, 4_096),
        (1, 32_768, jax.device_count()),
        (5_000, 1_024, 64),
    ]:
        dataset = jd.tokens(token_shards(files), length, dtype="uint16")
        peer = partial(nanogpt, token_shards(1)[0], length, batch_size, reopen=False)
        yield Race(
            batch_size,
            ours(dataset, batch_size),
            {"nanoGPT loop, one memmap": lambda peer=peer: on_devices(peer())},
            {"nanoGPT loop": 2},
            f"{length:,} tokens a row in {files:,} files, batch {batch_size:,}",
        )


case("sweep/tokens")(token_sweep)
case("sweep/tokens-8-devices", devices=8)(token_sweep)


def small_pictures():
    """Of 32 x 32 pixels, as TFDS holds CIFAR, and smooth enough for PNG to shrink them."""
    steps = np.random.default_rng(0).integers(-6, 7, size=(20_000, 32, 32, 3))
    for pixels in (128 + steps.cumsum(axis=2)).astype(np.uint8):
        stream = io.BytesIO()
        Image.fromarray(pixels).save(stream, "PNG")
        yield stream.getvalue()


def decoded_by_tf_data(encoded):
    import tensorflow as tf

    def decode(image, label):
        return {"image": tf.io.decode_png(image, 3), "label": tf.cast(label, tf.int32)}

    batches = encoded.map(decode, tf.data.AUTOTUNE, deterministic=False).batch(128, True)
    return on_devices(batches.prefetch(tf.data.AUTOTUNE).as_numpy_iterator())


@case("sweep/pictures")
def picture_sweep():
    import tensorflow as tf

    def write(folder):
        pictures = list(small_pictures())
        for number, content in enumerate(pictures):
            (folder / "tree" / str(number % 10)).mkdir(parents=True, exist_ok=True)
            (folder / "tree" / str(number % 10) / f"{number}.png").write_bytes(content)
        columns = {"image": pictures, "label": np.arange(len(pictures)) % 10}
        jd.write_tfrecord(jd.from_arrays(columns), folder / "x")

    def from_files():
        paths = sorted(map(str, folder.glob("tree/*/*")))
        labels = [int(path.split("/")[-2]) for path in paths]
        names = tf.data.Dataset.from_tensor_slices((paths, labels)).shuffle(len(paths)).repeat()
        return decoded_by_tf_data(names.map(lambda path, n: (tf.io.read_file(path), n)))

    def from_records():
        kinds = {"image": tf.string, "label": tf.int64}
        spec = {name: tf.io.FixedLenFeature((), kind) for name, kind in kinds.items()}
        records = tf.data.TFRecordDataset(str(folder / "x"), buffer_size=8 << 20).repeat()
        columns = records.shuffle(10_000).batch(512).map(lambda r: tf.io.parse_example(r, spec))
        return decoded_by_tf_data(columns.map(lambda c: (c["image"], c["label"])).unbatch())

    folder = data_folder("small-pictures", write)
    tree = jd.decode_images(jd.image_folder(folder / "tree"), 32)
    yield Race(128, ours(tree, 128), {"tf.data": from_files}, {"tf.data": 2}, "20,000 PNG files")
    records = jd.tfrecord(folder / "x", {"image": F.Image((32, 32, 3)), "label": F.Fixed((), "i4")})
    yield Race(128, ours(records, 128), {"tf.data": from_records}, {"tf.data": 2}, "PNG records")
