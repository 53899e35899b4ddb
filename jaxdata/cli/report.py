"""What a command gives back."""

import re
from typing import Any, NamedTuple

from jaxdata.errors import DataError

# The library's advice names Python arguments, and a command's names its flags.
_WITH_FLAG = {
    "credentials in storage_options": "credentials in --storage-options",
    "batch_size=": "--batch-size ",
    "A row of length=": "A row of --length ",
    "raise threads=": "raise --threads",
    **{words: words.replace("dtype", "--dtype") for words in ("Pass dtype", "Leave dtype")},
    **{words: f"--{words}" for words in ("dtype must", "dtype is ")},
}
_IN_OPTIONS = re.compile(
    r" (on_error|fields|columns|shapes|fill|types|names|skip_rows|quote|decimal|thousands"
    r"|encoding)="
)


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


def in_flags(message: str) -> str:
    """The message, for a reader who has typed a command."""
    for words, with_flag in _WITH_FLAG.items():
        message = message.replace(words, with_flag)
    if " features=" in message:
        return f"{message} (features= is an argument of the reader in Python, and has no flag.)"
    if setting := _IN_OPTIONS.search(message):
        return f"{message} (Here, {setting[1]}= goes in --options, as JSON.)"
    return message


def in_bytes(size: float) -> str:
    from tqdm import tqdm

    return str(tqdm.format_sizeof(size, "B")) if size >= 1000 else f"{size:.0f}B"
