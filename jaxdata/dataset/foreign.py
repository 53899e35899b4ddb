"""Datasets that read from another library's dataset."""

from collections.abc import Callable, Sequence
from typing import Any

from jaxdata.dataset.base import Dataset, SourceDataset
from jaxdata.dataset.batches import Batch, adopt
from jaxdata.dataset.collate import collate
from jaxdata.dataset.request import Request
from jaxdata.dataset.source import Source


def from_source(obj: Any, collate: Callable[[list[Any]], Any] | None = None) -> Dataset:
    """A dataset over anything with `__len__` and `__getitem__`.

    That covers lists, grain sources and `MapDataset`s, and PyTorch and Hugging Face datasets.
    Examples are stacked leaf by leaf, unless `collate` turns a list of them into a batch. A loader
    calls `collate` with this host's rows of one batch.
    """
    if not (hasattr(obj, "__len__") and hasattr(obj, "__getitem__")):
        raise TypeError(
            f"from_source needs an object with __len__ and __getitem__, not {type(obj).__name__}. "
            "To put an iterator's batches on devices, use jd.prefetch."
        )
    return SourceDataset(Foreign(obj, collate))


class Foreign(Source):
    def __init__(self, obj: Any, custom_collate: Callable[[list[Any]], Any] | None) -> None:
        self.obj = obj
        self.custom_collate = custom_collate
        self.size = len(obj)
        names = getattr(obj, "classes", None)
        self.classes = tuple(names) if isinstance(names, list | tuple) else None

    def _examples(self, indices: list[int]) -> Sequence[Any]:
        # PyTorch's name for a batched read, then grain's.
        read_many = getattr(self.obj, "__getitems__", None) or getattr(self.obj, "_getitems", None)
        return read_many(indices) if read_many else [self.obj[index] for index in indices]

    def read(self, request: Request) -> Batch:
        rows = list(self._examples(request.indices.tolist()))
        if self.custom_collate is None:
            return collate(rows, request)
        request.report.batchwise = True
        return adopt(self.custom_collate(rows), len(request), "The collate function")

    def describe(self) -> str:
        return f"from_source({type(self.obj).__name__})"
