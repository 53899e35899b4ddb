import re

import jax
import numpy as np
import pytest
from contract import assert_same

import jaxdata as jd
from jaxdata import augment as A
from jaxdata.runtime.jax_compat import set_mesh

KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
CLIPS = RNG.integers(256, size=(16, 2, 6, 8, 3), dtype=np.uint8)
IMAGES = CLIPS[:, 0]
SOUNDS, LENGTHS = RNG.random((16, 64), np.float32), np.arange(16, dtype=np.int32) * 4


@pytest.fixture(autouse=True, scope="module")
def quick_compiling():
    """Nearly all the time here is LLVM's. The tests of references run optimised code."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


def test_a_clip_is_treated_as_each_of_its_frames_would_be():
    @jax.jit
    def steps(images):
        images, mask = A.random_crop(images, KEY, 5, padding=1, mask=images[..., 0])
        images, mask = A.random_flip(images, KEY, vertical=True, mask=mask)
        images, mask = A.rand_augment(images, KEY, ops=["autocontrast", "rotate"], mask=mask)
        images = A.random_blur(A.color_jitter(images, KEY, contrast=0.5), KEY, sigma=0.3)
        images = A.random_erasing(A.cutout(images, KEY, 2), KEY, fill=[1, 2, 3])
        return A.channels_first(A.contrast_normalize(A.normalize(images))), mask

    images, masks = steps(CLIPS)
    for frame in range(2):
        alone, mask = steps(CLIPS[:, frame])
        np.testing.assert_allclose(images[:, frame], alone, atol=1e-4)
        assert_same(masks[:, frame], mask)


def test_cutmix_and_statistics_take_clips():
    clips = np.broadcast_to(np.arange(16, dtype=np.uint8).reshape(16, 1, 1, 1, 1), CLIPS.shape)
    mixed, labels = jax.device_get(jax.jit(A.cutmix)(clips, np.eye(16), KEY))
    assert_same(mixed[:, 0], mixed[:, 1])
    shares = [np.bincount(clip.ravel(), minlength=16) / clip.size for clip in mixed]
    np.testing.assert_allclose(labels, shares, atol=1e-6)
    for statistic in (A.channel_stats, A.fit_zca):
        ours, of_frames = (statistic(jd.from_arrays(x)) for x in (CLIPS, np.concatenate(CLIPS)))
        jax.tree.map(np.testing.assert_allclose, ours, of_frames)


@pytest.mark.parametrize("mode", ["constant", "reflect"])
def test_masks_follow_a_crop_and_a_flip(mode):
    @jax.jit
    def steps(images, mask):
        images, mask = A.random_crop(images, KEY, padding=2, mode=mode, mask=mask, mask_fill=255)
        return A.random_flip(images, KEY, mask=mask)

    bright = IMAGES | 1
    images, masks = steps(bright, {"ids": bright[..., 0] + np.int32(1 << 30), "all": bright})
    images = np.asarray(images)
    assert (images == 0).any() == (mode == "constant")
    assert_same(masks["all"], np.where(images, images, 255))
    assert_same(masks["ids"], np.where(images, images + np.int32(1 << 30), 255)[..., 0])


def transform(batch, key):
    settings = {"ops": ["contrast", "rotate"], "interpolation": "bilinear", "magnitude_std": 3}
    images, mask = A.rand_augment(batch["image"], key, mask=batch["image"][..., 0], **settings)
    images = A.random_blur(A.color_jitter(images, key, hue=0.2), key, sigma=(0.1, 0.3))
    images = A.random_erasing(A.random_solarize(images, key) / 2, key, fill="noise")
    features, frames = A.log_mel(batch["sound"], batch["length"], mels=4, window=16, hop=8)
    return images, mask, A.spec_augment(features, key, frames)


def test_every_mesh_gives_the_same_and_no_device_fetches_rows():
    data = {"image": IMAGES, "sound": SOUNDS, "length": LENGTHS}
    *exact, features = jax.jit(transform)(data, KEY)
    kinds = jax.sharding.AxisType
    for mesh in [
        jax.make_mesh((8,), ("data",), axis_types=(kinds.Auto,)),
        jax.make_mesh((4, 2), ("data", "model"), axis_types=(kinds.Explicit,) * 2),
    ]:
        rows = jax.NamedSharding(mesh, jax.P("data"))
        batch = jax.device_put(data, rows)
        with set_mesh(mesh if mesh.explicit_axes else None):
            program = jax.jit(transform, out_shardings=rows).lower(batch, KEY).compile()
            *split, split_features = program(batch, KEY)
        assert_same(split, exact)
        np.testing.assert_allclose(split_features, features, atol=1e-5)
        assert not re.search(r"\[16,\d+,\d+\S* all-gather", program.as_text())


def test_whitening_takes_images_whose_pixels_are_split():
    def steps(images):
        return A.whiten(A.contrast_normalize(images), A.Zca(np.zeros(144), np.eye(144)))

    kinds = (jax.sharding.AxisType.Explicit,) * 2
    mesh = jax.make_mesh((4, 2), ("data", "space"), axis_types=kinds)
    images = jax.device_put(IMAGES, jax.NamedSharding(mesh, jax.P("data", None, "space")))
    np.testing.assert_allclose(jax.jit(steps)(images), jax.jit(steps)(IMAGES), atol=1e-4)


def test_steps_run_in_a_shard_map_with_a_key_for_each_device():
    def steps(images):
        key = jax.random.fold_in(KEY, jax.lax.axis_index("data"))
        return A.random_grayscale(A.trivial_augment(images, key, ops=["equalize", "rotate"]), key)

    mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 4)), ("data", "model"))
    rows = {"in_specs": jax.P("data"), "out_specs": jax.P("data"), "axis_names": {"data"}}
    assert (
        jax.eval_shape(jax.jit(jax.shard_map(steps, mesh=mesh, **rows)), IMAGES).shape
        == IMAGES.shape
    )


@pytest.mark.parametrize("platform", ["cpu", "tpu", "cuda"])
def test_only_a_gpu_runs_every_branch(platform):
    traced = jax.jit(lambda x, key: A.trivial_augment(x, key, ops=["equalize"])).trace(IMAGES, KEY)
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert ("16x1x6x8xi32" in text) == (platform == "cuda")
    assert ("stablehlo.scatter" in text) == (platform != "tpu")


def test_a_gpus_way_gives_the_same():
    def steps(images):
        return A.rand_augment(images, KEY, ops=["equalize", "shear_x"], mask=images[..., 0] > 99)

    expected = steps(IMAGES)
    choose = jax.lax.platform_dependent

    def as_on_a_gpu(*args, default, cuda=None, **others):
        return cuda(*args) if cuda else choose(*args, default=default, **others)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax.lax, "platform_dependent", as_on_a_gpu)
        # Another number of rows is traced afresh.
        assert_same(steps(IMAGES[:15]), jax.tree.map(lambda rows: rows[:15], expected))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: A.rand_augment(IMAGES / 255, KEY), "before normalize"),
        (lambda: A.color_jitter(IMAGES[..., :2], KEY), "1 or 3 channels"),
        (lambda: A.rand_augment(IMAGES, KEY, policy="timm", magnitude=15), "0 to 10, not 15"),
        (lambda: A.rand_augment(IMAGES, KEY, policy="deit"), "'torchvision', 'timm'"),
        (lambda: A.rand_augment(IMAGES, KEY, ops=["invert"]), "'rotate', not 'invert'"),
        (lambda: A.trivial_augment(IMAGES, KEY, ops="rotate"), "list of names"),
        (lambda: A.trivial_augment(IMAGES, KEY, interpolation="linear"), "'bilinear'"),
        (lambda: A.trivial_augment(IMAGES, KEY, fill=-1), "fill must be from 0 to 255"),
        (lambda: A.random_flip(IMAGES, KEY, mask=IMAGES[:, 1:]), r"start with \(16, 6, 8\)"),
        (lambda: A.random_crop(IMAGES, KEY, 2, mask=IMAGES, mask_fill=-1), "not fit in a mask"),
        (lambda: A.color_jitter(IMAGES, KEY, hue=0.6), "hue must be from 0 to 0.5"),
        (lambda: A.random_blur(IMAGES, KEY, sigma=(2, 1)), r"pair \(low, high\)"),
        (lambda: A.random_solarize(IMAGES, KEY, threshold=0.5), "Half is 128"),
        (lambda: A.random_erasing(IMAGES, KEY, fill="noise"), "normalize first"),
        (lambda: A.random_erasing(IMAGES, KEY, fill="pixel"), "'noise'"),
        (lambda: A.log_mel(SOUNDS[0]), r"\(batch, samples\)"),
        (lambda: A.log_mel(SOUNDS.astype(np.int16)), "32768"),
        (lambda: A.log_mel(SOUNDS), "no frame"),
        (lambda: A.spec_augment(SOUNDS[..., None], KEY, LENGTHS[:3]), "each of the 16 rows"),
    ],
)
def test_mistakes_are_explained(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
