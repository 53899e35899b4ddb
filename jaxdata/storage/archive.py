"""Zip archives, on a disk or in a bucket: which files they hold, and where."""

import io
import os
import posixpath
import re
import struct
import unicodedata
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from jaxdata.errors import DataError
from jaxdata.hashing import digest
from jaxdata.indices import Indices
from jaxdata.storage.atomic import build_once
from jaxdata.storage.cache_folder import cache_folder
from jaxdata.storage.file import File, LocalFile, StorageOptions
from jaxdata.storage.files import PATTERN_SIGN, Files, expand, spelt_out
from jaxdata.storage.urls import is_url, is_web, shown, split_query

ZIP_SIGNATURE = b"PK\x03\x04"
MOST_FILE_BYTES = 1 << 30
# The files that are read may inflate to this many times the archive's size, or else to this much.
MOST_RATIO, ALWAYS_ALLOWED_BYTES = 100, 256 << 20

_STORED, _DEFLATED = 0, 8
_ENCRYPTED, _UTF_8 = 1, 1 << 11
# A file's own header, of which only the lengths of its name and its extra field are needed.
_HEADER = struct.Struct("<4s22xHH")
_LONGEST_HEADER = _HEADER.size + 2 * 0xFFFF
_CHAINED = re.compile(r"zip://(.*?)::(.+)")
_IN_URL = re.compile(r"(?i)(.*?://.*?/.*?\.zip)(?:/(.*))?")
_NESTED = re.compile(r"(?i)(.*?\.zip)(?:/(.*))?")
# What macOS and Windows leave in folders.
LITTER = re.compile(r"(?i)(^|/)(__MACOSX(/|$)|(\.DS_Store|Thumbs\.db|desktop\.ini)$)")
_UNPACK = "Unpack the archive, and read the folder."


def archive_at(path: str, options: StorageOptions) -> tuple["Archive", str] | None:
    """The archive that a path such as "pets.zip/train" leads into, and the rest of the path."""
    found = _outermost(path, options)
    while found and (nested := _NESTED.fullmatch(found[1])):
        archive = found[0]
        if (number := archive.below("").get(_tidy(nested[1]))) is None:
            break
        archive.check(np.array([number]))
        found = Archive(archive.unpacked(number)), nested[2] or ""
    return found


def shared_archive(names: Sequence[str]) -> str | None:
    """How these names start, as "pets.zip/", if all lead into one archive."""
    first = _NESTED.fullmatch(names[0])
    # In a web address, a query may follow the rest.
    if not (first and first[2]) or PATTERN_SIGN.search(first[1]) or is_web(first[1]):
        return None
    start = f"{first[1]}/"
    return start if all(name.startswith(start) for name in names) else None


def _outermost(path: str, options: StorageOptions) -> tuple["Archive", str] | None:
    if path.startswith("zip://") and options and list(options) == ["fo"]:  # as fsspec spells it
        path, options = f"{path}::{options['fo']}", None
    if chained := _CHAINED.fullmatch(path):
        return _one_archive(chained[2], options), chained[1].strip("/")
    path = os.path.expanduser(path.removeprefix("file://"))
    if is_url(path):
        start, query = split_query(path)
        if found := _IN_URL.fullmatch(start):
            with suppress(FileNotFoundError):  # It may be a folder's name.
                file, *others = expand([found[1] + query], options)
                return None if others else (Archive(file), (found[2] or "").strip("/"))
        return None
    outer = path = os.path.abspath(path)
    while not os.path.exists(outer):
        outer = os.path.dirname(outer)
    if not os.path.isfile(outer):
        return None
    file = LocalFile.at(outer)
    is_zip = outer.lower().endswith(".zip") or file.read(0, 4) == ZIP_SIGNATURE
    return (Archive(file), path[len(outer) + 1 :]) if is_zip else None


def _one_archive(pattern: str, options: StorageOptions) -> "Archive":
    file, *others = expand([pattern], options)
    if others:
        raise ValueError(
            f"{shown(pattern)!r} matches {len(others) + 1:,} archives, but a dataset reads one. "
            "Open each by itself, and join them with jd.concat."
        )
    return Archive(file)


def expand_or_unpack(files: Files, options: StorageOptions) -> list[File]:
    """`expand`, but a path into an archive gives copies, for formats that read parts of files."""
    if isinstance(files, list | tuple) and any(".zip" in str(each).lower() for each in files):
        return [file for each in files for file in expand_or_unpack(each, options)]
    path = os.fspath(files) if isinstance(files, str | os.PathLike) else ""
    # By its name, since a spreadsheet is a zip too.
    if not (inside := ".zip" in path.lower() and archive_at(path, options)):
        return expand(files, options)
    archive, inner = inside
    numbers = archive.find("", [inner or "**"])
    if not inner and len(numbers) > 1:  # They may be train.csv, test.csv and a million pictures.
        names = sorted((archive.names[n] for n in numbers), key=lambda name: name.count("/"))
        raise ValueError(
            f"{shown(path)} holds {len(names):,} files, such as {names[:5]}. Add the name of one "
            'to the path, or a glob, as in "data.zip/train.csv" or "data.zip/*.csv".'
        )
    archive.check(numbers)
    return list(map(archive.unpacked, numbers.tolist()))


class Archive:
    """An archive's directory. Its members are numbered in the order in which they are stored.

    Attributes:
        names: Their paths, of which those of folders end with "/".
        offsets: Where each one's header starts, and then where the last one ends.
        sizes: Their sizes once inflated.
    """

    def __init__(self, file: File) -> None:
        import zipfile

        self.file = file
        try:
            with zipfile.ZipFile(_Stream(file)) as directory:
                members = sorted(directory.infolist(), key=lambda member: member.header_offset)
                starts = [*(member.header_offset for member in members), directory.start_dir]
            facts = [
                (each.file_size, each.compress_size, each.CRC, each.compress_type, each.flag_bits)
                for each in members
            ]
            self.offsets = np.array(starts, np.int64)
            self._facts = np.array(facts, np.int64).reshape(-1, 5)
        except DataError:
            raise
        except (zipfile.BadZipFile, NotImplementedError, OverflowError, ValueError) as error:
            raise self._error(f"This is no zip archive, or it is cut short: {error}.") from None
        self.names = list(map(_name_of, members))
        self.sizes = self._facts[:, 0]
        spans, stored = np.diff(self.offsets), self._facts[:, 1]
        if self.offsets[0] < 0 or np.any(spans - _HEADER.size < stored):
            raise self._error("Its files overlap, so it is damaged or made to inflate without end.")
        self.lengths = np.minimum(spans, stored + _LONGEST_HEADER)

    def _error(self, problem: str) -> DataError:
        return DataError(problem, file=self.file.path)

    def below(self, folder: str) -> dict[str, int]:
        """The number of each member in a folder, by its path from there."""
        start = f"{_tidy(folder)}/".removeprefix("./")
        return {
            name[len(start) :]: number
            for number, name in enumerate(self.names)
            if name.startswith(start) and name != start and not LITTER.search(name)
        }

    def find(self, folder: str, entries: Iterable[str]) -> Indices:
        """The files that names or patterns stand for, in order. A pattern's matches are sorted."""
        held = {name: n for name, n in self.below(folder).items() if not name.endswith("/")}
        names, numbers = sorted(held), list[int]()

        def matching(pattern: str) -> list[str]:
            # Only names that start alike are tried, since each row of a table may be a pattern.
            start, parts = PATTERN_SIGN.split(pattern)[0], pattern.split("/")
            alike = names[bisect_left(names, start) : bisect_left(names, start + "\U0010ffff")]
            return [name for name in alike if _matches(name.split("/"), parts)]

        for entry in map(_tidy, entries):
            for name in [entry] if entry in held else spelt_out(entry):
                if not (found := [name] if name in held else matching(name)):
                    raise self._missing(_tidy(posixpath.join(folder, name)))
                numbers += map(held.__getitem__, found)
        return np.array(numbers, np.int64)

    def _missing(self, name: str) -> FileNotFoundError:
        held = [each for each in self.below("") if not each.endswith("/")]
        stem = _stem(name)
        alike = [each for each in held if _stem(each) == stem]
        alike = alike or [each for each in held if posixpath.basename(name) in each]
        return FileNotFoundError(
            f"No file in {self.file.path} matches {name!r}. It has names such as "
            f'{(alike or held)[:3]}. A root may lie inside an archive, as in "pets.zip/train".'
        )

    def check(self, numbers: Indices) -> None:
        """Raises unless these members can be read, and within the limits."""
        numbers = np.unique(numbers)
        sizes, _, _, methods, flags = self._facts[numbers].T
        for problem, has_it in {
            "is encrypted": flags & _ENCRYPTED > 0,
            "is compressed in another way than Deflate": ~np.isin(methods, (_STORED, _DEFLATED)),
            f"is over the limit of {MOST_FILE_BYTES:,} bytes": sizes > MOST_FILE_BYTES,
        }.items():
            for number in numbers[has_it][:1]:
                raise self._error(f"{self.names[number]!r} {problem}. {_UNPACK}")
        if sizes.sum() > max(MOST_RATIO * self.file.size, ALWAYS_ALLOWED_BYTES):
            raise self._error(
                f"Its files inflate to {sizes.sum():,} bytes, and the limit is {MOST_RATIO} times "
                f"its own size. If they are meant to: {_UNPACK}"
            )

    def unpacked(self, number: int) -> File:
        """A member's copy in the cache folder."""
        file, name = self.file, self.names[number]
        checksum = int(self._facts[number, 2])  # A rewritten archive may keep its size and time.
        identity = [file.path, file.size, file.version, number, checksum]
        folder = cache_folder() / "unzipped" / digest(identity)
        # Only the name's end, so that no member can choose where it is written.
        if not (copy := folder / posixpath.basename(name)).is_file():
            record = file.read(int(self.offsets[number]), int(self.lengths[number]))
            try:
                content = self.content(number, memoryview(record))
            except ValueError as error:
                raise DataError(str(error), file=f"{file.path}/{name}") from None
            build_once(copy, lambda path: path.write_bytes(content))
        return LocalFile.at(copy)

    def content(self, number: int, record: memoryview) -> bytes:
        """A member, from the `lengths[number]` bytes at its offset. Damage is a ValueError."""
        from zlib_ng import zlib_ng

        size, stored, checksum, method, _ = self._facts[number].tolist()
        signature, name_length, extra_length = _HEADER.unpack_from(record)
        data = record[_HEADER.size + name_length + extra_length :][:stored]
        with suppress(zlib_ng.error):  # type: ignore[arg-type]
            # However much the data would inflate to, only the size that was checked is made.
            is_stored, inflate = method == _STORED, zlib_ng.decompressobj(-15).decompress
            content: bytes = bytes(data) if is_stored else inflate(data, size + 1)
            if (signature, len(content), zlib_ng.crc32(content)) == (ZIP_SIGNATURE, size, checksum):
                return content
        raise ValueError("It does not match its size or its checksum, so the archive is damaged.")


def _name_of(member: Any) -> str:
    name: str = member.filename
    if not (name.isascii() or member.flag_bits & _UTF_8):  # macOS writes UTF-8 without saying so
        with suppress(UnicodeError):
            name = name.encode("cp437").decode()
    return _tidy(name) + "/" * name.endswith(("/", "\\"))


def _tidy(name: str) -> str:
    """Windows may write backslashes, and macOS writes accents apart from their letters."""
    return unicodedata.normalize("NFC", posixpath.normpath(name.replace("\\", "/").lstrip("/")))


def _stem(name: str) -> str:
    """What is left to go by if the folder, the extension, the case or leading zeros are wrong."""
    return posixpath.splitext(posixpath.basename(name))[0].lower().lstrip("0")


def _matches(parts: Sequence[str], pattern: Sequence[str]) -> bool:
    """As a glob on a disk, in which "**" is any number of folders and no wildcard finds a dot."""
    if not (parts and pattern):
        return not (parts or pattern)
    is_hidden = parts[0].startswith(".") and not pattern[0].startswith(".")
    if pattern[0] == "**":
        here = _matches(parts, pattern[1:] or ["*"])
        return here or (not is_hidden and _matches(parts[1:], pattern))
    return not is_hidden and fnmatchcase(parts[0], pattern[0]) and _matches(parts[1:], pattern[1:])


class _Stream(io.RawIOBase):
    """As much of a file object as zipfile needs to read the directory."""

    def __init__(self, file: File) -> None:
        self._file, self._at = file, 0

    def seek(self, offset: int, whence: int = 0) -> int:
        if (at := (0, self._at, self._file.size)[whence] + offset) < 0:
            raise OSError("This is before the start of the file.")
        self._at = at
        return at

    def read(self, size: int = -1) -> bytes:
        content = self._file.read(self._at, None if size < 0 else size)
        self._at += len(content)
        return content
