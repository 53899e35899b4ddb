"""A table as its writer left it: a folder of shards, whose types and folder names may differ."""

import os
import re
from collections.abc import Sequence
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from jaxdata.errors import DataError
from jaxdata.formats.arrow.columns import columns_of
from jaxdata.formats.arrow.rows import class_names
from jaxdata.formats.parquet.logs import refuse_logged_tables
from jaxdata.storage.file import File, StorageOptions
from jaxdata.storage.files import Files, entries_of, expand
from jaxdata.storage.shard_sets import require_whole_sets
from jaxdata.storage.urls import is_url, shown, split_query

# What Spark, Dask and others keep beside the data.
_BOOKKEEPING = re.compile(r"[._][^=]*(?<!\.parquet)")
# A folder's other files all count as data, so that a damaged shard is never passed over.
_NOTES = re.compile(r"(README|LICENSE).*|.*\.(json|txt|md|ya?ml|py|log|crc)")
_NULL_FOLDER = "__HIVE_DEFAULT_PARTITION__"
_APART = "Leave it out with columns=, or read these files apart."


def table_files(files: Files, options: StorageOptions) -> tuple[list[File], dict[str, Any]]:
    """The shards that `files` names, and for each key of `key=value` folders, every shard's value.

    A name that was spelt out is never bookkeeping. A folder that every entry spells out lies above
    the table, and is no column.
    """
    entries = entries_of(files)
    found = _expanded(entries, options)
    spelt = [set(_parts(_located(os.fsdecode(entry)))) for entry in entries]
    named, above = set().union(*spelt), set.intersection(*spelt)
    shards = [
        file
        for file in found
        if not any(part not in named and _BOOKKEEPING.fullmatch(part) for part in _parts(file.path))
    ]
    if not shards:
        raise FileNotFoundError(f"{shown(os.fsdecode(entries[0]))!r} holds no Parquet data files.")
    refuse_logged_tables(shards, named, options)
    folders = [
        dict(part.split("=", 1) for part in _parts(file.plain_path)[:-1] if _is_key(part, above))
        for file in shards
    ]
    keys = dict.fromkeys(key for each in folders for key in each)
    return shards, {unquote(key): _typed([each.get(key) for each in folders]) for key in keys}


def _expanded(entries: list[Any], options: StorageOptions) -> list[File]:
    # For a folder, a web server would give a page of links.
    if len(entries) == 1 and str(entries[0]).endswith("/"):
        return _in_folder(entries[0], options)
    try:
        return expand(entries, options)
    except (IsADirectoryError, FileNotFoundError) as error:
        if half := len(entries) // 2:
            return _expanded(entries[:half], options) + _expanded(entries[half:], options)
        if (found := _in_folder(entries[0], options)) or isinstance(error, IsADirectoryError):
            return found
        raise


def _in_folder(folder: Any, options: StorageOptions) -> list[File]:
    start, query = split_query(os.fsdecode(folder))
    pattern = f"{start.rstrip('/')}/**{query}"
    try:
        found = expand(pattern, options, whole=False)
    except FileNotFoundError:
        return []
    found = [file for file in found if not _NOTES.fullmatch(_parts(file.path)[-1])]
    require_whole_sets([(file, pattern) for file in found])
    return found


def _located(name: str) -> str:
    name = name.removeprefix("file://")
    return shown(name) if is_url(name) else os.path.abspath(os.path.expanduser(name))


def _parts(path: str) -> list[str]:
    return split_query(path)[0].split("/")


def _is_key(folder: str, above: set[str]) -> bool:
    return "=" in folder[1:] and folder not in above


def _typed(values: list[str | None]) -> Any:
    """As pyarrow has them: `int32` if all are that, or else text."""
    texts = [None if value in (None, _NULL_FOLDER) else unquote(str(value)) for value in values]
    array = pa.array(texts, pa.string())
    try:
        return array.cast(pa.int32())
    except pa.ArrowInvalid:
        return array


def unified(schemas: Sequence[tuple[File, Any]], names: Sequence[str]) -> tuple[Any, set[str]]:
    """A schema whose columns hold those of all these files, and the names of those that differ."""
    fields: dict[str, Any] = {}
    classes: dict[str, tuple[str, ...]] = {}
    differing = set()
    for file, schema in schemas:
        labels = class_names(schema)
        for field in map(schema.field, filter(schema.names.count, names)):
            name, first = field.name, fields.setdefault(field.name, field)
            try:
                if name in labels and classes.setdefault(name, labels[name]) != labels[name]:
                    raise TypeError("Its class names are not those")
                if _differs(field, first):
                    fields[name] = _widened(first, field)
                    differing.add(name)
            except TypeError as error:
                problem = f"{error} in the files before. {_APART}"
                raise DataError(problem, file=file.path, column=name) from None
    return pa.schema([fields[name] for name in names], schemas[0][1].metadata), differing


def _differs(field: Any, first: Any) -> bool:
    """Whether their rows look different. A list and a large list, for one, do not."""
    here, before = ({c.path: c for c in columns_of(each)} for each in (field, first))
    for path in here.keys() & before.keys():
        if (shape := here[path].shape) and before[path].shape not in (None, (), shape):
            raise TypeError(f"Its shape is {shape} here, and {before[path].shape}")
    return here.keys() != before.keys() or any(
        column.describe() != before[path].describe() for path, column in here.items()
    )


def _widened(first: Any, field: Any) -> Any:
    pair = [
        pa.schema([f.with_type(f.type.value_type) if pa.types.is_dictionary(f.type) else f])
        for f in (first, field)
    ]
    try:
        return pa.unify_schemas(pair, promote_options="permissive").field(0)
    except pa.ArrowException:
        raise TypeError(f"It is {field.type} here, and {first.type}") from None
