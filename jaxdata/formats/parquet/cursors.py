"""Decodes row groups a piece at a time, and remembers how far it has come in each."""

import io
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from jaxdata.core.request import Request
from jaxdata.formats.parquet.footers import INFLATED
from jaxdata.formats.parquet.reader import PageReader
from jaxdata.runtime import budget

_BUFFER_BYTES = 128 << 10
_LEAST_CURSOR_BYTES = 32 << 10
# More than converting a piece takes, so it is the program's own table.
_JUMP_BYTES = 32 << 20


class Undecodable(Exception):
    """A row group whose pages are damaged from here on."""


class _Stream(io.RawIOBase):
    """A file as pyarrow reads it, which books what is read to the request at hand."""

    request: Request

    def __init__(self, reader: PageReader, group: int) -> None:
        self.reader, self.group, self.file = reader, group, reader.groups.file_of(group)
        self.position = 0
        # pyarrow reports bad pages as OSError too, so the storage's own errors are kept apart.
        self.failure: Exception | None = None

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self.position = offset + (0, self.position, self.file.size)[whence]
        return self.position

    def read(self, size: int = -1) -> bytes:
        size = max(min(size, self.file.size - self.position), 0)
        try:
            content = self.reader.read(self.group, self.request, self.position, size)
        except Exception as error:
            self.failure = error
            raise
        self.position += len(content)
        return content


class _ArrowMemory:
    """Tells what cursors hold. Pages can have any size, and pyarrow counts only its total.

    Threads allocate at the same time, so each cursor is given the average.
    """

    def __init__(self) -> None:
        self._cursors: weakref.WeakSet[Cursor] = weakref.WeakSet()
        # What the rest of the program holds, and the total when it was last seen.
        self._others = self._total = 0

    def before_decoding(self, cursor: "Cursor") -> None:
        with budget.lock:
            total = pa.total_allocated_bytes()
            if not self._cursors:
                self._others = total
            elif total > self._total + _JUMP_BYTES and not any(c.decoding for c in self._cursors):
                self._others += total - self._total
            self._total = total
            self._cursors.add(cursor)
            cursor.decoding = True

    def after_decoding(self, cursor: "Cursor") -> int:
        with budget.lock:
            cursor.decoding = False
            self._total = int(pa.total_allocated_bytes())
            self._others = min(self._others, self._total)
            return (self._total - self._others) // len(self._cursors)


_memory = _ArrowMemory()


class Cursor:
    """A way through one row group. It holds a page and a dictionary of each column."""

    nbytes = 0
    decoding = False

    def __init__(
        self,
        reader: PageReader,
        group: int,
        names: Sequence[str],
        rows: int,
        as_dictionary: bool = False,
    ) -> None:
        self._stream, groups = _Stream(reader, group), reader.groups
        footer, number = reader.footer(int(groups.file_numbers[group])), int(groups.numbers[group])
        self._batches = self._decode(self._stream, footer, number, names, rows, as_dictionary)
        self._names = list(names)
        # Other users of pyarrow may be at work too, but no cursor needs more than this.
        self._most_bytes = 4 * int(groups.chunks[group, :, INFLATED].sum()) + (_BUFFER_BYTES << 3)

    @staticmethod
    def _decode(
        stream: _Stream,
        footer: Any,
        number: int,
        names: Sequence[str],
        rows: int,
        as_dictionary: bool,
    ) -> Iterator[Any]:
        reader = pq.ParquetFile(
            pa.PythonFile(stream, "r"),
            metadata=footer,
            buffer_size=_BUFFER_BYTES,
            pre_buffer=False,
            read_dictionary=range(footer.num_columns) if as_dictionary else None,
            page_checksum_verification=True,
        )
        stored = list(filter(set(reader.schema_arrow.names).__contains__, names))
        coded = None
        for batch in reader.iter_batches(rows, [number], stored, use_threads=False):
            if coded is None:
                coded = [n for n, t in enumerate(batch.schema.types) if "dictionary<" in str(t)]
            for place in coded:  # Damaged codes may lie outside their dictionary.
                batch.column(place).validate(full=True)
            yield batch

    def advance(self, rows: int, request: Request) -> Any:
        """The next record batch, which must have this many rows."""
        self._stream.request = request
        _memory.before_decoding(self)
        try:
            batch = next(self._batches, None)
            if batch is None or batch.num_rows != rows:
                raise Undecodable("its pages do not hold the rows that the footer promises.")
            return self._stream.reader.groups.completed(batch, self._stream.group, self._names)
        except (pa.ArrowException, OSError, ValueError) as error:
            if self._stream.failure:
                raise self._stream.failure from None
            raise Undecodable(str(error).strip()) from error
        finally:
            del self._stream.request
            nbytes = max(_memory.after_decoding(self), _LEAST_CURSOR_BYTES)
            self.nbytes = min(nbytes, self._most_bytes)


class Parked(budget.Decoders[int, Cursor]):
    """Cursors that nobody is using, by the piece that each gives next."""

    def take_nearest(self, pieces: range) -> tuple[int, Cursor | None] | None:
        """The cursor before the last of these pieces that has one."""
        with budget.lock:
            piece = next(filter(self.values.__contains__, reversed(pieces)), None)
            return None if piece is None else (piece, self.pop(piece))
