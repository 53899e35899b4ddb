"""Reads a file forwards, for a scan that goes from one header to the next."""

from jaxdata.storage.file import File
from jaxdata.storage.inflate import Inflater

_READ_BYTES = 1 << 20
_REMOTE_READ_BYTES = 4 << 20


class Scanner:
    """After a gap of over `long_gap` bytes on a disk, it expects another, and reads `hop_bytes`."""

    def __init__(self, file: File, compression: str | None, long_gap: int, hop_bytes: int) -> None:
        self._file, self._hop_bytes = file, hop_bytes
        self._step = _REMOTE_READ_BYTES if file.remote else _READ_BYTES
        self._long_gap = self._step if file.remote else long_gap
        self._inflater = Inflater(file, compression) if compression else None
        self._held, self._end = b"", 0

    @property
    def reached(self) -> int:
        """How many bytes the file is known to have."""
        return self._inflater.position if self._inflater else self._file.size

    def read_from(self, offset: int, needed: int) -> bytes:
        """The bytes from `offset` on: `needed` or more, unless the file ends first."""
        if self._inflater is None:
            hops = offset - self._end > self._long_gap
            length = max(self._hop_bytes if hops else self._step, needed)
            self._end = offset + length
            return self._file.read(offset, length)
        while True:
            self._held = self._held[len(self._held) - max(self.reached - offset, 0) :]
            if len(self._held) >= needed or not (more := self._inflater.read_some(_READ_BYTES)):
                return self._held
            self._held += more
