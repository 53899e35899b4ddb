"""What some rows of a source are made from, by which a part is known among other data."""

from typing import Any

import numpy as np

from jaxdata.core.source import Source
from jaxdata.core.view import View
from jaxdata.hashing import digest
from jaxdata.indices import Indices, group_rows, runs_at
from jaxdata.views.cache.tree import DataWalk, digest_of, identity_of
from jaxdata.views.cache.view import Cached
from jaxdata.views.substitute import Substituting


class Origins:
    """Follows rows down to their own files where it can, so that other files are no part of them.

    Functions are left out, as they are by `walk`.
    """

    def __init__(self, walk: DataWalk) -> None:
        self._walk = walk
        self._keys: dict[int, str] = {}

    def _key(self, source: Source) -> str:
        if id(source) not in self._keys:
            key = getattr(source, "key_for_one_file", source.key)
            self._keys[id(source)] = digest_of(self._walk.whole(key()))
        return self._keys[id(source)]

    def kind(self, source: Source) -> str:
        """What stays the same when files are added."""
        if _is_transparent(source):
            beneath = [self.kind(child) for child in source.children]
            return digest(
                [self._key(source), beneath] if _is_rowwise(source) else sorted({*beneath})
            )
        return self._key(source) if _follows_files(source) else self._whole(source)

    def of_rows(self, source: Source, indices: Indices) -> Any:
        if isinstance(source, View) and _is_transparent(source):
            if not source.is_rowwise:
                places = np.arange(len(indices))
                return [
                    [places[rows], self.of_rows(source.children[child], found)]
                    for found, rows, child in source.route(indices)
                ]
            beneath = [self.of_rows(child, indices) for child in source.children]
            if isinstance(source, Substituting):
                beneath.append(self.of_rows(source.child, np.array([source.good_index])))
            return [self._key(source), beneath]
        if not _follows_files(source):
            return [self._whole(source), digest(indices)]
        starts = source.file_starts  # type: ignore[attr-defined]
        return [self._key(source)] + [
            [identity_of(source.files[number]), digest([rows, indices[rows] - starts[number]])]
            for number, rows in group_rows(runs_at(starts, indices))
        ]

    def _whole(self, source: Source) -> str:
        return digest_of(self._walk.source(source))


def _follows_files(source: Source) -> bool:
    """A user's format may look at a row's index, or at other files than the row's own."""
    return source.files_stand_alone and source.is_built_in


def _is_rowwise(source: Source) -> bool:
    return isinstance(source, View) and source.is_rowwise


def _is_transparent(source: Source) -> bool:
    """Whether its rows depend on nothing but the rows that it routes them to, and on its key."""
    if not isinstance(source, View) or isinstance(source, Cached) or not source.is_built_in:
        return False
    return source.is_rowwise or (source.passes_rows and not source.mixture)
