"""`on_error="substitute"`: a fixed good row stands in for each bad one."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from jaxdata.core.batches import Batch
from jaxdata.core.collate import scatter
from jaxdata.core.request import Request
from jaxdata.core.source import Source, tree_of
from jaxdata.core.stored import Stored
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


def has_stand_ins(source: Source) -> bool:
    """Whether some of its rows may stand in for bad records."""
    return any(
        isinstance(node, Substituting) or (isinstance(node, Stored) and len(node.substituted))
        for node in tree_of(source)
    )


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
        if (batch := self.if_all_good(request)) is not None:
            return batch
        indices = request.indices.copy()
        indices[self.note(request, self.problems(request))] = self.good_index
        mended = request.inner(indices)
        if (batch := self.if_all_good(mended)) is not None:
            return batch
        # This epoch's draws, as those of a sample, have made the good row a bad one.
        bad = self.note(mended, self.problems(mended))
        parts = [(bad, self.fixed_rows(request, len(bad)))]
        rest = np.setdiff1d(np.arange(len(request)), bad)
        parts.append((rest, mended.take(rest)))
        return scatter([(rows, self.child.get(part)) for rows, part in parts if len(rows)], request)

    def if_all_good(self, request: Request) -> Batch | None:
        try:
            return self.child.get(request)
        except DataError as error:
            if error.record is None:
                raise
        return None

    def fixed_rows(self, request: Request, count: int) -> Request:
        """The request for some copies of the good row, with the draws under which it was found."""
        return Request.direct(np.full(count, self.good_index), request.kept_by)

    def note(self, request: Request, problems: Iterable[tuple[Indices, DataError]]) -> Indices:
        """Logs and marks bad rows, and returns their places."""
        bad = []
        for [row], problem in problems:
            bad.append(row)
            index = int(request.indices[row])
            if index not in self._logged and len(self._logged) < _MOST_LOGGED:
                self._logged.add(index)
                _log.warning("Substituting a good row for a bad one. %s", problem)
        request.mark_substituted(places := np.array(bad, np.int64))
        return places

    def problems(self, request: Request) -> Iterator[tuple[Indices, DataError]]:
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
            if not any(self.problems(Request.direct([index]))):
                return index
            tried += 1
            index += 1 + index // 100
        _, first = next(self.problems(Request.direct([0])))
        raise DataError(
            f"None of {tried} rows tried is good, so none can stand in for the bad ones. "
            f"The first: {first}"
        ) from first.__cause__

    @cached_property
    def spec(self) -> Any:
        try:
            return self.child.spec
        except DataError:
            return super().spec
