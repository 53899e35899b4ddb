"""The one memory budget that all the caches of a process share. It never changes a batch.

Reads are counted in *rounds*, and one ends when some cache has had 16. A cache that goes a whole
round without a read is *idle*. The others are *in use*, as all parts of a concat or a mix are.
"""

import os
import random
import weakref
from abc import ABC, abstractmethod
from enum import Enum, auto
from typing import Any, Generic, TypeVar

from jaxdata.runtime.limits import usable_memory
from jaxdata.runtime.locks import RLock, watch_forks

_SETTING = "JAXDATA_READ_CACHE_MIB"
# Data of up to 1 GiB gets the global shuffle, which is quick only if all of it is kept. A shard
# shuffle of Parquet lists has about 1.5 GiB of decoders and rows under way.
_USUAL_BYTES = 2 << 30
_MOST_DEFAULT_BYTES = 16 << 30
_READS_A_ROUND = 16

Key = TypeVar("Key")
Value = TypeVar("Value")

# Guards every cache. Nothing that waits runs under it.
lock = RLock()


def limit(processes: int = 1) -> int:
    """The most bytes that caches hold, here or in each of some processes that share this one's."""
    if setting := os.environ.get(_SETTING):
        if not setting.isdecimal():
            raise ValueError(f"{_SETTING} must be a whole number, not {setting!r}.")
        return (int(setting) << 20) // processes
    memory = usable_memory() // processes
    return min(max(memory // 8, _USUAL_BYTES), memory // 3, _MOST_DEFAULT_BYTES)


def worker_environment(processes: int) -> dict[str, str]:
    """The variables that give each of this many worker processes its share."""
    return {_SETTING: str(limit(processes) >> 20)}


def chosen_environment(processes: int) -> dict[str, str]:
    """The same for workers on other machines, which have memory of their own unless it is set."""
    return worker_environment(processes) if os.environ.get(_SETTING) else {}


def held_bytes() -> int:
    """How many bytes the caches hold."""
    with lock:
        _Totals.held = sum(holder.held for holder in _holders)
        return _Totals.held


class Kind(Enum):
    OPTIONAL = auto()
    DATA = auto()
    DECODERS = auto()


class _Totals:
    limit = 0
    # It includes caches that have gone, until the next count.
    held = 0
    # The sum of what the caches in use need.
    claimed = 0
    round = 0
    # The last round in which idle caches had too little to give.
    full_round = -1


_holders: "weakref.WeakSet[Holder]" = weakref.WeakSet()
_in_use: "weakref.WeakSet[Holder]" = weakref.WeakSet()
_keeping_latest: "weakref.WeakSet[Holder]" = weakref.WeakSet()


class Holder(ABC):
    """A cache. It changes under `lock`, says so through `charge`, and then calls `enforce`.

    Args:
        wanted: The bytes that it would hold if it kept everything.
        owner: A cache that this one serves. It is in use whenever that one is.
    """

    kind = Kind.DATA
    held = _claim = 0
    _reads = 0.0
    _round = -2

    def __init__(self, wanted: int = 0, owner: "Holder | None" = None) -> None:
        self.wanted, self.owner = wanted, owner
        _Totals.limit = limit()
        with lock:
            _holders.add(self)
        watch_forks(self)

    def __del__(self, totals: type[_Totals] = _Totals) -> None:
        totals.claimed -= self._claim

    @abstractmethod
    def shrink(self, nbytes: int) -> None:
        """Frees this many bytes, or as many as no read is using."""

    @abstractmethod
    def after_fork(self) -> None:
        """Forgets whatever another thread may have left half done."""

    def tidy(self) -> None:  # noqa: B027
        """Frees what is unlikely to be needed again."""

    def charge(self, nbytes: int) -> None:
        self.held += nbytes
        _Totals.held += nbytes

    @property
    def fits_alone(self) -> bool:
        return self.wanted <= _Totals.limit

    @property
    def all_wanted(self) -> int:
        """What it wants, and what the others that are in use need."""
        return self.wanted + _Totals.claimed - self._claim

    @property
    def fits(self) -> bool:
        """Whether it can keep everything, beside the others that are in use."""
        return self.all_wanted <= _Totals.limit

    def use(self, reads: float = 1) -> None:
        """Notes a read."""
        is_current = self._round == _Totals.round and self._claim == self.wanted <= _Totals.limit
        if is_current and self._reads + reads < _READS_A_ROUND:
            self._reads += reads  # Without the lock, a lost count only makes the round longer.
            return
        with lock:
            if self._round != _Totals.round:
                self._round, self._reads = _Totals.round, 0
                _in_use.add(self)
            # Data that can never be kept whole must not keep smaller data from it.
            claim = self.wanted if self.fits_alone else min(self.held, _Totals.limit // 4)
            _Totals.claimed += claim - self._claim
            self._claim = claim
            self._reads += reads
            if self._reads >= _READS_A_ROUND:
                _end_round()


def _end_round() -> None:
    for holder in [holder for holder in _in_use if holder._round < _Totals.round]:
        _in_use.discard(holder)
        holder._claim = 0
    _Totals.claimed = sum(holder._claim for holder in _in_use)
    _Totals.round += 1


def is_exceeded() -> bool:
    return _Totals.held > _Totals.limit


def enforce() -> None:
    """Brings the caches back within the budget."""
    if not is_exceeded():
        return
    with lock:
        if held_bytes() <= _Totals.limit:
            return
        _shrink_idle(0)
        # What is missing of these costs no more than it would without a cache.
        _shrink_evenly(Kind.OPTIONAL)
        for holder in list(_holders):
            if _excess() > 0:
                holder.tidy()
        # Without its decoder, a reader starts again from far back.
        _shrink_evenly(Kind.DATA, down_to=_Totals.limit // 4)
        _shrink_evenly(Kind.DECODERS)
        _shrink_evenly(Kind.DATA)


def _shrink_evenly(kind: Kind, down_to: int = 0) -> None:
    holders = [holder for holder in _holders if holder.kind is kind and holder.held]
    held = sum(holder.held for holder in holders)
    if (due := min(_excess(), held - down_to)) > 0:
        for holder in holders:
            holder.shrink(-(-due * holder.held // held))


def make_room(nbytes: int) -> bool:
    """Whether this many more bytes fit, with nothing taken from a cache in use."""
    with lock:
        if _excess() + nbytes > 0 and _Totals.full_round != _Totals.round:
            held_bytes()
            _shrink_idle(nbytes + _Totals.limit // 16)
            if _excess() + nbytes > 0:
                _Totals.full_round = _Totals.round
        return _excess() + nbytes <= 0


def _excess() -> int:
    """More than is needed, since making room takes a pass over every cache."""
    return _Totals.held - _Totals.limit * 15 // 16


def _shrink_idle(more: int) -> None:
    idle = [holder for holder in _holders if (holder.owner or holder) not in _in_use]
    for holder in sorted(idle, key=lambda h: ((h.owner or h)._round, h.kind.value)):
        if holder.held and _excess() + more > 0:
            holder.shrink(_excess() + more)


class Shelf(Holder, Generic[Key, Value]):
    """Values by key, the oldest first. It pickles as empty."""

    def __init__(self, kind: Kind, owner: Holder | None = None) -> None:
        self.kind = kind
        self.values: dict[Key, Value] = {}
        self._sizes: dict[Key, int] = {}
        super().__init__(owner=owner)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.kind, self.owner)

    def put(self, key: Key, value: Value, nbytes: int) -> None:
        with lock:
            self.pop(key)
            self._sizes[key], self.values[key] = nbytes, value
            self.charge(nbytes)
        enforce()

    def put_latest(self, key: Key, value: Value, nbytes: int) -> None:
        """`put`, in place of the oldest values. All that call it share a quarter of the budget."""
        with lock:
            _keeping_latest.add(self)
            sharers = sum(each is self or each in _in_use for each in _keeping_latest)
            while self.values and self.held + nbytes > _Totals.limit // (4 * sharers):
                self.pop(next(iter(self.values)))
            self.put(key, value, nbytes)

    def pop(self, key: Key) -> Value | None:
        with lock:
            self.charge(-self._sizes.pop(key, 0))
            return self.values.pop(key, None)

    def shrink(self, nbytes: int) -> None:
        # At random, since reads go round in a cycle, in which the oldest is the next to be needed.
        keys, goal = list(self._sizes), self.held - nbytes
        random.Random(self.held).shuffle(keys)
        while keys and self.held > goal:
            self.pop(keys.pop())

    def after_fork(self) -> None:
        if self.kind is Kind.DECODERS:  # which may be waiting for the parent's fetches
            self.values, self._sizes, self.held = {}, {}, 0


class Decoders(Shelf[Key, Value]):
    """Decoders that wait where a read stopped, for the read that goes on from there."""

    # Twice as many as a default shuffle has under way.
    MOST = 512

    def __init__(self, owner: Holder) -> None:
        self._parked = 0
        self._times: dict[Key, int] = {}
        super().__init__(Kind.DECODERS, owner)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.owner,)

    def park(self, key: Key, decoder: Value, nbytes: int) -> None:
        with lock:
            if len(self.values) >= self.MOST:
                self.pop(next(iter(self.values)))
            self.put(key, decoder, nbytes)
            self._parked += 1
            if key in self.values:
                self._times[key] = self._parked

    def pop(self, key: Key) -> Value | None:
        with lock:
            self._times.pop(key, None)
            return super().pop(key)

    def tidy(self) -> None:
        # Readers take turns. One that has missed several has reached the end of its rows.
        oldest = self._parked - 4 * len(self.values)
        for key in [key for key, time in self._times.items() if time < oldest]:
            self.pop(key)
