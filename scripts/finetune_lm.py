"""Trains a tiny transformer on a mix of two packed text corpora, then replays one step.

Text goes from Parquet through a tokenizer into a cache, is packed into rows, and is mixed by
weight. Batches are split over a mesh of data by sequence. With no arguments, the script writes
its own text and makes its own vocabulary, so it needs no network.
"""

import argparse
import re
import tempfile
from collections import Counter
from functools import partial
from itertools import islice
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pyarrow as pa
import pyarrow.parquet as pq
from tokenizers import Tokenizer, models, pre_tokenizers

import jaxdata as jd

WIDTH, HEADS, LAYERS = 64, 4, 2


def write_corpora(folder):
    """Two Parquet files of made-up text: short stories, and sums."""
    rng = np.random.default_rng(0)
    parts = [["The cat", "A robot", "My neighbour"], ["found", "painted"], ["a boat.", "the moon."]]

    def story():
        return " ".join(rng.choice(words) for _ in range(rng.integers(1, 9)) for words in parts)

    def sums():
        return " ".join(
            f"{a} + {b} = {a + b}." for a, b in rng.integers(9, size=(rng.integers(1, 6), 2))
        )

    for write, count in [(story, 2000), (sums, 300)]:
        path = folder / f"{write.__name__}.parquet"
        pq.write_table(pa.table({"text": [write() for _ in range(count)]}), path)
        yield path


def make_tokenizer(corpora):
    """WordPiece over the commonest words, and over single characters for the rest."""
    texts = [row["text"] for corpus in corpora for row in corpus[:10_000]]
    words = Counter(word for text in texts for word in re.findall(r"\w+", text))
    characters = sorted(set().union(*texts))
    pieces = ["[UNK]", *characters, *(f"##{each}" for each in characters)]
    pieces += [word for word, _ in words.most_common(2000) if len(word) > 1]
    tokenizer = Tokenizer(models.WordPiece({piece: n for n, piece in enumerate(pieces)}))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    return tokenizer


def load_tokenizer(name):
    load = Tokenizer.from_file if Path(name).is_file() else Tokenizer.from_pretrained
    return load(name)


def tokenize(tokenizer, rows):
    """Shifting before packing means that no target comes from another document."""
    ids = [np.array(each.ids, np.int32) for each in tokenizer.encode_batch(list(rows["text"]))]
    return {
        "inputs": np.fromiter((each[:-1] for each in ids), object),
        "targets": np.fromiter((each[1:] for each in ids), object),
    }


def initial_weights(vocabulary, length):
    rng = np.random.default_rng(0)

    def matrix(*shape):
        return 0.05 * rng.standard_normal(shape, np.float32)

    shapes = {"qkv": (1, 3), "out": (1, 1), "up": (1, 4), "down": (4, 1)}
    layers = [
        {name: matrix(a * WIDTH, b * WIDTH) for name, (a, b) in shapes.items()}
        for _ in range(LAYERS)
    ]
    return {"tokens": matrix(vocabulary, WIDTH), "places": matrix(length, WIDTH), "layers": layers}


def loss_of(weights, batch):
    segments = batch["segment_ids"]
    same_document = segments[:, None, :, None] == segments[:, None, None, :]
    x = weights["tokens"][batch["inputs"]] + weights["places"][batch["positions"]]
    for layer in weights["layers"]:
        heads = (jax.nn.standardize(x) @ layer["qkv"]).reshape(*segments.shape, 3 * HEADS, -1)
        seen = jax.nn.dot_product_attention(
            *jnp.split(heads, 3, 2), mask=same_document, is_causal=True
        )
        x += seen.reshape(x.shape) @ layer["out"]
        x += jax.nn.gelu(jax.nn.standardize(x) @ layer["up"]) @ layer["down"]
    logits = jax.nn.standardize(x) @ weights["tokens"].T
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["targets"])
    return losses.mean(where=segments > 0)


def train(args, folder):
    corpora = [jd.parquet(files, ["text"]) for files in args.parquet or write_corpora(folder)]
    tokenizer = load_tokenizer(args.tokenizer) if args.tokenizer else make_tokenizer(corpora)
    if hasattr(tokenizer, "compile"):  # From tokenizers 1.0 on, only a compiled one encodes.
        tokenizer = tokenizer.compile()
    encoded = [
        corpus.map_batch(partial(tokenize, tokenizer)).cache(
            Path(args.cache or folder, str(number))
        )
        for number, corpus in enumerate(corpora)
    ]
    packed = [jd.pack(documents, args.length, overlong="split") for documents in encoded]
    mixed = jd.mix(packed, args.weights or [len(rows) ** 0.5 for rows in packed])

    devices = np.reshape(jax.devices(), (-1, 2 - jax.device_count() % 2))
    mesh = jax.sharding.Mesh(devices, ("data", "sequence"))
    sharding = jax.sharding.NamedSharding(mesh, jax.P("data", "sequence"))
    loader = jd.Loader(mixed, args.batch_size, shuffle=True, sharding=sharding)
    print(f"mesh {dict(mesh.shape)}; rows are {', '.join(f'{p.fill:.1%}' for p in packed)} full")

    optimizer = optax.adamw(3e-3)
    replicated = jax.sharding.NamedSharding(mesh, jax.P())

    @partial(jax.jit, out_shardings=replicated)
    def train_step(state, batch):
        weights, moments = state
        loss, gradients = jax.value_and_grad(loss_of)(weights, batch)
        updates, moments = optimizer.update(gradients, moments, weights)
        return (optax.apply_updates(weights, updates), moments), loss

    weights = initial_weights(tokenizer.get_vocab_size(), args.length)
    state = jax.device_put((weights, optimizer.init(weights)), replicated)
    losses, replayed = [], args.steps // 2
    for step, batch in enumerate(islice(loader, args.steps)):
        if step == replayed:
            checkpoint = state
        state, loss = train_step(state, batch)
        losses.append(float(loss))
        if step % 10 == 0 or step == args.steps - 1:
            print(f"step {step}: loss {losses[-1]:.4f}")
    print(f"epochs of each corpus: {mixed.epochs_before(args.steps * args.batch_size).round(2)}")

    # The step's number is all that it takes to get its batch back.
    _, loss = train_step(checkpoint, loader.batch_at(replayed))
    print(f"step {replayed} had loss {losses[replayed]:.6f}, and has {loss:.6f} when replayed")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parquet", nargs="+", help='files with a "text" column: a glob a corpus')
    parser.add_argument("--weights", nargs="+", type=float, help="default: the roots of the sizes")
    parser.add_argument("--tokenizer", help='a tokenizer.json, or a name on the Hub such as "gpt2"')
    parser.add_argument("--cache", help="a folder that keeps the tokens from run to run")
    parser.add_argument("--length", type=int, default=64)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument(
        "--cpu-devices", type=int, default=4, help="simulated, without a GPU or TPU"
    )
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be at least 1")
    jax.config.update("jax_num_cpu_devices", args.cpu_devices)
    with tempfile.TemporaryDirectory() as folder:
        train(args, Path(folder))


if __name__ == "__main__":
    main()
