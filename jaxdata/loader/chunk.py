"""The units of background work: a chunk is read at one time, and placed a part at a time."""

from dataclasses import dataclass, field
from typing import Any

from jaxdata.runtime.report import Report

# What a part of several steps takes of the devices' memory, at most.
PART_BYTES = 3 << 20


@dataclass
class Part:
    """Steps that are placed at one time. `error` belongs to the step after the last item."""

    # What was read, until it has been placed as one item a step.
    unplaced: list[Any] = field(default_factory=list)
    items: list[Any] = field(default_factory=list)
    device_bytes: int = 0
    report: Report = field(default_factory=Report)
    error: BaseException | None = None
    claimed: bool = False
    placed: bool = False


@dataclass
class Chunk:
    """Steps that one thread reads at one time."""

    step: int
    count: int
    threads: int = 1
    parts: list[Part] = field(default_factory=lambda: [Part()])
    nbytes: int = 0
    read_seconds: float = 0.0
    done: bool = False

    @property
    def report(self) -> Report:
        return self.parts[0].report

    def add(self, entry: Any, device_bytes: int) -> None:
        """Appends what was read for the next step or steps. It is placed whole."""
        if self.parts[-1].unplaced and self.parts[-1].device_bytes + device_bytes > PART_BYTES:
            self.parts.append(Part())
        self.parts[-1].unplaced.append(entry)
        self.parts[-1].device_bytes += device_bytes
