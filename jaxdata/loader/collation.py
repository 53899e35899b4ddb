"""`collate=` and `groups=`: batches that a user's function makes from lists of examples."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jaxdata.core.batches import Batch, adopted, column_name, plain
from jaxdata.core.examples import examples_in
from jaxdata.errors import whole_number
from jaxdata.indices import Indices, ranges
from jaxdata.runtime.turns import Turns


class Collation:
    """Makes a step's rows into a stack of results, one for each group, or one without groups."""

    def __init__(self, function: Callable[[list[Any]], Any], groups: int | None) -> None:
        if not callable(function):
            raise TypeError(f"collate must be a function of a list of examples, not {function!r}.")
        self.function = function
        self.groups = None if groups is None else whole_number("groups", groups, 1)
        self._turns = Turns()

    def group_size(self, height: int) -> int:
        return height // (self.groups or 1)

    def rows_of(self, groups: Indices, height: int) -> Indices:
        size = self.group_size(height)
        return ranges(groups * size, np.full(len(groups), size))

    def __call__(self, batch: Batch, height: int) -> Batch:
        """Takes the rows that this host has of a batch of `height`."""
        examples, size = list(examples_in(plain(batch))), self.group_size(height)
        with self._turns.over(len(examples)):
            results = list(self._results(examples, size))
        structure: Any = jax.tree.structure(results[0])
        if not structure.num_leaves:
            raise ValueError(f"The collate function returned {results[0]!r}, which holds no value.")
        for result in results[1:]:
            if structure != (other := jax.tree.structure(result)):
                raise ValueError(
                    f"The collate function returned {structure} for one group and {other} for "
                    "another. The groups are stacked, so give all the same keys."
                )
        return jax.tree.map_with_path(_stacked, *results)

    def _results(self, examples: list[Any], size: int) -> Iterator[Batch]:
        for start in range(0, len(examples), size):
            yield adopted(self.function(examples[start : start + size]))


def _stacked(path: Any, first: Any, *others: Any) -> Any:
    for other in others:
        if (other.shape, other.dtype) != (first.shape, first.dtype):
            raise ValueError(
                f"The collate function returned {column_name(path)!r} as {first.dtype}"
                f"{list(first.shape)} for one group and {other.dtype}{list(other.shape)} for "
                "another. The groups are stacked, so pad each to one fixed size."
            )
    return np.stack([first, *others]) if others else np.asarray(first)[None]
