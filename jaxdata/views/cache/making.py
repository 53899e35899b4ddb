"""Makes the parts that a cache lacks: on threads or workers, and with the job's other hosts."""

import json
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, nullcontext
from typing import Any, NamedTuple

import jax

from jaxdata.core.batches import column_names
from jaxdata.core.nested_reads import serving
from jaxdata.core.one_pass import MOST_THREADS, Runs, runs_in, tasks_of
from jaxdata.core.source import Source
from jaxdata.hashing import digest
from jaxdata.progress import progress_bar, with_progress
from jaxdata.runtime.limits import usable_cores
from jaxdata.runtime.locks import Lock
from jaxdata.runtime.threads import ordered_map
from jaxdata.storage.folder import Folder
from jaxdata.storage.manifest import map_files
from jaxdata.views.cache.columns import damaged
from jaxdata.views.cache.inputs import Inputs
from jaxdata.views.cache.part import Footer, write_part
from jaxdata.workers.base import Workers
from jaxdata.workers.team import map_on

PART, INPUTS = "part-", "inputs-"
# The least time without a new part after which a host takes over from the others.
_PATIENCE_SECONDS = 10.0
_POLLS = 40


class Host(NamedTuple):
    number: int
    of: int

    @classmethod
    def this(cls) -> "Host":
        # Asking would start a backend, which a single-host program may not want yet.
        joined = jax.distributed.is_initialized()
        return cls(jax.process_index(), jax.process_count()) if joined else cls(0, 1)


def stored_inputs(folder: Folder, but: set[str] | None = None) -> list[dict[str, str]]:
    """The records of what the functions read while the folder's parts were made."""
    files = [file for name, file in folder.files(INPUTS).items() if name not in (but or ())]
    records = []
    for file, content in zip(files, map_files(lambda file: file.read(), files), strict=True):
        try:
            records.append(dict(json.loads(content)))
        except (TypeError, ValueError):
            raise damaged(file.path) from None
    return records


class Maker:
    """Writes parts. Each worker gets a copy, which keeps a record of its own.

    Attributes:
        inputs: What the functions have read, if that is watched.
        noted: The names of the records that this process has written.
    """

    def __init__(
        self, source: Source, structure: Any, folder: Folder, inputs: Inputs | None
    ) -> None:
        self.source, self.folder, self.inputs = source, folder, inputs
        self.noted: set[str] = set()
        # A pytree's structure does not pickle with every kind of node.
        self._example = structure.unflatten(range(structure.num_leaves))
        # With their states, since a worker may find another where this process has looked too.
        self._stored: set[tuple[str, str]] = set()
        self._lock = Lock()

    def __call__(
        self, parts: dict[str, range], threads: int = 1, count: Callable[[int], object] = int
    ) -> tuple[dict[str, Footer], dict[str, str]]:
        """The footers of those of these parts that nobody has made meanwhile, and the record."""
        self.folder.check_reachable()
        structure = jax.tree.structure(self._example)
        narrow = list(map(self.source.stored_dtypes.get, column_names(structure)))
        footers, known = {}, self._stored.copy()
        for name, span in parts.items():
            if self.folder.file(name):
                count(len(span))
                continue
            with closing(self._runs(span, threads, count)) as runs:
                footers[name] = write_part(self.folder, name, runs, structure, narrow, self.note)
        return footers, dict(self._stored.copy() - known)

    def _runs(self, span: range, threads: int, count: Callable[[int], object]) -> Runs:
        runs = runs_in(self.source, span, "cache", threads, is_last_use=True)
        with self.inputs.recording() if self.inputs else nullcontext(), closing(runs):
            for request, batch in runs:
                count(len(request))
                yield request, batch

    def note(self, more: dict[str, str] | None = None) -> None:
        """Stores what has been read since the last call. No part may appear before its record."""
        with self._lock:
            states = (self.inputs.so_far() if self.inputs else {}) | (more or {})
            new = dict(sorted(states.items() - self._stored))
            # Even an empty record tells that no file was named.
            if new or (self.inputs and not self.noted):
                self.folder.write(name := INPUTS + digest(new), json.dumps(new).encode())
                self._stored.update(new.items())
                self.noted.add(name)


class _Stopped(Exception):
    pass


class Making:
    """One host's work on the parts of a folder.

    Args:
        files: For each of the source's files, its parts' rows by their names.

    Attributes:
        footers: Those of the parts that this host has made.
    """

    def __init__(
        self, maker: Maker, files: Sequence[dict[str, range]], workers: Workers | None
    ) -> None:
        self.footers: dict[str, Footer] = {}
        self._maker, self._workers, self._host = maker, workers, Host.this()
        self._helpers = workers.count if workers else min(usable_cores(), MOST_THREADS)
        names = {span: name for parts in files for name, span in parts.items()}
        spans = [list(parts.values()) for parts in files]
        tasks = tasks_of(maker.source, spans, self._helpers * self._host.of)
        self._tasks = [{names[span]: span for span in task} for task in tasks]

    def _missing(self, tasks: Sequence[dict[str, range]]) -> list[dict[str, range]]:
        present = self._maker.folder.files(PART)
        left = ({name: task[name] for name in task if name not in present} for task in tasks)
        return [task for task in left if task]

    def run(self, is_finished: Callable[[], object]) -> None:
        """Returns once all parts are there. Other hosts than the first wait for `is_finished` too.

        Hosts never speak to each other, so none depends on another's being there.
        """
        number, hosts = self._host
        began = time.monotonic()
        self._make(own := self._missing(self._tasks[number::hosts]))
        if hosts == 1:
            return
        rounds = -(-sum(map(len, own)) // self._helpers)
        patience = _PATIENCE_SECONDS + 2 * (time.monotonic() - began) / max(rounds, 1)
        left, changed_at = -1, began
        while not is_finished():
            missing = self._missing(self._tasks)
            if (count := sum(map(len, missing))) != left:
                left, changed_at = count, time.monotonic()
            is_late = time.monotonic() - changed_at > patience
            if not left and (is_late or not number):
                return
            if is_late:
                first = len(missing) * number // hosts
                self._make(missing[first:] + missing[:first])
                return
            time.sleep(patience / _POLLS)

    def _make(self, tasks: list[dict[str, range]]) -> None:
        rows = [sum(map(len, task.values())) for task in tasks]
        if not self._workers:
            with progress_bar("Caching", sum(rows), " rows") as bar:
                self._on_threads(tasks, bar)
            return
        done = map_on(self._workers, self._maker, zip(tasks), len(tasks))
        with closing(done):
            for footers, states in with_progress(done, "Caching", rows, " rows"):
                if self._maker.inputs:
                    self._maker.inputs.check_same(states)
                self.footers |= footers

    def _on_threads(self, tasks: list[dict[str, range]], bar: Any) -> None:
        stop, inner = threading.Event(), -(-self._helpers // max(len(tasks), 1))

        def count(rows: int) -> None:
            if stop.is_set():
                raise _Stopped
            bar.update(rows)

        def make(task: dict[str, range]) -> None:
            try:
                self.footers.update(self._maker(task, inner, count)[0])
            except _Stopped:
                pass
            except BaseException:
                stop.set()
                raise

        # While a from_source object is at work, no other thread would get a turn.
        done: Iterator[None] = ordered_map(make, tasks, self._helpers, len(tasks))
        try:
            list(map(make, tasks) if serving.get() else done)
        finally:
            stop.set()
