"""What a command gives back."""

from typing import Any, NamedTuple

from jaxdata.errors import DataError


class Report(NamedTuple):
    """The same findings for a program and for a person, and whether the data is at fault."""

    facts: dict[str, Any]
    lines: list[str]
    bad_data: bool = False


def attributes_of(error: DataError) -> dict[str, Any]:
    """An error's attributes, for JSON."""
    return {
        name: getattr(error, name) for name in ("file", "record", "offset", "column", "problem")
    }


def in_bytes(size: float) -> str:
    from tqdm import tqdm

    return str(tqdm.format_sizeof(size, "B")) if size >= 1000 else f"{size:.0f}B"
