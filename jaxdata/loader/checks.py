"""Checks that a schedule suits the devices and hosts, and that the hosts agree on it."""

import math
import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxdata.core.source import Source
from jaxdata.device.hosts import exchange
from jaxdata.device.layout import Layout
from jaxdata.device.narrowing import stays_on_host
from jaxdata.hashing import derive, digest
from jaxdata.loader.collation import Collation
from jaxdata.loader.plan import Plan
from jaxdata.order.bucket_schedule import BucketSchedule
from jaxdata.order.schedule import Schedule
from jaxdata.runtime.jax_compat import backends_started

_inherited_devices = False


def _note_fork() -> None:
    global _inherited_devices
    _inherited_devices = backends_started()


os.register_at_fork(after_in_child=_note_fork)


def check_not_forked(layout: Layout | None) -> None:
    """A child has JAX's devices without the threads behind them, and would wait for ever."""
    if _inherited_devices and layout is not None:
        raise RuntimeError(
            "This process was forked after JAX had started, so it cannot use JAX's devices. Pass "
            'sharding="host" and no transform, or start it with multiprocessing\'s "spawn".'
        )


def needs_no_split(schedule: Schedule, layout: Layout | None, source: Source) -> bool:
    """Whether batches that the devices do not divide never reach them, as raw records do not."""
    return (
        layout is not None
        and not layout.spans_hosts
        and any(height % layout.row_parts for height in schedule.heights)
        and all(stays_on_host(leaf.dtype) for leaf in jax.tree.leaves(source.spec))
    )


def check_split(schedule: Schedule, layout: Layout | None, collation: Collation | None) -> None:
    parts, among = (layout.row_parts, layout.describe_row_parts()) if layout else (1, "")
    if collation and collation.groups:
        _check_multiple(
            f"groups={collation.groups}", collation.groups, parts, f"split over {among}"
        )
        parts, among = collation.groups, f"groups={collation.groups}"
    elif collation and layout and layout.spans_hosts:
        raise ValueError(
            "collate needs a whole batch, and each host has only its own rows. Pass "
            f"groups={parts}, or a multiple of it, to collate the rows of each device apart."
        )
    for number, part in schedule.parts.items():
        whose = f" of bucket {number}" if isinstance(schedule, BucketSchedule) else ""
        _check_part(part, whose, parts, among)


def _check_part(schedule: Schedule, whose: str, parts: int, among: str) -> None:
    size, batch_size, repeats = schedule.size, schedule.batch_size, schedule.repeats
    setting, both = f"batch_size={batch_size}{whose}", math.lcm(parts, repeats)
    _check_multiple(setting, batch_size, repeats, f"filled with repeats={repeats}", both)
    _check_multiple(setting, batch_size, parts, f"split over {among}", both)
    if schedule.remainder == "drop" and size < schedule.examples:
        raise ValueError(
            f'remainder="drop" leaves no batch{whose}: there are {size} examples, and a batch '
            f'takes {schedule.examples}. Use a smaller batch, or remainder="pad".'
        )
    if schedule.remainder == "short" and (last := size % schedule.examples * repeats) % parts:
        raise ValueError(
            f"The last batch{whose} has {last} rows, which cannot be split over {among}. Use "
            'remainder="pad", which fills it and adds a "row_mask", or "drop".'
        )


def _check_multiple(setting: str, value: int, factor: int, how: str, good: int = 0) -> None:
    if value % factor:
        below = value - value % (good := good or factor)
        near = " or ".join(str(each) for each in (below, below + good) if each)
        raise ValueError(f"{setting} cannot be {how}. Use {near}.")


def warn_of_shared_lanes(
    kind: str, schedule: Schedule, rows_by_host: Mapping[int, Iterable[range]]
) -> None:
    """Hosts that share a lane each read all of its blocks, or else make a request a row."""
    lanes, batch_size = schedule.lanes, schedule.batch_size
    parts = {frozenset(runs) for runs in rows_by_host.values()}
    rows_a_lane, rest = divmod(batch_size, lanes)
    # A host's run of rows that ends where another of its own starts makes no border.
    borders = [{run.start for run in part} ^ {run.stop for run in part} for part in parts]
    if len(parts) > 1 and (rest or any(row % rows_a_lane for rows in borders for row in rows)):
        fitting = math.gcd(batch_size, *(row for rows in borders for row in rows))
        better = math.lcm(batch_size // fitting, math.gcd(lanes, batch_size))
        fix = f"jd.{kind.title()}Shuffle(parallelism={better})"
        fix += f", or file_parallelism={better} on RecordInput" * (kind == "shard")
        warnings.warn(
            f"The {kind} shuffle's {lanes} lanes do not divide among {len(parts)} hosts, so hosts "
            f"read blocks of which they use only part. Use {fix}. That changes the order of the "
            "batches.",
            stacklevel=3,
        )


def check_hosts_agree(
    plan: Plan, groups: int | None, step: int, end: int, devices: Sequence[Any]
) -> None:
    """Raises on every host if any has other data, other settings or another step."""
    schedule = plan.schedule
    facts = {
        "data (its files, their order or their sizes)": plan.identity.among_hosts,
        "seed": plan.seed,
        "batch_size": schedule.batch_size,
        "buckets or their batch sizes": plan.buckets_described,
        "repeats": schedule.repeats,
        "groups": groups,
        "remainder": schedule.remainder,
        "shuffle": plan.shuffle,
        "step": [step, schedule.first_step, schedule.first_example],
        "last step (epochs)": end,
    }
    own = np.array([derive(digest(fact)) for fact in facts.values()], np.uint64)
    heard = exchange(own, devices)
    for number, name in enumerate(facts):
        camps: dict[int, list[int]] = {}
        for host, message in sorted(heard.items()):
            camps.setdefault(int(message[number]), []).append(host)
        if len(camps) > 1:
            sides = " against ".join(map(str, camps.values()))
            raise ValueError(
                f"The hosts' loaders disagree on the {name}: processes {sides}. Give every host "
                "the same full dataset, settings and state; each then reads only its own rows."
            )
