"""Checks that a glob over names such as `train-00002-of-00004` gives each shard, and once."""

import os
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from jaxdata.storage.file import File
from jaxdata.storage.urls import shown

MOST_SHARDS = 1_000_000
_NAME = re.compile(r"(.*(?<!\d))(\d+)-of-(\d+)([-_][^.]*|)(.*)", re.DOTALL)
_MOST_NAMED = 5


class _Shard(NamedTuple):
    folder: str
    stem: str
    number: str
    total: str
    tag: str  # Hugging Face ends each name with a hash of its own.
    suffix: str

    def name(self, number: str, tag: str) -> str:
        return f"{self.stem}{number}-of-{self.total}{tag}{self.suffix}"


def require_whole_sets(files: Sequence[File], pattern: str) -> None:
    """Raises if the matches of `pattern` lack a shard, or hold two sets of shards of one name."""
    sets: dict[tuple[str, ...], list[_Shard]] = {}
    firsts: dict[tuple[str, ...], _Shard] = {}
    for folder, name in (os.path.split(f.plain_path) for f in files if "-of-" in f.path):
        if not (match := _NAME.fullmatch(name)):
            continue
        shard = _Shard(folder, *match.groups())
        sets.setdefault((shard.stem, shard.total, shard.suffix), []).append(shard)
        first = firsts.setdefault((folder, shard.stem, shard.suffix), shard)
        if first.total != shard.total:  # written again in more or fewer shards
            one, two = sorted(each.name("*", each.tag and "*") for each in (first, shard))
            raise ValueError(
                f"{shown(pattern)!r} matches two sets of shards of one name, {one!r} and {two!r}. "
                "Delete the older set, or name the one that you mean, or both in a list."
            )
    for shards in sets.values():
        # Folders share one set between them, unless a number comes twice.
        is_one = len({shard.number for shard in shards}) == len(shards)
        by_folder: dict[str, list[_Shard]] = {}
        for shard in shards:
            by_folder.setdefault("" if is_one else shard.folder, []).append(shard)
        for each in by_folder.values():
            _require_all(each, pattern)


def _require_all(shards: list[_Shard], pattern: str) -> None:
    one, present = shards[0], {int(shard.number) for shard in shards}
    total, width = int(one.total), min(len(shard.number) for shard in shards)
    if len(present) >= total or not max(present) <= total <= MOST_SHARDS:
        return
    first = int(total in present and 0 not in present)  # some tools count from 1
    numbers, wanted = range(first, first + total), os.path.basename(pattern)
    # A pattern that cannot match every shard is meant to pick some.
    if all(fnmatchcase(one.name(f"{n:0{width}}", one.tag), wanted) for n in numbers):
        missing = [one.name(f"{n:0{width}}", one.tag and "*") for n in numbers if n not in present]
        names = ", ".join(missing[:_MOST_NAMED] + ["..."] * (len(missing) > _MOST_NAMED))
        raise FileNotFoundError(
            f"{one.folder} lacks {len(missing):,} of the {total:,} shards that {shown(pattern)!r} "
            f"stands for: {names}. Finish the copy, or name the files that you mean one by one."
        )
