"""What a cache's functions read from outside the program: variables, files and zarr stores."""

import hashlib
import itertools
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from jaxdata.hashing import digest

_MOST_BYTES_HASHED = 64 << 20

# A digest of each file and store, by its path, and one of the environment variables.
Inputs = Mapping[str, str]


class Outside(NamedTuple):
    """Where to look. Any of the `texts` may name a file or an environment variable."""

    texts: set[str]
    reads_environment: bool
    stores: set[Path]

    def inputs(self) -> Inputs:
        """What is there now."""
        named = self.texts & os.environ.keys() if self.reads_environment else set()
        variables = {name: os.environ[name] for name in named}
        inputs = {"environment": digest(variables)}
        for name in self.texts | set(variables.values()):
            with suppress(OSError, ValueError):  # Most texts are no path.
                if os.path.isfile(path := os.path.expanduser(name)):
                    inputs[f"file {name}"] = _version_of(path)
        for store in self.stores:
            chunks = sorted(path for path in store.rglob("*") if path.is_file())
            inputs[f"store {store}"] = digest([[str(path), _stamp_of(path)] for path in chunks])
        return inputs


def _stamp_of(path: str | Path) -> str:
    status = os.stat(path)
    return f"{status.st_size} {status.st_mtime_ns}"


def _version_of(path: str) -> str:
    """A small file goes by its content, so that a fresh checkout of it costs no new cache."""
    if os.path.getsize(path) > _MOST_BYTES_HASHED:
        return _stamp_of(path)
    with open(path, "rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def folder_for(parent: Path, key: str, inputs: Inputs) -> Path:
    """The first of a key's folders that nobody has claimed for other inputs. It is claimed now."""
    names = (digest([key, number]) if number else key for number in itertools.count())
    return next(parent / name for name in names if _claim(parent / name, inputs))


def leave_out_changed(folder: Path, before: Inputs, after: Inputs) -> None:
    """A file that changed during the build is the functions' output, such as a log."""
    if changed := [name for name in before if after.get(name) != before[name]]:
        _append(folder, dict.fromkeys(changed))


def _claim(folder: Path, inputs: Inputs) -> bool:
    if not _notes(folder):
        with suppress(OSError):  # A finished cache opens from a read-only folder.
            folder.parent.mkdir(parents=True, exist_ok=True)
            _append(folder, inputs)
    # Of jobs that claim at once, the first to write wins.
    claim, *later = _notes(folder) or [{}]
    outputs = {name for note in later for name in note if note[name] is None}
    return all(inputs.get(name) == claim[name] for name in claim.keys() - outputs)


def _append(folder: Path, note: Mapping[str, str | None]) -> None:
    with folder.with_suffix(".inputs").open("ab") as stream:
        stream.write(f"\n{json.dumps(note)}".encode())


def _notes(folder: Path) -> list[dict[str, str | None]]:
    notes = []
    with suppress(FileNotFoundError):
        for line in folder.with_suffix(".inputs").read_bytes().splitlines():
            with suppress(ValueError):  # cut short by a full disk
                notes.append(json.loads(line))
    return [note for note in notes if isinstance(note, dict)]
