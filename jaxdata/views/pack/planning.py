"""Makes a plan. For many examples it is only outlined, once, and the outline is stored."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from jaxdata.core.source import Source
from jaxdata.indices import Indices, runs_at, starts_of
from jaxdata.progress import with_progress
from jaxdata.runtime.limits import usable_cores
from jaxdata.runtime.threads import ordered_map
from jaxdata.views.kept import Home
from jaxdata.views.lengths import WAITING_THREADS
from jaxdata.views.pack.plan import LazyPlan, Lengths, Outline, Plan, WholePlan
from jaxdata.views.pack.rules import Rule
from jaxdata.workers.base import Workers
from jaxdata.workers.team import map_on

# Saved states depend on it.
MOST_PLANNED_WHOLE = 1 << 22
_EXAMPLES_A_MARK, _EXAMPLES_A_TASK, _MOST_GROUPS_A_TASK = 1 << 12, 1 << 19, 1 << 9


class Census(NamedTuple):
    """What the examples are like. Those longer than a row are `overlong`."""

    tokens: int
    kept: int
    longest: int
    overlong: int
    first_overlong: int
    # Of any row, once they are planned.
    most_segments: int = 0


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
        is_own: Whether `lengths` follow from the source alone, so that the outline can be stored.
        shares: Whether the outline may be written beside a user's files.
    """
    if source.size <= MOST_PLANNED_WHOLE:
        known = lengths(np.arange(source.size))
        check(census := _count(rule, lambda _: known, 0, source.size)[0])
        plan = WholePlan.of(rule, known)
        return plan, census._replace(most_segments=int(np.diff(plan.cut.row_starts).max()))
    home = Home.of(source, "plan", rule.key(), shares) if is_own else None
    if found := home and home.read():
        outline = Outline(*found["outline"])
        check(census := Census(*found["census"]))
    else:
        outline, census = _outlined(source.size, lengths, rule, check, workers)
        if home:
            home.write({"outline": np.stack(outline), "census": census})
    return LazyPlan(rule, lengths, outline), census


def _count(rule: Rule, lengths: Lengths, start: int, stop: int) -> tuple[Census, Indices]:
    """The census of some examples, and the tokens from each mark among them to the next."""
    kept = rule.kept(known := lengths(np.arange(start, stop)))
    overlong = np.flatnonzero(rule.are_overlong(known)) + start
    facts = known.sum(), kept.sum(), known.max(initial=0), len(overlong), overlong[:1].sum()
    marks = np.arange(0, len(kept), _EXAMPLES_A_MARK)
    return Census(*map(int, facts)), np.add.reduceat(rule.tokens(kept), marks)


def _outline(
    rule: Rule, lengths: Lengths, start: int, stop: int, before: int, borders: Indices
) -> tuple[Indices, int]:
    """Some groups' counts of rows and segments, the rest of their outline, and most segments."""
    kept = rule.kept(lengths(np.arange(start, stop)))
    cut, rows = rule.cut(kept, borders - before)
    firsts = cut.examples[(segments := cut.row_starts[rows])[:-1]]
    tokens = starts_of(rule.tokens(kept))[firsts] + before
    outline = np.stack([np.diff(rows), np.diff(segments), firsts + start, tokens])
    return outline, int(np.diff(cut.row_starts).max())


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
            else ordered_map(lambda task: work(*task), tasks, usable_cores() + WAITING_THREADS)
        )
        return list(with_progress(done, label, [1] * len(tasks), " runs"))

    spans = list(pairwise([*range(0, size, _EXAMPLES_A_TASK), size]))
    counts, sums = zip(*run("Counting tokens", _count, spans), strict=True)
    tokens, kept, longest, overlong, firsts, _ = zip(*counts, strict=True)
    first = next((first for first, count in zip(firsts, overlong, strict=True) if count), 0)
    check(census := Census(sum(tokens), sum(kept), max(longest), sum(overlong), first))

    marks = starts_of(np.concatenate(sums))
    borders = rule.borders(marks.item(-1))
    groups = len(borders) - 1
    step = max(min(groups * _EXAMPLES_A_TASK // size, _MOST_GROUPS_A_TASK), 1)
    tasks = []
    for group in range(0, groups, step):
        own = borders[group : group + step + 1]
        low, high = runs_at(marks, own[[0, -1]]).tolist()
        stop = min((high + 1) * _EXAMPLES_A_MARK, size)
        tasks.append((low * _EXAMPLES_A_MARK, stop, marks[low], own))
    outlines, most = zip(*run("Planning", _outline, tasks), strict=True)
    rows, segments, examples, before = np.concatenate(outlines, axis=1)
    ends = np.append(examples, size), np.append(before, marks[-1])
    outline = Outline(starts_of(rows), starts_of(segments), *ends)
    return outline, census._replace(most_segments=max(most))
