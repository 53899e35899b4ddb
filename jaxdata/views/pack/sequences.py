"""Columns as sequences: how long they are, and their values end to end."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxdata.core.batches import Batch, column_name
from jaxdata.core.blame import BadRow
from jaxdata.core.request import Request
from jaxdata.core.source import Source
from jaxdata.indices import Array, Indices
from jaxdata.runtime.buffers import empty


def sequence_lengths(source: Source, request: Request, batch: Batch) -> Indices:
    """The length of each example in `batch`, which all its columns must agree on."""
    (first_path, first), *others = (
        (path, _lengths(column_name(path), column))
        for path, column in jax.tree.leaves_with_path(batch)
    )
    for path, lengths in others:
        for row in np.flatnonzero(lengths != first)[:1]:
            problem = (
                f"It is {lengths[row]} long, and {column_name(first_path)!r} is {first[row]}. "
                "pack keeps columns aligned, so an example's columns must be equally long."
            )
            raise source.error_at(request, row, problem, column_name(path))
    return first


def _lengths(name: str, column: Array) -> Indices:
    if column.ndim > 1:
        return np.full(len(column), column.shape[1])
    if column.dtype != object or isinstance(column[0], str | bytes) or not np.ndim(column[0]):
        raise TypeError(
            f"pack joins sequences of numbers, but column {name!r} holds "
            f"{type(column[0]).__name__} values. Leave it out with select, or map it to a sequence."
        )
    return np.fromiter(map(len, column), np.int64, len(column))


def flatten(column: Sequence[Any], skips: Indices, counts: Indices, like: Array) -> Array:
    """`row[skip : skip + count]` of each row, joined into an array with the dtype of `like`."""
    spans = zip(column, skips.tolist(), (skips + counts).tolist(), strict=True)
    pieces = [np.asarray(row[start:stop]) for row, start, stop in spans]
    kinds = [(piece.dtype, piece.shape[1:]) for piece in pieces]
    for dtype, shape in dict.fromkeys(kinds):
        if shape != like.shape[1:] or not np.can_cast(dtype, like.dtype):
            raise BadRow(
                kinds.index((dtype, shape)),
                f"It holds {like.dtype}{list(like.shape[1:])} values in the first example, and "
                f"{dtype}{list(shape)} in this one. Make them agree with map.",
            )
    flat = empty((int(counts.sum()), *like.shape[1:]), like.dtype)
    # np.concatenate would drop and retake the GIL for each piece.
    target, start = flat.reshape(-1).view(np.uint8).data, 0
    for piece in pieces:
        content = piece.astype(like.dtype, copy=False).tobytes()
        target[start : start + len(content)] = content
        start += len(content)
    return flat
