"""Keeps a few jobs under way while their results are taken in order."""

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import TypeVar

Job = TypeVar("Job")


def ahead(jobs: Iterable[Job], depth: int) -> Iterator[Job]:
    """Each of `jobs`, which start as they are made, once `depth` of them have been made."""
    coming = iter(jobs)
    started = deque(islice(coming, depth))
    while started:
        yield started.popleft()
        started.extend(islice(coming, 1))
