"""CIFAR-sized images from memory, through a padded crop, a flip and normalisation, to float32."""

import itertools
import os

import numpy as np
from harness import Race, case, on_devices

import jaxdata as jd

BATCH = 256
MEAN, STD = np.float32([0.49, 0.48, 0.45]), np.float32([0.25, 0.24, 0.26])
# The peers normalise with one multiplication and one addition, along whole rows of pixels.
SLOPE, OFFSET = np.tile(1 / (255 * STD), 32), np.tile(-MEAN / STD, 32)


def ours(data):
    def transform(batch, key):
        images = jd.augment.random_crop(batch["image"], key, padding=4)
        images = jd.augment.random_flip(images, key)
        return batch | {"image": jd.augment.normalize(images, MEAN, STD)}

    loader = jd.Loader(jd.from_arrays(data), BATCH, shuffle=True, epochs=None, transform=transform)
    return lambda: loader


def tf_data(data, batched):
    import tensorflow as tf

    images, labels = tf.constant(data["image"]), tf.constant(data["label"])

    def normalized(pixels):
        rows = tf.cast(tf.reshape(pixels, (BATCH, 32, 96)), "float32")
        return tf.reshape(rows * SLOPE + OFFSET, (BATCH, 32, 32, 3))

    def one(image, label):
        padded = tf.pad(image, [(4, 4), (4, 4), (0, 0)])
        return tf.image.random_flip_left_right(tf.image.random_crop(padded, (32, 32, 3))), label

    def many(indices):
        pixels = tf.pad(tf.gather(images, indices), [(0, 0), (4, 4), (4, 4), (0, 0)])
        places = tf.random.uniform((2, BATCH, 1), 0, 9, "int32") + tf.range(32)
        columns = tf.where(tf.random.uniform((BATCH, 1)) < 0.5, places[1, :, ::-1], places[1])
        pixels = tf.gather(pixels, places[0], axis=1, batch_dims=1)
        return tf.gather(pixels, columns, axis=2, batch_dims=1), tf.gather(labels, indices)

    parallel = {"num_parallel_calls": tf.data.AUTOTUNE, "deterministic": False}
    if batched:
        rows = tf.data.Dataset.range(len(labels)).shuffle(len(labels)).repeat()
        dataset = rows.batch(BATCH, drop_remainder=True).map(many, **parallel)
    else:
        rows = tf.data.Dataset.from_tensor_slices((images, labels)).shuffle(10_000).repeat()
        dataset = rows.map(one, **parallel).batch(BATCH, drop_remainder=True)
    dataset = dataset.map(lambda pixels, label: (normalized(pixels), label), **parallel)
    return lambda: on_devices(dataset.prefetch(tf.data.AUTOTUNE).as_numpy_iterator())


def pytorch(data, workers):
    import torch
    from torch.utils.data import BatchSampler, DataLoader, Dataset, RandomSampler

    images, labels = torch.from_numpy(data["image"]), torch.from_numpy(data["label"])
    slope, offset = torch.from_numpy(SLOPE), torch.from_numpy(OFFSET)

    class Batches(Dataset):
        def __getitem__(self, indices):
            indices = torch.tensor(indices)
            padded = torch.nn.functional.pad(
                images.index_select(0, indices).flatten(2), (12, 12, 4, 4)
            )
            tops, lefts = torch.randint(9, (2, BATCH))
            windows = padded.unfold(1, 32, 1).unfold(2, 96, 3)
            pixels = windows[torch.arange(BATCH), tops, lefts].view(BATCH, 32, 32, 3)
            flipped = torch.rand(BATCH) < 0.5
            pixels[flipped] = pixels[flipped].flip(2)
            rows = pixels.flatten(2).float().mul_(slope).add_(offset)
            return rows.view(pixels.shape), labels[indices]

    sampler = BatchSampler(RandomSampler(labels), BATCH, drop_last=True)

    def start():
        loader = DataLoader(
            Batches(), None, sampler=sampler, num_workers=workers, persistent_workers=workers > 0
        )
        batches = itertools.chain.from_iterable(itertools.repeat(loader))
        return on_devices([tensor.numpy() for tensor in batch] for batch in batches)

    return start


def grain_with_numpy(data, threads):
    import grain

    def many(indices, rng):
        padded = np.pad(data["image"][indices].reshape(BATCH, 32, 96), [(0, 0), (4, 4), (12, 12)])
        windows = np.lib.stride_tricks.sliding_window_view(padded, (32, 96), (1, 2))
        tops, lefts = rng.integers(9, size=(2, BATCH))
        rows = windows[np.arange(BATCH), tops, 3 * lefts]
        flipped = rng.random(BATCH) < 0.5
        pixels = rows.view("V3")
        pixels[flipped] = pixels[flipped, :, ::-1]
        scaled = rows * SLOPE
        scaled += OFFSET
        return scaled.reshape(BATCH, 32, 32, 3), data["label"][indices]

    indices = grain.MapDataset.range(len(data["label"])).seed(0).shuffle().repeat().batch(BATCH)
    dataset = indices.random_map(many).to_iter_dataset(grain.ReadOptions(threads, 4 * threads))
    return lambda: on_devices(dataset)


@case("augment/cifar")
def cifar():
    rng = np.random.default_rng(0)
    data = {
        "image": rng.integers(256, size=(50_000, 32, 32, 3), dtype=np.uint8),
        "label": rng.integers(10, size=50_000, dtype=np.int32),
    }
    peers = {
        "tf.data, by example": tf_data(data, False),
        "tf.data, by batch": tf_data(data, True),
        "PyTorch, by batch": pytorch(data, 0),
        "PyTorch, by batch in processes": pytorch(data, os.cpu_count()),
        "grain, by batch": grain_with_numpy(data, 0),
        "grain, by batch on threads": grain_with_numpy(data, os.cpu_count()),
    }
    yield Race(BATCH, {"jaxdata": ours(data)}, peers, {"tf.data|PyTorch|grain": 3})
