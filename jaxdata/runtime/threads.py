"""The one way to spread work over threads and get its results in order."""

import queue
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future
from itertools import islice
from typing import TypeVar

Job = TypeVar("Job")
Result = TypeVar("Result")


def ahead(jobs: Iterable[Job], depth: int) -> Iterator[Job]:
    """Each of `jobs`, which start as they are made, once `depth` of them have been made."""
    coming = iter(jobs)
    started = deque(islice(coming, depth))
    while started:
        yield started.popleft()
        started.extend(islice(coming, 1))


def ordered_map(
    work: Callable[[Job], Result], jobs: Iterable[Job], threads: int, depth: int | None = None
) -> Generator[Result, None, None]:
    """`map(work, jobs)` on threads, with at most `depth` jobs drawn and not yet handed over.

    Jobs are drawn on the caller's thread. Closing the generator drops those that have not started,
    and waits for the rest. Ctrl-C does not wait, since a job may be a whole download.
    """
    waiting: queue.SimpleQueue[tuple[Job, Future[Result]] | None] = queue.SimpleQueue()
    workers: list[threading.Thread] = []
    stopped = interrupted = False

    def serve() -> None:
        while (entry := waiting.get()) and not stopped:
            try:
                entry[1].set_result(work(entry[0]))
            except BaseException as error:
                entry[1].set_exception(error)
            del entry  # An idle thread must not keep a result alive.

    def start(job: Job) -> Future[Result]:
        waiting.put((job, future := Future[Result]()))
        if len(workers) < threads:
            worker = threading.Thread(target=serve, name="jaxdata-map", daemon=True)
            worker.start()
            workers.append(worker)
        return future

    try:
        for future in ahead(map(start, jobs), depth or 2 * threads):
            yield future.result()
    except KeyboardInterrupt:
        interrupted = True
        raise
    finally:
        stopped = True
        for _ in range(threads):
            waiting.put(None)
        for worker in () if interrupted else workers:
            if worker is not threading.current_thread():  # the garbage collector runs anywhere
                worker.join()
