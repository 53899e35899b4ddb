import itertools
import json

import jax
import numpy as np
import pytest
from contract import assert_same
from crews import InProcess
from token_files import write_megatron

import jaxdata as jd
from jaxdata.order import bucket_order
from jaxdata.views.buckets.lengths import best_borders

LENGTHS, SIZES = [4, 12, 40], [32, 16, 8]
SHUFFLES = [False, True, jd.StreamShuffle(64, 4), jd.ShardShuffle(64, 4)]


def lengths_for(size, seed=0):
    return np.minimum(np.random.default_rng(seed).geometric(0.12, size), 40)


def sentences(size=301, seed=0):
    """Example i has the token i + 1, some number of times."""
    tokens = [[i + 1] * n for i, n in enumerate(lengths_for(size, seed))]
    return jd.from_arrays({"tokens": tokens, "id": np.arange(size)})


def on_host(dataset, batch_size=SIZES, **settings):
    return jd.Loader(dataset, batch_size, sharding="host", **settings)


def ids_of(batches):
    return np.concatenate([b["id"][b.get("row_mask", slice(None))] for b in batches])


@pytest.fixture(autouse=True)
def short_stretches(monkeypatch):
    monkeypatch.setattr(bucket_order, "_STRETCH", 64)


@pytest.mark.parametrize("shuffle", SHUFFLES)
@pytest.mark.parametrize("remainder", ["pad", "short"])
def test_an_epoch_has_each_example_once_in_its_shortest_bucket(shuffle, remainder):
    lengths = lengths_for(301)
    loader = on_host(jd.buckets(sentences(), LENGTHS), shuffle=shuffle, remainder=remainder)
    for _ in range(2):
        first, count = loader.step * bool(shuffle), len(loader)
        batches = list(loader)
        assert len(batches) == count
        assert sorted(ids_of(batches)) == list(range(301))
        for step, batch in enumerate(batches, first):
            own, (height, width) = lengths[batch["id"]], batch["tokens"].shape
            assert set(np.searchsorted(LENGTHS, own)) == {LENGTHS.index(width)}
            assert height == SIZES[LENGTHS.index(width)] or remainder == "short"
            assert batch["tokens_length"].tolist() == own.tolist()
            expected = (np.arange(width) < own[:, None]) * (batch["id"][:, None] + 1)
            assert batch["tokens"].tolist() == expected.tolist()
            assert loader.indices_at(step).tolist() == batch["id"].tolist()
            assert loader.locate(step) == [[(None, index)] for index in batch["id"]]


@pytest.mark.parametrize("seed", range(8))
def test_under_wrap_each_bucket_goes_through_whole_epochs(seed):
    rng = np.random.default_rng(seed)
    size, sizes = int(rng.integers(1, 200)), rng.integers(1, 30, 3).tolist()
    dataset = jd.buckets(sentences(size, seed), {"tokens": LENGTHS})
    batches = list(on_host(dataset, sizes, shuffle=SHUFFLES[seed % 4], remainder="wrap", epochs=3))
    for number, width in enumerate(LENGTHS):
        members = np.flatnonzero(np.searchsorted(LENGTHS, lengths_for(size, seed)) == number)
        own = [batch for batch in batches if batch["tokens"].shape[1] == width]
        assert len(members) == dataset.counts[number]
        assert len(own) == -(-3 * len(members) // sizes[number])
        if own:
            epochs = ids_of(own)[: 3 * len(members)].reshape(3, -1)
            assert np.sort(epochs).tolist() == [members.tolist()] * 3


def test_buckets_are_spread_evenly_even_if_the_data_is_sorted_by_length():
    dataset = sentences(3000).subset(lengths_for(3000).argsort())
    loader = on_host(jd.buckets(dataset, LENGTHS), remainder="pad")
    widths = np.array([batch["tokens"].shape[1] for batch in loader])
    for width in LENGTHS:
        so_far = np.cumsum(widths == width)
        assert abs(so_far - so_far[-1] * np.arange(1, len(widths) + 1) / len(widths)).max() < 2


def jitter(example, rng):
    return example | {"noise": rng.random(dtype=np.float32)}


@pytest.mark.parametrize("shuffle", SHUFFLES[1:3])
@pytest.mark.parametrize("repeats", [1, 2])
def test_every_step_resumes_and_replays(shuffle, repeats):
    def make(**speed):
        dataset = jd.buckets(sentences(101), LENGTHS).random_map(jitter)
        return on_host(dataset, shuffle=shuffle, epochs=2, repeats=repeats, **speed)

    loader, batches = make(threads=3), []
    states = [loader.get_state()]
    for batch in loader:
        batches.append(batch)
        states.append(json.loads(json.dumps(loader.get_state())))
    assert_same(list(make(workers=InProcess(3))), batches)
    assert_same([loader.batch_at(step) for step in range(len(batches))], batches)
    for step, state in enumerate(states):
        resumed = make(threads=0)
        resumed.set_state(state)
        assert len(resumed) == len(batches) - step
        assert_same(list(itertools.islice(resumed, 2)), batches[step : step + 2])


def test_a_state_of_other_buckets_is_refused():
    state = on_host(jd.buckets(sentences(), LENGTHS), shuffle=True).get_state()
    for dataset, sizes, message in [
        (jd.buckets(sentences(), [5, 12, 40]), SIZES, "other buckets"),
        (jd.buckets(sentences(), LENGTHS), [32, 16, 16], r"batch_size \[32, 16, 8\]"),
        (sentences(), 32, "with buckets"),
    ]:
        with pytest.raises(ValueError, match=message):
            on_host(dataset, sizes, shuffle=True).set_state(state)


def test_a_transform_is_traced_once_for_each_bucket_and_specs_foretell_it():
    traced = []

    def add_noise(batch, key):
        traced.append(batch["tokens"].shape)
        return batch | {"noise": jax.random.uniform(key, batch["id"].shape)}

    dataset = jd.buckets(sentences(), LENGTHS)
    loader = jd.Loader(dataset, SIZES, shuffle=True, remainder="pad", epochs=9, transform=add_noise)
    specs, batches = loader.specs, list(loader)
    assert traced == list(zip(SIZES, LENGTHS, strict=True))
    assert loader.batch_size == SIZES
    for batch in batches[:20]:
        assert specs[LENGTHS.index(batch["tokens"].shape[1])] == jax.tree.map(
            lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=a.sharding), batch
        )
    assert_same([loader.batch_at(step) for step in range(len(batches))], batches)
    with pytest.raises(ValueError, match=r"loader\.specs"):
        loader.spec  # noqa: B018


def test_scan_counts_each_example_once():
    def count(total, batch):
        return total + (batch["tokens_length"] * batch["row_mask"]).sum(), None

    loader = jd.Loader(jd.buckets(sentences(), [8, 40]), 32, remainder="pad")
    assert loader.scan(count, 0)[0] == lengths_for(301).sum()


@pytest.mark.parametrize("failing", ["read", "transfer"])
def test_an_error_comes_at_its_own_step(failing):
    def spoil(example):
        if example["id"] == 2000 and failing == "read":
            raise KeyError("spoilt")
        return example | {"big": np.int64(example["id"] == 2000) << 40}

    dataset = jd.buckets(sentences(3000), LENGTHS)
    step = next(n for n, b in enumerate(on_host(dataset, remainder="pad")) if 2000 in b["id"])
    loader = jd.Loader(dataset.map(spoil), SIZES, remainder="pad")
    with pytest.raises(KeyError if failing == "read" else jd.DataError):
        list(loader)
    assert loader.step == step


def test_views_that_keep_rows_may_follow(tmp_path):
    dataset, settings = jd.buckets(sentences(), LENGTHS), {"shuffle": True, "remainder": "pad"}
    batches = list(on_host(dataset, **settings))
    for same in [
        dataset.map(dict),
        dataset.map_batch(dict),
        dataset.select("tokens", "tokens_length", "id"),
        jd.buckets(sentences().cache(tmp_path), LENGTHS),
    ]:
        assert_same(list(on_host(same, **settings)), batches)
    assert_same(ids_of(on_host(dataset.select("id"), **settings)), ids_of(batches))
    assert sorted(ids_of(on_host(dataset[7::3]))) == list(range(7, 301, 3))
    assert sorted(ids_of(on_host(dataset.filter(lambda row: row["id"] < 9)))) == list(range(9))
    assert dataset[5]["tokens"].shape == (LENGTHS[np.searchsorted(LENGTHS, lengths_for(301)[5])],)


def test_buckets_of_a_mix_hold_its_rows():
    mixed = jd.mix([sentences(50), sentences(70, 1)], [1, 3], length=80)
    found = ids_of(on_host(jd.buckets(mixed[:], 3), 8, shuffle=True, remainder="short"))
    assert sorted(found) == sorted(mixed.to_numpy()["id"])
    whole = jd.mix([sentences(50), sentences(70, 1)], [1, 3], length=200)
    assert sum(jd.buckets(whole, 3).counts) == 200


def test_token_files_give_their_lengths(tmp_path):
    write_megatron(tmp_path / "x", [np.arange(n) + 1 for n in lengths_for(50)])
    dataset = jd.buckets(jd.tokens(tmp_path / "x.bin"), LENGTHS)
    found = np.concatenate([batch["tokens_length"] for batch in on_host(dataset)])
    assert sorted(found) == sorted(lengths_for(50))


def test_each_column_gets_lengths_of_its_own():
    sound = [[0.5] * 100 * n for n in (1, 2, 3, 9, 10)]
    dataset = jd.from_arrays({"sound": sound, "words": [[1] * n for n in (2, 1, 3, 4, 7)]})

    def shapes(lengths):
        specs = on_host(jd.buckets(dataset, lengths), 1).specs
        return [(spec["sound"].shape[1], spec["words"].shape[1]) for spec in specs]

    assert shapes(2) == [(300, 3), (1000, 7)]
    assert shapes({"sound": [300, 1000], "words": [2, 8]}) == [(300, 2), (1000, 8)]
    assert jd.buckets(dataset, {"sound": [300, 1000], "words": [2, 8]}).counts == [2, 3]
    assert jd.buckets(dataset, 2).lengths == [300, 1000]


def test_datasets_of_other_shapes_are_buckets():
    def pictures(first, count, *shape):
        ids = np.arange(first, first + count)
        return jd.from_arrays({"image": np.ones((count, *shape), np.uint8), "id": ids})

    dataset = jd.buckets([pictures(0, 50, 4, 4), pictures(0, 0, 1, 1), pictures(50, 21, 2, 8)])
    batches = list(jd.Loader(dataset, [16, 8, 8], shuffle=True, remainder="pad"))
    assert [batch["image"].shape[1] for batch in batches] == [4, 2, 4, 2, 4, 2, 4]
    assert sorted(ids_of(jax.device_get(batches))) == list(range(71))
    assert dataset.counts == [50, 0, 21]


def waste(lengths, borders):
    return np.asarray(borders)[np.searchsorted(borders, lengths)].sum() - lengths.sum()


@pytest.mark.parametrize("seed", range(6))
def test_chosen_lengths_are_the_best_possible(seed):
    lengths = np.random.default_rng(seed).integers(0, 14, 30)
    others = itertools.combinations(range(1, lengths.max()), 2)
    least = min(waste(lengths, [*each, lengths.max()]) for each in others)
    assert waste(lengths, best_borders(lengths, 3)) == least


@pytest.mark.parametrize("scale", [30, 3000, 300_000])
def test_chosen_lengths_waste_less_than_powers_of_two_or_quantiles(scale):
    lengths = np.ceil(np.random.default_rng(0).lognormal(0, 0.8, 20_000) * scale).astype(np.uint32)
    chosen, longest = best_borders(lengths, 8), int(lengths.max())
    powers = np.minimum((1 << longest.bit_length()) >> np.arange(8)[::-1], longest)
    quantiles = np.quantile(lengths, np.arange(1, 9) / 8, method="higher")
    assert len(chosen) == 8
    assert waste(lengths, chosen) < 0.9 * min(waste(lengths, powers), waste(lengths, quantiles))


def bucketed():
    return jd.buckets(sentences(), LENGTHS)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: jd.buckets(sentences(), [4, 20]), r"longer in column 'tokens' than the last"),
        (lambda: jd.buckets(sentences(), [40, 4]), "must rise"),
        (lambda: jd.buckets(sentences(), []), "one length a bucket"),
        (lambda: jd.buckets(sentences(), 0), "at least 1"),
        (lambda: jd.buckets(sentences(), 999), "too many"),
        (lambda: jd.buckets(sentences()), "needs lengths"),
        (lambda: jd.buckets(sentences().select("id"), 2), "no ragged column"),
        (lambda: jd.buckets(sentences().random_map(jitter), 2), "random step"),
        (lambda: jd.buckets(jd.mix([sentences()], [1]), 2), "endless"),
        (lambda: jd.buckets([sentences(), sentences().select("id")]), "'tokens' is .* missing"),
        (lambda: jd.buckets([bucketed()]), "buckets of its own"),
        (lambda: jd.Loader(bucketed(), [32, 12, 8], shuffle=True), "12 of bucket 1 .* 8 or 16"),
        (lambda: jd.Loader(bucketed(), SIZES), 'of bucket 1 has .* remainder="pad"'),
        (lambda: jd.Loader(bucketed(), [32, 16]), "2 sizes for 3 buckets"),
        (lambda: jd.Loader(bucketed(), 128, remainder="drop"), "no batch of bucket"),
        (lambda: jd.Loader(sentences(), SIZES), "only jd.buckets"),
        (lambda: jd.Loader(bucketed(), 8, resident=True), "neither buckets"),
        (lambda: jd.Loader(jd.concat([bucketed()] * 2), 8), "concat cannot follow"),
        (lambda: jd.Loader(bucketed().cache(), 8), "cache cannot follow"),
        (lambda: jd.Loader(jd.mix([bucketed()] * 2, [1, 1]), 8), "mix cannot follow"),
        (lambda: jd.buckets(jd.mix([sentences()], [1], length=300), 2), "first 300 of dataset 0"),
        (lambda: jd.buckets(jd.sample(sentences(), np.ones(301)), 2), "Sample each"),
        (lambda: jd.Loader(jd.sample(bucketed(), np.ones(301)), 8), "Sample each"),
        (lambda: jd.Loader(bucketed().map(dict, on_error="substitute"), 8), "on_error.* cannot"),
        (lambda: jd.Loader(bucketed(), [8, 8, 2], repeats=4), "no room for repeats=4"),
        (lambda: jd.buckets({"tokens": [[1], [2, 3]]}, 2), "jd.from_arrays"),
        (lambda: jd.buckets([sentences()], 2), "leave lengths out"),
    ],
)
def test_bad_settings_are_refused_at_once(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_each_stretch_of_the_order_is_computed_once(monkeypatch):
    computed, compute = [], bucket_order.BucketOrder._new_stretch
    monkeypatch.setattr(
        bucket_order.BucketOrder, "_new_stretch", lambda *a: computed.append(a[1:]) or compute(*a)
    )
    loader = on_host(jd.buckets(sentences(), LENGTHS), shuffle=True, remainder="short", threads=0)
    for step in range(len(loader)):
        loader.indices_at(step)
    assert computed == [(0, number) for number in range(5)]
