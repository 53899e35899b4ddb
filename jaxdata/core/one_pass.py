"""Reads every row of a source once, for the views that are worked out in advance."""

import time
from collections.abc import Generator, Iterator
from contextlib import closing
from functools import partial
from itertools import chain
from typing import TypeAlias

import numpy as np

from jaxdata.core.batches import Batch, host_bytes
from jaxdata.core.cuts import spans_of
from jaxdata.core.nested_reads import serving
from jaxdata.core.request import Request, frozen_draws
from jaxdata.core.source import ENDLESS, Source
from jaxdata.progress import progress_bar
from jaxdata.runtime.limits import usable_cores
from jaxdata.runtime.threads import ordered_map
from jaxdata.workers.base import Workers
from jaxdata.workers.team import map_on

Runs: TypeAlias = Generator[tuple[Request, Batch], None, None]

_FIRST_READ_ROWS = 16
_MOST_READ_ROWS = 4096
_READ_BYTES = 4 << 20
# An error waits for the reads that have started.
_READ_SECONDS = 0.2
MOST_THREADS = 8


def check_fixed(source: Source, call: str) -> None:
    """Raises unless `call` can take all of the source's rows as they are now."""
    if source.random_steps:
        raise frozen_draws(call)
    if source.size == ENDLESS:
        raise ValueError(
            f"{call} needs every row, and this dataset is endless. "
            f"Apply {call} to each dataset before you mix them."
        )


def one_pass(
    source: Source,
    label: str,
    kept_by: str = "",
    row_bytes: int = 0,
    workers: Workers | None = None,
) -> Runs:
    """All rows in order, some at a time, which a few threads or else `workers` read.

    Reads are sized by how long they take, unless `row_bytes` fixes their length for every pass.
    """
    if workers and source.size:
        runs = _from_workers(source, kept_by, workers)
    else:
        runs = runs_in(source, range(source.size), kept_by, usable_cores(), row_bytes)
    with progress_bar(label, source.size, " rows") as bar, closing(runs):
        for request, batch in runs:
            bar.update(len(request))
            yield request, batch


def tasks_of(source: Source, files: list[list[range]], helpers: int) -> list[list[range]]:
    """Spans that one helper goes through in turn: whole files, if there are enough for all."""
    if len(files) >= (4 * helpers if not source.pieces.blocks.sequential else helpers):
        return files
    return [[span] for span in chain(*files)]


def _from_workers(source: Source, kept_by: str, workers: Workers) -> Runs:
    tasks = tasks_of(source, spans_of(source), workers.count)
    spans = ([range(task[0].start, task[-1].stop)] for task in tasks)
    with closing(map_on(workers, partial(_all_runs, source, kept_by), map(tuple, spans))) as done:
        for rows, substituted, batch in chain.from_iterable(done):
            request = Request.direct(np.arange(*rows), kept_by)
            request.report.substituted = substituted
            yield request, batch


def _all_runs(
    source: Source, kept_by: str, span: range
) -> list[tuple[tuple[int, int], list[int], Batch]]:
    return [
        ((request.indices.item(0), request.indices.item(-1) + 1), request.report.substituted, batch)
        for request, batch in runs_in(source, span, kept_by, 1, is_last_use=True)
    ]


def runs_in(
    source: Source,
    span: range,
    kept_by: str,
    threads: int,
    row_bytes: int = 0,
    is_last_use: bool = False,
) -> Runs:
    """Some of `one_pass`. With `is_last_use` nothing is kept, and other spans may be under way."""
    fixed_rows = row_bytes and min(max(_READ_BYTES // row_bytes, 1), _MOST_READ_ROWS)
    rows = fixed_rows or _FIRST_READ_ROWS
    lookahead = -(-source.lookahead // (4 * MOST_THREADS if is_last_use else 1))

    def requests() -> Iterator[Request]:
        start = announced = span.start
        while start < span.stop:
            stop = min(start + rows, span.stop)
            ahead = min(stop + lookahead, span.stop)
            if lookahead and announced < ahead:
                source.prefetch(Request.direct(np.arange(announced, ahead)))
            request = Request.direct(np.arange(start, stop), kept_by)
            request.streaming = is_last_use
            yield request
            start, announced = stop, ahead

    def read(request: Request) -> tuple[Request, Batch, float]:
        began = time.perf_counter()
        batch = source.get(request)
        load = max(host_bytes(batch) / _READ_BYTES, (time.perf_counter() - began) / _READ_SECONDS)
        return request, batch, load

    # Reads of a compressed file that overtook each other would inflate it again from its start.
    threads = 1 if source.pieces.blocks.sequential else min(threads, MOST_THREADS)
    results = ordered_map(read, requests(), threads, depth=threads + 1)
    # While a from_source object is at work, no other thread would get a turn.
    if serving.get() or (is_last_use and threads == 1):
        results = (read(request) for request in requests())
    with closing(results):
        for request, batch, load in results:
            count = len(request)
            rows = fixed_rows or max(min(int(count / load), 4 * count, _MOST_READ_ROWS), 1)
            yield request, batch
