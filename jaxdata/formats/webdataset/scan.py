"""Finds where the samples of a tar archive start, and which fields they have."""

import sys

import numpy as np

from jaxdata.errors import DataError
from jaxdata.formats.indexed import is_sound_summary, summary_of
from jaxdata.formats.scanner import Scanner, Walk, Walker
from jaxdata.formats.webdataset import kernels
from jaxdata.formats.webdataset.kernels import BLOCK, MOST_FIELD_BYTES
from jaxdata.indices import Indices
from jaxdata.storage.file import File
from jaxdata.storage.index import Index, Indexer, Summary, has_sound_offsets
from jaxdata.storage.inflate import BrokenStream, compression_of

MOST_FIELDS = 256
_MOST_INFLATED_SAMPLE_BYTES = 4 << 30
_HOP_BYTES = 32 * BLOCK


def _walk(scanner: Scanner) -> Walk:
    """The offsets are the start of each whole sample, and then where the last one ends.

    "fields" has, for each name, its count and its smallest and largest size. "problem" is `None`,
    or says what is wrong with what follows the last whole sample.
    """
    file, is_gzip, walk = scanner.file, bool(scanner.compression), Headers(0)
    problem, last_start = None, -1
    while not problem:
        data, problem = _read(scanner, walk.at, walk.needed)
        if len(data) < walk.needed:
            if not (problem or (walk.state[kernels.ENDS_IN_ZEROS] and not any(data))):
                problem = "It ends before a tar archive's closing zeros, so it is truncated."
            break
        starts, data = walk.step(data), b""
        last_start = starts.item(-1) if len(starts) else last_start
        if walk.is_stuck:
            problem = f"The tar header at byte {walk.at:,} is damaged."
        elif is_gzip and walk.at - last_start > _MOST_INFLATED_SAMPLE_BYTES:
            raise DataError(
                "A sample inflates to more than the limit of 4 GiB. Unzip the archive.",
                file=file.path,
                offset=max(last_start, 0),
            )
        scanner.forget_before(walk.at)
        yield starts
    # gzip's checksum comes last, and says whether to believe what came before.
    problem = (walk.is_stuck and _read(scanner, sys.maxsize, 1)[1]) or problem
    if problem and walk.at == 0:
        raise DataError(
            f"This is no tar archive, plain or gzipped. It starts with {file.read(0, 24)!r}.",
            file=file.path,
        )
    # The sample in which an archive breaks may lack fields, so it does not count as whole.
    if not problem or last_start < 0:
        yield walk.state[[kernels.LAST_END]]
    return {"gzip": is_gzip, "fields": walk.fields(), "problem": problem}


def _read(scanner: Scanner, offset: int, needed: int) -> tuple[bytes | memoryview, str | None]:
    """The bytes, or the problem of a stream that is cut short."""
    try:
        return scanner.read_from(offset, needed), None
    except BrokenStream as error:
        if not error.truncated:
            raise
        return b"", error.problem


def _is_sound(file: File, index: Index) -> bool:
    is_gzip = index.get("gzip")
    return (
        isinstance(is_gzip, bool)
        and has_sound_offsets(index, file, is_gzip, range(BLOCK, sys.maxsize))
        and _are_notes(index.get("fields"))
    )


def _are_notes(fields: object) -> bool:
    return isinstance(fields, dict) and all(
        isinstance(notes, list) and list(map(type, notes)) == [int] * 3 for notes in fields.values()
    )


def _summarize(index: Index) -> Summary:
    return summary_of(index, "gzip" if index["gzip"] else None) | {"fields": index["fields"]}


def _is_sound_summary(file: File, summary: Summary) -> bool:
    return is_sound_summary(file, summary, ["gzip"]) and _are_notes(summary["fields"])


def _misses_nothing(file: File, index: Index) -> bool:
    """Archives end in zeros, so their ends say little. A gzipped one ends in its checksum."""
    first, last = index["offsets"][[0, -1]].tolist()
    outside = (0, first), (last + -last % BLOCK, file.size)
    return index["gzip"] or not any(_may_hold_a_sample(file, *each) for each in outside)


def _may_hold_a_sample(file: File, start: int, end: int) -> bool:
    walk = Headers(start)
    while walk.at + walk.needed <= end:
        content = file.read(walk.at, min(max(walk.needed, _HOP_BYTES), end - walk.at))
        if len(walk.step(content)) or walk.is_stuck:
            return True
    return False


class Headers:
    """Goes from header to header. The next step takes `needed` or more bytes from offset `at`."""

    def __init__(self, at: int) -> None:
        self.at, self.needed, self.is_stuck = at, BLOCK, False
        self.state = np.array([-1, 0, 0, 0])
        self._buffers = kernels.name_buffer(), kernels.name_buffer()
        self._names = np.zeros(MOST_FIELDS * MOST_FIELD_BYTES, np.uint8)
        self._notes = np.zeros((4, MOST_FIELDS), np.int64)

    def step(self, content: bytes | memoryview) -> Indices:
        """The offsets of the samples that start in `content`."""
        data = np.frombuffer(content, np.uint8)
        starts = np.empty(len(data) // BLOCK, np.int64)
        count, why, self.at, self.needed = kernels.scan(
            data, self.at, self.state, *self._buffers, self._names, self._notes, starts
        )
        self.is_stuck = why == kernels.BAD_HEADER
        return starts[:count].copy()

    def fields(self) -> dict[str, list[int]]:
        notes = self._notes.T[: self.state[kernels.FIELD_COUNT]].tolist()
        names = self._names.reshape(MOST_FIELDS, -1)
        return {
            name[:length].tobytes().decode(errors="surrogateescape"): sizes
            for name, (length, *sizes) in zip(names, notes, strict=False)
        }


WALKER = Walker(lambda _, head: "gzip" if compression_of(head) == "gzip" else None, _walk)
INDEXER = Indexer(
    "webdataset-1", WALKER.scan, _is_sound, _misses_nothing, _summarize, _is_sound_summary
)
