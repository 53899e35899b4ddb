"""Files in buckets and on web servers. fsspec's I/O thread starts each request."""

import asyncio
import os
import re
import select
from collections.abc import Awaitable, Coroutine, Iterable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, TypeAlias, TypeVar
from urllib.parse import unquote, urljoin

from fsspec.asyn import get_loop, reset_lock
from fsspec.utils import tokenize

from jaxdata.errors import import_extra
from jaxdata.storage.clients import native
from jaxdata.storage.clients.base import Changed, Client, Info, Target
from jaxdata.storage.clients.buckets import S3, Azure, GoogleStorage
from jaxdata.storage.clients.hub import Hub
from jaxdata.storage.clients.web import Web
from jaxdata.storage.fetch import Buffer
from jaxdata.storage.file import File, StorageOptions, unless_refused
from jaxdata.storage.retry import Retrier, in_our_words, pause_of
from jaxdata.storage.urls import renamed, shown

_T = TypeVar("_T")
# By URL.
Listing: TypeAlias = dict[str, Info]

_CLIENTS: dict[str, type[Client]] = {
    **dict.fromkeys(("http", "https"), Web),
    **dict.fromkeys(("s3", "s3a"), S3),
    **dict.fromkeys(("gs", "gcs"), GoogleStorage),
    **dict.fromkeys(("az", "abfs", "abfss"), Azure),
    "hf": Hub,
}
_WILDCARD = re.compile(r"[*?\[]")
_PATTERN_SYNTAX = re.compile(r"[*\[,]|@\d")
# If obstore fails this often and has never worked, it lacks something that fsspec's client has.
_NATIVE_TRIALS = 3

_remotes: dict[str, "Remote"] = {}


def _leave_the_parents_loop() -> None:
    reset_lock()  # Older fsspec keeps a loop that no thread of the child runs.
    # Clients close as the child exits. That would take the parent's sockets off a shared epoll.
    for remote in _remotes.values():
        with suppress(AttributeError, ValueError, OSError), select.epoll() as own:
            os.dup2(own.fileno(), remote._loop._selector.fileno(), inheritable=False)


os.register_at_fork(after_in_child=_leave_the_parents_loop)


def _start(work: Coroutine[Any, Any, _T]) -> Future[_T]:
    return asyncio.run_coroutine_threadsafe(work, get_loop())


async def _all_of(jobs: Iterable[Awaitable[Any]]) -> list[Any]:
    """The results of jobs that run at once. A failure is raised only when all have ended."""
    results = await asyncio.gather(*jobs, return_exceptions=True)
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return results


@dataclass(frozen=True)
class RemoteFile(File):
    _url: str = field(repr=False, compare=False)
    _place: "Remote" = field(repr=False, compare=False)
    _encoded: bool = field(default=False, repr=False, compare=False)
    _commit: str = field(default="", repr=False, compare=False)
    remote = True

    @property
    def address(self) -> str:
        return self._url

    @property
    def plain_path(self) -> str:
        return self._place.plain(self.path)

    @property
    def encoded(self) -> bool:
        return self._encoded

    def _start_read(self, offset: int, length: int) -> Future[Buffer]:
        target = Target(self._url, self.size, self.version, self._encoded, self._commit)
        return _start(self._place.here().read(self, target, offset, length))

    def _read(self, offset: int, length: int) -> bytes:
        return bytes(self._start_read(offset, length).result())

    def read_beside(self, suffix: str, old: str = "") -> bytes | None:
        file = None
        with unless_refused():
            [file] = self._place.here().look_up([renamed(self._url, old, suffix)])
        return None if file is None else file.content()

    def write_beside(self, suffix: str, content: bytes, old: str = "") -> None:
        self._place.here().write(renamed(self._url, old, suffix), content)


class Remote:
    """One host or bucket, under one set of options."""

    def __init__(self, root: str, options: StorageOptions) -> None:
        kind = _client_for(root)
        if kind.needs:
            import_extra(*kind.needs)
        self._root, self._options, self._pid = root, options, os.getpid()
        self._loop = get_loop()
        self._retrier = Retrier(options)
        self._native_trials: float = _NATIVE_TRIALS
        try:
            self._client = kind(root, options or {})
        except Exception as error:
            failure = in_our_words(error, root, options)
        else:
            return
        raise failure

    def __reduce__(self) -> Any:
        return Remote.of, (self._root, self._options)

    @staticmethod
    def of(url: str, options: StorageOptions) -> "Remote":
        """The place of a URL, shared by all who have the same options."""
        root = _root_of(url)
        key = tokenize(os.getpid(), root, dict(options or {}))
        if key not in _remotes:
            kind = _Site if _client_for(root) is Web else Remote
            _remotes.setdefault(key, kind(root, options))
        return _remotes[key]

    def here(self) -> "Remote":
        """This place, or in a forked child one with connections of its own."""
        return self if self._pid == os.getpid() else Remote.of(self._root, self._options)

    def look_up(self, paths: list[str]) -> list[File | None]:
        """The paths may be those of other hosts too."""
        roots = list(map(_root_of, paths))
        places = {root: Remote.of(root, self._options) for root in set(roots) - {self._root}}
        jobs = (
            places.get(root, self)._look_up(url) for root, url in zip(roots, paths, strict=True)
        )
        return _start(_all_of(jobs)).result()

    def is_pattern(self, text: str) -> bool:
        return bool(_WILDCARD.search(text))

    def is_folder(self, path: str) -> bool:
        with unless_refused():
            return bool(_start(self._entries(path, "")).result())
        return False

    def folders(self, url: str) -> list[str]:
        """The names of the folders in a folder, as they would be on a disk."""
        entries = _start(self._entries(url, "")).result()
        below = [name for name, info in entries.items() if info["type"] == "directory"]
        return [self.plain(name).rpartition("/")[2] for name in below]

    def matches(self, folder: str, pattern: str) -> list[File]:
        # fsspec's glob knows no literal folder, and leaves out a folder whose listing fails.
        return self._listed(_start(self._walk(folder, pattern.split("/")[1:])).result())

    def plain(self, url: str) -> str:
        return url

    def write(self, url: str, content: bytes) -> None:
        upload = partial(self._client.system._pipe_file, url, content)
        _start(self._retrier.run(upload, url, len(content))).result()

    def upload(self, path: str, url: str) -> None:
        """The same for a local file, which may be larger than memory."""
        upload = partial(self._client.system._put_file, path, url)
        _start(self._retrier.run(upload, url, os.path.getsize(path))).result()

    def file_of_any_version(self, url: str, size: int) -> File:
        return self._file(url, {"size": size})

    async def read(self, file: File, target: Target, offset: int, length: int) -> Buffer:
        is_first = True

        async def attempt() -> Buffer:
            nonlocal is_first
            content: Buffer | None = None
            if is_first and native.usable and self._native_trials > 0:
                is_first = False
                content = await self._read_natively(target, offset, length)
            if content is None:
                content = await self._client.read(target, offset, offset + length)
            if len(content) == length:
                return content
            now = self._file(target.url, await self._client.info(target.url))
            is_same = now == file or (not file.version and now.size == file.size)
            raise ConnectionError("the reply was cut short") if is_same else Changed

        try:
            content: Buffer = await self._retrier.run(attempt, target.url, length)
        except FileNotFoundError:
            raise file.changed() from None
        return content

    async def _read_natively(self, target: Target, offset: int, length: int) -> Buffer | None:
        try:
            if not (route := await self._client.route(target, length)):
                return None
            content = await native.read(route, target.size, offset, offset + length)
        except Exception as error:
            if pause_of(error) > 0:
                raise
            self._native_trials -= 1
            # obstore tells neither the status nor the headers. The next attempt will.
            raise ConnectionError(f"{type(error).__name__} in obstore") from None
        self._native_trials = float("inf")
        return content

    def _listed(self, files: Listing) -> list[File]:
        return [self._file(url, info) for url, info in files.items()]

    def _file(self, url: str, info: Info) -> File:
        if info["size"] is None:
            raise OSError(f"The server gives no size for {shown(url)}. Download the file first.")
        version = next((str(info[key]) for key in self._client.version_keys if info.get(key)), "")
        details = info.get("contentEncoding") == "gzip", info.get("commit", "")
        return RemoteFile(shown(url), int(info["size"]), version, url, self, *details)

    async def _walk(self, folder: str, parts: list[str]) -> Listing:
        """The files below `folder` that match, with one of `parts` for each level."""
        start = _WILDCARD.split(parts[0])[0]
        if start == parts[0] and parts[1:]:
            return await self._walk(f"{folder}/{start}", parts[1:])
        return await self._matching(await self._entries(folder, start), parts)

    async def _matching(self, entries: Listing, parts: list[str]) -> Listing:
        part, *rest = parts
        fitting = {url: info for url, info in entries.items() if self._fits(url, part)}
        folders = [url for url, info in fitting.items() if info["type"] == "directory"]
        if part == "**":
            jobs = [self._matching(entries, rest or ["*"])]
            jobs += [self._walk(folder, parts) for folder in folders]
        elif rest:
            jobs = [self._walk(folder, rest) for folder in folders]
        else:
            return {url: info for url, info in fitting.items() if info["type"] == "file"}
        return {url: info for found in await _all_of(jobs) for url, info in found.items()}

    def _fits(self, url: str, pattern: str) -> bool:
        name = url.rpartition("/")[2]
        if name.startswith(".") and not pattern.startswith("."):  # hidden, as on a disk
            return False
        return fnmatchcase(name, pattern) or fnmatchcase(self.plain(name), pattern)

    async def _entries(self, folder: str, start: str) -> Listing:
        """What lies in a folder. Names that do not begin with `start` may be left out."""
        try:
            entries = await self._retrier.run(partial(self._client.entries, folder, start), folder)
        except FileNotFoundError:
            return {}
        # Not by the client's own names, which leave the host out.
        return {f"{folder}/{name}": info for name, info in entries.items()}

    async def _look_up(self, url: str) -> File | None:
        # A server may refuse a pattern as a name, yet serve the files that it stands for.
        info, is_pattern = None, "{" in url or _PATTERN_SYNTAX.search(shown(url))
        with unless_refused() if is_pattern else suppress(FileNotFoundError):
            info = await self._retrier.run(partial(self._client.info, url), url)
        return self._file(url, info) if info and info["type"] == "file" else None


class _Site(Remote):
    """A web server, whose names are escaped, and whose folders are pages of links."""

    def is_pattern(self, text: str) -> bool:
        return super().is_pattern(text.partition("?")[0])

    def plain(self, url: str) -> str:
        return unquote(url)

    def matches(self, folder: str, pattern: str) -> list[File]:
        # A server's links have no "." or ".." in them.
        return super().matches(urljoin(f"{folder}/", ".").removesuffix("/"), pattern)

    def _listed(self, files: Listing) -> list[File]:
        # A page of links gives neither sizes nor versions.
        looked_up = self.look_up(list(files))
        for url, file in zip(files, looked_up, strict=True):
            if file is None:
                raise FileNotFoundError(f"The server lists {shown(url)}, but does not have it.")
        return [file for file in looked_up if file]


def _root_of(url: str) -> str:
    return "/".join(url.split("/", 3)[:3])


def _client_for(root: str) -> type[Client]:
    # The Hub's buckets have no commits.
    return (
        _CLIENTS.get(root.partition(":")[0].lower(), Client) if root != "hf://buckets" else Client
    )
