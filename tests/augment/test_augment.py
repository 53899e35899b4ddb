import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from contract import assert_same
from scipy import linalg, stats

import jaxdata as jd
from jaxdata import augment as A
from jaxdata.augment.draws import partners, uniform

KEY = jax.random.key(0)
IMAGES = np.random.default_rng(0).integers(1, 256, (64, 6, 8, 3), np.uint8)
LABELS = np.arange(64) % 10


def copies(count):
    return np.broadcast_to(IMAGES[0], (count, *IMAGES.shape[1:]))


def test_normalize():
    mean, std = np.array([0.4, 0.5, 0.6]), np.array([0.2, 0.3, 0.4])
    expected = (IMAGES / 255 - mean) / std
    for images in (IMAGES, IMAGES.astype(np.uint16) * 257, IMAGES / np.float32(255)):
        np.testing.assert_allclose(A.normalize(images, mean, std), expected, atol=1e-5)
    traced = jax.jit(A.normalize)(IMAGES, list(mean), std)
    np.testing.assert_allclose(traced, expected, atol=1e-5)
    short = A.normalize(IMAGES, mean, std, dtype=jnp.bfloat16)
    assert short.dtype == jnp.bfloat16
    np.testing.assert_allclose(short.astype(np.float32), expected, rtol=2**-8, atol=1e-5)


def test_the_line_for_libtorchs_mnist_is_exact():
    images = np.arange(256, dtype=np.uint8).reshape(4, 8, 8, 1)
    ours = jax.jit(lambda x: A.channels_first(A.normalize(x)))(images)
    assert_same(ours, images.reshape(4, 1, 8, 8).astype(np.float32) / np.float32(255))


def test_rescale_and_channel_order():
    scaled = A.rescale(IMAGES, (-100, 100), (-1, 3), mean=[1, 2, 3])
    np.testing.assert_allclose(scaled, (IMAGES - np.array([1, 2, 3]) + 100) / 50 - 1, atol=1e-5)
    assert_same(A.channels_first(IMAGES), np.moveaxis(IMAGES, 3, 1))
    assert_same(A.reverse_channels(IMAGES), IMAGES[..., [2, 1, 0]])


def test_one_hot():
    assert_same(A.one_hot(LABELS, 10), np.eye(10, dtype=np.float32)[LABELS])
    np.testing.assert_allclose(A.one_hot(np.array([1]), 2, smoothing=0.2), [[0.1, 0.9]], 1e-6)


@pytest.mark.parametrize("mode", ["constant", "reflect", "edge"])
@pytest.mark.parametrize(("size", "padding"), [(None, 2), ((4, 5), 0), (7, 1)])
def test_random_crop_takes_every_window_equally_often(mode, size, padding):
    crops = np.asarray(A.random_crop(copies(2000), KEY, size, padding=padding, mode=mode))
    padded = np.pad(IMAGES[0], [(padding, padding)] * 2 + [(0, 0)], mode)
    windows = np.lib.stride_tricks.sliding_window_view(padded, crops.shape[1:])
    matches = (crops[:, None] == windows.reshape(-1, *crops.shape[1:])).all((2, 3, 4))
    assert (matches.sum(1) == 1).all()
    assert stats.chisquare(matches.sum(0)).pvalue > 1e-3


@pytest.mark.parametrize("vertical", [False, True])
def test_random_flip(vertical):
    result = np.asarray(A.random_flip(copies(2000), KEY, probability=0.3, vertical=vertical))
    flipped = (result == np.flip(IMAGES[0], 0 if vertical else 1)).all((1, 2, 3))
    assert (result[~flipped] == IMAGES[0]).all()
    assert abs(flipped.mean() - 0.3) < 0.04


def test_one_key_gives_different_functions_unrelated_draws():
    images = copies(2000)
    flipped = (A.random_flip(images, KEY) != images).any((1, 2, 3))
    upturned = (A.random_flip(images, KEY, vertical=True) != images).any((1, 2, 3))
    assert abs(np.corrcoef(flipped, upturned)[0, 1]) < 0.1


@pytest.mark.parametrize("make_key", [jax.random.key, jax.random.PRNGKey])
def test_draws_are_uniform_and_unrelated_across_keys_and_rows(make_key):
    draws = np.stack([uniform(make_key(seed), "step", 200, 2) for seed in range(200)])
    assert stats.kstest(draws.ravel(), "uniform").pvalue > 1e-3
    for axis in range(3):
        first, second = np.delete(draws, 0, axis).ravel(), np.delete(draws, -1, axis).ravel()
        assert stats.chisquare(np.histogram2d(first, second, 16)[0].ravel()).pvalue > 1e-3


def test_cutout():
    result = np.asarray(
        jax.jit(A.cutout, static_argnums=2)(copies(2000), KEY, (3, 5), probability=0.5)
    )
    holes = (result == 0).all(3)
    assert (result[~holes] == copies(2000)[~holes]).all()
    heights, widths = holes.any(2).sum(1), holes.any(1).sum(1)
    assert (holes.sum((1, 2)) == heights * widths).all()
    assert (set(heights), set(widths)) == ({0, 2, 3}, {0, 3, 4, 5})
    assert abs((heights > 0).mean() - 0.5) < 0.04
    assert len(np.unique(holes, axis=0)) == 6 * 8 + 1
    assert (A.cutout(IMAGES, KEY, 99, fill=[1, 2, 3]) == np.array([1, 2, 3])).all()


def test_mixup_blends_any_array_and_its_labels_alike():
    images = np.random.default_rng(0).random((1000, 12), np.float32)
    mixed, labels = jax.jit(A.mixup)(images, np.eye(1000), KEY, alpha=0.7)
    np.testing.assert_allclose(mixed, np.tensordot(labels, images, 1), atol=1e-6)
    assert stats.kstest(np.diag(labels), stats.beta(0.7, 0.7).cdf).pvalue > 1e-3


def test_cutmix_weighs_labels_by_the_pixels_pasted():
    images = np.broadcast_to(np.arange(64, dtype=np.uint8)[:, None, None, None], (64, 12, 16, 3))
    mixed, labels = jax.jit(A.cutmix)(images, np.eye(64), KEY)
    shares = [np.bincount(np.ravel(image), minlength=64) / image.size for image in np.array(mixed)]
    np.testing.assert_allclose(labels, shares, atol=1e-6)
    assert mixed.dtype == np.uint8
    assert len(np.unique(np.diag(labels))) > 25


@pytest.mark.parametrize("count", [2, 7, 12, 32])
def test_any_row_is_as_likely_a_partner_as_any_other(count):
    keys = jax.random.split(KEY, 1000)
    orders = np.asarray(jax.vmap(lambda key: partners(jnp.arange(count), key, "step"))(keys))
    assert (np.sort(orders) == np.arange(count)).all()
    meetings = np.bincount((orders + count * np.arange(count)).ravel(), minlength=count**2)
    assert stats.chisquare(meetings).pvalue > 1e-3


@pytest.mark.parametrize("blend", [A.mixup, A.cutmix])
def test_all_classes_meet_when_they_come_in_a_fixed_cycle(blend):
    def transform(labels, key):
        return blend(jnp.zeros((32, 4, 4, 1)), A.one_hot(labels, 8), key, alpha=50.0)[1]

    labels = np.concatenate(list(jd.Loader(np.arange(640) % 8, 32, transform=transform)))
    assert (labels.T @ labels > 0).all()


def test_a_device_fetches_only_its_share_of_the_partners():
    rows = jd.Loader(IMAGES, 64).spec
    program = jax.jit(lambda x, key: x + partners(x, key, "step"), out_shardings=rows.sharding)
    text = program.lower(rows, KEY).compile().as_text()
    moves = re.findall(r"= \(?u8.* (all-[a-z-]+|collective-permute)\S*\(", text)
    assert moves == ["all-to-all"]


def test_contrast_normalize():
    centred = IMAGES - IMAGES.mean((1, 2, 3), keepdims=True)
    expected = centred / (np.sqrt((centred**2).sum((1, 2, 3), keepdims=True)) / 55)
    np.testing.assert_allclose(A.contrast_normalize(IMAGES), expected, atol=1e-4)
    assert not A.contrast_normalize(np.full((2, 32, 32, 3), 0.7, np.float32)).any()


def test_zca_follows_the_formula():
    zca = A.fit_zca(jd.from_arrays({"image": IMAGES, "label": LABELS}), A.contrast_normalize)
    prepared = A.contrast_normalize(IMAGES)
    flat = np.asarray(prepared, np.float64).reshape(64, -1)
    root = linalg.sqrtm(np.cov(flat.T) + 0.1 * np.eye(flat.shape[1]))
    expected = ((flat - flat.mean(0)) @ np.linalg.inv(root)).reshape(IMAGES.shape)
    np.testing.assert_allclose(jax.jit(A.whiten)(prepared, zca), expected, atol=1e-4)


def test_channel_stats():
    far_from_zero = 1e6 + IMAGES / 255
    ragged = [image[: 1 + number % 6] for number, image in enumerate(IMAGES)]
    for dataset, column, pixels in [
        (jd.from_arrays({"a": LABELS, "b": {"c": IMAGES}}), "b/c", IMAGES / 255),
        (jd.from_arrays(far_from_zero), "image", far_from_zero),
        (jd.from_source(ragged), "image", np.concatenate(ragged) / 255),
    ]:
        pixels = pixels.reshape(-1, 3)
        found = A.channel_stats(dataset, column)
        np.testing.assert_allclose(found, (pixels.mean(0), pixels.std(0)), rtol=1e-6)


def test_statistics_take_runs_whose_length_does_not_depend_on_the_clock():
    lengths = []
    A.fit_zca(jd.from_arrays(copies(600)), lambda images: lengths.append(len(images)) or images)
    assert lengths == [256, 256, 88]


def test_results_are_the_same_on_1_and_8_devices():
    dataset = jd.from_arrays({"image": IMAGES, "label": LABELS})
    zca = A.fit_zca(dataset, regularizer=1000)

    def transform(batch, key):
        images = A.cutout(A.random_flip(A.random_crop(batch["image"], key, padding=2), key), key, 3)
        images, labels = A.cutmix(images, A.one_hot(batch["label"], 10), key)
        sums = A.mixup(A.normalize(images, 0.5, 0.25), labels, key)
        return images, (*sums, A.contrast_normalize(images), A.whiten(images, zca))

    def first_batch(sharding):
        return jd.Loader(dataset, 32, transform=transform, sharding=sharding).batch_at(0)

    images, sums = first_batch(jax.devices()[0])
    explicit = jax.NamedSharding(jax.make_mesh((8,), ("data",)), jax.P("data"))
    split_images, split_sums = first_batch(explicit)
    assert len(split_images.sharding.device_set) == 8
    assert_same(split_images, images)
    for ours, theirs in zip(split_sums, sums, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: A.normalize(IMAGES[..., 0]), "batch, height, width, channels"),
        (lambda: A.random_flip({"image": IMAGES}, KEY), "dict"),
        (lambda: A.normalize(IMAGES, [124, 116, 104], 58), "divide mean and std by 255"),
        (lambda: A.normalize(IMAGES, 0, 0), "std must be above 0"),
        (lambda: A.normalize(A.channels_first(IMAGES), [0.5] * 3), "channels_first last"),
        (lambda: A.normalize(IMAGES, dtype=np.uint8), "float type"),
        (lambda: A.rescale(IMAGES, (1, 1)), "different ends"),
        (lambda: A.random_crop(IMAGES, KEY), "size or some padding"),
        (lambda: A.random_crop(IMAGES, KEY, 7), "does not fit"),
        (lambda: A.random_flip(IMAGES, KEY, probability=50), "from 0 to 1"),
        (lambda: A.mixup(IMAGES, A.one_hot(LABELS, 10), KEY), "normalize first"),
        (lambda: A.cutmix(IMAGES, LABELS, KEY), "one_hot"),
        (lambda: A.cutmix(IMAGES, LABELS, KEY, alpha=0), "alpha must be above 0"),
        (lambda: A.whiten(IMAGES, A.Zca(np.zeros(3), np.eye(3))), "fitted to images of 3"),
        (lambda: A.channel_stats(jd.from_arrays({"jpg": [b""]})), "no column 'image'"),
        (lambda: A.channel_stats(jd.from_arrays([b""])), "decode_images first"),
        (lambda: A.channel_stats(jd.from_arrays(IMAGES[:0])), "empty"),
        (lambda: A.fit_zca(jd.from_arrays(IMAGES[:1])), "at least 2"),
        (lambda: A.fit_zca(jd.from_arrays(np.zeros((2, 99, 99, 3)))), "at most 16,384"),
    ],
)
def test_mistakes_are_explained(call, message):
    with pytest.raises((ValueError, TypeError, KeyError), match=message):
        call()
