"""Tells a source which rows are coming."""

from typing import Protocol

from jaxdata.runtime.locks import Lock

# Rows that are fetched one by one need no long lead, and each takes memory while it waits.
_MOST_SCATTERED_ROWS = 4096
_LEAST_STEPS = 4


class Announcer(Protocol):
    """A `Reader`, or a worker's share of one."""

    @property
    def steps_ahead(self) -> int: ...

    def prefetch(self, step: int, count: int) -> int: ...


class Lookahead:
    """Announces each step once, half a lead at a time, so that neighbouring rows share requests.

    The lead grows with the steps that have been read, so a short run fetches little in vain.

    Attributes:
        loop_end: The step at which the caller may well stop.
    """

    def __init__(self, reader: Announcer, step: int, stop: int) -> None:
        self.loop_end = self._stop = stop
        self._reader = reader
        self._first = self._announced = step
        self._longest = self._allowed = reader.steps_ahead
        self._lock = Lock()

    def before_reading(self, step: int, count: int) -> None:
        if not self._longest:
            return
        end = step + count
        # In a call of their own, so that they do not wait for later rows.
        self._announce(step, end, end)
        done = step - self._first
        short = min(self._longest // 16 + 1, self._allowed)
        lead = min(max(short, min(done + 1, _LEAST_STEPS), done // 3), self._allowed)
        self._announce(end, end + (lead + 1) // 2, min(end + lead, max(self.loop_end, end + short)))

    def _announce(self, first: int, needed: int, end: int) -> None:
        """Announces the steps up to `end`, unless all before `needed` have been."""
        with self._lock:
            start, end = max(self._announced, first), min(end, self._stop)
            if start >= min(needed, end):
                return
            self._announced = end
        scattered = self._reader.prefetch(start, end - start)
        fitting = _MOST_SCATTERED_ROWS * (end - start) // scattered if scattered else self._longest
        self._allowed = max(min(fitting, self._longest), 1)
