"""Keeps decoded pixels, under a hash of the encoded bytes and the settings.

With such a key, an entry cannot be served for other data, whatever the dataset around it does.
"""

import logging
import os
import struct
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from jaxdata.errors import import_extra, whole_number
from jaxdata.formats.images.pixels import Pixels
from jaxdata.hashing import derive
from jaxdata.runtime import budget
from jaxdata.storage.atomic import atomic_write
from jaxdata.storage.urls import is_url, shown

# Raise it whenever the layout changes, or the pixels that the same settings give.
_FORMAT_VERSION = 1
# Height, width and a checksum of the pixels, which follow.
_HEADER = struct.Struct("<IIQ")
# What Python spends on an entry in memory, besides its pixels.
_ENTRY_BYTES = 400
# The budget counts reads, and this many images make a large one.
_IMAGES_A_READ = 1024

_log = logging.getLogger("jaxdata")


def pixel_cache(cache: bool | int | str | os.PathLike[str], settings: str) -> "PixelCache | None":
    """The cache that a `cache=` argument asks for. `settings` spells out what shapes the pixels."""
    if isinstance(cache, bool):
        return _InMemory(None) if cache else None
    if not isinstance(cache, str | os.PathLike):
        return _InMemory(whole_number("cache, if it is neither a bool nor a folder,", cache))
    if is_url(cache) or os.path.isfile(cache):
        raise ValueError(f"cache must be a folder on a local disk, not {shown(cache)!r}.")
    name = f"pixels-v{_FORMAT_VERSION}-{derive(settings):016x}"
    return _InFolder(Path(cache).expanduser().absolute() / name)


class PixelCache(ABC):
    """Safe to use from many threads. What it returns must not be written to."""

    def __init__(self) -> None:
        self._xxhash = import_extra("xxhash", "images")

    def pixels(self, encoded: bytes, decode: Callable[[bytes], Pixels]) -> Pixels:
        """`decode(encoded)`, from the cache if it is there."""
        key = self._xxhash.xxh3_128_hexdigest(encoded)
        pixels = self._load(key)
        if pixels is None:
            pixels = decode(encoded)
            self._store(key, pixels)
        return pixels

    @abstractmethod
    def _load(self, key: str) -> Pixels | None: ...

    @abstractmethod
    def _store(self, key: str, pixels: Pixels) -> None: ...


class _InMemory(PixelCache):
    """Keeps what comes first. Each image comes once an epoch, so evicting could only lose hits.

    Args:
        nbytes: Memory of its own, or `None` for what the other caches leave of the budget.
    """

    def __init__(self, nbytes: int | None) -> None:
        super().__init__()
        self._nbytes = nbytes
        self._entries = budget.Shelf[str, Pixels](budget.Kind.OPTIONAL)
        self._used = 0
        self._reported = False

    def __reduce__(self) -> Any:
        return _InMemory, (self._nbytes,)

    def _load(self, key: str) -> Pixels | None:
        if self._nbytes is None:
            self._entries.use(1 / _IMAGES_A_READ)
        return self._entries.values.get(key)

    def _store(self, key: str, pixels: Pixels) -> None:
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


class _InFolder(PixelCache):
    """One file an image. An entry that is missing or damaged is simply made again."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder = folder
        self._writable = True

    def __reduce__(self) -> Any:
        return _InFolder, (self._folder,)

    def _path(self, key: str) -> str:
        return f"{self._folder}/{key[:2]}/{key[2:]}"

    def _checksum(self, key: str, pixels: Pixels) -> int:
        checksum: int = self._xxhash.xxh3_64_intdigest(pixels, seed=int(key[:16], 16))
        return checksum

    def _load(self, key: str) -> Pixels | None:
        try:
            with open(self._path(key), "rb", buffering=0) as stream:
                entry = stream.readall()
            height, width, checksum = _HEADER.unpack_from(entry)
            pixels = np.frombuffer(entry, np.uint8, offset=_HEADER.size).reshape(height, width, 3)
        except (OSError, ValueError, struct.error):
            return None
        return pixels if self._checksum(key, pixels) == checksum else None

    def _store(self, key: str, pixels: Pixels) -> None:
        if not self._writable:
            return
        try:
            with atomic_write(self._path(key), durable=False) as stream:
                stream.write(_HEADER.pack(*pixels.shape[:2], self._checksum(key, pixels)))
                stream.write(pixels.data)
        except OSError as error:
            self._writable = False
            _log.warning(
                "Cannot write to the image cache in %s: %s. What it lacks is decoded each time.",
                self._folder.parent,
                error,
            )
