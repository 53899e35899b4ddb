import jax
import jraph
import numpy as np
import pytest
from contract import assert_same
from crews import InProcess
from jax import P
from tfrecord_files import framed

import jaxdata as jd
from jaxdata import features as F


def prompts(size=50):
    return jd.from_arrays({"id": np.arange(size), "text": [f"p{i}" for i in range(size)]})


def jitter(example, rng):
    return example | {"noise": rng.random(dtype=np.float32)}


def on_host(dataset, batch_size, **settings):
    return jd.Loader(dataset, batch_size, sharding="host", **settings)


@pytest.mark.parametrize("remainder", ["wrap", "pad", "drop", "short"])
@pytest.mark.parametrize("shuffle", [False, True, jd.StreamShuffle(16)])
def test_repeats_are_the_plain_batches_with_each_row_repeated(shuffle, remainder):
    settings = {"shuffle": shuffle, "remainder": remainder, "epochs": 2}
    once, loader = on_host(prompts(), 8, **settings), on_host(prompts(), 24, repeats=3, **settings)
    assert len(loader) == len(once)
    assert_same(list(loader), jax.tree.map(lambda column: column.repeat(3), list(once)))
    assert loader.locate(6) == [row for row in once.locate(6) for _ in range(3)]


VIEWS = {
    "map": lambda: prompts().random_map(jitter),
    "mix": lambda: jd.mix([prompts().random_map(jitter)] * 2, [1, 2], length=40),
    "subset": lambda: prompts().random_map(jitter).subset([3, 3, 4, *range(20)]),
    "source": lambda: jd.from_source(list(prompts())).random_map(jitter),
}


@pytest.mark.parametrize("view", VIEWS)
def test_each_repeat_has_its_own_draws_however_it_is_read(view):
    def make(**speed):
        return on_host(VIEWS[view](), 16, repeats=4, shuffle=True, **speed)

    batches = list(make(threads=3))
    noise = np.concatenate([batch["noise"] for batch in batches])
    assert len(set(noise)) == len(noise)
    assert all(len(set(group)) == 1 for batch in batches for group in batch["text"].reshape(4, 4))
    assert_same(list(make(threads=0)), batches)
    assert_same(list(make(workers=InProcess(3))), batches)


def test_a_repeated_record_is_read_once_and_a_bad_one_is_masked_each_time(tmp_path):
    records = list(jd.tfrecord(jd.write_tfrecord(prompts(8).select("id"), tmp_path / "good")))
    records[5] = b"junk"
    (tmp_path / "bad").write_bytes(framed(records))
    dataset = jd.tfrecord(tmp_path / "bad", {"id": F.Fixed((), "int64")}, on_error="substitute")
    once, thrice = (on_host(dataset, 8 * n, repeats=n, remainder="pad") for n in (1, 3))
    assert_same(list(thrice), jax.tree.map(lambda column: column.repeat(3), list(once)))
    assert thrice.batch_at(0)["row_mask"].sum() == 21
    assert thrice.stats.bytes_used == once.stats.bytes_used


def test_ragged_repeats_share_no_memory():
    [batch] = on_host({"tokens": [[1], [2, 3]]}, 4, repeats=2)
    batch["tokens"][0][:] = 9
    assert [row.tolist() for row in batch["tokens"]] == [[9], [1], [2, 3], [2, 3]]


def test_a_ragged_column_stays_ragged_where_repeats_pass_from_map_to_map():
    plain = jd.from_arrays({"tokens": [[1, 2], [3, 4], [5]]})
    dataset = jd.concat([plain, plain.map(dict)]).map(dict)
    assert on_host(dataset, 4, repeats=2).batch_at(0)["tokens"].shape == (4,)


def test_repeats_resume_with_another_batch_size_but_not_another_count():
    loader = on_host(prompts(), 16, repeats=2, shuffle=True)
    ids = np.concatenate([batch["id"] for batch in loader])
    loader.seek(2)
    resumed = jd.Loader(prompts(), 8, repeats=2, shuffle=True, resident=True)
    resumed.set_state(loader.get_state())
    assert next(iter(resumed))["id"].tolist() == ids[32:40].tolist()
    with pytest.raises(ValueError, match="repeats 2"):
        on_host(prompts(), 16, shuffle=True).set_state(loader.get_state())


def graph(number):
    nodes = 1 + number % 5
    return jraph.GraphsTuple(
        nodes=np.full((nodes, 3), number, np.float32),
        edges=None,
        senders=np.arange(nodes - 1),
        receivers=np.arange(1, nodes),
        globals=np.array([number]),
        n_node=np.array([nodes]),
        n_edge=np.array([nodes - 1]),
    )


def graphs(size=40):
    return jd.from_source(list(map(graph, range(size))))


def joined(examples):
    count = len(examples)
    return jraph.pad_with_graphs(jraph.batch_np(examples), 5 * count + 1, 4 * count, count + 1)


def described(batch):
    return jax.tree.map(
        lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=a.sharding), batch
    )


def narrowed(batch):
    return jax.tree.map(lambda a: a.astype(a.dtype.str[:2] + "4"), batch)


@pytest.mark.parametrize("transform", [None, lambda batch, key: batch])
def test_groups_are_collated_apart_and_stacked(transform):
    settings = {"shuffle": True, "remainder": "pad", "transform": transform}
    loader = jd.Loader(graphs(), 16, collate=joined, groups=8, **settings)
    batches = list(loader)
    for step, (batch, _) in enumerate(batches):
        groups = [joined(list(map(graph, ids))) for ids in loader.indices_at(step).reshape(8, 2)]
        assert_same(batch, narrowed(jax.tree.map(lambda *a: np.stack(a), *groups)))
        assert batch.nodes.sharding.spec == P("data")
    real = [np.asarray(batch.globals)[:, :2][mask] for batch, mask in jax.device_get(batches)]
    assert sorted(np.concatenate(real)) == list(range(40))
    assert loader.spec == described(batches[0])
    again = jd.Loader(graphs(), 16, collate=joined, groups=8, workers=InProcess(2), **settings)
    assert_same(list(again), batches)


@pytest.mark.parametrize("transform", [None, lambda batch, key: batch])
def test_without_groups_rows_are_split_and_other_axes_replicated(transform):
    def collate(examples):
        ids = np.concatenate([each.globals for each in examples])
        return {"graph": joined(examples), "id": ids, "largest": int(ids.max()), "names": ["a"]}

    loader = jd.Loader(graphs(), 16, collate=collate, remainder="pad", transform=transform)
    batch = next(iter(loader))
    assert_same(batch["graph"], narrowed(joined(list(map(graph, range(16))))))
    assert (batch["largest"], batch["names"].tolist()) == (15, ["a"])
    assert batch["id"].sharding.spec == batch["row_mask"].sharding.spec == P("data")
    assert batch["graph"].n_node.sharding.is_fully_replicated
    assert jax.tree.map(np.shape, loader.spec) == jax.tree.map(np.shape, batch)


@pytest.mark.parametrize("groups", [None, 8])
def test_scan_takes_collated_batches(groups):
    loader = jd.Loader(graphs(), 8, collate=joined, groups=groups)
    assert loader.scan(lambda total, batch: (total + batch.globals.sum(), None), 0)[0] == 780


def test_collate_may_pad_each_batch_to_its_longest_and_gets_repeats_and_buckets():
    def to_longest(examples):
        longest = max(each["tokens_length"] for each in examples)
        return np.stack([each["tokens"][:longest] for each in examples])

    dataset = jd.buckets(jd.from_arrays({"tokens": [[n] * n for n in (1, 2, 5, 6)]}), [4, 8])
    short, long = on_host(dataset, 4, collate=to_longest, repeats=2)
    assert short.tolist() == [[1, 0], [1, 0], [2, 2], [2, 2]]
    assert long.shape == (4, 6)


def test_a_collate_function_that_works_in_place_leaves_the_data_alone():
    def spoil(examples):
        for each in examples:
            each.nodes[...] += 1
        return examples[0].nodes

    loader = on_host(graphs(), 4, collate=spoil, repeats=2)
    assert [loader.batch_at(0).tolist() for _ in range(2)] == [[[1, 1, 1]]] * 2


def test_prefetch_places_a_batch_with_any_axes():
    batch = joined(list(map(graph, range(8))))
    [placed] = jd.prefetch([batch])
    assert_same(placed, narrowed(batch))
    assert all(array.sharding.is_fully_replicated for array in jax.tree.leaves(placed))
    [placed] = jd.prefetch([batch._asdict()], {"senders": P("data")})
    assert placed["senders"].sharding.spec == P("data")
    [placed] = jd.prefetch([{"x": np.arange(8), "scale": 2.0}])
    assert (placed["x"].sharding.spec, placed["scale"]) == (P("data"), 2)


def test_a_sharding_for_no_array_of_such_a_batch_is_refused():
    misspelt = {"node": P("data")}
    with pytest.raises(ValueError, match="entry for 'node'"):
        next(jd.prefetch([{"nodes": np.ones(16), "n_node": np.ones(3)}], misspelt))
    with pytest.raises(ValueError, match="entry for 'node'"):
        jd.Loader(graphs(), 8, collate=joined, sharding=misspelt).batch_at(0)


def test_groups_of_unequal_shapes_are_an_error_that_names_the_step():
    loader = jd.Loader(graphs(), 8, collate=jraph.batch_np, groups=8)
    with pytest.raises(ValueError, match=r"(?s)'nodes' as float32\[1, 3\] .* fixed size.*step 0"):
        next(iter(loader))


@pytest.mark.parametrize(
    ("batch_size", "settings", "message"),
    [
        (16, {"repeats": 3}, "repeats=3. Use 24"),
        (2, {"repeats": 4}, "For 2 examples in a batch, use 8"),
        (16, {"repeats": 0}, "at least 1"),
        (16, {"groups": 8}, "pass collate="),
        (16, {"collate": 3}, "must be a function"),
        (16, {"collate": joined, "groups": 4}, "groups=4 cannot be split over the 8 devices"),
        (24, {"collate": joined, "groups": 16}, "batch_size=24 .* groups=16. Use 16 or 32"),
        (32, {"collate": joined, "groups": 16}, "last batch has 8 rows"),
        (8, {"collate": joined, "resident": True}, "nor collate"),
    ],
)
def test_bad_settings_are_refused_at_once(batch_size, settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jd.Loader(graphs(), batch_size, **settings)
