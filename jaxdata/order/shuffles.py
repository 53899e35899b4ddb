"""The `shuffle` setting, and the order that it stands for."""

import math
from dataclasses import asdict, dataclass
from typing import Any, TypeAlias

from jaxdata.core.blocks import RANDOM_ACCESS_BYTES
from jaxdata.core.source import Source
from jaxdata.errors import whole_number
from jaxdata.order.orders import GlobalOrder, Order, SequentialOrder
from jaxdata.order.shard_order import ShardOrder

_MOST_DEFAULT_LANES = 64
_BUFFER_BYTES = 64 << 20
_MOST_DEFAULT_BUFFER = 1 << 17
_LEAST_BUFFER_A_LANE = 16


@dataclass(frozen=True)
class GlobalShuffle:
    """An exact permutation of the whole dataset, new each epoch."""


@dataclass(frozen=True)
class ShardShuffle:
    """A shuffle that reads files a block at a time. Every record comes once an epoch.

    Attributes:
        buffer_size: How many records are shuffled together, over all lanes. By default, as many as
            fill 64 MiB.
        parallelism: The number of lanes that the files are dealt to. A host reads only the lanes
            behind its rows, so make it a multiple of the host count that divides the batch size.
            The default is gcd(batch size, 64).
        shift_ratio: The share of the file list that is rotated to its end each epoch.
    """

    buffer_size: int | None = None
    parallelism: int | None = None
    shift_ratio: float = 0.0

    def __post_init__(self) -> None:
        for name in ("buffer_size", "parallelism"):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, whole_number(name, value, 1))
        if not 0 <= self.shift_ratio <= 1:
            raise ValueError(f"shift_ratio must be from 0 to 1, not {self.shift_ratio}.")
        object.__setattr__(self, "shift_ratio", float(self.shift_ratio))


Shuffle: TypeAlias = bool | GlobalShuffle | ShardShuffle
# A shuffle with its choices made, as a saved state holds it: a "kind" and that kind's numbers.
Resolved: TypeAlias = dict[str, Any]


def requested(shuffle: Shuffle) -> Resolved:
    """The choices that the user made. The rest are left out."""
    if isinstance(shuffle, ShardShuffle):
        return {"kind": "shard"} | {k: v for k, v in asdict(shuffle).items() if v is not None}
    if isinstance(shuffle, GlobalShuffle):
        return {"kind": "global"}
    if shuffle not in (True, False):
        raise TypeError(
            f"shuffle must be True, False, GlobalShuffle() or ShardShuffle(), not {shuffle!r}."
        )
    return {"kind": "auto" if shuffle else "sequential"}


def resolve(choices: Resolved, source: Source, batch_size: int) -> Resolved:
    """Makes the choices that are left. A mix leaves those that depend on data to each child."""
    kind = choices["kind"]
    if kind == "auto" and not source.orders_itself:
        kind = "shard" if source.blocks.nbytes > RANDOM_ACCESS_BYTES else "global"
    if kind in ("sequential", "global"):
        return {"kind": kind}
    defaults = {"parallelism": math.gcd(batch_size, _MOST_DEFAULT_LANES), "shift_ratio": 0.0}
    resolved = defaults | choices | {"kind": kind}
    if not source.orders_itself and "buffer_size" not in resolved:
        fitting = min(
            _BUFFER_BYTES * source.size // max(source.blocks.nbytes, 1), _MOST_DEFAULT_BUFFER
        )
        rows = fitting if source.blocks.nbytes else _MOST_DEFAULT_BUFFER
        resolved["buffer_size"] = max(rows, _LEAST_BUFFER_A_LANE * resolved["parallelism"])
    return resolved


def lanes_of(resolved: Resolved, source: Source) -> int:
    """How many lanes a batch's rows are grouped by."""
    return 1 if source.orders_itself else int(resolved.get("parallelism", 1))


def make_order(resolved: Resolved, source: Source, seed: int) -> Order:
    if resolved["kind"] == "sequential" or source.orders_itself:
        return SequentialOrder()
    if resolved["kind"] == "global":
        return GlobalOrder(source.size, seed)
    numbers = (resolved[name] for name in ("buffer_size", "parallelism", "shift_ratio"))
    return ShardOrder(source.blocks, seed, *numbers)
