"""Chunks of files in this process's memory.

Mapping a file would be simpler, but a mapped file that shrinks kills the process.
"""

import ctypes
import itertools
import os
import sys
import weakref
from collections.abc import Sequence
from typing import NamedTuple, cast

import numpy as np

from jaxdata.indices import Array, Indices, starts_of
from jaxdata.runtime import budget
from jaxdata.storage.file import File

# Room for most chunks of a disk, which end where a row does.
_SPARE_BYTES = 80 << 10
# Fewer are not worth a pass over the heap.
_LEAST_CHUNKS_GIVEN_BACK = 64

_FILE_FIELDS = [
    ("first", "i8"),  # its first chunk, or -1 before it is laid out
    ("count", "i8"),
    ("extent", "i8"),  # where its last chunk ends
    ("density", "f8"),  # chunks a byte
    ("path", "i8"),  # for a local file, the address of its path as a C string
    ("size", "i8"),
    ("mtime_ns", "i8"),
]
_CHUNK_FIELDS = [
    ("start", "i8"),
    ("end", "i8"),
    ("address", "i8"),  # of its bytes, or 0
    ("used", "i8"),  # bytes that a streaming order has read
    ("file", "i4"),
    ("pins", "i4"),  # ranges that are being read
    ("expected", "i4"),  # ranges that will be
    ("arrival", "f4"),
    ("on_disk", "?"),  # whether it can be read directly, and so is never waited for
    ("coming", "?"),
    ("pooled", "?"),  # whether its memory is one of the pool's buffers
]

_arrivals = itertools.count()


def _address_of(content: bytes | memoryview) -> int:
    return np.frombuffer(content, np.uint8).ctypes.data


class ChunkedFile(NamedTuple):
    """A file, and the `borders` of its chunks, which rise strictly from 0."""

    number: int
    file: File
    borders: Indices
    on_disk: bool


class Chunk(NamedTuple):
    number: int
    file: int
    start: int
    end: int


class ChunkTable(budget.Holder):
    """The chunks of some files, and which of them are in memory. Changes need `budget.lock`."""

    def __init__(self, files: Sequence[File], wanted: int, owner: budget.Holder | None) -> None:
        self.files = np.zeros(len(files), np.dtype(_FILE_FIELDS, align=True))
        self.files["first"] = -1
        self.chunks = np.zeros(0, np.dtype(_CHUNK_FIELDS, align=True))
        # Rises after each change to the layout, by which a reader without the lock notices one.
        self.layouts = 0
        self._count = 0
        self._paths: list[bytes] = []
        self._owners: dict[int, object] = {}
        # Freed buffers would pile up in the heap of each thread that had made some.
        self._pool: dict[int, Array] = {}
        self._spares: list[int] = []
        super().__init__(wanted, owner)
        # Not at exit, when a thread may still be reading.
        weakref.finalize(self, _give_back, self._owners, self._pool).atexit = False

    def lay_out(self, new: Sequence[ChunkedFile]) -> None:
        """Makes the chunks of some files."""
        numbers, files, borders, on_disk = zip(*new, strict=True)
        counts = np.array([len(each) - 1 for each in borders])
        firsts = self._count + starts_of(counts)
        self._count = int(firsts[-1])
        if self._count > len(self.chunks):
            grown = np.zeros(self._count * 5 // 4, self.chunks.dtype)
            grown[: len(self.chunks)] = self.chunks
            self.chunks = grown
        chunks = self.chunks[firsts[0] : self._count]
        chunks["start"] = np.concatenate([each[:-1] for each in borders])
        chunks["end"] = np.concatenate([each[1:] for each in borders])
        chunks["file"], chunks["on_disk"] = np.repeat(numbers, counts), np.repeat(on_disk, counts)
        self.files[list(numbers)] = [
            (first, count, each[-1], count / max(each[-1], 1), *self._local_fields(file))
            for first, count, each, file in zip(firsts[:-1], counts, borders, files, strict=True)
        ]
        self.layouts += 1

    def chunks_of(self, number: int) -> Indices:
        first, count = self.files[["first", "count"]][number].tolist()
        return np.arange(first, first + count * (first >= 0))

    def forget(self, number: int) -> None:
        """Lets a file be laid out anew. Reads that are under way go on with the old chunks."""
        old = self.chunks_of(number)
        self.files["first"][number], self.files["extent"][number] = -1, 0
        self.layouts += 1
        self.drop(old[(self.chunks["address"][old] != 0) & (self.chunks["pins"][old] == 0)])

    def extend(self, new: ChunkedFile) -> None:
        """Lays a compressed file out anew, with more chunks after those that it has."""
        old = self.chunks_of(new.number)
        held = [(n - old[0], self._owners[n]) for n in old[self.chunks["address"][old] != 0]]
        self.forget(new.number)
        self.lay_out([new])
        numbers = self.chunks_of(new.number)
        self.chunks["used"][numbers[: len(old)]] = self.chunks["used"][old]
        for place, content in held:
            self.store(numbers.item(place), cast(bytes, content))

    def cut(self, number: int, size: int) -> None:
        """Ends a file's chunks at `size`. None from there on may have been in memory."""
        numbers = self.chunks_of(number)
        kept = numbers[self.chunks["start"][numbers] < size]
        self.files["count"][number], self.files["extent"][number] = len(kept), size
        self.chunks["end"][kept[-1:]] = size
        self.layouts += 1

    def view(self, chunk: int, offset: int) -> memoryview:
        """The bytes from a file's `offset`, in a fetched or inflated chunk, to its buffer's end."""
        content, entry = cast(bytes, self._owners[chunk]), self.chunks[chunk]
        skip = entry["address"] - _address_of(content) + offset - entry["start"]
        return memoryview(content).toreadonly()[skip:]

    def _local_fields(self, file: File) -> tuple[int, int, int]:
        if file.distant:
            return 0, 0, 0
        self._paths.append(os.fsencode(file.path))
        return _address_of(self._paths[-1]), file.size, int(file.version)

    def holds(self, chunk: int) -> bool:
        # Not by its owner, which Ctrl-C can leave without an address.
        return bool(self.chunks["address"][chunk])

    def described(self, numbers: Indices) -> list[Chunk]:
        """These chunks, sorted, each once."""
        numbers = np.unique(numbers)
        columns = (self.chunks[name][numbers].tolist() for name in ("file", "start", "end"))
        return list(map(Chunk, numbers.tolist(), *columns))

    def store(self, chunk: int, content: bytes | memoryview, offset: int = 0) -> None:
        """Takes in a chunk that was fetched or inflated, and lies at `offset` in `content`."""
        if self.holds(chunk):
            return
        self._owners[chunk] = content
        entry = self.chunks[chunk]
        entry["address"] = _address_of(content) + offset
        entry["arrival"], entry["coming"] = next(_arrivals), False
        self.charge(int(entry["end"] - entry["start"]))

    def make_room(self, loads: Array, together: bool) -> dict[int, Array]:
        """Memory for each chunk in the first column of `loads`, whose second gets the addresses.

        Chunks that stay and go `together` share one array. It gets huge pages, which are quicker
        to fill and to reach at random. Returns the owners of the memory that is not the pool's.
        """
        numbers = loads[:, 0]
        sizes = self._sizes(numbers)
        if together:
            starts = starts_of(sizes)
            shared = np.empty(starts[-1], np.uint8)
            loads[:, 1] = shared.ctypes.data + starts[:-1]
            return dict.fromkeys(numbers.tolist(), shared)
        pooled = (sizes > _SPARE_BYTES // 2) & (sizes <= _SPARE_BYTES)
        count, spares, owners = int(np.count_nonzero(pooled)), self._spares, {}
        while len(spares) < count:
            buffer = np.empty(_SPARE_BYTES, np.uint8)
            self._pool[address := buffer.ctypes.data] = buffer
            spares.append(address)
            self.charge(_SPARE_BYTES)
        loads[pooled, 1], spares[len(spares) - count :] = spares[len(spares) - count :], []
        self.chunks["pooled"][numbers] = pooled
        for load in np.flatnonzero(~pooled).tolist() if count < len(loads) else ():
            owner = owners[numbers.item(load)] = np.empty(sizes[load], np.uint8)
            loads[load, 1] = owner.ctypes.data
        return owners

    def adopt(self, loads: Array, owners: dict[int, Array] | None, loaded: bool) -> None:
        """Takes in the chunks that a read was to load. It has no `owners` if it made no room."""
        numbers = loads[:, 0]
        self.chunks["coming"][numbers] = False
        if owners is None or not loaded:
            pooled, self.chunks["pooled"][numbers] = self.chunks["pooled"][numbers], False
            self._spares += loads[pooled, 1].tolist()
            return
        # The read noted the addresses itself, but the table may have moved since.
        self.chunks["address"][numbers] = loads[:, 1]
        self.chunks["arrival"][numbers] = next(_arrivals)
        if owners:
            self._owners.update(owners)
            self.charge(int(self._sizes(np.array(list(owners))).sum()))

    def drop(self, numbers: Indices) -> None:
        """Frees chunks that are in memory and not pinned, or makes spares of them."""
        addresses, pooled = self.chunks["address"][numbers], self.chunks["pooled"][numbers]
        self.chunks["address"][numbers], self.chunks["pooled"][numbers] = 0, False
        self._spares += addresses[pooled].tolist()
        if len(others := numbers[~pooled]):
            for number in others.tolist():
                del self._owners[number]
            self.charge(-int(self._sizes(others).sum()))

    def _sizes(self, numbers: Indices) -> Indices:
        sizes: Indices = self.chunks["end"][numbers] - self.chunks["start"][numbers]
        return sizes

    def tidy(self) -> None:
        self.charge(-len(self._spares) * _SPARE_BYTES)
        while self._spares:
            del self._pool[self._spares.pop()]

    def shrink(self, nbytes: int) -> None:
        """Frees the chunks that came first."""
        idle = np.flatnonzero((self.chunks["address"] != 0) & (self.chunks["pins"] == 0))
        idle = idle[self.chunks["arrival"][idle].argsort()]
        oldest = idle[: self._sizes(idle).cumsum().searchsorted(nbytes) + 1]
        self.drop(oldest)
        self.chunks["expected"][oldest] = 0
        self.tidy()

    def after_fork(self) -> None:
        for field in ("address", "used", "pins", "expected", "coming", "pooled"):
            self.chunks[field] = 0
        self._owners.clear()
        self._pool.clear()
        self._spares.clear()
        self.held = 0


def _give_back(owners: dict[int, object], pool: dict[int, Array]) -> None:
    """Frees a dead table's memory, which glibc would keep in the heaps of its threads."""
    count = len(owners) + len(pool)
    owners.clear()
    pool.clear()
    if count >= _LEAST_CHUNKS_GIVEN_BACK and sys.platform == "linux":
        ctypes.CDLL(None).malloc_trim(0)
