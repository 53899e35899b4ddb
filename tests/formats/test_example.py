import zlib

import numpy as np
import pytest
from contract import assert_same, check_dataset
from protos import InMemory, dataset, example, listed, png

import jaxdata as jd
from jaxdata import features as F
from jaxdata.formats.example import infer_features, parsed
from jaxdata.views.dataset import SourceDataset
from jaxdata.views.substitute import with_error_policy

PIXELS = np.random.default_rng(0).integers(256, size=(9, 4, 5, 3), dtype=np.uint8)


def column(feature, *values):
    """The arrays that `feature` makes of records that each hold one value."""
    is_list = isinstance(feature, F.Sequence)
    records = [example({}, {"x": v}) if is_list else example({"x": v}) for v in values]
    return dataset(records, {"x": feature}).to_numpy()


def test_every_feature_keeps_the_contract():
    records = [
        example(
            {"raw": p.tobytes(), "png": png(p), "n": i, "ids": np.arange(i), "text": b"a\0" * i},
            {"steps": [[i, -i]] * i},
        )
        for i, p in enumerate(PIXELS)
    ]
    features = {
        "raw": F.Raw((4, 5, 3), "uint8"),
        "png": F.Image((4, 5, 3)),
        "label": F.Fixed((), "int32", key="n"),
        "ids": F.VarLen("int16", max_len=8),
        "ragged": F.VarLen("int64", key="ids"),
        "text": F.Bytes(),
        "steps": F.Sequence(F.Fixed((2,), "int8"), max_len=8),
    }
    rows = check_dataset(dataset(records, features))
    assert_same([rows["raw"], rows["png"]], [PIXELS, PIXELS])
    counts = np.arange(9, dtype=np.int32)
    assert_same([rows["label"], rows["ids_length"], rows["steps_length"]], [counts] * 3)
    assert rows["ids"][3].tolist() == [0, 1, 2, 0, 0, 0, 0, 0]
    assert listed(rows["ragged"][:3]) == [[], [0], [0, 1]]
    assert rows["text"][2] == b"a\0a\0"
    assert rows["steps"][2, :3].tolist() == [[2, -2], [2, -2], [0, 0]]


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint8", "int16", "uint16", "int32", "uint32"])
@pytest.mark.parametrize("count", [1, 3, 700])
def test_integers_narrow_only_when_they_fit(dtype, count):
    low, high = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    feature = F.Fixed((count,), dtype)
    for edge, beyond in [(low, low - 1), (high, high + 1)]:
        fits, overflows = ([0] * (count - 1) + [last] for last in (edge, beyond))
        assert_same(column(feature, fits)["x"], np.array([fits], dtype))
        with pytest.raises(jd.DataError, match=f"{beyond} does not fit {dtype}") as caught:
            column(feature, fits, overflows)
        assert (caught.value.file, caught.value.record, caught.value.column) == ("memory", 1, "x")


def test_uint64_takes_the_bits():
    assert column(F.Fixed((), "uint64"), -1)["x"].tolist() == [2**64 - 1]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_floats_convert(dtype):
    values = [0.5, -np.inf]
    assert_same(column(F.Fixed((2,), dtype), values)["x"], np.array([values], dtype))
    padded = column(F.VarLen(dtype, 3, pad=2), values)["x"]
    assert_same(padded, np.array([[*values, 2]], dtype))


@pytest.mark.parametrize(
    ("feature", "value", "expected"),
    [
        (F.Fixed((), "int32", default=-1), 7, [7, -1, -1]),
        (F.Fixed((2,), "float64", default=0.1), [1.0, 2.0], [[1, 2], [0.1, 0.1], [0.1, 0.1]]),
        (F.Bytes(default=b"-\0"), b"", [b"", b"-\0", b"-\0"]),
        (F.Raw((2,), ">u2", default=[8, 9]), b"\0\1\1\0", [[1, 256], [8, 9], [8, 9]]),
        (F.Raw((), "int8", 5, compression="zlib"), zlib.compress(b"\3"), [3, 5, 5]),
        (F.VarLen("float32"), [1.5], [[1.5], [], []]),
        (F.VarLen("bytes"), [b"a", b""], [[b"a", b""], [], []]),
    ],
    ids=repr,
)
def test_absent_and_kindless_features(feature, value, expected):
    records = [example({"x": value}), example({"x": None}), b""]
    assert listed(dataset(records, {"x": feature}).to_numpy()["x"]) == expected


def test_padding_and_truncation():
    rows = column(F.VarLen("int8", 3, pad=-1, overlong="truncate"), [1], [1, 2, 3, 999])
    assert rows["x"].tolist() == [[1, -1, -1], [1, 2, 3]]
    assert rows["x_length"].tolist() == [1, 3]
    assert np.signbit(column(F.VarLen("float32", 2, pad=-0.0), [1.0])["x"][0, 1])


def test_lists_of_tensors_and_images():
    boxes = column(F.VarLen(F.Fixed((2,), "float32"), 2), [1.0, 2.0], [1.0, 2.0, 3.0, 4.0])
    assert boxes["x"].tolist() == [[[1, 2], [0, 0]], [[1, 2], [3, 4]]]
    assert boxes["x_length"].tolist() == [1, 2]
    frames = [png(pixels) for pixels in PIXELS[:3]]
    assert_same(column(F.VarLen(F.Image((4, 5, 3))), frames)["x"][0], PIXELS[:3])
    cut = column(F.VarLen(F.Image((4, 5, 3)), 2, overlong="truncate"), frames, frames[2:])["x"]
    assert_same(cut, np.stack([PIXELS[:2], [PIXELS[2], 0 * PIXELS[2]]]))
    assert column(F.VarLen(F.Raw((), "uint16"), 2), [b"\1\1"])["x"].tolist() == [[257, 0]]


def test_raw_arrays():
    assert listed(column(F.Raw((None, 2), "uint8"), b"", b"\1\2")["x"]) == [[], [[1, 2]]]
    assert column(F.Raw((2,), "bool"), b"\0\7")["x"].view(np.uint8).tolist() == [[0, 1]]
    packed = zlib.compress(PIXELS.tobytes())
    assert_same(column(F.Raw((-1, 4, 5, 3), "uint8", compression="zlib"), packed)["x"][0], PIXELS)


def test_feature_lists():
    steps = [[1, 2], None, [3]]
    assert listed(column(F.Sequence(F.VarLen("int32")), steps, [])["x"]) == [[[1, 2], [], [3]], []]
    rows = column(F.Sequence(F.VarLen("int32", 2), 4), steps)
    assert rows["x"].tolist() == [[[1, 2], [0, 0], [3, 0], [0, 0]]]
    assert (rows["x_length"].tolist(), rows["x_lengths"].tolist()) == ([3], [[2, 0, 1, 0]])
    assert listed(column(F.Sequence(F.Fixed((), "int32", -1)), [4, None])["x"]) == [[4, -1]]
    assert listed(column(F.Sequence("bytes"), [b"a", b"b"])["x"]) == [[b"a", b"b"]]


def test_nested_names_join_and_select_skips_the_rest():
    records = [example({"a/b/c": 1, "bad": b"no image", "ids": [5]})]
    features = {
        "a": {"b": {"c": F.Fixed((), "int32")}},
        "bad": F.Image((1, 1, 1)),
        "ids": F.VarLen("int32", 2),
    }
    data = dataset(records, features)
    assert data.select("a", "ids_length")[0] == {"a": {"b": {"c": 1}}, "ids_length": 1}
    with pytest.raises(jd.DataError, match="column 'bad'"):
        data[0]


@pytest.mark.parametrize(
    ("feature", "good", "bad", "message"),
    [
        (F.Fixed((), "int32"), 1, None, "absent. If it is optional, give it a default="),
        (F.Fixed((), "int32", 0), 1, np.zeros(0, int), "length of 0"),
        (F.Fixed((2,), "int32"), [1, 2], [1, 2, 3], r'length of 3.*F.VarLen\("int32"\)'),
        (F.Fixed((), "int32"), 1, 1.0, r'list of float.*F.VarLen\("float32"\)'),
        (F.Fixed((), "float16"), 1.0, 1e6, "does not fit float16"),
        (F.Bytes(), b"", [b"a", b"b"], r'F.VarLen\("bytes"\)'),
        (F.Raw((2,), "int16"), b"1234", b"123", "has 3 bytes, but .* needs 4"),
        (F.Raw((None,), "int16"), b"12", b"123", "3 bytes do not make an array"),
        (F.Raw((), "int8", compression="zlib"), zlib.compress(b"1"), b"junk", "not zlib"),
        (
            F.Raw((), "int8", compression="zlib"),
            zlib.compress(b"1"),
            zlib.compress(b"1")[:-2],
            "short",
        ),
        (
            F.Raw((), "int8", compression="zlib"),
            zlib.compress(b"1"),
            zlib.compress(b"12"),
            "more than",
        ),
        (F.Image((4, 5, 3)), png(PIXELS[0]), png(PIXELS[0, :2]), "2 high"),
        (F.VarLen("int32", 2), [1], [1, 2, 3], r'F.VarLen\("int32", max_len=3\)'),
        (F.VarLen("int8"), [1], [1, 200], "200 does not fit int8"),
        (F.VarLen(F.Fixed((2,), "int32")), [1, 2], [1, 2, 3], "length of 3"),
        (F.VarLen(F.Image((4, 5, 3))), [png(PIXELS[0])] * 3, [b"junk"], "not an image"),
        (F.VarLen(F.Image((2**14, 2**14, 4))), None, [b""] * 5, "limit of 4 GiB"),
        (F.Sequence("int32"), [1, 2, 3], [1, [2, 3]], "length of 2"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_record_that_does_not_fit_is_named(feature, good, bad, message):
    with pytest.raises(jd.DataError, match=message) as caught:
        column(feature, good, good, bad, good)
    assert (caught.value.record, caught.value.column) == (2, "x")


def test_errors_point_to_the_feature_that_was_meant():
    records = [example({"label": 1}, {"steps": [1]})]
    for features, message in [
        ({"lable": F.Fixed((), "int32")}, r"features are \['label', 'steps'\]"),
        ({"steps": F.VarLen("int32")}, "is a feature list.*Use F.Sequence"),
        ({"label": F.Sequence("int32")}, "is no feature list"),
    ]:
        with pytest.raises(jd.DataError, match=message):
            dataset(records, features)[0]
    with pytest.raises(jd.DataError, match=r"not a well-formed tf\.train\.Example"):
        dataset([b"plain text"], {"label": F.VarLen("int32")})[0]


def test_substitution_replaces_only_the_bad_rows():
    records = InMemory([b"junk", example({"x": 1}), example({"x": 2}), example({"x": 2.0})])
    source = with_error_policy(parsed(records, {"x": F.Fixed((), "int32")}), "substitute")
    assert SourceDataset(source).to_numpy()["x"].tolist() == [1, 1, 2, 1]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: F.Fixed((None,), "int32"), "F.VarLen"),
        (lambda: F.Fixed((), "string"), "F.Bytes"),
        (lambda: F.Fixed((), "complex64"), "F.Raw"),
        (lambda: F.Fixed((2.5,), "int32"), "integer"),
        (lambda: F.Fixed((), "uint8", default=-1), "default=-1 does not fit"),
        (lambda: F.Fixed((), "int32", default=0.5), "does not fit"),
        (lambda: F.Fixed((2,), "int32", default=[1, 2, 3]), "does not fit"),
        (lambda: F.Raw((None, None), "uint8"), "Only one"),
        (lambda: F.Raw((2**20, 2**20), "uint8"), "4 GiB"),
        (lambda: F.Bytes(default=0), "must be bytes"),
        (lambda: F.Image((28, 28)), "channels"),
        (lambda: F.Image((None, None, 3)), "decode_images"),
        (lambda: F.VarLen("int32", 0), "at least 1"),
        (lambda: F.VarLen("int32", pad=1), "need a max_len"),
        (lambda: F.VarLen("uint8", 4, pad=-1), "pad=-1"),
        (lambda: F.VarLen("bytes", 4), "Leave out max_len"),
        (lambda: F.VarLen(F.VarLen("int32")), "F.Sequence"),
        (lambda: F.VarLen(F.Bytes(key="a")), "Give key="),
        (lambda: dataset([], "guess"), '"infer"'),
        (lambda: dataset([], {}), '"infer"'),
        (lambda: dataset([], {"a": {"b": "int32"}}), "'a/b'"),
        (lambda: dataset([], {"a": F.VarLen("int8", 2), "a_length": F.Bytes()}), "is taken"),
    ],
)
def test_bad_settings_are_refused(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_source_text_makes_the_same_features():
    features = {
        'a "b"\n': F.Fixed((2,), "float32", default=[np.nan, 1], key="é"),
        "nested": {"raw": F.Raw((None, 3), ">i4", compression="zlib"), "text": F.Bytes("x")},
        "steps": F.Sequence(F.VarLen("int32", 3, pad=-1, overlong="truncate"), 5),
    }
    assert eval(F.as_source(features), {"F": F}) == features
    assert F.Fixed([2], np.int32) == F.Fixed(2, "int32") != F.Fixed(2, "int32", 0)


def test_inference_gives_the_tightest_features():
    first = {"one": 1, "two": [1.0, 2.0], "ids": [1], "text": b"a", "rare": b"a", "nothing": None}
    second = {"one": 2, "two": [3.0, 4.0], "ids": [1, 2], "text": b"b"}
    records = [
        example(first, {"one": [1.0], "steps": [[1], [2, 3]]}),
        b"junk",
        example(second, {"one": [2.0, 3.0]}),
    ]
    assert infer_features(SourceDataset(InMemory(records))) == {
        "one": F.Fixed((), "int64"),
        "two": F.Fixed((2,), "float32"),
        "ids": F.VarLen("int64"),
        "text": F.Bytes(),
        "rare": F.VarLen("bytes"),
        "one_steps": F.Sequence(F.Fixed((), "float32"), key="one"),
        "steps": F.Sequence(F.VarLen("int64")),
    }
    assert dataset(records, "infer").select("ids")[2]["ids"].tolist() == [1, 2]


@pytest.mark.parametrize("late", [{"x": [1, 2]}, {}, {"x": 1, "new": 1.0}])
def test_a_record_that_disagrees_with_inference_shows_features_that_work(late):
    records = [example({"x": 1})] * 1000 + [example(late)]
    with pytest.raises(jd.DataError, match=r"record 1000.*inferred from the first 1,000") as caught:
        dataset(records, "infer").to_numpy()
    features = eval(str(caught.value).partition("features=")[2], {"F": F})
    assert dataset(records, features).to_numpy().keys() == {"x", *late}


def test_what_cannot_be_inferred():
    for records, message in [
        ([example({"x": 1}), example({"x": 1.0})], "both float and int64"),
        ([b"junk"], "not a well-formed"),
        ([example({})], "hold none"),
        ([], "no record"),
    ]:
        with pytest.raises(ValueError, match=message):
            dataset(records, "infer")
    with pytest.raises(TypeError, match="Leave out features="):
        infer_features(dataset([example({"x": 1})], "infer"))


@pytest.mark.parametrize("key", ["token_id", "token_idss", "Token/IDs", "tokne_ids", "tokenids"])
@pytest.mark.parametrize("feature", [F.VarLen("int32"), F.Fixed(2, "int32", default=0)])
def test_a_misspelt_key_that_may_be_absent_is_an_error(key, feature):
    records = [example({"token_ids": [1, 2]})] * 3
    with pytest.raises(ValueError, match="pass key='token_ids'"):
        dataset(records, {key: feature})[1]
    assert dataset(records, {key: feature, "token_ids": feature}).select(key)[1][key].sum() == 0


def test_an_absent_list_is_empty_and_warns_if_no_record_has_it(caplog):
    records = [example({"image_0": [1], "xmin": [1]}), example({"rare": [2]})]
    assert dataset(records, {"rare": F.VarLen("int32")})[0]["rare"].size == 0 and not caplog.text
    rows = dataset(records, dict.fromkeys(["image_1", "image_01", "ymin"], F.VarLen("int32")))
    assert not any(column.size for row in (rows[0], rows[1]) for column in row.values())
    assert caplog.text.count("so its rows are empty") == 3
