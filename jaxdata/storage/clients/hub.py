"""Repositories on the Hugging Face Hub, which allows a few thousand requests in five minutes.

So a folder is listed once for each commit, and a file's address on the CDN is asked for once.
huggingface_hub's file system would ask again for each read, of whatever the branch holds by then.
"""

import asyncio
import re
import time
from collections.abc import Awaitable, Callable, Hashable, Mapping
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from jaxdata.errors import import_extra
from jaxdata.storage.clients.base import Client, Info, Target
from jaxdata.storage.clients.native import Route
from jaxdata.storage.clients.web import Web, range_headers, range_of, web_route

_PATH = re.compile(
    r"[^:]+://(?:(dataset|space|model)s/)?([^/@]+/[^/@]+)"
    r"(?:@(refs/convert/[\w.-]+|refs/pr/\d+|[^/]+))?(?:/(.*))?",
    re.DOTALL,
)
# How long a branch is taken to stay put, which spans the look-ups of one dataset.
_BRANCH_SECONDS = 2.0


class _Path(NamedTuple):
    kind: str
    repository: str
    revision: str
    name: str

    @classmethod
    def of(cls, url: str) -> "_Path":
        if not (parts := _PATH.fullmatch(url)):
            raise ValueError("a path on the Hub looks like hf://datasets/owner/name/file")
        revision = unquote(parts[3] or "main").replace("~parquet", "refs/convert/parquet")
        return cls(parts[1] or "model", parts[2], revision, (parts[4] or "").strip("/"))


class Hub(Client):
    needs = ("huggingface_hub", "hf")
    version_keys = ("oid",)

    def __init__(self, root: str, options: Mapping[str, Any]) -> None:
        super().__init__(root, options)
        self._endpoint = self.system.sync_fs.endpoint.rstrip("/")
        token = import_extra("huggingface_hub.utils", "hf").get_token_to_send(
            self.system.sync_fs.token
        )
        self._login = {"Authorization": f"Bearer {token}"} if token else {}
        # The URLs that the Hub gives are escaped already, and their signatures depend on how.
        self._web = Web(self._endpoint, {"encoded": True})
        self._answers: dict[Hashable, tuple[float, asyncio.Future[Any]]] = {}

    async def entries(self, folder: str, start: str) -> dict[str, Info]:
        path = _Path.of(folder)
        branch = partial(self._commit_of, path)
        commit = await self._shared(path[:3], branch, _BRANCH_SECONDS)
        path = path._replace(revision=commit)
        entries: dict[str, Info] = await self._shared(path, partial(self._tree, path))
        return entries

    async def info(self, url: str) -> Info:
        if not _Path.of(url).name:
            return {"type": "directory"}
        folder, _, name = url.rstrip("/").rpartition("/")
        if info := (await self.entries(folder, name)).get(name):
            return info
        raise FileNotFoundError

    async def read(self, target: Target, start: int, end: int) -> bytes:
        from aiohttp import ClientResponseError

        async def attempt() -> bytes:
            url, login = await self._shared(target, partial(self._resolve, target))
            headers = range_headers(start, end, False) | login
            async with await self._web.request("GET", url, headers) as reply:
                return await range_of(reply, target.size, start, end)

        known = self._answers.get(target)
        try:
            return await attempt()
        except ClientResponseError as error:
            if not known or error.status not in (400, 401, 403, 404, 410):
                raise
        if self._answers.get(target) is known:  # Its signature has expired.
            del self._answers[target]
        return await attempt()

    async def route(self, target: Target, length: int) -> Route | None:
        url, login = await self._shared(target, partial(self._resolve, target))
        # What the Hub serves itself is limited, and only aiohttp shows the headers that say so.
        return None if url.startswith(f"{self._endpoint}/") else web_route(url, length, login)

    async def _shared(
        self, key: Hashable, ask: Callable[[], Awaitable[Any]], seconds: float = float("inf")
    ) -> Any:
        """The answer to `ask()`, which all with this key share. A failure is not kept."""
        asked, answer = self._answers.get(key, (0.0, None))
        now = time.monotonic()
        if not answer or (answer.done() and (answer.exception() or now - asked >= seconds)):
            answer = asyncio.ensure_future(ask())
            answer.add_done_callback(asyncio.Future.exception)  # or asyncio would log its URL
            self._answers[key] = now, answer
        return await asyncio.shield(answer)

    async def _ask(self, url: str) -> tuple[Any, Any]:
        """The JSON at a URL of the API, and the URL of its next page."""
        async with await self._web.request("GET", url, self._login, auto_decompress=True) as reply:
            reply.raise_for_status()
            return await reply.json(), reply.links.get("next", {}).get("url")

    def _api(self, path: _Path, what: str) -> str:
        revision = quote(path.revision, safe="")
        return f"{self._endpoint}/api/{path.kind}s/{quote(path.repository)}/{what}/{revision}"

    async def _commit_of(self, path: _Path) -> str:
        answer, _ = await self._ask(self._api(path, "revision") + "?expand=sha")
        return str(answer["sha"])

    async def _tree(self, path: _Path) -> dict[str, Info]:
        from aiohttp import ClientResponseError

        url, entries = f"{self._api(path, 'tree')}/{quote(path.name, safe='')}".rstrip("/"), []
        try:
            while url:
                page, url = await self._ask(str(url))
                entries += page
        except ClientResponseError as error:
            if error.status != 404:  # That a folder is missing is worth keeping too.
                raise
        commit = {"commit": path.revision}
        return {each["path"].rpartition("/")[2]: each | commit for each in entries}

    async def _resolve(self, target: Target) -> tuple[str, dict[str, str]]:
        """Where a file's bytes are, and the headers to send there. The CDN gets no token."""
        path = _Path.of(target.url)
        prefix = "" if path.kind == "model" else f"{path.kind}s/"
        name = quote(f"{prefix}{path.repository}/resolve/{target.commit}/{path.name}")
        url = self._web.system.encode_url(f"{self._endpoint}/{name}")
        hub = url.origin()
        for _ in range(5):  # A repository that was renamed adds a step.
            request = self._web.request("HEAD", str(url), self._login, allow_redirects=False)
            async with await request as reply:
                reply.raise_for_status()
            if "Location" not in reply.headers:
                break
            url = url.join(self._web.system.encode_url(reply.headers["Location"]))
            if url.origin() != hub:
                return str(url), {}
        return str(url), self._login
