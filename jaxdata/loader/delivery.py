"""From rows on the host to the batch that the caller gets."""

import sys
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxdata.dataset.batches import Batch
from jaxdata.device.host_columns import MASK, rejoin, separate, with_mask
from jaxdata.device.layout import Layout
from jaxdata.device.placement import Placer
from jaxdata.device.resident import Resident
from jaxdata.device.transform import Transform, key_words
from jaxdata.errors import DataError
from jaxdata.loader.pipeline import Chunk
from jaxdata.loader.plan import Plan
from jaxdata.loader.reader import Run


class Staged(NamedTuple):
    """A batch on the devices that still needs the work that only the caller's thread may launch."""

    inputs: Any
    key_words: Any
    mask: Any
    host_columns: Any


class Item(NamedTuple):
    """What a pipeline carries: a batch, or a `Staged` one, and what to count for it."""

    batch: Any
    height: int
    examples: int
    substituted: int


class Delivery:
    """Places runs on any thread, and finishes them on the caller's.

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
    ) -> None:
        self._back_to_host = layout is None and transform is not None
        if self._back_to_host:
            layout = Layout(jax.local_devices()[0])
        self.layout = layout
        self.x64 = x64
        self.placer = Placer(layout, x64)
        self.resident = resident
        self.transform = None
        if layout is not None and (transform is not None or resident is not None):
            self.transform = Transform(transform, layout)

    def fill(self, chunk: Chunk, plan: Plan, runs: Iterable[Run]) -> None:
        """Places `runs` as the chunk's items."""
        for run in runs:
            chunk.nbytes += _host_bytes(run.batch)
            with run.report.stage("transfer"):
                try:
                    chunk.items += self._items(plan, run)
                except DataError:
                    # A value that does not fit must not cost the steps before its own.
                    for single in _single_steps(run):
                        chunk.items += self._items(plan, single)
            chunk.report.add(run.report)

    def _items(self, plan: Plan, run: Run) -> list[Item]:
        schedule = plan.schedule
        if self.transform is None:
            batches = self.placer.place(run.batch, run.steps, schedule.height(run.step))
            if schedule.remainder == "pad":
                batches = list(map(with_mask, batches, self._masks(self.placer, plan, run)))
        else:
            batches = self.stage(self.placer, plan, run)
        height = schedule.height(run.step)
        examples = map(schedule.real_rows, range(run.step, run.step + run.steps))
        substituted = run.substituted.reshape(run.steps, -1 if run.mask.size else 0).sum(axis=1)
        return list(map(Item, batches, [height] * run.steps, examples, substituted.tolist()))

    def _masks(self, placer: Placer, plan: Plan, run: Run) -> list[Any]:
        placed = placer.place({MASK: run.mask}, run.steps, plan.schedule.batch_size, lenient=True)
        return [each[MASK] for each in placed]

    def stage(self, placer: Placer, plan: Plan, run: Run) -> list[Staged]:
        height = plan.schedule.height(run.step)
        inputs, host = run.batch if self.resident else separate(run.batch)
        words = placer.replicate(key_words(plan.seed, run.step, run.steps))
        nothing = [None] * len(words)
        placed = placer.place(inputs, run.steps, height, lenient=bool(self.resident))
        masks = self._masks(placer, plan, run) if plan.schedule.remainder == "pad" else nothing
        kept = self.placer.place(host, run.steps, height)
        return list(map(Staged, placed or nothing, words, masks, kept or nothing))

    def finish(self, item: Item) -> Batch:
        if self.transform is None or self.layout is None:
            return item.batch
        staged = item.batch
        with jax.set_mesh(self.layout.mesh):
            data = self.resident.data if self.resident else None
            batch = self.transform(item.height, staged.inputs, staged.key_words, data)
        batch = with_mask(rejoin(batch, staged.host_columns), staged.mask)
        return jax.tree.map(np.array, batch) if self._back_to_host else batch

    def finish_traced(self, height: int, staged: Staged, data: Batch) -> Batch:
        """`finish` inside a compiled loop, which columns that stay on the host cannot enter."""
        batch = staged.inputs
        if self.transform is not None:
            batch = self.transform(height, batch, staged.key_words, data)
        return with_mask(batch, staged.mask)

    def spec(self, plan: Plan) -> Any:
        """The shapes, dtypes and shardings of a full batch."""
        height = plan.schedule.height(plan.schedule.epoch_start(1))
        spec = self.placer.spec(plan.source.spec, height, lenient=bool(self.resident))
        if self.transform is not None and self.layout is not None:
            inputs, host = spec if self.resident else separate(spec)
            words = jax.ShapeDtypeStruct((2,), np.uint32, sharding=self.layout.replicated)
            with jax.set_mesh(self.layout.mesh):
                data = self.resident.data_spec if self.resident else None
                spec = rejoin(self.transform.spec(height, inputs, words, data), host)
        if plan.schedule.remainder == "pad":
            flag = {MASK: jax.ShapeDtypeStruct((), bool)}
            spec = with_mask(spec, self.placer.spec(flag, height, lenient=True)[MASK])
        if self._back_to_host:
            return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), spec)
        return spec


def _single_steps(run: Run) -> Iterable[Run]:
    height = len(run.mask) // run.steps
    for number in range(run.steps):
        rows = slice(number * height, (number + 1) * height)
        batch = jax.tree.map(lambda column: column[rows], run.batch)  # noqa: B023
        yield Run(run.step + number, 1, batch, run.mask[rows], run.substituted[rows], run.report)


def _host_bytes(batch: Batch) -> int:
    """About how much memory a batch takes. Objects are judged by a few of them."""
    total = 0
    for column in jax.tree.leaves(batch):
        total += column.nbytes
        if column.dtype == object and column.size:
            sample = column.ravel()[:: column.size // 8 + 1]
            total += sum(map(sys.getsizeof, sample)) * column.size // len(sample)
    return total
