"""Reading gzip and zlib files from their start."""

import copy
from collections import deque
from collections.abc import Callable
from typing import Any, Literal, Self, TypeAlias

from jaxdata.errors import DataError
from jaxdata.storage.file import File

Compression: TypeAlias = Literal["gzip", "zlib"]

_WINDOW_BITS = {"gzip": 31, "zlib": 15}
_PIECE_BYTES = 128 << 10
_REMOTE_PIECE_BYTES = 256 << 10
# zlib's window and tables.
_STATE_BYTES = 44 << 10


class BrokenStream(DataError):
    """Compressed data that is damaged or cut short."""

    # If it is only cut short, what came before is good.
    truncated = False


def compression_of(head: bytes) -> Compression | None:
    """The compression that a file may have, if it starts so. Plain data can look the same."""
    if head[:3] == b"\x1f\x8b\x08":
        return "gzip"
    if len(head) >= 2 and head[0] & 0x8F == 8 and int.from_bytes(head[:2]) % 31 == 0:
        return "zlib"
    return None


class Inflater:
    """A place in the inflated bytes of a file, which may have several members.

    Attributes:
        position: How many bytes have been inflated.
        pieces_ahead: How many pieces of a remote file are kept on their way.
    """

    def __init__(self, file: File, compression: str) -> None:
        self.position = 0
        self.pieces_ahead = 16
        self._file = file
        self._compression = compression
        self._member: Any = None
        self._input = self._fetched = b""
        self._offset = 0
        self._coming: deque[Callable[[], bytes]] = deque()

    @property
    def nbytes(self) -> int:
        """The memory that it holds, with the pieces on their way."""
        coming = len(self._coming) * _REMOTE_PIECE_BYTES * self._file.remote
        return _STATE_BYTES + len(self._input) + len(self._fetched) + coming

    def copy(self) -> Self:
        """An inflater that goes on from here by itself."""
        twin = copy.copy(self)
        twin._member = self._member and self._member.copy()
        twin._coming = deque()
        return twin

    def read(self, length: int) -> bytes:
        """The next `length` bytes, fewer only at the end."""
        parts = []
        while length and (part := self.read_some(length)):
            parts.append(part)
            length -= len(part)
        return b"".join(parts)

    def read_some(self, most: int) -> bytes:
        """The next bytes: at most `most`, and at least one unless the file has ended."""
        from zlib_ng import zlib_ng

        while True:
            if self._member is None or self._member.eof:
                # Some writers pad a file with zeros.
                while not (rest := self._input.lstrip(b"\0")):
                    if not self._refill():
                        return b""
                self._input = rest
                self._member = zlib_ng.decompressobj(_WINDOW_BITS[self._compression])
            # Without input there may still be output, which the last call had no room for.
            exhausted = not (self._input or self._refill())
            member = self._member
            try:
                content: bytes = member.decompress(self._input, most)
            except zlib_ng.error as error:  # type: ignore[misc]
                raise self._broken(f"is damaged ({error})") from None
            self._input = member.unused_data if member.eof else member.unconsumed_tail
            if content:
                self.position += len(content)
                return content
            if exhausted and not member.eof:
                raise self._broken("ends early, so the file is truncated", truncated=True)

    def fetch_ahead(self) -> None:
        """Starts the reads of the next pieces."""
        remote = self._file.remote
        size, count = (_REMOTE_PIECE_BYTES, self.pieces_ahead) if remote else (_PIECE_BYTES, 1)
        end = min(self._offset + count * size, self._file.size)
        for offset in range(self._offset + len(self._coming) * size, end, size):
            self._coming.append(self._file.read_later(offset, size))

    def _refill(self) -> bool:
        if not self._fetched:
            self.fetch_ahead()
            self._fetched = self._coming.popleft()() if self._coming else b""
            self._offset += len(self._fetched)
        # Damage voids the output of a whole call, so the calls must not depend on where a file is.
        self._input, self._fetched = self._fetched[:_PIECE_BYTES], self._fetched[_PIECE_BYTES:]
        return bool(self._input)

    def _broken(self, what: str, truncated: bool = False) -> BrokenStream:
        error = BrokenStream(f"The {self._compression} stream {what}.", file=self._file.path)
        error.truncated = truncated
        return error
