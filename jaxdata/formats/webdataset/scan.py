"""Finds where the samples of a tar archive start, and which fields they have."""

import io
from typing import Any

import numpy as np

from jaxdata.errors import DataError
from jaxdata.formats.webdataset import kernels
from jaxdata.formats.webdataset.kernels import BLOCK, MOST_FIELD_BYTES
from jaxdata.storage.file import File
from jaxdata.storage.index import Index, Indexer
from jaxdata.storage.inflate import BrokenStream, compression_of, open_content

_MOST_FIELDS = 256
_READ_BYTES = 1 << 20
# Once members are this large, it is quicker to hop from header to header than to read through.
_LARGE_MEMBER_BYTES = 64 << 10
_HOP_BYTES = 16 * BLOCK


def _scan(file: File) -> Index:
    """A file's index.

    "offsets" has the start of each whole sample, and then where the last one ends. "fields" has,
    for each name, its count and its smallest and largest size. "problem" is `None`, or says what
    is wrong with what follows the last whole sample.
    """
    is_gzip = compression_of(file.read(0, 3)) == "gzip"
    state = np.array([-1, 0, 0, 0])
    buffers = kernels.name_buffer(), kernels.name_buffer()
    names = np.zeros(_MOST_FIELDS * MOST_FIELD_BYTES, np.uint8)
    notes = np.zeros((4, _MOST_FIELDS), np.int64)
    found = [np.zeros(0, np.int64)]
    problem = None
    with open_content(file, "gzip" if is_gzip else None) as stream:
        window = _Window(stream, hops=not (is_gzip or file.remote), size=file.size)
        at, needed = 0, BLOCK
        try:
            while not problem and len(data := window.at(at, needed)) >= needed:
                starts = np.empty(len(data) // BLOCK, np.int64)
                count, why, at, needed = kernels.scan(
                    data, at, state, *buffers, names, notes, starts
                )
                found.append(starts[:count].copy())
                if why == kernels.BAD_HEADER:
                    problem = f"The tar header at byte {at:,} is damaged."
            if not (problem or (state[kernels.ENDS_IN_ZEROS] and not data.any())):
                problem = "It ends before a tar archive's closing zeros, so it is truncated."
            # gzip's checksum comes last, and says whether to believe what came before.
            while is_gzip and stream.read(_READ_BYTES):
                pass
        except BrokenStream as error:
            if not error.truncated:
                raise
            problem = error.problem
    if problem and at == 0:
        raise DataError(
            f"This is no tar archive, plain or gzipped. It starts with {file.read(0, 24)!r}.",
            file=file.path,
        )
    # The sample in which an archive breaks may lack fields, so it does not count as whole.
    offsets = np.concatenate(found)
    if not (problem and len(offsets)):
        offsets = np.append(offsets, state[kernels.LAST_END])
    fields = {
        name[:length].tobytes().decode(errors="replace"): sizes
        for name, (length, *sizes) in zip(
            names.reshape(_MOST_FIELDS, -1), notes.T.tolist(), strict=True
        )
        if length
    }
    return {"gzip": is_gzip, "offsets": offsets, "fields": fields, "problem": problem}


class _Window:
    """Reads a stream forwards, in stretches that may overlap."""

    def __init__(self, stream: Any, hops: bool, size: int) -> None:
        self.stream, self.hops, self.size = stream, hops, size
        self.data = b""
        self.end = 0

    def at(self, offset: int, needed: int) -> Any:
        """The bytes from `offset` on: `needed` or more, unless the stream ends."""
        gap = offset - self.end
        self.data = self.data[len(self.data) + gap :] if gap < 0 else b""
        step = _READ_BYTES
        if self.hops and gap > 0:
            self.end = self.stream.seek(min(offset, self.size), io.SEEK_SET)
            step = _HOP_BYTES if gap > _LARGE_MEMBER_BYTES else step
        while self.end < offset and (skipped := self.stream.read1(min(offset - self.end, step))):
            self.end += len(skipped)
        while len(self.data) < needed and (more := self.stream.read1(step)):
            self.data += more
            self.end += len(more)
        return np.frombuffer(self.data, np.uint8)


INDEXER = Indexer("webdataset-1", _scan)
