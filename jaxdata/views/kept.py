"""Where numbers that took a pass over a dataset are kept for the next process."""

import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from jaxdata.core.source import Source, tree_of
from jaxdata.hashing import digest
from jaxdata.storage.atomic import atomic_write
from jaxdata.storage.cache_folder import cache_folder
from jaxdata.storage.file import File
from jaxdata.storage.index_file import SIDECAR_SUFFIX, Index, decode, encode
from jaxdata.views.cache.tree import DataWalk, digest_of

_VERSION = 1

_log = logging.getLogger("jaxdata")


class Home(NamedTuple):
    """Beside the data, or else in this machine's cache folder. The name follows the data."""

    anchor: File | None
    name: str
    writes_beside: bool

    @classmethod
    def of(cls, source: Source, kind: str, settings: Any, shares: bool = False) -> "Home | None":
        """There is none for rows in memory, or for those of users' code, which may have changed.

        Args:
            shares: Whether it may be beside a user's files.
        """
        nodes = list(tree_of(source))
        if not any(node.anchor or node.files for node in nodes):
            return None
        data = digest_of((walk := DataWalk()).source(source))
        if walk.objects:
            return None
        name = f".{kind}-{digest([data, settings])}{SIDECAR_SUFFIX}"
        for node in nodes:
            if node.anchor:  # A cache has none of the user's files.
                return cls(node.anchor, name, shares or not node.files)
        first = next(node.files[0] for node in nodes if node.files)
        return cls(first if shares else None, name, shares)

    @property
    def _local(self) -> Path:
        return cache_folder() / "plans" / self.name[1:]

    @property
    def _label(self) -> dict[str, Any]:
        return {"version": _VERSION, "name": self.name}

    def read(self) -> Index | None:
        if self.anchor and (found := self._decoded(partial(self.anchor.read_beside, self.name))):
            return found
        if (found := self._decoded(self._local.read_bytes)) and self.writes_beside:
            self.write(found)
        return found

    def _decoded(self, read: Callable[[], bytes | None]) -> Index | None:
        with suppress(FileNotFoundError, NotADirectoryError, ValueError):
            label, found = decode(read() or b"")
            if label == self._label:
                return found
        return None

    def write(self, found: Index) -> None:
        content = encode(self._label, found)
        try:
            if self.anchor and self.writes_beside:
                self.anchor.write_beside(self.name, content)
                return
        except (OSError, RuntimeError) as error:
            _log.warning("Other machines must plan these rows again: %s", error)
        with suppress(OSError), atomic_write(self._local) as stream:
            stream.write(content)
