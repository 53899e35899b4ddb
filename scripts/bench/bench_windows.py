"""Sliding windows over arrays, and action chunks with images over RLDS episodes."""

import functools
import itertools
import os
import time
import tracemalloc

import numpy as np
from bench_arrays import repeated
from bench_images import jpeg, photographs
from harness import Figure, Race, batches_per_second, case, data_folder, on_devices

import jaxdata as jd
from jaxdata import features as F

PEERS = "grain|tf.data|PyTorch"


def series_peers(series, length, batch_size):
    """Each library as its manual has it, and then with one gather for a whole batch."""
    import grain
    import tensorflow as tf
    import torch

    count = len(series) - length + 1
    every = np.moveaxis(np.lib.stride_tricks.sliding_window_view(series, length, 0), -1, 1)
    values, tensor = tf.constant(series), torch.from_numpy(series)

    def with_grain(by_batch, threads):
        starts = grain.MapDataset.range(count).shuffle(seed=0).repeat()
        gather = every.__getitem__
        rows = (
            starts.batch(batch_size).map(gather)
            if by_batch
            else starts.map(gather).batch(batch_size)
        )
        return on_devices(rows.to_iter_dataset(grain.ReadOptions(threads, 2 * threads)))

    def with_tf(by_batch):
        starts, auto = tf.data.Dataset.range(count).shuffle(count).repeat(), tf.data.AUTOTUNE
        if by_batch:
            offsets = tf.range(length, dtype=tf.int64)
            rows = starts.batch(batch_size, True)
            rows = rows.map(lambda i: tf.gather(values, i[:, None] + offsets), auto)
        else:
            rows = starts.map(lambda i: values[i : i + length], auto).batch(batch_size, True)
        return on_devices(rows.prefetch(auto).as_numpy_iterator())

    def with_torch(by_batch):
        data, windows = torch.utils.data, tensor.unfold(0, length, 1).movedim(-1, 1)
        if by_batch:
            sampler = data.BatchSampler(data.RandomSampler(windows), batch_size, drop_last=True)
            gather = lambda rows: windows.index_select(0, torch.tensor(rows))  # noqa: E731
            loader = data.DataLoader(range(count), batch_sampler=sampler, collate_fn=gather)
        else:
            loader = data.DataLoader(windows, batch_size, shuffle=True, drop_last=True)
        return on_devices(batch.numpy() for batch in repeated(loader))

    return {
        "grain, 0 threads": lambda: with_grain(False, 0),
        "grain, 0 threads, gather by batch": lambda: with_grain(True, 0),
        "tf.data, a slice a window": lambda: with_tf(False),
        "tf.data, gather by batch": lambda: with_tf(True),
        "PyTorch, a slice a window": lambda: with_torch(False),
        "PyTorch, gather by batch": lambda: with_torch(True),
    }


def series_race(shape, length):
    series = np.random.default_rng(0).standard_normal(shape, np.float32)
    windows = jd.windows(jd.from_arrays(series), range(length))
    return Race(
        256,
        ours={"jaxdata": lambda: jd.Loader(windows, 256, shuffle=True, epochs=None)},
        peers=series_peers(series, length, 256),
        goals={PEERS: 5},
        title=f"{length} rows of float32{list(shape)}, batch 256",
    )


@case("windows/arrays")
def arrays():
    yield series_race((1_000_000, 7), 96)
    yield series_race((1_000_000,), 128)


SIDE, EPISODE_STEPS, CAMERAS, CHUNK = 256, 38, 2, 8
IMAGE, ACTION, STATE = "steps/observation/image_0", "steps/action", "steps/observation/state"


@functools.cache
def episode_files():
    """As in Bridge, and 1.5 GB. Runs of up to 4 s end within the first epoch."""

    def write(folder):
        from PIL import ImageOps

        rng, photos = np.random.default_rng(0), photographs()
        frames = [
            jpeg(ImageOps.fit(photos[n % 9], (SIDE, SIDE), bleed=rng.uniform(0, 0.2)), quality=95)
            for n in range(500)
        ]

        def frame():
            """A comment makes its bytes its own, so that no cache can take it for another."""
            content = frames[rng.integers(len(frames))]
            return content[:2] + b"\xff\xfe\x00\x0a" + rng.bytes(8) + content[2:]

        def episode(row):
            steps = int(row["steps"])
            vectors = rng.standard_normal((2, steps, 7), np.float32)
            seen = {f"image_{camera}": [frame() for _ in range(steps)] for camera in range(CAMERAS)}
            return {"steps": {"observation": seen | {"state": vectors[0]}, "action": vectors[1]}}

        lengths = rng.integers(EPISODE_STEPS - 15, EPISODE_STEPS + 16, size=640)
        jd.write_tfrecord(jd.from_arrays({"steps": lengths}).map(episode), folder / "train", 64)

    return sorted(map(str, data_folder("rlds", write).glob("train-*-of-?????")))


def our_chunks(size, antialias=True):
    """With a size, each window gets a random crop."""
    vectors, image = F.VarLen(F.Fixed(7, "float32")), F.Image((SIDE, SIDE, 3))
    seen = {"image_0": F.VarLen("bytes" if size else image), "state": vectors}
    episodes = jd.tfrecord(episode_files(), {"steps": {"observation": seen, "action": vectors}})
    steps = episodes.unnest("steps", id_column="episode")
    if size:
        crop = {"crop": "random", "scale": (0.8, 1.0), "ratio": (0.9, 1.1)}
        steps = jd.decode_images(steps, size, column=IMAGE, antialias=antialias, **crop)
    offsets = {"steps/observation": [-1, 0], ACTION: range(CHUNK)}
    return jd.windows(steps, offsets, within="episode", edge="repeat")


def tf_chunks(size, antialias, batch_size):
    """The stages of Octo's pipeline: chunk episodes while encoded, flatten, shuffle, decode."""
    import tensorflow as tf

    schema = {
        IMAGE: tf.io.FixedLenSequenceFeature((), "string", allow_missing=True),
        ACTION: tf.io.FixedLenSequenceFeature((7,), "float32", allow_missing=True),
        STATE: tf.io.FixedLenSequenceFeature((7,), "float32", allow_missing=True),
    }

    def chunked(record):
        steps = tf.io.parse_single_example(record, schema)
        length = tf.shape(steps[ACTION])[0]
        past, ahead = (tf.range(length)[:, None] + o for o in (tf.range(-1, 1), tf.range(CHUNK)))
        return {
            "image": tf.gather(steps[IMAGE], tf.maximum(past, 0)),
            "state": tf.gather(steps[STATE], tf.maximum(past, 0)),
            "action": tf.gather(steps[ACTION], tf.minimum(ahead, length - 1)),
            "observation_mask": past >= 0,
            "action_mask": ahead < length,
        }

    def decoded(row):
        frames = tf.unstack(row["image"], 2)
        if not size:
            return row | {"image": tf.stack([tf.io.decode_jpeg(frame, 3) for frame in frames])}
        start, sides, _ = tf.image.sample_distorted_bounding_box(
            [SIDE, SIDE, 3],
            tf.zeros((0, 0, 4)),
            min_object_covered=0,
            aspect_ratio_range=(0.9, 1.1),
            area_range=(0.8, 1),
            max_attempts=10,
            use_image_if_no_bounding_boxes=True,
        )
        box = tf.concat([start[:2], sides[:2]], 0)
        crops = tf.stack([tf.io.decode_and_crop_jpeg(frame, box, 3) for frame in frames])
        resized = tf.image.resize(crops, (size, size), antialias=antialias)
        return row | {"image": tf.cast(resized, tf.uint8)}

    auto = tf.data.AUTOTUNE
    files = tf.data.Dataset.from_tensor_slices(episode_files()).shuffle(64).repeat()
    rows = files.interleave(tf.data.TFRecordDataset, 16, num_parallel_calls=auto).map(chunked, auto)
    rows = rows.unbatch().shuffle(2000).map(decoded, auto).batch(batch_size, True)
    return on_devices(rows.prefetch(auto).as_numpy_iterator())


def rlds_race(title, size=None, antialias=True):
    def ours():  # opened anew, so that no run finds episodes in memory
        return jd.Loader(our_chunks(size, antialias), 64, shuffle=True, epochs=None)

    peers = {"tf.data": lambda: tf_chunks(size, antialias, 64)}
    return Race(64, {"jaxdata": ours}, peers, {"tf.data": 2}, f"{title}, batch 64")


@case("windows/rlds")
def rlds():
    yield rlds_race(f"2 frames of {SIDE} x {SIDE} and {CHUNK} actions")
    yield rlds_race("the same, with a random crop to 224", 224)
    yield rlds_race("the same, with no antialiasing", 224, False)


@case("windows/table")
def lerobot():
    """Action chunks from Parquet, and the ways to read them without a loader."""

    def write(folder):
        import pyarrow as pa
        import pyarrow.parquet as pq

        values = np.random.default_rng(0).standard_normal(14_000_000, np.float32)
        vectors = pa.FixedSizeListArray.from_arrays(values, 14)
        columns = {"action": vectors, "state": vectors, "episode_index": np.arange(10**6) // 400}
        pq.write_table(pa.table(columns), folder / "frames.parquet", row_group_size=20_000)

    frames = jd.parquet(data_folder("lerobot", write) / "frames.parquet")
    offsets = {"action": range(16), "state": [-1, 0]}
    chunks = jd.windows(frames, offsets, within="episode_index", edge="repeat")
    rows = np.random.default_rng(0).integers(len(chunks), size=256)
    contenders = {
        "Loader": (256, lambda: jd.Loader(chunks, 256, shuffle=True, epochs=None)),
        "get_batch": (256, lambda: map(chunks.get_batch, itertools.repeat(rows))),
        "ds[i]": (1, lambda: map(chunks.__getitem__, itertools.cycle(rows))),
    }
    for name, (count, contender) in contenders.items():
        yield Figure(
            f"{name}, from decoded rows", count * batches_per_second(contender, 1), "a second"
        )


def opening(name, rows, make):
    tracemalloc.start()
    started = time.perf_counter()
    jd.Loader(make(), 256, shuffle=True, sharding="host").batch_at(0)
    seconds, (_, peak) = time.perf_counter() - started, tracemalloc.get_traced_memory()
    tracemalloc.stop()
    yield Figure(f"{name}: to the first batch", seconds, "s", most=10)
    yield Figure(f"{name}: peak memory", peak / rows, "bytes a row", most=16)


@case("windows/open")
def vast():
    rows = 10**8
    os.environ["JAXDATA_READ_CACHE_MIB"] = "256"
    ids = np.arange(rows // 100, dtype=np.int32).repeat(100)
    table = jd.from_arrays({"episode": ids, "x": ids.view(np.float32)})
    yield from opening("windows", rows, lambda: jd.windows(table, range(16), within="episode"))
    episodes = jd.from_arrays({"x": ids.reshape(-1, 100)})
    yield from opening(
        "unnest and windows",
        rows,
        lambda: jd.windows(episodes.unnest("x", "episode"), {"x": range(16)}, within="episode"),
    )
