"""`buckets`, and what a loader needs to know of them."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxdata.core.batches import Batch
from jaxdata.core.request import Request
from jaxdata.core.source import ENDLESS, Source, source_of, tree_of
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
from jaxdata.views.subset import Subset, draws_rows
from jaxdata.views.substitute import Substituting
from jaxdata.workers import workers_of
from jaxdata.workers.base import Workers

_MOST_BUCKETS = 255
_TO_SAMPLE = "Sample each shape's dataset, as in buckets([sample(short, ...), sample(long, ...)])."


def buckets(
    ds: Dataset | Iterable[Dataset],
    lengths: int | Sequence[int] | Mapping[str, Sequence[int]] | None = None,
    *,
    processes: int = 0,
    workers: Workers | None = None,
) -> "BucketedDataset":
    """Examples in buckets of one shape each. A loader takes each batch from one bucket.

    The loader's `batch_size` may then be a list with a size for each bucket. Maps, `select`,
    `filter` and subsets may follow.

    Args:
        ds: A dataset whose ragged columns are to be padded, as by `pad`. Or a list of datasets
            that have the same columns in different shapes, each of which is a bucket.
        lengths: The buckets' rising lengths, for all ragged columns or for some by name. An example
            goes to the first that fits it. A number chooses that many, for the least padding.
        processes: How many worker processes measure lengths that the format does not know.
        workers: `jd.Ray(n)`, to do that on a cluster.

    Returns:
        A dataset whose `lengths` and `counts` list each bucket's length and number of examples.

    Examples:
        >>> ds = jd.from_arrays({"tokens": [[1], [2, 3], [4, 5, 6, 7], [8, 9, 10]]})
        >>> bucketed = jd.buckets(ds, 2)
        >>> bucketed.lengths, bucketed.counts
        ([2, 4], [2, 2])
        >>> [batch["tokens"].tolist() for batch in jd.Loader(bucketed, [2, 1], sharding="host")]
        [[[4, 5, 6, 7]], [[1, 0], [2, 3]], [[8, 9, 10, 0]]]
    """
    if lengths is None:
        if isinstance(ds, Dataset):
            raise TypeError(
                "buckets needs lengths, as in buckets(ds, [128, 512]) or buckets(ds, 8)."
            )
        return BucketedDataset(_of_datasets(list(map(source_of, ds))))
    if isinstance(ds, list | tuple) and any(isinstance(each, Dataset) for each in ds):
        raise TypeError("With a list of datasets, each is a bucket, so leave lengths out.")
    source = source_of(ds)
    _check_mix(source)
    if draws_rows(source):
        raise ValueError(
            f"The rows of a sample change each epoch, as do their lengths. {_TO_SAMPLE}"
        )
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


def _check_mix(source: Source) -> None:
    """A loader takes a mix further in each epoch, but buckets hold the rows of its first."""
    if source.size == ENDLESS:
        raise ValueError("buckets cannot take an endless dataset. Give mix a length=.")
    if not (mix := source.mixture):
        return
    drawn, shares = mix.schedule.drawn(mix.size), mix.schedule.largest_shares
    for label, child, rows, share in zip(mix.labels, mix.children, drawn, shares, strict=True):
        if share and rows < child.size:
            raise ValueError(
                f"Buckets hold the same rows of a mix in every epoch, and length={mix.size} has "
                f"only the first {rows:,} of dataset {label!r}. Raise the length until it reaches "
                "every row. To use just these rows, pass mixed[:]."
            )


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
    for child in children:
        _check_mix(child)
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
        elif not _keeps_buckets(source):
            raise _taken_apart(source)
        source = next(filter(_has_buckets, source.children))
    return Bucketing(source, subsets)


def _keeps_buckets(source: Source) -> bool:
    """A cache stores rows by itself, and a stand-in may have the shape of another bucket."""
    is_rowwise = isinstance(source, View) and source.is_rowwise
    return is_rowwise and not isinstance(source, Stored | Substituting)


def _taken_apart(view: Source) -> ValueError:
    call = view.key()[0].rpartition("-")[0] if view.is_built_in else view.describe()
    if isinstance(view, Substituting):
        call = 'on_error="substitute"'
    advice = _TO_SAMPLE if call == "sample" else "Apply it first."
    return ValueError(
        f"{call} cannot follow jd.buckets, since it does not keep the buckets apart. {advice} "
        "Maps, select, filter and subsets may follow."
    )


def _has_buckets(source: Source) -> bool:
    return any(isinstance(node, ByLength | OfDatasets) for node in tree_of(source))
