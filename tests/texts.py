"""Shards of made-up text, and a tokenizer for them."""

import json

import numpy as np
import pyarrow as pa

WORDS = ["the", "cat", "café", "sat", "on", "a", "mat", "<|end|>", "\n", "猫"]


def texts(seed, count=300):
    rng = np.random.default_rng(seed)
    return [" ".join(rng.choice(WORDS, rng.integers(30))) for _ in range(count)]


def write_texts(folder, shards, count=300):
    folder.mkdir(exist_ok=True)
    paths = [folder / f"{number}.jsonl.zst" for number in range(shards)]
    for number, path in enumerate(paths):
        lines = "".join(json.dumps({"text": text}) + "\n" for text in texts(number, count))
        if not path.exists():
            path.write_bytes(pa.compress(lines.encode(), "zstd", asbytes=True))
    return paths


def write_tokenizer(folder, first_id=0):
    """WordPiece over letters, which pads and truncates as many on the Hub do."""
    letters = sorted({*"".join(WORDS)})
    pieces = ["[UNK]", "the", *letters, *(f"##{letter}" for letter in letters)]
    model = {"type": "WordPiece", "unk_token": "[UNK]", "continuing_subword_prefix": "##"}
    vocabulary = {f"filler{n}": n for n in range(first_id)}
    vocabulary |= {piece: first_id + n for n, piece in enumerate(pieces)}
    padding = {"pad_to_multiple_of": None, "pad_id": 0, "pad_type_id": 0, "pad_token": "[UNK]"}
    settings = {
        "version": "1.0",
        "truncation": {
            "direction": "Right",
            "max_length": 9,
            "strategy": "LongestFirst",
            "stride": 0,
        },
        "padding": {"strategy": "BatchLongest", "direction": "Right", **padding},
        "added_tokens": [],
        "normalizer": None,
        "pre_tokenizer": {"type": "Whitespace"},
        "post_processor": None,
        "decoder": None,
        "model": model | {"max_input_chars_per_word": 100, "vocab": vocabulary},
    }
    (path := folder / "tokenizer.json").write_text(json.dumps(settings))
    return path
