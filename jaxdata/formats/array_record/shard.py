"""One open ArrayRecord file."""

import os
import re
import secrets
import sys
import tempfile
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxdata.errors import DataError
from jaxdata.formats.array_record.footer import Footer, not_whole, read_footer
from jaxdata.formats.array_record.reader import Helper, open_reader
from jaxdata.indices import Array
from jaxdata.runtime.locks import Lock
from jaxdata.storage import manifest
from jaxdata.storage.file import File, LocalFile
from jaxdata.storage.index import Index, Indexer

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
        manifest.confirm([file])
        self.file, self._path = file, path or file.path
        # A later file in memory may get the same path.
        self._version = secrets.token_hex(8) if path else repr(file)
        try:
            self._reader: Any = None if _helper else open_reader(self._path)
            self.count: int = self._call("num_records")
            written = self._call("writer_options_string")
        except RuntimeError as error:
            self._check_file(error)
            raise not_whole(file, f"Google's reader says: {error}") from None
        options = re.search(r"group_size:(\d+)", written or "")
        self.group_size = int(options[1]) if options else 1

    def _call(self, method: str, *args: Any) -> Any:
        if not _helper:
            return getattr(self._reader, method)(*args)
        return _helper.call(self._path, self._version, method, *args)

    def read(self, records: Sequence[int]) -> list[bytes]:
        return self._read(records)

    def _read(self, records: Sequence[int]) -> list[bytes]:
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
        return self._read(records[:half]) + self._read(records[half:])

    def _singly_is_quicker(self, records: int) -> bool:
        few = records * _GROUPS_PER_CALL < self.count
        return self.group_size == 1 and (few or self.file.size > self.count * _LARGE_RECORD_BYTES)

    def _check_file(self, error: RuntimeError | None = None) -> None:
        """Raises if the file has changed, or if the system and not the data is behind `error`."""
        if isinstance(self.file, LocalFile):
            self.file.check()
        if error and re.search(r"\w\(\) failed", str(error)):
            raise OSError(f"{self.file.path} cannot be read: {error}")


class RemoteShard(Shard):
    """Google's reader takes a path and no stream. So it reads a sparse file in memory, which holds
    just the bytes that are being decoded.
    """

    def __init__(self, file: File, footer: Footer) -> None:
        self._footer, self._lock = footer, Lock()
        if hasattr(os, "memfd_create") and os.path.isdir("/proc/self/fd"):
            self._sparse = os.memfd_create("jaxdata")
            path = f"/proc/{os.readlink('/proc/self')}/fd/{self._sparse}"
            weakref.finalize(self, os.close, self._sparse).atexit = False
        else:
            temporary = tempfile.NamedTemporaryFile()  # noqa: SIM115 (it closes with the shard)
            self._sparse, path = temporary.fileno(), temporary.name
            weakref.finalize(self, temporary.close)
        self._hold(file, footer.parts)
        super().__init__(file, path)

    def _hold(self, file: File, parts: Sequence[tuple[int, Any]]) -> None:
        os.ftruncate(self._sparse, 0)
        os.ftruncate(self._sparse, file.size)
        for offset, content in parts:
            done, view = 0, memoryview(content)
            while done < len(view):
                done += os.pwrite(self._sparse, view[done:], offset + done)

    def read(self, records: Sequence[int], content: Array | None = None) -> list[bytes]:
        """With `content`, which is the groups of a range of records, nothing is fetched."""
        if not isinstance(records, range):
            return [row for record in records for row in self.read(range(record, record + 1))]
        offset, length = self._footer.spans(*np.array([records.start, records.stop])).tolist()
        stored = self.file.read(offset, length) if content is None else content
        with self._lock:
            # The helper may have closed the file, and would look for its footer again.
            self._hold(self.file, [*(self._footer.parts if _helper else ()), (offset, stored)])
            try:
                return self._read(records)
            finally:
                os.ftruncate(self._sparse, 0)


def _scan(file: File) -> Index:
    return {"count": (RemoteShard(file, read_footer(file)) if file.remote else Shard(file)).count}


INDEXER = Indexer(
    "array_record-1",
    _scan,
    # No read would ever open a file that is listed as empty, and find that it is not.
    is_sound_summary=lambda file, summary: summary["count"] > 0,
    has_sidecars=False,
)
