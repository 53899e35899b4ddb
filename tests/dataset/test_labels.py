"""`jd.zip`, `encode` and `split(stratify=)`."""

import numpy as np
import pytest
from contract import assert_same, check_dataset
from pictures import encode, photo
from zip_files import write_zip

import jaxdata as jd

BREEDS = ["pug", "collie", "pug", "akita", "pug", "collie"]
PNG = encode(photo(4, 4), "PNG")


def test_zip_puts_datasets_and_arrays_side_by_side():
    table = jd.from_arrays({"a": np.arange(6)}, classes=["other"])
    labels = jd.from_arrays(np.arange(6) % 2, classes=["even", "odd"])
    zipped = jd.zip({"table": table, "x": np.ones((6, 2)), "name": BREEDS, "label": labels})
    rows = check_dataset(zipped)
    assert (rows["table"]["a"].tolist(), rows["name"].tolist()) == (list(range(6)), BREEDS)
    assert zipped.classes == ("even", "odd")
    with pytest.raises(ValueError, match=r"lengths are \{'a': 6, 'b': 5\}"):
        jd.zip({"a": table, "b": BREEDS[1:]})
    with pytest.raises(TypeError, match="takes a dict"):
        jd.zip([table, table])


def test_a_star_import_leaves_pythons_zip():
    exec("from jaxdata import *", names := {})
    assert "files" in names and "zip" not in names


def test_selecting_from_a_zip_reads_less_and_keeps_draws_and_states():
    reads = []
    noisy = jd.from_arrays(np.zeros(8)).random_map(lambda _, rng: rng.random())
    watched = jd.from_arrays(np.arange(8)).map(lambda n: reads.append(n) or n)
    zipped = jd.zip({"n": watched, "a": noisy, "b": noisy})
    rows, narrow = zipped.to_numpy(), zipped.select("b")
    assert not np.isin(rows["a"], rows["b"]).any()
    reads.clear()
    assert_same(narrow.to_numpy(), {"b": rows["b"]})
    assert not reads
    whole, part = (jd.Loader(each, 4, shuffle=True, sharding="host") for each in (zipped, narrow))
    assert whole.get_state() == part.get_state()


def test_a_stand_in_comes_with_its_own_label(tmp_path):
    path = write_zip(tmp_path / "x.zip", {f"{n}.png": b"junk" if n == 2 else PNG for n in range(4)})
    files = jd.files("*", root=path)
    zipped = jd.zip({"label": np.arange(4), "image": files})
    with pytest.raises(jd.DataError, match=r"x\.zip/2\.png"):
        jd.decode_images(zipped, 2).to_numpy()
    pixels = jd.decode_images(files, 2, on_error="substitute")
    for dataset in (
        jd.decode_images(zipped, 2, on_error="substitute"),
        jd.zip({"label": np.arange(4), "image": pixels}),
        jd.zip({"label": np.arange(4), "image": pixels.cache()}),
    ):
        loader = jd.Loader(dataset, 4, remainder="pad", sharding="host")
        [batch] = loader
        assert batch["label"].tolist() == [0, 1, 0, 3]
        assert batch["row_mask"].tolist() == [True, True, False, True]
        assert loader.stats.substituted == 1


@pytest.mark.parametrize(
    ("values", "classes", "labels"),
    [
        (BREEDS, ("akita", "collie", "pug"), [2, 1, 2, 0, 2, 1]),
        ([b"b", "é".encode(), b"b"], ("b", "é"), [0, 1, 0]),
        (np.array([10, 9, -1]), ("-1", "9", "10"), [2, 1, 0]),
        (np.array([True, False]), ("False", "True"), [1, 0]),
    ],
)
def test_encode_numbers_the_sorted_values(values, classes, labels):
    table = jd.from_arrays({"of": {"dog": values}, "n": np.arange(len(values))})
    encoded = table.encode("of/dog")
    assert encoded.classes == classes
    assert_same(check_dataset(encoded)["of"]["dog"], np.int32(labels))
    assert_same(table[:1].encode("of/dog", encoded.classes)[0], encoded[0])


def test_given_classes_fix_the_labels_and_name_a_cache(tmp_path):
    table = jd.from_arrays({"label": BREEDS})
    for classes in (["pug", "collie", "akita"], ["akita", "pug", "collie", "husky"]):
        rows = table.encode("label", classes).cache(tmp_path).to_numpy()
        assert [classes[label] for label in rows["label"]] == BREEDS
    with pytest.raises(jd.DataError, match=r"record 3.*'akita' is not in classes"):
        table.encode("label", {"pug", "collie"}).to_numpy()
    for classes in (BREEDS, {"pug": 2, "collie": 1, "akita": 0}):
        with pytest.raises(ValueError, match="list of distinct"):
            table.encode("label", classes)


@pytest.mark.parametrize(
    "call", [lambda ds, name: ds.encode(name), lambda ds, name: ds.split([1, 2], stratify=name)]
)
def test_a_column_that_holds_no_classes_is_explained(call):
    gaps = {"text": np.array(["a", "b", None], object), "number": np.array([0, 1, np.nan])}
    table = jd.from_arrays({**gaps, "wide": np.ones((3, 2))})
    for name in gaps:
        with pytest.raises(jd.DataError, match=f"record 2, column '{name}'.*Fill or filter"):
            call(table, name)
    with pytest.raises(KeyError, match="no column 'label'"):
        call(table, "label")
    with pytest.raises(TypeError, match="not a class a row"):
        call(table, "wide")
    with pytest.raises(TypeError, match="Name a column"):
        call(table, np.arange(3))
    with pytest.raises(ValueError, match="freeze"):
        call(table.random_map(lambda example, rng: example), "text")


def test_only_the_column_of_classes_is_read():
    junk = jd.zip({"image": [b"junk"] * 6, "label": BREEDS})
    dataset = jd.decode_images(junk, 4, crop="random").encode("label")
    assert list(map(len, dataset.split([0.5, 0.5], stratify="label"))) == [3, 3]


@pytest.mark.parametrize("fractions", [[0.8, 0.2], [0.7, 0.15, 0.15], [900, 0, 99, 1]])
def test_a_stratified_split_has_each_class_in_proportion(fractions):
    rng = np.random.default_rng(0)
    labels = np.minimum(rng.zipf(1.5, 1000), 200)
    table = jd.from_arrays({"label": labels, "n": np.arange(1000)})

    def rows(**settings):
        return [part.to_numpy()["n"] for part in table.split(fractions, **settings)]

    parts = rows(stratify="label")
    assert list(map(len, parts)) == list(map(len, rows()))
    assert sorted(np.concatenate(parts)) == list(range(1000))
    for part in parts:
        assert (np.diff(part) > 0).all()
        due = np.bincount(labels) * len(part) / 1000
        assert np.abs(np.bincount(labels[part], minlength=len(due)) - due).max() < 2
    assert_same(rows(stratify="label"), parts)
    assert rows(stratify="label", seed=1)[0].tolist() != parts[0].tolist()


def test_a_stratified_split_never_changes():
    """Saved states depend on it."""
    table = jd.from_arrays({"label": BREEDS * 2, "n": np.arange(12)})
    assert table.split([8, 4], stratify="label")[1].to_numpy()["n"].tolist() == [2, 3, 7, 10]


def test_a_list_in_a_zip_has_an_item_for_each_row():
    chats = [[{"role": "user"}], [{"role": "user"}, {"role": "tool"}]]
    zipped = jd.zip({"x": [np.array([1, 2]), np.array([3, 4])], "chat": chats})
    assert zipped.to_numpy()["x"].tolist() == [[1, 2], [3, 4]]
    assert [row["chat"] for row in zipped] == chats
    assert jd.zip({"label": [None, "pug"]}).to_numpy()["label"].tolist() == [None, "pug"]
