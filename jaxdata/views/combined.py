"""What sources have in common that take each row from one of several others."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import jax
import numpy as np

from jaxdata.core.batches import Batch, column_name
from jaxdata.core.collate import scatter
from jaxdata.core.request import Request
from jaxdata.core.source import Source
from jaxdata.indices import Indices, starts_of
from jaxdata.views.subset import Select


def join_sources(sources: Sequence[Source]) -> tuple[Source, Indices] | None:
    """One source that reads the rows of all these in one go, and where each one's rows start."""
    first, *others = distinct = list(dict.fromkeys(sources))
    if any(source.random_steps or type(source) is not type(first) for source in distinct):
        return None
    whole = first.joined(others) if others else first
    if whole is None or whole.orders_itself:
        return None
    starts = dict(zip(distinct, starts_of([source.size for source in distinct]), strict=False))
    return whole, np.array([starts[source] for source in sources])


class Combined(Source):
    """A source that takes each row from one of its children."""

    def __init__(self, children: Sequence[Source]) -> None:
        if not children:
            raise ValueError("There must be at least one dataset to combine.")
        # A spec may come from one example, and sequences vary in length until they are packed.
        check_same_columns(children, any_length=True)
        self.children = tuple(children)
        self.random_steps = max(child.random_steps for child in children)
        self.lookahead = max(child.lookahead for child in children)
        agree = len({child.classes for child in children}) == 1
        self.classes = children[0].classes if agree else None

    @abstractmethod
    def route(self, request: Request) -> Iterable[tuple[Source, Indices, Request]]:
        """Each child that is needed, the rows that it fills, and the request for them."""

    def read(self, request: Request) -> Batch:
        return self.gather(self.route(request), request)

    def gather(self, routes: Iterable[tuple[Source, Indices, Request]], request: Request) -> Batch:
        return scatter([(rows, child.read(part)) for child, rows, part in routes], request)

    def prefetch(self, request: Request) -> None:
        for child, _, part in self.route(request):
            child.prefetch(part)

    @property
    def _first_child(self) -> Source:
        return next((child for child in self.children if child.size), self.children[0])

    @cached_property
    def spec(self) -> Any:
        return self._first_child.spec

    def select_columns(self, columns: Sequence[str]) -> Source:
        narrow = self.copied()
        narrow.children = tuple(_only(columns, c) if c.size else c for c in self.children)
        return narrow


def _only(columns: Sequence[str], source: Source) -> Source:
    """A source is free to keep more columns, but the children's batches must match."""
    narrow = source.select_columns(columns)
    return narrow if narrow.spec.keys() == set(columns) else Select(narrow, columns)


def check_same_columns(children: Sequence[Source], *, any_length: bool) -> None:
    """Raises for the first column that differs, though with `any_length` not in length alone."""

    def columns(source: Source) -> dict[str, Any]:
        return {column_name(path): leaf for path, leaf in jax.tree.leaves_with_path(source.spec)}

    def show(leaf: Any) -> str:
        return "missing" if leaf is None else f"{leaf.dtype}{list(leaf.shape)}"

    def alike(ours: Any, theirs: Any) -> bool:
        if ours is None or theirs is None or ours.dtype != theirs.dtype:
            return False
        return bool(ours.shape == theirs.shape or (any_length and ours.ndim == theirs.ndim == 1))

    described = [(number, columns(child)) for number, child in enumerate(children) if child.size]
    for number, found in described[1:]:
        first, expected = described[0]
        for name in sorted(expected.keys() | found.keys()):
            if not alike(expected.get(name), found.get(name)):
                raise ValueError(
                    f"Column {name!r} is {show(expected.get(name))} in dataset {first} and "
                    f"{show(found.get(name))} in dataset {number}. "
                    "Make them agree with select or map."
                )
