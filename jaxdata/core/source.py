"""The protocol of all datasets: what a format or a view implements, and what a loader calls."""

import copy
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any, Self, TypeAlias

import numpy as np

from jaxdata.core import blame
from jaxdata.core.batches import Batch, adopt, plain, spec_of, spread_rows
from jaxdata.core.blame import BadRow, Location
from jaxdata.core.blocks import Blocks
from jaxdata.core.examples import examples_in
from jaxdata.core.nested_reads import joined, serve, serving, strays
from jaxdata.core.pieces import Pieces
from jaxdata.core.request import Request
from jaxdata.errors import DataError
from jaxdata.indices import Indices
from jaxdata.runtime.lazy import cached_property
from jaxdata.storage.file import File

# The size of a source that never ends. No job reaches it, so arithmetic needs no special case.
ENDLESS = 1 << 62
# A failing network is slow to fail, and is not worth asking again row by row.
_SECONDS_TO_RETRY_IO = 2.0

_may_read_for_spec = ContextVar("may_read_for_spec", default=True)
Origin: TypeAlias = tuple["Source", int]


class Source(ABC):
    """Rows that can be read by index. Immutable, picklable and safe to read from many threads.

    A subclass sets `size`, and writes `read` and `key`. All else is optional. `jd.from_source`
    makes a `Dataset` of it.

    Examples:
        >>> class Epochs(jd.Source):
        ...     size = 4
        ...
        ...     def key(self):
        ...         return ("epochs-1",)
        ...
        ...     def read(self, request):
        ...         return {"index": request.indices, "epoch": request.epochs}
        >>> jd.from_source(Epochs()).get_batch([3, 1])["index"].tolist()
        [3, 1]
    """

    #: The number of rows.
    size: int

    @abstractmethod
    def read(self, request: Request) -> Batch:
        """A pytree of numpy arrays, with a row for each of `request.indices`.

        It raises `BadRow` for a bad record. A built-in source hands its arrays over, so no column,
        batch or dataset may share their memory. Those of a user's source are copied.

        Args:
            request: The rows, with their epochs and the seed.
        """

    @abstractmethod
    def key(self) -> tuple[Any, ...]:
        """A name with a version, as "tfrecord-1", and then every setting that shapes the rows.

        Caches are named by it, beside `files` and `children`, so it outlives the class's name.
        """

    # Optional.

    #: The names of the labels, if they have any.
    classes: tuple[str, ...] | None = None
    #: The files that it reads, by which caches and saved states know its data.
    files: Sequence[File] = ()
    #: How many rows ahead of `read` a loader should call `prefetch`.
    lookahead = 0
    #: Whether `read` draws from `generators`.
    random = False

    def prefetch(self, request: Request) -> None:  # noqa: B027
        """Says that some rows will be read soon. Never waits for them, and never fails on them.

        Args:
            request: Those rows.
        """

    @cached_property
    def blocks(self) -> Blocks:
        """The rows that are cheap to read together."""
        return Blocks.even(self.size)

    def locate(self, index: int) -> Location:
        """The file and the record behind a row.

        Args:
            index: The row.
        """
        return Location(None, index)

    def select_columns(self, columns: Sequence[str]) -> "Source":
        """The same rows, free to leave out columns that nobody needs.

        Args:
            columns: The top-level columns that must stay.
        """
        return self

    @cached_property
    def spec(self) -> Any:
        """One row's shapes and dtypes. A source that knows them without reading overrides this."""
        if not self.size:
            raise ValueError("An empty dataset has no example to take shapes and dtypes from.")
        if not _may_read_for_spec.get():
            raise ValueError("The shapes and dtypes are not known before a row is read.")
        return spec_of(self.get(Request.direct([0])))

    def describe(self) -> str:
        """A few words for `repr`. They must not change, since grain's checkpoints compare it."""
        return type(self).__name__

    # What built-in formats add: shortcuts that give what `read` would, and finer descriptions.

    # Whether it is a `ShardedFiles` in which a row depends on no file but its own.
    files_stand_alone = False
    # A file beside which plans for these rows may be kept.
    anchor: File | None = None

    @property
    def stored_dtypes(self) -> dict[str, str]:
        """For some columns, a smaller dtype that holds all their values."""
        return {}

    def example(self, index: int) -> Any:
        """One row of a direct request."""
        return next(examples_in(plain(self.get_directly(np.array([index])))))

    @property
    def uncollated(self) -> "Source | None":
        """For a source that makes examples one by one, a twin that gives them as a `Loose`."""
        return None

    def merged(self, others: Sequence[Self]) -> "Source | None":
        """A source that reads these rows and then those of `others` in one go, if there is one."""
        return None

    def lengths(self, indices: Indices) -> Indices | None:
        """How long these rows' sequences are, if that is known without reading them."""
        return None

    def read_flat(self, request: Request, skips: Indices, counts: Indices) -> Batch | None:
        """For each column, `row[skip : skip + count]` of all rows as one array, if it is quick."""
        return None

    def byte_offset(self, index: int) -> int | None:
        """Where in its file a row starts."""
        return None

    @cached_property
    def pieces(self) -> Pieces:
        """`blocks` for large data, which must not wait for a read of each file."""
        return Pieces.of(self.blocks)

    def row_key(self) -> Any:
        """The numbers that decide which record each index names. Saved states hold their digest."""
        return self.size

    def content_sample(self) -> str | None:
        """A digest of a few stored values, where the ends of `files` would not do for a state."""
        return None

    # Not for subclasses to write.

    children: tuple["Source", ...] = ()
    # How many random steps come before this one.
    ordinal = 0
    # Such code may read other datasets, and may fail on a row without saying which.
    runs_user_code = False
    is_built_in = True
    # What `serve` has found out about that code.
    _draws_blindly = _makes_no_strays = False

    def __init_subclass__(cls) -> None:
        if not cls.__module__.startswith("jaxdata."):
            cls.runs_user_code, cls.is_built_in = True, False

    @property
    def mixture(self) -> Any:
        """The mix whose rows these are, one for one. A loader has a mix shuffle its own parts."""
        return None

    @property
    def random_steps(self) -> int:
        """How many random steps the rows are known to have been through."""
        return int(self.random)

    @property
    def may_draw(self) -> bool:
        """Whether a random step may lie in it or beneath it, be it one hidden in users' code."""
        return self.random or self.runs_user_code

    def generators(self, request: Request) -> Iterator[np.random.Generator]:
        """A numpy generator for each row, which follows the seed, the epoch and the row.

        Args:
            request: The request that `read` was given.
        """
        if not self.random:
            raise TypeError(f"{self.describe()} draws random numbers, so set random = True on it.")
        return request.generators(self.ordinal)

    def get(self, request: Request) -> Batch:
        """`read`, as everyone calls it. An error comes with the record that caused it."""
        started = time.perf_counter()
        try:
            if request.has_copies and not self.may_draw:
                return self._get_distinct(request)
            return self._get(request) if self.runs_user_code else self._read(request)
        except Exception as error:
            failure = error
        if not blame.is_examined(failure) and self.runs_user_code:
            failure = self._pinned(failure, request, started)
        if request.outer is None:
            blame.add_note(failure)
        raise failure

    def get_directly(self, indices: Indices) -> Batch:
        """`get` for a user, whose code may itself be making rows for a loader."""
        if outer := serving.get():
            return self.get(outer.request_for(self, indices))
        if self.may_draw:
            strays.note(self, indices)
        return self.get(Request.direct(indices))

    def _get_distinct(self, request: Request) -> Batch:
        """Reads each example once, however often a loader repeats it."""
        distinct = request.without_copies()
        return spread_rows(self.get(distinct), distinct.spread)

    def _get(self, request: Request) -> Batch:
        return joined(serve(self, self._read, request), request)

    def _read(self, request: Request) -> Batch:
        try:
            batch = self.read(request)
        except BadRow as bad:
            raise self.error_at(request, bad.row, bad.problem, bad.column) from bad.__cause__
        return batch if self.is_built_in else adopt(batch, len(request), self.describe())

    def _pinned(self, error: Exception, request: Request, started: float) -> Exception:
        if is_slow_io(error, started):
            return error
        found = (request, error) if len(request) == 1 else blame.first_failure(self._get, request)
        # A function that needs a whole batch fails on one row for a reason of its own.
        if found is None or type(found[1]) is not type(error):
            return error
        row, failure = found
        if failure is error or not blame.is_examined(failure):
            blame.blame(failure, row, 0, self.locations(row)[0])
        return failure

    def origins(self, request: Request) -> list[list[Origin]]:
        """For each row, the formats' rows behind it, in order."""
        return [[(self, index)] for index in request.indices.tolist()]

    def locations(self, request: Request) -> list[list[Location]]:
        return [[source.locate(index) for source, index in row] for row in self.origins(request)]

    def error_at(
        self, request: Request, row: int, problem: str, column: str | None = None
    ) -> DataError:
        """The error for a bad row of a request."""
        [[(source, index), *_]] = self.origins(request.take(slice(row, row + 1)))
        file, record = location = source.locate(index)
        offset = source.byte_offset(index)
        error = DataError(problem, file=file, record=record, offset=offset, column=column)
        blame.blame(error, request, row, [location])
        return error

    def copied(self) -> Self:
        """A copy to change, without what its cached properties have worked out."""
        twin = copy.copy(self)
        for name in list(vars(twin)):
            if isinstance(getattr(type(self), name, None), cached_property):
                del vars(twin)[name]
        return twin


def tree_of(source: Source) -> Iterator[Source]:
    """A source and all that lie beneath it, parents first."""
    yield source
    for child in source.children:
        yield from tree_of(child)


def first_location(source: Source, index: int) -> Location:
    """The first of the records that a row is made from."""
    return source.locations(Request.direct([index]))[0][0]


def overrides(source: Source, base: type, *methods: str) -> bool:
    """Whether the source's class writes any of these methods of `base` anew."""
    return any(getattr(type(source), name) is not getattr(base, name) for name in methods)


def known_spec(source: Source) -> Any:
    """`source.spec`, or `None` if it or a source beneath it would have to read a row for it."""
    token = _may_read_for_spec.set(False)
    try:
        return source.spec
    except ValueError:
        return None
    finally:
        _may_read_for_spec.reset(token)


def is_slow_io(error: Exception, started: float) -> bool:
    return isinstance(error, OSError) and time.perf_counter() - started > _SECONDS_TO_RETRY_IO


def source_of(dataset: Any) -> Source:
    """The source that a dataset reads from."""
    if hasattr(dataset, "_as_source"):
        return dataset._as_source()  # type: ignore[no-any-return]
    if not isinstance(dataset, Source):
        raise TypeError(
            f"Expected a jaxdata Dataset, not {type(dataset).__name__}. "
            "Make one with jd.from_arrays or jd.from_source."
        )
    return dataset
