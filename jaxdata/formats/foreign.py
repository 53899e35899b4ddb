"""Datasets that read from another library's dataset."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from itertools import chain, starmap
from typing import Any

import numpy as np

from jaxdata.core.batches import Batch, adopt, loaded_class, objects, unshared
from jaxdata.core.collate import ROWS_AT_ONCE, collate
from jaxdata.core.examples import Loose, Unstacked, detached
from jaxdata.core.nested_reads import serve
from jaxdata.core.request import Request
from jaxdata.core.source import ENDLESS, Source
from jaxdata.errors import whole_number
from jaxdata.formats.arrays.source import from_arrays, refuse_path
from jaxdata.runtime.lazy import cached_property
from jaxdata.runtime.locks import RLock
from jaxdata.runtime.turns import Turns
from jaxdata.views.dataset import Dataset, SourceDataset
from jaxdata.views.wrapper import Wrapper

Collate = Callable[[list[Any]], Any]

_CONTAINERS = (list, tuple, range, dict, np.ndarray)
_TEXT_WITH_NULLS = ({str, type(None)}, {bytes, type(None)})
# Their own indexing goes by label, or decodes a whole chunk for each row.
_HOLDERS_OF_COLUMNS = [
    *(("pandas", "DataFrame"), ("pandas", "Series"), ("xarray", "Dataset")),
    *(("xarray", "DataArray"), ("zarr", "Group"), ("zarr", "Array"), ("pyarrow", "Table")),
]
# One for all objects, since any two may share an open file or wrap the same dataset.
_one_call_at_a_time = RLock()


def from_source(obj: Any, collate: Collate | None = None, *, thread_safe: bool = False) -> Dataset:
    """A dataset over a `Source`, or over anything with `__len__` and `__getitem__`.

    That covers lists, grain sources and `MapDataset`s, and PyTorch and Hugging Face datasets.

    Args:
        obj: What gives the examples.
        collate: Turns a list of examples into a batch. A loader calls it with this host's rows of
            one batch. Without it, examples are stacked leaf by leaf.
        thread_safe: Whether several threads may call `obj` at once. If not, they take turns.

    Examples:
        >>> ds = jd.from_source([{"text": "good", "label": 1}, {"text": "bad", "label": 0}])
        >>> ds.get_batch([1, 0])["label"].tolist()
        [0, 1]
    """
    if isinstance(obj, Source):
        whole_number(f"{obj.describe()}.size", getattr(obj, "size", None))
        obj = SourceDataset(obj)
    refuse_path(obj)
    if isinstance(obj, tuple(starmap(loaded_class, _HOLDERS_OF_COLUMNS))):
        obj = from_arrays(obj)
    if not (hasattr(obj, "__len__") and hasattr(obj, "__getitem__")):
        raise TypeError(
            f"from_source needs an object with __len__ and __getitem__, not {type(obj).__name__}. "
            "To put an iterator's batches on devices, use jd.prefetch."
        )
    if isinstance(obj, Mapping) and 0 not in obj:
        raise TypeError(
            f"from_source needs numbered examples, but this {type(obj).__name__} has the keys "
            f"{list(obj)[:5]}. Pick one split of it, or give columns to jd.from_arrays."
        )
    if collate is None and (columnar := _without_examples(obj, thread_safe)) is not None:
        return columnar
    return SourceDataset(Foreign(obj, collate, thread_safe or _is_known_to_be_thread_safe(obj)))


def _without_examples(obj: Any, thread_safe: bool) -> Dataset | None:
    """The same rows, read a batch at a time, if `obj` is known to hold whole columns."""
    if isinstance(obj, Dataset):
        return obj
    is_tensor = isinstance(obj, loaded_class("torch", "Tensor"))
    if is_tensor or (isinstance(obj, np.ndarray) and obj.dtype != object):
        return from_arrays(obj)
    if _is_exactly(obj, "torch.utils.data", "TensorDataset"):
        return from_arrays(tuple(obj.tensors))
    if _is_exactly(obj, "torch.utils.data", "Subset"):
        return from_source(obj.dataset, thread_safe=thread_safe).subset(obj.indices)
    if _is_exactly(obj, "datasets", "Dataset") and not obj.format["format_kwargs"]:
        from jaxdata.formats.arrow.hugging_face import source_for

        return SourceDataset(source_for(obj))
    return None


def _is_exactly(obj: Any, module: str, name: str) -> bool:
    # A subclass may read its examples in another way.
    return type(obj) is loaded_class(module, name)


def _batched_read_of(kind: type) -> str | None:
    """PyTorch's or grain's method for many examples, unless it would go around `__getitem__`."""
    for members in map(vars, kind.__mro__):
        for name in ("__getitems__", "_getitems"):
            if name in members:
                return name
        if "__getitem__" in members:
            break
    return None


def _is_known_to_be_thread_safe(obj: Any) -> bool:
    """A Hugging Face dataset may hold a user's transform, and grain's a user's source."""
    is_plain_table = _is_exactly(obj, "datasets", "Dataset") and obj.format["type"] != "custom"
    return is_plain_table or isinstance(obj, Dataset) or type(obj) in _CONTAINERS


class Foreign(Wrapper):
    _collates = True

    def __init__(self, obj: Any, custom_collate: Collate | None, thread_safe: bool) -> None:
        self.obj = obj
        self.custom_collate = custom_collate
        self._thread_safe = thread_safe
        self._turns = Turns()
        self.locates_by_reading = type(obj) not in _CONTAINERS
        self.size = len(obj)
        if self.size >= ENDLESS:
            raise ValueError(
                f"This {type(obj).__name__} repeats for ever. Leave out its repeat(), "
                "and give the loader epochs=None."
            )
        names = getattr(obj, "classes", None)
        self.classes = tuple(names) if isinstance(names, list | tuple) else None
        self._batched_read = _batched_read_of(type(obj))
        # Its transform gets all rows of a read at once, and may pad them to the longest.
        if custom_collate is None and isinstance(obj, loaded_class("datasets", "Dataset")):
            self._batched_read = None

    def key(self) -> tuple[Any, ...]:
        return "from_source-1", self.obj, self.custom_collate

    @cached_property
    def uncollated(self) -> Source | None:
        if self.custom_collate is not None:
            return None
        twin = self.copied()
        twin._collates = False
        return twin

    def _examples(self, indices: list[int]) -> list[Any]:
        obj = self.obj
        with nullcontext() if self._thread_safe else _one_call_at_a_time:
            if type(obj) in _CONTAINERS:
                fetched: Any = map(obj.__getitem__, indices)
            elif self._batched_read:
                fetched = getattr(obj, self._batched_read)(indices)
            else:
                fetched = (obj[index] for index in indices)
            # It may write the next example over this one, and a collate function may pad in place.
            if self.custom_collate:
                fetched = map(unshared, fetched)
            elif not (self._collates and self._thread_safe):
                fetched = detached(fetched)
            rows = list(fetched)
        if len(rows) != len(indices):
            raise ValueError(
                f"{type(self.obj).__name__}'s batched read gave {len(rows)} items for "
                f"{len(indices)} indices. It must give a list with one example for each index."
            )
        if self.custom_collate is None and type(None) in (kinds := list(map(type, rows))):
            raise ValueError(
                f"Example {indices[kinds.index(type(None))]} of this {type(self.obj).__name__} is "
                "None, as those are that grain's filter leaves out. Take the filter out of the "
                "grain pipeline, and use jd.from_source(...).filter(predicate), which keeps the "
                "length exact."
            )
        return rows

    def _get(self, request: Request) -> Batch:
        if self.custom_collate is None:
            return super()._get(request)
        with self._turns.over(len(request)):
            # Even if the examples must be made one at a time, they are collated together.
            lists = serve(self, lambda part: self._examples(part.indices.tolist()), request)
            request.report.batchwise = True
            batch = self.custom_collate(list(chain.from_iterable(lists)))
            return adopt(batch, len(request), "The collate function")

    def read(self, request: Request) -> Batch:
        indices = request.indices.tolist()
        with self._turns.over(len(request)):
            parts = (indices[at : at + ROWS_AT_ONCE] for at in range(0, len(indices), ROWS_AT_ONCE))
            rows = chain.from_iterable(self._examples(part) for part in parts)
            if not self._collates:
                return Loose.of(rows, self._null_text)
            return collate(rows, request, self._as_text if self._null_text else None)

    @cached_property
    def _null_text(self) -> Unstacked | None:
        """The columns of a list of dicts that hold text and `None`s. A few rows could not tell."""
        rows = self.obj
        if type(rows) not in (list, tuple) or set(map(type, rows)) != {dict}:
            return None
        if type(None) not in map(type, chain.from_iterable(map(dict.values, rows))):
            return None
        kinds = {name: {type(row.get(name)) for row in rows} for name in rows[0]}
        nulls = {name: objects([None]) for name in kinds if kinds[name] in _TEXT_WITH_NULLS}
        return Unstacked(nulls) if nulls else None

    def _as_text(self, path: Any, values: list[Any]) -> Batch:
        return objects(values) if self._null_text and path in self._null_text.with_nulls else None

    def describe(self) -> str:
        return f"from_source({type(self.obj).__name__})"
