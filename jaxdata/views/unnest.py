"""`unnested`."""

from typing import Any


def unnested(*arguments: Any) -> Any:
    raise NotImplementedError
