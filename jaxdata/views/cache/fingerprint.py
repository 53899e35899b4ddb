"""A name for a source's rows that changes when its data or its functions do, and only then.

Functions fill memos and count calls. Leaving out whatever holds such a value could hide a setting,
so the name is taken before they run, and what they did earlier in this process is taken back.
"""

from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias, TypeVar

import jax
import numpy as np

from jaxdata.core.batches import Batch, examples
from jaxdata.core.request import Request
from jaxdata.core.source import Source
from jaxdata.hashing import digest
from jaxdata.indices import Indices, runs_at
from jaxdata.views.cache.inputs import Inputs
from jaxdata.views.cache.reach import Walk
from jaxdata.views.cache.tree import NUMBER, Branch, DataWalk, Tree, branch, digest_of

_ROWS_SAMPLED = 32
_T = TypeVar("_T")


class _Change(NamedTuple):
    # `None` for an entry that was added.
    before: Tree | None
    after: str


_Changes: TypeAlias = "_Change | dict[str, _Changes]"
# What functions have changed in this process: their digest, the changes, and what they read.
_history: deque[tuple[str, _Changes, Inputs]] = deque(maxlen=64)


def sampled_rows(source: Source) -> Indices:
    """A few rows from all over a source. Compressed files give theirs from their starts."""
    blocks = source.pieces.blocks
    spread = np.linspace(0, source.size - 1, _ROWS_SAMPLED).astype(np.int64)
    if blocks.sequential:
        starts = blocks.starts[runs_at(blocks.starts, spread)]
        spread = np.minimum(starts + np.arange(_ROWS_SAMPLED), source.size - 1)
    return np.unique(spread)


def sample_of(source: Source) -> Batch:
    return source.get(Request.direct(sampled_rows(source), "cache"))


def rows_digest(batch: Batch) -> str:
    """A digest of a batch's column names and values."""
    rows = [jax.tree.leaves(row) for row in examples(batch)]
    names = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(batch)]
    return digest_of(Walk().whole((names, rows)))


class Fingerprint:
    """Reads a sample of a source, and names it.

    Attributes:
        data: The walk that has digested its data.
        functions: A digest of all that is not data.
        inputs: What the functions have read so far.
    """

    def __init__(self, source: Source) -> None:
        self.data, walk = DataWalk(), Walk()
        settings = digest_of(self.data.source(source))
        self._start = self._walk(walk)
        for function in walk.memoised:
            function.cache_clear()
        self.inputs = Inputs({file.path for file in self.data.files})
        self.inputs.add_named(walk.texts, walk.stores)
        with self.inputs.recording():
            self.sample = sample_of(source)
        counters: _Changes = {}
        if _differ(self._start, once := self._walk(Walk())):
            with self.inputs.recording():
                sample_of(source)
            counters = _changes(once, self._walk(Walk()))
        functions = self._original(counters)
        if isinstance(functions, Branch) and functions.problem:
            raise self._needs_key(*functions.problem)
        self.functions = digest_of(functions)
        rows = rows_digest(self.sample)
        self.name = digest(["cache-2", settings, self.functions, rows, source.classes])
        self._has_state = _differ(self._start, once)

    def _walk(self, walk: Walk) -> Tree:
        return branch({str(at): walk.whole(value) for at, value in enumerate(self.data.objects)})

    def _original(self, counters: _Changes) -> Tree:
        """The functions as they were before any cache ran them, less their counters.

        A memo stands for the settings and files that filled it only while they are unchanged.
        """
        history = list(_history)[::-1]
        for earlier in dict.fromkeys(functions for functions, _, _ in history):
            runs = [(changes, read) for functions, changes, read in history if functions == earlier]
            tree = self._start
            for changes, _ in runs:
                tree = _edited(tree, changes, _undone) or tree
            tree = _edited(tree, counters, _unless_counter) or tree
            if digest_of(tree) == earlier and self.inputs.inherit([read for _, read in runs]):
                return tree
        return _edited(self._start, counters, _unless_counter) or self._start

    def _needs_key(self, number: str, *labels: str) -> ValueError:
        root = self.data.objects[int(number)]
        name = getattr(root, "__qualname__", f"the {type(root).__name__}")
        *path, what = filter(None, labels)
        return ValueError(
            f"cache cannot tell when its rows are out of date, since it cannot digest {what}, "
            f"reached through {' -> '.join([name, *path])}. Name the cache yourself, as in "
            'cache(path, key="v1"), and change the key whenever you change the functions.'
        )

    def remember(self, *, has_built: bool) -> None:
        """Notes what the functions have changed since the start."""
        if (has_built or self._has_state) and _differ(self._start, now := self._walk(Walk())):
            _history.append((self.functions, _changes(self._start, now), self.inputs))


def _differ(before: Tree | None, after: Tree) -> bool:
    """Comparing whole trees would go down each shared branch once for every way to it."""
    return before is None or digest_of(before) != digest_of(after)


def _changes(before: Tree | None, after: Tree) -> _Changes:
    @_once_a_pair
    def between(before: Tree | None, after: Tree) -> _Changes:
        if not (isinstance(before, Branch) and isinstance(after, Branch) and before.parts):
            return _Change(before, digest_of(after))
        pairs = ((label, before.parts.get(label), part) for label, part in after.parts.items())
        return {label: between(old, new) for label, old, new in pairs if _differ(old, new)}

    return between(before, after)


def _once_a_pair(visit: Callable[[Any, Any], _T]) -> Callable[[Any, Any], _T]:
    """Trees share branches, and the ways to one may be too many to go down each."""
    # The pairs are kept, so that no id is used twice.
    done: dict[tuple[int, int], tuple[_T, Any, Any]] = {}

    def once(first: Any, second: Any) -> _T:
        if (ids := (id(first), id(second))) not in done:
            done[ids] = visit(first, second), first, second
        return done[ids][0]

    return once


def _undone(tree: Tree, change: _Change) -> Tree | None:
    """What was there before, if the change still stands."""
    return change.before if digest_of(tree) == change.after else tree


def _unless_counter(tree: Tree, change: _Change) -> Tree | None:
    """Nothing for a number that changed while the same rows came out again."""
    return None if change.before and change.after.startswith(NUMBER) else tree


def _edited(tree: Tree, changes: _Changes, edit: Callable[[Tree, _Change], Tree | None]) -> Any:
    """The tree after `edit` at each change. Where that gives `None`, the part is left out."""

    @_once_a_pair
    def visit(tree: Tree, changes: _Changes) -> Tree | None:
        if isinstance(changes, _Change):
            return edit(tree, changes)
        if isinstance(tree, str) or changes.keys().isdisjoint(tree.parts):
            return tree
        parts = ((n, visit(p, changes[n]) if n in changes else p) for n, p in tree.parts.items())
        return branch({label: part for label, part in parts if part is not None})

    return visit(tree, changes)
