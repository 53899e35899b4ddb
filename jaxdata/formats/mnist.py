"""MNIST, Fashion-MNIST and KMNIST, which share their file names and their format."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from jaxdata.errors import DataError
from jaxdata.formats import small_files
from jaxdata.formats.arrays.source import Arrays
from jaxdata.formats.idx import read_idx
from jaxdata.formats.npy import parse_npy
from jaxdata.formats.small_files import PathLike, damaged, existing, opened, read_up_to
from jaxdata.formats.small_splits import splits_in, with_valid
from jaxdata.indices import Array
from jaxdata.rendering import type_of
from jaxdata.storage.downloads import Download
from jaxdata.views.dataset import Dataset, SourceDataset
from jaxdata.views.splits import Splits

# For one array of an .npz archive. MNIST's largest has 47 MB.
_MOST_INFLATED_BYTES = 1 << 30
_FILES = {
    "train": ("train-images-idx3-ubyte.gz", "train-labels-idx1-ubyte.gz"),
    "test": ("t10k-images-idx3-ubyte.gz", "t10k-labels-idx1-ubyte.gz"),
}


def mnist(folder: PathLike | None = None, *, valid: float = 0) -> Splits:
    """MNIST's handwritten digits: `"image"` is uint8[28, 28, 1] and `"label"` is int32.

    Args:
        folder: Where the files lie, or Keras's `mnist.npz`. Without it, they are downloaded.
        valid: How many training examples to set aside as `.valid`, or what fraction of them.
    """
    return _MNIST.splits(folder, valid)


def fashion_mnist(folder: PathLike | None = None, *, valid: float = 0) -> Splits:
    """Fashion-MNIST's pictures of clothes: `"image"` is uint8[28, 28, 1] and `"label"` is int32.

    Args:
        folder: Where the files lie. Without it, they are downloaded.
        valid: How many training examples to set aside as `.valid`, or what fraction of them.
    """
    return _FASHION_MNIST.splits(folder, valid)


def kmnist(folder: PathLike | None = None, *, valid: float = 0) -> Splits:
    """KMNIST's Japanese characters: `"image"` is uint8[28, 28, 1] and `"label"` is int32.

    Args:
        folder: Where the files lie. Without it, they are downloaded.
        valid: How many training examples to set aside as `.valid`, or what fraction of them.
    """
    return _KMNIST.splits(folder, valid)


@dataclass(frozen=True)
class _Family:
    download: Download
    # Where torchvision, Keras and others put this dataset inside their data folder.
    subfolders: Sequence[str]
    classes: Sequence[str]

    def splits(self, folder: PathLike | None, valid: float) -> Splits:
        if folder is None:
            return with_valid(self._downloaded, _FILES, valid, {})
        root = existing(folder)
        # Subfolders first: the files at the top may be those of a relative.
        places = [root / name for name in (*self.subfolders, "", "raw")]
        archives = [root, *(place / f"{self.download.name}.npz" for place in places)]
        files = {split: [*_spellings(x), *_spellings(y)] for split, (x, y) in _FILES.items()}
        if splits := splits_in(places, archives, files, self._open, valid):
            return splits
        raise FileNotFoundError(
            f"{root} has no {_FILES['train'][0]} or {_FILES['test'][0]}, gzipped or not, and "
            f"neither has its {self.subfolders[0]}. Without a folder, they are downloaded."
        )

    def _downloaded(self, split: str) -> Dataset:
        with self.download.fetched(*_FILES[split]) as files:
            return self._dataset(split, [read_idx(file) for file in files], files)

    def _open(self, place: Path, split: str) -> Dataset:
        if place.is_file():
            return self._dataset(split, _from_npz(place, split), [place, place])
        files = [_find(place, name) for name in _FILES[split]]
        return self._dataset(split, [read_idx(file) for file in files], files)

    def _dataset(self, split: str, arrays: Sequence[Array], files: Sequence[Path]) -> Dataset:
        images, labels = arrays
        if images.ndim != 3 or images.dtype != np.uint8:
            problem = f"Images must be uint8[count, height, width], but this is {type_of(images)}."
            raise DataError(problem, file=str(files[0]))
        labels = small_files.checked_labels(labels, len(images), len(self.classes), files[1])
        columns = {"image": images[..., None], "label": labels}
        return SourceDataset(Arrays(columns, self.classes, f"{self.download.name} {split}"))


def _from_npz(file: Path, split: str) -> list[Array]:
    import zipfile

    def array_in(archive: zipfile.ZipFile, name: str) -> Array:
        member = archive.getinfo(name)
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError(f"{name} has a compression that numpy does not write")
        if member.file_size > max(member.compress_size, _MOST_INFLATED_BYTES):
            raise ValueError(f"{name} inflates past the limit of {_MOST_INFLATED_BYTES:,} bytes")
        with archive.open(member) as stream:  # one read would inflate all, whatever the size says
            return parse_npy(bytes(read_up_to(stream, member.file_size + 1)))

    faults = (zipfile.BadZipFile, zlib.error, EOFError, KeyError, OSError, RuntimeError, ValueError)
    with opened(file) as stream:
        try:
            with zipfile.ZipFile(stream) as archive:
                return [array_in(archive, f"{axis}_{split}.npy") for axis in "xy"]
        except faults as error:
            problem = f"It is no .npz archive with x_{split} and y_{split}: {error}."
            raise damaged(file, problem) from error


def _spellings(name: str) -> list[str]:
    plain = name.removesuffix(".gz")
    return [each + end for end in ("", ".gz") for each in (plain, plain.replace("-idx", ".idx"))]


def _find(folder: Path, name: str) -> Path:
    return next(filter(Path.is_file, (folder / each for each in _spellings(name))), folder / name)


def _checksums(*in_file_order: str) -> dict[str, str]:
    return dict(zip(_FILES["train"] + _FILES["test"], in_file_order, strict=True))


_MNIST = _Family(
    Download(
        "mnist",
        [
            "https://storage.googleapis.com/cvdf-datasets/mnist/",
            "https://ossci-datasets.s3.amazonaws.com/mnist/",
        ],
        _checksums(
            "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
            "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
            "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
            "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
        ),
    ),
    ["MNIST/raw", "MNIST", "mnist"],
    tuple("0123456789"),
)
_FASHION_MNIST = _Family(
    Download(
        "fashion_mnist",
        [
            "https://storage.googleapis.com/tensorflow/tf-keras-datasets/",
            "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
        ],
        _checksums(
            "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
            "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
            "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
            "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
        ),
    ),
    ["FashionMNIST/raw", "FashionMNIST", "fashion-mnist", "fashion_mnist"],
    (
        *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
        *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
    ),
)
_KMNIST = _Family(
    Download(
        "kmnist",
        ["http://codh.rois.ac.jp/kmnist/dataset/kmnist/"],
        _checksums(
            "51467d22d8cc72929e2a028a0428f2086b092bb31cfb79c69cc0a90ce135fde4",
            "e38f9ebcd0f3ebcdec7fc8eabdcdaef93bb0df8ea12bee65224341c8183d8e17",
            "edd7a857845ad6bb1d0ba43fe7e794d164fe2dce499a1694695a792adfac43c5",
            "20bb9a0ef54c7db3efc55a92eef5582c109615df22683c380526788f98e42a1c",
        ),
    ),
    ["KMNIST/raw", "KMNIST", "kmnist"],
    ("o", "ki", "su", "tsu", "na", "ha", "ma", "ya", "re", "wo"),
)
