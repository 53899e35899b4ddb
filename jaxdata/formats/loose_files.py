"""Rows that are whole files: in a folder, in a bucket, or in a zip archive."""

import os
from collections.abc import Sequence
from typing import Any
from urllib.parse import quote

import numpy as np

from jaxdata.core.batches import Batch, objects
from jaxdata.core.blame import BadRow, Location
from jaxdata.core.blocks import Blocks
from jaxdata.core.request import Request
from jaxdata.core.source import Source
from jaxdata.formats.sharded import OBJECT_ROW, ShardedFiles
from jaxdata.indices import Indices
from jaxdata.runtime.lazy import cached_property
from jaxdata.storage.archive import Archive, archive_at, shared_archive
from jaxdata.storage.file import File, StorageOptions
from jaxdata.storage.files import Files, entries_of, expand
from jaxdata.storage.range_reader import Records
from jaxdata.storage.urls import is_url, is_web, split_query
from jaxdata.views.dataset import Dataset, SourceDataset
from jaxdata.views.subset import Subset
from jaxdata.views.substitute import OnError, with_error_policy


def files(
    files: Files,
    *,
    root: str | os.PathLike[str] | None = None,
    on_error: OnError = "raise",
    storage_options: StorageOptions = None,
) -> Dataset:
    """The `bytes` of each file, in the order given. `jd.zip` puts labels beside them.

    Args:
        files: Names or globs, as a list, a table's column or one alone. A glob's files are sorted.
        root: What the names start from: a folder, a URL, a zip archive, or a folder inside one.
        on_error: "substitute" puts a good file in place of one that is damaged in its archive.
        storage_options: Settings for the file system of a URL.

    Examples:
        >>> from pathlib import Path
        >>> for name in ("a", "b"):
        ...     _ = Path(f"{name}.txt").write_text(name * 3)
        >>> list(jd.files(["b.txt", "a.txt"], root="."))
        [b'bbb', b'aaa']
    """
    names = _names(files)
    if root is None and names[1:] and (shared := shared_archive(names)):
        root, names = shared, [name.removeprefix(shared) for name in names]
    start = names[0] if root is None else os.fspath(root)
    inside = archive_at(start, storage_options) if root is not None or len(names) == 1 else None
    if inside and (root is not None or inside[1]):
        archive, folder = inside
        numbers = archive.find("", [folder]) if root is None else archive.find(folder, names)
        source = members_of(archive, numbers)
    else:
        paths = names if root is None else [_joined(start, name) for name in names]
        source = LooseFiles(expand(paths, storage_options, whole=False))
    return SourceDataset(with_error_policy(source, on_error))


def _names(files: Any) -> list[str]:
    for row, name in enumerate(entries := entries_of(files)):
        if not isinstance(name, str | bytes | os.PathLike):
            raise TypeError(
                f"files must hold names, but entry {row} is a {type(name).__name__}. Make them "
                'from a column as in [f"{number}.jpg" for number in table.to_numpy()["id"]].'
            )
    return list(map(os.fsdecode, entries))


def _joined(root: str, name: str) -> str:
    if not is_url(root):
        return os.path.join(root, name)
    start, query = split_query(root)
    name = quote(name, "/*[]{},@") if is_web(root) else name
    return f"{start.rstrip('/')}/{name.removeprefix('./').lstrip('/')}{query}"


class LooseFiles(ShardedFiles):
    """Each file is one row. Any order is as cheap to read as another."""

    def __init__(self, files: Sequence[File]) -> None:
        super().__init__(files, 1)
        self._lengths = np.array(self.sizes, np.int64)

    def key(self) -> tuple[Any, ...]:
        return ("files-1",)

    def _ranges(self, indices: Indices) -> Sequence[Indices]:
        return indices, np.zeros_like(indices), self._lengths[indices]

    @cached_property
    def blocks(self) -> Blocks:
        return Blocks.even(self.size)

    def byte_offset(self, index: int) -> None:
        return None

    def describe(self) -> str:
        return "files"


def members_of(archive: Archive, numbers: Indices) -> Source:
    """These members, in this order, as a subset, so that a shuffle can follow the archive's."""
    archive.check(numbers)
    return Subset(_Members(archive), numbers)


class _Members(ShardedFiles):
    """All that an archive holds, in the order in which it is stored."""

    def __init__(self, archive: Archive) -> None:
        super().__init__([archive.file], len(archive.names))
        self.archive = archive
        self.reader.align(0, archive.offsets)

    def key(self) -> tuple[Any, ...]:
        return ("zip_archive-1",)

    def byte_ranges(self, numbers: Indices, records: Indices) -> tuple[Indices, Indices]:
        return self.archive.offsets[records], self.archive.lengths[records]

    def decode(self, records: Records, request: Request) -> Batch:
        view, contents = records.data.data, list[bytes]()
        spans = (each.tolist() for each in (request.indices, records.starts, records.ends))
        try:
            for number, start, end in zip(*spans, strict=True):
                contents.append(self.archive.content(number, view[start:end]))
        except ValueError as error:
            raise BadRow(len(contents), str(error)) from None
        return objects(contents)

    @cached_property
    def spec(self) -> Any:
        return OBJECT_ROW

    def locate(self, index: int) -> Location:
        return Location(f"{self.archive.file.path}/{self.archive.names[index]}", 0)

    def byte_offset(self, index: int) -> None:
        return None

    def describe(self) -> str:
        return "files"
