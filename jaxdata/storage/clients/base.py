"""Any file system of fsspec's. Subclasses ask for one version, which fsspec has no word for."""

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias
from urllib.request import getproxies

import fsspec
from fsspec.implementations.asyn_wrapper import AsyncFileSystemWrapper

from jaxdata.storage.clients.native import Route

# What fsspec says of a file or a folder.
Info: TypeAlias = dict[str, Any]


class Changed(FileNotFoundError):
    """The version that was asked for is gone."""


class Target(NamedTuple):
    """One version of a file. Only the Hub has a `commit`."""

    url: str
    size: int
    version: str
    encoded: bool
    commit: str


class Client:
    """The client for `root`, which is a URL up to its host. Each method makes one attempt."""

    needs: tuple[str, str] | None = None  # a module, and the extra that has it
    version_keys: tuple[str, ...] = ("etag", "ETag", "mtime", "last_modified", "created")

    def __init__(self, root: str, options: Mapping[str, Any]) -> None:
        kind = fsspec.get_filesystem_class(root.partition("://")[0].lower())
        self.options = options
        # A remembered listing would hide a change from a dataset that is opened again.
        defaults = {"use_listings_cache": False, **kind._get_kwargs_from_urls(root)}
        system = kind(**self.settings(defaults | dict(options)))
        self.system = system if system.async_impl else AsyncFileSystemWrapper(system)

    def settings(self, given: dict[str, Any]) -> dict[str, Any]:
        return given

    async def entries(self, folder: str, start: str) -> dict[str, Info]:
        """What lies in a folder, by name. Names that do not begin with `start` may be left out."""
        # Some clients list the folder itself, or the file of that name.
        own = self.system._strip_protocol(folder).strip("/")
        named = {info["name"].strip("/"): info for info in await self.listing(folder, start)}
        return {name.rpartition("/")[2]: info for name, info in named.items() if name != own}

    async def listing(self, folder: str, start: str) -> Any:
        return await self.system._ls(f"{folder}/", detail=True)

    async def info(self, url: str) -> Any:
        return await self.system._info(url)

    async def read(self, target: Target, start: int, end: int) -> bytes:
        return bytes(await self.system._cat_file(target.url, start=start, end=end))

    async def route(self, target: Target, length: int) -> Route | None:
        """How obstore can read the same bytes, if it can."""
        return None


def with_proxies(settings: dict[str, Any], key: str) -> dict[str, Any]:
    """Has the aiohttp session that `settings[key]` describes obey the proxy variables."""
    if not getproxies().keys() & {"http", "https"}:
        return settings  # It would look for them on another thread, for each request.
    return settings | {key: {"trust_env": True, **(settings.get(key) or {})}}
