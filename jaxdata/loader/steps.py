"""A loader's background work: reading steps, here or through workers, and placing them."""

import logging
from bisect import bisect_left
from collections.abc import Callable
from itertools import chain, pairwise
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from jaxdata.core.batches import host_bytes
from jaxdata.errors import DataError
from jaxdata.loader.chunk import PART_BYTES, Chunk
from jaxdata.loader.dispatch import Dispatch
from jaxdata.loader.lookahead import Lookahead
from jaxdata.loader.pipeline import Work
from jaxdata.loader.reader import Reader, StepRows

_log = logging.getLogger("jaxdata")


class Placing(NamedTuple):
    """How rows reach the devices: `Delivery.prepare` and `Delivery.place`, or the like."""

    prepare: Callable[[StepRows], list[tuple[StepRows, int]]]
    place: Callable[[StepRows, list[Any]], None]


class Steps(Work):
    """An entry of a chunk is one run of steps, or a list of the runs of several buckets."""

    def __init__(self, reader: Reader, placing: Placing, ahead: Lookahead | Dispatch) -> None:
        self._reader = reader
        self._placing = placing
        self._ahead = ahead

    def read(self, chunk: Chunk) -> None:
        if isinstance(self._ahead, Dispatch):
            found = self._ahead.read(chunk.step)
        else:
            self._ahead.before_reading(chunk.step, chunk.count)
            if by_bucket := self._reader.read_by_bucket(chunk.step, chunk.count):
                self._add_by_bucket(chunk, by_bucket)
                return
            found = self._reader.read(chunk.step, chunk.count, chunk.threads)
        for rows in found:
            for run, device_bytes in self._prepared(chunk, rows):
                chunk.add(run, device_bytes)

    def _prepared(self, chunk: Chunk, rows: StepRows) -> list[tuple[StepRows, int]]:
        chunk.nbytes += host_bytes(rows.batch)
        chunk.report.add(rows.report)
        return self._placing.prepare(rows)

    def _add_by_bucket(self, chunk: Chunk, found: list[StepRows]) -> None:
        """Cuts the runs into entries, each of which has some consecutive steps."""
        runs, sizes = zip(
            *(run for rows in found for run in self._prepared(chunk, rows)), strict=True
        )
        entries = min(-(-sum(sizes) // PART_BYTES), chunk.count)
        for steps in pairwise(chunk.step + chunk.count * n // entries for n in range(entries + 1)):
            places = [[bisect_left(run.steps, step) for step in steps] for run in runs]
            entry = [run.run(a, b) for run, (a, b) in zip(runs, places, strict=True) if a < b]
            chunk.add(entry, sum(sizes) // entries)

    def place(self, entry: StepRows | list[StepRows], items: list[Any]) -> None:
        if isinstance(entry, list):
            self._place_in_order(entry, items)
        else:
            self._placing.place(entry, items)

    def _place_in_order(self, runs: list[StepRows], items: list[Any]) -> None:
        placed: list[Any] = []
        try:
            for run in runs:
                self._placing.place(run, placed)
        except DataError:  # It is raised again, after the steps before its own.
            singles = chain.from_iterable(run.split(1) for run in runs)
            for single in sorted(singles, key=attrgetter("step")):
                self._placing.place(single, items)
        else:
            steps = np.concatenate([run.steps for run in runs])
            items += [placed[number] for number in steps.argsort().tolist()]

    def stalled(self, step: int, seconds: float) -> None:
        _log.warning("Waited %.0f s for step %d%s.", seconds, step, self._reader.files_of(step))

    def close(self) -> None:
        if isinstance(self._ahead, Dispatch):
            self._ahead.close()
