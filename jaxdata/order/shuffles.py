"""The `shuffle` setting."""

from dataclasses import asdict, dataclass
from typing import Any, TypeAlias

from jaxdata.errors import whole_number


@dataclass(frozen=True)
class GlobalShuffle:
    """An exact permutation of the whole dataset, new each epoch, for a loader's `shuffle`.

    It reads rows at random, in constant memory. It is the default for data of up to 1 GiB.
    """


@dataclass(frozen=True)
class StreamShuffle:
    """A shuffle that reads up to 256 files side by side, from their starts.

    Every record comes once an epoch. It is the default for data of more than 1 GiB.

    Args:
        buffer_size: How many records are shuffled together, over all lanes. By default, as many as
            fill 64 MiB, or for steps and windows an episode of each stream, up to 512 MiB.
        parallelism: The number of lanes that the files are dealt to. A host reads only the lanes
            behind its rows, so make it a multiple of the host count that divides the batch size.
            The default is gcd(batch size, 256), or less if the files are fewer.
    """

    buffer_size: int | None = None
    parallelism: int | None = None

    def __post_init__(self) -> None:
        _check_counts(self)


@dataclass(frozen=True)
class ShardShuffle:
    """A shuffle that reads blocks from all over the files. Every record comes once an epoch.

    It mixes sorted files better than `StreamShuffle`, but needs their indexes before it can start.

    Args:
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
        _check_counts(self)
        if not 0 <= self.shift_ratio <= 1:
            raise ValueError(f"shift_ratio must be from 0 to 1, not {self.shift_ratio}.")
        object.__setattr__(self, "shift_ratio", float(self.shift_ratio))


def _check_counts(shuffle: StreamShuffle | ShardShuffle) -> None:
    for name in ("buffer_size", "parallelism"):
        if (value := getattr(shuffle, name)) is not None:
            object.__setattr__(shuffle, name, whole_number(name, value, 1))


Shuffle: TypeAlias = bool | GlobalShuffle | StreamShuffle | ShardShuffle
# A "kind", and those of its numbers that the user gave.
Choices: TypeAlias = dict[str, Any]


def choices_of(shuffle: Shuffle) -> Choices:
    """The choices that the user made. The rest are left out."""
    if isinstance(shuffle, StreamShuffle | ShardShuffle):
        kind = "stream" if isinstance(shuffle, StreamShuffle) else "shard"
        return {"kind": kind} | {k: v for k, v in asdict(shuffle).items() if v is not None}
    if isinstance(shuffle, GlobalShuffle):
        return {"kind": "global"}
    if shuffle not in (True, False):
        raise TypeError(
            "shuffle must be True, False, GlobalShuffle(), StreamShuffle() or ShardShuffle(), "
            f"not {shuffle!r}."
        )
    return {"kind": "auto" if shuffle else "sequential"}
