"""WebDataset: tar archives in which files with the same stem make one sample."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jaxdata.storage.file import StorageOptions
from jaxdata.storage.files import Files, expand
from jaxdata.views.dataset import Dataset
from jaxdata.views.substitute import OnError


def webdataset(
    files: Files,
    *,
    fields: Sequence[str] | Mapping[str, str] | None = None,
    shapes: Mapping[str, Sequence[int] | None] | None = None,
    fill: Mapping[str, Any] | None = None,
    counts: int | Iterable[int] | None = None,
    on_error: OnError = "raise",
    storage_options: StorageOptions = None,
) -> Dataset:
    """The samples of tar archives, plain or gzipped, as dicts.

    Consecutive files with one key make a sample: `12.jpg` and `12.cls` are its fields.
    `cls` is read as int32, and `txt`, `json` and `npy` as their names say. All else stays `bytes`:
    images until `decode_images`, and pickles for good.

    Args:
        files: A path, URL, glob or `{000..127}` range, or a list of these.
        fields: The fields to read, as in `["jpg", "cls"]`, or the field of each column, as in
            `{"image": "jpg;png", "key": "__key__"}`. By default all, with the image under
            `"image"` and `cls` under `"label"`.
        shapes: For a `.npy` column, the shape of its rows, or `None` to keep it ragged. By default
            it is stacked if all its files have one size.
        fill: For a column, the value of the samples that lack its field.
        counts: Each file's number of samples, or one number for all. Files are then indexed as they
            are read, and the defaults of `fields` and `shapes` follow the first 100 samples.
        on_error: `"raise"`, or `"substitute"` to put a good row in place of each bad one.
        storage_options: Settings for the fsspec client of a URL, such as credentials.

    Examples:
        >>> import pathlib, tarfile
        >>> with tarfile.open("shard-0.tar", "w") as archive:
        ...     for name, content in {"12.cls": "3", "12.txt": "a cat"}.items():
        ...         _ = pathlib.Path(name).write_text(content)
        ...         archive.add(name)
        >>> sample = jd.webdataset("shard-*.tar")[0]
        >>> int(sample["label"]), sample["txt"]
        (3, 'a cat')
    """
    from jaxdata.formats.webdataset.source import Samples

    found = expand(files, storage_options)
    source = Samples(found, fields, shapes or {}, fill or {}, counts, on_error != "raise")
    return source.dataset(on_error)
