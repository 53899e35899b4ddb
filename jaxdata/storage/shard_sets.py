"""Checks that a glob over names such as `train-00002-of-00004` gives each shard, and once."""

import os
import re
from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatchcase
from operator import attrgetter
from typing import NamedTuple, TypeAlias

from jaxdata.storage.file import File
from jaxdata.storage.urls import shown

MOST_SHARDS = 1_000_000
_NAME = re.compile(r"(.*(?<!\d))(\d+)-of-(\d+)([-_][^.]*|)(.*)", re.DOTALL)
_HASH = re.compile(r"[-_][0-9a-f]{6,}")
_MOST_NAMED = 5

# A file, and the glob that matched it, or "" if it was named.
Match: TypeAlias = tuple[File, str]


class _Shard(NamedTuple):
    pattern: str
    folder: str
    stem: str
    number: str
    total: str
    tag: str  # Hugging Face ends each name with a hash of its own.
    suffix: str

    def name(self, number: str, tag: str) -> str:
        return f"{self.stem}{number}-of-{self.total}{tag}{self.suffix}"


def require_whole_sets(matches: Sequence[Match]) -> None:
    """Raises if a glob matches two sets of one name, or lacks a shard that no other entry gives."""
    shards = []
    for file, pattern in matches:
        if "-of-" in file.path:
            folder, name = os.path.split(file.plain_path)
            if parts := _NAME.fullmatch(name):
                shards.append(_Shard(pattern, folder, *parts.groups()))
    for namesakes in _grouped((shard for shard in shards if shard.pattern), _set_name):
        _require_one_total(namesakes)
    for alike in _grouped(shards, attrgetter("total")):
        if _each_once(alike) and len(alike) == int(alike[0].total):
            continue  # One set, though each name may hold its writer's rank or time.
        for named in _grouped(alike, attrgetter("stem", "suffix")):
            # Folders share one set between them, unless a number comes twice.
            for each in [named] if _each_once(named) else _grouped(named, attrgetter("folder")):
                present = {int(shard.number) for shard in each}
                for of_one_glob in _grouped(each, attrgetter("pattern")):
                    _require_all(of_one_glob, present)


def _grouped(shards: Iterable[_Shard], key: Callable[[_Shard], object]) -> list[list[_Shard]]:
    groups: dict[object, list[_Shard]] = {}
    for shard in shards:
        groups.setdefault(key(shard), []).append(shard)
    return list(groups.values())


def _each_once(shards: list[_Shard]) -> bool:
    return len({shard.number for shard in shards}) == len(shards)


def _set_name(shard: _Shard) -> tuple[str, ...]:
    return shard.pattern, shard.folder, shard.stem, _HASH.sub("", shard.tag), shard.suffix


def _require_one_total(shards: list[_Shard]) -> None:
    """A set that was written again, in more or fewer shards, would give each row twice."""
    names = sorted({shard.total: shard.name("*", shard.tag and "*") for shard in shards}.values())
    if len(names) > 1:
        raise ValueError(
            f"{shown(shards[0].pattern)!r} matches two sets of shards of one name, {names[0]!r} "
            f"and {names[1]!r}. Delete the older set, or name the one that you mean, or both in a "
            "list."
        )


def _require_all(shards: list[_Shard], present: set[int]) -> None:
    one, width = shards[0], min(len(shard.number) for shard in shards)
    total, wanted = int(one.total), os.path.basename(one.pattern)
    if len(present) >= total or not max(present) <= total <= MOST_SHARDS:
        return
    first = int(total in present and 0 not in present)  # some tools count from 1
    numbers, tags = range(first, first + total), [one.tag]
    if _HASH.fullmatch(one.tag) and sum(shard.tag == one.tag for shard in shards) == 1:
        tags = [one.tag[0].ljust(len(one.tag), digit) for digit in "0f"]
    # A pattern that cannot match every shard, whatever its hash, is meant to pick some.
    if all(fnmatchcase(one.name(f"{n:0{width}}", tag), wanted) for n in numbers for tag in tags):
        missing = [one.name(f"{n:0{width}}", one.tag and "*") for n in numbers if n not in present]
        names = ", ".join(missing[:_MOST_NAMED] + ["..."] * (len(missing) > _MOST_NAMED))
        raise FileNotFoundError(
            f"{one.folder} lacks {len(missing):,} of the {total:,} shards that "
            f"{shown(one.pattern)!r} stands for: {names}. Finish the copy, or name the files that "
            "you mean one by one."
        )
