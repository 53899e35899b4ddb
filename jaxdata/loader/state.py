"""The saved state of a loader. Resuming goes on with the very same stream, or is refused."""

import json
import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from jaxdata.core.source import ENDLESS
from jaxdata.errors import one_of, whole_number
from jaxdata.hashing import digest
from jaxdata.loader.identity import Identity
from jaxdata.loader.plan import Plan
from jaxdata.loader.state_1 import migrated
from jaxdata.order.bucket_schedule import BucketSchedule
from jaxdata.order.decision import Decision, blocks_of, described, of_mix
from jaxdata.order.schedule import REMAINDERS, Schedule
from jaxdata.order.shuffles import Choices, ShardShuffle

FORMAT = 2
_MOST_LANES = 1 << 24
_SCHEDULE = ("batch_size", "remainder", "first_step", "first_example", "earlier_batch_size")
_OWN_NAMES = {
    "shard": ("shift_ratio", "large", "sequential"),
    "stream": ("streams", "run", "whole_files"),
}


class _OtherData(Exception):
    """Says how the data differs from the state's."""


def save(plan: Plan, step: int) -> dict[str, Any]:
    state = {
        "format": FORMAT,
        "step": step,
        "seed": plan.seed,
        "shuffle": plan.shuffle,
        "data": plan.identity.after(plan.schedule.examples_before(step)),
    } | {name: getattr(plan.schedule, name) for name in _SCHEDULE}
    if plan.schedule.repeats > 1:
        state["repeats"] = plan.schedule.repeats
    if plan.bucketing:
        state["buckets"] = plan.buckets_described
    copy: dict[str, Any] = json.loads(json.dumps(state))
    return copy | {"checksum": digest(state)}


def restore(state: Any, plan: Plan, choices: Choices) -> tuple[Plan, int]:
    """The plan and step that go on from `state`. `choices` are the user's own for the shuffle."""
    state, saved = _intact(state, plan)
    step, now = state["step"], plan.schedule
    consumed = saved.examples_before(step)
    _require_same("seed", state["seed"], plan.seed)
    _require_same("repeats", saved.repeats, now.repeats)
    _check_buckets(state.get("buckets"), plan.buckets_described)
    try:
        shuffle, has_joined = _resumed_order(state, plan, choices, consumed)
    except _OtherData as difference:
        epoch = (now if plan.bucketing else saved).epoch_of(step)
        advice = _advice(plan, consumed, epoch, "parts" in state["data"])
        raise ValueError(f"The state was saved for other data: {difference}. {advice}") from None
    if not has_joined:
        schedule = _continued(saved, now, step, lanes=shuffle.get("parallelism", 1))
    elif now.remainder == "wrap":
        # The mix has other epochs and no lanes, so only the position carries over.
        schedule = now.after(saved, step)
    else:
        raise ValueError('To resume a dataset\'s state in a mix, use remainder="wrap".')
    return replace(plan, schedule=schedule, shuffle=shuffle), step


def _continued(saved: Schedule, now: Schedule, step: int, lanes: int) -> Schedule:
    """The schedule that goes on from the same example of the same data."""
    _require_same("remainder", saved.remainder, now.remainder)
    if isinstance(now, BucketSchedule):
        return now
    if now.remainder != "wrap":
        advice = ' Only remainder="wrap" can resume with another.'
        _require_same("batch_size", saved.batch_size, now.batch_size, advice)
    schedule = saved if saved.batch_size == now.batch_size else now.after(saved, step)
    return replace(schedule, lanes=lanes)


def _check_buckets(then: Any, now: dict[str, Any] | None) -> None:
    if then == now:
        return
    if not (isinstance(then, dict) and now):
        raise ValueError(
            f"The state was saved {'with' if then else 'without'} buckets, unlike this loader's. "
            "Make the loader as it was."
        )
    _require_same("batch_size", then.get("batch_size"), now["batch_size"])
    raise ValueError(
        "The state was saved for other buckets: some examples have moved from one to another. "
        "Use the same data and lengths, or go to a step of your own with loader.seek(step)."
    )


def _resumed_order(
    state: dict[str, Any], plan: Plan, choices: Choices, consumed: int
) -> tuple[Decision, bool]:
    """The order to go on with, and whether the state's dataset is now a part of a mix."""
    shuffle, data = state["shuffle"], state["data"]
    try:
        return _resumed(shuffle, data, plan.shuffle, plan.identity, choices, consumed, False), False
    except _OtherData as error:
        difference = error
    for number, part in enumerate(plan.identity.parts):
        fresh: list[Decision] = list(plan.shuffle["parts"])
        try:
            kept = _resumed(shuffle, data, fresh[number], part, choices, consumed)
        except _OtherData:
            continue
        if (mix := plan.source.mixture).schedule.drawn(consumed)[number] == consumed:
            fresh[number] = kept | {"keeps_seed": True}
            return of_mix(plan.shuffle["kind"], fresh), True
        alone: Any = [int(n == number) for n in range(len(fresh))]
        if mix.names:
            alone = dict(zip(mix.names, alone, strict=True))
        difference = _OtherData(
            f"it is of dataset {mix.labels[number]!r} alone, and this mix has drawn from others "
            f"by then. Give it weights={{0: {alone}, {consumed}: your_weights}}"
        )
    raise difference


def _resumed(
    saved: Decision,
    data: dict[str, Any],
    fresh: Decision,
    identity: Identity,
    choices: Choices,
    consumed: int,
    in_mix: bool = True,
) -> Decision:
    """The saved order, once the data and the user's choices are found to fit it."""
    _check_data(data, identity.after(consumed))
    is_automatic = choices["kind"] == "auto" and saved["kind"] != "sequential"
    if not is_automatic and not (identity.parts and saved["kind"] == "auto"):
        _require_same("shuffle kind", saved["kind"], choices["kind"])
    if not identity.parts:
        # The parts of a mix share the lanes of a stream shuffle, and keep those that they have.
        shared = {"parallelism"} if in_mix and saved["kind"] == "stream" else set()
        # Numbers that the user left open, some of which follow the batch size, come from the state.
        for name in choices.keys() - {"kind"} - shared:
            _require_same(f"shuffle {name}", saved[name], choices[name])
        blocks = saved.get("blocks")
        if isinstance(blocks, str) and blocks != described(blocks_of(saved, identity.source)):
            raise _OtherData("it is cut into other blocks, as a table is with other columns")
        return saved
    parts = list(fresh["parts"])
    mix = identity.source.mixture
    labels = data.get("names", range(len(data["parts"])))
    then = dict(zip(labels, zip(saved["parts"], data["parts"], strict=True), strict=False))
    for number, count in enumerate(mix.schedule.drawn(consumed).tolist()):
        try:
            if (label := mix.labels[number]) in then:
                (order, known), part = then[label], identity.parts[number]
                parts[number] = _resumed(order, known, parts[number], part, choices, count)
        except _OtherData as difference:
            if count:  # One that has given no row yet is free to change.
                raise _OtherData(f"in dataset {label!r} of the mix, {difference}") from None
    return saved | {"parts": parts}


def _check_data(then: dict[str, Any], now: dict[str, Any]) -> None:
    counts = [each["examples"] or "endless" for each in (then, now)]
    if counts[0] != counts[1]:
        raise _OtherData(f"its length differs (examples: {counts[0]} then, {counts[1]} now)")
    if then["digest"] != now["digest"] or ("parts" in then) != ("parts" in now):
        raise _OtherData("its files, shapes or weights differ")
    contents = {then.get("content"), now.get("content")}
    if len(contents - {None}) > 1:
        raise _OtherData("it has the same sizes, but another order or other content")


def _advice(plan: Plan, consumed: int, epoch: int, was_mix: bool) -> str:
    if was_mix and plan.source.mixture:
        return (
            f"Keep the mix as it was for its first {consumed:,} rows, with the same names or none. "
            "From there on a schedule may change the weights, and bring in datasets that have new "
            "names or are added at the end of the list."
        )
    adding = (
        "Use the same data. To add more, resume in "
        f"jd.mix([same, more], {{0: [1, 0], {consumed}: your_weights}})."
    )
    if plan.source.size == ENDLESS:
        return adding
    if plan.bucketing:
        adding = "Use the same data."
    return (
        f"{adding} Or give up the rest of the epoch, and begin a whole one of this data with "
        f"loader.seek({plan.schedule.epoch_start(epoch + 1)})."
    )


def _intact(state: Any, plan: Plan) -> tuple[dict[str, Any], Schedule]:
    """A sound state in the present format, and its schedule."""
    if not isinstance(state, Mapping):
        raise TypeError(f"A state is the dict that get_state returns, not {type(state).__name__}.")
    # Checkpoint libraries may hand numbers back as arrays.
    plain: dict[str, Any] = json.loads(json.dumps(dict(state), default=_plain_number))
    if plain.get("format", FORMAT) not in (1, FORMAT):
        raise ValueError(
            f"The state has format {plain['format']!r}, and this jaxdata reads formats 1 to "
            f"{FORMAT}. If a later release wrote it, upgrade jaxdata."
        )
    if plain.pop("checksum", None) != digest(plain):
        raise _damaged("its checksum is missing or does not match")
    try:
        for name in ("step", "seed", *_SCHEDULE[2:]):
            whole_number(name, plain[name])
        whole_number("batch_size", plain["batch_size"], 1)
        whole_number("step", plain["step"], plain["first_step"])
        one_of("remainder", plain["remainder"], *REMAINDERS)
        size = whole_number("examples", plain["data"]["examples"] or ENDLESS)
        repeats = whole_number("repeats", plain.get("repeats", 1), 1)
        schedule = Schedule(size, repeats=repeats, **{name: plain[name] for name in _SCHEDULE})
        if (consumed := schedule.examples_before(plain["step"])) >= ENDLESS:
            raise ValueError(f"No job has reached example {consumed:,}.")
        if plain["format"] == 1:
            plain = migrated(plain, plan, consumed)
        _check_order(plain["shuffle"], plain["data"])
    except (ArithmeticError, AttributeError, KeyError, TypeError, ValueError) as error:
        raise _damaged(f"get_state does not write such a one ({error!r})") from error
    return plain, schedule


def _check_order(order: Decision, data: dict[str, Any]) -> None:
    whole_number("examples", data["examples"] or 0)
    if not isinstance(data["digest"], str) or not isinstance(data.get("content"), str | None):
        raise TypeError("A digest is no text.")
    if "parts" in order or "parts" in data:
        for part in zip(order["parts"], data["parts"], strict=True):
            _check_order(*part)
        labels = data.get("names", [""] * len(data["parts"]))
        if [*map(type, labels)] != [str] * len(data["parts"]):
            raise TypeError("The names are no texts.")
        names = {"kind", "parts"} | (order.keys() & {"by_lane"})
    elif order["kind"] in _OWN_NAMES:
        names = {"kind", "buffer_size", "parallelism", "blocks", *_OWN_NAMES[order["kind"]]}
        rows, lanes = (whole_number(n, order[n], 1) for n in ("buffer_size", "parallelism"))
        ShardShuffle(rows, lanes, order.get("shift_ratio", 0))
        streams = whole_number("streams", order.get("streams", lanes), lanes)
        blocks = 1 if isinstance(order["blocks"], str) else order["blocks"]
        largest = max(whole_number("blocks", n, 1) for n in (blocks, order.get("run", 1)))
        if max(rows // lanes, largest) > sys.maxsize or streams > _MOST_LANES or streams % lanes:
            raise ValueError("A number of the shuffle is absurd.")
    else:
        one_of("kind", order["kind"], "sequential", "global")
        names = {"kind"}
    if order.keys() - {"keeps_seed"} != names:
        raise ValueError(f"The shuffle has {sorted(order)}.")


def _damaged(how: str) -> ValueError:
    return ValueError(
        f"The state is damaged: {how}. Pass the whole dict from get_state, unchanged. "
        "To go to a step of your own, use loader.seek(step)."
    )


def _plain_number(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else repr(value)


def _require_same(name: str, saved: Any, current: Any, advice: str = "") -> None:
    if saved != current:
        raise ValueError(
            f"The state was saved with {name} {saved!r}, but this loader has {name} {current!r}. "
            f"Make the loader with the saved setting.{advice}"
        )
