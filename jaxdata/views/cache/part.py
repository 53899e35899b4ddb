"""The bytes of one part of a cache: its columns, one after another, and then a footer."""

import shutil
import struct
import tempfile
import zlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from typing import IO, Any, NamedTuple

import numpy as np

from jaxdata.core.batches import Batch, column_names
from jaxdata.core.request import Request
from jaxdata.errors import DataError
from jaxdata.indices import BLOCK_BYTES, Array, Indices, starts_of
from jaxdata.storage.file import File
from jaxdata.storage.folder import Folder
from jaxdata.storage.index_file import decode, encode
from jaxdata.views.cache.columns import ColumnType, ColumnWriter, damaged, write_rows

VERSION = 2
# Each page has a checksum.
PAGE_BYTES = BLOCK_BYTES
_SPOOLED_BYTES = 32 << 20
_TAIL = struct.Struct("<Q")
_USUAL_FOOTER_BYTES = 8 << 10


class Footer(NamedTuple):
    """What a part holds.

    Attributes:
        counts: Each column's number of values.
        size: The bytes of the whole file.
        seal: The CRC-32 of the footer, which has those of the pages.
    """

    rows: int
    layouts: Sequence[ColumnType]
    counts: Sequence[int]
    substituted: Indices
    checksums: Array
    size: int
    seal: int


def table_bytes(layout: ColumnType, rows: Any) -> Any:
    """A ragged column's table: where each row starts and the last ends, then any other shapes."""
    return 8 * (rows + 1 + rows * layout.rank * (layout.rank != 1))


def write_part(
    folder: Folder,
    name: str,
    runs: Iterable[tuple[Request, Batch]],
    structure: Any,
    narrow: Sequence[str | None],
    before_it_appears: Callable[[], None],
) -> Footer:
    """`narrow` has for each column the dtype that its values are stored in, if that is another."""
    with ExitStack() as stack:
        out = _Checksummed(stack.enter_context(folder.creating(name)))
        # The first column goes straight to its place, and the others wait for their turn.
        spool = partial(tempfile.SpooledTemporaryFile, _SPOOLED_BYTES, dir=folder.scratch)
        streams: list[Any] = [out, *(stack.enter_context(spool()) for _ in narrow[1:])]
        writers = list(map(ColumnWriter, column_names(structure), streams, narrow))
        rows, substituted = write_rows(runs, structure, writers)
        before_it_appears()
        layouts, counts = [], []
        for writer, values in zip(writers, streams, strict=True):
            layout, shapes = writer.finish()
            layouts.append(layout)
            counts.append(values.tell() // layout.stored_dtype.itemsize)
            if values is not out:
                values.seek(0)
                shutil.copyfileobj(values, out, 4 * PAGE_BYTES)
            if layout.shape is None:
                out.write(starts_of(shapes.prod(axis=1)).astype("<i8").tobytes())
                out.write(shapes.astype("<i8").tobytes() if layout.rank != 1 else b"")
        facts = {"rows": rows, "columns": list(map(asdict, layouts)), "counts": counts}
        arrays = {"substituted": substituted, "checksums": np.array(out.checksums, "<u4")}
        footer = encode({"version": VERSION}, facts | arrays)
        out.stream.write(footer + _TAIL.pack(len(footer)))
    return _parsed(footer, out.tell() + len(footer) + _TAIL.size)


class _Checksummed:
    def __init__(self, stream: IO[bytes]) -> None:
        self.stream, self.nbytes = stream, 0
        self.checksums: list[int] = []

    def tell(self) -> int:
        return self.nbytes

    def write(self, content: bytes) -> None:
        self.stream.write(rest := memoryview(content))
        while rest:
            if not (filled := self.nbytes % PAGE_BYTES):
                self.checksums.append(0)
            some, rest = rest[: PAGE_BYTES - filled], rest[PAGE_BYTES - filled :]
            self.checksums[-1] = checksum(some, self.checksums[-1])
            self.nbytes += len(some)


def checksum(content: bytes | memoryview, earlier: int = 0) -> int:
    from zlib_ng import zlib_ng

    return zlib_ng.crc32(content, earlier)


def read_footer(file: File) -> Footer:
    end = file.read(max(file.size - _USUAL_FOOTER_BYTES, 0))
    try:
        length = _TAIL.unpack(end[-_TAIL.size :])[0] + _TAIL.size
        if len(end) < length <= file.size:
            end = file.read(file.size - length)
        return _parsed(end[-length : -_TAIL.size], file.size)
    except DataError:
        raise
    except (struct.error, LookupError, TypeError, ValueError) as error:
        raise damaged(file.path) from error


def _parsed(footer: bytes, size: int) -> Footer:
    label, found = decode(footer)
    if label != {"version": VERSION}:
        raise ValueError("It is of another version.")
    layouts = [ColumnType(**column) for column in found["columns"]]
    arrays = found["substituted"], found["checksums"]
    return Footer(found["rows"], layouts, found["counts"], *arrays, size, zlib.crc32(footer))
