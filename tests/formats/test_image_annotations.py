"""Flips, padding and views, and the masks and boxes that follow them."""

import io
import zlib
from threading import get_ident

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from contract import assert_same, check_dataset
from mutations import fuzz
from pictures import difference, encode, exif, opened, photo, png_chunk, png_file
from PIL import Image, ImageOps

import jaxdata as jd
from jaxdata import features as F
from jaxdata.core.batches import objects
from jaxdata.core.source import source_of
from jaxdata.formats.images import cutter, image_sizes, masks
from jaxdata.formats.images.headers import png_header
from jaxdata.formats.images.png import decode_plain_png

SIZES = [(60, 90), (91, 57), (64, 64), (33, 120), (75, 101), (50, 40)]
TRAIN = {"size": (40, 48), "crop": "random", "flip": True}
VIEWS = {
    "whole": {"size": 24, "crop": "pad"},
    "small": {"size": (16, 20), "crop": "random", "scale": (0.1, 0.5), "count": 3},
}


def table(**columns):
    return jd.from_arrays({name: objects(rows) for name, rows in columns.items()})


def png(values, **options):
    return encode(Image.fromarray(values), "PNG", **options)


def places(height, width):
    """A mask in which each pixel tells where it is."""
    return np.arange(height * width, dtype=np.uint16).reshape(height, width)


def some_boxes(rng, height, width, count):
    """Corners on whole pixels, and a stack of masks that fill them."""
    xs, ys = (np.sort([rng.choice(n + 1, 2, False) for _ in range(3)]) for n in (width, height))
    boxes = np.stack([xs[:, 0], ys[:, 0], xs[:, 1], ys[:, 1]], 1)[:count]
    stack = np.zeros((count, height, width), bool)
    for mask, (left, top, right, bottom) in zip(stack, boxes, strict=True):
        mask[top:bottom, left:right] = True
    return boxes, stack


def centres_in(box, height, width, margin):
    left, top, right, bottom = box + margin * np.array([-1, -1, 1, 1])
    y, x = np.mgrid[:height, :width] + 0.5
    return (left < x) & (x < right) & (top < y) & (y < bottom)


@pytest.fixture(scope="module")
def scenes():
    rng = np.random.default_rng(0)
    found = [some_boxes(rng, *size, number % 4) for number, size in enumerate(SIZES)]
    return table(
        image=[encode(photo(*size, number)) for number, size in enumerate(SIZES)],
        mask=[png(places(*size)) for size in SIZES],
        boxes=[boxes for boxes, _ in found],
        stack=[stack for _, stack in found],
    )


@pytest.fixture(scope="module")
def photos(scenes):
    return scenes.select("image")


@pytest.mark.parametrize(
    "settings",
    [{}, {"size": 9}, TRAIN, {"size": 9, "mode": "L"}, {"size": 9, "mode": "stored"}, {"size": 12}],
)
def test_a_flip_mirrors_half_the_rows_and_changes_no_box(settings):
    images = jd.from_arrays([encode(photo(12, 12), "PNG")] * 99 + [encode(photo(12, 12))])
    plain = jd.decode_images(images, **settings | {"flip": False}).to_numpy()
    flipped = jd.decode_images(images, **settings | {"flip": True})
    is_same = (flipped.to_numpy() == plain).all((1, 2, 3))
    assert 35 < is_same.sum() < 65
    assert_same(flipped.to_numpy()[~is_same], plain[~is_same, :, ::-1])
    with pytest.raises(ValueError, match="freeze"):
        flipped.cache()


@pytest.mark.parametrize("size", [(40, 40), (31, 70), (130, 99)])
def test_padding_matches_pillows(scenes, size):
    colour = {"image": (1, 2, 3), "mask": 65535}
    padded = jd.decode_images(scenes, size, crop="pad", masks="mask", pad=colour)
    for row, given in zip(padded, scenes, strict=True):
        expected = ImageOps.pad(opened(given["image"]), size[::-1], Image.BILINEAR, (1, 2, 3))
        assert difference(row["image"], expected).max() <= 2
        assert_same(row["mask"] != 65535, centres_in(row["image_extent"], *size, 0))
        assert (row["image"][row["mask"] == 65535] == (1, 2, 3)).all()


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF"])
def test_masks_and_boxes_stay_on_their_pixels(orientation, format):
    """Red and green say where a pixel was. The sides are odd, and the image is decoded reduced."""
    height, width = 163, 201
    y, x = np.mgrid[:height, :width].astype(np.uint8)
    options = {"quality": 100, "subsampling": 0} if format == "JPEG" else {}
    image = encode(Image.fromarray(np.dstack([y, x, x])), format, exif=exif(orientation), **options)
    boxes, stack = some_boxes(np.random.default_rng(orientation), height, width, 3)
    rows = table(image=[image] * 3, at=[png(np.dstack([y, x]))] * 3, b=[boxes] * 3, s=[stack] * 3)
    views = {
        "a": {"crop": "random", "scale": (0.5, 1)},
        "c": {"fraction": 0.8},
        "p": {"crop": "pad"},
    }
    for row in jd.decode_images(
        rows, (14, 18), flip=True, views=views, masks=["at", "s"], boxes="b"
    ):
        for view in views:
            errors = (row[view][..., :2].astype(int) - row[f"{view}_at"])[1:-1, 1:-1]
            assert np.abs(errors).max() <= 3 and np.abs(errors.mean((0, 1))).max() < 1
            for box, mask in zip(row[f"{view}_b"], row[f"{view}_s"], strict=True):
                assert (mask >= centres_in(box, 14, 18, -0.01)).all()
                assert (mask <= centres_in(box, 14, 18, 0.01)).all()


def test_annotations_of_the_upright_image_get_no_turn():
    stored, box = places(20, 30), np.array([[1.0, 2, 8, 25]])
    upright, image = np.rot90(stored, -1), encode(photo(20, 30), exif=exif(6))
    rows = table(image=[image], mask=[upright], own=[png(stored, exif=exif(6))], boxes=[box])
    row = jd.decode_images(rows, masks=["mask", "own"], boxes="boxes", annotated="upright")[0]
    assert_same([row["mask"], row["own"], row["boxes"]], [upright, upright, np.float32(box)])
    assert_same(jd.decode_images(rows, masks="own")[0]["own"], upright)
    with pytest.raises(jd.DataError, match=r"'mask'.*annotated=.upright"):
        jd.decode_images(rows, masks="mask")[0]


def test_crops_match_torchvisions(scenes):
    transforms = pytest.importorskip("torchvision.transforms.v2.functional")
    import torch
    from torchvision import tv_tensors

    # The result is larger than any image, so the mask shows all of the box.
    settings = {"size": (128, 160), "masks": "mask", "boxes": "boxes"}
    for row, given in zip(jd.decode_images(scenes, **TRAIN | settings), scenes, strict=True):
        image = opened(given["image"])
        ys, xs = np.divmod(row["mask"].astype(int), image.width)
        box = [int(n) for n in (ys.min(), xs.min(), np.ptp(ys) + 1, np.ptp(xs) + 1)]

        def theirs(value, *how, box=box, is_flipped=xs[0, 0] > xs[0, -1]):
            crop = transforms.resized_crop(value, *box, [128, 160], *how)
            return transforms.horizontal_flip(crop) if is_flipped else crop

        assert difference(row["image"][4:-4, 4:-4], np.array(theirs(image))[4:-4, 4:-4]).max() <= 2
        mask = torch.tensor(places(image.height, image.width)[None].astype(np.float32))
        nearest = theirs(mask, transforms.InterpolationMode.NEAREST_EXACT)[0].numpy()
        assert (row["mask"] == nearest).mean() > 0.98
        boxes = tv_tensors.BoundingBoxes(
            np.float32(given["boxes"]), format="XYXY", canvas_size=image.size[::-1]
        )
        corners = theirs(boxes).numpy()
        assert_same(row["boxes_visible"], (corners[:, 2:] > corners[:, :2]).all(1))
        np.testing.assert_allclose(row["boxes"], corners * row["boxes_visible"][:, None], atol=1e-3)


def with_palette(values, **options):
    image = Image.fromarray(values).convert("P")
    image.putpalette(np.random.default_rng(0).bytes(768))
    return encode(image, "PNG", **options)


CLASSES = np.random.default_rng(0).integers(2, size=(30, 43)).astype(np.uint8)
STACK, COLOURS = np.stack([CLASSES, 7 * CLASSES]), np.dstack([CLASSES, 9 * CLASSES, CLASSES])


@pytest.mark.parametrize(
    ("given", "values"),
    [
        (png(15 * CLASSES), 15 * CLASSES),
        (png(CLASSES > 0), CLASSES),
        (png(CLASSES * np.uint16(300)), CLASSES * np.uint16(300)),
        (png(COLOURS), COLOURS),
        (with_palette(255 * CLASSES, transparency=0), 255 * CLASSES),
        *((with_palette(CLASSES << n - 1, bits=n), CLASSES << n - 1) for n in (1, 2, 4)),
        (encode(Image.fromarray(np.float32(CLASSES / 3)), "TIFF"), np.float32(CLASSES / 3)),
        ({"bytes": png(CLASSES), "path": None}, CLASSES),
        *((each, each) for each in (CLASSES > 0, np.int64(CLASSES) << 40, COLOURS, STACK)),
        (CLASSES[..., None], CLASSES),
        (list(map(png, STACK)), STACK),
        (list(STACK), STACK),
        (CLASSES.tolist(), np.int64(CLASSES)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_masks_keep_their_values(given, values):
    rows = table(image=[encode(photo(30, 43))], mask=[given])
    assert_same(jd.decode_images(rows, masks="mask")[0]["mask"], values)
    where = np.asarray(Image.fromarray(np.int32(places(30, 43))).resize((19, 50), Image.NEAREST))
    ys, xs = np.divmod(where, 43)
    expected = values[:, ys, xs] if values is STACK else values[ys, xs]
    assert_same(jd.decode_images(rows, (50, 19), crop=None, masks="mask")[0]["mask"], expected)


@pytest.mark.parametrize(("bits", "colour_type", "step"), [(8, 0, 1), (16, 0, 2), (8, 2, 3)])
def test_flat_stretches_of_a_png_match_pillows(bits, colour_type, step):
    rng = np.random.default_rng(step)
    lines = rng.integers(256, size=(200, 1 + 45 * step), dtype=np.uint8)
    lines *= rng.random(lines.shape) < 0.02
    lines[:, 0] = rng.choice(5, 200, p=[0.2, 0.3, 0.05, 0.05, 0.4])
    data = png_file(45, 200, bits, colour_type, lines.tobytes())
    assert_same(decode_plain_png(png_header(data)), np.atleast_3d(Image.open(io.BytesIO(data))))


def test_fuzz_masks():
    samples = [with_palette(CLASSES, bits=bits) for bits in (1, 4, 8)] + [png(CLASSES > 0)]
    image = encode(photo(30, 43))

    def attempt(rng):
        # Each chunk gets a fresh checksum, so that the damage reaches the kernels.
        header = png_header(data := rng.choice(samples))
        lines = bytearray(zlib.decompress(header.deflated))
        lines[:: len(lines) // 30] = rng.choices(range(5 + (rng.random() < 0.1)), k=30)
        pixels = png_chunk(b"IDAT" + zlib.compress(lines[: len(lines) - (rng.random() < 0.1)]))
        mask = data[: data.index(b"IDAT") - 4] + pixels + png_chunk(b"IEND")
        ours = jd.decode_images(table(image=[image], mask=[mask]), masks="mask")[0]["mask"]
        assert_same(ours, np.array(Image.open(io.BytesIO(mask))).astype(np.uint8))

    fuzz(attempt, 3000, "cannot be decoded", some_are_read=True)


@pytest.mark.parametrize("is_relative", [False, True])
@pytest.mark.parametrize(
    ("format", "box"),
    [
        ("xyxy", [10, 4, 50, 12]),
        ("xywh", [10, 4, 40, 8]),
        ("cxcywh", [30, 8, 40, 8]),
        ("yxyx", [4, 10, 12, 50]),
    ],
)
def test_box_formats(format, box, is_relative):
    unit = ([20, 100] if format == "yxyx" else [100, 20]) * 2 if is_relative else 1
    padding = [[0] * 4, [-1] * 4, [np.nan] * 4]
    boxes = np.array([[np.divide(box, unit), *padding]])
    rows = jd.from_arrays({"image": [encode(photo(20, 100))], "all": boxes, "one": boxes[:, 0]})
    row = jd.decode_images(
        rows, 40, boxes=["all", "one"], box_format="rel_" * is_relative + format
    )[0]
    np.testing.assert_allclose(row["all"], [[0, 8, 20, 24], *[[0] * 4] * 3], atol=1e-5)
    assert_same(row["all_visible"], np.arange(4) == 0)
    assert_same([row["one"], row["one_visible"]], [row["all"][0], np.True_])


def test_ragged_boxes_of_the_object_detection_api_reach_the_devices(real_files):
    files = [
        real_files / f"tfrecord/detection/{name}.tfrecord" for name in ("train", "val", "test")
    ]
    settings = {"column": "image/encoded", "boxes": "image/object/bbox", "box_format": "rel_xyxy"}
    rows = jd.decode_images(jd.tfrecord(files, "infer"), 32, crop=None, **settings)
    names = "image/object/bbox/xyxy", "image/object/bbox/xyxy_visible"
    batch = next(iter(jd.Loader(jd.pad(rows.select(*names), 4), 8, remainder="pad")))
    assert batch[names[0]].shape == (8, 4, 4) and len(batch[names[0]].devices()) == 8
    assert np.asarray(batch[names[1]]).sum(1)[:3].tolist() == [3, 1, 0]
    assert np.asarray(batch[names[0]])[1, 0].tolist() == [4, 8, 20, 16]


def test_a_tables_list_of_objects_stays_one(tmp_path):
    image, mask = (
        {"bytes": encode(photo(30, 43)), "path": "a"},
        {"bytes": png(CLASSES), "path": "b"},
    )
    things = [[{"box": [1.0, 2, 3, 4], "mask": mask, "label": 7}] * count for count in (0, 2, 1)]
    pq.write_table(pa.table({"image": [image] * 3, "things": things}), tmp_path / "t.parquet")
    settings = {"boxes": "things/box", "box_format": "xywh", "masks": "things/mask"}
    rows = jd.decode_images(jd.parquet(tmp_path / "t.parquet"), **settings)
    check_dataset(rows)
    expected = {"box": np.float32([1, 2, 4, 6]), "box_visible": True, "label": 7, "mask": CLASSES}
    assert_same([row["things"] for row in rows], [[], [expected] * 2, [expected]])
    padded = jd.pad(rows, 2).to_numpy()["things"]
    assert padded["box_visible"].tolist() == [[False, False], [True, True], [True, False]]
    assert padded["mask"].shape == (3, 2, 30, 43)


def test_boxes_from_a_map_can_be_padded(scenes):
    settings = TRAIN | {"boxes": "boxes", "masks": "stack"}
    made = scenes[1:].map(
        lambda row: row | {"boxes": row["boxes"].tolist(), "stack": row["stack"].copy()}
    )
    expected = jd.pad(jd.decode_images(scenes[1:], **settings), 3)
    assert_same(check_dataset(jd.pad(jd.decode_images(made, **settings), 3)), expected.to_numpy())


@pytest.mark.parametrize("setting", [{"boxes": "boxes"}, {"masks": "stack"}])
def test_a_map_does_not_hide_that_a_column_is_ragged(scenes, setting):
    made = scenes[1:].map(
        lambda row: row | {"boxes": row["boxes"].ravel(), "stack": row["stack"].copy()}
    )
    [name] = setting.values()
    ours, expected = (jd.decode_images(each, 8, **setting) for each in (made, scenes[1:]))
    assert_same(ours.select(name).to_numpy(), expected.select(name).to_numpy())
    with pytest.raises(ValueError, match=f"{name!r} is ragged"):
        jd.decode_images(made, views=VIEWS, **setting)


def test_ragged_boxes_of_each_frame_keep_their_frames():
    boxes = [np.tile(np.float32([1, 2, 3, 4]), (2, count, 1)) for count in (3, 1)]
    rows = table(image=[[png(COLOURS)] * 2] * 2, boxes=boxes)
    assert_same([row["boxes"] for row in jd.decode_images(rows, boxes="boxes")], boxes)


def test_a_tables_padded_objects_follow_each_crop_of_a_count(tmp_path):
    things = [[{"box": [1.0, 2, 3, 4], "label": 7}] * count for count in (0, 2, 1)]
    pq.write_table(pa.table({"image": [png(COLOURS)] * 3, "things": things}), tmp_path / "t")
    views = {"a": {"size": (60, 43), "crop": None, "count": 2}}
    padded = jd.pad(jd.parquet(tmp_path / "t"), 2)
    rows = jd.decode_images(padded, views=views, boxes="things/box")
    row = rows.select("things/a_box", "things/label")[2]["things"]
    assert row["a_box"].tolist() == [[[1, 4, 3, 8], [0] * 4]] * 2
    assert row["label"].tolist() == [7, 0]


def test_pad_takes_lists_of_boxes_and_leaves_polygons(tmp_path):
    boxes = [[[1.0, 2, 3, 4]] * count for count in (0, 2, 1)]
    others = {"polygons": [[[1.0] * count] for count in (6, 8, 6)], "words": [[], [["a"]], []]}
    pq.write_table(pa.table({"boxes": boxes, **others}), tmp_path / "t")
    raw = jd.parquet(tmp_path / "t")
    for rows in (raw, raw.map(lambda row: row)):
        padded = check_dataset(jd.pad(rows, 2))
        assert padded.keys() == {"boxes", "boxes_length", *others}
        assert_same(padded["boxes"], np.tri(3, 2, -1)[[0, 2, 1], :, None] * [1, 2, 3, 4])
    with pytest.raises(jd.DataError, match="record 1"):
        jd.pad(raw, {"polygons": 2}).to_numpy()


def test_annotations_change_no_pixel_and_keep_the_contract(scenes):
    both = jd.decode_images(scenes, masks=["mask", "stack"], boxes="boxes", **TRAIN)
    rows = check_dataset(both)
    assert_same(rows["image"], jd.decode_images(scenes, **TRAIN).to_numpy()["image"])
    assert [len(stack) for stack in rows["stack"]] == [0, 1, 2, 3, 0, 1]
    mixed = jd.mix([jd.pad(both, 3), jd.concat([jd.pad(both, 3)] * 2)], [1, 2], length=16)
    settings = {"shuffle": True, "seed": 3, "sharding": "host"}
    loader = jd.Loader(mixed, 8, processes=2, **settings)
    assert_same(list(loader), list(jd.Loader(mixed, 8, **settings)))
    loader.close()


def test_views_share_a_decoding_and_nothing_else(scenes, monkeypatch):
    def decoded(views):
        return jd.decode_images(scenes, flip=True, masks="mask", views=views)

    dataset = decoded(VIEWS | {"twin": VIEWS["small"]})
    rows = check_dataset(dataset)
    assert rows["small"].shape == (6, 3, 16, 20, 3) and rows["small_mask"].shape == (6, 3, 16, 20)
    assert not {"image", "mask"} & rows.keys()
    assert len({crop.tobytes() for name in ("small", "twin") for crop in rows[name][0]}) == 6
    alone = decoded({"small": VIEWS["small"] | {"count": 2}}).to_numpy()
    assert_same(alone["small"], rows["small"][:, :2])
    for name in ("twin", "small_mask", "whole_extent", "boxes"):
        assert_same(dataset.select(name).to_numpy(), {name: rows[name]})

    opens, open_image, labels = [], cutter.open_image, dataset.select("small_mask")
    monkeypatch.setattr(
        cutter, "open_image", lambda *args: opens.append(get_ident()) or open_image(*args)
    )
    dataset.to_numpy()
    assert opens.count(get_ident()) == len(scenes)  # Earlier loaders may still be prefetching.
    monkeypatch.delattr(cutter, "_decoding")
    assert_same(labels.to_numpy()["small_mask"], rows["small_mask"])


def test_views_fall_back_on_the_calls_settings(photos):
    shared = jd.decode_images(photos, 8, scale=(0.5, 1), views={"a": {"crop": "random"}, "b": {}})
    own = {"a": {"size": 8, "crop": "random", "scale": (0.5, 1)}, "b": {"size": 8}}
    assert_same(shared.to_numpy(), jd.decode_images(photos, views=own).to_numpy())
    bare = jd.decode_images(photos.map(lambda row: row["image"]), views=own)
    assert_same(check_dataset(bare), shared.to_numpy())


def test_lists_of_frames_share_their_crop_with_the_masks():
    frames = [png(COLOURS), png(COLOURS[::-1].copy())]
    rows = table(image=[frames] * 5, mask=[np.stack([CLASSES, CLASSES[::-1]])] * 5)
    for row in jd.decode_images(rows, masks="mask", mode="stored", **TRAIN):
        assert_same(row["image"][..., 0], row["mask"])
    uneven = table(image=[[frames[0], png(COLOURS[1:])]], mask=[CLASSES])
    with pytest.raises(jd.DataError, match="one size"):
        jd.decode_images(uneven, 8, masks="mask")[0]


@pytest.mark.parametrize(
    "settings",
    [
        TRAIN,
        {"size": 9},
        {"size": 9, "crop": "pad", "pad": 5},
        {"views": VIEWS},
        {"mode": "stored"},
    ],
)
@pytest.mark.parametrize("on_disk", [False, True])
def test_the_cache_changes_nothing_and_spares_masks_too(settings, on_disk, tmp_path, monkeypatch):
    gray = png(places(99, 131).astype(np.uint8))
    turned = encode(photo(99, 131), exif=exif(7))
    rows = table(image=[turned, gray] * 3, mask=[gray] * 6)
    settings = settings | {"flip": True, "masks": "mask"}
    expected = jd.decode_images(rows, **settings).to_numpy()
    cached = jd.decode_images(rows, cache=tmp_path if on_disk else True, **settings)
    assert_same(cached.to_numpy(), expected)
    monkeypatch.setattr(masks, "_values", None)
    monkeypatch.setattr(cutter.EncodedImage, "decode", None)
    assert_same(cached.to_numpy(), expected)


def test_each_setting_has_a_key_of_its_own(scenes):
    variants = [
        *({}, {"flip": True}, {"crop": "pad"}, {"crop": "pad", "pad": 1}, {"masks": "mask"}),
        *({"masks": "mask", "annotated": "upright"}, {"masks": "stack"}, {"boxes": "boxes"}),
        *({"masks": "mask", "crop": "pad", "pad": {"mask": level}} for level in (0, 1)),
        {"boxes": "boxes", "box_format": "xywh"},
        *({"views": views} for views in ({"a": {}}, {"b": {}}, {"a": {"count": 1}})),
    ]
    keys = {repr(source_of(jd.decode_images(scenes, 8, **each)).key()) for each in variants}
    assert len(keys) == len(variants)
    fixed = jd.decode_images(scenes, 8, crop="pad", masks=["mask", "stack"], boxes="boxes")
    assert_same(fixed.cache().to_numpy(), fixed.to_numpy())


@pytest.mark.parametrize(
    ("name", "value", "problem"),
    [
        ("mask", png(CLASSES)[:-30], "checksum"),
        ("mask", png(CLASSES[1:]), r"shape \(29, 43, 1\)"),
        ("mask", png(COLOURS), "channels"),
        ("mask", png(CLASSES * np.uint16(300)), "do not fit the uint8"),
        ("mask", [png(CLASSES)], "not a list"),
        ("mask", None, "NoneType"),
        ("boxes", np.array([[5, 5, 4, 9]]), "ends before it starts"),
        ("boxes", np.array([[5, 5, np.inf, 9]]), "not finite"),
        ("boxes", np.ones((2, 5)), "four numbers"),
        ("boxes", None, "Expected numbers"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_bad_annotation_is_named_or_substituted(name, value, problem):
    good = {"image": encode(photo(30, 43)), "mask": png(CLASSES), "boxes": np.array([[1, 2, 3, 4]])}
    columns = {key: [each, value if key == name else each, each] for key, each in good.items()}
    settings = {"size": 8, "masks": "mask", "boxes": "boxes"}
    with pytest.raises(jd.DataError, match=f"record 1, column '{name}'.*{problem}"):
        jd.decode_images(table(**columns), **settings).to_numpy()
    patched = jd.decode_images(table(**columns), on_error="substitute", **settings)
    assert_same(patched[1], patched[0])


@pytest.mark.parametrize("odd", [png(COLOURS), png(CLASSES[1:] * np.uint16(300)), [png(CLASSES)]])
def test_an_odd_first_mask_does_not_make_the_others_bad(odd):
    rows = table(image=[encode(photo(30, 43))] * 3, mask=[odd, png(CLASSES), png(7 * CLASSES)])
    patched = jd.decode_images(rows, masks="mask", on_error="substitute")
    assert_same(patched[1:].to_numpy()["mask"], STACK)


def test_empty_stacks_tell_their_dtype():
    stacks = [np.zeros((0, 30, 43), np.float32)] * 16 + [np.float32(STACK / 3)]
    rows = table(image=[encode(photo(30, 43))] * 17, mask=stacks)
    assert_same(jd.decode_images(rows, masks="mask")[16]["mask"], stacks[16])


def test_a_bad_mask_is_found_in_its_own_file(tmp_path):
    for name, data in {"a.jpg": encode(photo(30, 43)), "a.png": png(CLASSES[1:])}.items():
        (tmp_path / name).write_bytes(data)
    pairs = jd.zip({"image": jd.files(tmp_path / "a.jpg"), "mask": jd.files(tmp_path / "a.png")})
    with pytest.raises(jd.DataError, match=r"a\.png"):
        jd.decode_images(pairs, 8, masks="mask")[0]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"masks": "nothing"}, "no column.*'stack'"),
        ({"masks": "label"}, "masks are encoded images"),
        ({"masks": 3}, "a column's name"),
        ({"masks": "image"}, "2 times"),
        ({"boxes": "label"}, "four numbers"),
        ({"boxes": "boxes", "box_format": "rel_xyxy"}, "looks like pixels"),
        ({"boxes": "fractions"}, 'Pass box_format="rel_xyxy"'),
        ({"boxes": "sides"}, "ends before it starts"),
        ({"box_format": "xywh"}, "needs boxes="),
        ({"box_format": "coco"}, "one of"),
        ({"annotated": "turned"}, "one of"),
        ({"flip": 0.5}, "one of"),
        ({"size": None, "crop": "pad"}, "needs a size"),
        ({"pad": 3}, 'needs crop="pad"'),
        ({"crop": "pad", "pad": 256}, "from 0 to 255"),
        ({"crop": "pad", "pad": (1, 2)}, "each channel"),
        ({"crop": "pad", "pad": {"mask": 1}}, "A name in pad"),
        ({"crop": "pad", "masks": "mask", "pad": {"mask": -1}}, "does not fit.*uint16"),
        ({"views": {}}, "maps new names"),
        ({"views": {"a": {"mode": "L"}}}, r"views\['a'\].*not 'mode'"),
        ({"views": {"a": {"count": 0}}}, "at least 1"),
        ({"views": {"a": {"size": None}}}, "size is needed"),
        ({"views": {"a": {}}, "scale": (0.5, 1)}, 'need crop="random"'),
        ({"views": {"label": {}}}, "second column named 'label'"),
        ({"views": {"a": {"count": 2}}, "boxes": "boxes"}, "pad the boxes first"),
    ],
)
def test_bad_settings_are_refused(scenes, settings, message):
    more = {"fractions": np.tile([0, 0, 1, 0.5], (6, 1)), "sides": np.tile([9, 9, 5, 5], (6, 1))}
    rows = jd.from_arrays(scenes.to_numpy() | more | {"label": np.arange(6)})
    with pytest.raises((KeyError, TypeError, ValueError), match=message):
        jd.decode_images(rows, **{"size": 8} | settings)


def test_padded_boxes_follow_each_crop_of_a_count(scenes, tmp_path):
    jd.write_tfrecord(scenes.select("image", "boxes"), tmp_path / "records", 1)
    features = {"image": F.Bytes(), "boxes": F.VarLen(F.Fixed((4,), "int32"), 3)}
    records = jd.tfrecord(f"{tmp_path}/records*", features)
    rows = jd.decode_images(records, views=VIEWS, boxes="boxes").to_numpy()
    assert rows["small_boxes"].shape == (6, 3, 3, 4)
    assert_same(rows["whole_boxes_visible"], np.arange(3) < rows["boxes_length"][:, None])
    second = jd.decode_images(scenes, views={"small": VIEWS["small"]}, masks="mask")[3][
        "small_mask"
    ]
    for mask, boxes in zip(second, rows["small_boxes"][3], strict=True):
        for box, filled in zip(boxes, scenes[3]["stack"], strict=True):
            assert (filled.flat[mask] >= centres_in(box, 16, 20, -0.01)).all()
            assert (filled.flat[mask] <= centres_in(box, 16, 20, 0.01)).all()


def test_sizes_come_from_headers(scenes):
    assert_same(image_sizes(scenes), np.int32(SIZES))
    assert image_sizes(scenes[:0]).shape == (0, 2)
    cut_short = encode(photo(200, 300), exif=exif(6))[:1000]
    rows = table(jpg=[cut_short, encode(photo(5, 7), "WEBP"), b"junk"])
    sizes = image_sizes(rows, column="jpg", on_error="substitute")
    assert sizes.tolist() == [[300, 200], [5, 7], [300, 200]]
    with pytest.raises(jd.DataError, match="record 2, column 'jpg'"):
        image_sizes(rows, column="jpg")
