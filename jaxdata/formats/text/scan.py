"""Indexes a text file: cuts it into pieces of whole rows, and finds the types of its columns."""

import codecs
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from jaxdata.errors import DataError
from jaxdata.formats.text import kinds
from jaxdata.formats.text.syntax import Header, Survey, Syntax, lines_in
from jaxdata.hashing import digest
from jaxdata.indices import Indices, starts_of
from jaxdata.runtime.limits import usable_cores
from jaxdata.runtime.threads import ordered_map
from jaxdata.storage.file import File
from jaxdata.storage.index import Index, Indexer
from jaxdata.storage.inflate import BrokenStream, Inflater, compression_in

MOST_ROW_BYTES = 64 << 20
MOST_COLUMNS = 50_000
# A compressed file may inflate to so many times its size, or to so many bytes if that is more.
MOST_RATIO = 200
FREE_INFLATED_BYTES = 32 << 20
# Orders, and so saved states, depend on these. Each column costs a piece some calls.
PIECE_BYTES = 512 << 10
_PIECE_BYTES_A_COLUMN = 8 << 10
_MOST_PIECE_BYTES = 4 << 20
_USUAL_RATIO = 6
_READS_AHEAD = 8
_MOST_THREADS = 8
# By then, the scans that began with this one are under way.
_PIECES_ALONE = 4
_OTHER_PACKERS = re.compile(rb"BZh[1-9]1AY&SY|\xfd7zXZ\0|\x04\x22\x4d\x18")
_WIDE_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)

# The pieces of each scan that is under way.
_scans: set[object] = set()


def indexer_of(syntax: Syntax) -> Indexer:
    """An index has, for each piece and then for the end, its "offsets", "rows" and "lines".

    A piece is "flawed" if it has a row that no parser may see. "bad" has the number, the line and
    the problem of the first bad row, and "problem" says why the scan stopped early, if it did.
    """
    kind = f"{syntax.name}-{syntax.index_version}-{digest(syntax.settings())[:8]}"
    return Indexer(kind, partial(_scan, syntax), _is_sound, is_sound_summary=_is_sound)


class Stream:
    """A file's bytes from its start, inflated. `data` has those from `offset` on that were read."""

    def __init__(self, file: File) -> None:
        self.compression = compression_in(file)
        self.data, self.offset, self.ended = b"", 0, False
        self._file = file
        self._inflater = Inflater(file, self.compression) if self.compression else None
        self._coming: dict[tuple[int, int], Any] = {}

    def read_on(self, least: int) -> None:
        """Adds to `data`, and at least doubles it, since no row has ended in it."""
        if len(self.data) > MOST_ROW_BYTES:
            raise ValueError(
                f"It is longer than {MOST_ROW_BYTES >> 20} MiB, which is the limit for a row."
            )
        at = self.offset + len(self.data)
        length = min(max(least, len(self.data)), max(MOST_ROW_BYTES + 1 - len(self.data), least))
        more = self._inflated(self._inflater, length) if self._inflater else self._plain(at, length)
        self.data, self.ended = self.data + more, len(more) < length

    def _plain(self, at: int, length: int) -> bytes:
        ahead = range(at, min(at + _READS_AHEAD * length, self._file.size), length)
        self._coming = {
            span: self._coming.get(span) or self._file.read_later(*span)
            for span in ((start, length) for start in ahead)
        }
        return self._coming.pop((at, length))() if ahead else b""

    def _inflated(self, inflater: Inflater, length: int) -> bytes:
        if inflater.position > max(FREE_INFLATED_BYTES, MOST_RATIO * inflater.consumed):
            raise DataError(
                f"It inflates to over {MOST_RATIO} times its size, which is the limit. If it is "
                "meant to, inflate it first.",
                file=self._file.path,
            )
        return inflater.read(length)

    def probe(self) -> None:
        """Refuses a file that inflates without end from its start, before any row is parsed."""
        if self.compression:
            inflater = Inflater(self._file, self.compression)
            inflater.pieces_ahead = 1
            with suppress(BrokenStream):  # The scan says where.
                while self._inflated(inflater, 4 * PIECE_BYTES):
                    if (
                        not _USUAL_RATIO * inflater.consumed
                        < inflater.position
                        < 2 * FREE_INFLATED_BYTES
                    ):
                        break

    def take(self, length: int) -> bytes:
        taken, self.data = self.data, self.data[length:]
        self.offset += length
        return taken

    def skip_byte_order_mark(self) -> None:
        if _OTHER_PACKERS.match(self.data):
            raise ValueError("The file is in bzip2, xz or LZ4. Inflate it, or use gzip or zstd.")
        if self.data.startswith(_WIDE_MARKS) or b"\0" in self.data[:2]:
            raise ValueError("The file is in UTF-16 or UTF-32, or is not text. Save it as UTF-8.")
        self.take(len(codecs.BOM_UTF8) * self.data.startswith(codecs.BOM_UTF8))


class _Piece(NamedTuple):
    data: bytes
    rows: Indices
    first_line: int


_Surveyed: TypeAlias = tuple[_Piece, list[Survey | str]]


class _Cutter:
    def __init__(self, syntax: Syntax, file: File) -> None:
        self.syntax, self.stream = syntax, Stream(file)
        self.offsets, self.lines = [0], [1]
        self.problem: str | None = None

    def header(self) -> Header:
        stream = self.stream
        stream.probe()
        stream.read_on(PIECE_BYTES)
        stream.skip_byte_order_mark()
        while not (found := self.syntax.header(stream.data, stream.ended)):
            stream.read_on(PIECE_BYTES)
        self.lines[0] += lines_in(stream.take(found[1]), found[1])
        self.offsets[0] = stream.offset
        return found[0]

    def pieces(self, header: Header) -> Iterator[_Piece]:
        stream = self.stream
        for_columns = len(header.get("names", ())) * _PIECE_BYTES_A_COLUMN
        try:
            while True:
                if len(rows := self.syntax.split(stream.data, header, stream.ended)):
                    end = int(rows[-1, 1])
                    yield _Piece(data := stream.take(end), rows, self.lines[-1])
                    self.offsets.append(stream.offset)
                    self.lines.append(self.lines[-1] + lines_in(data, end))
                if stream.ended:
                    return self.syntax.check_end(stream.data, header)
                stream.read_on(max(PIECE_BYTES, min(for_columns, _MOST_PIECE_BYTES)))
        except BrokenStream as error:
            if not error.truncated:  # What came before may be wrong too.
                raise
            self.problem = error.problem
        except DataError:
            raise
        except ValueError as error:
            blank = len(stream.data) - len(stream.data.lstrip())
            self.problem = f"Line {self.lines[-1] + lines_in(stream.data, blank):,}: {error}"


def _scan(syntax: Syntax, file: File) -> Index:
    cutter = _Cutter(syntax, file)
    try:
        header = cutter.header()
    except DataError:
        raise
    except ValueError as error:
        raise DataError(f"The first line cannot be read. {error}", file=file.path) from None
    found: dict[str, Any] = dict.fromkeys(header.get("names", ()))
    counts, flawed, shapes, bad = list[int](), [], list[kinds.Shapes](), None
    # Nothing is wider than text, so later pieces need not look at such columns.
    survey = partial(_survey, syntax, header | {"texts": (texts := set[str]())})
    for piece, results in _shared_out(survey, cutter.pieces(header)):
        row = 0
        for result in results:
            if isinstance(result, Survey):
                found = kinds.merged([found, result.kinds])
                shapes = [kinds.shared_shapes([*shapes, result.shapes])]
            elif bad is None:
                line = piece.first_line + lines_in(piece.data, piece.rows[row, 0])
                bad = [sum(counts) + row, line, result]
            row += result.num_rows if isinstance(result, Survey) else 1
        texts.update(name for name, kind in found.items() if kind == "text")
        if len(found) > MOST_COLUMNS:
            raise DataError(f"It has over {MOST_COLUMNS:,} columns, the limit.", file=file.path)
        counts.append(row)
        flawed.append(piece.rows[:, 2].any())
    return {
        "count": sum(counts),
        "offsets": np.array(cutter.offsets, np.int64),
        "rows": starts_of(counts),
        "lines": np.array(cutter.lines, np.int64),
        "flawed": np.array(flawed, bool),
        "size": cutter.stream.offset + len(cutter.stream.data),
        "compression": cutter.stream.compression,
        "header": header,
        "kinds": found,
        "shapes": shapes[0] if shapes else None,
        "bad": bad,
        "problem": cutter.problem,
    }


def _shared_out(
    survey: Callable[[_Piece], _Surveyed], pieces: Iterator[_Piece]
) -> Iterator[_Surveyed]:
    """Threads help only once the scans of other files leave cores idle, as a handover is dear."""
    threads = min(usable_cores(), _MOST_THREADS)
    _scans.add(pieces)
    try:
        for number, piece in enumerate(pieces):
            yield survey(piece)
            if number > _PIECES_ALONE and len(_scans) < threads:
                yield from ordered_map(survey, pieces, threads)
    finally:
        _scans.discard(pieces)


def _survey(syntax: Syntax, header: Header, piece: _Piece) -> _Surveyed:
    work, step = partial(syntax.survey, header=header), syntax.rows_at_once
    parts = (piece.rows[first : first + step] for first in range(0, len(piece.rows), step))
    return piece, [
        result
        for rows in parts
        for result in syntax.around_bad_rows(work, piece.data, rows, header)
    ]


def _is_sound(file: File, index: Index) -> bool:
    try:
        offsets, rows, lines = tables = index["offsets"], index["rows"], index["lines"]
        sizes, counts = np.diff(offsets), np.diff(rows)
        most = max(FREE_INFLATED_BYTES, MOST_RATIO * file.size) + 2 * MOST_ROW_BYTES
        for kind in index["kinds"].values():
            kinds.arrow_type(kind)
        return bool(
            all(each.dtype == np.int64 and each.shape == (len(lines),) for each in tables)
            and index["flawed"].shape == sizes.shape
            and (rows[0], rows[-1]) == (0, index["count"])
            and np.all((counts > 0) & (counts <= sizes) & (sizes <= 2 * MOST_ROW_BYTES))
            and 0 <= offsets[0] <= offsets[-1] <= index["size"]
            and index["size"] <= (most if index["compression"] else file.size)
            and index["compression"] in (None, "gzip", "zstd")
            and isinstance(index["header"], dict)
            and isinstance(index["shapes"], dict | None)
            and isinstance(index["problem"], str | None)
            and (index["bad"] is None or len(index["bad"]) == 3)
        )
    except (AttributeError, LookupError, TypeError, ValueError, RecursionError):
        return False
