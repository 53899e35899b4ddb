"""About how much memory Parquet columns take once decoded. The order follows these numbers."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxdata.core.request import Request
from jaxdata.formats.arrow.columns import OBJECT_BYTES, ArrowColumn
from jaxdata.formats.parquet.cursors import Cursor, Undecodable
from jaxdata.formats.parquet.footers import INFLATED, VALUES, RowGroups
from jaxdata.formats.parquet.reader import PageReader
from jaxdata.indices import starts_of
from jaxdata.runtime.threads import ordered_map

_FIRST_ROWS = 256
_GROUPS_SAMPLED = 3
_SAMPLE_BYTES = 1 << 20
_MOST_SAMPLE_ROWS = 1 << 16
# Rows that take this much in the file, as images do, are costly to sample and seldom repeat.
_LARGE_ROW_BYTES = 16 << 10
_THREADS = 8


class Size(NamedTuple):
    nbytes: int
    # States of format 1 go by an estimate that missed most repeats.
    in_format_1: int


def sizes_of(columns: Sequence[ArrowColumn], groups: RowGroups) -> list[Size]:
    rows = int(groups.rows.sum())

    def size_of(place: int) -> Size:
        column = columns[place]
        inflated, values = groups.chunks[:, place, [INFLATED, VALUES]].sum(axis=0).tolist()
        if column.dtype != object:
            count = values if column.shape is None else rows * math.prod(column.shape)
            nbytes = count * column.dtype.itemsize + (column.shape is None) * rows * OBJECT_BYTES
            return Size(nbytes, nbytes)
        if inflated < 4 * values and (first := first_rows(column, groups)) is not None:
            inflated += column.content_bytes(first) * rows // len(first)
        repeated = _repeated_bytes(columns, place, groups) if rows and column.is_binary else 0
        return Size(*(each + values * OBJECT_BYTES for each in (max(inflated, repeated), inflated)))

    threads = _THREADS if any(file.distant for file in groups.files) else 1
    sizes = zip(columns, ordered_map(size_of, range(len(columns)), threads), strict=True)
    # Nor did they have the columns that come from folders.
    return [Size(size.nbytes, 0) if c.name in groups.partitions else size for c, size in sizes]


def _repeated_bytes(columns: Sequence[ArrowColumn], place: int, groups: RowGroups) -> int:
    """The size of the values that repeat an earlier one, which a dictionary keeps from the footer.

    Row groups are ranked by their bytes a row, and one from each third stands for that third.
    """
    column, total = columns[place], 0
    field = [n for n, each in enumerate(columns) if each.path[0] == column.path[0]]
    row_bytes = groups.chunks[:, field, INFLATED].sum(axis=1) // groups.rows + 1
    ranked = np.argsort(row_bytes, kind="stable")
    starts = starts_of(groups.rows[ranked])
    middles = (2 * np.arange(_GROUPS_SAMPLED) + 1) * starts[-1] // (2 * _GROUPS_SAMPLED)
    chosen, shares = np.unique(
        ranked[starts[1:].searchsorted(middles, "right")], return_counts=True
    )
    for group, share in zip(chosen.tolist(), shares.tolist(), strict=True):
        if row_bytes[group] > _LARGE_ROW_BYTES:
            continue
        rows = min(_SAMPLE_BYTES // int(row_bytes[group]), _MOST_SAMPLE_ROWS)
        sample = first_rows(column, groups, group, rows, as_dictionary=True)
        if sample is None:  # pyarrow cannot read the delta encodings as a dictionary.
            sample = first_rows(column, groups, group)
        if sample is not None:
            total += column.repeated_bytes(sample) * share * int(starts[-1]) // len(sample)
    return total // _GROUPS_SAMPLED


def first_rows(
    column: ArrowColumn,
    groups: RowGroups,
    group: int = 0,
    most: int = _FIRST_ROWS,
    as_dictionary: bool = False,
) -> Any:
    """Some rows of a column's field, or `None` if they are damaged, which a read will report."""
    rows = min(int(groups.rows[group]), most)
    cursor = Cursor(PageReader(groups), group, column.path[:1], rows, as_dictionary)
    try:
        return cursor.advance(rows, Request.direct([0])).column(column.path[0])
    except Undecodable:
        return None
