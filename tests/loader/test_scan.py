import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from contract import assert_same
from jax import NamedSharding, P

import jaxdata as jd

DATA = {
    "x": np.random.default_rng(0).random((300, 6), np.float32),
    "y": np.arange(300),
    "name": [str(i) for i in range(300)],
}


def augment(batch, key):
    return batch | {"x": batch["x"] * 0.3 + jax.random.normal(key, batch["x"].shape)}


@pytest.mark.parametrize(
    "sharding",
    [
        lambda: None,
        lambda: jax.devices()[1],
        lambda: NamedSharding(jax.make_mesh((4, 2), ("a", "b")), P("a", "b")),
    ],
)
@pytest.mark.parametrize(("remainder", "transform"), [("wrap", augment), ("pad", None)])
def test_loop_resident_loop_and_scan_agree(sharding, remainder, transform):
    def make(**more):
        settings = {"shuffle": True, "epochs": 8, "remainder": remainder, "transform": transform}
        return jd.Loader(DATA, 8, sharding=sharding(), **settings, **more)

    looped = list(make())
    assert_same(list(make(resident=True)), looped)
    stacked = {name: np.stack([b[name] for b in looped]) for name in looped[0] if name != "name"}
    for resident in (False, True):
        loader = make(resident=resident)
        count, outputs = loader.scan(lambda count, batch: (count + 1, batch), 0)
        assert count == loader.step == len(looped)
        assert_same(outputs, stacked)


@pytest.mark.parametrize("resident", [False, True])
def test_a_second_scan_compiles_nothing_and_holds_no_data(resident, caplog):
    def step(total, batch):
        return total + batch["x"].sum(), batch["y"].max()

    loader = jd.Loader(DATA, 24, shuffle=True, remainder="drop", resident=resident)
    total, _ = loader.scan(step, 0)
    with jax.log_compiles():
        total, _ = loader.scan(step, total)
    assert "Compiling" not in caplog.text
    expected = sum(DATA["x"][loader.indices_at(step)].sum() for step in range(24))
    assert total == pytest.approx(expected, rel=1e-5)


def test_scan_follows_the_position_rules():
    loader = jd.Loader(np.arange(40), 16)
    loader.seek(1)
    assert loader.scan(lambda c, batch: (c, batch.sum()), None)[1].tolist() == [376, 284]
    loader.seek(3)
    assert loader.scan(lambda c, batch: (c, batch.sum()), 7) == (7, None)
    with pytest.raises(ValueError, match="short last batch"):
        loader.scan(lambda c, batch: (c, batch), None)
    assert loader.step == 3


def test_what_resident_and_scan_refuse():
    huge = np.broadcast_to(np.float32(0), (10**9, 1000))
    with pytest.raises(ValueError, match=r"3,725.29 GiB.*do not fit"):
        jd.Loader(huge, 8, resident=True)
    with pytest.raises(ValueError, match="freeze"):
        jd.Loader(jd.from_arrays(np.ones(8)).random_map(lambda x, rng: x), 8, resident=True)
    with pytest.raises(ValueError, match="same shapes"):
        list(jd.Loader(jd.from_source([np.ones(1 + i % 2) for i in range(8)]), 8, resident=True))
    with pytest.raises(ValueError, match="endless"):
        jd.Loader(np.ones(8), 8, epochs=None).scan(lambda c, b: (c, None), 0)
    with pytest.raises(TypeError, match=r"return \(carry, output\)"):
        jd.Loader(np.ones(8), 8).scan(lambda c, b: jnp.sum(b), 0.0)


def test_a_key_may_be_carried():
    key, draws = jd.Loader(np.ones(16), 8).scan(
        lambda key, batch: (jax.random.split(key)[0], jax.random.bits(key)), jax.random.key(0)
    )
    assert (key.shape, len(set(draws.tolist()))) == ((), 2)


def test_scan_reads_on_the_callers_thread_without_prefetch():
    readers = set()

    def note_thread(rows):
        readers.add(threading.current_thread())
        return rows

    loader = jd.Loader(jd.from_arrays(np.arange(64)).map_batch(note_thread), 8, prefetch=0)
    total, _ = loader.scan(lambda total, batch: (total + batch.sum(), None), 0)
    assert (total, readers) == (64 * 63 // 2, {threading.current_thread()})
