"""Under `key=`, the user vouches for the functions. This checks the data."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import jax
import numpy as np

from jaxdata.core.batches import Batch, column_names
from jaxdata.core.request import Request
from jaxdata.core.source import Source
from jaxdata.hashing import digest
from jaxdata.indices import Indices
from jaxdata.runtime.threads import ordered_map
from jaxdata.storage.file import File
from jaxdata.views.cache.fingerprint import rows_digest, sampled_rows
from jaxdata.views.cache.format_1 import FolderStore
from jaxdata.views.cache.stores import Store
from jaxdata.views.cache.tree import DataWalk, without_files

_MOST_BYTES_HASHED = 1 << 30
_READ_BYTES = 4 << 20
_THREADS = 8
_DIFFERENCES = {
    "rows": "it has {stored} rows, and the dataset has {found}",
    "columns": "it has the columns {stored}, and the dataset has {found}",
    "files": "it was made from {stored} files, and the dataset has {found}",
    "sizes": "its files had other sizes",
    "settings": "a reader or a view had other settings, or the data in memory was different",
    "classes": "its classes had other names",
    "samples": "the object that the dataset reads from gave other rows",
}


def data_of(source: Source, sample: Batch, walk: DataWalk) -> dict[str, Any]:
    """What is quick to learn about the data. `walk` digests nothing that it has seen before."""
    settings, files = without_files(walk.source(source)).digest, walk.files
    return {
        "rows": source.size,
        "columns": column_names(jax.tree.structure(sample)),
        "files": len(files),
        "sizes": digest([file.size for file in files]),
        "settings": settings,
        "classes": digest(source.classes),
        # An object cannot be told from its functions, so only its rows can show a change.
        "samples": digest([row for each in walk.opaque if each.size for row in _some_rows(each)]),
        "paths": digest([file.path for file in files]),
        "versions": digest([file.version for file in files]),
    }


def _some_rows(source: Source) -> Iterator[str]:
    for row in sampled_rows(source)[:, None]:
        with suppress(Exception):  # a bad record, which a view above may leave out
            yield rows_digest(source.get(Request.direct(row, "cache")))


def _is_small(files: Sequence[File]) -> bool:
    return sum(file.size for file in files) <= _MOST_BYTES_HASHED


def contents_of(files: Sequence[File]) -> str:
    """A digest by which a copy of the files is known: of all their bytes, or of their ends."""

    def content_of(file: File) -> str:
        hasher = hashlib.sha256()
        for offset in range(0, file.size, _READ_BYTES):
            hasher.update(file.read(offset, _READ_BYTES))
        return hasher.hexdigest()

    return digest(
        list(ordered_map(content_of if _is_small(files) else File.sample, files, _THREADS))
    )


def difference(
    files: Sequence[File], found: Mapping[str, Any], stored: Mapping[str, Any]
) -> str | None:
    """How the data differs from that of a cache, if it does."""
    for fact, words in _DIFFERENCES.items():
        if stored.get(fact) != found[fact]:
            return words.format(stored=stored.get(fact), found=found[fact])
    in_place = stored.get("paths") == found["paths"]
    if in_place and stored.get("versions") == found["versions"]:
        return None
    # The ends of a file can tell a copy, but would miss an edit.
    if in_place and not _is_small(files):
        return "the files have been written again since"
    return None if stored.get("contents") == contents_of(files) else "its files had other content"


def difference_in_rows(source: Source, sample: Batch, store: FolderStore) -> str | None:
    """The same for a folder with no record of its data, where only the rows can tell."""
    columns = jax.tree.leaves(sample)
    if store.rows != source.size:
        return _DIFFERENCES["rows"].format(stored=store.rows, found=source.size)
    if len(store.columns) != len(columns):
        return f"it has {len(store.columns)} columns, and the dataset has {len(columns)}"
    same = holds(store, sampled_rows(source), sample)
    return None if same else "it holds other rows than the dataset gives"


def holds(store: Store, indices: Indices, batch: Batch) -> bool:
    """Whether these rows of a store are those of the batch."""
    kept = [_plain(row) for column in store.columns for row in column.read(Request.direct(indices))]
    return kept == [_plain(row) for column in jax.tree.leaves(batch) for row in column]


def _plain(row: Any) -> Any:
    """A cache may stack ragged rows, and gives an empty row its column's dtype."""
    array = np.asarray(row)
    native = array.astype(array.dtype.newbyteorder("="))
    return row if isinstance(row, str | bytes) else (array.shape, native.tobytes())
