"""`buckets`, and what a loader needs to know of them."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxdata.core.batches import Batch
from jaxdata.core.request import Request
from jaxdata.core.source import Source, source_of, tree_of
from jaxdata.core.stored import Stored
from jaxdata.core.view import View, gather
from jaxdata.errors import whole_number
from jaxdata.hashing import digest
from jaxdata.indices import Array, Indices, group_rows, runs_at
from jaxdata.runtime.lazy import cached_property
from jaxdata.views.alike_lists import with_alike_lists
from jaxdata.views.buckets.lengths import best_borders, counts_in, longest_in, sorted_into
from jaxdata.views.combined import check_same_columns, common_classes
from jaxdata.views.concat import Concat
from jaxdata.views.dataset import Dataset, SourceDataset
from jaxdata.views.lengths import lengths_of, sequence_columns
from jaxdata.views.pad import Padded
from jaxdata.views.subset import Subset
from jaxdata.workers import workers_of
from jaxdata.workers.base import Workers

_MOST_BUCKETS = 255


def buckets(
    ds: Dataset | Iterable[Dataset],
    lengths: int | Sequence[int] | Mapping[str, Sequence[int]] | None = None,
    *,
    processes: int = 0,
    workers: Workers | None = None,
) -> "BucketedDataset":
    """Examples in buckets of one shape each. A loader takes each batch from one bucket.

    Args:
        ds: A dataset whose ragged columns are to be padded, as by `pad`. Or a list of datasets
            that have the same columns in different shapes, each of which is a bucket.
        lengths: The buckets' rising lengths, for all ragged columns or for some by name. An example
            goes to the first that fits it. A number chooses that many, for the least padding.
        processes: How many worker processes measure lengths that the format does not know.
        workers: `jd.Ray(n)`, to do that on a cluster.
    """
    if not isinstance(ds, Dataset):
        if lengths is not None:
            raise TypeError("With a list of datasets, each is a bucket, so leave lengths out.")
        return BucketedDataset(_of_datasets(list(map(source_of, ds))))
    if lengths is None:
        raise TypeError("buckets needs lengths, as in buckets(ds, [128, 512]) or buckets(ds, 8).")
    source = source_of(ds)
    if not source.size:
        raise ValueError("The dataset is empty. Check its files, and any slice or filter.")
    names = list(lengths) if isinstance(lengths, Mapping) else sequence_columns(source)
    if not names:
        raise ValueError(
            "buckets found no ragged column of numbers. Make one with jd.tokenize, or name the "
            'columns, as in buckets(ds, {"tokens": [128, 512]}).'
        )
    given = _checked_borders(lengths, names)
    known = lengths_of(source, names, workers_of(processes, workers), "buckets")
    if isinstance(given, int):
        longest = known.max(axis=0, keepdims=True) if len(known) > 1 else known
        chosen = best_borders(longest[0], given)
        numbers = sorted_into(longest, chosen[None])
        borders = longest_in(numbers, known, len(chosen))
    else:
        numbers, borders = sorted_into(known, given), given
        _refuse_overlong(source, names, known, borders)
    return BucketedDataset(
        ByLength(source, numbers, dict(zip(names, borders.tolist(), strict=True)))
    )


def _checked_borders(lengths: Any, names: list[str]) -> int | Array:
    """How many buckets to choose, or a line of lengths for each column."""
    if not (isinstance(lengths, Mapping) or np.ndim(lengths)):
        return _checked_count(whole_number("The number of buckets", lengths, 1))
    lines = [lengths[name] if isinstance(lengths, Mapping) else lengths for name in names]
    if not all(np.ndim(line) == 1 and len(line) == len(lines[0]) > 0 for line in lines):
        raise ValueError(f"lengths needs one length a bucket for each column, not {lengths}.")
    borders = np.array([[whole_number("A bucket's length", n, 1) for n in line] for line in lines])
    if (np.diff(borders) < 0).any() or not np.diff(borders).any(axis=0).all():
        raise ValueError(f"lengths must rise from each bucket to the next, unlike {lengths}.")
    _checked_count(borders.shape[1])
    return borders


def _checked_count(count: int) -> int:
    if count > _MOST_BUCKETS:
        raise ValueError(
            f"{count} buckets are too many, since a step is compiled for each. "
            f"Use at most {_MOST_BUCKETS}."
        )
    return count


def _refuse_overlong(source: Source, names: list[str], known: Array, borders: Array) -> None:
    for name, lengths, last in zip(names, known, borders[:, -1].tolist(), strict=True):
        if (longest := int(lengths.max())) > last:
            first = int((overlong := lengths > last).argmax())
            file, record = source.locate(first)
            raise ValueError(
                f"{np.count_nonzero(overlong):,} of {source.size:,} examples are longer in column "
                f"{name!r} than the last bucket, {last:,}. The first is example {first}"
                f"{f' ({file}, record {record})' * bool(file)}, and the longest is {longest:,} "
                "long. Add a longer bucket, or cut or drop them with map or filter."
            )


def _of_datasets(children: list[Source]) -> "OfDatasets":
    _checked_count(len(children))
    if any(map(_has_buckets, children)):
        raise ValueError("A bucket cannot have buckets of its own. List each shape's dataset.")
    whole = OfDatasets(with_alike_lists(children))
    check_same_columns(whole.children, any_length=True, any_shape=True)
    whole.classes = common_classes(whole.children)
    return whole


class BucketedDataset(SourceDataset):
    """What `buckets` returns."""

    source: "ByLength | OfDatasets"

    @property
    def counts(self) -> list[int]:
        """How many examples each bucket has."""
        return Bucketing(self.source, []).counts

    @property
    def lengths(self) -> list[int]:
        """Each bucket's length, in its longest column."""
        if isinstance(self.source, OfDatasets):
            raise AttributeError("These buckets are datasets, which have no lengths.")
        return list(map(max, zip(*self.source.widths.values(), strict=True)))


class ByLength(View):
    """The child's rows, each padded to the `widths` of its bucket."""

    mixture = None

    def __init__(self, child: Source, numbers: Array, widths: dict[str, list[int]]) -> None:
        super().__init__([Padded(child, {name: max(line) for name, line in widths.items()})])
        self.numbers, self.widths = numbers, widths
        self.count = len(next(iter(widths.values())))

    def key(self) -> tuple[Any, ...]:
        return "buckets-1", self.widths, self.digest

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.numbers.data).hexdigest()[:16]

    def buckets_at(self, indices: Indices) -> Array:
        return self.numbers.take(indices)

    @cached_property
    def _padded(self) -> list[Source]:
        if not isinstance(child := self.child, Padded):  # `select` has left those columns out.
            return [child] * self.count
        twins = [child.copied() for _ in range(self.count)]
        for number, twin in enumerate(twins):
            twin.widths = {name: self.widths[name][number] for name in child.widths}
        return list(twins)

    def read(self, request: Request) -> Batch:
        numbers = self.buckets_at(request.indices)
        if (numbers == numbers[0]).all():
            return self._padded[numbers[0]].get(request)
        parts = [(self._padded[n], request.take(rows)) for n, rows in group_rows(numbers)]
        return gather(parts, request)

    @cached_property
    def spec(self) -> Any:
        return self._padded[self.numbers[0]].spec

    def needed_columns(self, columns: Sequence[str]) -> Sequence[str]:
        return columns

    def describe(self) -> str:
        return f"{self.count} buckets of {self.child.describe().removeprefix('pad of ')}"


class OfDatasets(Concat):
    """Each child is a bucket."""

    _merged = None

    def key(self) -> tuple[Any, ...]:
        return ("buckets of datasets-1",)

    @property
    def count(self) -> int:
        return len(self.children)

    @property
    def digest(self) -> str:
        return digest(self.starts)

    def buckets_at(self, indices: Indices) -> Array:
        return runs_at(self.starts, indices).astype(np.uint8)

    def describe(self) -> str:
        return f"{self.count} buckets"


class Bucketing:
    """Which bucket each row of a dataset is in. `subsets` lie above `base`, outermost first."""

    def __init__(self, base: ByLength | OfDatasets, subsets: list[Subset]) -> None:
        self._base, self._subsets = base, subsets

    @property
    def digest(self) -> str:
        return self._base.digest

    def buckets_at(self, indices: Indices) -> Array:
        for subset in self._subsets:
            [(indices, _, _)] = subset.route(indices)
        return self._base.buckets_at(indices)

    @cached_property
    def counts(self) -> list[int]:
        size = (self._subsets[0] if self._subsets else self._base).size
        return counts_in(self.buckets_at, size, self._base.count)


def bucketing_of(source: Source) -> Bucketing | None:
    """Raises if a view has taken a dataset's buckets apart."""
    subsets = []
    while not isinstance(source, ByLength | OfDatasets):
        if not _has_buckets(source):
            return None
        if isinstance(source, Subset):
            subsets.append(source)
        elif isinstance(source, Stored) or not (isinstance(source, View) and source.is_rowwise):
            step = source.key()[0].rpartition("-")[0] if source.is_built_in else source.describe()
            raise ValueError(
                f"{step} cannot follow jd.buckets, since it does not keep the buckets apart. "
                "Apply it first. Maps, select, filter and subsets may follow."
            )
        source = next(filter(_has_buckets, source.children))
    return Bucketing(source, subsets)


def _has_buckets(source: Source) -> bool:
    return any(isinstance(node, ByLength | OfDatasets) for node in tree_of(source))
