"""Tells a source which rows are coming, so that it can fetch them early."""

import threading
from collections.abc import Iterator

from jaxdata.loader.reader import Reader, Run


class Lookahead:
    """Reads steps, and first tells the source which rows are coming, each once."""

    def __init__(self, reader: Reader, stop: int) -> None:
        source = reader.plan.source
        self._reader = reader
        self._stop = stop
        self._steps = -(-min(source.lookahead, source.size) // max(reader.rows_a_step, 1))
        self._told = 0
        self._lock = threading.Lock()

    def runs(self, step: int, count: int, threads: int) -> Iterator[Run]:
        if self._steps and self._reader.rows_a_step:
            self._tell(step, count)
        return self._reader.runs(step, count, threads)

    def _tell(self, step: int, count: int) -> None:
        with self._lock:
            start = max(self._told, step)
            self._told = end = max(start, min(step + count + self._steps, self._stop))
        for run in self._reader.plan.runs(start, end - start):
            self._reader.plan.source.prefetch(self._reader.request(*run)[0])
