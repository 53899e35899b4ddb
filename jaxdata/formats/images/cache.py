"""Keeps decoded pixels, under a hash of the encoded bytes and the settings.

With such a key, an entry cannot be served for other data, whatever the dataset around it does.
"""

import logging
import os
import struct
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from jaxdata.errors import import_extra, whole_number
from jaxdata.formats.images.headers import jpeg_header, png_header
from jaxdata.formats.images.pixels import CHANNELS, Mode
from jaxdata.hashing import derive
from jaxdata.indices import Array
from jaxdata.runtime import budget
from jaxdata.storage.atomic import atomic_write
from jaxdata.storage.urls import is_url, shown

# Raise it whenever the layout changes, or the pixels that the same settings give.
_FORMAT_VERSION = 2
# Height, width, channels and dtype, before the pixels. A checksum of it all comes last.
_HEADER = struct.Struct("<III4s")
# Height, width and a checksum of the RGB pixels, which follow.
_HEADER_1 = struct.Struct("<IIQ")
# What Python spends on an entry in memory, besides its pixels.
_ENTRY_BYTES = 400
# The budget counts reads, and this many images make a large one.
_IMAGES_A_READ = 1024

_log = logging.getLogger("jaxdata")


def pixel_cache(
    cache: bool | int | str | os.PathLike[str], settings: str, mode: Mode
) -> "PixelCache | None":
    """The cache that a `cache=` argument asks for. `settings` spells out what shapes the pixels."""
    if isinstance(cache, bool):
        return _InMemory(None) if cache else None
    if not isinstance(cache, str | os.PathLike):
        return _InMemory(whole_number("cache, if it is neither a bool nor a folder,", cache))
    if is_url(cache) or os.path.isfile(cache):
        raise ValueError(f"cache must be a folder on a local disk, not {shown(cache)!r}.")
    folder, name = Path(cache).expanduser().absolute(), f"{derive(settings, mode):016x}"
    earlier = folder / f"pixels-v1-{derive(settings):016x}" if CHANNELS.get(mode) == 3 else None
    earlier = earlier if earlier and os.path.isdir(earlier) else None
    return _InFolder(folder / f"pixels-v{_FORMAT_VERSION}-{name}", earlier)


class PixelCache(ABC):
    """Safe to use from many threads. What it returns must not be written to."""

    def __init__(self) -> None:
        self._xxhash = import_extra("xxhash", "images")

    def pixels(
        self, encoded: bytes, decode: Callable[[bytes], Array], is_mask: bool = False
    ) -> Array:
        """`decode(encoded)`, from the cache if it is there. Masks have keys of their own."""
        key = self._xxhash.xxh3_128_hexdigest(encoded, seed=int(is_mask))
        pixels = self._load(key, encoded)
        if pixels is None:
            pixels = decode(encoded)
            self._store(key, pixels)
        return pixels

    @abstractmethod
    def _load(self, key: str, encoded: bytes) -> Array | None: ...

    @abstractmethod
    def _store(self, key: str, pixels: Array) -> None: ...


class _InMemory(PixelCache):
    """Keeps what comes first. Each image comes once an epoch, so evicting could only lose hits.

    Args:
        nbytes: Memory of its own, or `None` for what the other caches leave of the budget.
    """

    def __init__(self, nbytes: int | None) -> None:
        super().__init__()
        self._nbytes = nbytes
        self._entries = budget.Shelf[str, Array](budget.Kind.OPTIONAL)
        self._used = 0
        self._reported = False

    def __reduce__(self) -> Any:
        return _InMemory, (self._nbytes,)

    def _load(self, key: str, encoded: bytes) -> Array | None:
        if self._nbytes is None:
            self._entries.use(1 / _IMAGES_A_READ)
        return self._entries.values.get(key)

    def _store(self, key: str, pixels: Array) -> None:
        cost = pixels.nbytes + _ENTRY_BYTES
        with budget.lock:
            if key in self._entries.values:
                return
            if self._nbytes is None and budget.make_room(cost):
                self._entries.put(key, pixels, cost)
            elif self._nbytes is not None and self._used + cost <= self._nbytes:
                self._used += cost
                self._entries.put(key, pixels, 0)
            elif not self._reported:
                self._reported = True
                _log.warning(
                    "The image cache is full, with %d images in %d bytes. The rest are decoded "
                    "each time. To keep more, pass cache= more bytes or a folder.",
                    len(self._entries.values),
                    self._used + self._entries.held,
                )


class RecentPixels(PixelCache):
    """Keeps what came last, for frames that the next windows will each crop in their own way."""

    def __init__(self) -> None:
        super().__init__()
        self._entries = budget.Shelf[str, Array](budget.Kind.DATA)

    def __reduce__(self) -> Any:
        return RecentPixels, ()

    def _load(self, key: str, encoded: bytes) -> Array | None:
        self._entries.use(1 / _IMAGES_A_READ)
        return self._entries.values.get(key)

    def _store(self, key: str, pixels: Array) -> None:
        self._entries.put_latest(key, pixels, pixels.nbytes + _ENTRY_BYTES)


class _InFolder(PixelCache):
    """One file an image. An entry that is missing or damaged is simply made again.

    Args:
        earlier: The entries of format 1 for the same settings, if there are any.
    """

    def __init__(self, folder: Path, earlier: Path | None) -> None:
        super().__init__()
        self._folder, self._earlier = folder, earlier
        self._writable = True

    def __reduce__(self) -> Any:
        return _InFolder, (self._folder, self._earlier)

    def _checksum(self, key: str, content: Any) -> int:
        checksum: int = self._xxhash.xxh3_64_intdigest(content, seed=int(key[:16], 16))
        return checksum

    def _load(self, key: str, encoded: bytes) -> Array | None:
        entry = _content(self._folder, key)
        if entry and self._checksum(key, entry[:-8]).to_bytes(8, "little") == entry[-8:]:
            *shape, dtype = _HEADER.unpack_from(entry)
            return np.frombuffer(entry[_HEADER.size : -8], dtype.decode().strip()).reshape(shape)
        if self._earlier and _decodes_as_in_format_1(encoded):
            entry = _content(self._earlier, key)
            with suppress(ValueError, struct.error):
                height, width, checksum = _HEADER_1.unpack_from(entry)
                if self._checksum(key, pixels := entry[_HEADER_1.size :]) == checksum:
                    return np.frombuffer(pixels, np.uint8).reshape(height, width, 3)
        return None

    def _store(self, key: str, pixels: Array) -> None:
        if not self._writable:
            return
        entry = _HEADER.pack(*pixels.shape, pixels.dtype.str.ljust(4).encode()) + pixels.tobytes()
        try:
            with atomic_write(_path(self._folder, key), durable=False) as stream:
                stream.write(entry)
                stream.write(self._checksum(key, entry).to_bytes(8, "little"))
        except OSError as error:
            self._writable = False
            _log.warning(
                "Cannot write to the image cache in %s: %s. What it lacks is decoded each time.",
                self._folder.parent,
                error,
            )


def _path(folder: Path, key: str) -> str:
    return f"{folder}/{key[:2]}/{key[2:]}"


def _content(folder: Path, key: str) -> memoryview:
    with suppress(OSError), open(_path(folder, key), "rb", buffering=0) as stream:
        return memoryview(stream.readall())
    return memoryview(b"")


def _decodes_as_in_format_1(encoded: bytes) -> bool:
    """Its writers missed some orientations, and made RGB of anything."""
    if jpeg := jpeg_header(encoded):
        return jpeg.orientation == 1
    png = png_header(encoded)
    return png is not None and png.channels in (1, 3) and (png.bits, png.orientation) == (8, 1)
