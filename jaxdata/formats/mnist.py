"""MNIST, Fashion-MNIST and KMNIST, which share their file names and their format."""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from jaxdata.errors import DataError
from jaxdata.formats.arrays.source import Arrays
from jaxdata.formats.idx import read_idx
from jaxdata.formats.npy import parse_npy
from jaxdata.formats.small_files import (
    PathLike,
    checked_labels,
    damaged,
    existing,
    opened,
    read_up_to,
)
from jaxdata.formats.valid_split import with_valid
from jaxdata.indices import Array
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
    """Fashion-MNIST's pictures of clothes. The arguments and columns are those of `mnist`."""
    return _FASHION_MNIST.splits(folder, valid)


def kmnist(folder: PathLike | None = None, *, valid: float = 0) -> Splits:
    """KMNIST's cursive Japanese characters. The arguments and columns are those of `mnist`."""
    return _KMNIST.splits(folder, valid)


@dataclass(frozen=True)
class _Family:
    download: Download
    # Where torchvision, Keras and others put this dataset inside their data folder.
    subfolders: Sequence[str]
    classes: Sequence[str]

    def splits(self, folder: PathLike | None, valid: float) -> Splits:
        if folder is None:
            return with_valid({s: partial(self._downloaded, s) for s in _FILES}, {}, valid)
        root = existing(folder)
        # Subfolders first: the files at the top may be those of a relative.
        places = [root / name for name in (*self.subfolders, "", "raw")]
        for place in places:
            if openers := self._idx_openers(place):
                missing = {s: f"{place} has no {' and '.join(_FILES[s])}." for s in _FILES}
                return with_valid(openers, missing, valid)
        for file in (root, *(place / f"{self.download.name}.npz" for place in places)):
            if file.is_file():
                return with_valid({s: partial(self._from_npz, s, file) for s in _FILES}, {}, valid)
        raise FileNotFoundError(
            f"{root} has no {_FILES['train'][0]} or {_FILES['test'][0]}, gzipped or not, and "
            f"neither has its {self.subfolders[0]}. Without a folder, they are downloaded."
        )

    def _idx_openers(self, folder: Path) -> dict[str, Callable[[], Dataset]]:
        return {
            split: partial(self._from_folder, split, folder)
            for split, names in _FILES.items()
            if any(_find(folder, name) for name in names)
        }

    def _downloaded(self, split: str) -> Dataset:
        with self.download.fetched(*_FILES[split]) as files:
            return self._from_idx(split, files)

    def _from_folder(self, split: str, folder: Path) -> Dataset:
        return self._from_idx(split, [_find(folder, n) or folder / n for n in _FILES[split]])

    def _from_idx(self, split: str, files: Sequence[Path]) -> Dataset:
        return self._dataset(split, [read_idx(file) for file in files], files)

    def _from_npz(self, split: str, file: Path) -> Dataset:
        import zipfile

        with opened(file) as stream:
            try:
                with zipfile.ZipFile(stream) as archive:
                    arrays = [_array_in(archive, f"{axis}_{split}.npy") for axis in "xy"]
            except (
                zipfile.BadZipFile,
                zlib.error,
                EOFError,
                KeyError,
                OSError,
                RuntimeError,
                ValueError,
            ) as error:
                raise damaged(
                    file, f"It is no .npz archive with x_{split} and y_{split}: {error}."
                ) from error
        return self._dataset(split, arrays, [file, file])

    def _dataset(self, split: str, arrays: Sequence[Array], files: Sequence[Path]) -> Dataset:
        images, labels = arrays
        if images.ndim != 3 or images.dtype != np.uint8:
            raise DataError(
                "Images must be uint8[count, height, width], "
                f"but this is {images.dtype}{list(images.shape)}.",
                file=str(files[0]),
            )
        columns = {
            "image": images[..., None],
            "label": checked_labels(labels, len(images), len(self.classes), files[1]),
        }
        return SourceDataset(Arrays(columns, self.classes, f"{self.download.name} {split}"))


def _array_in(archive: Any, name: str) -> Array:
    import zipfile

    member = archive.getinfo(name)
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError(f"{name} has a compression that numpy does not write")
    if member.file_size > max(member.compress_size, _MOST_INFLATED_BYTES):
        raise ValueError(f"{name} inflates past the limit of {_MOST_INFLATED_BYTES:,} bytes")
    with archive.open(member) as stream:  # one read would inflate all, whatever the size says
        return parse_npy(bytes(read_up_to(stream, member.file_size + 1)))


def _find(folder: Path, name: str) -> Path | None:
    plain = name.removesuffix(".gz")
    dotted = plain.replace("-idx", ".idx")
    spellings = (plain, dotted, name, f"{dotted}.gz")
    return next((folder / each for each in spellings if (folder / each).is_file()), None)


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
