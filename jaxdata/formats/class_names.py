"""Files that name a dataset's classes, one a line."""

import io
from collections.abc import Iterable

from jaxdata.errors import DataError


def lines_of(content: bytes, file: str) -> list[str]:
    try:
        return io.TextIOWrapper(io.BytesIO(content), "utf-8-sig").readlines()
    except UnicodeDecodeError as error:
        raise DataError(f"Save the names as UTF-8: {error}.", file=file) from error


def checked_names(lines: Iterable[str], count: int | None, file: str) -> tuple[str, ...]:
    """The names on the lines that are not blank. There must be `count`, if that is known."""
    names = tuple(filter(None, map(str.strip, lines)))
    if count and len(names) != count:
        raise DataError(
            f"It must name {count:,} classes, one a line, but it names {len(names):,}. "
            "Restore the file, or delete it to go without names.",
            file=file,
        )
    return names
