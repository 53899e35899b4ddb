import sys
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from contract import assert_same
from jax import NamedSharding, P
from jax.sharding import AxisType

import jaxdata as jd
from jaxdata.runtime.jax_compat import enable_x64, single_device_sharding


def columns(size=100):
    return {
        "x": np.arange(size * 4, dtype=np.float32).reshape(size, 4),
        "y": np.arange(size),
        "name": np.array([f"row {i}" for i in range(size)]),
    }


def mesh(kind=AxisType.Auto):
    return jax.make_mesh((4, 2), ("data", "model"), (kind, kind))


def noisy(batch, key):
    rolled = jnp.roll(batch["x"], 1, axis=0)
    return {
        "x": rolled * 0.1 + jax.random.normal(key, rolled.shape),
        "hot": jax.nn.one_hot(batch["y"], 4),
    }


SHARDINGS = {
    "default": lambda: None,
    "device": lambda: jax.devices()[3],
    "single": lambda: single_device_sharding(jax.devices()[1]),
    "spec": lambda: P("rows"),
    "auto": lambda: NamedSharding(mesh(), P("data", "model")),
    "explicit": lambda: NamedSharding(mesh(AxisType.Explicit), P("data", "model")),
    "both axes": lambda: NamedSharding(mesh(), P(("model", "data"))),
    "replicated": lambda: NamedSharding(mesh(), P()),
    "by column": lambda: {"x": NamedSharding(mesh(), P("data", "model")), "y": P()},
}


@pytest.mark.parametrize("name", SHARDINGS)
@pytest.mark.parametrize("transform", [None, noisy])
def test_batches_and_spec_under_every_sharding(name, transform):
    settings = {"shuffle": True, "remainder": "pad", "transform": transform}
    reference = list(jd.Loader(columns(), 16, sharding=jax.devices()[0], **settings))
    loader = jd.Loader(columns(), 16, sharding=SHARDINGS[name](), **settings)
    spec, batches = loader.spec, list(loader)
    assert_same(batches, reference)
    assert spec.keys() == batches[0].keys()
    for column, leaf in batches[0].items():
        assert (leaf.shape, leaf.dtype) == (spec[column].shape, spec[column].dtype)
        assert getattr(leaf, "sharding", None) == spec[column].sharding


def test_where_columns_go():
    batch = jd.Loader(columns(), 16, remainder="pad").batch_at(0)
    assert [shard.data.shape for shard in batch["x"].addressable_shards] == [(2, 4)] * 8
    assert batch["x"].sharding.mesh.axis_types == (AxisType.Auto,)
    assert (batch["y"].dtype, batch["name"].dtype) == (np.int32, object)
    batch = jd.Loader(columns(), 20, sharding=SHARDINGS["explicit"]()).batch_at(0)
    assert (str(jax.typeof(batch["x"])), str(jax.typeof(batch["y"]))) == (
        "float32[20@data,4@model]",
        "int32[20@data]",
    )
    batch = jd.Loader(columns(), 20, sharding="host", transform=noisy).batch_at(0)
    assert {type(column) for column in batch.values()} == {np.ndarray}


def test_the_mesh_in_context_is_captured():
    line = jax.make_mesh((4,), ("rows",), devices=jax.devices()[:4])
    with jax.set_mesh(line):
        loader = jd.Loader(columns(), 4, transform=noisy)
    with jax.set_mesh(mesh()):
        assert loader.batch_at(0)["x"].sharding == NamedSharding(line, P("rows"))
        assert jd.Loader(columns(), 4, sharding=P("model")).batch_at(0)["x"].sharding.mesh == mesh()
        with pytest.raises(ValueError, match="say which one splits the rows"):
            jd.Loader(columns(), 4)


@pytest.mark.parametrize(
    "change",
    [
        lambda patch, client: patch.delitem(sys.modules, client.__name__),
        lambda patch, client: patch.setitem(sys.modules, client.__name__, object()),
        lambda patch, client: patch.setitem(
            sys.modules, client.__name__, SimpleNamespace(batched_device_put=lambda kind: None)
        ),
    ],
    ids=["no module", "no function", "other arguments"],
)
def test_public_jax_calls_alone_give_the_same_arrays(change, monkeypatch):
    def batches():
        return list(jd.Loader(columns(), 20, sharding=SHARDINGS["explicit"](), transform=noisy))

    with monkeypatch.context() as patch:
        patch.delattr(jax, "make_array_from_single_device_arrays")
        quick = batches()
    change(monkeypatch, sys.modules["jaxlib.xla_client"])
    with jax.transfer_guard("disallow"):
        public = batches()
    assert_same(public, quick)
    assert jax.typeof(public[0]["x"]) == jax.typeof(quick[0]["x"])


def beside(kind, transform, **settings):
    """A loader of 8 rows a batch, with something that goes around `transform`."""
    data = {"x": np.arange(128.0).reshape(16, 8), "y": np.arange(16)}
    data |= {"name": list("abcdefghijklmnop")} if kind == "text" else {}
    settings |= {"remainder": "pad" if kind == "mask" else "drop", "sharding": jax.devices()[0]}
    return jd.Loader(data, 8, transform=lambda batch, key: transform(batch), **settings)


@pytest.mark.parametrize("resident", [False, True])
@pytest.mark.parametrize(
    "transform",
    [
        lambda b: jax.tree.map(lambda column: column.repeat(4, 0), b),
        lambda b: {"x": b["x"][:1]},
        lambda b: b | {"x": b["x"].reshape(-1)},
        lambda b: {"renamed": b["x"].repeat(2, 0), "mean": b["x"].mean()},
    ],
)
def test_a_transform_changes_the_row_count_only_if_nothing_goes_around_it(transform, resident):
    for kind in ("text", "mask"):
        loader = beside(kind, transform, resident=resident)
        with pytest.raises(ValueError, match=r"given 8 rows.*with shape.*after the loader"):
            next(iter(loader))
        with pytest.raises(ValueError, match="given 8 rows"):
            _ = loader.spec
    with pytest.raises(ValueError, match="given 8 rows"):
        loader.scan(lambda carry, batch: (carry, None), None)
    expected = transform(beside("nothing", lambda b: b).batch_at(0))
    assert_same(beside("nothing", transform, resident=resident).batch_at(0), expected)
    _, scanned = beside("text", transform, resident=resident).scan(lambda c, b: (c, b), None)
    assert_same(jax.tree.map(lambda stack: stack[0], scanned), expected)


@pytest.mark.parametrize(
    "transform",
    [
        lambda b: jax.tree.map(lambda column: column.reshape(2, 4, *column.shape[1:]), b),
        lambda b: b | {"x": jnp.stack([b["x"], -b["x"]])},
        lambda b: {"x": jnp.tile(b["y"], (3, 1)).T, "y": jnp.tile(b["y"], (3, 1))},
        lambda b: b | {"counts": jnp.bincount(b["y"], length=16), "x": b["x"].mean()},
    ],
    ids=["microbatches", "views", "time-major", "statistics"],
)
def test_a_transform_may_move_its_rows_to_other_axes(transform):
    assert beside("text", transform).batch_at(0)["name"].tolist() == list("abcdefgh")
    assert beside("mask", transform).batch_at(0)["row_mask"].shape == (8,)


@pytest.mark.parametrize("shuffle", [True, jd.ShardShuffle(64)])
def test_speed_settings_change_no_byte(shuffle):
    dataset = jd.from_arrays(columns(300)).random_map(lambda e, rng: e | {"r": rng.random()})

    def batches(**speed):
        return list(jd.Loader(dataset, 16, shuffle=shuffle, epochs=3, **speed))

    reference = batches(threads=0, sharding=jax.devices()[0])
    for threads, prefetch in [(None, None), (1, 1), (2, 0), (3, 2), (8, 100)]:
        for sharding in (None, jax.devices()[0]):
            assert_same(batches(threads=threads, prefetch=prefetch, sharding=sharding), reference)


def test_transform_is_traced_once_and_its_key_follows_seed_and_step():
    traces = []

    def draw(batch, key):
        traces.append(1)
        return jax.random.bits(key, batch.shape)

    loader = jd.Loader(np.arange(80), 8, transform=draw, epochs=2)
    assert loader.spec.dtype == np.uint32
    drawn = [batch.tobytes() for batch in loader]
    assert len(traces) == 1
    for seed in (1, 2**32):
        drawn.append(jd.Loader(np.arange(80), 8, transform=draw, seed=seed).batch_at(0).tobytes())
    assert len(set(drawn)) == 22
    assert jd.Loader(np.ones(9), 8, transform=draw, shuffle=True).batch_at(3).tobytes() == drawn[3]


def test_host_columns_go_around_the_transform():
    nested = ({"text": ["a"] * 8, "n": np.arange(8)}, ["b"] * 8)

    def add(batch, key):
        assert (batch[0].keys(), batch[1]) == ({"n"}, None)
        return jax.tree.map(lambda n: n + 1, batch)

    inner, text = jd.Loader(nested, 8, transform=add).batch_at(0)
    assert (inner["n"][0], inner["text"][0], text[0]) == (1, "a", "b")


@pytest.mark.parametrize("sharding", [None, "host", 0])
def test_kept_and_donated_batches_change_nothing_else(sharding):
    data = np.arange(4096 * 64, dtype=np.float32).reshape(4096, 64)
    reused = np.empty((4096, 64), np.float32)

    class Reusing(jd.Dataset):
        def __len__(self):
            return len(data)

        def get_batch(self, indices):
            out = np.take(data, indices, axis=0, out=reused[: len(indices)])
            return {"a": out, "b": out}

    clear = jax.jit(lambda x: x * 0, donate_argnums=0)
    original = data.copy()
    for dataset in ({"a": data, "b": data}, Reusing()):
        where = jax.devices()[0] if sharding == 0 else sharding
        loader = jd.Loader(dataset, 64, sharding=where, threads=1, epochs=8, remainder="drop")
        kept = {}
        for step, batch in enumerate(loader):
            batch["a"].fill(0) if sharding == "host" else clear(batch["a"]).block_until_ready()
            assert_same(batch["b"], original[step % 64 * 64 :][:64])
            if step % 100 == 0:
                kept[step] = batch["b"]
        for step, batch in kept.items():
            assert_same(batch, original[step % 64 * 64 :][:64])
    assert_same(data, original)


@pytest.mark.parametrize(
    "value", [np.int64(2**31 + 5), np.int64(-(2**31) - 1), np.uint64(2**32), np.float64(1e300)]
)
def test_a_value_that_does_not_fit_fails_at_its_own_step(value):
    column = np.zeros(4000, value.dtype)
    column[3001] = value
    loader = jd.Loader({"id": column}, 8)
    with pytest.raises(jd.DataError, match=r"column 'id'.*does not fit.*jax_enable_x64"):
        list(loader)
    assert loader.step == 3001 // 8
    with enable_x64(True):
        assert_same(np.concatenate(list(jd.Loader(column, 1000))), column)


def test_dtypes_that_need_care():
    values = np.array([1.5, np.inf, np.nan, 2] * 2)
    given = {"wide": values, "big": values.astype(">f4"), "brain": values.astype(jnp.bfloat16)}
    for column in jd.Loader(given, 8).batch_at(0).values():
        assert_same(np.asarray(column, np.float64), values)


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        (
            {"batch_size": 100},
            ValueError,
            "100 cannot be split over the 8 devices of mesh axis 'data'. Use 96 or 104.",
        ),
        ({"remainder": "short"}, ValueError, 'last batch has 4 rows.*"pad"'),
        ({"batch_size": 0}, ValueError, "batch_size must be at least 1"),
        ({"batch_size": 8.0}, TypeError, "batch_size must be an integer"),
        ({"batch_size": 104, "remainder": "drop"}, ValueError, "leaves no batch"),
        ({"dataset": np.zeros((0, 2))}, ValueError, "empty"),
        ({"remainder": "fill"}, ValueError, "'wrap', 'pad', 'drop', 'short'"),
        ({"shuffle": 1000}, TypeError, "shuffle must be"),
        ({"sharding": "cpu"}, TypeError, "sharding must be"),
        ({"sharding": P("a", "b")}, ValueError, "no mesh is in context"),
        ({"sharding": {"x": None}}, ValueError, "no entry for column 'y'"),
        ({"sharding": P(None, "data")}, ValueError, "'x' has shape .* axis 1 cannot be split"),
        ({"sharding": {"z": None}, "transform": noisy}, ValueError, "an entry for 'z'"),
        ({"dataset": list("abcdefgh"), "resident": True}, ValueError, "column of numbers"),
        ({"seed": -1}, ValueError, "seed must be at least 0"),
        ({"dataset": {"row_mask": np.ones(8)}}, ValueError, "Rename"),
        (
            {"dataset": jd.from_source([np.ones(i % 2) for i in range(8)])},
            ValueError,
            r"\(0,\) in example 6.*Pad",
        ),
    ],
)
def test_bad_settings(settings, error, message):
    with pytest.raises(error, match=message):
        next(
            iter(
                jd.Loader(**{"dataset": columns(), "batch_size": 8, "remainder": "pad"} | settings)
            )
        )
