"""The ArrayRecord files that a process keeps open, within one bound for all its datasets."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

from jaxdata.errors import DataError
from jaxdata.formats.array_record.copies import Downloads
from jaxdata.formats.array_record.reader import most_open_files
from jaxdata.formats.array_record.shard import Shard
from jaxdata.runtime.locks import RLock
from jaxdata.storage.file import File

# By pool and file number, the longest unused first.
_open: dict[tuple[object, int], Shard] = {}
# Reentrant, since the garbage collector may call `_close` from anywhere.
_lock = RLock()


class Pool:
    """Opens one dataset's files as they are needed. They close when the pool goes."""

    def __init__(self, files: Sequence[File], counts: Sequence[int]) -> None:
        self.files = files
        self.counts = counts
        self._key = key = object()
        self._coming: set[int] = set()
        self._downloads = Downloads()
        weakref.finalize(self, _close, lambda pool, _: pool is key)
        weakref.finalize(self, self._downloads.waiting.clear)

    def __reduce__(self) -> Any:
        return Pool, (self.files, self.counts)

    def is_closed(self, number: int) -> bool:
        return (self._key, number) not in _open

    def shard(self, number: int) -> Shard:
        with _lock:
            if shard := _open.pop((self._key, number), None):
                _open[self._key, number] = shard
                return shard
        if self.files[number].remote:
            _close(lambda _, shard: shard.holds_removed_copy())
        shard = Shard(self.files[number])
        self._coming.discard(number)
        if shard.count != self.counts[number]:
            raise DataError(
                f"The file holds {shard.count:,} records, but the dataset's metadata says "
                f"{self.counts[number]:,}.",
                file=shard.file.path,
            )
        with _lock:
            _open[self._key, number] = shard
            for key in list(_open)[: -most_open_files()]:
                _open.pop(key, None)
        return shard

    def prefetch(self, numbers: Sequence[int]) -> None:
        """Starts to fetch those of these files that are remote and closed."""
        for number in numbers:
            if self.files[number].remote and self.is_closed(number) and number not in self._coming:
                self._coming.add(number)
                self._downloads.add(self.files[number])


def _close(chosen: Callable[[object, Shard], bool]) -> None:
    with _lock:
        for key, shard in list(_open.items()):
            if chosen(key[0], shard):
                _open.pop(key, None)
