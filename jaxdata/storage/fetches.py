"""Remote chunks on their way into the cache."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from functools import partial

from jaxdata.runtime import budget
from jaxdata.runtime.locks import watch_forks
from jaxdata.storage.chunks import Chunk, ChunkTable
from jaxdata.storage.fetch import Buffer, Fetch
from jaxdata.storage.file import File

# Neighbouring chunks share a request until it has this size. Its memory is freed with the last.
_REQUEST_BYTES = 4 << 20


class Fetches:
    def __init__(self, table: ChunkTable, files: Sequence[File]) -> None:
        self.fetched_bytes = 0
        self.pending_bytes = 0
        self._table = table
        self._files = files
        # By chunk: its request, and a future that ends once the reply is in the table.
        self._pending: dict[int, tuple[Fetch, Future[None]]] = {}
        watch_forks(self)

    def after_fork(self) -> None:
        """The replies go to the parent."""
        self._pending, self.pending_bytes = {}, 0

    def start(self, wanted: list[Chunk], *, ahead: bool = False) -> list[Future[None]]:
        """Fetches those of these sorted chunks that are neither in memory nor on their way.

        Returns what to wait for. A failure that nobody waits for is forgotten. With `ahead`, the
        chunks wait their turn, until they are asked for without it.
        """
        with budget.lock:
            absent = [chunk for chunk in wanted if not self._table.holds(chunk.number)]
            pending = self._pending
            coming = dict(pending[chunk.number] for chunk in absent if chunk.number in pending)
            new = [chunk for chunk in absent if chunk.number not in pending]
            for request in () if ahead else coming:
                request.hurry()
            return [*coming.values(), *(self._start_run(run, ahead) for run in _runs(new))]

    def _start_run(self, run: list[Chunk], ahead: bool) -> Future[None]:
        request = self._files[run[0].file].fetch(run[0].start, _length(run), ahead=ahead)
        stored = Future[None]()
        self.pending_bytes += _length(run)
        # First, or Ctrl-C could leave chunks pending that never arrive. It may run at once.
        request.add_done_callback(partial(self._arrived, run, stored))
        if not stored.done():
            self._pending.update((chunk.number, (request, stored)) for chunk in run)
        return stored

    def cancel(self) -> None:
        # The last first, or each that ends would start one that is about to be cancelled.
        for request, _ in reversed(list(self._pending.values())):
            request.cancel()

    def _arrived(self, run: list[Chunk], stored: Future[None], request: Future[Buffer]) -> None:
        error = (
            InterruptedError("The fetch was cancelled.")
            if request.cancelled()
            else request.exception()
        )
        with budget.lock:
            self.pending_bytes -= _length(run)
            for chunk in run:
                self._pending.pop(chunk.number, None)
                if error is None:
                    self._table.store(chunk.number, request.result(), chunk.start - run[0].start)
            if error is None:
                self.fetched_bytes += _length(run)
                if not self._table.chunks["pins"][run[0].number]:  # or the read that waits will
                    budget.enforce()
        if error is None:
            stored.set_result(None)
        else:
            stored.set_exception(error)


def _length(run: list[Chunk]) -> int:
    return run[-1].end - run[0].start


def _runs(wanted: list[Chunk]) -> Iterator[list[Chunk]]:
    run: list[Chunk] = []
    for chunk in wanted:
        if run and (
            (chunk.file, chunk.start) != (run[-1].file, run[-1].end)
            or _length(run) >= _REQUEST_BYTES
        ):
            yield run
            run = []
        run.append(chunk)
    if run:
        yield run
