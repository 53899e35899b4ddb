"""The error for bad data, and checks of the settings that users pass."""

import importlib
import operator
from types import ModuleType
from typing import Any


class DataError(ValueError):
    """Data that cannot be read. The attributes say where, as far as that is known."""

    def __init__(
        self,
        problem: str,
        *,
        file: str | None = None,
        record: int | None = None,
        offset: int | None = None,
        column: str | None = None,
    ) -> None:
        super().__init__(problem)
        self.problem = problem
        self.file = file
        self.record = record
        self.offset = offset
        self.column = column

    def __str__(self) -> str:
        parts = [
            ("{}", self.file),
            ("record {}", self.record),
            ("byte offset {}", self.offset),
            ("column {!r}", self.column),
        ]
        place = ", ".join(form.format(value) for form, value in parts if value is not None)
        return f"{place}: {self.problem}" if place else self.problem


def whole_number(name: str, value: Any, minimum: int = 0) -> int:
    """Returns the setting `name` as an int, or raises an error that shows its value."""
    try:
        number = operator.index(value)
    except TypeError:
        number = None
    if number is None or isinstance(value, bool):
        raise TypeError(f"{name} must be an integer, not {value!r}.")
    if number < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {number}.")
    return number


def sides_of(size: Any) -> tuple[int, int]:
    """A `size` setting, which is one side or (height, width), as a pair."""
    sides = size if isinstance(size, tuple | list) else (size, size)
    if len(sides) != 2:
        raise ValueError(f"size must be one number or (height, width), not {size!r}.")
    return whole_number("size", sides[0], 1), whole_number("size", sides[1], 1)


def one_of(name: str, value: Any, *choices: Any) -> None:
    """Raises an error that lists the choices unless the setting `name` is among them."""
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def import_extra(module: str, extra: str) -> ModuleType:
    """Imports an optional dependency, or says how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ImportError(
            f"This needs {error.name}, which is in jaxdata's {extra!r} extra. "
            f'In a clone of jaxdata, run: pip install ".[{extra}]"'
        ) from error
