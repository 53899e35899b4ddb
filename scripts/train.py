"""Trains a small classifier from arrays and from record shards, and prints speed and accuracy."""

import argparse
import functools
import tempfile
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxdata as jd
from jaxdata import features as F

READERS = ("mnist", "fashion_mnist", "kmnist", "cifar10", "cifar100")


def digits():
    """The 8 x 8 digits that come with scikit-learn."""
    from sklearn.datasets import load_digits

    bundle = load_digits()
    images = np.rint(bundle.images[..., None] * 255 / 16).astype(np.uint8)
    columns = {"image": images, "label": bundle.target.astype(np.int32)}
    train, test = jd.from_arrays(columns, classes=list("0123456789")).split([0.8, 0.2])
    return jd.Splits({"train": train, "test": test})


def flatten_pixels(batch, key):
    pixels = batch["image"].reshape(len(batch["image"]), -1)
    return batch | {"image": pixels / 127.5 - 1}


def init(inputs, classes, hidden=256):
    draw = jax.nn.initializers.lecun_normal()
    shapes = [(inputs, hidden), (hidden, classes)]
    return [(draw(jax.random.key(n), s), jnp.zeros(s[1])) for n, s in enumerate(shapes)]


def logits(params, images):
    (first, first_bias), (second, second_bias) = params
    return jax.nn.relu(images @ first + first_bias) @ second + second_bias


@functools.partial(jax.jit, static_argnums=0, donate_argnums=(1, 2))
def step(optimizer, params, state, batch):
    def loss(params):
        scores = logits(params, batch["image"])
        return optax.softmax_cross_entropy_with_integer_labels(scores, batch["label"]).mean()

    updates, state = optimizer.update(jax.grad(loss)(params), state)
    return optax.apply_updates(params, updates), state


@jax.jit
def count_hits(params, batch):
    right = logits(params, batch["image"]).argmax(-1) == batch["label"]
    return jnp.stack([(right & batch["row_mask"]).sum(), batch["row_mask"].sum()])


def train_and_test(train, test, classes):
    params = init(train.spec["image"].shape[1], classes)
    optimizer = optax.adam(optax.cosine_decay_schedule(3e-3, len(train)))
    state = optimizer.init(params)
    start = time.perf_counter()
    for batch in train:
        params, state = step(optimizer, params, state, batch)
        # JAX 0.10 can deadlock on simulated devices when many steps are in flight.
        if train.step % 8 == 0:
            jax.block_until_ready(params)
    jax.block_until_ready(params)
    rate = train.stats.examples / (time.perf_counter() - start)
    right, seen = sum(np.asarray(count_hits(params, batch)) for batch in test)
    print(f"  {train.step} steps at {rate:,.0f} examples/s, compiling included")
    print(f"  waited for data {train.stats.wait_share:.1%} of the time")
    print(f"  test accuracy {right / seen:.2%} ({right} of {seen})")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dataset", choices=("digits", *READERS), default="digits")
    parser.add_argument("--folder", help="where the dataset's files are (default: download them)")
    parser.add_argument("--epochs", type=int, help="default: 40 for digits, otherwise 5")
    parser.add_argument("--batch-size", type=int, default=256)
    args = parser.parse_args()
    if args.dataset == "digits" and args.folder:
        parser.error("--folder needs --dataset, to say what the folder holds")

    jax.config.update("jax_num_cpu_devices", 8)  # It has no effect on an accelerator.
    data = digits() if args.dataset == "digits" else getattr(jd, args.dataset)(args.folder)
    print(f"{args.dataset} on {jax.device_count()} x {jax.devices()[0].device_kind}")
    epochs = args.epochs or (40 if args.dataset == "digits" else 5)
    settings = {"batch_size": args.batch_size, "transform": flatten_pixels}
    examples = data.train.select("image", "label")
    test = jd.Loader(data.test, remainder="pad", **settings)
    classes = int(examples.select("label").to_numpy()["label"].max()) + 1

    print("From arrays:")
    train_and_test(jd.Loader(examples, shuffle=True, epochs=epochs, **settings), test, classes)

    print("From record shards:")
    with tempfile.TemporaryDirectory() as folder:
        jd.write_tfrecord(examples, Path(folder, "train"), shards=8)
        features = {
            "image": F.Raw(examples.spec["image"].shape, "uint8"),
            "label": F.Fixed((), "int32"),
        }
        records = jd.RecordInput(f"{folder}/train@8", features=features, epochs=epochs, **settings)
        train_and_test(records, test, classes)


if __name__ == "__main__":
    main()
