"""Sizes the background work from what it has cost so far. Nothing here changes a batch."""

from jaxdata.loader.chunk import Chunk
from jaxdata.runtime.limits import usable_cores, usable_memory

# (bytes, seconds) that a chunk stays within, for one pair at least. A small chunk stays in the
# processor's cache, but one that is very quick to read is worth less than its handover costs.
_CHUNK_LIMITS = ((8 << 20, 0.01), (16 << 20, 0.003))
_MOST_SLACK = 8
_SLOW_STEP_SECONDS = 0.02
_MEMORY = 0.85
_MOST_AHEAD_BYTES = 1 << 30
_MOST_THREADS = 32
# A caller whose step takes less than this many placements has no time to hide them in.
_HURRIED = 3


class Autotuner:
    """How many steps a chunk has, how far to run ahead, and on which threads.

    Args:
        threads: `None` starts with two, and adds more while the caller has to wait.
        prefetch: The most steps to run ahead, or `None` to choose.
        counts: The least and the most steps in a chunk.
        placing_holds_gil: True for CPU devices, where placing moves no data.
    """

    def __init__(
        self,
        threads: int | None,
        prefetch: int | None,
        counts: tuple[int, int] = (1, 256),
        *,
        placing_holds_gil: bool = False,
    ) -> None:
        self._most_threads = min(usable_cores(), _MOST_THREADS) if threads is None else threads
        self.threads = min(self._most_threads, 2) if threads is None else threads
        self.background = self.threads > 0 and prefetch != 0
        self._prefetch = prefetch
        self._ahead_bytes = min(usable_memory() // 8, _MOST_AHEAD_BYTES)
        self._counts = counts
        self._placing_holds_gil = placing_holds_gil
        self._place_seconds = self._seconds = self._steps = 0.0
        self.count = counts[0]
        self.ahead = min(prefetch or 2, 2) * self.count
        # How many threads share one chunk, where memory has room for fewer chunks than threads.
        self.sharing = 1
        self.caller_places = False

    @property
    def slack(self) -> float:
        """How many times larger than usual a chunk may be.

        Each holds the GIL for about the same time whatever its size, and many threads queue for it.
        """
        return min(max(self.threads / 2, 1), _MOST_SLACK)

    def caller_waited(self) -> None:
        self.threads = min(self.threads * 2, self._most_threads)

    def caller_took(self, step_seconds: float) -> None:
        # Placing and a tight loop would pass the GIL back and forth, at more cost than either.
        hurried = step_seconds < _HURRIED * self._place_seconds
        self.caller_places = self._placing_holds_gil and hurried

    def placing_took(self, step_seconds: float) -> None:
        self._place_seconds = step_seconds

    def learn(self, chunk: Chunk) -> None:
        if not self.background:
            return
        step_bytes = max(chunk.nbytes / chunk.count, 1)
        # Averaged over recent chunks, since a reader that fills a buffer is slow only now and then.
        self._steps = self._steps * _MEMORY + chunk.count
        self._seconds = self._seconds * _MEMORY + chunk.read_seconds * chunk.threads
        step_seconds = self._seconds / self._steps + self._place_seconds
        slots = self.threads + 2
        room = max(int(self._ahead_bytes / step_bytes), 2)
        usual = max(min(size / step_bytes, time / step_seconds) for size, time in _CHUNK_LIMITS)
        count = min(usual * self.slack, max(room / slots, usual), 4 * chunk.count)
        if self._prefetch is not None:
            count = min(count, self._prefetch / slots)
        self.count = max(min(int(count), self._counts[1]), self._counts[0])
        self.ahead = max(self._prefetch or min(self.count * slots, room), self.count)
        slow = self.count == 1 and step_seconds > _SLOW_STEP_SECONDS
        self.sharing = -(-self.threads // self.ahead) if slow else 1
