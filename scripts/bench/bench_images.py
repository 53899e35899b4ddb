"""JPEGs from record shards, through a random resized crop, to uint8 batches on the device."""

import contextlib
import functools
import io
import itertools
import math
import os
import time
import tracemalloc
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from harness import Figure, Race, batches_per_second, case, data_folder, on_devices

import jaxdata as jd

SIZE = 224


def photographs():
    import skimage.data
    from PIL import Image
    from sklearn.datasets import load_sample_images

    names = ["astronaut", "coffee", "chelsea", "rocket", "immunohistochemistry"]
    arrays = [getattr(skimage.data, name)() for name in names]
    arrays += [*skimage.data.stereo_motorcycle()[:2], *load_sample_images().images]
    return [Image.fromarray(array) for array in arrays]


def jpeg(image, **options):
    stream = io.BytesIO()
    image.save(stream, "JPEG", **options)
    return stream.getvalue()


def imagenet_sized(rng, photos):
    """Most of ImageNet is 500 pixels long, at a high quality and with full-size chroma."""
    from PIL import ImageOps

    size = [(500, 375), (500, 333), (500, 375), (375, 500)][rng.integers(4)]
    photo = photos[rng.integers(len(photos))]
    fitted = ImageOps.fit(photo, size, bleed=rng.uniform(0, 0.1), centering=rng.random(2))
    return jpeg(fitted, quality=96, subsampling=0)


def twelve_megapixels(rng, photos):
    """A mosaic: enlarging one photograph would leave less detail to decode than a camera gives."""
    from PIL import Image, ImageOps

    mosaic = Image.new("RGB", (4000, 3000))
    for corner in itertools.product(range(0, 4000, 800), range(0, 3000, 600)):
        mosaic.paste(ImageOps.fit(photos[rng.integers(len(photos))], (800, 600)), corner)
    return jpeg(mosaic, quality=92)


def shards(make, count):
    def write(folder):
        rng, photos = np.random.default_rng(0), photographs()
        columns = {"image": [make(rng, photos) for _ in range(count)], "label": np.arange(count)}
        jd.write_tfrecord(jd.from_arrays(columns), folder / "train", 4)

    return sorted(map(str, data_folder(f"jpeg-{make.__name__}-{count}", write).glob("train-*")))


def records(files):
    features = {"image": jd.features.Bytes(), "label": jd.features.Fixed((), "int32")}
    return jd.tfrecord(files, features=features)


def ours(files, batch_size, **settings):
    dataset = jd.decode_images(records(files), SIZE, crop="random", **settings)
    if settings.get("cache"):
        for _ in dataset:
            pass
    return lambda: jd.Loader(dataset, batch_size, shuffle=True, epochs=None)


def tf_crops(files, batch_size, antialias, ratio=1):
    """The input pipeline of TensorFlow's own ResNet, with nothing but the crop."""
    import tensorflow as tf

    schema = {
        "image": tf.io.FixedLenFeature((), "string"),
        "label": tf.io.FixedLenFeature((), "int64"),
    }

    def prepare(record):
        example = tf.io.parse_single_example(record, schema)
        start, size, _ = tf.image.sample_distorted_bounding_box(
            tf.io.extract_jpeg_shape(example["image"]) // [ratio, ratio, 1],
            tf.zeros((0, 0, 4)),
            min_object_covered=0,
            aspect_ratio_range=(3 / 4, 4 / 3),
            area_range=(0.08, 1),
            max_attempts=10,
            use_image_if_no_bounding_boxes=True,
        )
        window = tf.concat([start[:2], size[:2]], 0)
        pixels = tf.io.decode_and_crop_jpeg(example["image"], window, channels=3, ratio=ratio)
        pixels = tf.image.resize(pixels, (SIZE, SIZE), antialias=antialias)
        return {"image": tf.cast(pixels, "uint8"), "label": tf.cast(example["label"], "int32")}

    return (
        tf.data.TFRecordDataset(files, buffer_size=8 << 20, num_parallel_reads=len(files))
        .repeat()
        .shuffle(4 * batch_size)
        .map(prepare, tf.data.AUTOTUNE, deterministic=False)
    )


def tf_data(files, batch_size, antialias, ratio=1):
    crops = tf_crops(files, batch_size, antialias, ratio)
    dataset = crops.batch(batch_size, drop_remainder=True).prefetch(2)
    return lambda: on_devices(dataset.as_numpy_iterator())


def pillow_crop(example, rng):
    from PIL import Image

    image = Image.open(io.BytesIO(example["image"]))
    box = None
    for _ in range(10):
        area = image.width * image.height * rng.uniform(0.08, 1)
        aspect = math.exp(rng.uniform(math.log(3 / 4), math.log(4 / 3)))
        width, height = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if width <= image.width and height <= image.height:
            left, top = rng.integers([image.width - width + 1, image.height - height + 1]).tolist()
            box = left, top, left + width, top + height
            break
    resized = image.resize((SIZE, SIZE), Image.Resampling.BILINEAR, box)
    return {"image": np.asarray(resized), "label": example["label"]}


def grain_with_pillow(files, batch_size, processes):
    """Given the files' bytes in memory, which spares it the reading."""
    import grain

    dataset = grain.MapDataset.source(list(records(files))).seed(0).shuffle().repeat()
    threads = 0 if processes else os.cpu_count()
    batches = (
        dataset.random_map(pillow_crop)
        .to_iter_dataset(grain.ReadOptions(threads, batch_size if threads else 0))
        .batch(batch_size)
    )
    if processes:
        batches = batches.mp_prefetch(grain.MultiprocessingOptions(processes))
    return lambda: on_devices(batches)


def entropy_limit(files, contender, batch_size):
    """Compares our rate with that of decoding to gray at 1/8, where little else is left to do."""
    import simplejpeg

    images = list(records(files).to_numpy()["image"])
    threads = os.cpu_count()
    decode = functools.partial(simplejpeg.decode_jpeg, colorspace="GRAY", min_height=1, min_width=1)
    with ThreadPoolExecutor(threads) as pool:
        start = time.perf_counter()
        list(pool.map(lambda first: list(map(decode, images[first::threads])), range(threads)))
        limit = len(images) / (time.perf_counter() - start)
    rate = batches_per_second(contender, 1) * batch_size
    yield Figure("mean file size", np.mean(list(map(len, images))) / 1000, "kB")
    yield Figure("libjpeg-turbo's entropy decoding, of whole images", limit, "examples/s")
    yield Figure("jaxdata / that", rate / limit, "x")


@case("images/imagenet")
def imagenet():
    from absl import flags

    flags.FLAGS.mark_as_parsed()  # grain's worker processes read flags
    files, batch_size = shards(imagenet_sized, 1024), 64
    antialiased = ours(files, batch_size)
    peers = {
        "tf.data, antialiased": tf_data(files, batch_size, True),
        "grain, Pillow on threads": grain_with_pillow(files, batch_size, 0),
        "grain, Pillow in processes": grain_with_pillow(files, batch_size, os.cpu_count()),
    }
    yield Race(batch_size, {"jaxdata": antialiased}, peers, {"tf.data": 1, "grain": 1.3})
    plain = {"jaxdata, antialias=False": ours(files, batch_size, antialias=False)}
    yield Race(batch_size, plain, {"tf.data": tf_data(files, batch_size, False)}, {"tf.data": 1})
    yield from entropy_limit(files, antialiased, batch_size)


@case("images/cached")
def cached():
    files, batch_size = shards(imagenet_sized, 1024), 64
    places = {"memory": True, "a folder": data_folder("jpeg-cache", lambda _: None)}
    for antialias in (True, False):
        caches = {
            f"jaxdata, in {name}, {antialias=}": ours(
                files, batch_size, cache=cache, antialias=antialias
            )
            for name, cache in places.items()
        }
        peers = {f"tf.data, {antialias=}": tf_data(files, batch_size, antialias)}
        yield Race(batch_size, caches, peers, {"tf.data": 5})


@case("images/12-megapixels")
def large_photos():
    """The last peer is told a scale that suits these very files, so it sets no goal."""
    files, batch_size = shards(twelve_megapixels, 32), 4
    for antialias in (True, False):
        contender = ours(files, batch_size, antialias=antialias)
        peers = {
            f"tf.data, {antialias=}": tf_data(files, batch_size, antialias),
            f"tf.data at 1/4 scale, {antialias=}": tf_data(files, batch_size, antialias, ratio=4),
        }
        yield Race(batch_size, {f"jaxdata, {antialias=}": contender}, peers, {"tf.data": 2})
    yield from entropy_limit(files, contender, batch_size)


@case("images/accuracy")
def accuracy():
    """Centre crops against Pillow's bilinear ones from the whole image, in levels out of 255."""
    from PIL import Image, ImageOps

    for make, count, mean, most in [
        (imagenet_sized, 1024, 0.3, 2),
        (twelve_megapixels, 32, 1, 16),
    ]:
        dataset = records(shards(make, count))[: count // 8]
        theirs = [
            ImageOps.fit(Image.open(io.BytesIO(data)), (SIZE, SIZE), Image.Resampling.BILINEAR)
            for data in dataset.to_numpy()["image"]
        ]
        pixels = jd.decode_images(dataset, SIZE).to_numpy()["image"]
        errors = np.abs(pixels.astype(np.int16) - np.stack(theirs))
        name = make.__name__.replace("_", " ")
        yield Figure(f"{name}, mean error", errors.mean(), "levels", most=mean)
        yield Figure(f"{name}, largest error", errors.max(), "levels", most=most)


def zipped_photos(folder):
    rng, photos = np.random.default_rng(0), photographs()
    with zipfile.ZipFile(folder / "photos.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for number in range(512):
            archive.writestr(f"{number % 8}/{number}.jpg", imagenet_sized(rng, photos))
        archive.extractall(folder / "photos")


@case("images/zip")
def from_a_zip():
    """A deflated archive, as Kaggle serves, against the same files unpacked."""
    folder = data_folder("zipped-photos", zipped_photos)

    def loader(name):
        dataset = jd.decode_images(jd.image_folder(folder / name), SIZE, crop="random")
        return lambda: jd.Loader(dataset, 64, shuffle=True, epochs=None)

    ours, peers = {"jaxdata, zip": loader("photos.zip")}, {"unpacked": loader("photos")}
    yield Race(64, ours, peers, {"unpacked": 0.7})


def zip_bombs(folder):
    """One says that it holds 2 GB of zeros, and the other that they are 1,000 bytes."""
    with (
        zipfile.ZipFile(folder / "honest.zip", "w", zipfile.ZIP_DEFLATED) as archive,
        archive.open("zeros", "w") as member,
    ):
        for _ in range(2000):
            member.write(bytes(1 << 20))
    raw = bytearray((folder / "honest.zip").read_bytes())
    size_at = raw.rindex(b"PK\x01\x02") + 24
    raw[size_at : size_at + 4] = (1000).to_bytes(4, "little")
    (folder / "lying.zip").write_bytes(raw)


@case("images/zip-bomb")
def refusing_a_bomb():
    folder = data_folder("zip-bombs", zip_bombs)
    jd.files("zeros", root=folder / "lying.zip")  # so that no import is timed
    for path in sorted(folder.iterdir()):
        tracemalloc.start()
        start = time.perf_counter()
        with contextlib.suppress(jd.DataError):
            jd.files("zeros", root=path)[0]
            raise AssertionError(f"{path.name} was read.")
        seconds, peak = time.perf_counter() - start, tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        yield Figure(f"{path.name}, refused in", seconds, "s", most=1)
        yield Figure(f"{path.name}, memory", peak / 2**20, "MiB", most=64)
