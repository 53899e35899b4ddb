"""Leaves the images of a sequence encoded until a step that holds one is read."""

from abc import abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import jax

from jaxdata import features as F
from jaxdata.core.batches import Batch
from jaxdata.core.blame import BadRow
from jaxdata.core.request import Request
from jaxdata.core.selection import is_selected
from jaxdata.core.source import Source
from jaxdata.core.view import Select, View
from jaxdata.indices import Array
from jaxdata.runtime.lazy import cached_property
from jaxdata.views.substitute import Substituting

Path: TypeAlias = tuple[str, ...]


@dataclass(frozen=True)
class Decoder:
    """`decode` makes a column of `feature` from a list of bytes, or raises `BadRow`."""

    feature: F.Feature
    decode: Callable[[list[Any]], Array] = field(compare=False)


class DecodesSequences(View):
    """A view that decodes every element of a sequence, and can leave that for later."""

    @abstractmethod
    def deferring(self, paths: Collection[Path]) -> tuple[Source, dict[Path, Decoder]]:
        """A twin in which some of these columns are sequences of bytes, and their decoders."""


def deferred(source: Source, paths: Collection[Path]) -> tuple[Source, dict[Path, Decoder]]:
    """`deferring`, through any views that change no value."""
    if isinstance(source, DecodesSequences):
        return source.deferring(paths)
    if isinstance(source, Select | Substituting) or (
        isinstance(source, View) and source.passes_rows
    ):
        twins = [deferred(child, paths) for child in source.children]
        first, *others = (decoders for twin, decoders in twins if twin.size)
        if first and all(each == first for each in others):
            return source.with_children(twin for twin, _ in twins), first
    return source, {}


class DecodedSteps(View):
    def __init__(self, child: Source, decoders: dict[Path, Decoder]) -> None:
        super().__init__([child])
        self.decoders = decoders

    def key(self) -> tuple[Any, ...]:
        return "steps-1", [(path, F.settings_of(d.feature)) for path, d in self.decoders.items()]

    def combine(self, batches: list[Batch], request: Request) -> Batch:
        def decode(path: Path, encoded: Array) -> Array:
            try:
                return self.decoders[path].decode(encoded.tolist())
            except BadRow as bad:
                bad.column = "/".join(path)
                raise

        with request.report.stage("decode"):
            return self._replaced(batches[0], decode)

    def _replaced(self, tree: Any, change: Callable[[Path, Any], Any]) -> Any:
        for path in self.decoders:
            holder = tree
            for name in path[:-1]:
                holder = holder[name]
            holder[path[-1]] = change(path, holder[path[-1]])
        return tree

    @cached_property
    def spec(self) -> Any:
        def decoded(path: Path, _: Any) -> Any:
            return jax.ShapeDtypeStruct(*F.row_type(self.decoders[path].feature))

        return self._replaced(jax.tree.map(lambda leaf: leaf, self.child.spec), decoded)

    def select_columns(self, columns: Sequence[str]) -> Source:
        child = self.child.select_columns(columns)
        kept = {path: each for path, each in self.decoders.items() if is_selected(path, columns)}
        return DecodedSteps(child, kept) if kept else child
