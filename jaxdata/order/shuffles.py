"""The `shuffle` setting."""

from dataclasses import asdict, dataclass
from typing import Any, TypeAlias

from jaxdata.errors import whole_number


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
# A "kind", and those of its numbers that the user gave.
Choices: TypeAlias = dict[str, Any]


def choices_of(shuffle: Shuffle) -> Choices:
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
