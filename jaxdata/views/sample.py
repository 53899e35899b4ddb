"""`jd.sample`: rows in proportion to their weights, drawn afresh each epoch.

The weights lie end to end in the order in which the rows are stored. That line is cut into equal
*strata*, one for each row of the sample, and each epoch picks a random point in every stratum. So
neighbouring strata read neighbouring rows, and a second view puts them in a mixed order.
"""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike

from jaxdata.core.batches import fetched
from jaxdata.core.blocks import Blocks
from jaxdata.core.nested_reads import may_be_nested
from jaxdata.core.pieces import Pieces
from jaxdata.core.request import Request, frozen_draws
from jaxdata.core.source import ENDLESS, Source, source_of
from jaxdata.core.view import View
from jaxdata.errors import whole_number
from jaxdata.hashing import derive, digest, scramble
from jaxdata.indices import Array, Indices
from jaxdata.order.decision import OrderTree, decide
from jaxdata.order.orders import GlobalOrder, Order
from jaxdata.runtime.lazy import LeanPickle, cached_property
from jaxdata.views.dataset import Dataset, SourceDataset
from jaxdata.views.subset import draws_rows

# The line has under 2**50 points, so that float64 scales the weights to it exactly.
_LINE_BITS = 50
_MOST_GUIDE_BITS = 20
_ENDS_IN_A_TAG, _TAG_BITS = 64, 16
_ROWS_AT_ONCE = 1 << 20
_MOST_PLACED_ROWS = 1 << 30
_LANES = 256
_SEEDS_KEPT = 4
_DRAWS_AT_ONCE, _RUNS_KEPT = 256, 4096
# With fewer draws than this for each row, it is cheaper to fetch rows than blocks.
_DENSE = 0.25
_MOST_CLOSE_REPEATS = 16
_LONG_BLOCK_BYTES = 4 << 20

_log = logging.getLogger("jaxdata")


def sample(dataset: Dataset, weights: ArrayLike, *, length: int | None = None) -> Dataset:
    """Rows of `dataset` in proportion to `weights`, drawn afresh each epoch, in a mixed order.

    In every epoch, the number of times that a row comes is less than 2 away from its share.
    The draws follow the loader's seed.

    Args:
        dataset: The rows to draw from.
        weights: A number for each row, of any scale. A row with weight 0 never comes.
        length: The rows in one epoch. By default, as many as the dataset has.

    Examples:
        Two classes of 90 and 10 rows come equally often:

        >>> labels = np.repeat([0, 1], [90, 10])
        >>> balanced = jd.sample(jd.from_arrays(labels), 1 / np.bincount(labels)[labels])
        >>> np.bincount(balanced.to_numpy()).tolist()
        [50, 50]
    """
    source = source_of(dataset)
    if source.size == ENDLESS:
        raise ValueError("sample cannot take an endless dataset. Give mix a length=.")
    if draws_rows(source):
        raise ValueError(
            "The rows of a sample change each epoch, so they cannot be given weights. "
            "Sample once, with the product of both weights."
        )
    checked = _checked(weights, source.size)
    size = source.size if length is None else whole_number("length", length, 1)
    if size >> _LINE_BITS - 1:
        raise ValueError(f"length must be under 2**{_LINE_BITS - 1}, not {size}. Run more epochs.")
    return SourceDataset(_Mixed(_Strata(source, checked, size)))


def _checked(weights: ArrayLike, size: int) -> Array:
    values = np.asarray(fetched(weights))
    if not np.can_cast(values.dtype, np.float64, "same_kind"):
        raise TypeError(f"weights must be real numbers, one for each row, not {values.dtype}.")
    if values.shape != (size,):
        raise ValueError(
            f"weights must have a number for each of the {size:,} rows, not the shape "
            f"{values.shape}. From a weight for each class, take class_weights[labels]."
        )
    for row in np.flatnonzero(~((values >= 0) & np.isfinite(values)))[:1]:
        raise ValueError(
            f"weights must be finite and not negative, but weights[{row}] is {values[row]}. "
            "To leave a row out, give it 0."
        )
    if not values.any():
        raise ValueError(f"None of the {size:,} weights is above 0, so there is no row to draw.")
    return values


class _Strata(View):
    """Row i is the child's row under this epoch's point in stratum i."""

    random = True
    derives_lengths = False

    def __init__(self, child: Source, weights: Array, size: int) -> None:
        super().__init__([child], size)
        self._stored_order = child.pieces.rows
        self._bits = _LINE_BITS - size.bit_length()
        line = np.asarray(weights if self._stored_order is None else weights[self._stored_order])
        line = np.divide(line, line.max(), dtype=np.float64)
        np.cumsum(line, out=line)
        line *= (size << self._bits) / line[-1]
        # Where each row's stretch of the line ends, in whole numbers.
        self._ends = np.rint(line, out=line)
        self._shift = _LINE_BITS - min(child.size.bit_length(), _MOST_GUIDE_BITS)
        marks = np.arange((size << self._bits >> self._shift) + 2) << self._shift
        self._guide = self._ends.searchsorted(marks.astype(np.float64), "right")
        # Samples of other rows must draw apart, or a zip of two would always make the same pairs.
        # This is coarse, so that weights which were rounded otherwise give the same draws.
        some = self._ends[:: child.size // _ENDS_IN_A_TAG + 1] / self._ends[-1]
        self.tag = digest([child.size, np.rint(np.ldexp(some, _TAG_BITS)).astype(np.int64)])

    def _places_at(self, points: Indices) -> Indices:
        """Turns points of the line, in place, into the places of the rows under them."""
        from jaxdata.views.sample_kernels import search

        search(self._ends, self._guide, self._shift, points)
        return points

    def key(self) -> tuple[Any, ...]:
        return "strata-1", self.row_key()

    def row_key(self) -> Any:
        return self._digest

    @cached_property
    def _digest(self) -> str:
        return digest([self.size, self._ends.view(np.int64), self._stored_order])

    def parts(self, request: Request) -> list[tuple[Source, Request]]:
        if request.kept_by:
            raise frozen_draws(request.kept_by)
        # Every use of an index in one epoch must give the same row, so salts have no say. Asking
        # for them tells users' code, if it is reading, that the seed and the epochs matter.
        request.salts()
        strata = request.indices
        words = scramble(scramble(derive("sample", self.tag, request.seed), request.epochs), strata)
        places = self._places_at((strata << self._bits) + (words >> 64 - self._bits).view(np.int64))
        part = request.inner(places if self._stored_order is None else self._stored_order[places])
        part.rereading, part.streams = request.streaming and self._uses_blocks, request.streams
        part.salt = partial(scramble, 0, strata)
        return [(self.child, part)]

    def lengths(self, indices: Indices) -> None:
        """They change with the epoch."""

    def rows_before(self, places: Indices) -> Indices:
        """A stratum on a border goes with the block that it more often draws from.

        But it goes with the first of two long blocks, since the end of one is slow to reach.
        """
        blocks = self.child.pieces.blocks
        are_long = blocks.sequential and blocks.nbytes > _LONG_BLOCK_BYTES * len(blocks.starts)
        strata = np.ldexp(np.where(places > 0, self._ends[places - 1], 0), -self._bits)
        return (np.ceil if are_long else np.rint)(strata).astype(np.int64)

    @cached_property
    def pieces(self) -> Pieces:
        return replace(self.child.pieces, rows=None).renumbered(self.rows_before)

    @cached_property
    def _uses_blocks(self) -> bool:
        touched, whole = self.pieces.blocks, self.child.pieces.blocks
        is_dense = self.size * whole.nbytes >= _DENSE * self.child.size * touched.nbytes
        return is_dense or whole.sequential

    def typical_repeats(self) -> float:
        """How often in an epoch the row behind a typical draw comes."""
        places = self._places_at(self._probe() << self._bits)
        return float(np.mean(self.rows_before(places + 1) - self.rows_before(places)))


class _Mixed(LeanPickle, View):
    """The strata in a mixed order, so that a slice or a loader without shuffle gets a fair sample.

    The order is new each epoch, unless the data is too large to read at random. Then it is one
    stream shuffle for good, which `pieces` undoes for a loader that has its own.
    """

    derives_lengths = False
    _not_pickled = "_stream", "_shuffle", "_draws", "pieces"

    def __init__(self, strata: _Strata) -> None:
        super().__init__([strata])
        # Kept apart from the child, since the order must not change when columns are left out.
        self._strata = strata
        self._decision = decide({"kind": "auto"}, strata, _LANES)
        self._is_large = self._decision["kind"] == "stream"
        if self._is_large and (repeats := strata.typical_repeats()) > _MOST_CLOSE_REPEATS:
            _log.warning(
                "A typical row of this sample comes %d times an epoch. Data this large is read in "
                "streams, so those repeats come close together. To spread them, give the loader "
                "shuffle=jd.GlobalShuffle(), or cache the heavy rows and jd.mix them in.",
                repeats,
            )

    def key(self) -> tuple[Any, ...]:
        return "sample-1", self._decision

    def row_key(self) -> Any:
        return self._decision

    @cached_property
    def _stream(self) -> Order:
        return OrderTree(
            self._decision, self._strata, derive("sample order", self._strata.tag)
        ).order

    @cached_property
    def _shuffle(self) -> Callable[[int], Order]:
        size, key_of = self.size, partial(derive, "sample order", self._strata.tag)
        return lru_cache(_SEEDS_KEPT)(lambda seed: GlobalOrder(size, key_of(seed)))

    def parts(self, request: Request) -> list[tuple[Source, Request]]:
        indices = request.indices
        if not self._is_large:
            part = request.inner(self._shuffle(request.seed).indices(request.epochs, indices))
            return [(self.child, part)]
        part = request.inner(self._stream.in_epoch(0, indices))
        if request.streams:
            part.streaming, part.streams = request.streaming, request.streams
        elif request.streaming and np.ptp(indices) < 2 * len(indices):
            part.streaming, part.streams = True, self._decision["streams"]
        return [(self.child, part)]

    def example(self, index: int) -> Any:
        [rows] = self.child.children
        if rows.may_draw or may_be_nested():
            return super().example(index)
        run, place = divmod(index, _DRAWS_AT_ONCE)
        if (draws := self._draws.get(run)) is None:
            if len(self._draws) >= _RUNS_KEPT:
                self._draws.clear()
            draws = self._draws[run] = self._draw(run)
        return rows.example(draws.item(place))

    @cached_property
    def _draws(self) -> dict[int, Indices]:
        """The rows behind runs of direct reads. A run costs little more than one draw does."""
        return {}

    def _draw(self, run: int) -> Indices:
        first = run * _DRAWS_AT_ONCE
        request = Request.direct(np.arange(first, min(first + _DRAWS_AT_ONCE, self.size)))
        [(strata, request)] = self.parts(request)
        [(_, request)] = cast(View, strata).parts(request)
        return request.indices

    def lengths(self, indices: Indices) -> None:
        """They change with the epoch."""

    @cached_property
    def blocks(self) -> Blocks:
        return Blocks.even(self.size)

    @cached_property
    def pieces(self) -> Pieces:
        if not self._is_large or self.size > _MOST_PLACED_ROWS:
            return Pieces.of(self.blocks)
        rows = np.empty(self.size, np.int64)
        for start in range(0, self.size, _ROWS_AT_ONCE):
            indices = np.arange(start, min(start + _ROWS_AT_ONCE, self.size))
            rows[self._stream.in_epoch(0, indices)] = indices
        return replace(self.child.pieces, rows=rows)

    def describe(self) -> str:
        return f"{self.child.describe()}.sample"
