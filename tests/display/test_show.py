import sys

import jax.numpy as jnp
import matplotlib
import numpy as np
import pytest
from matplotlib import pyplot
from matplotlib.figure import Figure
from pictures import encode, photo
from PIL import Image

import jaxdata as jd

matplotlib.use("agg")
PIXELS = np.random.default_rng(0).integers(256, size=(20, 6, 7, 3), dtype=np.uint8)
LABELS = np.arange(20, dtype=np.int32) % 3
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
        tiles = figures.pop().axes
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
