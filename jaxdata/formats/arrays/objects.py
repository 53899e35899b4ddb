"""Columns in which pandas or numpy has wrapped numbers, as the arrays that a device can hold."""

from collections.abc import Collection
from typing import Any

import numpy as np

from jaxdata.core.batches import Batch, objects
from jaxdata.indices import Array

_WHOLE = (int, np.integer, np.bool_)
_NUMBERS = (*_WHOLE, float, complex, np.inexact)


def from_series(name: str, series: Any) -> Batch:
    """A pandas column's values. Left to itself, pandas makes floats of integers that have gaps."""
    dtype = series.dtype
    if hasattr(dtype, "categories"):
        dtype = dtype.categories.dtype
    # Nullable, Arrow and sparse dtypes each name the numpy one in their own way.
    dtype = dtype.subtype if hasattr(dtype, "fill_value") else getattr(dtype, "numpy_dtype", dtype)
    if not isinstance(dtype, np.dtype) or dtype.kind in "OSUT":
        return from_cells(name, series.to_numpy(object, copy=True, na_value=None))
    if dtype.kind in "biu" and series.hasnans:
        raise _missing(name, series.isna().to_numpy())
    if dtype.kind == "f" and not isinstance(series.dtype, np.dtype):
        return series.to_numpy(dtype, na_value=np.nan)
    return series.to_numpy(dtype)


def from_cells(name: str, cells: Array) -> Batch:
    """Cells may hold arrays, as embeddings are kept, or the dicts of a struct."""
    kinds = set(map(type, cells))
    if kinds == {dict} and cells[0] and all(cell.keys() == cells[0].keys() for cell in cells):
        return {
            key: from_cells(f"{name}/{key}", objects(cell[key] for cell in cells))
            for key in cells[0]
        }
    present = [cell for cell in cells if cell is not None] if type(None) in kinds else cells
    rows = _as_arrays(present) if kinds & {np.ndarray, list, tuple} else None
    if rows is None:
        return unwrapped(name, cells)
    if len(rows) < len(cells):
        raise _missing(name, objects(cell is None for cell in cells))
    # An empty list comes as floats, whatever the other rows hold.
    dtype = np.result_type(*({row.dtype for row in rows if row.size} or {rows[0].dtype}))
    if len({row.shape for row in rows}) == 1:
        return np.array(rows, dtype)
    return objects(row.astype(dtype, copy=False) for row in rows)


def _as_arrays(cells: Collection[Any]) -> list[Array] | None:
    """Each cell as an array of numbers, if all are."""
    rows = []
    for cell in cells:
        # Arrow gives pandas a matrix as an array of arrays.
        is_nested = isinstance(cell, np.ndarray) and cell.dtype == object
        try:
            rows.append(np.asarray(cell.tolist() if is_nested else cell))
        except ValueError:
            return None
        if rows[-1].dtype.kind not in "biufc" or not rows[-1].ndim:
            return None
    return rows if any(row.size for row in rows) else None


def unwrapped(name: str, cells: Array) -> Array:
    """An array of objects as numbers, if that is what it holds. A missing float is NaN."""
    kinds = set(map(type, cells.flat))
    present = kinds - {type(None)}
    if present and all(issubclass(kind, _NUMBERS) for kind in present):
        is_whole = all(issubclass(kind, _WHOLE) for kind in present)
        gaps = np.equal(cells, None)  # type: ignore[call-overload]
        if is_whole and gaps.any():
            raise _missing(name, gaps)
        values = np.array(np.where(gaps, np.nan, cells).tolist())
        if values.dtype.kind in ("biu" if is_whole else "fc"):
            return values
    return cells


def _missing(name: str, gaps: Array) -> ValueError:
    rows = np.nonzero(gaps)[0]
    return ValueError(
        f"Column {name!r} lacks {len(rows):,} of its values, the first in row {rows[0]}, and only "
        "floats can be NaN. Fill the gaps, as with fillna(-1), or drop those rows."
    )
