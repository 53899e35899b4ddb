"""Parquet files, read through pyarrow."""

from collections.abc import Mapping, Sequence
from typing import Any

from jaxdata.errors import import_extra
from jaxdata.storage.file import StorageOptions
from jaxdata.storage.files import Files
from jaxdata.views.dataset import Dataset
from jaxdata.views.substitute import OnError


def parquet(
    files: Files,
    columns: Sequence[str] | None = None,
    *,
    fill: float | Mapping[str, Any] | None = None,
    shapes: Mapping[str, Sequence[int] | None] | None = None,
    on_error: OnError = "raise",
    storage_options: StorageOptions = None,
) -> Dataset:
    """The rows of Parquet files, as dicts.

    Structs become dicts. Lists of numbers become arrays if they all have one length, and are ragged
    otherwise. Hugging Face's class names become `.classes`, and its images stay encoded `bytes`.

    Args:
        files: A table's folder, a path, URL or glob, or a list of these. Folders such as
            `year=2024` beneath it become columns, and the types of its files are unified. A Delta,
            Iceberg or Hudi table is read only by a list of its live files.
        columns: The columns to read. The others are never fetched.
        fill: What stands in for a null: a number for every numeric column that can hold it, or a
            value for each named column. Without it, a null float is NaN, and a null among other
            numbers is a bad record.
        shapes: For a column of lists, the shape of its rows, or `None` to keep it ragged.
        on_error: `"substitute"` puts a good row in place of each bad one.
        storage_options: What fsspec needs to reach a bucket.

    Examples:
        >>> import pyarrow as pa, pyarrow.parquet as pq
        >>> pq.write_table(pa.table({"age": [31, None], "name": ["Ada", "Bo"]}), "users.parquet")
        >>> jd.parquet("users.parquet", ["age"], fill=-1).to_numpy()["age"].tolist()
        [31, -1]
    """
    import_extra("pyarrow.parquet", "parquet")
    from jaxdata.formats.parquet.source import open_rows

    return open_rows(files, storage_options, columns, fill, shapes or {}).dataset(on_error)
