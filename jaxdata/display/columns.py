"""The first rows of a batch by column, and its labels as text."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxdata.core.batches import Batch, column_name, fetched, is_plain_list, objects
from jaxdata.device.host_columns import MASK
from jaxdata.indices import Array
from jaxdata.rendering import brief

Columns: TypeAlias = dict[str, Array]


def by_name(batch: Batch) -> Columns:
    """The columns of a batch, with the rows that this host has."""
    leaves = jax.tree.leaves_with_path(batch, is_leaf=is_plain_list)
    return {column_name(path): _on_this_host(leaf) for path, leaf in leaves}


def as_batch(example: Any) -> Batch:
    return jax.tree.map(lambda leaf: objects([fetched(leaf)]), example, is_leaf=is_plain_list)


def first_rows(batch: Batch, count: int) -> Columns:
    """The first `count` rows of a batch, less padding and scalars."""
    columns = {name: array for name, array in by_name(batch).items() if array.ndim}
    lengths = {name: len(column) for name, column in columns.items()}
    if len(set(lengths.values())) != 1:
        raise ValueError(
            f"A batch has equally long columns, but these have the lengths {lengths}. "
            "To show one example, pass dataset[i : i + 1]."
        )
    real = columns.pop(MASK, np.ones(max(lengths.values()), bool))
    firsts = {name: column[np.flatnonzero(real)[:count]] for name, column in columns.items()}
    return {
        name: objects(map(_stacked, c)) if c.dtype == object else c for name, c in firsts.items()
    }


def _stacked(row: Any) -> Any:
    """A table gives a row's boxes, and other lists of lists, as an array of arrays."""
    items = row.tolist() if isinstance(row, np.ndarray) and row.dtype == object else []
    are_numbers = all(isinstance(item, np.ndarray) and item.dtype != object for item in items)
    return np.stack(items) if are_numbers and len({item.shape for item in items}) == 1 else row


def _on_this_host(column: Any) -> Array:
    if isinstance(column, list) and not all(map(np.isreal, column[:1])):
        return objects(column)
    if not isinstance(column, jax.Array) or column.is_fully_addressable or not column.ndim:
        return np.asarray(fetched(column))
    whole, held = np.zeros(column.shape, column.dtype), np.zeros(len(column), bool)
    for shard in column.addressable_shards:
        whole[shard.index], held[shard.index[0]] = fetched(shard.data), True
    return whole[held]


def label_column(columns: Columns) -> str | None:
    """The column named "label", or much like it, or else a tuple's only column of integers."""
    named = sorted(
        (name for name in columns if name.lower().endswith(("label", "labels"))), key=len
    )
    unnamed = [
        name
        for name, rows in columns.items()
        if rows.ndim == 1 and rows.dtype.kind in "iu" and name[-1:].isdigit()
    ]
    return named[0] if named else unnamed[0] if len(unnamed) == 1 else None


def class_name(label: Any, classes: Sequence[str] | None) -> str:
    """What to call a label, which may be a number, text, or a one-hot or mixed row."""
    if isinstance(label, str | bytes):
        return label if isinstance(label, str) else label.decode(errors="replace")
    if isinstance(label, np.ndarray) and label.size == 1:
        label = label.flat[0]
    if _is_distribution(label):
        weights = label.astype(np.float32)
        best = int(weights.argmax())
        return class_name(best, classes) + (f" {weights[best]:.0%}" if weights[best] < 1 else "")
    if classes is not None and isinstance(label, int | np.integer) and 0 <= label < len(classes):
        return str(classes[int(label)])
    return brief(label)


def _is_distribution(label: Any) -> bool:
    if not (isinstance(label, np.ndarray) and jnp.issubdtype(label.dtype, jnp.floating)):
        return False
    weights = label.astype(np.float32)
    return bool(label.ndim == 1 and abs(weights.sum() - 1) < 0.02 and weights.min() >= 0)


def cells(columns: Columns, label: str | None, classes: Sequence[str] | None) -> list[list[str]]:
    """A short text for each value, row by row. Labels get their class names."""

    def cell(name: str, value: Any) -> str:
        if name == label and classes is not None and isinstance(value, np.integer):
            called = class_name(value, classes)
            return called if called == str(value) else f"{value} ({brief(called)})"
        return brief(value)

    texts = [[cell(name, value) for value in rows] for name, rows in columns.items()]
    return [list(row) for row in zip(*texts, strict=True)]
