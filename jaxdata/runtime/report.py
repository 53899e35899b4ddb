"""What a read cost, and what it met on the way."""

import time
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import jax


@dataclass(slots=True)
class Report:
    """Notes on one read. A request shares its report with all the requests made from it."""

    seconds: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    bytes_read: int = 0
    bytes_used: int = 0
    # The rows that a look ahead has started to fetch one by one.
    scattered_rows: int = 0
    # The slots that hold a stand-in for a bad record.
    substituted: list[int] = field(default_factory=list)
    # Set when the result depends on which rows were read together, as a custom collation's may.
    batchwise: bool = False

    def add(self, other: "Report", share_of_time: float = 1.0) -> None:
        for name, seconds in other.seconds.items():
            self.seconds[name] += seconds * share_of_time
        self.bytes_read += other.bytes_read
        self.bytes_used += other.bytes_used
        self.substituted += other.substituted
        self.batchwise |= other.batchwise

    def stage(self, name: str) -> "_Stage":
        """Books time to "read", "decode", "map" or "transfer", less that of stages inside."""
        return _Stage(self.seconds, name)


class _Stage:
    def __init__(self, seconds: defaultdict[str, float], name: str) -> None:
        self._seconds, self._name = seconds, name
        self._annotation = jax.profiler.TraceAnnotation(f"jaxdata.{name}")

    def _unbooked_time(self) -> float:
        return time.perf_counter() - sum(self._seconds.values())

    def __enter__(self) -> None:
        self._start = self._unbooked_time()
        self._annotation.__enter__()

    def __exit__(self, *error: Any) -> None:
        self._annotation.__exit__(*error)
        self._seconds[self._name] += self._unbooked_time() - self._start
