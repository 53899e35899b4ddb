"""Finds a cache's folder, and builds it unless it is there."""

import itertools
import logging
import os
import re
from collections.abc import Callable
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

import jax

from jaxdata.core.batches import Batch
from jaxdata.core.one_pass import check_fixed
from jaxdata.core.source import Source
from jaxdata.errors import DataError
from jaxdata.hashing import digest
from jaxdata.storage.atomic import build_once
from jaxdata.storage.urls import shown
from jaxdata.views.cache import files, keyed
from jaxdata.views.cache.columns import damaged
from jaxdata.views.cache.files import Record
from jaxdata.views.cache.fingerprint import Fingerprint, rows_digest, sample_of
from jaxdata.views.cache.inputs import Inputs
from jaxdata.views.cache.stores import FolderStore, in_folder, in_memory
from jaxdata.views.cache.tree import DataWalk
from jaxdata.views.cache.view import Cached

_log = logging.getLogger("jaxdata")


def cached(source: Source, path: str | os.PathLike[str] | None, key: str | None = None) -> Source:
    """Computes all of `source` now, unless the folder `path` holds the result already."""
    check_fixed(source, "cache")
    _check_place(path, key)
    if not source.size:
        return source
    if path is None:
        structure: Any = jax.tree.structure(sample_of(source))
        store = in_memory(source, structure)
    else:
        parent = Path(path).expanduser().absolute()
        parent.mkdir(parents=True, exist_ok=True)  # now, since a function may list what holds it
        folder, sample = _named(source, parent) if key is None else _keyed(source, parent / key)
        structure, store = jax.tree.structure(sample), FolderStore(folder)
    return Cached(source, structure.unflatten(range(structure.num_leaves)), store)


def _check_place(path: Any, key: Any) -> None:
    if not isinstance(path, str | os.PathLike | None):
        raise TypeError(
            f"cache takes a folder, or nothing to keep the rows in memory, not {path!r}."
        )
    if path is not None and "://" in os.fspath(path):
        raise ValueError(
            f"cache needs a folder on a local or mounted disk, not the URL {shown(path)!r}."
        )
    if key is None:
        return
    if path is None:
        raise ValueError(
            f'key names a folder inside path. Give both, as in cache("caches", key={key!r}).'
        )
    if not isinstance(key, str):
        raise TypeError(f'key must be a name, such as "v1", not {key!r}.')
    if not re.fullmatch(r"\w[\w.,=+@-]{0,99}", key) or key.endswith(".lock"):
        raise ValueError(
            f'key must be a plain name for a folder, such as "gpt2-v1", not {key!r}. Use up to 100 '
            "letters, digits and the signs _.,=+@-, and put any folders above it in path."
        )


def _named(source: Source, parent: Path) -> tuple[Path, Batch]:
    """The first folder of the source's name whose inputs are as they are now, and a sample."""
    fingerprint = Fingerprint(source)
    name, sample, inputs = fingerprint.name, fingerprint.sample, fingerprint.inputs

    def describe() -> dict[str, Any]:
        _warn_of_others(source, sample, folder)
        with inputs.recording():  # since it reads rows, which may fill a memo from a file
            return keyed.data_of(source, sample, fingerprint.data)

    for number in itertools.count():
        folder = parent / (digest([name, number]) if number else name)
        if built := _build(folder, source, sample, describe, inputs):
            break
        if (stored := files.read_record(folder)) is None:
            raise damaged(folder / "record")
        if inputs.matches(stored.inputs):
            break
    fingerprint.remember(has_built=built)
    return folder, sample


def _keyed(source: Source, folder: Path) -> tuple[Path, Batch]:
    sample = sample_of(source)
    data = keyed.data_of(source, sample, walk := DataWalk())
    if folder.exists() and not any(folder.glob("*.values")):
        raise ValueError(f"{folder} is there already, and is no cache. Choose another key.")
    if _build(folder, source, sample, lambda: data | {"contents": keyed.contents_of(walk.files)}):
        return folder, sample
    if stored := files.read_record(folder):
        difference = keyed.difference(walk.files, data, stored.data)
    else:
        difference = keyed.difference_in_rows(source, sample, folder)
    if difference:
        raise ValueError(
            f"The cache {folder} is of other data: {difference}. "
            "Give this dataset another key, or delete that folder to build it again."
        )
    return folder, sample


def _build(
    folder: Path,
    source: Source,
    sample: Batch,
    describe: Callable[[], dict[str, Any]],
    inputs: Inputs | None = None,
) -> bool:
    """Whether the folder had to be built. `inputs` records what the functions read meanwhile."""
    built = []

    def fill(partial: Path) -> None:
        data = describe()
        with inputs.recording() if inputs else nullcontext():
            if rows_digest(sample_of(source)) != rows_digest(sample):
                raise ValueError(
                    "The same rows came out differently when they were read twice, so a cache of "
                    "them could never be recognised again. Take the randomness or the clock out of "
                    "the functions before cache."
                )
            in_folder(source, jax.tree.structure(sample), partial)
        files.write_record(partial, Record(data, inputs.finish() if inputs else {}))
        built.append(files.read_record(partial))

    try:
        build_once(folder, fill)
    except OSError as error:
        error.add_note(f"The cache in {folder} was not built.")
        raise
    # Where locks do not reach across machines, another one's folder may have won.
    return bool(built) and files.read_record(folder) in built


def _warn_of_others(source: Source, sample: Batch, folder: Path) -> None:
    others = sorted(index.parent for index in folder.parent.glob("*/index"))
    older = []
    for other in others:
        with suppress(DataError, OSError):
            if not files.read_record(other) and not keyed.difference_in_rows(source, sample, other):
                older.append(f'{other} with key="{other.name}"')
    if older:
        _log.warning(
            "Building the cache %s, since the names that jaxdata 0.2.0 and earlier gave could miss "
            "a change. If you know that it is up to date, you can instead open %s.",
            *(folder, ", or ".join(older)),
        )
    elif others:
        _log.warning(
            "Building the cache %s. Its folder holds %d for other data or functions; "
            "delete those that you no longer need.",
            *(folder, len(others)),
        )
