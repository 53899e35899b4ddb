import json
from itertools import islice

import cloudpickle
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import stored_loaders
from contract import assert_same, check_dataset
from token_files import numbered_documents, write_megatron

import jaxdata as jd

APART = 10**6


def numbers(source, size):
    return jd.from_arrays({"x": source * APART + np.arange(size)})


def sources(*sizes):
    return [numbers(source, size) for source, size in enumerate(sizes)]


def stream(dataset, rows, batch_size=50, column="x", **settings):
    loader = jd.Loader(dataset, batch_size, sharding="host", epochs=None, **settings)
    return np.concatenate([batch[column] for batch in islice(loader, rows // batch_size)])


def test_contract():
    mixed = jd.mix(sources(7, 30, 11), [1, 2, 1], length=90, source_column="from")
    rows = check_dataset(mixed)
    assert_same(rows["from"], (rows["x"] // APART).astype(np.int32))
    assert mixed.select("from", "x")[5] == mixed[5]
    assert mixed.locate(5).record == rows["x"][5] % APART


def test_select_after_joining_sources_that_can_and_cannot_leave_columns_out():
    table = jd.from_arrays({"x": np.arange(2), "y": np.ones(2)})
    parts = [table, table.map(dict)]
    assert_same(jd.concat(parts).select("x").to_numpy(), {"x": np.array([0, 1, 0, 1])})
    assert_same(jd.mix(parts, [1, 1]).select("x")[:4].to_numpy(), {"x": np.array([0, 0, 1, 1])})


@pytest.mark.parametrize("seed", range(6))
def test_every_prefix_is_within_two_rows_of_the_weights(seed):
    rng = np.random.default_rng(seed)
    weights = rng.lognormal(0, seed / 2, size=[2, 3, 7, 20, 50, 50][seed])
    mixed = jd.mix(sources(*[3] * len(weights)), weights)
    chosen = mixed.sources_at(np.arange(20_000))
    counts = np.cumsum(chosen[:, None] == np.arange(len(weights)), axis=0)
    assert np.abs(counts - np.arange(1, 20_001)[:, None] * weights / weights.sum()).max() < 2
    assert_same(mixed.rows_before(12_345), counts[12_344])
    assert_same(mixed[:20_000].to_numpy()["x"] // APART, chosen)


def test_proportions_are_exact_however_far_on():
    mixed = jd.mix(sources(10, 20, 40), [0.7, 0.2, 0.1])
    assert mixed.rows_before(10**18).tolist() == [7 * 10**17, 2 * 10**17, 10**17]
    assert np.bincount(mixed.sources_at(10**18 + np.arange(10))).tolist() == [7, 2, 1]
    assert mixed.epochs_before(100).tolist() == [7, 1, 0.25]
    assert mixed.sources_at([]).shape == (0,)


@pytest.mark.parametrize("shuffle", [True, jd.ShardShuffle(32, 2)])
@pytest.mark.parametrize("length", [None, 70])
def test_each_source_runs_through_its_own_shuffled_epochs(shuffle, length):
    sizes = [40, 40, 500]
    rows = stream(jd.mix(sources(*sizes), [1, 1, 2], length=length), 2000, shuffle=shuffle)
    epochs = [rows[rows // APART == n][: 2 * s].reshape(2, s) % APART for n, s in enumerate(sizes)]
    for (first, second), size in zip(epochs, sizes, strict=True):
        assert sorted(first) == sorted(second) == list(range(size))
        assert first.tolist() != second.tolist()
    assert epochs[0].tolist() != epochs[1].tolist()


def test_rows_do_not_depend_on_how_they_are_read():
    mixed = jd.mix(sources(30, 500), [1, 3])
    expected = stream(mixed, 6000, 6000, shuffle=True, seed=4)
    assert_same(stream(mixed, 6000, 8, shuffle=True, seed=4, threads=3), expected)
    assert stream(mixed, 6000, 8, shuffle=True, seed=5).tolist() != expected.tolist()


def test_a_loader_without_a_shuffle_gives_the_rows_of_direct_access():
    rng = np.random.default_rng(0)
    weights = {row: rng.lognormal(size=9) * (rng.random(9) < 0.8) for row in (0, 1, 700, 5003)}
    mixed = jd.mix(sources(*range(20, 29)), weights | {10**17: rng.random(9)})
    assert_same(stream(mixed, 9000), mixed[:9000].to_numpy()["x"])
    far = jd.Loader(mixed, 100, sharding="host").batch_at(10**16)
    assert_same(far, mixed.get_batch(10**18 + np.arange(100)))


def test_a_schedule_changes_the_weights_and_sources_go_on_where_they_were():
    mixed = jd.mix(sources(1000, 1000), {100: [0, 1], 0: [1, 1], 150: [3, 1]})
    rows = mixed[:250].to_numpy()["x"]
    assert [np.sum(part < APART) for part in np.split(rows, [100, 150])] == [50, 0, 75]
    assert rows[rows < APART].tolist() == list(range(125))
    assert mixed.rows_before(250).tolist() == [125, 125]


def test_a_state_outlives_changes_beyond_it_and_no_others():
    def loader(weights, sizes=(50, 70)):
        return jd.Loader(jd.mix(sources(*sizes), weights), 10, shuffle=True, sharding="host")

    before = loader({0: [1, 1], 500: [1, 3]})
    before.seek(20)
    state = before.get_state()
    later = [loader([0.5, 0.5]), loader({0: [1, 1], 100: [2, 2], 200: [1, 0]})]
    for changed in [*later, loader({0: [1, 1, 0], 300: [1, 1, 1]}, (50, 70, 9))]:
        changed.set_state(state)
        assert changed.step == 20
        assert_same(changed.batch_at(19), before.batch_at(19))
    for changed in [loader({0: [1, 1], 199: [1, 3]}), loader([1, 2]), loader([1, 1], (50, 71))]:
        with pytest.raises(ValueError, match="other data"):
            changed.set_state(state)


def test_random_steps_differ_between_sources_and_epochs():
    noisy = numbers(0, 5).random_map(lambda _, rng: {"x": rng.integers(1 << 60)})
    mixed = jd.mix([noisy, noisy], [1, 1])
    assert len(set(stream(mixed, 200))) == 200
    assert len(set(stream(mixed[:20], 200))) == 200


@pytest.mark.parametrize("length", [None, 6])
def test_a_mix_of_mixes_reaches_every_row(length):
    first, second, third = sources(20, 20, 40)
    inner = jd.mix([first, second], [1, 1], length=length)
    rows = stream(jd.mix([inner, third], [1, 1]), 80, 10, shuffle=True)
    assert sorted(rows) == jd.concat([first, second, third]).to_numpy()["x"].tolist()


@pytest.mark.parametrize("kind", ["subsets", "windows", "documents", "packed", "cached", "mapped"])
def test_sources_that_are_read_in_one_go_give_the_same_rows(tmp_path, kind):
    def source(number):
        documents = numbered_documents([3, 9, 1, 12, 5, 7] * (number + 1), 1000 * number + 1)
        path = write_megatron(tmp_path / str(number), documents)
        if kind == "subsets":
            return shared[number::3].filter(lambda row: row["x"] % 5)
        if kind == "cached":
            return jd.pack(jd.tokens(path).cache(tmp_path), 8, overlong="split")
        if kind == "mapped":
            return jd.pack(jd.tokens(path).map(dict), 8, overlong="split")
        if kind == "packed":
            return jd.pack(jd.tokens(path)[1:], 8, overlong="split")
        return jd.tokens(path, 4, eod=3)[1:] if kind == "windows" else jd.tokens(path)

    def batch(datasets):
        mixed = cloudpickle.loads(cloudpickle.dumps(jd.mix(datasets, [1, 2, 3])))
        return jd.Loader(mixed, 120, shuffle=True, sharding="host").batch_at(3)

    shared = numbers(0, 100)
    plain = [source(number) for number in range(3)]
    assert jd.mix(plain, [1, 2, 3]).source._merged
    assert_same(batch(plain), batch([each.map_batch(lambda rows: rows) for each in plain]))


@pytest.mark.parametrize(
    ("weights", "error", "message"),
    [
        ([1, -2], ValueError, "dataset 1 the weight -2"),
        ([1, float("nan")], ValueError, "dataset 1 the weight nan"),
        ([0, 0], ValueError, "all zero"),
        ({0: [1, 1], 9: [0, 0]}, ValueError, r"weights\[9\] are all zero"),
        ({5: [1, 1]}, ValueError, "start at row 0"),
        ({"web": 1, "code": 2}, TypeError, "by the same names"),
        ([1], ValueError, "1 numbers for 2 datasets"),
        (1, TypeError, "list of numbers"),
    ],
)
def test_bad_weights_are_refused(weights, error, message):
    with pytest.raises(error, match=message):
        jd.mix(sources(3, 3), weights)


def test_bad_sources_are_refused():
    def rows(width):
        return jd.from_arrays({"x": np.zeros((4, width), np.int64)})

    with pytest.raises(ValueError, match=r"'x' is int64\[\] in dataset 0 and missing in dataset 1"):
        jd.mix([numbers(0, 3), jd.from_arrays({"y": np.arange(3)})], [1, 1])
    with pytest.raises(ValueError, match=r"'x' is int64\[8\] in dataset 0 and int64\[9\]"):
        jd.mix([rows(8), rows(9)], [1, 1])
    with pytest.raises(ValueError, match="Dataset 1 is empty"):
        jd.mix(sources(3, 0), [1, 1])
    assert jd.mix(sources(3, 0), [1, 0])[4] == {"x": 1}
    with pytest.raises(ValueError, match="source_column='x'"):
        jd.mix(sources(3, 3), [1, 1], source_column="x")
    with pytest.raises(TypeError, match="list of datasets"):
        jd.mix(numbers(0, 3), [1])
    with pytest.raises(TypeError, match="endless"):
        len(jd.mix(sources(3), [1]))
    with pytest.raises(ValueError, match="from 0 up"):
        jd.mix(sources(3), [1]).sources_at([-1])


def named(*names):
    return {name: jd.from_arrays(np.arange(ord(name) - 90) + 100 * ord(name)) for name in names}


def first_rows(mixed, state=None, steps=6):
    loader = jd.Loader(mixed, 10, shuffle=True, sharding="host")
    if state:
        loader.set_state(state)
    return [row for _, batch in zip(range(steps), loader, strict=False) for row in batch.tolist()]


def test_by_name_the_order_of_the_datasets_changes_no_row():
    weights = {"a": 1, "b": 1, "c": 3}
    rows = first_rows(jd.mix(named(*"abc"), weights))
    assert first_rows(jd.mix(named(*"cab"), weights)) == rows
    assert [sum(row // 100 == ord(name) for row in rows) for name in "abc"] == [12, 12, 36]
    alone = first_rows(jd.mix(named("c"), {"c": 1}))
    assert [row for row in rows if row // 100 == ord("c")] == alone[:36]


def test_by_name_a_state_resumes_with_a_dataset_added_anywhere():
    loader = jd.Loader(jd.mix(named(*"ac"), {"a": 1, "c": 2}), 10, shuffle=True, sharding="host")
    loader.seek(2)
    schedule = {0: {"a": 1, "b": 0, "c": 2}, 40: {"a": 1, "b": 1, "c": 0}}
    grown = jd.mix(named(*"bca"), schedule)
    rest = first_rows(grown, loader.get_state(), 4)
    assert rest == first_rows(grown)[20:]
    assert rest[:10] == loader.batch_at(2).tolist()
    renamed = dict(zip("xy", named(*"ac").values(), strict=True))
    with pytest.raises(ValueError, match="other data"):
        first_rows(jd.mix(renamed, {"x": 1, "y": 2}), loader.get_state())
    swapped = dict(zip("ca", named(*"ac").values(), strict=True))
    with pytest.raises(ValueError, match="in dataset 'c' of the mix"):
        first_rows(jd.mix(swapped, {"a": 1, "c": 2}), loader.get_state())


def test_a_state_of_format_1_is_refused_once_the_datasets_have_names():
    states = json.loads((stored_loaders.FIXTURES / "release-0.2.0/states.json").read_text())
    state = states["mix, auto"]["state"]
    datasets = dict.fromkeys("ab", stored_loaders.numbers().random_map(stored_loaders.draw))
    mixed = jd.mix(datasets, {0: {"a": 1, "b": 3}, 50: {"a": 1, "b": 1}})
    with pytest.raises(ValueError, match="other data"):
        jd.Loader(mixed, 4, shuffle=True, seed=5, sharding="host").set_state(state)


def test_by_name_the_advice_for_one_datasets_state_has_the_names():
    loader = jd.Loader(named("a")["a"], 10, shuffle=True, sharding="host")
    loader.seek(2)
    with pytest.raises(ValueError, match=r"dataset 'a' alone.*=\{0: \{'b': 0, 'a': 1\}, 20:"):
        first_rows(jd.mix(named(*"ba"), {"a": 1, "b": 1}), loader.get_state())


@pytest.mark.parametrize("weights", [[1, 1], {"a": 1}, {"a": 1, "b": 1, "c": 1}, {0: [1, 1]}])
def test_by_name_each_dataset_needs_a_weight(weights):
    with pytest.raises(ValueError, match=r"a number for each of \['a', 'b'\]"):
        jd.mix(named(*"ab"), weights)


def test_by_name_errors_name_the_datasets():
    web, code = named("a")["a"], jd.from_arrays({"y": [1]})
    with pytest.raises(ValueError, match="in dataset 'web' and missing in dataset 'code'"):
        jd.mix({"web": web, "code": code}, {"web": 1, "code": 1})
    pets = {"cats": web.with_classes(["cat"]), "dogs": web.with_classes(["dog"])}
    with pytest.raises(ValueError, match="'cat' in dataset 'cats' and 'dog' in dataset 'dogs'"):
        jd.mix(pets, dict.fromkeys(pets, 1))


def test_lists_from_code_join_a_tables_ragged_columns(tmp_path):
    ids = pa.array([[1], [2, 3]], pa.list_(pa.int32()))
    pq.write_table(pa.table({"ids": ids, "tags": [["a"], []]}), tmp_path / "a.parquet")
    table = jd.parquet(tmp_path / "a.parquet")
    own = jd.from_source([{"ids": [], "tags": []}, {"ids": [4, 5], "tags": ["b", "c"]}])
    both = jd.concat([own, table])
    assert both[1] == own[1] and both.map(lambda row: type(row["ids"]) is list)[1]
    assert list(map(list, both.to_numpy()["tags"])) == [[], ["b", "c"], ["a"], []]
    padded = check_dataset(jd.pad(both.select("ids"), 2))
    assert_same(padded["ids"], np.int32([[0, 0], [4, 5], [1, 0], [2, 3]]))
    [batch] = jd.Loader(jd.mix([table, own], [1, 1], length=4), 4, sharding="host")
    assert sorted(row.tolist() for row in batch["ids"]) == [[], [1], [2, 3], [4, 5]]

    ids = table.select("ids")
    with pytest.raises(
        jd.DataError, match=r"holds \[0.5\], where another dataset has lists of int32"
    ):
        jd.concat([ids, jd.from_source([{"ids": [0.5]}])])
    with pytest.raises(jd.DataError, match=r"record 1, column 'ids': It holds \[2147483648\]"):
        jd.concat([ids, jd.from_source([{"ids": [1]}, {"ids": [2**31]}])]).to_numpy()
    bare = jd.concat([jd.from_source([[1], [2, 3]]), jd.from_arrays([[4], [5, 6]])])
    assert jd.pad(bare, 2).to_numpy()["tokens"].tolist() == [[1, 0], [2, 3], [4, 0], [5, 6]]
