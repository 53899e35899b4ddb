"""One open ArrayRecord file."""

import os
import re
import sys
import tempfile
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from jaxdata.errors import DataError
from jaxdata.formats.array_record.copies import local_copy
from jaxdata.formats.array_record.reader import Helper, open_reader
from jaxdata.storage.file import File, LocalFile
from jaxdata.storage.index import Index

_FIRST_TAIL_BYTES = 256 << 10
# A batched read first goes over all of the file's groups. This many cost as much as another call.
_GROUPS_PER_CALL = 256
# Batched reads of records this large gain nothing from a second thread, and single reads do.
_LARGE_RECORD_BYTES = 16 << 10

_helper: Helper | None = None


def _leave_the_parents_reader() -> None:
    global _helper
    if "array_record.python.array_record_module" in sys.modules:
        _helper = Helper()


os.register_at_fork(after_in_child=_leave_the_parents_reader)


class Shard:
    """Google's reader on one file. It closes when nobody holds it any more."""

    def __init__(self, file: File, path: str | None = None) -> None:
        self.file = file
        self._is_copy = file.remote and path is None
        self._path: str | os.PathLike[str] = path or file.path
        try:
            with self._on_disk() as self._path:
                self._reader: Any = None if _helper else open_reader(self._path)
            self.count: int = self._call("num_records")
            written = self._call("writer_options_string")
        except RuntimeError as error:
            self._check_file(error)
            raise DataError(
                f"This is no whole ArrayRecord file; it may be cut short, or be of another format. "
                f"Google's reader says: {error}",
                file=self.file.path,
            ) from None
        options = re.search(r"group_size:(\d+)", written or "")
        self.group_size = int(options[1]) if options else 1

    def holds_removed_copy(self) -> bool:
        """A copy that was removed to make room frees none while it is open."""
        return self._is_copy and not os.path.exists(self._path)

    def _on_disk(self) -> AbstractContextManager[str | os.PathLike[str]]:
        return local_copy(self.file) if self._is_copy else nullcontext(self._path)

    def _call(self, method: str, *args: Any) -> Any:
        if not _helper:
            return getattr(self._reader, method)(*args)
        with self._on_disk() as path:
            return _helper.call(path, repr(self.file), method, *args)

    def read(self, records: Sequence[int]) -> list[bytes]:
        try:
            rows: list[bytes]
            if isinstance(records, range):
                rows = self._call("read", records.start, records.stop)
            elif not _helper and self._singly_is_quicker(len(records)):
                read = self._reader.read
                rows = [read(record, record + 1)[0] for record in records]
            else:
                rows = self._call("read", records)
        except RuntimeError as error:
            self._check_file(error)
            if len(records) == 1:
                problem = f"The record is damaged. Google's reader says: {error}"
                raise DataError(problem, file=self.file.path, record=records[0]) from None
        else:
            self._check_file()
            return rows
        half = len(records) // 2
        return self.read(records[:half]) + self.read(records[half:])

    def _singly_is_quicker(self, records: int) -> bool:
        few = records * _GROUPS_PER_CALL < self.count
        return self.group_size == 1 and (few or self.file.size > self.count * _LARGE_RECORD_BYTES)

    def _check_file(self, error: RuntimeError | None = None) -> None:
        """Raises if the file has changed, or if the system and not the data is behind `error`."""
        if isinstance(self.file, LocalFile):
            self.file.check()
        if error and re.search(r"\w\(\) failed", str(error)):
            raise OSError(f"{self.file.path} cannot be read: {error}")


def scan(file: File) -> Index:
    """A file's record count."""
    shard = _tail_only(file) if file.remote else Shard(file)
    return {"count": shard.count}


def _tail_only(file: File) -> Shard:
    """Opens a sparse copy that holds just enough of the file's end to have the footer."""
    start, length = file.size, _FIRST_TAIL_BYTES
    with tempfile.NamedTemporaryFile() as sparse:
        while True:
            start, stop = max(start - length, 0), start
            sparse.seek(start)
            sparse.write(file.read(start, stop - start))
            sparse.flush()
            try:
                return Shard(file, sparse.name)
            except DataError:
                if not start or length >= 1 << 28:
                    raise
            length *= 4
