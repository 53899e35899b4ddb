"""Several crops of one JPEG, and a JPEG with its mask. Every contender decodes each file once."""

import functools
import io
import math
import os
import random

import numpy as np
from bench_images import imagenet_sized, photographs
from harness import Figure, Race, case, data_folder, on_devices, rate_on_every_core

import jaxdata as jd

BATCH, COUNT = 32, 512
DINO = {
    "large": {"size": 224, "scale": (0.4, 1.0), "count": 2},
    "small": {"size": 96, "scale": (0.05, 0.4), "count": 8},
}
TEN = {"crops": {"size": 224, "scale": (0.08, 1.0), "count": 10}}
SEGMENTATION = {"image": {"size": 224, "scale": (0.08, 1.0), "count": 1}}


def mask_of(encoded):
    """A gray PNG of a dozen classes, whose regions follow the photograph's."""
    from PIL import Image, ImageFilter

    regions = Image.open(io.BytesIO(encoded)).filter(ImageFilter.GaussianBlur(12)).quantize(12)
    Image.fromarray(np.asarray(regions)).save(stream := io.BytesIO(), "PNG")
    return stream.getvalue()


def shards():
    def write(folder):
        rng, photos = np.random.default_rng(0), photographs()
        images = [imagenet_sized(rng, photos) for _ in range(COUNT)]
        columns = {"image": images, "mask": list(map(mask_of, images))}
        jd.write_tfrecord(jd.from_arrays(columns), folder / "train", 4)

    return sorted(map(str, data_folder("jpeg-and-mask", write).glob("train-*")))


def records(files, has_mask):
    return jd.tfrecord(files, dict.fromkeys(["image", "mask"][: 1 + has_mask], jd.features.Bytes()))


def ours(files, views, has_mask, **settings):
    settings |= {"size": 224, "masks": "mask"} if has_mask else {"views": views}
    dataset = jd.decode_images(records(files, has_mask), crop="random", flip=True, **settings)
    if settings.get("cache"):
        for _ in dataset:
            pass
    return lambda: jd.Loader(dataset, BATCH, shuffle=True, epochs=None)


def tf_data(files, views, has_mask, antialias):
    import tensorflow as tf

    schema = dict.fromkeys(["image", "mask"][: 1 + has_mask], tf.io.FixedLenFeature((), "string"))

    def box_in(shape, scale):
        return tf.image.sample_distorted_bounding_box(
            shape,
            tf.zeros((0, 0, 4)),
            min_object_covered=0,
            aspect_ratio_range=(3 / 4, 4 / 3),
            area_range=scale,
            max_attempts=10,
            use_image_if_no_bounding_boxes=True,
        )[:2]

    def resized(pixels, size):
        return tf.cast(tf.image.resize(pixels, (size, size), antialias=antialias), "uint8")

    def with_mask(example):
        start, sides = box_in(tf.io.extract_jpeg_shape(example["image"]), (0.08, 1))
        window = tf.concat([start[:2], sides[:2]], 0)
        image = resized(tf.io.decode_and_crop_jpeg(example["image"], window, channels=3), 224)
        mask = tf.slice(tf.io.decode_png(example["mask"], channels=1), start, sides)
        pair = image, tf.image.resize(mask, (224, 224), "nearest")
        if tf.random.uniform(()) < 0.5:
            pair = tuple(tf.reverse(each, [1]) for each in pair)
        return pair

    def crops(example):
        pixels = tf.io.decode_jpeg(example["image"], channels=3)

        def crop(size, scale):
            part = tf.slice(pixels, *box_in(tf.shape(pixels), scale))
            return tf.image.random_flip_left_right(
                resized(tf.ensure_shape(part, (None, None, 3)), size)
            )

        return {
            name: tf.stack([crop(view["size"], view["scale"]) for _ in range(view["count"])])
            for name, view in views.items()
        }

    def prepare(record):
        return (with_mask if has_mask else crops)(tf.io.parse_single_example(record, schema))

    dataset = (
        tf.data.TFRecordDataset(files, buffer_size=8 << 20, num_parallel_reads=len(files))
        .repeat()
        .shuffle(4 * BATCH)
        .map(prepare, tf.data.AUTOTUNE, deterministic=False)
        .batch(BATCH, drop_remainder=True)
        .prefetch(2)
    )
    return lambda: on_devices(dataset.as_numpy_iterator())


def drawn(height, width, scale):
    """A box and a flip from Python's generator, which is far quicker than torchvision's draws."""
    flip = random.random() < 0.5
    for _ in range(10):
        area, ratio = height * width * random.uniform(*scale), (4 / 3) ** random.uniform(-1, 1)
        rows, columns = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
        if rows <= height and columns <= width:
            top, left = random.randint(0, height - rows), random.randint(0, width - columns)
            return top, left, rows, columns, flip
    return 0, 0, height, width, flip


def with_torchvision(views, example):
    """Bytes stay channels-last, for which PyTorch has its fastest resize."""
    import torch
    from torch.nn.functional import interpolate
    from torchvision.io import decode_image

    planes = {
        name: decode_image(torch.frombuffer(data, dtype=torch.uint8))[None]
        for name, data in example.items()
    }
    pixels, row = planes["image"], {}
    for name, view in views.items():
        crops, size = [], (view["size"],) * 2
        for _ in range(view["count"]):
            top, left, rows, columns, flip = drawn(*pixels.shape[2:], view["scale"])
            window = ..., slice(top, top + rows), slice(left, left + columns)
            part = pixels[window].contiguous(memory_format=torch.channels_last)
            crop = interpolate(part, size, mode="bilinear", antialias=True)
            crops.append((crop.flip(3) if flip else crop).permute(0, 2, 3, 1))
        row[name] = torch.cat(crops) if len(crops) > 1 else crops[0]
    if "mask" in planes:
        mask = interpolate(planes["mask"][window], size, mode="nearest-exact")
        row["mask"] = mask.flip(3) if flip else mask
    return row


def with_pillow(views, example):
    from PIL import Image

    def cut(image, resample):
        crop = image.resize((view["size"],) * 2, resample, (left, top, left + columns, top + rows))
        return np.asarray(crop.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if flip else crop)

    image, row = Image.open(io.BytesIO(example["image"])), {}
    for name, view in views.items():
        crops = []
        for _ in range(view["count"]):
            top, left, rows, columns, flip = drawn(image.height, image.width, view["scale"])
            crops.append(cut(image, Image.Resampling.BILINEAR))
        row[name] = np.stack(crops)
    if "mask" in example:
        row["mask"] = cut(Image.open(io.BytesIO(example["mask"])), Image.Resampling.NEAREST)
    return row


def pytorch(examples, views):
    """Like grain, it is given the files' bytes in memory, which spares it the reading."""
    from torch.utils.data import DataLoader, Dataset, RandomSampler

    writable = [{name: bytearray(data) for name, data in each.items()} for each in examples]

    class Crops(Dataset):
        def __getitem__(self, index):
            return with_torchvision(views, writable[index])

    def start():
        sampler = RandomSampler(writable, num_samples=1 << 24)
        loader = DataLoader(Crops(), BATCH, sampler=sampler, num_workers=os.cpu_count())
        return on_devices({name: each.numpy() for name, each in batch.items()} for batch in loader)

    return start


def grain_with_pillow(examples, views):
    import grain

    dataset = grain.MapDataset.source(examples).seed(0).shuffle().repeat()
    rows = dataset.map(functools.partial(with_pillow, views))
    batches = rows.to_iter_dataset(grain.ReadOptions(os.cpu_count(), BATCH)).batch(BATCH)
    return lambda: on_devices(batches)


def race(views, has_mask, goal):
    """TensorFlow's plain resize does less than the others, so it has a goal of its own."""
    import simplejpeg
    import torchvision  # noqa: F401  (Loaded after TensorFlow, it crashes.)

    files = shards()
    examples = list(records(files, has_mask))
    peers = {
        "tf.data, antialiased": tf_data(files, views, has_mask, True),
        "tf.data without antialiasing": tf_data(files, views, has_mask, False),
        "PyTorch, torchvision": pytorch(examples, views),
        "grain, Pillow on threads": grain_with_pillow(examples, views),
    }
    contenders = {
        "jaxdata": ours(files, views, has_mask),
        "jaxdata, from its cache in memory": ours(files, views, has_mask, cache=True),
    }
    goals = dict.fromkeys(["tf.data|PyTorch|grain", "tf.data without antialiasing"], goal)
    yield Race(BATCH, contenders, peers, goals)

    def decode():
        return sum(bool(simplejpeg.decode_jpeg(each["image"]).size) for each in examples)

    yield Figure("libjpeg-turbo alone, on whole images", rate_on_every_core(decode), "examples/s")


@case("crops/ten")
def ten_crops():
    yield from race(TEN, False, 3)


@case("crops/dino")
def dino():
    yield from race(DINO, False, 3)


@case("crops/mask")
def image_and_mask():
    yield from race(SEGMENTATION, True, 2)
