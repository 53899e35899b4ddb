"""From the paths on a command line to the reader for what they hold."""

import contextlib
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from jaxdata.cli.targets import Target
from jaxdata.errors import DataError, import_extra
from jaxdata.formats.registry import FORMATS, Format, format_of
from jaxdata.formats.tokens.shards import index_of, open_shards
from jaxdata.storage.archive import archive_at
from jaxdata.storage.file import File, StorageOptions
from jaxdata.storage.files import expand
from jaxdata.storage.shard_sets import require_whole_sets
from jaxdata.storage.urls import is_url, renamed, shown

ROW_TOKENS = 1024
_FILES_TRIED = 16
_TOKENS, _TFDS, _PARQUET = FORMATS["tokens"], FORMATS["tfds"], FORMATS["parquet"]
_FILES = FORMATS["files"]
# A folder's other files all count as data, so that a damaged shard is never passed over.
_NOTES = re.compile(r"^[._]|^(README|LICENSE|dataset_info\.json)")
_NOT_DATA = re.compile(
    _NOTES.pattern + r"|\.(json|txt|md|csv|ya?ml|pkl|py|log|crc|index|sha256|md5)$"
)


def find(paths: Sequence[str], format: Format | None, options: StorageOptions) -> Target:
    """Works out what the paths hold, unless `format` says so."""
    if format and format.has_splits and len(paths) > 1:
        raise ValueError(f"{format.name} takes one folder, not {len(paths)} paths.")
    if len(paths) == 1 and (target := _in_archive(paths[0], format, options)):
        return target
    if format and format.reads_folder:
        return Target(format, paths, options)
    try:
        files = expand(paths, options)
    except (IsADirectoryError, FileNotFoundError) as error:
        is_folder = isinstance(error, IsADirectoryError)
        if format in (None, _TOKENS) and index_of(paths[0], options):
            return Target(_TOKENS, paths, options)  # Megatron names a corpus by its prefix
        if len(paths) > 1 or not (is_folder or is_url(paths[0])):
            raise
        if target := _in_folder(paths[0].rstrip("/"), format, options):
            require_whole_sets([(file, f"{paths[0].rstrip('/')}/*") for file in target.files])
            return target
        if not is_folder:
            raise
        raise ValueError(
            f"Found no data that jaxdata reads in {paths[0]!r}. Name the files, or a folder that "
            "holds them, or the folder of a TFDS dataset or of images by class."
        ) from None
    format = format or _common_format(files)
    if format is None:
        raise DataError(
            f"This is in no format that jaxdata knows: it begins with {files[0].read(0, 16)!r}. "
            "If it is damaged, name its format with --format. For bare tokens, pass --dtype.",
            file=files[0].path,
        )
    return Target(format, paths, options, files)


def _in_archive(path: str, format: Format | None, options: StorageOptions) -> Target | None:
    """A zip holds images by class, or else just files. numpy's .npz is a zip too."""
    inside = format in (None, _FILES) and not path.endswith(".npz") and archive_at(path, options)
    if not inside:
        return None
    with contextlib.suppress(FileNotFoundError):
        if not format and (images := Target(FORMATS["image_folder"], [path], options)).open():
            return images
    archive, inner = inside
    return Target(_FILES, [renamed(path, "", "/**") if archive.below(inner) else path], options)


def _common_format(files: Sequence[File]) -> Format | None:
    """That of the first file that tells. A reader then refuses the files of other formats."""
    return next(filter(None, map(format_of, files[:_FILES_TRIED])), None)


def _in_folder(folder: str, format: Format | None, options: StorageOptions) -> Target | None:
    everything: list[File] = []
    with contextlib.suppress(FileNotFoundError):
        everything = expand(f"{folder}/*", options, whole=False)
    files = [file for file in everything if not _NOT_DATA.search(os.path.basename(file.path))]
    if not files and format in (None, _PARQUET) and (table := _partitioned(folder, options)):
        return table
    found = format or _common_format(files)
    if found is None or found.suffixes:
        # Text comes last, since labels and notes lie beside other data.
        found, files = None, []
    loose = None
    if found and files:
        loose = Target(found, _paths_for(folder, files, options), options, files)
    is_tfds = any(file.path.endswith("/dataset_info.json") for file in everything)
    # Hugging Face keeps a file of that name beside Parquet.
    if format or found is _PARQUET or (found and found.is_sharded and not is_tfds):
        return loose or _texts(folder, everything, format, options)
    for candidate in _folder_formats(folder):
        target = Target(candidate, [folder], options)
        with contextlib.suppress(FileNotFoundError):
            target.open()
            if candidate is _TFDS and not is_tfds:
                _require_only_tfds(folder, loose)
            return target
    return loose or _texts(folder, everything, None, options)


def _partitioned(folder: str, options: StorageOptions) -> Target | None:
    """A Parquet table in `key=value` folders."""
    try:
        inside = expand(f"{folder}/*=*/**", options, whole=False)
    except FileNotFoundError:
        return None
    if _common_format(inside) is not _PARQUET:
        return None
    import_extra("pyarrow.parquet", "parquet")
    from jaxdata.formats.parquet.tables import table_files

    return Target(_PARQUET, [folder], options, table_files(folder, options)[0])


def _texts(
    folder: str, files: list[File], format: Format | None, options: StorageOptions
) -> Target | None:
    """The files of the text format that takes up most of a folder, going by their names."""
    files = [file for file in files if not _NOTES.search(os.path.basename(file.path))]
    named = {
        each: list(filter(each.is_named_in, files))
        for each in ([format] if format else FORMATS.values())
    }
    found = max(named, key=lambda each: sum(file.size for file in named[each]))
    chosen = named[found]
    return Target(found, _paths_for(folder, chosen, options), options, chosen) if chosen else None


def _require_only_tfds(folder: str, loose: Target | None) -> None:
    """A TFDS dataset further down must not stand for a folder that holds other data too."""
    below = [entry for entry in Path(folder).glob("[!.]*") if entry.is_dir()]
    if loose or not all(any(entry.rglob("dataset_info.json")) for entry in below):
        raise ValueError(f"{shown(folder)!r} holds a TFDS dataset and other things. Name one.")


def _paths_for(folder: str, files: list[File], options: StorageOptions) -> list[str]:
    """A glob for just these files of a folder if there is a simple one, as it is short to paste."""
    names = [os.path.basename(file.path) for file in files]
    start = os.path.commonprefix(names)  # noqa: RUF071 (letter by letter is meant)
    for pattern in ("*", f"*{os.path.splitext(names[0])[1]}", f"{start}*"):
        with contextlib.suppress(FileNotFoundError):
            if expand(f"{folder}/{pattern}", options) == files:
                return [f"{folder}/{pattern}"]
    return [file.address for file in files]


def _folder_formats(folder: str) -> list[Format]:
    """Those that could read a folder. One whose word is in the folder's path comes first."""
    name = "/".join(os.path.abspath(folder).lower().split(os.sep)[-2:])
    formats = [each for each in FORMATS.values() if each.reads_folder and each is not _FILES]
    able = [each for each in formats if each.takes("storage_options") or not is_url(folder)]
    return sorted(able, key=lambda each: not (each.folder_word and each.folder_word in name))


def with_token_settings(target: Target, dtype: str | None, length: int | None) -> Target:
    """Settles how token files are cut into rows. By default, an indexed corpus gives documents."""
    shards = open_shards(target.paths, dtype, target.storage_options, indexed=False)
    if length is None and not all(shard.index_file for shard in shards):
        length = max(min(ROW_TOKENS, sum(shard.tokens for shard in shards) - 1), 1)
    given = {"length": length, "dtype": dtype}
    settings = {name: value for name, value in given.items() if value}
    return replace(target, settings=settings)
