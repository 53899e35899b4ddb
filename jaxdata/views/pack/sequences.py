"""Columns as sequences: how long they are, and their values end to end."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxdata.core.batches import Batch, column_name
from jaxdata.core.blame import BadRow
from jaxdata.core.one_pass import one_pass
from jaxdata.core.request import Request
from jaxdata.core.source import Source
from jaxdata.core.view import View
from jaxdata.indices import Array, Indices
from jaxdata.runtime.buffers import empty
from jaxdata.views.pack.plan import Lengths
from jaxdata.workers.base import Workers

_ROWS_A_READ = 4096


def lengths_of(
    source: Source, declared: ArrayLike | None, call: str, workers: Workers | None
) -> tuple[Lengths, bool]:
    """What tells the examples' lengths, and whether it is the source itself."""
    # Of a concat or a mix, only some datasets may know theirs.
    knows = bool(source.size) and _knows_lengths(source)
    if declared is None and knows:
        return partial(_stored_lengths, source), True
    if declared is None:
        reads = one_pass(_Measured([source]), "Measuring lengths", call, workers=workers)
        return np.concatenate([np.zeros(0, np.int64), *(each for _, each in reads)]).take, False
    given = np.asarray(declared)
    if given.shape != (source.size,) or given.dtype.kind not in "iu" or given.min(initial=0) < 0:
        raise ValueError(
            f"lengths must be {source.size:,} integers, one for each example and none negative. "
            f"It is {given.dtype}{list(given.shape)}."
        )
    known = _stored_lengths(source, np.arange(source.size)) if knows else given
    for wrong in np.flatnonzero(known != given)[:1]:
        raise ValueError(
            f"Example {wrong} is {known[wrong]} long, but lengths says {given[wrong]}. "
            "This dataset knows its lengths, so leave them out."
        )
    return given.astype(np.int64).take, knows


def _knows_lengths(source: Source) -> bool:
    if isinstance(source, View) and source.derives_lengths:
        return all(_knows_lengths(child) for child in source.children if child.size)
    return source.lengths(np.zeros(1, np.int64)) is not None


def _stored_lengths(source: Source, indices: Indices) -> Indices:
    if (known := source.lengths(indices)) is not None:
        return known
    # Columns of a cache differ in length somewhere, and reading them says where.
    runs = map(Request.direct, np.array_split(indices, -(-len(indices) // _ROWS_A_READ)))
    return np.concatenate([_Measured([source]).get(request) for request in runs])


class _Measured(View):
    def key(self) -> tuple[Any, ...]:
        return ("measured-1",)

    def combine(self, batches: list[Batch], request: Request) -> Batch:
        return sequence_lengths(self.child, request, batches[0])


def as_dict(batch: Batch) -> dict[str, Any]:
    if isinstance(batch, np.ndarray):
        return {"tokens": batch}
    if not isinstance(batch, dict):
        raise TypeError(f"The examples must be dicts or arrays, not {type(batch).__name__}.")
    return batch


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
            f"Rows are joined from sequences of numbers, but column {name!r} holds "
            f"{type(column[0]).__name__} values. Leave it out with select, or make it a sequence "
            "with jd.tokenize or a map."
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
