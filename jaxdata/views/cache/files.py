"""The files in a cache's folder."""

import json
import zlib
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxdata.errors import DataError
from jaxdata.indices import Array, Indices
from jaxdata.views.cache.columns import ColumnType, damaged

VERSION = 1
RECORD_VERSION = 1


class Kept(NamedTuple):
    """All of a cache but its values."""

    rows: int
    layouts: Sequence[ColumnType]
    shapes: Sequence[Indices]
    substituted: Indices


def write_index(folder: Path, kept: Kept, sizes: list[int]) -> None:
    layouts = [asdict(layout) for layout in kept.layouts]
    header = {"version": VERSION, "rows": kept.rows, "columns": layouts, "bytes": sizes}
    numbers = [array.astype("<i8").tobytes() for array in (*kept.shapes, kept.substituted)]
    body = b"".join([json.dumps(header).encode(), b"\n", *numbers])
    (folder / "index").write_bytes(_checksum(body) + body)


class Record(NamedTuple):
    """What a cache was made from."""

    data: dict[str, Any]
    inputs: dict[str, str]


def write_record(folder: Path, record: Record) -> None:
    body = json.dumps({"version": RECORD_VERSION, **record._asdict()}).encode()
    (folder / "record").write_bytes(_checksum(body) + body)


def read_record(folder: Path) -> Record | None:
    """`None` for a folder of release 0.2.0 or earlier."""
    file = folder / "record"
    if not file.exists():
        return None
    try:
        stored = json.loads(_checked(file.read_bytes()))
        if (version := stored["version"]) == RECORD_VERSION:
            return Record(dict(stored["data"]), dict(stored["inputs"]))
    except (KeyError, TypeError, ValueError) as error:
        raise damaged(file) from error
    raise DataError(f"This record has version {version}. Upgrade jaxdata.", file=str(file))


def _checked(content: bytes) -> bytes:
    if content[:4] != _checksum(body := content[4:]):
        raise ValueError("The checksum does not match.")
    return body


def _checksum(body: bytes) -> bytes:
    return zlib.crc32(body).to_bytes(4, "little")


def load(folder: Path) -> tuple[Kept, list[Array]]:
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
    line, _, rest = _checked(content).partition(b"\n")
    header, numbers = json.loads(line), np.frombuffer(rest, "<i8")
    rows, layouts = header["rows"], [ColumnType(**column) for column in header["columns"]]
    if type(rows) is not int or rows < 1 or numbers.min(initial=0) < 0:
        raise ValueError("A count is out of range.")
    shapes, sizes = [], []
    for layout in layouts:
        ragged_rows = rows if layout.shape is None else 0
        taken, numbers = np.split(numbers, [ragged_rows * layout.rank])
        shapes.append(taken.reshape(ragged_rows, layout.rank))
        sizes.append(layout.nbytes(rows, shapes[-1]))
    if sizes != header["bytes"] or numbers.max(initial=0) >= rows:
        raise ValueError("The shapes do not add up to the sizes.")
    return Kept(rows, layouts, shapes, numbers), sizes
