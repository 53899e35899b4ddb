"""Opens bytes with soundfile, which importing this loads."""

import io
import os
from contextlib import suppress

import soundfile

from jaxdata.runtime.locks import Lock

# Few encodings take more, so a larger file holds far more sound than is wanted.
_BYTES_A_SECOND = 1 << 20
_MOST_SPARE_BYTES = 8 << 20

# Files in memory that no reader is using. Their pages cost three times as much to get as to fill.
_spare: list[int] = []


def _drop_spare() -> None:
    while _spare:
        os.close(_spare.pop())


os.register_at_fork(after_in_child=_drop_spare)


class Reader(soundfile.SoundFile):  # type: ignore[misc]
    """libsndfile takes the GIL for each 8 kB of a Python file, and never for a file in memory.

    That is a copy, which pays unless the `seconds` that will be read are a small part of it.
    """

    _sf_error_lock = Lock()  # soundfile's own may stay held for ever in a forked child.
    _copy: int | None = None

    def __init__(self, content: bytes, seconds: float) -> None:
        self._is_small, self._process = len(content) <= _MOST_SPARE_BYTES, os.getpid()
        file: io.BytesIO | int = io.BytesIO(content)
        if len(content) <= seconds * _BYTES_A_SECOND:
            with suppress(AttributeError, OSError):  # Only Linux has them.
                self._copy = copy = _memory_file()
                os.ftruncate(copy, len(content))
                if os.pwrite(copy, content, 0) == len(content):
                    os.lseek(copy, 0, os.SEEK_SET)
                    file = os.dup(copy)  # which libsndfile closes, even if it fails
        super().__init__(file)

    def close(self) -> None:
        super().close()
        copy, self._copy = self._copy, None
        if copy is not None:
            (_spare.append if self._is_small and self._process == os.getpid() else os.close)(copy)

    def seekable(self) -> bool:
        """Or soundfile would seek after each read, which is slow, and garbles an MP3."""
        return False

    @property
    def can_seek(self) -> bool:
        return bool(super().seekable())


def _memory_file() -> int:
    try:
        return _spare.pop()
    except IndexError:
        return os.memfd_create("sound")
