"""The base of every source that is made from others."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from jaxdata.core.batches import Batch
from jaxdata.core.blame import Location
from jaxdata.core.blocks import Blocks
from jaxdata.core.collate import scatter
from jaxdata.core.pieces import Pieces
from jaxdata.core.request import ALL, Request
from jaxdata.core.selection import Selection, selected_names
from jaxdata.core.source import ENDLESS, Origin, Source, first_location, overrides, source_of
from jaxdata.errors import whole_number
from jaxdata.hashing import scramble
from jaxdata.indices import Array, Indices, ranges, starts_of
from jaxdata.runtime.lazy import cached_property

_ROWS_PROBED = 1024
_MOST_SORTED_ROWS = 1 << 30


class Route(NamedTuple):
    """Some rows of one child, which a view needs.

    Attributes:
        indices: The child's indices.
        rows: For each, the place of the row that it serves. By default there is one for each row.
        child: The child's number.
    """

    indices: Indices
    rows: Indices | slice = ALL
    child: int = 0


class View(Source):
    """A source that says which rows of which children each of its rows comes from.

    A subclass writes `key`, and `route` or `combine` or both. All the rest follows from those:
    seed and epoch, look-ahead, blocks, locations, bad-row marks, lengths and what a state matches.

    Args:
        children: The datasets that it reads.
        size: Its number of rows. By default, the first child's.

    Examples:
        >>> class Twice(jd.View):
        ...     def key(self):
        ...         return ("twice-1",)
        ...
        ...     def route(self, indices):
        ...         return [jd.Route(indices // 2)]
        >>> jd.from_source(Twice([jd.from_arrays(np.arange(2))], size=4)).to_numpy().tolist()
        [0, 0, 1, 1]
    """

    #: Whether a child's row may serve several times. Each use then gets draws of its own.
    repeats_rows = True

    def __init__(self, children: Iterable[Any], size: int | None = None) -> None:
        if hasattr(children, "_as_source"):
            raise TypeError("A view takes a list of datasets, as in super().__init__([dataset]).")
        self.children = tuple(map(source_of, children))
        if not self.children:
            raise ValueError("There must be at least one dataset to combine.")
        self.size = self.child.size if size is None else whole_number("size", size)
        self.classes = next((each.classes for each in self.children if each.classes), None)
        # Fixed now, so that leaving out other columns and their random steps changes no draw.
        self.ordinal = max(each.random_steps for each in self.children)

    def route(self, indices: Indices) -> Iterable[Route]:
        """What some rows are made from. By default row i comes from row i of each child.

        Args:
            indices: The view's own rows.
        """
        return [Route(indices, ALL, number) for number in range(len(self.children))]

    def combine(self, batches: list[Batch], request: Request) -> Batch:
        """Makes the view's rows from the children's. Without it, those pass through.

        Args:
            batches: The rows of each route that has any.
            request: The request for the view's own rows.
        """
        raise NotImplementedError

    def needed_columns(self, columns: Sequence[str]) -> Sequence[str] | None:
        """The children's columns from which some of the view's are made, or `None` for all.

        Args:
            columns: The view's top-level columns that `select` has kept.
        """
        return columns if self.passes_rows else None

    # What follows.

    @cached_property
    def child(self) -> Source:
        return self.children[0]

    @cached_property
    def is_rowwise(self) -> bool:
        """Whether its row i comes from row i of its children, all of whose rows it has."""
        is_whole = all(child.size == self.size for child in self.children)
        return is_whole and not overrides(self, View, "route", "parts")

    @cached_property
    def passes_rows(self) -> bool:
        """Whether its rows are the children's, unchanged."""
        return not overrides(self, View, "combine", "read")

    def parts(self, request: Request) -> Iterable[tuple[Source, Request]]:
        """A child and the request to it, for each route."""
        if self.is_rowwise and len(self.children) == 1:
            return [(self.child, request)]
        routes, parts = list(self._routes(request.indices)), []
        for indices, rows, child in routes:
            part = request.inner(indices, rows)
            part.streaming = request.streaming and self.stays_streaming(request.streams)
            part.streams = request.streams
            parts.append((self.children[child], part))
        if self.may_draw and (self.repeats_rows or len(self.children) > 1):
            salts = _Salts(request.draw_indices, routes, [])
            for number, (_, part) in enumerate(parts):
                part.salt = partial(salts.of_route, number)
        return parts

    def _routes(self, indices: Indices) -> Iterable[Route]:
        return self.route(indices) if self.is_built_in else self._checked_routes(indices)

    def _checked_routes(self, asked: Indices) -> Iterator[Route]:
        """Kernels trust the indices that they are given."""
        served = np.zeros(len(asked), np.int64)
        for given, rows, child in self.route(asked.copy()):
            indices, places = np.asarray(given), np.arange(len(asked))[rows]
            size = self.children[child].size
            if indices.shape != places.shape or (len(places) and indices.dtype.kind not in "iu"):
                raise TypeError(
                    f"{self.describe()}.route gave {indices.dtype}{list(indices.shape)} for "
                    f"{len(places)} rows. A route needs one integer for each of its rows."
                )
            for index in indices[(indices < 0) | (indices >= size)][:1]:
                raise IndexError(f"{self.describe()}.route gave index {index} of {size} examples.")
            np.add.at(served, places, 1)
            if len(places):
                yield Route(indices.astype(np.int64), places, child)
        if not served.all() or (self.passes_rows and served.max() > 1):
            raise ValueError(
                f"{self.describe()}.route must serve every row, and to make a row from several, "
                "the view needs a combine method."
            )

    def read(self, request: Request) -> Batch:
        parts = self.parts(request)
        if not self.passes_rows:
            return self.combine([child.get(part) for child, part in parts], request)
        return gather(parts, request)

    def prefetch(self, request: Request) -> None:
        for child, part in self.parts(request):
            if child.lookahead:
                child.prefetch(part)

    @cached_property
    def lookahead(self) -> int:  # type: ignore[override]
        most = max(child.lookahead for child in self.children)
        if self.is_rowwise or not (most and self.size):
            return most
        probe = Request.direct(self._probe())
        uses = sum(len(part) for child, part in self.parts(probe) if child.lookahead)
        return -(-most * len(probe) // max(uses, len(probe)))

    def origins(self, request: Request) -> list[list[Origin]]:
        found: list[list[Origin]] = [[] for _ in range(len(request))]
        for child, part in self.parts(request):
            for row, origins in zip(_rows_served(part, request), child.origins(part), strict=True):
                found[row] += origins
        return found

    def locate(self, index: int) -> Location:
        return first_location(self, index)

    @cached_property
    def mixture(self) -> Any:
        return self.child.mixture if self.is_rowwise and len(self.children) == 1 else None

    @property
    def random_steps(self) -> int:
        return max(child.random_steps for child in self.children) + self.random

    @cached_property
    def spec(self) -> Any:
        return self.child_spec if self.passes_rows else super().spec

    @property
    def child_spec(self) -> Any:
        return next((child for child in self.children if child.size), self.child).spec

    def select_columns(self, columns: Sequence[str]) -> Source:
        # A user's view is told of top-level columns only, so it gets those whole.
        needed = self.needed_columns(columns if self.is_built_in else list(columns))
        if not needed:
            return self
        pruned = [each.select_columns(needed) if each.size else each for each in self.children]
        if len(pruned) > 1 and not self.is_rowwise:  # each may keep more, and they must match
            pruned = [_exactly(each, needed) for each in pruned]
        return self.with_children(pruned)

    def with_children(self, children: Iterable[Source]) -> Self:
        """This view over other children, which have as many rows."""
        twin = self.copied()
        twin.children = tuple(children)
        return twin

    @property
    def derives_lengths(self) -> bool:
        """Whether it knows its rows' lengths if its children do."""
        return self.passes_rows

    def lengths(self, indices: Indices) -> Indices | None:
        if not self.passes_rows:
            return None
        lengths, request = np.zeros(len(indices), np.int64), Request.direct(indices)
        for child, part in self.parts(request) if len(indices) else ():
            if (found := child.lengths(part.indices)) is None:
                return None
            lengths[_rows_served(part, request)] = found
        return lengths

    @property
    def stored_dtypes(self) -> dict[str, str]:
        first, *others = (child.stored_dtypes for child in self.children)
        return first if self.passes_rows and all(each == first for each in others) else {}

    def read_flat(self, request: Request, skips: Indices, counts: Indices) -> Batch | None:
        if not self.passes_rows:
            return None
        flats, firsts = [], starts_of(counts)
        for child, part in (parts := list(self.parts(request))):
            rows = _rows_served(part, request)
            flat = child.read_flat(part, skips[rows], counts[rows])
            if flat is None or (len(parts) == 1 and _is_in_place(part, request)):
                return flat
            flats.append((ranges(firsts[rows], counts[rows]), flat))
        return scatter(flats, request)

    def row_key(self) -> Any:
        if self.is_rowwise or not self.size:
            return self.size
        routes = self._routes(probe := self._probe())
        return [self.size, [[*route[::2], probe[route.rows]] for route in routes]]

    def describe(self) -> str:
        return self.child.describe() if self.is_built_in else super().describe()

    def _probe(self) -> Indices:
        """Some rows from all over, in order."""
        count = min(self.size, _ROWS_PROBED)
        return np.arange(count) * (self.size // count)

    @cached_property
    def blocks(self) -> Blocks:
        if self.is_rowwise:
            return max((child.blocks for child in self.children), key=lambda each: each.nbytes)
        if not (self.size and self.keeps_order):
            return Blocks.even(self.size)
        return Blocks.join([self.children[n].blocks for n in self._leaders]).renumbered(
            self.rows_before
        )

    @cached_property
    def pieces(self) -> Pieces:
        return self.pieces_beneath()

    def pieces_beneath(self) -> Pieces:
        """The children's pieces, in its own rows. `super().pieces` would be cached as its own."""
        if overrides(self, View, "blocks") or not self.size:
            return Pieces.of(self.blocks)
        if self.is_rowwise:
            return max((each.pieces for each in self.children), key=lambda p: p.blocks.nbytes)
        beneath = Pieces.join([self.children[number].pieces for number in self._leaders])
        if self.keeps_order and beneath.rows is None:
            return beneath.renumbered(self.rows_before)
        if not beneath.blocks.nbytes or self.size > _MOST_SORTED_ROWS:
            return Pieces.of(Blocks.even(self.size))
        return beneath.picked(self._first_places(np.arange(self.size)))

    @cached_property
    def _leaders(self) -> Sequence[int]:
        """The children whose blocks count: the largest that every row uses, or else all."""
        probe = self._probe()
        uses = np.zeros((len(self.children), len(probe)), bool)
        for _, rows, child in self._routes(probe):
            uses[child, rows] = True
        always = np.flatnonzero(uses.all(axis=1)).tolist()
        if not always or not uses.any(axis=1).all():
            return range(len(self.children))
        return [max(always, key=lambda number: self.children[number].pieces.blocks.nbytes)]

    def _first_places(self, indices: Indices) -> Indices:
        """Each row's first row in the leaders, laid end to end."""
        sizes = [self.children[number].size for number in self._leaders]
        offsets = dict(zip(self._leaders, starts_of(sizes), strict=False))
        firsts = np.full(len(indices), ENDLESS)
        for found, rows, child in self._routes(indices):
            if child in offsets:
                np.minimum.at(firsts, np.arange(len(indices))[rows], found + offsets[child])
        return firsts

    @cached_property
    def keeps_order(self) -> bool:
        """Whether its rows go through the children's in order. Only speed hangs on the answer."""
        return self.is_rowwise or bool(np.all(np.diff(self._first_places(self._probe())) >= 0))

    def rows_before(self, places: Indices) -> Indices:
        """How many of its rows start before each of these rising places in the leaders."""
        low, high = np.zeros_like(places), np.full_like(places, self.size)
        while (open := np.flatnonzero(low < high)).size:
            middle = (low[open] + high[open]) // 2
            before = self._first_places(middle) < places[open]
            low[open[before]], high[open[~before]] = middle[before] + 1, middle[~before]
        # Even if the probe missed rows that are out of order, the blocks must cover every row.
        low[places >= places[-1]] = self.size
        return np.maximum.accumulate(low)

    def stays_streaming(self, streams: int) -> bool:
        """Whether a streaming request to it goes through whole blocks of its children."""
        return self.is_rowwise or (not self.repeats_rows and (streams > 0 or self.keeps_order))

    @cached_property
    def may_draw(self) -> bool:
        return super().may_draw or any(child.may_draw for child in self.children)


def _rows_served(part: Request, request: Request) -> Indices:
    rows = np.arange(len(request))
    return rows if part is request else rows[part.outer_rows]


def _is_in_place(part: Request, request: Request) -> bool:
    """Whether a request that serves each row once has them in their own order."""
    rows = part.outer_rows
    if part is request or isinstance(rows, slice):
        return True
    return bool((rows[1:] > rows[:-1]).all())


def gather(parts: Iterable[tuple[Source, Request]], request: Request) -> Batch:
    """The rows of a request, each of which one of the parts serves as it is."""
    (child, first), *others = parts
    if not others and _is_in_place(first, request):
        return child.get(first)
    return scatter([(p.outer_rows, c.get(p)) for c, p in [(child, first), *others]], request)  # type: ignore[misc]


class _Salts(NamedTuple):
    """For each index of each route: the row that it serves, and its place among that row's."""

    indices: Indices
    routes: Sequence[Route]
    found: list[Array]

    def of_route(self, number: int) -> Array:
        if not self.found:
            places = np.arange(len(self.indices))
            served = [places[route.rows] for route in self.routes]
            rows = np.concatenate(served)
            order = np.argsort(rows, kind="stable")
            ranks = np.empty_like(rows)
            ranks[order] = np.arange(len(rows)) - rows[order].searchsorted(rows[order])
            words = scramble(scramble(0, self.indices[rows]), ranks)
            self.found[:] = np.split(words, starts_of(list(map(len, served)))[1:-1])
        return self.found[number]


class Select(View):
    """Some columns of a child, which is asked to decode no others."""

    def __init__(self, child: Source, columns: Sequence[str]) -> None:
        self.columns = tuple(columns)
        pruned = child.select_columns(Selection(columns, child.spec)) if child.size else child
        super().__init__([pruned])

    @cached_property
    def selection(self) -> Selection:
        return Selection(self.columns, self.child.spec)

    @cached_property
    def passes_rows(self) -> bool:
        return not self.size or self.child.spec == self.spec

    def key(self) -> tuple[Any, ...]:
        return "select-1", sorted(self.columns)

    def read(self, request: Request) -> Batch:
        batch = self.child.get(request)
        return batch if self.passes_rows else self.selection.pick(batch)

    def example(self, index: int) -> Any:
        return self.selection.pick(self.child.example(index))

    @cached_property
    def spec(self) -> Any:
        return self.selection.pick(self.child.spec)

    def select_columns(self, columns: Sequence[str]) -> Source:
        if all(len(path) == 1 for path in self.selection.paths):
            return self.child.select_columns(columns)
        return Select(self.child, selected_names(self.spec, columns))

    def describe(self) -> str:
        return f"{self.child.describe()}.select"


def _exactly(source: Source, columns: Sequence[str]) -> Source:
    names = selected_names(source.spec, columns) if source.size else []
    has_more = names and names != selected_names(source.spec, list(map(str, source.spec)))
    return Select(source, names) if has_more else source
