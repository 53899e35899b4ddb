"""Makes a plan. For many examples it is only outlined, once, and the outline is stored."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxdata.core.source import Source, tree_of
from jaxdata.hashing import digest
from jaxdata.indices import Indices, runs_at, starts_of
from jaxdata.progress import progress_bar
from jaxdata.runtime.limits import usable_cores
from jaxdata.runtime.threads import ordered_map
from jaxdata.storage.atomic import atomic_write
from jaxdata.storage.cache_folder import cache_folder
from jaxdata.storage.file import File
from jaxdata.storage.index_file import SIDECAR_SUFFIX, decode, encode
from jaxdata.views.cache.tree import DataWalk, digest_of
from jaxdata.views.pack.plan import LazyPlan, Lengths, Outline, Plan, WholePlan
from jaxdata.views.pack.rules import Rule
from jaxdata.workers.base import Workers
from jaxdata.workers.team import map_on

# Saved states depend on it.
MOST_PLANNED_WHOLE = 1 << 22
_EXAMPLES_A_MARK, _EXAMPLES_A_TASK, _MOST_GROUPS_A_TASK = 1 << 12, 1 << 19, 1 << 9
# Lengths may come from a bucket.
_WAITING_THREADS = 6
_VERSION = 1

_log = logging.getLogger("jaxdata")


class Census(NamedTuple):
    """What the examples are like. Those longer than a row are `overlong`."""

    tokens: int
    kept: int
    longest: int
    overlong: int
    first_overlong: int


def make_plan(
    source: Source,
    lengths: Lengths,
    rule: Rule,
    check: Callable[[Census], None],
    workers: Workers | None,
    is_own: bool,
    shares: bool,
) -> tuple[Plan, Census]:
    """`check` may refuse the examples.

    Args:
        is_own: Whether `lengths` are what the source stores.
        shares: Whether the outline may be written beside a user's files.
    """
    if source.size <= MOST_PLANNED_WHOLE:
        known = lengths(np.arange(source.size))
        check(census := _count(rule, known.take, 0, source.size)[0])
        return WholePlan.of(rule, known), census
    home = _Home.of(source, rule, shares) if is_own else None
    if found := home and home.read():
        check(found[1])
    else:
        found = _outlined(source.size, lengths, rule, check, workers if is_own else None)
        if home:
            home.write(*found)
    return LazyPlan(rule, lengths, found[0]), found[1]


def _count(rule: Rule, lengths: Lengths, start: int, stop: int) -> tuple[Census, Indices]:
    """The census of some examples, and the tokens from each mark among them to the next."""
    kept = rule.kept(known := lengths(np.arange(start, stop)))
    overlong = np.flatnonzero(known > rule.length) + start
    facts = known.sum(), kept.sum(), known.max(initial=0), len(overlong), overlong[:1].sum()
    return Census(*map(int, facts)), np.add.reduceat(
        kept, np.arange(0, len(kept), _EXAMPLES_A_MARK)
    )


def _outline(
    rule: Rule, lengths: Lengths, start: int, stop: int, before: int, borders: Indices
) -> Indices:
    """For some groups: their counts of rows and segments, and the rest of their outline."""
    kept = rule.kept(lengths(np.arange(start, stop)))
    cut, rows = rule.cut(kept, borders - before)
    firsts = cut.examples[(segments := cut.row_starts[rows])[:-1]]
    return np.stack(
        [np.diff(rows), np.diff(segments), firsts + start, starts_of(kept)[firsts] + before]
    )


def _outlined(
    size: int,
    lengths: Lengths,
    rule: Rule,
    check: Callable[[Census], None],
    workers: Workers | None,
) -> tuple[Outline, Census]:
    def run(label: str, job: Callable[..., Any], tasks: Sequence[tuple[Any, ...]]) -> list[Any]:
        work = partial(job, rule, lengths)
        done = (
            map_on(workers, work, tasks)
            if workers
            else ordered_map(lambda task: work(*task), tasks, usable_cores() + _WAITING_THREADS)
        )
        results = []
        with progress_bar(label, len(tasks), " runs") as bar:
            for result in done:
                results.append(result)
                bar.update(1)
        return results

    spans = list(pairwise([*range(0, size, _EXAMPLES_A_TASK), size]))
    counts, sums = zip(*run("Counting tokens", _count, spans), strict=True)
    tokens, kept, longest, overlong, firsts = zip(*counts, strict=True)
    first = next((first for first, count in zip(firsts, overlong, strict=True) if count), 0)
    check(census := Census(sum(tokens), sum(kept), max(longest), sum(overlong), first))

    marks, borders = starts_of(np.concatenate(sums)), rule.borders(census.kept)
    groups = len(borders) - 1
    step = max(min(groups * _EXAMPLES_A_TASK // size, _MOST_GROUPS_A_TASK), 1)
    tasks = []
    for group in range(0, groups, step):
        own = borders[group : group + step + 1]
        low, high = runs_at(marks, own[[0, -1]]).tolist()
        stop = min((high + 1) * _EXAMPLES_A_MARK, size)
        tasks.append((low * _EXAMPLES_A_MARK, stop, marks[low], own))
    rows, segments, examples, before = np.concatenate(run("Planning", _outline, tasks), axis=1)
    ends = np.append(examples, size), np.append(before, census.kept)
    return Outline(starts_of(rows), starts_of(segments), *ends), census


class _Home(NamedTuple):
    """Where an outline is kept: beside the data, or else in this machine's cache folder."""

    anchor: File
    name: str
    writes_beside: bool

    @classmethod
    def of(cls, source: Source, rule: Rule, shares: bool) -> "_Home | None":
        data = digest_of((walk := DataWalk()).source(source))
        name = f".plan-{digest([data, rule.key()])}{SIDECAR_SUFFIX}"
        for node in () if walk.objects else tree_of(source):
            if node.anchor:  # A cache has none of the user's files.
                return cls(node.anchor, name, shares or not node.files)
        return None

    @property
    def _local(self) -> Path:
        return cache_folder() / "plans" / self.name[1:]

    def read(self) -> tuple[Outline, Census] | None:
        if found := self._decoded(partial(self.anchor.read_beside, self.name)):
            return found
        if (found := self._decoded(self._local.read_bytes)) and self.writes_beside:
            self.write(*found)
        return found

    def _decoded(self, read: Callable[[], bytes | None]) -> tuple[Outline, Census] | None:
        with suppress(FileNotFoundError, NotADirectoryError, KeyError, TypeError, ValueError):
            label, found = decode(read() or b"")
            if label == {"version": _VERSION, "name": self.name}:
                return Outline(*found["outline"]), Census(*found["census"])
        return None

    def write(self, outline: Outline, census: Census) -> None:
        found = {"outline": np.stack(outline), "census": census}
        content = encode({"version": _VERSION, "name": self.name}, found)
        try:
            if self.writes_beside:
                self.anchor.write_beside(self.name, content)
                return
        except (OSError, RuntimeError) as error:
            _log.warning("Other machines must plan these rows again: %s", error)
        with suppress(OSError), atomic_write(self._local) as stream:
            stream.write(content)
