"""Datasets that read from another library's dataset."""

import io
import os
import tarfile
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import chain, islice
from typing import Any

import numpy as np

from jaxdata.core.batches import Batch, adopt
from jaxdata.core.collate import ROWS_AT_ONCE, collate
from jaxdata.core.request import Request
from jaxdata.core.source import ENDLESS, Source
from jaxdata.formats.arrays.source import from_arrays, loaded_class
from jaxdata.runtime.turns import Turns
from jaxdata.views.dataset import Dataset, SourceDataset

_MOST_ITEMS_SEARCHED = 16
# One for each source and each open file. A forked child must not inherit one that is held.
_locks: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
os.register_at_fork(after_in_child=_locks.clear)


def from_source(obj: Any, collate: Callable[[list[Any]], Any] | None = None) -> Dataset:
    """A dataset over anything with `__len__` and `__getitem__`, which threads may call at once.

    That covers lists, grain sources and `MapDataset`s, and PyTorch and Hugging Face datasets.
    Examples are stacked leaf by leaf, unless `collate` turns a list of them into a batch. A loader
    calls `collate` with this host's rows of one batch.
    """
    if not (hasattr(obj, "__len__") and hasattr(obj, "__getitem__")):
        raise TypeError(
            f"from_source needs an object with __len__ and __getitem__, not {type(obj).__name__}. "
            "To put an iterator's batches on devices, use jd.prefetch."
        )
    if isinstance(obj, str):
        raise TypeError(f"from_source needs examples, not the text {obj[:80]!r}. It opens no file.")
    if isinstance(obj, (loaded_class("pandas", "DataFrame"), loaded_class("pandas", "Series"))):
        obj = from_arrays(obj)  # their own indexing goes by label, not by position
    if isinstance(obj, Mapping) and 0 not in obj:
        raise TypeError(
            f"from_source needs numbered examples, but this {type(obj).__name__} has the keys "
            f"{list(obj)[:5]}. Pick one split of it, or give columns to jd.from_arrays."
        )
    if collate is None and (columnar := _without_examples(obj)) is not None:
        return columnar
    return SourceDataset(Foreign(obj, collate))


def _without_examples(obj: Any) -> Dataset | None:
    """The same rows, read a batch at a time, if `obj` is known to hold whole columns."""
    if isinstance(obj, Dataset):
        return obj
    is_tensor = isinstance(obj, loaded_class("torch", "Tensor"))
    if is_tensor or (isinstance(obj, np.ndarray) and obj.dtype != object):
        return from_arrays(obj)
    if _is_exactly(obj, "torch.utils.data", "TensorDataset"):
        return from_arrays(tuple(obj.tensors))
    if _is_exactly(obj, "torch.utils.data", "Subset"):
        return from_source(obj.dataset).subset(obj.indices)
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


def _open_files(obj: Any, levels: int = 3) -> list[Any]:
    """The files of `obj`, or of a dataset that it wraps, whose position threads would share."""
    if isinstance(obj, io.IOBase):
        return [obj] if not obj.closed and obj.readable() and obj.seekable() else []
    if isinstance(obj, tarfile.TarFile):
        return [obj]
    if not levels:
        return []
    if isinstance(obj, dict | list | tuple):
        parts = list(islice(obj.values() if isinstance(obj, dict) else obj, _MOST_ITEMS_SEARCHED))
    else:
        parts = list(getattr(obj, "__dict__", {}).values())
    return [file for part in parts for file in _open_files(part, levels - 1)]


class Foreign(Source):
    def __init__(self, obj: Any, custom_collate: Callable[[list[Any]], Any] | None) -> None:
        self.obj = obj
        self.custom_collate = custom_collate
        self._turns = Turns()
        # Known after a first read, since many datasets open their file only then.
        self._files: list[Any] | None = None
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

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_files": None}

    @contextmanager
    def _alone_on_its_files(self) -> Iterator[None]:
        with ExitStack() as held:
            if self._files is None:
                self._files = sorted(_open_files(self.obj), key=id) or None
            if self._files != []:
                held.enter_context(_locks.setdefault(self, threading.RLock()))
                if self._files == []:  # as the first read has just shown
                    held.close()
                for file in self._files or ():
                    held.enter_context(_locks.setdefault(file, threading.RLock()))
            yield
            if self._files is None:
                self._files = sorted(_open_files(self.obj), key=id)

    def _examples(self, indices: list[int]) -> list[Any]:
        obj = self.obj
        read_many = self._batched_read and getattr(obj, self._batched_read)
        with self._alone_on_its_files():
            rows = list(read_many(indices)) if read_many else [obj[index] for index in indices]
        if len(rows) != len(indices):
            raise ValueError(
                f"{type(obj).__name__}'s batched read gave {len(rows)} items for "
                f"{len(indices)} indices. It must give a list with one example for each index."
            )
        if self.custom_collate is None and type(None) in (kinds := list(map(type, rows))):
            raise ValueError(
                f"Example {indices[kinds.index(type(None))]} of this {type(obj).__name__} is None, "
                "as those are that grain's filter leaves out. Take the filter out of the grain "
                "pipeline, and use jd.from_source(...).filter(predicate), which keeps the length "
                "exact."
            )
        return rows

    def read(self, request: Request) -> Batch:
        indices = request.indices.tolist()
        with self._turns.over(len(request)):
            if self.custom_collate is not None:
                request.report.batchwise = True
                batch = self.custom_collate(self._examples(indices))
                return adopt(batch, len(request), "The collate function")
            parts = (indices[at : at + ROWS_AT_ONCE] for at in range(0, len(indices), ROWS_AT_ONCE))
            return collate(chain.from_iterable(self._examples(part) for part in parts), request)

    def describe(self) -> str:
        return f"from_source({type(self.obj).__name__})"
