"""Keeps a loader's background work going, from loop to loop, at the step that the loader wants."""

import math
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import jax

from jaxdata.core.batches import Batch
from jaxdata.core.source import ENDLESS
from jaxdata.device.placement import Placer
from jaxdata.device.scan import Scanner
from jaxdata.loader.autotuner import Autotuner
from jaxdata.loader.checks import check_hosts_agree, check_not_forked
from jaxdata.loader.chunk import PART_BYTES
from jaxdata.loader.delivery import Delivery
from jaxdata.loader.dispatch import Dispatch
from jaxdata.loader.lookahead import Lookahead
from jaxdata.loader.pipeline import Pipeline
from jaxdata.loader.plan import Plan
from jaxdata.loader.reader import Reader, StepRows
from jaxdata.loader.stats import Meter
from jaxdata.loader.steps import Placing, Steps
from jaxdata.runtime.limits import usable_cores
from jaxdata.runtime.report import Report
from jaxdata.workers.base import Workers

_LONGEST_STACK = 256
_MOST_JOINING_THREADS = 8


class Feed:
    def __init__(
        self,
        plan: Plan,
        delivery: Delivery,
        prefetch: int | None,
        threads: int | None,
        workers: Workers | None,
    ) -> None:
        self._pipeline: Pipeline | None = None
        self.delivery = delivery
        self.meter = Meter()
        self._threads = threads
        self._prefetch = prefetch
        self._workers = workers
        self._tuner = Autotuner(threads, prefetch, placing_holds_gil=delivery.placer.moves_no_data)
        self._scanner: Scanner | None = None
        self._ahead: Lookahead | Dispatch | None = None
        self._loop_end = ENDLESS
        self.use(plan)

    def twin(self) -> "Feed":
        """One with the same settings and compiled transform, and background work of its own."""
        return Feed(self.plan, self.delivery, self._prefetch, self._threads, self._workers)

    def use(self, plan: Plan) -> None:
        """Switches to a plan."""
        self.close()
        self.plan = plan
        layout = self.delivery.layout
        self._spans_hosts = layout is not None and layout.spans_hosts
        rows = {height: self.delivery.rows(height) for height in plan.schedule.heights}
        collation = self.delivery.collation
        self._reader = Reader(plan, rows, same_shapes=self._spans_hosts, collation=collation)

    def spec(self, step: int) -> Any:
        return self.delivery.spec(self.plan, step, self._reader.row_spec(step))

    def close(self) -> None:
        if self._pipeline is not None:
            self._pipeline.close()
            self._pipeline = self._ahead = None

    def __del__(self) -> None:
        # weakref.finalize would keep alive a loader whose transform is a method of its owner.
        self.close()

    def _prepare_devices(self) -> None:
        check_not_forked(self.delivery.layout)
        if self.delivery.resident is not None:
            self.delivery.resident.load()

    def begin_loop(self, step: int, end: int) -> None:
        check_not_forked(self.delivery.layout)
        if self._spans_hosts and self.delivery.layout is not None:
            groups = self.delivery.groups
            check_hosts_agree(self.plan, groups, step, end, self.delivery.layout.devices)
        self._prepare_devices()
        self.meter.start_loop()
        self._loop_end = end
        if self._ahead:
            self._ahead.loop_end = end

    def run_from(self, step: int, stop: int) -> Pipeline:
        """The pipeline whose next item is `step`'s. It is started if there is none."""
        pipeline = self._pipeline
        if pipeline is None or pipeline.closed or pipeline.step != step or step >= pipeline.stop:
            placing = Placing(self.delivery.prepare, partial(self.delivery.place, self.plan))
            pipeline = self._start(placing, step, stop)
        return pipeline

    def _start(self, placing: Placing, step: int, stop: int, count: int | None = None) -> Pipeline:
        """Starts a pipeline. `count` fixes the steps in a chunk."""
        self.close()
        check_not_forked(self.delivery.layout)
        reader, tuner = self._reader, self._tuner
        if self._workers and reader.rows_a_step:
            began = time.perf_counter()
            self._ahead = Dispatch(reader, self._workers, step, count)
            self.meter.received(Report(), time.perf_counter() - began)
            count, shares = self._ahead.division.count, self._ahead.division.shares
            threads = min(usable_cores(), shares, _MOST_JOINING_THREADS)
            # Starting workers is slow, so they go on past the end of an evaluation.
            tuner, stop = Autotuner(threads, None, (count, count)), ENDLESS
        else:
            self._ahead = Lookahead(reader, step, stop)
            if count is not None:
                tuner = Autotuner(self._threads, self._prefetch, (count, count))
        self._ahead.loop_end = self._loop_end
        work = Steps(reader, placing, self._ahead)
        self._pipeline = Pipeline(work, step, stop, tuner, self.meter)
        return self._pipeline

    def batch_at(self, step: int) -> Batch:
        self._prepare_devices()
        [rows] = self._reader.read(step, 1)
        items: list[Any] = []
        self.delivery.place(self.plan, rows, items)
        return self.delivery.finish(items[0][0])

    def _stack_length(self, longest_loop: int) -> int:
        """Every host must launch the same programs, so it follows from the data alone."""
        if self.plan.bucketing or self.delivery.collation:  # Neighbouring steps differ in shape.
            return 1
        leaves = jax.tree.leaves(self.plan.source.spec)
        row_bytes = sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in leaves)
        fitting = PART_BYTES // max(row_bytes * self.plan.schedule.batch_size, 1)
        return max(min(fitting, _LONGEST_STACK, longest_loop), 1)

    def scan(self, fn: Any, carry: Any, loop: range, longest_loop: int) -> tuple[Any, Any]:
        step, end = loop.start, loop.stop
        delivery, plan = self.delivery, self.plan
        if delivery.layout is None:
            raise ValueError('scan runs on the devices, so it cannot have sharding="host".')
        self._scanner = self._scanner or Scanner(delivery.layout, delivery.finish_traced)
        length = self._stack_length(longest_loop)
        placer = Placer(delivery.layout, delivery.x64, stack=length)

        def prepare(rows: StepRows) -> list[tuple[StepRows, int]]:
            # However few its steps, a stack is filled up to its length.
            return [(rows._replace(batch=placer.prepare(rows.batch)[0]), PART_BYTES)]

        def place(rows: StepRows, items: list[Any]) -> None:
            [staged] = delivery.stage(placer, plan, rows)
            counts = zip(*rows.counts(plan.schedule), strict=True)
            items += [(staged, len(rows.steps), each) for each in counts]

        def stacks(pipeline: Pipeline) -> Iterator[tuple[int, int, Any]]:
            while (first := pipeline.step) < end:
                pipeline.refill()
                staged, steps, _ = pipeline.ready[0]
                steps = min(steps, end - first)
                for _ in range(steps):
                    self.meter.handed_over(*pipeline.ready.popleft()[2])
                yield staged.height, steps, staged.on_devices()

        data = delivery.resident.data if delivery.resident else None
        try:
            pipeline = self._start(Placing(prepare, place), step, end, length)
            return self._scanner.scan(fn, carry, stacks(pipeline), data)
        finally:
            self.close()
