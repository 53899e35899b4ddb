"""DeiT's recipe from JPEGs: crop, flip, timm's RandAugment, normalising, erasing, and mixing.

Moves are bilinear, since TensorFlow has no bicubic ones.
"""

import functools
import math
import os
import sys

import jax
import numpy as np
from bench_images import SIZE, imagenet_sized, pillow_crop, records, shards, tf_crops
from harness import Race, case, on_devices

import jaxdata as jd

BATCH, CLASSES, FILL = 64, 1024, (124, 116, 104)
MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
# The peers normalise with one multiplication and one addition, along whole rows of pixels.
SLOPE, OFFSET = np.tile(1 / (255 * STD), SIZE), np.tile(-MEAN / STD, SIZE)


def deit(batch, key):
    augment = jd.augment
    images = augment.random_flip(batch["image"], key)
    images = augment.rand_augment(
        images, key, policy="timm", magnitude_std=0.5, interpolation="bilinear", fill=FILL
    )
    images = augment.normalize(images, MEAN, STD)
    images = augment.random_erasing(images, key, probability=0.25, fill="noise")
    labels = augment.one_hot(batch["label"], CLASSES, smoothing=0.1)
    mixup = functools.partial(augment.mixup, alpha=0.8)
    return jax.lax.cond(jax.random.bernoulli(key), mixup, augment.cutmix, images, labels, key)


def ours(files, whole=True, antialias=True):
    dataset = jd.decode_images(records(files), SIZE, crop="random", antialias=antialias)
    loader = jd.Loader(dataset, BATCH, shuffle=True, epochs=None, transform=deit if whole else None)
    return lambda: loader


def erased_box(rng):
    for _ in range(10):
        area, ratio = rng.uniform(0.02, 0.33) * SIZE**2, math.exp(rng.uniform(-1.2, 1.2))
        height, width = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if max(height, width) < SIZE:
            top, left = rng.integers([SIZE - height + 1, SIZE - width + 1])
            return np.s_[top : top + height, left : left + width]
    return np.s_[:0]


def finish(pixels, labels, rng):
    """Normalises, erases and mixes a pair of images at a time, which stays in the CPU's cache.

    As in timm, the whole batch shares one weight or one box.
    """
    images = np.empty(pixels.shape, np.float32)
    blend = rng.random() < 0.5
    kept = np.float32(rng.beta(0.8, 0.8) if blend else rng.random())
    if not blend:
        half = int(SIZE * math.sqrt(1 - kept)) // 2
        box = np.s_[:, *(slice(max(at - half, 0), at + half) for at in rng.integers(SIZE, size=2))]
        kept = 1 - images[box][0].size / images[0].size
    for first in range(0, BATCH, 2):
        pair = images[first : first + 2]
        rows = pair.reshape(2, SIZE, -1)
        np.multiply(pixels[first : first + 2].reshape(rows.shape), SLOPE, rows)
        rows += OFFSET
        for image in pair:
            if rng.random() < 0.25:
                hole = image[erased_box(rng)]
                hole[:] = rng.standard_normal(hole.shape, np.float32)
        if blend:
            step = (pair[1] - pair[0]) * (1 - kept)
            pair[0] += step
            pair[1] -= step
        else:
            pair[box] = pair[box][::-1]
    hot = np.full((BATCH, CLASSES), 0.1 / CLASSES, np.float32)
    hot[np.arange(BATCH), labels] += 0.9
    return images, np.float32(kept * hot + (1 - kept) * hot[np.arange(BATCH) ^ 1])


def pillow_augment(pixels, rng):
    from PIL import Image, ImageEnhance, ImageOps

    def affine(*matrix):
        return image.transform(image.size, Image.AFFINE, matrix, Image.BILINEAR, fillcolor=FILL)

    operations = [
        lambda s: ImageOps.autocontrast(image),
        lambda s: ImageOps.equalize(image),
        lambda s: ImageOps.invert(image),
        lambda s: ImageOps.posterize(image, max(4 - int(4 * abs(s)), 1)),
        lambda s: ImageOps.solarize(image, 256 - int(256 * abs(s))),
        lambda s: image.point([v + int(110 * abs(s)) * (v < 128) for v in range(256)] * 3),
        lambda s: ImageEnhance.Color(image).enhance(1 + 0.9 * s),
        lambda s: ImageEnhance.Contrast(image).enhance(1 + 0.9 * s),
        lambda s: ImageEnhance.Brightness(image).enhance(1 + 0.9 * s),
        lambda s: ImageEnhance.Sharpness(image).enhance(1 + 0.9 * s),
        lambda s: image.rotate(30 * s, Image.BILINEAR, fillcolor=FILL),
        lambda s: affine(1, 0.3 * s, 0, 0, 1, 0),
        lambda s: affine(1, 0, 0, 0.3 * s, 1, 0),
        lambda s: affine(1, 0, 0.45 * SIZE * s, 0, 1, 0),
        lambda s: affine(1, 0, 0, 0, 1, 0.45 * SIZE * s),
    ]
    image = Image.fromarray(pixels)
    if rng.random() < 0.5:
        image = ImageOps.mirror(image)
    for choice in rng.integers(2 * len(operations), size=2):
        if choice < len(operations):
            image = operations[choice](min(rng.normal(0.9, 0.05), 1) * (-1) ** rng.integers(2))
    return np.asarray(image)


def batch_with_pillow(examples, rng, crop=pillow_crop, whole=True):
    pixels = np.stack([pillow_augment(crop(example, rng)["image"], rng) for example in examples])
    labels = np.int32([example["label"] for example in examples])
    return finish(pixels, labels, rng) if whole else (pixels, labels)


def grain_with_pillow(files):
    """Given the files' bytes in memory, as PyTorch is, which spares it the reading."""
    import grain

    examples = grain.MapDataset.source(list(records(files))).seed(0).shuffle().repeat()
    batches = examples.batch(BATCH, batch_fn=list).random_map(batch_with_pillow)
    threads = os.cpu_count()
    return lambda: on_devices(batches.to_iter_dataset(grain.ReadOptions(threads, threads)))


def pytorch(files, with_torchvision, whole=True):
    sys.modules.setdefault("triton", None)  # Its import crashes once TensorFlow is loaded.
    import torch
    from torchvision.io import decode_jpeg
    from torchvision.transforms import v2

    resized_crop = v2.RandomResizedCrop(SIZE)

    def torchvision_crop(example, _):
        pixels = decode_jpeg(torch.frombuffer(bytearray(example["image"]), dtype=torch.uint8))
        return {"image": resized_crop(pixels).permute(1, 2, 0).numpy()}

    def collate(examples):
        crop = torchvision_crop if with_torchvision else pillow_crop
        batch = batch_with_pillow(examples, np.random.default_rng(), crop, whole)
        return [torch.from_numpy(column) for column in batch]

    examples = list(records(files))

    def start():
        sampler = torch.utils.data.RandomSampler(examples, num_samples=1 << 30)
        loader = torch.utils.data.DataLoader(
            examples, BATCH, sampler=sampler, num_workers=os.cpu_count(), collate_fn=collate
        )
        return on_devices([tensor.numpy() for tensor in batch] for batch in loader)

    return start


def tf_operations(image, s):
    """timm's operations, in TensorFlow's kernels."""
    import tensorflow as tf

    def floats():
        return tf.cast(image, "float32")

    def enhance(plain):
        return tf.saturate_cast(plain + (1 + 0.9 * s) * (floats() - plain), "uint8")

    def gray():
        return tf.tensordot(floats(), [[0.299], [0.587], [0.114]], 1)

    def smooth():
        kernel = np.float32([[1, 1, 1], [1, 5, 1], [1, 1, 1]])[..., None, None].repeat(3, 2) / 13
        return tf.nn.depthwise_conv2d(floats()[None], kernel, [1] * 4, "SAME")[0]

    def autocontrast():
        low = tf.reduce_min(tf.reduce_min(image, 0), 0)
        span = tf.cast(tf.reduce_max(tf.reduce_max(image, 0), 0) - low, "float32")
        return tf.cast(tf.cast(image - low, "float32") * (255 / tf.maximum(span, 1)), "uint8")

    def equalize():
        levels = tf.cast(image, "int32") + tf.constant([0, 256, 512])
        counts = tf.reshape(tf.math.bincount(levels, minlength=768), (3, 256))
        darker = tf.cumsum(counts, 1, exclusive=True)
        step = tf.maximum(tf.reduce_max(darker * tf.sign(counts), 1, keepdims=True) // 255, 1)
        table = tf.saturate_cast((darker + step // 2) // step, "uint8")
        return tf.gather(tf.reshape(table, [-1]), levels)

    def affine(*matrix):
        return tf.raw_ops.ImageProjectiveTransformV3(
            images=image[None],
            transforms=[[*matrix, 0, 0]],
            output_shape=(SIZE, SIZE),
            fill_value=FILL[0],
            interpolation="BILINEAR",
        )[0]

    def rotate():
        cos, sin, half = tf.cos(s * math.pi / 6), tf.sin(s * math.pi / 6), (SIZE - 1) / 2
        return affine(cos, -sin, half * (1 - cos + sin), sin, cos, half * (1 - sin - cos))

    def level(most):
        return tf.cast(most * abs(s), "uint8")

    return [
        autocontrast,
        equalize,
        lambda: 255 - image,
        lambda: tf.bitwise.bitwise_and(image, tf.bitwise.left_shift(np.uint8(240), level(4))),
        lambda: tf.where(image <= 255 - level(255), image, 255 - image),
        lambda: tf.where(image < 128, image + level(110), image),
        lambda: enhance(gray()),
        lambda: enhance(tf.reduce_mean(gray())),
        lambda: enhance(0.0),
        lambda: enhance(smooth()),
        rotate,
        lambda: affine(1, 0.3 * s, 0, 0, 1, 0),
        lambda: affine(1, 0, 0, 0.3 * s, 1, 0),
        lambda: affine(1, 0, 0.45 * SIZE * s, 0, 1, 0),
        lambda: affine(1, 0, 0, 0, 1, 0.45 * SIZE * s),
    ]


def tf_data(files, antialias, whole=True):
    """The last steps are numpy's, which does them in place and so faster than TensorFlow."""
    import tensorflow as tf

    def augment(example):
        image = tf.image.random_flip_left_right(example["image"])
        for _ in range(2):
            sign = tf.sign(tf.random.uniform((), -1, 1))
            operations = tf_operations(image, tf.minimum(tf.random.normal((), 0.9, 0.05), 1) * sign)
            choice = tf.random.uniform((), 0, 2 * len(operations), "int32")
            image = tf.switch_case(choice, operations, lambda image=image: image)
            image = tf.ensure_shape(image, (SIZE, SIZE, 3))
        return image, example["label"]

    dataset = tf_crops(files, BATCH, antialias).map(augment, tf.data.AUTOTUNE, deterministic=False)
    dataset = dataset.batch(BATCH, drop_remainder=True).prefetch(2)
    rng = np.random.default_rng(0)
    return lambda: on_devices(
        finish(*batch, rng) if whole else batch for batch in dataset.as_numpy_iterator()
    )


def peers(files, whole=True):
    return {
        "tf.data, antialiased": tf_data(files, True, whole),
        "PyTorch, Pillow": pytorch(files, False, whole),
        "PyTorch, torchvision's crop": pytorch(files, True, whole),
    }


@case("deit/cpu")
def on_cpu_devices():
    """The host's cores do the devices' work too."""
    files = shards(imagenet_sized, 1024)
    rivals = peers(files) | {"grain, Pillow on threads": grain_with_pillow(files)}
    yield Race(BATCH, {"jaxdata": ours(files)}, rivals, {"tf.data|PyTorch|grain": 1})


@case("deit/host")
def on_the_host():
    """What is left to the host's cores where the devices are accelerators."""
    files = shards(imagenet_sized, 1024)
    host = {"jaxdata": ours(files, whole=False)}
    rivals = peers(files) | {"grain, Pillow on threads": grain_with_pillow(files)}
    yield Race(BATCH, host, rivals, {"tf.data|PyTorch|grain": 2})
    title = "peers that leave normalising, erasing and mixing to the devices"
    yield Race(BATCH, host, peers(files, whole=False), title=title)


@case("deit/not-antialiased")
def not_antialiased():
    files = shards(imagenet_sized, 1024)
    rival = {"tf.data": tf_data(files, False)}
    yield Race(BATCH, {"jaxdata": ours(files, antialias=False)}, rival, {"tf.data": 1})
    yield Race(
        BATCH, {"jaxdata, the host's part": ours(files, False, False)}, rival, {"tf.data": 2}
    )
