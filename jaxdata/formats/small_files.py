"""Reading the files of datasets that are loaded whole."""

import gzip
import io
import math
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from jaxdata.errors import DataError
from jaxdata.indices import Array
from jaxdata.rendering import type_of
from jaxdata.storage.urls import shown

PathLike: TypeAlias = str | os.PathLike[str]

_STEP_BYTES = 4 << 20
_MOST_INFLATED_BYTES = 16 << 30
_WEB_PAGE = re.compile(rb"(?i)[\xef\xbb\xbf \t\r\n]*<(!doctype|html|\?xml)")


def existing(path: PathLike) -> Path:
    """A user's path, which must be there."""
    found = Path(path).expanduser().absolute()
    if not found.exists():
        raise FileNotFoundError(f"There is no local file or folder {shown(path)!r}.")
    return found


def damaged(file: Path | str, problem: str) -> DataError:
    return DataError(f"{problem} The file is damaged; get a fresh copy.", file=str(file))


@contextmanager
def opened(file: Path) -> Iterator[io.BufferedIOBase]:
    """The content of a file, inflated if it is gzipped."""
    from zlib_ng import gzip_ng, zlib_ng

    with file.open("rb") as raw:
        if _WEB_PAGE.match(head := raw.peek(64)[:64]):
            raise DataError(
                "This is a web page, not data: a download failed. Download the file again.",
                file=str(file),
            )
        if not head.startswith(b"\x1f\x8b\x08"):
            yield raw
            return
        try:
            with gzip_ng.GzipNGFile(fileobj=raw) as stream:
                yield stream
                while stream.read(_STEP_BYTES):  # gzip's checksum comes last
                    pass
        except (EOFError, gzip.BadGzipFile, zlib_ng.error) as error:  # type: ignore[misc]
            raise damaged(file, f"It cannot be inflated: {error}.") from error


def read_up_to(stream: Any, size: int) -> bytearray:
    """Reads in steps, so that an absurd size costs only the bytes that are really there."""
    data = bytearray()
    while step := stream.read(min(size - len(data), _STEP_BYTES)):
        data += step
    return data


def read_header(stream: io.BufferedIOBase, file: Path, count: int, dtype: str) -> list[int]:
    """The next `count` numbers of a header."""
    size = count * np.dtype(dtype).itemsize
    data = stream.read(size)
    if len(data) < size:
        raise damaged(file, "It ends inside its header.")
    return [int(number) for number in np.frombuffer(data, dtype)]


def read_body(stream: io.BufferedIOBase, file: Path, shape: Sequence[int], dtype: str) -> Array:
    """The rest of a stream, which must be exactly the array that its header promised."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    promise = f"Its header promises shape {tuple(shape)}"
    if size > max(file.stat().st_size, _MOST_INFLATED_BYTES):
        raise damaged(file, f"{promise}, more than it holds or the limit of 16 GiB for inflating.")
    data = read_up_to(stream, size + 1)
    if len(data) != size:
        found = "more" if len(data) > size else f"only {len(data):,}"
        raise damaged(file, f"{promise}, or {size:,} bytes, but {found} follow.")
    try:
        return np.frombuffer(data, dtype).reshape(shape)
    except ValueError as error:
        raise damaged(file, f"Its header gives the shape {tuple(shape)}: {error}.") from error


def checked_labels(labels: Array, images: int, classes: int, file: Path | str) -> Array:
    """Labels as int32, once it is sure that each image has one, and that each names a class."""
    record = None
    if labels.ndim != 1 or labels.dtype.kind not in "iu":
        problem = f"Labels must be a list of integers, but this is {type_of(labels)}."
    elif len(labels) != images:
        problem = f"It has {len(labels):,} labels for {images:,} images. Are both of one split?"
    elif len(outside := np.flatnonzero((labels < 0) | (labels >= classes))):
        record = int(outside[0])
        problem = f"The label is {labels[record]}, but there are {classes} classes. "
        problem += "The file is damaged, or belongs to another dataset."
    else:
        return labels.astype(np.int32)
    raise DataError(problem, file=str(file), record=record)
