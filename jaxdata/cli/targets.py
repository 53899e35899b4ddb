"""The data that a command works on: a reader, and what it is given."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from jaxdata.core.source import source_of
from jaxdata.formats.array_record import array_record
from jaxdata.formats.arrays.source import from_arrays
from jaxdata.formats.canned import canned_images
from jaxdata.formats.cifar import cifar10, cifar100
from jaxdata.formats.idx import read_idx
from jaxdata.formats.image_folder import ImageFolder, image_folder
from jaxdata.formats.mnist import fashion_mnist, kmnist, mnist
from jaxdata.formats.parquet import parquet
from jaxdata.formats.tfds import tfds
from jaxdata.formats.tfrecord import tfrecord
from jaxdata.formats.tokens import tokens
from jaxdata.formats.webdataset import webdataset
from jaxdata.storage.file import File, StorageOptions
from jaxdata.storage.files import expand
from jaxdata.storage.urls import shown
from jaxdata.views.dataset import Dataset
from jaxdata.views.splits import Splits

SHARDED = ("tfrecord", "array_record", "webdataset", "parquet")
_SMALL = ("mnist", "fashion_mnist", "kmnist", "cifar10", "cifar100", "canned_images")
WITH_SPLITS = (*_SMALL, "tfds")
_READERS: dict[str, Callable[..., Any]] = {
    reader.__name__: reader
    for reader in (
        *(tfrecord, array_record, webdataset, parquet, tokens, tfds, image_folder),
        *(mnist, fashion_mnist, kmnist, cifar10, cifar100, canned_images),
    )
}
FORMATS = (*_READERS, "idx")


@dataclass(frozen=True)
class Target:
    """Data of a known format.

    Attributes:
        format: The name of its reader.
        paths: What the reader is given.
        files: Its files, unless the reader finds them by itself.
        settings: What else the reader needs.
    """

    format: str
    paths: Sequence[str]
    storage_options: StorageOptions
    files: Sequence[File] = ()
    settings: dict[str, Any] = field(default_factory=dict)

    def of(self, files: Sequence[File]) -> Self:
        return replace(self, paths=[file.address for file in files], files=files)

    def open(self, **settings: Any) -> Splits:
        """Its datasets, each opened on first use. Where there are no splits, one is named ""."""
        if self.format == "idx":
            return Splits({os.path.basename(f.path): _idx_opener(f.path) for f in self.files})
        reader, settings = _READERS[self.format], self.settings | settings
        if self.format not in _SMALL:
            settings["storage_options"] = self.storage_options
        if self.format in WITH_SPLITS:
            splits: Splits = reader(self.paths[0], **settings)
            return splits
        return Splits({"": lambda: reader(_argument(self.paths), **settings)})

    def python(self, **settings: str) -> str:
        """The call that opens it, with `settings` given as source text."""
        words = {name: repr(value) for name, value in self.settings.items()} | settings
        files = _argument([shown(path) for path in self.paths])
        arguments = [repr(files), *(f"{name}={text}" for name, text in words.items())]
        if self.format == "idx":
            return f"jd.read_idx({self.files[0].path!r})"
        return f"jd.{self.format}({', '.join(arguments)})"

    def files_of(self, dataset: Dataset) -> Sequence[File]:
        """The files behind one of its datasets. Those of a dataset in memory are not known."""
        source = source_of(dataset)
        if isinstance(source, ImageFolder):
            return source.contents.files
        if self.format == "tfds":
            firsts = {int(row) for row in source.blocks.file_starts if row < source.size}
            names = (str(source.locate(row).file) for row in sorted(firsts))
            paths = [name.replace(shown(self.paths[0]), self.paths[0], 1) for name in names]
            return expand(paths, self.storage_options) if paths else ()
        return self.files if self.format in (*SHARDED, "tokens") else ()


def _argument(paths: Sequence[str]) -> str | list[str]:
    return paths[0] if len(paths) == 1 else list(paths)


def _idx_opener(path: str) -> Callable[[], Dataset]:
    return lambda: from_arrays(read_idx(path))


def split_names(splits: Splits, chosen: str | None) -> list[str]:
    if chosen is not None and chosen not in splits:
        names = f"only {', '.join(splits)}" if any(splits) else "nor any other"
        raise ValueError(f"There is no split {chosen!r}, {names}.")
    return list(splits) if chosen is None else [chosen]
