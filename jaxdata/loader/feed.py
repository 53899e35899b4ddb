"""Keeps a loader's background work going, from loop to loop, at the step that the loader wants."""

import logging
import math
from collections.abc import Iterator
from typing import Any

import jax

from jaxdata.dataset.batches import Batch
from jaxdata.dataset.source import ENDLESS
from jaxdata.device.placement import Placer
from jaxdata.device.scan import Scanner
from jaxdata.loader.delivery import Delivery
from jaxdata.loader.pipeline import Chunk, Pace, Pipeline, default_threads
from jaxdata.loader.plan import Plan
from jaxdata.loader.processes import Processes
from jaxdata.loader.reader import Lookahead, Reader, Run
from jaxdata.loader.state import check_hosts_agree
from jaxdata.loader.stats import Meter

_log = logging.getLogger("jaxdata")
_STACK_BYTES = 4 << 20
_LONGEST_STACK = 256


class Feed:
    def __init__(
        self,
        plan: Plan,
        delivery: Delivery,
        *,
        prefetch: int | None,
        threads: int | None,
        processes: int,
    ) -> None:
        self.delivery = delivery
        self.meter = Meter()
        self._prefetch = prefetch
        self._threads = threads
        self._process_count = processes
        self._pace = Pace(threads, prefetch)
        self._pipeline: Pipeline | None = None
        self._scanner: Scanner | None = None
        self.use(plan)

    def use(self, plan: Plan) -> None:
        """Switches to a plan."""
        self.close()
        self.plan = plan
        layout = self.delivery.layout
        self._spans_hosts = layout is not None and layout.spans_hosts
        rows = {height: self.delivery.placer.rows(height) for height in plan.schedule.heights}
        self._reader = Reader(plan, rows, same_shapes=self._spans_hosts)

    def close(self) -> None:
        if self._pipeline is not None:
            self._pipeline.close()
            self._pipeline = None

    def _load_resident(self) -> None:
        if self.delivery.resident is not None:
            self.delivery.resident.load(self._threads or default_threads())

    def begin_loop(self, step: int, end: int) -> None:
        if self._spans_hosts and self.delivery.layout is not None:
            check_hosts_agree(self.plan, step, end, self.delivery.layout.devices)
        self._load_resident()
        self.meter.start_loop()

    def run_from(self, step: int, stop: int) -> Pipeline:
        """The pipeline whose next item is `step`'s. It is started if there is none."""
        pipeline = self._pipeline
        if pipeline is None or pipeline.closed or pipeline.step != step or step >= pipeline.stop:
            plan, delivery = self.plan, self.delivery
            pipeline = self._start(lambda chunk, runs: delivery.fill(chunk, plan, runs), step, stop)
        return pipeline

    def _start(self, fill: Any, step: int, stop: int, count: int | None = None) -> Pipeline:
        """Starts a pipeline whose chunks are read here and placed by `fill(chunk, runs)`."""
        self.close()
        reader, pace, on_close = self._reader, self._pace, None
        if self._process_count and reader.rows_a_step:
            count = count or Processes.steps_a_task(reader)
            processes = Processes(reader, self._process_count, step, count)
            read, on_close = processes.runs, processes.close
            # One thread places what the processes read, in order. Starting them is slow, so they
            # go on past the end of an evaluation.
            pace, stop = Pace(1, None, (count, count)), ENDLESS
        else:
            read = Lookahead(reader, stop).runs
            if count is not None:
                pace = Pace(self._threads, self._prefetch and None, (count, count))

        def produce(chunk: Chunk) -> None:
            fill(chunk, read(chunk.step, chunk.count, chunk.threads))

        def stalled(step: int, seconds: float) -> None:
            _log.warning("Waited %.0f s for step %d%s.", seconds, step, reader.files_of(step))

        self._pipeline = Pipeline(produce, step, stop, pace, self.meter, stalled, on_close)
        return self._pipeline

    def take(self, step: int, stop: int) -> Batch:
        pipeline = self.run_from(step, stop)
        item = pipeline.peek()
        batch = self.delivery.finish(item)
        pipeline.advance()
        self.meter.handed_over(item.examples, item.substituted)
        return batch

    def batch_at(self, step: int) -> Batch:
        self._load_resident()
        self.delivery.fill(chunk := Chunk(step, 1), self.plan, self._reader.runs(step, 1))
        return self.delivery.finish(chunk.items[0])

    def scan(self, fn: Any, carry: Any, step: int, end: int) -> tuple[Any, Any]:
        delivery, plan = self.delivery, self.plan
        if delivery.layout is None:
            raise ValueError('scan runs on the devices, so it cannot have sharding="host".')
        self._scanner = self._scanner or Scanner(delivery.layout, delivery.finish_traced)
        # Every host must launch the same programs, so the length follows from the data alone.
        leaves = jax.tree.leaves(plan.source.spec)
        row_bytes = sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in leaves)
        fitting = _STACK_BYTES // max(row_bytes * plan.schedule.batch_size, 1)
        length = max(min(fitting, _LONGEST_STACK), 1)
        placer = Placer(delivery.layout, delivery.x64, stack=length)

        def fill(chunk: Chunk, runs: Iterator[Run]) -> None:
            for run in runs:
                with run.report.stage("transfer"):
                    [staged] = delivery.stage(placer, plan, run)
                chunk.items += [(run, staged._replace(host_columns=None))] * run.steps
                chunk.nbytes += row_bytes * len(run.mask)
                chunk.report.add(run.report)

        def stacks(pipeline: Pipeline) -> Iterator[tuple[int, int, Any]]:
            while pipeline.step < end:
                run, staged = pipeline.peek()
                steps = range(run.step, min(run.step + run.steps, end))
                pipeline.advance(run.steps)
                examples = sum(map(plan.schedule.real_rows, steps))
                self.meter.handed_over(examples, int(run.substituted.sum()), len(steps))
                yield plan.schedule.height(run.step), len(steps), staged

        data = delivery.resident.data if delivery.resident else None
        try:
            return self._scanner.scan(fn, carry, stacks(self._start(fill, step, end, length)), data)
        finally:
            self.close()
