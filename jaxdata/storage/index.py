"""What a scan of a file found, kept in the cache folder, in a sidecar, or in a manifest."""

import contextlib
import hashlib
import logging
import os
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from jaxdata.progress import with_progress
from jaxdata.rendering import counted
from jaxdata.storage import manifest
from jaxdata.storage.atomic import atomic_write
from jaxdata.storage.cache_folder import cache_folder
from jaxdata.storage.file import Claim, File
from jaxdata.storage.index_file import SIDECAR_SUFFIX, Index, decode, encode
from jaxdata.storage.manifest import Summary
from jaxdata.workers.base import Workers
from jaxdata.workers.team import map_on

__all__ = [
    "BEST_DEFLATE",
    "MISPLACED",
    "SIDECAR_SUFFIX",
    "Index",
    "Indexer",
    "Summary",
    "has_sound_offsets",
]

_T = TypeVar("_T")

# For a row that is not where its index says. It is no fault of that row's, so never substituted.
MISPLACED = (
    "The file does not match its index: it is damaged, or newer than its sidecar. "
    "Run `jaxdata index`."
)
# Deflate shrinks data by this many times at most.
BEST_DEFLATE = 1032
# Less than these is over before a message could be acted on.
_MUCH_BYTES = 1 << 30
_MANY_FILES = 1000

_log = logging.getLogger("jaxdata")


@dataclass(frozen=True)
class Indexer:
    """Finds the indexes of one format's files.

    Attributes:
        kind: The format, and the version of its index, as in "tfrecord-1".
        scan: Reads a file and returns its index. Several threads call it at once.
        is_sound: Whether a stored index could have come from a scan. One may come from anywhere.
        misses_nothing: Whether a file holds no row outside those of its sidecar. A sidecar can be
            older than its file, and only a row that is read can show that.
        summarize: Makes a file's summary, of the same kinds of values as an index.
        is_sound_summary: Whether a manifest's summary could have come from `summarize`. Its
            "count" is checked already, and a `KeyError`, `TypeError` or `ValueError` means no.
        has_sidecars: False if a scan reads only a footer, which costs no more than a sidecar would.
        is_quick: Whether a file is quicker to scan again than its index is to store.
    """

    kind: str
    scan: Callable[[File], Index]
    is_sound: Callable[[File, Index], bool] = lambda file, index: True
    misses_nothing: Callable[[File, Index], bool] = lambda file, index: True
    summarize: Callable[[Index], Summary] = dict
    is_sound_summary: Callable[[File, Summary], bool] = lambda file, summary: True
    has_sidecars: bool = True
    is_quick: Callable[[File], bool] = lambda file: False

    def index(self, file: File) -> Index:
        """A file's index: from the cache, or else its sidecar, or else a scan."""
        return self.stored(file) or self._scanned(file)

    def indexes(self, files: Sequence[File], workers: Workers | None = None) -> list[Index]:
        """`index` for each file, several at a time, with a progress bar if that takes long."""
        return self._indexes(files, False, workers)

    def stored(self, file: File) -> Index | None:
        """A file's index from the cache or its sidecar. It never scans.

        It raises if the file is not the one that a manifest took it for.
        """
        manifest.confirm([file])
        return self._cached(file) or self._from_sidecar(file)

    def keep(self, file: File, index: Index) -> None:
        """Puts in the cache an index that was made elsewhere, and is what a scan would find."""
        with contextlib.suppress(FileNotFoundError):
            self._keep(file, self._cache_label(file), index)

    def listed(self, files: Sequence[File]) -> list[Summary | None]:
        """Each file's summary if a manifest has it. That costs a few reads, for any number.

        Before a file's first rows are read, call `stored`, `index` or `manifest.confirm` on it.
        """
        return manifest.read(self.kind, files, self.is_sound_summary)

    def summaries(
        self, files: Sequence[File], indexes: dict[int, Index] | None = None
    ) -> list[Summary]:
        """Each file's summary: as `listed`, or else from its index.

        Args:
            indexes: Gets those indexes that had to be found, by the numbers of their files.
        """
        summaries = self.listed(files)
        numbers = [number for number, summary in enumerate(summaries) if summary is None]
        found = dict(zip(numbers, self._indexes([files[n] for n in numbers], True), strict=True))
        if indexes is not None:
            indexes.update(found)
        return [summary or self.summarize(found[n]) for n, summary in enumerate(summaries)]

    def _indexes(
        self, files: Sequence[File], advise: bool, workers: Workers | None = None
    ) -> list[Index]:
        manifest.confirm(files)
        found = {file: self._cached(file) for file in files}

        def missing() -> list[File]:
            return [file for file, index in found.items() if index is None]

        if advise and (many := sum(file.remote for file in missing())) >= _MANY_FILES:
            _advise(f"Opening {many:,} files one by one", files)
        if self.has_sidecars:
            found.update(zip(missing(), _for_each(self._from_sidecar, missing()), strict=True))
            if advise and (nbytes := sum(file.size for file in missing())) >= _MUCH_BYTES:
                amount = f"{nbytes / 2**30:,.1f} GiB in {counted(len(missing()), 'file')}"
                _advise(f"Scanning {amount} to count their rows", files)
        # Threads would spend longer in handing over the GIL than in these scans.
        found.update({file: self.scan(file) for file in missing() if self.is_quick(file)})
        scanned = missing()
        found.update(zip(scanned, _for_each(self._scanned, scanned, workers), strict=True))
        for file in scanned if workers else ():  # whose cache folder may be another
            self.keep(file, found[file] or {})
        return [found[file] or {} for file in files]

    def publish(
        self, files: Sequence[File], workers: Workers | None = None
    ) -> tuple[list[str], list[Summary], dict[File, Index]]:
        """Scans the files, and writes their sidecars and their manifests.

        Returns:
            The paths of the manifests, each file's summary, and the indexes that have a "problem".
        """
        files = [replace(file) for file in files]  # without what an older manifest claimed
        for file in files if workers else ():
            self._forget(file)
        results = list(zip(files, _for_each(self._published, files, workers), strict=True))
        broken = {file: index for file, (_, index) in results if index}
        # A broken file may be mended between its ends, so it is scanned by whoever opens it.
        sound = {file: None if index else claim for file, (claim, index) in results}
        return (
            manifest.write(self.kind, sound),
            [claim.summary for _, (claim, _) in results],
            broken,
        )

    def _published(self, file: File) -> tuple[Claim, Index | None]:
        self._forget(file)
        index, sample = self.scan(file), file.sample()
        if self.has_sidecars:
            self.write_sidecar(file, index, sample)
        return Claim(sample, self.summarize(index), True), index if index.get("problem") else None

    def _forget(self, file: File) -> None:
        """The cache is asked first, and may hold what an older sidecar said."""
        with contextlib.suppress(OSError):
            self._cache_path(file).unlink()

    def write_sidecar(self, file: File, index: Index, sample: str | None = None) -> None:
        """Writes `index`, which must be what a scan would find, beside the file."""
        file.write_beside(SIDECAR_SUFFIX, encode(self._label(file, sample or file.sample()), index))

    def _label(self, file: File, sample: str | None = None) -> dict[str, Any]:
        place = hashlib.sha256(file.path.encode(errors="surrogatepass")).hexdigest()[:32]
        identity = {"place": place, "size": file.size, "version": file.version}
        return {"kind": self.kind, **identity, "sample": sample}

    def _cache_path(self, file: File) -> Path:
        return cache_folder() / "indexes" / f"{self._label(file)['place']}.{self.kind}"

    def _cache_label(self, file: File) -> dict[str, Any]:
        # `cp -p`, rsync and tar can keep a rewritten file's modification time, but not this one.
        changed = None if file.remote else os.stat(file.path).st_ctime_ns
        return self._label(file) | {"changed": changed}

    def _cached(self, file: File) -> Index | None:
        if self.is_quick(file):
            return None
        try:
            label, index = decode(self._cache_path(file).read_bytes())
            # Without a version, nothing would tell that the file has changed.
            is_current = label == self._cache_label(file) and file.version
            return index if is_current and self.is_sound(file, index) else None
        except (OSError, ValueError):
            return None

    def _from_sidecar(self, file: File) -> Index | None:
        content = file.read_beside(SIDECAR_SUFFIX) if self.has_sidecars else None
        if content is None:
            return None
        try:
            label, index = decode(content)
        except ValueError:
            label, index = {}, {}
        if isinstance(index.get("problem"), str):
            return None  # the file may have been mended since, between its ends
        if self._describes(label, index, file):
            if file.remote:
                self.keep(file, index)
            return index
        _log.warning(
            "Ignoring %s, which is %s. `jaxdata index` renews it.",
            file.path + SIDECAR_SUFFIX,
            "damaged or older than its file"
            if label.get("kind", self.kind) == self.kind
            else "for other settings or from another release",
        )
        return None

    def _describes(self, label: dict[str, Any], index: Index, file: File) -> bool:
        if (label.get("kind"), label.get("size")) != (self.kind, file.size):
            return False
        if not self.is_sound(file, index):
            return False
        # A copy has a version of its own.
        is_original = bool(file.version) and label.get("place") == self._label(file)["place"]
        if is_original and label.get("version") != file.version:
            return False
        if is_original and file.remote:
            return True
        return label.get("sample") == file.sample() and self.misses_nothing(file, index)

    def _scanned(self, file: File) -> Index:
        if self.is_quick(file):
            return self.scan(file)
        try:
            label = self._cache_label(file)  # first, so that a write during the scan voids it
        except FileNotFoundError:
            raise file.changed() from None
        self._keep(file, label, index := self.scan(file))
        return index

    def _keep(self, file: File, label: dict[str, Any], index: Index) -> None:
        try:
            with atomic_write(self._cache_path(file), durable=False) as stream:
                stream.write(encode(label, index))
        except OSError as error:
            _log.info("The index of %s is not cached: %s", file.path, error)


def has_sound_offsets(index: Index, file: File, compressed: bool, steps: range) -> bool:
    """Whether an index has a "problem", and "offsets" within the file that rise by `steps`."""
    offsets = index.get("offsets")
    if not (isinstance(offsets, np.ndarray) and offsets.dtype == np.int64 and offsets.ndim == 1):
        return False
    rises = np.diff(offsets)
    return bool(
        isinstance(index.get("problem", 0), str | None)
        and len(offsets)
        and 0 <= offsets.min() <= offsets.max() <= file.size * (BEST_DEFLATE if compressed else 1)
        and np.all((steps.start <= rises) & (rises < steps.stop))
    )


def _for_each(
    work: Callable[[File], _T], files: Sequence[File], workers: Workers | None = None
) -> list[_T]:
    if not files:
        return []
    done = (
        map_on(workers, work, zip(files), len(files))
        if workers
        else manifest.map_files(work, files)
    )
    return list(with_progress(done, "Indexing", [file.size for file in files], "B"))


def _advise(doing: str, files: Sequence[File]) -> None:
    start = os.path.commonprefix([file.path for file in files])  # noqa: RUF071 (by letter)
    end = os.path.commonprefix([file.path[len(start) :][::-1] for file in files])[::-1]  # noqa: RUF071
    depth = max(file.path[len(start) : len(file.path) - len(end)].count("/") for file in files)
    pattern = start if len(files) == 1 else start + "*/" * depth + "*" + end
    _log.warning(
        "%s, since no manifest lists them. To spare every other machine and job this, run once: "
        "jaxdata index %s",
        doing,
        shlex.quote(pattern),
    )
