"""How the hosts of a `prefetch` learn that all of them have the next batch."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxdata.device.hosts import Messages, start_exchange

# The heights of a batch that does not exist, and of one that has not been read yet.
RAN_DRY, _UNREAD = -1, -2
_MOST_STEPS_A_MESSAGE = 64


class Supply:
    """Hosts tell each other the heights of the batches that they have read ahead.

    They do so while some agreed steps are left, and look at the answer once those are used up, so
    the loop does not wait for it. When to speak follows from what all have heard, so all hosts
    launch the same programs.
    """

    def __init__(self, devices: Sequence[Any]) -> None:
        # This host's heights, from the first that is not agreed.
        self._own: deque[int] = deque()
        self._devices = devices
        # For each coming step, every host's height.
        self._agreed: deque[dict[int, int]] = deque()
        self._halfway = 0
        self._answer: Callable[[], Messages] | None = None

    def add(self, height: int) -> None:
        """Notes that one more batch has been read. Any thread may call it."""
        self._own.append(height)

    def check(self, step: int) -> None:
        """Raises on all hosts if their batches differ. Call it once this host's has been read."""
        while not self._agreed:
            self._hear((self._answer or self._speak())())
        heights = self._agreed.popleft()
        dry = [host for host, height in heights.items() if height == RAN_DRY]
        if len(set(heights.values())) > 1:
            problem = f"processes {dry} ran dry" if dry else "the hosts' batch sizes differ"
            raise ValueError(
                f"At step {step} {problem}. Give every host as many batches of one size, "
                "or pass steps=."
            )
        if not dry and self._answer is None and len(self._agreed) <= self._halfway:
            self._answer = self._speak()

    def _speak(self) -> Callable[[], Messages]:
        known = list(self._own.copy())[:_MOST_STEPS_A_MESSAGE]
        message = np.full(_MOST_STEPS_A_MESSAGE, _UNREAD)
        message[: len(known)] = known
        return start_exchange(message, self._devices)

    def _hear(self, messages: Messages) -> None:
        self._answer = None
        table = np.stack(list(messages.values()), axis=1)
        for heights in table[(table != _UNREAD).all(axis=1)].tolist():
            self._agreed.append(dict(zip(messages, heights, strict=True)))
            self._own.popleft()
        self._halfway = len(self._agreed) // 2
