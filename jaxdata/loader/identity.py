"""What a saved state, or another host, must find of the data. It never holds a path."""

import logging
from typing import Any

import numpy as np

from jaxdata.core.source import ENDLESS, Source, tree_of
from jaxdata.core.view import View
from jaxdata.errors import DataError
from jaxdata.hashing import digest
from jaxdata.runtime.lazy import cached_property
from jaxdata.storage.file import File
from jaxdata.storage.manifest import map_files

# Each costs two small reads, once for a loader, unless a manifest holds its sample.
_MOST_FILES_SAMPLED = 1024

_log = logging.getLogger("jaxdata")


class Identity:
    """Tells a dataset from another whose indices name other records.

    Views that keep each row in its place, as maps, `select` and `cache` do, are no part of it.
    """

    def __init__(self, source: Source) -> None:
        self.source = source
        self.parts = (
            [Identity(child) for child in source.mixture.children] if source.mixture else []
        )

    def after(self, consumed: int) -> dict[str, Any]:
        """What a state holds once `consumed` rows are handed out. Later weights are not in it."""
        size = None if self.source.size == ENDLESS else self.source.size
        if not self.parts:
            return {"examples": size, "digest": self._sizes, "content": self._content}
        schedule = self.source.mixture.schedule
        parts = zip(self.parts, schedule.drawn(consumed).tolist(), strict=True)
        names = self.source.mixture.names
        return ({"names": names} if names else {}) | {
            "examples": size,
            "digest": digest(schedule.described(consumed)),
            "parts": [part.after(drawn) for part, drawn in parts],
        }

    @cached_property
    def among_hosts(self) -> str:
        """A digest that costs no read. The names of equally large files show a new order."""
        weights = [
            node.schedule.described(ENDLESS)
            for node in tree_of(self.source)
            if node.mixture is node
        ]
        return digest([self._sizes, weights, _order_of(self._files)])

    @cached_property
    def _sizes(self) -> str:
        return digest(_row_keys(self.source))

    @property
    def _files(self) -> list[File]:
        return [file for node in tree_of(self.source) for file in node.files]

    @cached_property
    def _content(self) -> str | None:
        """A digest of samples of the stored bytes, or `None` if there are none to be had."""
        files: list[File] = []
        samples = []
        try:
            for node in tree_of(self.source):
                if sample := node.content_sample():
                    samples.append(sample)
                else:
                    files += node.files
            chosen = files[:: len(files) // (_MOST_FILES_SAMPLED + 1) + 1]
            ends = {file: file.claim.sample for file in chosen if file.claim}
            unknown = [file for file in dict.fromkeys(chosen) if file not in ends]
            ends.update(zip(unknown, map_files(File.sample, unknown), strict=True))
        except (DataError, OSError) as error:  # A checkpoint matters most when things go wrong.
            _log.warning("The state knows the data by its sizes alone: %s", error)
            return None
        order = _order_of(files) if len(chosen) < len(files) else None
        return (
            digest([samples, [ends[file] for file in chosen], order]) if files or samples else None
        )


def _row_keys(source: Source) -> Any:
    beneath = [_row_keys(child) for child in source.children]
    if isinstance(source, View) and source.is_rowwise:
        return beneath[0] if len(beneath) == 1 else beneath
    return [source.row_key(), None if source.is_built_in else _plain(source.key()), beneath]


def _plain(key: Any) -> Any:
    """The numbers and texts in a user's key. A function in it shapes values, not rows."""
    if isinstance(key, dict):
        key = sorted(key.items(), key=lambda item: str(item[0]))
    if isinstance(key, tuple | list):
        return list(map(_plain, key))
    if isinstance(key, np.ndarray | np.generic) and key.dtype.kind in "biu":
        return key if key.ndim else int(key)
    return key if isinstance(key, str | int | float) else None


def _order_of(files: list[File]) -> Any:
    """The order that sorts files by size and then by name, which moving their folder keeps."""
    return np.array(sorted(range(len(files)), key=lambda n: (files[n].size, files[n].plain_path)))
