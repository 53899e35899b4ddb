"""What each text format says of its files, and plain text itself. Importing this loads pyarrow."""

import codecs
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, TypeAlias, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxdata.formats.text.kinds import Kind, Shapes, arrow_type
from jaxdata.indices import Array, Indices
from jaxdata.storage.file import File

# What the start of a file says of the rest, such as a table's names. JSON can hold it.
Header: TypeAlias = dict[str, Any]


class Survey(NamedTuple):
    """What some rows hold. The count has the name that a `RecordBatch` gives it."""

    num_rows: int
    kinds: dict[str, Kind]
    shapes: Shapes


Result = TypeVar("Result", Survey, pa.RecordBatch)


class Syntax(ABC):
    """A format with its settings. Its methods raise a `ValueError` that says what is wrong."""

    name: ClassVar[str]
    # It rises whenever a scan would find something else than a stored index says.
    index_version: ClassVar[int] = 1
    # Those that even an empty file has.
    columns: ClassVar[dict[str, Kind]] = {}
    # How many rows `survey` may be given.
    rows_at_once: ClassVar[int] = 1 << 30

    def settings(self) -> tuple[Any, ...]:
        """The settings that shape a file's index."""
        return ()

    def key(self) -> tuple[Any, ...]:
        """The settings that shape the rows."""
        return self.settings()

    def header(self, head: bytes, final: bool) -> tuple[Header, int] | None:
        """A file's header and where it ends, or `None` if more of the file is needed."""
        return {}, 0

    def check_end(self, rest: bytes, header: Header) -> None:
        """Checks what follows a file's last row."""
        return

    def check_columns(self, names: Sequence[str], headers: Mapping[File, Header]) -> None:
        """Checks that every file can give these columns."""
        return

    def is_filler(self, name: str, kind: Kind) -> bool:
        """Whether a column is left out unless it is asked for."""
        return False

    def type_of(self, name: str, kind: Kind) -> pa.DataType:
        return arrow_type(kind)

    @abstractmethod
    def split(self, data: bytes, header: Header, final: bool) -> Indices:
        """The start, the end and the flaw of each whole row, as the kernels give them."""

    @abstractmethod
    def join(self, rows: list[bytes]) -> bytes:
        """Rows without whatever lay between them."""

    def problem_of(self, flaw: int, header: Header) -> str:
        raise NotImplementedError

    @abstractmethod
    def survey(self, data: bytes, header: Header) -> Survey: ...

    @abstractmethod
    def parse(self, data: bytes, header: Header, schema: pa.Schema) -> pa.RecordBatch: ...

    def around_bad_rows(
        self, work: Callable[[bytes], Result], data: bytes, rows: Indices, header: Header
    ) -> Iterator[Result | str]:
        """In order, what `work` makes of each run of good rows, and each bad row's problem."""
        if len(rows) == 1 and rows[0, 2]:
            yield self.problem_of(int(rows[0, 2]), header)
            return
        if not rows[:, 2].any():
            result = attempt(work, data[rows[0, 0] : rows[-1, 1]], len(rows))
            if isinstance(result, str) and len(rows) > 1:
                joined = self.join([data[start:end] for start, end, _ in rows.tolist()])
                result = attempt(work, joined, len(rows))
            if len(rows) == 1 or not isinstance(result, str):
                yield result
                return
        # Parsers do not say which row is bad, and the others must not suffer for it.
        for half in np.array_split(rows, 2):
            yield from self.around_bad_rows(work, data, half, header)


def attempt(work: Callable[[bytes], Result], data: bytes, count: int) -> Result | str:
    """What `work` makes of `count` rows, or else why it cannot."""
    try:
        result = work(data)
    except ValueError as error:
        return str(error)
    return result if result.num_rows == count else f"It holds {result.num_rows} rows, not one."


def rows_found(kernel: Callable[..., int], data: bytes, *settings: Any) -> Indices:
    out: Array = np.empty((len(data) // 32, 3), np.int64)
    while (count := kernel(np.frombuffer(data, np.uint8), *settings, out)) > len(out):
        out = np.empty((count, 3), np.int64)
    return out[:count]


def lines_in(data: bytes, end: int) -> int:
    from jaxdata.formats.text.kernels import count_lines

    return int(count_lines(np.frombuffer(data, np.uint8), min(end, len(data))))


def one_batch(table: pa.Table) -> pa.RecordBatch:
    if len(batches := table.to_batches()) > 1:
        batches = table.combine_chunks().to_batches()
    return batches[0] if batches else pa.RecordBatch.from_pylist([], table.schema)


def checked_encoding(encoding: str) -> str:
    """An `encoding` setting's one name. Rows are found before they are decoded, by ASCII."""
    name = codecs.lookup(encoding).name.removesuffix("-sig")
    if "\r\n,".encode(name) != b"\r\n,":
        raise ValueError(f"Files in {encoding} cannot be read. Save them as UTF-8.")
    return name


def as_utf8(data: bytes, encoding: str) -> bytes:
    if encoding == "utf-8" and (data.isascii() or _is_utf8(data)):
        return data
    try:
        return data.decode(encoding).encode()
    except UnicodeDecodeError as error:
        around = data[max(error.start - 20, 0) : error.end + 20]
        raise ValueError(
            f'{around!r} is not {encoding}. Name the file\'s encoding, as in encoding="cp1252".'
        ) from None


def _is_utf8(data: bytes) -> bool:
    """Many times quicker than decoding, and without the GIL."""
    try:
        _as_array(data).validate(full=True)
    except pa.ArrowInvalid:
        return False
    return True


def _as_array(data: bytes) -> pa.Array:
    ends = pa.py_buffer(np.array([0, len(data)], np.int32))
    return pa.StringArray.from_buffers(1, ends, pa.py_buffer(data))


@dataclass
class Text(Syntax):
    separator: str = "\n"
    encoding: str = "utf-8"
    name = "text"
    columns: ClassVar[dict[str, Kind]] = {"text": "text"}

    def __post_init__(self) -> None:
        if not self.separator or "\r" in self.separator:
            raise ValueError(f"separator must be text without CR, not {self.separator!r}.")
        self.encoding = checked_encoding(self.encoding)

    def settings(self) -> tuple[Any, ...]:
        return self.separator, self.encoding

    def split(self, data: bytes, header: Header, final: bool) -> Indices:
        from jaxdata.formats.text.kernels import separated

        separator = np.frombuffer(self.separator.encode(self.encoding), np.uint8)
        return rows_found(separated, data, final, separator)

    def join(self, rows: list[bytes]) -> bytes:
        return b"".join(rows)

    def survey(self, data: bytes, header: Header) -> Survey:
        return Survey(len(self._rows(data)), self.columns, {})

    def parse(self, data: bytes, header: Header, schema: pa.Schema) -> pa.RecordBatch:
        return pa.record_batch([self._rows(data)], schema=schema)

    def _rows(self, data: bytes) -> pa.Array:
        data = as_utf8(data.replace(b"\r\n", b"\n") if b"\r" in data else data, self.encoding)
        rows = pc.split_pattern(_as_array(data), self.separator).flatten()
        return rows if rows[-1].as_py() else rows[:-1]
