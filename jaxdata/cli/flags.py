"""The library's advice names Python arguments. A command's names its flags."""

import re

_FLAGS = {
    r"(?<=credentials in )storage_options": "--storage-options",
    r"^batch_size=": "--batch-size ",
    r"(?<=A row of )length=": "--length ",
    r"(?<=raise )threads=": "--threads",
    r"^dtype(?= must| is)|(?<=Pass )dtype|(?<=Leave )dtype": "--dtype",
}
_WITHOUT_FLAG = re.compile(r" (on_error|features|fields|columns|shapes|fill)=")


def in_flags(message: str) -> str:
    """The message, for a reader who has typed a command."""
    for argument, flag in _FLAGS.items():
        message = re.sub(argument, flag, message)
    if setting := _WITHOUT_FLAG.search(message):
        message += f" ({setting[1]}= is an argument of the reader in Python, and has no flag.)"
    return message
