"""The code of docs/from-maxtext.md, beside a grain pipeline that takes MaxText's steps."""

import io
from functools import partial

import grain
import jax
import numpy as np
import orbax.checkpoint as ocp
import pyarrow.parquet as pq
import pytest
import sentencepiece
from pages import definitions

import jaxdata as jd

page = definitions("from-maxtext.md")
LENGTH, BATCH = 512, 16
FILES = {
    "arrayrecord": "array_record/c4/*",
    "tfrecord": "tfds/c4/en/3.1.0/*-validation.*",
    "tfds": "tfds/c4/en/3.1.0/*-train.*",
    "parquet": "parquet/c4/c4-train-*",
}


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def tokenizer(real_files):
    texts = pq.read_table(next(real_files.glob(FILES["parquet"])))["text"].to_pylist()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts[:40]),
        model_writer=(model := io.BytesIO()),
        model_type="bpe",
        vocab_size=1000,
        pad_id=0,
        eos_id=1,
        bos_id=2,
        unk_id=3,
        minloglevel=2,
    )
    return sentencepiece.SentencePieceProcessor(
        model_proto=model.getvalue(), add_bos=True, add_eos=True
    )


def both_texts(real_files, file_type):
    """The page's dataset, and grain's of the same files."""
    files = sorted(map(str, real_files.glob(FILES[file_type])))
    named = real_files / "tfds" / "c4" if file_type == "tfds" else files
    ours = page.read_texts(named, file_type)
    if file_type == "parquet":
        return ours, grain.experimental.ParquetIterDataset(files[0]).map(lambda row: row["text"])
    example = pytest.importorskip("tensorflow").train.Example
    if file_type == "arrayrecord":
        source = grain.sources.ArrayRecordDataSource(files)
    else:
        source = [r for file in files for r in grain.experimental.TFRecordIterDataset(file)]
    records = grain.MapDataset.source(source).to_iter_dataset(grain.ReadOptions(0, 0))
    texts = records.map(lambda r: example.FromString(r).features.feature["text"].bytes_list.value)
    return ours, texts.map(lambda values: values[0].decode())


def documents(texts, tokenizer, overlong):
    """Each text's ids as inputs and as targets: cut off, in pieces, or whole."""
    step = 10**9 if overlong == "whole" else LENGTH
    pieces = []
    for ids in texts.map(lambda text: np.array(tokenizer.encode(text), np.int32)):
        pieces += np.split(ids, range(step, len(ids), step))[
            : 1 if overlong == "truncate" else None
        ]
    pairs = grain.MapDataset.source(pieces).map(lambda ids: {"inputs": ids, "targets": ids})
    return pairs.to_iter_dataset(grain.ReadOptions(0, 0))


def alone_in_a_row(pair):
    ids = pair["inputs"]
    columns = {"": ids, "_segment_ids": np.sign(ids), "_positions": np.arange(len(ids))}
    return {
        name + ending: np.pad(values, (0, LENGTH - len(ids))).astype(np.int32)
        for name in pair
        for ending, values in columns.items()
    }


def shifted(batch, pad_id=0):
    renamed = {
        name.replace("segment_ids", "segmentation").replace("positions", "position"): values.copy()
        for name, values in batch.items()
    }
    renamed["targets"][:, :-1], renamed["targets"][:, -1] = batch["targets"][:, 1:], pad_id
    renamed["targets_segmentation"][renamed["targets"] == pad_id] = 0
    return renamed


def packed(pairs, kind=grain.experimental.FirstFitPackIterDataset):
    lengths = {"inputs": LENGTH, "targets": LENGTH}
    return kind(pairs, length_struct=lengths, num_packing_bins=BATCH)


def joined(batches):
    return jax.tree.map(lambda *parts: np.concatenate(parts), *jax.device_get(list(batches)))


def segments(rows):
    """The tokens and positions of every segment, whichever row it lies in."""
    columns = rows["inputs"], rows["inputs_position"], rows["inputs_segmentation"]
    return sorted(
        (tokens[ids == n].tolist(), positions[ids == n].tolist())
        for tokens, positions, ids in zip(*columns, strict=True)
        for n in range(1, ids.max() + 1)
    )


def mesh():
    return jax.make_mesh((2, 4), ("data", "fsdp"))


@pytest.mark.parametrize("file_type", FILES)
def test_without_packing_all_six_columns_are_equal(real_files, tokenizer, file_type):
    ours, theirs = both_texts(real_files, file_type)
    rows = page.make_rows(ours, tokenizer, LENGTH, max_segments=1)
    ours = joined(page.Batches(rows, BATCH, mesh(), remainder="pad"))
    padded = partial(grain.experimental.batch_and_pad, batch_size=BATCH)
    theirs = documents(theirs, tokenizer, "truncate").map(alone_in_a_row)
    theirs = joined(theirs.batch(BATCH, batch_fn=padded).map(shifted))

    assert len(rows) % BATCH and ours.keys() == theirs.keys()
    for name in theirs:  # The rows that fill the last batch differ, but are out of the loss.
        end = None if name == "targets_segmentation" else len(rows)
        np.testing.assert_array_equal(ours[name][:end], theirs[name][:end], name, strict=True)


@pytest.mark.parametrize("overlong", ["truncate", "split"])
@pytest.mark.parametrize("kind", ["FirstFit", "BestFit"])
def test_packing_gives_the_same_segments_in_no_more_rows(real_files, tokenizer, overlong, kind):
    ours, theirs = both_texts(real_files, "parquet")
    ours = page.make_rows(ours, tokenizer, LENGTH, overlong).to_numpy()
    kind = getattr(grain.experimental, f"{kind}PackIterDataset")
    theirs = joined(packed(documents(theirs, tokenizer, overlong), kind).batch(BATCH).map(shifted))
    assert segments(ours) == segments(theirs)
    assert ours["inputs_segmentation"].max() > 2 and len(ours["inputs"]) <= len(theirs["inputs"])


@pytest.mark.parametrize("pad_id", [0, 3])
def test_a_packed_row_gets_the_same_targets_and_loss_mask(real_files, tokenizer, pad_id):
    _, texts = both_texts(real_files, "parquet")
    rows = joined(packed(documents(texts, tokenizer, "truncate")).batch(BATCH))
    ours = {name: rows[f"inputs_{name}"] for name in ("segment_ids", "positions")}
    ours = page.six_columns(ours | {"tokens": rows["inputs"]}, pad_id)
    np.testing.assert_equal(ours, shifted(rows, pad_id))


def test_token_windows_are_concat_then_split(real_files, tokenizer):
    ours, theirs = both_texts(real_files, "parquet")
    ours = jd.tokens(jd.tokenize(ours, tokenizer), LENGTH, eod=tokenizer.eos_id()).to_numpy()
    theirs = grain.experimental.ConcatThenSplitIterDataset(
        documents(theirs, tokenizer, "whole"), length_struct={"inputs": LENGTH, "targets": LENGTH}
    )
    theirs = jax.tree.map(lambda column: column[:-1], joined(theirs.batch(BATCH).map(shifted)))
    np.testing.assert_array_equal(ours["inputs"], theirs["inputs"])
    np.testing.assert_array_equal(ours["segment_ids"], theirs["inputs_segmentation"])
    np.testing.assert_array_equal(ours["positions"], theirs["inputs_position"])
    np.testing.assert_array_equal(ours["targets"][:, :-1], theirs["targets"][:, :-1])
    np.testing.assert_array_equal(ours["targets"][:-1, -1], theirs["inputs"][1:, 0])


def test_grains_checkpoints_resume_a_shuffled_run(real_files, tokenizer, tmp_path):
    rows = page.make_rows(both_texts(real_files, "parquet")[0], tokenizer, LENGTH)
    first, second = (page.Batches(rows, 8, mesh(), shuffle=True, epochs=None) for _ in range(2))
    epoch = joined(next(first) for _ in range(-(-len(rows) // 8)))
    assert np.array_equal(
        np.unique(epoch["inputs"], axis=0), np.unique(rows.to_numpy()["inputs"], axis=0)
    )
    with ocp.CheckpointManager(tmp_path / "checkpoints") as manager:
        manager.save(0, args=grain.checkpoint.CheckpointSave(first.local_iterator))
        manager.wait_until_finished()
        manager.restore(0, args=grain.checkpoint.CheckpointRestore(second.local_iterator))
    np.testing.assert_equal(*jax.device_get([next(first), next(second)]))
    second.reset()
    np.testing.assert_array_equal(next(second)["inputs"], epoch["inputs"][:8])
