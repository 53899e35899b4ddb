"""jaxdata's own transfers pass `jax_transfer_guard="disallow"`, and the user's still do not."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from contract import assert_same

import jaxdata as jd
from jaxdata import augment as A

DATA = {
    "image": np.random.default_rng(0).integers(256, size=(40, 6, 6, 3), dtype=np.uint8),
    "label": np.arange(40) % 4,
    "name": list(map(str, range(40))),
}
SHARDINGS = {
    "one device": lambda: jax.devices()[1],
    "default": lambda: None,
    "explicit": lambda: jax.NamedSharding(
        jax.make_mesh((8,), ("data",), (jax.sharding.AxisType.Explicit,)), jax.P("data")
    ),
    "host": lambda: "host",
}


@contextlib.contextmanager
def on_every_thread():
    jax.config.update("jax_transfer_guard", "disallow")
    try:
        yield
    finally:
        jax.config.update("jax_transfer_guard", "allow")


@pytest.fixture(params=[on_every_thread, lambda: jax.transfer_guard("disallow")])
def guard(request):
    return request.param


def flip(batch, key):
    return batch | {"image": A.normalize(A.random_flip(batch["image"], key), np.full(3, 0.5))}


def augment(batch, key):
    images = A.cutout(A.random_crop(batch["image"], key, padding=1), key, 2, fill=[1, 2, 3])
    images, labels = A.cutmix(images, A.one_hot(batch["label"], 4), key)
    images = A.contrast_normalize(A.rescale(A.reverse_channels(images), mean=[1, 2, 3]))
    images = A.whiten(images, A.Zca(np.zeros(108, "f4"), np.eye(108, dtype="f4")))
    images, labels = A.mixup(flip({"image": images}, key)["image"], labels, key)
    return {"image": A.channels_first(images), "label": labels}


def assert_unchanged(guard, job):
    """The guarded run comes first, so that it also does the compiling."""
    with guard():
        guarded = job()
        with pytest.raises(jax.errors.JaxRuntimeError, match="Disallowed host-to-device"):
            jnp.sin(np.ones(3))
    assert_same(guarded, job())


@pytest.mark.parametrize("name", SHARDINGS)
@pytest.mark.parametrize(
    "settings", [{}, {"transform": flip, "threads": 0}, {"transform": flip, "resident": True}]
)
def test_loaders(guard, name, settings):
    if name == "host":
        settings = settings | {"resident": False}

    def job():
        loader = jd.Loader(DATA, 16, sharding=SHARDINGS[name](), remainder="pad", **settings)
        results = [loader.spec["image"].shape, loader.batch_at(1), list(loader)]
        if name != "host":
            loader.seek(1)  # The last stack is then cut.
            results.append(loader.scan(lambda n, b: (n + b["label"].mean(), b["label"]), 0))
        return results

    assert_unchanged(guard, job)


def test_augmentation_in_a_transform_and_outside_jit():
    key = jax.random.key(0)

    def job():
        zca = A.fit_zca(jd.from_arrays(DATA), jax.jit(A.normalize))
        return jd.Loader(DATA, 8, transform=augment).batch_at(0), augment(DATA, key), zca

    assert_unchanged(on_every_thread, job)


def test_prefetch_the_writer_and_show(guard, tmp_path, capsys):
    def job():
        writer = jd.ArrayWriter()
        for batch in jd.prefetch(jd.Loader(DATA, 8)):
            writer.write(batch)
        jd.show(jd.Loader(jd.from_arrays(batch["label"]), 8), table=True)
        jd.show(batch, 2, path=tmp_path / "grid.png")
        return writer.result(), capsys.readouterr().out

    assert_unchanged(guard, job)


def test_data_may_come_from_the_devices(guard):
    def job():
        def sharded():
            return jd.Loader(np.arange(16), 16).batch_at(0)

        datasets = [
            jd.from_arrays(sharded()),
            jd.from_arrays(np.arange(16)).subset(sharded()),
            jd.from_arrays(np.arange(2)).map(lambda _: sharded()),
            jd.from_arrays(np.arange(16)).map_batch(jax.device_put),
        ]
        return [each.to_numpy() for each in datasets], list(jd.prefetch([sharded()]))

    assert_unchanged(guard, job)


def test_the_guard_holds_in_the_users_functions(guard):
    seen = []

    def probe(value):
        refused = pytest.raises(jax.errors.JaxRuntimeError, match="Disallowed")
        with refused, jax.ensure_compile_time_eval():
            jnp.sin(np.ones(3))
        seen.append(len(seen))
        return value

    rows = jd.from_arrays(np.arange(16)).map_batch(probe)
    loader = jd.Loader(rows, 8, transform=lambda batch, key: probe(batch), threads=0)
    with guard():
        total, _ = loader.scan(lambda total, batch: (probe(total) + batch.sum(), None), 0)
    assert total == 120 and len(seen) >= 3
