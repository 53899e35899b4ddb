import gzip
import os
import pickle
import shutil
import struct
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from contract import assert_same, check_dataset
from mutations import fuzz, mutated, rewrite
from small_datasets import (
    IDX_CODES,
    cifar_binary,
    cifar_pixels,
    idx,
    pictures,
    python2_pickle,
    write_canned,
    write_cifar10,
    write_mnist,
)
from tar_files import headers_of, tar, with_right_checksums

import jaxdata as jd
from jaxdata.formats import cifar, mnist

DEBIAN = Path("/usr/share/datasets/fashion-mnist")
PAGE = b"\n<!DOCTYPE html>\n<html><body>404 Not Found</body></html>"


@pytest.fixture
def folder(tmp_path):
    awkward = tmp_path / "my [dätä], too"
    awkward.mkdir()
    return awkward


def assert_splits(splits, expected):
    assert list(splits) == list(expected)
    for name, rows in expected.items():
        assert_same(splits[name].to_numpy(), rows)


@pytest.mark.parametrize("dtype", IDX_CODES)
@pytest.mark.parametrize("shape", [(), (0, 3), (5,), (2, 3, 4, 1)])
@pytest.mark.parametrize("wrap", [bytes, gzip.compress])
def test_read_idx_reads_every_type(folder, dtype, shape, wrap):
    array = np.asarray(np.random.default_rng(0).integers(-100, 100, shape)).astype(dtype)
    (folder / "file").write_bytes(wrap(idx(array)))
    assert_same(jd.read_idx(folder / "file"), array)


def test_qmnist_labels(real_files):
    labels = jd.read_idx(real_files / "idx/qmnist/qmnist-test-labels-idx2-int.gz")
    assert (labels.shape, labels.dtype) == ((60_000, 8), np.int32)
    assert labels[:10, 0].tolist() == [7, 2, 1, 0, 4, 1, 4, 9, 5, 9]


@pytest.mark.skipif(not DEBIAN.is_dir(), reason="needs Debian's dataset-fashion-mnist")
def test_debians_fashion_mnist():
    data = jd.fashion_mnist(DEBIAN.parent, valid=5_000)
    assert [len(split) for split in data.values()] == [55_000, 5_000, 10_000]
    test = data.test.to_numpy()
    assert test["label"][:10].tolist() == [9, 2, 1, 1, 6, 1, 4, 6, 5, 7]
    assert (
        test["image"].tobytes()
        == gzip.decompress((DEBIAN / "t10k-images-idx3-ubyte.gz").read_bytes())[16:]
    )
    assert data.test.classes[9] == "Ankle boot"


@pytest.mark.parametrize(
    ("reader", "below", "spell"),
    [
        (jd.mnist, "", "{}-{}-idx{}-ubyte.gz"),
        (jd.mnist, "", "{}-{}.idx{}-ubyte"),
        (jd.mnist, "MNIST/raw", "{}-{}-idx{}-ubyte"),
        (jd.mnist, "raw", "{}-{}.idx{}-ubyte.gz"),
        (jd.fashion_mnist, "FashionMNIST/raw", "{}-{}-idx{}-ubyte"),
        (jd.fashion_mnist, "fashion-mnist", "{}-{}-idx{}-ubyte.gz"),
        (jd.kmnist, "KMNIST/raw", "{}-{}-idx{}-ubyte.gz"),
    ],
)
def test_mnist_layouts(folder, reader, below, spell):
    rows = write_mnist(folder / below, spell=spell)
    assert_splits(reader(folder), rows)


def test_keras_npz_is_mnist_alone(folder):
    rows = write_mnist(folder / "elsewhere")
    arrays = {f"x_{split}": data["image"][..., 0] for split, data in rows.items()}
    arrays |= {f"y_{split}": data["label"].astype(np.uint8) for split, data in rows.items()}
    np.savez_compressed(folder / "mnist.npz", **arrays)
    assert_splits(jd.mnist(folder), rows)
    assert_splits(jd.mnist(folder / "mnist.npz"), rows)
    with pytest.raises(FileNotFoundError, match="has no train-images"):
        jd.fashion_mnist(folder)
    np.savez(folder / "mnist.npz", x_train=np.array([{}]), y_train=[1])
    with pytest.raises(jd.DataError, match="pickled objects"):
        jd.mnist(folder).train  # noqa: B018


def test_one_split_is_enough(folder):
    rows = write_mnist(folder, ["test"])
    data = jd.mnist(folder)
    assert_splits(data, rows)
    check_dataset(data.test)
    with pytest.raises(KeyError, match="has no train-images"):
        data["train"]
    with pytest.raises(ValueError, match="takes rows from the train split"):
        jd.mnist(folder, valid=3)


@pytest.mark.parametrize("valid", [5, 0.25])
def test_valid_is_a_fixed_part_of_train(folder, valid):
    rows = write_mnist(folder)
    data = pickle.loads(pickle.dumps(jd.mnist(folder, valid=valid)))
    held = [data.valid.locate(index).record for index in range(len(data.valid))]
    assert held == [jd.mnist(folder, valid=5).valid.locate(index).record for index in range(5)]
    assert held not in (list(range(5)), list(range(15, 20)))
    assert_same(check_dataset(data.valid)["image"], rows["train"]["image"][held])
    assert_same(data.train.to_numpy()["image"], np.delete(rows["train"]["image"], held, axis=0))
    assert data.valid.classes == tuple("0123456789")
    assert list(jd.mnist(folder, valid=0.0)) == ["train", "test"]


@pytest.mark.parametrize("valid", [20, -1, 1.5, True, "5", 0.001])
def test_bad_valid(folder, valid):
    write_mnist(folder)
    with pytest.raises((TypeError, ValueError), match="valid"):
        jd.mnist(folder, valid=valid)["valid"]


def flipped(content, at):
    return content[:at] + bytes([content[at] ^ 0x40]) + content[at:][1:]


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("images", lambda good: good[:-1], "only 15,679 follow"),
        ("images", lambda good: good + b"\0", "more follow"),
        ("images", lambda good: good[:9], "ends inside its header"),
        ("images", lambda good: b"", "ends inside its header"),
        ("images", lambda good: good[:4] + b"\xff" * 12 + good[16:], "promises shape"),
        ("images", lambda good: gzip.compress(good[:4] + b"\xff" * 12), "promises shape"),
        ("images", lambda good: flipped(good, 0), "not an IDX file"),
        ("images", lambda good: gzip.compress(good)[:-20], "cannot be inflated"),
        ("images", lambda good: flipped(gzip.compress(good), 5000), "cannot be inflated"),
        ("images", lambda good: PAGE, "web page"),
        ("images", lambda good: idx(np.zeros(20, np.uint8)), "Images must be"),
        ("labels", lambda good: flipped(good, 11), "record 3: The label is"),
        ("labels", lambda good: idx(np.zeros(19, np.uint8)), "19 labels for 20 images"),
        ("labels", lambda good: idx(np.zeros(20, np.float32)), "list of integers"),
    ],
)
def test_bad_mnist(folder, name, damage, message):
    write_mnist(folder, spell="{}-{}-idx{}-ubyte")
    [file] = folder.glob(f"train-{name}*")
    file.write_bytes(damage(file.read_bytes()))
    data = jd.mnist(folder)
    assert len(data.test) == 7
    with pytest.raises(jd.DataError, match=message) as caught:
        data["train"]
    assert caught.value.file == str(file)


@pytest.mark.parametrize("reader", [jd.mnist, jd.cifar10, jd.cifar100, jd.canned_images])
def test_no_data_in_the_folder(folder, reader):
    with pytest.raises(FileNotFoundError, match="has no"):
        reader(folder)
    with pytest.raises(FileNotFoundError, match="no local file or folder"):
        reader(folder / "typo")


@pytest.mark.parametrize(
    ("form", "below"),
    [
        ("binary", ""),
        ("binary", "cifar-10-batches-bin"),
        ("python2", "cifar-10-batches-py"),
        ("python2", "cifar-10-batches-py-target/cifar-10-batches-py"),
        (2, ""),
        (4, ""),
        (5, ""),
    ],
)
def test_cifar10_layouts(folder, form, below):
    rows = write_cifar10(folder / below, form)
    assert_splits(jd.cifar10(folder), rows)
    assert jd.cifar10(folder).test.classes[3] == "class 3"


@pytest.mark.parametrize("form", ["binary", "python2"])
def test_cifar10_archive(tmp_path, folder, form):
    rows = write_cifar10(tmp_path / "cifar-10-batches", form)
    archive = Path(
        shutil.make_archive(folder / "cifar-10-x", "gztar", tmp_path, "cifar-10-batches")
    )
    assert_splits(jd.cifar10(archive), rows)
    assert_same(check_dataset(jd.cifar10(folder).train), rows["train"])
    good = archive.read_bytes()
    for bad in (good[:-4], good[:9000], flipped(good, 20_000), PAGE, gzip.compress(b"text")):
        archive.write_bytes(bad)
        with pytest.raises(jd.DataError, match=r"damaged|web page"):
            jd.cifar10(folder)["test"]


def test_cifar100(folder):
    rows = pictures(6, (32, 32, 3), classes=100)
    rows["coarse_label"] = rows["label"] // 5
    labels = {"fine_labels": rows["label"].tolist(), "coarse_labels": rows["coarse_label"].tolist()}
    (folder / "train.bin").write_bytes(cifar_binary(rows))
    (folder / "test").write_bytes(python2_pickle(cifar_pixels(rows), **labels))
    assert_splits(jd.cifar100(folder), {"train": rows, "test": rows})
    assert jd.cifar100(folder).train.classes is None
    assert len(jd.cifar100(folder, valid=2).valid) == 2


def test_cifar_files_of_tfds(real_files):
    ten, hundred = (read(real_files / "cifar/tfds_fake") for read in (jd.cifar10, jd.cifar100))
    assert ten.train.to_numpy()["label"][::2].tolist() == [8, 3, 9, 6, 4]
    assert ten.train.classes[-1] == "truck"
    first = hundred.train[0]
    assert (first["coarse_label"], first["label"], first["image"][0, 0, 0]) == (3, 34, 223)
    assert len(hundred.test.classes) == 100


class Remover:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.remove, (self.path,)


def test_a_cifar_pickle_runs_nothing(folder):
    write_cifar10(folder, "python2")
    (folder / "test_batch").write_bytes(pickle.dumps({"data": Remover(folder / "batches.meta")}))
    with pytest.raises(jd.DataError, match="only numpy arrays are admitted"):
        jd.cifar10(folder)["test"]
    assert (folder / "batches.meta").exists()


@pytest.mark.parametrize(
    ("form", "name", "damage", "message"),
    [
        ("binary", "test_batch.bin", lambda good: good[:-1], "not rows of 3,073"),
        ("binary", "test_batch.bin", lambda good: b"", "not rows of 3,073"),
        ("binary", "test_batch.bin", lambda good: flipped(good, 3073), "record 1: The label"),
        ("binary", "test_batch.bin", lambda good: PAGE, "web page"),
        ("binary", "batches.meta.txt", lambda good: good[:20], "must name 10 classes"),
        ("binary", "batches.meta.txt", lambda good: good.decode().encode("utf-16"), "UTF-8"),
        ("python2", "test_batch", lambda good: good[:-9], "no CIFAR pickle"),
        (
            "python2",
            "test_batch",
            lambda good: good.replace(b"q\x01", b"r\xff\xff\xff\x7f", 1),
            "absurd",
        ),
        ("python2", "test_batch", lambda good: b"\x80\x04\x8e" + b"\x7f" * 8, "no CIFAR pickle"),
        ("python2", "test_batch", lambda good: pickle.dumps({"data": np.array([{}])}), "integers"),
        ("python2", "test_batch", lambda good: pickle.dumps({"data": [1]}), "has no 'labels'"),
        (
            "python2",
            "test_batch",
            lambda good: python2_pickle(np.zeros((3, 3072), np.uint8), labels=[1, 2]),
            "2 labels for 3 images",
        ),
    ],
)
def test_bad_cifar(folder, form, name, damage, message):
    write_cifar10(folder, form)
    (folder / name).write_bytes(damage((folder / name).read_bytes()))
    with pytest.raises(jd.DataError, match=message):
        jd.cifar10(folder)["test"]


def test_cifar_with_a_part_missing(folder):
    write_cifar10(folder, "binary")
    (folder / "data_batch_4.bin").unlink()
    with pytest.raises(FileNotFoundError, match="data_batch_4"):
        jd.cifar10(folder)["train"]


def test_canned_images(folder):
    rows = {"train": write_canned(folder, "train", 9)}
    assert len(jd.canned_images(folder, valid=2).valid) == 2
    rows["valid"] = write_canned(folder, "valid", 4)
    assert_splits(jd.canned_images(folder), rows)
    check_dataset(jd.canned_images(folder).train)
    assert jd.canned_images(folder).train.classes == tuple("012345")
    with pytest.raises(ValueError, match="own valid split"):
        jd.canned_images(folder, valid=2)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("train_x.dat", lambda good: good[:-1], "promises shape"),
        ("train_x.dat", lambda good: b"\xff" * 16 + good[16:], "promises shape"),
        ("train_x.dat", lambda good: PAGE, "web page"),
        ("train_y.dat", lambda good: flipped(good, 13), "record 1: The label"),
        ("train_y.dat", lambda good: good[:4] + b"\xff" * 4 + good[8:], "the limit is"),
        ("train_y.dat", lambda good: struct.pack("=I", 8) + good[4:-4], "8 labels for 9 images"),
    ],
)
def test_bad_canned_images(folder, name, damage, message):
    write_canned(folder, "train", 9)
    (folder / name).write_bytes(damage((folder / name).read_bytes()))
    with pytest.raises(jd.DataError, match=message):
        jd.canned_images(folder)["train"]


def test_numba_stays_unloaded(folder):
    write_mnist(folder)
    write_cifar10(folder, "python2")
    write_canned(folder, "train", 9)
    program = """if True:
        import sys, jaxdata as jd
        for read in (jd.mnist, jd.cifar10, jd.canned_images):
            next(iter(jd.Loader(read(sys.argv[1]).train, 2, shuffle=True, sharding="host")))
        print(sorted({"numba", "pooch", "pyarrow"} & set(sys.modules)))
    """
    assert subprocess.check_output([sys.executable, "-c", program, folder], text=True) == "[]\n"


def test_a_list_of_one_long_text_is_not_made_into_an_array(folder):
    write_cifar10(folder, 4)
    content = {"data": np.zeros((1, 3072), np.uint8), "labels": ["x" * 10**6] * 10**5}
    (folder / "test_batch").write_bytes(pickle.dumps(content))
    with pytest.raises(jd.DataError, match="list of integers"):
        jd.cifar10(folder)["test"]


def test_a_header_that_promises_too_much_is_refused_before_inflating(folder):
    header = struct.pack(">3I", 0x802, 1 << 17, (1 << 17) + 1)
    (folder / "x").write_bytes(gzip.compress(header + bytes(1 << 20))[:-9])
    with pytest.raises(jd.DataError, match="limit of 16 GiB"):
        jd.read_idx(folder / "x")


def test_cifar_inflates_up_to_its_limit(folder, monkeypatch):
    monkeypatch.setattr(cifar, "_MOST_INFLATED_BYTES", 20_000)
    content = bytes(3073 * 10)
    (folder / "test_batch.bin").write_bytes(content)
    assert len(jd.cifar10(folder).test) == 10
    (folder / "test_batch.bin").write_bytes(gzip.compress(content))
    (folder / "x.tgz").write_bytes(gzip.compress(tar([("test_batch.bin", content)])))
    for place in (folder, folder / "x.tgz"):
        with pytest.raises(jd.DataError, match="limit of 20,000 bytes"):
            jd.cifar10(place)["test"]


@pytest.mark.parametrize("size", [b"77777777777", b"\xff" * 10 + b"\xfe\0", b"\x80" + b"\x7f" * 11])
@pytest.mark.parametrize("header", [0, 1024])
def test_a_cifar_archive_with_an_absurd_size(folder, size, header):
    content = bytearray(tar([("é/test_batch.bin", bytes(3073))]))
    content[header + 124 : header + 124 + len(size)] = size
    (folder / "x.tar").write_bytes(with_right_checksums(content, [header]))
    with pytest.raises(jd.DataError, match="no whole tar archive"):
        jd.cifar10(folder / "x.tar")["test"]


def test_a_cifar_archive_does_not_end_at_a_damaged_header(folder):
    content = tar([("test_batch.bin", bytes(3073)), ("batches.meta.txt", b"a\n" * 10)])
    for damaged in (flipped(content, 4096), content[:4096]):
        (folder / "x.tar").write_bytes(damaged)
        with pytest.raises(jd.DataError, match="no whole tar archive"):
            jd.cifar10(folder / "x.tar")["test"]


def test_an_npz_inflates_up_to_its_limit(folder, monkeypatch):
    arrays = {"x_test": np.zeros((30, 28, 28), np.uint8), "y_test": np.zeros(30, int)}
    monkeypatch.setattr(mnist, "_MOST_INFLATED_BYTES", 20_000)
    np.savez(folder / "mnist.npz", **arrays)
    assert len(jd.mnist(folder).test) == 30
    np.savez_compressed(folder / "mnist.npz", **arrays)
    with pytest.raises(jd.DataError, match="limit of 20,000 bytes"):
        jd.mnist(folder)["test"]
    with zipfile.ZipFile(folder / "mnist.npz", "w", zipfile.ZIP_BZIP2) as archive:
        archive.writestr("x_test.npy", b"")
    with pytest.raises(jd.DataError, match="compression that numpy does not write"):
        jd.mnist(folder)["test"]


@pytest.mark.parametrize("where", ["plain", "gzip", "inside gzip"])
def test_fuzz_idx(folder, where):
    arrays = [np.arange(24).astype(dtype).reshape(2, 3, 4) for dtype in IDX_CODES]
    originals = [
        gzip.compress(idx(each), mtime=0) if where == "gzip" else idx(each) for each in arrays
    ]
    codes = [bytes([code]) for code in IDX_CODES.values()]

    def attempt(rng):
        number = rng.randrange(len(arrays))
        damaged = mutated(originals[number], rng, None if where == "gzip" else range(16), codes)
        stored = gzip.compress(damaged, 1) if where == "inside gzip" else damaged
        array = jd.read_idx(rewrite(folder / "x", stored))
        assert idx(array) == (idx(arrays[number]) if where == "gzip" else damaged)

    assert fuzz(attempt, 70_000 if where == "plain" else 30_000)


def fuzz_split(read, file, count, check, focus=None, repair=bytes, refusal=None):
    """Damages one file of the test split, and calls `check(rows, damaged bytes)`."""
    content = file.read_bytes()

    def attempt(rng):
        damaged = repair(mutated(content, rng, focus))
        rewrite(file, damaged)
        check(read().test.to_numpy(), damaged)

    assert fuzz(attempt, count, refusal)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_fuzz_mnist_npz(folder, save):
    good, file = pictures(3, (2, 2, 1)), folder / "mnist.npz"
    save(file, x_test=good["image"][..., 0], y_test=good["label"])
    fuzz_split(lambda: jd.mnist(file), file, 8_000, lambda rows, _: assert_same(rows, good))


def test_fuzz_cifar_binary(folder):
    write_cifar10(folder, "binary")

    def check(rows, damaged):
        assert cifar_binary(rows) == damaged

    fuzz_split(
        lambda: jd.cifar10(folder), folder / "test_batch.bin", 15_000, check, [0, 3073, 6146]
    )


@pytest.mark.parametrize("form", ["python2", 2, 5])
def test_fuzz_cifar_pickle(folder, form):
    good = write_cifar10(folder, form)["test"]
    (folder / "batches.meta").unlink()
    size = (folder / "test_batch").stat().st_size

    def check(rows, _):
        # A pickle has no checksum, so values may change, but the rows are still CIFAR's.
        assert rows["image"].shape == good["image"].shape
        assert rows["label"].shape == (3,) and set(rows["label"]) <= set(range(10))

    ends = np.r_[:220, size - 100 : size]
    fuzz_split(lambda: jd.cifar10(folder), folder / "test_batch", 15_000, check, ends)


@pytest.mark.parametrize("kind", ["gzip", "tar"])
def test_fuzz_cifar_archive(folder, kind):
    good = {"image": np.ones((1, 32, 32, 3), np.uint8), "label": np.array([7], np.int32)}
    content = tar([("é/test_batch.bin", cifar_binary(good)), ("batches.meta.txt", b"a\n" * 10)])
    headers = headers_of(content) if kind == "tar" else []
    file = rewrite(folder / "x", content if headers else gzip.compress(content, mtime=0))

    def check(rows, damaged):
        assert cifar_binary(rows) in (damaged if headers else content)

    def repair(damaged):
        return with_right_checksums(damaged, headers)

    focus = np.add.outer(headers, np.r_[:8, 124:136, 156, 512:540]).ravel() if headers else None
    fuzz_split(lambda: jd.cifar10(file), file, 8_000, check, focus, repair, "has no test_batch")


@pytest.mark.parametrize("name", ["x", "y"])
def test_fuzz_canned_images(folder, name):
    write_canned(folder, "test", 3)

    def check(rows, damaged):
        if name == "x":
            header = struct.pack("=4I", *rows["image"].shape)
            assert header + rows["image"].transpose(0, 3, 1, 2).tobytes() == damaged
        else:
            assert rows["label"].tobytes() == damaged[8:]

    file = folder / f"test_{name}.dat"
    fuzz_split(lambda: jd.canned_images(folder), file, 20_000, check, range(16))
