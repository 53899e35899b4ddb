"""`windows`."""

from typing import Any


def windows(*arguments: Any) -> Any:
    raise NotImplementedError
