"""Rows that are computed once and kept, in memory or in a folder."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO

import jax

from jaxdata.core.batches import column_names
from jaxdata.core.one_pass import check_fixed
from jaxdata.core.source import Source
from jaxdata.hashing import digest
from jaxdata.views.cache import files as cache_files
from jaxdata.views.cache import inputs as cache_inputs
from jaxdata.views.cache.columns import (
    ColumnWriter,
)
from jaxdata.views.cache.files import Kept
from jaxdata.views.cache.fingerprint import rows_fingerprint, sample_of, source_fingerprint
from jaxdata.views.cache.stores import FolderStore, in_memory, write_rows
from jaxdata.views.cache.view import Cached


def cached(source: Source, path: str | os.PathLike[str] | None) -> Source:
    """Computes all of `source` now, unless the folder `path` holds the result already."""
    check_fixed(source, "cache")
    if not isinstance(path, str | os.PathLike | None):
        raise TypeError(
            f"cache takes a folder, or nothing to keep the rows in memory, not {path!r}."
        )
    if path is not None and "://" in os.fspath(path):
        raise ValueError(f"cache needs a folder on a local or mounted disk, not the URL {path!r}.")
    if not source.size:
        return source
    sample = sample_of(source)
    structure: Any = jax.tree.structure(sample)
    numbers = structure.unflatten(range(structure.num_leaves))
    if path is None:
        return Cached(source, numbers, in_memory(source, structure))

    def build(streams: Sequence[BinaryIO]) -> Kept:
        if rows_fingerprint(sample_of(source)) != rows:
            raise ValueError(
                "The same rows came out differently when they were read twice, so a cache of them "
                "could never be recognised again. Take the randomness or the clock out of the "
                "functions before cache."
            )
        writers = list(map(ColumnWriter, column_names(structure), streams))
        substituted = write_rows(source, structure, writers)
        cache_inputs.leave_out_changed(folder, inputs, outside.inputs())
        layouts, shapes = zip(*(writer.finish() for writer in writers), strict=True)
        return Kept(source.size, layouts, shapes, substituted)

    rows = rows_fingerprint(sample)
    fingerprint, outside = source_fingerprint(source)
    inputs = outside.inputs()
    key = digest([cache_files.VERSION, fingerprint, rows])
    folder = cache_inputs.folder_for(Path(path).expanduser().absolute(), key, inputs)
    try:
        cache_files.ensure(folder, structure.num_leaves, build)
    except OSError as error:
        error.add_note(f"The cache in {folder} was not built.")
        raise
    return Cached(source, numbers, FolderStore(folder))
