"""One open ArrayRecord file."""

import functools
import os
import re
import tempfile
from collections.abc import Sequence
from typing import Any

from jaxdata.errors import DataError
from jaxdata.formats.array_record.copies import local_copy
from jaxdata.storage.file import File, LocalFile
from jaxdata.storage.index import Index

_OPTIONS = "readahead_buffer_size:256K,max_parallelism:0"
_FIRST_TAIL_BYTES = 256 << 10
# A batched read first goes over all of the file's groups. This many cost as much as another call.
_GROUPS_PER_CALL = 256
# Batched reads of records this large gain nothing from a second thread, and single reads do.
_LARGE_RECORD_BYTES = 16 << 10

_first_process = functools.cache(os.getpid)


def _refuse_fork() -> None:
    """Google's reader has a thread, and crashes a child in which another one takes its stack."""
    if _first_process() != os.getpid():
        raise RuntimeError(
            "ArrayRecord files cannot be read in a process that was forked after one was opened: "
            "Google's reader would crash. Start processes with the 'spawn' method."
        )


class Shard:
    """Google's reader on one file. It closes when nobody holds it any more."""

    def __init__(self, file: File, path: str | os.PathLike[str] | None = None) -> None:
        _refuse_fork()
        self.file = file
        self._copy: os.PathLike[str] | None = None
        if path is None and file.remote:
            with local_copy(file) as self._copy:
                self._reader = self._open(self._copy)
        else:
            self._reader = self._open(path or file.path)
        self.count: int = self._reader.num_records()
        options = re.search(r"group_size:(\d+)", self._reader.writer_options_string() or "")
        self.group_size = int(options[1]) if options else 1

    def holds_removed_copy(self) -> bool:
        """A copy that was removed to make room frees none while it is open."""
        return self._copy is not None and not os.path.exists(self._copy)

    def _open(self, path: str | os.PathLike[str]) -> Any:
        from array_record.python.array_record_module import ArrayRecordReader

        reader = ArrayRecordReader(os.fsencode(path), _OPTIONS, file_reader_buffer_size=4096)
        try:
            if not reader.ok():
                reader.close()  # only this tells why
        except RuntimeError as error:
            self._check_file(error)
            raise DataError(
                f"This is no whole ArrayRecord file; it may be cut short, or be of another format. "
                f"Google's reader says: {error}",
                file=self.file.path,
            ) from None
        return reader

    def read(self, records: Sequence[int]) -> list[bytes]:
        _refuse_fork()
        try:
            rows: list[bytes]
            if isinstance(records, range):
                rows = self._reader.read(records.start, records.stop)
            elif self._singly_is_quicker(len(records)):
                rows = [self._reader.read(record, record + 1)[0] for record in records]
            else:
                rows = self._reader.read(records)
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
