"""TFRecord files, plain or compressed, without TensorFlow."""

from collections.abc import Iterable

from jaxdata.errors import DataError, one_of, whole_number
from jaxdata.formats.example import FeaturesSetting, parsed
from jaxdata.formats.tfrecord.framing import frame, is_tfrecord
from jaxdata.formats.tfrecord.source import TFRecordFiles
from jaxdata.storage.file import StorageOptions
from jaxdata.storage.files import Files, expand
from jaxdata.views.dataset import Dataset, SourceDataset
from jaxdata.views.substitute import with_error_policy

__all__ = ["TFRecordFiles", "dataset_of", "frame", "is_tfrecord", "open_records", "tfrecord"]


def tfrecord(
    files: Files,
    features: FeaturesSetting = None,
    *,
    compression: str | None = None,
    check_crc: bool = True,
    counts: int | Iterable[int] | None = None,
    on_error: str = "raise",
    storage_options: StorageOptions = None,
) -> Dataset:
    """The records of TFRecord files.

    Args:
        files: A path, URL, glob, comma-separated globs, `name@128`, a `{000..127}` range, or a
            list of these.
        features: How to read each record as a `tf.train.Example`: a dict of `jaxdata.features`,
            or "infer". Without it, a row is the record's `bytes`.
        compression: Each file's is told from its content. "GZIP" or "ZLIB" insists on that one.
        check_crc: Whether to check each payload's checksum. Each length's is always checked.
        counts: Each file's record count, or one count for all. A file is then indexed only when
            it is first read.
        on_error: "raise", or "substitute" to put a good row in the place of each bad record.
        storage_options: Settings for the fsspec client of a URL, such as credentials.
    """
    records = open_records(
        files,
        compression=compression,
        check_crc=check_crc,
        counts=counts,
        on_error=on_error,
        storage_options=storage_options,
    )
    return dataset_of(records, features, on_error)


def dataset_of(records: TFRecordFiles, features: FeaturesSetting, on_error: str) -> Dataset:
    """What `tfrecord` gives, for files that are already open."""
    return SourceDataset(with_error_policy(parsed(records, features), on_error))


def open_records(
    files: Files,
    *,
    compression: str | None = None,
    check_crc: bool = True,
    counts: int | Iterable[int] | None = None,
    on_error: str = "raise",
    storage_options: StorageOptions = None,
) -> TFRecordFiles:
    """The source of `tfrecord`'s raw records, which raises on each bad one.

    `on_error="substitute"` only lets a file with broken framing be opened.
    """
    one_of("on_error", on_error, "raise", "substitute")
    spelt = compression.upper() if isinstance(compression, str) else compression
    one_of("compression", spelt, None, "", "GZIP", "ZLIB")
    found = expand(files, storage_options)
    listed = None if counts is None else _one_count_a_file(counts, len(found))
    records = TFRecordFiles(found, listed, bool(check_crc), lenient=on_error == "substitute")
    for file, actual in zip(found, records.compressions, strict=True):
        if spelt and file.size and actual != spelt.lower():
            raise DataError(
                f"The compression was given as {compression!r}, but this file has "
                f"{actual or 'none'}. Leave the setting out, and each file's content decides.",
                file=file.path,
            )
    return records


def _one_count_a_file(counts: int | Iterable[int], files: int) -> list[int]:
    listed = list(counts) if isinstance(counts, Iterable) else [counts] * files
    if len(listed) != files:
        raise ValueError(f"counts has {len(listed)} entries, but there are {files} files.")
    return [whole_number("counts", count) for count in listed]
