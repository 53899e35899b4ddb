import json
import pickle
from pathlib import Path

import fsspec
import numpy as np
import pytest
from bucket_servers import Pages
from contract import assert_same, check_dataset
from web_server import WebServer
from zip_files import write_zip

import jaxdata as jd
from jaxdata.hashing import digest

OLD_STATES = Path(__file__).parents[1] / "fixtures" / "release-0.2.0" / "states.json"
IMAGES = ["Zebra/1.PNG", "cat/a.jpg", "cat/b.JPEG", "cat/kittens/c.webp", "dog [é], 2/a.Jpg"]
STRAYS = ["README.jpg", "cat/notes.txt", "cat/._a.jpg", "cat/.thumbs/a.jpg", ".git/a.png", "logs/a"]
EXPECTED = {
    "image": np.array([name.encode() for name in IMAGES], object),
    "label": np.int32([0, 1, 1, 1, 2]),
}


@pytest.fixture
def root(tmp_path):
    folder = tmp_path / ".hidden" / "my [photos], {a,b} ü"
    for name in IMAGES + STRAYS:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(name.encode())
    return folder


def test_classes_are_sorted_and_strays_ignored(root):
    dataset = jd.image_folder(root)
    assert_same(check_dataset(dataset), EXPECTED)
    assert dataset.classes == ("Zebra", "cat", "dog [é], 2")
    assert dataset.locate(3).file == str(root / IMAGES[3])


def test_a_relative_path_and_a_linked_class(root, monkeypatch):
    (root / "yak").symlink_to(root / "Zebra")
    (root / "cat" / "loop").symlink_to(root / "cat")
    (root / "cat" / "stray").symlink_to(root / "nowhere")
    monkeypatch.chdir(root)
    assert jd.image_folder(".").to_numpy()["label"].tolist() == [0, 1, 1, 1, 2, 3]
    (root / "cat" / "gone.jpg").symlink_to(root / "nowhere")
    with pytest.raises(FileNotFoundError, match=r"gone\.jpg"):
        jd.image_folder("./")


def test_a_url():
    store = fsspec.filesystem("memory")
    for name in IMAGES + STRAYS:
        store.pipe(f"/image-folder/{name}", name.encode())
    try:
        assert_same(check_dataset(jd.image_folder("memory://image-folder/")), EXPECTED)
        assert len(jd.image_folder("memory://image-folder/cat/*")) == 2
    finally:
        store.rm("/image-folder", recursive=True)


def test_a_glob_or_a_list_takes_classes_from_the_files_folders(root, monkeypatch):
    monkeypatch.chdir(root)
    assert jd.image_folder("{cat,Zebra}/*").to_numpy()["label"].tolist() == [0, 1, 1]
    assert jd.image_folder([root / IMAGES[3], root / IMAGES[1]]).classes == ("cat", "kittens")


def test_given_classes_fix_the_labels(root):
    classes = ["dog [é], 2", "ant", "cat", "Zebra"]
    assert jd.image_folder(root, classes=classes).to_numpy()["label"].tolist() == [0, 2, 2, 2, 3]
    with pytest.raises(ValueError, match=r"\['Zebra'\] hold images"):
        jd.image_folder(root, classes=classes[:3])
    with pytest.raises(ValueError, match="distinct"):
        jd.image_folder(root, classes=classes * 2)


def test_labels_alone_open_no_file(root):
    dataset = jd.image_folder(root)
    (root / IMAGES[1]).unlink()
    assert_same(check_dataset(dataset.select("label")), {"label": EXPECTED["label"]})
    with pytest.raises(jd.DataError, match=r"a\.jpg.*changed or gone"):
        dataset[1]


def test_an_empty_file_is_a_bad_image(root):
    (root / IMAGES[0]).write_bytes(b"")
    with pytest.raises(jd.DataError, match=r"1\.PNG.*These 0 bytes"):
        jd.decode_images(jd.image_folder(root), 8)[0]


def test_a_wrong_folder_is_explained(root):
    with pytest.raises(FileNotFoundError, match="For images without classes"):
        jd.image_folder(root / "Zebra")
    with pytest.raises(FileNotFoundError, match="No file matches"):
        jd.image_folder(root.parent / "missing")


@pytest.fixture(params=["folder", "web", "zip", "zip of the folder"])
def written(request, tmp_path):
    """Writes files that hold their names, and empty folders, and returns what holds them."""

    def write(*names):
        if "zip" in request.param:
            start = "pets/" * ("folder" in request.param)
            members = {start + name: name.encode() * (name[-1] != "/") for name in names}
            return str(write_zip(tmp_path / "x.zip", members | {"__MACOSX/cat/1.png": b""}))
        for name in names:
            path = tmp_path / "pets" / name
            (path if name[-1] == "/" else path.parent).mkdir(parents=True, exist_ok=True)
            if name[-1] != "/":
                path.write_bytes(name.encode())
        return f"{server.url if request.param == 'web' else tmp_path}/pets"

    with WebServer(tmp_path, handler=Pages) as server:
        yield write


def labelled(dataset):
    return [(row["image"].decode(), int(row["label"])) for row in dataset]


def test_an_empty_folder_is_a_class(written):
    names = ["cat/2.png", "cat/1.png", "ant/1.png", "bee/", "bug/.keep", "bug/Thumbs.db", "b/a.txt"]
    dataset = jd.image_folder(written(*names))
    assert dataset.classes == ("ant", "bee", "bug", "cat")
    assert labelled(dataset) == [("ant/1.png", 0), ("cat/1.png", 3), ("cat/2.png", 3)]
    check_dataset(dataset)


def test_splits_share_their_labels(written):
    names = ["train/cat/1.png", "train/cow/", "train/dog/1.png", "Val/dog/2.png", "Val/ant/1.png"]
    root = written(*names, "test/1.png", "logs/a.txt")
    splits = pickle.loads(pickle.dumps(jd.image_folder(root)))
    assert list(splits) == ["train", "Val", "test"]
    assert splits.train.classes == splits["Val"].classes == ("cat", "cow", "dog", "ant")
    assert labelled(splits["Val"]) == [("Val/dog/2.png", 2), ("Val/ant/1.png", 3)]
    with pytest.raises(FileNotFoundError, match=r"class folder of test/.*jd\.files"):
        splits["test"]


@pytest.mark.parametrize(
    ("folders", "are_splits"),
    [
        (["train"], True),
        (["training_set", "test_set"], True),
        (["train2017", "val2017", "unlabeled"], True),
        (["bus", "train"], False),
        (["bullet train", "freight train"], False),
        (["bus", "car", "test", "train"], False),
    ],
)
def test_splits_are_no_classes_unless_named_so(tmp_path, folders, are_splits):
    path = write_zip(tmp_path / "x.zip", {f"{name}/1.png": b"" for name in folders})
    assert jd.image_folder(path, classes=folders).classes == tuple(folders)
    if are_splits:
        with pytest.raises(FileNotFoundError, match="pass classes="):
            jd.image_folder(path)
    else:
        assert jd.image_folder(path).classes == tuple(folders)


def test_paths_lead_into_a_zip(tmp_path):
    names = ["data/train/dog/1.png", "data/train/cat/1.png", "data/val/cat/1.png"]
    path = write_zip(tmp_path / "x.zip", {name: name for name in names})
    for files in (path / "data/train", f"zip://data/train::{path}", f"{path}/*/train/*/*.png"):
        assert labelled(jd.image_folder(files)) == [(names[1], 0), (names[0], 1)]
    assert len(jd.image_folder("zip://data/val/*/*", storage_options={"fo": path})) == 1
    with pytest.raises(FileNotFoundError, match="matches 'train'"):
        jd.image_folder(path / "train")


def test_a_list_keeps_its_order_and_refuses_a_state_of_the_sorted_one(tmp_path):
    (tmp_path / "flat").mkdir()
    paths = [tmp_path / "flat" / f"{n}.png" for n in range(12)]
    for n, path in enumerate(paths):
        path.write_bytes(bytes([n]))
    assert [row["image"][0] for row in jd.image_folder(paths)] == list(range(12))
    data = {"examples": 12, "digest": digest([np.ones(12, int), np.zeros(12, int)])}
    old = json.loads(OLD_STATES.read_text())["image_folder, auto"]["state"] | {"data": data}
    old["checksum"] = digest({name: value for name, value in old.items() if name != "checksum"})

    def resume(files):
        jd.Loader(
            jd.image_folder(files), 4, shuffle=True, seed=5, epochs=None, sharding="host"
        ).set_state(old)

    resume(sorted(paths, key=str))
    with pytest.raises(ValueError, match="data"):
        resume(paths)


def test_an_empty_folder_in_a_bucket_is_a_class(s3_options):
    store = fsspec.filesystem("s3", **s3_options)
    store.mkdir("pets")
    for key in ("ant/1.png", "bee/", "cat/", "cat/1.png"):  # A console marks a folder so.
        store.call_s3("put_object", Bucket="pets", Key=f"test/{key}", Body=b"")
    dataset = jd.image_folder("s3://pets/test", storage_options=s3_options)
    assert dataset.classes == ("ant", "bee", "cat")
    assert dataset.to_numpy()["label"].tolist() == [0, 2]


@pytest.mark.parametrize("start", ["a/", "a/a/", "a/b/c/"])
def test_lone_folders_around_the_classes_are_passed_through(written, start):
    root = written(f"{start}cat/1.png", f"{start}dog/1.png", "logs/a.txt")
    assert jd.image_folder(root).classes == ("cat", "dog")


def test_a_lone_class_with_folders_of_its_own_stays_a_class(written):
    root = written("cat/images/1.png", "dog/")
    assert jd.image_folder(root).classes == ("cat", "dog")
    assert labelled(jd.image_folder(root, classes=["ant", "cat"])) == [("cat/images/1.png", 1)]


def test_splits_may_be_wrapped_and_a_lone_unknown_folder_is_no_class(written):
    train = ["a_train/a_train/cat/1.png", "a_train/a_train/dog/1.png"]
    others = ["a_val/dog/images/1.png", "a_test/a_test/dog/1.png", "a_pred/images/1.png"]
    splits = jd.image_folder(written(*train, *others))
    assert splits["a_train"].classes == ("cat", "dog")
    assert labelled(splits["a_train"]) == [(train[0], 0), (train[1], 1)]
    assert labelled(splits["a_val"]) + labelled(splits["a_test"]) == [(n, 1) for n in others[:2]]
    with pytest.raises(FileNotFoundError, match=r"a_pred/ lie in 'images'.*jd\.files"):
        splits["a_pred"]


@pytest.mark.parametrize("names", [["cat/1.png", "dog/1.png"], ["train/a/1.png", "val/a/1.png"]])
def test_a_second_copy_of_the_data_is_no_class(tmp_path, names):
    path = write_zip(tmp_path / "x.zip", {a + b: b for a in ("x/", "x/x/") for b in names})
    with pytest.raises(ValueError, match=r"'x/x'.*copy of the data"):
        jd.image_folder(path)
    assert len(jd.image_folder(path / "x/x")) == 2
