"""The draws are hidden, so each result is matched with everything that the reference could give."""

import colorsys
import functools
import itertools
import sys

import jax
import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageOps
from scipy import ndimage, stats

from jaxdata import augment as A
from jaxdata.augment import colors

KEY = jax.random.key(0)
HEIGHT, WIDTH, FILL = 19, 26, (9, 200, 77)
PIXELS = (np.random.default_rng(0).beta(2, 3, (HEIGHT, WIDTH, 3)) * (200, 255, 120)).astype("u1")
PICTURE = Image.fromarray(PIXELS)
COPIES = np.broadcast_to(PIXELS, (600, *PIXELS.shape))
# Each pixel's own number, beyond what float32 holds.
PLACES = (1 << 30) + np.arange(HEIGHT * WIDTH, dtype=np.int32).reshape(HEIGHT, WIDTH)
ENHANCERS = ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color


@pytest.fixture
def v2(monkeypatch):
    # torchvision would import Triton, which crashes a process that has loaded TensorFlow.
    monkeypatch.setitem(sys.modules, "triton", None)
    return pytest.importorskip("torchvision.transforms.v2")


def matches(results, candidates, levels=1, outliers=0.0):
    """Which candidates each result is within `levels` of, but for a share of `outliers`."""
    distinct, back = np.unique(np.reshape(results, (len(results), -1)), axis=0, return_inverse=True)
    theirs = np.stack(candidates).reshape(len(candidates), -1).astype(np.int16)
    found = np.stack([(abs(theirs - row) > levels).mean(1) <= outliers for row in distinct])
    assert found.any(1).all()
    return found[back.ravel()]


def with_pillow(strength, resample, *, most, shear, degrees, shift, bits, threshold):
    """What the operations that all the policies share give, for each sign."""
    results = []
    for s in (strength, -strength):
        shears = (1, shear * s, 0, 0, 1, 0), (1, 0, 0, shear * s, 1, 0)
        shifts = (
            (1, 0, shift(WIDTH) * np.sign(s), 0, 1, 0),
            (1, 0, 0, 0, 1, shift(HEIGHT) * np.sign(s)),
        )
        results += [
            *(
                PICTURE.transform(PICTURE.size, Image.AFFINE, matrix, resample, fillcolor=FILL)
                for matrix in (*shears, *shifts)
            ),
            PICTURE.rotate(degrees * s, resample, fillcolor=FILL),
            *(kind(PICTURE).enhance(1 + most * s) for kind in (*ENHANCERS, ImageEnhance.Sharpness)),
        ]
    return [
        *results,
        PIXELS >> (8 - bits) << (8 - bits),
        ImageOps.solarize(PICTURE, threshold),
        ImageOps.autocontrast(PICTURE),
        ImageOps.equalize(PICTURE),
    ]


@functools.cache
def one_operation(magnitude):
    mask = np.broadcast_to(PLACES, COPIES.shape[:3])
    settings = {"num_ops": 1, "fill": FILL, "mask": mask, "mask_fill": -1}
    return jax.device_get(A.rand_augment(COPIES, KEY, magnitude=magnitude, **settings))


@pytest.mark.parametrize("magnitude", [9, 20])
def test_rand_augment_gives_pillows_results_equally_often(magnitude):
    s = magnitude / 30
    theirs = with_pillow(
        s,
        Image.NEAREST,
        most=0.9,
        shear=0.3,
        degrees=30,
        shift=lambda side: int(150 / 331 * side * s),
        bits=round(8 - 4 * s),
        threshold=255 * (30 - magnitude) / 30,
    )
    results = one_operation(magnitude)[0]
    matches(results, [*theirs, PIXELS], outliers=0.01)
    closest = [
        abs(np.int16([*theirs, PIXELS]) - image).sum((1, 2, 3)).argmin() for image in results
    ]
    expected = np.repeat([1, 2], [18, 5]) * len(results) / 28
    assert stats.chisquare(np.bincount(closest, minlength=23), expected).pvalue > 1e-3


def test_a_mask_follows_its_pixels_and_keeps_its_values():
    images, masks = one_operation(20)
    moved = (masks != PLACES).any((1, 2))
    assert abs(moved.mean() - 5 / 14) < 0.06
    origins = np.where(masks[moved] == -1, PLACES.size, masks[moved] - PLACES[0, 0])
    np.testing.assert_array_equal(images[moved], np.vstack([*PIXELS, FILL])[origins])


def test_timms_policy_gives_pillows_results_half_the_time():
    theirs = with_pillow(
        0.7,
        Image.BICUBIC,
        most=0.9,
        shear=0.3,
        degrees=30,
        shift=lambda side: 0.45 * side * 0.7,
        bits=2,
        threshold=256 - 179,
    )
    theirs += [255 - PIXELS, np.where(PIXELS < 128, PIXELS + 77, PIXELS), PIXELS]
    settings = {"num_ops": 1, "policy": "timm", "interpolation": "bicubic", "fill": FILL}
    found = matches(A.rand_augment(COPIES, KEY, magnitude=7, **settings), theirs)
    expected = np.repeat([1, 2, 30], [18, 6, 1]) * len(found) / 60
    assert stats.chisquare(found.sum(0), expected).pvalue > 1e-3


def test_operations_follow_each_other_with_noise_on_the_magnitude():
    flat = np.full((2000, 1, 1, 1), 10, np.uint8)
    settings = {"policy": "timm", "ops": ["solarize_add"], "magnitude": 3, "magnitude_std": 0.5}
    added = np.ravel(A.rand_augment(flat, KEY, **settings)) - 10
    once = added[(added > 0) & (added < 48)]
    assert abs((added == 0).mean() - 0.25) < 0.04
    assert abs((added >= 48).mean() - 0.25) < 0.04
    np.testing.assert_allclose([once.mean(), once.std()], [32.5, 5.5], atol=0.5)


@functools.cache
def trivially_augmented():
    return np.asarray(A.trivial_augment(COPIES, KEY, interpolation="bilinear", fill=FILL))


def test_trivial_augment_gives_pillows_results_at_every_strength():
    theirs = [
        result
        for m in range(31)
        for result in with_pillow(
            m / 30,
            Image.BILINEAR,
            most=0.99,
            shear=0.99,
            degrees=135,
            shift=lambda _, m=m: 32 * m // 30,
            bits=round(8 - m / 5),
            threshold=255 * (30 - m) / 30,
        )
    ]
    found = matches(trivially_augmented(), theirs, outliers=0.01)
    assert found[found.sum(1) == 1].reshape(-1, 31, 22).any((0, 2))[1:].all()


def test_the_policies_are_torchvisions(v2):
    def results(transform, magnitudes):
        apply = functools.partial(
            transform._apply_image_or_video_transform,
            interpolation=transform.interpolation,
            fill=transform._fill,
        )
        return [
            apply(PICTURE, name, 0 if table is None else sign * nudge * float(table[magnitude]))
            for name, (make_table, signed) in transform._AUGMENTATION_SPACE.items()
            for table in [make_table(31, HEIGHT, WIDTH)]
            for magnitude in magnitudes
            for sign in (1, -1)[: 1 + signed]
            # Its float32 tables miss whole shifts and thresholds, such as 16 pixels, by a hair.
            for nudge in [
                {"Solarize": 1 - 1e-6, "TranslateX": 1 + 1e-6, "TranslateY": 1 + 1e-6}.get(name, 1)
            ]
        ]

    theirs = results(v2.RandAugment(fill=FILL), [9])
    assert matches(one_operation(9)[0], theirs, outliers=0.01).any(0).all()
    wide = v2.TrivialAugmentWide(interpolation=v2.InterpolationMode.BILINEAR, fill=FILL)
    matches(trivially_augmented(), results(wide, range(31)), outliers=0.01)


def test_flat_gray_and_tiny_images():
    images = np.stack([np.full((2, 3, 1), 7, np.uint8), PIXELS[:2, :3, :1]] * 20)
    results = A.rand_augment(images, KEY, num_ops=1, ops=["autocontrast", "equalize", "sharpness"])
    assert (results[::2] == 7).all()
    picture = Image.fromarray(images[1, ..., 0])
    assert matches(results[1::2], [picture, ImageOps.autocontrast(picture)]).any(0).all()


def test_the_equalizing_of_tpus():
    ours = jax.jit(colors.equalized_by_comparing)(np.int32(PIXELS[..., 0].ravel()))
    np.testing.assert_array_equal(ours, np.asarray(ImageOps.equalize(PICTURE))[..., 0].ravel())


def test_color_jitter_takes_its_steps_in_every_order():
    factors = {"brightness": 1.7, "contrast": 0.4, "saturation": 1.9}
    theirs = [
        functools.reduce(lambda image, step: step[0](image).enhance(step[1]), order, PICTURE)
        for order in itertools.permutations(zip(ENHANCERS, factors.values(), strict=True))
    ]
    settings = {name: (factor, factor) for name, factor in factors.items()}
    ours = A.color_jitter(COPIES, KEY, probability=0.75, **settings)
    # Pillow 11 rounds down, and the later factors multiply that.
    found = matches(ours, [*theirs, PIXELS], levels=6)
    assert found.any(0).all()
    assert len(np.unique(ours, axis=0)) == 7
    assert abs(found[:, -1].mean() - 0.25) < 0.06


def test_color_jitter_draws_from_the_whole_range():
    levels = A.color_jitter(np.full((600, 1, 1, 1), 100, np.uint8), KEY, brightness=1.2).ravel()
    assert stats.kstest(levels, stats.uniform(0, 220).cdf).pvalue > 1e-3


def test_hue():
    hsv = np.array([colorsys.rgb_to_hsv(*color) for color in PIXELS.reshape(-1, 3) / 1.0])
    theirs = [colorsys.hsv_to_rgb(*color) for color in (hsv + np.array([0.7, 0, 0])) % (1, 2, 256)]
    matches(A.color_jitter(PIXELS[None], KEY, hue=(-0.3, -0.3)), [np.rint(theirs)])


def test_grayscale_and_solarize():
    for ours, theirs in [
        (A.random_grayscale(COPIES, KEY, probability=0.3), PICTURE.convert("L").convert("RGB")),
        (
            A.random_solarize(COPIES, KEY, threshold=90, probability=0.3),
            ImageOps.solarize(PICTURE, 90),
        ),
    ]:
        assert abs(matches(ours, [theirs, PIXELS], levels=0)[:, 0].mean() - 0.3) < 0.06


def test_blur():
    sigmas = np.linspace(0.5, 2, 200)
    theirs = [
        np.rint(ndimage.gaussian_filter(PIXELS / 1.0, sigma, mode="mirror", radius=6, axes=(0, 1)))
        for sigma in sigmas
    ]
    ours = np.asarray(A.random_blur(COPIES[:200], KEY, sigma=(0.5, 2), probability=0.7))
    found = matches(ours, [*theirs, PIXELS])
    blurred = ~found[:, -1]
    assert abs(blurred.mean() - 0.7) < 0.1
    drawn = np.array([sigmas[row].mean() for row in found[blurred, :-1]])
    assert stats.kstest(drawn, stats.uniform(0.5, 1.5).cdf).pvalue > 1e-3


def test_blur_hue_and_the_erased_boxes_are_torchvisions(v2):
    import torch

    tensor = torch.from_numpy(PIXELS).permute(2, 0, 1)
    for ours, theirs in [
        (A.random_blur(PIXELS[None], KEY, sigma=1, probability=1), v2.GaussianBlur(7, 1)),
        (A.color_jitter(PIXELS[None], KEY, hue=(-0.3, -0.3)), v2.ColorJitter(hue=(-0.3, -0.3))),
    ]:
        matches(ours, [theirs(tensor).permute(1, 2, 0).numpy()])
    torch.manual_seed(0)
    boxes = [v2.RandomErasing().make_params([tensor]) for _ in range(1000)]
    for name, ours in zip("ijhw", erased_boxes(), strict=True):
        assert stats.ks_2samp(ours, [box[name] for box in boxes]).pvalue > 1e-3


@functools.cache
def erased():
    return np.asarray(A.random_erasing(np.full(COPIES.shape, 99, "f4"), KEY, fill="noise"))


def erased_boxes():
    holes = (erased() != 99)[..., 0]
    holes = holes[holes.any((1, 2))]
    rows, columns = holes.any(2), holes.any(1)
    return rows.argmax(1), columns.argmax(1), rows.sum(1), columns.sum(1)


def test_random_erasing():
    tops, lefts, heights, widths = erased_boxes()
    noise = erased()[erased() != 99]
    assert len(noise) == 3 * heights @ widths
    assert stats.kstest(noise, "norm").pvalue > 1e-3
    assert abs(len(tops) / len(COPIES) - 0.5) < 0.06
    assert (min(tops), min(lefts), max(tops + heights), max(lefts + widths)) == (
        0,
        0,
        HEIGHT,
        WIDTH,
    )
    shares, ratios = heights * widths / PLACES.size, heights / widths
    np.testing.assert_allclose([shares.min(), shares.max()], [0.02, 0.33], atol=0.025)
    np.testing.assert_allclose([ratios.min(), ratios.max()], [0.3, 3.3], rtol=0.3)
