"""Telling a TFRecord file by its content, finding its records, and framing new ones."""

import numpy as np
from numpy.typing import NDArray

from jaxdata.errors import DataError
from jaxdata.formats.scanner import Scanner
from jaxdata.indices import Indices
from jaxdata.storage.file import File
from jaxdata.storage.index import Index, Indexer, has_sound_offsets
from jaxdata.storage.inflate import BrokenStream, Inflater, compression_of
from jaxdata.storage.range_reader import Records

HEAD_BYTES = 32
# Past a record this long on a disk, only the next header is worth reading.
_SKIPPED_RECORD_BYTES = 128 << 10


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

    ends, status = _walk(head[: kernels.HEADER_BYTES])
    return len(ends) > 0 or status == kernels.TOO_LONG


def _not_tfrecord(file: File, head: bytes) -> DataError:
    hint = ""
    if head.lstrip().startswith(b"<"):
        hint = " It looks like a web page, so its download may have failed."
    elif head.startswith(b"version https://git-lfs"):
        hint = " It is a Git LFS pointer: run `git lfs pull`."
    problem = f"This is not a TFRecord file, or its start is damaged: it begins with {head!r}."
    return DataError(problem + hint, file=file.path, offset=0)


def _walk(content: bytes) -> tuple[Indices, int]:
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


def _scan(file: File) -> Index:
    """A file's `compression`, and the `offsets` at which its records start and the last one ends.

    If the framing breaks, the offsets stop there, and `problem` says why.
    """
    from jaxdata.formats.tfrecord import kernels

    compression = compression_in(file, file.read(0, HEAD_BYTES))
    reader = Scanner(file, compression, _SKIPPED_RECORD_BYTES, HEAD_BYTES)
    parts = [np.zeros(1, np.int64)]
    at, problem = 0, None
    try:
        while content := reader.read_from(at, kernels.HEADER_BYTES):
            ends, status = _walk(content)
            if len(ends):
                parts.append(ends + at)
                at += int(ends[-1])
            if at == 0 and status == kernels.BAD_HEADER:
                raise _not_tfrecord(file, content[:HEAD_BYTES])
            if status != kernels.GOOD:
                problem = problem_of(status)
            if problem or not len(ends):
                break
    except BrokenStream as error:
        problem = error.problem
    if problem is None and at != reader.reached:
        problem = "The file ends inside this record, so it is truncated."
    offsets = np.concatenate(parts)
    offsets = offsets[: offsets.searchsorted(reader.reached, "right")]
    return {"compression": compression, "offsets": offsets, "problem": problem}


def _is_sound(file: File, index: Index) -> bool:
    from jaxdata.formats.tfrecord.kernels import FRAME_BYTES, MOST_RECORD_BYTES

    compression = index.get("compression", "")
    frames = range(FRAME_BYTES, FRAME_BYTES + MOST_RECORD_BYTES + 1)
    return (
        compression in (None, "gzip", "zlib")
        and has_sound_offsets(index, file, bool(compression), frames)
        and index["offsets"][0] == 0
        and bool(compression or index["problem"] or index["offsets"][-1] == file.size)
    )


INDEXER = Indexer("tfrecord-1", _scan, _is_sound)
