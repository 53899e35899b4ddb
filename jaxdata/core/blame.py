"""Pins an error to the row and the record that caused it."""

from collections.abc import Callable
from typing import Any, NamedTuple, SupportsIndex

import numpy as np

from jaxdata.core.request import Request
from jaxdata.runtime.report import Report

_CULPRIT = "_jaxdata_culprit"
_NOTE = "jaxdata was reading "


class Location(NamedTuple):
    """Where a row comes from.

    Attributes:
        file: The file's path, or `None` for data in memory.
        record: The record's number there, from 0.
    """

    file: str | None
    record: int


class BadRow(Exception):
    """Raised while rows are made, it becomes a `DataError` with that row's file and record.

    Args:
        row: The row's place in the request.
        problem: What is wrong with it.
        column: The column in which it is wrong.
    """

    def __init__(self, row: SupportsIndex, problem: str, column: str | None = None) -> None:
        super().__init__(row, problem, column)
        self.row, self.problem, self.column = int(row), problem, column


def blame(error: BaseException, request: Request, row: int, locations: list[Location]) -> None:
    """Has `error` remember the example of the outermost request that `row` serves."""
    vars(error)[_CULPRIT] = index_of(request, row), locations


def index_of(request: Request, row: int) -> int | None:
    """The index that the outermost request has for a row. A position in a mix is no index."""
    outermost, [served, *_] = request.outermost(np.array([row]))
    return None if outermost.ordering else int(outermost.indices[served])


def named(index: int | None, locations: list[Location]) -> tuple[str, str]:
    """An example in words, and its records in brackets if they add anything."""
    records = [f"{file or 'in memory'}, record {record}" for file, record in locations[:4]]
    place = "" if locations == [(None, index)] else f" ({'; '.join(records)})"
    return "an example" if index is None else f"example {index}", place


def is_examined(error: BaseException) -> bool:
    """Whether a source has looked for the row behind `error`. From now on, one has."""
    seen = _CULPRIT in vars(error)
    vars(error).setdefault(_CULPRIT, None)
    return seen


def forget(error: BaseException) -> None:
    vars(error).pop(_CULPRIT, None)


def add_note(error: BaseException, step: int | None = None) -> None:
    """Says what was being read, as far as that is known, in place of an earlier such note."""
    words, place = [] if step is None else [f"step {step}"], ""
    if culprit := vars(error).get(_CULPRIT):
        example, place = named(*culprit)
        words.insert(0, example)
    if words:
        notes = [note for note in getattr(error, "__notes__", ()) if not note.startswith(_NOTE)]
        vars(error)["__notes__"] = [*notes, f"{_NOTE}{' for '.join(words)}{place}."]


def first_failure(
    read: Callable[[Request], Any], request: Request
) -> tuple[Request, Exception] | None:
    """The first row that fails when read alone, given that several together do."""
    for rows in np.array_split(np.arange(len(request)), 2):
        part = request.take(rows, Report())
        try:
            read(part)
        except Exception as error:
            failure = error
        else:
            continue
        return (part, failure) if len(rows) == 1 else first_failure(read, part)
    return None
