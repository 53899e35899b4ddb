"""The ArrayRecord files that a process keeps open, within one bound for all its datasets."""

import os
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from jaxdata.errors import DataError
from jaxdata.formats.array_record.footer import Footer, read_footer
from jaxdata.formats.array_record.reader import most_open_files
from jaxdata.formats.array_record.shard import RemoteShard, Shard
from jaxdata.runtime import budget
from jaxdata.runtime.locks import Lock, RLock
from jaxdata.storage.file import File

# By pool and file number, the longest unused first.
_open: dict[tuple[object, int], Shard] = {}
# Reentrant, since the garbage collector may call `_close` from anywhere.
_lock = RLock()
_FOOTER_LOCKS = 256


class Pool:
    """Opens one dataset's files as they are needed. They close when the pool goes."""

    def __init__(self, files: Sequence[File], counts: Sequence[int]) -> None:
        self.files = files
        self.counts = counts
        self._key = key = object()
        self._footers = budget.Shelf[int, Footer](budget.Kind.OPTIONAL)
        self._footer_locks = [Lock() for _ in files[:_FOOTER_LOCKS]]
        weakref.finalize(self, _close, lambda pool, _: pool is key)

    def __reduce__(self) -> Any:
        return Pool, (self.files, self.counts)

    def is_closed(self, number: int) -> bool:
        return (self._key, number) not in _open

    def footer(self, number: int) -> Footer:
        """A remote file's footer, which is kept so that it is fetched once."""
        with self._footer_locks[number % _FOOTER_LOCKS]:
            if (footer := self._footers.values.get(number)) is None:
                footer = read_footer(self.files[number])
                self._footers.put(number, footer, footer.nbytes)
            return footer

    def shard(self, number: int) -> Shard:
        with _lock:
            if shard := _open.pop((self._key, number), None):
                _open[self._key, number] = shard
                return shard
        file = self.files[number]
        shard = RemoteShard(file, self.footer(number)) if file.remote else Shard(file)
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


def _close(chosen: Callable[[object, Shard], bool]) -> None:
    with _lock:
        for key, shard in list(_open.items()):
            if chosen(key[0], shard):
                _open.pop(key, None)


# A child would share the parent's files in memory.
os.register_at_fork(after_in_child=lambda: _close(lambda _, shard: shard.file.remote))
