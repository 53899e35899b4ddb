import io
import json

import numpy as np
import pytest
import sentencepiece
import tiktoken
import tokenizers
from contract import assert_same, check_dataset
from crews import InProcess
from texts import texts, write_texts, write_tokenizer

import jaxdata as jd
from jaxdata.cli import main

TEXTS = texts(0, 40)
DATA = jd.from_arrays({"text": TEXTS, "id": np.arange(40)})


def own_ids(path):
    """What the library gives for one text at a time, with nothing cut off."""
    plain = json.dumps(json.loads(path.read_text()) | {"truncation": None})
    tokenizer = tokenizers.Tokenizer.from_str(plain)
    tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    return lambda text: tokenizer.encode(text).ids


def by_tokenizers(folder):
    return tokenizers.Tokenizer.from_file(str(path := write_tokenizer(folder))), own_ids(path)


def compiled(folder):
    tokenizer, encode = by_tokenizers(folder)
    return getattr(tokenizer, "compile", lambda: tokenizer)(), encode


def by_transformers(folder, **settings):
    kind = pytest.importorskip("transformers").PreTrainedTokenizerFast
    tokenizer = kind(tokenizer_file=str(write_tokenizer(folder)), eos_token="<|end|>", **settings)
    return tokenizer, lambda text: tokenizer(text)["input_ids"]


def by_tiktoken(folder, word=b"cat"):
    ranks = {bytes([byte]): byte for byte in range(256)} | {b"at": 256, word: 257}
    encoding = tiktoken.Encoding(
        "test", pat_str=r"\s+|\S+", mergeable_ranks=ranks, special_tokens={"<|end|>": 258}
    )
    return encoding, encoding.encode_ordinary


def by_sentencepiece(folder):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXTS),
        model_writer=(model := io.BytesIO()),
        vocab_size=25,
        minloglevel=2,
    )
    processor = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue(), add_bos=True)
    return processor, processor.encode


KINDS = {
    "file": lambda folder: (path := write_tokenizer(folder), own_ids(path)),
    "folder": lambda folder: (str(folder), own_ids(write_tokenizer(folder))),
    "tokenizers": by_tokenizers,
    "compiled": compiled,
    "transformers": by_transformers,
    "transformers, splitting": lambda folder: by_transformers(folder, split_special_tokens=True),
    "tiktoken": by_tiktoken,
    "sentencepiece": by_sentencepiece,
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("eod", [None, 7])
def test_tokens_are_the_tokenizers_own(tmp_path, kind, eod):
    tokenizer, encode = KINDS[kind](tmp_path)
    dataset = jd.tokenize(DATA, tokenizer, eod=eod)
    expected = [encode(text) + [eod] * (eod is not None) for text in TEXTS]
    assert max(map(len, expected)) > 9
    caches = [dataset.cache(tmp_path / "cache", workers=InProcess(2)), jd.load(tmp_path / "cache")]
    for each in (dataset, *caches):
        rows = check_dataset(each)
        assert [row.tolist() for row in rows["tokens"]] == expected
        assert {row.dtype for row in rows["tokens"]} == {np.dtype(np.int32)}
    jd.tokenize(DATA, tokenizer, eod=eod).cache(tmp_path / "cache")
    assert len(list(tmp_path.glob("cache/*/index-*"))) == 1


@pytest.mark.parametrize(
    ("first_id", "eod", "width"), [(0, 65_535, 2), (0, 65_536, 4), (65_536, 0, 4)]
)
def test_tokens_take_two_bytes_where_they_can(tmp_path, first_id, eod, width):
    many = jd.from_arrays(["the cat " * 500] * 8)
    dataset = jd.tokenize(many, write_tokenizer(tmp_path, first_id), eod=eod)[::2]
    assert_same(dataset.cache(tmp_path / "cache").to_numpy(), dataset.to_numpy())
    stored = sum(path.stat().st_size for path in tmp_path.glob("cache/*/part-*"))
    assert round(stored / sum(map(len, dataset.to_numpy()["tokens"]))) == width


def test_another_tokenizer_makes_another_cache(tmp_path):
    rare = jd.from_arrays([""] * 150 + ["cat"] + [""] * 150)
    found = [jd.tokenize(rare, write_tokenizer(tmp_path, n)).cache(tmp_path)[150] for n in (0, 1)]
    assert (found[1]["tokens"] - found[0]["tokens"]).tolist() == [1, 1, 1]


def test_under_a_key_another_tiktoken_encoding_is_refused(tmp_path):
    rare = jd.from_arrays([""] * 150 + ["cat"] + [""] * 150)
    jd.tokenize(rare, by_tiktoken(tmp_path)[0]).cache(tmp_path, key="v1")
    with pytest.raises(ValueError, match="other settings"):
        jd.tokenize(rare, by_tiktoken(tmp_path, b"cab")[0]).cache(tmp_path, key="v1")


def test_special_tokens_are_spelled_out_if_the_tokenizer_is_set_to(tmp_path):
    tokenizer, _ = by_tokenizers(tmp_path)
    if not hasattr(tokenizer, "encode_special_tokens"):
        pytest.skip("tokenizers 1.0 has no such setting")
    tokenizer.add_special_tokens(["<|end|>"])
    rare = jd.from_arrays([""] * 150 + ["<|end|>"] + [""] * 150)
    for tokenizer.encode_special_tokens in (False, True):
        tokens = jd.tokenize(rare, tokenizer).cache(tmp_path / "cache")[150]["tokens"]
        assert tokens.tolist() == tokenizer.encode("<|end|>").ids


@pytest.mark.parametrize("kind", ["file", "tiktoken", "sentencepiece"])
def test_a_column_may_hold_utf_8_and_what_is_no_text_is_named(tmp_path, kind):
    tokenizer, encode = KINDS[kind](tmp_path)
    rows = [{"text": text} for text in ("café".encode(), b"caf\xe9", "a\ud800")]
    dataset = jd.tokenize(jd.from_source(rows), tokenizer)
    assert dataset[0]["tokens"].tolist() == encode("café")
    with pytest.raises(jd.DataError, match=r"record 1, column .text.: It is no UTF-8"):
        dataset[1]
    with pytest.raises(jd.DataError, match=r"record 2, column .text.: .* surrogate"):
        dataset.get_batch([0, 2])
    with pytest.raises(jd.DataError, match="is no text"):
        jd.tokenize(jd.from_source([b"a record"]), tokenizer)[0]


def test_refusals(tmp_path):
    tokenizer = write_tokenizer(tmp_path)
    (path := tmp_path / "x.jsonl").write_text('{"text": "a"}\n{"text": null}\n')
    with pytest.raises(jd.DataError, match=r"x.jsonl, record 1, column .text.: .*fill="):
        jd.tokenize(jd.jsonl(path), tokenizer).to_numpy()
    assert len(jd.tokenize(jd.jsonl(path, fill={"text": ""}), tokenizer)[1]["tokens"]) == 0
    with pytest.raises(KeyError, match="content"):
        jd.tokenize(DATA, tokenizer, column="content")
    for missing in (tmp_path / "missing", f"{tmp_path}/missing", "missing.json"):
        with pytest.raises(FileNotFoundError, match="no tokenizer file"):
            jd.tokenize(DATA, missing)
    with pytest.raises(ValueError, match=r"x\.jsonl is no tokenizer\.json"):
        jd.tokenize(DATA, path)
    with pytest.raises(TypeError, match="use map_batch"):
        jd.tokenize(DATA, str.split)


def test_the_command(tmp_path, capsys):
    tokenizer = write_tokenizer(tmp_path)

    def run(pattern):
        options = [f"--tokenizer={tokenizer}", f"--out={tmp_path}/tokens", "--eod=0", "--json"]
        assert main(["tokenize", f"{tmp_path}/texts/{pattern}", *options]) == 0
        facts = json.loads(capsys.readouterr().out)
        rows = jd.load(facts["path"]).to_numpy()
        assert_same(
            rows, jd.tokenize(jd.jsonl(f"{tmp_path}/texts/{pattern}"), tokenizer, eod=0).to_numpy()
        )
        assert facts["tokens"] == sum(map(len, rows["tokens"]))

    write_texts(tmp_path / "texts", 3)
    run("[01].jsonl.zst")
    run("2.jsonl.zst")


def test_the_command_parses_examples(tmp_path):
    tokenizer = write_tokenizer(tmp_path)
    jd.write_tfrecord(DATA, path := str(tmp_path / "texts.tfrecord"))
    assert main(["tokenize", path, f"--tokenizer={tokenizer}", f"--out={tmp_path}/tokens"]) == 0
    assert_same(jd.load(tmp_path / "tokens").to_numpy(), jd.tokenize(DATA, tokenizer).to_numpy())
