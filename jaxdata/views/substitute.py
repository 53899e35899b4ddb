"""`on_error="substitute"`: a fixed good row stands in for each bad one."""

import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from jaxdata.core.batches import Batch
from jaxdata.core.request import Request
from jaxdata.core.source import Source
from jaxdata.core.view import View
from jaxdata.errors import DataError, one_of
from jaxdata.indices import Indices
from jaxdata.runtime.lazy import cached_property
from jaxdata.runtime.report import Report

OnError: TypeAlias = Literal["raise", "substitute"]

_log = logging.getLogger("jaxdata")
_MOST_LOGGED = 100
_MOST_TRIED = 10_000


def with_error_policy(source: Source, on_error: OnError) -> Source:
    """Applies a reader's `on_error` setting to a source that raises `DataError` on bad rows."""
    one_of("on_error", on_error, "raise", "substitute")
    return Substituting(source) if on_error == "substitute" else source


def failing_rows(
    read: Callable[[Indices], None],
    rows: Indices,
    is_explained: Callable[[Indices, DataError], bool],
) -> Iterator[tuple[Indices, DataError]]:
    """Reads rows, and halves those that fail, until one is left or the error `is_explained`."""
    try:
        return read(rows)
    except DataError as error:
        failure = error
    if len(rows) == 1 or is_explained(rows, failure):
        yield rows, failure
    else:
        for half in np.array_split(rows, 2):
            yield from failing_rows(read, half, is_explained)


class Substituting(View):
    """Puts the first good row in place of each bad record.

    Only a `DataError` that names a record counts. Trouble with a whole file or with the network
    is no property of the data, and hiding it would make batches depend on luck.
    """

    def __init__(self, child: Source) -> None:
        super().__init__([child])
        self._logged: set[int] = set()

    def key(self) -> tuple[Any, ...]:
        return ("substitute-1",)

    def needed_columns(self, columns: Sequence[str]) -> Sequence[str]:
        return columns

    def read(self, request: Request) -> Batch:
        try:
            return self.child.get(request)
        except DataError as error:
            if error.record is None:
                raise
        bad = []
        for [row], problem in self._problems(request):
            bad.append(row)
            index = int(request.indices[row])
            if index not in self._logged and len(self._logged) < _MOST_LOGGED:
                self._logged.add(index)
                _log.warning("Substituting a good row for a bad one. %s", problem)
        indices = request.indices.copy()
        indices[bad] = self.good_index
        request.mark_substituted(np.array(bad, np.int64))
        return self.child.get(request.inner(indices))

    def _problems(self, request: Request) -> Iterator[tuple[Indices, DataError]]:
        def read(rows: Indices) -> None:
            self.child.get(request.take(rows, Report()))

        every = np.arange(len(request))
        for rows, error in failing_rows(read, every, lambda _, error: error.record is None):
            if error.record is None:
                raise error
            yield rows, error

    @cached_property
    def good_index(self) -> int:
        # Strides that grow get past a whole bad file quickly.
        index = tried = 0
        while index < self.size and tried < _MOST_TRIED:
            if not any(self._problems(Request.direct([index]))):
                return index
            tried += 1
            index += 1 + index // 100
        raise DataError(
            f"None of {tried} rows tried is good, so none can stand in for the bad ones. "
            f"The first: {next(self._problems(Request.direct([0])))[1]}"
        )

    @cached_property
    def spec(self) -> Any:
        try:
            return self.child.spec
        except DataError:
            return super().spec
