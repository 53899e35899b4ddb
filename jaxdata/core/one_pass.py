"""Reads every row of a source once, for the views that are worked out in advance."""

import time
from collections.abc import Generator, Iterator
from contextlib import closing

import numpy as np

from jaxdata.core.batches import Batch, host_bytes
from jaxdata.core.nested_reads import serving
from jaxdata.core.request import Request, frozen_draws
from jaxdata.core.source import ENDLESS, Source
from jaxdata.progress import progress_bar
from jaxdata.runtime.limits import usable_cores
from jaxdata.runtime.threads import ordered_map

_FIRST_READ_ROWS = 16
_MOST_READ_ROWS = 4096
_READ_BYTES = 4 << 20
# An error waits for the reads that have started.
_READ_SECONDS = 0.2
_MOST_THREADS = 8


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
    source: Source, label: str, kept_by: str = "", row_bytes: int = 0
) -> Generator[tuple[Request, Batch], None, None]:
    """All rows in order, some at a time, which a few threads read.

    Reads are sized by how long they take, unless `row_bytes` fixes their length for every pass.
    """
    fixed_rows = row_bytes and min(max(_READ_BYTES // row_bytes, 1), _MOST_READ_ROWS)
    rows = fixed_rows or _FIRST_READ_ROWS

    def requests() -> Iterator[Request]:
        start = announced = 0
        while start < source.size:
            stop = min(start + rows, source.size)
            ahead = min(stop + source.lookahead, source.size)
            if source.lookahead and announced < ahead:
                source.prefetch(Request.direct(np.arange(announced, ahead)))
            yield Request.direct(np.arange(start, stop), kept_by)
            start, announced = stop, ahead

    def read(request: Request) -> tuple[Request, Batch, float]:
        began = time.perf_counter()
        batch = source.get(request)
        load = max(host_bytes(batch) / _READ_BYTES, (time.perf_counter() - began) / _READ_SECONDS)
        return request, batch, load

    # Reads of a compressed file that overtook each other would inflate it again from its start.
    threads = 1 if source.pieces.blocks.sequential else min(usable_cores(), _MOST_THREADS)
    results = ordered_map(read, requests(), threads, depth=threads + 1)
    if serving.get():  # A from_source object is at work, and no other thread would get a turn.
        results = (read(request) for request in requests())
    with progress_bar(label, source.size, " rows") as bar, closing(results):
        for request, batch, load in results:
            count = len(request)
            rows = fixed_rows or max(min(int(count / load), 4 * count, _MOST_READ_ROWS), 1)
            bar.update(count)
            yield request, batch
