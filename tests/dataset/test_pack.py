import jax.numpy as jnp
import numpy as np
import pytest
from contract import assert_same, check_dataset
from token_files import numbered_documents, write_megatron

import jaxdata as jd

LENGTHS = [5, 1, 16, 0, 7, 3, 3, 9, 12, 2, 4, 8] * 5


def documents(lengths):
    return jd.from_arrays({"tokens": np.fromiter(numbered_documents(lengths), object)})


def unpack(rows):
    """Each segment's tokens, sorted, after checking the segments' numbers and positions."""
    found = []
    for tokens, ids, positions in zip(
        rows["tokens"], rows["segment_ids"], rows["positions"], strict=True
    ):
        sizes = np.bincount(ids)[1:]
        padding = [0] * (len(ids) - sizes.sum())
        assert sizes.all()
        assert ids.tolist() == [*np.repeat(np.arange(len(sizes)) + 1, sizes), *padding]
        assert positions.tolist() == [place for size in sizes for place in range(size)] + padding
        found += [tokens[ids == segment + 1].tolist() for segment in range(len(sizes))]
    return sorted(found)


@pytest.fixture(params=["ragged", "mapped", "cached", "indexed"])
def corpus(request, tmp_path):
    if request.param == "indexed":
        return jd.tokens(write_megatron(tmp_path / "corpus", numbered_documents(LENGTHS)))
    if request.param == "ragged":
        return documents(LENGTHS)
    mapped = documents(LENGTHS).map(lambda row: {"tokens": row["tokens"].tolist()})
    return mapped.cache() if request.param == "cached" else mapped


def test_every_example_comes_once_and_whole(corpus):
    packed = jd.pack(corpus, 16)
    rows = check_dataset(packed)
    assert unpack(rows) == [each.tolist() for each in numbered_documents(LENGTHS) if len(each)]
    assert not rows["tokens"][rows["segment_ids"] == 0].any()
    assert len(packed) == -(-sum(LENGTHS) // 16)
    assert (packed.overlong, packed.tokens_lost) == (0, 0)
    assert packed.fill == (rows["segment_ids"] > 0).mean()


@pytest.mark.parametrize(("overlong", "lost"), [("split", 0), ("truncate", 85), ("drop", 225)])
def test_overlong_examples(corpus, overlong, lost, caplog):
    def pieces(tokens):
        parts = [tokens[start : start + 7] for start in range(0, len(tokens), 7)]
        return {"split": parts, "truncate": parts[:1], "drop": parts * (len(parts) < 2)}[overlong]

    packed = jd.pack(corpus, 7, overlong=overlong)
    whole = numbered_documents(LENGTHS)
    assert unpack(packed.to_numpy()) == [part for each in whole for part in pieces(each.tolist())]
    assert (packed.overlong, packed.tokens_lost) == (20, lost)
    assert ("20 of 60 examples" in caplog.text) == bool(lost)


def test_columns_stay_aligned_and_are_padded_as_asked():
    def widen(row):
        tokens = row["tokens"]
        features = np.stack([tokens % 7, tokens % 5], axis=1).astype(jnp.bfloat16)
        return {"tokens": tokens, "mask": tokens % 2 == 0, "extra": {"features": features}}

    wide = documents(LENGTHS).map(widen)
    for pad, expected in [(-1, -1), ({"tokens": -1}, 0)]:
        rows = check_dataset(jd.pack(wide, 11, overlong="split", pad=pad))
        real = rows["segment_ids"] > 0
        assert_same(rows["mask"], (rows["tokens"] % 2 == 0) & real)
        assert_same(
            rows["extra"]["features"][real],
            widen({"tokens": rows["tokens"][real]})["extra"]["features"],
        )
        assert set(rows["tokens"][~real]) == {-1}
        assert set(rows["extra"]["features"][~real].flat) == {expected}


def test_a_cache_does_not_hide_columns_that_disagree():
    uneven = jd.from_source([{"a": [1], "b": [1]}, {"a": [1, 2], "b": [1, 2, 3]}])
    with pytest.raises(jd.DataError, match="record 1, column 'b'"):
        jd.pack(uneven.cache(), 8)


def test_a_concat_of_corpora_with_other_dtypes(tmp_path):
    narrow = documents([2, 3]).map(lambda row: {"tokens": row["tokens"].astype(np.uint8)}).cache()
    indexed = jd.tokens(write_megatron(tmp_path / "corpus", [[700]]))
    rows = jd.pack(jd.concat([indexed, narrow]), 6).to_numpy()
    assert_same(rows["tokens"], np.array([[700, 1, 2, 3, 4, 5]], np.int32))


def test_bare_arrays_of_one_length():
    rows = jd.pack(jd.from_arrays(np.arange(1, 13).reshape(4, 3)), 7).to_numpy()
    assert rows["tokens"].tolist() == [[1, 2, 3, 4, 5, 6, 0], [7, 8, 9, 10, 11, 12, 0]]


def test_known_lengths_spare_the_pass(tmp_path, monkeypatch):
    indexed = jd.tokens(write_megatron(tmp_path / "corpus", numbered_documents(LENGTHS)))
    cached = documents(LENGTHS).cache()
    expected = jd.pack(jd.concat([documents(LENGTHS)[::2], documents(LENGTHS)]), 16).to_numpy()
    monkeypatch.delattr("jaxdata.views.lengths.one_pass")
    both = jd.concat([indexed[::2].select("tokens"), cached])
    assert_same(jd.pack(both, 16).to_numpy(), expected)
    assert len(jd.pack(documents(LENGTHS), 16, lengths=LENGTHS)) == 22


def test_wrong_lengths_cut_nothing_in_silence(corpus):
    with pytest.raises(ValueError, match=r"is 9 long, but .* 8"):
        jd.pack(corpus, 16, lengths=[min(n, 8) if n == 9 else n for n in LENGTHS]).to_numpy()


def test_rows_are_nearly_full_and_draw_on_near_examples():
    lengths = np.random.default_rng(0).lognormal(3.5, 1, 20_000).astype(int) + 1
    owners = jd.from_source([np.full(size, n, np.int32) for n, size in enumerate(lengths)])
    packed = jd.pack(owners, 256, overlong="split", pad=-1)
    assert packed.fill > 0.995
    tokens = np.ma.masked_less(packed.to_numpy()["tokens"], 0)
    assert (tokens.max(axis=1) - tokens.min(axis=1)).max() < 3000
    assert len(packed.blocks.starts) > 5


def test_a_finite_mix_is_packed_as_it_reads_directly():
    parts = [documents(LENGTHS[start:]).map(lambda row: row["tokens"] + 0) for start in (0, 2)]
    mixed = jd.mix(parts, [1, 1], length=30)
    expected = sorted(each.tolist() for each in mixed if len(each))
    assert unpack(check_dataset(jd.pack(mixed, 16))) == expected


@pytest.mark.parametrize(
    ("example", "settings", "error", "message"),
    [
        ({"a": [1] * 9}, {}, ValueError, "1 of 1 examples are longer than length=8"),
        ({"a": [1] * 9}, {"overlong": "drop"}, ValueError, "nothing to pack"),
        ({"a": [1]}, {"overlong": "cut"}, ValueError, "overlong must be one of"),
        ({"a": [1], "label": 3}, {}, TypeError, "column 'label' holds int64"),
        ({"a": [1], "text": "x"}, {}, TypeError, "column 'text' holds str"),
        ({"a": ["x"]}, {}, TypeError, "column 'a' is <U1"),
        ({"a": [1], "b": [1, 2]}, {}, jd.DataError, "column 'b': It is 2 long, and 'a' is 1"),
        ({"positions": [1]}, {}, ValueError, "adds the column 'positions'"),
        (([1], [2]), {}, TypeError, "dicts or arrays"),
        ({"a": np.ones(2, np.uint8)}, {"pad": -1}, ValueError, "does not fit column 'a'"),
        ({"a": [1]}, {"pad": {"b": 1}}, ValueError, "pad names 'b'"),
        ({"a": [1]}, {"pad": None}, TypeError, "pad must be a number"),
        ({"a": [1]}, {"lengths": [1, 1]}, ValueError, "lengths must be 1 integers"),
    ],
)
def test_refusals(example, settings, error, message):
    with pytest.raises(error, match=message):
        jd.pack(jd.from_source([example]), 8, **settings)


def test_refuses_what_it_would_freeze_or_never_finish():
    with pytest.raises(ValueError, match="pack would freeze the random step"):
        jd.pack(documents(LENGTHS).random_map(lambda row, rng: row), 16)
    with pytest.raises(ValueError, match="Apply pack to each dataset before you mix"):
        jd.pack(jd.mix([documents(LENGTHS)], [1]), 16)


def test_values_are_never_narrowed():
    with pytest.raises(ValueError, match="record 1, column 'tokens': It holds int32"):
        jd.pack(jd.from_source([np.ones(2, np.int32), np.array([1 << 40])]), 8).to_numpy()
