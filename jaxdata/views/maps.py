"""Views that pass rows through a user's function."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from operator import itemgetter
from typing import Any

import jax
import numpy as np

from jaxdata.core.batches import Batch, adopt, column_name, is_plain_list, objects, owned, unshared
from jaxdata.core.collate import collate, collate_lists, holds_dicts, no_value, with_dicts
from jaxdata.core.examples import Loose, Unstacked, detached
from jaxdata.core.lists import depth_of, innermost
from jaxdata.core.nested_reads import joined, serve
from jaxdata.core.request import Request
from jaxdata.core.source import Source
from jaxdata.core.view import Select, View
from jaxdata.runtime.lazy import cached_property
from jaxdata.runtime.report import Report
from jaxdata.runtime.turns import Turns

_ROWS_TO_JUDGE_BY = 64
_ROWS_MAPPED_AGAIN = 4
_PRECISION_BY_BYTES = {2: 3e-2, 4: 1e-4, 8: 1e-6, 16: 1e-6}


class _Applying(View):
    runs_user_code = True
    method: str

    def __init__(self, child: Source, function: Callable[..., Any]) -> None:
        if not callable(function):
            raise TypeError(f"{self.method} needs a function, not {function!r}.")
        super().__init__([child])
        self.function = function

    def key(self) -> tuple[Any, ...]:
        return f"{self.method}-1", self.function

    @cached_property
    def _input(self) -> Source:
        return self.child

    def read(self, request: Request) -> Batch:
        return self.combine([self._input.get(request)], request)

    def _get(self, request: Request) -> Batch:
        """Only the function goes row by row. The child may pad its rows to the longest."""
        afresh: list[Batch] = []

        def work(part: Request) -> Batch:
            if part is request:
                return self._read(request)
            afresh[:] = afresh or [self._input.get(request)]
            return self.combine(jax.tree.map(itemgetter(part.outer_rows), afresh), part)

        return joined(serve(self, work, request), request)

    def describe(self) -> str:
        return f"{self.child.describe()}.{self.method}"


class MapBatch(_Applying):
    """Applies a function to several rows, and spot-checks that each depends on itself alone."""

    method = "map_batch"

    def __init__(self, child: Source, function: Callable[..., Any]) -> None:
        super().__init__(child, function)
        self._passed = 0
        self._dependent_column: str | None = None
        self._is_fixed_length: dict[int, bool] = {}

    def combine(self, batches: list[Batch], request: Request) -> Batch:
        [batch], rows = batches, len(request)
        few = min(rows // 2, _ROWS_MAPPED_AGAIN)
        inputs = []
        # The first two reads, the third, the fifth, the ninth and so on.
        if few and not self._passed & (self._passed - 1):
            # Copied first, since the function may work in place.
            for part in (slice(1), slice(few, few + 1), slice(rows - few, rows)):
                inputs.append((part, jax.tree.map(owned, jax.tree.map(itemgetter(part), batch))))
        with request.report.stage("map"):
            result = self._apply(batch, request)
            for part, given in inputs:
                self._check(given, request.take(part, Report()), result, part)
        if self._dependent_column is not None:
            raise ValueError(
                f"The map_batch function gives other values in column {self._dependent_column!r} "
                "when it gets fewer rows, so batches would depend on threads and hosts. Make each "
                "row from that row alone, and pad to a fixed length. Work across rows belongs in "
                "the loader's transform, and randomness in random_map."
            )
        self._passed += bool(few)
        return result

    def _apply(self, batch: Batch, request: Request) -> Batch:
        given = list(batch.values()) if type(batch) is dict else []
        result, stack = self.function(batch), partial(self._stacked, request)
        return adopt(result, len(request), "The map_batch function", stack, given)

    def _stacked(self, request: Request, items: list[Any]) -> Batch:
        """A list with an item for each row as a column, or `None` for a list of columns."""
        rows = len(request)
        if len(items) != rows:
            return None
        leaves = jax.tree.leaves(items, is_leaf=is_plain_list)
        shapes = ((len(v),) if isinstance(v, list) else getattr(v, "shape", ()) for v in leaves)
        if all(shape[:1] == (rows,) for shape in shapes):
            # It could be either. A list of columns is as long for another number of rows.
            if rows not in self._is_fixed_length:
                other = request.take(np.zeros(1 if rows > 1 else 2, np.int64), Report())
                lists = []
                with suppress(Exception):
                    result = self.function(self.child.get(other))
                    lists = jax.tree.leaves(with_dicts(result), is_leaf=list.__instancecheck__)
                lengths = [len(each) for each in lists if isinstance(each, list)]
                self._is_fixed_length[rows] = not lengths or rows in lengths
            if self._is_fixed_length[rows]:
                return None
        return collate(items, request)

    def _check(self, given: Batch, request: Request, whole: Batch, rows: slice) -> None:
        pairs: Iterable[Any] = ()
        # What cannot do so few rows is no proof, and nor is what is going to be run row by row.
        with suppress(Exception):
            [alone] = serve(self, partial(self._apply, given), request, retry=False)
            if len({jax.tree.structure(alone), jax.tree.structure(whole)}) == 1:
                pairs = zip(jax.tree.leaves_with_path(whole), jax.tree.leaves(alone), strict=True)
        for (path, column), again in pairs:
            if not _agree(column[rows], again, column[:_ROWS_TO_JUDGE_BY]):
                self._dependent_column = column_name(path)


def _agree(ours: Any, theirs: Any, typical: Any = None) -> bool:
    """Whether two values are equal, but for rounding on the scale of the `typical` ones."""
    if not all(isinstance(each, np.ndarray | np.generic) for each in (ours, theirs)):
        return not isinstance(ours, str | bytes) or bool(ours == theirs)
    if ours.ndim and theirs.ndim and object in (ours.dtype, theirs.dtype):
        return len(ours) == len(theirs) and all(map(_agree, ours, theirs))
    if ours.shape != theirs.shape:
        return False
    if not jax.numpy.issubdtype(ours.dtype, jax.numpy.inexact):
        return np.asarray(ours).tobytes() == np.asarray(theirs, ours.dtype).tobytes()
    sizes = np.abs(ours if typical is None else typical).astype(float)
    margin = _PRECISION_BY_BYTES.get(ours.real.itemsize, 0.5) * sizes[np.isfinite(sizes)].max(
        initial=0
    )
    return bool(np.allclose(ours.astype(complex), theirs.astype(complex), 0, margin, True))


class Map(_Applying):
    """Applies a function to each example."""

    method = "map"
    _collates = True
    _handler: Callable[[Exception], Any] | None = None

    def __init__(self, child: Source, function: Callable[..., Any]) -> None:
        super().__init__(child, function)
        self._turns = Turns()

    @cached_property
    def _input(self) -> Source:
        return for_examples(self.child)

    @cached_property
    def uncollated(self) -> Source:
        twin = self.copied()
        twin._collates = False
        return twin

    def catching(self, handler: Callable[[Exception], Any]) -> Source:
        """`uncollated`, with `handler(error)` for each example on which the function fails."""
        twin = self.copied()
        twin._collates, twin._handler = False, handler
        return twin

    @cached_property
    def _call(self) -> Callable[..., Any]:
        return partial(_caught, self._handler, self.function) if self._handler else self.function

    def _results(self, rows: Iterable[Any], request: Request) -> Iterator[Any]:
        return (self._call(row) for row in rows)

    def combine(self, batches: list[Batch], request: Request) -> Batch:
        return self._apply(batches[0], request, self._first_column)

    def example(self, index: int) -> Any:
        if self.random:
            return super().example(index)
        # In a generator, where a StopIteration becomes an error and cannot end a caller's loop.
        [result] = (self.function(row) for row in [self._input.example(index)])
        if result is None:
            raise no_value(index, result)
        return next(detached([result]))

    def _apply(self, batch: Batch, request: Request, first_column: Callable[[Any], Any]) -> Batch:
        with request.report.stage("map"), self._turns.over(len(request)):
            is_loose = type(batch) is Loose
            rows = batch.examples.tolist() if is_loose else Unstacked(batch)
            known = dict.fromkeys(batch.origins.tolist()) if is_loose else [rows]
            origins = [each for each in known if each and (each.ragged or each.with_nulls)]
            ragged = set[int]().union(*(each.ragged for each in origins))
            results = self._results(rows, request)
            if self._collates:
                special = partial(_like_before, origins, ragged, first_column, request)
                return collate(results, request, special if origins else None)
            # The function may return what it keeps, and the next one may change that in place.
            copies = list(detached(results, ragged))
            if type(None) in map(type, copies):
                raise no_value(request.indices[list(map(type, copies)).index(type(None))], None)
            return Loose(objects(copies), batch.origins) if is_loose else Loose.of(copies, rows)

    def _first_column(self, path: Any) -> Any:
        """Rows that happen to match, or are empty, cannot tell. The same first rows decide."""
        return self._first_columns.get(path)

    @cached_property
    def _first_columns(self) -> dict[Any, Any]:
        def apply(request: Request) -> Batch:
            return self._apply(self._input.get(request), request, lambda path: None)

        request = Request.direct(np.arange(min(self.size, _ROWS_TO_JUDGE_BY)))
        with suppress(Exception):  # It is raised at those rows' own step.
            [batch] = serve(self, apply, request, retry=False)
            first = jax.tree.map(lambda column: column[:1].copy(), batch)
            return dict(jax.tree.leaves_with_path(first, is_leaf=lambda node: depth_of(node) > 0))
        return {}


def _caught(handler: Callable[[Exception], Any], function: Callable[..., Any], *given: Any) -> Any:
    try:
        return function(*given)
    except Exception as error:
        return handler(error)


def _like_before(
    origins: list[Unstacked],
    ragged: set[int],
    first_column: Callable[[Any], Any],
    request: Request,
    path: Any,
    values: list[Any],
) -> Batch:
    """A column as the maps got it, if it is null text, lists of dicts, or ragged and passed on."""
    kinds = set(map(type, values))
    if type(None) in kinds:
        is_text = not any(issubclass(kind, int | float | np.generic | np.ndarray) for kind in kinds)
        had_nulls = any(path in each.with_nulls for each in origins)
        return objects(map(unshared, values)) if is_text and had_nulls else None
    if kinds == {list}:
        lists = {key: node for each in origins for key, node in each.lists.items()}
        like = lists.get(path) or next(filter(None, map(lists.get, map(id, values))), None)
        if like and not any(True for _ in innermost(values)):
            first = first_column(path)
            like = like if first is None else first
        if isinstance(like, dict) and holds_dicts(values):
            return collate_lists(values, like, request)

    def always_ragged() -> bool:
        first = first_column(path)
        return not isinstance(first, np.ndarray) or first.dtype.hasobject

    passed_on = ragged.issuperset(map(id, values))
    if not passed_on and not ragged.isdisjoint(map(id, values)):
        request.report.batchwise |= always_ragged()
    is_ragged = passed_on and (len(set(map(len, values))) > 1 or always_ragged())
    return objects(values) if is_ragged else None


class RandomMap(Map):
    """Applies a function to each example and a generator of its own."""

    method = "random_map"
    random = True

    def _results(self, rows: Iterable[Any], request: Request) -> Iterator[Any]:
        return (self._call(*pair) for pair in zip(rows, self.generators(request), strict=True))


def for_examples(source: Source, done: dict[int, Source] | None = None) -> Source:
    """The same rows, for `examples_in`: those that users' code makes come as it made them."""
    done = {} if done is None else done  # A mix must still see which parts share a dataset.
    if id(source) not in done:
        twin = source.uncollated
        done[id(source)] = _over_examples(source, done) if twin is None else twin
    return done[id(source)]


def _over_examples(view: Source, done: dict[int, Source]) -> Source:
    if not (isinstance(view, View) and view.size and view.may_draw):
        return view
    only_routes = isinstance(view, Select) or view.passes_rows
    pairs = [(for_examples(child, done), child) for child in view.children if only_routes]
    if all(twin is child for twin, child in pairs):
        return view
    if isinstance(view, Select):
        return Map(view.child, view.selection.pick).uncollated
    return view.with_children(_Loosened([own]) if twin is own else twin for twin, own in pairs)


class _Loosened(View):
    """A child's rows as examples, to lie beside those of children that are not collated."""

    # So that a loader's repeats are made beneath it. A copy of a ragged row would lose its mark.
    may_draw = True

    def key(self) -> tuple[Any, ...]:
        return ("loosened-1",)

    def combine(self, batches: list[Batch], request: Request) -> Batch:
        return Loose.of(rows := Unstacked(batches[0]), rows)
