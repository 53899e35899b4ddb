"""Keeps threads from fighting over the GIL in quick per-example Python."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from jaxdata.runtime.locks import RLock

# numpy drops the GIL for each operation on over 500 values. Passing it to another thread and back
# costs more than a small operation does, so work this quick is fastest on one thread at a time.
_QUICK_SECONDS_A_ROW = 30e-6
_LONGEST_WAIT_SECONDS = 0.1
_turn = RLock()
# Asked each time, since an import can switch the GIL of a free-threaded Python back on.
_has_gil = getattr(sys, "_is_gil_enabled", lambda: True)


class Turns:
    """Runs one piece of per-row work a thread at a time, for as long as it proves quick."""

    def __init__(self) -> None:
        self._quick = False

    @contextmanager
    def over(self, rows: int) -> Iterator[None]:
        held = self._quick and _has_gil() and _turn.acquire(timeout=_LONGEST_WAIT_SECONDS)
        start = time.perf_counter()
        try:
            yield
        finally:
            self._quick = time.perf_counter() - start < rows * _QUICK_SECONDS_A_ROW
            if held:
                _turn.release()
