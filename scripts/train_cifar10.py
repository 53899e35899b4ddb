"""Trains a small network on CIFAR-10. Batches travel as uint8 and are augmented on the devices."""

import argparse

import numpy as np
import small_convnet

import jaxdata as jd
from jaxdata import augment


def digits():
    """scikit-learn's 1,797 handwritten digits in CIFAR's shape, which need no download."""
    from sklearn.datasets import load_digits

    data = load_digits()
    images = np.kron(data.images[..., None] * 15, np.ones((4, 4, 3))).astype(np.uint8)
    columns = {"image": images, "label": data.target.astype(np.int32)}
    train, test = jd.from_arrays(columns).split([0.8, 0.2])
    return jd.Splits({"train": train, "test": test})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    source = parser.add_mutually_exclusive_group()
    source.add_argument("folder", nargs="?", help="where CIFAR-10 lies (default: download it)")
    source.add_argument("--demo", action="store_true", help="use small digits, with no download")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--width", type=int, default=32, help="channels in the first layer")
    args = parser.parse_args()

    data = digits() if args.demo else jd.cifar10(args.folder)
    mean, std = augment.channel_stats(data.train)

    def for_training(batch, key):
        images = augment.random_crop(batch["image"], key, padding=4)
        images = augment.normalize(augment.random_flip(images, key), mean, std)
        labels = augment.one_hot(batch["label"], 10, smoothing=0.1)
        return {"image": augment.cutout(images, key, 8), "label": labels}

    def for_testing(batch, key):
        return batch | {"image": augment.normalize(batch["image"], mean, std)}

    train = jd.Loader(data.train, args.batch_size, shuffle=True, transform=for_training)
    test = jd.Loader(data.test, args.batch_size, remainder="pad", transform=for_testing)
    widths = [args.width * factor for factor in (1, 1, 2, 2, 4)]
    small_convnet.fit(small_convnet.init(0, widths, 10), train, test, args.epochs)


if __name__ == "__main__":
    main()
