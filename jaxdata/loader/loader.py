"""`Loader`: its settings and its position."""

from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Any, NoReturn, Self

import jax

from jaxdata.core.batches import Batch
from jaxdata.core.blame import Location
from jaxdata.core.nested_reads import serving
from jaxdata.core.source import ENDLESS, Source, source_of
from jaxdata.device.layout import Layout, layout_of
from jaxdata.device.resident import Resident
from jaxdata.errors import one_of, whole_number
from jaxdata.formats.arrays.source import from_arrays
from jaxdata.indices import Indices
from jaxdata.loader import checkpoints
from jaxdata.loader import state as states
from jaxdata.loader.checks import check_split, needs_no_split, warn_of_shared_lanes
from jaxdata.loader.collation import Collation
from jaxdata.loader.delivery import Delivery
from jaxdata.loader.feed import Feed
from jaxdata.loader.pipeline import Pipeline
from jaxdata.loader.plan import Plan, scheduled
from jaxdata.loader.stats import Stats
from jaxdata.order.bucket_schedule import BucketSchedule
from jaxdata.order.schedule import REMAINDERS, Schedule
from jaxdata.order.shuffles import Shuffle, choices_of
from jaxdata.progress import progress_bar
from jaxdata.rendering import html_facts
from jaxdata.runtime.jax_compat import x64_enabled
from jaxdata.views.dataset import Dataset
from jaxdata.views.summary import facts_of
from jaxdata.workers import workers_of
from jaxdata.workers.base import Workers

_ENDED = -1
_HOW_TO_END = "Set epochs=, and give a mix a length=."


class _Default(int):
    """A number that the user did not give."""


_ONE_UNLESS_ENDLESS = _Default(1)


class Loader:
    """Turns a dataset into batches that are sharded and prefetched.

    A batch depends only on the data, the settings, the seed and the step.

    Args:
        dataset: A `Dataset`, an array, or a pytree of arrays.
        batch_size: The rows of a batch, over all hosts. Over `buckets`, it may be a list with a
            size for each.
        shuffle: `True`, `GlobalShuffle()`, `StreamShuffle(...)` or `ShardShuffle(...)`. `True` is
            the stream shuffle for files that hold more than 1 GiB, and else the global one.
        seed: Decides the shuffle, the random steps and the transform's keys.
        epochs: How many a `for` loop runs. `None` is endless, as is a mix without a length.
        sharding: A `Sharding`, `PartitionSpec` or `Device`, a pytree of them, or "host" for numpy
            arrays. `None` splits the rows over every device.
        remainder: What fills an epoch's last batch: "wrap" (the next epoch), "pad" (copies, with a
            "row_mask"), "drop" or "short". The default is "wrap" when shuffled or endless, else
            "short".
        repeats: How many neighbouring rows each example fills, each with draws of its own.
        collate: `fn(examples)`, which makes a batch of any pytree, with any axes, from a list.
        groups: Into how many equal groups a batch is cut for `collate`. Its results are stacked on
            a new first axis, which is the one that is split over devices and hosts.
        transform: `fn(batch, key)`, jitted and run on the devices over the global batch.
        prefetch: The most batches to make ahead. By default it follows their size and cost.
        threads: How many threads read. By default it follows the need. With 0 the caller reads.
        processes: How many worker processes read, for Python maps that hold the GIL.
        workers: `jd.Ray(n)`, to read on a cluster.
        resident: Whether to keep the dataset on the devices and gather batches there.
        progress: Whether each loop shows a progress bar.

    Examples:
        >>> data = {"x": np.arange(100)}
        >>> loader = jd.Loader(data, 16, shuffle=True, seed=0)
        >>> next(iter(loader))["x"].shape
        (16,)

        Another loader goes on from its state, on any devices:

        >>> resumed = jd.Loader(data, 16, shuffle=True, seed=0, sharding="host")
        >>> resumed.set_state(loader.get_state())
        >>> resumed.step, len(resumed)
        (1, 6)

        An evaluation that counts each example once:

        >>> sum(int(batch["row_mask"].sum()) for batch in jd.Loader(data, 16, remainder="pad"))
        100
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | Sequence[int],
        *,
        shuffle: Shuffle = False,
        seed: int = 0,
        epochs: int | None = _ONE_UNLESS_ENDLESS,
        sharding: Any = None,
        remainder: str | None = None,
        repeats: int = 1,
        collate: Callable[[list[Any]], Any] | None = None,
        groups: int | None = None,
        transform: Callable[[Any, jax.Array], Any] | None = None,
        prefetch: int | None = None,
        threads: int | None = None,
        processes: int = 0,
        workers: Workers | None = None,
        resident: bool = False,
        progress: bool = False,
    ) -> None:
        self.dataset = dataset if isinstance(dataset, Dataset) else from_arrays(dataset)
        source = source_of(self.dataset)
        self._epochs = None if epochs is None else whole_number("epochs", epochs, 1)
        if source.size == ENDLESS:
            if epochs is not None and epochs is not _ONE_UNLESS_ENDLESS:
                raise ValueError(
                    f"epochs={epochs} cannot end this mix, which is endless. Give the mix a "
                    "length=, which is the rows of one epoch, or leave epochs out."
                )
            self._epochs = None
        if not source.size:
            raise ValueError("The dataset is empty. Check its files, and any slice or filter.")
        if transform is not None and not callable(transform):
            raise TypeError(f"transform must be a function of (batch, key), not {transform!r}.")

        self._choices = choices_of(shuffle)
        in_order = self._choices["kind"] == "sequential"
        self._is_evaluation = in_order and self._epochs == 1
        if remainder is None:
            remainder = "short" if in_order and self._epochs is not None else "wrap"
        one_of("remainder", remainder, *REMAINDERS)
        order, schedule = scheduled(source, self._choices, batch_size, remainder, repeats)
        if collate is None and groups is not None:
            raise ValueError(f"groups={groups} cuts a batch for collate, so pass collate= too.")
        collation = None if collate is None else Collation(collate, groups)
        if resident and (collation or isinstance(schedule, BucketSchedule)):
            raise ValueError(
                "resident=True needs every example in the same shapes, so it takes neither buckets "
                "nor collate. Use jd.pad, or leave resident out."
            )

        layout = layout_of(sharding, lenient=transform is not None)
        is_plain = sharding is None and transform is None and collation is None
        if is_plain and needs_no_split(schedule, layout, source):
            layout = None
        check_split(schedule, layout, collation)
        if layout is not None and "parallelism" in order and type(schedule) is Schedule:
            rows_by_host = layout.rows_by_host(schedule.batch_size)
            warn_of_shared_lanes(order["kind"], schedule, rows_by_host)
        if serving.get():  # A from_source object is at work, and no other thread would get a turn.
            threads = 0
        x64 = x64_enabled()
        held = _resident(source, layout, x64) if resident else None
        self._feed = Feed(
            Plan(held or source, schedule, order, whole_number("seed", seed)),
            Delivery(layout, x64, transform, held, collation),
            prefetch=None if prefetch is None else whole_number("prefetch", prefetch),
            threads=None if threads is None else whole_number("threads", threads),
            workers=None if held else workers_of(processes, workers),
        )
        self._progress = progress
        self._step = 0
        self._just_moved = False
        self._loop_number = 0

    @property
    def step(self) -> int:
        """The number of the next batch."""
        return self._step

    @property
    def epoch(self) -> int:
        """The epoch that the next batch starts in."""
        return self._schedule.epoch_of(self._step)

    @property
    def batch_size(self) -> Any:
        """The rows of a batch, or over `buckets` a list with those of each."""
        if isinstance(schedule := self._schedule, BucketSchedule):
            return [part.batch_size for part in schedule.buckets]
        return schedule.batch_size

    @property
    def spec(self) -> Any:
        """A full batch's `jax.ShapeDtypeStruct`s, with their shardings."""
        if len(self._schedule.parts) > 1:
            raise ValueError("Each bucket has a shape of its own. loader.specs lists them all.")
        return self._feed.spec(self._schedule.first_step)

    @property
    def specs(self) -> list[Any]:
        """The `spec` of each bucket that has examples, in turn, and of short last batches."""
        return list(map(self._feed.spec, self._schedule.steps_of_each_shape()))

    @property
    def stats(self) -> Stats:
        """How fast the loader has been, whether the caller waited, and on what."""
        return self._feed.meter.stats()

    @property
    def _schedule(self) -> Schedule:
        return self._feed.plan.schedule

    def _coming_loop(self) -> tuple[int, int]:
        """The first step of the next loop, and the step at which it ends."""
        if self._epochs is None:
            return self._step, ENDLESS
        schedule = self._schedule
        first_epoch = self.epoch - self.epoch % self._epochs
        start, end = (schedule.epoch_start(first_epoch + n) for n in (0, self._epochs))
        if self._just_moved:
            finished = schedule.epoch_before(self._step) < first_epoch
            return self._step, self._step if finished else end
        return max(start, schedule.first_step) if self._is_evaluation else self._step, end

    def __len__(self) -> int:
        """The number of batches in the coming loop."""
        if self._epochs is None:
            raise TypeError(f"An endless loader has no length. {_HOW_TO_END}")
        start, end = self._coming_loop()
        return end - start

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Batch]:
        start, end = self._coming_loop()
        self._feed.begin_loop(start, end)
        self._loop_number += 1
        self._step, self._just_moved = start, False
        return (_LoopWithBar if self._progress else _Loop)(self, end)

    def scan(self, fn: Callable[[Any, Any], tuple[Any, Any]], carry: Any) -> tuple[Any, Any]:
        """Runs the coming loop on the devices, as `jax.lax.scan(fn, carry, batches)` would.

        Columns that stay on the host are left out. If `fn` or a read fails, the position stays.

        Args:
            fn: `fn(carry, batch)`, which returns the next carry and an output.
            carry: The first carry.

        Returns:
            The last carry and the stacked outputs, which are `None` if the loop is empty.
        """
        if self._epochs is None:
            raise ValueError(f"scan runs a whole loop, and this one is endless. {_HOW_TO_END}")
        start, end = self._coming_loop()
        self._feed.begin_loop(start, end)
        self._loop_number += 1
        longest = self._schedule.epoch_start(self._epochs) - self._schedule.epoch_start(0)
        result = self._feed.scan(fn, carry, range(start, end), longest)
        self._step, self._just_moved = end, False
        return result

    def _checked_step(self, step: int) -> int:
        step = whole_number("step", step)
        if step < (first := self._schedule.first_step):
            raise ValueError(
                f"Step {step} had another batch size or dataset, which changed at step {first}. "
                "Replay it on a loader with the earlier one."
            )
        return step

    def batch_at(self, step: int) -> Batch:
        """The batch of any `step`. The position does not move."""
        return self._feed.batch_at(self._checked_step(step))

    def indices_at(self, step: int) -> Indices:
        """The dataset's index behind each row of `step`'s global batch."""
        return self._feed.plan.indices_at(self._checked_step(step))

    def locate(self, step: int) -> list[list[Location]]:
        """For each row of `step`'s global batch, its records. A packed row has several."""
        plan = self._feed.plan
        return plan.source.locations(plan.whole_request(self._checked_step(step)))

    def seek(self, step: int) -> None:
        """Makes `step` the next batch. The next loop ends where an unbroken one would have."""
        self._step = self._checked_step(step)
        self._just_moved = True
        self._loop_number += 1

    def get_state(self) -> dict[str, Any]:
        """The position as a small JSON-able dict, the same on every host."""
        return states.save(self._feed.plan, self._step)

    def set_state(self, state: dict[str, Any]) -> None:
        """Goes on from a `state` that any topology saved. Refuses other data or settings."""
        plan, step = states.restore(state, self._feed.plan, self._choices)
        self._feed.use(plan)
        self.seek(step)

    async def save(self, directory: Any) -> Awaitable[None]:
        """For Orbax's `save_checkpointables`, which stores the present state in `directory`."""
        return checkpoints.save(directory, self.get_state())

    async def load(self, directory: Any) -> Awaitable[None]:
        """For Orbax's `load_checkpointables`, which sets the state stored in `directory`."""
        return checkpoints.load(directory, self.set_state)

    def __copy__(self) -> Self:
        """A loader that stands at the start of this one's coming loop, and moves by itself."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _feed=self._feed.twin(), _step=self._coming_loop()[0])
        return twin

    def close(self) -> None:
        """Stops the threads and workers now, rather than when the loader is dropped.

        The position stays, and another loop starts them again.
        """
        self._feed.close()

    def __repr__(self) -> str:
        plan = self._feed.plan
        return (
            f"<{type(self).__name__} of {repr(self.dataset).strip('<>')}: "
            f"batch_size={self.batch_size}, shuffle={plan.shuffle['kind']}, seed={plan.seed}, "
            f"epochs={self._epochs}, remainder={plan.schedule.remainder}, at step {self._step}>"
        )

    def _repr_html_(self) -> str:
        plan = self._feed.plan
        settings = {
            "batch_size": self.batch_size,
            "shuffle": plan.shuffle["kind"],
            "seed": plan.seed,
            "epochs": self._epochs or "endless",
            "remainder": plan.schedule.remainder,
            "position": f"step {self._step:,}, epoch {self.epoch:,}",
            "stats": self.stats,
        }
        return html_facts(type(self).__name__, facts_of(source_of(self.dataset)) | settings)


class _Loop:
    """One `for` loop. After an error, `next` tries the same step again."""

    def __init__(self, loader: Loader, end: int) -> None:
        self._loader = loader
        self._number = loader._loop_number
        self._end = end
        self._delivery = loader._feed.delivery
        self._count = loader._feed.meter.handed_over
        self._ready = deque[Any]() if loader.step == end else self._pipeline().ready

    def _pipeline(self) -> Pipeline:
        loader = self._loader
        # An evaluation is seldom run again at once, so reading past its end would be waste.
        return loader._feed.run_from(loader.step, self._end if loader._is_evaluation else ENDLESS)

    def __iter__(self) -> "_Loop":
        return self

    def __next__(self) -> Batch:
        loader = self._loader
        if self._number != loader._loop_number or loader._step >= self._end:
            self._raise_end()
        if not self._ready:
            pipeline = self._pipeline()
            pipeline.refill()
            self._ready = pipeline.ready
        placed, examples, substituted = self._ready[0]
        batch = self._delivery.finish(placed)
        if self._delivery.may_finish_early and len(self._ready) > 1:
            self._delivery.finish_early(self._ready)
        # Nothing is called between these two, so Ctrl-C cannot part them.
        del self._ready[0]
        loader._step += 1
        self._count(examples, substituted)
        return batch

    def _raise_end(self) -> NoReturn:
        if self._number in (self._loader._loop_number, _ENDED):
            self._number = _ENDED
            raise StopIteration
        raise RuntimeError(
            "This iterator was retired by a later iter(), seek, set_state or scan on its "
            "loader. Start a new loop, or use batch_at(step) to look at a batch without moving."
        )


class _LoopWithBar(_Loop):
    def __init__(self, loader: Loader, end: int) -> None:
        super().__init__(loader, end)
        total = None if end == ENDLESS else end - loader.step
        self._bar = progress_bar("batches", total, "batch", requested=True)

    def __next__(self) -> Batch:
        if self._loader.step >= self._end:
            self._bar.close()
        batch = super().__next__()
        self._bar.update()
        return batch


def _resident(source: Source, layout: Layout | None, x64: bool) -> Resident:
    if layout is None:
        raise ValueError('resident=True keeps data on devices, so it cannot have sharding="host".')
    return Resident(source, layout, x64)
