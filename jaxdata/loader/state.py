"""The saved state of a loader."""

import json
import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from jaxdata.core.source import ENDLESS
from jaxdata.errors import one_of, whole_number
from jaxdata.hashing import digest
from jaxdata.loader.plan import Plan
from jaxdata.order.schedule import REMAINDERS
from jaxdata.order.shuffles import Resolved, ShardShuffle, lanes_of

FORMAT = 1
_MOST_LANES = 1 << 24
_BATCH_SIZE_CHANGE = ("first_step", "first_example", "earlier_batch_size")


def save(plan: Plan, step: int) -> dict[str, Any]:
    schedule = plan.schedule
    state = {
        "format": FORMAT,
        "step": step,
        "seed": plan.seed,
        "batch_size": schedule.batch_size,
        "remainder": schedule.remainder,
        "shuffle": dict(plan.shuffle),
        "data": plan.data_identity(schedule.examples_before(step)),
    } | {name: getattr(schedule, name) for name in _BATCH_SIZE_CHANGE}
    return state | {"checksum": digest(state)}


def restore(state: Any, plan: Plan, choices: Resolved) -> tuple[Plan, int]:
    """The plan and step that go on from `state`. `choices` are the user's own for the shuffle."""
    state = _intact(state)
    schedule, step, shuffle = plan.schedule, state["step"], state["shuffle"]
    _require_same("seed", state["seed"], plan.seed)
    # Numbers that the user left open, some of which follow the batch size, come from the state.
    for name, value in (choices | {"kind": plan.shuffle["kind"]}).items():
        _require_same(f"shuffle {name}", shuffle.get(name), value)
    _require_same("remainder", state["remainder"], schedule.remainder)
    if schedule.remainder != "wrap":
        advice = ' Only remainder="wrap" can resume with another.'
        _require_same("batch_size", state["batch_size"], schedule.batch_size, advice)

    numbers = {name: state[name] for name in ("batch_size", *_BATCH_SIZE_CHANGE)}
    saved = replace(schedule, lanes=lanes_of(shuffle, plan.source), **numbers)
    if (consumed := saved.examples_before(step)) >= ENDLESS:
        raise _damaged(f"no job has reached example {consumed:,}")
    data = plan.data_identity(consumed)
    if state["data"] != data:
        counts = [identity["examples"] or "endless" for identity in (state["data"], data)]
        how = (
            "its files, shapes or weights differ"
            if counts[0] == counts[1]
            else "its length differs"
        )
        raise ValueError(
            f"The state was saved for other data: {how} (examples: {counts[0]} then, {counts[1]} "
            "now). Use the same data, or go to the same step of this data with loader.seek(step)."
        )
    if missing := plan.shuffle.keys() - shuffle.keys():
        raise _damaged(f"its shuffle lacks {sorted(missing)}")
    return replace(
        plan, schedule=saved.with_batch_size(schedule.batch_size, step), shuffle=shuffle
    ), step


def _intact(state: Any) -> dict[str, Any]:
    if not isinstance(state, Mapping):
        raise TypeError(f"A state is the dict that get_state returns, not {type(state).__name__}.")
    # Checkpoint libraries may hand numbers back as arrays.
    plain: dict[str, Any] = json.loads(json.dumps(dict(state), default=_plain_number))
    if plain.get("format", FORMAT) != FORMAT:
        raise ValueError(
            f"The state has format {plain['format']!r}, and this jaxdata reads format {FORMAT}. "
            "If a later release wrote it, upgrade jaxdata."
        )
    if plain.pop("checksum", None) != digest(plain):
        raise _damaged("its checksum is missing or does not match")
    try:
        _check_values(plain)
    except (KeyError, TypeError, ValueError) as error:
        raise _damaged(f"get_state does not write such a one ({error!r})") from error
    return plain


def _check_values(state: dict[str, Any]) -> None:
    for name in ("step", "seed", *_BATCH_SIZE_CHANGE):
        whole_number(name, state[name])
    whole_number("batch_size", state["batch_size"], 1)
    whole_number("step", state["step"], state["first_step"])
    one_of("remainder", state["remainder"], *REMAINDERS)
    whole_number("examples", state["data"]["examples"] or 0)
    numbers = {**state["shuffle"]}
    del numbers["kind"]
    if None in numbers.values():
        raise ValueError("A number of the shuffle is missing.")
    shuffle = ShardShuffle(**numbers)
    lanes = shuffle.parallelism or 1
    if (shuffle.buffer_size or 0) // lanes > sys.maxsize or lanes > _MOST_LANES:
        raise ValueError("A number of the shuffle is absurd.")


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
