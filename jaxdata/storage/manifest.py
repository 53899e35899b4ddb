"""One file that holds the summaries of a folder's files, so that opening them reads none.

An entry is taken on trust only where the store vouches for the file, by the same size and etag.
Any other file of the right size may be a copy or a replacement. A few are sampled at once, which
finds data that was written anew, and each of the rest before its first rows are read.
"""

import hashlib
import logging
import os
import re
import stat
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from jaxdata.errors import DataError
from jaxdata.runtime.threads import ordered_map
from jaxdata.storage.file import Claim, File
from jaxdata.storage.index_file import SIDECAR_SUFFIX, decode, encode
from jaxdata.storage.urls import split_query

_T = TypeVar("_T")
# The little that opening a dataset needs of a file's index. Its "count" is the number of rows.
Summary: TypeAlias = dict[str, Any]

# No glob matches this ending, and readers of Parquet folders pass over the underscore.
NAME = f"_manifest{SIDECAR_SUFFIX}"
_LABEL = {"kind": "manifest-1"}
_MOST_ROWS = 1 << 40
# So many files, or folders, are quick to look at one by one.
_FEW = 8
_MOST_FOLDERS_UP = 4
_LOCAL_THREADS = 4
_REMOTE_THREADS = 32
_ROOT = re.compile(r"(.*?://[^/]*)?/")
_NONSENSE = (KeyError, IndexError, TypeError, ValueError, AttributeError, OverflowError)

_log = logging.getLogger("jaxdata")


class _Entry(NamedTuple):
    size: int
    version: str
    place: str  # a digest of the folder in which the file had this version
    sample: str
    summary: Summary


class _Folder(NamedTuple):
    """A folder, whose path ends in a slash, and a file somewhere below it."""

    path: str
    file: File

    @property
    def place(self) -> str:
        return hashlib.sha256(self.path.encode(errors="surrogatepass")).hexdigest()[:8]

    def name_of(self, file: File) -> str:
        return _last(file.plain_path, file.path.count("/", len(self.path)))

    def load(self) -> dict[str, dict[str, _Entry]]:
        """The entries of its manifest, by kind and name."""
        content = self.file.read_beside(NAME, self._ending)
        try:
            return {} if content is None else _decoded(content)
        except _NONSENSE:
            _log.warning(
                "Ignoring %s, which is damaged or from a newer release. `jaxdata index` renews it.",
                self.path + NAME,
            )
            return {}

    def store(self, kinds: Mapping[str, Mapping[str, _Entry]]) -> None:
        self.file.write_beside(NAME, _encoded(kinds), self._ending)

    @property
    def _ending(self) -> str:
        return _last(split_query(self.file.address)[0], self.file.path.count("/", len(self.path)))


def map_files(work: Callable[[File], _T], files: Sequence[File]) -> Iterator[_T]:
    """`map`, on as many threads as suit the place where the files lie."""
    if len(files) < 2:
        return map(work, files)
    threads = _REMOTE_THREADS if any(file.distant for file in files) else _LOCAL_THREADS
    return ordered_map(work, files, threads, len(files))


def read(
    kind: str, files: Sequence[File], is_sound: Callable[[File, Summary], bool]
) -> list[Summary | None]:
    """Each file's summary, where a manifest has it. Those files get a `claim`."""
    claims: dict[File, Claim] = {}
    for group in _by_root(dict.fromkeys(files)):
        for level in _levels(group, claims):
            folders = [_Folder(path, below[0]) for path, below in level.items()]
            loaded = ordered_map(_Folder.load, folders, _REMOTE_THREADS)
            for folder, kinds in zip(folders, loaded, strict=True):
                if entries := kinds.get(kind):
                    unclaimed = [file for file in level[folder.path] if file not in claims]
                    claims |= _claims(folder, entries, unclaimed, is_sound)
    found = [claims.get(file) for file in files]
    for file, claim in zip(files, found, strict=True):
        if claim:
            object.__setattr__(file, "claim", claim)
    return [claim.summary if claim else None for claim in found]


def confirm(files: Iterable[File]) -> None:
    """Raises unless each file is the one that a manifest took it for. It samples each once."""
    doubted = [file for file in files if file.claim and not file.claim.is_confirmed]
    for file, sample in zip(doubted, map_files(File.sample, doubted), strict=True):
        if file.claim is None or sample != file.claim.sample:
            raise outdated(file)
        file.claim.is_confirmed = True


def outdated(file: File) -> DataError:
    """It names no record, so nothing is substituted."""
    return DataError(
        f"The file has been replaced since its manifest, {NAME}, was written. Run `jaxdata index` "
        "on the dataset, or delete the manifest.",
        file=file.path,
    )


def write(kind: str, claims: Mapping[File, Claim | None]) -> list[str]:
    """Adds files to manifests, or removes those without a claim. Returns the manifests' paths."""
    paths = []
    for group in _by_root(claims):
        folders = _grouped(group, lambda file: file.path.rpartition("/")[0] + "/")
        for path, files in (folders if len(folders) <= _FEW else {_common(group): group}).items():
            folder = _Folder(path, files[0])
            kinds, place = folder.load(), folder.place
            entries = kinds.setdefault(kind, {})
            for file in files:
                entries.pop(name := folder.name_of(file), None)
                if claim := claims[file]:
                    facts = claim.sample, claim.summary
                    entries[name] = _Entry(file.size, file.version, place, *facts)
            folder.store(kinds)
            paths.append(path + NAME)
    return paths


def _claims(
    folder: _Folder,
    entries: Mapping[str, _Entry],
    files: Sequence[File],
    is_sound: Callable[[File, Summary], bool],
) -> dict[File, Claim]:
    fitting = {
        file: entry
        for file in files
        if (entry := entries.get(folder.name_of(file))) and _fits(entry, file, is_sound)
    }
    place = folder.place
    originals = [file for file, entry in fitting.items() if entry.place == place and file.version]
    rewritten = [file for file in originals if fitting[file].version != file.version]
    # If all of many differ, the folder was rather copied to the same path on another machine.
    if len(rewritten) < len(originals) or len(rewritten) <= _FEW:
        for file in rewritten:
            del fitting[file]
    # `cp -p` keeps the time of a file on a disk.
    claims = {
        file: Claim(
            entry.sample, entry.summary, file.remote and "" != file.version == entry.version
        )
        for file, entry in fitting.items()
    }
    doubted = [file for file, claim in claims.items() if not claim.is_confirmed]
    probed = doubted[:: max(-(-len(doubted) // _FEW), 1)]
    for chosen in (probed, doubted):
        for file, sample in zip(chosen, map_files(File.sample, chosen), strict=True):
            claims[file].is_confirmed = sample == claims[file].sample
        if all(claims[file].is_confirmed for file in chosen):
            return claims
    return {file: claim for file, claim in claims.items() if claim.is_confirmed}


def _fits(entry: _Entry, file: File, is_sound: Callable[[File, Summary], bool]) -> bool:
    try:
        count = entry.summary["count"]
        is_typed = type(count) is int and type(entry.sample) is type(entry.version) is str
        fits = is_typed and entry.size == file.size and 0 <= count <= _MOST_ROWS
        return fits and bool(is_sound(file, entry.summary))
    except _NONSENSE:
        return False


def _levels(files: list[File], claims: Mapping[File, Claim]) -> Iterator[dict[str, list[File]]]:
    """The folders to look in for the files not yet claimed: their common one, above, and below."""
    common = _common(files)
    yield {common: files}
    files = [file for file in files if file not in claims]
    if len(files) > _FEW:
        ends = [slash.end() for slash in re.finditer("/", common[:-1])]
        above = [end for end in ends if end >= len(_root_of(files[0]))][-_MOST_FOLDERS_UP:]
        paths = [common[:end] for end in reversed(above)]
        # Anyone can put a file in /tmp.
        yield {p: files for p in paths if files[0].remote or not os.stat(p).st_mode & stat.S_IWOTH}
    depth = common.count("/")
    while files := [f for f in files if f not in claims and f.path.count("/") > depth]:
        depth += 1
        yield _grouped(files, lambda file, n=depth: "/".join(file.path.split("/")[:n]) + "/")  # type: ignore[misc]


def _by_root(files: Iterable[File]) -> Iterable[list[File]]:
    """By disk or bucket. A file that is picked by a URL's parameters lies in no folder."""
    return _grouped((file for file in files if not split_query(file.path)[1]), _root_of).values()


def _root_of(file: File) -> str:
    return root[0] if (root := _ROOT.match(file.path)) else ""


def _grouped(files: Iterable[File], key: Callable[[File], str]) -> dict[str, list[File]]:
    groups: dict[str, list[File]] = {}
    for file in files:
        groups.setdefault(key(file), []).append(file)
    return groups


def _common(files: Sequence[File]) -> str:
    start = os.path.commonprefix([file.path for file in files])  # noqa: RUF071 (URLs too)
    return start.rpartition("/")[0] + "/"


def _last(path: str, slashes: int) -> str:
    return "/".join(path.split("/")[-1 - slashes :])


def _encoded(kinds: Mapping[str, Mapping[str, _Entry]]) -> bytes:
    """Arrays lie outside the JSON, and equal ones, such as schemas, lie there once."""
    arrays: dict[Any, tuple[str, Any]] = {}

    def row(entry: _Entry) -> list[Any]:
        values, names = {}, {}
        for key, value in entry.summary.items():
            if isinstance(value, np.ndarray):
                content = value.dtype.str, value.shape, value.tobytes()
                names[key] = arrays.setdefault(content, (str(len(arrays)), value))[0]
            else:
                values[key] = value
        return [*entry[:-1], values, names]

    rows = {kind: {name: row(each[name]) for name in sorted(each)} for kind, each in kinds.items()}
    return encode(_LABEL, {"files": rows, **dict(arrays.values())})


def _decoded(content: bytes) -> dict[str, dict[str, _Entry]]:
    label, stored = decode(content)
    if label != _LABEL:
        raise ValueError("not a manifest")
    return {
        kind: {
            name: _Entry(
                size, version, place, sample, values | {k: stored[n] for k, n in a.items()}
            )
            for name, (size, version, place, sample, values, a) in rows.items()
        }
        for kind, rows in stored["files"].items()
    }
