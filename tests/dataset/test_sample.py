import jax.numpy as jnp
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from contract import assert_same, check_dataset
from pictures import encode, photo
from web_server import WebServer

import jaxdata as jd
from jaxdata.order import decision
from jaxdata.runtime import budget

ROWS = jd.from_arrays({"x": np.arange(60), "y": -np.arange(60)})
WEIGHTS = np.random.default_rng(0).exponential(size=60) * (np.arange(60) % 7 > 0)
SAMPLE = jd.sample(ROWS, WEIGHTS, length=80)


def epochs_of(dataset, count, column="x", **settings):
    loader = jd.Loader(dataset, len(dataset), sharding="host", epochs=count, **settings)
    return np.array([batch[column] for batch in loader])


def noisy(example, rng):
    return example | {"noise": rng.random()}


@pytest.mark.parametrize(
    "dataset", [SAMPLE, SAMPLE[5:40], jd.concat([SAMPLE, ROWS]), SAMPLE.random_map(noisy)]
)
def test_the_contract(dataset):
    check_dataset(dataset)


@pytest.mark.parametrize("seed", range(6))
def test_counts_are_near_their_shares_in_each_epoch_and_right_on_average(seed):
    rng = np.random.default_rng(seed)
    size, length = rng.integers(1, 61), int(rng.integers(1, 200))
    weights = rng.pareto(1, size) * (rng.random(size) < 0.7) * 10.0 ** rng.integers(-300, 300)
    weights[rng.integers(size)] = weights.max() or 1
    drawn = epochs_of(jd.sample(ROWS[:size], weights, length=length), 400, seed=seed)
    counts = np.array([np.bincount(epoch, minlength=size) for epoch in drawn])
    shares = weights / weights.sum() * length
    assert np.abs(counts - shares).max() < 2 and not counts[:, weights == 0].any()
    np.testing.assert_allclose(counts.mean(axis=0), shares, atol=0.15)


@pytest.mark.parametrize(
    "ones", [[1] * 60, np.ones(60, bool), np.full(60, 1e308), jnp.full(60, 0.3, jnp.bfloat16)]
)
def test_equal_weights_give_each_row_once(ones):
    assert (np.sort(epochs_of(jd.sample(ROWS, ones), 3)) == np.arange(60)).all()


def test_periodic_data_does_not_fall_in_step_with_the_draws():
    odd = (epochs_of(jd.sample(ROWS, np.ones(60), length=30), 20) % 2).mean(axis=1)
    assert odd.min() > 0.1 and odd.max() < 0.9


def test_without_a_shuffle_sorted_classes_are_mixed_and_epochs_differ():
    labels = np.repeat([0, 1], [3900, 100])
    rows = jd.from_arrays({"x": np.arange(4000)})
    balanced = jd.sample(rows, 1 / np.bincount(labels)[labels])
    first, second = epochs_of(balanced, 2)
    assert np.abs(labels[first].reshape(-1, 200).mean(axis=1) - 0.5).max() < 0.15
    for other in (second, first[::-1], np.roll(first, 1), epochs_of(balanced, 1, seed=1)[0]):
        assert (first == other).mean() < 0.02
    assert set(first) != set(second)


def test_samples_of_other_rows_draw_apart_and_those_of_the_same_weights_alike():
    def drawn(weights):
        return jd.sample(jd.from_arrays(np.arange(len(weights))), weights, length=500).to_numpy()

    uneven = np.tile(WEIGHTS, 10)
    for other in (np.ones(2000), uneven):
        assert abs(np.corrcoef(drawn(np.ones(600)), drawn(other))[0, 1]) < 0.2
    assert_same(drawn(uneven / 3), drawn(uneven))


def test_repeats_have_their_own_draws():
    only_one = np.arange(60) == 3
    before, after = ROWS.random_map(noisy), jd.sample(ROWS, only_one).random_map(noisy)
    for dataset in (jd.sample(before, only_one), after):
        assert len(np.unique(epochs_of(dataset, 2, "noise"))) == 120


def test_an_index_names_one_record_in_an_epoch_however_it_is_reached():
    class Reversed(jd.Dataset):
        def __len__(self):
            return 80

        def get_batch(self, indices):
            return SAMPLE.get_batch(79 - indices)

    expected = epochs_of(SAMPLE, 2, seed=3)
    assert_same(epochs_of(SAMPLE.select("x"), 2, seed=3), expected)
    assert_same(epochs_of(SAMPLE.subset([4, 4, 9]), 2, seed=3), expected[:, [4, 4, 9]])
    assert_same(epochs_of(Reversed(), 2, seed=3), expected[:, ::-1])


@pytest.mark.parametrize("shuffle", [False, True])
def test_in_a_mix_it_keeps_its_weights_and_its_locations(shuffle):
    mixed = jd.mix([SAMPLE, jd.sample(ROWS, np.arange(60) == 7)], [1, 1])
    loader = jd.Loader(mixed, 160, shuffle=shuffle, seed=2, sharding="host")
    first, later = (loader.batch_at(step)["x"] for step in (0, 5))
    assert (first == 7).sum() == 80 and WEIGHTS[first[first != 7]].all()
    assert sorted(first) != sorted(later)
    assert [row.record for [row] in loader.locate(5)] == later.tolist()


def test_a_loaders_repeats_are_of_one_record():
    loader = jd.Loader(SAMPLE.random_map(noisy), 16, repeats=4, shuffle=True, sharding="host")
    batch = loader.batch_at(31)
    assert not np.ptp(batch["x"].reshape(4, 4), axis=1).any() and len(set(batch["noise"])) == 16


def test_a_stand_in_is_good_in_every_epoch():
    files = [encode(photo(4, 4), "PNG") if number % 2 else b"bad" for number in range(10)]
    sample = jd.sample(jd.from_arrays({"image": files, "x": np.arange(10)}), np.ones(10))
    decoded = jd.decode_images(sample, 4, on_error="substitute")
    drawn, found = epochs_of(sample, 8), epochs_of(decoded, 8)
    assert (found % 2).all() and (found == drawn)[drawn % 2 == 1].all()
    single = jd.Loader(decoded, 2, sharding="host", epochs=8)
    assert_same(np.concatenate([single.batch_at(step)["x"] for step in range(40)]), found.ravel())


def test_a_state_resumes_and_notices_other_weights():
    def loader(weights, **settings):
        dataset = jd.sample(ROWS, weights, length=80)
        return jd.Loader(dataset, 16, shuffle=True, epochs=3, sharding="host", **settings)

    saved, resumed = loader(WEIGHTS), loader(WEIGHTS * 4, processes=2)
    saved.seek(7)
    resumed.set_state(state := saved.get_state())
    assert_same(list(resumed), list(saved))
    resumed.close()
    with pytest.raises(ValueError, match="data"):
        loader(WEIGHTS + 1e-6 * (np.arange(60) == 20)).set_state(state)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jd.sample(ROWS, WEIGHTS - 0.5), r"weights\[0\] is -0.5"),
        (lambda: jd.sample(ROWS, [1] * 59 + [np.nan]), r"weights\[59\] is nan"),
        (lambda: jd.sample(ROWS, [np.inf] * 60), "finite"),
        (lambda: jd.sample(ROWS, np.zeros(60)), "above 0"),
        (lambda: jd.sample(ROWS[:0], []), "above 0"),
        (lambda: jd.sample(ROWS, [1, 2]), r"class_weights\[labels\]"),
        (lambda: jd.sample(ROWS, "y"), "real numbers"),
        (lambda: jd.sample(ROWS, WEIGHTS, length=0), "length must be at least 1"),
        (lambda: jd.sample(ROWS, WEIGHTS, length=2**60), "length must be under"),
        (lambda: jd.sample(jd.mix([ROWS], [1]), WEIGHTS), "endless"),
        (lambda: jd.sample(SAMPLE[:60], WEIGHTS), "Sample once"),
        (lambda: SAMPLE.select("x").split([0.5, 0.5]), "Split first"),
        (lambda: SAMPLE.cache(), "cache would freeze"),
        (lambda: jd.from_source(list_like(SAMPLE)).cache(), "cache would freeze"),
        (lambda: SAMPLE.filter(bool), "filter would freeze"),
        (lambda: jd.pack(SAMPLE.map(lambda row: {"t": np.arange(3)}), 8), "pack would freeze"),
        (lambda: jd.Loader(SAMPLE, 8, resident=True), "would freeze"),
    ],
)
def test_mistakes(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def list_like(dataset):
    methods = {"__len__": lambda _: len(dataset), "__getitem__": lambda _, i: dataset[i]}
    return type("Wrapped", (), methods)()


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """24 MB in each format."""
    folder, rng = tmp_path_factory.mktemp("rows"), np.random.default_rng(0)
    for number in range(6):
        x, filler = np.arange(1000) + 1000 * number, [rng.bytes(4000) for _ in range(1000)]
        table = pa.table({"x": x, "filler": filler})
        pq.write_table(table, folder / f"{number}.parquet", row_group_size=100)
        np.repeat(x.astype(np.int32), 1000).tofile(folder / f"{number}.bin")
    return folder


def open_files(place, ending):
    names = [f"{place}/{number}.{ending}" for number in range(6)]
    if ending == "parquet":
        return jd.parquet(names)
    return jd.tokens(names, 1000, dtype="int32").map_batch(lambda b: {"x": b["inputs"][:, 0]})


@pytest.mark.parametrize("ending", ["bin", "parquet"])
@pytest.mark.parametrize(("is_large", "shuffle"), [(False, True), (True, False), (True, True)])
def test_an_epoch_fetches_little_more_than_the_data(files, monkeypatch, ending, is_large, shuffle):
    with budget.lock:  # The caches of earlier tests claim the budget until a whole round passes.
        budget._end_round()
        budget._end_round()
    if is_large:
        monkeypatch.setenv("JAXDATA_READ_CACHE_MIB", "12")
        monkeypatch.setattr(decision, "RANDOM_ACCESS_BYTES", 1 << 20)
        monkeypatch.setattr(decision, "_STREAMS", 4)
        monkeypatch.setattr(decision, "_BUFFER_BYTES", 1 << 20)
    weights = np.where(np.arange(5000) // 500 % 5, 1, 4)
    rows = np.random.default_rng(0).permutation(5999)[:5000] if shuffle else np.arange(5000)
    with WebServer(files) as server:
        sample = jd.sample(open_files(server.url, ending).subset(rows), weights)
        loader = jd.Loader(sample, 40, shuffle=shuffle, sharding="host")
        drawn = np.concatenate([batch["x"] for batch in loader])
        assert server.bytes_sent < 1.5 * 24e6 and len(server.requests) < 500
    counts = np.bincount(drawn, minlength=6000)[rows]
    assert counts.sum() == 5000 and np.abs(counts - weights * 5000 / weights.sum()).max() < 2


def test_large_data_keeps_its_rows_under_select_and_warns_of_many_repeats(
    files, monkeypatch, caplog
):
    monkeypatch.setattr(decision, "RANDOM_ACCESS_BYTES", 1 << 20)
    table = open_files(files, "parquet")
    sample = jd.sample(table, np.arange(6000) % 3, length=300)
    assert_same(epochs_of(sample.select("x"), 2), epochs_of(sample, 2))
    check_dataset(sample[:50])
    assert not caplog.records
    jd.sample(table, np.arange(6000) % 100 == 0)
    assert "comes 100 times" in caplog.text
