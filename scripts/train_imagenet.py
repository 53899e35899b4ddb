"""Trains a small network on JPEGs in TFRecord shards that are laid out as ImageNet's are.

The records hold "image/encoded", and "image/class/label" counted from 1.
"""

import argparse
import io
import tempfile

import numpy as np
import small_convnet

import jaxdata as jd
from jaxdata import augment
from jaxdata import features as F

IMAGE, LABEL = "image/encoded", "image/class/label"
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def write_demo(folder):
    """Shards of two classes: pieces of each of scikit-learn's two photographs."""
    from PIL import Image
    from sklearn.datasets import load_sample_images

    photos, rng = load_sample_images().images, np.random.default_rng(0)

    def example(number):
        top, left, height, width = rng.integers([0, 0, 150, 150], [200, 400, 220, 240])
        stream = io.BytesIO()
        Image.fromarray(photos[number % 2][top:, left:][:height, :width]).save(stream, "JPEG")
        return {IMAGE: stream.getvalue(), LABEL: number % 2 + 1}

    for split, count in [("train", 512), ("validation", 100)]:
        examples = jd.from_source([example(number) for number in range(count)])
        jd.write_tfrecord(examples, f"{folder}/{split}", shards=4)


def for_training(batch, key, classes):
    images = augment.normalize(augment.random_flip(batch[IMAGE], key), MEAN, STD)
    labels = augment.one_hot(batch[LABEL] - 1, classes, smoothing=0.1)
    images, labels = augment.mixup(images, labels, key)
    return {"image": images, "label": labels}


def for_testing(batch, key):
    return {"image": augment.normalize(batch[IMAGE], MEAN, STD), "label": batch[LABEL] - 1}


def run(folder, args):
    features = {IMAGE: F.Bytes(), LABEL: F.Fixed((), "int32")}

    def images(split, **settings):
        records = jd.tfrecord(f"{folder}/{split}-*", features=features)
        return jd.decode_images(
            records, args.size, column=IMAGE, mode="RGB", cache=args.cache, **settings
        )

    train = jd.Loader(
        images("train", crop="random"),
        args.batch_size,
        shuffle=True,
        transform=lambda batch, key: for_training(batch, key, args.classes),
    )
    test = jd.Loader(
        images("validation", fraction=0.875),
        args.batch_size,
        remainder="pad",
        transform=for_testing,
    )
    widths = [args.width * factor for factor in (1, 1, 2, 2, 4, 4, 8)]
    params = small_convnet.init(0, widths, args.classes)
    small_convnet.fit(params, train, test, args.epochs)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("folder", nargs="?", help="the path or URL of train-* and validation-*")
    source.add_argument("--demo", action="store_true", help="make small shards, with no download")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--size", type=int, default=224, help="the side of the crops")
    parser.add_argument("--classes", type=int, default=1000)
    parser.add_argument("--width", type=int, default=16, help="channels in the first layer")
    parser.add_argument("--cache", default=False, help="a folder to keep decoded pixels in")
    args = parser.parse_args()

    if args.demo:
        with tempfile.TemporaryDirectory() as folder:
            write_demo(folder)
            run(folder, args)
    else:
        run(args.folder, args)


if __name__ == "__main__":
    main()
