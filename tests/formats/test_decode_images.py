import errno
import math
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from contract import assert_same, check_dataset
from mutations import fuzz, mutated, rewrite
from pictures import difference, encode, exif, opened, photo
from PIL import Image, ImageOps
from scipy.stats import ks_2samp

import jaxdata as jd
from jaxdata.formats.images import cache, crops, cutter

BILINEAR = Image.Resampling.BILINEAR


@pytest.fixture(scope="module")
def encoded():
    return [
        *(encode(photo(90 + 17 * number, 200 - 9 * number, number)) for number in range(8)),
        encode(photo(701, 903)),
        encode(photo(701, 903), progressive=True),
        encode(photo(333, 450), exif=exif(6)),
        encode(photo(300, 401).convert("CMYK")),
        encode(photo(300, 401), "PNG", compress_level=1),
        encode(photo(1, 3).convert("L")),
    ]


@pytest.fixture
def images(encoded):
    return jd.from_arrays({"image": encoded, "label": np.arange(len(encoded))})


def spy(monkeypatch, owner, name):
    """The arguments of this thread's calls. Other threads may still prefetch for earlier tests."""
    calls, original, thread = [], getattr(owner, name), threading.get_ident()

    def noting(*args):
        if threading.get_ident() == thread:
            calls.append(args)
        return original(*args)

    monkeypatch.setattr(owner, name, noting)
    return calls


@pytest.fixture
def decodes(monkeypatch):
    return spy(monkeypatch, cutter, "open_image")


@pytest.fixture
def resizes(monkeypatch):
    return spy(monkeypatch, crops.Crop, "resize")


def epochs(dataset, count=3, seed=0):
    loader = jd.Loader(dataset, len(dataset), seed=seed, sharding="host")
    return [loader.batch_at(epoch) for epoch in range(count)]


@pytest.mark.parametrize("crop", ["center", "random", None])
@pytest.mark.parametrize("cached", [False, True])
def test_contract(images, crop, cached):
    rows = check_dataset(jd.decode_images(images, (20, 24), crop=crop, cache=cached))
    assert rows["image"].shape == (14, 20, 24, 3)


@pytest.mark.parametrize("shape", [(224, 224), (100, 150)])
@pytest.mark.parametrize("fraction", [1, 0.875])
@pytest.mark.parametrize(
    ("size", "mean", "most"),
    [((375, 500), 0.3, 2), ((333, 211), 0.3, 2), ((1203, 1601), 1, 16), ((2003, 2001), 1, 16)],
)
def test_centre_crops_are_close_to_pillows(shape, fraction, size, mean, most):
    data = encode(photo(*size), quality=90)
    ours = jd.decode_images(jd.from_arrays([data]), shape, fraction=fraction)[0]
    theirs = ImageOps.fit(opened(data), shape[::-1], BILINEAR, bleed=(1 - fraction) / 2)
    assert difference(ours, theirs).mean() <= mean
    assert difference(ours, theirs).max() <= most


def test_every_kind_of_image_is_cropped_upright(images, encoded):
    for crop in ("center", None):
        for row, data in zip(jd.decode_images(images, 48, crop=crop), encoded, strict=True):
            whole = opened(data)
            expected = (ImageOps.fit if crop else Image.Image.resize)(whole, (48, 48), BILINEAR)
            assert difference(row["image"], expected).mean() < 1.5


def test_shrinking_is_antialiased_unless_told_otherwise():
    stripes = Image.fromarray(np.tile(np.uint8([0, 255]), (96, 48)))
    dataset = jd.from_arrays([encode(stripes, "PNG")])
    assert jd.decode_images(dataset, 32)[0].std() < 20
    assert jd.decode_images(dataset, 32, antialias=False)[0].std() > 120


def test_without_a_size_images_keep_their_own(images, encoded):
    decoded = jd.decode_images(images, cache=True)
    for row, data in zip(decoded, encoded, strict=True):
        assert difference(row["image"], opened(data)).max() == 0
    with pytest.raises(ValueError, match="image"):
        next(iter(jd.Loader(decoded, 8, remainder="drop")))
    check_dataset(jd.decode_images(jd.from_arrays(encoded[:1] * 3), cache=True))


def torchvision_box(height, width, rng):
    """The rule of torchvision's RandomResizedCrop.get_params, with its default ranges."""
    for _ in range(10):
        area = height * width * rng.uniform(0.08, 1)
        aspect = math.exp(rng.uniform(math.log(3 / 4), math.log(4 / 3)))
        w, h = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if 0 < w <= width and 0 < h <= height:
            return rng.randint(0, height - h), rng.randint(0, width - w), h, w
    h, w = height, width
    if width / height < 3 / 4:
        h = round(width / (3 / 4))
    elif width / height > 4 / 3:
        w = round(height * (4 / 3))
    return (height - h) // 2, (width - w) // 2, h, w


@pytest.mark.parametrize("size", [(375, 500), (500, 333), (60, 500), (500, 20), (5, 4)])
def test_random_boxes_follow_torchvisions_distribution(size, resizes):
    dataset = jd.from_arrays([encode(Image.new("L", size[::-1]))] * 5000)
    jd.decode_images(dataset, (1, 400), crop="random", cache=True).to_numpy()
    boxes, rng = [box for _, _, box, *_ in resizes], random.Random(0)
    reference = [torchvision_box(*size, rng) for _ in range(20_000)]

    def measures(rows):
        top, left, height, width = np.array(rows).T
        return top, left, height, width, height * width, width / height, top * left

    for ours, theirs in zip(measures(boxes), measures(reference), strict=True):
        assert ks_2samp(ours, theirs, method="asymp").pvalue > 1e-3


def test_a_random_crop_holds_the_pixels_of_its_box(resizes):
    data = encode(photo(300, 200))
    rows = jd.decode_images(jd.from_arrays([data] * 30), 64, crop="random").to_numpy()
    for row, (_, _, (top, left, height, width), *_) in zip(rows, resizes, strict=True):
        expected = opened(data).resize((64, 64), BILINEAR, (left, top, left + width, top + height))
        assert difference(row, expected).max() <= 2


def test_random_crops_follow_seed_and_epoch(images):
    dataset = jd.decode_images(images[:8], 16, crop="random")
    first, second = epochs(dataset, 2)
    assert_same(first, dataset.to_numpy())
    assert_same([first, second], epochs(dataset, 2))
    for other in (second, epochs(dataset, 1, seed=1)[0]):
        assert (first["image"] != other["image"]).any((1, 2, 3)).all()
    with pytest.raises(ValueError, match="freeze"):
        dataset.cache()


def test_large_images_are_decoded_at_a_scale_that_ignores_the_crop(resizes):
    dataset = jd.from_arrays([encode(Image.new("L", (4000, 3000)))] * 10)
    for crop in ("center", "random"):
        jd.decode_images(dataset, 224, crop=crop).to_numpy()
    assert {pixels.shape[1] for _, pixels, *_ in resizes} == {1000}


def test_nested_columns_and_hugging_face_structs(encoded):
    some = encoded[:3]
    expected = jd.decode_images(jd.from_arrays(some), 8).to_numpy()
    dataset = jd.from_arrays(
        {
            "image": {"bytes": some, "path": ["a", "b", "c"]},
            "camera": {"left": some, "time": np.arange(3)},
            "image/encoded": some,
        }
    )
    for column in ("image", "camera/left", "image/encoded"):
        dataset = jd.decode_images(dataset, 8, column=column)
    camera = {"left": expected, "time": np.arange(3)}
    whole = {"image": expected, "camera": camera, "image/encoded": expected}
    assert_same(check_dataset(dataset), whole)


def test_selecting_other_columns_decodes_nothing(images, decodes):
    labels = jd.decode_images(images, 8).select("label").to_numpy()
    assert_same(labels, {"label": np.arange(14)})
    assert not decodes


def test_a_bad_image_is_named_or_substituted(tmp_path, encoded):
    (tmp_path / "cat").mkdir()
    for number, data in enumerate([*encoded[:2], encoded[2][:1500], encoded[3]]):
        (tmp_path / "cat" / f"{number}.jpg").write_bytes(data)
    files = jd.image_folder(tmp_path)
    with pytest.raises(jd.DataError, match=r"2\.jpg.*column 'image'.*truncated"):
        jd.decode_images(files, 8).to_numpy()
    patched = jd.decode_images(files, 8, on_error="substitute")
    [batch] = jd.Loader(patched, 4, remainder="pad", sharding="host")
    assert batch["row_mask"].tolist() == [True, True, False, True]
    assert_same(batch["image"][2], batch["image"][0])


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"size": 0}, ValueError, "size must be at least 1"),
        ({"size": (8, 8, 3)}, ValueError, "height, width"),
        ({"crop": "centre"}, ValueError, "crop must be one of"),
        ({"crop": "random", "size": None}, ValueError, "needs a size"),
        ({"crop": "random", "fraction": 0.9}, ValueError, "takes scale="),
        ({"mode": "gray"}, ValueError, "mode must be one of"),
        ({"fraction": 1.14}, ValueError, "at most 1"),
        ({"scale": (0.5, 2)}, ValueError, "scale must be"),
        ({"scale": (0.5, 1)}, ValueError, 'need crop="random"'),
        ({"ratio": 1}, ValueError, "ratio must be"),
        ({"column": "jpg"}, KeyError, r"no column 'jpg'.*\['image'\]"),
        ({"column": "label"}, TypeError, "not one encoded image"),
        ({"cache": 1.5}, TypeError, "cache"),
        ({"cache": "gs://bucket/cache"}, ValueError, "local disk"),
        ({"on_error": "skip"}, ValueError, "on_error"),
    ],
)
def test_bad_settings(images, settings, error, message):
    with pytest.raises(error, match=message):
        jd.decode_images(images, **{"size": 8} | settings)


def test_substituting_after_a_mix_is_refused(images):
    with pytest.raises(ValueError, match="before you mix"):
        jd.decode_images(jd.mix([images, images], [1, 1]), 8, on_error="substitute")


def test_a_column_of_paths_is_explained():
    with pytest.raises(jd.DataError, match="read the files with jd"):
        jd.decode_images(jd.from_arrays({"image": ["cat.jpg"]}), 8)[0]


@pytest.mark.parametrize("crop", ["center", "random"])
@pytest.mark.parametrize("on_disk", [False, True])
def test_cached_batches_equal_uncached_ones(images, crop, on_disk, tmp_path, decodes):
    expected = epochs(jd.decode_images(images, 24, crop=crop))
    cached = jd.decode_images(images, 24, crop=crop, cache=tmp_path / "é [1]" if on_disk else True)
    assert_same(epochs(cached, 1), expected[:1])
    decodes.clear()
    assert_same(epochs(cached), expected)
    assert not decodes


def test_the_memory_budget_holds(images, decodes, caplog):
    cached = jd.decode_images(images, 100, cache=100_000)
    assert_same(cached.to_numpy(), cached.to_numpy())
    assert len(decodes) == 2 * len(images) - 3
    assert caplog.text.count("cache is full") == 1


def test_a_folder_is_never_served_for_other_data_or_settings(encoded, tmp_path):
    for data in (encoded[8:9], encoded[10:11]):
        for settings in (
            {"size": 16},
            {"size": (16, 20)},
            {"size": 16, "antialias": False},
            {"size": 16, "fraction": 0.5},
            {"size": 16, "crop": None},
            {"size": 16, "crop": "random"},
            {"size": 99, "crop": "random"},
            {"size": 99, "crop": "random", "scale": (0.9, 1), "ratio": (1, 2)},
            {},
        ):
            dataset = jd.from_arrays(data)
            expected = jd.decode_images(dataset, **settings)[0]
            assert_same(jd.decode_images(dataset, cache=tmp_path, **settings)[0], expected)


def test_jobs_share_a_folder_and_mend_damaged_entries(images, tmp_path, decodes):
    def job(_=None):
        return jd.decode_images(images, 24, crop="random", cache=tmp_path).to_numpy()

    expected = jd.decode_images(images, 24, crop="random").to_numpy()
    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(job, range(4))), [expected] * 4)
    entries = sorted(tmp_path.glob("*/*/*"))
    assert len(entries) == len(images)
    whole = [entry.read_bytes() for entry in entries]
    damaged = [b"", whole[1][:-1], whole[2][:-1] + bytes([whole[2][-1] ^ 1]), whole[4]]
    for entry, content in zip(entries, damaged, strict=False):
        entry.write_bytes(content)
    decodes.clear()
    assert_same(job(), expected)
    assert len(decodes) == 4
    assert [entry.read_bytes() for entry in entries] == whole


def test_fuzz_pixel_cache(tmp_path):
    dataset = jd.decode_images(jd.from_arrays([encode(photo(3, 3), "BMP")]), cache=tmp_path)
    expected = dataset[0]
    [entry] = tmp_path.glob("*/*/*")
    whole = entry.read_bytes()

    def attempt(rng):
        rewrite(entry, mutated(whole, rng))
        assert_same(dataset[0], expected)

    assert not fuzz(attempt, 15_000)


def test_a_full_disk_costs_only_speed(images, tmp_path, monkeypatch, caplog):
    def full(*args, **kwargs):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(cache, "atomic_write", full)
    cached = jd.decode_images(images, 8, cache=tmp_path)
    assert_same(cached.to_numpy(), jd.decode_images(images, 8).to_numpy())
    assert caplog.text.count(f"{tmp_path}: [Errno 28] No space left") == 1
