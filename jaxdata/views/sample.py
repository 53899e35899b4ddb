"""`sample`."""

from typing import Any


def sample(*arguments: Any) -> Any:
    raise NotImplementedError
