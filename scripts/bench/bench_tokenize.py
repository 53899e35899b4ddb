"""Text to GPT-2 tokens on a disk, and the start of a job on 10^9 packed documents in a bucket.

The tokenizer comes from the Hugging Face Hub, or from the file in `JAXDATA_BENCH_TOKENIZER`.
"""

import json
import os
import resource
import statistics
import tempfile
import time
from pathlib import Path

import bench_text
import numpy as np
from harness import Figure, case, data_folder, printed_by
from s3_server import S3Server

import jaxdata as jd

SHARDS, EOD = 8, 50_256
DOCUMENTS, COPIES = 1_000_000, 500
BATCH, HOSTS = 1024, 256


def fresh(function, *arguments):
    program = (
        "import json, sys, bench_tokenize\n"
        f"print(json.dumps(bench_tokenize.{function.__name__}(*json.loads(sys.argv[1]))))"
    )
    with tempfile.TemporaryDirectory() as home:
        folders = dict.fromkeys(["HF_HOME", "JAXDATA_CACHE", "TMPDIR"], home)
        return printed_by(program, json.dumps(arguments), HF_HUB_OFFLINE="1", **folders)


def shards(tokenizer):
    """Links to 125 MB of documents of about 2 kB, which take a token for 4 bytes, as English does.

    Most words are the tokenizer's own, as frequent as their ranks say, and one in ten is made up.
    """

    def write(folder):
        import pyarrow as pa

        rng, vocabulary = np.random.default_rng(0), compiled(tokenizer).get_vocab()
        known = [token[1:] for token in sorted(vocabulary, key=vocabulary.get) if token[0] == "Ġ"]
        known = np.array([word for word in known if word.isascii()] + ["café", ".\n"], object)
        shares = np.roll(1 / np.arange(10, len(known) + 10), -2)
        words = rng.choice(known, 20_000_000, p=shares / shares.sum())
        made_up = rng.choice(known, 100_000) + rng.choice(known, 100_000)
        words[::10] = rng.choice(made_up, len(words) // 10)
        texts = map(" ".join, np.split(words, np.sort(rng.integers(len(words), size=62_000))))
        rows = (
            json.dumps({"id": n, "text": text}, ensure_ascii=False) for n, text in enumerate(texts)
        )
        (folder / "0.jsonl.zst").write_bytes(
            pa.compress("\n".join(rows).encode(), "zstd", asbytes=True)
        )
        for number in range(1, SHARDS):
            (folder / f"{number}.jsonl.zst").hardlink_to(folder / "0.jsonl.zst")

    return sorted(map(str, data_folder("english-like", write).iterdir()))


def ours(files, tokenizer, processes):
    import pyarrow.json  # noqa: F401
    import tokenizers  # noqa: F401

    jd.jsonl(small_file())[0]  # It loads the kernels.
    start = time.perf_counter()
    documents = jd.tokenize(jd.jsonl(files), tokenizer, eod=EOD)
    cached = documents.cache(tempfile.mkdtemp(), processes=processes)
    return time.perf_counter() - start, cached[-1]["tokens"].tolist()


def small_file():
    (path := Path(tempfile.mkdtemp(), "x.jsonl")).write_text('{"text": "a"}\n')
    return path


def compiled(path):
    from tokenizers import Tokenizer

    return Tokenizer.from_file(path).compile()


def by_datasets(files, tokenizer, processes):
    import datasets
    import pyarrow as pa

    datasets.disable_progress_bars()
    start, encoder = time.perf_counter(), compiled(tokenizer)

    def encode(table):
        encoded = encoder.encode_batch(table["text"].to_pylist())
        ids = [part for each in encoded for part in (np.from_dlpack(each.ids_dlpack), [EOD])]
        ends = np.cumsum([0, *map(len, ids)], dtype=np.int32)[::2]
        return pa.table(
            {"tokens": pa.ListArray.from_arrays(ends, np.concatenate(ids).astype("u2"))}
        )

    texts = datasets.load_dataset("json", data_files=files, split="train", num_proc=os.cpu_count())
    settings = {
        "batched": True,
        "remove_columns": texts.column_names,
        "num_proc": processes or None,
    }
    tokens = texts.with_format("arrow").map(encode, **settings).with_format(None)
    return time.perf_counter() - start, tokens[-1]["tokens"]


def tokenizer_alone(files, tokenizer, _):
    """One shard's texts, which are in memory, as often as there are shards."""
    texts, encoder = jd.jsonl(files[0]).to_numpy()["text"].tolist(), compiled(tokenizer)
    start = time.perf_counter()
    for first in [*range(0, len(texts), 2000)] * len(files):
        last = encoder.encode_batch(texts[first : first + 2000])[-1]
    return time.perf_counter() - start, [*last.ids, EOD]


@case("tokenize/gpt2")
def gpt2():
    from huggingface_hub import hf_hub_download

    tokenizer = os.environ.get("JAXDATA_BENCH_TOKENIZER")
    tokenizer = tokenizer or hf_hub_download("openai-community/gpt2", "tokenizer.json")
    files = shards(tokenizer)
    megabytes = sum(len(row["text"].encode()) for row in jd.jsonl(files[0])) * SHARDS / 1e6
    contenders = {
        "jaxdata": (ours, 0),
        "datasets.map, one process": (by_datasets, 0),
        "datasets.map, a process a core": (by_datasets, os.cpu_count()),
        "the tokenizer alone": (tokenizer_alone, 0),
    }
    runs = [[fresh(f, files, tokenizer, n) for f, n in contenders.values()] for _ in range(3)]
    if len({tuple(tokens) for run in runs for _, tokens in run}) > 1:
        raise AssertionError("The contenders' tokens differ.")
    rates = [megabytes / statistics.median(s for s, _ in each) for each in zip(*runs, strict=True)]
    for name, rate in zip(contenders, rates, strict=True):
        yield Figure(name, rate, "MB of text a second")
    yield Figure("jaxdata / datasets.map", rates[0] / max(rates[1:3]), "x", least=1.6)
    yield Figure("jaxdata / the tokenizer alone", rates[0] / rates[3], "x", least=0.6)


def corpora():
    """A Megatron corpus and a cache, each of 500 times the same million documents."""

    def write(folder):
        bench_text.write_corpus(folder / "0", bench_text.document_lengths(DOCUMENTS))
        for number in range(1, COPIES):
            for suffix in (".bin", ".idx"):
                (folder / f"{number}{suffix}").hardlink_to(folder / f"0{suffix}")
        jd.concat([jd.tokens(folder / "0.bin")] * COPIES).cache(folder, key="cache")

    return data_folder("a-billion-documents", write)


def mixed(url, options):
    documents = {
        "megatron": jd.tokens(f"{url}/*.bin", storage_options=options),
        "cache": jd.load(f"{url}/cache", storage_options=options),
    }
    packed = {
        name: jd.pack(each, bench_text.LENGTH, shift=True, share_plan=True)
        for name, each in documents.items()
    }
    return jd.mix(packed, {"megatron": 1, "cache": 2})


def planning(url, options):
    mixed(url, options)
    return time.process_time()


def first_batch(url, options, step):
    """One host's rows, through the loader's own reader. Its imports and kernels count."""
    from jaxdata.loader.lookahead import Lookahead
    from jaxdata.loader.reader import Reader

    start, rows = time.perf_counter(), BATCH // HOSTS
    plan = jd.Loader(mixed(url, options), BATCH, shuffle=True, sharding="host")._feed.plan
    reader = Reader(plan, {BATCH: np.arange(rows) + rows * (HOSTS // 3)}, same_shapes=True)
    Lookahead(reader, step, step + 10**6).before_reading(step, 1)
    list(reader.read(step, 1))
    return time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


@case("tokenize/a-billion-documents")
def a_billion_documents():
    folder = corpora()
    is_planned = any(folder.rglob("*.plan-*"))
    with S3Server(folder, 0.03) as server:
        if not is_planned:
            yield Figure("planning, once", fresh(planning, server.url, server.options), "CPU s")
        yield Figure(
            "the plans", sum(p.stat().st_size for p in folder.rglob("*.plan-*")) / 1e6, "MB"
        )
        for step in (0, 100_000):
            server.traffic()
            seconds, peak = fresh(first_batch, server.url, server.options, step)
            yield Figure(f"a host of 256, its batch of step {step:,}", seconds, "s", most=10)
            yield Figure("its peak memory", peak / 1e9, "GB", most=1)
            yield Figure("fetched", server.traffic().nbytes / 1e6, "MB")
