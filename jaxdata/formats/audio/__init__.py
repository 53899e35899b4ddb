"""`decode_audio`."""

from typing import Any


def decode_audio(*arguments: Any) -> Any:
    raise NotImplementedError
