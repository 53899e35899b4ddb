"""From what users pass as `files` to a list of files."""

import glob
import os
import re
from collections.abc import Iterable
from itertools import chain
from typing import Any, Protocol, TypeAlias

from jaxdata.runtime.threads import ordered_map
from jaxdata.storage.atomic import PARTIAL_SUFFIX
from jaxdata.storage.file import File, LocalFile, StorageOptions, unless_refused
from jaxdata.storage.index_file import SIDECAR_SUFFIX
from jaxdata.storage.shard_sets import MOST_SHARDS, Match, require_whole_sets
from jaxdata.storage.urls import URL, is_url, scrubbed, shown, split_query

Files: TypeAlias = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

_SHARDED = re.compile(r"(.*)@(\d+)((?:\.\w+)*)", re.DOTALL)
_BRACES = re.compile(r"\{(?:(\d+)\.\.(\d+)|([^{}]*,[^{}]*))\}")
_COMMA_OUTSIDE_BRACES = re.compile(r",\s*(?![^{}]*\})")
_COMMA_BEFORE_URL = re.compile(rf",\s*(?={URL.pattern})(?![^{{}}]*\}})")
_COMMA_BEFORE_ROOT = re.compile(r",\s*(?=/)(?![^{}]*\})")
PATTERN_SIGN = re.compile(r"[*?\[{]")
# A name in a bucket, up to its first digit. A web server's pages of links give no sizes.
_NUMBERED = re.compile(r"(?!(?i:https?)://)[\w+.-]+://[^?#]*/(?!\.)[^/\d?#]*(?=\d[^/?#]*$)")
# A page of a listing has 1,000 names, and costs about as much as this many look-ups.
_LEAST_NAMES_LISTED = 16
_PAGE_DIGITS = 3
_LISTINGS_AT_ONCE = 32


class _NoMatch(FileNotFoundError):
    """A name or a pattern that stands for no file."""


class Place(Protocol):
    """A disk, or a kind of bucket."""

    def look_up(self, paths: list[str]) -> list[File | None]:
        """The file at each path, or `None`."""

    def is_pattern(self, text: str) -> bool: ...

    def is_folder(self, path: str) -> bool: ...

    def matches(self, folder: str, pattern: str) -> list[File]:
        """The files that `folder + pattern` matches, in any order. `folder` is no pattern."""


def expand(files: Files, options: StorageOptions = None, *, whole: bool = True) -> list[File]:
    """The files that `files` names, of which there is at least one.

    Each entry is a path, URL, glob, `name@128`, a `{000..127}` range, or several of these joined by
    commas. Entries keep their order, and a set and a glob's matches are sorted. The name of an
    existing file or folder is never taken for a pattern. With `whole`, a glob must lack no shard.
    """
    texts = [text for entry in entries_of(files) for text in _texts_of(entry)]
    matches = _expand_all(texts, options)
    if whole:
        require_whole_sets(matches)
    return [file for file, _ in matches]


def _expand_all(texts: list[str], options: StorageOptions) -> list[Match]:
    return [
        match
        for text, file in zip(texts, look_up(texts, options), strict=True)
        for match in ([(file, "")] if file else _expand_pattern(text, options))
    ]


def is_remote_folder(url: str, storage_options: StorageOptions) -> bool:
    """Whether a URL is meant as it stands: it has no pattern's signs, or is a folder with them."""
    return _existing_folder(_place_of(url, storage_options), f"{url}/") == url


def entries_of(files: object) -> list[Any]:
    """What a `files` argument holds, be that one entry or a collection of them."""
    if not isinstance(files, Iterable) or isinstance(files, str | bytes | os.PathLike):
        return [files]
    # A set's order differs from process to process.
    entries = sorted(files, key=str) if isinstance(files, set | frozenset) else list(files)
    if not entries:
        raise ValueError("The list of files is empty.")
    return entries


def _texts_of(entry: Any) -> list[str]:
    """An entry, cut at the commas that can only stand between two paths."""
    if not isinstance(entry, str | bytes | os.PathLike):
        given = scrubbed(repr(entry))
        raise TypeError(f"files must be a path, a URL, a glob or a list of these, not {given}.")
    text = os.fsdecode(entry)
    if os.path.isfile(text):
        return [text]
    parts: list[str] = []
    for start, query in map(split_query, _cut(text, _COMMA_BEFORE_URL)):
        parts += _cut(start, _COMMA_BEFORE_ROOT)
        parts[-1] += query  # A token may list the paths that it opens.
    return [os.path.expanduser(part.removeprefix("file://")) for part in parts]


def _place_of(text: str, options: StorageOptions) -> Place:
    if not is_url(text):
        return _Disk()
    from jaxdata.storage.remote import Remote

    return Remote.of(text, options)


def look_up(paths: list[str], options: StorageOptions) -> list[File | None]:
    """The file at each path, or `None`. A bucket is asked for all its paths together."""
    found = _from_listings(paths, options)
    schemes: dict[str, list[str]] = {}
    for path in paths:
        if path not in found:
            schemes.setdefault(path.partition("://")[0] if is_url(path) else "", []).append(path)
    for group in schemes.values():
        found.update(zip(group, _place_of(group[0], options).look_up(group), strict=True))
    return [found[path] for path in paths]


def _from_listings(paths: list[str], options: StorageOptions) -> dict[str, File | None]:
    """Looks up numbered names a thousand at a time, by listings that all run at once."""
    runs: dict[str, list[str]] = {}
    for path in paths:
        if stem := _NUMBERED.match(path):
            runs.setdefault(stem[0], []).append(path)
    pages: dict[str, list[str]] = {}
    for names in runs.values():
        start = len(os.path.commonprefix(names))  # noqa: RUF071 (letter by letter is meant)
        if digits := len(re.split(r"\D", max(names, key=len)[start:], maxsplit=1)[0]):
            for path in names:
                pages.setdefault(path[: start + max(digits - _PAGE_DIGITS, 0)], []).append(path)

    def listed(start: str) -> dict[str, File | None]:
        folder, _, name = start.rpartition("/")
        with unless_refused():  # Some may read a bucket, and not list it.
            files = _place_of(start, options).matches(folder, f"/{glob.escape(name)}*")
            by_name = {file.address.rpartition("/")[2]: file for file in files}
            # An empty listing may be a refusal too.
            return {path: by_name.get(path[len(folder) + 1 :]) for path in pages[start] if files}
        return {}

    full = [start for start, names in pages.items() if len(names) >= _LEAST_NAMES_LISTED]
    return dict(chain.from_iterable(map(dict.items, ordered_map(listed, full, _LISTINGS_AT_ONCE))))


def _expand_pattern(text: str, options: StorageOptions) -> list[Match]:
    try:
        return _expand_one(text, options)
    except _NoMatch:
        # Only now, since a comma may as well be part of a folder's name. A secret is never cut.
        parts = _cut(text, _COMMA_OUTSIDE_BRACES)
        if len(parts) < 2 or shown(text).count(",") < text.count(","):
            raise
    try:
        return _expand_all([each for part in parts for each in _texts_of(part)], options)
    except _NoMatch as error:
        raise FileNotFoundError(f"{error} It is a part of {shown(text)!r}.") from None


def _cut(text: str, comma: re.Pattern[str]) -> list[str]:
    return [part for part in comma.split(text) if part] or [text]


def _expand_one(text: str, options: StorageOptions) -> list[Match]:
    place = _place_of(text, options)
    folder = _existing_folder(place, text)
    names = [folder + rest for rest in spelt_out(text[len(folder) :])]
    literal = look_up(names, options) if names != [text] else [None]
    matches: list[Match] = []
    for name, file in zip(names, literal, strict=True):
        found = [file] if file else _matches(place, name)
        if not found:
            raise _no_match(shown(name), shown(text))
        matches += [(each, "" if file else name) for each in found]
    return matches


def _matches(place: Place, name: str) -> list[File]:
    if not place.is_pattern(name):
        return []
    folder = _existing_folder(place, name)
    found = place.matches(folder, name[len(folder) :])
    wanted = [file for file in found if not file.path.endswith((SIDECAR_SUFFIX, PARTIAL_SUFFIX))]
    return sorted(wanted, key=lambda file: file.plain_path)


def _existing_folder(place: Place, pattern: str) -> str:
    """The folders at a pattern's start that are meant as they stand."""
    folder = os.path.dirname(split_query(pattern)[0])
    while PATTERN_SIGN.search(folder) and not place.is_folder(folder):
        folder = os.path.dirname(folder)
    return folder


def spelt_out(text: str) -> list[str]:
    """The names that shard counts and braces stand for."""
    if sharded := _SHARDED.fullmatch(text):
        stem, count, suffix = sharded[1], int(sharded[2]), sharded[3]
        _check_count(count)
        return [
            f"{name}-{shard:05d}-of-{count:05d}{suffix}"
            for name in spelt_out(stem)
            for shard in range(count)
        ]
    if not (braces := _BRACES.search(text)):
        return [text]
    first, last, words = braces.groups()
    rests = spelt_out(text[braces.end() :])
    if words is None:
        _check_count((int(last) - int(first) + 1) * len(rests))
        choices = [str(number).zfill(len(first)) for number in range(int(first), int(last) + 1)]
    else:
        choices = words.split(",")
    return [text[: braces.start()] + choice + rest for choice in choices for rest in rests]


def _check_count(count: int) -> None:
    if not 0 < count <= MOST_SHARDS:
        raise ValueError(f"Braces or '@' must stand for 1 to {MOST_SHARDS:,} files, not {count:,}.")


def _no_match(name: str, text: str) -> OSError:
    if os.path.isdir(name):
        pattern = os.path.join(name, "*")
        return IsADirectoryError(f"{name!r} is a folder. Name its files, as in {pattern!r}.")
    within = "" if name == text else f", which {text!r} stands for"
    where = "" if is_url(name) or os.path.isabs(name) else f" The working folder is {os.getcwd()}."
    return _NoMatch(f"No file matches {name!r}{within}.{where}")


class _Disk:
    def look_up(self, paths: list[str]) -> list[File | None]:
        return [LocalFile.at(path) if os.path.isfile(path) else None for path in paths]

    def is_pattern(self, text: str) -> bool:
        return glob.escape(text) != text

    def is_folder(self, path: str) -> bool:
        return os.path.isdir(path)

    def matches(self, folder: str, pattern: str) -> list[File]:
        paths = glob.glob(glob.escape(folder) + pattern, recursive=True)
        # A broken link raises here: leaving a shard out in silence would be worse.
        return [LocalFile.at(path) for path in paths if not os.path.isdir(path)]
