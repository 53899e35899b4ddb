"""What a command gives back."""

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
_WITHOUT_FLAG = ("on_error=", "features=", "fields=", "columns=", "shapes=", "fill=")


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
    for setting in _WITHOUT_FLAG:
        if f" {setting}" in message:
            return f"{message} ({setting} is an argument of the reader in Python, and has no flag.)"
    return message


def in_bytes(size: float) -> str:
    from tqdm import tqdm

    return str(tqdm.format_sizeof(size, "B")) if size >= 1000 else f"{size:.0f}B"
