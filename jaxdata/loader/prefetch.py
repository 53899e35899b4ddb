"""Puts another library's batches on the devices."""

import logging
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, Self

import jax
import numpy as np

from jaxdata.core.batches import Batch, adopted, host_bytes, plain
from jaxdata.core.source import ENDLESS
from jaxdata.device.hosts import has_company
from jaxdata.device.layout import Layout, layout_of
from jaxdata.device.placement import Placer
from jaxdata.errors import whole_number
from jaxdata.loader.autotuner import Autotuner
from jaxdata.loader.checks import check_not_forked
from jaxdata.loader.chunk import Chunk
from jaxdata.loader.pipeline import Pipeline, Work
from jaxdata.loader.stats import Meter, Stats
from jaxdata.loader.supply import RAN_DRY, Supply
from jaxdata.runtime.jax_compat import x64_enabled
from jaxdata.runtime.locks import Lock

_log = logging.getLogger("jaxdata")
_MOST_STEPS_A_CHUNK = 16
_NO_BATCH = object()


def host_shard(sharding: Any = None) -> tuple[int, int]:
    """The (index, count) by which this host should shard its data for `prefetch`.

    Hosts that hold the same rows, as under a model axis, get the same index.

    Args:
        sharding: The one that `prefetch` will get.
    """
    layout = layout_of(sharding)
    return (0, 1) if layout is None else layout.host_shard()


def prefetch(
    batches: Iterable[Any], sharding: Any = None, *, steps: int | None = None
) -> "Prefetcher":
    """Reads this host's batches ahead on a thread, and yields global batches on the devices.

    Args:
        batches: Pytrees of arrays that hold this host's rows, as `host_shard` divides them.
            On one host, the arrays may have any axes. If their first ones differ, each is
            replicated unless a pytree of shardings names it.
        sharding: A `Sharding`, `PartitionSpec` or `Device`, a pytree of them, or "host" for numpy
            arrays. `None` splits the rows over every device.
        steps: How many batches to take. Without it, hosts agree a few steps ahead on whether data
            is left, and all raise if only some ran dry.

    Returns:
        An iterator with `stats` and `close()`, and `get_state()` and `set_state(state)` if the
        iterator of `batches` has those.

    Examples:
        >>> batches = ({"x": np.full((8, 3), step)} for step in range(2))
        >>> [(isinstance(b["x"], jax.Array), b["x"].shape) for b in jd.prefetch(batches)]
        [(True, (8, 3)), (True, (8, 3))]
    """
    limit = None if steps is None else whole_number("steps", steps)
    return Prefetcher(iter(batches), layout_of(sharding), limit)


class Prefetcher:
    """The iterator that `prefetch` returns."""

    def __init__(self, batches: Iterator[Any], layout: Layout | None, steps: int | None) -> None:
        self._batches = batches
        self._layout = layout
        self._steps = steps
        self._placer = Placer(layout, x64_enabled())
        self._meter = Meter()
        self._step = 0
        self._start()

    def _start(self) -> None:
        check_not_forked(self._layout)
        self._supply = None
        devices = self._layout.devices if self._layout else []
        if self._steps is None and has_company(devices):
            self._supply = Supply(devices)
        self._work = _Pulling(self._batches, self._placer, self._supply)
        self._state = self._work.state()
        self._ended = False
        tuner = Autotuner(
            1, None, (1, _MOST_STEPS_A_CHUNK), placing_holds_gil=self._placer.moves_no_data
        )
        stop = ENDLESS if self._steps is None else self._steps
        self._pipeline = Pipeline(self._work, self._step, stop, tuner, self._meter)
        self._finalizer = weakref.finalize(self, self._pipeline.close)

    @property
    def stats(self) -> Stats:
        """As a loader's. Time inside the iterator counts as "read"."""
        return self._meter.stats()

    def get_state(self) -> Any:
        """The iterator's own state, as of the last batch handed over."""
        self._require("get_state")
        return self._state

    def set_state(self, state: Any) -> None:
        """Drops what was read ahead, and passes `state` on to the iterator."""
        self._require("set_state")
        self.close()
        with self._work.pulling:
            self._batches.set_state(state)  # type: ignore[attr-defined]
        self._step = 0
        self._start()

    def _require(self, method: str) -> None:
        if not hasattr(self._batches, method):
            raise TypeError(
                f"{type(self._batches).__name__} has no {method}, so there is no state to pass on. "
                "Use an iterator that has one, as grain's do, or jd.Loader."
            )

    def close(self) -> None:
        """Stops reading ahead, and ends the iteration."""
        self._ended = True
        self._finalizer()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        if self._ended or self._step == self._steps:
            raise StopIteration
        if self._pipeline.closed:
            raise RuntimeError(
                f"An error, an interrupt or a fork broke this iterator off after {self._step} "
                "batches, and what it had read ahead is gone. Call set_state(get_state()), or "
                "prefetch anew."
            )
        self._pipeline.refill()
        batch, height, state = self._pipeline.ready.popleft()
        try:
            self._check_supply(height)
        except BaseException as error:
            self._ended = isinstance(error, StopIteration)
            self._finalizer()
            raise
        self._state = state
        self._step += 1
        self._meter.handed_over(height, 0)
        return batch

    def _check_supply(self, height: int) -> None:
        """Raises `StopIteration` where the data has ended on every host."""
        if self._supply is not None:
            self._supply.check(self._step)
        if height == RAN_DRY and self._steps is not None:
            raise ValueError(f"steps={self._steps}, but the data ran dry after {self._step}.")
        if height == RAN_DRY:
            raise StopIteration


class _Pulling(Work):
    keeps_thread = True  # A generator may be inside a context that holds for its thread alone.

    def __init__(self, batches: Iterator[Any], placer: Placer, supply: Supply | None) -> None:
        self._batches = batches
        self._placer = placer
        self._supply = supply
        self._hosts = 1 if placer.layout is None else placer.layout.host_shard()[1]
        self._spans_hosts = placer.layout is not None and placer.layout.spans_hosts
        self._over = False
        self.pulling = Lock()
        self.state = getattr(batches, "get_state", lambda: None)

    def read(self, chunk: Chunk) -> None:
        with self.pulling, chunk.report.stage("read"):
            for _ in range(chunk.count):
                if self._over:
                    # Raised, its traceback would keep the batches before it alive.
                    chunk.parts[-1].error = RuntimeError("The iterator has ended.")
                    break
                try:
                    batch = next(self._batches, _NO_BATCH)
                    # The copy lets the iterator reuse its buffers.
                    entry = (None, RAN_DRY, None) if batch is _NO_BATCH else self._copied(batch)
                except BaseException:
                    self._over = True
                    raise
                self._over |= batch is _NO_BATCH
                copy, height, state = entry
                copy, device_bytes = self._placer.prepare(copy)
                chunk.add((copy, height, state), device_bytes)
                chunk.nbytes += host_bytes(copy)
                if self._supply is not None:
                    self._supply.add(height)

    def _copied(self, batch: Any) -> tuple[Batch, int, Any]:
        copy = plain(adopted(batch))
        heights = {len(array) for array in jax.tree.leaves(copy) if array.ndim}
        if not heights:
            raise ValueError(
                f"prefetch needs batches, which are arrays with rows, and got {batch!r:.200}. "
                "Batch the data first."
            )
        if self._spans_hosts and not _has_only_rows(copy):
            shapes = jax.tree.map(np.shape, copy)
            raise ValueError(
                "Across hosts, prefetch joins each array along its first axis, so those must all "
                f"be equally long. They have the shapes {shapes}. Stack one such batch for each "
                "of this host's devices on a new first axis."
            )
        return copy, heights.pop() * self._hosts if len(heights) == 1 else 0, self.state()

    def place(self, entry: tuple[Batch, int, Any], items: list[Any]) -> None:
        batch, height, state = entry
        items.append((None if height == RAN_DRY else self._placed(batch, height), height, state))

    def _placed(self, batch: Batch, height: int) -> Batch:
        layout = self._placer.layout
        if layout is not None and height % layout.row_parts:
            raise ValueError(
                f"A batch of {height} rows cannot be split over {layout.describe_row_parts()}. "
                "Change the batch size. If it is a short last batch, drop or pad it."
            )
        if _has_only_rows(batch):
            return self._placer.place(batch, 1, height)[0]
        return self._placer.place_whole(batch, height or None)

    def stalled(self, step: int, seconds: float) -> None:
        _log.warning("Waited %.0f s for batch %d of the iterator.", seconds, step)

    def close(self) -> None:
        self._over = True


def _has_only_rows(batch: Batch) -> bool:
    return len({array.shape[:1] for array in jax.tree.leaves(batch)}) == 1
