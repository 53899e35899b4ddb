"""Reading gzip and zlib files from their start."""

import io
from typing import Any, BinaryIO

from jaxdata.errors import DataError
from jaxdata.storage.file import File

_READ_BYTES = 1 << 18
_REMOTE_READ_BYTES = 1 << 22


class BrokenStream(DataError):
    """Compressed data that is damaged or cut short. What came before it was good."""


def compression_of(head: bytes) -> str | None:
    """The compression that a file may have, if it starts so. Plain data can look the same."""
    if head[:3] == b"\x1f\x8b\x08":
        return "gzip"
    if len(head) >= 2 and head[0] & 0x8F == 8 and int.from_bytes(head[:2]) % 31 == 0:
        return "zlib"
    return None


def open_content(file: File, compression: str | None) -> BinaryIO:
    """A stream of a file's bytes, inflated if it is compressed. It seeks only if it is not."""
    if compression is None:
        return file.open(_REMOTE_READ_BYTES if file.remote else 1 << 16)
    return io.BufferedReader(Inflater(file, compression))


class Inflater(io.RawIOBase):
    """The inflated bytes of a file, which may have several members."""

    def __init__(self, file: File, compression: str) -> None:
        self._file = file
        self._compression = compression
        self._member: Any = None
        self._offset = 0
        self._position = 0

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def readinto(self, buffer: Any) -> int:
        content = self.inflate(len(buffer))
        buffer[: len(content)] = content
        return len(content)

    def inflate(self, most: int) -> bytes:
        """The next bytes: at least one unless the file has ended, and at most `most`."""
        from isal import igzip_lib

        while True:
            pending = b""
            if self._member is None or self._member.eof:
                pending = self._member.unused_data if self._member else b""
                while not (pending := pending.lstrip(b"\0")):  # tapes and tars pad with zeros
                    if not (pending := self._more()):
                        return b""
                flag = getattr(igzip_lib, f"DECOMP_{self._compression.upper()}")
                self._member = igzip_lib.IgzipDecompressor(flag)
            elif self._member.needs_input and not (pending := self._more()):
                raise self._broken("ends early, so the file is truncated")
            try:
                content: bytes = self._member.decompress(pending, most)
            except igzip_lib.IsalError as error:
                raise self._broken(f"is damaged ({error})") from None
            if content:
                self._position += len(content)
                return content

    def _more(self) -> bytes:
        length = _REMOTE_READ_BYTES if self._file.remote else _READ_BYTES
        content = self._file.read(self._offset, length)
        self._offset += len(content)
        return content

    def _broken(self, what: str) -> BrokenStream:
        return BrokenStream(f"The {self._compression} stream {what}.", file=self._file.path)
