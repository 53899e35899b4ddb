"""Whether the caller waits for data, and on what."""

import time
from collections.abc import Mapping
from dataclasses import dataclass

from jaxdata.runtime.report import Report

STAGES = ("read", "decode", "map", "transfer")
_HARMLESS_WAIT_SHARE = 0.05
_WASTEFUL_READING = 2.0
_ADVICE = {
    "step": "The loader keeps up, so only a faster training step would speed the loop up.",
    "read": "Reading is the limit: raise threads= for slow storage, or keep rows with ds.cache(). "
    "Threads take turns on a from_source object unless it has thread_safe=True.",
    "decode": "Decoding is the limit: select fewer columns, cache the result, or use more cores.",
    "map": "A map is the limit: set processes= or workers=, use map_batch, or move the work into "
    "transform.",
    "transfer": "Transfer is the limit: send fewer columns in smaller dtypes, or larger batches.",
}
_WASTE_ADVICE = (
    "Reading is the limit, and most bytes read go unused: use a StreamShuffle whose parallelism "
    "is a multiple of the host count."
)


@dataclass(frozen=True)
class Stats:
    """What a loader has done so far on this host.

    Attributes:
        batches: Batches handed over.
        examples: Their rows, on all hosts, without padding.
        seconds: Time spent inside loops, from each loop's first batch to its last.
        wait_seconds: The part of `seconds` that the caller spent waiting for a batch.
        startup_seconds: Time spent waiting for first batches, which is in neither of those.
        stage_seconds: The threads' time in "read", "decode", "map" and "transfer".
        bytes_read: Bytes fetched from storage, where the format counts them.
        bytes_used: Bytes of the rows that were asked for.
        substituted: Rows handed over that stood in for a bad record.
    """

    batches: int
    examples: int
    seconds: float
    wait_seconds: float
    startup_seconds: float
    stage_seconds: Mapping[str, float]
    bytes_read: int
    bytes_used: int
    substituted: int

    @property
    def examples_per_second(self) -> float:
        return self.examples / (self.seconds + self.startup_seconds or float("inf"))

    @property
    def wait_share(self) -> float:
        """The share of the time in loops that the caller waited."""
        return min(self.wait_seconds / self.seconds, 1.0) if self.seconds else 0.0

    @property
    def read_ratio(self) -> float | None:
        """Bytes read over bytes used, or `None` where the format does not count them."""
        return self.bytes_read / self.bytes_used if self.bytes_used else None

    @property
    def bottleneck(self) -> str:
        """The slowest stage, or "step" if the caller hardly waits."""
        if self.wait_share < _HARMLESS_WAIT_SHARE:
            return "step"
        return max(STAGES, key=self.stage_seconds.__getitem__)

    @property
    def advice(self) -> str:
        if self.batches < 2:
            return "Run a few batches first."
        if self.bottleneck == "read" and (self.read_ratio or 0) > _WASTEFUL_READING:
            return _WASTE_ADVICE
        return _ADVICE[self.bottleneck]

    def __repr__(self) -> str:
        facts = [
            f"{self.batches:,} batches at {self.examples_per_second:,.0f} examples/s",
            f"waited {self.wait_share:.1%} of the time",
        ]
        if self.read_ratio is not None:
            facts.append(f"read {self.read_ratio:.2f}x the bytes used")
        if self.substituted:
            facts.append(f"{self.substituted:,} bad records substituted")
        return f"{'; '.join(facts)}. {self.advice}"


class Meter:
    """The running totals behind `Stats`. Only the caller's thread touches them."""

    def __init__(self) -> None:
        self._report = Report()
        self._batches = self._examples = self._substituted = 0
        self._seconds = self._wait_seconds = self._startup_seconds = 0.0
        self._last_handover: float | None = None

    def start_loop(self) -> None:
        self._last_handover = None

    def received(self, report: Report, waited: float) -> None:
        if self._last_handover is None:
            self._startup_seconds += waited
        else:
            self._wait_seconds += waited
        self._report.add(report)
        self._report.substituted.clear()

    def handed_over(self, examples: int, substituted: int) -> None:
        now = time.perf_counter()
        self._seconds += now - (self._last_handover or now)
        self._last_handover = now
        self._batches += 1
        self._examples += examples
        self._substituted += substituted

    def stats(self) -> Stats:
        report = self._report
        return Stats(
            self._batches,
            self._examples,
            self._seconds,
            self._wait_seconds,
            self._startup_seconds,
            {stage: report.seconds[stage] for stage in STAGES},
            report.bytes_read,
            report.bytes_used,
            self._substituted,
        )
