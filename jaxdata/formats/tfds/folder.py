"""The files of a TFDS folder, and the splits that they make."""

import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial

from jaxdata import features as F
from jaxdata.core.source import Source
from jaxdata.errors import DataError, one_of, whole_number
from jaxdata.formats.array_record import ArrayRecords
from jaxdata.formats.class_names import checked_names, lines_of
from jaxdata.formats.example import parsed
from jaxdata.formats.sharded import ShardedFiles
from jaxdata.formats.tfds.layout import features_of, leaves, rebuilt
from jaxdata.formats.tfds.schema import Schema, read_schema
from jaxdata.formats.tfrecord import TFRecordFiles
from jaxdata.storage.file import File, StorageOptions
from jaxdata.storage.files import expand
from jaxdata.storage.urls import shown
from jaxdata.views.dataset import Dataset, SourceDataset
from jaxdata.views.splits import Splits
from jaxdata.views.substitute import OnError, with_error_policy

_INFO = "dataset_info.json"
_DEFAULT_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
_MOST_SHARDS = 1_000_000
_MOST_RECORDS = 1 << 48
_NONSENSE = (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError)
_VERSION = re.compile(r"\d+\.\d+\.\d+")


def tfds(
    folder: str | os.PathLike[str],
    *,
    features: F.Features | None = None,
    on_error: OnError = "raise",
    storage_options: StorageOptions = None,
) -> Splits:
    """The splits of a dataset that TensorFlow Datasets has prepared, each opened on first use.

    Args:
        folder: The path or URL of the folder that holds dataset_info.json. The folder of a dataset
            or of one of its configs stands for its newest version.
        features: How to read the records, in place of what features.json says.
        on_error: "raise", or "substitute" to put a good row in place of each bad record.
        storage_options: Passed to fsspec for a URL.
    """
    one_of("on_error", on_error, "raise", "substitute")
    splits = splits_in(folder, storage_options)
    return Splits({name: partial(each.open, features, on_error) for name, each in splits.items()})


def splits_in(folder: str | os.PathLike[str], options: StorageOptions) -> dict[str, "Split"]:
    """What dataset_info.json says of each split."""
    info_file = _find_info(os.fspath(folder).rstrip("/"), options)
    folder = os.path.dirname(info_file.address)
    with _reading(info_file):
        info = json.loads(info_file.content())
        file_format = info.get("fileFormat", "tfrecord")
        if file_format not in ("tfrecord", "array_record"):
            raise ValueError(f"Its shards are {file_format}, not tfrecord or array_record.")
        splits = {}
        for split in info["splits"]:
            counts = [
                whole_number("A shard's length", int(n)) for n in split.get("shardLengths", ())
            ]
            shards = len(counts) or int(split.get("numShards", 0))
            if sum(counts) > _MOST_RECORDS:
                raise ValueError(f"It claims {sum(counts):,} records, which cannot be true.")
            if shards > _MOST_SHARDS:
                raise ValueError(f"It claims {shards:,} shards; the limit is {_MOST_SHARDS:,}.")
            template = split.get("filepathTemplate") or _DEFAULT_TEMPLATE
            words = {"DATASET": info["name"], "SPLIT": split["name"], "FILEFORMAT": file_format}
            name_of = partial(_shard_name, template, words, shards)
            name_of(0)  # fails here on a bad template
            name = split["name"]
            splits[name] = Split(folder, options, name, file_format, name_of, shards, counts)
    return splits


@dataclass(frozen=True)
class Split:
    folder: str
    storage_options: StorageOptions
    name: str
    file_format: str
    name_of: Callable[[int], str]
    shards: int
    counts: list[int]

    def files(self) -> list[File]:
        if self.shards < 1:
            problem = f"It lists no shard for {self.name!r}."
            raise DataError(problem, file=shown(f"{self.folder}/{_INFO}"))
        paths = [f"{self.folder}/{self.name_of(shard)}" for shard in range(self.shards)]
        try:
            return expand(paths, self.storage_options)
        except FileNotFoundError as error:
            raise FileNotFoundError(f"The split {self.name!r} lacks a shard. {error}") from None

    def open(self, features: F.Features | None, on_error: OnError) -> Dataset:
        found, counts = self.files(), self.counts or None
        source, schema = self._parsed(
            ArrayRecords(found, counts)
            if self.file_format == "array_record"
            else TFRecordFiles(found, counts, True, lenient=on_error == "substitute"),
            features,
        )
        source.classes = self._classes(schema)
        return SourceDataset(with_error_policy(source, on_error))

    def _parsed(self, files: ShardedFiles, features: F.Features | None) -> tuple[Source, Schema]:
        described = self._file("features.json")
        if described is None:
            return parsed(files, "infer" if features is None else features), {}
        schema: Schema = {}
        if features is not None:
            # The schema serves only for class names, and features= is the way around a bad one.
            with suppress(DataError), _reading(described):
                schema = read_schema(json.loads(described.read()))
            return parsed(files, features), schema
        with _reading(described):
            schema = read_schema(json.loads(described.read()))
            if not (isinstance(schema, dict) and schema):
                raise ValueError("It names no feature. Pass features=.")
            return rebuilt(parsed(files, features_of(schema)), schema), schema

    def _classes(self, schema: Schema) -> tuple[str, ...] | None:
        """The names of "label", or else of the only class label."""
        labels = {path: leaf.classes for path, leaf in leaves(schema) if leaf.is_label}
        if not schema or ("label",) in labels:
            labels = {("label",): labels.get(("label",))}
        if len(labels) != 1:
            return None
        [(path, count)] = labels.items()
        file = self._file("-".join(path).replace("/", ".") + ".labels.txt")
        if file is None:
            return None
        lines = lines_of(file.content(), file.path)
        return checked_names(lines, count, file.path) if any(map(str.strip, lines)) else None

    def _file(self, name: str) -> File | None:
        return next(iter(_matches(f"{self.folder}/{name}", self.storage_options)), None)


def _matches(pattern: str, options: StorageOptions) -> list[File]:
    try:
        return expand(pattern, options)
    except (FileNotFoundError, IsADirectoryError):
        return []


def _find_info(folder: str, options: StorageOptions) -> File:
    versions = {}
    for depth in range(4):
        found = _matches(f"{folder}/{'*/' * depth}{_INFO}", options)
        if not depth and found:
            return found[0]
        for file in found:
            config, version = os.path.split(os.path.dirname(file.path))
            if _VERSION.fullmatch(version):
                versions[config, tuple(map(int, version.split(".")))] = file
    configs = sorted({config for config, _ in versions})
    if len(configs) > 1:
        raise ValueError(f"{shown(folder)!r} holds several datasets. Name one of {configs}.")
    if configs:
        return versions[max(versions)]
    raise FileNotFoundError(
        f"There is no {_INFO} in {shown(folder)!r} or below it. tfds reads a folder that "
        'TensorFlow Datasets has prepared, such as "~/tensorflow_datasets/mnist/3.0.1".'
    )


def _shard_name(template: str, words: dict[str, str], shards: int, shard: int) -> str:
    width = max(5, len(str(shards)))
    index, count = str(shard).zfill(width), str(shards).zfill(width)
    words = {
        **words,
        "SHARD_INDEX": index,
        "NUM_SHARDS": count,
        "SHARD_X_OF_Y": f"{index}-of-{count}",
    }
    return re.sub(r"\{(\w+)\}", lambda match: words[match[1]], template)


@contextmanager
def _reading(file: File) -> Iterator[None]:
    """Names the file in whatever its content makes go wrong."""
    try:
        yield
    except DataError:
        raise
    except _NONSENSE as error:
        cause = f"It lacks {error}." if isinstance(error, KeyError) else str(error)
        raise DataError(f"It cannot be read as TFDS metadata. {cause}", file=file.path) from error
