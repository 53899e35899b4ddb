"""What a cache's functions read from outside the program: variables, files and zarr stores."""

import hashlib
import itertools
import json
import logging
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from jaxdata.hashing import digest

_MOST_BYTES_HASHED = 64 << 20
# These change without changing a row, and not even a digest of them belongs in a shared folder.
_CREDENTIAL = re.compile(r"(API|AUTH|ACCESS|SESSION|HF|HUB)_?(KEY|TOKEN)|SECRET|PASSW|CREDENTIAL")

_log = logging.getLogger("jaxdata")

# A digest of each file and store, by its path, and one of the environment variables.
Inputs = Mapping[str, str]


class Stamp(NamedTuple):
    size: int
    modified: int


class Outside(NamedTuple):
    """Where to look. Any of the `texts` may name a file or an environment variable."""

    texts: set[str]
    reads_environment: bool
    stores: set[Path]
    # The files that the functions write.
    outputs: frozenset[str] = frozenset()

    def _variables(self) -> dict[str, str]:
        named = self.texts & os.environ.keys() if self.reads_environment else set()
        return {name: os.environ[name] for name in named if not _CREDENTIAL.search(name)}

    def files(self) -> dict[str, Stamp]:
        """The files that the texts name. Code is left out: only what a function reaches counts."""
        names = (self.texts | set(self._variables().values())) - self.outputs
        paths = {name: os.path.expanduser(name) for name in names if not name.endswith(".py")}
        return {name: _stamp_of(path) for name, path in paths.items() if os.path.isfile(path)}

    def inputs(self) -> Inputs:
        """What is there now."""
        inputs, hashed = {"environment": digest(self._variables())}, 0
        # Small files go by their content, so that a fresh checkout of them costs no new cache.
        for name, stamp in sorted(self.files().items(), key=lambda file: (file[1].size, file[0])):
            hashed += stamp.size
            with suppress(OSError):
                is_small = hashed <= _MOST_BYTES_HASHED
                inputs[f"file {name}"] = _content_of(name) if is_small else digest(stamp)
        for store in self.stores:
            chunks = sorted(path for path in store.rglob("*") if path.is_file())
            inputs[f"store {store}"] = digest([[str(path), _stamp_of(path)] for path in chunks])
        return inputs


def changed(before: Mapping[str, object], after: Mapping[str, object]) -> set[str]:
    return {name for name in before.keys() | after.keys() if before.get(name) != after.get(name)}


def _stamp_of(path: str | Path) -> Stamp:
    status = os.stat(path)
    return Stamp(status.st_size, status.st_mtime_ns)


def _content_of(name: str) -> str:
    with open(os.path.expanduser(name), "rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def folder_for(parent: Path, key: str, inputs: Inputs) -> Path:
    """The first of a key's folders that nobody has claimed for other inputs. It is claimed now."""
    names = (digest([key, number]) if number else key for number in itertools.count())
    return next(parent / name for name in names if _claim(parent / name, inputs))


def leave_out_changed(folder: Path, before: Inputs, after: Inputs) -> None:
    """A file that changed during the build is the functions' output, such as a log."""
    if names := sorted(changed(before, after)):
        _append(folder, dict.fromkeys(names))
        _log.warning(
            "These changed while the cache was built, so it will not follow them: %s. "
            "Unless your functions write them, delete %s.",
            *(names, folder),
        )


def _claim(folder: Path, inputs: Inputs) -> bool:
    if not _notes(folder):
        with suppress(OSError):  # A finished cache opens from a read-only folder.
            folder.parent.mkdir(parents=True, exist_ok=True)
            _append(folder, inputs)
    # Of jobs that claim at once, the first to write wins.
    claim, *later = _notes(folder) or [inputs]
    return changed(claim, inputs) <= {name for note in later for name in note if note[name] is None}


def _append(folder: Path, note: Mapping[str, str | None]) -> None:
    with folder.with_suffix(".inputs").open("ab") as stream:
        stream.write(f"\n{json.dumps(note)}".encode())


def _notes(folder: Path) -> list[Mapping[str, str | None]]:
    notes = []
    with suppress(FileNotFoundError):
        for line in folder.with_suffix(".inputs").read_bytes().splitlines():
            with suppress(ValueError):  # cut short by a full disk
                notes.append(json.loads(line))
    return [note for note in notes if isinstance(note, dict)]
