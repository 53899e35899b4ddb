"""Reading gzip, zlib and zstd files from their start."""

import copy
import re
import sys
from collections import deque
from collections.abc import Callable
from typing import Any, Literal, Self, TypeAlias

from jaxdata.errors import DataError, import_extra
from jaxdata.runtime import budget
from jaxdata.storage.file import File

Compression: TypeAlias = Literal["gzip", "zlib"]

_WINDOW_BITS = {"gzip": 31, "zlib": 15}
_PIECE_BYTES = 128 << 10
_REMOTE_PIECE_BYTES = 256 << 10
# zlib's window and tables.
_STATE_BYTES = 44 << 10
# The start of a frame, or of one to be skipped.
_ZSTD = re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18")
_ZSTD_STATE_BYTES = 512 << 10
_USUAL_ZSTD_WINDOW = 8 << 20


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


def compression_in(file: File) -> str | None:
    """The compression of a file of text, which cannot look like gzip or zstd by chance."""
    head = file.read(0, 4)
    return "zstd" if _ZSTD.match(head) else "gzip" if compression_of(head) == "gzip" else None


class _ZstdFrame:
    """zstd's decompressor, behind the interface of zlib's. It cannot be copied."""

    def __init__(self, head: bytes) -> None:
        package = "compression" if sys.version_info >= (3, 14) else "backports"
        zstd = import_extra(f"{package}.zstd", "text")
        self.error = zstd.ZstdError
        # zstd's own limit is 2**27, and what `zstd --long` writes takes up to 2**31.
        most = min(max(budget.limit().bit_length() - 1, 27), 31)
        self._inner = zstd.ZstdDecompressor(
            None, {zstd.DecompressionParameter.window_log_max: most}
        )
        self.eof, self.unused_data, self.unconsumed_tail = False, b"", b""
        self.needs_input = True
        self.nbytes = _ZSTD_STATE_BYTES + _USUAL_ZSTD_WINDOW
        if len(head) > 5 and not head[4] & 0x20:  # The frame states its window.
            window = (8 + (head[5] & 7)) << (7 + (head[5] >> 3))
            self.nbytes = _ZSTD_STATE_BYTES + min(window, 1 << most)

    def decompress(self, data: bytes, most: int) -> bytes:
        content: bytes = self._inner.decompress(data, most)
        self.eof, self.unused_data = self._inner.eof, self._inner.unused_data
        # It keeps the input that it has no room for, so more would pile up.
        self.needs_input = self._inner.needs_input
        return content


class Inflater:
    """A place in the inflated bytes of a file, which may have several members.

    Attributes:
        position: How many bytes have been inflated.
        pieces_ahead: How many pieces of a remote file are kept on their way.
    """

    def __init__(self, file: File, compression: str, end: int | None = None) -> None:
        self.position = 0
        self.pieces_ahead = 16
        self._file = file
        self._end = file.size if end is None else end
        self._compression = compression
        self._member: Any = None
        self._input = self._fetched = b""
        self._offset = 0
        self._coming: deque[Callable[[], bytes]] = deque()

    @property
    def nbytes(self) -> int:
        """The memory that it holds, with the pieces on their way."""
        coming = len(self._coming) * _REMOTE_PIECE_BYTES * self._file.distant
        state: int = getattr(self._member, "nbytes", _STATE_BYTES)
        return state + len(self._input) + len(self._fetched) + coming

    @property
    def consumed(self) -> int:
        """How many of the file's own bytes it has taken in."""
        return self._offset - len(self._fetched)

    def copy(self) -> Self:
        """An inflater that goes on from here by itself. There is none for zstd."""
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
                bits = _WINDOW_BITS.get(self._compression)
                self._member = zlib_ng.decompressobj(bits) if bits else _ZstdFrame(rest)
            # Without input there may still be output, which the last call had no room for.
            member = self._member
            exhausted = getattr(member, "needs_input", True) and not (self._input or self._refill())
            try:
                content: bytes = member.decompress(self._input, most)
            except getattr(member, "error", zlib_ng.error) as error:  # type: ignore[misc]
                if "too much memory" in str(error):
                    advice = "Raise JAXDATA_READ_CACHE_MIB to 2048, or compress it without --long"
                    raise self._broken(f"has a window over the memory budget. {advice}") from None
                raise self._broken(f"is damaged ({error})") from None
            self._input = member.unused_data if member.eof else member.unconsumed_tail
            if content:
                self.position += len(content)
                return content
            if exhausted and not member.eof:
                raise self._broken("ends early, so the file is truncated", truncated=True)

    def fetch_ahead(self) -> None:
        """Starts the reads of the next pieces."""
        remote = self._file.distant
        size, count = (_REMOTE_PIECE_BYTES, self.pieces_ahead) if remote else (_PIECE_BYTES, 1)
        end = min(self._offset + count * size, self._end)
        for offset in range(self._offset + len(self._coming) * size, end, size):
            self._coming.append(self._file.read_later(offset, min(size, self._end - offset)))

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
