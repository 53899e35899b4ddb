"""A folder that jaxdata fills, on a disk or in a bucket. A name's content there never changes."""

import os
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, TYPE_CHECKING, Self

from jaxdata.storage.atomic import atomic_write, lock_of, staging
from jaxdata.storage.file import File, LocalFile, StorageOptions
from jaxdata.storage.urls import is_url, is_web, shown, split_query

if TYPE_CHECKING:
    from jaxdata.storage.remote import Remote


@dataclass(frozen=True)
class Folder(ABC):
    """It need not exist yet. `str` gives its path without secrets."""

    address: str = field(repr=False)
    # A folder on the same disk for files that are not finished, while `writing`.
    scratch: Path | None = None

    @staticmethod
    def at(path: str | os.PathLike[str], options: StorageOptions) -> "Folder":
        text = os.fspath(path).removeprefix("file://")
        if not is_url(text):
            return _Disk(str(Path(text).expanduser().absolute()))
        if split_query(text)[1]:
            raise ValueError(
                f"The URL of a folder cannot have parameters, as {shown(split_query(text)[0])}?... "
                "has. Pass credentials in storage_options."
            )
        return _Bucket(text.rstrip("/"), options=options)

    def __truediv__(self, name: str) -> Self:
        return replace(self, address=f"{self.address}/{name}")

    def __str__(self) -> str:
        return shown(self.address)

    @property
    def name(self) -> str:
        return self.address.rpartition("/")[2]

    @property
    def parent(self) -> Self:
        return replace(self, address=self.address.rpartition("/")[0])

    @property
    def local(self) -> Path | None:
        return None

    @abstractmethod
    def files(self, start: str = "") -> dict[str, File]:
        """The files whose names begin so, by name and in order. Hidden ones are left out."""

    @abstractmethod
    def folders(self) -> list[str]: ...

    @abstractmethod
    def file(self, name: str) -> File | None: ...

    @abstractmethod
    def known_files(self, names: Sequence[str], sizes: Sequence[int]) -> list[File]:
        """These files, with no request for each. One that is missing may raise only when read."""

    @abstractmethod
    def creating(self, name: str) -> AbstractContextManager[IO[bytes]]:
        """A file that appears whole if the block ends well, unless another job has made it."""

    def write(self, name: str, content: bytes) -> None:
        with self.creating(name) as stream:
            stream.write(content)

    @abstractmethod
    def writing(self, turn: str) -> AbstractContextManager[Self]:
        """Gives this folder, ready for large files. On a disk, jobs with one `turn` queue."""

    def check_reachable(self) -> None:  # noqa: B027
        """Raises in a worker that has another folder under this path."""


class _Disk(Folder):
    @property
    def local(self) -> Path:
        return Path(self.address)

    def _names(self, start: str = "") -> list[os.DirEntry[str]]:
        with suppress(FileNotFoundError, NotADirectoryError), os.scandir(self.address) as entries:
            found = (each for each in entries if each.name.startswith(start))
            return sorted((each for each in found if each.name[0] != "."), key=lambda e: e.name)
        return []

    def files(self, start: str = "") -> dict[str, File]:
        return {each.name: LocalFile.at(each) for each in self._names(start) if each.is_file()}

    def folders(self) -> list[str]:
        return [each.name for each in self._names() if each.is_dir()]

    def file(self, name: str) -> File | None:
        return LocalFile.at(path) if (path := self.local / name).is_file() else None

    def known_files(self, names: Sequence[str], sizes: Sequence[int]) -> list[File]:
        return [LocalFile.at(f"{self.address}/{name}") for name in names]

    @contextmanager
    def creating(self, name: str) -> Iterator[IO[bytes]]:
        with suppress(FileExistsError), atomic_write(self.local / name, via=self.scratch) as stream:
            yield stream
            if (self.local / name).exists():  # Whoever has it open would take it for changed.
                raise FileExistsError

    @contextmanager
    def writing(self, turn: str) -> Iterator[Self]:
        self.local.parent.mkdir(parents=True, exist_ok=True)
        try:
            with lock_of(Path(self.address + turn)), staging(self.local / "work") as scratch:
                yield replace(self, scratch=scratch)
        finally:
            with suppress(OSError):  # Only one that is still empty goes.
                self.local.rmdir()

    def check_reachable(self) -> None:
        if self.scratch and not self.scratch.exists():
            raise FileNotFoundError(
                f"A worker on {os.uname().nodename} does not see the folder {self}. "
                "Use a bucket, or a disk that every node has mounted at that path."
            )


@dataclass(frozen=True)
class _Bucket(Folder):
    options: StorageOptions = field(default=None, repr=False, compare=False)

    @property
    def _place(self) -> "Remote":
        from jaxdata.storage.remote import Remote

        return Remote.of(self.address, self.options)

    def files(self, start: str = "") -> dict[str, File]:
        found = self._place.matches(self.address, f"/{start}*")
        sizes = dict(sorted((file.address.rpartition("/")[2], file.size) for file in found))
        return dict(zip(sizes, self.known_files([*sizes], [*sizes.values()]), strict=True))

    def folders(self) -> list[str]:
        return sorted(self._place.folders(self.address))

    def file(self, name: str) -> File | None:
        [found] = self._place.look_up([f"{self.address}/{name}"])
        return found and self.known_files([name], [found.size])[0]

    def known_files(self, names: Sequence[str], sizes: Sequence[int]) -> list[File]:
        # Of any version, since a slower job may upload the same bytes once more.
        urls = (f"{self.address}/{name}" for name in names)
        return list(map(self._place.file_of_any_version, urls, sizes))

    def writing(self, turn: str) -> AbstractContextManager[Self]:
        if is_web(self.address):
            raise ValueError(f"{self} is on a web server. Write to a disk or a bucket.")
        return nullcontext(self)

    @contextmanager
    def creating(self, name: str) -> Iterator[IO[bytes]]:
        with tempfile.NamedTemporaryFile(prefix="jaxdata-") as stream:
            yield stream
            stream.flush()
            try:
                self._place.upload(stream.name, f"{self.address}/{name}")
            except FileNotFoundError:
                raise FileNotFoundError(f"There is no bucket for {self}. Make it first.") from None
