"""JSON Lines, CSV and plain text, read through pyarrow."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from numpy.typing import DTypeLike

from jaxdata.errors import import_extra
from jaxdata.storage.archive import expand_or_unpack
from jaxdata.storage.file import StorageOptions
from jaxdata.storage.files import Files
from jaxdata.storage.index import Indexer
from jaxdata.views.dataset import Dataset
from jaxdata.views.substitute import OnError


def jsonl(
    files: Files,
    columns: Sequence[str] | None = None,
    *,
    fill: float | Mapping[str, Any] | None = None,
    shapes: Mapping[str, Sequence[int] | None] | None = None,
    on_error: OnError = "raise",
    storage_options: StorageOptions = None,
) -> Dataset:
    """The objects of JSON Lines files, or of files that hold one array of them, as dicts.

    Each column has the narrowest type that holds its values in all files. Lists of numbers become
    arrays if they all have one length, and are ragged otherwise. A missing key is a null.

    Args:
        files: A path, URL or glob, or a list of these. They may be compressed with gzip or zstd.
        columns: The keys to read.
        fill: What stands in for a null: a number for every numeric column that can hold it, or a
            value for each named column. Without it, a null among integers is a bad record.
        shapes: For a column of lists, the shape of its rows, or `None` to keep it ragged.
        on_error: `"raise"`, or `"substitute"` to put a good row in place of each bad one.
        storage_options: Settings for the fsspec client of a URL, such as credentials.

    Examples:
        >>> from pathlib import Path
        >>> _ = Path("chats.jsonl").write_text('{"ids": [4, 5]}\\n{"ids": [6, 7]}')
        >>> jd.jsonl("chats.jsonl").to_numpy()["ids"].tolist()
        [[4, 5], [6, 7]]
    """
    import_extra("pyarrow", "text")
    from jaxdata.formats.text.json_syntax import Json
    from jaxdata.formats.text.source import open_rows

    found = expand_or_unpack(files, storage_options)
    return open_rows(Json(), found, on_error != "raise", columns, fill, shapes).dataset(on_error)


def csv(
    files: Files,
    columns: Sequence[str] | None = None,
    *,
    fill: float | Mapping[str, Any] | None = None,
    types: Mapping[str, DTypeLike] | None = None,
    gaps: Sequence[str] = (),
    separator: str | None = None,
    quote: str | None = '"',
    names: Sequence[str] | None = None,
    skip_rows: int = 0,
    decimal: Literal[".", ","] | None = None,
    thousands: str | None = None,
    encoding: str = "utf-8",
    on_error: OnError = "raise",
    storage_options: StorageOptions = None,
) -> Dataset:
    """The rows of CSV or TSV files, as dicts.

    Each column has the narrowest of bool, int64, float64 and text that holds all its values. One
    with a leading zero anywhere, as in `007`, is text.

    Args:
        files: A path, URL or glob, or a list of these. They may be compressed with gzip or zstd.
        columns: The columns to read.
        fill: What stands in for a gap: a number for every numeric column that can hold it, or a
            value for each named column. Without it, a gap among integers is a bad record.
        types: The dtype, or `str`, of some columns, as in `{"month": int}` to read `07` as 7.
        gaps: More spellings of a missing value, such as `["?"]`.
        separator: The character between fields. By default, the header's `,`, `;`, tab or `|`.
        quote: The character around fields that hold others, or `None` if there is none.
        names: The names of all columns, for files without a header.
        skip_rows: How many lines come before the header.
        decimal: The decimal mark. Numbers with commas need this or `thousands`.
        thousands: The mark between groups of digits.
        encoding: The files' encoding, such as `"cp1252"`.
        on_error: `"raise"`, or `"substitute"` to put a good row in place of each bad one.
        storage_options: Settings for the fsspec client of a URL, such as credentials.

    Examples:
        >>> from pathlib import Path
        >>> _ = Path("homes.csv").write_text("zip,rooms\\n02134,3\\n94110,\\n")
        >>> homes = jd.csv("homes.csv", fill=0).to_numpy()
        >>> homes["zip"].tolist(), homes["rooms"].tolist()
        (['02134', '94110'], [3, 0])
    """
    import_extra("pyarrow", "text")
    from jaxdata.formats.text.csv_syntax import Csv
    from jaxdata.formats.text.source import open_rows

    syntax = Csv(
        separator, quote, names, skip_rows, encoding, decimal, thousands, types or {}, gaps
    )
    found = expand_or_unpack(files, storage_options)
    return open_rows(syntax, found, on_error != "raise", columns, fill).dataset(on_error)


def text(
    files: Files,
    *,
    separator: str | None = "\n",
    encoding: str = "utf-8",
    on_error: OnError = "raise",
    storage_options: StorageOptions = None,
) -> Dataset:
    """Rows of `{"text": str}` from text files. Empty rows are kept, and CRLF is read as LF.

    Args:
        files: A path, URL or glob, or a list of these. They may be compressed with gzip or zstd.
        separator: What ends a row, and is no part of it. With `None`, each file is a row.
        encoding: The files' encoding, such as `"cp1252"`.
        on_error: `"raise"`, or `"substitute"` to put a good row in place of each bad one.
        storage_options: Settings for the fsspec client of a URL, such as credentials.

    Examples:
        >>> from pathlib import Path
        >>> _ = Path("poem.txt").write_text("one\\ntwo\\n")
        >>> jd.text("poem.txt")[1]
        {'text': 'two'}
    """
    import_extra("pyarrow", "text")
    from jaxdata.formats.text.source import WholeFiles, open_rows
    from jaxdata.formats.text.syntax import Text, checked_encoding

    found = expand_or_unpack(files, storage_options)
    if separator is None:
        return WholeFiles(found, checked_encoding(encoding)).dataset(on_error)
    return open_rows(Text(separator, encoding), found, on_error != "raise").dataset(on_error)


def text_indexer(name: str, **settings: Any) -> Indexer:
    """The indexer that the reader of this name uses with these settings."""
    import_extra("pyarrow", "text")
    from jaxdata.formats.text.csv_syntax import Csv
    from jaxdata.formats.text.json_syntax import Json
    from jaxdata.formats.text.scan import indexer_of
    from jaxdata.formats.text.syntax import Text

    syntax = {"jsonl": Json, "csv": Csv, "text": Text}[name]
    taken = settings.keys() & inspect.signature(syntax).parameters
    return indexer_of(syntax(**{setting: settings[setting] for setting in taken}))
