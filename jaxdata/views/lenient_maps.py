"""`on_error` for `map` and `random_map`.

Stand-ins go in before the examples are collated. So the function runs once for each good row, and
the next map gets examples as they were made.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxdata.core.batches import objects
from jaxdata.core.examples import Loose
from jaxdata.core.request import Request
from jaxdata.core.source import Source
from jaxdata.errors import DataError, one_of
from jaxdata.indices import Indices
from jaxdata.runtime.lazy import cached_property
from jaxdata.views.failures import is_trouble
from jaxdata.views.maps import Map
from jaxdata.views.substitute import OnError, Substituting


def with_map_policy(mapped: Map, on_error: OnError) -> Source:
    one_of("on_error", on_error, "raise", "substitute")
    return mapped if on_error == "raise" else _Collated(_StandIns(mapped.catching(_failure)))


class _Failure:
    """What takes the place of an example that could not be made."""

    def __init__(self, error: Exception) -> None:
        self.error = error

    def __deepcopy__(self, _: Any) -> "_Failure":
        return self


def _failure(error: Exception) -> _Failure:
    if is_trouble(error):
        raise error
    return _Failure(error)


def _failed(batch: Loose) -> Indices:
    return np.flatnonzero([type(example) is _Failure for example in batch.examples.tolist()])


class _StandIns(Substituting):
    """Its stand-in is the good row of seed 0 and epoch 0, since other draws could make it fail."""

    def key(self) -> tuple[Any, ...]:
        return ("substitute-examples-1",)

    def read(self, request: Request) -> Loose:
        batch = self._tried_twice(request)
        if len(bad := _failed(batch)):
            # Made anew each time, so that an outage of any kind is seen to fail good rows too.
            stand_ins = self._tried_twice(self.fixed_rows(request, len(bad)))
            for row in _failed(stand_ins):
                raise stand_ins.examples[row].error
            self.note(request, self._explained(request, batch))
            batch.examples[bad], batch.origins[bad] = stand_ins
        return batch

    def problems(self, request: Request) -> Iterator[tuple[Indices, DataError]]:
        return self._explained(request, self._tried_twice(request))

    def _tried_twice(self, request: Request) -> Loose:
        """Examples are read again for the second try, as the function may have changed them."""
        batch = self._tried(request)
        if len(failed := _failed(batch)):
            batch.examples[failed], batch.origins[failed] = self._tried(request.take(failed))
        return batch

    def _tried(self, request: Request) -> Loose:
        if (whole := self.if_all_good(request)) is not None:
            return Loose(*whole)
        batch = Loose.of([None] * len(request))
        for rows, error in super().problems(request):  # bad records, beneath the function
            batch.examples[rows] = objects([_Failure(error)])
        if len(rest := np.setdiff1d(np.arange(len(request)), _failed(batch))):
            batch.examples[rest], batch.origins[rest] = self.child.get(request.take(rest))
        return batch

    def _explained(self, request: Request, batch: Loose) -> Iterator[tuple[Indices, DataError]]:
        for row in _failed(batch).tolist():
            error = cause = batch.examples[row].error
            if not (isinstance(error, DataError) and error.record is not None):
                error = self.error_at(request, row, f"{type(cause).__name__}: {cause}")
                error.__cause__ = cause
            yield np.array([row]), error


def _unchanged(example: Any) -> Any:
    return example


class _Collated(Map):
    def __init__(self, child: _StandIns) -> None:
        super().__init__(child, _unchanged)

    def key(self) -> tuple[Any, ...]:
        return ("collated-1",)

    @cached_property
    def uncollated(self) -> Source:
        return self.child

    def describe(self) -> str:
        return self.child.describe()
