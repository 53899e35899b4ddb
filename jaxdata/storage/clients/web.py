"""Web servers, and signed URLs."""

import logging
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

from jaxdata.storage.clients.base import Changed, Client, Info, Target, with_proxies
from jaxdata.storage.clients.native import Route
from jaxdata.storage.urls import scrubbed

# A link to something in the page's own folder, and not one that sorts the page.
_CHILD = re.compile(r"/(\./)?[^/?#][^/]*/?")
_PLAIN_PATH = re.compile(r"(/[\w-][\w.-]*)+", re.ASCII)
_MOST_BYTES_WITHOUT_RANGES = 4 << 20
# Below these, aiohttp costs less than obstore, or than its connections for just one URL.
_LEAST_NATIVE_BYTES = 128 << 10
_LEAST_BYTES_FOR_A_STORE = 1 << 20


def _scrub(record: logging.LogRecord) -> bool:
    record.msg, record.args, record.exc_info = scrubbed(record.getMessage()), (), None
    return True


logging.getLogger("fsspec.http").addFilter(_scrub)  # It logs each URL.


class Web(Client):
    """Makes its own requests, since fsspec's calls hide a reply's status and headers."""

    needs = ("aiohttp", "http")
    version_keys = ("ETag", "Last-Modified")

    def settings(self, given: dict[str, Any]) -> dict[str, Any]:
        return with_proxies(given, "client_kwargs")

    async def request(self, method: str, url: Any, headers: Mapping[str, str], **more: Any) -> Any:
        """A reply, to use in `async with`."""
        settings = {"allow_redirects": True, "auto_decompress": False} | self.system.kwargs | more
        settings["headers"] = {**settings.get("headers", {}), **headers}
        settings["raise_for_status"] = False  # whatever the session says: HEAD may be refused
        session = await self.system.set_session()
        return await session.request(method, self.system.encode_url(url), **settings)

    async def entries(self, folder: str, start: str) -> dict[str, Info]:
        # Escaped as the page's links are, or fsspec would drop the absolute ones.
        page = str(self.system.encode_url(folder))
        links = {info["name"].removeprefix(page): info for info in await self.listing(page, "")}
        return {link.strip("/"): info for link, info in links.items() if _CHILD.fullmatch(link)}

    async def info(self, url: str) -> Info:
        found = await self._facts(url, encoded=False)
        # Unless it is asked for gzip, GCS inflates such a file, and then ignores ranges.
        return await self._facts(url, encoded=True) if found["contentEncoding"] == "gzip" else found

    async def _facts(self, url: str, encoded: bool) -> Info:
        async with await self.request("HEAD", url, _accepting(encoded)) as reply:
            if reply.status == 429:
                reply.raise_for_status()
            size = reply.content_length if reply.ok else None
        if size is None:  # A signature is for one method only.
            async with await self.request("GET", url, range_headers(0, 1, encoded)) as reply:
                if reply.status != 416:
                    reply.raise_for_status()
                size = {206: _whole_size(reply), 416: 0}.get(reply.status, reply.content_length)
                if reply.status == 206:
                    await reply.read()  # so that the connection can be used again
        headers = reply.headers
        encoding = headers.get("x-goog-stored-content-encoding", headers.get("Content-Encoding"))
        versions = {key: headers.get(key) for key in self.version_keys}
        return {"type": "file", "size": size, "contentEncoding": encoding, **versions}

    async def read(self, target: Target, start: int, end: int) -> bytes:
        headers = range_headers(start, end, target.encoded)
        async with await self.request("GET", target.url, headers) as reply:
            versions = [reply.headers[key] for key in self.version_keys if key in reply.headers]
            if reply.ok and target.version and versions and target.version not in versions:
                raise Changed
            return await range_of(reply, target.size, start, end)

    async def route(self, target: Target, length: int) -> Route | None:
        # obstore knows of no other option, and compares no date.
        if self.options.keys() - {"headers"} or not target.version.endswith('"'):
            return None
        headers = {**self.options.get("headers", {}), **_accepting(target.encoded)}
        return web_route(str(self.system.encode_url(target.url)), length, headers, target.version)


def web_route(url: str, length: int, headers: Mapping[str, str], etag: str = "") -> Route | None:
    parts = urlsplit(url)
    if "@" in parts.netloc or length < _LEAST_NATIVE_BYTES:
        return None
    if _PLAIN_PATH.fullmatch(parts.path) and not parts.query:
        root = f"{parts.scheme}://{parts.netloc}"
        return Route("HTTPStore", {"url": root}, parts.path[1:], {}, headers, etag)
    if length < _LEAST_BYTES_FOR_A_STORE:
        return None
    return Route("HTTPStore", {"url": url}, "", {}, headers, etag)


def range_headers(start: int, end: int, encoded: bool) -> dict[str, str]:
    return {"Range": f"bytes={start}-{end - 1}", **_accepting(encoded)}


async def range_of(reply: Any, size: int, start: int, end: int) -> bytes:
    """The bytes in aiohttp's reply to a request for a range of a file of `size` bytes."""
    if reply.status == 416:
        raise Changed
    reply.raise_for_status()
    if _whole_size(reply) not in (None, size):
        raise Changed
    if reply.status == 206:
        return bytes(await reply.read())
    if size > max(end - start, _MOST_BYTES_WITHOUT_RANGES):
        raise OSError("the server ignores Range headers, so download the file first")
    content = await reply.read()
    return bytes(content[start:end]) if len(content) == size else b""


def _accepting(encoded: bool) -> dict[str, str]:
    return {"Accept-Encoding": "gzip" if encoded else "identity"}


def _whole_size(reply: Any) -> int | None:
    size = reply.headers.get("Content-Range", "").rpartition("/")[2]
    return int(size) if size.isdecimal() else None
