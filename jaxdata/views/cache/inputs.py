"""What a cache's functions read from outside the program, and whether it is still the same."""

import hashlib
import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence, Set
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

from jaxdata.hashing import digest
from jaxdata.storage.file import LocalFile
from jaxdata.views.cache.credentials import (
    is_secret_file,
    is_secret_variable,
    secret_values,
    without_credentials,
)
from jaxdata.views.cache.watch import Event, watching
from jaxdata.workers.base import WITHOUT_ACCELERATORS

# So much goes by its content, so that a fresh checkout of small files costs no new cache.
_MOST_BYTES_HASHED = 64 << 20
# Caches, their locks and sidecars, which may lie in a folder that a function lists.
_OURS = re.compile(r"^[0-9a-f]{16}((\.\d+)?\.lock)?$|\.jd(partial|index)$")
# Clusters give each job another scratch folder, readline sets a terminal's size behind Python's
# back, and we and Ray give each worker its share of the machine.
_is_local_variable = re.compile(
    "|".join([r"TMPDIR|TEMP|TMP|LINES|COLUMNS|JAXDATA_\w+|\w+_NUM_THREADS", *WITHOUT_ACCELERATORS])
).fullmatch
_SYSTEM = ("/proc/", "/sys/", "/dev/")
# A record that never holds, for parts that may be of two versions of a file.
NEVER_AGAIN = {"variable ": "changed"}


def _counts(variable: str) -> bool:
    return not (is_secret_variable(variable) or _is_local_variable(variable))


def state_of(subject: str) -> str:
    """What is there now, for a subject such as "content vocab.json" or "variable LANG"."""
    kind, _, name = subject.partition(" ")
    try:
        if kind == "variable":
            return digest(without_credentials(os.environ[name])) if name in os.environ else "unset"
        if kind == "variables":
            return digest(sorted(filter(_counts, os.environ)))
        if kind == "link":
            return os.readlink(name) if name else os.getcwd()
        if kind == "folder":
            return digest(sorted(entry for entry in os.listdir(name) if not _OURS.search(entry)))
        if kind == "store":
            chunks = map(LocalFile.at, sorted(filter(Path.is_file, Path(name).rglob("*"))))
            return digest([[chunk.path, chunk.size, chunk.version] for chunk in chunks])
        if kind == "content" and os.path.isfile(name):
            with open(name, "rb") as stream:
                return hashlib.file_digest(stream, "sha256").hexdigest()
        file = LocalFile.at(name)
        return f"{file.size} {file.version}" if kind == "file" else "there"
    except (OSError, ValueError):
        return "absent"


class Inputs:
    """The record of what is read, with the state that each thing was in when it was first read."""

    def __init__(self, own_files: Set[str], skipped: Iterable[tuple[Event, str]] = ()) -> None:
        self._own_files = own_files
        self._ignored = own_files | secret_values()
        self._states: dict[str, str] = {}
        # Each file's size and time, by which a change during the build shows even if it is undone.
        self._versions: dict[str, str] = {}
        self._seen = set(skipped)
        self._writes: Counter[str] = Counter()
        self._newly_written: list[str] = []
        self._named: set[str] = set()
        self._hashed = 0

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker starts a record of its own, without what the functions are known to change."""
        seen = self._seen.copy()
        changing = {name for event, name in seen if event in ("set", "updated")}
        skipped = [
            (event, name)
            for event, name in seen
            if name in changing or self._is_output(f"{event} {name}")
        ]
        filled = self._filled()
        skipped += [(e, n) for e, n in seen if e == "folder" and os.path.abspath(n) in filled]
        return Inputs, (self._own_files, skipped)

    def recording(self) -> AbstractContextManager[None]:
        return watching(self._note)

    def add_named(self, texts: Set[str], stores: Iterable[str]) -> None:
        """Compiled code opens files unseen, so those count that the functions' texts may name."""
        paths = {
            os.path.expanduser(text)
            for text in texts
            if any(map(str.isalnum, text)) and "\0" not in text
        }
        endings = tuple(path.lstrip("/") for path in paths if "." in path)
        for folder in filter(os.path.isdir, list(paths) if endings else ()):
            with suppress(OSError):
                paths.update(
                    os.path.join(folder, n) for n in os.listdir(folder) if n.endswith(endings)
                )
        for path in sorted(filter(os.path.isfile, paths), key=os.path.getsize):
            self._note("named", path)
        self._named = set(self._versions)
        self._states |= {f"store {store}": state_of(f"store {store}") for store in stores}

    def _note(self, event: Event, name: str) -> None:
        if event == "written" and not os.path.isdir(name):  # as after `makedirs(exist_ok=True)`
            self._writes[path := os.path.abspath(name)] += 1
            self._newly_written += [path] * (self._writes[path] == 1)
        # Noted at once, since the job may be killed and the change undone.
        version = self._versions.get(name) if event == "read" else None
        if version and version != state_of(f"file {name}"):
            self._states[f"file {name}"] = "changed"
        if event == "written" or (event, name) in self._seen or "\0" in name:
            return
        self._seen.add((event, name))
        if event == "variables":
            self._add(event)
        elif event == "variable":
            if _counts(name):
                self._add(f"variable {name}")
                self._note("named", os.environ.get(name, ""))
        elif event != "set" and not self._is_ignored(name):
            self._note_path(event, name)

    def _is_ignored(self, path: str) -> bool:
        is_system = path.startswith(_SYSTEM) and not path.startswith("/dev/shm/")
        is_known = not self._ignored.isdisjoint([path, os.path.abspath(path)])
        is_ours = path.endswith(".jdindex")
        return bool(is_system or is_known or is_ours or is_secret_file(path) or "://" in path)

    def _note_path(self, event: Event, path: str) -> None:
        if event in ("folder", "link"):
            self._add(f"{event} {path}")
        # Of a script, only what a function reaches counts.
        elif os.path.isfile(path) and (event in ("read", "updated") or not path.endswith(".py")):
            if path not in self._versions:
                self._versions[path] = state_of(f"file {path}")
                is_small = self._hashed + (size := os.path.getsize(path)) <= _MOST_BYTES_HASHED
                self._hashed += size * is_small
                self._add(f"content {path}" if is_small else f"file {path}")
        elif event != "named":
            self._add(f"path {path}")

    def _add(self, subject: str) -> None:
        if subject not in self._states:
            self._states[subject] = state_of(subject)

    def inherit(self, earlier: Sequence["Inputs"]) -> bool:
        """Takes over earlier records, unless one is out of date."""
        if any(each.changed() for each in earlier):
            return False
        for each in earlier:
            self._states = each._states | self._states
            self._versions = each._versions | self._versions
            self._writes |= each._writes
        return True

    def _filled(self) -> set[str]:
        """The folders that the functions have written to."""
        return {os.path.dirname(path) for path in list(self._writes)}

    def _is_output(self, subject: str) -> bool:
        if not self._writes:
            return False
        kind, _, name = subject.partition(" ")
        path = Path(os.path.abspath(name))
        is_written = any(str(each) in self._writes for each in (path, *path.parents))
        return is_written and bool(name) and kind != "variable"

    def changed(self) -> list[str]:
        """What has changed since it was read, other than through the functions themselves."""
        files = {f"file {path}": version for path, version in self._versions.copy().items()}
        # Copies, since threads may still be at work after Ctrl-C.
        states = {s: v for s, v in self._states.copy().items() if not s.startswith("content ")}
        changed = [s for s, state in (states | files).items() if state_of(s) != state]
        logs, filled = _open_for_writing(), self._filled()
        for subject in list(changed):
            kind, _, name = subject.partition(" ")
            is_log = kind == "file" and ("read", name) not in self._seen and _inode(name) in logs
            is_filled = kind == "folder" and os.path.abspath(name) in filled
            if is_log or ("updated", name) in self._seen:
                self._writes[os.path.abspath(name)] += 2
            elif is_filled or ("set", name) in self._seen:
                self._states[subject] = state_of(subject)
                changed.remove(subject)
        return [subject for subject in changed if not self._is_output(subject)]

    def settled(self) -> dict[str, str]:
        """The whole record, at a time when no function is running."""
        if changed := self.changed():
            raise RuntimeError(
                "These changed while the cache was built, so its rows may be of two versions and "
                f"it was not kept: {', '.join(changed[:5])}. Build it again once they are final. "
                'If your functions write them, name the cache, as in cache(path, key="v1").'
            )
        record = dict(self._states)
        for subject in filter(self._is_output, self._states):
            name = subject.partition(" ")[2]
            # A file that is made once and then read, as a download is, may be edited later.
            if self._writes[os.path.abspath(name)] == 1 and ("read", name) in self._seen:
                record[subject] = state_of(subject)
            else:
                del record[subject]
        return record | _outputs(self._writes)

    def matches(self, *records: Mapping[str, str]) -> bool:
        """Whether these records hold today, and know each file that is named today."""
        names = {subject.partition(" ")[2] for record in records for subject in record}
        if records and any(names.isdisjoint([path, os.path.abspath(path)]) for path in self._named):
            return False
        return not any(map(_out_of_date, records))

    def so_far(self) -> dict[str, str]:
        """What has been read by the middle of a build, and what was written since the last call."""
        written = [self._newly_written.pop() for _ in range(len(self._newly_written))]
        states = self._states.copy().items()
        read = {s: state for s, state in states if not self._is_output(s)}
        return read | _outputs(written)

    def check_same(self, record: Mapping[str, str]) -> None:
        """Raises unless what another process has read is the same here. Notes what it wrote."""
        for subject in record:
            if subject.startswith("output "):
                self._writes.setdefault(subject.partition(" ")[2], 1)
        if others := _out_of_date(record):
            raise RuntimeError(
                "The functions read these in a worker or on another host, and here they are not "
                f"the same: {', '.join(others[:5])}. Make them agree, or vouch for the functions "
                'with a name, as in cache(path, key="v1").'
            )


def _outputs(paths: Iterable[str]) -> dict[str, str]:
    return {f"output {path}": "" for path in filter(os.path.isfile, paths)}


def _out_of_date(record: Mapping[str, str]) -> list[str]:
    return [
        s for s, state in record.items() if not s.startswith("output ") and state_of(s) != state
    ]


def _inode(file: str | int) -> tuple[int, int] | None:
    with suppress(OSError):
        status = os.stat(file)
        return status.st_dev, status.st_ino
    return None


def _open_for_writing() -> set[tuple[int, int] | None]:
    """The files that this process holds open only to write to them."""
    import fcntl

    inodes = set()
    with suppress(OSError):
        for descriptor in map(int, os.listdir("/dev/fd")):
            with suppress(OSError):
                if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_WRONLY:
                    inodes.add(_inode(descriptor))
    return inodes - {None}
