"""CIFAR-10 and CIFAR-100: binary or pickled, unpacked or in their archives."""

import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from jaxdata.errors import DataError
from jaxdata.formats import small_files
from jaxdata.formats.array_pickle import load_dict, text
from jaxdata.formats.arrays.source import Arrays
from jaxdata.formats.class_names import checked_names, lines_of
from jaxdata.formats.small_files import PathLike, damaged, existing, opened, read_up_to
from jaxdata.formats.small_splits import splits_in, with_valid
from jaxdata.indices import Array
from jaxdata.rendering import type_of
from jaxdata.storage.downloads import Download
from jaxdata.views.dataset import Dataset, SourceDataset
from jaxdata.views.splits import Splits

_PIXELS = 3 * 32 * 32
# For a file or an archive. The real archives inflate to under 190 MB.
_MOST_INFLATED_BYTES = 1 << 30
_ARCHIVE_ENDINGS = (".tar", ".tar.gz", ".tgz", "_archive")


def cifar10(folder: PathLike | None = None, *, valid: float = 0) -> Splits:
    """CIFAR-10: `"image"` is uint8[32, 32, 3] and `"label"` is int32.

    Args:
        folder: Where the files lie, or their archive. Without it, they are downloaded.
        valid: How many training examples to set aside as `.valid`, or what fraction of them.
    """
    return _CIFAR10.splits(folder, valid)


def cifar100(folder: PathLike | None = None, *, valid: float = 0) -> Splits:
    """CIFAR-100: `"image"` is uint8[32, 32, 3], `"label"` has 100 classes and `"coarse_label"` 20.

    Args:
        folder: Where the files lie, or their archive. Without it, they are downloaded.
        valid: How many training examples to set aside as `.valid`, or what fraction of them.
    """
    return _CIFAR100.splits(folder, valid)


class _File(NamedTuple):
    path: str
    data: bytes


class _Label(NamedTuple):
    column: str
    pickle_key: str
    classes: int


@dataclass(frozen=True)
class _Cifar:
    download: Download
    prefix: str
    # The names of each split's pickles. The binary files add ".bin".
    parts: Mapping[str, Sequence[str]]
    # In the order of a binary row.
    labels: Sequence[_Label]
    names_text: str
    names_pickle: str
    names_key: str

    def splits(self, folder: PathLike | None, valid: float) -> Splits:
        if folder is None:
            return with_valid(self._downloaded, self.parts, valid, {})
        root = existing(folder)
        own = f"{self.prefix}-*"
        patterns = (own, f"{own}/{own}", f"{self.download.name}/{own}")
        places = [root, *(place for pattern in patterns for place in sorted(root.glob(pattern)))]
        archives = [root, *(place for place in places if place.name.endswith(_ARCHIVE_ENDINGS))]
        files = {split: self._part_files(split) for split in self.parts}
        if splits := splits_in(places, archives, files, self._open, valid):
            return splits
        raise FileNotFoundError(
            f"{root} has no {self.parts['train'][0]} or {self.parts['test'][0]}, with .bin or "
            f"without, and no {own} folder or archive. Without a folder, they are downloaded."
        )

    def _part_files(self, split: str) -> list[str]:
        return [part + suffix for suffix in ("", ".bin") for part in self.parts[split]]

    def _downloaded(self, split: str) -> Dataset:
        with self.download.fetched(*self.download.checksums) as [archive]:
            return self._open(archive, split)

    def _open(self, place: Path, split: str) -> Dataset:
        wanted = [*self._part_files(split), self.names_text, self.names_pickle]
        files = _from_archive(place, wanted) if place.is_file() else _from_folder(place, wanted)
        parts = [self._part(name, files, place) for name in self.parts[split]]
        images = np.empty((sum(len(pixels) for pixels, _ in parts), 32, 32, 3), np.uint8)
        for channel in range(3):
            planes = [pixels.reshape(-1, 3, 32, 32)[:, channel] for pixels, _ in parts]
            np.concatenate(planes, out=images[..., channel])
        columns = {
            label.column: np.concatenate([labels[number] for _, labels in parts])
            for number, label in enumerate(self.labels)
        }
        name = f"{self.download.name} {split}"
        return SourceDataset(Arrays({"image": images, **columns}, self._classes(files), name))

    def _part(
        self, name: str, files: Mapping[str, _File], place: Path
    ) -> tuple[Array, list[Array]]:
        if file := files.get(f"{name}.bin"):
            pixels, labels = self._parse_binary(file)
        elif file := files.get(name):
            pixels, labels = self._parse_pickle(file)
        else:
            raise FileNotFoundError(f"{place} has no {name}.bin or {name}. Get a complete copy.")
        return pixels, [
            small_files.checked_labels(values, len(pixels), label.classes, file.path)
            for values, label in zip(labels, self.labels, strict=True)
        ]

    def _parse_binary(self, file: _File) -> tuple[Array, list[Array]]:
        width = len(self.labels) + _PIXELS
        if not file.data or len(file.data) % width:
            raise damaged(file.path, f"Its {len(file.data):,} bytes are not rows of {width:,}.")
        rows = np.frombuffer(file.data, np.uint8).reshape(-1, width)
        return rows[:, -_PIXELS:], list(rows[:, :-_PIXELS].T)

    def _parse_pickle(self, file: _File) -> tuple[Array, list[Array]]:
        pixels, *labels = _unpickle(file, "data", *(label.pickle_key for label in self.labels))
        if pixels.dtype != np.uint8 or pixels.shape[1:] != (_PIXELS,):
            raise damaged(file.path, f"Its data is {type_of(pixels)}, not uint8[count, {_PIXELS}].")
        return pixels, labels

    def _classes(self, files: Mapping[str, _File]) -> Sequence[str] | None:
        if file := files.get(self.names_text):
            lines = lines_of(file.data, file.path)
        elif file := files.get(self.names_pickle):
            lines = [text(name) for name in _unpickle(file, self.names_key)[0].ravel().tolist()]
        else:
            return None
        return checked_names(lines, self.labels[-1].classes, file.path)


def _unpickle(file: _File, *keys: str) -> list[Array]:
    try:
        content = load_dict(file.data)
        return [_flat_array(content[key]) for key in keys]
    except KeyError as error:
        raise damaged(file.path, f"It has no {error}, as this CIFAR's pickles do.") from error
    except ValueError as error:
        raise damaged(file.path, f"It is no CIFAR pickle: {error}.") from error


def _flat_array(value: Any) -> Array:
    # Lists that hold one another, or one text many times, could make a tiny pickle a vast array.
    if isinstance(value, list) and all(isinstance(item, int) for item in value):
        return np.array(value)
    if isinstance(value, list) and all(isinstance(item, str | bytes) for item in value):
        return np.array(value, object)
    if not isinstance(value, np.ndarray):
        raise ValueError(f"it has a {type(value).__name__} where an array or a flat list belongs")
    return value


def _content(file: Path) -> bytes:
    limit = max(file.stat().st_size, _MOST_INFLATED_BYTES)
    with opened(file) as stream:
        if len(content := read_up_to(stream, limit + 1)) > limit:
            problem = f"It inflates past the limit of {limit:,} bytes. Unpack it first."
            raise DataError(problem, file=str(file))
    return bytes(content)


def _from_folder(folder: Path, wanted: Sequence[str]) -> dict[str, _File]:
    files = filter(Path.is_file, (folder / name for name in wanted))
    return {file.name: _File(str(file), _content(file)) for file in files}


def _from_archive(archive: Path, wanted: Sequence[str]) -> dict[str, _File]:
    import tarfile

    # From a stream, tarfile would allocate whatever size a header claims.
    files, content = {}, _content(archive)
    try:
        with tarfile.open(fileobj=io.BytesIO(content), mode="r:") as tar:
            for member in tar:
                if not member.offset_data <= tar.offset <= len(content) or member.issparse():
                    raise ValueError(f"{member.name} does not lie in it as its header says")
                if (name := PurePosixPath(member.name).name) in wanted and member.isfile():
                    data = content[member.offset_data : member.offset_data + member.size]
                    files[name] = _File(f"{archive}/{member.name}", data)
            # tarfile takes a damaged header, or a cut before one, for the archive's end.
            if set(content[tar.offset : tar.offset + tarfile.BLOCKSIZE]) != {0}:
                raise ValueError(f"it breaks at byte {tar.offset:,}")
    except (tarfile.TarError, ValueError, IndexError, OverflowError, RecursionError) as error:
        raise damaged(archive, f"It is no whole tar archive: {error}.") from error
    return files


def _download(classes: int, checksum: str) -> Download:
    files = {f"cifar-{classes}-binary.tar.gz": checksum}
    return Download(f"cifar{classes}", ["https://www.cs.toronto.edu/~kriz/"], files)


_CIFAR10 = _Cifar(
    _download(10, "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd"),
    prefix="cifar-10",
    parts={"train": [f"data_batch_{number}" for number in range(1, 6)], "test": ["test_batch"]},
    labels=[_Label("label", "labels", 10)],
    names_text="batches.meta.txt",
    names_pickle="batches.meta",
    names_key="label_names",
)
_CIFAR100 = _Cifar(
    _download(100, "58a81ae192c23a4be8b1804d68e518ed807d710a4eb253b1f2a199162a40d8ec"),
    prefix="cifar-100",
    parts={"train": ["train"], "test": ["test"]},
    labels=[_Label("coarse_label", "coarse_labels", 20), _Label("label", "fine_labels", 100)],
    names_text="fine_label_names.txt",
    names_pickle="meta",
    names_key="fine_label_names",
)
