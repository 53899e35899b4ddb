"""Image files in a folder for each class."""

import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxdata.core.batches import Batch
from jaxdata.core.blocks import Blocks
from jaxdata.core.request import Request
from jaxdata.core.source import Source
from jaxdata.core.view import View
from jaxdata.formats.sharded import OBJECT_ROW, ShardedFiles
from jaxdata.indices import Array, Indices
from jaxdata.runtime.lazy import cached_property
from jaxdata.storage.file import File, LocalFile, StorageOptions
from jaxdata.storage.files import Files, expand, is_remote_folder
from jaxdata.storage.urls import is_url, scrubbed
from jaxdata.views.dataset import Dataset

_EXTENSIONS = "jpg jpeg jpe jfif png webp gif bmp ppm pgm tif tiff jp2 avif"
_IMAGE_NAME = re.compile(rf"\.({_EXTENSIONS.replace(' ', '|')})$", re.IGNORECASE)


def image_folder(
    files: Files, *, classes: Sequence[str] | None = None, storage_options: StorageOptions = None
) -> Dataset:
    """The encoded images in a folder per class, as "image" and "label". See `decode_images`.

    Args:
        files: The folder that holds the class folders, local or a URL; or a glob or list of
            image files, each of which lies in its class's folder.
        classes: The class names, in the order of their labels. By default they are the sorted
            names of the folders that hold images.
        storage_options: Settings for the fsspec file system of a URL.
    """
    found = _classified(files, storage_options)
    if not found:
        raise FileNotFoundError(
            f"Found no image in a class folder of {scrubbed(repr(files))}. The layout is "
            f"FOLDER/cat/1.jpg, FOLDER/dog/2.png, with these extensions: {_EXTENSIONS}. "
            'For images without classes, pass a glob such as "FOLDER/*".'
        )
    present = {name for name, _ in found}
    given = present if classes is None else classes
    # A set's order differs from process to process.
    names = tuple(sorted(given) if isinstance(given, set | frozenset) else given)
    if isinstance(classes, str) or len(set(names)) < len(names):
        raise ValueError(f"classes must be a list of distinct folder names, not {classes!r}.")
    if unknown := sorted(present - set(names)):
        raise ValueError(
            f"The folders {unknown[:5]} hold images, and are not in classes. Add them, or name "
            'the wanted ones in a glob such as "photos/{cat,dog}/*".'
        )
    label_of = {name: label for label, name in enumerate(names)}
    found.sort(key=lambda entry: (label_of[entry[0]], entry[1].plain_path))
    labels = np.array([label_of[name] for name, _ in found], np.int32)
    return ImageFolder([file for _, file in found], labels, names).dataset()


def _classified(files: Files, options: StorageOptions) -> list[tuple[str, File]]:
    """Each image with the name of its class."""
    text = os.fspath(files) if isinstance(files, str | os.PathLike) else ""
    root = os.path.expanduser(text.removeprefix("file://"))
    if os.path.isdir(root):
        folders = [name for name in os.listdir(root) if not name.startswith(".")]
        return [
            (name, file)
            for name in folders
            if os.path.isdir(path := os.path.join(root, name))
            for file in _images_below(path, (os.path.realpath(root),))
        ]
    depth = -2
    root = root.rstrip("/")
    if is_url(root) and not _IMAGE_NAME.search(root) and is_remote_folder(root, options):
        files, depth = f"{root}/*/**/*", len(_parts(root))
    found = []
    for file in expand(files, options, whole=False):
        parts = _parts(file.plain_path)[depth:]
        if _IMAGE_NAME.search(parts[-1]) and not any(part.startswith(".") for part in parts):
            found.append((parts[0], file))
    return found


def _parts(path: str) -> list[str]:
    return [part for part in path.replace(os.sep, "/").split("/") if part]


def _images_below(folder: str, ancestors: tuple[str, ...]) -> Iterator[File]:
    """Follows links, but not round a loop. Unlike a glob, it raises on a folder it cannot list."""
    real = os.path.realpath(folder)
    if real in ancestors:
        return
    with os.scandir(folder) as entries:
        visible = [entry for entry in entries if not entry.name.startswith(".")]
    for entry in visible:
        if entry.is_dir():
            yield from _images_below(entry.path, (*ancestors, real))
        elif _IMAGE_NAME.search(entry.name):
            yield LocalFile.at(entry.path)


class ImageFolder(ShardedFiles):
    """Each file is one row."""

    def __init__(self, files: Sequence[File], labels: Array, classes: tuple[str, ...]) -> None:
        super().__init__(files, 1)
        self.classes, self.labels, self._lengths = classes, labels, np.array(self.sizes, np.int64)

    @cached_property
    def spec(self) -> Any:
        return {"image": OBJECT_ROW, "label": jax.ShapeDtypeStruct((), np.int32)}

    @cached_property
    def blocks(self) -> Blocks:
        return Blocks.even(self.size)

    def _ranges(self, indices: Indices) -> Sequence[Indices]:
        return indices, np.zeros_like(indices), self._lengths[indices]

    def read(self, request: Request) -> Batch:
        return {"image": super().read(request), "label": self.labels[request.indices]}

    def byte_offset(self, index: int) -> None:
        return None

    def key(self) -> tuple[Any, ...]:
        return "image_folder-1", self.labels

    def row_key(self) -> Any:
        return [self._lengths, self.labels]

    def select_columns(self, columns: Sequence[str]) -> Source:
        return self if "image" in columns else _Labels([self])

    def describe(self) -> str:
        return "image_folder"


class _Labels(View):
    """A folder's labels alone, for which no file is opened."""

    child: ImageFolder
    lookahead = 0

    def read(self, request: Request) -> Batch:
        return {"label": self.child.labels[request.indices]}

    def prefetch(self, request: Request) -> None:
        pass

    def key(self) -> tuple[Any, ...]:
        return ("labels-1",)
