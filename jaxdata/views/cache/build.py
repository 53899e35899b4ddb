"""Finds a cache's folder, and builds what it lacks."""

import itertools
import logging
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import jax

from jaxdata.core.batches import Batch
from jaxdata.core.one_pass import check_fixed
from jaxdata.core.source import Source
from jaxdata.errors import DataError
from jaxdata.hashing import digest
from jaxdata.storage.file import StorageOptions
from jaxdata.storage.folder import Folder
from jaxdata.views.cache import keyed
from jaxdata.views.cache.assembly import Assembly
from jaxdata.views.cache.catalog import PREFIX, Catalog, catalogs_in
from jaxdata.views.cache.fingerprint import Fingerprint, sample_of
from jaxdata.views.cache.format_1 import FolderStore
from jaxdata.views.cache.making import INPUTS, PART, Host, stored_inputs
from jaxdata.views.cache.origins import Origins
from jaxdata.views.cache.parts import PartStore
from jaxdata.views.cache.stores import Store, in_memory
from jaxdata.views.cache.tree import DataWalk
from jaxdata.views.cache.view import Cached
from jaxdata.workers.base import Workers

_log = logging.getLogger("jaxdata")


def cached(
    source: Source,
    path: str | os.PathLike[str] | None,
    key: str | None = None,
    workers: Workers | None = None,
    options: StorageOptions = None,
) -> Source:
    """Computes all of `source` now, but for what the folder `path` holds already."""
    check_fixed(source, "cache")
    _check_place(path, key)
    if not source.size:
        if path is not None:
            _write_empty(Folder.at(path, options) / (key or digest("empty")))
        return source
    if path is None:
        sample = sample_of(source)
        store = in_memory(source, jax.tree.structure(sample), workers)
    else:
        parent = Folder.at(path, options)
        if parent.local:  # now, since a function may list what holds it
            parent.local.mkdir(parents=True, exist_ok=True)
        folder, find = (parent, _named) if key is None else (parent / key, _keyed)
        store, sample = find(source, folder, workers)
    structure: Any = jax.tree.structure(sample)
    return Cached(source, structure.unflatten(range(structure.num_leaves)), store)


def _check_place(path: Any, key: Any) -> None:
    if not isinstance(path, str | os.PathLike | None):
        raise TypeError(
            f"cache takes a folder, or nothing to keep the rows in memory, not {path!r}."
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


def _write_empty(folder: Folder) -> None:
    """Without it `load` would find no cache, or that of the rows which the dataset once had."""
    if stored := [catalog for catalog in catalogs_in(folder) if catalog.names]:
        raise _refusal(folder, f"it has {stored[0].rows.sum()} rows, and the dataset has 0")
    if not folder.file(index := PREFIX + digest("empty")):
        _check_is_cache(folder)
        with folder.writing(_turn()) as ready:
            ready.write(index, Catalog.empty().encoded())


def _refusal(folder: Folder, difference: str) -> ValueError:
    return ValueError(
        f"The cache {folder} is of other data: {difference}. "
        "Give this dataset another key, or delete that folder to build it again."
    )


def _check_is_cache(folder: Folder) -> None:
    if folder.folders() or not all(n.startswith((PART, PREFIX, INPUTS)) for n in folder.files()):
        raise ValueError(f"{folder} is there already, and is no cache. Choose another key.")


def _named(source: Source, parent: Folder, workers: Workers | None) -> tuple[Store, Batch]:
    """The first folder of the source's kind whose inputs are as they are now, and a sample."""
    fingerprint = Fingerprint(source)
    sample, inputs, index = fingerprint.sample, fingerprint.inputs, PREFIX + fingerprint.name
    kind = digest([fingerprint.functions, Origins(fingerprint.data).kind(source)])

    def folders() -> Iterator[Folder]:
        return (parent / (digest([kind, n]) if n else kind) for n in itertools.count())

    def finished(folder: Folder) -> Catalog | None:
        catalog = Catalog.read(file) if (file := folder.file(index)) else None
        return catalog if catalog and inputs.matches(catalog.inputs) else None

    present = parent.folders()
    for folder in itertools.takewhile(lambda folder: folder.name in present, folders()):
        if catalog := finished(folder):
            fingerprint.remember(has_built=False)
            return PartStore(folder, catalog), sample
    assembly = Assembly(source, sample, fingerprint.data, workers, inputs)
    for folder in folders():
        with folder.writing(_turn()) as folder:
            if folder.file(index):
                if catalog := finished(folder):
                    break
            elif inputs.matches(*stored_inputs(folder)) and assembly.agrees_with(folder):
                _warn_of_others(source, sample, folder, assembly)
                catalog = assembly.finish(folder, index, dict)
                break
    assert catalog
    fingerprint.remember(has_built=True)
    return PartStore(replace(folder, scratch=None), catalog), sample


def _keyed(source: Source, folder: Folder, workers: Workers | None) -> tuple[Store, Batch]:
    assembly = Assembly(source, sample := sample_of(source), walk := DataWalk(), workers, None)

    def finished() -> Catalog | None:
        for stored in (each for each in catalogs_in(folder) if each.names):
            if not (difference := keyed.difference(walk.files, assembly.data, stored.data)):
                return stored
            if not assembly.extends(stored):
                differences.append(difference)
        return None

    differences: list[str] = []
    if folder.local and any(folder.local.glob("*.values")):
        if difference := keyed.difference_in_rows(source, sample, old := FolderStore(folder.local)):
            raise _refusal(folder, difference)
        return old, sample
    if catalog := finished():
        return PartStore(folder, catalog), sample
    if differences:
        raise _refusal(folder, differences[0])
    _check_is_cache(folder)
    with folder.writing(_turn()) as ready:
        if not (catalog := finished()):
            if differences or not assembly.agrees_with(ready):
                raise _refusal(
                    folder, [*differences, "it holds other rows than the dataset gives"][0]
                )
            index = PREFIX + digest(assembly.data)
            catalog = assembly.finish(
                ready, index, lambda: {"contents": keyed.contents_of(walk.files)}
            )
    return PartStore(folder, catalog), sample


def _turn() -> str:
    """Jobs on one disk take turns, but the hosts of one job work at the same time."""
    return f".{number}" if (number := Host.this().number) else ""


def _warn_of_others(source: Source, sample: Batch, folder: Folder, assembly: Assembly) -> None:
    parent, older = folder.parent, []
    others = [parent / name for name in parent.folders() if re.fullmatch("[0-9a-f]{16}", name)]
    for other in others:
        with suppress(DataError, OSError):
            if other.local and not keyed.difference_in_rows(
                source, sample, FolderStore(other.local)
            ):
                older.append(f'{other} with key="{other.name}"')
    count = sum(other.name != folder.name for other in others)
    count += sum(not assembly.extends(catalog) for catalog in catalogs_in(folder))
    if older:
        _log.warning(
            "Building the cache %s, since the names that jaxdata 0.2.0 and earlier gave could miss "
            "a change. If you know that it is up to date, you can instead open %s.",
            *(folder, ", or ".join(older)),
        )
    elif count:
        _log.warning(
            "Building the cache %s. %s holds %d for other data or functions; "
            "delete those that you no longer need.",
            *(folder, parent, count),
        )
