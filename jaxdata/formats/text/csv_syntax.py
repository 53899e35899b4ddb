"""Tables with a separator. Importing this loads pyarrow."""

import codecs
import csv
import re
from collections import Counter
from collections.abc import Container, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv

from jaxdata.errors import DataError, one_of, whole_number
from jaxdata.formats.text.kinds import WRITTEN, Kind, arrow_type, kind_of
from jaxdata.formats.text.syntax import (
    Header,
    Survey,
    Syntax,
    as_utf8,
    checked_encoding,
    lines_in,
    one_batch,
    rows_found,
)
from jaxdata.indices import Indices
from jaxdata.storage.file import File

_SEPARATORS = ",;\t|"
_GAPS = [*arrow_csv.ConvertOptions().null_values, "None", "<NA>"]
_BOOLS = {
    f"{word}_values": [s + each for each in (word, word.title(), word.upper()) for s in ("", " ")]
    for word in ("true", "false")
}
_INTEGER = r"^\s*[-+]?\d+\s*$"
_PADDED = r"^\s*[-+]?0\d"
_NUMBER = r"^ *[-+]?(\d+|\d{1,3}([., '’\xa0 ]\d{3})+)([.,]\d+)?([eE][-+]?\d+)? *$"  # noqa: RUF001
_is_number = re.compile(_NUMBER).match
_starts_as_number = re.compile(r"-?\d").match
_PLAIN = [None, "int64", "float64"]
_COMPARED_ROWS = 256
_UNNAMED = "Unnamed: "
_SKIP_ADVICE = "If lines come before the header, count them in skip_rows=."


@dataclass
class Csv(Syntax):
    """The settings are those of `jd.csv`."""

    separator: str | None = None
    quote: str | None = '"'
    names: Sequence[str] | None = None
    skip_rows: int = 0
    encoding: str = "utf-8"
    decimal: str | None = None
    thousands: str | None = None
    types: Mapping[str, Any] = field(default_factory=dict)
    gaps: Sequence[str] = ()
    name = "csv"
    index_version = 2  # The first took 007 for a number.

    def __post_init__(self) -> None:
        self.encoding = checked_encoding(self.encoding)
        whole_number("skip_rows", self.skip_rows)
        one_of("decimal", self.decimal, None, ".", ",")
        for setting, mark in {"separator": self.separator, "quote": self.quote}.items():
            if mark is not None and not (len(mark) == 1 and "\0" < mark < "\x80"):
                raise ValueError(f"{setting} must be None or one ASCII character, not {mark!r}.")
        if self.thousands == (self.decimal or "."):
            raise ValueError(f"thousands={self.thousands!r} needs another mark as decimal=.")
        if isinstance(self.gaps, str):
            raise TypeError(f"gaps must be a list, as in [{self.gaps!r}].")
        self._nulls = [space + gap for gap in (*_GAPS, *self.gaps) for space in ("", " ")]
        names = self.names
        if isinstance(names, str) or (names is not None and not 0 < len({*names}) == len(names)):
            raise ValueError(f"names must be a list of different names, not {names!r}.")

    def settings(self) -> tuple[Any, ...]:
        names = self.names and tuple(self.names)
        return self.separator, self.quote, names, self.skip_rows, self.encoding, tuple(self.gaps)

    def key(self) -> tuple[Any, ...]:
        return *self.settings(), self.decimal, self.thousands

    def header(self, head: bytes, final: bool) -> tuple[Header, int] | None:
        start = sum(map(len, head.splitlines(keepends=True)[: self.skip_rows]))
        first_line = re.match(rb"[\s,;]*[^\r\n]*", head[start:])
        header: Header = {"separator": self.separator or ",", "names": []}
        if first_line and not self.separator:
            with suppress(csv.Error):  # There is one column.
                sample = first_line[0].strip(b"\r\n")[:4096].decode("latin-1")
                sniffer = csv.Sniffer()
                # Text has commas far more often than tabs, and so may numbers.
                sniffer.preferred = [*"\t;,"] if self.decimal == "," else [*"\t,;"]
                dialect = sniffer.sniff(sample, _SEPARATORS)
                header |= {"separator": dialect.delimiter, "spaced": dialect.skipinitialspace}
        rows = self.split(head[start:], header, final)
        if not (len(rows) or final):
            return None
        if self.names or not len(rows):
            return header | {"names": list(self.names or [])}, start
        first, end, flaw = rows[0].tolist()
        if flaw:
            raise ValueError(self.problem_of(flaw, header))
        line = as_utf8(head[start:][first:end], self.encoding) + b"\n"
        names = [name.strip() for name in self._read(line, header).schema.names]
        _check_names(names)
        if any(map(_is_number, names)):
            self._check_is_no_row(names, head[start:], rows[1:_COMPARED_ROWS], header)
        names = [name or f"{_UNNAMED}{place}" for place, name in enumerate(names)]
        return header | {"names": names}, start + end

    def _check_is_no_row(
        self, names: list[str], data: bytes, rows: Indices, header: Header
    ) -> None:
        """Years may be names, but not beside a word that is also a value of its own column."""
        lines = [data[start:end] for start, end, flaw in rows.tolist() if not flaw]
        places = [*map(str, range(len(names)))]
        try:
            text, types = as_utf8(self.join(lines), self.encoding), dict.fromkeys(places, "string")
            batch = self._read(text, header | {"names": places}, column_types=types)
        except ValueError:  # The scan says which row is bad.
            return
        for name, array in zip(names, batch.columns, strict=True):
            is_word = name and not _is_number(name)
            if is_word and pc.equal(pc.utf8_trim_whitespace(array), name).true_count:
                raise ValueError(
                    f"It has numbers, and {name!r} comes again below it, so it may be a row. For a "
                    "file without a header, pass names=. If it is a header, add skip_rows=1."
                )

    def check_columns(self, names: Sequence[str], headers: Mapping[File, Header]) -> None:
        for file, header in headers.items():
            if missing := {*names} - {*header["names"]}:
                raise DataError(
                    f"Its columns are {header['names']}, without {min(missing)!r}, which another "
                    "file has. Choose those that all files have with columns=.",
                    file=file.path,
                )
            for name in self.types.keys() - {*header["names"], *names}:
                raise KeyError(f"types names {name!r}, but the columns are {header['names']}.")

    def is_filler(self, name: str, kind: Kind) -> bool:
        return kind is None and name.startswith(_UNNAMED)  # Spreadsheets leave these.

    def type_of(self, name: str, kind: Kind) -> pa.DataType:
        if name in self.types:
            dtype = np.dtype(self.types[name])
            if dtype == np.float16 or dtype.kind in "cVm":
                raise TypeError(f"types[{name!r}] cannot be {dtype}. Cast the column in a map.")
            return pa.string() if dtype.hasobject else pa.from_numpy_dtype(dtype)
        if kind == WRITTEN and not (self.decimal or self.thousands):
            raise ValueError(
                f"Column {name!r} has numbers with commas or groups of digits, as in 1,234. Pass "
                f'decimal="," or thousands="," to say what they mean, or types={{{name!r}: str}}.'
            )
        if kind and name[len(_UNNAMED) :] not in ("", "0") and name.startswith(_UNNAMED):
            raise ValueError(
                f"The header has no name for column {name[len(_UNNAMED) :]}, so it may be a title. "
                f"{_SKIP_ADVICE} Otherwise pass names= and skip_rows=1."
            )
        return arrow_type(kind or "float64")

    def split(self, data: bytes, header: Header, final: bool) -> Indices:
        from jaxdata.formats.text.kernels import csv_rows

        return rows_found(csv_rows, data, final, *self._marks(header), len(header["names"]))

    def _marks(self, header: Header) -> tuple[int, int]:
        return ord(header["separator"]), ord(self.quote) if self.quote else -1

    def join(self, rows: list[bytes]) -> bytes:
        return b"\n".join(rows)

    def problem_of(self, flaw: int, header: Header) -> str:
        from jaxdata.formats.text.kernels import OPEN_QUOTE

        if flaw < 0:
            fault = "is never closed" if flaw == OPEN_QUOTE else "closes before its field ends"
            return f"A quote {fault}. If quotes mean nothing in this file, pass quote=None."
        names = header["names"]
        return (
            f"With separator={header['separator']!r} it has {flaw} fields, but the header has "
            f"{len(names)}: {str(names)[:200]}. {_SKIP_ADVICE}"
        )

    def survey(self, data: bytes, header: Header) -> Survey:
        from jaxdata.formats.text.kernels import EMPTY, OTHER, PADDED, csv_numbers

        data, names = as_utf8(data, self.encoding), header["names"]
        hides_fields = header["separator"] in "-.e0123456789"  # The kernel takes it into numbers.
        least = EMPTY if self._is_usual(header) else PADDED if hides_fields else OTHER
        holds = np.full(len(names), least, np.int64)
        count = csv_numbers(np.frombuffer(data, np.uint8), *self._marks(header), holds)
        kinds = {n: _PLAIN[held] for n, held in zip(names, holds, strict=True) if held < OTHER}
        padded = {name for name, held in zip(names, holds, strict=True) if held == PADDED}
        kinds |= dict.fromkeys(header.get("texts", set()).copy(), "text")
        # The first rows settle most other columns.
        if len(kinds) < len(names) and len(head := self.split(data[:4096], header, False)):
            with suppress(ValueError):
                first = self._kinds(data[: head[-1, 1]], header, kinds, padded)[1]
                kinds |= {name: kind for name, kind in first.items() if kind == "text"}
        if len(kinds) < len(names):
            count, others = self._kinds(data, header, kinds, padded)
            kinds |= others
        return Survey(count, kinds, {})

    def _kinds(
        self, data: bytes, header: Header, known: Container[str], padded: Container[str]
    ) -> tuple[int, dict[str, Kind]]:
        """The count of rows, and the kinds of the columns not `known`.

        A column stays text if pyarrow's numbers would lose something of it. Only those in `padded`
        may have leading zeros.
        """
        names = [name for name in header["names"] if name not in known]
        batch = self._read(data, header, strings_can_be_null=True, include_columns=names)
        kinds, huge = {}, set()
        # pyarrow takes 0xFFFFFFFFFFFFFFFF for -1, where pandas sees text.
        may_be_hexadecimal = b"0x" in data or b"0X" in data
        for name, array in zip(names, batch.columns, strict=True):
            try:
                kinds[name] = WRITTEN if _all_match(array, _NUMBER) else kind_of(array)
            except OverflowError:
                kinds[name] = "float64"
                huge.add(name)
        doubtful = [
            name
            for name, kind in kinds.items()
            if name in huge
            or (name in padded and kind != "text")
            or (may_be_hexadecimal and kind == "int64")
        ]
        if doubtful:
            types = dict.fromkeys(doubtful, pa.string())
            as_text = {"column_types": types, "include_columns": doubtful}
            texts = self._read(data, header, strings_can_be_null=True, **as_text)
            for name, array in zip(doubtful, texts.columns, strict=True):
                are_integers = _all_match(array, _INTEGER)
                if (
                    (name in huge and are_integers)
                    or (kinds[name] == "int64" and not are_integers)
                    or pc.match_substring_regex(array, _PADDED).true_count
                ):
                    kinds[name] = "text"
        return batch.num_rows, kinds

    def parse(self, data: bytes, header: Header, schema: pa.Schema) -> pa.RecordBatch:
        types = dict(zip(schema.names, schema.types, strict=True))
        is_written = self.decimal == "," or self.thousands
        written = {
            name: pa.string()
            for name, kind in types.items()
            if (is_written and pa.types.is_floating(kind))
            # Only a chosen type can have integers with marks, or 0 and 1 as its bools.
            or (name in self.types and self.thousands and pa.types.is_integer(kind))
            or (name in self.types and kind == pa.bool_())
        }
        data = as_utf8(data, self.encoding)
        arrays = self._plain(data, header, {n: types[n] for n in types if n not in written})
        if others := [name for name in types if name not in arrays]:
            batch = self._read(data, header, column_types=types | written, include_columns=others)
            arrays.update(zip(others, batch.columns, strict=True))
        columns = [
            self._numbers(arrays[name], kind)
            if name in written
            else self._texts(arrays[name], header, name in others)
            for name, kind in types.items()
        ]
        return pa.record_batch(columns, schema=schema)

    def _is_usual(self, header: Header) -> bool:
        """Whether what looks like a number is one, as the kernels take it to be."""
        return header["separator"] in _SEPARATORS and not any(map(_is_number, self.gaps))

    def _plain(
        self, data: bytes, header: Header, types: Mapping[str, pa.DataType]
    ) -> dict[str, pa.Array]:
        """Those of these columns that the kernel can read, several times quicker than pyarrow."""
        from jaxdata.formats.text.cells import SKIPPED, WAYS, Cells
        from jaxdata.formats.text.csv_kernels import MOST_LEFT, fill_cells

        ways = [WAYS.get(types.get(name), SKIPPED) for name in header["names"]]
        left = len(types) - sum(map(bool, ways))
        if not (self._is_usual(header) and any(ways)) or left > MOST_LEFT * len(ways):
            return {}
        # pyarrow knows gaps such as "-9999.", and drops a byte order mark.
        if any(map(_starts_as_number, self.gaps)) or data.startswith(codecs.BOM_UTF8):
            return {}
        most_rows = min(lines_in(data, len(data)), len(data) // len(ways)) + 1
        cells = Cells.blank(ways, most_rows, len(data))
        rows = fill_cells(np.frombuffer(data, np.uint8), *self._marks(header), *cells)
        arrays = {name: cells.array(n, rows) for n, name in enumerate(header["names"]) if rows}
        return {name: array for name, array in arrays.items() if array is not None}

    def _texts(self, array: pa.Array, header: Header, has_empty: bool) -> pa.Array:
        if array.type != pa.string() or not (has_empty or self.gaps or header.get("spaced")):
            return array
        return _null_if(
            pc.ascii_ltrim(array, " ") if header.get("spaced") else array, ["", *self.gaps]
        )

    def _numbers(self, array: pa.Array, kind: pa.DataType) -> pa.Array:
        array = pc.utf8_trim_whitespace(_null_if(array, self._nulls))
        if self.thousands:
            array = pc.replace_substring(array, self.thousands, "")
        if self.decimal == ",":
            if pc.any(pc.match_substring(array, ".")).as_py():
                raise ValueError('A number has a point, though decimal=",". Pass thousands=".".')
            array = pc.replace_substring(array, ",", ".")
        return array.cast(kind)

    def _read(self, data: bytes, header: Header, **conversion: Any) -> pa.RecordBatch:
        """Without names in `header`, the first row has them."""
        table = arrow_csv.read_csv(
            pa.BufferReader(data),
            arrow_csv.ReadOptions(
                use_threads=False, block_size=len(data) + 1, column_names=header["names"]
            ),
            arrow_csv.ParseOptions(
                delimiter=header["separator"],
                quote_char=self.quote or False,
                newlines_in_values=True,
            ),
            arrow_csv.ConvertOptions(
                check_utf8=False, null_values=self._nulls, **_BOOLS, **conversion
            ),
        )
        return one_batch(table)


def _check_names(names: list[str]) -> None:
    # pandas numbers the columns of a table without names, and a first column may hold years.
    is_numbered = [*filter(None, names)] == [*map(str, range(len([*filter(None, names)])))]
    if all(map(_is_number, names)) and not is_numbered:
        raise ValueError("It holds numbers, not names. For a file without a header, pass names=.")
    name, count = (Counter(filter(None, names)).most_common(1) or [("", 0)])[0]
    if count > 1:
        raise ValueError(
            f"The header has {name!r} more than once. Name the columns with names=, and pass "
            "skip_rows=1 if the file has a header."
        )


def _all_match(array: pa.Array, pattern: str) -> bool:
    """Whether these are texts that all match. The first few mostly settle it."""
    return array.type == pa.string() and all(
        pc.all(pc.match_substring_regex(part, pattern), min_count=0).as_py()
        for part in (array[:16], array)
    )


def _null_if(array: pa.Array, texts: list[str]) -> pa.Array:
    is_gap = pc.equal(array, "") if texts == [""] else pc.is_in(array, pa.array(texts))
    return pc.if_else(is_gap, None, array) if is_gap.true_count else array
