"""One version of one file, on a disk or in a bucket."""

import gzip
import hashlib
import logging
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar, Self, TypeAlias

from jaxdata.errors import DataError
from jaxdata.storage.atomic import atomic_write
from jaxdata.storage.fetch import Buffer, Fetch
from jaxdata.storage.mounts import in_background, is_networked

StorageOptions: TypeAlias = Mapping[str, Any] | None

# Systems cut a longer read short.
MOST_PREAD_BYTES = 1 << 30
_SLOW_SECONDS = 10.0
_SAMPLE_BYTES = 4096
# Reading this much costs less than a second request.
_SMALL_BYTES = 64 << 10

_log = logging.getLogger("jaxdata")


def warn_if_slow(started: float, paths: Iterable[str]) -> None:
    """Logs a read of these files that began long ago, by `time.monotonic`."""
    seconds = time.monotonic() - started
    if seconds > _SLOW_SECONDS and (names := dict.fromkeys(paths)):
        first, *others = names
        rest = f" and {len(others):,} other files" if others else ""
        _log.warning("A read of %s%s took %.0f s.", first, rest, seconds)


@contextmanager
def unless_refused() -> Iterator[None]:
    """Ends the block in silence on a refusal, which is how many servers say "missing"."""
    try:
        yield
    except OSError as error:
        if isinstance(error, ConnectionError):
            raise


@dataclass
class Claim:
    """What a manifest says of a file. Until `is_confirmed`, the file may be another of its size."""

    sample: str
    summary: dict[str, Any]
    is_confirmed: bool


@dataclass(frozen=True)
class File(ABC):
    """A file as it was when it was listed. It pickles, and holds no descriptor.

    Attributes:
        path: An absolute path, or a URL without its secrets. It is safe to show and to store.
        size: Its length in bytes.
        version: Its modification time or etag.
        claim: Set once a manifest has stood in for reading the file.
    """

    path: str
    size: int
    version: str
    claim: Claim | None = field(default=None, init=False, repr=False, compare=False)
    remote: ClassVar[bool]

    @property
    def address(self) -> str:
        """What opens it again. This may hold a password or a signature, so never show it."""
        return self.path

    @property
    def plain_path(self) -> str:
        """The path as its names would be on a disk, without a web address's escapes."""
        return self.path

    @property
    def distant(self) -> bool:
        """Whether reads cross a network, and so should be large, early and many at once."""
        return self.remote

    @property
    def encoded(self) -> bool:
        """Whether its server labels it as gzipped on upload. Reads give the gzipped bytes."""
        return False

    def content(self) -> bytes:
        """All of it, as it was before any upload."""
        return gzip.decompress(self.read()) if self.encoded else self.read()

    def read(self, offset: int = 0, length: int | None = None) -> bytes:
        """`length` bytes from `offset`, fewer only at the end. A changed file is a `DataError`."""
        left = self.size - offset
        length = left if length is None else min(length, left)
        started = time.monotonic()
        content = self._read(offset, length) if length > 0 else b""
        warn_if_slow(started, [self.path])
        return content

    def fetch(self, offset: int, length: int, *, ahead: bool = False) -> Fetch:
        """Starts to read a range that lies inside the file. With `ahead`, it waits its turn."""
        return Fetch(partial(self._start_read, offset, length), ahead)

    def read_later(self, offset: int, length: int) -> Callable[[], bytes]:
        """Starts a `read`, if starting early helps. The function returned waits for it."""
        now = partial(self.read, offset, length)
        if not self.distant or (length := min(length, self.size - offset)) <= 0:
            return now
        reply: Fetch | bytes = self.fetch(offset, length, ahead=True)
        pid = os.getpid()

        def wait() -> bytes:
            nonlocal reply
            if isinstance(found := reply, Fetch):
                # A forked child never hears of its parent's request again, and a failure that
                # nobody waited for may have passed.
                is_lost = os.getpid() != pid or (found.done() and found.exception())
                found = reply = now() if is_lost else bytes(found.result())
            return found

        return wait

    def sample(self) -> str:
        """A digest of both ends, by which sidecars and states know a copy of the file."""
        if self.claim and self.claim.is_confirmed:
            return self.claim.sample
        if self.size <= _SMALL_BYTES:
            head = tail = self.read()
        else:
            end = self.read_later(self.size - _SAMPLE_BYTES, _SAMPLE_BYTES)
            head, tail = self.read(0, _SAMPLE_BYTES), end()
        return hashlib.sha256(head[:_SAMPLE_BYTES] + tail[-_SAMPLE_BYTES:]).hexdigest()[:32]

    def changed(self) -> DataError:
        """The error for a file that is no longer this version."""
        return DataError(
            "The file has changed or gone since the dataset was opened. Open the dataset again.",
            file=self.path,
        )

    def _start_read(self, offset: int, length: int) -> Future[Buffer]:
        return in_background(partial(self._read, offset, length))

    @abstractmethod
    def _read(self, offset: int, length: int) -> bytes: ...

    @abstractmethod
    def read_beside(self, suffix: str, old: str = "") -> bytes | None:
        """All of the file whose name has `suffix` in place of the ending `old`, if there is one."""

    @abstractmethod
    def write_beside(self, suffix: str, content: bytes, old: str = "") -> None:
        """Writes the file whose name has `suffix` in place of the ending `old`."""


@dataclass(frozen=True)
class LocalFile(File):
    # Only for a `held` file: a mounted bucket may number anew a file that nobody has open.
    _inode: int | None = field(default=None, repr=False, compare=False)
    _writable: bool = field(default=False, repr=False, compare=False)
    _networked: bool = field(default=False, repr=False, compare=False)
    remote = False

    @property
    def distant(self) -> bool:
        return self._networked

    @classmethod
    def at(cls, path: str | os.PathLike[str]) -> Self:
        """The file that is at `path` now."""
        status = os.stat(path)
        facts = os.path.abspath(path), status.st_size, str(status.st_mtime_ns)
        return cls(*facts, _networked=is_networked(status.st_dev))

    @classmethod
    def held(cls, path: str | os.PathLike[str], writable: bool) -> Self:
        """The file at `path`, which this process has mapped or opened."""
        file = cls.at(path)
        return cls(file.path, file.size, file.version, os.stat(path).st_ino, writable)

    def check(self, *, is_open: bool = False) -> None:
        """Raises `changed()` unless the file is still this version.

        Args:
            is_open: The caller has a `held` file open, and so reads it even once it loses its name.
        """
        try:
            now = os.stat(self.path)
        except FileNotFoundError:
            now = None
        if now is None or self._inode not in (None, now.st_ino):
            intact = is_open
        elif self._writable:  # The system writes its pages back when it likes, and sets its time.
            intact = now.st_size >= self.size
        else:
            intact = (now.st_size, str(now.st_mtime_ns)) == (self.size, self.version)
        if not intact:
            raise self.changed()

    def _read(self, offset: int, length: int) -> bytes:
        # No file object: each of its extra system calls would hand the GIL over.
        try:
            descriptor = os.open(self.path, os.O_RDONLY)
        except FileNotFoundError:
            raise self.changed() from None
        try:
            read = os.pread if length <= MOST_PREAD_BYTES else _pread_in_parts
            content = read(descriptor, length, offset)
            # Checked afterwards, so that a write during the read is caught too.
            status = os.fstat(descriptor)
        finally:
            os.close(descriptor)
        found = (len(content), status.st_size, str(status.st_mtime_ns))
        if found != (length, self.size, self.version):
            raise self.changed()
        return content

    def read_beside(self, suffix: str, old: str = "") -> bytes | None:
        with suppress(OSError), open(self.path.removesuffix(old) + suffix, "rb") as stream:
            return stream.read()
        return None

    def write_beside(self, suffix: str, content: bytes, old: str = "") -> None:
        with atomic_write(self.path.removesuffix(old) + suffix) as stream:
            stream.write(content)


def _pread_in_parts(descriptor: int, length: int, offset: int) -> bytes:
    end = offset + length
    starts = range(offset, end, MOST_PREAD_BYTES)
    return b"".join([os.pread(descriptor, min(end - at, MOST_PREAD_BYTES), at) for at in starts])
