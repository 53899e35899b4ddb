"""The inside of a dataset: what formats and views implement, and what loaders call."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextvars import ContextVar
from functools import cached_property
from typing import Any, NamedTuple, Self

from jaxdata.core.batches import Batch, examples, spec_of
from jaxdata.core.blocks import Blocks
from jaxdata.core.request import Request
from jaxdata.errors import DataError
from jaxdata.indices import Array, Indices

# The size of a source that never ends. No run reaches it, so arithmetic needs no special case.
ENDLESS = 1 << 62
_may_read_for_spec = ContextVar("may_read_for_spec", default=True)


class Location(NamedTuple):
    """Where a row comes from: a file, or `None` for data in memory, and the record's number."""

    file: str | None
    record: int


class Source(ABC):
    """Rows that can be read by index. Immutable, picklable and safe to read from many threads."""

    size: int
    classes: tuple[str, ...] | None = None
    # How many random steps the rows have been through.
    random_steps = 0
    # How many rows ahead of `read` a loader should call `prefetch`.
    lookahead = 0
    # True for a mix: the loader asks for rows in order, and lends its shuffle in the request.
    orders_itself = False

    @abstractmethod
    def read(self, request: Request) -> Batch:
        """The rows at `request.indices`, of which there is at least one, and all in range.

        The caller owns the arrays: no other column, batch or dataset shares their memory.
        """

    def example(self, index: int) -> Any:
        """One row of a direct request. A source overrides this only to be quicker."""
        return next(examples(self.read(Request.direct([index]))))

    def prefetch(self, request: Request) -> None:  # noqa: B027
        """Says that these rows will be read soon. Never waits for them, and never fails on them."""

    @cached_property
    def spec(self) -> Any:
        """One row's shapes and dtypes. A source that knows them without reading overrides this."""
        if not self.size:
            raise ValueError("An empty dataset has no example to take shapes and dtypes from.")
        if not _may_read_for_spec.get():
            raise ValueError("The shapes and dtypes are not known before a row is read.")
        return spec_of(self.read(Request.direct([0])))

    def known_spec(self) -> Any:
        """`spec`, or `None` if this source or one beneath it would have to read a row for it."""
        token = _may_read_for_spec.set(False)
        try:
            return self.spec
        except ValueError:
            return None
        finally:
            _may_read_for_spec.reset(token)

    @cached_property
    def blocks(self) -> Blocks:
        return Blocks.even(self.size)

    def locate(self, index: int) -> Location:
        return Location(None, index)

    def error_at(self, index: int, problem: str, column: str | None = None) -> DataError:
        """The error for a bad row. A format that knows byte offsets adds them."""
        file, record = self.locate(int(index))
        return DataError(problem, file=file, record=record, column=column)

    def identity(self, consumed: int) -> Any:
        """What a saved state must match once `consumed` rows have been handed out.

        It goes to `hashing.digest`, and holds sizes, never paths.
        """
        return self.size

    def select_columns(self, columns: Sequence[str]) -> "Source":
        """The same rows, free to leave out every top-level column but these."""
        return self

    def copied(self) -> Self:
        """A copy to change, without what its cached properties have worked out."""
        twin = copy.copy(self)
        for name in list(vars(twin)):
            if isinstance(getattr(type(self), name, None), cached_property):
                del vars(twin)[name]
        return twin

    def joined(self, others: Sequence[Self]) -> "Source | None":
        """A source that reads these rows and then those of `others` in one go, if there is one."""
        return None

    def lengths(self) -> Indices | None:
        """How long each row's sequences are, if that is known without reading them."""
        return None

    def read_flat(self, request: Request, skips: Indices, counts: Indices) -> list[Array] | None:
        """For each column, `row[skip : skip + count]` of all rows as one array, if it is quick.

        Only a source that knows its `lengths` is asked.
        """
        return None

    def describe(self) -> str:
        """A few words for `repr`. They must not change, since grain's checkpoints compare it."""
        return type(self).__name__

    def refuse_random(self, what: str) -> None:
        """Raises if `what`, which reads each row once, would freeze a random step."""
        if self.random_steps:
            raise ValueError(
                f"{what} would freeze the random step before it at its first draw. "
                f"Put the random step after {what}, or use the loader's transform."
            )


class Rowwise(Source):
    """A source whose row i is made from its parent's row i."""

    def __init__(self, parent: Source) -> None:
        self.parent = parent
        self.size = parent.size
        self.classes = parent.classes
        self.random_steps = parent.random_steps
        self.lookahead = parent.lookahead
        self.orders_itself = parent.orders_itself

    def prefetch(self, request: Request) -> None:
        self.parent.prefetch(request)

    @cached_property
    def blocks(self) -> Blocks:
        return self.parent.blocks

    def locate(self, index: int) -> Location:
        return self.parent.locate(index)

    def identity(self, consumed: int) -> Any:
        return self.parent.identity(consumed)
