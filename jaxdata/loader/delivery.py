"""From rows on the host to the batch that the caller gets."""

import contextlib
from collections import deque
from collections.abc import Callable
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxdata.core.batches import Batch
from jaxdata.device.host_columns import (
    MASK,
    hidden_from_transform,
    rejoin,
    separate,
    warn_of_numbers_on_host,
    with_mask,
)
from jaxdata.device.layout import Layout
from jaxdata.device.placement import Placer
from jaxdata.device.resident import Resident
from jaxdata.device.transform import Transform, key_words
from jaxdata.errors import DataError
from jaxdata.indices import Indices
from jaxdata.loader.chunk import PART_BYTES
from jaxdata.loader.collation import Collation
from jaxdata.loader.plan import Plan
from jaxdata.loader.reader import StepRows
from jaxdata.runtime.jax_compat import set_mesh

# JAX 0.10 can deadlock on several CPU devices once 32 programs with collectives are in flight.
_MOST_LAUNCHES_ON_CPUS = 8


class Staged(NamedTuple):
    """A batch on the devices that still needs the work that only the caller's thread may launch."""

    height: int
    inputs: Any
    key_words: Any
    mask: Any
    host_columns: Any

    def on_devices(self) -> tuple[Any, Any, Any]:
        return self.inputs, self.key_words, self.mask


class Delivery:
    """Places rows on any thread, and finishes them on the caller's.

    Args:
        layout: `None` for numpy batches.
        x64: Whether 64-bit dtypes are kept. JAX's own setting may hold for one thread only.
    """

    def __init__(
        self,
        layout: Layout | None,
        x64: bool,
        transform: Callable[[Any, jax.Array], Any] | None,
        resident: Resident | None,
        collation: Collation | None,
    ) -> None:
        self.collation = collation
        self.groups = collation.groups if collation else None
        # Whether a batch is one result of a collate function, whose arrays may have any axes.
        self._is_whole = collation is not None and not self.groups
        self._back_to_host = layout is None and transform is not None
        if self._back_to_host:
            layout = Layout(jax.local_devices()[0])
        self.layout = layout
        self.x64 = x64
        self.placer = Placer(layout, x64)
        self.resident = resident
        self._launches = 0
        self._has_checked = layout is None
        self._on_several_cpus = self.placer.moves_no_data and layout and len(layout.devices) > 1
        self.transform = None
        if layout is not None and (transform is not None or resident is not None):
            self.transform = Transform(transform, layout)
        # Whether the next batch is ready differs among hosts, which must launch in one order.
        alone = jax.process_count() == 1 if self.transform else False
        self.may_finish_early = alone and not self._back_to_host

    def rows(self, height: int) -> Indices:
        """The rows that this host needs of a batch."""
        if self.collation and self.groups:
            return self.collation.rows_of(self.placer.rows(self.groups), height)
        return self.placer.rows(height)

    def prepare(self, rows: StepRows) -> list[tuple[StepRows, int]]:
        """Cuts rows into runs that are small enough to place at one time, each with its bytes."""
        batch, nbytes = self.placer.prepare(rows.batch)
        step_bytes = max(nbytes // len(rows.steps), 1)
        runs = rows._replace(batch=batch).split(max(PART_BYTES // step_bytes, 1))
        return [(run, len(run.steps) * step_bytes) for run in runs]

    def place(self, plan: Plan, rows: StepRows, items: list[Any]) -> None:
        """Appends (what `finish` takes, examples, substituted rows) for each step."""
        if not self._has_checked:
            self._has_checked = True
            warn_of_numbers_on_host(rows.batch)
        try:
            batches = self._batches(plan, rows)
        except DataError as error:
            if len(rows.steps) == 1:
                error.add_note(f"jaxdata was placing step {rows.step}.")
                raise
        else:
            items += zip(batches, *rows.counts(plan.schedule), strict=True)
            return
        # A value that does not fit must not cost the steps before its own.
        for single in rows.split(1):
            self.place(plan, single, items)

    def _height(self, plan: Plan, step: int) -> int:
        """The length of the axis that is split."""
        return self.groups or plan.schedule.height(step)

    def _batches(self, plan: Plan, rows: StepRows) -> list[Any]:
        if self.transform is not None:
            return self.stage(self.placer, plan, rows)
        batches = self._placed(self.placer, rows.batch, rows, self._height(plan, rows.step))
        if plan.schedule.remainder == "pad":
            return list(map(with_mask, batches, self._masks(self.placer, plan, rows)))
        return batches

    def _placed(self, placer: Placer, columns: Batch, rows: StepRows, height: int) -> list[Batch]:
        if self._is_whole:
            return [placer.place_whole(jax.tree.map(itemgetter((0, ...)), columns), height)]
        return placer.place(columns, len(rows.steps), height, lenient=bool(self.resident))

    def _masks(self, placer: Placer, plan: Plan, rows: StepRows) -> list[Any]:
        mask = rows.mask.reshape(-1, *self._mask_shape(plan, rows.step))
        height = self._height(plan, rows.step)
        placed = placer.place({MASK: mask}, len(rows.steps), height, lenient=True)
        return [each[MASK] for each in placed]

    def _mask_shape(self, plan: Plan, step: int) -> tuple[int, ...]:
        return (plan.schedule.height(step) // self.groups,) if self.groups else ()

    def stage(self, placer: Placer, plan: Plan, rows: StepRows) -> list[Staged]:
        height = self._height(plan, rows.step)
        inputs, host = rows.batch if self.resident else separate(rows.batch)
        words = placer.replicate(key_words(plan.seed, rows.steps))
        nothing = [None] * len(words)
        placed = self._placed(placer, inputs, rows, height)
        masks = self._masks(placer, plan, rows) if plan.schedule.remainder == "pad" else nothing
        kept = self._placed(self.placer, host, rows, height)
        parts = zip(placed or nothing, words, masks, kept or nothing, strict=False)
        return [Staged(height, *each) for each in parts]

    def _keeps_rows(self, is_padded: bool, host_columns: Any = None) -> bool:
        """Whether a transform's rows must match others that go around it."""
        return (is_padded or host_columns is not None) and not self._is_whole

    def finish(self, placed: Any) -> Batch:
        if type(placed) is not Staged:
            return placed
        assert self.transform is not None and self.layout is not None
        data = self.resident.data if self.resident else None
        height, inputs, words, mask, host = placed
        same_rows = self._keeps_rows(mask is not None, host)
        with set_mesh(self.layout.mesh), hidden_from_transform(host):
            batch = self.transform(height, inputs, words, data, same_rows=same_rows)
        self._launches += 1
        if self._launches % _MOST_LAUNCHES_ON_CPUS == 0 and self._on_several_cpus:
            jax.block_until_ready(batch)
        batch = with_mask(rejoin(batch, host), mask)
        return jax.tree.map(np.array, jax.device_get(batch)) if self._back_to_host else batch

    def finish_early(self, ready: deque[Any]) -> None:
        """Launches the next batch's transform, which then runs while the caller uses this one."""
        placed, *counts = ready[1]
        with contextlib.suppress(Exception):  # It is raised again at its own step.
            ready[1] = (self.finish(placed), *counts)

    def finish_traced(self, height: int, on_devices: Any, data: Batch) -> Batch:
        """`finish` inside a compiled loop, which columns that stay on the host cannot enter."""
        batch, words, mask = on_devices
        if self.transform is not None:
            same_rows = self._keeps_rows(mask is not None)
            batch = self.transform(height, batch, words, data, same_rows=same_rows)
        return with_mask(batch, mask)

    def spec(self, plan: Plan, step: int, row_spec: Any) -> Any:
        """The shapes, dtypes and shardings of a step's batch."""
        height, padded = self._height(plan, step), plan.schedule.remainder == "pad"
        if self._is_whole:
            spec = self.placer.whole_spec(row_spec, height)
        else:
            spec = self.placer.spec(row_spec, height, lenient=bool(self.resident))
        if self.transform is not None and self.layout is not None:
            inputs, host = spec if self.resident else separate(spec)
            words = jax.ShapeDtypeStruct((2,), np.uint32, sharding=self.layout.replicated)
            data = self.resident.data_spec if self.resident else None
            same_rows = self._keeps_rows(padded, host)
            with set_mesh(self.layout.mesh), hidden_from_transform(host):
                spec = self.transform.spec(height, inputs, words, data, same_rows=same_rows)
            spec = rejoin(spec, host)
        if padded:
            flag = {MASK: jax.ShapeDtypeStruct(self._mask_shape(plan, step), bool)}
            spec = with_mask(spec, self.placer.spec(flag, height, lenient=True)[MASK])
        if self._back_to_host:
            return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), spec)
        return spec
