"""Trains a tiny transformer on a mix of packed text corpora, and goes on from its last checkpoint.

Text goes from .jsonl.zst files through a tokenizer into a cache, is packed into rows, and is mixed
by name. Batches are split over a mesh of data by sequence. Corpora and the cache may lie in
buckets. With no arguments, the script writes its own text and vocabulary, and needs no network.
"""

import argparse
import json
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
import orbax.checkpoint as ocp
import pyarrow as pa
from tokenizers import Tokenizer, models, pre_tokenizers

import jaxdata as jd

WIDTH, HEADS, LAYERS = 64, 4, 2


def write_corpora(folder):
    """The files of two corpora of made-up text, by name."""
    rng = np.random.default_rng(0)
    parts = [["The cat", "A robot", "My neighbour"], ["found", "painted"], ["a boat.", "the moon."]]

    def story():
        return " ".join(rng.choice(words) for _ in range(rng.integers(1, 9)) for words in parts)

    def sums():
        return " ".join(
            f"{a} + {b} = {a + b}." for a, b in rng.integers(9, size=(rng.integers(1, 6), 2))
        )

    paths = {}
    for write, count in [(story, 2000), (sums, 300)]:
        lines = "".join(json.dumps({"text": write()}) + "\n" for _ in range(count))
        paths[write.__name__] = path = folder / f"{write.__name__}.jsonl.zst"
        if not path.exists():
            path.write_bytes(pa.compress(lines.encode(), "zstd", asbytes=True))
    return paths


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
    options = {"storage_options": args.storage_options}
    files = {name: pattern for name, pattern, _ in args.corpus} or write_corpora(folder)
    corpora = {name: jd.jsonl(pattern, ["text"], **options) for name, pattern in files.items()}
    tokenizer = (
        load_tokenizer(args.tokenizer) if args.tokenizer else make_tokenizer(corpora.values())
    )
    workers, packed = jd.Ray(args.ray) if args.ray else None, {}
    for name, texts in corpora.items():
        path = f"{args.cache or folder}/{name}"
        documents = jd.tokenize(texts, tokenizer).cache(path, workers=workers, **options)
        packed[name] = jd.pack(
            documents, args.length, overlong="split", shift=True, workers=workers
        )
    weights = {name: float(weight) for name, _, weight in args.corpus}
    mixed = jd.mix(packed, weights or {name: len(rows) ** 0.5 for name, rows in packed.items()})

    devices = np.reshape(jax.devices(), (-1, 2 - jax.device_count() % 2))
    mesh = jax.sharding.Mesh(devices, ("data", "sequence"))
    sharding = jax.sharding.NamedSharding(mesh, jax.P("data", "sequence"))
    loader = jd.Loader(mixed, args.batch_size, shuffle=True, sharding=sharding)
    fills = ", ".join(f"{rows.fill:.1%}" for rows in packed.values())
    print(f"mesh {dict(mesh.shape)}; rows are {fills} full")

    optimizer = optax.adamw(3e-3)
    replicated = jax.sharding.NamedSharding(mesh, jax.P())

    @partial(jax.jit, out_shardings=replicated)
    def train_step(state, batch):
        weights, moments = state
        loss, gradients = jax.value_and_grad(loss_of)(weights, batch)
        updates, moments = optimizer.update(gradients, moments, weights)
        return (optax.apply_updates(weights, updates), moments), loss

    # From tokenizers 1.0 on, only a compiled one knows its size.
    vocabulary = getattr(tokenizer, "compile", lambda: tokenizer)().get_vocab_size()
    weights = initial_weights(vocabulary, args.length)
    state = jax.device_put((weights, optimizer.init(weights)), replicated)
    with ocp.CheckpointManager((folder / "checkpoints").resolve()) as manager:
        if manager.latest_step() is not None:
            like = {"model": ocp.args.StandardRestore(state), "data": ocp.args.JsonRestore()}
            saved = manager.restore(manager.latest_step(), args=ocp.args.Composite(**like))
            state = saved.model
            loader.set_state(saved.data)
        for batch in islice(loader, max(args.steps - loader.step, 0)):
            state, loss = train_step(state, batch)
            print(f"step {loader.step}: loss {loss:.6f}")
            if loader.step % args.save_every == 0:
                data = ocp.args.JsonSave(loader.get_state())
                both = ocp.args.Composite(model=ocp.args.StandardSave(state), data=data)
                manager.save(loader.step, args=both)
    print(f"epochs of each corpus: {mixed.epochs_before(loader.step * args.batch_size).round(2)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--corpus",
        nargs=3,
        action="append",
        default=[],
        metavar=("NAME", "FILES", "WEIGHT"),
        help='JSON Lines with a "text" column; may be given several times',
    )
    parser.add_argument("--tokenizer", help='a tokenizer.json, or a name on the Hub such as "gpt2"')
    parser.add_argument("--folder", type=Path, help="keeps the checkpoints from run to run")
    parser.add_argument("--cache", help="a folder or bucket for the tokens (default: --folder)")
    parser.add_argument("--storage-options", type=json.loads, help="fsspec's, as JSON")
    parser.add_argument("--ray", type=int, default=0, help="how many Ray workers tokenize")
    parser.add_argument("--save-every", type=int, default=20, help="steps between checkpoints")
    parser.add_argument("--length", type=int, default=64)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument(
        "--cpu-devices", type=int, default=4, help="simulated, without a GPU or TPU"
    )
    args = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", args.cpu_devices)
    with tempfile.TemporaryDirectory() as folder:
        (args.folder or Path(folder)).mkdir(parents=True, exist_ok=True)
        train(args, args.folder or Path(folder))


if __name__ == "__main__":
    main()
