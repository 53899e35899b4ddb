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
from jaxdata.core.source import ENDLESS, Source, first_location, source_of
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
from jaxdata.views.text_keys import with_text_keys
from jaxdata.views.unnest.source import unnested
from jaxdata.views.wrapper import Wrapper
from jaxdata.workers import workers_of
from jaxdata.workers.base import Workers

_ROWS_PER_READ = 64


class Dataset(ABC):
    """Examples that can be read by index. Immutable and picklable.

    `ds[i]` is an example, `ds[a:b]` is a lazy view, and a `for` loop gives each example in turn.

    A subclass writes `__len__` and `get_batch`, which several threads may call at once. It may
    also set `classes` and `blocks`, and override `locate`. `Source` and `View` offer more.

    Examples:
        >>> ds = jd.from_arrays({"x": np.arange(10)})
        >>> len(ds[2:5]), int(ds[-1]["x"])
        (3, 9)
    """

    #: The names of the labels, if they have any.
    classes: Sequence[str] | None = None

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def get_batch(self, indices: Any) -> Batch:
        """Some rows, stacked: a pytree of numpy arrays with one row for each index.

        Args:
            indices: A flat list or array of integers, in any order. They may repeat.
        """

    @cached_property
    def spec(self) -> Any:
        """One example's shapes and dtypes, as `jax.ShapeDtypeStruct`s."""
        return source_of(self).spec

    @cached_property
    def blocks(self) -> Blocks:
        """The runs of rows that are cheap to read together."""
        return Blocks.even(len(self))

    def locate(self, index: int) -> Location:
        """The file and the record behind a row, or the first of those that it is made from.

        Args:
            index: The row.
        """
        source = self._as_source()
        if isinstance(source, _Subclass) and source.obj is self:  # An override may call this.
            source.locates_by_reading = True
        return first_location(source, _checked_index(index, source.size))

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
        """Some of the rows, as a lazy view.

        Args:
            indices: The rows, in the order wanted. They may repeat.
        """
        source = source_of(self)
        return SourceDataset(Subset(source, _checked_indices(indices, source.size)))

    def split(
        self, fractions: Sequence[float], seed: int = 0, *, stratify: str | None = None
    ) -> list["Dataset"]:
        """Random parts that share no row, each in source order.

        Args:
            fractions: The parts' shares, which add up to 1, or their row counts.
            seed: Decides which rows go where.
            stratify: A column, which is read now. Each part has each of its values in proportion.

        Examples:
            >>> train, valid = jd.from_arrays(np.arange(100)).split([0.9, 0.1])
            >>> len(train), len(valid)
            (90, 10)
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
        """Only some columns. A format decodes no others.

        Args:
            *columns: Their names. A nested one goes by its full name, such as "steps/action".
        """
        if not columns or not all(isinstance(name, str) for name in columns):
            raise TypeError(f'select takes names, as in select("image", "label"), not {columns}.')
        return SourceDataset(Select(with_text_keys(source_of(self), columns), columns))

    def with_classes(self, classes: Sequence[str] | None) -> "Dataset":
        """The same rows, with other names for the labels. No label changes.

        Args:
            classes: The name of each label, or `None` to drop the names.
        """
        return SourceDataset(Named(source_of(self), classes))

    def encode(self, column: str, classes: Iterable[Any] | None = None) -> "Dataset":
        """A column of names as int32 labels, which are places in the result's `classes`.

        Args:
            column: The column of names.
            classes: The names in the order of their labels. By default the column is read now,
                and they are its distinct values, sorted.

        Examples:
            >>> pets = jd.from_arrays({"label": ["dog", "cat", "dog"]}).encode("label")
            >>> pets.classes, pets.to_numpy()["label"].tolist()
            (('cat', 'dog'), [1, 0, 1])
        """
        return SourceDataset(encoded(source_of(self), column, classes))

    def unnest(self, column: str, id_column: str | None = None) -> "Dataset":
        """Each element of a column's sequences as a row, such as the steps of an episode.

        Columns keep their names and lose their first axis. All other columns are repeated.

        Args:
            column: A column of sequences, or a dict of such that are equally long in each row.
            id_column: Names a new column, which holds the number of the row that each came from.
                `jd.windows` takes it as `within`.

        Examples:
            >>> episodes = jd.from_arrays({"reward": [[1, 2], [3]], "task": [7, 8]})
            >>> steps = episodes.unnest("reward", id_column="episode").to_numpy()
            >>> [steps[name].tolist() for name in ("reward", "task", "episode")]
            [[1, 2, 3], [7, 7, 8], [0, 0, 1]]
        """
        return SourceDataset(unnested(source_of(self), column, id_column))

    def map(self, fn: Callable[[Any], Any], *, on_error: OnError = "raise") -> "Dataset":
        """Applies a function to each example as it is read.

        Args:
            fn: Takes an example, which it may change, and returns the new one.
            on_error: With "substitute", the first good row stands in for each on which `fn` fails.
                Trouble with the network, the disk or memory raises all the same.

        Examples:
            >>> jd.from_source(["1.5", "2"]).map(float).to_numpy().tolist()
            [1.5, 2.0]
        """
        return SourceDataset(with_map_policy(Map(source_of(self), fn), on_error))

    def map_batch(self, fn: Callable[[Any], Any]) -> "Dataset":
        """Applies a function to several rows at a time, as they are read.

        They are not a batch, and may be more or fewer. So each row of the result must depend on
        that row alone, which is spot-checked. Work across rows belongs in the loader's `transform`.

        Args:
            fn: Takes a pytree of arrays, and returns one with as many rows.

        Examples:
            >>> jd.from_arrays(np.arange(3)).map_batch(np.square).to_numpy().tolist()
            [0, 1, 4]
        """
        return SourceDataset(MapBatch(source_of(self), fn))

    def random_map(
        self, fn: Callable[[Any, np.random.Generator], Any], *, on_error: OnError = "raise"
    ) -> "Dataset":
        """Applies a function to each example and a random generator of its own.

        Args:
            fn: Takes an example and a numpy `Generator`, which follows the loader's seed, the
                epoch and the index. Outside a loader, seed and epoch are 0.
            on_error: With "substitute", the first good row stands in for each on which `fn` fails.
                Trouble with the network, the disk or memory raises all the same.

        Examples:
            >>> noisy = jd.from_arrays(np.zeros(4)).random_map(lambda x, rng: x + rng.normal())
            >>> bool(noisy[0] == noisy[0] != noisy[1])
            True
        """
        return SourceDataset(with_map_policy(RandomMap(source_of(self), fn), on_error))

    def filter(
        self, predicate: Callable[[Any], Any], *, processes: int = 0, workers: Workers | None = None
    ) -> "Dataset":
        """The examples that a function accepts, in order. It runs now, so the length is exact.

        Args:
            predicate: Takes an example, and returns whether to keep it.
            processes: How many worker processes do the work. With 0, this process's threads do.
            workers: Workers on other machines, such as `jd.Ray(8)`, in place of `processes`.

        Examples:
            >>> jd.from_arrays(np.arange(6)).filter(lambda x: x % 2).to_numpy().tolist()
            [1, 3, 5]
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
        """The same rows, computed now and kept.

        A cache at a path is used again by any process that has the same data and functions.

        Args:
            path: A folder, on a disk or in a bucket. Without it the rows are kept in memory.
            key: Makes the cache the folder `path/key`. Only the data is then checked, so change
                the key when you change a function.
            processes: How many worker processes do the work. With 0, this process's threads do.
            workers: Workers on other machines, such as `jd.Ray(8)`, in place of `processes`.
            storage_options: Settings for the file system behind a URL.

        Examples:
            >>> sizes = jd.from_source(["one", "three"]).map(len).cache("caches", key="sizes-v1")
            >>> sizes.to_numpy().tolist()
            [3, 5]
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


def concat(datasets: Iterable[Dataset]) -> Dataset:
    """The rows of each dataset, one dataset after another.

    Args:
        datasets: They have the same columns, and give no label two names.

    Examples:
        >>> ds = jd.from_arrays(np.arange(4))
        >>> jd.concat([ds[2:], ds[:2]]).to_numpy().tolist()
        [2, 3, 0, 1]
    """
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
