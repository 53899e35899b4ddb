"""`jd.zip`: datasets and arrays as the columns of one dataset."""

import builtins
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jaxdata.core.batches import Batch, is_plain_list, objects
from jaxdata.core.blame import BadRow
from jaxdata.core.request import Request
from jaxdata.core.source import Source, source_of
from jaxdata.core.view import View
from jaxdata.formats.arrays.source import from_arrays
from jaxdata.formats.foreign import from_source
from jaxdata.runtime.lazy import cached_property
from jaxdata.views.dataset import Dataset, SourceDataset
from jaxdata.views.substitute import Substituting, has_stand_ins


def zip(columns: Mapping[str, Any]) -> Dataset:
    """Equally long datasets or arrays, side by side: row i is a dict of their rows i.

    It has the `classes` of the column "label", or else of the first dataset that has any.

    Args:
        columns: A dataset, an array or a list for each name.

    Examples:
        >>> pairs = jd.zip({"text": jd.from_source(["no", "yes"]), "label": np.arange(2)})
        >>> pairs[1]["text"], int(pairs[1]["label"])
        ('yes', 1)
    """
    if not (isinstance(columns, Mapping) and columns):
        raise TypeError(
            'zip takes a dict of datasets or arrays, as in zip({"image": images, "label": labels}),'
            f" not {columns if isinstance(columns, Mapping) else type(columns).__name__}."
        )
    sources = {name: source_of(_as_dataset(each)) for name, each in columns.items()}
    lengths = {name: source.size for name, source in sources.items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"zip needs equally long columns, but their lengths are {lengths}.")
    zipped = Zipped(sources)
    return SourceDataset(Substituting(zipped) if zipped.refuses_stand_ins else zipped)


def _as_dataset(column: Any) -> Dataset | Source:
    if isinstance(column, Dataset | Source):
        return column
    if not isinstance(column, list) or is_plain_list(column):
        return from_arrays(column)
    # from_arrays would take this list for several columns.
    return from_arrays(objects(column)) if type(None) in map(type, column) else from_source(column)


class Zipped(View):
    """`select` keeps all the children, and so the order and the state, but reads only some."""

    is_rowwise = True

    def __init__(self, columns: Mapping[str, Source]) -> None:
        super().__init__(columns.values())
        self.names = self.wanted = tuple(columns)
        self.classes = (columns["label"].classes if "label" in columns else None) or self.classes
        # A stand-in must not get the label of the record that it replaces. So the row counts as
        # bad, and is replaced whole.
        self.refuses_stand_ins = len(columns) > 1 and has_stand_ins(self)

    def key(self) -> tuple[Any, ...]:
        return "zip-1", self.names, self.wanted

    def _chosen(self, each: Iterable[Any]) -> dict[str, Any]:
        named = builtins.zip(self.names, each, strict=True)
        return {name: value for name, value in named if name in self.wanted}

    def parts(self, request: Request) -> Iterable[tuple[Source, Request]]:
        return self._chosen(super().parts(request)).values()

    def read(self, request: Request) -> Batch:
        marks = request.report.substituted
        before, batches = len(marks), [child.get(part) for child, part in self.parts(request)]
        if self.refuses_stand_ins and len(marks) > before:
            del marks[before:]
            raise BadRow(0, "One of the row's columns has a bad record.")
        return dict(builtins.zip(self.wanted, batches, strict=True))

    @cached_property
    def spec(self) -> Any:
        return {name: child.spec for name, child in self._chosen(self.children).items()}

    def select_columns(self, columns: Sequence[str]) -> Source:
        narrow = self.copied()
        narrow.wanted = tuple(name for name in self.wanted if name in columns)
        return narrow

    def describe(self) -> str:
        return f"zip of {', '.join(map(str, self.names))}"
