"""Files in buckets and on web servers, through fsspec's clients and its one I/O thread."""

import asyncio
import logging
import os
import re
import select
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cache, partial
from typing import Any, TypeAlias, TypeVar
from urllib.parse import unquote, urljoin

import fsspec
from fsspec.asyn import get_loop, reset_lock
from fsspec.implementations.asyn_wrapper import AsyncFileSystemWrapper
from fsspec.utils import tokenize

from jaxdata.errors import import_extra
from jaxdata.storage.file import File, StorageOptions, unless_refused
from jaxdata.storage.retry import in_our_words, status_of, with_retries
from jaxdata.storage.urls import renamed, scrubbed, shown

_T = TypeVar("_T")
# What fsspec says of each URL.
Listing: TypeAlias = dict[str, Any]

# Enough for gigabits a second at a bucket's latency, and few enough for `ulimit -n 256`.
_CONNECTIONS = 96
_READ_TRIES = 11
# Fewer, so that a mistyped host shows quickly.
_LOOK_UP_TRIES = 6
_WILDCARD = re.compile(r"[*?\[]")
_PATTERN_SYNTAX = re.compile(r"[*\[,]|@\d")
# A link to something in the page's own folder, and not one that sorts the page.
_CHILD = re.compile(r"/(\./)?[^/?#][^/]*/?")
_MOST_BYTES_WITHOUT_RANGES = 4 << 20

_remotes: dict[str, "Remote"] = {}


def _leave_the_parents_loop() -> None:
    reset_lock()  # Older fsspec keeps a loop that no thread of the child runs.
    # Clients close as the child exits. That would take the parent's sockets off a shared epoll.
    for remote in _remotes.values():
        with suppress(AttributeError, ValueError, OSError), select.epoll() as own:
            os.dup2(own.fileno(), remote._client._loop._selector.fileno(), inheritable=False)


os.register_at_fork(after_in_child=_leave_the_parents_loop)


class _Changed(FileNotFoundError):
    """The version that was asked for is gone."""


def _scrub(record: logging.LogRecord) -> bool:
    record.msg, record.args, record.exc_info = scrubbed(record.getMessage()), (), None
    return True


logging.getLogger("fsspec.http").addFilter(_scrub)  # It logs each URL.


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
    remote = True

    @property
    def address(self) -> str:
        return self._url

    @property
    def plain_path(self) -> str:
        return self._place.plain(self.path)

    def fetch(self, offset: int, length: int) -> Future[bytes]:
        """Starts to read a range that lies inside the file."""
        return _start(self._place.here().read(self, offset, length))

    def read_later(self, offset: int, length: int) -> Callable[[], bytes]:
        if (length := min(length, self.size - offset)) <= 0:
            return bytes
        started, pid = self.fetch(offset, length), os.getpid()
        # A forked child never hears of its parent's request again.
        return lambda: started.result() if os.getpid() == pid else self._read(offset, length)

    def _read(self, offset: int, length: int) -> bytes:
        return self.fetch(offset, length).result()

    def read_beside(self, suffix: str, old: str = "") -> bytes | None:
        file = None
        with unless_refused():
            [file] = self._place.here().look_up([renamed(self._url, old, suffix)])
        return None if file is None else file.read()

    def write_beside(self, suffix: str, content: bytes, old: str = "") -> None:
        self._place.here().write(renamed(self._url, old, suffix), content)


class Remote:
    """One fsspec client. Subclasses ask for one version of a file, which fsspec has no word for."""

    needs: tuple[str, str] | None = None  # a module, and the extra that has it
    version_keys: tuple[str, ...] = ("etag", "ETag", "mtime", "last_modified", "created")

    def __init__(self, scheme: str, options: StorageOptions) -> None:
        if self.needs:
            import_extra(*self.needs)
        self._scheme, self._options, self._pid = scheme, options, os.getpid()
        self._slots = asyncio.Semaphore(_CONNECTIONS)
        try:
            # A remembered listing would hide a change from a dataset that is opened again.
            client = fsspec.filesystem(scheme, **self._settings({"use_listings_cache": False}))
        except Exception as error:
            failure = in_our_words(error, f"{scheme}://", options)
        else:
            self._client = client if client.async_impl else AsyncFileSystemWrapper(client)
            return
        raise failure

    def __reduce__(self) -> Any:
        return Remote.of, (self._scheme, self._options)

    @staticmethod
    def of(url: str, options: StorageOptions) -> "Remote":
        """The client for a URL, shared by all who have the same options."""
        scheme = url.partition("://")[0].lower()
        key = tokenize(os.getpid(), scheme, dict(options or {}))
        if key not in _remotes:
            _remotes.setdefault(key, _KINDS.get(scheme, Remote)(scheme, options))
        return _remotes[key]

    def here(self) -> "Remote":
        """This client, or in a forked child one with connections of its own."""
        return self if self._pid == os.getpid() else Remote.of(self._scheme, self._options)

    def look_up(self, paths: list[str]) -> list[File | None]:
        return _start(_all_of(map(self._look_up, paths))).result()

    def is_pattern(self, text: str) -> bool:
        return bool(_WILDCARD.search(text))

    def is_folder(self, path: str) -> bool:
        with unless_refused():
            return bool(_start(self._entries(path, "")).result())
        return False

    def matches(self, folder: str, pattern: str) -> list[File]:
        # fsspec's glob knows no literal folder, and leaves out a folder whose listing fails.
        return self._listed(_start(self._walk(folder, pattern.split("/")[1:])).result())

    def plain(self, url: str) -> str:
        return url

    def write(self, url: str, content: bytes) -> None:
        _start(self._try(partial(self._client._pipe_file, url, content), url, _READ_TRIES)).result()

    async def read(self, file: File, offset: int, length: int) -> bytes:
        async def attempt() -> bytes:
            content = await self._range(file, offset, offset + length)
            if len(content) == length:
                return content
            now = self._file(file.address, await self._info(file.address))
            raise ConnectionError("the reply was cut short") if now == file else _Changed

        try:
            return bytes(await self._try(attempt, file.address, _READ_TRIES, length))
        except FileNotFoundError:
            raise file.changed() from None

    def _settings(self, defaults: dict[str, Any]) -> dict[str, Any]:
        return defaults | dict(self._options or {})

    def _url(self, name: str) -> str:
        return name if "://" in name else f"{self._scheme}://{name}"

    def _listed(self, files: Listing) -> list[File]:
        return [self._file(url, info) for url, info in files.items()]

    def _file(self, url: str, info: dict[str, Any]) -> File:
        if info["size"] is None:
            raise OSError(f"The server gives no size for {shown(url)}. Download the file first.")
        version = next((str(info[key]) for key in self.version_keys if info.get(key)), "")
        return RemoteFile(shown(url), int(info["size"]), version, url, self)

    async def _try(self, call: Callable[[], Any], url: str, tries: int, nbytes: int = 0) -> Any:
        return await with_retries(call, url, self._options, self._slots, tries, nbytes)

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
            infos = await self._try(partial(self._list, folder, start), folder, _LOOK_UP_TRIES)
        except FileNotFoundError:
            return {}
        # Some clients list the folder itself, or the file of that name.
        own = self._client._strip_protocol(folder).rstrip("/")
        named = {info["name"].rstrip("/"): info for info in infos}
        return {self._url(name): info for name, info in named.items() if name != own}

    async def _list(self, folder: str, start: str) -> Any:
        return await self._client._ls(f"{folder}/", detail=True)

    async def _look_up(self, url: str) -> File | None:
        # A server may refuse a pattern as a name, yet serve the files that it stands for.
        info, is_pattern = None, "{" in url or _PATTERN_SYNTAX.search(shown(url))
        with unless_refused() if is_pattern else suppress(FileNotFoundError):
            info = await self._try(partial(self._info, url), url, _LOOK_UP_TRIES)
        return self._file(url, info) if info and info["type"] == "file" else None

    async def _info(self, url: str) -> Any:
        return await self._client._info(url)

    async def _range(self, file: File, start: int, end: int) -> bytes:
        return bytes(await self._client._cat_file(file.address, start=start, end=end))


class _Web(Remote):
    needs = ("aiohttp", "http")
    version_keys = ("ETag", "Last-Modified")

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

    async def _list(self, folder: str, start: str) -> Any:
        # Escaped as the page's links are, or fsspec would drop the absolute ones.
        page = str(self._client.encode_url(folder))
        links = [(info["name"].removeprefix(page), info) for info in await super()._list(page, "")]
        return [info | {"name": folder + link} for link, info in links if _CHILD.fullmatch(link)]

    async def _info(self, url: str) -> Any:
        try:
            return await self._client._info(url)
        except FileNotFoundError as error:
            # fsspec reports every failure as a missing file, with the real one as its cause.
            raise (error.__cause__ or error) from None

    async def _range(self, file: File, start: int, end: int) -> bytes:
        # fsspec's own call hides the reply's status and version.
        settings = dict(self._client.kwargs)
        ours = {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
        settings["headers"] = {**settings.get("headers", {}), **ours}
        session = await self._client.set_session()
        async with session.get(self._client.encode_url(file.address), **settings) as reply:
            if reply.status == 416:
                raise _Changed
            reply.raise_for_status()
            versions = [reply.headers[key] for key in self.version_keys if key in reply.headers]
            size = reply.headers.get("Content-Range", "").rpartition("/")[2]
            if file.version and versions and file.version not in versions:
                raise _Changed
            if size.isdecimal() and int(size) != file.size:
                raise _Changed
            if reply.status == 206:
                return bytes(await reply.read())
            if file.size > max(end - start, _MOST_BYTES_WITHOUT_RANGES):
                raise OSError("the server ignores Range headers, so download the file first")
            return bytes((await reply.read())[start:end])


class _S3(Remote):
    needs = ("s3fs", "s3")

    def _settings(self, defaults: dict[str, Any]) -> dict[str, Any]:
        settings = super()._settings(defaults)
        config = {"max_pool_connections": _CONNECTIONS, **settings.get("config_kwargs", {})}
        return settings | {"config_kwargs": config}

    async def _list(self, folder: str, start: str) -> Any:
        return await self._client._lsdir(folder, refresh=True, prefix=start)

    async def _range(self, file: File, start: int, end: int) -> bytes:
        bucket, key, version = self._client.split_path(file.address)
        request = {"Bucket": bucket, "Key": key, "Range": f"bytes={start}-{end - 1}"}
        request |= {"VersionId": version} if version else {}
        request |= {"IfMatch": file.version} if file.version else {}
        try:
            reply = await self._client._call_s3("get_object", **request, **self._client.req_kw)
        except OSError as error:
            if status_of(error) in (412, 416):
                raise _Changed from None
            raise
        try:
            return bytes(await reply["Body"].read())
        finally:
            reply["Body"].close()


class _GoogleStorage(Remote):
    needs = ("gcsfs", "gcs")
    version_keys = ("generation",)

    async def _list(self, folder: str, start: str) -> Any:
        return await self._client._ls(folder, detail=True, prefix=start)

    async def _range(self, file: File, start: int, end: int) -> bytes:
        generation = file.version or None  # One that has been replaced is reported as missing.
        if _gcsfs_takes_generation():
            read = self._client._cat_file(file.address, start, end, generation=generation)
            return bytes(await read)
        url = self._client.url(file.address).partition("&generation=")[0]
        headers = {"Range": f"bytes={start}-{end - 1}"}
        reply = await self._client._call("GET", url, headers=headers, generation=generation)
        return bytes(reply[1])


@cache
def _gcsfs_takes_generation() -> bool:
    """Before 2026.7, its `_cat_file` drops the argument, and reads whatever is there now."""
    version = import_extra("gcsfs", "gcs").__version__
    return [int(number) for number in re.findall(r"\d+", version)[:2]] >= [2026, 7]


_KINDS = {"http": _Web, "https": _Web, "s3": _S3, "gs": _GoogleStorage, "gcs": _GoogleStorage}
