"""The code of docs/from-big-vision.md and docs/from-flax.md, beside tf.data pipelines."""

import jax
import numpy as np
import pytest
from pages import definitions
from pictures import encode, photo
from PIL import Image

import jaxdata as jd
from jaxdata import features as F

tf = pytest.importorskip("tensorflow")
big_vision, flax_page = definitions("from-big-vision.md"), definitions("from-flax.md")
BATCH = 24
# Rows and columns of photographs. With a short side of 256, neither pipeline resizes.
SIZES = {"exact": [(256, 320), (384, 256)], "resized": [(375, 500), (427, 640), (500, 333)]}
REAL = {
    "imagenet": ("imagenet_schema_jpeg/val*00000*", "image/encoded", "image/class/label"),
    "cifar": ("cifar10_png/*.tfrecord", "image", "label"),
}
# The bounds that both pages state: an image's mean difference, and any pixel's.
EQUAL, OTHER_DCT, ROUNDED, OTHER_FILTER = (1e-3, 1e-3), (1.5, 8), (0.6, 2), (10, 255)


@pytest.fixture
def both(request, tmp_path):
    """The same records, as a dataset of ours and as one of tf.data."""
    if request.param in REAL:
        pattern, image, label = REAL[request.param]
        files = list(map(str, (request.getfixturevalue("real_files") / "tfrecord").glob(pattern)))
    else:
        (sizes, kind), image, label = request.param.split(), "image", "label"
        images = [
            encode(photo(*size, n), kind, quality=90) for size in SIZES[sizes] for n in (0, 1)
        ]
        rows = jd.from_source([{"image": data, "label": n} for n, data in enumerate(images)])
        files = list(map(str, jd.write_tfrecord(rows, tmp_path / "photos")))
    ours = {"image": F.Bytes(key=image), "label": F.Fixed((), "int32", key=label)}
    kinds = {
        image: tf.io.FixedLenFeature((), tf.string),
        label: tf.io.FixedLenFeature((), tf.int64),
    }
    parsed = (tf.io.parse_single_example(r, kinds) for r in tf.data.TFRecordDataset(files).take(30))
    pairs = zip(*((row[image], row[label]) for row in parsed), strict=True)
    return jd.tfrecord(files, features=ours)[:30], tf.data.Dataset.from_tensor_slices(
        tuple(map(tf.stack, pairs))
    )


def mapped(pairs, pixels_of):
    def prepare(data, label):
        pixels = tf.io.decode_image(data, 3, expand_animations=False)
        return {"image": pixels_of(pixels), "label": label, "mask": True}

    return pairs.map(tf.autograph.experimental.do_not_convert(prepare))


def middle(pixels, side, round_up):
    top, left = tf.unstack((tf.shape(pixels)[:2] - side + round_up) // 2)
    return pixels[top : top + side, left : left + side]


def shrunk_then_cut(pixels):
    shape = tf.cast(tf.shape(pixels)[:2], tf.float32)
    shape = tf.cast(tf.round(shape * 256 / tf.reduce_min(shape)), tf.int32)
    return middle(tf.cast(tf.image.resize(pixels, shape, "area"), tf.uint8), 224, 0)


def cut_then_resized(pixels):
    side = tf.reduce_min(tf.shape(pixels)[:2]) * 7 // 8
    return tf.image.resize(middle(pixels, side, 1), (224, 224), "bicubic")


def joined(batches):
    return jax.tree.map(lambda *parts: np.concatenate(parts), *map(jax.device_get, batches))


def assert_within(bounds, ours, theirs):
    for one, other in zip(ours, theirs, strict=True):
        assert one.shape == other.shape
        difference = np.abs(np.float32(one) - np.float32(other))
        assert difference.mean() <= bounds[0] and difference.max() <= bounds[1]


EVALUATIONS = [
    ("exact PNG", EQUAL),
    ("exact JPEG", OTHER_DCT),
    ("resized JPEG", OTHER_FILTER),
    ("imagenet", OTHER_DCT),  # Each of these is of one colour.
    ("cifar", OTHER_FILTER),
]


@pytest.mark.parametrize(("both", "bounds"), EVALUATIONS, indirect=["both"])
def test_big_visions_evaluation(both, bounds):
    ours = joined(big_vision.evaluation(both[0], BATCH, classes=10))
    rows, real = mapped(both[1], shrunk_then_cut), len(both[0])
    blanks = rows.take(1).map(lambda row: tf.nest.map_structure(tf.zeros_like, row)).repeat()
    theirs = joined(
        rows.concatenate(blanks).batch(BATCH).take(-(-real // BATCH)).as_numpy_iterator()
    )
    np.testing.assert_array_equal(ours["row_mask"], theirs["mask"])
    np.testing.assert_array_equal(ours["labels"][:real], tf.one_hot(theirs["label"][:real], 10))
    assert_within(bounds, (ours["image"][:real] + 1) * 127.5, theirs["image"][:real])


@pytest.mark.parametrize(("both", "bounds"), EVALUATIONS, indirect=["both"])
def test_flaxs_evaluation(both, bounds):
    ours = joined(flax_page.imagenet_loader(both[0], BATCH, train=False))
    theirs = joined(mapped(both[1], cut_then_resized).batch(BATCH).as_numpy_iterator())
    real = ours["row_mask"]
    np.testing.assert_array_equal(ours["label"][real], theirs["label"])
    levels = 255 * (ours["image"][real] * (0.229, 0.224, 0.225) + (0.485, 0.456, 0.406))
    assert_within(bounds, levels, theirs["image"])


@pytest.mark.parametrize("both", ["resized JPEG", "imagenet", "cifar"], indirect=True)
def test_decoding_and_plain_resizing(both):
    precise = [tf.io.decode_jpeg(data, 3, dct_method="INTEGER_ACCURATE") for data, _ in both[1]]
    decoded = [row["image"] for row in jd.decode_images(both[0])]
    assert_within(EQUAL, decoded, precise)
    assert_within(OTHER_DCT, decoded, [tf.io.decode_image(data, 3) for data, _ in both[1]])
    resized = jd.decode_images(both[0], 224, crop=None, antialias=False).to_numpy()["image"]
    theirs = [tf.cast(tf.image.resize(pixels, (224, 224)), tf.uint8) for pixels in precise]
    assert_within(ROUNDED, resized, theirs)


@pytest.mark.parametrize("both", ["resized JPEG"], indirect=True)
def test_tensorflow_ops_in_a_map_give_their_exact_pixels(both):
    ours = both[0].map(lambda row: shrunk_then_cut(tf.io.decode_image(row["image"], 3)).numpy())
    theirs = [row["image"] for row in mapped(both[1], shrunk_then_cut)]
    assert_within(EQUAL, joined(jd.Loader(ours, 2, sharding="host")), theirs)


@pytest.mark.parametrize(
    ("loader_of", "least", "stated"),
    [
        (lambda data: big_vision.training(data, 8, 32), 0.05, (0.42, 0.34)),
        (lambda data: flax_page.imagenet_loader(data, 8, True, 32), 0.1, (0.45, 0.39)),
    ],
    ids=["big_vision", "flax"],
)
def test_the_share_of_a_picture_in_a_random_box(loader_of, least, stated):
    rows, columns = np.mgrid[:120, :160].astype(np.uint8)
    places = encode(Image.fromarray(np.dstack([rows, columns, rows])), "PNG")
    crops = loader_of(jd.from_source([{"image": places, "label": 0}] * 2000)).dataset
    crops = np.float32(crops.to_numpy()["image"])
    height, width, _ = ((crops[:, -1, -1] - crops[:, 0, 0]) * 32 / 31).T

    def box(number):
        return tf.image.stateless_sample_distorted_bounding_box(
            (120, 160, 3), [[(0.0, 0, 1, 1)]], (number, 0), 0, area_range=(least, 1)
        )[1]

    theirs = next(tf.data.Dataset.range(2000).map(box).batch(2000).as_numpy_iterator())
    areas = np.abs(height * width), theirs[:, 0] * theirs[:, 1]
    assert np.mean(areas, axis=1) / (120 * 160) == pytest.approx(stated, abs=0.015)
    assert np.mean(width < 0) == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize("both", ["cifar"], indirect=True)
def test_training_under_big_visions_transfer_guard(both):
    jax.config.update("jax_transfer_guard", "disallow")
    try:
        loader = big_vision.training(both[0], 8, 16, classes=10)
        loader.seek(7)
        batch = jax.device_get(next(iter(loader)))
        masks = joined(big_vision.evaluation(both[0], 8, 16))["row_mask"]
    finally:
        jax.config.update("jax_transfer_guard", None)
    labels = both[0].get_batch(loader.indices_at(7))["label"]
    assert batch["labels"].argmax(1).tolist() == labels.tolist() and masks.sum() == 30
    assert -1 <= batch["image"].min() < 0 < batch["image"].max() <= 1


@pytest.mark.parametrize("both", ["cifar"], indirect=True)
def test_pmap_takes_a_batch_on_one_host(both):
    from flax.training.common_utils import shard

    batch = flax_page.imagenet_loader(both[0], 16, True, 16).batch_at(0)
    sums = jax.pmap(lambda part: part["label"].sum())(shard(jax.device_get(batch)))
    assert sums.tolist() == np.reshape(batch["label"], (8, 2)).sum(1).tolist()
