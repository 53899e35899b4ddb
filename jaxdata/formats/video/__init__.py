"""`decode_video`."""

from typing import Any


def decode_video(*arguments: Any) -> Any:
    raise NotImplementedError
