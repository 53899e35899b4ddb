"""What all ArrayRecord datasets of a process keep between reads, within one bound."""

import threading
from collections.abc import Hashable
from typing import Generic, TypeVar

Value = TypeVar("Value")


class Recent(Generic[Value]):
    """The values last used, up to a total cost. A value goes when its owner is forgotten."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._cost = 0
        self._entries: dict[tuple[object, Hashable], tuple[Value, int]] = {}
        # Reentrant, since the garbage collector may call `forget` from anywhere.
        self._lock = threading.RLock()

    def get(self, owner: object, key: Hashable) -> Value | None:
        with self._lock:
            entry = self._entries.pop((owner, key), None)
            if entry is None:
                return None
            self._entries[owner, key] = entry
            return entry[0]

    def put(self, owner: object, key: Hashable, value: Value, cost: int = 1) -> None:
        with self._lock:
            self._drop((owner, key))
            while self._entries and self._cost + cost > self.limit:
                self._drop(next(iter(self._entries)))
            self._entries[owner, key] = value, cost
            self._cost += cost

    def forget(self, owner: object) -> None:
        with self._lock:
            for key in list(self._entries):
                if key[0] is owner:
                    self._drop(key)

    def _drop(self, key: tuple[object, Hashable]) -> None:
        if entry := self._entries.pop(key, None):
            self._cost -= entry[1]
