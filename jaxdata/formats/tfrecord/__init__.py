"""TFRecord files, plain or compressed, without TensorFlow."""

from collections.abc import Iterable
from typing import Literal, TypeAlias

from jaxdata.errors import one_of
from jaxdata.formats.example import FeaturesSetting, parsed
from jaxdata.formats.tfrecord.framing import frame, is_tfrecord
from jaxdata.formats.tfrecord.source import TFRecordFiles
from jaxdata.storage.file import StorageOptions
from jaxdata.storage.files import Files, expand
from jaxdata.views.dataset import Dataset, SourceDataset
from jaxdata.views.substitute import OnError, with_error_policy

__all__ = ["Compression", "TFRecordFiles", "frame", "is_tfrecord", "tfrecord"]

Compression: TypeAlias = Literal["GZIP", "ZLIB", "gzip", "zlib", ""] | None


def tfrecord(
    files: Files,
    features: FeaturesSetting = None,
    *,
    compression: Compression = None,
    check_crc: bool = True,
    counts: int | Iterable[int] | None = None,
    on_error: OnError = "raise",
    storage_options: StorageOptions = None,
) -> Dataset:
    """The records of TFRecord files, plain or compressed, with a length and random access.

    Without `counts` or a manifest, each file is scanned once, and its index is cached.

    Args:
        files: A path, URL, glob, comma-separated globs, `name@128`, a `{000..127}` range, or a
            list of these.
        features: How to read each record as a `tf.train.Example`: a dict of `jaxdata.features`,
            or "infer". Without it, a row is the record's `bytes`.
        compression: Each file's is told from its content. "GZIP" or "ZLIB" insists on that one.
        check_crc: Whether to check each payload's checksum. Each length's is always checked.
        counts: Each file's record count, or one count for all. Files are then indexed as they are
            read, and not scanned first.
        on_error: "raise", or "substitute" to put a good row in the place of each bad record.
        storage_options: Settings for the fsspec client of a URL, such as credentials.

    Examples:
        >>> _ = jd.write_tfrecord(jd.from_arrays({"label": np.arange(6)}), "train", shards=2)
        >>> train = jd.tfrecord("train@2", {"label": jd.features.Fixed((), "int32")})
        >>> len(train), int(train[4]["label"])
        (6, 4)
    """
    one_of("on_error", on_error, "raise", "substitute")
    spelt = compression.upper() if isinstance(compression, str) else compression
    one_of("compression", spelt, None, "", "GZIP", "ZLIB")
    found = expand(files, storage_options)
    lenient = on_error == "substitute"
    records = TFRecordFiles(found, counts, bool(check_crc), lenient, compression or "")
    return SourceDataset(with_error_policy(parsed(records, features), on_error))
