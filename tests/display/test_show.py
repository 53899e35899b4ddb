import io
import sys
import wave

import jax.numpy as jnp
import matplotlib
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from matplotlib import pyplot
from matplotlib.figure import Figure
from pictures import encode, photo
from PIL import Image

import jaxdata as jd

matplotlib.use("agg")
PIXELS = np.random.default_rng(0).integers(256, size=(20, 6, 7, 3), dtype=np.uint8)
LABELS = np.arange(20, dtype=np.int32) % 3
IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
CLASSES = ["cat", "dog", "owl"]
DATA = jd.from_arrays({"image": PIXELS, "label": LABELS}, classes=CLASSES)


@pytest.fixture
def drawn(monkeypatch, tmp_path):
    """Calls `show`, and returns the captions and the pictures that it saved."""
    figures, save = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda f, path: (figures.append(f), save(f, path)))

    def show(*arguments, **settings):
        jd.show(*arguments, path=tmp_path / "grid.png", **settings)
        with Image.open(tmp_path / "grid.png") as saved:
            assert saved.format == "PNG"
        show.figure = figures.pop()
        tiles = show.figure.axes
        pictures = [np.asarray(tile.images[0].get_array()) for tile in tiles if tile.images]
        return [tile.get_title() for tile in tiles], pictures

    return show


def test_a_dataset_is_drawn_with_its_class_names(drawn):
    captions, pictures = drawn(DATA)
    assert captions == [CLASSES[label] for label in LABELS[:16]]
    np.testing.assert_allclose(pictures, PIXELS[:16] / 255)
    assert not pyplot.get_fignums()


def test_a_loader_shows_its_next_batch_and_stays(drawn):
    loader = jd.Loader(DATA, 8, remainder="pad")
    loader.seek(2)
    _, pictures = drawn(loader)
    np.testing.assert_allclose(pictures, PIXELS[16:] / 255)
    assert loader.step == 2


def test_one_example(drawn):
    captions, pictures = drawn(DATA[1], classes=CLASSES)
    assert captions == ["dog"]
    np.testing.assert_allclose(pictures, PIXELS[1:2] / 255)


def test_one_example_of_arrays_alone(drawn):
    for example in (PIXELS[0], {"image": jnp.asarray(PIXELS[0]), "mask": np.ones((6, 7), int)}):
        np.testing.assert_allclose(drawn(example)[1], PIXELS[:1] / 255)


def test_a_tables_lists_of_boxes_of_which_one_is_empty(drawn, tmp_path):
    found = [[], [{"bbox": [1.0, 2.0, 4.0, 5.0], "category": 2}]]
    images = [encode(photo(8, 8))] * 2
    pq.write_table(pa.table({"image": images, "objects": found}), tmp_path / "a.parquet")
    drawn(jd.parquet(tmp_path / "a.parquet"), classes=CLASSES)
    assert list(map(outlines, tiles := drawn.figure.axes)) == [[], [[1, 2, 4, 5]]]
    assert tiles[1].texts[0].get_text() == "owl"


def test_an_endless_mix(drawn):
    assert len(drawn(jd.mix([DATA, DATA], [1, 1]), 2)[1]) == 2


@pytest.mark.parametrize(
    ("images", "expected"),
    [
        (PIXELS.transpose(0, 3, 1, 2), PIXELS),
        (PIXELS[..., 0], PIXELS[..., 0]),
        (PIXELS[..., :1], PIXELS[..., 0]),
        (PIXELS / 255, PIXELS),
        (PIXELS.astype(np.int32), PIXELS),
        (jnp.asarray(PIXELS / 64 - 2, jnp.bfloat16), PIXELS),
    ],
)
def test_layouts_and_scales_in_a_tuple(drawn, images, expected):
    captions, pictures = drawn((images, LABELS), 3, classes=CLASSES)
    assert captions == CLASSES
    np.testing.assert_allclose(pictures, expected[:3] / 255, atol=0.02)


def test_encoded_images_of_any_size_and_a_broken_one(drawn):
    images = [encode(photo(30, 40), "PNG"), encode(photo())[:100], encode(photo(600, 20))]
    captions, pictures = drawn({"jpg": images, "label": [b"a", b"b", b"c"]})
    assert captions == ["a", "b", "c"]
    assert [picture.shape for picture in pictures] == [(30, 40, 3), (300, 10, 3)]
    np.testing.assert_allclose(pictures[0], np.asarray(photo(30, 40)) / 255)


def test_captions_are_never_mathematics(drawn):
    classes = ["$\\nope{$", "a\x1b[2J", "x" * 100]
    captions, _ = drawn(DATA, 3, classes=classes)
    assert captions[:2] == ["$\\nope{$", "a\\x1b[2J"] and len(captions[2]) < 40


def test_captions_wrap_between_words(drawn):
    texts = ["Staffordshire bullterrier", "great_white_hammerhead_shark", "one two three " * 20]
    captions, _ = drawn({"image": PIXELS[:3], "caption": texts})
    assert captions[:2] == ["Staffordshire\nbullterrier", "great_white_\nhammerhead_shark"]
    assert captions[2].count("\n") == 3 and captions[2].endswith("...")
    assert set(captions[2].rstrip(".").split()) == {"one", "two", "three"}


def outlines(tile):
    return [[*line.get_xydata()[0], *line.get_xydata()[2]] for line in tile.lines]


def test_masks_and_boxes_lie_over_their_own_views(drawn):
    mask = np.zeros((40, 60), np.uint8)
    mask[10:30, 20:40], mask[:4] = 2, 255
    example = {"image": encode(photo(40, 60)), "mask": encode(Image.fromarray(mask), "PNG")}
    example |= {"boxes": np.array([[20, 10, 40, 30], [0, 0, 3, 3]]), "labels": np.array([2, 1])}
    views = {"whole": {"size": (40, 60)}, "zoom": {"size": 20, "crop": "random", "count": 3}}
    data = jd.decode_images(
        jd.from_source([example]), 20, masks=["mask"], boxes=["boxes"], views=views
    )
    captions, _ = drawn(data, classes=CLASSES)
    row, tiles = data[0], drawn.figure.axes
    assert captions == [""] * 4
    given = [(row["whole"], row["whole_mask"], row["whole_boxes"])]
    given += zip(row["zoom"], row["zoom_mask"], row["zoom_boxes"], strict=True)
    for tile, (pixels, classes, boxes) in zip(tiles, given, strict=True):
        picture, tint = (layer.get_array() for layer in tile.images)
        np.testing.assert_allclose(picture, pixels / 255)
        np.testing.assert_array_equal(tint[..., 3] > 0, classes > 0)
        assert outlines(tile) == boxes[boxes.any(axis=1)].tolist()
    assert [text.get_text() for text in tiles[0].texts][:2] == ["whole", "owl"]
    assert [text.get_text() for text in drawn.figure.legends[0].texts] == ["owl", "ignored"]


def test_each_instance_has_a_colour_and_a_depth_stands_beside(drawn):
    stack = np.arange(7) == np.arange(3)[:, None, None] * np.ones((6, 1))
    _, pictures = drawn({"image": PIXELS[:1], "masks": stack[None], "depth": stack[:1] * 2.5})
    colors = drawn.figure.axes[0].images[1].get_array()[0]
    assert len(np.unique(colors[:3, :3], axis=0)) == 3 and not colors[3:, 3].any()
    np.testing.assert_allclose(pictures[1], stack[0])


def test_boxes_of_another_convention_need_their_format(drawn):
    for box, format in (([4, 3, 2, 3], "xywh"), ([0.5, 4 / 7, 1, 6 / 7], "rel_yxyx")):
        batch = {"image": PIXELS[:1], "bbox": np.array([[box]])}
        drawn(batch)
        assert not outlines(drawn.figure.axes[0])
        drawn(batch, box_format=format)
        np.testing.assert_allclose(outlines(drawn.figure.axes[0]), [[4, 3, 6, 6]])


@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 3, 1, 2), (3, 0, 1, 2)])
def test_a_clip_is_a_strip_from_its_first_frame_to_its_last(drawn, axes):
    captions, pictures = drawn({"video": PIXELS[:15].transpose(axes)[None], "label": ["run"]})
    assert captions == ["run"] + [""] * 7
    np.testing.assert_allclose(pictures, PIXELS[:15:2] / 255)


def test_sound_is_a_spectrogram_with_its_padding_marked(drawn):
    tone = np.sin(2 * np.pi * 2000 * np.arange(4000) / 16000).astype(np.float32)
    with wave.open(encoded := io.BytesIO(), "wb") as stream:
        stream.setparams((1, 2, 16000, 0, "NONE", ""))
        stream.writeframes((tone * 9999).astype("<i2").tobytes())
    files = jd.from_source([{"take": encoded.getvalue(), "text": "beep"}])
    captions, [levels] = drawn(jd.decode_audio(files, 16000, seconds=0.5, column="take"))
    assert captions == ["beep"] and drawn.figure.axes[0].texts[0].get_text() == "0.25 s, to 8 kHz"
    assert levels[::-1, 100].argmax() == 64 and np.isnan(levels[0]).mean() == 0.5
    for frames, axes in ((90, (0, 1, 2)), (90, (0, 2, 1)), (25, (0, 1, 2))):
        features = np.arange(40.0) * np.ones((1, frames, 1))
        [levels] = drawn({"mel": features.transpose(axes)})[1]
        np.testing.assert_allclose(levels, features[0].T[::-1] / 39, 1e-6)


@pytest.mark.parametrize(
    ("mean", "std", "dtype", "settings"),
    [
        (*IMAGENET, np.float32, {}),
        (*IMAGENET, jnp.bfloat16, {}),
        (0.5, 0.5, np.float32, {}),
        ((0.9, 0.1, 0.3), 0.1, np.float32, {"mean": (0.9, 0.1, 0.3), "std": 0.1}),
    ],
)
def test_normalisation_is_undone_for_a_picture_without_black_or_white(
    drawn, mean, std, dtype, settings
):
    sunset = np.linspace([230, 120, 30], [40, 30, 90], 900).round().reshape(1, 30, 30, 3) / 255
    _, pictures = drawn({"image": ((sunset - mean) / std).astype(dtype)}, **settings)
    np.testing.assert_allclose(pictures, sunset, atol=0.03)


def test_soft_unknown_and_chosen_labels(drawn):
    batch = {
        "image": np.full((2, 4, 4), np.nan),
        "mask": np.ones((2, 4, 4)),
        "label": np.array([[0, 1, 0], [0.3, 0, 0.7]], np.float32),
        "guess": np.array([-1, 3]),
        "scale": 0.5,
    }
    assert drawn(batch, classes=CLASSES)[0] == ["dog", "owl 70%"]
    captions, pictures = drawn(batch, classes=CLASSES, image="mask", label="guess")
    assert captions == ["-1", "3"] and np.all(pictures)


def test_a_table(capsys, monkeypatch):
    rows = {"label": [1, 0], "text": ["\x1b[31mred", "猫"], "z": np.ones((2, 9), np.int8)}
    monkeypatch.setenv("COLUMNS", "80")
    jd.show(jd.from_arrays(rows, classes=CLASSES))
    assert capsys.readouterr().out.splitlines() == [
        "label    text         z",
        "1 (dog)  \\x1b[31mred  int8[9] 1, 1, 1, 1, 1, 1, ...",
        "0 (cat)  猫           int8[9] 1, 1, 1, 1, 1, 1, ...",
    ]
    monkeypatch.setenv("COLUMNS", "40")
    jd.show(rows, 1)
    assert capsys.readouterr().out.splitlines()[:2] == ["0  label  1", "   text   \\x1b[31mred"]


def test_without_a_screen_pictures_give_way_to_a_table(capsys):
    jd.show(DATA, 2)
    assert "1 (dog)" in (out := capsys.readouterr().out) and "path=" in out
    assert not pyplot.get_fignums()
    jd.show(DATA, 2, table=True)
    assert "1 (dog)" in (out := capsys.readouterr().out) and "path=" not in out
    jd.show(DATA[:0])
    assert capsys.readouterr().out.split() == ["image", "label"]


def test_with_a_screen_a_window_opens(monkeypatch):
    tiles = []
    canvas = "matplotlib.backends.backend_agg.FigureCanvasAgg"
    monkeypatch.setattr(f"{canvas}.required_interactive_framework", "headless")
    monkeypatch.setattr(pyplot, "show", lambda: (tiles.extend(pyplot.gcf().axes), pyplot.close()))
    jd.show(DATA, 3)
    assert len(tiles) == 3


@pytest.mark.parametrize(
    ("data", "settings", "message"),
    [
        (jd.Splits({"train": DATA}), {}, "one of the splits"),
        (DATA, {"count": 0}, "count must be at least 1"),
        (DATA, {"image": "photo"}, "'image', 'label', not 'photo'"),
        (DATA, {"image": "label", "path": "unused.png"}, "An image is"),
        (DATA, {"masks": "label"}, "no masks of the pictures' height"),
        (DATA, {"boxes": "label"}, "four numbers"),
        (DATA, {"sound": "label"}, "A sound is"),
        (DATA, {"box_format": "coco"}, "box_format must be one of"),
        ({"image": PIXELS / 9}, {"mean": (1, 2)}, "have 3 channels"),
        (DATA.select("label"), {"path": "unused.png"}, "none were found"),
        ({"a": np.zeros(2), "b": np.zeros(3)}, {}, "equally long"),
    ],
)
def test_mistakes(data, settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jd.show(data, **settings)


def test_a_missing_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(ImportError, match=r"\[plots\]"):
        jd.show(DATA)
