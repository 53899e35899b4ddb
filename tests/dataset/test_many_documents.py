"""Windows over documents, shifted packing, and both for more documents than are planned whole."""

import numpy as np
import pytest
from contract import assert_same, check_dataset
from crews import InProcess
from token_files import numbered_documents, write_megatron

import jaxdata as jd
from jaxdata.formats.tokens import shards, sources
from jaxdata.storage.file import LocalFile
from jaxdata.views.cache import parts
from jaxdata.views.pack import planning, rules

LENGTHS = np.random.default_rng(0).integers(0, 14, 700) * (np.arange(700) % 97 > 8)
LENGTHS[[300, -1]] = 200, 0
DOCUMENTS = numbered_documents(LENGTHS)


def ragged(documents):
    return jd.from_arrays({"tokens": np.fromiter(documents, object)})


def plain_windows(documents, length, tail):
    tokens = np.concatenate(documents).tolist()
    rows = [tokens[at : at + length + 1] for at in range(0, len(tokens) - 1, length)]
    return [row for row in rows if tail == "pad" or len(row) > length]


@pytest.mark.parametrize("seed", range(12))
def test_windows_equal_a_plain_loops_and_those_of_a_file(seed, tmp_path):
    rng = np.random.default_rng(seed)
    documents = [rng.integers(1, 9, n, np.int32) for n in rng.integers(0, 9, rng.integers(9, 400))]
    length, tail, eod = rng.integers(1, 7), ["drop", "pad"][seed % 2], [None, 3][seed // 2 % 2]
    path = write_megatron(tmp_path / "corpus", documents)
    rows = check_dataset(jd.tokens(path, length, eod=eod, tail=tail))
    for source in (ragged(documents), ragged(documents).cache(tmp_path), jd.tokens(path)):
        assert_same(check_dataset(jd.tokens(source, length, eod=eod, tail=tail)), rows)
    for number, row in enumerate(expected := plain_windows(documents, length, tail)):
        padding = [0] * (length + 1 - len(row))
        assert rows["inputs"][number].tolist() == row[:-1] + padding
        assert rows["targets"][number].tolist() == row[1:] + padding
    assert len(rows["inputs"]) == len(expected)
    if tail == "pad":
        assert np.count_nonzero(rows["segment_ids"]) == sum(map(len, documents)) - 1


def test_windows_name_their_documents_and_refuse_other_data():
    windows = jd.tokens(jd.from_source([[1, 2], [], [3], [4, 5, 1 << 40]]), 2, tail="pad")
    assert jd.Loader(windows, 1, sharding="host").locate(0) == [[(None, 0), (None, 2)]]
    with pytest.raises(jd.DataError, match=r"record 3: The token .* does not fit"):
        windows[2]
    with pytest.raises(TypeError, match="sequences of integers"):
        jd.tokens(jd.from_source([[0.5, 1]]), 1)
    with pytest.raises(ValueError, match='needs a column "tokens"'):
        jd.tokens(jd.from_source([{"a": [1, 2], "b": [1, 2]}]), 1)
    with pytest.raises(TypeError, match=r"column 'text' holds str .* jd\.tokenize"):
        jd.tokens(jd.from_source([{"text": "a cat"}]), 1)
    with pytest.raises(ValueError, match=r"eod=.* does not fit"):
        jd.tokens(ragged(DOCUMENTS), 1, eod=1 << 70)
    with pytest.raises(ValueError, match="needs a length"):
        jd.tokens(ragged(DOCUMENTS))


def test_shift_equals_a_map_and_needs_no_pass(tmp_path, monkeypatch):
    chats = ragged(DOCUMENTS).map(lambda row: row | {"mask": row["tokens"] % 2 == 0})
    by_hand = chats.map(
        lambda row: {
            "inputs": row["tokens"][:-1],
            "targets": row["tokens"][1:],
            "mask": row["mask"][1:],
        }
    )
    expected, cached = jd.pack(by_hand, 16, overlong="split").to_numpy(), chats.cache(tmp_path)
    assert_same(check_dataset(jd.pack(chats, 16, overlong="split", shift=True)), expected)
    monkeypatch.delattr("jaxdata.views.lengths.one_pass")
    assert_same(check_dataset(jd.pack(cached, 16, overlong="split", shift=True)), expected)
    assert_same(
        jd.pack(chats, 16, overlong="split", shift=True, lengths=LENGTHS).to_numpy(), expected
    )
    with pytest.raises(ValueError, match='of the column "tokens"'):
        jd.pack(cached.select("mask"), 16, overlong="split", shift=True)


@pytest.fixture(autouse=True)
def small_groups(monkeypatch):
    monkeypatch.setattr(rules, "ROWS_A_GROUP", 8)


@pytest.fixture
def many(monkeypatch):
    """From the call on, 700 documents are many."""

    def switch():
        for name, value in {
            "MOST_PLANNED_WHOLE": 0,
            "_EXAMPLES_A_MARK": 8,
            "_EXAMPLES_A_TASK": 64,
        }.items():
            monkeypatch.setattr(planning, name, value)
        monkeypatch.setattr(shards, "_MOST_INDEX_BYTES_READ", 0)
        monkeypatch.setattr(sources, "_DOCUMENTS_A_RUN", 30)
        monkeypatch.setattr(parts, "_TABLE_ROWS", 30)

    return switch


def megatron(folder):
    if not (folder / "a.bin").exists():
        write_megatron(folder / "a", DOCUMENTS[:333], "int32")
        write_megatron(folder / "b", DOCUMENTS[333:], "int32")
    return jd.tokens([folder / "a.bin", folder / "b.bin"])


SOURCES = {
    "megatron": megatron,
    "cache": lambda folder: ragged(DOCUMENTS).cache(folder),
    "loaded": lambda folder: ragged(DOCUMENTS).cache(folder) and jd.load(folder)[3:],
    "measured": lambda folder: ragged(DOCUMENTS),
}
VIEWS = {
    **{
        kind: lambda d, kind=kind: jd.pack(d, 12, overlong=kind)
        for kind in ("split", "truncate", "drop")
    },
    "shift": lambda d: jd.pack(d, 12, overlong="split", shift=True, workers=InProcess(2)),
    "windows": lambda d: jd.tokens(d, 5),
    "padded": lambda d: jd.tokens(d, 7, tail="pad"),
}


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("view", VIEWS)
def test_an_outline_gives_the_rows_of_the_whole_plan(tmp_path, many, source, view):
    whole = VIEWS[view](SOURCES[source](tmp_path))
    many()
    outlined = VIEWS[view](SOURCES[source](tmp_path))
    assert_same(check_dataset(outlined), whole.to_numpy())
    assert outlined.blocks.starts.tolist() == whole.blocks.starts.tolist()
    for name in ("overlong", "tokens_lost", "fill"):
        assert getattr(outlined, name, None) == getattr(whole, name, None)


@pytest.mark.parametrize("source", ["megatron", "cache", "loaded"])
def test_an_outline_is_made_once_and_only_the_rows_read_are_planned(
    tmp_path, many, source, monkeypatch
):
    many()
    first = VIEWS["split"](SOURCES[source](tmp_path))
    state = jd.Loader(first, 8, shuffle=True).get_state()
    monkeypatch.delattr(planning, "_outlined")
    cuts = []
    monkeypatch.setattr(
        rules.Packing, "cut", lambda *a, cut=rules.Packing.cut: cuts.append(1) or cut(*a)
    )
    again = VIEWS["split"](SOURCES[source](tmp_path))
    jd.Loader(again, 8, shuffle=True).set_state(state)
    row = again[100]
    assert len(cuts) == 1
    assert_same(row, first[100])


def test_a_plan_follows_the_data_and_lies_beside_a_corpus_only_if_asked(
    tmp_path, many, monkeypatch
):
    many()
    jd.pack(megatron(tmp_path), 12, overlong="drop")
    write_megatron(tmp_path / "a", DOCUMENTS[332::-1], "int32")
    rows = jd.pack(megatron(tmp_path), 12, overlong="drop").to_numpy()
    assert_same(rows, jd.pack(megatron(tmp_path).map(dict), 12, overlong="drop").to_numpy())
    assert not list(tmp_path.glob("*.plan-*"))
    monkeypatch.delattr(planning, "_outlined")
    jd.pack(megatron(tmp_path), 12, overlong="drop", share_plan=True)
    monkeypatch.setenv("JAXDATA_CACHE", str(tmp_path / "another machine"))
    assert_same(jd.pack(megatron(tmp_path), 12, overlong="drop").to_numpy(), rows)


def test_a_cache_that_cannot_be_written_to_is_planned_once_a_machine(
    tmp_path, many, monkeypatch, caplog
):
    many()
    cached = ragged(DOCUMENTS).cache(tmp_path)
    monkeypatch.setattr(LocalFile, "write_beside", lambda *_: tmp_path.read_text())
    rows = jd.tokens(cached, 5).to_numpy()
    assert "plan these rows again" in caplog.text
    monkeypatch.delattr(planning, "_outlined")
    assert_same(jd.tokens(cached, 5).to_numpy(), rows)


def test_overlong_examples_are_refused_before_any_planning(tmp_path, many):
    many()
    with pytest.raises(ValueError, match=r"1 of 700 .* example 300 .*a.bin, record 300.* 200 long"):
        jd.pack(megatron(tmp_path), 16)


def test_a_large_index_is_checked_as_it_is_read(tmp_path, many):
    many()
    megatron(tmp_path)
    content = bytearray((tmp_path / "a.idx").read_bytes())
    content[34 + 4 * 200] += 1
    (tmp_path / "a.idx").write_bytes(content)
    documents = megatron(tmp_path)
    assert documents[100]["tokens"].tolist() == DOCUMENTS[100].tolist()
    with pytest.raises(jd.DataError, match=r"a\.idx: .*do not follow"):
        documents[201]
