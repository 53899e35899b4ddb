"""Reads every row of a source once, for the views that are worked out in advance."""

import time
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from jaxdata.core.batches import Batch, host_bytes
from jaxdata.core.request import Request
from jaxdata.core.source import ENDLESS, Source
from jaxdata.progress import progress_bar
from jaxdata.runtime.limits import usable_cores

_FIRST_RUN_ROWS = 16
_MOST_RUN_ROWS = 4096
_RUN_BYTES = 4 << 20
# Ctrl-C waits for the runs that have started.
_RUN_SECONDS = 0.2
_MOST_THREADS = 8

Result = TypeVar("Result")


def check_fixed(source: Source, what: str) -> None:
    """Raises unless `what` can take all of the source's rows as they are now."""
    source.refuse_random(what)
    if source.size == ENDLESS:
        raise ValueError(
            f"{what} needs every row, and this dataset is endless. "
            f"Apply {what} to each dataset before you mix them."
        )


def one_pass(
    source: Source, label: str, work: Callable[[Request, Batch], Result], row_bytes: int = 0
) -> Generator[Result, None, None]:
    """`work` on each run of rows, in order. The runs are read, and worked on, by a few threads.

    Runs are sized by how long they take, unless `row_bytes` fixes their length for every pass.
    """

    def read(start: int, stop: int) -> tuple[int, float, Result]:
        request = Request.direct(np.arange(start, stop))
        began = time.perf_counter()
        batch = source.read(request)
        result = work(request, batch)
        load = max(host_bytes(batch) / _RUN_BYTES, (time.perf_counter() - began) / _RUN_SECONDS)
        return len(request), load, result

    # Runs of a compressed file that overtook each other would inflate it again from its start.
    threads = 1 if source.blocks.sequential else min(usable_cores(), _MOST_THREADS)
    pending: deque[Future[tuple[int, float, Result]]] = deque()
    fixed_rows = row_bytes and min(max(_RUN_BYTES // row_bytes, 1), _MOST_RUN_ROWS)
    run_rows, most_pending, started, expected = fixed_rows or _FIRST_RUN_ROWS, 1, 0, 0
    pool = ThreadPoolExecutor(threads, "jaxdata-pass")
    try:
        with progress_bar(label, source.size, " rows") as bar:
            while pending or started < source.size:
                while len(pending) < most_pending and started < source.size:
                    stop = min(started + run_rows, source.size)
                    ahead = min(stop + source.lookahead, source.size)
                    if source.lookahead and expected < ahead:
                        source.prefetch(Request.direct(np.arange(expected, ahead)))
                    pending.append(pool.submit(read, started, stop))
                    started, expected = stop, ahead
                rows, load, result = pending.popleft().result()
                run_rows = fixed_rows or max(min(int(rows / load), 2 * rows, _MOST_RUN_ROWS), 1)
                most_pending = threads + 1
                bar.update(rows)
                yield result
    finally:
        pool.shutdown(cancel_futures=True)
