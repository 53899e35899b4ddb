"""A cache's folder as releases 0.1.0 and 0.2.0 wrote it: an index, and a file for each column."""

import json
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxdata.indices import Array, Indices
from jaxdata.storage.file import File, LocalFile
from jaxdata.views.cache.columns import ColumnType, damaged, open_column
from jaxdata.views.cache.stores import Store


class FolderStore(Store):
    def __init__(self, folder: Path) -> None:
        kept, contents = _load(folder)
        parts = zip(kept.layouts, contents, kept.shapes, strict=True)
        columns = [open_column(layout, kept.rows, data, shapes) for layout, data, shapes in parts]
        super().__init__(columns, kept.substituted)
        self.rows = kept.rows
        self._folder = folder
        names = ["index", *(f"{number}.values" for number in range(len(columns)))]
        self._files = [LocalFile.at(folder / name) for name in names]

    def identity(self) -> tuple[Any, Sequence[File]]:
        return None, self._files

    def __reduce__(self) -> tuple[Any, ...]:
        return FolderStore, (self._folder,)


class Kept(NamedTuple):
    """All of a cache but its values."""

    rows: int
    layouts: Sequence[ColumnType]
    shapes: Sequence[Indices]
    substituted: Indices


def _load(folder: Path) -> tuple[Kept, list[Array]]:
    """A cache's description, and the bytes of each column, mapped from the disk."""
    index = folder / "index"
    try:
        kept, sizes = _parse(index.read_bytes())
    except (FileNotFoundError, KeyError, TypeError, ValueError, OverflowError) as error:
        raise damaged(index) from error
    paths = [folder / f"{number}.values" for number in range(len(sizes) + 1)]
    if paths.pop().exists():
        raise damaged(index)
    contents: list[Array] = []
    for path, size in zip(paths, sizes, strict=True):
        if not path.is_file() or path.stat().st_size != size:
            raise damaged(path)
        contents.append(np.memmap(path, mode="r") if size else np.zeros(0, np.uint8))
    return kept, contents


def _parse(content: bytes) -> tuple[Kept, list[int]]:
    """An index, and the bytes that its columns take. Kernels trust it, so it must add up."""
    if content[:4] != zlib.crc32(content[4:]).to_bytes(4, "little"):
        raise ValueError("The checksum does not match.")
    line, _, rest = content[4:].partition(b"\n")
    header, numbers = json.loads(line), np.frombuffer(rest, "<i8")
    rows, layouts = header["rows"], [ColumnType(**column) for column in header["columns"]]
    if type(rows) is not int or rows < 1 or numbers.min(initial=0) < 0:
        raise ValueError("A count is out of range.")
    shapes, sizes = [], []
    for layout in layouts:
        ragged_rows = rows if layout.shape is None else 0
        taken, numbers = np.split(numbers, [ragged_rows * layout.rank])
        shapes.append(taken.reshape(ragged_rows, layout.rank))
        sizes.append(_nbytes(layout, rows, shapes[-1]))
    if sizes != header["bytes"] or numbers.max(initial=0) >= rows:
        raise ValueError("The shapes do not add up to the sizes.")
    return Kept(rows, layouts, shapes, numbers), sizes


def _nbytes(layout: ColumnType, rows: int, shapes: Indices) -> int:
    layout.check()
    if layout.shape is not None:
        return rows * np.broadcast_to(np.zeros((), layout.dtype), (*layout.shape,)).nbytes
    # In floats, where a sum that is too large does not wrap around.
    return int(shapes.prod(axis=1, dtype=float).sum()) * np.dtype(layout.dtype).itemsize
