import fsspec
import numpy as np
import pytest
from contract import assert_same, check_dataset

import jaxdata as jd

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
