"""`Dataset`, the face that users see of a `Source`."""

import math
import operator
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, overload

import numpy as np
from numpy.typing import ArrayLike

from jaxdata.core.batches import Batch, adopt, blank, fetched, plain
from jaxdata.core.blame import Location
from jaxdata.core.blocks import Blocks
from jaxdata.core.examples import examples_in
from jaxdata.core.nested_reads import serving
from jaxdata.core.request import Request
from jaxdata.core.source import ENDLESS, Source, source_of
from jaxdata.core.view import Select
from jaxdata.errors import whole_number
from jaxdata.hashing import derive, permutation
from jaxdata.indices import Indices
from jaxdata.rendering import html_facts
from jaxdata.runtime.lazy import cached_property
from jaxdata.storage.file import StorageOptions
from jaxdata.views.alike_lists import with_alike_lists
from jaxdata.views.cache.build import cached
from jaxdata.views.classes import encoded, stratified
from jaxdata.views.combined import Named, check_same_columns, common_classes
from jaxdata.views.concat import Concat
from jaxdata.views.filter import filtered
from jaxdata.views.lenient_maps import with_map_policy
from jaxdata.views.maps import Map, MapBatch, RandomMap, for_examples
from jaxdata.views.subset import Subset, draws_rows
from jaxdata.views.substitute import OnError
from jaxdata.views.summary import facts_of, size_of
from jaxdata.views.unnest.source import unnested
from jaxdata.views.wrapper import Wrapper
from jaxdata.workers import workers_of
from jaxdata.workers.base import Workers

_ROWS_PER_READ = 64


class Dataset(ABC):
    """Examples that can be read by index. Immutable and picklable.

    A subclass writes `__len__` and `get_batch`, which several threads may call at once. It may
    also set `classes` and `blocks`, and override `locate`. `Source` and `View` offer more.
    """

    #: The names of the labels, if they have any.
    classes: Sequence[str] | None = None

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def get_batch(self, indices: Any) -> Batch:
        """A pytree of numpy arrays with one row for each index."""

    @cached_property
    def spec(self) -> Any:
        """One example's shapes and dtypes, as `jax.ShapeDtypeStruct`s."""
        return source_of(self).spec

    @cached_property
    def blocks(self) -> Blocks:
        """The runs of rows that are cheap to read together."""
        return Blocks.even(len(self))

    def locate(self, index: int) -> Location:
        """The file and the record behind a row."""
        request, own = Request.direct([_checked_index(index, len(self))]), _Subclass(self)
        source, first = own.traced(request)[0]
        return Location(None, first) if source is own else source.locate(first)

    def _as_source(self) -> Source:
        return _Subclass(self)

    @property
    def _example_source(self) -> Source:
        return self._as_source()

    @overload
    def __getitem__(self, key: slice) -> "Dataset": ...
    @overload
    def __getitem__(self, key: int) -> Any: ...
    def __getitem__(self, key: int | slice) -> Any:
        """One example, or for a slice a lazy view."""
        if isinstance(key, slice):
            source = self._as_source()
            return SourceDataset(Subset(source, range(source.size)[key]))
        source = self._example_source
        index = _checked_index(key, source.size)
        is_traced = (outer := serving.get()) is not None and outer.is_traced
        return Source.example(source, index) if is_traced else source.example(index)

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        """Several examples from one read. PyTorch looks for this name."""
        source = self._example_source
        rows = _checked_indices(indices, source.size)
        return list(examples_in(plain(source.get_directly(rows)))) if len(rows) else []

    def _getitems(self, indices: Sequence[int]) -> list[Any]:
        """The name that grain looks for."""
        return self.__getitems__(indices)

    def __iter__(self) -> Iterator[Any]:
        size = source_of(self).size
        for start in range(0, size, _ROWS_PER_READ):
            yield from self.__getitems__(range(start, min(start + _ROWS_PER_READ, size)))

    def __repr__(self) -> str:
        source = source_of(self)
        return f"<Dataset {source.describe()}, {size_of(source)}>"

    def _repr_html_(self) -> str:
        return html_facts("Dataset", facts_of(source_of(self)))

    def to_numpy(self) -> Batch:
        """All rows, as one batch."""
        return _read(source_of(self), np.arange(len(self)))

    def subset(self, indices: ArrayLike) -> "Dataset":
        """The rows at `indices`, in that order."""
        source = source_of(self)
        return SourceDataset(Subset(source, _checked_indices(indices, source.size)))

    def split(
        self, fractions: Sequence[float], seed: int = 0, *, stratify: str | None = None
    ) -> list["Dataset"]:
        """Random parts that share no row, each in source order.

        `fractions` add up to 1, or are row counts that add up to the length. With `stratify`, the
        name of a column, which is read now, each part has each of its values in proportion.
        """
        if draws_rows(source_of(self)):
            raise ValueError(
                "The parts of a sample would share records. Split first, and sample the part "
                "that is for training."
            )
        size = len(self)
        total = sum(fractions)
        counts = total == size and all(part == int(part) for part in fractions)
        if not (counts or math.isclose(total, 1)) or min(fractions, default=-1) < 0:
            raise ValueError(
                f"split needs fractions that add up to 1, such as [0.9, 0.1], or row counts that "
                f"add up to {size}, and none negative. It got {list(fractions)}."
            )
        cuts = np.rint(np.cumsum(fractions[:-1]) * (1 if counts else size)).astype(np.int64)
        order = permutation(derive("split", whole_number("seed", seed)), size)
        parts = np.split(order, cuts)
        if stratify is not None:
            parts = stratified(source_of(self), stratify, order, list(map(len, parts)))
        return [self.subset(np.sort(part)) for part in parts]

    def select(self, *columns: str) -> "Dataset":
        """Only these columns, or nested ones such as "steps/action". No others are decoded."""
        if not columns or not all(isinstance(name, str) for name in columns):
            raise TypeError(f'select takes names, as in select("image", "label"), not {columns}.')
        return SourceDataset(Select(source_of(self), columns))

    def with_classes(self, classes: Sequence[str] | None) -> "Dataset":
        """The same rows, with these names for the labels. No label changes."""
        return SourceDataset(Named(source_of(self), classes))

    def encode(self, column: str, classes: Iterable[Any] | None = None) -> "Dataset":
        """The names in `column` as int32 labels, which are places in the result's `classes`.

        By default those are the column's distinct values, sorted, and it is read now to find them.
        """
        return SourceDataset(encoded(source_of(self), column, classes))

    def unnest(self, column: str, id_column: str | None = None) -> "Dataset":
        """Each element of the sequences in `column` as a row, such as the steps of an episode.

        `id_column` names a new column, which holds the number of the row that each came from.
        """
        return SourceDataset(unnested(source_of(self), column, id_column))

    def map(self, fn: Callable[[Any], Any], *, on_error: OnError = "raise") -> "Dataset":
        """Applies `fn` to each example as it is read.

        With `on_error="substitute"`, the first good row stands in for each on which `fn` fails.
        Trouble with the network, the disk or memory raises all the same.
        """
        return SourceDataset(with_map_policy(Map(source_of(self), fn), on_error))

    def map_batch(self, fn: Callable[[Any], Any]) -> "Dataset":
        """Applies `fn` to several rows at a time, as they are read.

        They are not a batch, and may be more or fewer. So each row of the result must depend on
        that row alone, which is spot-checked. Work across rows belongs in the loader's `transform`.
        """
        return SourceDataset(MapBatch(source_of(self), fn))

    def random_map(
        self, fn: Callable[[Any, np.random.Generator], Any], *, on_error: OnError = "raise"
    ) -> "Dataset":
        """Applies `fn(example, rng)`, where `rng` depends on the seed, the epoch and the index.

        `on_error` is as for `map`.
        """
        return SourceDataset(with_map_policy(RandomMap(source_of(self), fn), on_error))

    def filter(
        self, predicate: Callable[[Any], Any], *, processes: int = 0, workers: Workers | None = None
    ) -> "Dataset":
        """The examples that `predicate` accepts, in order. It runs now, once for each example.

        `processes` and `workers` are as for a `Loader`.
        """
        return SourceDataset(filtered(source_of(self), predicate, workers_of(processes, workers)))

    def cache(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        key: str | None = None,
        processes: int = 0,
        workers: Workers | None = None,
        storage_options: StorageOptions = None,
    ) -> "Dataset":
        """The same rows, computed now and kept: in memory, or in the folder or bucket `path`.

        What is there is used again by any process that has the same data and functions. With
        `key`, the cache is the folder `path/key`, and only the data is checked. `processes` and
        `workers` are as for a `Loader`.
        """
        helpers = workers_of(processes, workers)
        return SourceDataset(cached(source_of(self), path, key, helpers, storage_options))


class SourceDataset(Dataset):
    """The dataset that reads from a `Source`."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.classes = source.classes

    def __len__(self) -> int:
        if self.source.size == ENDLESS:
            raise TypeError("This dataset is endless. Give mix a length=, or take a slice.")
        return self.source.size

    def _as_source(self) -> Source:
        return self.source

    @cached_property
    def _example_source(self) -> Source:
        return for_examples(self.source)

    def __bool__(self) -> bool:
        return self.source.size > 0

    def get_batch(self, indices: Any) -> Batch:
        return _read(self.source, indices)

    @cached_property
    def blocks(self) -> Blocks:
        return self.source.blocks

    def locate(self, index: int) -> Location:
        request = Request.direct([_checked_index(index, self.source.size)])
        return self.source.locations(request)[0][0]


def concat(datasets: Iterable[Dataset]) -> Dataset:
    """The rows of each dataset, one dataset after another. All must have the same columns."""
    if isinstance(datasets, Dataset):
        raise TypeError("concat takes a list of datasets, as in concat([first, second]).")
    whole = Concat(with_alike_lists([source_of(dataset) for dataset in datasets]))
    # A spec may come from one example, and sequences vary in length until they are packed.
    check_same_columns(whole.children, any_length=True)
    whole.classes = common_classes(whole.children)
    return SourceDataset(whole)


class _Subclass(Wrapper):
    """The source that reads from a user's subclass of `Dataset`."""

    obj: Dataset

    def __init__(self, dataset: Dataset) -> None:
        self.obj = dataset
        self.size = len(dataset)
        self.classes = None if dataset.classes is None else tuple(dataset.classes)
        self.locates_by_reading = type(dataset).locate is Dataset.locate

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Subclass) and other.obj is self.obj

    def __hash__(self) -> int:
        return id(vars(self).get("obj"))

    def key(self) -> tuple[Any, ...]:
        return "subclass-1", self.obj

    def read(self, request: Request) -> Batch:
        batch = self.obj.get_batch(request.indices.copy())
        return adopt(batch, len(request), f"{self.describe()}.get_batch")

    @cached_property
    def blocks(self) -> Blocks:
        return self.obj.blocks

    def locate(self, index: int) -> Location:
        return super().locate(index) if self.locates_by_reading else self.obj.locate(index)

    def describe(self) -> str:
        return type(self.obj).__name__


def _read(source: Source, indices: ArrayLike) -> Batch:
    rows = _checked_indices(indices, source.size)
    if not len(rows):
        return blank(source.spec, 0)
    return plain(source.get_directly(rows))


def _checked_index(index: int, size: int) -> int:
    try:
        number = operator.index(index)
    except TypeError:
        raise TypeError(
            f"An index must be an integer, not {type(index).__name__}. "
            "Use get_batch or subset for several rows, and select for columns."
        ) from None
    if not -size <= number < size:
        raise IndexError(f"Index {number} is out of range for a dataset of {size} examples.")
    return number % size


def _checked_indices(indices: ArrayLike, size: int) -> Indices:
    rows = np.asarray(fetched(indices))
    if rows.ndim != 1 or (rows.size and rows.dtype.kind not in "iu"):
        raise TypeError(
            f"Indices must be a flat list of integers, not {rows.dtype} of shape {rows.shape}. "
            "Turn a mask into indices with np.flatnonzero."
        )
    if not rows.size:
        return rows.astype(np.int64)
    lowest = rows.item(rows.argmin())  # min() takes several times as long on a few rows
    _checked_index(lowest, size)
    _checked_index(rows.item(rows.argmax()), size)
    return rows.astype(np.int64) % size if lowest < 0 else rows.astype(np.int64)
