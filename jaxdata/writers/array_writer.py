"""`ArrayWriter`: collects a job's outputs from the devices, each row once."""

import itertools
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxdata.device.hosts import exchange_bytes
from jaxdata.errors import DataError, whole_number
from jaxdata.indices import Array
from jaxdata.runtime.lazy import cached_property
from jaxdata.storage.atomic import atomic_write, staging
from jaxdata.storage.urls import is_url, shown
from jaxdata.writers import step_records

_STEP_FILE = re.compile(r"step-(\d+)\.(\d+)-of-(\d+)")
_RESUME = "Go on from writer.next_step with loader.seek, and call result once the loop has ended."


class ArrayWriter:
    """Collects outputs step by step, in memory or in a folder that every host can reach.

    Every host calls `write` for every step, and `result` at the end.

    Args:
        path: A folder, which lets a restarted job go on and the outputs exceed memory.

    Examples:
        >>> writer = jd.ArrayWriter()
        >>> for batch in jd.Loader({"x": np.arange(10)}, 8, remainder="pad"):
        ...     writer.write(batch["x"] * 2, mask=batch["row_mask"])
        >>> writer.result().tolist()
        [0, 2, 4, 6, 8, 10, 12, 14, 16, 18]
    """

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        if path is not None and is_url(path):
            raise ValueError(f"ArrayWriter needs a folder, not {shown(path)}. Mount the bucket.")
        self._folder = None if path is None else Path(path).expanduser().absolute()
        self._records: dict[int, bytes] = {}
        self._structure: Any = None
        self._columns: list[str] = []
        if self._folder is not None:
            self._folder.mkdir(parents=True, exist_ok=True)
        # Counted now, before a quicker host of this job adds to it.
        earlier = self._files_by_step()
        self._written = set(earlier)
        self._earlier_file = earlier[min(earlier)][0] if earlier else None
        self._short_file: Path | None = None
        # Where an unnumbered write goes. After earlier steps or a failure, the caller must ask.
        self._cursor = None if self._written else 0

    @property
    def next_step(self) -> int:
        """The first step that has not been written. A restarted job seeks to it."""
        step = next(step for step in itertools.count() if step not in self._written)
        if self._cursor is None:
            self._cursor = step
        return step

    def write(self, outputs: Any, mask: Any = None, step: int | None = None) -> None:
        """Copies this host's part of one step's outputs. Hosts do not communicate.

        Args:
            outputs: A pytree of arrays with one row for each example. Columns on the host, such as
                string ids, hold this host's rows, as they do in a batch.
            mask: Which rows are real, such as the batch's "row_mask". If it has several axes, as
                with `groups`, all outputs start with those, and each flag stands for a row.
            step: The batch's number. By default it is the one after the last written. Writing a
                step again replaces it.
        """
        step = self._cursor if step is None else whole_number("step", step)
        if step is None:
            raise ValueError(
                f"{self._folder} already holds {len(self._written)} steps, from an "
                "earlier job or before a failed write. To go on after them, call "
                "loader.seek(writer.next_step) first, or pass step=. To start over, use an empty "
                "folder."
            )
        header, record = step_records.encode(outputs, mask)
        columns = step_records.columns_of(header)
        if self._columns and step == self._cursor:  # Now, and not only once the job has ended.
            _check_alike(step, columns, self._columns)
        if self._folder is None:
            self._records[step] = record
        else:
            name = f"step-{step:09d}.{jax.process_index()}-of-{jax.process_count()}"
            self._check_batch_size(step_records.rows_in(header), self._folder / name)
            # If the write fails, the next batch must not take this one's number.
            self._cursor = None
            with atomic_write(self._folder / name) as stream:
                stream.write(record)
        self._structure, self._columns = step_records.structure_of(outputs), columns
        self._written.add(step)
        self._cursor = step + 1

    @cached_property
    def _earlier_height(self) -> int | None:
        file = self._earlier_file
        try:
            return None if file is None else step_records.height_of(file.read_bytes())
        except ValueError as error:
            problem = f"It cannot be read: {error}. Delete it, and write that step again."
            raise DataError(problem, file=str(file)) from error

    def _check_batch_size(self, height: int, file: Path) -> None:
        """A job that resumes with another batch size would write rows twice, or leave some out."""
        earlier = self._earlier_height
        if earlier is None or height == earlier:
            self._short_file = None
        elif height < earlier and self._short_file in (None, file):
            self._short_file = file  # It may be the short last batch.
        else:
            if self._short_file is not None:
                self._short_file.unlink(missing_ok=True)
            raise ValueError(
                f"The steps in {self._folder} have {earlier} rows, and this one has {height}. "
                "Resume with the same batch size, or start over in an empty folder. A job over "
                "buckets can resume only if all have one batch size."
            )

    def result(self) -> Any:
        """The real rows of all hosts, in order. With a folder, numbers are read-only memmaps."""
        if self._folder is None:
            return self._joined(self._steps_in_memory(), None)
        exchange_bytes(b"")  # Waits until every host has written its last step.
        return self._joined(self._steps_on_disk(), self._folder)

    def _steps_in_memory(self) -> Iterator[tuple[int, list[bytes]]]:
        steps = sorted(self._records)
        if len(set(exchange_bytes(repr(steps).encode()))) > 1:
            raise ValueError("The hosts wrote different steps. Call write on every host each step.")
        for step in steps:
            yield step, exchange_bytes(self._records[step])

    def _steps_on_disk(self) -> Iterator[tuple[int, list[bytes]]]:
        for step, files in sorted(self._files_by_step(complete=False).items()):
            if not files:
                raise ValueError(f"Some hosts have not written step {step}. {_RESUME}")
            yield step, [file.read_bytes() for file in files]

    def _files_by_step(self, *, complete: bool = True) -> dict[int, list[Path]]:
        """Each step's files, from the last job whose hosts all wrote it."""
        jobs: dict[tuple[int, int], list[Path]] = defaultdict(list)
        for file in self._folder.iterdir() if self._folder else ():
            if match := _STEP_FILE.fullmatch(file.name):
                jobs[int(match[1]), int(match[3])].append(file)
        steps: dict[int, list[Path]] = {} if complete else {step: [] for step, _ in jobs}
        whole = [(step, files) for (step, hosts), files in jobs.items() if len(files) == hosts]
        return steps | dict(sorted(whole, key=lambda job: job[1][0].stat().st_mtime_ns))

    def _decoded(self, steps: Iterable[tuple[int, list[bytes]]]) -> Iterator[tuple[Any, Any]]:
        """The outline and the columns of each step, which must follow on and be alike."""
        previous, expected = None, None
        for step, records in steps:
            if previous is not None and step != previous + 1:
                raise ValueError(f"Step {previous + 1} was never written. {_RESUME}")
            try:
                header, columns = step_records.decode(records)
            except ValueError as error:
                problem = f"step {step} cannot be read: {error}. Write it again."
                raise DataError(problem, file=str(self._folder or "memory")) from error
            found = step_records.columns_of(header)
            previous, expected = step, expected or found
            _check_alike(step, found, expected)
            yield header["tree"], columns
        if previous is None:
            raise ValueError("Nothing has been written.")

    def _joined(self, steps: Iterable[tuple[int, list[bytes]]], folder: Path | None) -> Any:
        decoded = self._decoded(steps)
        outline, first = next(decoded)
        spills = {
            number: folder / f"result-{number}.bin"
            for number, column in enumerate(first)
            if folder is not None and column.dtype != object
        }
        kept: dict[int, list[Array]] = defaultdict(list)
        rows = 0
        with ExitStack() as stack:
            # One host writes the joined columns, and the others only count rows.
            mine = spills if jax.process_index() == 0 else {}
            via = stack.enter_context(staging(folder / "result")) if folder and mine else None
            streams = {n: stack.enter_context(atomic_write(to, via=via)) for n, to in mine.items()}
            for _, columns in itertools.chain([(outline, first)], decoded):
                rows += len(columns[0])
                for number, column in enumerate(columns):
                    if number in streams:
                        streams[number].write(column.tobytes())
                    elif number not in spills:
                        kept[number].append(column)
        exchange_bytes(b"")

        def whole(number: int, column: Array) -> Array:
            shape = (rows, *column.shape[1:])
            if number not in spills:
                return np.concatenate(kept.pop(number))
            if 0 in shape:
                return np.empty(shape, column.dtype)
            return np.memmap(spills[number], column.dtype, "r", shape=shape)

        joined = itertools.starmap(whole, enumerate(first))
        if self._structure is None:
            return step_records.rebuild(outline, joined)
        return self._structure.unflatten(list(joined))


def _check_alike(step: int, columns: list[str], earlier: list[str]) -> None:
    if columns != earlier:
        raise ValueError(
            f"Step {step} has the columns {columns}, but earlier {earlier}. The steps are joined, "
            "so pad each output to one shape."
        )
