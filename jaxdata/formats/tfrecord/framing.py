"""Telling a TFRecord file by its content, finding its records, and framing new ones."""

import os

import numpy as np
from numpy.typing import NDArray

from jaxdata.errors import DataError
from jaxdata.formats.indexed import is_sound_summary, summary_of
from jaxdata.formats.scanner import HEAD_BYTES, Scanner, Walk, Walker
from jaxdata.indices import Indices
from jaxdata.storage.file import File
from jaxdata.storage.index import Index, Indexer, has_sound_offsets
from jaxdata.storage.inflate import BrokenStream, Inflater, compression_of
from jaxdata.storage.range_reader import Records

_COMPRESSIONS = ("gzip", "zlib")
# Among records this long on a disk, only the headers are worth copying.
_HOPPED_RECORD_BYTES = 16 << 10
# A disk reads through shorter ones sooner than it finds each header.
_SKIPPED_RECORD_BYTES = 128 << 10
_LEAST_HOPS, _MOST_HOPS = 8, 64


def frame(records: Records) -> NDArray[np.uint8]:
    """The bytes that hold these records in a TFRecord file."""
    from jaxdata.formats.tfrecord import kernels

    data, starts, ends = records
    lengths = ends - starts
    if lengths.max(initial=0) > kernels.MOST_RECORD_BYTES:
        raise ValueError(f"A record of {lengths.max():,} bytes is over the limit of 2 GiB.")
    out = np.empty(lengths.sum() + len(lengths) * kernels.FRAME_BYTES, np.uint8)
    kernels.write_frames(np.ascontiguousarray(data), starts, ends, out)
    return out


def is_tfrecord(file: File) -> bool:
    """Whether a file starts as a TFRecord file does, plain or compressed. An empty one does."""
    try:
        head = file.read(0, HEAD_BYTES)
        if compression := compression_in(file, head):
            head = Inflater(file, compression).read(HEAD_BYTES)
    except DataError:
        return False
    return not head or _starts_with_header(head)


def compression_in(file: File, head: bytes) -> str | None:
    """The compression of a TFRecord file whose first `HEAD_BYTES` are `head`."""
    # A plain file's first length can look like either magic number, so its checksum decides.
    if not head or _starts_with_header(head):
        return None
    if compression := compression_of(head):
        return compression
    raise _not_tfrecord(file, head)


def _starts_with_header(head: bytes) -> bool:
    from jaxdata.formats.tfrecord import kernels

    ends, status = _frames(head[: kernels.HEADER_BYTES])
    return len(ends) > 0 or status == kernels.TOO_LONG


def _not_tfrecord(file: File, head: bytes) -> DataError:
    hint = ""
    if head.lstrip().startswith(b"<"):
        hint = " It looks like a web page, so its download may have failed."
    elif head.startswith(b"version https://git-lfs"):
        hint = " It is a Git LFS pointer: run `git lfs pull`."
    problem = f"This is not a TFRecord file, or its start is damaged: it begins with {head!r}."
    return DataError(problem + hint, file=file.path, offset=0)


def _frames(content: bytes | memoryview) -> tuple[Indices, int]:
    from jaxdata.formats.tfrecord import kernels

    ends = np.empty(len(content) // kernels.FRAME_BYTES + 1, np.int64)
    count, status = kernels.walk(np.frombuffer(content, np.uint8), ends)
    return ends[:count], status


def problem_of(status: int) -> str:
    """What a kernel's status says is wrong with a record."""
    from jaxdata.formats.tfrecord import kernels

    return {
        kernels.BAD_HEADER: "The record's length does not match its checksum: the file is damaged.",
        kernels.TOO_LONG: "The record's length is over the limit of 2 GiB.",
        kernels.BAD_PAYLOAD: "The record does not match its checksum: the file is damaged.",
    }[status]


def _walk(scanner: Scanner) -> Walk:
    """The index also has the `compression`. If the framing breaks, `problem` says why."""
    yield np.zeros(1, np.int64)
    at = count = typical = 0
    problem = None
    while not problem:
        hops = scanner.is_on_disk and typical >= _HOPPED_RECORD_BYTES
        if not (hops and len(ends := _hop(scanner.file, at, count, typical))):
            ends, problem = _step(scanner, at)
        if not len(ends):
            break
        typical, at = (ends.item(-1) - at) // len(ends), ends.item(-1)
        count += len(ends)
        scanner.forget_before(at)
        yield ends
    if problem is None and at != scanner.reached:
        problem = "The file ends inside this record, so it is truncated."
    return {"compression": scanner.compression, "problem": problem}


def _step(scanner: Scanner, at: int) -> tuple[Indices, str | None]:
    """Where the records of one read end, and what is wrong after them."""
    from jaxdata.formats.tfrecord import kernels

    try:
        content = scanner.read_from(at, kernels.HEADER_BYTES)
    except BrokenStream as error:
        return np.zeros(0, np.int64), error.problem
    ends, status = _frames(content)
    if at == 0 and not len(ends) and status == kernels.BAD_HEADER:
        raise _not_tfrecord(scanner.file, bytes(content[:HEAD_BYTES]))
    return ends + at, None if status == kernels.GOOD else problem_of(status)


def _hop(file: File, at: int, count: int, typical: int) -> Indices:
    """Where the next few records end. Whatever stops it is for `_step` to find and name."""
    from jaxdata.formats.tfrecord import kernels

    ends = np.empty(min(max(count, _LEAST_HOPS), _MOST_HOPS), np.int64)
    path = np.frombuffer(os.fsencode(file.path) + b"\0", np.uint8)
    ahead = len(ends) * typical if typical < _SKIPPED_RECORD_BYTES else 0
    return ends[: kernels.hop(path, file.size, int(file.version), at, ahead, ends)]


def _is_sound(file: File, index: Index) -> bool:
    from jaxdata.formats.tfrecord.kernels import FRAME_BYTES, MOST_RECORD_BYTES

    compression = index.get("compression", "")
    frames = range(FRAME_BYTES, FRAME_BYTES + MOST_RECORD_BYTES + 1)
    return (
        compression in (None, *_COMPRESSIONS)
        and has_sound_offsets(index, file, bool(compression), frames)
        and index["offsets"][0] == 0
        and bool(compression or index["problem"] or index["offsets"][-1] == file.size)
    )


WALKER = Walker(compression_in, _walk)
INDEXER = Indexer(
    "tfrecord-1",
    WALKER.scan,
    _is_sound,
    summarize=lambda index: summary_of(index, index["compression"]),
    is_sound_summary=lambda file, summary: is_sound_summary(file, summary, _COMPRESSIONS),
)
