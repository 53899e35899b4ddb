import collections
import pickle

import grain
import numpy as np
import pytest
from contract import assert_same, check_dataset

import jaxdata as jd

Pair = collections.namedtuple("Pair", ["x", "y"])


def table(size=20):
    return jd.from_arrays(
        {
            "x": np.arange(size * 3, dtype=np.float32).reshape(size, 3),
            "id": np.arange(size),
            "name": [f"row {i}" for i in range(size)],
        }
    )


class Squares(jd.Dataset):
    classes = ("even", "odd")

    def __len__(self):
        return 13

    def get_batch(self, indices):
        return {"square": np.arange(13)[indices] ** 2}


VIEWS = {
    "arrays": lambda: table(),
    "lone array": lambda: jd.from_arrays(np.arange(9)),
    "strided big-endian": lambda: jd.from_arrays(np.arange(40, dtype=">i2").reshape(4, 10).T),
    "slice": lambda: table()[3:17:2],
    "reversed": lambda: table()[::-1],
    "subset": lambda: table().subset([5, 5, 0, -1]),
    "split": lambda: table().split([0.7, 0.3])[0],
    "select": lambda: table().select("id", "name"),
    "map": lambda: table().map(lambda e: Pair(e["x"] * 2, {"n": len(e["name"])})),
    "map_batch": lambda: table().map_batch(lambda b: (b["x"], b["x"])),
    "random_map": lambda: table().random_map(lambda e, rng: e["x"] + rng.random(3)),
    "concat": lambda: jd.concat([table(5), table()[:0], table(7)]),
    "list": lambda: jd.from_source([{"a": i, "b": [i, 1], "c": b"\0"} for i in range(9)]),
    "grain": lambda: jd.from_source(grain.MapDataset.range(9).map(lambda i: {"i": i})),
    "subclass": Squares,
    "view of a subclass": lambda: Squares()[2:].map(lambda e: e["square"]),
}


@pytest.mark.parametrize("name", VIEWS)
def test_contract(name):
    check_dataset(VIEWS[name]())


def test_views_pick_the_right_rows():
    assert table()[3:17:4].to_numpy()["id"].tolist() == [3, 7, 11, 15]
    assert table()[::-1][:3].to_numpy()["id"].tolist() == [19, 18, 17]
    assert table().subset([5, -1])[1]["name"] == "row 19"
    assert jd.concat([table(2), table(3)]).to_numpy()["id"].tolist() == [0, 1, 0, 1, 2]
    assert [example["id"] for example in table(70)] == list(range(70))
    assert Squares()[4:].classes == ("even", "odd")
    assert table()[10:][3:].locate(2) == (None, 15)


@pytest.mark.parametrize("fractions", [[0.5, 0.25, 0.25], [10, 5, 5]])
def test_split_parts_are_disjoint_ordered_and_seeded(fractions):
    parts = [part.to_numpy()["id"].tolist() for part in table().split(fractions)]
    assert list(map(len, parts)) == [10, 5, 5]
    assert sorted(row for part in parts for row in part) == list(range(20))
    assert all(part == sorted(part) for part in parts)
    assert table().split(fractions)[0].to_numpy()["id"].tolist() == parts[0]
    assert table().split(fractions, seed=1)[0].to_numpy()["id"].tolist() != parts[0]


def test_views_pass_blocks_on():
    class Filed(Squares):
        blocks = jd.Blocks(np.array([0, 4, 8, 13]), np.array([0, 8, 13]), nbytes=1300)

    assert Filed()[5:].blocks.starts.tolist() == [0, 3, 8]
    assert Filed()[5:].blocks.nbytes == 900
    assert Filed().subset([1, 2, 9]).blocks.file_starts.tolist() == [0, 2, 3]
    assert jd.concat([Filed(), Filed().map(dict)]).blocks.file_starts.tolist() == [0, 8, 13, 21, 26]


def test_collation_keeps_the_pytree():
    batch = jd.from_source([Pair(np.ones(2, np.uint8), (i, "s")) for i in range(3)]).to_numpy()
    assert isinstance(batch, Pair)
    assert_same(batch.x, np.ones((3, 2), np.uint8))
    assert batch.y[0].tolist() == [0, 1, 2]
    assert batch.y[1].tolist() == ["s"] * 3


def test_custom_collate_sees_exactly_one_batch():
    def pad(rows):
        return np.array([row + [0] * (max(map(len, rows)) - len(row)) for row in rows])

    dataset = jd.from_source([[1] * (1 + i // 8) for i in range(400)], collate=pad)
    assert [batch.shape for batch in jd.Loader(dataset, 8)] == [(8, n) for n in range(1, 51)]


def test_mixed_python_numbers_do_not_depend_on_what_is_read_together():
    dataset = jd.from_source([0.5 if i % 64 == 63 else 1 for i in range(512)])
    loader = jd.Loader(dataset, 8, sharding="host")
    for step, batch in enumerate(loader):
        assert_same(batch, dataset.get_batch(loader.indices_at(step)))


def test_a_ragged_column_stays_ragged_through_a_map():
    ragged = jd.from_arrays({"tokens": [[1], [1], [1, 2]], "n": [1, 2, 3]})
    [first, _] = jd.Loader(ragged.map(lambda e: e | {"n": e["n"] + 1}), 2, sharding="host")
    assert first["tokens"].dtype == object
    assert first["n"].tolist() == [2, 3]


def test_a_map_that_pads_only_the_short_rows_stacks_every_batch():
    lengths = np.random.default_rng(0).choice([1, 4], 400)
    padded = jd.from_arrays([[1] * n for n in lengths]).map(
        lambda row: row if len(row) == 4 else np.pad(row, (0, 4 - len(row)))
    )
    assert {batch.shape for batch in jd.Loader(padded, 2, sharding="host")} == {(2, 4)}


def test_random_steps_depend_on_seed_epoch_index_and_ordinal_only():
    def draw(example, rng):
        return [*example, rng.random()]

    base = jd.from_source([[0.0]] * 16)
    twice = base.random_map(draw).random_map(draw)
    direct = twice.to_numpy()
    assert len(set(direct[:, 1:].ravel())) == 32
    assert_same(
        base.map(np.asarray).random_map(draw).map(np.copy).random_map(draw).to_numpy(), direct
    )
    assert_same(twice[5:].to_numpy(), direct[5:])

    def epochs(seed):
        return list(jd.Loader(twice, 16, seed=seed, epochs=2, sharding="host"))

    assert_same(epochs(0)[0], direct)
    assert len({batch.tobytes() for batch in epochs(0) + epochs(1)}) == 4


def test_a_map_that_writes_in_place_leaves_the_dataset_alone():
    def double(example):
        example *= 2
        return example

    rows = [np.ones(n) for n in (1, 2)]
    for dataset in (jd.from_source(rows), jd.from_source(rows[:1]), jd.from_arrays(rows[1][None])):
        dataset.map(double).to_numpy()
    assert all((row == 1).all() for row in rows)


def test_splits_are_lazy_and_name_what_is_there():
    opened = []
    splits = jd.Splits({"train": table(), "validation": lambda: opened.append(1) or table(3)})
    assert (list(splits), "valid" in splits, opened) == (["train", "validation"], True, [])
    assert (len(splits.valid), len(splits["validation"]), opened) == (3, 3, [1])
    with pytest.raises(KeyError, match="no split 'test', only"):
        _ = splits.test


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: jd.from_arrays((np.ones(3), np.ones(4))), ValueError, "equally long"),
        (lambda: jd.from_arrays([{"a": 1}]), TypeError, "from_source"),
        (lambda: jd.from_arrays([{"a": np.ones(3)}] * 2), TypeError, "looks like examples"),
        (lambda: jd.from_source(iter([])), TypeError, "jd.prefetch"),
        (lambda: table().split([0.5, 0.6]), ValueError, "add up to 1"),
        (lambda: table().select("nope"), KeyError, "no column 'nope'"),
        (lambda: table().subset(np.ones(20, bool)), TypeError, "flatnonzero"),
        (lambda: table().subset([20]), IndexError, "out of range"),
        (lambda: table()["id"], TypeError, "select"),
        (lambda: table().map(lambda e: None)[0], ValueError, "must return the example"),
        (
            lambda: table().map_batch(lambda b: b["x"][:1]).to_numpy(),
            ValueError,
            "20 rows were due",
        ),
        (lambda: jd.concat([table(), table().select("x")]), ValueError, "'id' is int64.* missing"),
        (lambda: jd.from_source([{"a": 1}, {"b": 1}]).to_numpy(), ValueError, "Example 1 is not"),
        (
            lambda: jd.from_source([{"a": 1}, {"a": None}]).to_numpy(),
            ValueError,
            "Example 1 is {'a': None}",
        ),
        (lambda: jd.from_source([2**70]).to_numpy(), ValueError, "cannot be stacked"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_map_that_raises_stop_iteration_cannot_end_a_loop_over_examples():
    dataset = jd.from_arrays(np.arange(9)).map(lambda row: next(iter([row] * int(row < 5))))
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(map(dataset.__getitem__, range(9)))


def test_a_long_concat_is_read_as_one_and_pickles_without_the_copy():
    parts = [jd.from_arrays({"x": np.arange(100) + 100 * number}) for number in range(9)]
    joined = jd.concat([*parts, parts[2]])
    size = len(pickle.dumps(joined))
    assert joined.to_numpy()["x"].tolist() == [*range(900), *range(200, 300)]
    assert len(pickle.dumps(joined)) < 1.5 * size
    check_dataset(joined)


def test_columns_from_map_batch_share_no_memory():
    kept = np.zeros(4)
    twice = table(4).map_batch(lambda b: b | {"again": b["id"], "kept": kept[: len(b["id"])]})
    batch = twice.to_numpy()
    assert not np.shares_memory(batch["id"], batch["again"])
    assert not np.shares_memory(batch["kept"], kept)
