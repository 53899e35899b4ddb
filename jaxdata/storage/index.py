"""What a scan of a file found, kept in the cache folder or in a sidecar beside the file."""

import contextlib
import hashlib
import json
import logging
import math
import operator
import os
import re
import struct
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from jaxdata.progress import progress_bar
from jaxdata.runtime.threads import ordered_map
from jaxdata.storage.atomic import atomic_write
from jaxdata.storage.cache_folder import cache_folder
from jaxdata.storage.file import File

# Arrays of numbers, and values that JSON can hold, by name. A "problem" says why a scan stopped.
Index: TypeAlias = dict[str, Any]
# The little that opening a dataset needs of a file's index. Its "count" is the number of rows.
Summary: TypeAlias = dict[str, Any]

SIDECAR_SUFFIX = ".jdindex"
# For a row that is not where its index says. It is no fault of that row's, so never substituted.
MISPLACED = (
    "The file does not match its index: it is damaged, or newer than its sidecar. "
    "Run `jaxdata index`."
)
_MAGIC = b"jdindex1"
_PREFIX = struct.Struct("<8sII")  # magic, CRC-32 of the rest, length of the JSON header
_NUMBER_TYPE = re.compile(r"[<>|][biuf][1248]")
_CHECKED_FROM = 12
# Deflate shrinks data by this many times at most.
_BEST_DEFLATE = 1032
_LOCAL_THREADS = 4
_REMOTE_THREADS = 32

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
    """

    kind: str
    scan: Callable[[File], Index]
    is_sound: Callable[[File, Index], bool] = lambda file, index: True
    misses_nothing: Callable[[File, Index], bool] = lambda file, index: True
    summarize: Callable[[Index], Summary] = dict
    is_sound_summary: Callable[[File, Summary], bool] = lambda file, summary: True

    def index(self, file: File) -> Index:
        """A file's index: from the cache, or else its sidecar, or else a scan."""
        return self.stored(file) or self._scanned(file)

    def indexes(self, files: Sequence[File]) -> list[Index]:
        """`index` for each file, several at a time, with a progress bar if that takes long."""
        found = {file: self._cached(file) for file in files}
        missing = [file for file, index in found.items() if index is None]
        found.update(zip(missing, _for_each(self.index, missing), strict=True))
        return [found[file] or {} for file in files]

    def stored(self, file: File) -> Index | None:
        """A file's index from the cache or its sidecar. It never scans."""
        if index := self._cached(file):
            return index
        index = self._from_sidecar(file)
        if index and file.remote:
            self.keep(file, index)
        return index

    def keep(self, file: File, index: Index) -> None:
        """Puts in the cache an index that was made elsewhere, and is what a scan would find."""
        with contextlib.suppress(FileNotFoundError):
            self._keep(file, self._cache_label(file), index)

    def listed(self, files: Sequence[File]) -> list[Summary | None]:
        """Each file's summary if a manifest has it. That costs a few reads, for any number."""
        return [None] * len(files)

    def summaries(
        self, files: Sequence[File], indexes: dict[int, Index] | None = None
    ) -> list[Summary]:
        """Each file's summary: from a manifest, or else from its index.

        Args:
            indexes: Gets those indexes that had to be found, by the numbers of their files.
        """
        summaries = self.listed(files)
        numbers = [number for number, summary in enumerate(summaries) if summary is None]
        found = dict(zip(numbers, self.indexes([files[n] for n in numbers]), strict=True))
        if indexes is not None:
            indexes.update(found)
        return [summary or self.summarize(found[n]) for n, summary in enumerate(summaries)]

    def write_sidecars(self, files: Sequence[File]) -> list[Index]:
        """Scans each file, writes its index beside it, and returns the indexes."""

        def write(file: File) -> Index:
            # The cache is asked first, and may hold what an older sidecar said.
            with contextlib.suppress(OSError):
                self._cache_path(file).unlink()
            index = self.scan(file)
            self.write_sidecar(file, index)
            return index

        return _for_each(write, files)

    def write_sidecar(self, file: File, index: Index) -> None:
        """Writes `index`, which must be what a scan would find, beside the file."""
        file.write_beside(SIDECAR_SUFFIX, _encode(self._label(file, file.sample()), index))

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
        try:
            label, index = _decode(self._cache_path(file).read_bytes())
            # Without a version, nothing would tell that the file has changed.
            is_current = label == self._cache_label(file) and file.version
            return index if is_current and self.is_sound(file, index) else None
        except (OSError, ValueError):
            return None

    def _from_sidecar(self, file: File) -> Index | None:
        content = file.read_beside(SIDECAR_SUFFIX)
        if content is None:
            return None
        try:
            label, index = _decode(content)
        except ValueError:
            label, index = {}, {}
        if isinstance(index.get("problem"), str):
            return None  # the file may have been mended since, between its ends
        if self._describes(label, index, file):
            return index
        _log.warning(
            "Ignoring %s, which is damaged or older than its file. `jaxdata index` renews it.",
            file.path + SIDECAR_SUFFIX,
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
        try:
            label = self._cache_label(file)  # first, so that a write during the scan voids it
        except FileNotFoundError:
            raise file.changed() from None
        self._keep(file, label, index := self.scan(file))
        return index

    def _keep(self, file: File, label: dict[str, Any], index: Index) -> None:
        try:
            with atomic_write(self._cache_path(file), durable=False) as stream:
                stream.write(_encode(label, index))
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
        and 0 <= offsets.min() <= offsets.max() <= file.size * (_BEST_DEFLATE if compressed else 1)
        and np.all((steps.start <= rises) & (rises < steps.stop))
    )


def _for_each(work: Callable[[File], Index], files: Sequence[File]) -> list[Index]:
    if not files:
        return []
    threads = _REMOTE_THREADS if any(file.remote for file in files) else _LOCAL_THREADS
    indexes = []
    with progress_bar("Indexing", sum(file.size for file in files), "B") as bar:
        for file, index in zip(files, ordered_map(work, files, threads, len(files)), strict=True):
            indexes.append(index)
            bar.update(file.size)
    return indexes


def _encode(label: dict[str, Any], index: Index) -> bytes:
    arrays: dict[str, NDArray[Any]] = {
        name: value for name, value in index.items() if isinstance(value, np.ndarray)
    }
    header = {
        "label": label,
        "values": {name: value for name, value in index.items() if name not in arrays},
        "arrays": [[name, array.dtype.str, array.shape] for name, array in arrays.items()],
    }
    parts = [json.dumps(header).encode(), *(array.tobytes() for array in arrays.values())]
    padded = [part + b" " * (-len(part) % 8) for part in parts]
    rest = b"".join([struct.pack("<I", len(padded[0])), *padded])
    return _MAGIC + struct.pack("<I", zlib.crc32(rest)) + rest


def _decode(content: bytes) -> tuple[dict[str, Any], Index]:
    """The label and the index. Raises `ValueError` on anything that `_encode` did not write."""
    try:
        magic, checksum, header_size = _PREFIX.unpack_from(content)
        if (magic, checksum) != (_MAGIC, zlib.crc32(memoryview(content)[_CHECKED_FROM:])):
            raise ValueError("not an index")
        at = _PREFIX.size + header_size
        header = json.loads(content[_PREFIX.size : at])
        index = dict(header["values"])
        for name, dtype, shape in header["arrays"]:
            if not _NUMBER_TYPE.fullmatch(dtype) or any(operator.index(n) < 0 for n in shape):
                raise ValueError("not an index")
            index[name] = np.frombuffer(content, dtype, math.prod(shape), at).reshape(shape)
            at += index[name].nbytes + -index[name].nbytes % 8
        if at != len(content):
            raise ValueError("not an index")
        return dict(header["label"]), index
    except (struct.error, KeyError, TypeError, ValueError, OverflowError, RecursionError) as error:
        raise ValueError("not an index") from error
