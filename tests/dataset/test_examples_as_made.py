"""What maps, filters and `ds[i]` get, and what is collated after them."""

import collections
import datetime
import json
import pickle
import types

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from contract import assert_same, check_dataset

import jaxdata as jd


def make_chats(size=24):
    rng = np.random.default_rng(0)

    def some(make):
        return [make() for _ in range(rng.integers(4))]

    def word():
        return f"w{rng.integers(100)}"

    def message():
        calls = some(lambda: {"name": word(), "cost": int(rng.integers(9))})
        return {"role": word(), "about": {"n": int(rng.integers(9))}, "calls": calls}

    return [
        {
            "id": n,
            "messages": some(message),
            "tags": some(word),
            "deep": some(lambda: some(message)),
        }
        for n in range(size)
    ]


CHATS = make_chats()


def table(folder, rows=CHATS):
    pq.write_table(pa.Table.from_pylist(rows), folder / "chats.parquet")
    return jd.parquet(folder / "chats.parquet")


def json_lines(folder):
    (folder / "chats.jsonl").write_text("\n".join(map(json.dumps, CHATS)))
    return jd.jsonl(folder / "chats.jsonl")


def hugging_face(_):
    return jd.from_source(pytest.importorskip("datasets").Dataset.from_list(CHATS))


def listed(_):
    return jd.from_source(CHATS)


def same(example):
    return example


@pytest.mark.parametrize("make", [table, json_lines, hugging_face, listed])
def test_chats_are_lists_of_dicts(make, tmp_path):
    chats = make(tmp_path)
    views = {
        "itself": chats,
        "maps": chats.map(same).random_map(lambda chat, rng: chat)[:].map(dict),
        "concat": jd.concat([chats[:9].map(same), chats[9:]]),
        "pickle": pickle.loads(pickle.dumps(chats.map(same))),
    }
    if make is not listed:  # Collated, a Python list that is empty becomes an array.
        views |= {"cache": chats.cache().select(*CHATS[0]), "map_batch": chats.map_batch(dict)}
    for name, view in views.items():
        assert list(view) == [view[n] for n in range(len(view))] == CHATS, name
        assert view.map(lambda chat: chat == CHATS[chat["id"]]).to_numpy().all(), name
    kept = chats.filter(lambda chat: len(chat["messages"]) > 2)
    assert list(kept) == [chat for chat in CHATS if len(chat["messages"]) > 2]


def test_a_tables_batches_keep_their_columns(tmp_path):
    chats = table(tmp_path).select("id", "messages")
    columns = check_dataset(chats)
    assert [list(row) for row in columns["messages"]["role"]] == [
        [message["role"] for message in chat["messages"]] for chat in CHATS
    ]
    for passed_on in (chats.map(same), chats.map(same)[:].map(dict)):
        assert_same(check_dataset(passed_on)["messages"]["about"], columns["messages"]["about"])
    renamed = chats.map(lambda chat: {"chat": chat["messages"]})
    assert_same(check_dataset(renamed)["chat"]["role"], columns["messages"]["role"])
    roles = chats.map(same).select("messages/role")
    assert list(roles) == list(chats.select("messages/role"))
    assert roles[0] == {"messages": [{"role": each["role"]} for each in CHATS[0]["messages"]]}


@pytest.mark.parametrize(
    "change",
    [
        lambda messages: messages[1:],
        lambda messages: [{"who": each["role"], "n": each["about"]["n"]} for each in messages],
    ],
)
def test_a_changed_list_is_collated_alike_whatever_is_read_with_it(change, tmp_path):
    changed = table(tmp_path).map(lambda chat: {"messages": change(chat["messages"])})
    assert isinstance(check_dataset(changed)["messages"], dict)
    expected = [{"messages": change(chat["messages"])} for chat in CHATS]
    assert [changed.map_batch(dict)[n] for n in range(len(CHATS))] == expected


def test_equally_long_lists_of_numbers_still_reach_the_devices(tmp_path):
    rows = [{"steps": [{"action": n}, {"action": -n}]} for n in range(8)]
    steps = table(tmp_path, rows)
    assert list(steps) == rows == [jd.from_arrays(steps.to_numpy())[n] for n in range(8)]
    assert jd.Loader(steps.map(same), 8).batch_at(0)["steps"]["action"].shape == (8, 2)
    assert jd.Loader(jd.from_source(rows), 8).batch_at(0)["steps"][1]["action"].shape == (8,)
    with pytest.raises(ValueError, match=r"'steps'.*the same length"):
        jd.from_source([{"steps": []}, *rows]).to_numpy()


@pytest.mark.parametrize("counts", [(1, 3, 0, 2), (2, 2, 2, 2)])
def test_the_numbers_in_messages_are_pythons_and_keep_their_dtype(counts, tmp_path):
    calls = pa.list_(pa.struct({"cost": pa.int16()}))
    kind = pa.struct(
        {"role": pa.string(), "weight": pa.float32(), "id": pa.uint64(), "calls": calls}
    )
    message = {"role": "user", "weight": 0.5, "id": 2**63 + 1, "calls": [{"cost": 3}]}
    chats = [[message, *[message | {"id": 1, "calls": []}] * n][:n] for n in counts]
    pq.write_table(pa.table({"chat": pa.array(chats, pa.list_(kind))}), tmp_path / "a.parquet")
    data = jd.parquet(tmp_path / "a.parquet")
    assert [json.loads(json.dumps(row["chat"])) for row in data] == chats
    rewritten = data.map(lambda row: {"chat": json.loads(json.dumps(row["chat"]))})
    for mapped in (data.map(lambda row: row), rewritten):
        assert_same(check_dataset(mapped), data.to_numpy())


def test_chats_from_python_are_one_column_and_lose_nothing():
    call = {"role": "tool", "content": None, "arguments": {"x": 1}}
    rows = [{"messages": [{"role": "user"}] * n + [call] * (n % 2)} for n in range(1, 9)]
    chats = jd.from_source(rows)
    assert check_dataset(chats)["messages"].tolist() == [row["messages"] for row in rows]
    assert list(jd.mix([chats.cache(), chats], [1, 1], length=16).filter(rows.__contains__))
    returned = chats.map_batch(lambda batch: {"messages": list(batch["messages"])})
    assert list(returned) == rows


def test_chats_of_any_origin_can_be_joined(tmp_path):
    plain = [{"n": n, "chat": [{"role": "user"}] * n} for n in range(1, 5)]
    tools = [{"n": 5, "chat": [{"role": "tool", "name": "add"}]}, {"n": 6, "chat": []}]
    (tmp_path / "tools").mkdir()
    made = jd.from_arrays(np.arange(1, 5)).map(lambda n: plain[n - 1])
    parts = [table(tmp_path, plain), table(tmp_path / "tools", tools), made]
    joined = jd.concat(parts)
    assert list(joined) == [*plain, *tools, *plain]
    for dataset in (joined, joined.map(same), jd.mix(parts, [2, 1, 2], length=10).map(same)):
        rows = check_dataset(dataset)
        assert rows["chat"].tolist() == [[*plain, *tools][n - 1]["chat"] for n in rows["n"]]
    assert isinstance(jd.concat([parts[0], parts[0].map(same)]).to_numpy()["chat"], dict)


def test_only_the_last_output_is_collated():
    uneven = jd.from_source([{"ids": [1] * n, "note": None if n % 2 else "a"} for n in range(1, 9)])
    ended = uneven.map(lambda e: {"ids": e["ids"] + [0], **({"x": 1} if e["note"] else {})})
    padded = ended[::-1].map(lambda e: (e["ids"] + [7] * 9)[:9])
    assert check_dataset(padded)[-1].tolist() == [1, 0, *[7] * 7]


def test_a_ragged_column_stays_ragged_through_maps_and_a_mix():
    ragged = jd.from_arrays({"tokens": [[1], [1], [1], [1, 2]]})
    mixed = jd.mix([ragged.map(dict).map(dict), ragged], [1, 1], length=8).map(dict)
    assert {batch["tokens"].dtype for batch in jd.Loader(mixed, 2)} == {np.dtype(object)}


def test_changing_an_example_changes_nothing_that_was_kept():
    kept = {"x": np.zeros(2), "ids": [1], "pair": (np.zeros(1), [{"a": "b"}])}

    def change(example):
        example["x"] += 1
        example["ids"].append(2)
        example["pair"][0][0] += 1
        example["pair"][1][0]["a"] += "c"
        return example

    for source in (jd.from_source([kept] * 4), jd.from_arrays(np.arange(4)).map(lambda _: kept)):
        change(source[0]), change(next(iter(source)))
        rows = source.map(change).to_numpy()
        assert (rows["x"].sum(), rows["ids"].shape, rows["pair"][0].sum()) == (8, (4, 2), 4)
        assert (kept["x"].sum(), kept["ids"], kept["pair"][1]) == (0, [1], [{"a": "b"}])


def test_a_later_map_changes_no_draw_and_no_blame():
    noisy = jd.from_arrays(np.arange(8)).random_map(lambda n, rng: n + rng.random())
    hidden = jd.concat([jd.from_source(noisy, np.stack).map(same), noisy.subset([1, 1])])
    wrapped = jd.from_arrays(np.arange(8)).map(lambda n: noisy[n])
    halves = jd.concat([wrapped, wrapped]).split([0.5, 0.5])
    for dataset in (jd.mix([hidden, noisy], [2, 1], length=16), jd.mix(halves, [1, 1], length=16)):
        loaders = [
            jd.Loader(each, 8, shuffle=True, seed=3, epochs=2, sharding="host")
            for each in (dataset, dataset.map(same))
        ]
        assert_same(*map(list, loaders))
        assert_same(np.array(list(dataset)), dataset.to_numpy())

    failing = jd.from_source([1, 2, 3, 0, 5]).map(lambda n: 1 // n)[::-1].map(same)
    with pytest.raises(ZeroDivisionError) as caught:
        failing.to_numpy()
    assert caught.value.__notes__ == ["jaxdata was reading example 1 (in memory, record 3)."]
    with pytest.raises(ValueError, match=r"Example 0 is None.*must return"):
        noisy.map(lambda _: None).map(str).to_numpy()


@pytest.mark.parametrize("kind", [collections.UserDict, types.MappingProxyType])
def test_any_mapping_is_a_dict(kind):
    numbers = jd.from_arrays(np.arange(8))
    expected = {"ids": np.arange(8).repeat(2).reshape(8, 2), "in": {"n": np.arange(8)}}

    def encode(n):
        return (dict if n == 3 else kind)({"ids": [n, n], "in": kind({"n": n})})

    for dataset in (
        numbers.map(encode),
        numbers.map(encode).map(lambda example: example | {}),
        numbers.map_batch(lambda ns: kind({"ids": [[n, n] for n in ns], "in": kind({"n": ns})})),
        numbers.map_batch(lambda ns: list(map(encode, ns))),
        jd.from_source(list(map(encode, range(8)))),
    ):
        assert_same(dataset.to_numpy(), expected)
        assert_same(dataset[3:].to_numpy()["ids"], expected["ids"][3:])


@pytest.mark.parametrize("rows", [1, 2, 3])
def test_map_batch_tells_a_list_of_rows_from_a_list_of_columns(rows):
    numbers, indices = jd.from_arrays(np.arange(8)), np.arange(rows)
    for width in (1, 2):
        of_rows = numbers.map_batch(lambda ns, w=width: {"x": [np.full(w, n) for n in ns]})
        assert_same(of_rows.get_batch(indices), {"x": indices[:, None].repeat(width, 1)})
        of_columns = numbers.map_batch(lambda ns, w=width: [ns + k for k in range(w)])
        assert_same(of_columns.get_batch(indices), [indices + k for k in range(width)])
    uneven = numbers.map_batch(lambda ns: {"x": [np.arange(n + 1) for n in ns]})
    assert jd.pack(uneven, 36).to_numpy()["x"].sum() == 84


def test_a_list_may_have_null_text():
    rows = [{"n": n, "note": None if n < 5 else "a"} for n in range(8)]
    for notes in (jd.from_source(rows), jd.from_source(rows).map(same)):
        assert check_dataset(notes)["note"].tolist() == [row["note"] for row in rows]
        assert notes.get_batch([0, 1])["note"].tolist() == [None, None]


def test_null_text_passes_through_maps(tmp_path):
    rows = [{"n": n, "note": None if n < 5 else "a"} for n in range(8)]
    notes = table(tmp_path, rows).map(same).map(lambda row: row | {"unused": None})
    columns = check_dataset(notes.select("note"))
    assert columns["note"].tolist() == [row["note"] for row in rows]
    assert notes.to_numpy()["unused"] is None
    with pytest.raises(ValueError, match=r"'note'.*None in example 0"):
        notes.map(lambda row: row | {"note": row["note"] and 1}).to_numpy()
    dates = table(tmp_path, [{"at": None}, {"at": datetime.datetime(2020, 1, 2)}]).map(same)
    assert dates.to_numpy()["at"].tolist() == [None, datetime.datetime(2020, 1, 2)]


@pytest.mark.parametrize("name", ["list_columns", "nested_lists.snappy", "nonnullable.impala"])
def test_real_files_give_the_examples_that_pyarrow_gives(name, real_files):
    def plain(value):
        if isinstance(value, tuple):  # an entry of a map
            value = dict(zip(["key", "value"], value, strict=True))
        if isinstance(value, dict):
            return {key: plain(item) for key, item in value.items()}
        return [plain(item) for item in value] if isinstance(value, list | np.ndarray) else value

    def check(ours, theirs):
        if isinstance(theirs, dict | list):
            assert type(ours) is type(theirs) and len(ours) == len(theirs)
            for key in theirs if isinstance(theirs, dict) else range(len(theirs)):
                check(ours[key], theirs[key])
        else:
            assert ours == theirs or (theirs is None and not ours)

    path = real_files / "parquet" / "parquet_testing" / f"{name}.parquet"
    dataset = jd.parquet(path, fill=0)
    for view in (dataset, dataset.map(same).map_batch(dict)):
        check(plain(list(view)), plain(pq.read_table(path).to_pylist()))


@pytest.mark.parametrize(
    ("blank", "value"), [([], ["a"]), ([], [{"name": "a"}]), (None, np.datetime64("2020-01-01"))]
)
def test_a_batch_of_blanks_is_the_same_however_many_are_read_together(blank, value):
    rows = jd.from_source([{"n": n, "v": blank if n % 24 else value} for n in range(120)])
    alone = [rows.get_batch(range(n, n + 8))["v"] for n in range(0, 120, 8)]
    found = [batch["v"] for batch in jd.Loader(rows, 8)]
    assert list(map(np.shape, found)) == list(map(np.shape, alone))


@pytest.mark.parametrize("join", [jd.concat, lambda parts: jd.mix(parts, [1, 1], length=8)])
@pytest.mark.parametrize("values", [("a", ["a", "b"]), ([], "a"), ({"in": "a"}, {"in": ["a"]})])
def test_a_list_of_text_stays_a_list_beside_rows_of_plain_text(join, values, tmp_path):
    parts = []
    for number, value in enumerate(values):
        (path := tmp_path / f"{number}.jsonl").write_text(f"{json.dumps({'tags': value})}\n" * 4)
        parts.append(jd.jsonl(path))
    shown = join(parts).map(lambda row: repr(row["tags"]))
    together = shown.get_batch(range(8)).tolist()
    assert set(together) == set(map(repr, values))
    assert together == [shown.get_batch([row])[0] for row in range(8)]


def test_examples_stay_as_made_beside_a_table_with_lists_of_text(tmp_path):
    rows = [{"tags": ["a"], "ids": [1, 2]}, {"tags": ["a", "b"], "ids": [3, 4]}]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "rows.parquet")
    table = jd.parquet(tmp_path / "rows.parquet", shapes={"ids": [2]})
    joined = jd.concat([jd.from_source(rows), table])
    assert joined.map(repr).get_batch(range(4))[:2].tolist() == list(map(repr, rows))
    assert joined[1] == rows[1]
