import json
import shutil
import zlib

import fsspec
import jax
import numpy as np
import pytest
from contract import assert_same, check_dataset
from mutations import JUNK, fuzz, mutated_tree, rewrite
from protos import Example, contents, example, listed, png, write_array_record
from web_server import WebServer

import jaxdata as jd
from jaxdata import features as F

PIXELS = np.random.default_rng(0).integers(256, size=(6, 4, 5, 3), dtype=np.uint8)
CLASS = "tensorflow_datasets.core.features.some_module."


def new(kind, name="Custom", **content):
    if "shape" in content:
        content["shape"] = (
            {"dimensions": list(map(str, content["shape"]))} if content["shape"] else {}
        )
    return {"pythonClassName": CLASS + name, kind: content}


def new_dict(features):
    return new("featuresDict", features=features)


def tensor(shape, dtype, **more):
    return new("tensor", shape=shape, dtype=dtype, **more)


def sequence(feature, length=-1):
    return new("sequence", feature=feature, length=str(length))


def old(name, /, **content):
    return {"type": CLASS + name, "content": content}


NEW = {
    "image": new("image", shape=[4, 5, 3], dtype="uint8"),
    "label": new("classLabel", numClasses="2"),
    "nothing": new("featuresDict"),
    "objects": sequence(new_dict({"box": new("boundingBox"), "name": new("text")})),
}
DIALECTS = {
    "new": new_dict(NEW),
    "mixed": {**old("FeaturesDict", features=NEW), "proto_cls": "tensorflow_datasets.FeaturesDict"},
    "old": old(
        "FeaturesDict",
        image=old("Image", shape=[4, 5, 3], dtype="uint8", encoding_format=None),
        label=old("ClassLabel", num_classes=2),
        objects=old(
            "Sequence",
            length=None,
            feature=old("FeaturesDict", box=old("BBoxFeature"), name=old("Text")),
        ),
    ),
}
RECORDS = [
    example(
        {
            "image": png(pixels),
            "label": n % 2,
            "objects/box": np.arange(4.0 * n),
            "objects/name": [b"cat"] * n or None,
            "undeclared": 1,
        }
    )
    for n, pixels in enumerate(PIXELS)
]


def prepare(folder, features=DIALECTS["new"], records=RECORDS, **info):
    """Writes a folder whose train split has two shards, and whose test split has lost its own."""
    folder.mkdir(parents=True, exist_ok=True)
    shards = [records[: len(records) // 2], records[len(records) // 2 :]]
    file_format = info.get("fileFormat", "tfrecord")
    for number, shard in enumerate(shards):
        path = folder / f"toy-train.{file_format}-{number:05d}-of-00002"
        if file_format == "array_record":
            write_array_record(path, shard)
        else:
            jd.write_tfrecord(jd.from_source(shard), path)
    splits = [
        {"name": "train", "shardLengths": [str(len(shard)) for shard in shards]},
        {"name": "test", "shardLengths": ["9"]},
    ]
    (folder / "dataset_info.json").write_text(json.dumps({"name": "toy", "splits": splits, **info}))
    if features:
        (folder / "features.json").write_text(json.dumps(features))
    (folder / "label.labels.txt").write_bytes("\ufeffcafé\r\n\r\ntea \r\n".encode())
    return folder


@pytest.mark.parametrize("file_format", ["tfrecord", "array_record"])
def test_steps_decode_only_their_own_images(tmp_path, file_format):
    steps = {"image": NEW["image"], "words": sequence(tensor([], "int64"))}
    record = {
        "steps/image": [png(PIXELS[0]), b"damaged", png(PIXELS[2])],
        "steps/words/ragged_flat_values": [1, 2, 3],
        "steps/words/ragged_row_lengths_0": [1, 0, 2],
    }
    features = new_dict({"steps": sequence(new_dict(steps))})
    prepare(tmp_path, features, [example(record)] * 2, fileFormat=file_format)
    found = check_dataset(jd.tfds(tmp_path).train.unnest("steps").subset([0, 2, 5]))["steps"]
    assert_same(found["image"], PIXELS[[0, 2, 2]])
    assert listed(found["words"]) == [[1], [2, 3], [2, 3]]


def test_depth_images_are_exact(tmp_path):
    metres = np.random.default_rng(0).uniform(0.3, 4, (2, 4, 5, 1)).astype(np.float32)
    millimetres = (metres * 1000).astype(np.uint16)
    features, records = {}, [{}, {}]
    for name, shape in {"": [4, 5, 1], "_any": [-1, -1, 1]}.items():
        features[f"m{name}"] = new("image", shape=shape, dtype="float32")
        features[f"mm{name}"] = new("image", shape=shape, dtype="uint16")
        for record, m, mm in zip(records, metres, millimetres, strict=True):
            record |= {f"m{name}": png(m.view(np.uint8)), f"mm{name}": png(mm[..., 0])}
    train = jd.tfds(prepare(tmp_path, new_dict(features), list(map(example, records)))).train
    rows = check_dataset(jd.decode_images(train, column="mm_any", mode="stored"))
    assert_same([rows["m"], np.stack(rows["m_any"])], [metres] * 2)
    assert_same([rows["mm"], rows["mm_any"]], [millimetres] * 2)


@pytest.mark.parametrize(
    ("dialect", "info"), [("new", {"fileFormat": "array_record"}), ("old", {}), ("mixed", {})]
)
def test_every_dialect_and_file_format(tmp_path, dialect, info):
    splits = jd.tfds(prepare(tmp_path / "dàta [1], 2", DIALECTS[dialect], **info))
    assert list(splits) == ["train", "test"]
    rows = check_dataset(splits.train)
    assert_same([rows["image"], rows["label"]], [PIXELS, np.arange(6, dtype=np.int32) % 2])
    assert_same(rows["objects"]["box"][2], np.arange(8, dtype=np.float32).reshape(2, 4))
    assert listed(rows["objects"]["name"][:3]) == [[], [b"cat"], [b"cat", b"cat"]]
    assert splits.train.classes == splits.train.select("label").classes == ("café", "tea")
    with pytest.raises(FileNotFoundError, match=r"'test' lacks a shard.*toy-test"):
        splits["test"]


@pytest.mark.parametrize(
    ("feature", "stored", "expected"),
    [
        (tensor([], "bool"), {"x": 1}, True),
        (tensor([], "uint64"), {"x": -1}, 2**64 - 1),
        (tensor([2], "int8", optional=True), {}, [-128, -128]),
        (tensor([2], "string", optional=True), {}, [b"", b""]),
        (tensor([2], "string", optional=True), {"x": [b"a", b"b"]}, [b"a", b"b"]),
        (tensor([1], "int16", encoding="zlib", optional=True), {}, [-32768]),
        (new("text", "Text"), {}, b""),
        (tensor([2, -1], "int64"), {"x": [1, 2, 3, 4]}, [[1, 2], [3, 4]]),
        (tensor([1, 2], "string"), {"x": [b"a", b"b"]}, [[b"a", b"b"]]),
        (tensor([2], "uint8", encoding="zlib"), {"x": zlib.compress(b"\1\2")}, [1, 2]),
        (tensor([-1], "int16", encoding="bytes"), {"x": b"\1\1"}, [257]),
        (
            tensor([-1, -1], "uint8", encoding="bytes"),
            {"x/shape": [2, 1], "x/value": b"\1\2"},
            [[1], [2]],
        ),
        (
            sequence(tensor([-1, -1], "uint8", encoding="bytes")),
            {"x/shape": [1, 1, 1, 2], "x/value": [b"\1", b"\2\3"]},
            [[[1]], [[2, 3]]],
        ),
        (sequence(tensor([1], "float32"), 2), {"x": [1.0, 2.0]}, [[1], [2]]),
        (
            sequence(sequence(sequence(tensor([], "int32")))),
            {
                "x/ragged_flat_values": [1, 2, 3],
                "x/ragged_row_lengths_0": [2, 0, 1],
                "x/ragged_row_lengths_1": [1, 0, 2],
            },
            [[[1], []], [], [[2, 3]]],
        ),
        (new("image", shape=[-1, -1, 3], dtype="uint8"), {"x": b"encoded"}, b"encoded"),
        (
            new("video", shape=[-1, 4, 5, 3], dtype="uint8"),
            {"x": [png(PIXELS[0])]},
            PIXELS[:1].tolist(),
        ),
        (new("audio", shape=[-1], dtype="int64", encoding="NONE"), {"x": [5, 6]}, [5, 6]),
        (new("audio", shape=[-1], dtype="int64", lazyDecode=True), {"x": b"wav"}, b"wav"),
        (new("translation", languages=["de"]), {"x/de": b"ja"}, {"de": b"ja"}),
        (
            old("TranslationVariableLanguages", languages=["de"]),
            {"x/language": b"de", "x/translation": b"ja"},
            {"language": [b"de"], "translation": [b"ja"]},
        ),
        (new("jsonFeature", "Text", json='{"use_encoder": true}'), {"x": [7]}, [7]),
        (old("Tensor", shape=[None, 1], dtype="float32"), {"x": [1.0]}, [[1]]),
    ],
)
def test_each_way_to_store_a_feature(tmp_path, feature, stored, expected):
    features = new_dict({"x": feature, "n": tensor([], "int32")})
    data = jd.tfds(prepare(tmp_path, features, [example({"n": 1, **stored})] * 2)).train
    assert listed(data[1]["x"]) == listed(data.select("x")[0]["x"]) == expected
    assert data.select("n")[0] == {"n": 1}
    assert jax.tree.structure(data.spec) == jax.tree.structure(data.to_numpy())


def test_row_lengths_that_do_not_add_up_are_a_bad_record(tmp_path):
    records = [
        example({"x/ragged_flat_values": [1, 2], "x/ragged_row_lengths_0": lengths})
        for lengths in ([1, 1], [3, -1], [5])
    ]
    folder = prepare(tmp_path, new_dict({"x": sequence(sequence(tensor([], "int32")))}), records)
    with pytest.raises(jd.DataError, match="00001-of-00002, record 0, byte offset 0, column 'x'"):
        jd.tfds(folder).train.to_numpy()
    rows = check_dataset(jd.tfds(folder, on_error="substitute").train)
    assert listed(rows["x"]) == [[[1], [2]]] * 3


def test_the_names_of_a_nested_label(tmp_path):
    features = new_dict({"a/b": sequence(new_dict({"kind": new("classLabel")}))})
    (prepare(tmp_path, features) / "a.b-kind.labels.txt").write_text("x\ny\n")
    assert jd.tfds(tmp_path).train.classes == ("x", "y")


@pytest.mark.parametrize("file_format", ["tfrecord", "array_record"])
def test_counts_come_from_the_metadata_and_are_checked(tmp_path, file_format):
    splits = [{"name": "train", "shardLengths": ["3", "4"]}]
    data = jd.tfds(prepare(tmp_path, fileFormat=file_format, splits=splits)).train
    assert (len(data), data[2]["label"]) == (7, 0)
    with pytest.raises(jd.DataError, match="00001-of-00002: The file holds 3 records"):
        data[3]


def test_old_folders_without_counts_or_features(tmp_path):
    data = jd.tfds(prepare(tmp_path, None, splits=[{"name": "train", "numShards": "2"}])).train
    assert (len(data), data[3]["label"], data.classes) == (6, 1, ("café", "tea"))


def test_a_template_names_the_shards(tmp_path):
    split = {
        "name": "validation",
        "shardLengths": ["3"],
        "filepathTemplate": "{SPLIT}/{SHARD_INDEX}",
    }
    (prepare(tmp_path, splits=[split]) / "validation").mkdir()
    shutil.move(tmp_path / "toy-train.tfrecord-00001-of-00002", tmp_path / "validation" / "00000")
    assert_same(jd.tfds(tmp_path).valid[0]["image"], PIXELS[3])


def test_features_replace_the_declared_ones(tmp_path):
    prepare(tmp_path, old("FeaturesDict", odd=old("Homemade")))
    with pytest.raises(jd.DataError, match=r"features\.json.*'Homemade'.*features="):
        jd.tfds(tmp_path)["train"]
    boxes = F.VarLen(F.Fixed((4,), "float32"), 5, key="objects/box")
    assert jd.tfds(tmp_path, features={"boxes": boxes}).train[3]["boxes_length"] == 3


def test_a_folder_above_stands_for_its_newest_version(tmp_path):
    for version, count in [("1.9.0", 2), ("1.10.0", 4), ("2.0.0.incompleteX1", 6)]:
        prepare(tmp_path / "toy" / "small" / version, records=RECORDS[:count])
    assert len(jd.tfds(tmp_path).train) == len(jd.tfds(f"{tmp_path}/toy/small/").train) == 4
    prepare(tmp_path / "toy" / "large" / "1.0.0")
    with pytest.raises(ValueError, match=r"several datasets.*large.*small"):
        jd.tfds(tmp_path / "toy")
    with pytest.raises(FileNotFoundError, match=r"no dataset_info\.json"):
        jd.tfds(tmp_path / "absent")


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("dataset_info.json", "<html>", "TFDS metadata"),
        ("dataset_info.json", "[]", "TFDS metadata"),
        ("dataset_info.json", '{"name": "toy"}', "lacks 'splits'"),
        ("dataset_info.json", '{"fileFormat": "riegeli"}', "shards are riegeli"),
        ("dataset_info.json", '{"name": "toy", "splits": [{"name": "train"}]}', "no shard"),
        (
            "dataset_info.json",
            '{"name": "", "splits": [{"name": "", "numShards": 1e12}]}',
            "shards",
        ),
        ("dataset_info.json", '{"name": "", "splits": [{"name": "", "shardLengths": [-1]}]}', "-1"),
        ("features.json", "{}", "TFDS metadata"),
        ("features.json", json.dumps(new_dict({"x": tensor([], "quaternion")})), "quaternion"),
    ],
)
def test_bad_metadata_is_named(tmp_path, file, content, message):
    (prepare(tmp_path) / file).write_text(content)
    with pytest.raises(jd.DataError, match=f"{file}: .*{message}"):
        jd.tfds(tmp_path)["train"]


def test_splits_of_many_shards_cost_nothing_until_they_are_opened(tmp_path):
    splits = [{"name": f"split {number}", "numShards": 10**6} for number in range(1000)]
    assert len(jd.tfds(prepare(tmp_path, splits=splits))) == 1000


def test_fuzz_tfds_metadata(tmp_path):
    junk = [*JUNK, "-1", "bool", "zlib", "{X}", "\0", *NEW.values()]
    junk.append(tensor([-1, -1], "int8", encoding="bytes", optional=True))
    info = json.loads((prepare(tmp_path) / "dataset_info.json").read_text())
    good = jd.tfds(tmp_path).train.to_numpy()

    def attempt(rng):
        files = {"dataset_info.json": info, "features.json": rng.choice([*DIALECTS.values()])}
        victim = rng.choice(list(files))
        files[victim] = mutated_tree(files[victim], rng, junk)
        for name, content in files.items():
            rewrite(tmp_path / name, json.dumps(content).encode())
        splits = jd.tfds(tmp_path)
        if "train" in splits:
            rows = splits.train[:7].to_numpy()
            if victim == "dataset_info.json":
                assert_same(rows, good)

    assert fuzz(attempt, 8_000, "lacks a shard", some_are_read=True)


def test_real_folders(real_files):
    c4 = jd.tfds(real_files / "tfds" / "c4")
    assert (len(c4.train), len(c4.valid)) == (1000, 200)
    record = jd.tfrecord(c4.valid.locate(199).file)[99]
    assert [c4.valid[199]["text"]] == contents(Example.FromString(record).features.feature["text"])[
        1
    ]

    episodes = jd.tfds(real_files / "tfds" / "bridge_dataset" / "1.0.0").valid
    steps = check_dataset(episodes[:3])["steps"]
    stored = Example.FromString(jd.tfrecord(episodes.locate(2).file)[2]).features.feature
    count = len(contents(stored["steps/is_last"])[1])
    assert steps["action"][2].ravel().tolist() == contents(stored["steps/action"])[1]
    assert steps["action"][2].shape == (count, 7)
    assert steps["observation"]["image_0"][2].shape == (count, 64, 64, 3)
    assert steps["is_last"][2].dtype == bool


@pytest.mark.parametrize("file_format", ["tfrecord", "array_record"])
def test_a_folder_on_a_web_server_that_fails_at_times(tmp_path, file_format):
    prepare(tmp_path / "toy", fileFormat=file_format)
    with WebServer(tmp_path, fault_rate=0.1) as server:
        assert_same(jd.tfds(f"{server.url}/toy").train.to_numpy()["image"], PIXELS)


def test_a_folder_in_a_bucket(tmp_path):
    store, url = fsspec.filesystem("memory"), f"memory://{tmp_path.name}"
    for path in prepare(tmp_path).iterdir():
        store.pipe(f"{url}/1.0.0/{path.name}", path.read_bytes())
    data = jd.tfds(url).train
    assert_same(data.to_numpy()["image"], PIXELS)
    assert data.classes == ("café", "tea")


@pytest.mark.parametrize("dialect", ["new", "old"])
def test_a_line_too_many_would_shift_the_class_names(tmp_path, dialect):
    (prepare(tmp_path, DIALECTS[dialect]) / "label.labels.txt").write_text("Drinks\ncafe\ntea\n")
    with pytest.raises(jd.DataError, match=r"labels\.txt: It must name 2 classes"):
        jd.tfds(tmp_path)["train"]
